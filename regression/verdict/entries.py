"""A verdict as its entry in `results.json`. This is the last step, and no verdict reads an entry back."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from regression.core import cache
from regression.core.compare import finite
from regression.core.entry import (
    CaseEntry,
    ComparisonEntry,
    DivergenceEntry,
    MeasureEntry,
    StageEntry,
    Status,
)
from regression.core.errors import RegressionError
from regression.core.result import STAGES
from regression.model import contract
from regression.verdict.cases.case import tables_for_device
from regression.verdict.explaining import ExplainedRun
from regression.verdict.findings import BUILT_IN_MEASURES, Compared, Findings, Reading
from regression.verdict.model_case import ModelCase
from regression.verdict.outcome import Verdict
from regression.verdict.runs import CaseRun, StageRun

# These choose the rows of a run, or name files whose content is hashed.
_LEFT_OUT = ("platforms", "devices", "tags", "model", "float_model", "inputs", "calibration")


def idle_stage(status: Status, reason: str | None = None, seconds: float = 0.0) -> StageEntry:
    entry = StageEntry(backend=None, status=status, emulated=None, samples=0, seconds=seconds, counters={})
    if reason:
        entry["reason"] = reason
    return entry


def blank_entry(case: str, platform: str, device: str | None) -> CaseEntry:
    return CaseEntry(
        case=case,
        platform=platform,
        device=device,
        outcome="passed",
        cpu_nodes=[],
        device_mac_share=None,
        stages={stage: idle_stage("deselected") for stage in STAGES},
        comparisons=[],
        divergences=[],
    )


def was_checked(entry: CaseEntry) -> bool:
    """A run needs one such entry to pass."""
    if entry["outcome"] == "xfailed" and entry.get("warnings"):
        return any(stage["status"] == "ran" for stage in entry["stages"].values())
    return entry["outcome"] != "skipped"


def to_entry(case: ModelCase, ran: CaseRun, verdict: Verdict, explanation: ExplainedRun) -> CaseEntry:
    findings = verdict.findings
    entry = outcome_entry(case.name, case.platform, _device(case, ran), verdict, explanation)
    entry["versions"], entry["command"], entry["tags"] = ran.versions, case.command, list(case.settings.tags)
    entry["settings"] = _settings(case)
    entry["cpu_nodes"], entry["device_mac_share"] = ran.cpu_nodes, ran.device_mac_share
    for stage, stop in ran.stops.items():
        entry["stages"][stage] = idle_stage(stop.status, stop.reason, round(stop.seconds, 4))
    for run in ran.in_order():
        entry["stages"][run.stage] = _stage(case, ran, findings, run)
    for failure in verdict.failures:
        if failure.stage:
            entry["stages"][failure.stage].setdefault("failed_phases", []).append(failure.phase)
    entry["comparisons"] = [_comparison(compared) for compared in findings.comparisons]
    entry["divergences"] = [_divergence(found, case.options.report) for found in explanation.divergences]
    if explanation.layers:
        entry["layers"] = explanation.layers
    if explanation.layer_samples:
        entry["layer_samples"] = explanation.layer_samples
    if notes := [*explanation.notes, *findings.notes]:
        entry["notes"] = notes
    add_findings(entry, findings)
    if findings.awaited:
        entry["awaited"] = [list(limit) for limit in findings.awaited]
    if explanation.task:
        entry["task"] = explanation.task
    if findings.memory:
        entry["memory"] = findings.memory
    if any(chip.version or chip.python for chip in case.settings.chips.values()):
        from regression.verdict import sketches

        if sketch := sketches.of(ran):
            entry["sketch"] = sketch
    if ran.stages:
        with contextlib.suppress(RegressionError):  # A stage that needs the calibration samples has said so.
            entry["hashes"] = _hashes(case)
        entry["samples_read"] = case.samples.summaries
    return entry


def outcome_entry(
    name: str, platform: str, device: str | None, verdict: Verdict, explanation: ExplainedRun | None = None
) -> CaseEntry:
    """The outcome and its texts alone."""
    entry = blank_entry(name, platform, device)
    entry["outcome"] = verdict.outcome
    if verdict.reason is not None:
        entry["reason"] = verdict.reason
    if verdict.warnings:
        entry["warnings"] = list(verdict.warnings)
    if checks := [failure.phase for failure in verdict.failures if not failure.stage]:
        entry["failed_checks"] = list(dict.fromkeys(checks))
    for failure in verdict.failures:
        text = "\n".join([failure.text, *(explanation.lines.get(failure, ()) if explanation else ())])
        entry.setdefault("failures", []).append(
            f"{name} [{platform}] {textwrap.indent(text, '    ').lstrip()}"
        )
    return entry


def _device(case: ModelCase, ran: CaseRun) -> str | None:
    """The default board is recorded only while it may be what runs `hardware`."""
    stop = ran.stops.get("hardware")
    if stop and (stop.status == "not-applicable" or stop.by_hook):
        return case.stated_device
    if "hardware" in ran.stages:
        name = ran.stages["hardware"].summary.origin.backend
    else:
        name = case.settings.backends.get("hardware", {}).get("use", "hardware")
    backend = contract.backend(name) if name else None
    return case.device if backend and backend.on_boards else case.stated_device


def _stage(case: ModelCase, ran: CaseRun, findings: Findings, run: StageRun) -> StageEntry:
    summary = run.summary
    entry = StageEntry(
        backend=None if summary.backend is None else str(summary.backend),
        status="ran",
        emulated=None if summary.emulated is None else bool(summary.emulated),
        samples=run.count,
        samples_total=case.count,
        seconds=round(run.seconds, 4),
        counters=ran.counters(run.stage),
    )
    if run.samples and run.samples[-1] >= run.count:
        entry["sample_numbers"] = list(run.samples)
    if (accuracy := findings.metrics.get(run.stage, {}).get("accuracy")) is not None:
        entry["accuracy"] = accuracy
    texts: dict[str, object] = {
        name: value for name, value in ran.figures(run.stage).items() if not isinstance(value, int | float)
    }
    dumped = run.dump.result if run.dump else summary
    if details := dumped.details | summary.details | texts:
        entry["details"] = {str(key): str(value) for key, value in details.items()}
    if summary.caveat:
        entry["caveat"] = summary.caveat
    if paired := dumped.layers_paired or summary.layers_paired:
        entry["layers_paired"] = list(paired)
    if run.own_count:
        entry["samples_by_csim"] = run.count - run.own_count
    if run.stage == "float" and not case.has_float_model:
        entry["label"] = "quantised reference"
    if count := findings.layers.get(run.stage):
        entry["layers_compared"], entry["layers_total"] = count.compared, count.total
        if count.compared < count.total:
            entry["outputs_only"] = count.outputs_only
    return entry


def _comparison(compared: Compared) -> ComparisonEntry:
    found = compared.found
    entry = ComparisonEntry(
        reference=compared.reference,
        actual=compared.stage,
        output=compared.tensor,
        passed=found.passed,
        mismatches=found.mismatches,
        snr_db=finite(found.snr_db),
        elements=found.elements,
        exact=found.exact,
        rule=f"{compared.rule} (test_data_set outputs)" if compared.published else str(compared.rule),
    )
    if found.message:
        entry["message"] = found.message
    if compared.snr_db_by_step is not None:
        entry["snr_db_by_step"] = [finite(snr) for snr in compared.snr_db_by_step]
    return entry


def _divergence(found: DivergenceEntry, report: Path | None) -> DivergenceEntry:
    if report and Path(found.get("reproducer", "")).is_relative_to(report):
        return found | {"reproducer": Path(found["reproducer"]).relative_to(report).as_posix()}
    return found


def add_findings(entry: CaseEntry, findings: Findings) -> None:
    """Those that a user's own test may have too: its measures, and what a refresh makes of them."""
    if refresh := findings.refresh:
        entry["golden"] = {"action": refresh.action, "why": refresh.why, **refresh.figures}
    if not findings.readings:
        return
    for stage, values in findings.metrics.items():
        if values:
            entry["stages"][stage]["metrics"] = dict(values)
    against_golden = [margin.reading for margin in findings.margins if margin.reading.reference == "golden"]
    entry["measures"] = [
        _measure(one, findings) for one in dict.fromkeys([*findings.readings, *against_golden])
    ]
    floors = {margin.reading.name for margin in findings.margins if margin.key in ("min", "max_drop")}
    ceilings = {margin.reading.name for margin in findings.margins if margin.key in ("max", "max_rise")}
    ours = {reading.name for reading in findings.readings if reading.name in BUILT_IN_MEASURES}
    entry["higher_is_better"] = sorted(ours | (floors - ceilings))
    entry["lower_is_better"] = sorted(ceilings - floors - ours)


