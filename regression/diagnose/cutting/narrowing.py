"""From a range of nodes to the one that is wrong alone, and what to say of the cuts that led there."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from regression.core.compare import Rule
from regression.core.phrases import plural
from regression.core.result import Result
from regression.core.trace import Trace, same
from regression.diagnose import causes, evidence, explainers, location
from regression.diagnose.causes import Cause
from regression.diagnose.cutting.bisection import Bisection
from regression.diagnose.cutting.cuts import Budget, Cut, CutBench, NoAnswerError
from regression.diagnose.divergence import Divergence, Explanation, Suspects
from regression.diagnose.evidence import Mismatch
from regression.diagnose.location import Inquiry, Isolation
from regression.graph import Graph, Node
from regression.model import cutting

# These would show in every cut, whichever node it ends at.
_NOT_IN_A_NODE = causes.INTEGRATION | {Cause.STALE, Cause.UNSTABLE, Cause.SWAPPED}
# Moved or scaled values could as well come from the code around the model.
_NOT_ARITHMETIC = _NOT_IN_A_NODE | {Cause.TRANSPOSED, Cause.PACKED, Cause.POWER_OF_TWO}


@dataclass(frozen=True)
class Narrowed:
    """The inquiry into the `whole` model, and into one node's own file if that node was wrong `alone`."""

    whole: Inquiry
    alone: Inquiry | None = None
    lines: tuple[str, ...] = ()

    @property
    def found_alone(self) -> Inquiry | None:
        """`alone`, unless it only confirmed a node that a replay of the whole model had named."""
        return self.alone if self.alone and not self.whole.divergences[0].is_located else None

    @property
    def divergences(self) -> tuple[Divergence, ...]:
        """A node that cutting found takes the place of each range that holds it."""
        if self.found_alone is None:
            return self.whole.divergences
        found = self.found_alone.divergences[0]
        return found, *(each for each in self.whole.divergences[1:] if found.node not in each.suspects.nodes)


def narrow(inquiry: Inquiry, budget: Budget, stack: contextlib.ExitStack) -> Narrowed:
    """Narrow the first divergence. The cuts last as long as `stack`."""
    first, graph = inquiry.divergences[0], inquiry.graph
    if graph is None or not _is_worth_cutting(inquiry):
        return Narrowed(inquiry)
    bench = stack.enter_context(CutBench(inquiry, budget))
    if len(first.suspects.nodes) == 1:
        return _check_the_feed(inquiry, bench, graph)
    bisection = Bisection(bench, graph, first.suspects.names, first.tensor.name)
    if first.is_located and first.node:
        return _confirm(inquiry, bisection, first.node)
    return _bisect(inquiry, bench, bisection)


def _is_worth_cutting(inquiry: Inquiry) -> bool:
    first, known = inquiry.divergences[0], inquiry.evidence
    if _NOT_IN_A_NODE.intersection(first.causes) or not first.tensor.wrong.any():
        return False
    if known.stage.is_recording or known.reference.is_recording or known.blames_the_reference:
        return False
    is_in_doubt = first.may_be_fed_wrongly and len(inquiry.divergences) == 1 and inquiry.layers_total > 1
    return (len(first.suspects.nodes) > 1 or is_in_doubt) and cutting.can_cut(inquiry.model)


def _with_first(inquiry: Inquiry, first: Divergence) -> Inquiry:
    return replace(inquiry, divergences=(first, *inquiry.divergences[1:]))


def _examine(inquiry: Inquiry, cut: Cut) -> Inquiry | None:
    """The same steps as for the whole model, less those for mistakes around it: a cut is fed by us."""
    reference, stage = inquiry.evidence.reference.name, inquiry.evidence.stage.name
    mismatch = Mismatch(reference, stage, cut.expected, cut.actual, cut.first_sample, cut.actual.inputs)
    alone = location.locate(evidence.gather(cut.model, mismatch), inquiry.rule)
    for explainer in explainers.EXPLAINERS:
        if explainer not in explainers.AROUND_THE_MODEL:
            alone = explainers.ask(explainer, alone)
    return alone if alone.divergences else None


