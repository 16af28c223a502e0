"""The rules of `--regression-update`: whether a case's golden is recorded, and what changed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from regression.core import versions
from regression.verdict import goldens
from regression.verdict.checks.golden import GoldenCheck
from regression.verdict.findings import Refresh
from regression.verdict.goldens import changes
from regression.verdict.model_case import ModelCase

# Another CPU moves a measure this little, through the float stage's last bits.
_MEASURE_NOISE = 1e-3


def refresh(check: GoldenCheck) -> Refresh:
    """Nothing is written here: the golden waits until every test of its case has passed."""
    case, findings, old = check.case, check.findings, check.old
    options, exists = case.options, bool(old or case.golden.error)
    if options.new_only and exists:
        check.verify()
        return Refresh("kept", "only new goldens were asked for")
    if isinstance(case.golden.error, goldens.NewerFormatError):
        check.verify()
        return Refresh("refused", "its format is newer")
    if findings.failures:
        findings.notes.append(
            "The golden was not recorded, because the case fails. To record around a stage with a known "
            "fault, leave it out with --regression-stages and add --regression-accept."
        )
        if not check.unexpected_failures():  # or else a missing or stale golden would end the run green
            check.verify()
        return Refresh("refused", "the case fails")
    # All devices share the golden, so one that disagrees must fail, and must not record over the others.
    on_board = next((run.count for run in check.runs if run.stage == "hardware"), 0)
    if 0 < on_board <= case.golden.board_samples:
        check.verify()
        return Refresh("unchanged", "")
    new = _recorded(check)
    figures = _figures(old, new)
    if flipped := list(_flipped(check, new)):
        figures["flipped"] = flipped
    if not options.accept and (objection := _objection(check)):
        text = (
            f"the golden was not recorded: {objection}. To record it all the same, add --regression-accept."
        )
        findings.fail(None, "golden", text)
        return Refresh("refused", objection, figures)
    why = "; ".join(_differences(check, new))
    if not why:
        check.verify()
        return Refresh("unchanged", why, figures, board_samples=on_board)
    action = "updated" if exists else "created"
    if options.dry_run:
        return Refresh(f"would be {action}", why, figures)
    return Refresh(action, why, figures, new, on_board)


def _recorded(check: GoldenCheck) -> goldens.Golden:
    case, ran, findings = check.case, check.ran, check.findings
    parameters = ran.build.parameters if ran.build else None
    stages = {}
    # What did not run keeps its record for as long as that describes the same thing.
    if check.old and not check.changed:
        parameters = parameters if ran.build else check.old.parameters
        stages = {
            name: record
            for name, record in check.old.stages.items()
            if ran.status(name) in ("deselected", "skipped")
        }
    for run in check.runs:
        outputs = {
            name: goldens.Output.record(run.chunks(name), run.count, whole=check.needs_whole(run, name))
            for name in case.model.outputs.names
        }
        measures, answers = findings.measured.get(run.stage), []
        if case.settings.task and measures and measures.task:
            answers = [np.array(measures.task.compact(measures.answers.checked[n])) for n in run.samples]
        stages[run.stage] = goldens.StageRecord(
            outputs,
            min(findings.snr_against_float(run.stage).values(), default=None),
            findings.metrics.get(run.stage, {}),
            case.settings.task,
            answers,
            spread=run.samples if run.samples[-1] >= run.count else (),
        )
    return goldens.Golden(case.hashes, ran.versions, parameters, stages, dict(case.golden.figures))


def _figures(old: goldens.Golden | None, new: goldens.Golden) -> dict[str, Any]:
    """Old against new."""
    was, now = (
        golden.stages[golden.last_stage] if golden and golden.stages else goldens.StageRecord({})
        for golden in (old, new)
    )
    figures: dict[str, Any] = {"snr_db": [was.snr_db, now.snr_db], "accuracy": [was.accuracy, now.accuracy]}
    if names := [name for name in now.metrics if name != "accuracy"]:
        figures["metrics"] = {name: [was.metrics.get(name), now.metrics[name]] for name in names}
    return figures


def _differences(check: GoldenCheck, new: goldens.Golden) -> list[str]:
    """Empty when the old golden still passes, whatever the tools' versions are now."""
    old, changed = check.old, check.changed
    if old is None:
        return ["it was damaged" if check.case.golden.error else "new"]
    why = [changes.in_words(changed)] if changed else []
    if not why and old.parameters != new.parameters:
        why.append("quantisation parameters")
    for run in check.runs:
        record = old.stages.get(run.stage)
        if record is None or record.sample_numbers != tuple(run.samples):
            why.append(f"{run.stage}: {record.samples if record else 0} -> {run.count} samples")
        elif "inputs" not in changed and (
            failed := [each for _, _, each in check.compare(run, record) if not each.passed]
        ):
            worst = min((each.snr_db for each in failed if math.isfinite(each.snr_db)), default=None)
            size = "" if worst is None else f", {worst:.1f} dB from the old"
            why.append(f"{run.stage}: {sum(each.mismatches for each in failed)} elements{size}")
        elif not why and any(
            not each.is_whole and check.needs_whole(run, name) for name, each in record.outputs.items()
        ):
            why.append(f"{run.stage}: its limits need every element")
        elif not why and (record.accuracy is None) != (new.stages[run.stage].accuracy is None):
            why.append("labels")
        elif not why and _measures_differ(record, new.stages[run.stage]):
            why.append("measures")
    if why and not changed:
        why += versions.changed(old.versions, new.versions)
    return why


