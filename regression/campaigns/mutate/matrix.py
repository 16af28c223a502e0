"""Trials as a table and as lists of what needs attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from regression.campaigns.mutate.campaign import FaultTrial
from regression.campaigns.mutate.expectations import CAUSES
from regression.core.phrases import short

_COLUMNS: dict[str, Callable[[FaultTrial], bool]] = {
    "injected": lambda trial: True,
    "dormant": lambda trial: trial.outcome == "dormant",
    "missed": lambda trial: trial.outcome == "missed",
    "caught": lambda trial: trial.outcome == "caught",
    "right node": lambda trial: trial.found_node == trial.node,
    "in range": lambda trial: trial.in_range,
    "named": lambda trial: trial.naming == "right",
    "in a list": lambda trial: trial.naming == "listed",
    "misnamed": lambda trial: trial.naming == "wrong",
}


def _counts(trials: Sequence[FaultTrial]) -> list[int]:
    return [sum(map(counts, trials)) for counts in _COLUMNS.values()]


def _by_fault(trials: Sequence[FaultTrial]) -> dict[str, list[FaultTrial]]:
    groups: dict[str, list[FaultTrial]] = {}
    for trial in trials:
        groups.setdefault(trial.fault, []).append(trial)
    return groups


def table(trials: Sequence[FaultTrial]) -> list[str]:
    """In Markdown, aligned for a terminal. An unknown kind counts as named when no cause is claimed."""
    rows: list[Sequence[object]] = [("fault", *_COLUMNS)]
    known = [trial for trial in trials if trial.fault in CAUSES]
    unknown = [trial for trial in trials if trial.fault not in CAUSES]
    for label, group in (("all known kinds", known), ("all unknown kinds", unknown)):
        rows += [(fault, *_counts(of_a_kind)) for fault, of_a_kind in _by_fault(group).items()]
        if group:
            rows.append((label, *_counts(group)))
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    rows.insert(1, ("-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])))
    cells = ([f"{name!s:<{widths[0]}}", *map(str.rjust, map(str, rest), widths[1:])] for name, *rest in rows)
    return [f"| {' | '.join(each)} |" for each in cells]


def findings(trials: Sequence[FaultTrial]) -> list[str]:
    lines = []
    for outcome, heading in (
        ("missed", "Missed, although a tensor changes. Tighten [tolerance.csim], or raise `layer_samples`:"),
        ("dormant", "Dormant, as no sample brings them out. More samples or `edge_samples` may:"),
    ):
        chosen = [each for each in trials if each.outcome == outcome]
        if chosen:
            lines.append(heading)
        for fault, group in _by_fault(chosen).items():
            lines.append(f"  {fault} at {', '.join(short(trial.node) for trial in group)}")
    astray = [
        f"  {each.fault} at {short(each.node)}: {each.cause} at {each.found_node and short(each.found_node)}"
        for each in trials
        if each.outcome == "caught" and not _is_rightly_diagnosed(each)
    ]
    return [*lines, "Caught, but not rightly diagnosed:", *astray] if astray else lines


def _is_rightly_diagnosed(trial: FaultTrial) -> bool:
    return (trial.found_node == trial.node or trial.in_range) and trial.naming in ("right", "listed")
