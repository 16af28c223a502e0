"""How a user's C function is called in place of a generated kernel."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from regression.core.errors import SettingsError, suggest
from regression.core.ir import Graph, Node, Tensor
from regression.core.result import Array
from regression.graph.traits import Trait, has
from regression.model.kernels import UserCode, by_node, names_of
from regression.toolchains.builtin.codegen.plan import zero_point_of

_FIRST_ARRAYS = ("weights", "bias", "multiplier", "shift")
_MOST_AXES = 8
# The fields of `regression_node` after its tensors, and their lengths.
_ATTRIBUTES = {
    "clamp": 2,
    "kernel": 2,
    "strides": 2,
    "dilations": 2,
    "pads": 4,
    "groups": 1,
    "channels_last": 1,
    "left_shift": 1,
}


def chosen(tables: Mapping[str, UserCode], graph: Graph) -> dict[str, UserCode]:
    """Users' code by node. A table that would replace nothing, or unlike kernels, is refused."""
    found = by_node(tables, graph)
    for name, code in tables.items():
        operators = sorted({node.op for node in graph.nodes if found.get(node.name) is code})
        if len(operators) > 1:
            raise SettingsError(
                f"[kernels.{name!r}]: these nodes become {' and '.join(map(repr, operators))}, which take "
                "different arguments. Use those names, with a function for each."
            )
        if not operators:
            raise SettingsError(f"[kernels.{name!r}]: {_why_unused(name, graph)}")
    return found


def _why_unused(name: str, graph: Graph) -> str:
    known = list(dict.fromkeys(each for node in graph.nodes if not node.on_host for each in names_of(node)))
    if any(node.on_host and name in (node.name, node.file_op) for node in graph.nodes):
        return "that is a CPU node, which has no kernel to replace."
    if name in known:
        return "another table covers each node of that type. Remove this one."
    if owner := next((node for node in graph.nodes if name in (*node.covers, *node.outputs)), None):
        return f"that is part of the node {owner.name!r}. Use its name."
    return f"the model has no such node or operator. {suggest(name, known)}"


def arguments(node: Node, graph: Graph) -> list[tuple[str, Array]]:
    """The constants that follow the input tensors in a call, by name: the node's arrays, then `node`."""
    arrays = {
        name: np.asarray(each, order="C") for name, each in node.arrays.items() if each.dtype.kind != "f"
    }
    if has(node.op, Trait.WEIGHTED):
        # The graph stores these as narrowly as their values allow, and a signature must not depend on that.
        arrays["bias"] = arrays["bias"].astype(np.int64 if node.attrs["accumulator_bits"] > 32 else np.int32)
        for name in ("multiplier", "shift"):
            arrays[name] = np.broadcast_to(arrays[name].ravel(), len(arrays["weights"])).copy()
    names = [*(name for name in _FIRST_ARRAYS if name in arrays), *sorted(set(arrays) - set(_FIRST_ARRAYS))]
    return [*((name, arrays[name]) for name in names), ("node", _description(node, graph))]


def _description(node: Node, graph: Graph) -> Array:
    """A `regression_node`, as words."""
    first, second, *_ = (*(graph.tensors[name] for name in node.inputs), None)
    words = [word for each in (first, second, graph.tensors[node.outputs[0]]) for word in _tensor_words(each)]
    attributes = dict(node.attrs)
    if node.op.startswith("conv"):
        attributes["kernel"] = node.arrays["weights"].shape[1:3]
    for name, length in _ATTRIBUTES.items():
        words += np.broadcast_to(attributes.get(name, 0), length).tolist()
    return np.array(words, np.int32)


def _tensor_words(tensor: Tensor | None) -> list[int]:
    if tensor is None:
        return [0] * (4 + _MOST_AXES)
    if len(tensor.shape) > _MOST_AXES:
        raise SettingsError(f"A user's kernel takes at most {_MOST_AXES} axes, and {tensor.name!r} has more.")
    shape = [*tensor.shape, *[0] * (_MOST_AXES - len(tensor.shape))]
    return [tensor.size, tensor.dtype.itemsize, zero_point_of(tensor), len(tensor.shape), *shape]
