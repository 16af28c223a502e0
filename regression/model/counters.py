"""Counters over many batches, for hooks and functions that know only of the batch at hand."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from regression.core.result import Batch, Result


class _Totals(NamedTuple):
    samples: int
    counters: Mapping[str, Any]
    layers: Mapping[str, Mapping[str, Any]]


def may_be_a_total(counter: str) -> bool:
    """Whether its name leaves open how the figures of several batches combine."""
    return not counter.endswith(("_per_sample", "_bytes"))


class RunningCounters:
    """Layers' counters and `*_per_sample` are means. Any other may be a peak, so the largest stands."""

    def __init__(self) -> None:
        # By the sample that each batch ended before, since a batch may be asked for again at another level.
        self._totals: dict[int, _Totals] = {}

    def including(self, batch: Batch, result: Result) -> Result:
        """A copy of the batch's result, whose counters cover the samples since the first."""
        samples, whole = batch.count, copy.copy(result)
        if ends := [end for end in self._totals if end <= batch.start]:  # A run may leave samples out.
            earlier, counters, layers = self._totals[max(ends)]
            samples += earlier
            share = batch.count / samples
            whole.counters = _merged(counters, result.counters, share, are_means=False)
            whole.layer_counters = {
                name: _merged(
                    layers.get(name, {}), result.layer_counters.get(name, {}), share, are_means=True
                )
                for name in {**layers, **result.layer_counters}
            }
        self._totals[batch.start + batch.count] = _Totals(samples, whole.counters, whole.layer_counters)
        return whole


def _merged(
    earlier: Mapping[str, Any], latest: Mapping[str, Any], share: float, *, are_means: bool
) -> dict[str, Any]:
    merged = {**earlier, **latest}
    for name in earlier.keys() & latest.keys():
        old: Any = earlier[name]
        new: Any = latest[name]
        if all(isinstance(value, numbers.Real) for value in (old, new)) and old != new:
            is_mean = are_means or name.endswith("_per_sample")
            merged[name] = float(old) + (float(new) - float(old)) * share if is_mean else max(old, new)
    return merged
