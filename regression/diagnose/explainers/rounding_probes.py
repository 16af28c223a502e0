"""Samples made so that rounding rules which agree on all ordinary ones must disagree.

float32 rounding differs from exact rounding in a few sums in a million. Those sums can be listed, and for a
layer that reads the model's input, an input can be made that gives one of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from regression.core.result import Array
from regression.graph import Graph, Node, numerics, ops
from regression.graph.ops.base import zero_point
from regression.graph.ops.linear import Conv, Dense
from regression.graph.traits import Trait, has

_PROBES_PER_RULE, _MOST_ATTEMPTS = 2, 16
_MOST_CODES = 512
_NUDGES = range(-8, 9)


def probes(graph: Graph, node: Node, rules: Collection[str]) -> Iterator[tuple[str, Array]]:
    """The name of a model input, and one sample of codes for it on which some of `rules` differ at `node`."""
    layer = None if node.on_host else ops.operator(node, graph)
    if not isinstance(layer, Conv | Dense) or not (source := _source(graph, node.inputs[0])):
        return
    tensor, index = graph.tensors[source[0]], source[1]
    limits, zero = np.iinfo(tensor.dtype), zero_point(layer.input)

    def made(other: Node) -> Iterator[tuple[str, Array]]:
        for channel, total in _telling_sums(layer, first, other)[:_MOST_ATTEMPTS]:
            places, weights = _window(layer, index, channel), node.arrays["weights"][channel].ravel()
            usable = (places >= 0) & (weights != 0)
            wanted = total - int(node.arrays["bias"][channel])
            steps = _solve(weights[usable].astype(np.int64), wanted, limits.min - zero, limits.max - zero)
            if steps is not None:
                codes = np.full(tensor.size, zero, tensor.dtype)
                codes[places[usable]] = steps + zero
                yield tensor.name, codes.reshape(tensor.shape)

    first, *others = (ops.with_rounding(node, graph, rule) for rule in rules)
    if "float32" in rules:
        others.append(node.changed({"rounding": "float32"}))
    for other in others:
        yield from itertools.islice(made(other), _PROBES_PER_RULE)


def _source(graph: Graph, name: str) -> tuple[str, Array] | None:
    """The model input that a tensor only rearranges, and each element's flat index in that input."""
    tensor = graph.tensors[name]
    if name in graph.inputs:
        return name, np.arange(tensor.size).reshape(1, *tensor.shape)
    node = graph.producers.get(name)
    if node is None or not has(node.op, Trait.VIEW) or not (found := _source(graph, node.inputs[0])):
        return None
    return found[0], ops.run_integer(node, graph, [found[1]])[0]


def _telling_sums(layer: Conv | Dense, first: Node, second: Node) -> list[tuple[int, int]]:
    """Channels and sums on which two forms of the layer disagree. Each is halfway between two codes."""
    bias, (low, high) = layer.arrays["bias"], layer.attrs["clamp"]

    def factor(node: Node) -> tuple[Array, Array]:
        multiplier, shift = (node.arrays[key].reshape(-1, 1) for key in ("multiplier", "shift"))
        return np.broadcast_to(multiplier, (len(bias), 1)), np.broadcast_to(shift, (len(bias), 1))

    multiplier, shift = factor(first)
    middles = np.arange(low, high, max((high - low) // _MOST_CODES, 1)) - zero_point(layer.output) + 0.5
    below = np.floor(middles / np.ldexp(np.maximum(multiplier, 1).astype(np.float64), shift - 31))
    sums = np.concatenate([below, below + 1], axis=1).clip(-(2**31), 2**31 - 1).astype(np.int64)
    one, other = (numerics.rescale(sums, *factor(node), node.attrs["rounding"]) for node in (first, second))
    found = [(int(row), int(sums[row, column])) for row, column in np.argwhere(one != other)]
    # The nearer a sum is to the bias, the likelier an input can reach it.
    return sorted(found, key=lambda each: abs(each[1] - int(bias[each[0]])))


def _window(layer: Conv | Dense, index: Array, channel: int) -> Array:
    """What the channel's weights meet at the middle of the output, with -1 for padding."""
    weights = layer.arrays["weights"]
    if isinstance(layer, Dense):
        return index.ravel()[: weights.shape[1]]
    geometry, depth = layer.geometry, weights.shape[3]
    windows = geometry.windows(geometry.padded(geometry.images(index), np.int64, -1))
    first = channel // (len(weights) // layer.groups) * depth
    return windows[0, geometry.rows // 2, geometry.columns // 2, :, :, first : first + depth].ravel()


def _solve(weights: Array, wanted: int, low: int, high: int) -> Array | None:
    """Steps within the limits whose products with the weights add up to `wanted`. It may miss a solution.

    The largest weights take as much as they can. Then two steps at a time are moved to clear the remainder.
    """
    steps = np.zeros(len(weights), np.int64)
    order = np.argsort(-np.abs(weights))
    for place in order:
        steps[place] = np.clip(round(wanted / weights[place]), low, high)
        wanted -= int(steps[place] * weights[place])
    for place, nudge in itertools.product(order[::-1][:16], _NUDGES):
        extra, rest = np.divmod(wanted - nudge * weights[place], weights)
        fits = (rest == 0) & (low <= steps + extra) & (steps + extra <= high)
        fits[place] = False
        if fits.any() and low <= steps[place] + nudge <= high:
            steps[fits.argmax()] += extra[fits.argmax()]
            steps[place] += nudge
            return steps
    return None if wanted else steps
