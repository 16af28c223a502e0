"""The sweep's TFLite operators with choices that a test states, in any type, added to a `FileBuilder`."""

import numpy as np

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models.recipe import Draw, RecipeStep
from regression.campaigns.sweep.models.tflite_builder import TfliteBuilder, TfliteValue


class _Stated(Draw):
    """What is not stated is at its simplest, except for constants, scales and zero points."""

    def __init__(self, seed, stated):
        super().__init__(RecipeStep("", seed))
        self._stated, self.asked = stated, set()

    def pick(self, name, *options, role="attribute", any_value=False):
        self.asked.add(key := name.replace(" ", "_"))
        if key in self._stated:
            return self._stated[key]
        return super().pick(name, *options) if role == "values" else options[0]


class _InAnyType(TfliteBuilder):
    """The sweep makes signed files. For uint8 and float32, its int8 tensors are converted."""

    def __init__(self, file, draw):
        super().__init__("int16" if file.dtype == np.int16 else "int8")
        self._file, self._model, self._graph, self.draw = file, file.model, file.current, draw
        self._shift = 128 if file.dtype == np.uint8 else 0

    def value_of(self, index):
        scale, zero_point = self._file.of(index) or ([8 / 256], 0)
        shape = tuple(self._graph.tensors[index].shape)
        return TfliteValue(index, shape, float(scale[0]), zero_point - self._shift, self.dtype)

    def tensor(self, shape, scale=None, zero_point=0, dtype=None, data=None, axis=0, variable=False):
        shape, dtype = tuple(map(int, shape)), dtype or self.dtype
        scales = np.float32(1 if scale is None else scale).reshape(-1)
        stored, parameters = dtype, None if scale is None else (scales, zero_point)
        if parameters and self._file.dtype.kind == "f":
            along = [-1 if each == axis else 1 for each in range(len(shape))]
            stored, data = "float32", None if data is None else (data - zero_point) * scales.reshape(along)
        elif self._shift and dtype == "int8":
            stored, data = "uint8", None if data is None else data + self._shift
            parameters = scales, zero_point + self._shift
        index = self._file.tensor(shape, parameters, stored, data, axis, isVariable=variable)
        return TfliteValue(index, shape, float(scales[0]), zero_point, dtype)

    def weights(self, x, shape, axis=0, by_channel=3, packable=True):
        """Unsigned weights have one scale, and a zero point of their own."""
        weights, bias = super().weights(x, shape, axis, by_channel, packable)
        if self._shift:
            self._graph.tensors[weights.index_in_file].quantization.zeroPoint = [self._file.parameters(1)[1]]
        return weights, bias


def add(file, kind, x, sum_type=None, **stated):
    """Adds the operator after the tensor `x`, and returns its first output."""
    scales = {} if file.dtype == np.uint8 else {"weight_scales": "by channel"}
    draw = _Stated(int(file.random.integers(1 << 32)), {"scales": "any", **scales, **stated})
    builder = _InAnyType(file, draw)
    builder.sum_type = sum_type or builder.sum_type
    y = models.operators("tflite")[kind].make(builder, builder.value_of(x))
    assert draw.asked >= stated.keys(), f"{kind} has no such choice"
    return y.index_in_file


def generated(kind, shape, span=8.0, **stated):
    """What adds the operator to a file, on an input of its own."""
    return lambda file: add(file, kind, file.input(*shape, span=span), **stated)
