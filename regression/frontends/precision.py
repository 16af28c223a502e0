"""Float nodes that have a kernel, but that integer codes would only harm. The host runs them instead.

The rules read the graph's structure and never the samples, so a model has the same CPU nodes everywhere.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from regression.core.ir import Graph, Node
from regression.frontends.walks import downstream, readers, upstream
from regression.graph import ops
from regression.graph.traits import Trait, has

_SQUARES = "a sum of squares or exponentials spans more than integer codes resolve"
_FEEDS = "it carries a layer's 16-bit result to a norm or a sum of squares"
# A filter bank goes to the host with its spectrum only if it is at most this share of the model's work.
_FILTER_BANK_SHARE = 0.05


def better_on_host(graph: Graph) -> dict[Node, str]:
    """Device nodes to move, each with its reason. Moving them can strand others, so ask again afterwards."""
    nodes = _float_device_nodes(graph)
    rules = {
        _SQUARES: _sums_of_squares,
        _FEEDS: _feeders,
        "it only moves values for CPU nodes": _stranded_moves,
    }
    found = (dict.fromkeys(rule(graph, nodes), reason) for reason, rule in rules.items())
    return next(filter(None, found), {})


def with_wide_results(graph: Graph) -> Graph:
    """Mark the layers that only norms and sums of squares read, which magnify the error of small values."""
    wide = {node for node in _read_finely(graph, _float_device_nodes(graph)) if has(node.op, Trait.WIDENS)}
    nodes = (
        dataclasses.replace(node, attrs={**node.attrs, "wide_result": True}) if node in wide else node
        for node in graph.nodes
    )
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _float_device_nodes(graph: Graph) -> list[Node]:
    return [
        node for node in graph.nodes if not node.on_host and not graph.tensors[node.outputs[0]].quantization
    ]


def _read_finely(graph: Graph, nodes: list[Node]) -> list[Node]:
    """The layers, and the moves and sums after them, whose results end only in a norm or a sum of squares."""
    read_by = readers(graph.nodes)
    fine = {node for node in graph.nodes if node.op == "cpu" and _magnifies(node)}
    found = []
    for node in reversed(nodes):
        name = node.outputs[0]
        if name not in graph.outputs and read_by[name] and fine.issuperset(read_by[name]):
            if has(node.op, Trait.MOVES) or node.op in ("affine", "add"):
                fine.add(node)
            elif not has(node.op, Trait.WIDENS):
                continue
            found.append(node)
    return found[::-1]


def _magnifies(node: Node) -> bool:
    written_out = node.file_op == "Div" and bool(node.covers)
    return (
        written_out
        or "NORMALIZATION" in node.file_op.upper()
        or node.attrs.get("reason") in (_SQUARES, _FEEDS)
    )


def _feeders(graph: Graph, nodes: list[Node]) -> list[Node]:
    after_layers = downstream(_read_finely(graph, nodes), lambda node: has(node.op, Trait.WIDENS))
    return [node for node in after_layers if not has(node.op, Trait.WIDENS)]


def _stranded_moves(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Moves from an input or CPU node to a CPU node, or from a CPU node to an output.

    A device would only round these values, and give one scale to all that is packed together, such as
    the hidden and cell states of an LSTM.
    """
    cpu = [node for node in graph.nodes if node.op == "cpu"]
    made, read = ({name for node in cpu for name in getattr(node, side)} for side in ("outputs", "inputs"))
    unrounded, moves = made | {*graph.inputs}, []
    for node in nodes:
        computed = (name for name in node.inputs if graph.tensors[name].data is None)
        if has(node.op, Trait.MOVES) and unrounded.issuperset(computed):
            unrounded.update(node.outputs)
            moves.append(node)
    from_cpu = set(downstream(moves, lambda node: not made.isdisjoint(node.inputs)))
    return upstream(
        moves, lambda node: node.outputs[0] in read or (node in from_cpu and node.outputs[0] in graph.outputs)
    )


def _sums_of_squares(graph: Graph, nodes: list[Node]) -> list[Node]:
    """From squares, through their sum, to a root, logarithm or reciprocal: a spectrum, norm or variance.

    Squaring doubles the bits that a tensor needs, and those functions then magnify what was rounded to zero.
    Exponentials, as in the logarithm of a Softmax, are worse.
    A model with no layer keeps these nodes, since they are all that it has to test.
    """
    work = sum(ops.macs(node, graph) for node in graph.nodes)

    def sums(node: Node) -> bool:
        if node.op == "dense":
            small = ops.macs(node, graph) <= _FILTER_BANK_SHARE * work
            return small and bool((node.arrays["weights"] >= 0).all())
        return has(node.op, Trait.PASSES_SUMS) or _widens(node)

    cheap = [node for node in nodes if work and sums(node)]
    squared = downstream(cheap, _widens)
    summed = set(downstream(squared, lambda node: has(node.op, Trait.SUMS)))
    chain = upstream(squared, lambda node: node in summed and _is_steep_at_zero(node))
    # In E[x^2] - E[x]^2, a rounded mean could make the variance negative.
    scaling = [node for node in nodes if node.op in ("reduce", "affine", "reshape")]
    read = {name for node in chain if _squares(node) for name in node.inputs}
    means = upstream(
        downstream(scaling, lambda node: node.op == "reduce"), lambda node: node.outputs[0] in read
    )
    return [*means, *chain]


def _steps(node: Node, functions: Collection[str]) -> list[list[object]]:
    steps = node.attrs["steps"] if node.op == "table" else []
    return [operands for function, *operands in steps if function in functions]


def _widens(node: Node) -> bool:
    return (
        _squares(node) or node.op == "softmax" or (node.op == "table" and node.attrs["steps"][-1][0] == "Exp")
    )


def _squares(node: Node) -> bool:
    return (
        (node.op == "mul" and node.inputs[0] == node.inputs[1])
        or any(first == second for first, second in _steps(node, ["Mul"]))
        or any(exponent == 2 for _, exponent in _steps(node, ["Pow"]))
    ) and not _steps(node, ["Tanh", "Erf", "Sigmoid"])  # A written-out GELU has a square inside.


def _is_steep_at_zero(node: Node) -> bool:
    return (
        bool(_steps(node, ["Sqrt", "Log", "Reciprocal"]))
        or any(isinstance(exponent, float | int) and exponent < 1 for _, exponent in _steps(node, ["Pow"]))
        or any(isinstance(divisor, dict) for _, divisor in _steps(node, ["Div"]))
    )
