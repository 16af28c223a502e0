"""`--regression-max-growth`: a case fails when its instructions, cycles or memory have grown too much."""

from __future__ import annotations

from regression.core import phrases
from regression.core.entry import CaseEntry
from regression.report import figures, setups, units
from regression.report.past import Past


def enforce(entry: CaseEntry, past: Past, percent: float) -> str | None:
    """Fail the entry if it grew by more than `percent`, and return the failure's text."""
    costs = figures.costs(entry)
    lines, unknown = [], []
    for name, now in costs.items():
        if (earlier := past.accepted(entry, name)) is None:
            unknown.append(name)
            continue
        run, old = earlier
        before, after = figures.of(old)[name].value or 0, now.value or 0
        if 100 * (after - before) > percent * before:
            entry.setdefault("grown", []).append(name)
            lines.append(f"{name} grew from {units.rise(before, after)} since {units.run(run)}.")
            lines.append(f"  {_layers(figures.grown_layers(old, entry, now.unit, percent))}")
            if stage := entry["stages"].get(name.partition(" ")[0]):
                stage["failed_phases"] = list(dict.fromkeys([*stage.get("failed_phases", []), "growth"]))
            tools = setups.changes_between(old, entry)
    if unknown:
        which = "this case" if len(unknown) == len(costs) else ", ".join(unknown)
        entry.setdefault("warnings", []).append(f"Growth was not checked: no earlier run measured {which}.")
    if gone := [name for name in past.expected_costs(entry) if name not in costs]:
        text = f"Growth was not checked for {', '.join(gone)}, which this run no longer measured."
        entry.setdefault("warnings", []).append(text)
    if not lines:
        return None
    lines += [f"Changed since then: {', '.join(tools)}."] if tools else []
    accept = "make this run the baseline" if past.given else "run once without that option"
    lines.append(f"--regression-max-growth allows {percent:g}%. To accept the growth, {accept}.")
    text = f"{entry['case']} [{entry['platform']}] " + "\n    ".join(map(phrases.printable, lines))
    if entry["outcome"] == "xfailed":  # What was expected to fail is not why the case fails now.
        entry.setdefault("notes", []).extend(entry.pop("failures", []))
    entry["outcome"] = "failed"
    entry.setdefault("failures", []).append(text)
    return text


def warn_if_unmeasured(entry: CaseEntry) -> None:
    """For a whole case, since one of its tests may measure what another does not."""
    if entry["outcome"] in ("passed", "xfailed") and not figures.costs(entry):
        text = "Growth was not checked: no stage of this case reported instructions, cycles or memory."
        entry.setdefault("warnings", []).append(text)


def _layers(grown: str | None) -> str:
    if grown is None:
        return "One of the two runs has no such figure by layer."
    return f"Layers that grew: {grown}." if grown else "No layer accounts for it."
