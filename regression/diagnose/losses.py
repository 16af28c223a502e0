"""Why quantisation cost too much: the causes that the values show, the costliest layers, and then advice."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regression.core.compare import snr_db
from regression.core.entry import LayerEntry
from regression.core.phrases import short
from regression.core.result import Array, Quantization, Tensors
from regression.core.trace import Trace
from regression.diagnose import spans
from regression.diagnose.causes import Cause
from regression.diagnose.layers import file_graph, real_values, shown_in_float
from regression.graph import Graph, Node, ops
from regression.graph.ops.host import is_stateful
from regression.graph.visibility import Visibility
from regression.model import Model
from regression.samples import SampleSet

_RANKED = 5
_NO_LOSS_DB = 100
# A cause is named only where it alone would hold a tensor below this.
_HARMFUL_DB = 20
# Values that fill less than this share of a range lose four bits.
_SLIVER = 1 / 16
_BULK_PERCENTILES = (0.5, 99.5)
_FEWEST_VALUES, _MOST_VALUES = 200, 1 << 20
_SAMPLES_READ = 32


class Loss(NamedTuple):
    """`layers` have the costliest marked, and the first cause as a note on the worst."""

    lines: list[str]
    layers: list[LayerEntry]


class _Reason(NamedTuple):
    cause: Cause
    evidence: str
    cure: str

    @property
    def lines(self) -> list[str]:
        return [f"Cause: {self.cause}.", f"  {self.evidence}", f"  {self.cure}"]


def explain_loss(
    model: Model,
    layers: Sequence[LayerEntry],
    reference: Trace | None,
    stage: Trace | None,
    samples: SampleSet,
) -> Loss:
    """`reference` and `stage` are the dumps that `layers` were measured on: the first of the `samples`."""
    if stage and model.build.graph is None and (graph := file_graph(model)):
        layers = _replayed(layers, graph, stage)
    ranked = _ranked(layers)
    marked = {layer["tensor"]: layer | {"costly": True} for layer in ranked}
    lines = list(_ranking(layers, ranked))
    if ranked and "note" in ranked[0]:
        lines.append(
            "More bits will not help. Check that layer's activation and zero point in the quantised file."
        )
    else:
        reasons = _CauseSearch(model, reference, stage).reasons(ranked, samples) if reference else []
        lines = [*(line for reason in reasons for line in reason.lines), *lines]
        # A file's only cure is to be quantised again, and a cause has already said how.
        if not (reasons and model.description.quantized):
            lines.append(_advice(model))
        if reasons and ranked:
            marked[ranked[0]["tensor"]]["note"] = f"Cause: {reasons[0].cause}. {reasons[0].evidence}"
    return Loss(lines, [marked.get(layer["tensor"], layer) for layer in layers])


def _replayed(layers: Sequence[LayerEntry], graph: Graph, stage: Trace) -> list[LayerEntry]:
    """Each layer against the file's nodes, run in float on the stage's own inputs to it.

    The table only subtracts the noise of its inputs, and so blames a layer that amplifies that noise.
    """
    measured = {layer["tensor"] for layer in layers if "snr_db" in layer}
    values = shown_in_float(graph, stage, measured & graph.tensors.keys())
    added = {}
    for span in spans.spans(graph, values, values):
        is_replayable = not any(node.on_host or is_stateful(node) for node in span.nodes)
        if is_replayable and set(span.inputs) <= values.keys():
            snr = snr_db(spans.run(graph, span, values, ops.run_float), values[span.output])
            if not math.isnan(snr):
                added[span.output] = round(min(max(snr, -_NO_LOSS_DB), _NO_LOSS_DB), 2)
    replayed = [layer.copy() for layer in layers]
    for layer in replayed:
        if layer["tensor"] in added:
            layer["added_snr_db"] = added[layer["tensor"]]
        elif layer["tensor"] not in graph.tensors:
            # It lies inside a fused node, where a tool may show the value from before or after the Relu.
            layer.pop("added_snr_db", None)
    return replayed


def _own_snr(layer: LayerEntry) -> float | None:
    return layer.get("isolated_snr_db", layer.get("added_snr_db"))


def _ranked(layers: Sequence[LayerEntry]) -> list[LayerEntry]:
    lossy = [layer for layer in layers if "snr_db" in layer and _own_snr(layer) is not None]
    return sorted(lossy, key=lambda layer: _own_snr(layer) or 0)[:_RANKED]


def _ranking(layers: Sequence[LayerEntry], ranked: Sequence[LayerEntry]) -> Iterator[str]:
    if layers:
        yield f"{sum('snr_db' in layer for layer in layers)} of {len(layers)} layers compared."
    is_isolated = any("isolated_snr_db" in layer for layer in ranked)
    if ranked:
        measure = "isolated SNR" if is_isolated else "the noise that each adds"
        yield f"Layers that cost the most, by {measure}:"
    for layer in ranked:
        op = f" ({layer['op']})" if layer["op"] else ""
        figures = [f"{_own_snr(layer):.1f} dB {'isolated' if is_isolated else 'added'}"]
        if layer["snr_db"] is not None:
            figures.append(f"{layer['snr_db']:.1f} dB accumulated")
        if "saturation" in layer:
            figures.append(f"{layer['saturation']:.1%} saturated")
        yield f"  {layer['node']!r}{op}: {', '.join(figures)}"
        if "note" in layer:
            yield f"    {layer['note']}"


def _advice(model: Model) -> str:
    if model.description.quantized:
        return (
            "The scales are part of the file. Quantise the float model again, with these layers in 16 bits."
        )
    if model.build.choices or model.build.forces:
        return "`regression tune` looks for the cheapest settings that meet the case's limits."
    return "This toolchain declares no settings to tune. Give these layers more bits in its own way."


class _Range(NamedTuple):
    low: float
    high: float
    bits: int = 16
    """Where they are not known, the most that a chip is likely to have."""

    @classmethod
    def of(cls, values: Array) -> _Range:
        """With zero, as a quantiser takes it."""
        return cls(min(float(values.min()), 0), max(float(values.max()), 0))

    @classmethod
    def of_codes(cls, quantization: Quantization) -> _Range:
        limits = np.iinfo(quantization.dtype)
        ends = [(limit - quantization.zero_point) * quantization.scale for limit in (limits.min, limits.max)]
        return cls(float(np.min(ends[0])), float(np.max(ends[1])), limits.bits)

    @property
    def width(self) -> float:
        return self.high - self.low

    def drowns(self, values: Array) -> bool:
        """Whether the values fill a sliver of it, and rounding them to its steps ruins them."""
        if not values.size or not 0 < _Range.of(values).width < _SLIVER * self.width:
            return False
        step = self.width / ((1 << self.bits) - 1)
        return snr_db(values, np.rint(values / step) * step) < _HARMFUL_DB

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}"


def _bulk(values: Array) -> Array:
    """Without the extremes, and without the zeros of a Relu, which any scale holds."""
    flat: Array = values[values != 0]
    flat = flat[:: 1 + flat.size // _MOST_VALUES]
    if flat.size < _FEWEST_VALUES:
        return flat
    low, high = np.percentile(flat, _BULK_PERCENTILES)
    return np.asarray(flat[(flat >= low) & (flat <= high)])


def _is_a_score(graph: Graph, name: str) -> bool:
    """A model's few high scores are its point, and no outliers."""
    node = graph.producers[name]
    while spans.only_passes_on(node) and node.inputs[0] in graph.producers:
        node = graph.producers[node.inputs[0]]
    return node.file_op.lower() in ("softmax", "sigmoid", "logistic")


