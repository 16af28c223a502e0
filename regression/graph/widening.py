"""`force_int16`: 16-bit weights and results for some nodes, with the rest as calibration left it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from regression.core.errors import SettingsError, suggest
from regression.core.result import Quantization
from regression.graph import Graph, Node, ops, ranges, sharing
from regression.graph.platforms import Platform

WIDE = "force_int16"
"""The attribute that marks such a node."""

# Two of the eight new bits go to values beyond those of the calibration samples, which would otherwise
# saturate and cost more than all the rounding that is left.
_HEADROOM = 4
# Where calibration cut off outliers, at most four bits go to winning them back, so the step is always finer.
_MOST_GROWTH = 16


def named(graph: Graph, key: str, names: Collection[str]) -> list[Node]:
    """The nodes that a case key lists: by their name, that of a node fused into them, or their result."""
    known = {name: node for node in graph.nodes for name in (*node.outputs, *node.covers)}
    known |= {node.name: node for node in graph.nodes}
    for name in names:
        if name not in known:
            raise SettingsError(f"{key}: the model computes no node {name!r}. {suggest(name, known)}")
    return list(dict.fromkeys(known[name] for name in names))


def only_carries(node: Node, graph: Graph) -> bool:
    """Whether a node moves or picks codes, so that it is as wide as the node before it."""
    return not node.on_host and ops.operator(node, graph).keeps_parameters


def candidates(graph: Graph) -> list[Node]:
    """The device nodes that compute a result whose scale calibration chooses."""
    calibrated = _calibrated(graph)
    on_device = (node for node in graph.nodes if not node.on_host and not only_carries(node, graph))
    return [node for node in on_device if node.outputs[0] in calibrated]


def _calibrated(graph: Graph) -> set[str]:
    return {name for group in sharing.groups(graph, {}, per_channel=False) for name in group.names}


def marked(graph: Graph, names: Collection[str]) -> Graph:
    """The source graph with these nodes marked as wide."""
    if not names:
        return graph
    chosen, calibrated = named(graph, WIDE, names), _calibrated(graph)
    for node in chosen:
        if node.on_host:
            raise SettingsError(
                f"force_int16: {node.name!r} runs on the CPU, since {node.attrs.get('reason', 'it must')}. "
                "Remove it from the list."
            )
        if node.outputs[0] not in calibrated:
            raise SettingsError(
                f"force_int16: the model file fixes the type and scale of {node.name!r}. Remove it from the "
                "list, or test the float model."
            )
    nodes = (node.changed({WIDE: True}) if node in chosen else node for node in graph.nodes)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def platform_of(node: Node, platform: Platform) -> Platform:
    """The number format in which a node is lowered."""
    return sixteen_bits(platform) if node.attrs.get(WIDE) else platform


def sixteen_bits(platform: Platform) -> Platform:
    return dataclasses.replace(platform, activation_bits=16, weight_bits=16, symmetric=True)


def parameters(
    graph: Graph,
    platform: Platform,
    state: Mapping[str, str],
    chosen: Mapping[str, Quantization],
    unclipped: Mapping[str, Quantization],
) -> dict[str, Quantization]:
    """The `chosen` parameters, with 16 bits for what the marked nodes write and what the host hands them.

    No other tensor changes. `unclipped` are the parameters that hold every value of the calibration samples.
    """
    wide = [node for node in graph.nodes if node.attrs.get(WIDE)]
    written = {node.outputs[0] for node in wide}
    read = {name for node in wide for name in node.inputs}
    computed = {node.outputs[0] for node in candidates(graph)}
    found = dict(chosen)
    for names, _ in sharing.groups(graph, state, per_channel=False):
        is_handed_over = computed.isdisjoint(names) and not read.isdisjoint(names)
        if (is_handed_over or not written.isdisjoint(names)) and chosen[names[0]].dtype.itemsize == 1:
            peak = min(_HEADROOM * _peak(unclipped[names[0]]), _MOST_GROWTH * _peak(chosen[names[0]]))
            found |= dict.fromkeys(names, ranges.covering(-peak, peak, sixteen_bits(platform)))
    return found


def _peak(quantization: Quantization) -> float:
    """The largest magnitude that the codes stand for."""
    limits, zero_point = np.iinfo(quantization.dtype), quantization.zero_point.astype(np.int64)
    return float(np.max(np.maximum(limits.max - zero_point, zero_point - limits.min) * quantization.scale))
