"""ONNX nodes in a form that is convenient to read."""

from __future__ import annotations

import functools
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True, eq=False)
class Op:
    """`name` is unique. `type` is prefixed with any domain other than ONNX's own."""

    name: str
    proto: onnx.NodeProto

    @functools.cached_property
    def type(self) -> str:
        return type_of(self.proto)

    @functools.cached_property
    def outputs(self) -> list[str]:
        return [name for name in self.proto.output if name]

    @functools.cached_property
    def inputs(self) -> list[str]:
        """Each tensor that it reads, once. `input_at` goes by position."""
        return reads(self.proto)

    def input_at(self, index: int) -> str:
        """The input's name, which is empty for an optional one that is absent."""
        return self.proto.input[index] if index < len(self.proto.input) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        for each in self.proto.attribute:
            if each.name == name:
                value = helper.get_attribute_value(each)
                if isinstance(value, onnx.TensorProto):
                    return numpy_helper.to_array(value)
                return value.decode() if isinstance(value, bytes) else value
        return default


def type_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def defined(graph: onnx.GraphProto) -> set[str]:
    given = [each.name for each in (*graph.input, *graph.initializer)]
    sparse = [each.values.name for each in graph.sparse_initializer]
    return {*given, *sparse, *(name for node in graph.node for name in node.output if name)}


def definitions(graph: onnx.GraphProto) -> Counter[str]:
    """How many scopes define each name, in this graph and those inside it."""
    inner = (each for node in all_nodes(graph.node) for each in subgraphs(node))
    return Counter(name for scope in (graph, *inner) for name in defined(scope))


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its subgraphs capture."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = defined(graph)
        used = [name for inner in graph.node for name in reads(inner)] + [each.name for each in graph.output]
        names += [name for name in used if name not in local]
    return [name for name in dict.fromkeys(names) if name]


def fresh(name: str, taken: set[str]) -> str:
    """`name`, with a number where it is taken. It is then taken itself."""
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    taken.add(candidate)
    return candidate


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Producers before consumers, otherwise as given. Nodes on a cycle are left out."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    waiting = [{producer[name] for name in reads(node) if name in producer} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(waiting):
        for each in earlier:
            followers[each].append(index)
    ready = [index for index, earlier in enumerate(waiting) if not earlier]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for follower in followers[index]:
            waiting[follower].remove(index)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return ordered


def named(nodes: Iterable[onnx.NodeProto]) -> list[Op]:
    ops, taken = [], set[str]()
    for node in nodes:
        first_output = next((name for name in node.output if name), node.op_type)
        wanted = node.name if node.name and node.name not in taken else first_output
        ops.append(Op(fresh(wanted, taken), node))
    return ops
