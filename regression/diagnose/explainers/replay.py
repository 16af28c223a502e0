"""The one loop that replays supposed mistakes, and whether one gives what the stage gave, not by chance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from regression.core.errors import RegressionError
from regression.core.phrases import plural
from regression.core.result import Array
from regression.core.trace import same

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