def _confirm(inquiry: Inquiry, bisection: Bisection, node: Node) -> Narrowed:
    """A replay of the whole model has named the node, so one cut is enough for a reproducer."""
    with contextlib.suppress(NoAnswerError):
        cut = bisection.alone_by_node(node.name)
        if not cut.fails:
            line = "The fault vanishes when that node runs alone, as a model of its own."
            return Narrowed(inquiry, lines=(line,))
        # A stage that ignores the cut file is wrong on it too, but not for the same cause.
        alone = _examine(inquiry, cut)
        if alone and set(alone.divergences[0].causes) & set(inquiry.divergences[0].causes):
            return Narrowed(inquiry, alone, ("That node is wrong in the same way when it runs alone.",))
    return Narrowed(inquiry)


def _check_the_feed(inquiry: Inquiry, bench: CutBench, graph: Graph) -> Narrowed:
    """A dump shows the first node's result to be wrong, and not what it was fed. Try another node alone."""
    first = inquiry.divergences[0]
    bisection = Bisection(bench, graph, [node.name for node in graph.nodes], graph.outputs[0])
    with contextlib.suppress(NoAnswerError):
        cut = bisection.alone_by_node(first.suspects.names[0])
        if cut.fails and bisection.blames_the_surroundings(cut):
            doubted = _with_first(inquiry, replace(first, suspects=replace(first.suspects, doubted=True)))
            explained = explainers.ask_about_feeds(doubted, first.suspects.unseen, in_any_node=True)
            return Narrowed(explained, lines=tuple(bisection.lines))
    return Narrowed(inquiry)


def _bisect(inquiry: Inquiry, bench: CutBench, bisection: Bisection) -> Narrowed:
    first, cut = inquiry.divergences[0], bisection.locate()
    alone = _examine(inquiry, cut) if cut else None
    is_everywhere = False
    if cut and alone and _NOT_ARITHMETIC.issuperset(alone.divergences[0].causes):
        fed = set(bisection.inputs(first.suspects.unseen)).difference(inquiry.model.state)
        is_everywhere = bisection.blames_the_surroundings(cut)
        # A first layer shows far more of how it was fed than the model's outputs do.
        alone = explainers.ask_about_feeds(alone, fed, in_any_node=is_everywhere)
        if (found := alone.divergences[0].explanation).input:
            explained = first.explained(Explanation(found.causes, found.notes, input=found.input))
            line = "Found by cutting the model, and replayed on its first node."
            return Narrowed(_with_first(inquiry, explained), lines=(line,))
    unseen = bisection.inputs(first.suspects.unseen)
    if not (cut and alone) or is_everywhere:
        left = replace(first, suspects=Suspects(tuple(bisection.nodes), unseen, doubted=True))
        return Narrowed(_with_first(inquiry, left), lines=tuple(bisection.lines))
    # The cut file may name its node otherwise, so the whole model's takes its place.
    own, node = alone.divergences[0], bisection.nodes[-1]
    own = replace(own, suspects=Suspects((node,), unseen), explanation=replace(own.explanation, node=node))
    builds = plural(bench.builds, "build")
    lines = (
        f"Found by cutting the model, in {builds}. The node is wrong alone, on the reference's inputs.",
        bench.changes(cut),
        _share_explained(inquiry, bisection, cut),
    )
    return Narrowed(inquiry, _with_first(alone, own), tuple(filter(None, lines)))


def _share_explained(inquiry: Inquiry, bisection: Bisection, alone: Cut) -> str | None:
    """Whether the cuts showed the same fault as the whole model, and all of it."""
    is_exact = inquiry.evidence.reference.name != "float" and (inquiry.rule or Rule()).demands_equality
    if not is_exact or not alone.is_fed_exactly:
        return None
    tensor, whole, wrong = alone.tensor, inquiry.trace, inquiry.divergences[0].tensor.name
    values, prefix = alone.actual.values(tensor), bisection.prefixes.get(tensor)
    before = prefix.actual.values(tensor) if prefix else whole.values(tensor)
    if before.stored is not None and not same(before.real(), values.real()):
        return "It gives other values alone than after its neighbours, so fusion or calibration matters too."
    if inquiry.isolation is None or tensor == wrong:
        return None
    reals = {name: whole.values(name).real() for name in whole.names} | {tensor: values.real()}
    later = Isolation(inquiry.model, Trace(whole.inputs, Result(floats=reals))).divergences()
    if any(divergence.tensor.name == wrong for divergence in later):
        return "It explains only part of the difference in the whole model, so a later node may be wrong too."
    return "It explains all of the difference in the whole model."
