"""The earlier runs that a run is held against: a baseline, a history, or both."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from regression.core.entry import (
    FAILING,
    CaseEntry,
    ChangeEntry,
    EventEntry,
    HistoryEntry,
    Results,
    RunEntry,
    identity,
    places,
)
from regression.report import faults, figures, remarks, timeline, units
from regression.report.timeline import Onset, RunStep
from regression.targets import boards

_RUNS_DRAWN = 100
_CHARTED = ("dB", "accuracy", "metric", *figures.COSTS)
_EVENTS_KEPT = 20

Record = tuple[Results, CaseEntry]


def _key(entry: CaseEntry) -> tuple[str, str, str]:
    """The default board goes unnamed by a case that crashed, or that does not use it."""
    return entry["case"], entry["platform"], entry["device"] or boards.DEFAULT


class _Records:
    def __init__(self, runs: Iterable[Results]) -> None:
        self._by_case: dict[tuple[str, str, str], list[Record]] = {}
        for run in runs:
            for entry in run["cases"]:
                self._by_case.setdefault(_key(entry), []).append((run, entry))

    def of(self, entry: CaseEntry) -> list[Record]:
        """Oldest first."""
        return self._by_case.get(_key(entry), [])


class Past:
    def __init__(self, given: Results | None = None, history: Sequence[Results] | None = None) -> None:
        """Without a `given` baseline, each case's baseline is its latest run in the `history`."""
        self.given, self._runs = given, history
        self._history = _Records(history or [])
        self._baseline = _Records([given]) if given else self._history

    def accepted(self, entry: CaseEntry, metric: str) -> Record | None:
        """Where growth counts from. A run that broke the limit is passed over, or a retry would pass.

        A failing run cannot lower the figure: firmware that gives up early is cheap, and a fix is no growth.
        """
        found = []
        for run, old in reversed(self._baseline.of(entry)):
            if (self.given or metric not in old.get("grown", [])) and metric in figures.of(old):
                found.append((run, old))
                if old["outcome"] not in FAILING:
                    return max(found[0], found[-1], key=lambda each: figures.of(each[1])[metric].value or 0)
        return found[0] if found else None

    def relies_on(self, run: Results) -> bool:
        """Whether the growth of some case counts from this run."""
        bases = (self.accepted(entry, metric) for entry in run["cases"] for metric in figures.costs(entry))
        return any(base and base[0]["id"] == run["id"] for base in bases)

    def expected_costs(self, entry: CaseEntry) -> Iterator[str]:
        """What each stage that ran reported when it last ran."""
        for stage in entry["stages"]:
            earlier = [old for _, old in self._baseline.of(entry) if faults.has_run(old, stage)]
            if earlier and faults.has_run(entry, stage):
                yield from (name for name in figures.costs(earlier[-1]) if name.startswith(f"{stage} "))

    def annotate(self, results: Results) -> None:
        """Add the changes since the baseline, and each case's history."""
        changes: list[ChangeEntry] = []
        runs: dict[str, RunEntry] = {}
        for entry in results["cases"]:
            records = [*self._history.of(entry)[1 - _RUNS_DRAWN :], (results, entry)]
            steps = timeline.steps([each for _, each in records])
            if self._runs is not None:
                entry["history"] = _history(records, steps)
                runs |= {run["id"]: _described(run) for run, _ in records if run["id"] not in runs}
            if self.given:
                last = timeline.steps([*(old for _, old in self._baseline.of(entry)), entry])[-1]
                dated = [(one, _beginning(one, steps, onset.tools)) for one, onset in last.changes]
            else:
                dated = steps[-1].changes
            changes += [_told(change, onset, records) for change, onset in dated]
        if runs:
            results["runs"] = runs
        if latest := self.given or (self._runs and self._runs[-1]):
            results["baseline"] = _described(latest)
            absent = [
                timeline.outcome_change("absent", old, old["outcome"], None) for old in self._absent(results)
            ]
            results["changes"] = remarks.in_order([*changes, *absent])

    def _absent(self, results: Results) -> list[CaseEntry]:
        """The cases of the baseline, or of the history's latest run with all its shards, that did not run."""
        runs = [self.given] if self.given else list(self._runs or [])
        if not self.given and any(
            each["count"] > len(results["shards"]) for each in results.get("shards", [])
        ):
            return []
        counts = [{each["count"] for each in run.get("shards", [])} for run in runs]
        by_shard = {places(run): run for run, n in zip(runs, counts, strict=True) if n == counts[-1]}
        paired = {identity(old) for entry in results["cases"] for _, old in self._baseline.of(entry)}
        earlier = {identity(entry): entry for run in by_shard.values() for entry in run["cases"]}
        return [entry for key, entry in earlier.items() if key not in paired]


