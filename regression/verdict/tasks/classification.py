"""One class for each sample."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.verdict.tasks import intervals
from regression.verdict.tasks.intervals import Interval
from regression.verdict.tasks.task import (
    AnswerChange,
    Answers,
    Scorer,
    Task,
    TaskAgreement,
    decided,
    numbers,
    threshold_for,
)

_WANTED = "one score for each class, or one score for yes or no"


def classes_of(answers: Answers, samples: Sequence[int]) -> Array:
    return np.array([answers[sample][0] for sample in samples], np.int64)


class _Accuracy:
    def __init__(self, answers: Answers, truth: Array) -> None:
        self._truth, self.hits = truth, np.zeros(len(truth), bool)
        ran = list(answers)
        self.hits[ran] = classes_of(answers, ran) == truth[ran]

    def values(self, samples: Sequence[int]) -> dict[str, float]:
        return {"accuracy": float(self.hits[list(samples)].mean())}

    def by_class(self, samples: Sequence[int]) -> dict[int, float]:
        truth, hits = self._truth[list(samples)], self.hits[list(samples)]
        return {int(index): float(hits[truth == index].mean()) for index in np.unique(truth)}


class Classification(Task):
    measures = ("accuracy",)
    _threshold: float | None = None

    def prepare(self, returned: Sequence[Any]) -> None:
        # With labels and no task, a single number is rounded to the class.
        if self.case.settings.task and np.size(returned[0]) == 1:
            self._threshold = threshold_for([numbers(score, _WANTED) for score in returned])

    def answer(self, returned: Any) -> Array:
        scores = numbers(returned, _WANTED)
        if self.case.settings.task and (np.squeeze(scores).ndim > 1 or not scores.size):
            raise DataError(f"it has the shape {list(scores.shape)}. Have `postprocess` return {_WANTED}.")
        return decided(scores.ravel(), self._threshold) if scores.size == 1 else np.array([scores.argmax()])

    def agreement(self, before: Answers, after: Answers, samples: Sequence[int]) -> TaskAgreement:
        labels, changes, had, lost = self.case.labels, {}, Counter[int](), Counter[int]()
        for sample in samples:
            old, new = int(before[sample][0]), int(after[sample][0])
            counts = labels is None or labels[sample] == old  # To lose one of float's mistakes is no loss.
            if counts:
                had[old] += 1
                lost[old] += old != new
            if old != new:
                text = f"{self.class_name(old)} -> {self.class_name(new).removeprefix('class ')}"
                label = "" if labels is None else f" (label {labels[sample]})"
                changes[sample] = AnswerChange(2 if counts else 1, text + label)
        kept, count = len(samples) - len(changes), len(samples)
        text = f"{len(changes):,} of {count:,} decisions changed"
        return TaskAgreement(kept / count, intervals.of_share(kept, count), changes, text, had, lost)

    def scorer(self, answers: Answers, truth: Answers | None = None) -> Scorer:
        if truth is None:
            assert self.case.labels is not None
            return _Accuracy(answers, self.case.labels)
        classes = np.full(self.case.count, -1)
        classes[list(truth)] = classes_of(truth, list(truth))
        return _Accuracy(answers, classes)

    def drop_intervals(self, before: Scorer, after: Scorer, samples: Sequence[int]) -> dict[str, Interval]:
        assert isinstance(before, _Accuracy)
        assert isinstance(after, _Accuracy)
        old, new = before.hits[list(samples)], after.hits[list(samples)]
        lost, won = int(np.sum(old & ~new)), int(np.sum(new & ~old))
        return {"accuracy": intervals.of_paired_drop(lost, won, len(samples))}

    def doubts(self, answers: Answers) -> list[str]:
        classes = np.unique(classes_of(answers, list(answers)))
        if len(classes) > 1 or len(answers) < 2:
            return []
        return [f"float gives every sample {self.class_name(classes[0])}. Give samples of other classes too."]