def _some(samples: SampleSet) -> Tensors:
    """From all over the set, which may be sorted by class or begin with silence."""
    return samples.take(np.linspace(0, samples.count - 1, min(samples.count, _SAMPLES_READ)).round())


class _CauseSearch:
    def __init__(self, model: Model, reference: Trace, stage: Trace | None) -> None:
        self._model, self._reference, self._stage = model, reference, stage
        self._is_file = model.description.quantized
        self._graph = model.build.graph or file_graph(model)

    def reasons(self, ranked: Sequence[LayerEntry], samples: SampleSet) -> list[_Reason]:
        """One for each cause. An input that does not fit spoils every range after it, so it comes alone."""
        inputs = {
            name: values
            for name, values in _some(samples).items()
            if values.dtype.kind == "f" and values.size and name not in self._model.state
        }
        reasons = [reason for name, values in inputs.items() if (reason := self._of_input(name, values))]
        if not reasons and any(self._starts_weakly(name, values) for name, values in inputs.items()):
            evidence = "The layers are measured on the first samples, which are far weaker than the others."
            return [_Reason(Cause.UNKNOWN, evidence, "Put typical samples first, to see where the loss is.")]
        if not reasons and self._graph:
            reasons = [reason for layer in ranked for reason in self._of_layer(self._graph, layer) if reason]
        first: dict[Cause, _Reason] = {}
        for reason in reasons:
            first.setdefault(reason.cause, reason)
        return list(first.values())

    def _starts_weakly(self, name: str, values: Array) -> bool:
        bulk = _bulk(values)
        return bool(bulk.size) and 4 * _Range.of(self._reference.inputs[name]).width < _Range.of(bulk).width

    def _quantization(self, name: str) -> Quantization | None:
        own = self._stage.values(name).quantization if self._stage else None
        return own or self._model.quantization.get(name)

    @cached_property
    def _has_8_bits(self) -> bool:
        """A stage that states no scales may compute in 16 bits or in float, so a tensor must show it."""

        def has_few_values(trace: Trace, name: str) -> bool:
            return np.unique(np.ravel(trace.values(name).real())[:_MOST_VALUES]).size <= 256

        return self._stage is not None and any(
            has_few_values(self._stage, name) and not has_few_values(self._reference, name)
            for name in set(self._stage.names) & set(self._reference.names)
        )

    def _range(self, name: str, calibrated_on: Array | None) -> _Range | None:
        """What the tensor's codes cover. With no scale to go by, that is what it was calibrated on."""
        if quantization := self._quantization(name):
            return _Range.of_codes(quantization) if quantization.axis is None else None
        if calibrated_on is None or self._model.build.graph:
            return None
        if self._has_8_bits:
            return _Range.of(calibrated_on)._replace(bits=8)
        return _Range.of(calibrated_on) if self._model.build.calibrated else None

    def _of_input(self, name: str, values: Array) -> _Reason | None:
        samples = SampleSet.of({} if self._is_file else self._model.calibration)
        calibration = _some(samples).get(name)
        covered = self._range(name, calibration if samples.count <= _SAMPLES_READ else None)
        return self._of_range(name, values, covered, calibration) if covered else None

    def _of_layer(self, graph: Graph, layer: LayerEntry) -> Iterator[_Reason | None]:
        node, snr = graph.producers.get(layer["tensor"]), _own_snr(layer) or 0
        if node and snr <= 1.5 * _HARMFUL_DB:
            yield self._of_weights(graph, node)
        if node and snr < 2 * _HARMFUL_DB:
            made = [name for name in (*node.inputs, layer["tensor"]) if name in graph.producers]
            yield from (self._of_tensor(graph, name) for name in made if not _is_a_score(graph, name))

    def _of_tensor(self, graph: Graph, name: str) -> _Reason | None:
        values = real_values(self._reference.result, graph.tensors[name])
        if values is None or values.dtype.kind != "f":
            return None
        if self._model.build.graph:
            values = Visibility(graph).seen(name, values)
        covered = self._range(name, values)
        return self._of_range(name, values, covered, None) if covered else None

    def _of_range(
        self, name: str, values: Array, covered: _Range, calibration: Array | None
    ) -> _Reason | None:
        if not np.isfinite(values).all():
            return None
        own, bulk = _Range.of(values), _bulk(values)
        covers = f"The range of {short(name)} is {covered}"
        both = f"{covers}, and its values on the samples run from {own}."
        if snr_db(values, values.clip(covered.low, covered.high)) < _HARMFUL_DB:
            return _Reason(Cause.RANGE_MISFIT, both, self._cure_for_range(clips=True))
        if not covered.drowns(bulk):
            return None
        has_own_outliers = bulk.size >= _FEWEST_VALUES // 2 and own.width > covered.width / 4
        if has_own_outliers or (calibration is not None and covered.drowns(_bulk(calibration))):
            evidence = f"{covers}, but 99% of its values lie from {_Range.of(bulk)}."
            return _Reason(Cause.OUTLIERS, evidence, self._cure_for_outliers())
        if covered.drowns(values):
            return _Reason(Cause.RANGE_MISFIT, both, self._cure_for_range(clips=False))
        return None

    def _of_weights(self, graph: Graph, node: Node) -> _Reason | None:
        weights, scales = node.arrays.get("weights"), node.arrays.get("weight_scale")
        if weights is None or scales is None or np.ptp(scales) or weights.ndim < 2:
            return None
        peaks = np.abs(weights.astype(np.int64)).reshape(len(weights), -1).max(axis=1)
        # A pruned channel has no code either, but its output is as flat in float.
        is_live, name = peaks > 0, node.outputs[0]
        values, axis = (
            real_values(self._reference.result, graph.tensors[name]),
            spans.channel_axis(graph, name),
        )
        if values is not None and axis is not None and values.shape[axis + 1] == len(peaks):
            is_live |= np.ptp(np.moveaxis(values, axis + 1, 0).reshape(len(peaks), -1), axis=1) > 0
        starved = int(np.count_nonzero(is_live & (peaks <= _SLIVER * peaks.max())))
        if not starved or 4 * starved < np.count_nonzero(is_live):
            return None
        evidence = (
            f"{short(node.name)} has one scale for all its weights, under which {starved} of its "
            f"{len(peaks)} channels have no code above {int(_SLIVER * peaks.max())}."
        )
        cure = "Choose a platform with a scale for each channel, or equalise the channels before export."
        if self._is_file:
            cure = "Quantise the float model again with a scale for each channel."
        return _Reason(Cause.ONE_WEIGHT_SCALE, evidence, cure)

    def _cure_for_range(self, *, clips: bool) -> str:
        if self._is_file:
            return "Scale the samples as the file expects, or quantise the float model again on such data."
        cure = "Give `calibration` samples like the `inputs`, prepared in the same way."
        if clips and self._model.calibration_method != "minmax":
            cure += ' If they are, calibration_method = "minmax" clips nothing.'
        return cure

    def _cure_for_outliers(self) -> str:
        if self._is_file:
            return "Quantise the float model again, with the outliers clipped or this tensor in 16 bits."
        cures = []
        if {"calibration_method": "percentile"} in self._model.build.choices:
            cures.append('set calibration_method = "percentile" to clip them')
        elif self._model.build.choices:
            cures.append("let `regression tune` try the methods that clip them")
        if self._model.build.forces:
            key = "force_int16" if "force_int16" in self._model.build.forces else "force_float"
            cures.append(f"list the nodes around it in `{key}` to keep them")
        return ", or ".join(["If they are mistakes, remove them from the calibration", *cures]) + "."
