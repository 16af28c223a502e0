"""Operators that give or take positions: ArgMax, ArgMin, Gather and embeddings."""

from __future__ import annotations

import math

import numpy as np

from regression.frontends.description import NoKernelError
from regression.frontends.tflite import movement
from regression.frontends.tflite.operation import Operation, Translator
from regression.graph import Tensor


def _around(tensor: Tensor, axis: int) -> list[int]:
    """The tensor's shape as what lies before an axis, the axis, and what lies after it."""
    axis = range(len(tensor.shape))[axis]
    return [math.prod(tensor.shape[:axis]), tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])]


def _arg_extreme(operation: Operation) -> None:
    x, output = operation.operand(0), operation.output
    has_one_scale = x.quantization and x.quantization.axis is None
    if x.dtype != np.int8 or not has_one_scale or output.dtype != np.int32:
        raise NoKernelError("TFLite Micro's integer kernel reads int8 and writes int32")
    view = _around(x, operation.constant(1).item())
    if not x.size or output.size * view[1] != x.size:
        raise NoKernelError("its output does not have the shape of its input less one axis")
    operation.micro_only = True
    operation.emit("arg_extreme", [x], kind=operation.kind.removeprefix("ARG_").lower(), view=view)


def _lookup(operation: Operation, table: int, indices: int, axis: int) -> None:
    (rows,), positions = operation.micro_values(table, types=["int8"]), operation.operand(indices)
    outer, _, inner = view = _around(rows, axis)
    if positions.dtype != np.int32 or operation.output.size != outer * positions.size * inner:
        raise NoKernelError("it does not read whole rows at int32 indices")
    operation.emit("lookup", [rows, positions], view=view)


def _gather(operation: Operation) -> None:
    options = operation.options("Gather")
    if operation.operand(1).data is not None:
        movement.move(operation)
    elif options.batchDims:
        raise NoKernelError("it has computed indices for each batch")
    else:
        _lookup(operation, 0, 1, options.axis)


TRANSLATORS: dict[str, Translator] = {
    "ARG_MAX": _arg_extreme,
    "ARG_MIN": _arg_extreme,
    "EMBEDDING_LOOKUP": lambda operation: _lookup(operation, 1, 0, 0),
    "GATHER": _gather,
}
