"""What every task offers. One that is made for a case keeps that case's labels."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.verdict.model_case import ModelCase
from regression.verdict.tasks import intervals
from regression.verdict.tasks.intervals import Interval

Answers = Mapping[int, Array]
"""By the number of the sample."""


class AnswerChange(NamedTuple):
    """`size` ranks it among the changes of other samples."""

    size: float
    text: str


class TaskAgreement(NamedTuple):
    value: float
    interval: Interval
    changes: Mapping[int, AnswerChange]
    """For each sample whose answer changed by enough to matter."""
    text: str = ""
    """The value in the task's own terms."""
    had: Mapping[int, int] = {}
    """By class, how many of the task's `things` the earlier answers have."""
    lost: Mapping[int, int] = {}
    """Likewise, how many of those the later answers lack."""
    by_sample: Mapping[int, float] = {}
    """Each sample's own agreement, for a task in which no sample is a close call."""


class Scorer(Protocol):
    """One stage's answers against the truth, on any of the samples that it ran."""

    def values(self, samples: Sequence[int]) -> dict[str, float]: ...
    def by_class(self, samples: Sequence[int]) -> dict[int, float]:
        """The first of the measures, for each class that these samples have."""


class Task(abc.ABC):
    measures: ClassVar[tuple[str, ...]] = ()
    """Those against labels, the main one first."""
    things: ClassVar[str] = "samples"
    """What a class is counted in."""
    jackknife_groups: ClassVar[int] = 100

    def __init__(self, case: ModelCase) -> None:
        self.case = case

    def from_output(self, output: Array) -> Any:
        """What stands for `postprocess` where the case names none."""
        return output

    def prepare(self, returned: Sequence[Any]) -> None:  # noqa: B027
        """Sees the first samples of the first stage, so that all stages are read in the same way."""

    @abc.abstractmethod
    def answer(self, returned: Any) -> Array:
        """What `postprocess` returned, checked and in the one form that the other methods take."""

    @abc.abstractmethod
    def agreement(self, before: Answers, after: Answers, samples: Sequence[int]) -> TaskAgreement: ...

    def scorer(self, answers: Answers, truth: Answers | None = None) -> Scorer:
        """Against the labels, unless other answers are the `truth`."""
        raise NotImplementedError

    def label(self, sample: int) -> Any:
        """As a user's `metrics` gets it."""
        return self.case.samples.stored_labels[sample]

    def compact(self, answer: Array) -> Array:
        """A small answer of the same form, for the golden."""
        return answer

    def class_name(self, index: int) -> str:
        names = self.case.settings.classes or ()
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def doubts(self, answers: Answers) -> list[str]:
        """Why a pass would mean little, from the float stage's answers."""
        return []

    def jackknifed(
        self, share: Callable[[Sequence[int]], float], samples: Sequence[int]
    ) -> tuple[float, Interval]:
        """A figure from 0 to 1 on these samples, and its interval."""
        found = intervals.by_jackknife(lambda some: {"share": share(some)}, samples, self.jackknife_groups)
        low, high = found["share"]
        return float(share(samples)), (max(low, 0), min(high, 1))

    def drop_intervals(self, before: Scorer, after: Scorer, samples: Sequence[int]) -> dict[str, Interval]:
        found = intervals.of_drops(before.values, after.values, samples, self.jackknife_groups)
        return {name: (max(low, -1), min(high, 1)) for name, (low, high) in found.items()}


def numbers(returned: Any, wanted: str) -> Array:
    """`wanted` says what the task takes."""
    try:
        values = np.asarray(returned)
    except ValueError:
        raise DataError(f"its rows differ in length. Return {wanted}.") from None
    if values.dtype.kind not in "biuf":
        raise DataError(f"it is a {type(returned).__name__} that holds no numbers. Return {wanted}.")
    if np.isnan(values).any():
        raise DataError(f"it holds a NaN. Return {wanted}.")
    return values


def threshold_for(scores: Sequence[Array]) -> float | None:
    """Where one score turns from no to yes: 0.5 for probabilities, 0 for logits, None for class numbers."""
    if all(values.min() > -0.01 and values.max() < 1.01 for values in scores):
        return 0.5
    are_classes = all((values >= 0).all() and (values == np.rint(values)).all() for values in scores)
    return None if are_classes else 0.0


def decided(scores: Array, threshold: float | None) -> Array:
    return np.asarray(np.rint(scores) if threshold is None else scores > threshold).astype(np.int64)
