"""Rescaling, accumulator widths and the last step of a node, as docs/arithmetic.md defines them.

Every value comes with a limit on its magnitude, known when the code is made. The limit picks the narrowest
arithmetic that cannot overflow.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import tirx

from regression.core.result import Array
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel, Operand
from regression.toolchains.builtin.codegen.kernels.loops import Expr, Index, cast, clamp, integer_type, select
from regression.toolchains.builtin.codegen.plan import zero_point_of

Step = Callable[[Expr, Index], Expr]
"""From a value and the index of the output that it belongs to, to the next value."""

_PRODUCT_LIMIT = 1 << 62
# Past every code and every int32, and exact in float32.
_SATURATED = 1 << 40


def shift_right(kernel: Kernel, value: Expr, count: Expr, rule: str) -> Expr:
    """`value / 2^count` for `count >= 0`, rounded by one of the single rules."""
    dtype = value.ty.dtype
    count = cast(dtype, count)
    if rule == "truncate" or (isinstance(count, tirx.IntImm) and count.value == 0):
        return value >> count
    unit = cast(dtype, 1) << count
    if rule == "single_up":
        return (value + (unit >> 1)) >> count
    value = kernel.let("unrounded", value)
    sign = value >> (int(dtype.bits) - 1)
    if rule == "toward_zero":
        return (value + ((unit - 1) & sign)) >> count
    # Adding one less than half sends a tie down: for negative values, or for those with an even floor.
    down = sign if rule == "single_away" else ((value >> count) & 1) - 1
    return (value + ((unit + down) >> 1)) >> count


def high_product(a: Expr, b: Expr) -> Expr:
    """`a * b / 2^31` with ties up, in 64 bits."""
    return (cast("int64", a) * cast("int64", b) + (1 << 30)) >> 31


class Rescale:
    """`rescale(value)` for `|value| <= limit`. Its own `limit` bounds the result."""

    def __init__(self, kernel: Kernel, limit: int | Array, multiplier: Array, shift: Array) -> None:
        self._kernel, self._rule = kernel, str(kernel.attrs["rounding"])
        multiplier, shift = np.broadcast_arrays(np.asarray(multiplier, np.int64), np.asarray(shift, np.int64))
        factor = np.ldexp(multiplier.astype(np.float64), (shift - 31).astype(np.int32))
        largest = int(np.max(limit))
        # The margin covers the roundings, those of float32 included.
        self.limit = int(np.max(limit * factor) * (1 + 2.0**-20)) + 2
        self._dtype = integer_type(self.limit)
        self.narrow: tuple[Operand, Operand] | None = None
        """The multipliers and right shifts, where it is double rounding in 32 bits."""
        if np.all(factor == 1) and largest <= 1 << 24:
            self._step: Step = lambda value, _: value
        elif self._rule == "float32":
            self._step = self._in_float32(factor)
        elif self._rule.startswith("double") and largest < 1 << 31 and np.all((shift <= 0) | (factor == 0)):
            self._step = self._in_32_bits(limit, multiplier, shift) or self._in_64_bits(
                largest, multiplier, shift
            )
        else:
            self._step = self._in_64_bits(largest, multiplier, shift)

    def __call__(self, value: Expr, at: Index) -> Expr:
        return cast(self._dtype, self._step(value, at))

    def _in_float32(self, factor: Array) -> Step:
        scale = self._kernel.operand("scale", factor.astype(np.float32))
        bound = float(min(self.limit, _SATURATED))

        def step(value: Expr, at: Index) -> Expr:
            product = cast("float32", value) * scale.at(at, "float32")
            # The clamp also keeps a compiler from fusing the product with the addition that rounds it.
            return tirx.nearbyint(clamp(product, -bound, bound))

        return step

    @property
    def _second_rule(self) -> str:
        return "single_away" if self._rule == "double" else "single_up"

    def _in_32_bits(self, limit: int | Array, multiplier: Array, shift: Array) -> Step | None:
        """The common case: one widening multiplication, then 32-bit steps only."""
        high = np.asarray(limit, np.int64) * multiplier // (1 << 31) + 1
        count = np.clip(-shift, 0, 30)
        if np.any(high + (1 << count) >= 1 << 31):
            return None
        # What is below 2^30 rounds to zero when it is divided by 2^31.
        multipliers = self._kernel.operand(
            "multiplier", np.where(shift < -30, 0, multiplier).astype(np.int32)
        )
        counts = self._kernel.operand("shift", count.astype(np.uint8))
        doubles = np.max(limit) < 1 << 30
        self.narrow = multipliers, counts

        def step(value: Expr, at: Index) -> Expr:
            value, factor = cast("int32", value), multipliers.at(at, "int64")
            # Taking the upper word of twice the product is one instruction on Arm.
            first = (cast("int64", value * 2) * factor + cast("int64", 1 << 31)) >> 32
            first = cast("int32", first if doubles else high_product(value, factor))
            return shift_right(self._kernel, first, counts.at(at, "int32"), self._second_rule)

        return step

    def _in_64_bits(self, limit: int, multiplier: Array, shift: Array) -> Step:
        kernel, double = self._kernel, self._rule.startswith("double")
        count = 31 - (np.maximum(shift, 0) if double else shift)
        if limit * int(multiplier.max()) > _PRODUCT_LIMIT:
            # Wide values come with multipliers whose low 16 bits are zero, so those can go first.
            dropped = np.where(multiplier & 0xFFFF, 0, np.minimum(16, count))
            multiplier, count = multiplier >> dropped, count - dropped
        multipliers = kernel.operand("multiplier", multiplier.astype(np.int32))
        counts = kernel.operand("shift", count.astype(np.uint8))
        later = kernel.operand("second_shift", np.maximum(-shift, 0).astype(np.uint8)) if double else None
        # Only a factor so large that the result saturates anyway can still overflow.
        risky = limit * int(multiplier.max()) > _PRODUCT_LIMIT
        bounds = kernel.operand("bound", _PRODUCT_LIMIT // np.maximum(multiplier, 1)) if risky else None

        def step(value: Expr, at: Index) -> Expr:
            value = cast("int64", value)
            if bounds:
                value = clamp(value, -bounds.at(at, "int64"), bounds.at(at, "int64"))
            product = value * multipliers.at(at, "int64")
            first = shift_right(
                kernel, product, counts.at(at, "int64"), "single_up" if double else self._rule
            )
            return shift_right(kernel, first, later.at(at, "int64"), self._second_rule) if later else first

        return step


def rescaler(kernel: Kernel, limit: int | Array, suffix: str = "") -> Rescale:
    return Rescale(kernel, limit, kernel.arrays[f"multiplier{suffix}"], kernel.arrays[f"shift{suffix}"])


def clamped(kernel: Kernel, code: Expr) -> Expr:
    return clamp(code, *(int(each) for each in kernel.attrs["clamp"]))


class Finishing:
    """`finish(value, at)`: the output's code."""

    def __init__(self, kernel: Kernel, rescale: Rescale) -> None:
        self._kernel, self._rescale = kernel, rescale
        self._zero_point = zero_point_of(kernel.result)
        self._dtype = integer_type(rescale.limit + abs(self._zero_point))
        self.narrow = rescale.narrow if self._dtype == "int32" and kernel.result.dtype.itemsize == 1 else None
        self.limits = [self._zero_point, *(int(each) for each in kernel.attrs["clamp"])]

    def __call__(self, value: Expr, at: Index) -> Expr:
        code = cast(self._dtype, self._rescale(value, at)) + cast(self._dtype, self._zero_point)
        return clamped(self._kernel, code)


def finisher(kernel: Kernel, limit: int | Array) -> Finishing:
    return Finishing(kernel, rescaler(kernel, limit))


def accumulator_finisher(kernel: Kernel, limit: int | Array) -> Step:
    """`finish` of a complete sum, after it is fitted to the platform's accumulator."""
    bits = int(kernel.attrs["accumulator_bits"])
    half = 1 << (bits - 1)
    if int(np.max(limit)) < half:
        return finisher(kernel, limit)
    finish = finisher(kernel, np.minimum(limit, half))

    def step(total: Expr, at: Index) -> Expr:
        if kernel.attrs["overflow"] == "saturate":
            return finish(clamp(total, -half, half - 1), at)
        low = kernel.let("low", cast("int64", total) & cast("int64", 2 * half - 1))
        return finish(select(low < cast("int64", half), low, low - cast("int64", 2 * half)), at)

    return step
