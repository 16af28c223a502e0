"""Writing a float ONNX file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from regression.campaigns.sweep.models.recipe import (
    MOST_ELEMENTS,
    MOST_WEIGHTS,
    Decision,
    Draw,
    Shape,
    noise,
    require,
)
from regression.core.result import Array

# Vendors' importers lag behind, so a file has the oldest of these that its operators allow.
_OPSET = 13
_LATER_OPSETS = {"HardSwish": 14, "Mish": 18, "Gelu": 20}
_RANGES = ((-1, 1), (0, 1), (-0.9, 0.9), (-4, 4), (-4, 4), (-8, 8), (-2, 7), (0.25, 4), (1, 6))


class OnnxValue(NamedTuple):
    """`bounds` are known for an input alone."""

    name: str
    shape: Shape
    bounds: tuple[float, float] = (-math.inf, math.inf)


class OnnxBuilder:
    """`draw` is that of the step being added."""

    suffix, channels_last, sample_count = ".onnx", False, 8
    draw: Draw

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[OnnxValue] = []
        self._results: list[OnnxValue] = []

    def first_input(self, ranks: Sequence[int]) -> OnnxValue:
        shape = self.draw.input_shape(ranks, self.channels_last)
        return self._input(shape, self.draw.values("range", *_RANGES))

    def is_activation(self, x: OnnxValue) -> bool:
        return True

    def choices_for(self, x: OnnxValue) -> dict[str, Decision]:
        return {}

    def _input(self, shape: Shape, bounds: tuple[float, float]) -> OnnxValue:
        require(math.prod(shape) <= MOST_ELEMENTS)
        self._inputs.append(OnnxValue(f"x{len(self._inputs)}", shape, bounds))
        return self._inputs[-1]

    def constant(self, values: Any, dtype: str = "float32") -> OnnxValue:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return OnnxValue(name, np.shape(values))

    def integers(self, values: Any) -> OnnxValue:
        return self.constant(values, "int64")

    def operand(self, shape: Shape) -> OnnxValue:
        """A further input of an operator."""
        if self.draw.pick("second operand", "input", "input", "constant") == "constant":
            return self.constant(self.draw.data.uniform(-2, 2, shape))
        return self._input(shape, (-2, 2))

    def weights(self, shape: Shape, channels: int) -> OnnxValue:
        """They keep the spread of the input."""
        require(math.prod(shape) <= MOST_WEIGHTS)
        return self.constant(
            self.draw.data.uniform(-1, 1, shape) * math.sqrt(3 * channels / math.prod(shape))
        )

    def bias(self, channels: int) -> list[OnnxValue]:
        wanted = self.draw.pick("bias", False, True, True, True)
        return [self.constant(self.draw.data.uniform(-1, 1, channels))] if wanted else []

    def operator(
        self, kind: str, inputs: Sequence[OnnxValue | None], *shapes: Any, **attributes: Any
    ) -> OnnxValue:
        """With an output of each shape. Returns the first."""
        first = len(self._results)
        for shape in shapes:
            require(min(shape) > 0 and math.prod(shape) <= MOST_ELEMENTS)
            self._results.append(OnnxValue(f"y{len(self._results)}", tuple(map(int, shape))))
        read = [each.name if each else "" for each in inputs]
        written = [each.name for each in self._results[first:]]
        self._nodes.append(helper.make_node(kind, read, written, f"{kind}_{len(self._nodes)}", **attributes))
        # From opset 18 these take their axes as an input, and here they have an attribute.
        kinds = {node.op_type for node in self._nodes}
        require(self._opset < 18 or kinds.isdisjoint({"ReduceMean", "ReduceMax", "ReduceMin"}))
        return self._results[first]

    def content(self) -> bytes:
        """Tensors that nothing reads are the outputs."""
        read = {name for node in self._nodes for name in node.input}
        inputs, outputs = (
            [helper.make_tensor_value_info(each.name, TensorProto.FLOAT, each.shape) for each in values]
            for values in (self._inputs, [each for each in self._results if each.name not in read])
        )
        graph = helper.make_graph(self._nodes, "sweep", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", self._opset)]
        version = helper.find_min_ir_version_for(opsets)
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=version).SerializeToString())

    @property
    def _opset(self) -> int:
        return max(_LATER_OPSETS.get(node.op_type, _OPSET) for node in self._nodes)

    def samples(self, seed: int, count: int) -> dict[str, Array]:
        data = np.random.default_rng(seed)
        return {
            x.name: np.interp(noise(data, x.shape, count), (-1, 1), x.bounds).astype(np.float32)
            for x in self._inputs
        }
