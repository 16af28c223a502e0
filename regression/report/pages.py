"""The HTML page and the Markdown summary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regression import __version__
from regression.core import templating
from regression.core.entry import CaseEntry, ChangeEntry, Results, identity
from regression.core.phrases import printable, shortened
from regression.report import matrix, measures, remarks, units
from regression.report.remarks import Remark

# What has a meaning anywhere, an underscore that is not inside a word, and the start of a quote or list.
_MARKUP = r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|^>|^[-+] "
_URGENCY = {"failed": 0, "warned": 1}
_FILTERED = ("new failure", "stopped running", "drift", "flaky", "warning", "fixed", "changed", "new")


def html(results: Results, templates: Path | None) -> str:
    return templating.render("report/index.html.j2", templates, **_context(results))


def summary(results: Results, templates: Path | None) -> str:
    return templating.render("report/summary.md.j2", templates, text=_markdown, **_context(results))


def _context(results: Results) -> dict[str, Any]:
    """Users' templates rely on these names."""
    tone, headline = matrix.headline(results)
    rows = matrix.rows(results["cases"])
    changes: dict[tuple[str, str, str], list[ChangeEntry]] = {}
    for change in results.get("changes", []):
        changes.setdefault(identity(change), []).append(change)
    said = {
        row.name: list(_remarks(row.entry, changes.get(identity(row.entry), []), results)) for row in rows
    }
    # Within an outcome, a case that got worse or warns stands above the quiet ones.
    rows.sort(
        key=lambda row: (
            matrix.OUTCOMES.index(row.entry["outcome"]),
            min((_URGENCY.get(each.tone, 2) for each in said[row.name]), default=2),
        )
    )
    kinds = Counter(kind for each in said.values() for kind in {remark.kind for remark in each})
    return {
        "results": results,
        "version": __version__,
        "tone": tone,
        "headline": headline,
        "tally": matrix.tally(results["cases"]),
        "headings": matrix.headings(results["cases"]),
        "rows": rows,
        "changes": remarks.listed(results["changes"]) if "changes" in results else None,
        "news": remarks.news(results["changes"]) if "changes" in results else None,
        "absent": [each for each in results.get("changes", []) if each["kind"] == "absent"],
        "remarks": said,
        "remark_counts": {kind: kinds[kind] for kind in _FILTERED if kinds[kind]},
        "flaky": [f"{name}: {each.text}" for name in said for each in said[name] if each.kind == "flaky"],
        "excused": [
            *(f"{row.name}: {row.why}" for row in rows if row.why and not row.failing and not row.idle),
            *matrix.skips(rows),
        ],
        "warnings": [*results.get("warnings", []), *matrix.warnings(rows)],
        "measures": [f"{row.name}, {text}" for row in rows for text in measures.changes(row.entry)],
        "chips": _chips(rows),
        "run_name": units.run,
    }


def _remarks(entry: CaseEntry, changes: list[ChangeEntry], results: Results) -> Iterator[Remark]:
    yield from remarks.on_changes(changes)
    yield from remarks.on_history(entry, results)
    yield from (Remark("warning", text, "warned") for text in matrix.warnings_of(entry))


def _chips(rows: list[matrix.MatrixRow]) -> dict[str, Any]:
    if len({row.entry["case"] for row in rows}) == len(rows):
        return {}
    from regression.report.side_by_side import side_by_side

    return side_by_side(rows)


def _markdown(text: str) -> str:
    """Text that stays text in a table cell or an item of a list."""
    escaped = re.sub(_MARKUP, r"\\\g<0>", printable(shortened(text, 300)).strip())
    return escaped.replace("&", "&amp;").replace("<", "&lt;")
