"""The last step: divergences as entries of `results.json`, and as lines of a failure message."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tomlkit

from regression.core import phrases
from regression.core.entry import DivergenceEntry
from regression.core.phrases import short
from regression.diagnose import appearance, causes
from regression.diagnose.cutting.narrowing import Narrowed
from regression.diagnose.divergence import Divergence, Suspects
from regression.diagnose.evidence import has_layers
from regression.diagnose.location import Inquiry
from regression.graph import platforms

_MOST_GROUPS, _MOST_NAMES, _MOST_HEAT_MAPS = 8, 6, 8


def entries(narrowed: Narrowed) -> list[DivergenceEntry]:
    whole, found = narrowed.whole, []
    for index, divergence in enumerate(narrowed.divergences):
        entry = _entry(divergence, whole.evidence.stage.name, is_first=index == 0)
        entry["sample"] += whole.trace.start
        if index == 0 and narrowed.found_alone:  # A cut's samples are numbered from the whole trace's first.
            entry["sample"] += narrowed.found_alone.trace.start
        if index < _MOST_HEAT_MAPS and divergence.tensor.aligned is not None:
            entry["heat_map"], entry["heat_map_axes"] = appearance.heat_map(divergence.tensor)
        if (table := divergence.explanation.platform) and (index == 0 or not narrowed.found_alone):
            entry["platform_toml"] = chip_toml(whole.model.number_format, table)
        found.append(entry)
    return found


def _entry(divergence: Divergence, stage: str, *, is_first: bool) -> DivergenceEntry:
    tensor, node, explanation = divergence.tensor, divergence.node, divergence.explanation
    place = None if divergence.causes else appearance.confinement(tensor)
    # Where the errors lie says nothing more about a mistake around the model.
    facts = [] if divergence.is_integration_mistake else appearance.describe(tensor)
    entry = DivergenceEntry(
        stage=stage,
        node=node.name if node else tensor.name,
        tensor=tensor.name,
        cause=causes.either([place.cause] if place else divergence.causes),
        causes=[cause.value for cause in divergence.causes],
        first=is_first,
        op="input" if divergence.is_input else "",
        sample=tensor.wrong_samples[0],
        mismatches=int(np.count_nonzero(tensor.wrong)),
        elements=tensor.expected.size,
    )
    if explanation.input:
        entry["node"], entry["tensor"], entry["op"] = explanation.input, explanation.input, "input"
        facts.append(f"the values that differ are those of {short(tensor.name)}")
    elif explanation.is_output:
        entry["node"], entry["op"] = tensor.name, "output"
    elif divergence.is_range:
        entry["suspects"] = suspects = [*divergence.suspects.unseen, *divergence.suspects.names]
        entry["node"] = f"{suspects[0]} to {suspects[-1]}"
    elif node:
        entry["op"] = node.file_op or node.op
    entry["pattern"] = "; ".join([*explanation.notes, *facts])
    return entry


def chip_toml(platform: platforms.Platform, changes: Mapping[str, Any]) -> str:
    """The keys to set in the platform's own table. Under another name, a case would lose its history."""
    settings = dict(changes)
    if isinstance(rules := changes.get("rounding"), Mapping):
        kept = {} if "default" in rules else platform.rounding
        settings["rounding"] = tomlkit.inline_table()
        settings["rounding"].update({**kept, **rules})
    return tomlkit.dumps({"chips": {platform.name: settings}})


def summary(entry: DivergenceEntry) -> str:
    where = f"{entry['node']!r} ({entry['op']})" if entry["op"] else repr(entry["node"])
    if suspects := entry.get("suspects"):
        where = f"from {short(suspects[0])} to {short(suspects[-1])}"
    if entry["tensor"] != entry["node"]:
        where += f", tensor {entry['tensor']!r}"
    counts = f"{entry['mismatches']} of {entry['elements']} values differ, first in sample {entry['sample']}"
    text = f"{where}: {counts}.\n  Cause: {entry['cause']}."
    if pattern := entry["pattern"]:
        text += f"\n  {pattern[0].upper()}{pattern[1:]}."
    return text


