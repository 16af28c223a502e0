"""Narrowing a range of nodes to one, by cutting the model after a node and running what is left."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from regression.core.phrases import short
from regression.diagnose import spans
from regression.diagnose.cutting.cuts import Cut, CutBench, NoAnswerError
from regression.graph import Graph, Node
from regression.graph.traits import Trait, has

_MOST_REFUSALS = 2


class Bisection:
    """The suspects go by the file's tensors that they make, since only there can the file be cut.

    `remaining` are those not yet cleared, in graph order. The model is wrong when it is cut at the last.
    """

    def __init__(self, bench: CutBench, graph: Graph, suspects: Collection[str], tensor: str) -> None:
        self._bench, self._graph = bench, graph
        self._tensors = {
            name for name, each in graph.tensors.items() if each.data is None and not each.internal
        }
        span = spans.reach(graph, tensor, ())
        used = {tensor, *(name for node in span.nodes for name in node.inputs)} & self._tensors
        self._makers = {
            name: node
            for node in span.nodes
            if node.name in suspects
            for name in node.outputs
            if name in used
        }
        self._upstream: dict[str, set[str]] = {}
        for node in span.nodes:
            before = set[str]().union(*(self._upstream.get(name, ()) for name in node.inputs))
            self._upstream |= {name: before | ({name} & self._makers.keys()) for name in node.outputs}
        self.remaining = list(self._makers)
        self.prefixes: dict[str, Cut] = {}
        self.lines: list[str] = []
        self._refused: dict[str, NoAnswerError] = {}

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self._makers[name] for name in self.remaining))

    def inputs(self, among: Collection[str]) -> tuple[str, ...]:
        """Those of the model's inputs that a remaining suspect reads."""
        read = {
            each for name in self.remaining for each in spans.reach(self._graph, name, self._makers).inputs
        }
        return tuple(name for name in among if name in read)

    def locate(self) -> Cut | None:
        """The node that is wrong when it runs alone. Otherwise `remaining` and `lines` say what is known."""
        try:
            while True:
                self._narrow()
                last = self.remaining[-1]
                alone = self.alone(last)
                if alone.fails:
                    return alone
                if not self._reopen(last):
                    self._vanished(last, alone)
                    return None
        except NoAnswerError as reason:
            outcome = "went no further" if self.prefixes else "did not help"
            self.lines.append(f"Cutting the model {outcome}: {reason}.")
            return None

    def _narrow(self) -> None:
        while len(self.remaining) > 1:
            if not (untried := [name for name in self.remaining[:-1] if name not in self._refused]):
                raise self._refused[self.remaining[0]]
            self._probe(min(untried, key=self._imbalance))

    def _imbalance(self, name: str) -> int:
        return abs(2 * len(self._upstream[name].intersection(self.remaining)) - len(self.remaining))

    def _probe(self, name: str) -> None:
        try:
            cut = self.prefixes[name] = self._bench.run(name, may_repeat=self._only_moves_on(name))
        except NoAnswerError as reason:
            self._refused[name] = reason
            if reason.final or (not self.prefixes and len(self._refused) >= _MOST_REFUSALS):
                raise
            return
        self.remaining = [each for each in self.remaining if (each in self._upstream[name]) == cut.fails]

    def _only_moves_on(self, name: str) -> bool:
        """Whether nothing after this tensor need change a value."""
        later = [node for each, node in self._makers.items() if each != name and name in self._upstream[each]]
        return all(node.op in ("reshape", "requantize") for node in later)

    def alone(self, name: str) -> Cut:
        return self._bench.run(name, self._tensors - set(self._inside(name)), may_repeat=True)

    def alone_by_node(self, node: str) -> Cut:
        if not (made := [name for name, each in self._makers.items() if each.name == node]):
            raise NoAnswerError("the file has no tensor of that node's")
        return self.alone(made[0])

    def _feeders(self, name: str) -> list[str]:
        """The suspects whose results this one reads."""
        return [each for each in spans.reach(self._graph, name, self._makers).inputs if each in self._makers]

    def _reopen(self, last: str) -> bool:
        """Cut after the untried nodes that feed `last`. Returns whether one of them is wrong.

        They were cleared by a later tensor that was right, but a pool on the way may have hidden an error.
        """
        for name in self._feeders(last):
            if name not in self.prefixes and name not in self._refused:
                cleared = {each for each, cut in self.prefixes.items() if not cut.fails}
                self.remaining = [each for each in self._makers if each in self._upstream[last] - cleared]
                self._probe(name)
                if self.remaining[-1] == name:
                    return True
        self.remaining = [last]
        return False

    def _vanished(self, last: str, alone: Cut) -> None:
        """The node is right alone. See whether the fault needs its neighbours, or the original build."""
        bench, name, feeders = self._bench, short(self._makers[last].name), self._feeders(last)
        self.remaining = [each for each in self._makers if each in self._upstream[last]]
        if last not in self.prefixes:
            self.prefixes[last] = bench.run(last, may_repeat=True)
        if not self.prefixes[last].fails:
            self.lines.append(
                "The fault vanishes when the model is cut, even after its last node, and built again. "
                "It may lie in the original build, its calibration, or how its outputs are read."
            )
            self.lines += filter(None, [bench.changes(self.prefixes[last])])
            return
        reason = (
            "Errors that are each within the tolerance may add up, or it may need fusion with a neighbour."
        )
        if bench.rule.demands_equality:
            reason = "It may need fusion with a neighbour, or a buffer that they share."
        self.lines.append(
            f"The model is first wrong when it is cut after {name}, "
            f"but the fault vanishes when that node runs alone. {reason}"
        )
        self.lines += filter(None, [bench.changes(alone)])
        with contextlib.suppress(NoAnswerError):
            inner = {each for tensor in (last, *feeders) for each in self._inside(tensor)}
            if feeders and bench.run(last, self._tensors - inner, may_repeat=True).fails:
                self.remaining = [each for each in self._makers if each in (*feeders, last)]
                self.lines.append(f"It returns when {name} runs together with the nodes that feed it.")

    def _inside(self, name: str) -> list[str]:
        """A suspect's tensor, and those between it and the computing nodes before it."""
        graph = self._graph
        real = spans.suspects(graph, spans.reach(graph, name, ()))
        known = {each for node in real for each in node.outputs} & self._tensors
        return [each for node in spans.reach(graph, name, known).nodes for each in node.outputs]

    def _worth_as_control(self, name: str, first: Node) -> tuple[bool, ...]:
        """How well a node would show a fault in the code that feeds it, the weightiest point first.

        It should compute, and not be a Softmax, which ignores a shift. It should be another operator than the
        first, with an input of the same rank, as the code may mishandle only images. And it should keep all
        its values, since pooling hides their order.
        """
        node = self._makers[name]
        own, fed = (self._graph.tensors[each.inputs[0]] for each in (node, first))
        keeps_all = self._graph.tensors[name].size >= own.size
        computes = not has(node.op, Trait.MOVES) and node.op != "softmax"
        return computes, node.op != first.op, len(own.shape) == len(fed.shape), keeps_all

    def blames_the_surroundings(self, alone: Cut) -> bool:
        """Wrong feeding or reading spoils every cut, and so points at the first node. Try an unlike one."""
        if not all(cut.fails for cut in self.prefixes.values()):
            return False
        node = self._makers[alone.tensor]
        others = [name for name, each in self._makers.items() if each is not node and not each.on_host]
        if not others:
            return False
        other = max(reversed(others), key=lambda name: self._worth_as_control(name, node))
        first, second = short(node.name), short(self._makers[other].name)
        try:
            if not self.alone(other).is_wrong_like(alone):
                return False
        except NoAnswerError as reason:
            if not alone.is_grossly_wrong:
                return False
            self.lines.append(f"{first} is wrong alone, but so it would be if its input were fed wrongly.")
            self.lines.append(f"{second} could not be run alone to tell: {reason}.")
            return True
        self.remaining = list(self._makers)
        self.lines.append(
            f"Every cut is wrong, and so are both {first} and {second} when they run alone. "
            "Check how inputs are fed and outputs are read, and that the stage runs the file it is given."
        )
        return True
