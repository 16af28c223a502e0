"""The one loop that replays supposed mistakes, and whether one gives what the stage gave, not by chance.

`ModelReplay` predicts the result of a mistake around the model, and `SpanReplay` that of one in a node.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from regression.core.errors import RegressionError
from regression.core.phrases import plural
from regression.core.result import Array, Result, Tensors
from regression.core.trace import Trace, same
from regression.diagnose import spans
from regression.diagnose.divergence import in_units
from regression.diagnose.explainers.sites import NodeKernel, Site
from regression.diagnose.location import Inquiry
from regression.diagnose.spans import Span
from regression.graph import Graph, Node, ops
from regression.graph.ops.execute import execute

# A stage that also rounds in its own way cannot be reproduced exactly. What is left of its error must then
# be this many times smaller in power than the error was, and than the change from sample to sample.
_LESS_THAN_THE_ERROR, _LESS_THAN_THE_SIGNAL = 30, 10
_EXACT_EVIDENCE, _CLOSE_EVIDENCE = 6, 12
_BITS_IN_A_VALUE, _MOST_VALUES = 3, 4096
MARGIN = 4
"""A mistake with another cause must leave this many times the error of the best, or neither is named."""

Mistake = TypeVar("Mistake")


def replay_each(
    mistakes: Iterable[Mistake], predict: Callable[[Mistake], Array | None], expected: Array, actual: Array
) -> Iterator[tuple[Mistake, Agreement]]:
    """Each mistake with how well its result agrees with `actual`. One that gives no result is left out."""
    for mistake in mistakes:
        try:
            predicted = predict(mistake)
        except RegressionError:  # With this mistake an accumulator overflows.
            continue
        if predicted is not None and predicted.shape == actual.shape:
            yield mistake, Agreement(expected, predicted, actual)


def rivals(found: Mapping[Mistake, Agreement], best: Agreement) -> list[Mistake]:
    """The mistakes that fit nearly as well as the best one, which is among them."""
    return [mistake for mistake, agreement in found.items() if agreement.residual <= MARGIN * best.residual]


@dataclass(frozen=True, eq=False)
class Agreement:
    """The right result, the result with a mistake, and the stage's. Each has one row for each sample."""

    expected: Array
    predicted: Array
    actual: Array

    @cached_property
    def error(self) -> float:
        return float(np.square(self.actual.astype(np.float64) - self.expected).sum())

    @cached_property
    def residual(self) -> float:
        return float(np.square(self.actual.astype(np.float64) - self.predicted).sum())

    @property
    def largest_miss(self) -> float:
        return float(np.abs(self.actual.astype(np.float64) - self.predicted).max())

    @cached_property
    def reproduces(self) -> bool:
        return same(self.predicted, self.actual)

    @property
    def is_exact(self) -> bool:
        """Whether it reproduces a result that is wrong."""
        return self.reproduces and self.error > 0

    @property
    def is_promising(self) -> bool:
        return self.residual * _LESS_THAN_THE_SIGNAL < self.error

    @property
    def is_close(self) -> bool:
        signal = float(np.square(self.actual - self.actual.mean(axis=0)).sum())
        return self.residual < min(self.error / _LESS_THAN_THE_ERROR, signal / _LESS_THAN_THE_SIGNAL)

    @property
    def beats_a_rescaled_result(self) -> bool:
        """Whether one gain and offset on the right result, as a last layer may get wrong, fit far worse."""
        terms = np.stack([self.expected.ravel(), np.ones(self.expected.size)], axis=1)
        line = terms @ np.linalg.lstsq(terms, self.actual.ravel(), rcond=None)[0]
        return bool(MARGIN * self.residual < np.square(line - self.actual.ravel()).sum())

    @property
    def is_flat(self) -> bool:
        return bool(np.all(self.actual == self.actual[0]))

    @cached_property
    def evidence(self) -> float:
        """About how many different wrong values the mistake foretold."""
        wrong = self.actual != self.expected
        unsaturated = wrong & (self.actual > self.actual.min()) & (self.actual < self.actual.max())
        places = np.nonzero(unsaturated)[1][:_MOST_VALUES].tolist()
        values = self.actual[unsaturated][:_MOST_VALUES].tolist()
        distinct = min(len(set(zip(places, values, strict=True))), 2 * len(set(values)))
        # Saturated values tell only by which samples have equal results, so count the bits in that grouping.
        _, sizes = np.unique([hash(row.tobytes()) for row in self.actual[wrong.any(1)]], return_counts=True)
        bits = float(-(sizes * np.log2(sizes / sizes.sum())).sum())
        return distinct + bits / _BITS_IN_A_VALUE

    @property
    def is_proof(self) -> bool:
        if self.is_exact:
            return self.evidence >= _EXACT_EVIDENCE
        return self.is_close and self.evidence >= _CLOSE_EVIDENCE

    def joined(self, other: Agreement) -> Agreement:
        sides = ((each.expected, each.predicted, each.actual) for each in (self, other))
        return Agreement(*(np.concatenate(pair) for pair in zip(*sides, strict=True)))

    def __str__(self) -> str:
        samples = plural(len(self.actual), "sample")
        if self.is_exact:
            return f"this reproduces it bit for bit on {samples}"
        return f"this lowers the error by {10 * np.log10(self.error / self.residual):.0f} dB on {samples}"


