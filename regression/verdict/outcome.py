"""From findings to an outcome. Expected failures and strictness are applied here, and nowhere else.

This is the rule of the manual: what was asked for was checked, or the case says that it was not, which
fails a strict run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from regression.core.entry import Outcome
from regression.verdict.cases.settings import ExpectedFailure
from regression.verdict.findings import Caution, Failure, Findings
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str | None
    """Why it was skipped or expected to fail."""
    failures: Sequence[Failure]
    """Those of the findings, and those that follow from the outcome's own rules."""
    warnings: Sequence[str]
    findings: Findings


def conclude(
    findings: Findings,
    options: RunOptions,
    expected: Sequence[ExpectedFailure] = (),
    due: Sequence[ExpectedFailure] = (),
) -> Verdict:
    """Of the `expected` failures, those that are `due` must have come true. The others may have."""
    cautions = [
        *findings.cautions,
        *filter(None, (_excuse(failure, expected) for failure in findings.failures)),
    ]
    unchecked = {caution.text: caution.stage for caution in cautions if caution.unchecked and options.strict}
    strict = [Failure(stage, "run", f"{text} That fails a strict run.") for text, stage in unchecked.items()]
    failures = [*findings.failures, *strict]
    came_true = [one for one in expected if any(_covers(one, failure) for failure in findings.failures)]

    outcome: Outcome = "passed" if findings.skipped is None else "skipped"
    reason = findings.skipped
    if unexcused := [*unexpected(findings.failures, expected), *strict]:
        outcome = "error" if all(failure.error for failure in unexcused) else "failed"
    elif unmet := [one for one in due if one not in came_true]:
        outcome, reason = "xpassed", unmet[0].reason
        for one in unmet:
            text = f"expected to fail ({one.reason}), but that passed. Remove its [[xfail]]."
            failures.append(Failure(None, "compare", text))
    elif failures:
        outcome, reason = "xfailed", "; ".join(dict.fromkeys(one.reason for one in came_true))
    return Verdict(
        outcome, reason, failures, list(dict.fromkeys(caution.text for caution in cautions)), findings
    )


def skipped(reason: str, options: RunOptions) -> Verdict:
    caution = Caution(f"The case was skipped: {reason.rstrip('.')}.", unchecked=True)
    return conclude(Findings(cautions=[caution], skipped=reason), options)


def failed(text: str, options: RunOptions) -> Verdict:
    """For what only the whole run shows, such as a worker with another checkout."""
    return conclude(Findings(failures=[Failure(None, "run", text)]), options)


def left_unchecked(text: str, options: RunOptions) -> Verdict:
    """For what only the whole run shows, such as a test file that skipped all its cases."""
    return conclude(Findings(cautions=[Caution(text, unchecked=True)]), options)


def expected_failures(case: ModelCase) -> list[ExpectedFailure]:
    return [
        _on_its_device(one)
        for one in case.settings.xfail
        if one.platform in (None, case.platform) and case.device.startswith(one.device or "")
    ]


def unexpected(failures: Sequence[Failure], expected: Sequence[ExpectedFailure]) -> list[Failure]:
    return [failure for failure in failures if not any(_covers(one, failure) for one in expected)]


def _excuse(failure: Failure, expected: Sequence[ExpectedFailure]) -> Caution | None:
    """For an expected failure that came about before the check that its entry is meant for."""
    covering = [one for one in expected if _covers(one, failure)]
    if not covering:
        return None
    start = f"The [[xfail]] {covering[0].reason!r} covers"
    cause = failure.text.partition("\n")[0]
    if failure.absent:
        text = f"{start} a fault of the set-up, so the known fault was not checked: {cause}"
    elif failure.error and not any(one.phase for one in covering):
        text = f'{start} an error. If that is the known fault, add phase = "{failure.phase}": {cause}'
    else:
        return None
    return Caution(text, unchecked=True, stage=failure.stage)


def _on_its_device(expected: ExpectedFailure) -> ExpectedFailure:
    """A board's erratum excuses no stage that ran on the host."""
    on_board = expected.device and not expected.stage and expected.phase in (None, "run", "compare", "budget")
    return expected.changed(stage="hardware") if on_board else expected


def _covers(expected: ExpectedFailure, failure: Failure) -> bool:
    if expected.phase != failure.phase and (expected.phase or failure.absent):
        return False
    # One build serves all stages, so its failure belongs to whichever stage happened to ask first.
    return expected.phase == "build" or expected.stage in (None, failure.stage)
