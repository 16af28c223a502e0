"""`force_float` and `force_int16` for an adapter, whose tool knows the model's tensors and not our nodes."""

from __future__ import annotations

from typing import Any

from regression import frontends
from regression.core.errors import SettingsError
from regression.graph import Graph, Node, sharing, widening
from regression.model import Model
from regression.toolchains.adapter.sdk import About

_KEYS = ("force_float", "force_int16")


def check(model: Model, about: About, calibrates: bool) -> None:
    forces = about.FORCES if calibrates else []
    for key in _KEYS:
        if getattr(model, key) and key not in forces:
            other = f", or use `{forces[0]}`" if forces else ""
            raise SettingsError(
                f"{model.platform} cannot apply `{key}` to {model.path.name}. Remove it{other}. "
                "If it is meant for another platform, move it to that one's [platform.NAME] table."
            )


def job_fields(model: Model) -> dict[str, Any]:
    """By key, the tensors to keep wide. `fused_into` has those in which a tool's fusion may leave each."""
    if not model.force_float and not model.force_int16:
        return {"force_float": [], "force_int16": [], "fused_into": {}}
    graph = frontends.read_graph(model.path, model.interface.shapes)
    floats, wide = (widening.named(graph, key, getattr(model, key)) for key in _KEYS)
    if both := [node.name for node in floats if node in wide]:
        raise SettingsError(f"Both force_float and force_int16 list {both[0]!r}. Remove it from one.")
    read_by = sharing.readers(graph)

    def following(name: str) -> list[str]:
        found = []
        while len(read_by[name]) == 1 and read_by[name][0].outputs:
            found.append(name := read_by[name][0].outputs[0])
        return found

    return {
        "force_float": _with_carriers(graph, floats),
        "force_int16": _with_carriers(graph, wide),
        "fused_into": {node.outputs[0]: following(node.outputs[0]) for node in (*floats, *wide)},
    }


def _with_carriers(graph: Graph, nodes: list[Node]) -> list[str]:
    """The nodes' results, and the moves that would round them to 8 bits, or round an input that they read."""
    tensors = [name for node in nodes for name in node.outputs]
    read = {name for node in nodes for name in node.inputs}
    from_inputs: dict[str, list[str]] = {name: [] for name in graph.inputs}
    for node in graph.nodes:
        if not widening.only_carries(node, graph):
            continue
        source, result = node.inputs[0], node.outputs[0]
        if source in tensors:
            tensors.append(result)
        elif source in from_inputs:
            from_inputs[result] = [*from_inputs[source], result]
    tensors += [name for last, moves in from_inputs.items() if last in read for name in moves]
    return list(dict.fromkeys(tensors))
