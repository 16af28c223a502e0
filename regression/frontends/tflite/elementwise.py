"""Arithmetic, activations and changes of type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.frontends.description import NoKernelError
from regression.frontends.tflite.operation import EIGHT_BITS, SIGNED, Operation, Translator
from regression.graph import Tensor
from regression.graph.numerics import rescale, round_half_away, split_factor
from regression.graph.ops import gemmlowp
from regression.graph.ops.base import scale, zero_point

_INPUT = {"step": 0}
_FUNCTIONS: dict[str, list[list[Any]]] = {
    **{
        name.upper(): [[name, _INPUT]]
        for name in ("Abs", "Cos", "Elu", "Exp", "Log", "Neg", "Sin", "Sqrt", "Tanh")
    },
    "GELU": [["Gelu", _INPUT]],
    "HARD_SWISH": [["HardSwish", _INPUT]],
    "LOGISTIC": [["Sigmoid", _INPUT]],
    "RELU6": [["Clip", _INPUT, 0, 6]],
    "RSQRT": [["Pow", _INPUT, -0.5]],
    "SQUARE": [["Mul", _INPUT, _INPUT]],
}
_CLIPS = {"RELU": [0.0, None], "RELU6": [0.0, 6.0], "RELU_0_TO_1": [0.0, 1.0], "RELU_N1_TO_1": [-1.0, 1.0]}
# TFLite Micro's Logistic and Tanh read their input as Q4.27.
_INTEGER_BITS = 4


def _arithmetic(operation: Operation) -> None:
    first, second = operation.values(0, 1)
    op, clamp = operation.kind.lower(), operation.clamp(operation.options(operation.kind.title()))
    x, constant = (first, second) if first.data is None else (second, first)
    if operation.is_float and constant.data is not None and x.shape == operation.output.shape:
        one = np.array(1, np.float32)
        if op == "mul":
            arrays = {"weights": constant.data}
        elif op == "sub" and x is second:
            arrays = {"weights": np.asarray(-one), "bias": constant.data}
        else:
            arrays = {"weights": one, "bias": -constant.data if op == "sub" else constant.data}
        operation.emit("affine", [x], arrays, clamp=clamp)
    else:
        operation.emit(op, [first, second], clamp=clamp)


def _squared_difference(operation: Operation) -> None:
    operation.emit("squared_difference", operation.micro_values(0, 1, types=SIGNED))


def _div(operation: Operation) -> None:
    above, below = operation.micro_values(0, 1, types=["int8"])
    if not 2.0**-20 < scale(above) / scale(below) / scale(operation.output) < 2.0**22:
        raise NoKernelError("its scales are beyond what the integer kernel can shift by")
    operation.emit("div", [above, below], clamp=operation.clamp(operation.options("Div")))


def _extreme(operation: Operation) -> None:
    operation.emit(operation.kind.lower(), operation.values(0, 1))


def _prelu(operation: Operation) -> None:
    if operation.output.dtype == operation.operand(0).dtype == np.int16:
        x, alpha = operation.micro_values(0, 1, types=SIGNED, mixed=True)
    else:
        x, alpha = operation.values(0, 1, types=EIGHT_BITS)
    arrays = {"alpha": operation.constant(1)}
    if x.shape != operation.output.shape:
        raise NoKernelError("its slopes have more elements than its input")
    if not operation.is_float:
        arrays = {"alpha": arrays["alpha"].astype(np.int16) - zero_point(alpha), "weight_scale": scale(alpha)}
    operation.emit("prelu", [x], arrays)


def _leaky_relu(operation: Operation) -> None:
    (x,), slope = operation.values(0), operation.options("LeakyRelu").alpha
    if operation.is_float:
        operation.emit("table", [x], steps=[["LeakyRelu", _INPUT, slope]])
    else:
        arrays = {"alpha": np.array(np.sign(slope), np.int8), "weight_scale": np.array(abs(slope) or 1.0)}
        operation.emit("prelu", [x], arrays, xnnpack_factor_bits=_xnnpack_factor_bits(x, operation.output))


def _clip(operation: Operation) -> None:
    (x,) = operation.values(0)
    if operation.kind == "RELU6" and x.quantization != operation.output.quantization:
        _function(operation)
    else:
        operation.emit("requantize", [x], clamp=_CLIPS[operation.kind])


def _quantize(operation: Operation) -> None:
    if (x := operation.operand(0)).dtype == np.float32 and operation.output.quantization:
        operation.emit("quantize", [x])
    elif operation.output.dtype == np.int32 and x.dtype.name in SIGNED:
        operation.emit("requantize", operation.micro_values(0, types=(*SIGNED, "int32"), mixed=True))
    else:
        bits = _xnnpack_factor_bits(x, operation.output)
        operation.emit("requantize", operation.values(0, mixed=True), xnnpack_factor_bits=bits)


def _xnnpack_factor_bits(x: Tensor, result: Tensor) -> int | None:
    """XNNPACK's Quantize and LeakyRelu, within one 8-bit type, round their factors to 1/256."""
    return 8 if x.dtype == result.dtype and x.dtype.itemsize == 1 else None