class ModelReplay:
    """Holds the reference to what the stage has been `seen` to give for the tensors `names`.

    The integer graph stands for the reference where it describes that stage. Every result is an array with
    one row for each sample, in the reference's units, or None if it cannot be had.
    """

    def __init__(self, inquiry: Inquiry, names: Sequence[str], seen: Trace) -> None:
        self.inquiry, self.model, self.seen, self._names = inquiry, inquiry.model, seen, names
        self._dump_level = 0 if set(names) <= set(self.model.outputs.names) else 2
        self._right = self._reference(seen.inputs)
        self.expected, self.actual = self._rows(self._right), self._rows(seen)

    def compare(
        self, mistakes: Iterable[Mistake], predict: Callable[[Mistake], Array | None]
    ) -> dict[Mistake, Agreement]:
        if self.expected is None or self.actual is None or self.expected.shape != self.actual.shape:
            return {}
        return dict(replay_each(mistakes, predict, self.expected, self.actual))

    def on_other_samples(self, inputs: Tensors) -> ModelReplay | None:
        """Runs the stage on them."""
        stage = self.inquiry.evidence.stage
        seen = None if stage.is_recording else stage.try_run(inputs, dump_level=self._dump_level)
        return ModelReplay(self.inquiry, self._names, seen) if seen else None

    @cached_property
    def sample_cost(self) -> int:
        if self.inquiry.isolation:
            return spans.graph_cost(self.model.graph)
        return self.inquiry.evidence.reference.sample_cost

    def run(self, inputs: Tensors) -> Array | None:
        return self._rows(self._reference(inputs))

    def run_graph(
        self, graph: Graph, inputs: Tensors, state: dict[str, str], streaming: bool
    ) -> Array | None:
        """Only an integer graph can have other kernels, or be told to treat its state otherwise."""
        return self._rows(self._in_graph(graph, inputs, state, streaming))

    def _reference(self, inputs: Tensors) -> Trace | None:
        if self.inquiry.isolation:
            return self._in_graph(self.model.graph, inputs, self.model.state, self.model.streaming)
        return self.inquiry.evidence.reference.try_run(inputs, dump_level=self._dump_level)

    def _in_graph(
        self, graph: Graph, inputs: Tensors, state: dict[str, str], streaming: bool
    ) -> Trace | None:
        if not set(self._names) <= graph.tensors.keys():
            return None
        try:
            stored = self.model.quantize_inputs(inputs)
            codes = execute(graph, stored, None, self._dump_level, state, streaming)
        except RegressionError:  # Such inputs may overflow an accumulator.
            return None
        scales = {name: each for name in self._names if (each := graph.tensors[name].quantization)}
        return Trace(inputs, Result(fixed={name: codes[name] for name in self._names}, quantization=scales))

    def _rows(self, trace: Trace | None) -> Array | None:
        if trace is None or self._right is None:
            return None
        parts, samples = [], len(trace.samples)
        for name in self._names:
            values, like = trace.values(name), self._right.values(name)
            if values.stored is None or like.stored is None:
                return None
            if values.stored.size != samples * like.stored[0].size:
                return None
            units = in_units(values, like.quantization if like.is_quantized else None, like.stored.dtype)
            parts.append(np.nan_to_num(units.astype(np.float64)).reshape(samples, -1))
        return np.concatenate(parts, axis=1)


class SpanReplay:
    """A span on given operands, as the reference computes it or with other kernels at some nodes."""

    def __init__(self, graph: Graph, span: Span, operands: Tensors) -> None:
        self._graph, self._span = graph, span
        self._values = dict(operands)
        self._sites: dict[Node, Site] = {}
        for node in span.nodes:
            self._sites[node] = Site(node, graph, ops.operands(graph, node, self._values))
            self._values.update(zip(node.outputs, self._sites[node].outputs, strict=True))
        self.expected = self._values[span.output]

    def first_changed(self, kernels: Mapping[Node, NodeKernel]) -> Node:
        """The first node whose result these kernels change."""
        sites = [self._sites[node] for node in self._span.nodes if node in kernels]
        return next(site.node for site in sites if not same(kernels[site.node](site), site.outputs[0]))

    def run(self, kernels: Mapping[Node, NodeKernel], on_run: Callable[[Node], None]) -> Array:
        """The span's output. Only nodes whose kernel or inputs changed run again, and `on_run` is told."""
        changed: dict[str, Array] = {}
        values = ChainMap(changed, self._values)
        for node in self._span.nodes:
            affected = not changed.keys().isdisjoint(node.inputs)
            if not affected and node not in kernels:
                continue
            site = self._sites[node]
            if affected:
                site = Site(node, self._graph, ops.operands(self._graph, node, values))
            outputs = [kernels[node](site)] if node in kernels else site.outputs
            if affected or outputs[0] is not site.outputs[0]:
                on_run(node)
            for name, result in zip(node.outputs, outputs, strict=True):
                if not same(result, self._values[name]):
                    changed[name] = result
        return values[self._span.output]
