"""What all operators share. A subclass gives one operator's real meaning, lowering and integer reference."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from regression.core.errors import BuildError
from regression.core.feeding import to_real
from regression.core.result import Array, Quantization
from regression.graph import Graph, Node, Tensor
from regression.graph.numerics import Rescaler, round_half_away, split_factor
from regression.graph.platforms import Platform


class Operator(ABC):
    """One device node, bound to its tensors. Arrays that go in and out have a leading axis of samples.

    A subclass's docstring describes it in docs/operators.md.
    """

    keeps_parameters: ClassVar[bool] = False
    """Whether the output holds the inputs' codes, so that all share one type, scale and zero point."""

    def __init__(self, node: Node, graph: Graph) -> None:
        self.node = node
        self.attrs = node.attrs
        self.arrays = node.arrays
        self.inputs = [graph.tensors[name] for name in node.inputs]
        self.input = self.inputs[0]
        self.output = graph.tensors[node.outputs[0]]

    @abstractmethod
    def real(self, *inputs: Array) -> Array:
        """A source node's float32 result, before its clamp."""

    @abstractmethod
    def integer(self, *inputs: Array) -> Array:
        """An integer node's codes."""

    def clamped_real(self, *inputs: Array) -> Array:
        """A source node's result, from real values or codes."""
        reals = (to_real(*each) for each in zip(inputs, self.inputs, strict=True))
        values = self.real(*(each.astype(np.float32, copy=False) for each in reals))
        clamp = self.attrs.get("clamp") or [None, None]
        return values if all(limit is None for limit in clamp) else values.clip(*clamp)

    def lower(self, platform: Platform) -> Node:
        """A source node as integers, less its multipliers. Its tensors must have their parameters."""
        return self.node

    def macs(self) -> int:
        """Multiply-accumulates per sample."""
        return 0

    def accepts_channel_scales(self, axis: int) -> bool:
        """Whether an input may have a scale for each index along `axis`."""
        return False

    def channel_axis(self, input_axis: int | None) -> int | None:
        """The axis along which the output may have scales, given that of the input."""
        return None

    def changed(self, attrs: dict[str, Any] | None = None, **arrays: Array) -> Node:
        """The node with these entries, and without `bias_scale`, which only a source node has."""
        kept = {key: array for key, array in self.arrays.items() if key != "bias_scale"}
        return dataclasses.replace(self.node, arrays=kept).changed(attrs, **arrays)

    def clamp_codes(self) -> list[int]:
        """A source node's real `clamp` in the output's codes."""
        limits = np.iinfo(self.output.dtype)
        quantization = parameters(self.output)
        to_nearest = round_half_away if self.attrs.get("tflite") else np.rint
        codes = []
        for real, unlimited in zip(
            self.attrs.get("clamp") or (None, None), (limits.min, limits.max), strict=True
        ):
            if real is None:
                codes.append(int(unlimited))
                continue
            with np.errstate(over="ignore"):
                steps = np.float32(real) / quantization.scale.astype(np.float32)
            steps = to_nearest(np.clip(steps, -(2.0**40), 2.0**40))
            each = np.unique(np.clip(steps + quantization.zero_point, limits.min, limits.max))
            if each.size > 1:
                raise BuildError(
                    f"Node {self.node.name!r} clips at {real}, which needs one scale for its output."
                )
            codes.append(int(each[0]))
        return codes

    def aligned(self, *inputs: Array) -> list[Array]:
        """Stacked values in the output's rank, so that they broadcast."""
        return [with_rank(each, len(self.output.shape)) for each in inputs]

    def centered(self, *inputs: Array) -> list[Array]:
        """Aligned codes less their zero points."""
        return [centered(*each) for each in zip(self.aligned(*inputs), self.inputs, strict=True)]

    def shaped(self, values: Array) -> Array:
        """Stacked values in the output's shape."""
        return values.reshape(len(values), *self.output.shape)


