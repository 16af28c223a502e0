"""Operators whose outputs each depend on one element of every input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from regression.toolchains.builtin.codegen.kernels.kernel import Kernel
from regression.toolchains.builtin.codegen.kernels.loops import Expr, View, cast, integer_type, select
from regression.toolchains.builtin.codegen.kernels.rescale import Finishing, Rescale, finisher, rescaler


def _magnitude(kernel: Kernel, name: str) -> int:
    return int(np.abs(kernel.arrays[name], dtype=np.int64).max())


def add(kernel: Kernel) -> None:
    """`add` and `sub`."""
    (a, b), output = kernel.inputs, kernel.output_like_inputs()
    unit = 1 << kernel.attrs["left_shift"]
    dtype = integer_type(max(a.limit, b.limit) * unit)
    scale_a, scale_b = rescaler(kernel, a.limit * unit, "_a"), rescaler(kernel, b.limit * unit, "_b")
    finish = finisher(kernel, min(scale_a.limit + scale_b.limit, 1 << 31))
    with kernel.unless_helium("add_bytes", _add_for_helium(kernel, output, (scale_a, scale_b), finish)):
        for at in kernel.each(output, a, b):
            left, right = scale_a(a.centred(at, dtype) * unit, at), scale_b(b.centred(at, dtype) * unit, at)
            output[at] = finish(left + right if kernel.node.op == "add" else left - right, at)


def _add_for_helium(
    kernel: Kernel, output: View, scales: Sequence[Rescale], finish: Finishing
) -> list[Expr] | None:
    """Signed bytes that lie alike, with one multiplier for each tensor."""
    pairs = (*(each.narrow for each in scales), finish.narrow)
    factors = [[each.source for each in pair or ()] for pair in pairs]
    alike = all(each.dtype == np.int8 and each.layout == output.layout for each in kernel.inputs)
    if not alike or not all(pair and all(isinstance(each, int) for each in pair) for pair in factors):
        return None
    terms = [
        each
        for view, pair in zip(kernel.inputs, factors, strict=False)
        for each in (view.pointer(), view.zero_point, *pair)
    ]
    flags = int(kernel.node.op == "sub"), int(kernel.attrs["rounding"] == "double")
    size, unit = output.layout.size, 1 << kernel.attrs["left_shift"]
    return [output.pointer(), size, unit, *flags, *terms, *factors[2], *finish.limits]


def squared_difference(kernel: Kernel) -> None:
    (a, b), output = kernel.inputs, kernel.output_like_inputs()
    unit = 1 << kernel.attrs["left_shift"]
    scale_a, scale_b = rescaler(kernel, a.limit * unit, "_a"), rescaler(kernel, b.limit * unit, "_b")
    limit = (scale_a.limit + scale_b.limit) ** 2
    dtype, finish = integer_type(limit), finisher(kernel, limit)
    for at in kernel.each(output, a, b):
        difference = scale_a(a.centred(at) * unit, at) - scale_b(b.centred(at) * unit, at)
        difference = kernel.let("difference", cast(dtype, difference))
        output[at] = finish(difference * difference, at)


def mul(kernel: Kernel) -> None:
    (a, b), output = kernel.inputs, kernel.output_like_inputs()
    dtype, finish = integer_type(a.limit * b.limit), finisher(kernel, a.limit * b.limit)
    for at in kernel.each(output, a, b):
        output[at] = finish(a.centred(at, dtype) * b.centred(at, dtype), at)


def extreme(kernel: Kernel) -> None:
    """`maximum` and `minimum`."""
    (a, b), output = kernel.inputs, kernel.output_like_inputs()
    choose = tirx.max if kernel.node.op == "maximum" else tirx.min
    for at in kernel.each(output, a, b):
        output[at] = choose(a[at], b[at])


def affine(kernel: Kernel) -> None:
    (x,), output = kernel.inputs, kernel.output_like_inputs()
    limit = x.limit * _magnitude(kernel, "weights") + _magnitude(kernel, "bias")
    dtype, finish = integer_type(max(limit, x.limit)), finisher(kernel, limit)
    weights, bias = (kernel.operand(name, kernel.arrays[name]) for name in ("weights", "bias"))
    for at in kernel.each(output, x):
        output[at] = finish(x.centred(at, dtype) * weights.at(at, dtype) + bias.at(at, dtype), at)


def prelu(kernel: Kernel) -> None:
    (x,), output = kernel.inputs, kernel.output_like_inputs()
    limit = x.limit * max(_magnitude(kernel, "alpha"), 1)
    dtype, alpha = integer_type(limit), kernel.operand("alpha", kernel.arrays["alpha"])
    positive, negative = finisher(kernel, x.limit), Finishing(kernel, rescaler(kernel, limit, "_negative"))
    for at in kernel.each(output, x):
        value = kernel.let("value", x.centred(at, dtype))
        codes = positive(value, at), negative(value * alpha.at(at, dtype), at)
        output[at] = select(value >= 0, *(cast("int32", code) for code in codes))


def requantize(kernel: Kernel) -> None:
    (x,), output = kernel.inputs, kernel.output_like_inputs()
    finish = finisher(kernel, x.limit)
    for at in kernel.each(output, x):
        output[at] = finish(x.centred(at), at)


def table(kernel: Kernel) -> None:
    (x,), output = kernel.inputs, kernel.output_like_inputs()
    entries, bits = kernel.constant("table", kernel.arrays["table"]), kernel.attrs["step_bits"]
    dtype = integer_type((2 * _magnitude(kernel, "table") + 1) << bits)
    for at in kernel.each(output, x):
        position = kernel.let("position", cast("int32", x[at]) - int(np.iinfo(x.dtype).min))
        below = kernel.let("below", cast(dtype, entries[position >> bits]))
        if bits:
            rise = (cast(dtype, entries[(position >> bits) + 1]) - below) * (position & ((1 << bits) - 1))
            below += (rise + (1 << (bits - 1))) >> bits
        output[at] = below
