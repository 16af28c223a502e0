"""The table that ends a refresh: old against new, in Markdown, so that it can go into a pull request."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from regression.core.entry import CaseEntry
from regression.core.phrases import printable

_HEADINGS = ("case", "platform", "golden", "what changed", "SNR dB", "accuracy", "measures")
_SHOWN_FLIPS = 20


def _old_and_new(pair: list[Any] | None, digits: int) -> str:
    old, new = ("-" if value is None else f"{value:.{digits}f}" for value in pair or (None, None))
    return new if old == new else f"{old} -> {new}"


def _row(refresh: dict[str, Any]) -> list[str]:
    snr, accuracy = _old_and_new(refresh.get("snr_db"), 1), _old_and_new(refresh.get("accuracy"), 3)
    measures = (f"{name} {_old_and_new(pair, 3)}" for name, pair in refresh.get("metrics", {}).items())
    return [refresh["action"], refresh["why"], snr, accuracy, ", ".join(measures)]


def _as_text(text: str) -> str:
    """Inert in Markdown and in a terminal. An `_` inside a word and a `>` inside a line mean nothing."""
    shown = printable(" ".join(text.split()))
    shown = re.sub(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", shown)
    return shown.replace("&", "&amp;").replace("<", "&lt;")


def _flips(case: str, platform: str, flipped: list[str]) -> list[str]:
    rest = len(flipped) - _SHOWN_FLIPS
    return [
        f"Decisions that flipped in {_as_text(case)} on {_as_text(platform)}:",
        *(f"- {_as_text(each)}" for each in flipped[:_SHOWN_FLIPS]),
        *([f"- and {rest} more, which results.json lists"] if rest > 0 else []),
    ]


def table(entries: Iterable[CaseEntry]) -> list[str]:
    refreshes: dict[tuple[str, str], dict[str, Any]] = {}
    for entry in entries:
        key = entry["case"], entry["platform"]
        # With several devices, the first to finish records and the others find the file unchanged.
        if "golden" in entry and refreshes.get(key, {}).get("action", "unchanged") == "unchanged":
            refreshes[key] = entry["golden"]
    changed = {key: each for key, each in sorted(refreshes.items()) if each["action"] != "unchanged"}
    rows = [[*key, *_row(refresh)] for key, refresh in changed.items()]
    shown = len(_HEADINGS) if any(row[-1] for row in rows) else -1
    cells = [[_as_text(cell) for cell in row[:shown]] for row in (_HEADINGS, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells] if rows else []
    counts = Counter(each["action"] for each in refreshes.values())
    total = ", ".join(f"{count} {action}" for action, count in sorted(counts.items()))
    for key, each in changed.items():
        if each.get("flipped"):
            lines += ["", *_flips(*key, each["flipped"])]
    return [*lines, *([""] if lines else []), f"Goldens: {total or 'none selected'}."]
