"""Operators that TFLite Micro computes from a fixed-point reciprocal or reciprocal square root."""

from __future__ import annotations

import numpy as np

from regression.core.result import Array
from regression.graph import Node
from regression.graph.numerics import split_factor, wrap
from regression.graph.ops import gemmlowp
from regression.graph.ops.base import Operator, centered, scale, zero_point
from regression.graph.platforms import Platform

# Rsqrt holds its root in Q20, and an L2 normalisation writes Q7.
_ROOT_BITS, _UNIT_BITS = 20, 7


def _times(values: Array, multiplier: Array, shift: Array) -> Array:
    """The `double` rescaling, for a shift that depends on the data."""
    product = gemmlowp.multiply(values << np.maximum(shift, 0), multiplier)
    return gemmlowp.shift_down(product, np.maximum(-shift, 0))


class L2Normalize(Operator):
    """Each row of the last axis divided by its length."""

    def real(self, *inputs: Array) -> Array:
        lengths = np.linalg.norm(inputs[0], axis=-1, keepdims=True)
        return self.shaped(inputs[0] / np.maximum(lengths, 1e-6))

    def integer(self, *inputs: Array) -> Array:
        values = centered(inputs[0], self.input)
        multiplier, shift = gemmlowp.inverse_root(np.square(values).sum(axis=-1, keepdims=True))
        return self.shaped(_times(values, multiplier, shift + _UNIT_BITS).clip(-128, 127).astype(np.int8))


class Rsqrt(Operator):
    """The reciprocal square root of a 16-bit tensor."""

    def real(self, *inputs: Array) -> Array:
        with np.errstate(divide="ignore"):
            return self.shaped(1 / np.sqrt(np.maximum(inputs[0], 0)))

    def lower(self, platform: Platform) -> Node:
        multiplier, shift = split_factor(1 / (np.sqrt(scale(self.input)) * scale(self.output)))
        return self.changed(multiplier=multiplier, shift=np.asarray(shift - _ROOT_BITS))

    def integer(self, *inputs: Array) -> Array:
        values, limits = centered(inputs[0], self.input), np.iinfo(self.output.dtype)
        multiplier, shift = gemmlowp.inverse_root(values)
        roots = _times(np.ones_like(values), multiplier, shift + _ROOT_BITS)
        codes = _times(roots, self.arrays["multiplier"], self.arrays["shift"].astype(np.int64))
        codes = np.where(values > 0, codes + zero_point(self.output), limits.max)
        return self.shaped(codes.clip(limits.min, limits.max).astype(self.output.dtype))


class Div(Operator):
    """The quotient of two 8-bit tensors."""

    def real(self, *inputs: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.nan_to_num(np.divide(*self.aligned(*inputs))))

    def lower(self, platform: Platform) -> Node:
        above, below, step = map(scale, (*self.inputs, self.output))
        multiplier, shift = split_factor(above / (below * step))
        return self.changed({"clamp": self.clamp_codes()}, multiplier=multiplier, shift=shift)

    def integer(self, *inputs: Array) -> Array:
        above, below = self.centered(*inputs)
        above, below = np.where(below < 0, -above, above), np.abs(below)
        length = gemmlowp.bit_length(below)
        reciprocal = gemmlowp.one_over_one_plus((below << (32 - length)) - (1 << 31))
        headroom = 31 - gemmlowp.bit_length(np.where(above < 0, ~above, above))
        quotient = gemmlowp.multiply(
            gemmlowp.multiply(above << headroom, reciprocal), self.arrays["multiplier"]
        )
        bits = headroom + length - 1 - self.arrays["shift"]
        # C leaves a shift by 32 or more undefined. This is what TFLite Micro then computes on x86.
        undefined = (quotient >> (bits % 32)) + (quotient >= 0)
        steps = np.where(bits < 32, gemmlowp.shift_down(quotient, bits.clip(0, 31)), undefined)
        codes = wrap(steps + zero_point(self.output), 32).clip(*self.attrs["clamp"])
        return np.asarray(codes, self.output.dtype)
