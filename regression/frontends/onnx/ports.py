"""The description of an ONNX file."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import helper

from regression.core.errors import ModelError
from regression.core.runtimes.onnx import OnnxSession
from regression.frontends.description import Description, FilePort, Shapes
from regression.frontends.onnx import codes
from regression.frontends.onnx.file import ModelFile
from regression.frontends.onnx.trace import dimensions, trace


def describe_file(path: Path, shapes: Shapes) -> Description:
    file = ModelFile.load(path)
    _require_loadable(file)
    inputs = [_port(file, each, "Input") for each in file.inputs.values()]
    inputs = [port._replace(shape=tuple(shapes.get(port.name, port.shape))) for port in inputs]
    outputs = list({each.name: _port(file, each, "Output") for each in file.model.graph.output}.values())
    if not any(None in port.shape for port in inputs):
        # Declared output shapes are often stale or symbolic, so a run decides.
        traced = trace(file, {port.name: [size or 0 for size in port.shape] for port in inputs})
        outputs = [port._replace(shape=traced.shape(port.name)) for port in outputs]
    parameters = codes.code_parameters(file)

    def scaled(ports: list[FilePort]) -> tuple[FilePort, ...]:
        return tuple(port._replace(quantization=parameters.get(port.name)) for port in ports)

    quantized = codes.is_quantized(file)
    return Description("onnx", scaled(inputs), scaled(outputs), quantized, file.files, file.operators)


def _require_loadable(file: ModelFile) -> None:
    """The runtime validates far more than the parser does."""
    try:
        OnnxSession(file.path, file.path)
    except ModelError as error:
        custom = [op for op in file.ops if f"{op.proto.domain}:{op.proto.op_type}(" in str(error)]
        if not custom:
            raise
        advice = file.advice_to_end_before(custom)
        raise ModelError(
            f"{file.path} has the custom operator {custom[0].type}, which ONNX Runtime lacks. {advice}"
        ) from None


def _port(file: ModelFile, value: onnx.ValueInfoProto, role: str) -> FilePort:
    element = value.type.tensor_type.elem_type
    dtype = helper.tensor_dtype_to_np_dtype(element) if element else None
    if dtype is None or dtype.isbuiltin != 1 or dtype.kind not in "fiub":
        found = onnx.TensorProto.DataType.Name(element) if element else value.type.WhichOneof("value")
        raise ModelError(
            f"{role} {value.name!r} of {file.path} is not a tensor of NumPy numbers: its type is "
            f"{str(found).lower().removesuffix('_type')}. Export the model with plain numeric tensors."
        )
    shape = dimensions(value)
    if shape is None and role == "Input":
        raise ModelError(
            f"Input {value.name!r} of {file.path} declares no rank. Export the model with its input shapes."
        )
    return FilePort(value.name, (None,) if shape is None else shape, dtype)
