"""TFLite models: int8, int16x8, legacy uint8 and float. See docs/models.md."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from regression.core.errors import ModelError
from regression.frontends.description import Description, FilePort, FloatRuntime, Shapes
from regression.frontends.tflite.file import TfliteFile, enum_name, integers
from regression.frontends.tflite.mending import mended
from regression.frontends.tflite.runtime import TfliteRuntime, has_state, is_quantized, settle_shapes
from regression.graph import Graph

_VELA_OPERATOR = "ethos-u"


def describe(path: Path, shapes: Shapes) -> Description:
    file = mended(TfliteFile(path))
    operators = Counter(map(file.kind, file.operators))
    compiled = _VELA_OPERATOR in operators
    inputs = tuple(_port(file, index, dynamic=not compiled) for index in file.inputs)
    inputs = tuple(port._replace(shape=tuple(shapes.get(port.name, port.shape))) for port in inputs)
    unsettled = any(None in port.shape for port in inputs)
    if not unsettled and not compiled:
        settle_shapes(file, shapes)
    outputs = tuple(_port(file, index, dynamic=unsettled) for index in dict.fromkeys(file.outputs))
    others = tuple(name for name, subgraph in file.signatures.items() if subgraph)
    quantized, variables = is_quantized(file), has_state(file)
    return Description("tflite", inputs, outputs, quantized, (), operators, compiled, others, variables)


def read_graph(path: Path, shapes: Shapes, force_float: Collection[str] = ()) -> Graph:
    from regression.frontends.tflite.reader import read

    file = mended(TfliteFile(path))
    return read(file, settle_shapes(file, shapes), force_float)


def open_runtime(path: Path, description: Description, threads: int, provider: str | None) -> FloatRuntime:
    file = mended(TfliteFile(path))
    file.resize(description.input_shapes)
    return TfliteRuntime(file, reference=description.quantized, threads=threads)


def _port(file: TfliteFile, index: int, dynamic: bool) -> FilePort:
    tensor, stored = file.tensor(index), file.tensors[index]
    if tensor.dtype.kind == "O":
        kind = enum_name("TensorType", stored.type)
        raise ModelError(
            f"{file.path}: {tensor.name!r} has the type {kind}. Inputs and outputs must be numbers."
        )
    signature = integers(stored.shapeSignature)
    if not dynamic or len(signature) != len(tensor.shape):
        signature = list(tensor.shape)
    shape = tuple(
        None if declared < 0 else size for declared, size in zip(signature, tensor.shape, strict=True)
    )
    return FilePort(tensor.name, shape, tensor.dtype, tensor.quantization)
