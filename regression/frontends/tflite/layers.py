"""Convolutions, dense layers, pooling, reductions and Softmax."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.frontends.description import NoKernelError
from regression.frontends.tflite import movement
from regression.frontends.tflite.file import enum_name
from regression.frontends.tflite.operation import EIGHT_BITS, SIGNED, Operation, Translator
from regression.graph import Tensor
from regression.graph.ops.base import scale

_REDUCTIONS = {"MEAN": "mean", "SUM": "sum", "REDUCE_MAX": "max", "REDUCE_MIN": "min"}
_BLEND_ONE = 1024
_WIDE_SUMS = {"wide": True, "rounding": "single_up"}  # how TFLite rescales a sum of 64 bits


def _geometry(options: Any, large: Tensor, small: Tensor, kernel: Sequence[int]) -> dict[str, Any]:
    """Attributes for windows that slide over `large`, one for each position of `small`."""
    if len(large.shape) != 4 or len(small.shape) != 4:
        raise NoKernelError("its tensors are not images")
    strides = [options.strideH, options.strideW]
    dilations = [getattr(options, f"dilation{axis}Factor", 1) for axis in "HW"]
    if min(*strides, *dilations, *kernel) < 1:
        raise NoKernelError("a stride, dilation or kernel size is not positive")
    totals = [0, 0]
    if enum_name("Padding", options.padding) == "SAME":
        for n in (0, 1):
            reach = (small.shape[n + 1] - 1) * strides[n] + (kernel[n] - 1) * dilations[n] + 1
            totals[n] = max(reach - large.shape[n + 1], 0)
    pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return {"channels_last": True, "strides": strides, "dilations": dilations, "pads": pads}


def _weighted(operation: Operation, op: str, x: Tensor, weights: Array, bias: int, **attrs: Any) -> None:
    """`weights` is operand 1 with its output channels first."""
    stored = operation.operand(1)
    arrays = {"weights": weights}
    if operation.has(bias):
        arrays["bias"] = operation.constant(bias).ravel()
    if stored.quantization is not None:
        scales, zeros = (
            np.ravel(each) for each in (stored.quantization.scale, stored.quantization.zero_point)
        )
        if scales.size not in (1, len(weights)):
            raise NoKernelError("its weights have scales along another axis than the output channels")
        # Only the uint8 and dense kernels read the weights' zero point.
        offset = int(zeros[0]) if weights.dtype == np.uint8 or op == "dense" else 0
        arrays |= {"weights": weights.astype(np.int32) - offset, "weight_scale": scales}
    if operation.is_float and "weight_scale" in arrays:
        arrays["weights"] = (arrays["weights"].T * arrays.pop("weight_scale")).T.astype(np.float32)
    if any((arrays[key].dtype.kind == "f") != operation.is_float for key in arrays.keys() - {"weight_scale"}):
        raise NoKernelError("its weights or bias do not have the type of its input")
    if not operation.is_float and "weight_scale" not in arrays:
        raise NoKernelError("its weights have no scale")
    if x.dtype == np.int16 and arrays.get("bias", np.zeros(0, np.int64)).dtype == np.int64:
        attrs |= _WIDE_SUMS
    operation.emit(op, [x], arrays, **attrs)


def _filter(operation: Operation) -> Array:
    if (weights := operation.constant(1)).ndim != 4:
        raise NoKernelError("its filter does not have four axes")
    return weights


def _conv(operation: Operation) -> None:
    (x,), weights = operation.values(0), _filter(operation)
    if depthwise := operation.kind == "DEPTHWISE_CONV_2D":
        weights = np.ascontiguousarray(weights.transpose(3, 1, 2, 0))
    options = operation.options("DepthwiseConv2D" if depthwise else "Conv2D")
    geometry = _geometry(options, x, operation.output, weights.shape[1:3])
    groups = x.shape[3] // weights.shape[3]
    _weighted(operation, "conv", x, weights, 2, groups=groups, clamp=operation.clamp(options), **geometry)


def _transpose_conv(operation: Operation) -> None:
    (x,), weights, options = operation.values(2), _filter(operation), operation.options("TransposeConv")
    geometry = _geometry(options, operation.output, x, weights.shape[1:3])
    _weighted(
        operation, "conv_transpose", x, weights, 3, groups=1, clamp=operation.clamp(options), **geometry
    )


def _fully_connected(operation: Operation) -> None:
    (x,), weights, options = operation.values(0), operation.constant(1), operation.options("FullyConnected")
    if options.weightsFormat or weights.ndim != 2:
        raise NoKernelError("its weights are not a plain matrix")
    # LiteRT rescales this one operator in floating point, with one rounding.
    litert = {} if operation.is_float else {"litert_rounding": "single_away", "litert_wide": False}
    _weighted(operation, "dense", x, weights, 2, clamp=operation.clamp(options), **litert)


def _batch_matmul(operation: Operation) -> None:
    options = operation.options("BatchMatMul")
    wide = operation.output.dtype == np.int16
    values = operation.micro_values if wide else operation.values
    tensors = values(0, 1, types=["int16" if wide else "int8"])
    operands = [
        movement.swap_last_axes(operation, tensor) if swapped else tensor
        for tensor, swapped in zip(tensors, (options.adjX, options.adjY), strict=True)
    ]
    attrs: dict[str, Any] = dict(_WIDE_SUMS) if wide else {}
    # XNNPACK takes the second operand for weights if it is symmetric, and else leaves the node to LiteRT.
    if (second := tensors[1].quantization) and not wide and not second.zero_point.any():
        attrs["xnnpack_as_dense"] = True
    operation.emit("matmul", operands, **attrs)


def _pool(operation: Operation) -> None:
    (x,), options = operation.values(0), operation.options("Pool2D")
    kernel = [options.filterHeight, options.filterWidth]
    attrs = _geometry(options, x, operation.output, kernel)
    attrs.update(kernel=kernel, clamp=operation.clamp(options))
    if operation.kind == "MAX_POOL_2D":
        operation.emit("max_pool", [x], **attrs)
        return
    counts = []
    for n in (0, 1):
        starts = np.arange(operation.output.shape[n + 1]) * attrs["strides"][n] - attrs["pads"][n]
        counts.append(np.minimum(starts + kernel[n], x.shape[n + 1]) - np.maximum(starts, 0))
    operation.emit("average_pool", [x], {"divisor": np.outer(*counts).astype(np.int32)}, **attrs)


def _reduce(operation: Operation) -> None:
    (x,) = operation.values(0)
    axes = sorted({int(axis) % max(len(x.shape), 1) for axis in operation.constant(1).ravel()})
    if not axes or not x.shape:
        raise NoKernelError("it reduces no axis")
    operation.emit("reduce", [x], kind=_REDUCTIONS[operation.kind], axes=axes)


def _softmax(operation: Operation) -> None:
    if operation.output.dtype == np.int16:
        (x,) = operation.micro_values(0, types=SIGNED, mixed=True)
    else:
        (x,) = operation.values(0, types=EIGHT_BITS)
    beta, length = float(operation.options("Softmax").beta), math.prod(x.shape[-1:])
    if beta <= 0 or (length >= 4096 and x.dtype.itemsize == 1):
        raise NoKernelError("the integer kernel needs a positive beta and under 4096 classes")
    if x.dtype == np.int16 and (length > 1 << 16 or beta * scale(x) > 2):
        raise NoKernelError("it has too many classes, or too large a scale, for the 16-bit kernel")
    operation.emit("softmax", [x], view=[x.size // length, length, 1], beta=beta)


def _log_softmax(operation: Operation) -> None:
    (x,) = operation.micro_values(0, types=["int8"])
    if not 0 < math.prod(x.shape[-1:]) < 4096 or not x.shape or not 2.0**-26 < scale(x) < 16:
        raise NoKernelError("the integer kernel needs under 4096 classes, and a scale below 16")
    operation.emit("log_softmax", [x])


def _l2_normalization(operation: Operation) -> None:
    (x,) = operation.micro_values(0, types=["int8"])
    if not x.shape or x.shape[-1] > 1 << 15 or operation.clamp(operation.options("L2Norm")):
        raise NoKernelError("the integer kernel needs rows of at most 32768 values, and no activation")
    operation.emit("l2_normalize", [x])


def _resize_bilinear(operation: Operation) -> None:
    (x,), options = operation.values(0, types=["int8"]), operation.options("ResizeBilinear")
    operation.constant(1)  # It refuses a size that is computed.
    arrays = {}
    for n in (0, 1):
        size, count = x.shape[n + 1], operation.output.shape[n + 1]
        spans = (size - 1, count - 1) if options.alignCorners and count > 1 else (size, count)
        if operation.is_float:
            step = spans[0] / spans[1]
            first = (step - 1) / 2
        else:  # The integer kernel rounds its step to ten bits, and adds that error up.
            whole = (_BLEND_ONE * spans[0] + spans[1] // 2) // spans[1]
            step, first = whole / _BLEND_ONE, (whole // 2 - _BLEND_ONE // 2) / _BLEND_ONE
        positions = (np.arange(count) * step + (first if options.halfPixelCenters else 0)).clip(0, size - 1)
        arrays[f"low_{n}"] = np.floor(positions).astype(np.int32)
        arrays[f"high_{n}"] = np.ceil(positions).astype(np.int32)
        arrays[f"weight_{n}"] = (positions % 1).astype(np.float32)
    operation.emit("resize_linear", [x], arrays, axes=[1, 2])


_UNCOUNTED = re.compile(r"CUSTOM|WHILE|IF|CALL|RFFT2D|CONV_3D_TRANSPOSE|STABLEHLO_.*")


def macs(operation: Operation) -> int | None:
    """The work of an operator that runs on the CPU, or None if we cannot count it."""
    operands = [operation.operand(n) for n in range(len(operation.input_indices)) if operation.has(n)]
    if operation.kind in ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        return operation.output.size * operands[1].size // max(operation.output.shape[-1], 1)
    if operation.kind == "TRANSPOSE_CONV":
        return math.prod(operands[2].shape[:-1]) * operands[1].size
    if operation.kind == "BATCH_MATMUL":
        return operation.output.size * operands[0].shape[-2 if operation.options("BatchMatMul").adjX else -1]
    if operation.kind.endswith(("LSTM", "RNN", "SVDF")):
        matrices = (each.size for each in operands[1:] if each.data is not None and len(each.shape) == 2)
        return math.prod(operands[0].shape[:-1]) * sum(matrices)
    return None if _UNCOUNTED.fullmatch(operation.file.builtin_kind(operation.operator)) else 0


TRANSLATORS: dict[str, Translator] = {
    "AVERAGE_POOL_2D": _pool,
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _conv,
    "FULLY_CONNECTED": _fully_connected,
    "L2_NORMALIZATION": _l2_normalization,
    "LOG_SOFTMAX": _log_softmax,
    "MAX_POOL_2D": _pool,
    "RESIZE_BILINEAR": _resize_bilinear,
    "SOFTMAX": _softmax,
    "TRANSPOSE_CONV": _transpose_conv,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