def _measure(reading: Reading, findings: Findings) -> MeasureEntry:
    entry = MeasureEntry(stage=reading.stage, name=reading.name, value=reading.value, samples=reading.samples)
    if reading.reference and reading.before is not None:
        entry["reference"], entry["before"] = reading.reference, reading.before
    if reading.interval:
        entry["interval"] = [round(float(end), 6) for end in reading.interval]
    if margins := [margin for margin in findings.margins if margin.reading == reading]:
        entry["passed"] = all(margin.passed for margin in margins)
        entry["limits"] = ", ".join(f"{margin.key} = {margin.bound:g}" for margin in margins)
    return entry


def _settings(case: ModelCase) -> dict[str, str]:
    """Each key that the case states, by its dotted path, without the tables of other rows."""
    tables = {key: value for key, value in case.definition.tables.items() if key not in _LEFT_OUT}
    for key in ("platform", "chips"):
        tables[key] = dict(tables.get(key, {}).get(case.platform, {}))
    found: dict[str, str] = {}
    for prefix, table in (("", tables), ("platform.", tables["platform"])):
        by_url = table.pop("device", {})
        for url in tables_for_device(by_url, case.device):
            found |= dict(_flattened(by_url[url], f"{prefix}device."))
    return dict(_flattened(tables, "")) | found


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{path}.")
        elif isinstance(value, int | float):
            yield path, str(value).lower()
        elif isinstance(value, str) and not prefix:
            # A project's defaults hold absolute paths, which differ from one checkout to the next.
            yield path, PurePath(value).name
        else:
            # A command or its environment may hold a password, so only its change is shown.
            yield path, cache.digest(repr(value))


def _hashes(case: ModelCase) -> dict[str, str]:
    """Those that a golden holds, and those of the other files that decide the verdict."""
    found, adapter = dict(case.hashes), case.model.chip.file
    keys = [key for key in ("labels", "archive", "templates") if key not in case.definition.objects]
    files = {key: case.definition.file(key) for key in keys}
    files |= {"adapter": case.model.resolve(adapter) if adapter else None, "golden": case.golden.path}
    for key in ("postprocess", "metrics"):
        if ".py" in (text := getattr(case.settings, key) or ""):
            files[key] = case.definition.resolve(text.partition(".py:")[0].removesuffix(".py") + ".py")
    found |= {name: cache.digest(path) for name, path in files.items() if path and path.exists()}
    if case.settings.kernels:
        found |= {f"kernel {name}": cache.digest(code.files) for name, code in case.model.kernels.items()}
    return found
