"""Operators that move values: reshaping, slicing, gathering, joining and resizing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.graph import Node
from regression.graph.numerics import divide_half_away, rescale
from regression.graph.ops.base import Operator, Rescaling, centered, parameters, scale
from regression.graph.platforms import Platform

_BLEND_ONE = 1024


class Reshape(Operator):
    """The same values in another shape."""

    keeps_parameters = True

    def real(self, *inputs: Array) -> Array:
        return self.shaped(inputs[0])

    integer = real


class Strided(Operator):
    """Values read at even steps: Transpose, Slice, Split, Expand and DepthToSpace."""

    keeps_parameters = True

    def real(self, *inputs: Array) -> Array:
        offset, view, steps = self.attrs["offset"], self.attrs["view"], self.attrs["steps"]
        ends = [(size - 1) * step for size, step in zip(view, steps, strict=True)]
        lowest, highest = (offset + sum(pick(end, 0) for end in ends) for pick in (min, max))
        if lowest < 0 or highest >= self.input.size:
            raise ModelError(f"Node {self.node.name!r} reads outside its input {self.input.name!r}.")
        flat = np.ascontiguousarray(inputs[0]).reshape(len(inputs[0]), -1)
        strides = (flat.strides[0], *(step * flat.itemsize for step in steps))
        return self.shaped(as_strided(flat[:, offset:], (len(flat), *view), strides).copy())

    integer = real


class Take(Operator):
    """Values read at constant indices: Gather, Pad and nearest Resize."""

    keeps_parameters = True

    def real(self, *inputs: Array) -> Array:
        values = inputs[0].reshape(len(inputs[0]), *self.attrs["view"])
        for axis in range(1, values.ndim):
            if (index := self.arrays.get(f"index_{axis - 1}")) is not None:
                values = values.take(index.ravel(), axis)
                np.moveaxis(values, axis, 0)[index.ravel() < 0] = self.attrs.get("fill") or 0
        return self.shaped(values)

    integer = real

    def lower(self, platform: Platform) -> Node:
        fill = parameters(self.output).quantize(np.array([self.attrs.get("fill") or 0.0]))
        return self.changed({"fill": int(fill[0])})


class Concat(Rescaling):
    """Tensors joined along an axis, each rescaled to the output's parameters."""

    def _joined(self, parts: list[Array]) -> Array:
        count = max(len(part) for part in parts)
        stacked = [np.broadcast_to(part, (count, *part.shape[1:])) for part in parts]
        return np.concatenate(stacked, axis=1 + self.attrs["axis"] % len(self.output.shape))

    def real(self, *inputs: Array) -> Array:
        return self._joined(list(inputs))

    def multipliers(self) -> dict[str, Array]:
        return self.pair(self.ratio([scale(tensor) for tensor in self.inputs]))

    def integer(self, *inputs: Array) -> Array:
        parts = zip(inputs, self.inputs, self.arrays["multiplier"], self.arrays["shift"], strict=True)
        return self._joined(
            [
                self.to_codes(rescale(centered(codes, tensor), multiplier, shift, self.attrs["rounding"]))
                for codes, tensor, multiplier, shift in parts
            ]
        )


class ResizeLinear(Operator):
    """Linear interpolation along two axes."""

    keeps_parameters = True

    def _blended(self, values: Array, one: int, weights: Callable[[Array], Array]) -> Array:
        for n, each in enumerate(self.attrs["axes"]):
            axis = 1 + each % len(self.input.shape)
            weight = weights(self.arrays[f"weight_{n}"]).reshape(-1, *(1,) * (values.ndim - 1 - axis))
            low, high = (values.take(self.arrays[f"{end}_{n}"], axis) for end in ("low", "high"))
            values = low * (one - weight) + high * weight
        return self.shaped(values)

    def real(self, *inputs: Array) -> Array:
        return self._blended(inputs[0], 1, lambda weight: weight.astype(np.float32))

    def lower(self, platform: Platform) -> Node:
        keys = ("weight_0", "weight_1")
        return self.changed(
            {}, **{key: np.rint(self.arrays[key] * _BLEND_ONE).astype(np.int32) for key in keys}
        )

    def integer(self, *inputs: Array) -> Array:
        blended = self._blended(inputs[0].astype(np.int64), _BLEND_ONE, np.asarray)
        return divide_half_away(blended, _BLEND_ONE**2).astype(self.output.dtype)
