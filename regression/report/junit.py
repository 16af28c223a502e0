"""A case's metrics as JUnit XML properties."""

from __future__ import annotations

from regression.core.entry import CaseEntry
from regression.report.matrix import is_exact, lowest_snr


def junit_properties(entry: CaseEntry) -> list[tuple[str, object]]:
    """Names are unique, since many CI servers keep one value per name. Unmeasured values are left out."""
    found: dict[str, object] = {
        "case": entry["case"],
        "platform": entry["platform"],
        "device": entry["device"],
        "cpu_nodes": len(entry["cpu_nodes"]),
        "cpu_node_names": ", ".join(entry["cpu_nodes"]) or None,
        "device_mac_share": entry["device_mac_share"],
        **entry.get("memory", {}),
    }
    for name, stage in entry["stages"].items():
        metrics: dict[str, object] = {"status": stage["status"]}
        if stage["status"] == "ran":
            metrics |= {key: stage.get(key) for key in ("backend", "samples", "seconds")}
            metrics |= {key: stage.get(key) for key in ("samples_total", "layers_compared")}
            metrics["emulated"] = "unknown" if stage["emulated"] is None else stage["emulated"]
            metrics |= stage["counters"]
        metrics = {**stage.get("metrics", {}), **metrics}
        found |= {f"{name}.{key}": value for key, value in metrics.items()}
    for pair in dict.fromkeys((each["actual"], each["reference"]) for each in entry["comparisons"]):
        group = [each for each in entry["comparisons"] if (each["actual"], each["reference"]) == pair]
        prefix = "_vs_".join(pair)
        found[f"{prefix}.passed"] = all(each["passed"] for each in group)
        found[f"{prefix}.bit_true"] = all(map(is_exact, group))
        found[f"{prefix}.mismatches"] = sum(each["mismatches"] for each in group)
        found[f"{prefix}.snr_db"] = lowest_snr(group)
    for divergence in entry["divergences"]:
        found.setdefault(f"{divergence['stage']}.first_bad_node", divergence["node"])
        found.setdefault(f"{divergence['stage']}.cause", divergence["cause"])
    return [(name, value) for name, value in found.items() if value is not None]
