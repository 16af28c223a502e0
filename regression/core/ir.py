"""Tensors, nodes and graphs.

One structure serves twice. A *source graph* comes from a frontend and has real-valued meaning; an *integer
graph* comes from the quantiser, with the same operators and geometry, and adds multipliers and tables.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from regression.core.result import Array, Quantization, TensorSpec

HOST_OPS = ("cpu", "quantize")


@dataclass(frozen=True, eq=False)
class Tensor:
    """One sample of a value, in the model file's shape and axis order.

    With `quantization` it holds codes of `dtype`. `data` makes it a constant. An `internal` tensor was made
    by a rewrite: the file has nothing of that name.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    data: Array | None = None
    internal: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.shape, self.dtype)


@dataclass(frozen=True, eq=False)
class Node:
    """One operator. `attrs` holds JSON values, `arrays` its weights, multipliers and tables.

    `name` is unique: the file's own where it has one, else the first output's. `file_op` is the operator
    type in the file, and `covers` names the file's other nodes that were fused into this one.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)
    file_op: str = ""
    covers: tuple[str, ...] = ()

    @property
    def on_host(self) -> bool:
        return self.op in HOST_OPS

    def changed(self, attrs: Mapping[str, Any] | None = None, **arrays: Array) -> Node:
        """A copy with these attributes and arrays in place of its own."""
        return replace(self, attrs={**self.attrs, **(attrs or {})}, arrays={**self.arrays, **arrays})


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order, over tensors that are each written once."""

    tensors: Mapping[str, Tensor]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        """The node that makes each tensor, in the order of execution."""
        return {name: node for node in self.nodes for name in node.outputs}

    @property
    def elements(self) -> int:
        """How many values a dump of one sample has."""
        return sum(tensor.size for tensor in self.tensors.values() if tensor.data is None)
