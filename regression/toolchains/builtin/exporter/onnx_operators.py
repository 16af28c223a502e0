"""ONNX operators that TVM's importer lacks, in terms of those that it has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

_Inputs = Sequence[Any]
"""Relax expressions. Any index past the end gives None, as an omitted input does."""
_Attributes = Mapping[str, Any]


class RelaxEmitter(Protocol):
    def emit(self, expression: Any) -> Any:
        """Bind an expression to a variable whose type is known."""

    def standard(self, operator: str, inputs: _Inputs, attributes: _Attributes) -> Any:
        """Emit an operator that TVM's importer has."""


_Converter = Callable[[RelaxEmitter, _Inputs, _Attributes], Any]


def _computed(formula: Callable[..., Any], *operands: Any) -> Any:
    """In NumPy where all operands are constant, since TVM compiles a kernel for each step that it folds."""
    if all(isinstance(each, tvm.ir.Constant) for each in operands):
        return relax.const(np.asarray(formula(np, *(each.value.numpy() for each in operands))))
    return formula(op, *operands)


def _centred(codes: Any, zero_point: Any) -> Any:
    wide = [
        _computed(lambda _, x: x.astype("int32"), each) for each in (codes, zero_point) if each is not None
    ]
    return wide[0] if zero_point is None else _computed(lambda _, x, zero: x - zero, *wide)


def _reshaped(values: Any, shape: tuple[int, ...]) -> Any:
    return values if values is None else _computed(lambda library, x: library.reshape(x, shape), values)


def _by_channel(values: Any, later_axes: int) -> Any:
    """Values by channel, shaped to broadcast over the axes that follow the channels."""
    return _reshaped(values, (-1,) + (1,) * later_axes)


def _requantized(sums: Any, scales: Sequence[Any], zero_point: Any, like: Any) -> Any:
    """`scales` are those of the two operands and of the result."""
    multiplier = _computed(lambda _, left, right, result: left * right / result, *scales)
    return _codes(op.astype(sums, "float32") * multiplier, zero_point, like)


def _real(codes: Any, scale: Any, zero_point: Any) -> Any:
    return op.astype(_centred(codes, zero_point), "float32") * scale


def _codes(steps: Any, zero_point: Any, like: Any) -> Any:
    """Round to even, move and saturate. With no zero point the type is that of `like`."""
    dtype = str((like if zero_point is None else zero_point).ty.dtype)
    zero = relax.const(0, dtype) if zero_point is None else _reshaped(zero_point, ())
    return op.quantize(steps, relax.const(1, "float32"), zero, axis=0, out_dtype=dtype)