def _wide_function(operation: Operation) -> None:
    (x,) = operation.micro_values(0, types=["int16"])
    if zero_point(x) or zero_point(operation.output):
        raise NoKernelError("its 16-bit tensors have zero points")
    if operation.kind == "ABS":
        operation.emit("prelu", [x], {"alpha": np.array(-1, np.int8), "weight_scale": np.array(1.0)})
    elif operation.kind == "RSQRT":
        operation.emit("rsqrt", [x])
    elif scale(x) < 4:
        operation.emit("sigmoid", [x], kind=operation.kind.lower())
    else:
        raise NoKernelError("its input's scale overflows the integer kernel")


def _function(operation: Operation) -> None:
    """LiteRT's kernel fills an 8-bit table itself. Where TFLite Micro's differs, that is computed here."""
    if operation.output.dtype == np.int16 and operation.kind in ("ABS", "LOGISTIC", "RSQRT", "TANH"):
        _wide_function(operation)
        return
    (x,), steps = operation.values(0, types=EIGHT_BITS), _FUNCTIONS[operation.kind]
    if operation.kind == "GELU" and operation.options("Gelu").approximate:
        steps = [["Gelu", _INPUT, "tanh"]]
    arrays = {}
    if not operation.is_float:
        limits = np.iinfo(x.dtype)
        codes = np.arange(limits.min, limits.max + 1)
        flat = {"shape": [codes.size]}
        changes = dict.fromkeys((operation.input_indices[0], operation.output_indices[0]), flat)
        arrays["table"] = operation.probe(0, codes.astype(x.dtype), changes)[0]
        if x.dtype == np.int8 and operation.kind in _MICRO_TABLES:
            table = _MICRO_TABLES[operation.kind](codes - zero_point(x), x).clip(limits.min, limits.max)
            arrays = {"table": table.astype(np.int8), "litert_table": arrays["table"]}
    operation.emit("table", [x], arrays, steps=steps)


def _saturating(
    function: Callable[[Array, int], Array], bits: int, offset: int, steps: Array, x: Tensor
) -> Array:
    """A gemmlowp function with `bits` of fraction, taken to be at its limits outside Q4.27."""
    multiplier, shift = split_factor(scale(x) * 2.0 ** (31 - _INTEGER_BITS))
    radius = int((2**_INTEGER_BITS - 1) * 2.0 ** -math.frexp(scale(x))[1])
    results = function(rescale(steps.clip(-radius, radius), multiplier, shift, "double"), _INTEGER_BITS)
    return np.select(
        [steps <= -radius, steps >= radius], [-128, 127], gemmlowp.shift_down(results, 31 - bits) + offset
    )


def _relu6(steps: Array, x: Tensor) -> Array:
    """TFLite Micro leaves the codes in the input's scale."""
    six = round_half_away(np.float32(6) / np.float32(scale(x)))
    return np.asarray(steps.clip(0, six) + zero_point(x))


_MICRO_TABLES: dict[str, Callable[[Array, Tensor], Array]] = {
    "LOGISTIC": functools.partial(_saturating, gemmlowp.logistic, 8, -128),
    "RELU6": _relu6,
    "TANH": functools.partial(_saturating, gemmlowp.tanh, 7, 0),
}

TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(_CLIPS, _clip),
    **dict.fromkeys(("ADD", "MUL", "SUB"), _arithmetic),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), _extreme),
    "DIV": _div,
    "LEAKY_RELU": _leaky_relu,
    "PRELU": _prelu,
    "QUANTIZE": _quantize,
    "SQUARED_DIFFERENCE": _squared_difference,
}
