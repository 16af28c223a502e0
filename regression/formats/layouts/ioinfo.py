"""`ioinfo.json`: each input's and output's radix, scale and layout. `real = code / (scale * 2**radix)`."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from regression.core.errors import DataError, RegressionError, suggest
from regression.core.result import Quantization
from regression.core.validation import PositiveFloat, PositiveInt, Table
from regression.formats.axes import matching_axis
from regression.formats.layouts import dram
from regression.formats.layouts.files import TensorFormat


class IoInfo(NamedTuple):
    inputs: tuple[TensorFormat, ...]
    outputs: tuple[TensorFormat, ...]

    def find(self, name: str) -> TensorFormat:
        """The tensor of this name, or at `input:N` or `output:N`."""
        known = {f"input:{index}": each for index, each in enumerate(self.inputs)}
        known |= {f"output:{index}": each for index, each in enumerate(self.outputs)}
        known |= {each.name: each for each in self.inputs + self.outputs if each.name}
        if name not in known:
            raise DataError(f"The ioinfo has no tensor {name!r}. {suggest(name, known)}")
        return known[name]


class _IoInfoEntry(Table):
    # `stride` is among the ignored keys: real files hold negative numbers there, wrapped to uint32.
    ignores_unknown_keys = True

    name: str = ""
    shape: list[PositiveInt]
    onnx_shape: list[PositiveInt] | None = None
    data_format: str | None = None
    bitw: Literal[8, 15, 16, 32] | None = None
    ch_dim: int = 1
    radix: int | list[int]
    scale: PositiveFloat | list[PositiveFloat] = 1.0
    stride_npu: list[int] | None = None


def read_ioinfo(path: str | PathLike[str], chip: str | int = "720") -> IoInfo:
    """The file's `inputs` and `outputs` as `TensorFormat`s, which `find(name)` also gives."""
    return parse_ioinfo(read_json(Path(path)), chip, str(path))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise DataError(f"{path} is not JSON: {error}.") from None


def is_ioinfo(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    sides = [document.get("input"), document.get("output")]
    return all(isinstance(nodes, list) and all(isinstance(each, dict) for each in nodes) for nodes in sides)


def parse_ioinfo(document: Any, chip: str | int, where: str) -> IoInfo:
    if not is_ioinfo(document):
        raise DataError(f'{where} is not an ioinfo: expected {{"input": [...], "output": [...]}}.')
    inputs, outputs = (
        tuple(parse_node(node, chip, f"{where}, {side} {index}") for index, node in enumerate(document[side]))
        for side in ("input", "output")
    )
    return IoInfo(inputs, outputs)


def parse_node(fields: Mapping[str, Any], chip: str | int, where: str) -> TensorFormat:
    """One entry of the `input` or `output` list."""
    node, chip = _IoInfoEntry.parse(fields, where), dram.chip_name(chip)
    try:
        return _format(node, chip)
    except RegressionError as error:
        raise DataError(f"{where}: {error}") from None


def _format(node: _IoInfoEntry, chip: str) -> TensorFormat:
    hardware = tuple(node.shape)
    shape = hardware if node.onnx_shape is None else tuple(node.onnx_shape)
    if math.prod(shape) != math.prod(hardware):
        raise DataError(f"shape {node.shape} and onnx_shape {node.onnx_shape} differ in size.")
    layout = dram.layout_name(node.data_format) if node.data_format else None
    dtype = dram.element_type(layout) if layout else np.dtype("int8" if node.bitw in (None, 8) else "int16")
    if dtype.kind == "i" and node.bitw and math.ceil(node.bitw / 8) != dtype.itemsize:
        raise DataError(f"bitw {node.bitw} does not fit {layout or 'integer codes'}.")
    strides = None if node.stride_npu is None else tuple(node.stride_npu)
    if strides is None and len(hardware) in (2, 3):
        # The first axis is the batch here, and the chip appends axes of size 1.
        hardware = (*hardware, 1, 1)[:4]
    if dtype.kind == "f":
        return TensorFormat(node.name, shape, dtype, None, None, layout, hardware, strides, chip)
    try:
        with np.errstate(over="ignore"):
            factor = np.ravel(np.asarray(node.scale, np.float32) * np.exp2(np.asarray(node.radix, float)))
    except ValueError:
        raise DataError("radix and scale have different lengths.") from None
    if not factor.size or not np.all(np.isfinite(factor) & (factor > 0)):
        raise DataError(f"radix {node.radix} and scale {node.scale} give no usable step.")
    axis = None if np.all(factor == factor[0]) else _channel_axis(node.ch_dim, factor.size, shape, hardware)
    quantization = Quantization(1 / factor, 0, axis, dtype)
    factor = factor[0, ...] if axis is None else factor.reshape(quantization.aligned(shape)[0].shape)
    return TensorFormat(node.name, shape, dtype, quantization, factor, layout, hardware, strides, chip)


def _channel_axis(axis: int, channels: int, shape: tuple[int, ...], hardware: tuple[int, ...]) -> int:
    """`ch_dim` as an axis of the ONNX shape. On a rank-1 output it counts the hardware's axes."""
    for counted in (shape, hardware, (1, *shape)):
        if -len(counted) <= axis < len(counted) and counted[axis] == channels:
            found = matching_axis(counted, axis, shape)
            if found is not None:
                return found
    raise DataError(f"{channels} scales do not fit ch_dim {axis} of shape {list(shape)}.")
