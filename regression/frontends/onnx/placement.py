"""Which of the file's nodes stay on the host although the device has a kernel for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from regression.core.ir import Node
from regression.frontends.onnx import codes
from regression.frontends.onnx.draft import Draft
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.trace import TracedModel
from regression.frontends.walks import downstream, upstream
from regression.graph.traits import Trait, has

# Attention masks add at least this much, next to scores of about 10: more than any code type resolves.
_MASKED = -1e4
_CARRYING = codes.MOVES | {"Add", "Sub", "Mul", "Div", "Where", "Cast", "Max"}


class Move(NamedTuple):
    """Nodes of a draft that must become one CPU node, named after the first."""

    nodes: Sequence[Node]
    reason: str


class NodeGroup(NamedTuple):
    """File nodes, in order, that run as one CPU node, and the one that it is named after."""

    head: Op
    ops: Sequence[Op]
    reason: str


class Placement:
    def __init__(self, traced: TracedModel) -> None:
        self.groups: dict[str, NodeGroup] = {}
        self._ordered = traced.live_ops
        self._ops = {op.name: op for op in self._ordered}
        for op in _masked_scores(traced):
            self.keep_on_host([op.name], "an attention mask spans more than integer codes resolve")
        for op in _with_infinities(traced):
            self.keep_on_host([op.name], "it works on infinities")
        for op in _whole_number_arithmetic(traced):
            self.keep_on_host([op.name], "it works on whole numbers or a mask")

    def keep_on_host(self, names: Iterable[str], reason: str) -> None:
        """Run these nodes as one, with any that lie between them."""
        ops = [self._ops[name] for name in dict.fromkeys(names)]
        # The host quantises a CPU node's result anyway, so a QuantizeLinear needs no place in it.
        ops = [op for op in ops if op.type not in codes.QUANTIZE] or ops
        ops = [op for op in ops if op.name not in self.groups]
        members = _between(self._ordered, ops) if len(ops) > 1 else ops
        self.groups |= {op.name: NodeGroup(ops[0], members, reason) for op in members}


def _between(ordered: list[Op], ops: list[Op]) -> list[Op]:
    span = ordered[min(map(ordered.index, ops)) : max(map(ordered.index, ops)) + 1]
    return upstream(downstream(span, lambda op: op in ops), lambda op: op in ops)


def _whole_number_arithmetic(traced: TracedModel) -> list[Op]:
    """What follows the Cast of a mask or count. Calibration on masks of all ones would learn no range."""
    whole: set[str] = set()
    found = []
    for op in traced.live_ops:
        computed = [name for name in op.inputs if not traced.is_constant(name)]
        source = op.input_at(0)
        if op.type == "Cast" and source in traced.activations and traced.dtype(source) in (np.bool, np.int64):
            whole.update(op.outputs)
        elif op.type in _CARRYING and computed and whole.issuperset(computed):
            whole.update(op.outputs)
            found.append(op)
    return found


def _with_infinities(traced: TracedModel) -> list[Op]:
    """The nodes around a tensor that is infinite on every probe, and so by design."""
    infinite = {
        name for name in traced.activations if all(np.isinf(each[name]).any() for each in traced.probes)
    }
    return [op for op in traced.live_ops if not infinite.isdisjoint((*op.inputs, *op.outputs))]


def _masked_scores(traced: TracedModel) -> list[Op]:
    """The nodes from a hugely negative constant to the Softmax that turns it into zero."""
    masked: set[str] = set()
    carriers = []
    for op in traced.live_ops:
        starts = op.type in ("Add", "Mul", "Where") and any(_is_mask(traced, name) for name in op.inputs)
        if starts or (op.type in _CARRYING | {"Softmax"} and not masked.isdisjoint(op.inputs)):
            carriers.append(op)
            masked.update(op.outputs if op.type != "Softmax" else ())
    return upstream(carriers, lambda op: op.type == "Softmax")


def _is_mask(traced: TracedModel, name: str) -> bool:
    value = traced.constant(name)
    return value is not None and value.dtype.kind == "f" and bool((value <= _MASKED).any())


def without_kernel(draft: Draft) -> list[Move]:
    """What fusion was expected to absorb and did not."""
    producers, consumers = draft.producers(), draft.consumers()
    found = []
    for node in draft.nodes:
        if node.op == "div":
            nodes = _division(draft, node, producers, consumers)
            found.append(Move(nodes, "division by a tensor has no integer kernel"))
        elif not node.on_host and any(map(draft.is_wide, node.inputs)):
            found.append(Move([node], "it reads 32-bit sums, which the file leaves unquantised"))
    return found


def _division(
    draft: Draft, division: Node, producers: Mapping[str, Node], consumers: Mapping[str, list[Node]]
) -> list[Node]:
    """A division with the cheap nodes that make its divisor, which integers could round to zero.

    For a written-out LayerNormalization this is all of it, from the mean to the final scale and offset.
    """
    found = [division]

    def is_private(name: str) -> bool:
        inside = all(reader in found for reader in consumers[name])
        return inside and name not in draft.outputs and draft.tensors[name].quantization is None

    def is_cheap(node: Node) -> bool:
        reduced = any(name in producers and producers[name].op == "reduce" for name in node.inputs)
        return (
            has(node.op, Trait.CHEAP)
            or (node.op == "mul" and len({*node.inputs}) == 1)
            or (node.op == "sub" and reduced)
        )

    pending = [division.inputs[1]]
    while pending:
        node = producers.get(name := pending.pop())
        if node and node not in found and is_private(name) and is_cheap(node):
            found.append(node)
            pending += node.inputs
    readers = consumers[division.outputs[0]]
    if len(found) > 1 and [node.op for node in readers] == ["affine"]:
        found += readers
        if not is_private(division.outputs[0]):
            found.pop()
    return found


def joined(draft: Draft, reasons: Mapping[Node, str]) -> list[Move]:
    """Moves for these nodes, each joined to its only reader if that moves too, to keep the list short."""
    consumers, parts = draft.consumers(), Counter(draft.origins.values())
    whole = {node for node in reasons if parts[draft.origins[node.name]] == 1}
    last_of: dict[Node, Node] = {}
    members: dict[Node, list[Node]] = {}
    for node in reversed(draft.nodes):
        if node not in reasons:
            continue
        readers = consumers[node.outputs[0]]
        private = len(readers) == 1 and node.outputs[0] not in draft.outputs
        last_of[node] = last_of[readers[0]] if private and whole >= {node, *readers} else node
        members.setdefault(last_of[node], []).append(node)
    return [Move(nodes, reasons[last]) for last, nodes in members.items()]
