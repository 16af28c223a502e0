"""A sweep's results, in the terminal and as a page."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from regression.campaigns.sweep.campaign import CASE_NAME, CASES, COLUMNS
from regression.core import files, process, templating
from regression.core.errors import SettingsError
from regression.core.masking import masked
from regression.core.phrases import first, plural, printable
from regression.report import store
from regression.report.terminal import aligned

_FILE = "sweep.json"
_NAMED = 12


def prepare(folder: Path) -> None:
    """Before the work, so that a wrong folder costs none of it, and a kill leaves no green page."""
    others = [path for path in (folder / CASES).glob("*") if not CASE_NAME.fullmatch(path.name)]
    if not store.last_finished(folder / _FILE).is_file() and (others or (folder / "index.html").exists()):
        raise SettingsError(f"{folder} holds files that a sweep would replace. Give --report another folder.")
    notice = json.dumps({"problems": [store.UNFINISHED]})
    store.replace_by_notices(folder, {_FILE: notice, "index.html": store.NO_PAGE})


def write(folder: Path, summary: Mapping[str, Any]) -> None:
    summary = masked(dict(summary))
    _remove_stale_cases(folder, summary)
    page = templating.render(
        "sweep/index.html.j2",
        sweep=summary,
        columns=COLUMNS,
        headline=_headline(summary),
        is_green=not _new(summary),
        size=_size,
        operators=_operators,
        command=lambda finding: _command(folder, finding),
        mended=list(_mended(summary)),
    )
    files.write_atomically(folder / "index.html", page.encode(errors="replace"))
    files.write_atomically(folder / _FILE, json.dumps(summary, indent=1).encode())
    store.drop_earlier(folder)


def _remove_stale_cases(folder: Path, summary: Mapping[str, Any]) -> None:
    """Those that an earlier sweep saved here would read as findings of this one."""
    current = {finding["case"] for finding in summary["findings"]}
    for case in (folder / CASES).glob("*/"):
        if CASE_NAME.fullmatch(case.name) and f"{CASES}/{case.name}" not in current:
            shutil.rmtree(case)


def _new(summary: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [finding for finding in summary["findings"] if not finding.get("known")]


def _headline(summary: Mapping[str, Any]) -> str:
    where = " on ".join(filter(None, (summary["platform"], summary["device"])))
    scope, count = f"in {plural(summary['models'], 'model')} on {where}", len(_new(summary))
    if "mended" not in summary:
        return f"{plural(count, 'finding') if count else 'Nothing found'} {scope}"
    found = plural(count, "new finding") if count else "Nothing new"
    return f"{found} {scope}, with {len(summary['findings']) - count} known"


def _size(finding: Mapping[str, Any]) -> str:
    if finding["kind"] != "mismatch":
        return str(finding["kind"])
    return "one step" if finding["max_steps"] == 1 else f"up to {finding['max_steps']} steps"


def _operators(finding: Mapping[str, Any]) -> str:
    return first(finding.get("operators", [finding["op"]]), 2)


def _command(folder: Path, finding: Mapping[str, Any]) -> str:
    return process.show(["regression", "check", folder / finding["case"]])


def _mended(summary: Mapping[str, Any]) -> Iterator[str]:
    for old in summary.get("mended", []):
        how = "Mended" if old["replayed"] else "Not met again, so perhaps mended"
        yield printable(f"{how}: {old['op']}, {old['cause']}")


def _not_covered(summary: Mapping[str, Any]) -> Iterator[str]:
    for is_whole, title in ((True, "Missing, so not covered"), (False, "Missing in some forms")):
        names = [one["op"] for one in summary["missing"] if (one["count"] == one["tried"]) == is_whole]
        if names:
            yield f"{title}: {first(names, _NAMED)}."
    for reason, count in summary["unchecked"].items():
        yield f"{count} not checked: {printable(reason)}"
    if names := summary["not_reached"]:
        yield f"Not reached: {first(names, _NAMED)}. Raise --count to include them."
    if names := summary["not_generated"]:
        yield printable(f"Left out of what --like names: {first(names, _NAMED)}.")


def lines(folder: Path, summary: Mapping[str, Any]) -> list[str]:
    rows = []
    for finding in summary["findings"]:
        times = "once" if finding["count"] == 1 else f"{finding['count']} times"
        news = [] if "known" not in finding else ["known" if finding["known"] else "NEW"]
        rows.append([*news, _operators(finding), _size(finding), times, finding["cause"]])
    text = [*aligned(rows), *_mended(summary)]
    text.append(f"{_headline(summary)}. Compared: {', '.join(summary['compared']) or 'nothing'}.")
    text += _not_covered(summary)
    if chip := summary["chip"]:
        share = "all" if chip["explains"] == chip["mismatches"] else f"{chip['explains']} of the"
        text += ["", f"These chip settings explain {share} {chip['mismatches']} mismatches:", chip["toml"]]
    if new := _new(summary):
        text.append(f"Run one again: {_command(folder, new[0])}")
    return masked([*text, f"Report: {folder / 'index.html'}"])
