"""Operators that merge many values into one: pooling and reductions."""

from __future__ import annotations

import functools
import itertools
import math
from functools import cached_property

import numpy as np

from regression.core.result import Array
from regression.graph import Node
from regression.graph.numerics import divide_half_away
from regression.graph.ops.base import Operator, Rescaling, centered, scale, span, zero_point
from regression.graph.ops.windows import Geometry
from regression.graph.platforms import Platform


class _Pooling(Operator):
    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.node, self.output, self.attrs["kernel"])

    def accepts_channel_scales(self, axis: int) -> bool:
        return axis == self.geometry.channel_axis

    def channel_axis(self, input_axis: int | None) -> int | None:
        return input_axis

    def pooled(self, merge: np.ufunc, padded: Array) -> Array:
        windows = self.geometry.windows(padded)
        if self.geometry.rows * self.geometry.columns == 1:
            return np.asarray(merge.reduce(windows, axis=(3, 4)))
        taps = itertools.product(*map(range, self.geometry.kernel))
        return np.asarray(functools.reduce(merge, (windows[:, :, :, row, column] for row, column in taps)))


class MaxPool(_Pooling):
    """The largest value in each window."""

    keeps_parameters = True

    def _largest(self, values: Array, lowest: float) -> Array:
        padded = self.geometry.padded(self.geometry.images(values), values.dtype, lowest)
        return self.geometry.restored(self.pooled(np.maximum, padded))

    def real(self, *inputs: Array) -> Array:
        return self._largest(inputs[0], -np.inf)

    def lower(self, platform: Platform) -> Node:
        return self.changed({"clamp": self.clamp_codes()})

    def integer(self, *inputs: Array) -> Array:
        return np.asarray(self._largest(inputs[0], np.iinfo(self.input.dtype).min).clip(*self.attrs["clamp"]))


class AveragePool(_Pooling, Rescaling):
    """The mean of each window, with or without its padding."""

    def _sums(self, values: Array, dtype: type, offset: int = 0) -> Array:
        padded = self.geometry.padded(self.geometry.images(values), dtype, offset=offset)
        return self.geometry.restored(self.pooled(np.add, padded))

    @cached_property
    def _divisor(self) -> Array:
        """The divisors, shaped to broadcast against the output."""
        divisor = np.maximum(self.arrays["divisor"].astype(np.int64), 1)  # A window may hold only padding.
        if np.all(divisor == divisor.flat[0]):
            return np.asarray(divisor.flat[0])
        plane = divisor if len(self.output.shape) == 4 else divisor.ravel()
        return plane[..., None] if self.geometry.channels_last else plane

    def real(self, *inputs: Array) -> Array:
        return np.asarray(self._sums(inputs[0], np.float32) / self._divisor.astype(np.float32))

    def lower(self, platform: Platform) -> Node:
        return self.changed({"method": "divide" if self.attrs.get("tflite") else "rescale"})

    def reach(self) -> int:
        return span(self.input) * math.prod(self.geometry.kernel)

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio(scale(self.input)) / self._divisor)

    def integer(self, *inputs: Array) -> Array:
        if self.attrs["method"] == "rescale":
            return self.finish(self._sums(inputs[0], np.int64, zero_point(self.input)))
        means = divide_half_away(self._sums(inputs[0], np.int64), self._divisor)
        return np.asarray(means.clip(*self.attrs["clamp"]), self.output.dtype)


class _Reduction(Operator):
    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The reduced axes of stacked samples."""
        return tuple({1 + axis % len(self.input.shape) for axis in self.attrs["axes"]})


class ReduceExtreme(_Reduction):
    """The largest or smallest value along any axes."""

    keeps_parameters = True

    def real(self, *inputs: Array) -> Array:
        choose = np.max if self.attrs["kind"] == "max" else np.min
        return self.shaped(choose(inputs[0], axis=self.axes))

    integer = real


class Reduce(_Reduction, Rescaling):
    """The sum, mean, maximum or minimum along any axes."""

    @property
    def _count(self) -> int:
        return self.input.size // self.output.size

    @property
    def _divisor(self) -> int:
        return self._count if self.attrs["kind"] == "mean" else 1

    def real(self, *inputs: Array) -> Array:
        sums = inputs[0].sum(axis=self.axes, dtype=np.float64)
        return self.shaped((sums / self._divisor).astype(np.float32))

    def reach(self) -> int:
        return span(self.input) * self._count

    def multipliers(self) -> dict[str, Array]:
        factor = self.ratio(scale(self.input))
        if not self.attrs.get("tflite") or self.attrs["rounding"] == "float32" or self.reach() > 2**31:
            return self.pair(factor / self._divisor)
        # TFLite divides the finished multiplier by the count, and does not normalise it again.
        multiplier, shift = (int(each) for each in self.pair(factor).values())
        gained = min(self._divisor.bit_length() - 1, 31 + shift)
        multiplier = (multiplier << gained) // self._divisor
        return {"multiplier": np.array(multiplier, np.int32), "shift": np.array(shift - gained, np.int32)}

    def integer(self, *inputs: Array) -> Array:
        return self.finish(self.shaped(centered(inputs[0], self.input).sum(axis=self.axes)))
