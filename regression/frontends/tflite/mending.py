"""What other runtimes take in a file and LiteRT refuses, put right without changing any result."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from regression.frontends.tflite.file import TfliteFile, integers

_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": -1}


def mended(file: TfliteFile) -> TfliteFile:
    for position, operator in enumerate(file.operators):
        kind = file.kind(operator)
        operator.inputs = integers(operator.inputs)
        is_convolution = kind in _CHANNEL_AXES and len(operator.inputs) > 1
        if is_convolution and len(file.tensor(operator.inputs[1]).shape) == 4:
            _mend_convolution(file, operator, _CHANNEL_AXES[kind])
        elif kind == "RESHAPE" and len(operator.inputs) == 1 and operator.builtinOptions is None:
            shape = [size for index in integers(operator.outputs) for size in file.tensor(index).shape]
            operator.inputs.append(file.new_constant(np.array(shape, np.int32)))
        elif kind == "Convolution2DTransposeBias" and len(operator.inputs) == 3:
            file.operators[position] = _transpose_convolution(file, operator)
    return file


def _transpose_convolution(file: TfliteFile, operator: Any) -> Any:
    """MediaPipe's segmentation models predate the builtin's bias. Their options are a C structure."""
    options, outputs = bytes(integers(operator.customOptions)), integers(operator.outputs)
    if len(options) < 12 or len(outputs) != 1:
        return operator
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    x, weights, bias = operator.inputs
    shape = file.new_constant(np.array(file.tensor(outputs[0]).shape, np.int32))
    # C counts the paddings from 1, and the schema from 0.
    fields = {"padding": int(padding != 1), "strideW": stride_w, "strideH": stride_h}
    return file.new_operator("TRANSPOSE_CONV", [shape, weights, x, bias], outputs, "TransposeConv", **fields)


def _mend_convolution(file: TfliteFile, operator: Any, channel_axis: int) -> None:
    """Signed filters have no zero point, and every filter has a bias of one axis."""
    x, weights = (file.tensor(index) for index in operator.inputs[:2])
    if weights.dtype == np.int8 and weights.quantization:
        stored = file.tensors[operator.inputs[1]].quantization
        stored.zeroPoint = np.zeros_like(stored.zeroPoint)
    if operator.inputs[2:] and operator.inputs[2] >= 0:
        bias = file.tensors[operator.inputs[2]]
        if len(shape := integers(bias.shape)) > 1:
            bias.shape, bias.quantization = [math.prod(shape)], None
    else:
        dtype = {"float32": np.float32, "int16": np.int64}.get(x.dtype.name, np.int32)
        operator.inputs[2:] = [file.new_constant(np.zeros(weights.shape[channel_axis], dtype))]
