"""A graph cut at the tensors that a stage shows. With a full dump each span is one node; with none, all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from regression.core.result import Array, Tensors
from regression.graph import Graph, Node, ops
from regression.graph.traits import Trait, has

_Compute = Callable[[Node, Graph, Sequence[Array]], list[Array]]


@dataclass(frozen=True, eq=False)
class Span:
    """The nodes, in order, that make `output` from `inputs` with no visible tensor between them."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    output: str


def spans(graph: Graph, wanted: Collection[str], known: Collection[str]) -> list[Span]:
    """In graph order, a span for each tensor in `wanted`, reaching back to those in `known`."""
    producer = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs}
    found = []
    for output in (name for name in producer if name in wanted):
        members, waiting = {producer[output]}, [producer[output]]
        inputs: dict[str, None] = {}
        while waiting:
            for name in graph.nodes[waiting.pop()].inputs:
                if graph.tensors[name].data is not None:
                    continue
                if name in known or name not in producer:
                    inputs[name] = None
                elif producer[name] not in members:
                    members.add(producer[name])
                    waiting.append(producer[name])
        found.append(Span(tuple(graph.nodes[index] for index in sorted(members)), tuple(inputs), output))
    return found


def reach(graph: Graph, output: str, known: Collection[str]) -> Span:
    """The span of one tensor."""
    return spans(graph, [output], known)[0]


def run(graph: Graph, span: Span, inputs: Tensors, compute: _Compute = ops.run_integer) -> Array:
    """The span's output, by default as the reference computes an integer graph."""
    values = dict(inputs)
    for node in span.nodes:
        values.update(zip(node.outputs, compute(node, graph, ops.operands(graph, node, values)), strict=True))
    return values[span.output]


def suspects(graph: Graph, span: Span) -> tuple[Node, ...]:
    """Its nodes, less the parts into which one of the file's was split and those that only rename codes.

    A file's last DequantizeLinear is one of the latter.
    """

    def counts(node: Node) -> bool:
        output = graph.tensors[node.outputs[0]]
        if node.op == "reshape" and graph.tensors[node.inputs[0]].shape == output.shape:
            return graph.tensors[node.inputs[0]].internal and not output.internal
        return node.op == "cpu" or not output.internal

    return tuple(filter(counts, span.nodes)) or span.nodes[-1:]


def only_passes_on(node: Node) -> bool:
    """Whether the node moves its one input, or gives it another scale."""
    return len(node.inputs) == 1 and (has(node.op, Trait.MOVES) or node.op in ("requantize", "quantize"))


def subgraph(graph: Graph, parts: Collection[Span]) -> Graph:
    """The spans as a graph of their own."""
    nodes = tuple(node for node in graph.nodes if any(node in span.nodes for span in parts))
    made = {name for node in nodes for name in node.outputs}
    inputs = dict.fromkeys(name for span in parts for name in span.inputs if name not in made)
    used = dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.outputs))
    tensors = {name: graph.tensors[name] for name in used}
    return Graph(tensors, nodes, tuple(inputs), tuple(span.output for span in parts))


def cost(node: Node, graph: Graph) -> int:
    """The work of running a node on one sample, in about nanoseconds. Limits count this, not time."""
    elements = sum(graph.tensors[name].size for name in node.outputs)
    return ops.macs(node, graph) // 4 + 15 * elements


def graph_cost(graph: Graph) -> int:
    return max(sum(cost(node, graph) for node in graph.nodes), 1)


def channel_axis(graph: Graph, name: str) -> int | None:
    """The axis of channels, from the nearest node upstream that has a notion of them."""
    rank = len(graph.tensors[name].shape)
    while (node := graph.producers.get(name)) and len(graph.tensors[name].shape) == rank:
        if "channels_last" in node.attrs or has(node.op, Trait.WEIGHTED):
            return rank - 1 if node.attrs.get("channels_last", True) else 1
        if node.op in ("reshape", "strided", "cpu") or not node.inputs:
            break
        name = node.inputs[0]
    return None
