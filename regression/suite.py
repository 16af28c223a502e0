"""The standard tests. A test file needs only `from regression.suite import *`."""

from __future__ import annotations

from collections.abc import Iterable

import pytest

from regression.core.entry import CaseEntry
from regression.plugin.execution import ENTRY, NEW_GOLDEN
from regression.plugin.options import JUNIT_PROPERTIES
from regression.report.junit import junit_properties
from regression.verdict import driver
from regression.verdict.model_case import ModelCase

__all__ = ["test_inference", "test_mlf"]


def test_inference(model_case: ModelCase, request: pytest.FixtureRequest) -> None:
    """Every stage against its reference, its golden and its budgets."""
    checked = driver.check_stages(model_case)
    if new := checked.new_golden:
        request.node.stash[NEW_GOLDEN] = new
    entry = checked.entry()
    _conclude(entry, request, junit_properties(entry))


@pytest.mark.regression_archive
def test_mlf(model_case: ModelCase, request: pytest.FixtureRequest) -> None:
    """The archive's metadata against the model and the case's limits."""
    checked = driver.check_archive(model_case)
    _conclude(checked.entry(), request, checked.verdict.findings.memory.items())


def _conclude(
    entry: CaseEntry, request: pytest.FixtureRequest, properties: Iterable[tuple[str, object]]
) -> None:
    if request.config.getini(JUNIT_PROPERTIES):
        request.node.user_properties += properties
    request.node.stash[ENTRY] = entry
    if entry["outcome"] == "skipped":
        pytest.skip(entry["reason"])
    if entry["outcome"] == "xfailed":
        pytest.xfail(entry["reason"])
    if entry["outcome"] != "passed":
        pytest.fail("\n".join([*entry["failures"], *entry.get("notes", [])]), pytrace=False)
