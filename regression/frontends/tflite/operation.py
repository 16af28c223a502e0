"""One operator of a file while it is translated into nodes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.core.runtimes.tflite import open_tflite
from regression.frontends.description import NoKernelError
from regression.frontends.tflite.file import TfliteFile, enum_name, integers
from regression.frontends.tflite.writing import schema
from regression.graph import Node, Tensor

_ACTIVATIONS: dict[str, list[float | None] | None] = {
    "NONE": None,
    "RELU": [0.0, None],
    "RELU6": [0.0, 6.0],
    "RELU_N1_TO_1": [-1.0, 1.0],
}
EIGHT_BITS = ("int8", "uint8")
SIGNED = ("int8", "int16")
QUANTIZED = (*EIGHT_BITS, "int16")


class Operation:
    """Translators read the file through this, and `emit` nodes. Operands go by their position."""

    def __init__(self, file: TfliteFile, operator: Any, quantized_file: bool) -> None:
        self.file, self.operator, self._quantized_file = file, operator, quantized_file
        self.kind = file.kind(operator)
        self.input_indices, self.output_indices = integers(operator.inputs), integers(operator.outputs)
        self.outputs = [file.tensor(index) for index in self.output_indices]
        self._numbers = itertools.count()
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.micro_only = False
        """Whether the nodes follow TFLite Micro alone, so that other runtimes' platforms use a CPU node."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def is_float(self) -> bool:
        return self.output.dtype.kind == "f"

    def options(self, table: str) -> Any:
        """The operator's options, or the schema's defaults."""
        return self.operator.builtinOptions or getattr(schema(), f"{table}OptionsT")()

    def has(self, position: int) -> bool:
        return position < len(self.input_indices) and self.input_indices[position] >= 0

    def operand(self, position: int) -> Tensor:
        if not self.has(position):
            raise NoKernelError(f"it has no input {position}")
        return self.file.tensor(self.input_indices[position])

    def constant(self, position: int) -> Array:
        tensor = self.operand(position)
        if tensor.data is None:
            raise NoKernelError(f"its input {tensor.name!r} is not a dense constant")
        return tensor.data

    def values(self, *positions: int, types: Sequence[str] = QUANTIZED, mixed: bool = False) -> list[Tensor]:
        """The operands that a kernel computes on. They and the outputs must be of `types`, or float."""
        operands = [self.operand(position) for position in positions]
        for tensor in (*operands, *self.outputs):
            if tensor.dtype == np.float32 and self._quantized_file:
                raise NoKernelError("the file leaves it in float")
            per_tensor = tensor.quantization is not None and tensor.quantization.axis is None
            usable = tensor.dtype == np.float32 or (per_tensor and tensor.dtype.name in types)
            if not usable or not tensor.size or (tensor.dtype != self.output.dtype and not mixed):
                raise NoKernelError(f"there is no bit-exact kernel for {tensor.dtype} {tensor.name!r}")
        return operands

    def micro_values(self, *positions: int, types: Sequence[str], mixed: bool = False) -> list[Tensor]:
        """`values` for a kernel that is `micro_only`. Our quantiser has no such kernel for a float file."""
        if any(self.operand(position).dtype.kind == "f" for position in positions):
            raise NoKernelError(f"there is no kernel for a float {self.kind}")
        self.micro_only = True
        return self.values(*positions, types=types, mixed=mixed)

    def clamp(self, options: Any) -> list[float | None] | None:
        name = enum_name("ActivationFunctionType", options.fusedActivationFunction)
        if name not in _ACTIVATIONS:
            raise NoKernelError(f"there is no kernel for a fused {name}")
        return _ACTIVATIONS[name]

    def temporary(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        name = f"{self.output.name}/operand{next(self._numbers)}"
        while name in self.file.names:
            name += "_"
        return dataclasses.replace(like, name=name, shape=tuple(shape), data=None, internal=True)

    def emit(
        self,
        op: str,
        inputs: Sequence[Tensor],
        arrays: Mapping[str, Array] | None = None,
        output: Tensor | None = None,
        **attrs: Any,
    ) -> None:
        """Add a node. Attributes and arrays named `litert_*` replace others where LiteRT is followed."""
        output = output or self.output
        if output.dtype == np.uint8:  # TFLite Micro has no uint8, so LiteRT defines it.
            attrs |= {key.removeprefix("litert_"): attrs[key] for key in attrs if key.startswith("litert_")}
        if output.dtype.kind != "f":
            attrs["tflite"] = True
        attrs = {key: value for key, value in attrs.items() if value is not None}
        names = tuple(tensor.name for tensor in inputs)
        self.nodes.append(Node(output.name, op, names, (output.name,), attrs, arrays or {}, self.kind))
        self.tensors.update({tensor.name: tensor for tensor in (*inputs, output)})

    def probe(self, position: int, values: Array, changes: Mapping[int, Mapping[str, Any]]) -> list[Array]:
        """What LiteRT's kernel makes of one input, with some fields of the tensors changed."""
        fed = [self.input_indices[position]]
        try:
            model = self.file.extract([self.operator], fed, self.output_indices, changes)
            return open_tflite(model).run([values])
        except (ModelError, RuntimeError, ValueError) as error:
            raise NoKernelError(f"its kernel is not defined for every input: {error}") from None


Translator = Callable[[Operation], object]
