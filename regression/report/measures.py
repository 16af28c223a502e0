"""A case's measures in words, for the terminal and the summary."""

from __future__ import annotations

from regression.core.entry import CaseEntry, MeasureEntry
from regression.core.result import STAGES

_IN_A_CELL = 3


def _number(value: float) -> str:
    return f"{value:.3f}" if abs(value) <= 1 else f"{value:,.6g}"


def in_cell(entry: CaseEntry, stage: str) -> list[str]:
    """Without those that only repeat the stage before, as a bit-true stage's do."""
    values = entry["stages"][stage].get("metrics", {})
    repeated = {
        each["name"]
        for each in entry.get("measures", [])
        if each["stage"] == stage and each.get("before") == each["value"]
        if each.get("reference") not in ("float", "golden")
    }
    repeated |= {"map50", "agreement"} if stage == "float" else {"map50"}
    return [f"{name} {_number(value)}" for name, value in values.items() if name not in repeated][:_IN_A_CELL]


def _change(measure: MeasureEntry) -> str:
    before, value, interval = measure["before"], measure["value"], measure.get("interval")
    if measure["name"] == "agreement" and interval:
        return f"agreement {_number(value)} ({_number(1 - interval[1])} to {_number(1 - interval[0])})"
    span = f", {_number(interval[0])} to {_number(interval[1])}" if interval else ""
    return f"{measure['name']} {_number(before)} -> {_number(value)} (drop {_number(before - value)}{span})"


def changes(entry: CaseEntry) -> list[str]:
    """A line for each stage that is held to float or differs from its reference, with 95% intervals."""
    lines = []
    for stage in STAGES:
        own = [each for each in entry.get("measures", []) if each["stage"] == stage and "before" in each]
        own = [each for each in own if each["reference"] == "float" or each["before"] != each["value"]]
        if own:
            lines.append(f"{stage} against {own[0]['reference']}: {'; '.join(map(_change, own))}")
    return lines
