"""Every stage's measures, and the verdict on them."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from regression.core import phrases
from regression.core.compare import Tolerance
from regression.core.errors import RegressionError
from regression.verdict.findings import Difference, Failure, Findings, Margin, Reading, is_absent
from regression.verdict.metrics import accuracy, limits
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun, StageRun
from regression.verdict.tasks.answers import AnswerReader, user_function
from regression.verdict.tasks.measures import StageMeasures
from regression.verdict.tasks.task import Task, TaskAgreement

# A stage that always gives one answer has collapsed if that changed this many of float's.
# If its very outputs never vary, one is enough.
_LEAST_CHANGED_TO_ONE = 5
# A class that is gone is worth a warning from this size up.
_LEAST_DOUBTFUL_CLASS = 3


def _task_of(case: ModelCase) -> Task | None:
    """Class labels with no `task` are measured as a classifier's, and the SNR still holds."""
    name = case.settings.task
    if name is None and case.labels is not None and case.settings.postprocess is None:
        name = "classification"
    if name is None:
        return None
    task: Task = getattr(importlib.import_module(f"regression.verdict.tasks.{name}"), name.title())(case)
    return task


class Measurer:
    """Takes the stages in order."""

    def __init__(self, case: ModelCase, ran: CaseRun, findings: Findings) -> None:
        self._case, self._ran, self._findings, self._measured = case, ran, findings, findings.measured
        self._task = _task_of(case)
        self._reader = AnswerReader(case, self._task)
        self._metrics = user_function(case, "metrics") if case.settings.metrics else None

    def judged_outputs(self) -> list[str]:
        """Those that the task judges in place of an SNR."""
        case, in_float = self._case, self._ran.stages.get("float")
        names = case.answer_outputs if case.settings.task else []
        if len(names) < 2 or in_float is None or in_float.unusable:
            return names
        return [name for name in case.outputs_beside_state if self._reader.reads(in_float, name)]

    def check(self, reference: StageRun | None, run: StageRun) -> None:
        self._check_measures(reference, run)
        if self._case.labels is not None:
            accuracy.check(self._case, self._findings, reference, run)

    def _check_measures(self, reference: StageRun | None, run: StageRun) -> None:
        if run.unusable.keys() & set(self._case.answer_outputs):
            return
        if reference and reference.stage not in self._measured:
            if reference.stage == "float":  # Its failure has been told, and would only be told again.
                return
            reference = None
        tolerance = self._case.limits.tolerance(run.stage, reference.stage if reference else None)
        try:
            if reference and self._equals(reference, run):
                measures = self._measured[reference.stage]
            else:
                measures = self._measure(run)
            self._findings.metrics[run.stage] = measures.values(tuple(run.samples))
            readings = list(self._readings(measures, reference, run, tolerance))
        except RegressionError as error:
            self._findings.fail(run.stage, "compare", str(error), error=True, absent=is_absent(error))
            return
        self._measured[run.stage] = measures
        self._findings.readings += readings
        self._judge(run, {reading.name: reading for reading in readings}, tolerance)

    def _equals(self, reference: StageRun, run: StageRun) -> bool:
        pair = reference.stage, run.stage
        compared = [one for one in self._findings.comparisons if (one.reference, one.stage) == pair]
        is_covered = len(run.shared_with(reference)) == run.count
        return is_covered and bool(compared) and all(one.found.exact for one in compared)

    def _measure(self, run: StageRun) -> StageMeasures:
        answers = self._reader.read(run)
        if self._task and self._case.settings.task and run.stage == "float":
            for text in self._task.doubts(answers.checked):
                self._findings.warn(text)
        in_float = self._measured.get("float")
        return StageMeasures(self._case, self._task, self._metrics, run.stage, answers, in_float)

    def _readings(
        self, new: StageMeasures, reference: StageRun | None, run: StageRun, tolerance: Tolerance
    ) -> Iterator[Reading]:
        """Each measure, beside the reference's on the samples that both ran."""
        if reference is None:
            for name, value in new.values(tuple(run.samples)).items():
                yield Reading(run.stage, name, value, run.count)
            return
        old, shared = self._measured[reference.stage], tuple(run.shared_with(reference))
        before, spans = old.values(shared), new.drop_intervals(old, shared)
        for name, value in new.values(shared).items():
            reading = Reading(
                run.stage, name, value, len(shared), reference.stage, before.get(name), spans.get(name)
            )
            # A user's function may be dear, so it runs on parts of the set only where that could matter.
            if name not in spans and name in tolerance.metrics:
                found = limits.margins(reading, tolerance.metrics[name])
                if any(not margin.passed and margin.key not in ("min", "max") for margin in found):
                    reading = reading._replace(interval=new.own_drop_interval(name, old, shared))
            yield reading

    def _judge(self, run: StageRun, readings: dict[str, Reading], tolerance: Tolerance) -> None:
        findings, stage = self._findings, run.stage
        margins = list(self._default_margins(readings, tolerance))
        for name, stated in tolerance.metrics.items():
            if name in readings:
                is_partial = readings[name].samples < self._case.count
                found = limits.margins(readings[name], stated)
                margins += map(limits.on_a_part, found) if is_partial else found
                if is_partial:
                    text = (
                        f"The limit on {name} in {stage} is for all {self._case.count} samples, and was "
                        f"judged on {readings[name].samples}. Lift the limit in [samples]."
                    )
                    findings.warn(text, unchecked=True, stage=stage)
        findings.margins += margins
        agreement = self._measured[stage].agreement(tuple(run.samples))
        failed = [margin for margin in margins if not margin.passed]
        for margin in failed:
            detail = agreement.text if agreement and margin.reading.name == "agreement" else ""
            self._fail(run, limits.failure_text(margin, detail), margin.reading.reference)
        if agreement and any(reading.reference == "float" for reading in readings.values()):
            if not failed and any(one.is_default and one.reading.name == "agreement" for one in margins):
                self._check_varies(run, len(agreement.changes))
            self._check_losses(run, agreement, tolerance)
        if failed:
            return
        # With no task the SNR still judges the case, so only a drop beyond the limit is worth a word.
        doubtful = [
            one for one in margins if not one.is_sure and (self._case.settings.task or one.margin < 0)
        ]
        if doubtful:
            is_broken = any(margin.margin < 0 and not margin.is_default for margin in doubtful)
            findings.warn(limits.doubt_text(doubtful), unchecked=is_broken, stage=stage)

    def _default_margins(self, readings: dict[str, Reading], tolerance: Tolerance) -> Iterator[Margin]:
        """Against float, for the measures that the case does not limit itself."""
        stated = {*tolerance.metrics, *(["accuracy"] if tolerance.needs_labels else [])}
        free = {
            name: one for name, one in readings.items() if one.reference == "float" and name not in stated
        }
        main = self._task.measures[0] if self._task and self._task.measures else None
        if self._case.has_labels and main in free:
            yield from limits.margins(free[main], limits.DEFAULT_DROP, is_default=True)
        if self._case.settings.task and "agreement" in free:
            yield limits.default_agreement(free["agreement"], self._case.settings.task)

    def _check_losses(self, run: StageRun, agreement: TaskAgreement, tolerance: Tolerance) -> None:
        """A measure of the whole set hardly moves when a small class or a few samples are lost."""
        if (task := self._task) is None:
            return
        least, stated = limits.LEAST_OF_A_CLASS, tolerance.metrics.get("agreement")
        if stated and stated.min is not None:
            least = min(least, stated.min)
        sure = [
            f"sample {sample} ({agreement.changes[sample].text})"
            for sample, kept in agreement.by_sample.items()
            if kept < least
        ]
        doubtful = []
        for index, lost in Counter(agreement.lost).most_common():
            had = agreement.had[index]
            text = f"{task.class_name(index)} ({lost:,} of float's {had:,} {task.things})"
            if 1 - lost / had < least and limits.is_beyond_chance(lost, had, len(agreement.had)):
                sure.append(text)
            elif least > 0 and lost == had >= _LEAST_DOUBTFUL_CLASS:
                doubtful.append(text)
        start = f"{run.stage} against float: it loses"
        if sure:
            keys = "metrics.agreement.min = 0"
            if self._case.settings.task is None:
                keys = f'task = "classification" and {keys}'
            self._fail(run, f"{start} {phrases.first(sure, 4)}. To accept that, state {keys}.", "float")
        elif doubtful:
            self._findings.warn(f"{start} {phrases.first(doubtful, 4)}, too few to tell. Give more samples.")

    def _check_varies(self, run: StageRun, changed: int) -> None:
        """Where one answer is nearly always right, a stage that gives no other agrees well with float."""
        samples = run.shared_with(self._ran.stages["float"])

        def never_changes(stage: str) -> bool:
            answers = self._measured[stage].answers.checked
            first = answers[samples[0]]
            return all(np.array_equal(answers[sample], first) for sample in samples)

        if not changed or not never_changes(run.stage) or never_changes("float"):
            return
        if changed >= _LEAST_CHANGED_TO_ONE or all(map(run.never_changes, self._case.answer_outputs)):
            text = f"it gives every sample the same answer, which changes {changed:,} of float's."
            self._fail(run, f"{run.stage} against float: {text}", "float")

    def _fail(self, run: StageRun, text: str, reference: str | None) -> None:
        """A loss against float is diagnosed from the sample that changed most."""
        measures, difference = self._measured[run.stage], None
        if reference == "float" and measures is not measures.in_float:
            agreement = measures.agreement(tuple(run.samples))
            changes = agreement.changes if agreement else {}
            worst = max(changes, key=lambda sample: changes[sample].size, default=run.samples[0])
            difference = Difference("float", worst)
        self._findings.failures.append(Failure(run.stage, "compare", text, difference=difference))
