"""A node bound to its operands, ready to be computed in other ways."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.graph import Graph, Node, numerics, ops
from regression.graph.ops.base import centered, exact_float, span, zero_point
from regression.graph.ops.linear import Conv, ConvTranspose, Dense, MatMul

Layer = Conv | ConvTranspose | Dense


class Site:
    """A node with its operands. What variants share, above all the sums of products, is computed once."""

    def __init__(self, node: Node, graph: Graph, operands: Sequence[Array]) -> None:
        self.node, self.graph, self.operands = node, graph, operands

    @cached_property
    def outputs(self) -> list[Array]:
        return ops.run_integer(self.node, self.graph, self.operands)

    @cached_property
    def operator(self) -> Any:
        return ops.operator(self.node, self.graph)

    def products(self, offset: int) -> Array:
        """A layer's sums of `(code - offset) * weight`, in the output's shape."""
        layer, weights = self.operator, self.node.arrays["weights"]
        bound = int(np.abs(weights.reshape(len(weights), -1), dtype=np.int64).sum(axis=1).max())
        dtype = exact_float(bound * (span(layer.input) + abs(zero_point(layer.input))))
        sums = layer.sums(self.operands[0], offset, layer.arranged(weights.astype(dtype)))
        return np.ascontiguousarray(layer.restored(sums), np.int64)

    def per_channel(self, values: Array) -> Array:
        return values.reshape(-1, *(1,) * (len(self.operator.output.shape) - 1 - self.operator.output_axis()))

    @property
    def bias(self) -> Array | int:
        bias = self.node.arrays.get("bias")
        return 0 if bias is None else self.per_channel(bias.astype(np.int64))

    @cached_property
    def zero_terms(self) -> Array:
        """What the input's zero point adds to a layer's sums, in a kernel that multiplies raw codes."""
        weights = self.node.arrays["weights"]
        totals = weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int64)
        return zero_point(self.operator.input) * self.per_channel(totals)

    @cached_property
    def sums(self) -> Array:
        """The complete sums of a layer or matrix product, before any accumulator narrows them."""
        bound = self.operator
        if isinstance(bound, MatMul):
            terms = (centered(*each, np.float64) for each in zip(self.operands, bound.inputs, strict=True))
            return bound.real(*terms).astype(np.int64)
        return self.products(zero_point(bound.input)) + self.bias

    @cached_property
    def peak(self) -> int:
        """Its bit length, and one more for the sign, is what the widest sum needs."""
        return max(int(self.sums.max()), ~int(self.sums.min()))

    def finish(self, sums: Array, node: Node | None = None) -> Array:
        bound: Any = self.operator if node is None else ops.operator(node, self.graph)
        return np.asarray(bound.finish(held(sums, bound.attrs["accumulator_bits"], bound.attrs["overflow"])))

    def run(self, node: Node) -> Array:
        """A node that differs from this one only after the sums."""
        if isinstance(self.operator, Layer | MatMul):
            return self.finish(self.sums, node)
        return ops.run_integer(node, self.graph, self.operands)[0]


NodeKernel = Callable[[Site], Array]


def held(sums: Array, bits: int, overflow: str) -> Array:
    """What an accumulator keeps of complete sums. One that may not overflow is taken to keep them whole."""
    if overflow == "saturate":
        return np.asarray(sums.clip(-(1 << (bits - 1)), (1 << (bits - 1)) - 1))
    return numerics.wrap(sums, bits) if overflow == "wrap" else sums