def _conv_integer(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    data, weights = inputs[0], inputs[1]
    operands = (_centred(data, inputs[2]), _centred(weights, _by_channel(inputs[3], weights.ty.ndim - 1)))
    return builder.standard("Conv", [builder.emit(each) for each in operands], attributes)


def _qlinear_conv(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    data, data_scale, data_zero, weights, weight_scale, weight_zero, scale, zero, bias = inputs[:9]
    spatial_axes = weights.ty.ndim - 2
    sums = _conv_integer(builder, [data, weights, data_zero, weight_zero], attributes)
    if bias is not None:
        sums = sums + _by_channel(bias, spatial_axes)
    return _requantized(sums, (data_scale, _by_channel(weight_scale, spatial_axes), scale), zero, data)


def _qlinear_matmul(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs[:8]
    sums = op.matmul(_centred(left, left_zero), _centred(right, right_zero))
    return _requantized(sums, (left_scale, right_scale, scale), zero, left)


def _qgemm(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    left, left_scale, left_zero, right, right_scale, right_zero, bias, scale, zero = inputs[:9]
    sums = op.matmul(
        _centred(op.permute_dims(left) if attributes.get("transA") else left, left_zero),
        _centred(op.permute_dims(right) if attributes.get("transB") else right, right_zero),
    )
    real = op.astype(sums if bias is None else sums + bias, "float32")
    multiplier = relax.const(attributes.get("alpha", 1.0), "float32") * left_scale * right_scale
    return real * multiplier if scale is None else _codes(real * (multiplier / scale), zero, left)


def _in_float(operator: str, operands: int) -> _Converter:
    """ONNX Runtime's operators that take each operand with its scale and zero point, then the result's."""

    def convert(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
        if attributes.get("channels_last"):
            raise NotImplementedError("channels_last is not supported")
        reals = [builder.emit(_real(*inputs[3 * index : 3 * index + 3])) for index in range(operands)]
        result = builder.standard(operator, reals, attributes)
        return _codes(result / inputs[3 * operands], inputs[3 * operands + 1], inputs[0])

    return convert


def _qlinear_concat(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    reals = [_real(*inputs[start : start + 3]) for start in range(2, len(inputs), 3)]
    return _codes(op.concat(reals, attributes["axis"]) / inputs[0], inputs[1], inputs[2])


def _celu(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    alpha = relax.const(attributes.get("alpha", 1.0), "float32")
    return builder.standard("Elu", [builder.emit(inputs[0] / alpha)], {}) * alpha


def _lp_normalization(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
    x, axis = inputs[0], [attributes.get("axis", -1)]
    norm = op.sum(op.abs(x), axis, True) if attributes.get("p") == 1 else op.sqrt(op.sum(x * x, axis, True))
    return op.where(op.equal(norm, relax.const(0, x.ty.dtype)), x, x / norm)


def _part(values: Any, axis: int, start: int, length: int) -> Any:
    return op.strided_slice(values, [axis], [start], [start + length])


def _item(values: Any, index: int) -> Any:
    return op.squeeze(_part(values, 0, index, 1), 0)


def _lstm_step(from_input: Any, from_state: Callable[[Any], Any], states: _Inputs, size: int, _: bool) -> Any:
    sums = from_input + from_state(states[0])
    entry, exit_, forget, candidate = (_part(sums, 1, gate * size, size) for gate in range(4))
    cell = op.sigmoid(forget) * states[1] + op.sigmoid(entry) * op.tanh(candidate)
    return op.sigmoid(exit_) * op.tanh(cell), cell


def _gru_step(
    from_input: Any, from_state: Callable[[Any], Any], states: _Inputs, size: int, reset_last: bool
) -> Any:
    recurrent = from_state(states[0])
    update, reset = (op.sigmoid(_part(from_input + recurrent, 1, gate * size, size)) for gate in range(2))
    if reset_last:
        remembered = reset * _part(recurrent, 1, 2 * size, size)
    else:
        remembered = _part(from_state(reset * states[0]), 1, 2 * size, size)
    candidate = op.tanh(_part(from_input, 1, 2 * size, size) + remembered)
    return (candidate + update * (states[0] - candidate),)


def _recurrent(step: Callable[..., Any], state_count: int) -> _Converter:
    """Unrolled over the sequence, since an archive has no loops."""

    def one_way(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes, way: int) -> list[Any]:
        data, size = inputs[0], attributes["hidden_size"]
        length, batch, _ = map(int, data.ty.shape.values)
        weights, recurrence = (builder.emit(op.permute_dims(_item(each, way))) for each in inputs[1:3])
        width = int(weights.ty.shape.values[1])
        biases = op.zeros((2 * width,), "float32") if inputs[3] is None else _item(inputs[3], way)
        projected = builder.emit(op.matmul(data, weights) + _part(biases, 0, 0, width))

        def from_state(state: Any) -> Any:
            return builder.emit(op.matmul(state, recurrence) + _part(biases, 0, width, width))

        initial = inputs[5 : 5 + state_count]
        states = [op.zeros((batch, size), "float32") if s is None else _item(s, way) for s in initial]
        reset_last = bool(attributes.get("linear_before_reset"))
        hidden = {}
        for time in range(length)[:: -1 if way or attributes.get("direction") == b"reverse" else 1]:
            updated = step(_item(projected, time), from_state, states, size, reset_last)
            states = [builder.emit(each) for each in updated]
            hidden[time] = states[0]
        return [op.stack([hidden[time] for time in range(length)]), *states]

    def convert(builder: RelaxEmitter, inputs: _Inputs, attributes: _Attributes) -> Any:
        ways = 2 if attributes.get("direction") == b"bidirectional" else 1
        usual = ((b"Sigmoid",) + (b"Tanh",) * state_count) * ways
        unusual = [key for key in ("clip", "input_forget", "layout") if attributes.get(key)]
        if attributes.get("activations", usual) != usual:
            unusual.append("activations")
        unusual += [name for index, name in ((4, "sequence_lens"), (7, "P")) if inputs[index] is not None]
        if unusual:
            raise NotImplementedError(f"{unusual[0]} is not supported")
        sequences, *states = zip(
            *(one_way(builder, inputs, attributes, way) for way in range(ways)), strict=True
        )
        return relax.Tuple([op.stack(sequences, axis=1), *(op.stack(each) for each in states)])

    return convert


CONVERTERS: dict[str, _Converter] = {
    "ConvInteger": _conv_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QGemm": _qgemm,
    "QLinearConcat": _qlinear_concat,
    **{f"QLinear{name}": _in_float(name, 2) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": _in_float(name, 1)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "Celu": _celu,
    "LpNormalization": _lp_normalization,
    "LSTM": _recurrent(_lstm_step, 2),
    "GRU": _recurrent(_gru_step, 1),
}
