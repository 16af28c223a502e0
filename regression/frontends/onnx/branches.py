"""Lift the branches of If nodes into the main graph, where their layers can go to the device."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import onnx
from onnx import helper

from regression.frontends.onnx import nodes
from regression.frontends.onnx.file import ModelFile

BRANCHES = ("else_branch", "then_branch")


def lifted(file: ModelFile, chosen: Mapping[str, str], *, keep: bool) -> ModelFile:
    """Replace each named If by the named branch. With `keep`, the If stays to choose the result."""
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    del model.graph.node[:]
    scopes = nodes.definitions(file.model.graph)
    taken = set(scopes)
    for op in file.ops:
        node = onnx.NodeProto()
        node.CopyFrom(op.proto)
        node.name = op.name
        if op.name not in chosen:
            model.graph.node.append(node)
            continue
        branch = next(each.g for each in node.attribute if each.name == chosen[op.name])
        shared = sorted(name for name in nodes.defined(branch) if scopes[name] > 1)
        _rename(branch, {name: nodes.fresh(name, taken) for name in shared})  # Another scope uses these too.
        model.graph.node.extend(branch.node)
        model.graph.initializer.extend(branch.initializer)
        results = [each.name for each in branch.output]
        if keep:
            del branch.node[:], branch.initializer[:], branch.value_info[:]
            for output, result in zip(branch.output, results, strict=True):
                output.name = nodes.fresh(f"{result}/chosen", taken)
                branch.node.append(helper.make_node("Identity", [result], [output.name]))
            model.graph.node.append(node)
        else:
            pairs = zip(results, node.output, strict=True)
            model.graph.node.extend(helper.make_node("Identity", [a], [b]) for a, b in pairs if b)
    return dataclasses.replace(file, model=model, rewritten=True)


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in nodes.subgraphs(node):
            _rename(inner, names)
