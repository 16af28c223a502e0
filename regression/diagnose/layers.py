"""What quantisation costs at each layer: `fixed` against `float`.

Every passing run makes this table, so it imports nothing that only a mismatch needs.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable

import numpy as np

from regression.core.compare import Values, finite, snr_db
from regression.core.entry import LayerEntry
from regression.core.errors import RegressionError
from regression.core.feeding import to_real, to_stored
from regression.core.result import Array, Result
from regression.core.trace import Trace
from regression.diagnose import spans
from regression.graph import Graph, Node, Tensor, ops
from regression.graph.ops.host import is_stateful
from regression.graph.visibility import Visibility
from regression.model import Model

# Noise as a share of the signal: 3 dB and 10 dB.
_UNRELATED, _SOUND = 0.5, 0.1
_NO_NOISE = 1e-10
_LOST_SHARE, _LOST_BELOW_DB = 0.8, 20


def layer_table(model: Model, float_dump: Result | None, fixed_dump: Result | None) -> list[LayerEntry]:
    """Every node in graph order, with figures where the float stage has the same tensor.

    Accumulated SNR holds the fixed stage's tensor to the float one. Isolated SNR does the same for the node
    fed the float stage's own inputs, quantised. With no graph, the noise that a layer adds stands in.
    """
    built = model.workspace.built
    if built is None or built.graph is None:
        return _with_added_noise(_by_name(model, float_dump, fixed_dump), file_graph(model))
    graph = built.graph
    reals, fixed = (_real_tensors(dump, graph, graph.tensors) for dump in (float_dump, fixed_dump))
    if float_dump and model.float_path != model.path:
        from regression.diagnose import float_twin

        # A float model that only its runtime can read still gives the outputs.
        with contextlib.suppress(RegressionError):
            reals = float_twin.paired(model, float_dump.floats, fixed, reals)
    # Calibration leaves out what no reader can tell apart. That is neither noise nor saturation.
    visibility = Visibility(graph)
    reals = {name: visibility.seen(name, values) for name, values in reals.items() if name in graph.tensors}
    isolated = {span.output: span for span in spans.spans(graph, reals, reals)}
    layers = []
    for node in graph.nodes:
        if not node.outputs:
            continue
        tensor = graph.tensors[node.outputs[0]]
        layer = _entry(node, graph)
        if (real := reals.get(tensor.name)) is not None:
            if tensor.name in fixed:
                layer["snr_db"] = _snr(real, visibility.seen(tensor.name, fixed[tensor.name]))
            if (alone := _alone(graph, isolated[tensor.name], reals)) is not None:
                layer["isolated_snr_db"] = _snr(real, visibility.seen(tensor.name, alone))
                if note := _lost_activation(real, alone):
                    layer["note"] = note
            if tensor.quantization:
                layer["saturation"] = _saturation(real, tensor)
        layers.append(layer)
    return layers


def _lost_activation(real: Array, alone: Array) -> str | None:
    """The float model stops at a limit, the node goes past it, and little else is wrong."""
    noise = np.square(np.subtract(alone, real, dtype=np.float64))
    for name, limit, held, past in (
        ("Relu", "below 0", real.min() == 0, alone < 0),
        ("Relu6", "above 6", real.max() == 6, alone > 6),
    ):
        if held and noise[past].sum() > _LOST_SHARE * noise.sum() and snr_db(real, alone) < _LOST_BELOW_DB:
            return f"It gives values {limit}, where the float model has none, so a {name} was lost."
    return None


def _entry(node: Node, graph: Graph) -> LayerEntry:
    tensor = graph.tensors[node.outputs[0]]
    return LayerEntry(
        node=node.name,
        tensor=tensor.name,
        op=node.file_op or node.op,
        on_device=not node.on_host,
        macs=ops.macs(node, graph),
        output_bytes=tensor.spec.nbytes,
        weight_bytes=sum(
            each.nbytes for key, each in node.arrays.items() if key not in ("weight_scale", "model")
        ),
    )


def real_values(dump: Result | None, tensor: Tensor) -> Array | None:
    """A float twin may have a tensor of the same name that is something else, so the shape must fit."""
    values = Values.of(dump, tensor.name) if dump and not tensor.internal else Values()
    if values.stored is None or values.stored.shape[1:] != tensor.shape or not values.stored.size:
        return None
    return values.real()


def _real_tensors(dump: Result | None, graph: Graph, names: Iterable[str]) -> dict[str, Array]:
    variables = [graph.tensors[name] for name in names if graph.tensors[name].data is None]
    return {each.name: values for each in variables if (values := real_values(dump, each)) is not None}


def shown_in_float(graph: Graph, stage: Trace, names: Iterable[str]) -> dict[str, Array]:
    """What a stage was fed, and those of these tensors that it shows, for a replay of the file's nodes."""
    fed = {name: to_real(values, graph.tensors[name]) for name, values in stage.inputs.items()}
    return fed | _real_tensors(stage.result, graph, names)


