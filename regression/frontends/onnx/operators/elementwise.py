"""Arithmetic and activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.frontends.onnx.builder import NodeSite, require

INPUT = {"step": 0}
# `div` has no kernel. It either becomes part of a table, as in x / (1 + exp(-x)), or goes to the host.
BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "maximum", "Min": "minimum"}

_PLAIN = (
    *("Abs", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Tanh", "Softplus", "Softsign"),
    *("HardSwish", "Mish", "Sign", "Floor", "Ceil", "Round"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)
# Each function's attributes and their defaults, in the order of a table step's operands.
_FUNCTIONS: dict[str, dict[str, Any]] = {
    **{name: {} for name in _PLAIN},
    **{name: {"alpha": 1.0} for name in ("Elu", "Celu", "ThresholdedRelu", "Swish")},
    "Shrink": {"bias": 0.0, "lambd": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Gelu": {"approximate": "none"},
}
# Exporters write "no limit" as the largest float.
_UNLIMITED = 1e38


def emit_affine(site: NodeSite, source: str, weights: Any, bias: Any) -> None:
    arrays = {"weights": _compact(weights), "bias": _compact(bias)}
    site.emit("affine", [source], arrays=arrays)


def _compact(values: Any) -> Array:
    array = np.asarray(values, np.float64)
    return array.ravel()[0, ...] if (array == array.ravel()[0]).all() else array


def _function(site: NodeSite) -> None:
    operands = [site.attribute(name, default) for name, default in _FUNCTIONS[site.op.type].items()]
    site.emit("table", steps=[[site.op.type, INPUT, *operands]])


def _gelu(site: NodeSite) -> None:
    require(not site.op.input_at(1), "it has a bias")
    site.emit("table", steps=[["Gelu", INPUT, "tanh" if "Fast" in site.op.type else "none"]])


def _quick_gelu(site: NodeSite) -> None:
    site.emit("table", steps=[["Swish", INPUT, site.attribute("alpha", 1.702)]])


def _clamp(site: NodeSite, source: str, low: float, high: float) -> None:
    require(low <= high and low < _UNLIMITED and high > -_UNLIMITED, "its limits leave no range")
    site.emit(
        "requantize", [source], clamp=[each if abs(each) < _UNLIMITED else None for each in (low, high)]
    )


def _clip(site: NodeSite) -> None:
    limits = (site.setting("min", 1, -math.inf), site.setting("max", 2, math.inf))
    low, high = (float(np.ravel(each)[0]) for each in limits)
    _clamp(site, site.op.input_at(0), low, high)


def _binary(site: NodeSite) -> None:
    """A constant operand that does not widen the result is a parameter of the node, not an input."""
    inputs = list(site.op.proto.input)
    if len(inputs) != 2:
        _chain(site, inputs)
        return
    name = "Add" if site.op.type == "Sum" else site.op.type
    fixed = next((index for index in (0, 1) if site.is_constant(index)), None)
    if fixed is not None and site.shape(1 - fixed) == site.output_shape:
        value = site.constant(fixed).astype(np.float64)
        require(np.isfinite(value).all(), "a constant operand is not finite")
        if _with_constant(site, name, inputs[1 - fixed], _compact(value), constant_first=fixed == 0):
            return
    require(name in BINARY, "its exponent is not one constant")
    site.emit(BINARY[name], inputs)


def _with_constant(site: NodeSite, name: str, source: str, value: Array, constant_first: bool) -> bool:
    sign = -1.0 if constant_first else 1.0
    if name == "Add":
        emit_affine(site, source, 1.0, value)
    elif name == "Sub":
        emit_affine(site, source, sign, -sign * value)
    elif name == "Mul":
        emit_affine(site, source, value, 0.0)
    elif name == "Div" and not constant_first:
        require(value.all(), "it divides by zero")
        emit_affine(site, source, 1 / value, 0.0)
    elif value.ndim:
        return False
    elif name in ("Max", "Min"):
        _clamp(site, source, *((value.item(), math.inf) if name == "Max" else (-math.inf, value.item())))
    else:
        operands = [value.item(), INPUT] if constant_first else [INPUT, value.item()]
        site.emit("table", [source], steps=[[name, *operands]])
    return True


def _chain(site: NodeSite, inputs: list[str]) -> None:
    """Sum, Max and Min take any number of inputs."""
    if len(inputs) == 1:
        site.alias()
        return
    builder, result = site.builder, site.op.outputs[0]
    require(not any(map(site.is_constant, range(len(inputs)))), "it has constants among many inputs")
    partial = inputs[0]
    for count, name in enumerate(inputs[1:], 2):
        shape = np.broadcast_shapes(builder.shape(partial), builder.shape(name))
        output = result if count == len(inputs) else builder.temporary(result, shape)
        site.emit(BINARY.get(site.op.type, "add"), [partial, name], output)
        partial = output


def _batch_normalization(site: NodeSite) -> None:
    require(not site.attribute("training_mode") and len(site.op.outputs) == 1, "it is in training mode")
    rank = len(site.shape())
    scale, offset, mean, variance = (
        each.astype(np.float64).reshape(each.shape + (1,) * (rank - 1 - each.ndim))
        for each in map(site.constant, (1, 2, 3, 4))
    )
    with np.errstate(all="ignore"):
        weights = scale / np.sqrt(variance + site.attribute("epsilon", 1e-5))
    emit_affine(site, site.op.input_at(0), weights, offset - mean * weights)


def _prelu(site: NodeSite) -> None:
    require(site.shape() == site.output_shape, "its slope is wider than its input")
    alpha = _compact(site.constant(1))
    if alpha.ndim == 0 and np.isfinite(alpha):
        site.emit("table", steps=[["LeakyRelu", INPUT, alpha.item()]])
    else:
        site.emit("prelu", arrays={"alpha": alpha.astype(np.float32)})


def _dropout(site: NodeSite) -> None:
    require(not site.optional(2, False), "it is in training mode")
    site.alias()


MAPPINGS: dict[str, Callable[[NodeSite], None]] = {
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys((*BINARY, "Sum", "Pow"), _binary),
    **dict.fromkeys(("Identity", "Cast", "CastLike"), NodeSite.alias),
    **dict.fromkeys(("com.microsoft.Gelu", "com.microsoft.FastGelu"), _gelu),
    "com.microsoft.QuickGelu": _quick_gelu,
    "Relu": lambda site: _clamp(site, site.op.input_at(0), 0.0, math.inf),
    "Neg": lambda site: emit_affine(site, site.op.input_at(0), -1.0, 0.0),
    "Clip": _clip,
    "BatchNormalization": _batch_normalization,
    "PRelu": _prelu,
    "Dropout": _dropout,
}
