"""The side that runs tests: fixtures, time limits, and each test's entry attached to its report."""

from __future__ import annotations

import base64
import contextlib
import faulthandler
import functools
import io
import json
import os
import shlex
import shutil
import zipfile
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from regression.core.entry import CaseEntry
from regression.core.errors import NotApplicableError, RegressionError, StageSkippedError
from regression.model.workspace import Workspace
from regression.plugin.collection import CaseVariant, variant_of
from regression.plugin.options import PluginOptions
from regression.verdict import outcome, suite_hooks
from regression.verdict.cases import Case
from regression.verdict.entries import add_findings, blank_entry, idle_stage, outcome_entry
from regression.verdict.explaining import artifact_folder
from regression.verdict.findings import Findings
from regression.verdict.goldens import Golden
from regression.verdict.model_case import ModelCase
from regression.verdict.time_limit import TimeLimitExceeded, time_limit

if TYPE_CHECKING:
    from regression.formats.mlf.reading import Archive

ENTRY = pytest.StashKey[CaseEntry]()
NEW_GOLDEN = pytest.StashKey[tuple[Path, Golden]]()
_CASE_SKIPPED = pytest.StashKey[bool]()
_RECORDED = pytest.StashKey[Findings]()
_ARTIFACTS = pytest.StashKey[Path]()
# After this much longer, a worker that is stuck in native code is ended, and xdist replaces it.
_STUCK_SECONDS = 10


def rerun_command(item: pytest.Item) -> str:
    """Runs this test again from where pytest was started."""
    config = item.config
    file = os.path.relpath(item.path, config.invocation_params.dir)
    words = ["pytest", f"{file}::{item.nodeid.partition('::')[2]}"]
    for name in ("device", "host", "stages"):
        if value := config.getoption(f"regression_{name}"):
            words.append(f"--regression-{name}={value}")
    words += [f"--regression-samples={each}" for each in config.getoption("regression_samples")]
    return shlex.join(words)


def _zipped(folder: Path, base: Path) -> str:
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(folder.rglob("*")):
                archive.write(path, path.relative_to(base))
        return base64.b64encode(buffer.getvalue()).decode()


