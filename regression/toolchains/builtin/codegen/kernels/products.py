"""Sums of products, tiled: the schedule behind `conv`, `conv_transpose` and `dense`.

The inputs of up to four output pixels are gathered as rows, and each weight is then loaded once for all rows.
Signed bytes are gathered as they are, with their zero point folded into the bias. Other codes become 16-bit
values less their zero point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
from tvm import tirx

from regression.core.result import Array
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel
from regression.toolchains.builtin.codegen.kernels.layout import Layout
from regression.toolchains.builtin.codegen.kernels.loops import Expr, Index, View, cast, integer_type
from regression.toolchains.builtin.codegen.kernels.rescale import Finishing, accumulator_finisher

# The most that `tvmgen_op_products` takes at once.
_ROWS = 4
# It reads the weights in blocks of this many channels by this many taps.
CHANNELS, DEPTH = 8, 4


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def packed_weights(weights: Array, in_order: bool) -> Array:
    """`[groups, channels, depth]` as `tvmgen_op_products` reads them, or `tvmgen_op_byte_products`."""
    groups, channels, depth = weights.shape
    padded = np.pad(weights, [(0, 0), (0, -channels % CHANNELS), (0, -depth % DEPTH)])
    blocks = padded.reshape(groups, -1, CHANNELS, padded.shape[2] // DEPTH, 2, 2)
    return blocks.transpose(0, 1, 3, 2, *((4, 5) if in_order else (5, 4))).reshape(groups, -1)


def patch_type(source: View) -> str:
    """The type for codes less their zero point."""
    codes = np.iinfo(source.dtype)
    fits = codes.min - source.zero_point >= -(1 << 15) and codes.max - source.zero_point < 1 << 15
    return "int16" if fits else "int64"


def sum_limits(kernel: Kernel) -> Array:
    """Per output channel, the largest magnitude that a partial sum without its bias can have."""
    weights = kernel.arrays["weights"]
    sizes: Array = np.abs(weights.reshape(len(weights), -1), dtype=np.int32).sum(axis=1, dtype=np.int64)
    return sizes * kernel.inputs[0].limit


class BiasFinisher:
    """From the sum of products to the output's code. The sums may be of codes that are `offset` too high."""

    def __init__(self, kernel: Kernel, limits: Array, channel_axis: int, offset: int = 0) -> None:
        self._kernel, weights = kernel, kernel.arrays["weights"]
        along_channels = (-1,) + (1,) * (len(kernel.result.shape) - 1 - channel_axis)
        biases = kernel.arrays["bias"].astype(np.int64).reshape(along_channels)
        totals = limits.reshape(along_channels) + np.abs(biases)
        # The offset is at most the input's limit, so the totals bound these biases too.
        biases = biases - offset * weights.reshape(len(weights), -1).sum(1, np.int64).reshape(along_channels)
        self._bias = kernel.operand("bias", biases.astype(integer_type(int(np.abs(biases).max()))))
        self._finish, self._dtype = accumulator_finisher(kernel, totals), integer_type(int(totals.max()))

    def __call__(self, total: Expr, at: Index) -> Expr:
        return self._finish(cast(self._dtype, total) + self._bias.at(at, self._dtype), at)

    def for_helium(self, first_channel: Expr) -> list[Expr] | None:
        """The arguments of `TVMGEN_FINISH`, where 32-bit lanes can do it."""
        finish = self._finish
        if not isinstance(finish, Finishing) or finish.narrow is None or self._dtype != "int32":
            return None
        arguments, each = [], 0
        for bit, source in enumerate(operand.source for operand in (self._bias, *finish.narrow)):
            if isinstance(source, View):
                each |= 1 << bit
                arguments += [
                    source.through(Layout.dense((source.layout.size,))).pointer((first_channel,)),
                    0,
                ]
            else:  # The pointer is not read.
                arguments += [self._kernel.inputs[0].pointer(), source]
        zero_point, low, _ = finish.limits
        # Where every negative result is clamped, the direction of its ties cannot show.
        away = self._kernel.attrs["rounding"] == "double" and low < zero_point
        return [*arguments, each, int(away), *finish.limits]