def _measures_differ(old: goldens.StageRecord, new: goldens.StageRecord) -> bool:
    if old.task != new.task or old.metrics.keys() != new.metrics.keys():
        return True
    pairs = ((value, new.metrics[name]) for name, value in old.metrics.items())
    return not all(math.isclose(*pair, rel_tol=_MEASURE_NOISE, abs_tol=_MEASURE_NOISE) for pair in pairs)


def _flipped(check: GoldenCheck, new: goldens.Golden) -> Iterator[str]:
    """Equal accuracy can hide as many samples turned wrong as right."""
    case, old = check.case, check.old
    if old is None or "inputs" in check.changed:
        return
    for stage in (run.stage for run in check.runs if run.stage in old.stages):
        was, now, measures = old.stages[stage], new.stages[stage], check.findings.measured.get(stage)
        if not (was.answers and was.task == case.settings.task):
            yield from _changed_classes(case, stage, was, now)
        elif measures and measures.task:
            before, after = (dict(zip(side.sample_numbers, side.answers, strict=True)) for side in (was, now))
            changes = measures.task.agreement(before, after, [n for n in after if n in before]).changes
            for sample in sorted(changes, key=lambda sample: -changes[sample].size):
                file = case.samples.photos.file(sample)
                yield f"{stage}: sample {sample}{f' ({file.name})' if file else ''}: {changes[sample].text}"


def _changed_classes(
    case: ModelCase, stage: str, was: goldens.StageRecord, now: goldens.StageRecord
) -> Iterator[str]:
    for name, output in now.outputs.items():
        labels = case.labels if name == case.labels_output else None
        is_decision = math.prod(output.shape) > 1 or labels is not None
        if name not in was.outputs or not is_decision or name in case.model.state.values():
            continue
        old, new = was.outputs[name].classes(), output.classes()
        if old is None or new is None:
            continue
        where = f"{stage}, output {name!r}" if len(now.outputs) > 1 else stage
        before = dict(zip(was.sample_numbers, old, strict=True))
        for sample, decided in zip(now.sample_numbers, new, strict=True):
            if before.get(sample, decided) != decided:
                label = "" if labels is None else f" (label {labels[sample]})"
                yield f"{where}: sample {sample}: class {before[sample]:.0f} -> {decided:.0f}{label}"


def _objection(check: GoldenCheck) -> str | None:
    """What only `--regression-accept` overrules."""
    case = check.case
    wanted = case.settings.stages
    if idle := [each for each in wanted if check.ran.status(each) in ("deselected", "skipped")]:
        return f"{' and '.join(idle)} did not run"
    for run in check.runs:
        own = case.limits.samples.get(run.stage)
        usual = min(own, case.count) if isinstance(own, int) else case.count
        if run.stage in case.options.samples and run.count < usual:
            return f"{run.stage} ran only {run.count} samples"
        record = check.old.stages.get(run.stage) if check.old else None
        if record and check.is_ours_to_choose(run) and record.samples != run.count:
            continue
        measured = check.findings.metrics.get(run.stage, {})
        for name in ("accuracy", "map", "miou"):
            before = record.metrics.get(name) if record else None
            slack = 0 if name == "accuracy" else _MEASURE_NOISE
            if before and measured.get(name, before) < before - slack:
                return f"{run.stage} {name} fell from {before:.4g} to {measured[name]:.4g}"
    return None
