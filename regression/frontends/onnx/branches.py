"""Lift the branches of If nodes into the main graph, where their layers can go to the device."""

from __future__ import annotations

import dataclasses
from collections import Counter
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
    taken = nodes.definitions(file.model.graph)
    for op in file.ops:
        node = onnx.NodeProto()
        node.CopyFrom(op.proto)
        node.name = op.name
        if op.name not in chosen:
            model.graph.node.append(node)
            continue
        branch = next(each.g for each in node.attribute if each.name == chosen[op.name])
        results = _lift(branch, model.graph, taken)
        if keep:
            del branch.node[:], branch.initializer[:], branch.value_info[:]
            for output, result in zip(branch.output, results, strict=True):
                output.name = nodes.fresh(f"{result}/chosen", taken)
                taken[output.name] += 1
                branch.node.append(helper.make_node("Identity", [result], [output.name]))
            model.graph.node.append(node)
        else:
            pairs = zip(results, node.output, strict=True)
            model.graph.node.extend(helper.make_node("Identity", [a], [b]) for a, b in pairs if b)
    return dataclasses.replace(file, model=model, rewritten=True)


def _lift(branch: onnx.GraphProto, main: onnx.GraphProto, taken: Counter[str]) -> list[str]:
    """Copy a branch into the main graph. A name that another scope uses too gets a number."""
    names = {}
    for name in sorted(nodes.defined(branch)):
        if taken[name] > 1:
            names[name] = nodes.fresh(name, taken)
            taken[names[name]] += 1
    _rename(branch, names)
    main.node.extend(branch.node)
    main.initializer.extend(branch.initializer)
    return [each.name for each in branch.output]


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in nodes.subgraphs(node):
            _rename(inner, names)
