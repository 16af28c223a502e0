"""Operators that combine values at equal positions, with broadcasting."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar

import numpy as np

from regression.core.result import Array
from regression.graph import Node, Tensor
from regression.graph.numerics import Rescaler
from regression.graph.ops import weights as constants
from regression.graph.ops.base import Operator, Rescaling, centered, scale, span
from regression.graph.platforms import Platform

# As in TFLite: how far the terms of a sum are shifted up, by the bytes of their codes.
_HEADROOM = {1: 20, 2: 15}
_WHOLE_FACTOR_BITS = 21
_BYTES = np.arange(256, dtype=np.uint8)


class _Elementwise(Rescaling):
    def accepts_channel_scales(self, axis: int) -> bool:
        return True

    def channel_axis(self, input_axis: int | None) -> int | None:
        return input_axis if self.input.shape == self.output.shape else None


class Add(_Elementwise):
    """The sum of two tensors."""

    combine: ClassVar[np.ufunc] = np.add

    def real(self, *inputs: Array) -> Array:
        return np.asarray(self.combine(*self.aligned(*inputs)))

    def lower(self, platform: Platform) -> Node:
        if platform.kernels == "xnnpack" and all(tensor.dtype.itemsize == 1 for tensor in self.inputs):
            return self.changed({"left_shift": _WHOLE_FACTOR_BITS, "whole_factors": True})
        return self.changed({"left_shift": min(_HEADROOM[tensor.dtype.itemsize] for tensor in self.inputs)})

    def multipliers(self) -> dict[str, Array]:
        if self.attrs.get("whole_factors"):
            return self._whole_multipliers()
        first, second = map(scale, self.inputs)
        common = 2 * np.maximum(first, second)
        total = self.pair(self.ratio(common, 2.0 ** -self.attrs["left_shift"]))
        return self.pair(first / common, "_a") | self.pair(second / common, "_b") | total

    def _whole_multipliers(self) -> dict[str, Array]:
        """XNNPACK multiplies each term by an integer of 21 bits, and rounds only the sum."""
        factors = [np.float32(scale(tensor)) / np.float32(scale(self.output)) for tensor in self.inputs]
        bits = _WHOLE_FACTOR_BITS - int(np.frexp(max(factors))[1])
        first, second = (np.ldexp(np.rint(np.ldexp(each, bits)), -_WHOLE_FACTOR_BITS) for each in factors)
        return self.pair(first, "_a") | self.pair(second, "_b") | self.pair(np.ldexp(1.0, -bits))

    @cached_property
    def _term_rescalers(self) -> tuple[Rescaler, Rescaler]:
        return self.rescaler("_a"), self.rescaler("_b")

    def terms(self, *inputs: Array) -> list[Array]:
        """The inputs in one scale."""
        each = zip(self._term_rescalers, self.aligned(*inputs), self.inputs, strict=True)
        return [self._term(*operand) for operand in each]

    def _term(self, rescale: Rescaler, codes: Array, tensor: Tensor) -> Array:
        if codes.itemsize > 1 or codes.size <= _BYTES.size or rescale.factor.size > 1:
            return rescale(centered(codes, tensor) << self.attrs["left_shift"])
        # Rescaling each of the 256 codes once costs less than rescaling every element.
        every = _BYTES.view(codes.dtype).reshape(*(1,) * (codes.ndim - 1), -1)
        return self._term(rescale, every, tensor).take(codes.view(np.uint8))

    def integer(self, *inputs: Array) -> Array:
        return self.finish(self.combine(*self.terms(*inputs)))


class Sub(Add):
    """The difference of two tensors."""

    combine = np.subtract


class SquaredDifference(Add):
    """The square of the difference of two tensors."""

    def real(self, *inputs: Array) -> Array:
        return np.square(np.subtract(*self.aligned(*inputs)))

    def lower(self, platform: Platform) -> Node:
        # The difference must fit 16 bits, so that its square fits 32.
        return self.changed({"left_shift": 7 if self.input.dtype.itemsize == 1 else 0})

    def multipliers(self) -> dict[str, Array]:
        common = 2 * np.maximum(*map(scale, self.inputs)) * 2.0 ** -self.attrs["left_shift"]
        return super().multipliers() | self.pair(self.ratio(common, common))

    def integer(self, *inputs: Array) -> Array:
        return self.finish(np.square(np.subtract(*self.terms(*inputs))))


class Mul(_Elementwise):
    """The product of two tensors."""

    def real(self, *inputs: Array) -> Array:
        return np.asarray(np.multiply(*self.aligned(*inputs)))

    def reach(self) -> int:
        return span(self.inputs[0]) * span(self.inputs[1])

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio(*map(scale, self.inputs)))

    def integer(self, *inputs: Array) -> Array:
        return self.finish(np.multiply(*self.centered(*inputs)))


class Maximum(Operator):
    """The larger of two tensors."""

    keeps_parameters = True
    choose: ClassVar[np.ufunc] = np.maximum

    def real(self, *inputs: Array) -> Array:
        return np.asarray(self.choose(*self.aligned(*inputs)))

    integer = real


class Minimum(Maximum):
    """The smaller of two tensors."""

    choose = np.minimum


class Requantize(_Elementwise):
    """A change of scale or type, or a Relu or Clip that no layer absorbed."""

    def real(self, *inputs: Array) -> Array:
        return self.shaped(inputs[0])

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio(scale(self.input)))

    def integer(self, *inputs: Array) -> Array:
        return self.finish(self.shaped(centered(inputs[0], self.input)))


class _Scaling(_Elementwise):
    """Multiplies by a constant array. Each real element gets its own scale, so it loses nothing."""

    factors: ClassVar[str]

    @cached_property
    def real_factors(self) -> Array:
        return constants.real_values(self.arrays.get(self.factors, np.ones(())), self._stored_scales())

    def _stored_scales(self) -> Array | None:
        scales, stored = self.arrays.get("weight_scale"), self.arrays.get(self.factors)
        if scales is None or stored is None:
            return None
        return scales.reshape(stored.shape if scales.size == stored.size else scales.shape).astype(np.float64)

    def integer_factors(self, largest_bias: Array) -> tuple[Array, Array]:
        if (scales := self._stored_scales()) is not None and constants.is_integer(self.arrays[self.factors]):
            return constants.narrowest(self.arrays[self.factors]), scales
        step = scale(self.input)
        factors = self.real_factors
        return constants.quantize_weights(
            factors, np.abs(factors), 8, largest_bias / step, 32, scale(self.output) / step
        )


class Affine(_Scaling):
    """`x * weights + bias` with constant arrays: a lone BatchNormalization, or arithmetic with a constant."""

    factors = "weights"

    def real(self, *inputs: Array) -> Array:
        values = self.aligned(*inputs)[0] * self.real_factors + constants.real_bias(self.arrays)
        return self._broadcast(values.astype(np.float32))

    def _broadcast(self, values: Array) -> Array:
        return np.broadcast_to(values, (len(values), *self.output.shape))

    def lower(self, platform: Platform) -> Node:
        weights, scales = self.integer_factors(np.abs(constants.real_bias(self.arrays)).max())
        bias = constants.integer_bias(self.arrays, scale(self.input) * scales)
        return self.changed(weights=weights, weight_scale=scales, bias=bias)

    def reach(self) -> int:
        weights, bias = (int(np.abs(self.arrays[key].astype(np.int64)).max()) for key in ("weights", "bias"))
        return span(self.input) * weights + bias + 1

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio(scale(self.input), self.arrays["weight_scale"]))

    def integer(self, *inputs: Array) -> Array:
        values = self.centered(*inputs)[0] * self.arrays["weights"] + self.arrays["bias"]
        return self.finish(self._broadcast(values))


class PRelu(_Scaling):
    """`x` where it is positive, else `x * alpha` with a constant array."""

    factors = "alpha"

    def real(self, *inputs: Array) -> Array:
        (values,) = self.aligned(*inputs)
        return np.where(values >= 0, values, values * self.real_factors.astype(np.float32))

    def rounding_key(self) -> str:
        # XNNPACK's LeakyRelu is its Quantize with two factors.
        return "requantize" if "factor_bits" in self.attrs else "prelu"

    def lower(self, platform: Platform) -> Node:
        alpha, scales = self.integer_factors(np.zeros(()))
        return self.changed(alpha=alpha, weight_scale=scales)

    def multipliers(self) -> dict[str, Array]:
        negative = self.ratio(scale(self.input), self.arrays["weight_scale"])
        return self.pair(self.ratio(scale(self.input))) | self.pair(negative, "_negative")

    def integer(self, *inputs: Array) -> Array:
        (values,) = self.centered(*inputs)
        negative = self.rescaler("_negative")(values * self.arrays["alpha"])
        return self.to_codes(np.where(values >= 0, self.rescale(values), negative))
