"""Softmax and LogSoftmax: TFLite Micro's kernels, and an integer division for every other format."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Context, Decimal

import numpy as np

from regression.core.result import Array
from regression.graph import Node
from regression.graph.numerics import rescale, round_half_away, split_factor
from regression.graph.ops import gemmlowp
from regression.graph.ops.base import Operator, Rescaling, scale, zero_point
from regression.graph.ops.table import look_up
from regression.graph.platforms import Platform

# gemmlowp holds differences in Q5.26 and the sum of their exponentials in Q12.19.
_DIFFERENCE_BITS, _SUM_BITS = 5, 12
# The 16-bit kernel's tables have an entry every 2^7 codes, and its exponents span -10 to 0.
_TABLE_BITS, _EXPONENT_SPAN = 7, 10


class Softmax(Rescaling):
    """Softmax along any axis."""

    def _rows(self, values: Array) -> Array:
        return values.reshape(len(values), *self.attrs["view"])

    @property
    def _step(self) -> float:
        """How much one input code adds to the exponent."""
        return float(scale(self.input) * self.attrs.get("beta", 1.0))

    def real(self, *inputs: Array) -> Array:
        rows = self._rows(inputs[0]) * np.float32(self.attrs.get("beta", 1.0))
        exponentials = np.exp(rows - rows.max(axis=2, keepdims=True))
        return self.shaped(exponentials / exponentials.sum(axis=2, keepdims=True))

    def lower(self, platform: Platform) -> Node:
        if self._suits_gemmlowp():
            return self.changed({"method": "gemmlowp"}, exponentials=_gemmlowp_tables(self._step)[1])
        if self.attrs.get("tflite") and self.input.dtype == np.int16:
            multiplier, shift = split_factor(self._step / (_EXPONENT_SPAN / 65535))
            return self.changed(
                {"method": "tables"},
                multiplier_input=multiplier,
                shift_input=shift,
                exponentials=_sampled(
                    lambda x: np.exp(x, dtype=np.float64).astype(np.float32), _EXPONENT_SPAN, 32767
                ),
                reciprocals=_sampled(lambda x: 1 / (1 + x), 1, -32768),
            )
        high, low = _exponentials(256 * self._step), _exponentials(self._step)
        return self.changed({"method": "divide"}, exp_high=high, exp_low=low)

    def _suits_gemmlowp(self) -> bool:
        # TFLite assumes the output's parameters, whatever the file says.
        standard_output = self.attrs.get("tflite") or (
            scale(self.output) == 1 / 256 and zero_point(self.output) == np.iinfo(self.output.dtype).min
        )
        return bool(
            standard_output
            and self.input.dtype.itemsize == 1
            and (self.output.dtype.itemsize == 1 or self.attrs.get("tflite"))
            and self.attrs["view"][1] < 1 << _SUM_BITS
            and self._step > 2.0 ** (_DIFFERENCE_BITS - 31)
        )

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio(2.0**-30)) if self.attrs["method"] == "divide" else {}

    def integer(self, *inputs: Array) -> Array:
        rows = self._rows(inputs[0]).astype(np.int64)
        differences = rows.max(axis=2, keepdims=True) - rows
        methods = {"divide": self._by_division, "gemmlowp": self._by_gemmlowp, "tables": self._by_tables}
        return self.shaped(methods[self.attrs["method"]](differences))

    def _by_division(self, differences: Array) -> Array:
        high = self.arrays["exp_high"].astype(np.int64)[differences >> 8]
        exponentials = (high * self.arrays["exp_low"][differences & 255] + (1 << 29)) >> 30
        reciprocal = (1 << 61) // exponentials.sum(axis=2, keepdims=True)
        return self.finish((exponentials * reciprocal) >> 31)

    def _by_gemmlowp(self, differences: Array) -> Array:
        exponentials = self.arrays["exponentials"].astype(np.int64)[differences]
        total = gemmlowp.shift_down(exponentials, _SUM_BITS).sum(axis=2, keepdims=True)
        leading_zeros = 32 - gemmlowp.bit_length(total)
        reciprocal = gemmlowp.one_over_one_plus((total << leading_zeros) - (1 << 31))
        shares = gemmlowp.multiply(reciprocal, exponentials)
        limits = np.iinfo(self.output.dtype)
        codes = gemmlowp.shift_down(shares, _SUM_BITS - leading_zeros + 31 - limits.bits)
        return np.asarray(np.clip(codes + limits.min, *self.attrs["clamp"]), self.output.dtype)

    def _by_tables(self, differences: Array) -> Array:
        def read(name: str, positions: Array) -> Array:
            return look_up(self.arrays[name], positions.clip(0, 65535), _TABLE_BITS).astype(np.int64)

        exponents = rescale(
            -differences, self.arrays["multiplier_input"], self.arrays["shift_input"], "double"
        )
        exponentials = read("exponentials", exponents + 65535)
        total = exponentials.sum(axis=2, keepdims=True)
        length = gemmlowp.bit_length(total)
        reciprocal = read("reciprocals", gemmlowp.shift_down(total << 17, length) - 65536)
        codes = gemmlowp.shift_down(exponentials * reciprocal, length - 1)
        return np.asarray(codes.clip(0, 32767), self.output.dtype)


class LogSoftmax(Operator):
    """The logarithm of Softmax along the last axis of an 8-bit tensor."""

    def real(self, *inputs: Array) -> Array:
        exponents = inputs[0] - inputs[0].max(axis=-1, keepdims=True)
        return self.shaped(exponents - np.log(np.exp(exponents).sum(axis=-1, keepdims=True)))

    def lower(self, platform: Platform) -> Node:
        exponents, exponentials = _gemmlowp_tables(float(scale(self.input)))
        return self.changed(exponents=exponents, exponentials=exponentials)

    def integer(self, *inputs: Array) -> Array:
        codes = inputs[0].astype(np.int64)
        differences = codes.max(axis=-1, keepdims=True) - codes
        exponentials = self.arrays["exponentials"].astype(np.int64)[differences]
        total = gemmlowp.shift_down(exponentials, _SUM_BITS).sum(axis=-1, keepdims=True)
        logarithms = self.arrays["exponents"][differences] - gemmlowp.logarithm(total)
        # The output has 4 bits of fraction, and 0 is its highest code.
        steps = gemmlowp.shift_down(logarithms, 31 - _DIFFERENCE_BITS - 4)
        return self.shaped((steps + 127).clip(-128, 127).astype(np.int8))


def _gemmlowp_tables(step: float) -> tuple[Array, Array]:
    """For each distance below the largest code, its exponent in Q5.26 and exponential in Q0.31."""
    fraction_bits = 31 - _DIFFERENCE_BITS
    multiplier, shift = split_factor(step * 2.0**fraction_bits)
    radius = ((2**_DIFFERENCE_BITS - 1) << fraction_bits) >> int(shift)
    differences = np.arange(256)
    exponents = rescale(-np.minimum(differences, radius), multiplier, shift, "double")
    exponentials = gemmlowp.exp_of_negative(exponents, _DIFFERENCE_BITS)
    inside = differences <= radius
    return np.where(inside, exponents, -(2**31)).astype(np.int32), (inside * exponentials).astype(np.int32)


def _sampled(function: Callable[[Array], Array], span: int, zero: int) -> Array:
    """513 values in Q15 over inputs that cover `span` and are 0 at the code `zero`.

    Each is moved by half of what a chord from it would miss. TFLite Micro works them out in float32.
    """
    single = np.float32
    low, high = (single(span) / single(65535) * single(code - zero) for code in (-32768, 32767))
    output_step = single(2) / single(65535)
    unit = single(65536) / (output_step * single(32767) - output_step * single(-32768))
    step = (high - low) / single(512)

    def at(inputs: Array) -> Array:
        return function(inputs) * unit

    starts = low + np.arange(513, dtype=single) * step
    entries = round_half_away(at(starts[:-1]))
    misses = round_half_away((at(starts[1:]) + entries) / 2) - round_half_away(at(starts[:-1] + step / 2))
    last = round_half_away(at(np.array([high])))
    return np.asarray(np.append(entries - round_half_away(misses / 2), last).clip(-32768, 32767), np.int16)


def _exponentials(step: float) -> Array:
    """`exp(-n * step)` in Q30 for 256 values of `n`. Decimal arithmetic is the same on every machine."""
    context = Context(prec=30)
    ratio, power, powers = context.exp(Decimal(-step)), Decimal(2**30), []
    for _ in range(256):
        powers.append(round(power))
        power = context.multiply(power, ratio)
    return np.array(powers, np.int32)
