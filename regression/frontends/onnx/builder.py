"""What an operator's mapping works with: the file's values on one side, the draft on the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regression.core.ir import Node, Tensor
from regression.core.result import Array, Quantization
from regression.frontends.description import NoKernelError
from regression.frontends.onnx import codes, nodes
from regression.frontends.onnx.draft import Draft
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.trace import TracedModel


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoKernelError(reason)


@dataclass(frozen=True)
class Coded:
    """A quantised constant: `steps` are its codes less their zero point, and `scale` has their shape."""

    steps: Array
    scale: Array
    per_tensor: Quantization | None = None

    @classmethod
    def of(cls, values: Array, scale: Array, zero_point: Array | None, axis: int) -> Coded:
        def spread(parameter: Array) -> Array:
            view = [-1 if each == axis % values.ndim else 1 for each in range(values.ndim)]
            return np.broadcast_to(parameter.reshape(view if parameter.size > 1 else ()), values.shape)

        zero = np.zeros((), np.int64) if zero_point is None else zero_point.astype(np.int64)
        single = scale.size == zero.size == 1 and values.dtype.name in codes.CODE_TYPES and scale.item() > 0
        per_tensor = Quantization(scale, zero, dtype=values.dtype) if single else None
        return cls(values.astype(np.int64) - spread(zero), spread(scale.astype(np.float64)), per_tensor)

    @property
    def real(self) -> Array:
        return np.asarray(self.steps * self.scale, np.float32)


class Builder:
    def __init__(self, traced: TracedModel, parameters: Mapping[str, Quantization]) -> None:
        self.traced = traced
        self.file = traced.file
        self.parameters = parameters
        self.draft = Draft(tuple(self.file.inputs), tuple(self.file.outputs))
        self.aliases: dict[str, str] = {}
        self.approximate: set[str] = set()
        self._coded: dict[str, Coded] = {}
        self._tensor_names = nodes.defined(self.file.model.graph)
        self._node_names = {op.name for op in self.file.ops}
        for name in self.file.inputs:
            self.declare(name)

    def declare(self, name: str) -> str:
        """Give the draft the file's tensor of this name."""
        dtype, quantization = self.traced.dtype(name), None
        if dtype.kind == "f":
            dtype = np.dtype(np.float32)
        elif given := self.parameters.get(name):
            quantization = Quantization(given.scale, given.zero_point, dtype=dtype)
        internal = name not in self.file.original_names
        self.draft.tensors[name] = Tensor(
            name, self.traced.shape(name), dtype, quantization, internal=internal
        )
        return name

    def temporary(self, beside: str, shape: Sequence[int]) -> str:
        name = nodes.fresh(f"{beside}/real", self._tensor_names)
        self.draft.tensors[name] = Tensor(name, tuple(shape), np.dtype(np.float32), internal=True)
        return name

    def add_coded(self, beside: str, coded: Coded) -> str:
        name = nodes.fresh(f"{beside}/real", self._tensor_names)
        self._coded[name] = coded
        return name

    def add_node(self, node: Node) -> None:
        """A node is named after the file's, with a number from the second on."""
        name = nodes.fresh(node.name, self._node_names) if node.name in self.draft.origins else node.name
        self.draft.origins[name] = node.name
        self.draft.nodes.append(dataclasses.replace(node, name=name))

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._coded:
            return self._coded[name].steps.shape
        return self.draft.tensors[name].shape if name in self.draft.tensors else self.traced.shape(name)

    def constant(self, name: str) -> Array | None:
        return self._coded[name].real if name in self._coded else self.traced.constant(name)

    def coded(self, name: str) -> Coded | None:
        """The codes behind a constant that the file dequantises."""
        op = self.file.producers.get(name)
        if name in self._coded or op is None or not self.traced.is_constant(name):
            return self._coded.get(name)
        if op.type in codes.DEQUANTIZE:
            values, scale, zero_point = (self.constant(op.input_at(index)) for index in range(3))
            if values is None or scale is None:
                return None
            if op.attribute("block_size") or "int" not in values.dtype.name:
                return None
            return Coded.of(values, scale, zero_point, op.attribute("axis", 1))
        moves = (*codes.RESHAPES, "Identity", "Transpose")
        if op.type not in moves or not (source := self.coded(op.input_at(0))):
            return None
        order = op.attribute("perm") if op.type == "Transpose" else range(source.steps.ndim)
        steps, scale = (
            each.transpose(order).reshape(self.shape(name)) for each in (source.steps, source.scale)
        )
        return Coded(steps, scale, source.per_tensor)

    def operand(self, name: str) -> str:
        """The draft's tensor with this value. A constant gets one when it is first used as an operand."""
        name = self.aliases.get(name, name)
        if name not in self.draft.tensors:
            data, coded = self.constant(name), self.coded(name)
            if data is None or not np.isfinite(data).all():
                raise NoKernelError("a constant operand is not finite")
            quantization = coded.per_tensor if coded else None
            data = quantization.quantize(data[None])[0, ...] if quantization else data.astype(np.float32)
            internal = name not in self.file.original_names
            self.draft.tensors[name] = Tensor(name, data.shape, data.dtype, quantization, data, internal)
        return name


@dataclass(frozen=True)
class NodeSite:
    """One node being mapped. `file_op` differs from its type where it stands in for a quantised operator."""

    builder: Builder
    op: Op
    file_op: str

    @property
    def opset(self) -> int:
        return self.builder.file.opset

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.builder.shape(self.op.outputs[0])

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attribute(name, default)

    def shape(self, index: int = 0) -> tuple[int, ...]:
        return self.builder.shape(self.op.input_at(index))

    def is_constant(self, index: int) -> bool:
        return self.builder.constant(self.op.input_at(index)) is not None

    def constant(self, index: int) -> Array:
        value = self.builder.constant(self.op.input_at(index))
        if value is None:
            raise NoKernelError(f"input {index} is computed at run time")
        return value

    def optional(self, index: int, default: Any = None) -> Any:
        return self.constant(index) if self.op.input_at(index) else default

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A value that old opsets give as an attribute and new ones as an input."""
        value = self.optional(index)
        return self.attribute(name, default) if value is None else value.tolist()

    def emit(
        self,
        kind: str,
        /,
        inputs: Sequence[str] = (),
        output: str = "",
        arrays: Mapping[str, Array] | None = None,
        **attrs: Any,
    ) -> None:
        """Add a node, by default from the operator's first input to its first output."""
        finite = all(np.isfinite(each).all() for each in (arrays or {}).values())
        require(finite, "its constants are not finite")
        operands = tuple(self.builder.operand(name) for name in inputs or [self.op.input_at(0)])
        output = output or self.op.outputs[0]
        if output not in self.builder.draft.tensors:
            self.builder.declare(output)
        self.builder.add_node(
            Node(self.op.name, kind, operands, (output,), attrs, arrays or {}, self.file_op)
        )

    def alias(self) -> None:
        """The first output is the first input under another name, which only a graph output needs."""
        if self.op.outputs[0] in self.builder.file.outputs:
            self.emit("reshape")
        else:
            self.builder.aliases[self.op.outputs[0]] = self.builder.operand(self.op.input_at(0))
