"""Fold nodes into their neighbours, so that no value is rounded that a device would not store."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from regression.core.ir import Node
from regression.core.result import Array
from regression.frontends.onnx.draft import Draft
from regression.graph.traits import Trait, has

Rule = Callable[[Draft, Node, Node], Node | None]
"""Given a node and the only reader of its result: one node for both, if there is one."""


def fuse_neighbours(draft: Draft) -> None:
    fuse_pairs(draft, _renamed, _affine, _clamp, _padding)


def fuse_pairs(draft: Draft, *rules: Rule) -> None:
    readers = {name: len(each) for name, each in draft.consumers().items()}
    done: dict[str, Node] = {}
    producers: dict[str, str] = {}
    for node in draft.nodes:
        source = node.inputs[0]
        first = done.get(producers.get(source, ""))
        if first and readers[source] == 1 and source not in draft.outputs and source not in node.inputs[1:]:
            fused = next(filter(None, (rule(draft, first, node) for rule in rules)), None)
            if fused and len(first.outputs) == 1:
                del done[first.name]
                node = fused
            elif fused:
                # The other results of the first node may be read before this point.
                done[first.name] = fused
                producers |= dict.fromkeys(fused.outputs, fused.name)
                continue
        done[node.name] = node
        producers |= dict.fromkeys(node.outputs, node.name)
    draft.nodes = list(done.values())


def redirected(draft: Draft, first: Node, second: Node) -> Node:
    """The first node, writing the second's result in place of what the second read."""
    outputs = tuple(second.outputs[0] if name == second.inputs[0] else name for name in first.outputs)
    return draft.merged(first, [second], outputs=outputs)


def _renamed(draft: Draft, first: Node, second: Node) -> Node | None:
    source, result = draft.tensors[second.inputs[0]], draft.tensors[second.outputs[0]]
    same = second.op == "reshape" and source.shape == result.shape and source.quantization is None
    return redirected(draft, first, second) if same else None


def _affine(draft: Draft, first: Node, second: Node) -> Node | None:
    """BatchNormalization, a bias and a scale, after a layer or after each other."""
    is_rounded = draft.tensors[second.inputs[0]].quantization and not draft.is_wide(second.inputs[0])
    if second.op != "affine" or "clamp" in first.attrs or is_rounded:
        return None
    factor, offset = second.arrays["weights"], second.arrays["bias"]
    if first.op == "affine":
        weights, bias = first.arrays["weights"] * factor, first.arrays["bias"] * factor + offset
        arrays = {"weights": np.asarray(weights), "bias": np.asarray(bias)}
        return draft.merged(first, [second], outputs=second.outputs, arrays=arrays)
    if not has(first.op, Trait.WEIGHTED):
        return None
    shape = draft.tensors[second.inputs[0]].shape
    axis = len(shape) - 1 if first.op == "dense" else 1
    factors, offsets = _per_channel(factor, shape, axis), _per_channel(offset, shape, axis)
    if factors is None or offsets is None or ("weight_scale" in first.arrays and (factors <= 0).any()):
        return None
    return draft.merged(first, [second], outputs=second.outputs, arrays=_scaled(first, factors, offsets))


def _per_channel(values: Array, shape: tuple[int, ...], axis: int) -> Array | None:
    aligned = values.reshape((1,) * (len(shape) - values.ndim) + values.shape)
    return np.broadcast_to(aligned.ravel(), shape[axis]) if aligned.shape[axis] == values.size else None


def _scaled(layer: Node, factors: Array, offsets: Array) -> dict[str, Array]:
    arrays = dict(layer.arrays)
    bias = arrays.get("bias", 0.0) * arrays.pop("bias_scale", 1.0)
    arrays["bias"] = bias * factors + offsets
    if "weight_scale" in arrays:
        scale = arrays["weight_scale"] * factors
        arrays["weight_scale"] = scale[:1] if (scale == scale[0]).all() else scale
    else:
        weights = arrays["weights"]
        arrays["weights"] = (weights * factors.reshape(-1, *[1] * (weights.ndim - 1))).astype(np.float32)
    return arrays


def _clamp(draft: Draft, first: Node, second: Node) -> Node | None:
    if second.op != "requantize" or "clamp" not in second.attrs or not has(first.op, Trait.CLAMPS):
        return None
    if draft.tensors[second.inputs[0]].quantization is not None:
        return None
    lows, highs = zip(first.attrs.get("clamp", [None, None]), second.attrs["clamp"], strict=True)
    low = max((each for each in lows if each is not None), default=-math.inf)
    high = min((each for each in highs if each is not None), default=math.inf)
    if low > high:
        return None
    clamp = [each if math.isfinite(each) else None for each in (low, high)]
    return draft.merged(first, [second], outputs=second.outputs, attrs={**first.attrs, "clamp": clamp})


def _padding(draft: Draft, first: Node, second: Node) -> Node | None:
    """A Pad with zeros becomes the padding of the convolution after it."""
    if first.op != "take" or first.attrs["fill"] or second.op != "conv":
        return None
    source, padded = draft.tensors[first.inputs[0]], draft.tensors[second.inputs[0]]
    if padded.quantization not in (None, source.quantization) or source.shape[:2] != padded.shape[:2]:
        return None
    rank, pads = len(source.shape), list(second.attrs["pads"])
    if len(padded.shape) != rank or first.file_op != "Pad":
        return None
    for key, index in first.arrays.items():
        axis = int(key.removeprefix("index_"))
        before = int(np.argmax(index >= 0))
        after = index.size - before - source.shape[axis]
        if axis < 2 or after < 0:
            return None
        if not np.array_equal(
            index, np.pad(np.arange(source.shape[axis]), (before, after), constant_values=-1)
        ):
            return None
        pads[axis - rank + 2] += before
        pads[axis - rank + 4] += after
    return draft.merged(second, [first], inputs=first.inputs, attrs={**second.attrs, "pads": pads})
