"""`lstm` and `svdf`, and the 16-bit `sigmoid` that an LSTM's gates are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from regression.core.result import Array
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel
from regression.toolchains.builtin.codegen.kernels.loops import Expr, View, cast, clamp, integer_type, select
from regression.toolchains.builtin.codegen.kernels.products import CHANNELS, DEPTH, packed_weights, round_up
from regression.toolchains.builtin.codegen.kernels.rescale import Rescale, finisher, rescaler
from regression.toolchains.builtin.codegen.plan import STATE

_CANDIDATE = 2
_INT32_LIMIT = 1 << 31


def _state(kernel: Kernel, name: str, shape: Sequence[int], dtype: Any, zero_point: int = 0) -> View:
    return replace(kernel.constant(STATE + name, np.full(shape, zero_point, dtype)), zero_point=zero_point)


def _fitted(kernel: Kernel, value: Expr, dtype: Any = np.int16) -> Expr:
    codes = np.iinfo(dtype)
    return kernel.let("fitted", cast("int32", clamp(value, codes.min, codes.max)))


def _curve(kernel: Kernel, table: View, argument: Expr, kind: str) -> Expr:
    """Logistic or Tanh in Q15, of an argument in units of 2^-12 / 3. Tanh reads the table twice as fast."""
    bits = 8 if kind == "tanh" else 9
    argument = kernel.let("argument", argument)
    size = kernel.let("size", tirx.max(argument, -argument))
    index = kernel.let("index", tirx.min(size >> bits, 254))
    below = kernel.let("below", cast("int32", table[index]))
    between = (below << bits) + (cast("int32", table[index + 1]) - below) * (size & ((1 << bits) - 1))
    value = kernel.let(
        "value", select(size < 255 << bits, between, 0xFFFF00 if kind == "tanh" else 0x1FFFC00)
    )
    if kind == "tanh":
        return kernel.let("tanh", select(argument < 0, 0x80007F - value, value - 0x7FFF80) >> 8)
    return kernel.let("logistic", select(argument < 0, 0x20001FF - value, value + 0x200) >> 10)


def _argument(kernel: Kernel, code: Expr) -> Expr:
    bits = int(kernel.attrs["bits"])
    return (cast("int32", code) * int(kernel.attrs["factor"]) + (1 << bits >> 1)) >> bits


def sigmoid(kernel: Kernel) -> None:
    (x,), output = kernel.inputs, kernel.output_like_inputs()
    table = kernel.constant("table", kernel.arrays["table"])
    for at in kernel.each(output, x):
        output[at] = _curve(kernel, table, _argument(kernel, x[at]), kernel.attrs["kind"])


def _largest_sum(weights: Array, source: View, bias: Array | int = 0) -> int:
    """The limit of any row's sum of products, with its bias."""
    sizes = np.abs(weights, dtype=np.int64).sum(axis=1)
    return int((sizes * source.limit + np.abs(bias, dtype=np.int64)).max())


