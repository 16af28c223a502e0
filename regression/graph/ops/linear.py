"""Sums of products: convolutions, dense layers and matrix products.

The integer reference multiplies in floating point, where BLAS is fast. That is exact, in any order of
summation, while no partial sum can pass the type's last exact integer, which the weights decide.
"""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from regression.core.errors import AccumulatorOverflowError
from regression.core.result import Array
from regression.graph import Node
from regression.graph.numerics import Rescaler, wrap
from regression.graph.ops import weights as constants
from regression.graph.ops.base import (
    Rescaling,
    centered,
    exact_float,
    parameters,
    scale,
    span,
    with_rank,
    zero_point,
)
from regression.graph.ops.windows import Geometry
from regression.graph.platforms import Platform

# A convolution copies its windows a band of rows at a time, to stay within the processor's cache.
_BAND_ELEMENTS = 1 << 18
# NumPy pays for each row that it broadcasts along, so per-channel arrays are repeated to about this length.
_ROW_ELEMENTS = 1024


class _Accumulating(Rescaling):
    @abstractmethod
    def sum_bound(self) -> int:
        """The largest magnitude of a complete sum with its bias."""

    def accumulator(self, platform: Platform) -> dict[str, Any]:
        narrow = platform.weight_bits <= 8 and all(tensor.dtype.itemsize == 1 for tensor in self.inputs)
        bits = platform.accumulator_bits or (32 if narrow else 48)
        return {"accumulator_bits": bits, "overflow": platform.overflow}

    def reach(self) -> int:
        return min(self.sum_bound() + 1, 1 << (self.attrs["accumulator_bits"] - 1))

    @cached_property
    def _may_overflow(self) -> bool:
        return bool(self.sum_bound() >> (self.attrs["accumulator_bits"] - 1))

    def accumulated(self, sums: Array, rescale: Rescaler) -> Array:
        """The codes for complete sums, by way of the platform's accumulator."""
        if not self._may_overflow:
            return self.to_codes(rescale(sums))
        sums = sums.astype(np.int64, copy=False)
        bits, overflow = self.attrs["accumulator_bits"], self.attrs["overflow"]
        held = (
            sums.clip(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)
            if overflow == "saturate"
            else wrap(sums, bits)
        )
        if overflow == "error":
            self._refuse_damage(sums, held, rescale)
        return self.to_codes(rescale(held))

    def _refuse_damage(self, sums: Array, held: Array, rescale: Rescaler) -> None:
        """Raise if wrapping changes a code. It does not in a dead channel, whose bias may be -2^31."""
        if np.array_equal(sums, held):
            return
        true_codes, wrapped_codes = (
            self.to_codes(np.rint(each * rescale.factor).clip(-(2**40), 2**40).astype(np.int64))
            for each in (sums, held)
        )
        if (damaged := sums[true_codes != wrapped_codes]).size:
            worst = int(damaged[np.argmax(np.abs(damaged))])
            bits, needed = self.attrs["accumulator_bits"], max(worst, ~worst).bit_length() + 1
            raise AccumulatorOverflowError(
                f"Node {self.node.name!r} overflows its {bits}-bit accumulator: a sum of {worst} needs "
                f"{needed} bits. If the chip has a wider one, or wraps or saturates, say so with "
                "`accumulator_bits` or `overflow` under [chips.NAME]."
            )


