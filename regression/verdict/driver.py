"""The one way to check a case, for pytest and for every command."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from regression.core.entry import CaseEntry, combined
from regression.core.errors import DataError, DeviceError, ModelError, SettingsError
from regression.core.progress import progress
from regression.model.workspace import Workspace
from regression.verdict import outcome, planning, running, suite_hooks
from regression.verdict.cases import Case
from regression.verdict.entries import to_entry
from regression.verdict.explaining import ExplainedRun, diagnose
from regression.verdict.goldens import Golden
from regression.verdict.judging import judge
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions
from regression.verdict.runs import CaseRun, StageStop
from regression.verdict.time_limit import TimeLimitExceeded, time_limit


@dataclass(frozen=True)
class Checked:
    """Each step's answer."""

    case: ModelCase
    ran: CaseRun
    verdict: outcome.Verdict
    explanation: ExplainedRun

    @property
    def new_golden(self) -> tuple[Path, Golden] | None:
        """What a refresh is to record, and where, if nothing else of the case fails."""
        refresh, path = self.verdict.findings.refresh, self.case.golden.path
        return (path, refresh.golden) if refresh and refresh.golden and path else None

    def entry(self) -> CaseEntry:
        return to_entry(self.case, self.ran, self.verdict, self.explanation)


def check_stages(case: ModelCase) -> Checked:
    """Run every selected stage, judge every boundary, and diagnose what differs."""
    if reason := case.definition.skip_reason:
        return _skipped(case, reason)
    ran = running.run(case, planning.Plan(case.stages))
    verdict = judge(case, ran)
    explanation = diagnose(case, ran, verdict)
    if refresh := verdict.findings.refresh:
        case.golden.settle(refresh.golden, refresh.board_samples)
    if verdict.failures:
        case.workspace.keep()
    return Checked(case, ran, verdict, explanation)


def check_archive(case: ModelCase) -> Checked:
    """The archive's metadata against the model, the case's `[mlf]` limits and itself."""
    from regression.verdict import archive_check

    if reason := case.definition.skip_reason:
        return _skipped(case, reason)
    verdict = archive_check.judge(case)
    if verdict.failures:
        case.workspace.keep()
    return Checked(case, CaseRun(), verdict, ExplainedRun())


def _skipped(case: ModelCase, reason: str) -> Checked:
    ran = CaseRun(stops=dict.fromkeys(case.stages, StageStop("skipped", reason)))
    return Checked(case, ran, outcome.skipped(reason, case.options), ExplainedRun())


@dataclass(frozen=True)
class CheckedTarget:
    """A command's checks on one platform and device: the stages, and the archive if they ran one."""

    stages: Checked
    archive: Checked | None

    @property
    def verdicts(self) -> list[outcome.Verdict]:
        return [checked.verdict for checked in (self.stages, self.archive) if checked]

    @property
    def had_bad_input(self) -> bool:
        errors = [stop.error for stop in self.stages.ran.stops.values()]
        return any(
            isinstance(error, SettingsError | ModelError | DataError | MemoryError) for error in errors
        )

    def entry(self) -> CaseEntry:
        return combined([checked.entry() for checked in (self.stages, self.archive) if checked])


def check_case(
    case: Case, options: RunOptions, device: str | None = None, command: str = "pytest"
) -> Iterator[CheckedTarget]:
    """For commands: each platform and device, under the suite's hooks. A case that cannot load raises."""
    if reason := case.skip_reason:
        raise SettingsError(f"{case.name} cannot run: {reason}. Set it.")
    if not set(case.settings.stages) & set(options.stages):
        raise SettingsError(f"{case.name} has none of the selected stages. Select one of its own.")
    conftests = suite_hooks.conftests_of(case)
    hook = suite_hooks.load(conftests)
    unchecked = [*planning.asked_in_vain([case], options, device), *suite_hooks.left_to_pytest(conftests)]
    workspaces = {platform: Workspace() for platform in case.settings.platforms}
    for target in planning.targets(case, options, device):
        if target.refusal:
            raise SettingsError(f"{case.name}: {target.refusal}. Choose another device.")
        if target.applies:
            yield _check_target(
                ModelCase(
                    case,
                    target.platform,
                    target.device,
                    options,
                    hook=hook,
                    workspace=workspaces[target.platform],
                    unchecked=[*target.unchecked, *unchecked],
                    command=command,
                )
            )


def _check_target(case: ModelCase) -> CheckedTarget:
    with progress(f"{case.name}-{case.platform}"):
        planning.require_checkable(case)
        try:
            with time_limit(case.timeout):
                stages = check_stages(case)
                has_archive = stages.ran.stages.keys() & {"csim", "hardware"} or case.limits.states("mlf")
                return CheckedTarget(stages, check_archive(case) if has_archive else None)
        except TimeLimitExceeded as error:  # between two checks
            raise DeviceError(f"{case.name}: {error}") from None