class _Sums:
    """`bias + weights @ (row - zero point)` for one row of the source at a time, indexed by channel."""

    def __init__(self, kernel: Kernel, name: str, source: View, bias: Array | int = 0) -> None:
        self._kernel, self._source, self._depth = kernel, source, source.shape[-1]
        weights = kernel.arrays[f"{name}_weights"].reshape(-1, self._depth)
        self.limit, self._channels = _largest_sum(weights, source, bias), len(weights)
        self._dtype, sum_type = integer_type(self.limit), integer_type(_largest_sum(weights, source))
        self._in_bytes = source.dtype == np.int8 and sum_type == "int32"
        # The products are of the codes as they are, so the bias takes their zero point out.
        biases = bias - source.zero_point * weights.sum(axis=1, dtype=np.int64)
        self._bias = kernel.operand(f"{name}_bias", biases.astype(self._dtype))
        self._weights = kernel.constant(
            name, packed_weights(weights[None], True) if self._in_bytes else weights
        )
        pitch = round_up(self._depth, DEPTH)
        self._codes = kernel.scratch(f"{name}_codes", (pitch,), source.dtype)
        self._patches = kernel.scratch(f"{name}_patches", (pitch if self._in_bytes else 1,), "int16")
        self._sums = kernel.scratch(f"{name}_sums", (round_up(self._channels, CHANNELS),), sum_type)
        kernel.fill(self._codes, 0)

    def compute(self, *row: Expr) -> None:
        kernel, codes = self._kernel, self._codes
        for tap in kernel.loop(self._depth, "tap"):
            codes[tap] = self._source[(*row, tap)]
        if self._in_bytes:
            pointers = (each.pointer() for each in (self._sums, self._patches, codes, self._weights))
            kernel.helper("byte_products", *pointers, 1, self._channels, codes.shape[0])
            return
        group = math.gcd(self._channels, 4)  # These channels share each load of a code.
        for first in kernel.loop(self._channels // group, "channel"):
            totals = [kernel.variable("total", cast(self._sums.dtype, 0)) for _ in range(group)]
            for tap in kernel.loop(self._depth, "tap"):
                code = kernel.let("code", cast("int32", codes[tap]))
                for offset, total in enumerate(totals):
                    total[()] += code * cast("int32", self._weights[first * group + offset, tap])
            for offset, total in enumerate(totals):
                self._sums[first * group + offset] = total[()]

    def __getitem__(self, channel: Expr) -> Expr:
        return cast(self._dtype, self._sums[channel]) + self._bias.at((channel,), self._dtype)


def _gate_term(kernel: Kernel, name: str, sums: _Sums, gate: int, unit: Expr) -> Expr:
    """What one source, the input or the hidden state, adds to a gate."""
    multiplier, shift = kernel.arrays[f"multiplier_{name}"][gate], kernel.arrays[f"shift_{name}"][gate]
    total = sums[unit + gate * kernel.result.shape[2]]
    if kernel.result.dtype == np.int8:
        rescale = Rescale(kernel, min(sums.limit, _INT32_LIMIT), multiplier, shift)
        return _fitted(kernel, rescale(cast("int32", total), ()))
    count = 15 - int(shift)
    product = cast("int64", total) * (int(multiplier) >> 16)
    return _fitted(kernel, (product + cast("int64", 1 << (count - 1))) >> count)


def lstm(kernel: Kernel) -> None:
    (x,), output, attrs = kernel.inputs, kernel.output(), kernel.attrs
    order = 1 if attrs["time_major"] else -1
    (steps, batches), units = x.shape[:2][::order], output.shape[2]
    hidden = _state(kernel, "hidden", (batches, units), x.dtype, attrs["hidden_zero_point"])
    cell = _state(kernel, "cell", (batches, units), np.int16)
    table = kernel.constant("table", kernel.arrays["table"])
    driven, echoed = _Sums(kernel, "input", x, kernel.arrays["bias"].ravel()), _Sums(kernel, "hidden", hidden)
    forget, update, show = (rescaler(kernel, 1 << 30, each) for each in ("_forget", "_update", ""))

    def gate(number: int, unit: Expr) -> Expr:
        total = _gate_term(kernel, "input", driven, number, unit)
        total = _fitted(kernel, total + _gate_term(kernel, "hidden", echoed, number, unit))
        return _curve(kernel, table, total * 3, "tanh" if number == _CANDIDATE else "logistic")

    for batch, step in kernel.grid(batches, steps):
        row = (step, batch)[::order]
        driven.compute(*row)
        echoed.compute(batch)
        for unit in kernel.loop(units, "unit"):
            admitted, kept, candidate, shown = (gate(number, unit) for number in range(4))
            old = _fitted(kernel, forget(kept * cast("int32", cell[batch, unit]), ()))
            new = _fitted(kernel, update(admitted * candidate, ()))
            cell[batch, unit] = clamp(old + new, *attrs["cell_clamp"])
            result = show(_curve(kernel, table, _argument(kernel, cell[batch, unit]), "tanh") * shown, ())
            code = _fitted(kernel, cast("int64", result) + hidden.zero_point, x.dtype)
            hidden[batch, unit] = output[(*row, unit)] = code


def svdf(kernel: Kernel) -> None:
    (x,), output, weights = kernel.inputs, kernel.output(), kernel.arrays["time_weights"]
    (batches, units), (filters, memory) = output.shape, weights.shape
    times, bias = kernel.constant("times", weights), kernel.constant("bias", kernel.arrays["bias"])
    shape, rank = (batches, filters, memory), filters // units
    state = _state(kernel, "memory", shape, times.dtype, kernel.attrs["state_zero_point"])
    features = _Sums(kernel, "feature", x)
    limit = _largest_sum(weights.reshape(units, -1), state, kernel.arrays["bias"])
    to_state, finish = (
        rescaler(kernel, features.limit, "_feature"),
        finisher(kernel, min(limit, _INT32_LIMIT)),
    )
    for batch in kernel.loop(batches, "batch"):
        features.compute(batch)
        for unit in kernel.loop(units, "unit"):
            total = kernel.variable("total", cast(integer_type(limit), bias[unit]))
            for offset in kernel.loop(rank, "rank"):
                at = kernel.let("filter", unit * rank + offset)
                for age in kernel.loop(memory - 1, "age"):
                    state[batch, at, age] = state[batch, at, age + 1]
                newest = _fitted(kernel, to_state(features[at], ()), state.dtype)
                # The store drops the high bits, as TFLite Micro's does.
                state[batch, at, memory - 1] = newest + state.zero_point
                for age in kernel.loop(memory, "age"):
                    total[()] += state.centred((batch, at, age)) * cast("int32", times[at, age])
            output[batch, unit] = finish(cast("int32", total[()]), ())
