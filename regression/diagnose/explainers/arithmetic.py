"""Finding the arithmetic that reproduces a stage bit for bit, and ruling out all that only seems to."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from regression.core.errors import RegressionError
from regression.core.phrases import plural
from regression.core.result import Array, Tensors
from regression.core.trace import same, take
from regression.diagnose import causes, spans
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation
from regression.diagnose.evidence import SECOND
from regression.diagnose.explainers import platforms, rounding_probes
from regression.diagnose.explainers.hypotheses import Catalogue, Claim, Hypothesis, rule_of, simplest
from regression.diagnose.explainers.replay import Agreement, SpanReplay, replay_each
from regression.diagnose.location import Inquiry, Isolation
from regression.diagnose.spans import Span
from regression.graph import Graph, Node

# This much work goes to finding what fits, and as much again to checking it.
_WORK, _COST_OF_A_CALL = 4 * SECOND, 100_000
# Fewer differing values than these may fit by chance: in one node, and in a search over many.
_AMPLE_EVIDENCE, _LEAST_EVIDENCE_IN_A_SEARCH = 16, 8
_MOST_PROBES = 6
# These differ only on exact ties or below a Relu's zero. If samples have not parted them, more will not.
_KIN = (
    {Cause.TIES_UP, Cause.TIES_AWAY, Cause.TIES_EVEN},
    {Cause.DOUBLE_AWAY, Cause.DOUBLE_UP},
    {Cause.TRUNCATION, Cause.TOWARD_ZERO},
)


def other_arithmetic(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    """Try every variant of each suspect, and hold those that fit to more samples and to the other nodes."""
    if inquiry.isolation is None:
        return
    search = _HypothesisSearch(inquiry.model.graph)
    for divergence in divergences:
        tensor = divergence.tensor
        if not divergence.span or tensor.is_between_steps or tensor.actual.shape != tensor.expected.shape:
            continue
        if not search.propose(divergence, divergence.span) and search.work > _WORK:
            yield divergence, Explanation(notes=("the model is too large to try every variant",))
    search.confront(inquiry.isolation)
    if search.unrefuted:
        for trace in inquiry.evidence.further(inquiry.trace, search.probes()):
            search.confront(Isolation(inquiry.model, trace))
            if search.is_settled:
                break
    found = {tally: search.conclude(tally) for tally in search.unrefuted}
    claims = {
        tally: platforms.likeliest(inquiry.model, standing, explanation.causes)
        for tally, explanation in found.items()
        if explanation.causes and (standing := search.claims_for(tally))
    }
    table = platforms.from_claims(inquiry.model, list(claims.values()))
    for tally, explanation in found.items():
        yield tally.divergence, replace(explanation, platform=table if tally in claims else None)


@dataclass(eq=False)
class _Tally:
    """The hypotheses that still fit one divergence, and how much they have been held to."""

    divergence: Divergence
    span: Span
    fitting: list[Hypothesis]
    samples: int = 0
    wrong_values: int = 0
    results: set[int] = field(default_factory=set)


class _HypothesisSearch:
    """The hypotheses about each wrong tensor, and the claims about the chip, that nothing has refuted."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._catalogue = graph, Catalogue(graph)
        self._cost = functools.cache(lambda node: spans.cost(node, graph))
        self._tallies: dict[str, _Tally] = {}
        self._claims: list[Claim] = []
        self._borne_out_by: dict[Claim, set[str]] = collections.defaultdict(set)
        self.work = 0

    @property
    def unrefuted(self) -> list[_Tally]:
        return [tally for tally in self._tallies.values() if tally.fitting]

    def _replay(
        self, hypotheses: Iterable[Hypothesis], replay: SpanReplay, actual: Array
    ) -> Iterator[tuple[Hypothesis, Agreement]]:
        def count_work(node: Node) -> None:
            self.work += self._cost(node) * len(actual) + _COST_OF_A_CALL

        def predict(hypothesis: Hypothesis) -> Array:
            return replay.run(self._catalogue.kernels(hypothesis), count_work)

        return replay_each(hypotheses, predict, replay.expected, actual)

    def _reproducing(
        self, hypotheses: Iterable[Hypothesis], replay: SpanReplay, actual: Array
    ) -> list[Hypothesis]:
        return [hypothesis for hypothesis, fit in self._replay(hypotheses, replay, actual) if fit.reproduces]

    def propose(self, divergence: Divergence, span: Span) -> bool:
        """Whether any variant fits the worst sample. `confront` then holds those that do to the rest."""
        tensor = divergence.tensor
        errors = np.abs(tensor.errors).reshape(len(tensor.errors), -1)
        worst = int(errors.sum(axis=1).argmax())
        replay = SpanReplay(self._graph, span, take(divergence.operands, range(worst, worst + 1)))
        actual = tensor.actual[worst : worst + 1]
        may_round_too = errors[worst].max() > 1 and self._catalogue.suspects(span) == 1
        # What explains one node is tried on the next even when the work is spent: a chip has it everywhere.
        proven = {hypothesis.variant for tally in self._tallies.values() for hypothesis in tally.fitting}
        tried = (
            each for each in self._catalogue.hypotheses(span) if self.work <= _WORK or each.variant in proven
        )
        fitting = []
        for hypothesis, fit in self._replay(tried, replay, actual):
            if fit.reproduces:
                fitting.append(hypothesis)
            if may_round_too and fit.largest_miss <= 1:
                fitting += self._reproducing(self._catalogue.with_other_rounding(hypothesis), replay, actual)
        if fitting:
            self._tallies[tensor.name] = _Tally(divergence, span, fitting)
            self._claims = list(dict.fromkeys([*self._claims, *self._catalogue.claims(fitting)]))
        return bool(fitting)

    def _implied(self, nodes: Sequence[Node]) -> dict[Claim, Hypothesis]:
        """What each standing claim says of these nodes."""
        found = {claim: self._catalogue.implied(claim, nodes) for claim in self._claims}
        return {claim: hypothesis for claim, hypothesis in found.items() if hypothesis}

    def probes(self) -> list[tuple[str, Array]]:
        """Samples that part the rounding rules still standing, where a suspect reads the model's input."""
        rules: dict[Node, dict[str, None]] = collections.defaultdict(dict)
        own = (hypothesis for tally in self.unrefuted for hypothesis in tally.fitting)
        for variant, nodes, _ in (*self._implied(self._graph.nodes).values(), *own):
            if rule := rule_of(variant):
                for node in nodes:
                    rules[node][rule] = None
        found = (
            rounding_probes.probes(self._graph, node, each) for node, each in rules.items() if len(each) > 1
        )
        return list(itertools.islice(itertools.chain.from_iterable(found), _MOST_PROBES))

    def confront(self, isolation: Isolation) -> None:
        """Drop every hypothesis and claim that does not reproduce this trace, at right or wrong nodes."""
        for span in isolation.spans:
            tally = self._tallies.get(span.output)
            if not (tally and tally.fitting) and not self._implied(span.nodes):
                continue
            operands, actual = isolation.operands(span), isolation.shown[span.output]
            with contextlib.suppress(RegressionError):  # These operands overflow the reference.
                for rows in self._portions(span, operands, actual):
                    portion = {name: values[rows] for name, values in operands.items()}
                    self._sift(span, tally, SpanReplay(self._graph, span, portion), actual[rows])

    def _portions(self, span: Span, operands: Tensors, actual: Array) -> Iterator[Array]:
        """Many nodes take their samples a few at a time, the wrong ones first, which refute the most."""
        if self._catalogue.suspects(span) < 2:
            yield np.arange(len(actual))
            return
        expected = spans.run(self._graph, span, operands)
        order = np.argsort([same(*pair) for pair in zip(expected, actual, strict=False)], kind="stable")
        for rows in np.split(order, [1, 2, 4, *range(8, len(order), 8)]):
            if rows.size and self.work <= 2 * _WORK:
                yield rows

    def _sift(self, span: Span, tally: _Tally | None, replay: SpanReplay, actual: Array) -> None:
        implied = self._implied(span.nodes)
        standing = dict.fromkeys([*(tally.fitting if tally else ()), *implied.values()])
        held = set(self._reproducing(standing, replay, actual))
        self._claims = [claim for claim in self._claims if claim not in implied or implied[claim] in held]
        wrong_values = int(np.count_nonzero(replay.expected != actual)) if held else 0
        if wrong_values:
            for claim in implied:
                self._borne_out_by[claim].add(span.output)
        if tally:
            tally.fitting = [hypothesis for hypothesis in tally.fitting if hypothesis in held]
            tally.wrong_values += wrong_values
            tally.samples += len(actual)
            tally.results.update(hash(row.tobytes()) for row in actual)

    @property
    def is_settled(self) -> bool:
        """Whether more samples are unlikely to change any answer, or would cost too much."""

        def is_clear(tally: _Tally) -> bool:
            named = {hypothesis.variant.cause for hypothesis in self._narrowed(tally)}
            is_ample = tally.wrong_values >= _AMPLE_EVIDENCE or bool(self._shared(tally))
            return is_ample and (len(named) == 1 or any(named <= kin for kin in _KIN))

        return self.work > 2 * _WORK or all(map(is_clear, self.unrefuted))

    def claims_for(self, tally: _Tally, *, ideal: bool = False) -> list[Claim]:
        """The standing claims of the widest scope that account for this tensor."""
        fitting = [hypothesis for hypothesis in tally.fitting if ideal or not hypothesis.variant.ideal]
        claims = [claim for claim, implied in self._implied(tally.span.nodes).items() if implied in fitting]
        widest = max((len(claim.keys) for claim in claims), default=0)
        return [claim for claim in claims if len(claim.keys) == widest]

    def _shared(self, tally: _Tally) -> list[Claim]:
        """Claims that other wrong nodes bear out. Right nodes alone say nothing about a fault in this one."""
        claims = self.claims_for(tally, ideal=True)
        return [claim for claim in claims if self._borne_out_by[claim] - {tally.span.output}]

    def _narrowed(self, tally: _Tally) -> list[Hypothesis]:
        implied = self._implied(tally.span.nodes)
        return simplest([implied[claim] for claim in self._shared(tally)] or tally.fitting)

    def conclude(self, tally: _Tally) -> Explanation:
        # Many faults flatten an output until it no longer depends on the sample.
        is_flat = len(tally.results) <= max(tally.samples // 8, 1)
        is_weak = is_flat or tally.wrong_values < _LEAST_EVIDENCE_IN_A_SEARCH
        if is_weak and self._catalogue.suspects(tally.span) > 1:
            return Explanation(notes=("a variant fits, but the values say too little to name it",))
        fitting, node = self._narrowed(tally), None
        named = tuple(dict.fromkeys(hypothesis.variant.cause for hypothesis in fitting))
        notes = list(_details(fitting, named))
        if len(tally.span.nodes) > 1 or tally.divergence.is_range:
            replay = SpanReplay(self._graph, tally.span, tally.divergence.operands)
            starts = dict.fromkeys(replay.first_changed(self._catalogue.kernels(each)) for each in fitting)
            if len(starts) > 1:
                notes.append(f"it starts in one of {', '.join(repr(start.name) for start in starts)}")
            else:
                [node], fewest = starts, min(len(hypothesis.nodes) for hypothesis in fitting)
                notes.append(f"replayed in {fewest} nodes" if fewest > 1 else "replayed in this node alone")
        subject = "this reproduces" if len(named) == 1 else "no sample tells these apart: each reproduces"
        notes.append(f"{subject} it bit for bit on {plural(tally.samples, 'sample')}")
        return Explanation(named, tuple(notes), node)


def _details(fitting: Sequence[Hypothesis], named: Sequence[Cause]) -> Iterator[str]:
    """A list of causes gets no details, except for which attribute was misread."""
    described = named[0] if len(named) == 1 else Cause.ATTRIBUTE
    details = [variant.detail for variant, _, _ in fitting if variant.cause == described]
    if details and all(details):
        yield " or ".join(list(dict.fromkeys(details))[:3])
    if rules := [causes.ROUNDING[hypothesis.rounding] for hypothesis in fitting if hypothesis.rounding]:
        yield f"the node also rounds otherwise ({causes.either(rules)})"
