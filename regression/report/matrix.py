"""The case-by-stage matrix that the terminal, the job summary and the HTML page all show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from regression.core import phrases
from regression.core.entry import FAILING, CaseEntry, ComparisonEntry, Results, StageEntry, identity
from regression.core.result import STAGES
from regression.report import measures, units

OUTCOMES = (*FAILING, "xfailed", "passed", "skipped")
_MEASURED_CYCLES = ("cycles_per_sample", "cycles")


class Cell(NamedTuple):
    """One stage of one case. It is "passed" only where something was compared."""

    kind: Literal["passed", "failed", "unchecked", "absent"]
    text: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} ({', '.join(self.notes)})" if self.notes else self.text


class MatrixRow(NamedTuple):
    name: str
    entry: CaseEntry
    cells: list[Cell]
    instructions: str  # or cycles, as the heading or else the text itself says
    ram: str
    on_device: Cell

    @property
    def failing(self) -> bool:
        return self.entry["outcome"] in FAILING

    @property
    def idle(self) -> bool:
        """Skipped with nothing compared, so that its reason is all there is to say."""
        kinds = {cell.kind for cell in self.cells}
        return self.entry["outcome"] == "skipped" and kinds <= {"absent", "unchecked"}

    @property
    def texts(self) -> list[str]:
        """One for each of the `headings`."""
        outcome = self.entry["outcome"].upper() if self.failing else self.entry["outcome"]
        return [self.name, outcome, *map(str, self.cells), self.instructions, self.ram, str(self.on_device)]

    @property
    def why(self) -> str:
        """One line on a case that did not pass. It ends in dots where there is more."""
        entry, divergences = self.entry, self.entry["divergences"]
        if entry["outcome"] == "passed":
            return ""
        if not self.failing and "reason" in entry:
            return " ".join(entry["reason"].split())
        first = next((each for each in divergences if each.get("first")), next(iter(divergences), None))
        if first and "grown" not in entry:
            place = "somewhere from" if "suspects" in first else "at"
            node = phrases.shortened(first["node"], 120)
            return f"{first['stage']} first differs {place} {node}; cause: {first['cause']}"
        noted = [each for each in entry.get("layers", []) if each.get("costly") and "note" in each]
        if noted and "grown" not in entry:
            return f"Quantisation loses too much at {phrases.short(noted[0]['node'])}. {noted[0]['note']}"
        text = [*entry.get("failures", []), entry.get("reason", "")][0]
        lines = text.removeprefix(f"{entry['case']} [{entry['platform']}] ").strip().splitlines()
        shown = 2 if "grown" in entry else 1  # The second line of a growth names the layers.
        words = [line.strip() for line in lines[:shown]] + (["..."] if lines[shown:] else [])
        return phrases.shortened(" ".join(words), 300)


def headings(entries: Iterable[CaseEntry]) -> tuple[str, ...]:
    work = _work_heading(entries)
    return ("case", "outcome", *STAGES, work, "RAM", "on device")


def rows(entries: Iterable[CaseEntry]) -> list[MatrixRow]:
    """Failures first and skips last, then by name."""
    ordered = sorted(entries, key=lambda entry: (OUTCOMES.index(entry["outcome"]), identity(entry)))
    devices, heading = Counter(identity(entry)[:2] for entry in ordered), _work_heading(ordered)
    return [_row(entry, heading, with_device=devices[identity(entry)[:2]] > 1) for entry in ordered]


def by_text(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The names that each text was given with, so that it is said once."""
    names: dict[str, list[str]] = {}
    for name, text in pairs:
        names.setdefault(text, []).append(name)
    return names


def skips(shown: Iterable[MatrixRow]) -> list[str]:
    """A line for each reason."""
    reasons = by_text((row.name, row.why or "no reason was given") for row in shown if row.idle)
    return [
        f"{phrases.plural(len(names), 'case')} skipped: {reason} ({phrases.first(names, 3)})"
        for reason, names in reasons.items()
    ]


def warnings_of(entry: CaseEntry) -> list[str]:
    """Without the one that only repeats why the case was skipped."""
    reason = entry.get("reason") if entry["outcome"] == "skipped" else None
    return [text for text in entry.get("warnings", []) if not (reason and reason in text)]


def warnings(shown: Iterable[MatrixRow]) -> list[str]:
    texts = by_text((row.name, text) for row in shown for text in warnings_of(row.entry))
    return [f"{phrases.first(names, 3)}: {text}" for text, names in texts.items()]


def counters_of(entry: CaseEntry) -> dict[str, float]:
    """Each from the last stage that has it."""
    stages = (entry["stages"][stage] for stage in STAGES if stage in entry["stages"])
    return {key.lower(): value for stage in stages for key, value in stage["counters"].items()}


def _work(entry: CaseEntry) -> dict[str, float]:
    """For one sample, by unit. Beside the cycles that a stage counts, those of a compiler are an estimate."""
    counters = counters_of(entry)
    # A compiler's figures appear on every integer stage, so one that only the board has is the board's.
    others = {
        key.lower()
        for name, each in entry["stages"].items()
        if name != "hardware"
        for key in each["counters"]
    }
    counted = [key for key in counters if "cycles" in key and "estimat" not in key and key not in others]
    work = {"instructions": counters.get("instructions_per_sample", counters.get("instructions"))}
    work["cycles"] = next((counters[key] for key in (*_MEASURED_CYCLES, *counted) if key in counters), None)
    if work["cycles"] is None:
        work["estimated cycles"] = next((value for key, value in counters.items() if "cycles" in key), None)
    return {unit: value for unit, value in work.items() if value is not None}


