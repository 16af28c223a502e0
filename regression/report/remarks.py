"""What reports say of the changes since earlier results, and of a case's history."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from regression.core import phrases
from regression.core.entry import FAILING, CaseEntry, ChangeEntry, EventEntry, Results, identity
from regression.report import units

KINDS = ("new failure", "stopped running", "fixed", "drift", "changed", "new", "absent")
_LISTED_BY_NAME = 5
_RECENT_RUNS = 7
_STATES = {"xfailed": "Expected to fail", "skipped": "Skipped"}
_NEWS = {
    "new failure": "with a new failure",
    "stopped running": "stopped running",
    "fixed": "fixed",
    "drift": "with figures that moved",
    "changed": "with other files, settings or tools",
    "new": "added",
    "absent": "absent",
}


class ListedChange(NamedTuple):
    kind: str
    name: str
    text: str


def in_order(changes: Iterable[ChangeEntry]) -> list[ChangeEntry]:
    return sorted(changes, key=lambda each: (KINDS.index(each["kind"]), not each["worse"], identity(each)))


def _tone(change: ChangeEntry) -> str:
    if change["worse"]:
        return "failed" if change["kind"] == "new failure" else "warned"
    return "unchecked" if change["kind"] in ("changed", "new", "absent") else "passed"


def _without_tools(change: ChangeEntry) -> str:
    return change.get("summary", change["text"])


def listed(changes: Sequence[ChangeEntry]) -> list[ListedChange]:
    """Lines to show. Quiet changes are counted when many, and a case's tools are named once."""
    counts: Counter[str] = Counter(change["kind"] for change in changes)
    counted = [kind for kind in ("changed", "new", "absent") if counts[kind] > _LISTED_BY_NAME]
    several_devices = len({change["device"] for change in changes} - {None}) > 1
    lines, told = [], set()
    for change in changes:
        if change["kind"] not in counted:
            name = f"{change['case']}-{change['platform']}"
            name += f" on {change['device']}" if several_devices and change["device"] else ""
            tools = tuple(change.get("tools", ()))
            text = _without_tools(change) if (name, tools) in told else change["text"]
            told.add((name, tools))
            lines.append(ListedChange(change["kind"], name, text))
    for kind in counted:
        causes = Counter(tool for one in changes if one["kind"] == kind for tool in one.get("tools", ()))
        text = phrases.first([tool for tool, _ in causes.most_common()], 3) if kind == "changed" else ""
        lines.append(
            ListedChange(kind, phrases.plural(counts[kind], "case"), text or "listed in results.json")
        )
    return lines


def news(changes: Sequence[ChangeEntry]) -> tuple[str, str]:
    """Whether anything is new, as a tone and a sentence for the top of a report."""
    cases: dict[str, set[tuple[str, str, str]]] = {}
    for change in in_order(changes):
        words = "got worse" if change["kind"] == "drift" and change["worse"] else _NEWS[change["kind"]]
        cases.setdefault(words, set()).add(identity(change))
    if not cases:
        return "passed", "Nothing is new."
    told = ", ".join(f"{phrases.plural(len(found), 'case')} {words}" for words, found in cases.items())
    worst = min(changes, key=lambda change: (not change["worse"], KINDS.index(change["kind"])))
    return _tone(worst), f"New: {told}."


class Remark(NamedTuple):
    kind: str
    text: str
    tone: str


def on_changes(changes: Iterable[ChangeEntry]) -> Iterator[Remark]:
    """Of one case: a remark for each kind and direction, and then the tools that changed."""
    texts: dict[tuple[str, str], list[str]] = {}
    tools: dict[str, None] = {}
    for change in changes:
        if change["kind"] != "changed":
            kind = change["kind"], _tone(change)
            texts.setdefault(kind, []).append(_without_tools(change))
        if "tools" in change:
            tools[", ".join(change["tools"])] = None
    yield from (Remark(kind, "; ".join(each), tone) for (kind, tone), each in texts.items())
    yield from (Remark("changed", text, "unchecked") for text in tools)


def on_history(entry: CaseEntry, results: Results) -> Iterator[Remark]:
    """What the comparison with the last run alone would not tell."""
    history = entry.get("history")
    if history is None:
        return
    runs = history["runs"]
    if history["flaky"]:
        failures = sum(outcome in FAILING for outcome in history["outcomes"])
        yield Remark(
            "flaky", f"Passes and fails by turns: {failures} of its {len(runs)} runs failed.", "warned"
        )
    if (since := history.get("since")) and since["run"] != runs[-1]:
        count = len(runs) - runs.index(since["run"])
        if count == len(runs) and entry["outcome"] not in FAILING:
            return  # It never was otherwise.
        known = "at least " if count == len(runs) else ""
        state = _STATES.get(entry["outcome"], "Failing")
        if count < len(runs) and {entry["outcome"], history["outcomes"][-count - 1]} <= {*FAILING}:
            state = "Failing in this way"
        yield Remark(
            "history", f"{state} for {known}{count} runs, since {_when(since, results)}", "unchecked"
        )
    elif entry["outcome"] == "passed" and not history["flaky"]:
        recent = [
            each for each in history["events"] if each["worse"] and each["run"] in runs[-_RECENT_RUNS:-1]
        ]
        for event in recent[-1:]:
            yield Remark(
                "history", f"{phrases.first(event['texts'], 2)}, on {_when(event, results)}", "unchecked"
            )


def _when(event: EventEntry, results: Results) -> str:
    tools = f"; changed then: {', '.join(event['tools'])}" if event["tools"] else ""
    run = results.get("runs", {}).get(event["run"], {})
    if "span" in event:  # The commit that first showed it may only have mended the build.
        run = run.copy()
        run.pop("commit", None)
        return f"{units.run(run)}; it {event['span']}{tools}"
    return units.run(run) + tools