class Rescaling(Operator):
    """An operator that ends with `finish`: rescale, add the zero point, clamp."""

    @abstractmethod
    def multipliers(self) -> dict[str, Array]:
        """The multiplier and shift arrays of a lowered node, for its `rounding`."""

    def reach(self) -> int:
        """The largest magnitude that a lowered node rescales."""
        return span(self.input)

    def rounding_key(self) -> str:
        """The key for this node in a chip's `rounding` table."""
        return self.node.op

    def ratio(self, first: ArrayLike, second: ArrayLike = 1.0) -> Array:
        """`first * second / output scale`. Chips that rescale in float32 derive their factors in it too."""
        dtype = np.float32 if self.attrs["rounding"] == "float32" else np.float64
        with np.errstate(over="ignore", under="ignore"):
            quotient = np.asarray(first, dtype) * np.asarray(second, dtype) / scale(self.output).astype(dtype)
        return np.asarray(np.minimum(quotient, 2.0**31), np.float64)

    def pair(self, factor: Array, suffix: str = "") -> dict[str, Array]:
        if bits := self.attrs.get("factor_bits"):
            factor = np.ldexp(np.rint(np.ldexp(factor, bits)), -bits)
        by_float = self.attrs["rounding"] == "float32"
        wide = not by_float and (self.attrs.get("wide", False) or self.reach() > 2**31)
        multiplier, shift = split_factor(np.asarray(factor, np.float32) if by_float else factor, wide)
        return {f"multiplier{suffix}": multiplier, f"shift{suffix}": shift}

    def rescaler(self, suffix: str = "", arrange: Callable[[Array], Array] = np.asarray) -> Rescaler:
        """`arrange` lays out the multipliers for a kernel that works in another shape than the output's."""
        multiplier, shift = self.arrays[f"multiplier{suffix}"], self.arrays[f"shift{suffix}"]
        rounding = self.attrs["rounding"]
        # Where every negative result is clamped, the direction of its ties cannot show.
        if rounding == "double" and not suffix and self.attrs["clamp"][0] >= zero_point(self.output):
            rounding = "double_up"
        return Rescaler(arrange(multiplier), arrange(shift), rounding)

    @cached_property
    def rescale(self) -> Rescaler:
        return self.rescaler()

    def finish(self, values: Array) -> Array:
        return self.to_codes(self.rescale(values))

    def to_codes(self, rescaled: Array) -> Array:
        """Add the zero point and clamp. This overwrites `rescaled`."""
        low, high, zero = self._limits
        codes: Array = rescaled.clip(low, high, out=rescaled).astype(self.output.dtype)
        # The cast may wrap and this sum wraps back, at a fraction of the cost of adding in 64 bits.
        codes += zero
        return codes

    @cached_property
    def _limits(self) -> tuple[np.int64, np.int64, Array]:
        low, high = (np.int64(code - zero_point(self.output)) for code in self.attrs["clamp"])
        return low, high, np.array(zero_point(self.output)).astype(self.output.dtype)


def parameters(tensor: Tensor) -> Quantization:
    if tensor.quantization is None:
        raise BuildError(
            f"Tensor {tensor.name!r} ({tensor.dtype}) has no scale, so the device cannot use it."
        )
    return tensor.quantization


def scale(tensor: Tensor) -> Array:
    """The tensor's scales, shaped to broadcast against it."""
    return parameters(tensor).aligned(tensor.shape)[0]


def zero_point(tensor: Tensor) -> int:
    return int(parameters(tensor).zero_point.flat[0])


def span(tensor: Tensor) -> int:
    """The largest distance of a code from the zero point."""
    limits = np.iinfo(tensor.dtype)
    return max(int(limits.max) - zero_point(tensor), zero_point(tensor) - int(limits.min))


def centered(codes: Array, tensor: Tensor, dtype: Any = np.int64) -> Array:
    """Codes less their zero point."""
    values = codes.astype(dtype)
    values -= zero_point(tensor)
    return values


def with_rank(stacked: Array, rank: int) -> Array:
    """Samples with leading axes of 1 up to `rank`, so that the axis of samples stays out of broadcasting."""
    return stacked.reshape(len(stacked), *(1,) * (rank + 1 - stacked.ndim), *stacked.shape[1:])


def exact_float(bound: float) -> type[np.floating[Any]]:
    """The narrowest float type that holds every integer up to `bound`. BLAS has no integer products."""
    if bound > 2**53:
        raise BuildError(f"A sum of up to {bound:.3g} is beyond the 53 bits that the reference computes.")
    return np.float32 if bound <= 2**24 else np.float64
