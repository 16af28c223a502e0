"""The kinds of failure that a case has, so that a new fault is not put down to an older one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from regression.core.entry import FAILING, CaseEntry

# One break and its fix are two turns.
_FLAKY_TURNS, _FLAKY_WINDOW = 3, 10
_PHASES = {
    "compare": "wrong results",
    "golden": "a difference from the golden",
    "budget": "an exceeded budget",
    "mlf": "a fault in the archive",
    "load": "a case that cannot be loaded",
    "build": "a failed build",
    "run": "a failed run",
}


class FaultKind(NamedTuple):
    words: str
    stage: str | None = None
    """The stage that must run for this fault to show."""
    is_error: bool = False

    def is_tested_by(self, entry: CaseEntry) -> bool:
        if self.stage is None:
            return entry["outcome"] != "skipped"
        has_failed = self.stage in entry["stages"] and entry["stages"][self.stage]["status"] == "error"
        return has_run(entry, self.stage) or (self.is_error and has_failed)


def has_run(entry: CaseEntry, stage: str) -> bool:
    return stage in entry["stages"] and entry["stages"][stage]["status"] == "ran"


def of(entry: CaseEntry) -> list[FaultKind]:
    if entry["outcome"] not in FAILING:
        return []
    kinds = [FaultKind(_PHASES.get(check, check)) for check in entry.get("failed_checks", [])]
    for figure in entry.get("grown", []):
        first_word = figure.partition(" ")[0]
        kinds.append(FaultKind(f"growth of {figure}", first_word if first_word in entry["stages"] else None))
    for name, stage in entry["stages"].items():
        if stage["status"] == "error":
            kinds.append(FaultKind(f"an error in {name}", name, is_error=True))
            continue
        for phase in stage.get("failed_phases", []):
            if phase != "growth":
                kinds.append(FaultKind(f"{_PHASES.get(phase, phase)} in {name}", name))
    return list(dict.fromkeys(kinds)) or [FaultKind("a failure")]


def come_and_go(entries: Sequence[CaseEntry]) -> bool:
    """Whether the case is flaky. A run without a stage is no pass of that stage, and no failure if strict."""
    runs = [(entry, [kind for kind in of(entry) if kind.is_tested_by(entry)]) for entry in entries]
    runs = [(entry, kinds) for entry, kinds in runs if entry["outcome"] != "skipped"]
    recent = {kind for _, kinds in runs[-_FLAKY_WINDOW:] for kind in kinds}
    failed = [bool(kinds) for entry, kinds in runs if kinds or all(one.is_tested_by(entry) for one in recent)]
    return sum(a != b for a, b in itertools.pairwise(failed[-_FLAKY_WINDOW:])) >= _FLAKY_TURNS
