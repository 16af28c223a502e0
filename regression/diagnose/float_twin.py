"""Which tensor of a float model stands for which of its quantised twin, whose converter renamed them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from regression import frontends
from regression.core import pairing
from regression.core.compare import snr_db
from regression.core.result import Array
from regression.diagnose.spans import channel_axis, only_passes_on
from regression.graph import Graph, Node, ops, sharing
from regression.graph.traits import Trait, has
from regression.model import Model
from regression.model.interface import twin_names

# ONNX Runtime's quantiser makes several tensors of one, and keeps its name before these.
_SUFFIX = re.compile(r"(_(Quantize|Dequantize)Linear(_Output|_Input)?|_quantized)+$")
_FUSED = ("requantize", "quantize", "affine", "add", "mul", "reshape")
_SAME_WEIGHTS, _SAME_GAIN = 0.9, 0.1


class _Layers:
    """A graph's computing nodes. Converters differ in what they fuse, so each takes its followers along."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._readers = sharing.readers(graph)
        self.ends: dict[Node, str] = {}
        followers: set[Node] = set()
        for node in graph.nodes:
            if node.outputs and node not in followers and not only_passes_on(node):
                chain = [node, *self._followers(node)]
                followers.update(chain[1:])
                self.ends[node] = chain[-1].outputs[0]

    def _followers(self, node: Node) -> Iterator[Node]:
        """A bias, a batch norm, a clamp or a change of scale."""
        tensors, name = self.graph.tensors, node.outputs[0]
        while len(readers := set(self._readers[name])) == 1 and name not in self.graph.outputs:
            [node] = readers
            if node.op not in _FUSED or tensors[node.outputs[0]].shape != tensors[name].shape:
                return
            if any(each != name and tensors[each].data is None for each in node.inputs):
                return
            yield node
            name = node.outputs[0]

    def kind(self, node: Node) -> tuple[str, int, int]:
        op = node.file_op.lower().replace("_", "") if node.on_host else node.op
        weights = node.arrays["weights"].size if has(node.op, Trait.WEIGHTED) else 0
        return "reduce" if op == "average_pool" else op, self.graph.tensors[self.ends[node]].size, weights

    def sources(self, node: Node, numbers: Mapping[Node, int]) -> set[int]:
        """The nearest paired nodes upstream, by the numbers that both graphs share."""
        found, seen, waiting = set(), set(), list(node.inputs)
        while waiting:
            producer = self.graph.producers.get(waiting.pop())
            if producer and producer in numbers:
                found.add(numbers[producer])
            elif producer and producer not in seen:
                seen.add(producer)
                waiting += producer.inputs
        return found


def _real_weights(node: Node) -> Array:
    return np.asarray((node.arrays["weights"].T * np.ravel(node.arrays.get("weight_scale", 1.0))).T)


def _likeness(ours: Node, theirs: Node) -> float:
    """The cosine between two layers' weights, and 0 for nodes with none."""
    if not has(ours.op, Trait.WEIGHTED):
        return 0
    first, second = _real_weights(ours).ravel(), _real_weights(theirs).ravel()
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-30))


def _by_structure(mine: _Layers, other: _Layers) -> dict[Node, Node]:
    """Nodes pair if they are of one kind and size, and follow paired nodes or have the same weights."""
    free = defaultdict(list)
    for node in other.ends:
        free[other.kind(node)].append(node)
    numbers: dict[Node, int] = {}
    pairs = {}
    for number, node in enumerate(mine.ends):
        sources, candidates = mine.sources(node, numbers), free[mine.kind(node)]
        scores = [(other.sources(each, numbers) == sources) + _likeness(node, each) for each in candidates]
        if scores and max(scores) > _SAME_WEIGHTS:
            pairs[node] = candidates.pop(int(np.argmax(scores)))
            numbers[node] = numbers[pairs[node]] = number
    return pairs


def _gains(graph: Graph, pairs: Mapping[Node, Node]) -> dict[str, Array]:
    """The factor on each channel of a tensor, where the quantiser has equalised neighbouring layers.

    It scales one layer's output channels and divides the next one's weights by the same. Factors that do
    not cancel before the outputs are a fault, and then none is returned.
    """
    gains: dict[str, Array] = {}
    for node in graph.nodes:
        gain = next((gains[name] for name in node.inputs if name in gains), None)
        if has(node.op, Trait.WEIGHTED) and node in pairs:
            gain = _gain(_real_weights(node), _real_weights(pairs[node]), gain)
        if gain is not None:
            gains |= dict.fromkeys(node.outputs, gain)
    return gains if gains.keys().isdisjoint(graph.outputs) else {}


