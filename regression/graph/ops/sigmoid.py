"""TFLite Micro's 16-bit Logistic and Tanh, which read one table of the sigmoid. The LSTM uses them too."""

from __future__ import annotations

import math

import numpy as np

from regression.core.result import Array
from regression.graph import Node
from regression.graph.ops.base import Operator, scale
from regression.graph.platforms import Platform

_ENTRIES_PER_UNIT = 24
_LAST = 255
# An argument of 1 is 3 * 2^12, so that 2^9 is one entry of the table.
_ARGUMENT_BITS = 12


def sigmoid_table() -> Array:
    """`sigmoid(n / 24)` in Q16. Each entry is raised by half of what a chord from it would miss."""
    start, middle, end = (
        65536 / (1 + np.exp(-(np.arange(_LAST) + offset) / _ENTRIES_PER_UNIT)) for offset in (0, 0.5, 1)
    )
    return np.append(np.rint(start + (middle - (start + end) / 2) / 2), 65535).astype(np.uint16)


def _interpolated(table: Array, arguments: Array, bits: int, beyond: int) -> Array:
    """The table at `|argument| / 2^bits`, with `bits` more bits of fraction."""
    index, fraction = np.divmod(np.abs(arguments), 1 << bits)
    low, high = (table.take(each, mode="clip").astype(np.int64) for each in (index, index + 1))
    return np.where(index < _LAST, low * (1 << bits) + (high - low) * fraction, beyond)


def logistic(table: Array, arguments: Array) -> Array:
    """Q15 results, with ties away from one half."""
    upper = (_interpolated(table, arguments, 9, 32767 << 10) + 512) // 1024
    return np.asarray(np.where(arguments >= 0, upper, 32768 - upper))


def tanh(table: Array, arguments: Array) -> Array:
    """`2 * sigmoid(2x) - 1` in Q15, with ties away from zero."""
    upper = (_interpolated(table, arguments, 8, 65535 << 8) + 128) // 256 - 32768
    return np.asarray(np.where(arguments >= 0, upper, -upper))


def arguments_of(codes: Array, factor: int, bits: int) -> Array:
    return np.asarray((codes.astype(np.int64) * factor + (1 << bits) // 2) >> bits)


class Sigmoid(Operator):
    """The Logistic or Tanh of a 16-bit tensor."""

    def real(self, *inputs: Array) -> Array:
        values = inputs[0]
        return self.shaped(np.tanh(values) if self.attrs["kind"] == "tanh" else (1 + np.tanh(values / 2)) / 2)

    def lower(self, platform: Platform) -> Node:
        step = float(scale(self.input))
        doublings = math.log2(step) + _ARGUMENT_BITS
        # TFLite takes a scale that is nearly one of these powers of two to be that power.
        for power in (0, 1) if self.attrs["kind"] == "tanh" else (0,):
            if abs(doublings - power) < 1e-3:
                return self.changed({"factor": 3 << power, "bits": 0}, table=sigmoid_table())
        factor, bits = 3 * step * 2**_ARGUMENT_BITS, 0
        while 2 * factor <= 32767 and bits < 31:
            factor, bits = 2 * factor, bits + 1
        return self.changed({"factor": int(factor), "bits": bits}, table=sigmoid_table())

    def integer(self, *inputs: Array) -> Array:
        function = tanh if self.attrs["kind"] == "tanh" else logistic
        arguments = arguments_of(inputs[0], self.attrs["factor"], self.attrs["bits"])
        return self.shaped(function(self.arrays["table"], arguments).astype(self.output.dtype))
