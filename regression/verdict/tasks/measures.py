"""One stage's answers, measured by the task and by a user's `metrics(answers, labels)`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from regression.core.errors import DataError
from regression.samples.functions import UserFunction
from regression.verdict.model_case import ModelCase
from regression.verdict.tasks import intervals
from regression.verdict.tasks.answers import StageAnswers
from regression.verdict.tasks.intervals import Interval
from regression.verdict.tasks.task import Scorer, Task, TaskAgreement

_MOST_LISTED_BYTES = 256 << 20
_JACKKNIFE_GROUPS = 20


class _ReadOnDemand(Sequence[Any]):
    def __init__(self, read: Callable[[int], Any], samples: Sequence[int]) -> None:
        self._read, self._samples = read, samples

    def __getitem__(self, index: Any) -> Any:
        chosen = self._samples[index]
        return _ReadOnDemand(self._read, chosen) if isinstance(index, slice) else self._read(chosen)

    def __len__(self) -> int:
        return len(self._samples)


class StageMeasures:
    """On any of the samples that the stage ran. Stages whose outputs are equal share one."""

    def __init__(
        self,
        case: ModelCase,
        task: Task | None,
        metrics: UserFunction | None,
        stage: str,
        answers: StageAnswers,
        in_float: StageMeasures | None,
    ) -> None:
        self._case, self._metrics, self._stage = case, metrics, stage
        self.task, self.answers = task, answers
        self.in_float = self if stage == "float" else in_float
        self.values, self.agreement = functools.cache(self._values), functools.cache(self._agreement)
        measures = set(task.measures if task else ())
        # With no labels, float's answers are the truth, but only for the measures that a limit names.
        is_wanted = case.has_labels or (self.in_float and measures & case.limits.measures_named)
        self.scorer = self.new_scorer() if measures and is_wanted else None

    def new_scorer(self) -> Scorer:
        assert self.task is not None
        truth = None if self._case.has_labels or not self.in_float else self.in_float.answers.checked
        return self.task.scorer(self.answers.checked, truth)

    def also_in_float(self, samples: Sequence[int]) -> list[int]:
        ran = self.in_float.answers.samples if self.in_float else ()
        return [sample for sample in samples if sample in ran]

    def with_truth(self, samples: Sequence[int]) -> Sequence[int]:
        return samples if self._case.has_labels else self.also_in_float(samples)

    def _agreement(self, samples: tuple[int, ...]) -> TaskAgreement | None:
        if not (self.task and self.in_float and (shared := self.also_in_float(samples))):
            return None
        if self.in_float is self:
            return TaskAgreement(1.0, (1.0, 1.0), {})
        return self.task.agreement(self.in_float.answers.checked, self.answers.checked, shared)

    def _values(self, samples: tuple[int, ...]) -> dict[str, float]:
        known = self.with_truth(samples)
        values = self.scorer.values(known) if self.scorer and known else {}
        if self._case.settings.task and (agreement := self.agreement(samples)):
            values["agreement"] = agreement.value
        return values | (self._own_values(known) if known else {})

    def _label(self, sample: int) -> Any:
        if self._case.has_labels:
            return self.task.label(sample) if self.task else self._case.samples.stored_labels[sample]
        assert self.in_float is not None
        return self.in_float.answers.returned[sample]

    def _own_values(self, samples: Sequence[int]) -> dict[str, float]:
        if self._metrics is None:
            return {}
        stage, answers = self._stage, self.answers.returned
        given: list[Any] = [_ReadOnDemand(read, samples) for read in (answers.__getitem__, self._label)]
        if answers.spool.size < _MOST_LISTED_BYTES:
            given = [list(items) for items in given]
            if all(isinstance(label, np.number) for label in given[1]):
                given[1] = np.array(given[1])
        try:
            returned = self._metrics(*given)
        except (Exception, SystemExit) as error:
            raise DataError(f"`metrics` failed on the answers of {stage}: {error!r}.") from error
        if not isinstance(returned, Mapping) or not returned:
            raise DataError(f"`metrics` returned {returned!r:.60}. Return a dict of numbers by name.")
        taken = (*self.task.measures, "agreement") if self.task and self._case.settings.task else ()
        if clash := [name for name in returned if name in taken]:
            raise DataError(
                f"`metrics` returned {clash[0]!r}, which is measured already. Choose another name."
            )
        return {str(name): _number(stage, name, value) for name, value in returned.items()}

    def drop_intervals(self, before: StageMeasures, samples: tuple[int, ...]) -> dict[str, Interval]:
        """For the task's measures."""
        found = {}
        if self.task and self.scorer and before.scorer and before is not self:
            found = self.task.drop_intervals(before.scorer, self.scorer, self.with_truth(samples))
        if self._case.settings.task and before is self.in_float and (agreement := self.agreement(samples)):
            found["agreement"] = 1 - agreement.interval[1], 1 - agreement.interval[0]
        return found

    def own_drop_interval(self, name: str, before: StageMeasures, samples: Sequence[int]) -> Interval | None:
        """None for a function that works only on the whole set."""
        with contextlib.suppress(DataError, KeyError):
            sides = before._own_values, self._own_values
            interval = intervals.of_drops(*sides, self.with_truth(samples), _JACKKNIFE_GROUPS)[name]
            return interval if math.isfinite(interval[0]) else None
        return None


def _number(stage: str, name: str, value: Any) -> float:
    found = np.asarray(value)
    if found.size != 1 or found.dtype.kind not in "biuf" or not np.isfinite(found).all():
        raise DataError(f"`metrics` gave {name!r} as {value!r:.60} for {stage}. Return one finite number.")
    return float(found.item())