class _Weighted(_Accumulating):
    """A layer with constant weights `[output channels, ...]`."""

    @abstractmethod
    def arranged(self, weights: Array) -> Array:
        """The weights as `sums` takes them."""

    @abstractmethod
    def sums(self, values: Array, offset: int, weights: Array) -> Array:
        """Sums of `(values - offset) * weights` in the weights' type, with output channels last."""

    @abstractmethod
    def restored(self, values: Array) -> Array:
        """Results in the order of `sums`, as a stacked tensor."""

    @abstractmethod
    def output_axis(self) -> int: ...

    def channel_axis(self, input_axis: int | None) -> int | None:
        return self.output_axis()

    def input_scales(self) -> Array:
        """The input's scales, shaped to broadcast against the weights."""
        return scale(self.input)

    def _per_channel(self, values: Array) -> Array:
        return np.reshape(values, (-1,) + (1,) * (self.arrays["weights"].ndim - 1))

    def _real_weights(self) -> Array:
        scales = self._per_channel(self.arrays.get("weight_scale", np.ones(1)))
        return constants.real_values(self.arrays["weights"], scales)

    @cached_property
    def _real_constants(self) -> tuple[Array, Array]:
        bias = constants.real_bias(self.arrays)
        if (
            "bias" in self.arrays
            and constants.is_integer(self.arrays["bias"])
            and "bias_scale" not in self.arrays
        ):
            bias = bias * scale(self.input) * self.arrays["weight_scale"].ravel()
        return self.arranged(self._real_weights().astype(np.float32)), bias.astype(np.float32).ravel()

    def real(self, *inputs: Array) -> Array:
        weights, bias = self._real_constants
        return self.restored(self.sums(inputs[0], 0, weights) + bias)

    def lower(self, platform: Platform) -> Node:
        attrs = self.accumulator(platform)
        weights = self.arrays["weights"]
        input_scale = scale(self.input).max()
        if constants.is_integer(weights):
            weights, scales = constants.narrowest(weights), self.arrays["weight_scale"].astype(np.float64)
        else:
            # Scales that differ between input channels move into the weights.
            real = self._real_weights() * (self.input_scales() / input_scale)
            weights, scales = constants.quantize_weights(
                real,
                self._per_channel(np.abs(real).reshape(len(real), -1).max(axis=1)),
                platform.weight_bits,
                self._per_channel(constants.real_bias(self.arrays)) / input_scale,
                attrs["accumulator_bits"],
                self._per_channel(parameters(self.output).scale) / input_scale,
            )
            if platform.weight_rounding == "balanced":
                weights = constants.balanced(weights, real / scales, platform.weight_bits)
        bias = constants.integer_bias(self.arrays, input_scale * scales.ravel())
        bias = np.broadcast_to(bias.ravel(), len(weights)).copy()
        return self.changed(attrs, weights=weights, weight_scale=scales.ravel(), bias=bias)

    def multipliers(self) -> dict[str, Array]:
        trailing = len(self.output.shape) - 1 - self.output_axis()
        weight_scale = self.arrays["weight_scale"].reshape(-1, *(1,) * trailing)
        return self.pair(self.ratio(scale(self.input).max(), weight_scale))

    @cached_property
    def _product_bounds(self) -> Array:
        """For each channel, the largest magnitude of any partial sum of products."""
        weights = self.arrays["weights"].reshape(len(self.arrays["weights"]), -1)
        positive = np.maximum(weights, 0).sum(axis=1, dtype=np.int64)
        negative = positive - weights.sum(axis=1, dtype=np.int64)
        limits = np.iinfo(self.input.dtype)
        above, below = (
            max(limits.max - zero_point(self.input), 0),
            max(zero_point(self.input) - limits.min, 0),
        )
        bounds: Array = np.maximum(above * positive + below * negative, above * negative + below * positive)
        return bounds

    def sum_bound(self) -> int:
        return int((self._product_bounds + np.abs(self.arrays["bias"].astype(np.int64))).max())

    @cached_property
    def _integer_constants(self) -> tuple[Array, Array, Rescaler]:
        weights = self.arrays["weights"]
        channels = len(weights)
        pixels = self.output.size // channels
        repeats = max(n for n in range(1, max(_ROW_ELEMENTS // channels, 1) + 1) if pixels % n == 0)

        def row(values: Array) -> Array:
            return np.tile(np.broadcast_to(values.ravel(), channels), repeats)

        arranged = self.arranged(weights.astype(exact_float(self._product_bounds.max())))
        sum_type = np.int32 if self.sum_bound() < 2**31 else np.int64
        return arranged, row(self.arrays["bias"]).astype(sum_type), self.rescaler(arrange=row)

    def integer(self, *inputs: Array) -> Array:
        weights, bias, rescale = self._integer_constants
        sums = self.sums(inputs[0], zero_point(self.input), weights).astype(bias.dtype).reshape(-1, bias.size)
        sums += bias
        return self.restored(self.accumulated(sums, rescale))

    def macs(self) -> int:
        return self.output.size * math.prod(self.arrays["weights"].shape[1:])


class Dense(_Weighted):
    """A fully connected layer with constant weights."""

    def output_axis(self) -> int:
        return len(self.output.shape) - 1

    def arranged(self, weights: Array) -> Array:
        return weights.T

    def sums(self, values: Array, offset: int, weights: Array) -> Array:
        rows = np.subtract(values, offset, dtype=weights.dtype).reshape(-1, len(weights))
        sums: Array = rows @ weights
        return sums

    def restored(self, values: Array) -> Array:
        return values.reshape(-1, *self.output.shape)


class _Convolution(_Weighted):
    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.node, self.output, self.arrays["weights"].shape[1:3])

    @property
    def groups(self) -> int:
        return int(self.attrs.get("groups", 1))

    def output_axis(self) -> int:
        return self.geometry.channel_axis

    def accepts_channel_scales(self, axis: int) -> bool:
        return axis == self.output_axis() and not constants.is_integer(self.arrays["weights"])

    def input_scales(self) -> Array:
        outputs, _, _, depth = self.arrays["weights"].shape
        scales = np.broadcast_to(parameters(self.input).scale, self.groups * depth)
        return np.repeat(scales.reshape(self.groups, 1, 1, depth), outputs // self.groups, axis=0)

    def restored(self, values: Array) -> Array:
        return self.geometry.restored(values)


class Conv(_Convolution):
    """A 1-D or 2-D convolution: grouped, depthwise, strided, dilated, with any padding."""

    def rounding_key(self) -> str:
        return "depthwise_conv" if self.groups > 1 and self.arrays["weights"].shape[3] == 1 else "conv"

    @property
    def _one_to_one(self) -> bool:
        return self.groups == len(self.arrays["weights"]) > 1 and self.arrays["weights"].shape[3] == 1

    def arranged(self, weights: Array) -> Array:
        if self._one_to_one:
            return np.tile(weights[..., 0].transpose(1, 2, 0), self.geometry.columns)
        return weights.reshape(self.groups, len(weights) // self.groups, -1).transpose(0, 2, 1)

    def sums(self, values: Array, offset: int, weights: Array) -> Array:
        geometry = self.geometry
        windows = geometry.windows(geometry.padded(geometry.images(values), weights.dtype, offset=offset))
        multiply = _multiply_depthwise if self._one_to_one else self._multiply
        band = max(_BAND_ELEMENTS // windows[:, 0].size, 1)
        bands = [multiply(windows[:, row : row + band], weights) for row in range(0, geometry.rows, band)]
        return bands[0] if len(bands) == 1 else np.concatenate(bands, axis=1)

    def _multiply(self, windows: Array, weights: Array) -> Array:
        grouped = windows.reshape(*windows.shape[:5], self.groups, -1).transpose(5, 0, 1, 2, 3, 4, 6)
        sums: Array = grouped.reshape(self.groups, -1, weights.shape[1]) @ weights
        return sums.transpose(1, 0, 2).reshape(*windows.shape[:3], -1)


def _multiply_depthwise(windows: Array, weights: Array) -> Array:
    """Columns and channels become one long axis, which is what `einsum` needs to be fast."""
    rows = windows.transpose(0, 1, 3, 4, 2, 5).reshape(*windows.shape[:2], *weights.shape)
    sums: Array = np.einsum("nhijx,ijx->nhx", rows, weights)
    return sums.reshape(*windows.shape[:3], -1)


class ConvTranspose(_Convolution):
    """A 1-D or 2-D transposed convolution."""

    def arranged(self, weights: Array) -> Array:
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        return np.ascontiguousarray(grouped.transpose(2, 3, 0, 4, 1))

    def sums(self, values: Array, offset: int, weights: Array) -> Array:
        geometry = self.geometry
        images = np.subtract(geometry.images(values), offset, dtype=weights.dtype)
        pixels = images.reshape(-1, self.groups, weights.shape[3]).transpose(1, 0, 2)
        sums = np.zeros((len(images), geometry.rows, geometry.columns, geometry.channels), weights.dtype)
        for tap in itertools.product(*map(range, geometry.kernel)):
            products = (pixels @ weights[tap]).transpose(1, 0, 2).reshape(*images.shape[:3], -1)
            (rows, to_rows), (columns, to_columns) = (
                _landing(images.shape[1 + axis], sums.shape[1 + axis], geometry.strides[axis], first)
                for axis, first in enumerate(
                    np.multiply(tap, geometry.dilations) - (geometry.top, geometry.left)
                )
            )
            sums[:, to_rows, to_columns] += products[:, rows, columns]
        return sums

    def macs(self) -> int:
        outputs, rows, columns, _ = self.arrays["weights"].shape
        return int(self.input.size * rows * columns * outputs // self.groups)


def _landing(count: int, size: int, stride: int, first: int) -> tuple[slice, slice]:
    """The positions `i < count` for which `first + i * stride` lies in `range(size)`, and where they land."""
    start = max(-(first // stride), 0)
    stop = max(min((size - 1 - first) // stride + 1, count), start)
    return slice(start, stop), slice(first + start * stride, first + stop * stride, stride)


class MatMul(_Accumulating):
    """The matrix product of two activations."""

    def rounding_key(self) -> str:
        return "dense" if self.attrs.get("as_dense") else "matmul"

    def real(self, *inputs: Array) -> Array:
        rank = max(each.ndim for each in inputs) - 1
        return self.shaped(with_rank(inputs[0], rank) @ with_rank(inputs[1], rank))

    def lower(self, platform: Platform) -> Node:
        return self.changed(self.accumulator(platform))

    def sum_bound(self) -> int:
        return span(self.inputs[0]) * span(self.inputs[1]) * self.input.shape[-1]

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio(*map(scale, self.inputs)))

    def integer(self, *inputs: Array) -> Array:
        dtype = exact_float(self.sum_bound())
        sums = self.real(*(centered(*each, dtype) for each in zip(inputs, self.inputs, strict=True)))
        return self.accumulated(sums.astype(np.int64), self.rescale)

    def macs(self) -> int:
        return self.output.size * self.input.shape[-1]
