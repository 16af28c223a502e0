"""The table of one model's platforms and devices, side by side."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from regression.core.entry import CaseEntry, SketchEntry, identity
from regression.report import matrix, units


def side_by_side(
    rows: Iterable[matrix.MatrixRow],
) -> dict[str, list[tuple[matrix.MatrixRow, dict[str, str]]]]:
    """The rows of each model that ran on several platforms or devices, with the figures to compare."""
    models: dict[str, list[matrix.MatrixRow]] = {}
    for row in sorted(rows, key=lambda row: identity(row.entry)):
        models.setdefault(row.entry["case"], []).append(row)
    return {
        model: [(row, _figures(row) | _releases(row.entry, [other.entry for other in own])) for row in own]
        for model, own in models.items()
        if len(own) > 1 and not all(row.idle for row in own)
    }


def _figures(row: matrix.MatrixRow) -> dict[str, str]:
    entry = row.entry
    against_float = [each for each in entry["comparisons"] if each["reference"] == "float"]
    snr = matrix.lowest_snr(against_float)
    # Of the last stage that ran every sample: a board often runs too few to measure accuracy.
    labelled = [stage for name, stage in entry["stages"].items() if name != "float" and "accuracy" in stage]
    fullest = max(reversed(labelled), key=lambda stage: stage["samples"], default=None)
    label = entry["stages"]["float"].get("label", "float") if "float" in entry["stages"] else "float"
    sizes = {name: units.size(size) for name, size in matrix.counters_of(entry).items()}
    return {
        f"SNR against {label}": "-" if snr is None else f"{snr:.1f} dB",
        "accuracy": units.share(fullest["accuracy"]) if fullest else "-",
        "fixed": str(row.cells[1]),
        "csim": str(row.cells[2]),
        "hardware": str(row.cells[3]),
        "per sample": matrix.work(entry),
        "RAM": row.ram,
        "flash": sizes.get("flash_bytes", "-"),
        "compiled file": sizes.get("compiled_bytes", "-"),
        "on device": str(row.on_device),
    }


def _releases(entry: CaseEntry, of_the_case: Sequence[CaseEntry]) -> dict[str, str]:
    """The versions that differ among the platforms of its toolchain, and its distance from their first."""
    versions = entry.get("versions", {})
    peers = [
        other
        for other in of_the_case
        if "sketch" in other and other.get("versions", {}).get("toolchain") == versions.get("toolchain")
    ]
    if "sketch" not in entry or len(peers) < 2:
        return {}
    found = {
        tool: version
        for tool, version in versions.items()
        if any(peer.get("versions", {}).get(tool, version) != version for peer in peers)
    }
    if entry is not peers[0]:
        found[f"outputs against {peers[0]['platform']}"] = _distance(peers[0]["sketch"], entry["sketch"])
    return found


def _distance(reference: SketchEntry, other: SketchEntry) -> str:
    if reference["samples"] != other["samples"] or reference["outputs"].keys() != other["outputs"].keys():
        return "not run on the same samples"
    ratios = [
        math.hypot(*sums) / math.dist(sums, other["outputs"][name])
        for name, sums in reference["outputs"].items()
        if sums != other["outputs"][name]
    ]
    if not ratios:
        return "equal"
    return f"about {20 * math.log10(min(ratios)):.0f} dB" if min(ratios) else "differ"
