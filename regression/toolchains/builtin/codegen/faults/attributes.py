"""Faults in how a node's attributes are read. Its kernel is generated again from the misread ones."""

from __future__ import annotations

import numpy as np

from regression.core.ir import Graph, Node
from regression.toolchains.builtin.codegen.faults.arithmetic import changed
from regression.toolchains.builtin.codegen.faults.schemata import Fault, Mutant, Surroundings
from regression.toolchains.builtin.codegen.kernels import convolution
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel
from regression.toolchains.builtin.codegen.plan import zero_point_of

_WINDOWED = ("conv", "max_pool")


def _ignored(key: str, node: Node) -> Mutant | None:
    applies = node.op in _WINDOWED and max(node.attrs.get(key, [1])) > 1
    return changed(node, {key: [1, 1]}) if applies else None


def _padding_side(node: Node, graph: Graph) -> Mutant | None:
    pads = list(node.attrs.get("pads", ()))
    applies = node.op in _WINDOWED and pads[:2] != pads[2:] and min(pads) >= 0
    return changed(node, {"pads": pads[2:] + pads[:2]}) if applies else None


def _resize_mode(node: Node, graph: Graph) -> Mutant | None:
    """Corners are aligned, or where they should be, positions are counted from the corner."""
    if node.op != "resize_linear":
        return None
    before, after = (graph.tensors[names[0]].shape for names in (node.inputs, node.outputs))
    for aligned in (True, False):
        arrays = {}
        for n, axis in enumerate(node.attrs["axes"]):
            last = before[axis] - 1
            places = np.linspace(0, last if aligned else before[axis], after[axis], endpoint=aligned)
            fraction, whole = np.modf(np.minimum(places, last))
            arrays[f"low_{n}"] = whole.astype(np.int32)
            arrays[f"high_{n}"] = np.ceil(whole + fraction).astype(np.int32)
            arrays[f"weight_{n}"] = np.rint(fraction * 1024).astype(np.int32)
        if any(not np.array_equal(arrays[key], node.arrays[key]) for key in ("weight_0", "weight_1")):
            return changed(node, None, **arrays)
    return None


def _extra_relu(node: Node, graph: Graph) -> Mutant | None:
    if node.op not in ("conv", "dense", "add"):
        return None
    output = graph.tensors[node.outputs[0]]
    (low, high), zero, limits = node.attrs["clamp"], zero_point_of(output), np.iinfo(output.dtype)
    return changed(node, {"clamp": [zero, high]}) if (low, high) == (limits.min, limits.max) else None


def _depth_multiplier(node: Node, graph: Graph) -> Mutant | None:
    """The input's channels are repeated as a whole, where each should be repeated in turn."""

    def write(kernel: Kernel, _: Surroundings) -> None:
        source = kernel.inputs[0]
        axis = len(source.shape) - 1 if node.attrs["channels_last"] else 1
        shape = [outputs if each == axis else size for each, size in enumerate(source.shape)]
        repeated = kernel.scratch("repeated", shape, source.dtype, source.zero_point)
        for at in kernel.grid(*source.shape):
            for first in range(0, outputs, groups):
                repeated[(*at[:axis], at[axis] + first, *at[axis + 1 :])] = source[at]
        kernel.inputs[0] = repeated
        convolution.conv(kernel)

    if node.op != "conv":
        return None
    (outputs, *_, depth), groups = node.arrays["weights"].shape, node.attrs["groups"]
    if depth > 1 or not 1 < groups < outputs:
        return None
    return Mutant(node.changed({"groups": outputs}), write)


FAULTS: dict[str, Fault] = {
    "dilation-ignored": lambda node, _: _ignored("dilations", node),
    "stride-ignored": lambda node, _: _ignored("strides", node),
    "padding-side": _padding_side,
    "resize-mode": _resize_mode,
    "extra-relu": _extra_relu,
    "depth-multiplier": _depth_multiplier,
}
