"""Why quantisation cost too much: the causes that the values show, the costliest layers, and then advice."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from regression.core.compare import snr_db
from regression.core.entry import LayerEntry
from regression.core.feeding import to_real
from regression.core.phrases import short
from regression.core.result import Array, Quantization
from regression.core.trace import Trace
from regression.diagnose import spans
from regression.diagnose.causes import Cause
from regression.diagnose.layers import file_graph, real_values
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
_CALIBRATION_SAMPLES = 32
_STEPS_IF_UNKNOWN = 255


class Loss(NamedTuple):
    """`layers` have the costliest marked."""

    lines: list[str]
    layers: list[LayerEntry]


class _Reason(NamedTuple):
    cause: Cause
    evidence: str
    cure: str


def explain_loss(
    model: Model, layers: Sequence[LayerEntry], reference: Trace | None, stage: Trace | None
) -> Loss:
    """`reference` and `stage` are the dumps that `layers` were measured on."""
    if stage and model.build.graph is None and (graph := file_graph(model)):
        layers = _replayed(layers, graph, stage)
    ranked = _ranked(layers)
    reasons: dict[Cause, _Reason] = {}
    if reference and not any("note" in layer for layer in ranked[:1]):
        for reason in _Search(model, ranked, reference, stage).reasons():
            reasons.setdefault(reason.cause, reason)
    lines = []
    for reason in reasons.values():
        lines += [f"Cause: {reason.cause}.", f"  {reason.evidence}", f"  {reason.cure}"]
    lines += _ranking(layers, ranked)
    if ranked and "note" in ranked[0]:
        lines.append(
            "More bits will not help. Check that layer's activation and zero point in the quantised file."
        )
    else:
        lines.append(_advice(model))
    named = {layer["tensor"] for layer in ranked}
    return Loss(lines, [layer | {"costly": True} if layer["tensor"] in named else layer for layer in layers])


def _replayed(layers: Sequence[LayerEntry], graph: Graph, stage: Trace) -> list[LayerEntry]:
    """Each layer against the file's nodes, run in float on the stage's own inputs to it.

    The table only subtracts the noise of its inputs, and so blames a layer that amplifies that noise.
    """
    values = {name: to_real(given, graph.tensors[name]) for name, given in stage.inputs.items()}
    for name in {layer["tensor"] for layer in layers if "snr_db" in layer} & graph.tensors.keys():
        if (shown := real_values(stage.result, graph.tensors[name])) is not None:
            values[name] = shown
    added = {}
    for span in spans.spans(graph, values, values):
        if (
            any(node.on_host or is_stateful(node) for node in span.nodes)
            or not {*span.inputs} <= values.keys()
        ):
            continue
        made = {name: values[name] for name in span.inputs}
        for node in span.nodes:
            results = ops.run_float(node, graph, spans.operands(graph, node, made))
            made.update(zip(node.outputs, results, strict=True))
        if not math.isnan(snr := snr_db(made[span.output], values[span.output])):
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


class _Span(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> _Span:
        """With zero, as a quantiser takes it."""
        return cls(min(float(values.min()), 0), max(float(values.max()), 0))

    @classmethod
    def of_codes(cls, quantization: Quantization) -> _Span:
        limits = np.iinfo(quantization.dtype)
        ends = [(limit - quantization.zero_point) * quantization.scale for limit in (limits.min, limits.max)]
        return cls(float(np.min(ends[0])), float(np.max(ends[1])))

    @property
    def width(self) -> float:
        return self.high - self.low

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


def _is_drowned(values: Array, span: _Span, steps: int) -> bool:
    """Whether the values fill a sliver of the span, and rounding them to its steps ruins them."""
    if not values.size or not 0 < _Span.of(values).width < _SLIVER * span.width:
        return False
    step = span.width / steps
    return snr_db(values, np.rint(values / step) * step) < _HARMFUL_DB


class _Search:
    def __init__(
        self, model: Model, ranked: Sequence[LayerEntry], reference: Trace, stage: Trace | None
    ) -> None:
        self._model, self._reference, self._stage = model, reference, stage
        self._is_file = model.description.quantized
        self._graph = model.build.graph or file_graph(model)
        makers = {node.outputs[0]: node for node in self._graph.nodes if node.outputs} if self._graph else {}
        self._costly = [(layer, makers.get(layer["tensor"])) for layer in ranked]

    def reasons(self) -> Iterator[_Reason]:
        """An input that does not fit spoils every range after it, so the layers are then not asked."""
        if of_inputs := [reason for name in self._model.inputs.names if (reason := self._of_input(name))]:
            yield from of_inputs
            return
        for layer, node in self._costly:
            if node and (reason := self._of_weights(layer, node)):
                yield reason
            for name in (*(node.inputs if node else ()), layer["tensor"]):
                if name not in self._model.inputs.names and (reason := self._of_tensor(name, layer)):
                    yield reason

    def _quantization(self, name: str) -> Quantization | None:
        own = self._stage.values(name).quantization if self._stage else None
        return own or self._model.quantization.get(name)

    def _of_input(self, name: str) -> _Reason | None:
        values = self._reference.inputs.get(name)
        if values is None or values.dtype.kind != "f" or name in self._model.state or not values.size:
            return None
        quantization, calibration = self._quantization(name), None
        if not self._is_file:
            samples = SampleSet.of(self._model.calibration)
            calibration = samples.take(range(min(samples.count, _CALIBRATION_SAMPLES)))[name]
        if quantization:
            return self._of_range(name, values, _Span.of_codes(quantization), quantization, calibration)
        # With no scale to go by, only a calibration set that was read whole shows the range.
        if calibration is not None and samples.count <= _CALIBRATION_SAMPLES:
            return self._of_range(name, values, _Span.of(calibration), None, calibration)
        return None

    def _of_tensor(self, name: str, layer: LayerEntry) -> _Reason | None:
        tensor = self._graph.tensors.get(name) if self._graph else None
        values = real_values(self._reference.result, tensor) if tensor and tensor.data is None else None
        is_harmed = (_own_snr(layer) or 0) < 2 * _HARMFUL_DB
        # A model's few high scores are its point, and no outliers.
        if values is None or values.dtype.kind != "f" or not is_harmed or self._is_a_score(name):
            return None
        if self._model.build.graph:
            values = Visibility(self._model.graph).seen(name, values)
        quantization = self._quantization(name)
        if quantization is None and self._model.build.graph:
            return None
        span = _Span.of_codes(quantization) if quantization else _Span.of(values)
        return self._of_range(name, values, span, quantization, None)

    def _is_a_score(self, name: str) -> bool:
        makers = (node for node in (self._graph.nodes if self._graph else ()) if name in node.outputs)
        return any(node.file_op.lower() in ("softmax", "sigmoid", "logistic") for node in makers)

    def _of_range(
        self,
        name: str,
        values: Array,
        span: _Span,
        quantization: Quantization | None,
        calibration: Array | None,
    ) -> _Reason | None:
        if not np.isfinite(values).all() or (quantization and quantization.axis is not None):
            return None
        own, bulk = _Span.of(values), _bulk(values)
        steps = (1 << np.iinfo(quantization.dtype).bits) - 1 if quantization else _STEPS_IF_UNKNOWN
        covers = f"The range of {short(name)} is {span}"
        both = f"{covers}, and its values on the samples run from {own}."
        if snr_db(values, values.clip(*span)) < _HARMFUL_DB:
            return _Reason(Cause.RANGE_MISFIT, both, self._cure_for_range(clips=True))
        if not _is_drowned(bulk, span, steps):
            return None
        has_own_outliers = bulk.size >= _FEWEST_VALUES // 2 and own.width > span.width / 4
        if has_own_outliers or (calibration is not None and _is_drowned(_bulk(calibration), span, steps)):
            evidence = f"{covers}, but 99% of its values lie from {_Span.of(bulk)}."
            return _Reason(Cause.OUTLIERS, evidence, self._cure_for_outliers())
        if _is_drowned(values, span, steps):
            return _Reason(Cause.RANGE_MISFIT, both, self._cure_for_range(clips=False))
        return None

    def _of_weights(self, layer: LayerEntry, node: Node) -> _Reason | None:
        weights, scales = node.arrays.get("weights"), node.arrays.get("weight_scale")
        if weights is None or scales is None or np.ptp(scales) or weights.ndim < 2:
            return None
        peaks = np.abs(weights.astype(np.int64)).reshape(len(weights), -1).max(axis=1)
        starved = int(np.count_nonzero(peaks <= _SLIVER * peaks.max()))
        if 4 * starved < len(peaks) or (_own_snr(layer) or 0) > 1.5 * _HARMFUL_DB:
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