def _gain(ours: Array, theirs: Array, before: Array | None) -> Array | None:
    """By least squares for each output channel. None if that is about 1 for nearly all of them."""
    channels, depth = len(ours), ours.shape[-1]
    if before is not None and len(before) % depth == 0 and channels % (groups := len(before) // depth) == 0:
        by_output = np.repeat(before.reshape(groups, depth), channels // groups, axis=0)
        ours = ours * by_output.reshape(channels, *(1,) * (ours.ndim - 2), depth)
    ours, theirs = ours.reshape(channels, -1), theirs.reshape(channels, -1)
    gain = (ours * theirs).sum(axis=1) / np.maximum(np.square(theirs).sum(axis=1), 1e-30)
    return None if np.mean(np.abs(gain - 1) < _SAME_GAIN) > 0.8 else np.asarray(gain, np.float32)


def _twin_graph(model: Model) -> tuple[Graph, dict[str, str]]:
    """The float model, and our names for its outputs, which the float stage's results go by."""
    path, shapes = model.float_path, {}
    for port in frontends.describe(path).inputs:
        ours = model.inputs[model.interface.input_aliases[port.name]].shape
        sizes = ours if len(ours) == len(port.shape) else (1,) * len(port.shape)
        shapes[port.name] = [size or our for size, our in zip(port.shape, sizes, strict=True)]
    outputs = twin_names(model.description.outputs, frontends.describe(path, shapes).outputs, "output", path)
    return frontends.read_graph(path, shapes), outputs


def _arranged(values: Array, shape: tuple[int, ...], like: Array | None) -> Array | None:
    """In our shape. Where channels may have moved and the shape does not tell, the values do."""
    forms = [values, *((np.moveaxis(values, 2, -1), np.moveaxis(values, -1, 2)) if values.ndim > 3 else ())]
    sizes = [size for size in shape if size != 1]
    forms = [
        each.reshape(len(each), *shape) for each in forms if [n for n in each.shape[1:] if n != 1] == sizes
    ]
    if like is None or len(forms) < 2:
        return next(iter(forms), None)
    count = min(len(like), len(values))
    return max(forms, key=lambda each: snr_db(each[:count], like[:count]))


def paired(
    model: Model, floats: Mapping[str, Array], fixed: Mapping[str, Array], known: Mapping[str, Array]
) -> dict[str, Array]:
    """The float model's values under the names of the quantised model's tensors.

    `known` are those of equal name. The structure overrules them: a converter may give the name of a fused
    layer's result to the sum before its activation.
    """
    graph, (twin, outputs) = model.source_graph, _twin_graph(model)
    mine, other = _Layers(graph), _Layers(twin)
    pairs = _by_structure(mine, other)
    stems = {name: _SUFFIX.sub("", name) for name, each in graph.tensors.items() if each.data is None}
    ends = {other.ends[theirs]: stems[mine.ends[ours]] for ours, theirs in pairs.items()}
    stated = {outputs.get(theirs, theirs): ours for theirs, ours in ends.items()}
    partners = {ours: theirs for theirs, ours in pairing.pair(floats, stems.values(), stated=stated).items()}
    reals, gains = dict(known), _gains(graph, pairs)
    for name, stem in stems.items():
        if stem in partners and name not in graph.outputs:
            values = _arranged(floats[partners[stem]], graph.tensors[name].shape, fixed.get(name))
            if values is not None:
                reals[name] = _scaled(values, gains.get(name), channel_axis(graph, name))
    for node in filter(only_passes_on, graph.nodes):
        source, result = node.inputs[0], node.outputs[0]
        if source in reals and result not in graph.outputs and result not in mine.ends.values():
            reals[result] = reals[source] if node.on_host else ops.run_float(node, graph, [reals[source]])[0]
        elif node.op == "reshape" and result in reals and source not in reals:
            reals[source] = reals[result].reshape(-1, *graph.tensors[source].shape)
    return reals


def _scaled(values: Array, gain: Array | None, axis: int | None) -> Array:
    axis = -1 if axis is None else axis + 1
    if gain is None or values.shape[axis] != len(gain):
        return values
    return np.moveaxis(np.moveaxis(values, axis, -1) * gain, -1, axis)
