"""The judge: from what a run gave to its verdict. It runs no stage and writes no file."""

from __future__ import annotations

import contextlib

from regression.core.errors import BuildError, ModelError, RegressionError, StageSkippedError, suggest
from regression.core.result import STAGES
from regression.verdict import outcome
from regression.verdict.cases.settings import ExpectedFailure, Phase
from regression.verdict.checks import boundaries, coverage, golden, input_ranges
from regression.verdict.findings import Failure, Findings, Refresh, describe, is_absent
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun
from regression.verdict.time_limit import TimeLimitExceeded


def judge(case: ModelCase, ran: CaseRun) -> outcome.Verdict:
    findings = Findings()
    for text in case.unchecked:
        findings.warn(text, unchecked=True)
    if ran.load_error:
        findings.failures.append(failure_from(case, "load", ran.load_error))
        if case.options.update and case.golden.path:
            findings.refresh = Refresh("refused", "the case cannot be loaded")
    else:
        try:
            _judge_loaded(case, ran, findings)
        except (Exception, TimeLimitExceeded) as error:
            findings.failures.append(failure_from(case, "compare", error))
    expected = outcome.expected_failures(case)
    return outcome.conclude(
        findings, case.options, expected, [one for one in expected if _is_due(case, ran, one)]
    )


def _is_due(case: ModelCase, ran: CaseRun, expected: ExpectedFailure) -> bool:
    """Whether the run went far enough for an expected failure to have shown."""
    if expected.phase == "mlf":
        return False
    if expected.stage:
        return ran.status(expected.stage) in ("ran", "error")
    return all(
        stage in case.options.stages and ran.status(stage) != "skipped" for stage in case.settings.stages
    )


def _is_of_the_build(case: ModelCase, error: BaseException) -> bool:
    return isinstance(error, BuildError) or error is case.workspace.failure


def failure_from(case: ModelCase, phase: Phase, error: BaseException) -> Failure:
    """For an error that belongs to no stage."""
    absent = is_absent(error) or (phase == "load" and not _is_about_the_model(case, error))
    phase = "build" if _is_of_the_build(case, error) else phase
    return Failure(None, phase, describe(error), error=True, absent=absent)


def _is_about_the_model(case: ModelCase, error: BaseException) -> bool:
    """A model that is there and is refused may be a known limit. Files that are missing are not."""
    with contextlib.suppress(RegressionError):
        paths = (case.definition.file(key) for key in ("model", "float_model"))
        return isinstance(error, ModelError) and all(path is None or path.is_file() for path in paths)
    return False


def _judge_loaded(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    if case.options.recalibrate:
        golden.check_drift(case, ran, findings)
    _check_stops(case, ran, findings)
    for run in ran.in_order():
        for name, reason in run.unusable.items():
            findings.fail(run.stage, "compare", f"{run.stage}, output {name!r}: {reason}")
    if isinstance(ran.build_error, StageSkippedError) and not findings.failures:
        # With no toolchain, `float` alone would pass a case that is about that toolchain.
        findings.skipped = str(ran.build_error)
        return
    _check_cpu_nodes(case, ran, findings)
    input_ranges.check(case, findings)
    measurer = None
    findings.only_shown += (
        name for name in case.model.outputs.names if name not in case.outputs_beside_state
    )
    if case.settings.task or case.settings.metrics or case.labels is not None:
        from regression.verdict.metrics.measuring import Measurer

        measurer = Measurer(case, ran, findings)
        findings.only_shown += measurer.judged_outputs()
    for run in ran.in_order():
        reference = ran.reference_of(run.stage)
        if run.stage == "float":
            boundaries.check_published(case, findings, run)
        if reference is not None:
            boundaries.check(case, ran, findings, reference, run)
        if measurer:
            measurer.check(reference, run)
        _check_budgets(case, ran, findings, run.stage)
    _require_an_integer_stage(case, ran, findings)
    if case.limits.measures_named:
        from regression.verdict.metrics import recorded

        recorded.check_names(case, ran, findings)
    if case.golden.path and not ran.out_of_time:
        check = golden.GoldenCheck(case, ran, findings)
        if case.options.update:
            from regression.verdict.checks.refresh import refresh

            findings.refresh = refresh(check)
        else:
            check.verify()
    coverage.check(case, ran, findings)
    if case.options.advise:
        from regression.verdict.checks import advice

        advice.give(case, ran, findings)
    _require_a_comparison(ran, findings)


def _check_stops(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    reported = set()
    for stage in STAGES:
        if stage not in ran.stops:
            continue
        stop = ran.stops[stage]
        if stop.error is None or stop.status == "not-applicable":
            continue
        if stop.status == "skipped":
            findings.warn(f"{stage} was skipped: {stop.reason.rstrip('.')}.", unchecked=True, stage=stage)
            continue
        phase: Phase = "build" if _is_of_the_build(case, stop.error) else "run"
        # One build serves all stages, so its failure is told once.
        if phase == "run" or stop.reason not in reported:
            findings.fail(stage, phase, f"{stage}: {stop.reason}", error=True, absent=is_absent(stop.error))
        reported.add(stop.reason)


def _check_cpu_nodes(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    if ran.cpu_nodes and not case.settings.allow_cpu_nodes:
        nodes = ran.build.graph.nodes if ran.build and ran.build.graph else ()
        reasons = {
            node.name: f" ({node.file_op}): {node.attrs['reason']}"
            for node in nodes
            if "reason" in node.attrs
        }
        listed = "".join(f"\n{name}{reasons.get(name, '')}" for name in ran.cpu_nodes)
        findings.fail(
            "fixed", "build", f"allow_cpu_nodes is false, and these have no integer kernel:{listed}"
        )


def _check_budgets(case: ModelCase, ran: CaseRun, findings: Findings, stage: str) -> None:
    counters = ran.counters(stage)
    for counter, budget in case.limits.budgets(stage).items():
        if counter not in counters:
            text = f"has a budget on {counter!r}, which it did not report. {suggest(counter, counters)}"
            findings.fail(stage, "budget", f"{stage} {text}")
        elif counters[counter] > budget:
            text = f"{counter} is {counters[counter]:,.12g}, over its budget of {budget:,.12g}."
            findings.fail(stage, "budget", f"{stage}: {text}")


def _require_an_integer_stage(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    integer = [stage for stage in case.stages if stage != "float"]
    if not integer or any(ran.status(stage) != "not-applicable" for stage in integer):
        return
    if "float" in case.stages and len(case.stages) < len(case.settings.stages):
        text = f"Only float ran: this build has no {' or '.join(integer)}, and the run leaves out the rest."
        findings.warn(text, unchecked=True)
    else:
        text = (
            "no integer stage has a backend for this build. Select one that has, or answer "
            "pytest_regression_infer for one of them."
        )
        findings.fail(None, "run", text, error=True, absent=True)


def _require_a_comparison(ran: CaseRun, findings: Findings) -> None:
    if findings.comparisons or findings.failures or findings.refresh:
        return
    if skipped := [stage for stage in STAGES if ran.status(stage) == "skipped"]:
        findings.skipped = ran.stops[skipped[0]].reason
    else:
        text = "nothing was compared. Select a second stage, or keep a golden."
        findings.fail(None, "compare", text, absent=True)
