"""The tables that end a run in the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from regression.core.entry import CaseEntry, Results
from regression.core.phrases import first, printable, shortened
from regression.report import matrix, measures, remarks

_NODES_SHOWN = 8


def table(entries: Iterable[CaseEntry]) -> list[str]:
    """Case by stage, then skips, CPU nodes, what was read and warnings. Failures are the last rows."""
    rows = sorted(matrix.rows(entries), key=lambda row: row.failing)
    shown = [row for row in rows if not row.idle]
    headings = matrix.headings(row.entry for row in rows)
    lines = aligned([headings, *(row.texts for row in shown)]) if shown else []
    lines += matrix.skips(rows)
    for row in shown:
        if row.entry["outcome"] in ("skipped", "xfailed"):
            lines.append(f"{row.name} {row.entry['outcome']}: {row.why}")
        lines += [f"Measures of {row.name}, {text}" for text in measures.changes(row.entry)]
        if nodes := [shortened(node, 60) for node in row.entry["cpu_nodes"]]:
            lines.append(f"CPU nodes of {row.name}: {first(nodes, _NODES_SHOWN)}")
    for key, title in (("inputs", "Read for"), ("calibration", "Read to calibrate")):
        summaries = ((row.name, row.entry.get("samples_read", {}).get(key, "")) for row in shown)
        for text, names in matrix.by_text(summaries).items():
            if text:
                lines.append(f"{title} {first(names, 3)}: {text}")
    lines += [f"warning: {text}" for text in matrix.warnings(rows)]
    return list(map(printable, lines))


def notes(entries: Iterable[CaseEntry]) -> list[str]:
    """Each note once, after the names of its rows unless it is true of them all."""
    rows = matrix.rows(entries)
    texts = matrix.by_text(
        (row.name, text) for row in rows for text in dict.fromkeys(row.entry.get("notes", []))
    )
    return [
        text if len(names) == len(rows) else f"{', '.join(names)}: {text}" for text, names in texts.items()
    ]


def changes(results: Results) -> list[str]:
    """What differs from the baseline. Empty where there is none."""
    if "changes" not in results:
        return []
    found = remarks.listed(results["changes"])
    return aligned([("change", "case", ""), *found]) if found else ["Nothing changed since the baseline."]


def about_run(results: Results) -> list[str]:
    """What follows the table: changes, history, and the warnings and problems of the run as a whole."""
    history = [
        f"{remark.kind}: {row.name}: {remark.text}"
        for row in matrix.rows(results["cases"])
        for remark in remarks.on_history(row.entry, results)
        if row.failing or remark.kind == "flaky"
    ]
    warnings = [f"warning: {text}" for text in results.get("warnings", [])]
    problems = [f"FAILED: {text}" for text in results.get("problems", [])]
    return list(map(printable, [*changes(results), *history, *warnings, *problems]))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    texts = [[printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]