def _work_heading(entries: Iterable[CaseEntry]) -> str:
    found = {unit for entry in entries for unit in _work(entry)} or {"instructions"}
    return found.pop() if len(found) == 1 else "per sample"


def work(entry: CaseEntry, heading: str = "") -> str:
    """With its unit, unless the `heading` is that."""
    texts = (f"{units.count(value)} {unit}" for unit, value in _work(entry).items())
    return ", ".join(texts).removesuffix(f" {heading}") or "-"


def _row(entry: CaseEntry, heading: str, with_device: bool) -> MatrixRow:
    name = f"{entry['case']}-{entry['platform']}"
    ram = counters_of(entry).get("ram_bytes")
    share = "-" if entry["device_mac_share"] is None else units.share(entry["device_mac_share"])
    cpu_nodes = (phrases.plural(len(entry["cpu_nodes"]), "CPU node"),) if entry["cpu_nodes"] else ()
    return MatrixRow(
        phrases.printable(f"{name} on {entry['device']}" if with_device and entry["device"] else name),
        entry,
        [_cell(entry, stage) for stage in STAGES],
        work(entry, heading),
        "-" if ram is None else units.size(ram),
        Cell("unchecked", share, cpu_nodes),
    )


def _cell(entry: CaseEntry, name: str) -> Cell:
    stage = entry["stages"].get(name)
    if stage is None:
        return Cell("absent", "not run")
    if stage["status"] not in ("ran", "error"):
        return Cell("absent", stage["status"].replace("-", " "), tuple(measures.in_cell(entry, name)))
    notes = (*measures.in_cell(entry, name), *_labels(name, stage))
    if stage["status"] == "error":
        return Cell("failed", "ERROR", notes)
    comparisons = [each for each in entry["comparisons"] if each["actual"] == name]
    golden = [each for each in comparisons if each["reference"] == "golden"]
    others = [each for each in comparisons if each["reference"] != "golden"]
    if not all(each["passed"] for each in others):
        return Cell("failed", f"FAIL {_agreement(others)}".removesuffix(" bit-true"), notes)
    if not all(each["passed"] for each in golden):
        return Cell("failed", "FAIL golden", notes)
    if any(each["stage"] == name for each in entry["divergences"]):
        return Cell("failed", "FAIL in a layer", notes)
    if phases := stage.get("failed_phases"):
        return Cell("failed", f"FAIL {phases[0]}".removesuffix(" compare"), notes)
    if comparisons:
        return Cell("passed", _agreement(others) if others else "golden ok", notes)
    return Cell("unchecked", "ran", notes)


def _labels(name: str, stage: StageEntry) -> tuple[str, ...]:
    labels = [stage["label"]] if "label" in stage else []
    if stage["emulated"]:
        labels.append("emulated")
    elif name == "hardware" and stage["status"] == "ran":
        labels.append("emulation unknown" if stage["emulated"] is None else "real board")
    if "caveat" in stage:
        labels.append("not known to be bit-true")
    if 0 < stage["samples"] < stage.get("samples_total", 0):
        labels.append(f"{stage['samples']:,} of {stage['samples_total']:,} samples")
    if carried := stage.get("samples_by_csim"):
        labels.append(f"csim ran {carried:,} of {stage['samples']:,} samples")
    total = stage.get("layers_total", 0)
    if paired := stage.get("layers_paired"):
        labels.append(f"{paired[0]} of {paired[1]} layers paired")
    elif stage.get("outputs_only"):
        labels.append("outputs only")
    elif (compared := stage.get("layers_compared", 0)) < total:
        labels.append(f"{compared} of {total} layers")
    return tuple(labels)


def is_exact(comparison: ComparisonEntry) -> bool:
    equal = comparison["passed"] and not comparison["mismatches"] and comparison["snr_db"] is None
    return comparison.get("exact", equal)


def lowest_snr(comparisons: Iterable[ComparisonEntry]) -> float | None:
    """None where every output is exact, or one has no finite SNR."""
    inexact = (each["snr_db"] for each in comparisons if not is_exact(each))
    lowest = min((-math.inf if snr is None else snr for snr in inexact), default=math.inf)
    return lowest if math.isfinite(lowest) else None


def _agreement(comparisons: Sequence[ComparisonEntry]) -> str:
    if all(map(is_exact, comparisons)):
        return "bit-true"
    snr = lowest_snr(comparisons)
    return "differs" if snr is None else f"{snr:.1f} dB"


def tally(entries: Iterable[CaseEntry]) -> dict[str, int]:
    counts = Counter(entry["outcome"] for entry in entries)
    return {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]}


def headline(results: Results) -> tuple[str, str]:
    """The run's verdict as a kind of cell, and in words. It is "passed" only for a whole run that checked."""
    entries = results["cases"]
    counts, cases = tally(entries), phrases.plural(len(entries), "case")
    if failing := sum(counts.get(outcome, 0) for outcome in FAILING):
        return "failed", f"{failing:,} of {cases} failed"
    tone = "failed" if results.get("problems") else "absent"
    if not counts.get("passed"):
        return tone, f"None of {cases} passed" if entries else "No case ran"
    if results.get("problems"):
        return tone, f"The run failed, though none of its {cases} did"
    words = f"{cases} passed" if len(counts) == 1 else f"{counts['passed']:,} of {cases} passed"
    if not any(stage["status"] == "ran" for entry in entries for stage in entry["stages"].values()):
        words += ", with no stage run"
    if warned := sum(bool(warnings_of(entry)) for entry in entries):
        words += f", {warned:,} with warnings"
    return "passed", words
