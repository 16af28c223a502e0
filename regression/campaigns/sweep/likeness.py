"""`--like`: the operators, types and sizes that a user's own models have."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models import Operator, Weights
from regression.campaigns.sweep.models.recipe import MOST_ELEMENTS, Decision, Recipe, RecipeStep, axis_names
from regression.core.errors import SettingsError
from regression.core.ir import Graph, Node
from regression.model import Model, loading
from regression.verdict import cases


class Likeness(NamedTuple):
    weights: Weights
    examples: Mapping[Operator, Sequence[Recipe]] = {}
    left_out: Sequence[str] = ()
    """What the models have and a sweep cannot make, and the cases that could not be read."""


def of(path: Path, formats: Sequence[str]) -> Likeness:
    counts: Counter[Operator] = Counter()
    examples: dict[Operator, list[Recipe]] = defaultdict(list)
    left_out: set[str] = set()
    for case in _cases(path):
        if case.skip_reason:
            left_out.add(f"the case {case.name}")
            continue
        model = _model(case)
        graph = model.source_graph
        for node in graph.nodes:
            is_wide = any(graph.tensors[name].dtype == "int16" for name in node.inputs[:1])
            if operator := _operator(node.file_op, formats, is_wide):
                counts[operator] += 1
                examples[operator] += _example(operator, node, graph)
            elif node.file_op:
                left_out.add(node.file_op)
        counts.update(filter(None, (_operator(op, formats, is_wide=False) for op in _fused_operators(model))))
    if not counts:
        raise SettingsError(
            f"--like {path}: it has no operator that this sweep can make as {' or '.join(formats)}. "
            "Name models of a format that the platform takes."
        )
    # The root keeps fifty convolutions from crowding out the one Softmax.
    weights = {operator: math.sqrt(count) for operator, count in sorted(counts.items())}
    return Likeness(weights, dict(examples), sorted(left_out))


def _cases(path: Path) -> list[cases.Case]:
    if not path.exists():
        raise SettingsError(f"--like {path} does not exist. Name a model file or a folder of cases.")
    found = [cases.from_argument(file) for file in (cases.find(path) if path.is_dir() else [path])]
    if not found:
        raise SettingsError(
            f"--like {path} has no {cases.FILE_NAME}. Name a model file or a folder of cases."
        )
    return found


def _model(case: cases.Case) -> Model:
    keys = {key: case.tables[key] for key in ("shapes", "signature", "outputs") if key in case.tables}
    return loading.load(case.file("model"), **keys)


def _fused_operators(model: Model) -> Iterator[str]:
    """Such as a Relu, which our graph has folded into the layer before it."""
    if model.description.format == "onnx":
        import onnx

        fused = {name for node in model.source_graph.nodes for name in node.covers}
        for node in onnx.load(model.path, load_external_data=False).graph.node:
            if fused & {node.name, *node.output}:
                yield node.op_type


def _operator(file_op: str, formats: Sequence[str], is_wide: bool) -> Operator | None:
    op = file_op.removeprefix("QLinear").removesuffix("Integer")
    able = [format for format in formats if op in models.operators(format)]
    if is_wide and "tflite-int16" in able:
        return "tflite-int16", op
    return (able[0], op) if able else None


def _example(operator: Operator, node: Node, graph: Graph) -> list[Recipe]:
    """The layer's sizes, on a plane that is small enough to run quickly."""
    format, op = operator
    shape, result = (graph.tensors[names[0]].shape if names else () for names in (node.inputs, node.outputs))
    if not (1 <= len(shape) <= 4 and result):
        return []
    channels_last = format.startswith("tflite")
    sizes = dict(zip(axis_names(len(shape), channels_last), shape, strict=True))
    settings: dict[str, Any] = {
        "output channels": result[1 if len(result) == 4 and not channels_last else -1]
    }
    widest = max(sizes["channels"], settings["output channels"])
    plane = [name for name in ("height", "width") if name in sizes]
    while math.prod(sizes[name] for name in plane) > max(1, MOST_ELEMENTS // widest):
        longer = max(plane, key=sizes.__getitem__)
        sizes[longer] = (sizes[longer] + 1) // 2
    for name, key in (("stride", "strides"), ("dilation", "dilations"), ("kernel", "kernel")):
        if len(node.attrs.get(key, ())) == 2:
            settings[name] = tuple(node.attrs[key])
    if node.op == "conv" and node.arrays["weights"].ndim == 4:
        settings["kernel"] = node.arrays["weights"].shape[1:3]
        settings["depthwise"] = node.attrs.get("groups", 1) == sizes["channels"] > 1
    steps = [
        RecipeStep(step_op, 0, {name: Decision(value) for name, value in values.items()})
        for step_op, values in ((models.INPUT, {"rank": len(shape), **sizes}), (op, settings))
    ]
    return [Recipe(format, tuple(steps))]
