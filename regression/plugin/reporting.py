"""The controller's side: the report's files, the history and the summary in the terminal."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from regression.core import files, phrases
from regression.core.entry import FAILING, CaseEntry, Results
from regression.core.errors import RegressionError
from regression.core.masking import masked
from regression.plugin.gathering import Gatherer
from regression.plugin.options import DEALT, PROBLEMS, PluginOptions
from regression.report import checkout, store, terminal
from regression.verdict.cases.reading import project_above
from regression.verdict.goldens import review

if TYPE_CHECKING:
    from regression.report.history import History

_RUNS_NO_TEST = (
    "collectonly",
    "setuponly",
    "setupplan",
    "cacheshow",
    "showfixtures",
    "show_fixtures_per_test",
)
_ENDINGS: dict[int, str] = {
    pytest.ExitCode.INTERRUPTED: "The run was stopped before its end.",
    pytest.ExitCode.INTERNAL_ERROR: "pytest ended with an internal error.",
    pytest.ExitCode.USAGE_ERROR: "pytest refused its arguments.",
    pytest.ExitCode.NO_TESTS_COLLECTED: "No test was selected.",
}


class Reporter:
    def __init__(self, config: pytest.Config, options: PluginOptions, gatherer: Gatherer) -> None:
        self._config, self._options, self._gatherer = config, options, gatherer
        self._results: Results | None = None
        self._unwritten = False
        self._history: History | None = None
        self._withdrawn = False
        self._uncollected: dict[str, None] = {}
        self._reports = not any(getattr(config.option, name, False) for name in _RUNS_NO_TEST)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        options = self._options
        if not self._reports:
            return
        # A report folder that cannot be written is said at the end, after the tests have had their say.
        with contextlib.suppress(RegressionError, OSError):
            self._withdrawn = store.withdraw(options.report)
            junit = self._config.invocation_params.dir / (getattr(self._config.option, "xmlpath", "") or "")
            if junit.is_file() and not junit.is_symlink():
                junit.unlink()
            if options.run.update:
                (options.report / "goldens.md").unlink(missing_ok=True)
        if options.baseline or options.history:
            self._read_the_past()

    def _read_the_past(self) -> None:
        from regression.report.history import History
        from regression.report.past import Past

        options = self._options
        try:
            given = store.read_baseline(options.baseline) if options.baseline else None
        except RegressionError as error:
            raise pytest.UsageError(f"--regression-baseline: {error}") from None
        try:
            self._history = History(options.history) if options.history else None
        except (RegressionError, OSError) as error:
            raise pytest.UsageError(f"--regression-history: {error}") from None
        self._gatherer.past = Past(given, self._history.runs if self._history else None)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._uncollected[report.nodeid or "the session"] = None

    def _remove_stale_reproducers(self, entries: list[CaseEntry]) -> None:
        used = [
            self._options.report / each.get("reproducer", "")
            for entry in entries
            for each in entry["divergences"]
        ]
        kept = {folder for path in used for folder in (path, *path.parents)}
        for folder in (self._options.report / "failures").glob(f"*-{'[0-9a-f]' * 6}"):
            if folder not in kept:
                shutil.rmtree(folder, ignore_errors=True)

    def _problems(self, session: pytest.Session) -> Iterator[str]:
        """Why the run fails, apart from its cases. With these, a report is green only where pytest is."""
        status = session.exitstatus
        yield from self._config.stash.get(PROBLEMS, [])
        if self._uncollected:
            yield f"pytest could not collect {phrases.first([*self._uncollected], 5)}."
        elif (left := session.testscollected - self._gatherer.finished) > 0:
            tests = phrases.plural(session.testscollected, "test")
            yield f"The run ended early: {left:,} of {tests} did not finish."
        elif status in _ENDINGS and not (
            self._options.shard and status == pytest.ExitCode.NO_TESTS_COLLECTED
        ):
            yield _ENDINGS[status]
        if self._gatherer.other_failures:
            yield f"Other tests failed: {phrases.first([*self._gatherer.other_failures], 5)}."

    def _assemble(self, session: pytest.Session, entries: list[CaseEntry]) -> Results:
        options = self._options
        if options.max_growth is not None:
            from regression.report import growth

            for entry in entries:
                growth.warn_if_unmeasured(entry)
        results = store.assemble(entries)
        results.update(checkout.describe(self._config.rootpath))  # type: ignore[typeddict-item]
        if options.shard:
            index, count = options.shard
            results["shards"] = [{"index": index, "count": count, "device": options.device}]
            if DEALT in self._config.stash:
                results["shards"][0]["selection"] = self._config.stash[DEALT]
        results["problems"] = list(self._problems(session))
        explained = results["problems"] or any(entry["outcome"] in FAILING for entry in entries)
        if session.exitstatus and entries and not explained:
            results["problems"].append(f"pytest ended with exit status {int(session.exitstatus)}.")
        if self._gatherer.past and entries:
            self._gatherer.past.annotate(results)
        if self._history:
            results["warnings"] = self._history.warnings
            try:
                self._history.add([results])
            except (RegressionError, OSError) as error:
                results["problems"].append(f"The run cannot be kept in the history: {error}")
        return results

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Last, so that the workers have ended and the exit status is final."""
        if not self._reports:
            return
        self._gatherer.fail_unfinished()
        entries, options = self._gatherer.entries(), self._options
        if not entries and not options.shard:
            if self._ran_others(session) and not self._config.stash.get(PROBLEMS, []):
                if self._withdrawn:
                    store.restore(options.report)
                return
            if not (store.exists(options.report) or self._config.option.regression_report):
                return
        self._results = self._assemble(session, entries)
        try:
            store.save(options.report, self._results, self._project_templates())
            if entries:
                self._remove_stale_reproducers(entries)
            if options.run.update:
                files.write_atomically(
                    options.report / "goldens.md", "\n".join([*review.table(entries), ""]).encode()
                )
        except (RegressionError, OSError) as error:
            self._unwritten = True
            self._results["problems"].append(f"The report cannot be written to {options.report}: {error}")
            with contextlib.suppress(RegressionError):  # The results may be there, ahead of a bad template.
                store.save_json(options.report / "results.json", self._results)
        if self._results["problems"]:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _ran_others(self, session: pytest.Session) -> bool:
        """Whether this was a whole run of tests that are no model cases, which leaves the report alone."""
        finished = self._gatherer.finished
        return finished > 0 and not self._uncollected and finished >= session.testscollected

    def _project_templates(self) -> Path | None:
        try:
            chosen = project_above(self._config.rootpath).tables.get("templates")
            return files.resolve(chosen, self._config.rootpath) if chosen else None
        except RegressionError:
            return None  # every case has already failed or skipped with this cause

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._results or not (entries := self._results["cases"]):
            return
        terminalreporter.section("regression")
        lines = [*terminal.table(entries), *terminal.about_run(self._results)]
        if self._options.run.update:
            lines += ["", *review.table(entries)]
        if not self._unwritten:
            lines.append(f"Report: {self._options.report / 'index.html'}")
        for line in masked(lines):
            terminalreporter.write_line(line)
