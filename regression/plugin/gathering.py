"""The controller's side: the entries of all tests, from whichever worker ran them."""

from __future__ import annotations

import base64
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from regression.core.entry import CaseEntry, combined
from regression.plugin import workers
from regression.plugin.options import JUNIT_PROPERTIES, PluginOptions
from regression.report.store import INTERRUPTED
from regression.verdict import outcome
from regression.verdict.entries import outcome_entry

if TYPE_CHECKING:
    from regression.report.past import Past


class Gatherer:
    def __init__(self, config: pytest.Config, options: PluginOptions) -> None:
        self._config, self._options = config, options
        self.past: Past | None = None
        """What growth is judged against."""
        self.by_test: dict[str, list[CaseEntry]] = {}
        self.finished = 0
        self.other_failures: dict[str, None] = {}
        self._variants: dict[str, tuple[str, ...]] = {}
        self._started: dict[str, CaseEntry] = {}
        self._tests_run: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._awaited: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
        self._recorded: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        """Before pytest counts the report, since only the controller has what growth is judged against."""
        self.finished += report.when not in ("setup", "call")  # a teardown, or a worker's crash
        self._record(report)
        if report.when == "teardown":
            self._add_warnings_to_junit(report)
        return (yield)

    def _record(self, report: pytest.TestReport) -> None:
        if hasattr(report, "regression_entry"):
            entry: CaseEntry = json.loads(report.regression_entry)
            self._variants[report.nodeid] = tuple(report.regression_variant)
            if report.when == "setup" and report.passed:
                self._started[report.nodeid] = entry
                return
            entry = self._with_own_checks(entry, report)
        elif report.failed and report.nodeid in self._started:
            entry = self._started[report.nodeid]
            entry["outcome"], entry["failures"] = "error", [report.longreprtext]
        else:
            if report.failed:
                self.other_failures[report.nodeid] = None
            return
        self._started.pop(report.nodeid, None)
        self.by_test.setdefault(report.nodeid, []).append(entry)
        if packed := report.__dict__.pop("regression_artifacts", None):
            with zipfile.ZipFile(io.BytesIO(base64.b64decode(packed))) as archive:
                archive.extractall(self._options.report)

    def _with_own_checks(self, entry: CaseEntry, report: pytest.TestReport) -> CaseEntry:
        """What a worker cannot know: whether its checkout is the one that was meant, and the case's past."""
        failures: list[str] = []
        if text := workers.stale_checkout(report):
            verdict = outcome.failed(text, self._options.run)
            stale = outcome_entry(entry["case"], entry["platform"], entry["device"], verdict)
            entry = combined([entry, stale])
            failures += stale.get("failures", [])
        if unmet := self._unmet_limits(entry, report):
            entry = combined([entry, entry | {"outcome": "failed", "failures": unmet}])
            failures += unmet
        limit = self._options.max_growth
        if self.past and limit is not None:
            from regression.report import growth

            if grown := growth.enforce(entry, self.past, limit):
                failures.append(grown)
        if failures:
            earlier = [report.longreprtext] if report.failed else []
            report.outcome, report.longrepr = "failed", "\n".join([*earlier, *failures])
            vars(report).pop("wasxfail", None)
        return entry

    def _unmet_limits(self, entry: CaseEntry, report: pytest.TestReport) -> list[str]:
        """Once a case's last test has run, each figure that it limits must have been recorded by one."""
        variant = self._variants[report.nodeid]
        self._tests_run[variant].add(report.nodeid)
        self._awaited[variant] |= set(map(tuple, entry.pop("awaited", [])))
        for each in entry.get("measures", []):
            boundaries = ["float"] if each["stage"] == "float" else [each["stage"], "golden"]
            self._recorded[variant] |= {(boundary, each["name"]) for boundary in boundaries}
        if len(self._tests_run[variant]) != getattr(report, "regression_tests", None):
            return []
        return [
            f"{entry['case']} [{entry['platform']}] {stage} has a limit on {name!r}, which nothing measured. "
            "Return it from `metrics`, or give it to `model_case.record` in a test."
            for stage, name in sorted(self._awaited.pop(variant) - self._recorded[variant])
        ]

    def _add_warnings_to_junit(self, report: pytest.TestReport) -> None:
        entries = self.by_test.get(report.nodeid, [])
        if texts := [text for entry in entries for text in entry.get("warnings", [])]:
            if self._config.getini(JUNIT_PROPERTIES):
                report.user_properties.append(("warnings", "\n".join(texts)))
            else:  # `junit_logging` takes it from here.
                report.sections.append(("Captured stdout", "".join(f"warning: {text}\n" for text in texts)))

    def fail_unfinished(self) -> None:
        """Without the cases that Ctrl-C cut short, the report of an unfinished run would be green."""
        for test, entry in self._started.items():
            entry["outcome"], entry["failures"] = "error", [f"{test} {INTERRUPTED}"]
            self.by_test.setdefault(test, []).append(entry)

    def entries(self) -> list[CaseEntry]:
        """One per case, platform and device, in name order whatever order the tests ran in."""
        grouped: dict[tuple[str, ...], list[CaseEntry]] = {}
        for test, entries in sorted(self.by_test.items()):
            grouped.setdefault(self._variants[test], []).extend(entries)
        return [combined(group) for _, group in sorted(grouped.items())]
