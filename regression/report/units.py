"""Numbers and runs as every report prints them."""

from __future__ import annotations

import math
import re

from regression.core.entry import RunEntry


def count(value: float) -> str:
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g} {unit}"
    return f"{value:.0f}"


def size(value: float) -> str:
    for scale, unit in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if abs(value) >= scale:
            return f"{value / scale:.1f} {unit}"
    return f"{value:.0f} B"


def share(value: float) -> str:
    """Rounded down, so that 100% means all of it."""
    return f"{math.floor(value * 1000 + 1e-6) / 10:g}%"


def growth(before: float, after: float) -> str:
    ratio = after / before
    if ratio >= 2:
        return f"{ratio:,.1f}".removesuffix(".0") + " times"
    percent = 100 * (ratio - 1)
    return f"{percent:+.3g}%" if abs(percent) >= 0.01 else "by less than 0.01%"


def rise(before: float, after: float) -> str:
    return f"{before:,.0f} to {after:,.0f}" + (f" ({growth(before, after)})" if before else "")


def short_hash(text: str) -> str:
    return text[:8] if re.fullmatch("[0-9a-f]{16,}", text) else text


def run(entry: RunEntry) -> str:
    """Such as "run 412 of 2026-03-01 02:17 UTC, commit 0a1b2c3d"."""
    name = "the run" if "created" in entry else "an earlier run"
    if "number" in entry:
        name = f"run {entry['number']}"
    if "created" in entry:
        name += f" of {entry['created'][:16].replace('T', ' ')} UTC"
    return name + (f", commit {short_hash(entry['commit'])}" if "commit" in entry else "")


def span(last_without: RunEntry, first_with: RunEntry) -> str:
    """Where a change began, when the runs between these two could not have shown it."""
    start, end = (short_hash(entry.get("commit", "")) for entry in (last_without, first_with))
    commits = f"in commits {start}..{end}, " if start and end and start != end else ""
    return f"began somewhere {commits}after {run(last_without)}"
