"""Choosing each activation's parameters from the values that it takes on samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import cast

import numpy as np

from regression.core.errors import DataError, SettingsError, suggest
from regression.core.result import Array, Quantization, Tensors
from regression.graph import Graph, ranges, sharing
from regression.graph.ops.execute import float_batches
from regression.graph.platforms import Platform
from regression.graph.sharing import Group
from regression.graph.visibility import Visibility
from regression.graph.widening import sixteen_bits
from regression.samples import SampleSet

METHODS = ("minmax", "percentile", "mse")

# A channel that was quiet on the samples keeps this share of its tensor's range, for inputs that wake it.
_LEAST_CHANNEL_SHARE = 1 / 8

_Ranges = dict[Group, tuple[Array, Array]]
_Batches = Callable[[], Iterator[dict[str, Array]]]


def calibrate(
    graph: Graph,
    samples: Tensors,
    platform: Platform,
    method: str = "minmax",
    state: Mapping[str, str] | None = None,
    streaming: bool = False,
) -> dict[str, Quantization]:
    """Parameters by tensor name. Samples stream through in batches: once for `minmax`, else twice."""
    if method not in METHODS:
        raise SettingsError(f"Unknown calibration method {method!r}. {suggest(method, METHODS)}")
    groups = sharing.groups(graph, state or {}, platform.radix)
    if not groups:
        return {}

    def batches() -> Iterator[dict[str, Array]]:
        # The graph alone sets the size of a batch, so the ranges do not depend on how samples are stored.
        return float_batches(graph, cast(Tensors, SampleSet.of(samples).columns), state, streaming)

    observed = _extremes(groups, batches)
    probabilities = _probabilities(graph, observed)
    if method != "minmax":
        # An output's rare extremes are often its point, as a detector's few high scores are.
        inner = {
            group: each for group, each in observed.items() if set(group.names).isdisjoint(graph.outputs)
        }
        observed |= _clipped(inner, batches, method, platform)
    return _parameters(graph, observed, probabilities, platform)


def _parameters(
    graph: Graph, observed: _Ranges, probabilities: set[Group], platform: Platform
) -> dict[str, Quantization]:
    """From the last tensor to the first, since a table's step decides how much of its input it can see."""
    wide = {node.outputs[0] for node in graph.nodes if node.attrs.get("wide_result")}
    visibility = Visibility(graph)
    for group, (low, high) in reversed(observed.items()):
        if group in probabilities:
            parameters = ranges.for_probabilities(platform)
        else:
            seen = [visibility.range(name, float(low.min()), float(high.max())) for name in group.names]
            # A clipped tensor no longer matches the float stage's, so it must gain a bit for that.
            if 2 * np.ptp(seen) <= high.max() - low.min():
                low, high = np.maximum(low, np.min(seen)), np.minimum(high, np.max(seen))
            high = np.maximum(high, _LEAST_CHANNEL_SHARE * np.maximum(-low, high).max()) if low.ndim else high
            codes = sixteen_bits(platform) if wide.issuperset(group.names) else platform
            parameters = ranges.covering(low, high, codes, group.axis)
        visibility.parameters.update(dict.fromkeys(group.names, parameters))
    return {name: visibility.parameters[name] for group in observed for name in group.names}


def _extremes(groups: list[Group], batches: _Batches) -> _Ranges:
    found: _Ranges = dict.fromkeys(groups, (np.zeros(()), np.zeros(())))
    group_of = {name: group for group in groups for name in group.names}
    for batch in batches():
        for name, values in batch.items():
            if (group := group_of.get(name)) is None:
                continue
            low, high = ranges.finite_range(values, None if group.axis is None else group.axis + 1)
            if np.isnan(low).any():
                raise DataError(
                    f"Tensor {name!r} holds a NaN on the calibration samples, so it has no range. Check that "
                    "the samples are what the model expects."
                )
            found[group] = np.minimum(found[group][0], low), np.maximum(found[group][1], high)
    return found


def _probabilities(graph: Graph, observed: _Ranges) -> set[Group]:
    """Softmax results that get the whole range 0 to 1. Wide attention does better with less."""
    made = {node.outputs[0] for node in graph.nodes if node.op == "softmax"}
    return {
        group
        for group, (low, high) in observed.items()
        if made.intersection(group.names) and low >= 0 and high <= 1
        if high > 0.5 or set(graph.outputs).intersection(group.names)
    }


def _clipped(observed: _Ranges, batches: _Batches, method: str, platform: Platform) -> _Ranges:
    histograms = {
        group: {name: ranges.Histogram(low.min(), high.max()) for name in group.names}
        for group, (low, high) in observed.items()
    }
    for batch in batches():
        for members in histograms.values():
            for name, histogram in members.items():
                histogram.add(batch[name])
    clipped: _Ranges = {}
    for group, (low, high) in observed.items():
        members = histograms[group]
        limits = [
            each.percentile_range() if method == "percentile" else each.least_error_range(platform)
            for each in members.values()
        ]
        clipped[group] = np.maximum(low, np.min(limits)), np.minimum(high, np.max(limits))
    return clipped
