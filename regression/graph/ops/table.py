"""Any elementwise function of one tensor, or chain of them, as a look-up table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.graph import Node
from regression.graph.ops.base import Operator, scale, zero_point
from regression.graph.platforms import Platform

# A table of 16-bit inputs is the smallest of these that interpolates closely enough, else complete.
_STEP_BITS = (7, 6, 5, 4, 3)
# How close that is in output steps, by the bytes of an output code.
_INTERPOLATION_STEPS = {1: 1, 2: 2}


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array, approximate: object = 0) -> Any:
    if approximate in (0, "none"):
        return x * (1 + _erf(x / math.sqrt(2))) / 2
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _selu(x: Array, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


def _clip(x: Array, low: float | None = None, high: float | None = None) -> Any:
    return np.minimum(np.maximum(x, -np.inf if low is None else low), np.inf if high is None else high)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Add": np.add,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Celu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
    "Clip": _clip,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Div": np.divide,
    "Elu": lambda x, alpha=1.0: _selu(x, alpha, 1.0),
    "Erf": _erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * _clip(x / 6 + 0.5, 0, 1),
    "Identity": np.asarray,
    "LeakyRelu": lambda x, alpha=0.01: np.where(x >= 0, x, alpha * x),
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Mul": np.multiply,
    "Neg": np.negative,
    "PRelu": lambda x, slope: np.where(x >= 0, x, slope * x),
    "Pow": np.float_power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Selu": _selu,
    "Shrink": lambda x, bias=0.0, lambd=0.5: np.where(np.abs(x) > lambd, x - np.sign(x) * bias, 0),
    "Sigmoid": _sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Swish": lambda x, alpha=1.0: x * _sigmoid(alpha * x),
    "Tan": np.tan,
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: np.where(x > alpha, x, 0),
}
"""By ONNX name. Attributes follow the inputs, in alphabetical order."""


def evaluate(steps: Sequence[Sequence[Any]], values: Array) -> Array:
    """The result of a chain of functions, in float64."""
    results = [values.astype(np.float64)]
    with np.errstate(all="ignore"):
        for function, *operands in steps:
            arguments = [results[each["step"]] if isinstance(each, dict) else each for each in operands]
            results.append(np.asarray(FUNCTIONS[function](*arguments), np.float64))
    return results[-1]


def look_up(table: Array, positions: Array, step_bits: int) -> Array:
    """Entries at positions counted from the lowest code, interpolated where the table leaves some out."""
    if not step_bits:
        return table.take(positions)
    index, fraction = positions >> step_bits, positions & ((1 << step_bits) - 1)
    low, high = (table.take(each).astype(np.int64) for each in (index, index + 1))
    return np.asarray(low + (((high - low) * fraction + (1 << (step_bits - 1))) >> step_bits), table.dtype)


class LookupTable(Operator):
    """Any elementwise function of one tensor, or chain of them."""

    def real(self, *inputs: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.shaped(evaluate(self.attrs["steps"], inputs[0]).astype(np.float32))

    def lower(self, platform: Platform) -> Node:
        if "table" in self.arrays:
            return self.changed({"step_bits": 0})
        limits = np.iinfo(self.input.dtype)
        # Interpolation needs an entry one past the highest code.
        entries = self._entries(np.arange(limits.min, limits.max + 2))
        complete = entries[:-1]
        for bits in _STEP_BITS if self.input.dtype.itemsize > 1 else ():
            table = entries[:: 1 << bits]
            errors = look_up(table, np.arange(complete.size), bits).astype(np.int64) - complete
            if np.abs(errors).max() <= _INTERPOLATION_STEPS[self.output.dtype.itemsize]:
                return self.changed({"step_bits": bits}, table=table.copy())
        return self.changed({"step_bits": 0}, table=complete)

    def _entries(self, codes: Array) -> Array:
        """Libraries differ in the last bit of float64 functions. Going through float32 hides that bit."""
        inputs = ((codes - zero_point(self.input)) * scale(self.input)).astype(np.float32)
        with np.errstate(over="ignore"):
            results = evaluate(self.attrs["steps"], inputs).astype(np.float32)
            steps = np.rint(np.nan_to_num(results) / scale(self.output).astype(np.float32))
        low, high = self.clamp_codes()
        return np.asarray(np.clip(steps + zero_point(self.output), low, high), self.output.dtype)

    def integer(self, *inputs: Array) -> Array:
        positions = np.subtract(inputs[0], np.iinfo(self.input.dtype).min, dtype=np.intp)
        return self.shaped(look_up(self.arrays["table"], positions, self.attrs["step_bits"]))
