"""The operators: what a source node means, how it is lowered, and the exact integer reference.

docs/arithmetic.md defines them. To add one, subclass `Operator` in its family's file, list it below,
and declare its traits in `regression.graph.traits`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from regression.core.errors import BuildError, ModelError
from regression.core.feeding import to_real, to_stored
from regression.core.result import Array, Tensors
from regression.graph import Graph, Node
from regression.graph.ops import (
    elementwise,
    indexing,
    linear,
    movement,
    pooling,
    reciprocals,
    recurrent,
    sigmoid,
    softmax,
    table,
)
from regression.graph.ops.base import Operator, Rescaling
from regression.graph.ops.host import HostRunner
from regression.graph.platforms import Platform

OPERATORS: dict[str, Callable[[Node, Graph], Operator]] = {
    "add": elementwise.Add,
    "affine": elementwise.Affine,
    "arg_extreme": indexing.ArgExtreme,
    "average_pool": pooling.AveragePool,
    "concat": movement.Concat,
    "conv": linear.Conv,
    "conv_transpose": linear.ConvTranspose,
    "dense": linear.Dense,
    "div": reciprocals.Div,
    "l2_normalize": reciprocals.L2Normalize,
    "log_softmax": softmax.LogSoftmax,
    "lookup": indexing.Lookup,
    "lstm": recurrent.Lstm,
    "matmul": linear.MatMul,
    "max_pool": pooling.MaxPool,
    "maximum": elementwise.Maximum,
    "minimum": elementwise.Minimum,
    "mul": elementwise.Mul,
    "prelu": elementwise.PRelu,
    "reduce": pooling.Reduce,
    "requantize": elementwise.Requantize,
    "reshape": movement.Reshape,
    "resize_linear": movement.ResizeLinear,
    "rsqrt": reciprocals.Rsqrt,
    "sigmoid": sigmoid.Sigmoid,
    "softmax": softmax.Softmax,
    "squared_difference": elementwise.SquaredDifference,
    "strided": movement.Strided,
    "sub": elementwise.Sub,
    "svdf": recurrent.Svdf,
    "table": table.LookupTable,
    "take": movement.Take,
}
_OWN_ROUNDING = (("softmax", "gemmlowp"), ("softmax", "tables"), ("average_pool", "divide"))


def operator(node: Node, graph: Graph) -> Operator:
    """A device node's operator. It prepares its constants on first use, so keep it for repeated runs."""
    if node.op not in OPERATORS:
        raise ModelError(f"Node {node.name!r} has the unknown operator {node.op!r}.")
    if node.op == "reduce" and node.attrs["kind"] in ("max", "min"):
        return pooling.ReduceExtreme(node, graph)
    return OPERATORS[node.op](node, graph)


def operands(graph: Graph, node: Node, values: Tensors) -> list[Array]:
    """A node's inputs from stacked `values`, with each constant as one sample."""
    return [
        values[name] if (data := graph.tensors[name].data) is None else data[None] for name in node.inputs
    ]


def run_float(node: Node, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """A source node's real outputs. `inputs` has stacked real values for each of `node.inputs`."""
    if not node.on_host:
        return [operator(node, graph).clamped_real(*inputs)]
    stored = [to_stored(each, graph.tensors[name]) for each, name in zip(inputs, node.inputs, strict=True)]
    outputs = run_integer(node, graph, stored)
    return [to_real(each, graph.tensors[name]) for each, name in zip(outputs, node.outputs, strict=True)]


def run_integer(node: Node, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """An integer node's outputs. `inputs` has stacked samples for each of `node.inputs`; a constant, one.

    A device node that remembers starts each sample afresh.
    """
    if node.on_host:
        return HostRunner(graph).run(node, inputs, max(map(len, inputs), default=1))
    return [operator(node, graph).integer(*inputs)]


def macs(node: Node, graph: Graph) -> int:
    """Multiply-accumulates per sample."""
    return int(node.attrs.get("macs") or 0) if node.on_host else operator(node, graph).macs()


def device_share(graph: Graph, cpu_nodes: Collection[str]) -> float | None:
    """Of the multiply-accumulates. None if the host has work that cannot be counted."""
    on_device = [node for node in graph.nodes if not node.on_host and node.name not in cpu_nodes]
    if not on_device:
        return 0.0
    if any(node.attrs.get("macs", 0) is None for node in graph.nodes):
        return None
    if total := sum(macs(node, graph) for node in graph.nodes):
        return sum(macs(node, graph) for node in on_device) / total
    return None if cpu_nodes else 1.0


def lower_node(node: Node, graph: Graph, platform: Platform) -> Node:
    """The integer form of a source device node. Its tensors in `graph` must have their parameters."""
    source = operator(node, graph)
    try:
        lowered = source.lower(platform)
    except BuildError as error:
        raise BuildError(
            f"Node {node.name!r} cannot be quantised: {error}. List it in `force_float` to run it on the CPU."
        ) from None
    if not isinstance(source, Rescaling):
        return lowered
    rounding = platform.rounding_for(source.rounding_key(), node.attrs.get("rounding", "double"))
    return with_rounding(lowered.changed({"clamp": source.clamp_codes()}), graph, rounding)


def rounding_key(node: Node, graph: Graph) -> str | None:
    """The key of a chip's `rounding` table that governs an integer node, or None if no rule can change it."""
    if node.on_host or (node.op, node.attrs.get("method")) in _OWN_ROUNDING:
        return None
    bound = operator(node, graph)
    return bound.rounding_key() if isinstance(bound, Rescaling) else None


def with_rounding(node: Node, graph: Graph, rounding: str) -> Node:
    """An integer node as it is lowered for a chip with another rounding rule."""
    changed = node.changed({"rounding": rounding})
    if node.on_host or not isinstance(bound := operator(changed, graph), Rescaling):
        return node
    return changed.changed(None, **bound.multipliers())