def _snr(expected: Array, actual: Array) -> float | None:
    """Null stands for equal values, so noise on no signal counts as 0 dB."""
    count = min(len(expected), len(actual))
    snr = snr_db(expected[:count], actual[:count])
    return finite(snr if math.isfinite(snr) or snr > 0 else 0.0)


def _alone(graph: Graph, span: spans.Span, reals: dict[str, Array]) -> Array | None:
    if not set(span.inputs) <= reals.keys() or any(map(is_stateful, span.nodes)):
        return None
    try:
        operands = {name: to_stored(reals[name], graph.tensors[name]) for name in span.inputs}
        return to_real(spans.run(graph, span, operands), graph.tensors[span.output])
    except RegressionError:
        return None


def _saturation(real: Array, tensor: Tensor) -> float:
    assert tensor.quantization is not None
    scale, zero_point = tensor.quantization.aligned(tensor.shape)
    limits = np.iinfo(tensor.dtype)
    # A whole step beyond: rounding the zero point alone moves the range by up to half of one.
    low, high = ((limit - zero_point) * scale for limit in (limits.min - 1, limits.max + 1))
    return round(float(np.mean((real < low) | (real > high))), 6)


def file_graph(model: Model) -> Graph | None:
    """The model file's own structure, which needs no quantiser. A compiled model has none to read."""
    try:
        return model.source_graph
    except RegressionError:
        return None


def _by_name(model: Model, float_dump: Result | None, fixed_dump: Result | None) -> list[LayerEntry]:
    """The file's nodes, then the tensors that only the two dumps know."""
    graph = file_graph(model)
    layers = {node.outputs[0]: _entry(node, graph) for node in graph.nodes if node.outputs} if graph else {}
    for layer in layers.values():
        layer["on_device"], layer["weight_bytes"] = True, 0
    names = list(float_dump.fixed | float_dump.floats) if float_dump else []
    for name in names:
        values = Values.of(fixed_dump, name) if fixed_dump and name not in model.inputs.names else Values()
        if values.stored is None or (values.stored.dtype.kind != "f" and not values.is_quantized):
            continue
        tensor = Tensor(name, values.stored.shape[1:], values.stored.dtype, values.quantization)
        if (real := real_values(float_dump, tensor)) is None:
            continue
        unknown = LayerEntry(
            node=name, tensor=name, op="", on_device=True, macs=0, output_bytes=0, weight_bytes=0
        )
        layer = layers.setdefault(name, unknown)
        layer["output_bytes"], layer["snr_db"] = tensor.spec.nbytes, _snr(real, values.real())
        if tensor.dtype.kind in "iu":
            layer["saturation"] = _saturation(real, tensor)
    if graph and all(layer["op"] for layer in layers.values()):
        return list(layers.values())
    order = {name: index for index, name in enumerate(names)}
    return sorted(layers.values(), key=lambda layer: order.get(layer["tensor"], 0))


def _with_added_noise(layers: list[LayerEntry], graph: Graph | None) -> list[LayerEntry]:
    """The noise that a layer has beyond the most that any layer before it handed on.

    Noise does not vanish. So a tensor that shares nothing with the float one, while all that follow it
    are sound, was paired with the wrong tensor or in the wrong layout, and its figures are dropped.
    """
    measured = {layer["tensor"]: layer for layer in layers if "snr_db" in layer}
    doubted = set(measured)
    while doubted:
        sources = _sources(list(measured), graph)
        doubted = {name for name in measured if _is_no_pair(name, measured, sources)}
        for name in doubted:
            layer = measured.pop(name)
            del layer["snr_db"]
            layer.pop("saturation", None)
    for name, layer in measured.items():
        inherited = max((_noise(measured[source]) for source in sources[name]), default=0)
        added = _noise(layer) - inherited
        layer["added_snr_db"] = round(-10 * math.log10(max(added, _NO_NOISE)), 2)
    return layers


def _noise(layer: LayerEntry) -> float:
    """As a share of the signal's power."""
    return 0 if layer["snr_db"] is None else 10 ** (-layer["snr_db"] / 10)


def _sources(measured: list[str], graph: Graph | None) -> dict[str, set[str]]:
    """For each measured tensor, the nearest measured ones that it is made from. With no graph, the last."""
    sources = {name: set(measured[max(position - 1, 0) : position]) for position, name in enumerate(measured)}
    for span in spans.spans(graph, sources, sources) if graph else ():
        sources[span.output] = sources.keys() & span.inputs
    return sources


def _is_no_pair(name: str, measured: dict[str, LayerEntry], sources: dict[str, set[str]]) -> bool:
    if _noise(measured[name]) < _UNRELATED:
        return False
    readers = [reader for reader, before in sources.items() if name in before]
    return bool(readers) and all(_noise(measured[reader]) < _SOUND for reader in readers)
