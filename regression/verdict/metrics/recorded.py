"""Figures that a user's own test records, and limits that wait for one."""

from __future__ import annotations

import dataclasses
import difflib

from regression.core.compare.tolerance import MetricLimits
from regression.core.errors import suggest
from regression.core.result import STAGES
from regression.verdict.findings import BUILT_IN_MEASURES, Findings, Reading, Refresh
from regression.verdict.metrics import limits
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun


def check_names(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    """A limit on a measure that the stages did not give is a mistake, unless another test records it."""
    if any(failure.error for failure in findings.failures):
        return
    for run in ran.in_order():
        if run.unusable:
            continue
        reference = ran.reference_of(run.stage)
        tables = {run.stage: case.limits.tolerance(run.stage, reference.stage if reference else None)}
        if case.golden.path and run.stage != "float" and (reference is None or reference.stage == "float"):
            tables["golden"] = case.limits.tolerance("golden")
        for boundary, table in tables.items():
            for name in table.metrics:
                if name not in findings.metrics.get(run.stage, {}):
                    _not_measured(case, findings, run.stage, boundary, name)


def _not_measured(case: ModelCase, findings: Findings, stage: str, boundary: str, name: str) -> None:
    known = findings.metrics.get(stage, {})
    text = f"{boundary} has a limit on {name!r}, which nothing measured."
    if name == "agreement" and case.settings.task:
        findings.warn(f"{text} It needs the float stage.", unchecked=True, stage=stage)
    elif difflib.get_close_matches(name.lower(), known, cutoff=0.85) or name in BUILT_IN_MEASURES:
        advice = suggest(name, known) if known else "Give the case a `task`."
        findings.fail(stage, "compare", f"{text} {advice}", error=True, absent=True)
    elif case.in_pytest:
        findings.awaited.append((boundary, name))
    else:
        findings.warn(f"{text} Only pytest runs tests that record.", unchecked=True, stage=stage)


def judge(case: ModelCase) -> Findings:
    """What one test recorded. A change counts from the nearest earlier stage with the same figure."""
    findings = Findings(metrics=case.recorded)
    for stage, figures in case.recorded.items():
        for name, value in figures.items():
            earlier = [one for one in STAGES[: STAGES.index(stage)] if name in case.recorded.get(one, {})]
            reference = earlier[-1] if earlier else None
            before = case.recorded[reference][name] if reference else None
            findings.readings.append(reading := Reading(stage, name, value, 0, reference, before))
            stated = case.limits.tolerance(stage, reference).metrics.get(name)
            is_held = stated is None or limits.hold(findings, reading, stated, "compare")
            if not (is_held or (stage == "float" and case.golden.path)):
                text = (
                    f"{stage} limits the change in {name!r}. Record it for an earlier stage in the same test."
                )
                findings.fail(stage, "compare", text, error=True, absent=True)
            if case.golden.path and (stated := case.limits.in_golden(stage).metrics.get(name)):
                _hold_to_golden(case, findings, reading, stated)
    return findings


def _hold_to_golden(case: ModelCase, findings: Findings, reading: Reading, stated: MetricLimits) -> None:
    """A refresh leaves a figure alone while it is within its limits, since a time is never the same twice."""
    golden, options, key = case.golden, case.options, f"{reading.stage} {reading.name}"
    reading = reading._replace(reference="golden", before=golden.figures.get(key))
    is_kept = reading.before is not None and (
        options.new_only or all(margin.passed for margin in limits.margins(reading, stated))
    )
    if options.update and not is_kept:
        before = "new" if reading.before is None else f"{reading.before:.4g}"
        why = f"{key}: {before} -> {reading.value:.4g}"
        why = f"{findings.refresh.why}; {why}" if findings.refresh else why
        golden.figures[key], reading = reading.value, reading._replace(before=reading.value)
        if golden.recorded and not options.dry_run:
            golden.settle(dataclasses.replace(golden.recorded, figures=dict(golden.figures)))
            findings.refresh = Refresh("updated", why, golden=golden.recorded)
        elif golden.recorded:
            findings.refresh = Refresh("would be updated", why)
    if not limits.hold(findings, reading, stated, "golden"):
        text = f"the golden has no {reading.name!r} of {reading.stage}. Record it with --regression-update."
        findings.fail(reading.stage, "golden", text, absent=True)