def _described(run: Results) -> RunEntry:
    values = cast(dict[str, Any], run)
    return cast(RunEntry, {key: values[key] for key in RunEntry.__annotations__ if key in values})


def _beginning(change: ChangeEntry, steps: Sequence[RunStep], tools: list[str]) -> Onset:
    """Where the metric took its largest step this way since it had the baseline's value, or else this run."""
    found = []
    for step in reversed(steps[1:]):
        for earlier, onset in step.changes:
            if (earlier["metric"], earlier["worse"]) == (change["metric"], change["worse"]):
                found.append((_size(earlier), onset))
                if change["kind"] == "new failure" and steps[-1].failure:
                    return steps[-1].failure
                if earlier["before"] == change["before"] and change["kind"] != "changed":
                    return max(found, key=lambda sized: sized[0])[1]
    return Onset(len(steps) - 1, len(steps) - 1, tools)


def _span(onset: Onset, records: Sequence[Record]) -> str:
    return units.span(records[onset.last_without][0], records[onset.first_with][0])


def _dated(change: ChangeEntry, onset: Onset, records: Sequence[Record]) -> str:
    return f"{change['text']}; {_span(onset, records)}" if onset.is_range else change["text"]


def _told(change: ChangeEntry, onset: Onset, records: Sequence[Record]) -> ChangeEntry:
    told = change | {"text": _dated(change, onset, records)}
    if not onset.is_range and onset.first_with < len(records) - 1:
        told["text"] += f"; began on {units.run(records[onset.first_with][0])}"
    if onset.tools:
        told["tools"], told["summary"] = onset.tools, told["text"]
        told["text"] += f"; changed: {', '.join(onset.tools)}"
    return told


def _size(change: ChangeEntry) -> float:
    before, after = change["before"], change["after"]
    return abs(after - before) if isinstance(before, int | float) and isinstance(after, int | float) else 0


def _history(records: Sequence[Record], steps: Sequence[RunStep]) -> HistoryEntry:
    outcomes = [entry["outcome"] for _, entry in records]
    lines: dict[str, dict[str, list[float | None]]] = {}
    for index, step in enumerate(steps):
        for name, (value, unit, _) in step.figures.items():
            if unit in _CHARTED and value is not None and not name.startswith("float against"):
                # Each metric has a scale of its own, and so a chart of its own.
                chart = lines.setdefault(f"metric {name.partition(' ')[2]}" if unit == "metric" else unit, {})
                (chart.get(name) or chart.setdefault(name, [None] * len(steps)))[index] = value
    events = [_event(position, step.changes, records) for position, step in enumerate(steps)]
    history = HistoryEntry(
        runs=[run["id"] for run, _ in records],
        outcomes=outcomes,
        figures=lines,
        events=[event for event in events[1:] if event["texts"]][-_EVENTS_KEPT:],
        flaky=faults.come_and_go([entry for _, entry in records]),
    )
    if onset := steps[-1].failure:
        history["since"] = events[onset.first_with] | {"tools": onset.tools}
        if onset.is_range:
            history["since"]["span"] = _span(onset, records)
    elif outcomes[-1] != "passed":
        # A night on which an expected failure was skipped did not end it.
        others = [i for i, outcome in enumerate(outcomes) if outcome not in (outcomes[-1], "skipped")]
        history["since"] = events[outcomes.index(outcomes[-1], others[-1] + 1 if others else 0)]
    return history


def _event(
    position: int, changes: Sequence[tuple[ChangeEntry, Onset]], records: Sequence[Record]
) -> EventEntry:
    worse = [change["metric"] for change, _ in changes if change["worse"]]
    widest = min((onset for _, onset in changes), default=None)
    return EventEntry(
        run=records[position][0]["id"],
        texts=[_dated(change, onset, records) for change, onset in changes],
        worse=bool(worse),
        worsened=worse,
        tools=widest.tools if widest else [],
    )