def lines(narrowed: Narrowed, found: Sequence[DivergenceEntry], failed_stage: str) -> Iterator[str]:
    """The first divergence in full, and the others by cause."""
    whole = narrowed.whole
    if whole.evidence.blames_the_reference:
        yield f"{failed_stage} agrees with the built-in reference, and {whole.evidence.stage.name} does not."
    if found:
        first = narrowed.divergences[0]
        yield from f"First diverging {'range' if first.is_range else 'node'}: {summary(found[0])}".split("\n")
        yield from (f"  {remark}" for remark in _remarks(narrowed))
        yield from _others("Also wrong in isolation" if first.span else "Also wrong", found[1:])
    else:
        yield "The difference could not be traced to a node."
    yield from whole.evidence.notes
    yield _layers_compared(whole)
    if tables := [entry["platform_toml"] for entry in found if "platform_toml" in entry]:
        share = "matches the device"
        if len(tables) < len(found):
            share = f"accounts for {len(tables)} of the {len(found)} wrong nodes"
        if narrowed.found_alone:
            share += " at that node"
        yield f"This arithmetic {share}. If it is intended, set these keys and run with --regression-update:"
        yield from textwrap.indent(tables[0], "    ").splitlines()


def _remarks(narrowed: Narrowed) -> Iterator[str]:
    whole, first = narrowed.whole, narrowed.divergences[0]
    if first.is_range:
        yield f"No one node was shown to be wrong. The fault may be in {_range(first.suspects)}."
    yield from narrowed.lines
    if first.may_be_fed_wrongly and whole.layers_total > 1:
        names = " and ".join(map(short, first.suspects.unseen))
        yield f"It reads {names}, which the stage did not show, so check also how the model's input is fed."
    if whole.isolation and not first.is_integration_mistake:
        yield from _cpu_reference(narrowed.divergences)


def _range(suspects: Suspects) -> str:
    names = [short(name) for name in suspects.names]
    text = names[0] if len(names) == 1 else f"any of the {len(names)} nodes from {names[0]} to {names[-1]}"
    if on_cpu := [short(node.name) for node in suspects.nodes if node.op == "cpu"]:
        noun = "nodes" if len(on_cpu) > 1 else "node"
        text += f", among them the CPU {noun} {', '.join(on_cpu[:_MOST_NAMES])}"
    if suspects.unseen:
        text += f", or in how {' and '.join(map(short, suspects.unseen))} is fed"
    return text


def _cpu_reference(divergences: Sequence[Divergence]) -> Iterator[str]:
    """Say so where the reference for a wrong tensor comes from a runtime that the device need not share."""
    doubted = [
        node for each in divergences for node in ([each.node] if each.is_located else each.suspects.nodes)
    ]
    on_cpu = [node for node in doubted if node and node.op == "cpu" and node.attrs["runtime"] != "variable"]
    if not on_cpu:
        return
    # A conversion at the model's edge is the same in every runtime, so any other node is named before it.
    node = min(on_cpu, key=lambda node: "quantize" in node.file_op.lower())
    runtime = node.attrs.get("follows") or ("ONNX Runtime" if node.attrs["runtime"] == "onnx" else "LiteRT")
    yield (
        f"{short(node.name)} ({node.file_op}) is a CPU node, so the reference from there on is "
        f"{runtime}'s. A device with another runtime can differ there and still be healthy."
    )


def _others(heading: str, found: Sequence[DivergenceEntry]) -> Iterator[str]:
    by_cause = collections.defaultdict(list)
    for index, entry in enumerate(found):
        by_cause[entry["cause"] if entry["causes"] else index].append(entry)
    groups = list(by_cause.values())
    for group in groups[:_MOST_GROUPS]:
        if len(group) == 1:
            yield from f"{heading}: {summary(group[0])}".split("\n")
        else:
            yield f"{heading}: {_names(group)}."
            yield f"  Cause: {group[0]['cause']}."
    if rest := [entry for group in groups[_MOST_GROUPS:] for entry in group]:
        yield f"{heading}: {_names(rest)}. See results.json."


def _names(group: Sequence[DivergenceEntry]) -> str:
    return phrases.first([short(entry["node"]) for entry in group], _MOST_NAMES)


def _layers_compared(inquiry: Inquiry) -> str:
    text = f"{inquiry.layers_compared} of {inquiry.layers_total} layers compared"
    if inquiry.layers_compared < inquiry.layers_total and not has_layers(inquiry.model, inquiry.trace):
        return f"{text}: {inquiry.evidence.stage.name} gave no inner tensors."
    if inquiry.isolation is None:
        return f"{text}, by name: with no integer graph, no node can be replayed."
    return f"{text}."