class Executor:
    def __init__(self, config: pytest.Config, options: PluginOptions) -> None:
        self._config, self._options = config, options
        self._worker = getattr(config, "workerinput", None)
        self._workspaces: dict[tuple[Path, str, str], Workspace] = {}
        self._test_counts: Counter[tuple[str, ...]] = Counter()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Only a run that leaves out none of a case's tests can tell that none records a figure."""
        config = self._config
        narrowing = (config.getoption(name, None) for name in ("keyword", "markexpr", "deselect", "lf"))
        if not any(narrowing) and not any("::" in argument for argument in config.args):
            self._test_counts = Counter(map(_row_of, filter(None, map(variant_of, session.items))))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        # Output is captured only while a test runs, so this is still the terminal.
        with os.fdopen(os.dup(2), "w") as terminal:
            self._terminal = terminal
            try:
                return (yield)
            finally:
                for workspace in self._workspaces.values():
                    workspace.close()

    @pytest.fixture
    def model_case(self, request: pytest.FixtureRequest) -> ModelCase:
        """Each `case.toml` below the test's file, on each of its platforms and devices."""
        variant: CaseVariant = variant_of(request.node) or request.param
        if isinstance(variant.case, RegressionError):
            return _Unreadable(variant)  # type: ignore[return-value]
        target = variant.target
        key = request.path.parent, f"{variant.case.path or request.path}:{variant.name}", target.platform
        stop = functools.partial(setattr, request.session, "shouldstop")
        return ModelCase(
            variant.case,
            target.platform,
            target.device,
            self._options.run,
            hook=suite_hooks.guarded(request.node.ihook, stop),
            workspace=self._workspaces.setdefault(key, Workspace()),
            unchecked=target.unchecked,
            command=rerun_command(request.node),
            in_pytest=True,
        )

    @pytest.fixture
    def mlf(self, model_case: ModelCase) -> Archive:
        """The case's Model Library Format archive. `mlf.expect(...)` takes the keys of `[mlf]`."""
        if reason := model_case.definition.skip_reason:
            raise StageSkippedError(reason)
        return model_case.archive

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """A fixture may use the case too."""
        with self._as_outcomes(item) if variant_of(item) else contextlib.nullcontext():
            return (yield)

    @contextlib.contextmanager
    def _as_outcomes(self, item: pytest.Item) -> Iterator[None]:
        try:
            yield
        except NotApplicableError as error:
            pytest.skip(f"not applicable: {error}")
        except StageSkippedError as error:
            item.stash[_CASE_SKIPPED] = True
            pytest.skip(str(error))
        except TimeLimitExceeded as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    @contextlib.contextmanager
    def _limited(self, seconds: float | None) -> Iterator[None]:
        backstop = seconds is not None and self._worker is not None
        if backstop:
            faulthandler.dump_traceback_later((seconds or 0) + _STUCK_SECONDS, exit=True, file=self._terminal)
        try:
            with time_limit(seconds):
                yield
        finally:
            if backstop:
                faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        variant = variant_of(pyfuncitem)
        if variant is None:
            return (yield)
        if not isinstance(variant.case, Case):
            text = f"{variant.name}: {variant.case}"
            pyfuncitem.stash[ENTRY] = _blank(variant) | {"outcome": "error", "failures": [text]}
            pytest.fail(text, pytrace=False)
        case = pyfuncitem.funcargs["model_case"]
        assert isinstance(case, ModelCase)
        pyfuncitem.stash[_ARTIFACTS] = artifact_folder(self._options.report, case)
        with self._as_outcomes(pyfuncitem), self._limited(case.timeout):
            if reason := variant.target.refusal or variant.case.skip_reason:
                raise StageSkippedError(reason)
            try:
                result = yield
            finally:
                if case.recorded:
                    from regression.verdict.metrics import recorded

                    pyfuncitem.stash[_RECORDED] = recorded.judge(case)
        if case.recorded:
            findings = pyfuncitem.stash[_RECORDED]
            if findings.refresh and findings.refresh.golden and case.golden.path:
                pyfuncitem.stash[NEW_GOLDEN] = case.golden.path, findings.refresh.golden
            self._hold_to_limits(case, findings)
        return result

    def _hold_to_limits(self, case: ModelCase, findings: Findings) -> None:
        verdict = outcome.conclude(findings, case.options, outcome.expected_failures(case))
        if verdict.outcome == "xfailed":
            pytest.xfail(verdict.reason or "")
        if verdict.failures:
            pytest.fail("\n".join(failure.text for failure in verdict.failures), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Text on a report reaches the controller from any worker. Setup's names a case that crashes."""
        report = yield
        variant = variant_of(item)
        if variant is None or (report.when == "teardown" and not report.failed):
            return report
        entry = item.stash.get(ENTRY, None) if report.when == "call" else None
        if entry is None:
            entry = self._entry_from(item, variant, report, call)
            entry["command"] = rerun_command(item)
        if report.when == "call" and _RECORDED in item.stash:
            add_findings(entry, item.stash[_RECORDED])
        report.regression_tests = self._test_counts[_row_of(variant)]  # type: ignore[attr-defined]
        report.regression_entry = json.dumps(entry)  # type: ignore[attr-defined]
        report.regression_variant = list(_row_of(variant))  # type: ignore[attr-defined]
        folder = item.stash.get(_ARTIFACTS, None)
        is_remote = self._worker is not None and self._worker.get("regression_remote")
        if is_remote and folder and entry["divergences"] and folder.is_dir():
            report.regression_artifacts = _zipped(folder, self._options.report)  # type: ignore[attr-defined]
            shutil.rmtree(folder, ignore_errors=True)
        if report.when == "call":
            item.stash[ENTRY] = _blank(variant)
        return report

    def _entry_from(
        self, item: pytest.Item, variant: CaseVariant, report: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> CaseEntry:
        """For a test that gave no verdict of its own, such as one that the user wrote."""
        text = str(call.excinfo.value) if call.excinfo else report.longreprtext
        entry = _blank(variant)
        if report.failed:
            entry["outcome"] = "failed" if report.when == "call" else "error"
            entry["failures"] = [f"{report.head_line}: {text}"]
            entry["failed_checks"] = [f"a failure of {getattr(item, 'originalname', item.name)}"]
        elif report.skipped and hasattr(report, "wasxfail"):
            entry["outcome"], entry["reason"] = "xfailed", report.wasxfail
        elif report.skipped:
            # A user's fixture or mark may skip a case too, as when it finds no board.
            if _CASE_SKIPPED in item.stash or getattr(item, "originalname", "") == "test_inference":
                return self._skipped_case(variant, report, text)
            entry["outcome"], entry["reason"] = "skipped", text
        return entry

    def _skipped_case(self, variant: CaseVariant, report: pytest.TestReport, reason: str) -> CaseEntry:
        verdict = outcome.skipped(reason, self._options.run)
        entry = outcome_entry(variant.name, variant.target.platform, variant.target.device, verdict)
        if verdict.failures:
            report.outcome, report.longrepr = "failed", verdict.failures[0].text
        if isinstance(variant.case, Case) and (variant.target.refusal or variant.case.skip_reason):
            entry["stages"] |= {
                stage: idle_stage("skipped", reason) for stage in variant.case.settings.stages
            }
        return entry


class _Unreadable:
    """Stands in for a case whose file is bad, so that the test fails with the cause and setup does not."""

    def __init__(self, variant: CaseVariant) -> None:
        self._variant = variant

    def __getattr__(self, name: str) -> Any:
        pytest.fail(f"{self._variant.name}: {self._variant.case}", pytrace=False)


def _row_of(variant: CaseVariant) -> tuple[str, ...]:
    return variant.name, variant.target.platform, variant.target.device or ""


def _blank(variant: CaseVariant) -> CaseEntry:
    return blank_entry(variant.name, variant.target.platform, variant.target.device)
