"""Run a model once with every tensor exposed, to learn its shapes, types and constants.

ONNX Runtime does the evaluating, so shape arithmetic folds with the semantics of the file's own opset.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
import onnx

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.core.runtimes.onnx import OnnxSession
from regression.frontends import walks
from regression.frontends.description import Shapes
from regression.frontends.limits import check_tensors
from regression.frontends.onnx import branches, nodes
from regression.frontends.onnx.file import ModelFile
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.probes import run_probes

_RANDOM = ("Random", "Multinomial", "Bernoulli")  # how the names of such operators start
# The size of these results follows from the data, whatever the probes happen to give.
_SELECTIONS = {"NonZero": (0,), "Unique": (0,), "Compress": (1,), "NonMaxSuppression": (0, 1, 2, 3, 4)}
# Here it follows from the values of some operands, and is often the same for all of them.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "OneHot", "Split", "Upsample"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), (1,)),
    **{"Slice": (1, 2, 3, 4), "Resize": (1, 2, 3), "Range": (0, 1, 2), "ConstantOfShape": (0,)},
}
_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class TracedModel:
    """Sorts a model's values into constants, activations, and the rest.

    An activation is a numeric tensor of fixed shape that depends on the inputs. The rest (sequences,
    strings, tensors whose shape depends on data) can exist only inside a CPU node.
    """

    def __init__(self, file: ModelFile, shapes: Shapes) -> None:
        self.file = file
        self._inferred = _infer_shapes(file, shapes)
        check_tensors(file.path, self._inferred)
        exposed = file.with_outputs(dict.fromkeys([*file.producers, *file.outputs]))
        session = OnnxSession(exposed.SerializeToString(), file.path)
        self.probes = run_probes(file, shapes, session.run)
        self.activations = dict.fromkeys(file.inputs)
        self._constants = nodes.defined(file.model.graph) - {*file.inputs, *file.producers}
        self._varying: dict[str, Op] = {}
        for op in file.ops:
            self._classify(op)
        self.live_ops = walks.behind(file.ops, file.outputs, given=self._constants)
        """The nodes that the outputs need and that do not fold to constants."""
        self.readers = walks.readers(self.live_ops)

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def constant(self, name: str) -> Array | None:
        if name not in self._constants:
            return None
        return self.probes[0][name] if name in self.probes[0] else self.file.stored(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._value(name).shape

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._value(name).dtype

    def has_value(self, name: str) -> bool:
        return name in self.probes[0] or self.constant(name) is not None

    def _value(self, name: str) -> Array:
        value = self.probes[0][name] if name in self.probes[0] else self.constant(name)
        assert value is not None, name
        return value

    def _classify(self, op: Op) -> None:
        random = any(node.op_type.startswith(_RANDOM) for node in nodes.all_nodes([op.proto]))
        measures = op.type in ("Shape", "Size") and op.input_at(0) in self.activations
        if measures or (not random and self._constants.issuperset(op.inputs)):
            self._constants.update(op.outputs)
            return
        cause = self._cause_of_variation(op)
        for name in op.outputs:
            shapes = {probe[name].shape for probe in self.probes if name in probe}
            if len(shapes) > 1 or (cause and not self._settles(name, shapes, cause)):
                self._varying[name] = cause or op
                if name in self.file.outputs:
                    raise ModelError(_varying_output(self.file, name, cause or op))
            elif shapes:
                if math.prod(shapes.pop()):
                    self.activations[name] = None
                else:
                    self._constants.add(name)

    def _cause_of_variation(self, op: Op) -> Op | None:
        causes = [self._varying[name] for name in op.inputs if name in self._varying]
        operands = [op.input_at(index) for index in (_SELECTIONS | _SHAPE_OPERANDS).get(op.type, ())]
        if any(name and name not in self._constants for name in operands):
            causes.append(op)
        return min(causes, key=lambda cause: cause.type not in _SELECTIONS, default=None)

    def _settles(self, name: str, shapes: set[tuple[int, ...]], cause: Op) -> bool:
        """Whether a tensor downstream of a varying shape has a fixed one again."""
        if shapes == {self._inferred.get(name)}:
            return True
        declared = [dimensions(each) for each in self.file.model.graph.output if each.name == name]
        if declared and declared[0] is not None and None not in declared[0]:
            return shapes == {declared[0]}
        return bool(declared) and cause.type not in _SELECTIONS


def trace(file: ModelFile, shapes: Shapes) -> TracedModel:
    """The trace of the model, with as much as possible taken out of its If nodes."""
    traced = TracedModel(file, shapes)
    tried: set[tuple[str, str]] = set()
    while True:
        if decided := _decided_branches(traced):
            traced = TracedModel(branches.lifted(traced.file, decided, keep=False), shapes)
        elif mode := next((each for each in _mode_branches(traced) if each not in tried), None):
            tried.add(mode)
            # A branch that does not run on these shapes stays where it is, and fails as in the file.
            with contextlib.suppress(ModelError):
                traced = TracedModel(branches.lifted(traced.file, dict([mode]), keep=True), shapes)
        else:
            return traced


def _decided_branches(traced: TracedModel) -> dict[str, str]:
    conditions = {op.name: traced.constant(op.input_at(0)) for op in traced.live_ops if op.type == "If"}
    return {
        name: branches.BRANCHES[bool(each.item())] for name, each in conditions.items() if each is not None
    }


def _mode_branches(traced: TracedModel) -> list[tuple[str, str]]:
    """Branches with real work in them that a setting selects, such as a sample rate, and not the data.

    A test on the data may guard its branch from values that it cannot take, so that one is never hoisted.
    """
    real = {name for name in traced.file.inputs if traced.dtype(name).kind == "f"}
    on_data = walks.downstream(traced.live_ops, lambda op: not real.isdisjoint(op.inputs))
    from_data = real | {name for op in on_data for name in op.outputs}
    return [
        (op.name, branch)
        for op in traced.live_ops
        if op.type == "If" and op.input_at(0) not in from_data
        for branch in branches.BRANCHES
        if any(node.op_type in _HEAVY for node in nodes.all_nodes(op.attribute(branch).node))
    ]


def dimensions(value: onnx.ValueInfoProto) -> tuple[int | None, ...] | None:
    """The declared shape. Exporters write an unknown dimension as a name, as nothing, or as -1."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim)


def _infer_shapes(file: ModelFile, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The shapes that follow from the operators' definitions alone."""
    model = file.with_shapes(shapes, [])
    # What inference rejects, the runtime either runs or rejects with a better message.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    found = {each.name: dimensions(each) for each in (*model.graph.input, *model.graph.value_info)}
    return {
        name: tuple(size or 0 for size in shape)
        for name, shape in found.items()
        if shape is not None and None not in shape
    }


def _varying_output(file: ModelFile, name: str, cause: Op) -> str:
    return (
        f"The shape of output {name!r} of {file.path} depends on the data, from the {cause.type} node "
        f"{cause.name!r} on. A device needs fixed shapes. {file.advice_to_end_before([cause])}"
    )
