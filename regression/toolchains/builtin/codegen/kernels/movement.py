"""Operators that move codes: `reshape`, `strided`, `take`, `concat` and `resize_linear`."""

from __future__ import annotations

import numpy as np

from regression.toolchains.builtin.codegen.kernels.kernel import Kernel
from regression.toolchains.builtin.codegen.kernels.layout import Layout
from regression.toolchains.builtin.codegen.kernels.loops import Expr, Index, View, cast, integer_type
from regression.toolchains.builtin.codegen.kernels.rescale import Finishing, Rescale, shift_right

_RESIZE_BITS = 10


def _output_as(kernel: Kernel, shape: tuple[int, ...], like: Layout) -> View:
    """The output under another shape, or in the order of `like` when the shape is its own."""
    if shape == kernel.result.shape:
        return kernel.output(like.order)
    return kernel.output().through(Layout.dense(shape))


def reshape(kernel: Kernel) -> None:
    (source,) = kernel.inputs
    if not kernel.alias(source.layout.reshaped(kernel.result.shape)):
        kernel.copy(kernel.output().through(Layout.dense(source.shape)), source)


def strided(kernel: Kernel) -> None:
    (source,) = kernel.inputs
    offset, shape, steps = kernel.attrs["offset"], tuple(kernel.attrs["view"]), tuple(kernel.attrs["steps"])
    layout = source.layout.strided(offset, shape, steps)
    if layout is None:
        source, layout = kernel.row_major(source), Layout(shape, steps, offset)
    elif kernel.alias(layout.reshaped(kernel.result.shape)):
        return
    kernel.copy(_output_as(kernel, shape, layout), source.through(layout))


def take(kernel: Kernel) -> None:
    source = kernel.reshaped(kernel.inputs[0], kernel.attrs["view"])
    tables = {
        axis: kernel.arrays[f"index_{axis}"].ravel().astype(np.int32)
        for axis in range(len(source.shape))
        if f"index_{axis}" in kernel.arrays
    }
    shape = tuple(len(tables[axis]) if axis in tables else size for axis, size in enumerate(source.shape))
    output = _output_as(kernel, shape, source.layout)
    indices = {axis: kernel.constant(f"index_{axis}", table) for axis, table in tables.items()}
    for at in kernel.positions(output.layout):
        index = tuple(indices[axis][each] if axis in indices else each for axis, each in enumerate(at))
        inside = [index[axis] >= 0 for axis, table in tables.items() if table.min() < 0]
        with kernel.when(*inside):
            output[at] = source[index]
        if inside:
            with kernel.otherwise():
                output[at] = kernel.attrs["fill"]


def concat(kernel: Kernel) -> None:
    output, axis = kernel.output_like_inputs(), kernel.attrs["axis"]
    strides, start = output.layout.strides, 0
    for source, multiplier, shift in zip(
        kernel.inputs, kernel.arrays["multiplier"].flat, kernel.arrays["shift"].flat, strict=True
    ):
        finish = Finishing(kernel, Rescale(kernel, source.limit, np.asarray(multiplier), np.asarray(shift)))
        part = output.through(Layout(source.shape, strides, start * strides[axis]))
        for at in kernel.each(part, source):
            part[at] = finish(source.centred(at), at)
        start += source.shape[axis]


def resize_linear(kernel: Kernel) -> None:
    (source,), output = kernel.inputs, kernel.output_like_inputs()
    dtype = integer_type((1 << 8 * source.dtype.itemsize) + 1 << 2 * _RESIZE_BITS)
    axes = [axis % len(source.shape) for axis in kernel.attrs["axes"]]
    tables = [
        [
            kernel.constant(f"{name}_{n}", kernel.arrays[f"{name}_{n}"].astype(np.int32))
            for name in ("low", "high", "weight")
        ]
        for n in range(len(axes))
    ]

    def blend(at: Index, n: int) -> Expr:
        if n == len(axes):
            return cast(dtype, source[at])
        axis = axes[n]
        low, high, weight = (table[at[axis]] for table in tables[n])
        first, second = (blend((*at[:axis], each, *at[axis + 1 :]), n + 1) for each in (low, high))
        return first * ((1 << _RESIZE_BITS) - weight) + second * weight

    for at in kernel.positions(output.layout):
        output[at] = shift_right(kernel, blend(at, 0), 2 * _RESIZE_BITS, "single_away")
