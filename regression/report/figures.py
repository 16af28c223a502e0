"""The figures of a case that are followed from run to run."""

from __future__ import annotations

from typing import Literal, NamedTuple

from regression.core import phrases
from regression.core.entry import CaseEntry
from regression.report import units
from regression.report.matrix import is_exact

Unit = Literal[
    "dB", "accuracy", "metric", "share", "samples", "nodes", "instructions", "cycles", "bytes", "stored bytes"
]
COSTS = ("instructions", "cycles", "bytes", "stored bytes")
_STORED = ("flash", "constants", "weight", "model", "compiled")
_BY_LAYER = {"bytes": "output_bytes", "stored bytes": "weight_bytes"}
_LAYERS_NAMED = 5
_LAYER_COSTS = ("instructions", "cycles", "weight_bytes", "output_bytes")
# Above this, a float stage differs from its golden only by the last bits, which vary between CPUs.
_FLOAT_NOISE_FLOOR_DB = 100


class Figure(NamedTuple):
    """`value` is None for a bit-true output, which beats any SNR."""

    value: float | None
    unit: Unit
    better: Literal["higher", "lower", None] = None
    """For a metric, whose unit does not tell."""

    def is_worse_than(self, before: float) -> bool:
        assert self.value is not None
        if self.unit in (*COSTS, "nodes") or self.better == "lower":
            return self.value > before
        return self.value < before and (self.unit != "metric" or self.better == "higher")

    def __str__(self) -> str:
        if self.value is None:
            return "bit-true"
        if self.unit in ("accuracy", "share"):
            return units.share(self.value)
        if self.unit == "metric":
            return f"{self.value:.4g}"
        return f"{self.value:.1f} dB" if self.unit == "dB" else f"{self.value:,.0f}"


def unit_of(counter: str) -> Unit | None:
    counter = counter.lower()
    if counter.endswith("_bytes"):
        return "stored bytes" if any(word in counter for word in _STORED) else "bytes"
    return "instructions" if "instructions" in counter else "cycles" if "cycles" in counter else None


def of(entry: CaseEntry) -> dict[str, Figure]:
    found = {}
    for each in entry["comparisons"]:
        if is_exact(each) or each["snr_db"] is not None:
            snr = None if is_exact(each) else each["snr_db"]
            if each["actual"] == "float":
                snr = _FLOAT_NOISE_FLOOR_DB if snr is None else min(snr, _FLOAT_NOISE_FLOOR_DB)
            found[f"{each['actual']} against {each['reference']}, {each['output']}"] = Figure(snr, "dB")
    for name, stage in entry["stages"].items():
        # A measure of some of the samples cannot be compared with one of them all.
        if stage["status"] != "ran" or stage["samples"] >= stage.get("samples_total", 0):
            for metric, value in stage.get("metrics", {}).items():
                found[f"{name} {metric}"] = Figure(value, "metric", _better(entry, metric))
        if stage["status"] != "ran":
            continue
        found[f"{name} samples"] = Figure(stage["samples"], "samples")
        if "accuracy" in stage and stage["samples"] >= stage.get("samples_total", 0):
            found[f"{name} accuracy"] = Figure(stage["accuracy"], "accuracy")
        for counter, value in stage["counters"].items():
            if (unit := unit_of(counter)) and value >= 0:  # A negative count has overflowed.
                found[f"{name} {counter}"] = Figure(value, unit)
    found |= {
        name: Figure(value, unit_of(name) or "bytes") for name, value in entry.get("memory", {}).items()
    }
    if entry["device_mac_share"] is not None:
        found["CPU nodes"] = Figure(len(entry["cpu_nodes"]), "nodes")
        found["share on device"] = Figure(entry["device_mac_share"], "share")
    return found


def _better(entry: CaseEntry, metric: str) -> Literal["higher", "lower", None]:
    if metric in entry.get("lower_is_better", []):
        return "lower"
    return "higher" if metric in entry.get("higher_is_better", []) else None


def costs(entry: CaseEntry) -> dict[str, Figure]:
    return {name: each for name, each in of(entry).items() if each.unit in COSTS}


def layer_costs(entry: CaseEntry) -> dict[str, dict[str, float]]:
    """By kind of cost, then by node."""
    if "layer_costs" in entry:
        return entry["layer_costs"]
    costs: dict[str, dict[str, float]] = {}
    for layer in entry.get("layers", []):
        for kind in _LAYER_COSTS:
            if isinstance(value := layer.get(kind), int | float) and value:
                nodes, name = costs.setdefault(kind, {}), layer["node"] or layer["tensor"]
                nodes[name] = nodes.get(name, 0) + value
    return costs


def grown_layers(old: CaseEntry, new: CaseEntry, unit: Unit, percent: float = 0) -> str | None:
    """Those that grew by more than `percent`, or else at all. None if a run has no such cost by layer."""
    before, after = (layer_costs(entry).get(_BY_LAYER.get(unit, unit)) for entry in (old, new))
    if not before or not after:
        return None
    gains = {node: cost - before.get(node, 0) for node, cost in after.items() if cost > before.get(node, 0)}
    grown = [node for node, gain in gains.items() if 100 * gain > percent * before.get(node, 0)] or gains
    most_first = sorted(grown, key=gains.__getitem__, reverse=True)
    texts = [f"'{node}' {units.rise(before.get(node, 0), after[node])}" for node in most_first]
    return phrases.first(texts, _LAYERS_NAMED)
