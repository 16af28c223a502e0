"""Limits for a new case: a little looser than what was measured, so that the next real change trips them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from regression.verdict.cases import Case
from regression.verdict.driver import Checked, CheckedTarget
from regression.verdict.runs import CaseRun

_SNR_MARGIN_DB = 2
_MEASURE_MARGIN = 0.01
# Beyond this, float32's last bits decide the SNR, and they vary between CPUs.
_HIGHEST_SNR_DB = 80
_GOLDEN_SNR_DB = 40
# Sizes and instructions are the same on every run. Cycles and the events that a runtime counts are not.
_EXACT_HEADROOM, _HEADROOM = 1.05, 1.1
# The link and the board's past decide the first two, and `ram_bytes` holds the third.
_NO_BUDGET = ("retries", "stack_bytes", "heap_bytes")
_ARCHIVE_HEADROOM = 1.05


class Limit(NamedTuple):
    key: tuple[str, ...]
    value: float | bool
    comment: str


_EDGE_SAMPLES = Limit(("edge_samples",), 8, "these reach the clamps and rounding ties that real samples miss")


def propose(case: Case, targets: Sequence[CheckedTarget]) -> list[Limit]:
    """From the case's run on each of its platforms and devices."""
    limits, runs = [], [target.stages.ran for target in targets]
    if not case.settings.edge_samples and all(map(_can_run_edge_samples, runs)):
        limits.append(_EDGE_SAMPLES)
    if all(ran.device_mac_share is not None and not ran.cpu_nodes for ran in runs):
        limits.append(Limit(("allow_cpu_nodes",), False, "every node has an integer kernel"))
    for target in targets:
        checked = target.stages
        # A build that quantises nothing keeps the default for float values.
        found = [] if checked.case.limits.stays_float else list(_snr(checked))
        found += _measures(checked)
        if case.settings.golden and checked.ran.cpu_nodes:
            reason = "not exact, since CPU nodes run in float and differ between CPUs"
            found.append(Limit(("tolerance", "golden", "min_snr_db"), _GOLDEN_SNR_DB, reason))
        found += _budgets(target)
        prefix = ("platform", checked.case.platform) if len(case.settings.platforms) > 1 else ()
        limits += [limit._replace(key=(*prefix, *limit.key)) for limit in found]
    return _loosest(limits)


def _can_run_edge_samples(ran: CaseRun) -> bool:
    """They are compared between integer stages, and a recording has no answer to them."""
    integer = [run for run in ran.in_order() if run.stage != "float"]
    return len(integer) > 1 and not any(run.summary.origin.recording for run in integer)


def _loosest(limits: Sequence[Limit]) -> list[Limit]:
    """A limit that is in no device's own table holds for them all."""
    kept: dict[tuple[str, ...], Limit] = {}
    for limit in limits:
        pick = min if limit.key[-1].startswith("min") else max
        kept[limit.key] = pick(kept.get(limit.key, limit), limit, key=lambda each: each.value)
    return list(kept.values())


def _snr(checked: Checked) -> Iterator[Limit]:
    def limit(snr: float, *table: str) -> Limit:
        floor = min(math.floor(snr - _SNR_MARGIN_DB), _HIGHEST_SNR_DB)
        return Limit(("tolerance", "fixed", *table, "min_snr_db"), floor, f"measured {snr:.1f}")

    measured = checked.verdict.findings.snr_against_float()
    judged = {
        output: snr for output, snr in measured.items() if output not in checked.verdict.findings.only_shown
    }
    if judged != measured:  # A limit on the whole boundary would hold those outputs too.
        yield from (limit(snr, "outputs", output) for output, snr in judged.items())
    elif measured:
        yield (general := limit(min(measured.values())))
        own = (limit(snr, "outputs", output) for output, snr in measured.items())
        yield from (each for each in own if each.value > general.value)


def _measures(checked: Checked) -> Iterator[Limit]:
    """Only the user knows which way a measure of theirs is better."""
    task = checked.case.settings.task
    for reading in checked.verdict.findings.readings:
        name, value, before = reading.name, reading.value, reading.before
        if reading.stage != "fixed" and reading.reference != "float":
            continue
        if reading.stage == "hardware" and reading.samples < checked.case.count:
            continue  # A limit would make an emulator run all samples, and these few do not predict that.
        comment = f"measured {value:.3f} on {reading.samples} samples"
        keys: list[tuple[str, ...]] = [("metrics", name, "min"), ("metrics", name, "max_drop")]
        margin = _MEASURE_MARGIN
        if name == "accuracy" and checked.case.labels is not None:
            keys, margin = [("min_accuracy",), ("max_accuracy_drop",)], max(margin, 1 / reading.samples)
        elif name == "agreement" and task:
            # A decision or a box that changes on another CPU moves it by a whole step.
            step = max(0.02, 1 / reading.samples) if task in ("classification", "detection") else 0.005
            before, margin = None, min(max((1 - value) / 2, step), value / 2)
        elif not (name in ("map", "miou") and task):
            continue
        least = math.floor(round(1000 * max(value - margin, 0), 6)) / 1000
        yield Limit(("tolerance", "fixed", *keys[0]), least, comment)
        if before is not None:
            most = min(math.ceil(round(1000 * (max(before - value, 0) + margin), 6)) / 1000, 1)
            yield Limit(("tolerance", "fixed", *keys[1]), most, f"float has {before:.3f}")


def _budgets(target: CheckedTarget) -> Iterator[Limit]:
    case, ran = target.stages.case, target.stages.ran
    if "hardware" in ran.stages:
        summary = ran.stages["hardware"].summary
        board = case.stated_device or summary.origin.device or summary.backend
        table = ("device", case.device) if len(case.settings.devices) > 1 else ()
        for name, value in ran.counters("hardware").items():
            if name in summary.counters and name not in _NO_BUDGET and "seconds" not in name:
                is_exact = name.endswith("_bytes") or name == "instructions_per_sample"
                most = _rounded_up(value * (_EXACT_HEADROOM if is_exact else _HEADROOM))
                yield Limit((*table, "budgets", "hardware", name), most, f"measured {value:,.0f} on {board}")
    memory = target.archive.verdict.findings.memory if target.archive else {}
    for name in ("workspace_bytes", "constants_bytes"):
        if name in memory:
            most = _rounded_up(memory[name] * _ARCHIVE_HEADROOM)
            yield Limit(("mlf", f"max_{name}"), most, f"measured {memory[name]:,}")


def _rounded_up(value: float) -> int:
    """To three significant digits."""
    step: int = 10 ** max(len(str(int(value))) - 3, 0)
    return math.ceil(value / step) * step


def as_toml(tables: Mapping[str, Any], limits: Sequence[Limit]) -> str:
    """The text of a case file. A key that `tables` sets is kept."""
    import tomlkit

    document = tomlkit.parse(tomlkit.dumps(tables))
    for (*path, key), value, comment in limits:
        table: Any = document
        for name in path:
            table = table.setdefault(name, tomlkit.table())
        if key not in table:
            table[key] = value
            table.item(key).comment(comment)
    return document.as_string()
