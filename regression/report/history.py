"""A folder of earlier runs. Each run adds one file and none is ever edited, so writers need no lock."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from regression.core import phrases
from regression.core.entry import CaseEntry, Results, identity
from regression.core.errors import DataError
from regression.core.files import PARTIAL_SUFFIX
from regression.report import figures, store
from regression.report.past import Past

RUNS_PER_CASE = 100
MAX_BYTES = 64 * 2**20
_ABANDONED_SECONDS = 3600
_OURS = re.compile(r"run-[\w.-]+-[0-9a-f]{8}\.json")
_LEFT_OUT = {
    *("layers", "history", "command", "notes", "golden", "changes", "runs", "baseline", "task"),
    *("measures", "message", "rule", "elements", "snr_db_by_step", "sketch"),
}


class History:
    def __init__(self, folder: Path) -> None:
        """Reads every run, with the `results.json` files and report folders that a user put there."""
        if folder.exists() and not folder.is_dir():
            raise DataError(f"The history {folder} is a file. Give a folder.")
        self.folder = folder
        self.warnings: list[str] = []
        self._files: dict[Path, Results] = {}
        for path in sorted([*folder.glob("*.json"), *folder.glob("*/results.json")]):
            try:
                self._files[path] = store.identified(store.read(path))
            except DataError as error:
                if path.exists():  # or else another shard has just pruned it
                    self.warnings.append(f"A run was left out of the history: {error}")

    @property
    def runs(self) -> list[Results]:
        """Oldest first."""
        return sorted({run["id"]: run for run in self._files.values()}.values(), key=_age)

    def add(self, runs: Sequence[Results]) -> None:
        """A run has one name, so a shard that recorded itself is not recorded again by a merge."""
        for run in runs:
            if cases := [_slim(entry) for entry in run["cases"] if not _was_interrupted(entry)]:
                path = self.folder / f"run-{re.sub(r'[^0-9A-Za-z.-]', '_', run['id'])[-60:]}.json"
                self._files[path] = _without_bulk(run) | {"cases": cases}
                store.save_json(path, self._files[path])
        self._prune()

    def _prune(self) -> None:
        """Counted by case, so that shards and reruns of one case do not push the other cases out.

        A run that growth counts from always stays, or a case that kept failing would be let off.
        """
        past = Past(history=self.runs)
        ours = [path for path in self._files if _OURS.fullmatch(path.name) and path.parent == self.folder]
        seen: Counter[tuple[str, str, str]] = Counter()
        size = 0
        for path in sorted(ours, key=lambda path: _age(self._files[path]), reverse=True):
            cases = [identity(entry) for entry in self._files[path]["cases"]]
            with contextlib.suppress(FileNotFoundError):
                needed = any(seen[case] < RUNS_PER_CASE for case in cases)
                size += path.stat().st_size if needed else 0
                is_spare = not needed or (seen and size > MAX_BYTES)
                if is_spare and not past.relies_on(self._files[path]):
                    path.unlink()
            seen.update(cases)
        for path in self.folder.glob(f".run-*{PARTIAL_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def _age(run: Results) -> tuple[str, str]:
    return run.get("created", ""), run["id"]


def _was_interrupted(entry: CaseEntry) -> bool:
    return any(text.endswith(store.INTERRUPTED) for text in entry.get("failures", []))


def _without_bulk(values: Any) -> Any:
    return {key: value for key, value in values.items() if key not in _LEFT_OUT}


def _slim(entry: CaseEntry) -> CaseEntry:
    slim = cast(CaseEntry, _without_bulk(entry))
    slim["comparisons"] = [_without_bulk(each) for each in entry["comparisons"]]
    slim["divergences"] = []
    slim["failures"] = [phrases.shortened(text, 300) for text in entry.get("failures", [])[:1]]
    slim["layer_costs"] = figures.layer_costs(entry)
    return slim