class Products:
    """For each tile, the caller gathers or pads every row of `patches`, then calls `write`."""

    may_pair = True

    def __init__(self, kernel: Kernel, pixels: int, groups: int, channel_axis: int) -> None:
        self._kernel, self._pixels, self._channel_axis = kernel, pixels, channel_axis
        weights = kernel.arrays["weights"]
        weights = weights.reshape(groups, len(weights) // groups, -1)
        _, self._channels, self._depth = weights.shape
        limits = sum_limits(kernel)
        # Loading the weights costs about as much as one row does.
        self.rows = min(
            range(min(_ROWS, pixels), 0, -1), key=lambda rows: math.ceil(pixels / rows) * (rows + 1)
        )
        dtype, self._sum_type = patch_type(kernel.inputs[0]), integer_type(int(limits.max()))
        types = weights.dtype.name, dtype, self._sum_type
        self._paired = self.may_pair and types == ("int8", "int16", "int32")
        self._source = kernel.inputs[0]
        self._in_bytes = self._paired and self._source.dtype == np.int8
        packed = packed_weights(weights, self._in_bytes) if self._paired else weights
        self._weights = kernel.constant("weights", packed)
        offset = self._source.zero_point if self._in_bytes else 0
        self._finish = BiasFinisher(kernel, limits, channel_axis, offset)
        self.patches = kernel.scratch("patches", (self.rows, round_up(self._depth, DEPTH)), dtype)
        self._sums = kernel.scratch("sums", (self.rows, round_up(self._channels, CHANNELS)), self._sum_type)
        self._pitch, size = self.patches.shape[1], self.patches.layout.size
        # Codes wait in the upper half. Whatever lies past a row's depth there meets weights of zero.
        self._codes = self.patches.through(Layout.dense((size,))).pointer((size // 2,))
        if self._pitch > self._depth:
            kernel.fill(self.patches, 0)

    def gather(self, row: Expr, at: Expr, source: View, first: Index, count: int) -> None:
        """`count` values along the last axis of `source`, into a row from position `at` on."""
        if self._in_bytes:
            start, stride = source.pointer(first), source.layout.strides[-1]
            self._kernel.helper("gather", self._codes, row * self._pitch + at, start, count, stride)
            return
        for step in self._kernel.loop(count, "channel"):
            self.patches[row, at + step] = source.centred((*first[:-1], first[-1] + step))

    def pad(self, row: Expr, at: Expr, count: int) -> None:
        if self._in_bytes:
            self._kernel.helper("pad", self._codes, row * self._pitch + at, self._source.zero_point, count)
            return
        for step in self._kernel.loop(count, "channel"):
            self.patches[row, at + step] = 0

    def takes_in_place(self, rows: View) -> bool:
        """Whether these `[pixels, depth]` need no gathering: the helper reads them as whole words."""
        return self._in_bytes and rows.layout.is_row_major and self._depth == self._pitch

    def tiles(self) -> Iterator[Expr]:
        """The first pixel of each tile. The last tile overlaps the one before, so that it is whole."""
        for tile in self._kernel.loop(math.ceil(self._pixels / self.rows), "tile"):
            first = tile * self.rows
            if self._pixels % self.rows:
                first = tirx.min(first, self._pixels - self.rows)
            yield self._kernel.let("first", first)

    def write(
        self, group: Expr, pixel: Expr, output: View, at: Callable[[Expr, Expr], Index], codes: Expr = None
    ) -> None:
        """The tile from `pixel` on, at `at(pixel, channel)`. It reads the patches, or else `codes`."""
        kernel, first = self._kernel, group * self._channels
        sums, weights = self._sums.pointer(), self._weights.pointer((group, 0))
        sizes = self.rows, self._channels, self._pitch
        if self._in_bytes:
            given = self._codes if codes is None else codes
            kernel.helper("byte_products", sums, self.patches.pointer(), given, weights, *sizes)
        elif self._paired:
            kernel.helper("products", sums, self.patches.pointer(), weights, *sizes)
        else:
            self._multiply(group)
        arguments = None
        adjoining = output.layout.order[-1] == self._channel_axis or output.layout.size == 1
        if self._paired and adjoining and (finish := self._finish.for_helium(first)):
            pitch = output.shape[self._channel_axis]
            arguments = [output.pointer(at(pixel, first)), pitch, sums, self.rows, self._channels, *finish]
        with kernel.unless_helium("finish_rows", arguments):
            for channel in kernel.loop(self._channels, "channel"):
                for row in range(self.rows):
                    index = at(pixel + row, first + channel)
                    output[index] = self._finish(self._sums[row, channel], index)

    def _multiply(self, group: Expr) -> None:
        kernel, dtype = self._kernel, self._sum_type
        # A product of two 16-bit values fits 32 bits, whatever the sum needs.
        narrow = "int32" if self.patches.dtype == np.int16 else "int64"
        for channel in kernel.loop(self._channels, "channel"):
            totals = [kernel.variable("total", cast(dtype, 0)) for _ in range(self.rows)]
            for tap in kernel.loop(self._depth, "tap"):
                weight = kernel.let("weight", cast(narrow, self._weights[group, channel, tap]))
                for row, total in enumerate(totals):
                    total[()] += cast(narrow, self.patches[row, tap]) * weight
            for row, total in enumerate(totals):
                self._sums[row, channel] = total[()]
