"""Which tensors of an already quantised file hold codes, and with which parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from onnx import helper

from regression.core.errors import DataError, ModelError
from regression.core.result import Array, Quantization
from regression.frontends.onnx.file import ModelFile
from regression.frontends.onnx.nodes import Op

MICROSOFT = "com.microsoft."
QUANTIZE = ("QuantizeLinear", f"{MICROSOFT}QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", f"{MICROSOFT}DequantizeLinear")
CODE_TYPES = ("int8", "uint8", "int16", "uint16")

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_REARRANGEMENTS = ("Identity", "Transpose", "DepthToSpace", "SpaceToDepth", "Expand", "Tile", "Concat", "Pad")
_SELECTIONS = ("Slice", "Split", "Gather", "Resize", "MaxPool", "ReduceMax", "ReduceMin")
# Codes pass through these with their meaning intact.
MOVES = frozenset([*RESHAPES, *_REARRANGEMENTS, *_SELECTIONS])

# For each quantised operator: the float one that it stands for, where its operands start (codes, scale, zero
# point), and the position of the output's scale.
_UNARY = ("LeakyRelu", "Sigmoid", "Softmax", "AveragePool", "GlobalAveragePool")
QUANTIZED_FORMS: dict[str, tuple[str | None, tuple[int, ...], int]] = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    f"{MICROSOFT}QGemm": ("Gemm", (0, 3), 7),
    f"{MICROSOFT}QLinearAdd": ("Add", (0, 3), 6),
    f"{MICROSOFT}QLinearMul": ("Mul", (0, 3), 6),
    f"{MICROSOFT}QLinearConcat": ("Concat", (), 0),
    **{f"{MICROSOFT}QLinear{name}": (name, (0,), 3) for name in _UNARY},
    # These stay on the host.
    f"{MICROSOFT}QLinearWhere": (None, (1, 4), 7),
    f"{MICROSOFT}QLinearReduceMean": (None, (0,), 3),
}
INTEGER_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def is_quantized(file: ModelFile) -> bool:
    markers = ("quantize", "QLinear", "Integer", "QGemm", "NBits")
    return any(marker.lower() in name.lower() for name in file.operators for marker in markers)


def layout(op: Op) -> tuple[tuple[int, ...], int]:
    """The positions of a quantised operator's operands, and of its output's scale."""
    if op.type == f"{MICROSOFT}QLinearConcat":
        return tuple(range(2, len(op.proto.input), 3)), 0
    return QUANTIZED_FORMS[op.type][1:]


def code_parameters(
    file: ModelFile, constant: Callable[[str], Array | None] | None = None
) -> dict[str, Quantization]:
    """The parameters of each computed tensor of codes. A producer's word counts over a consumer's."""
    reader = _CodeReader(file, constant or file.stored)
    found: dict[str, Quantization] = {}
    for op in file.ops:
        for name, parameters in reader.operands(op):
            found.setdefault(name, parameters)
    for op in reversed(file.ops):
        if op.type in MOVES and op.outputs[0] in found:
            for name in moved(op):
                found.setdefault(name, found[op.outputs[0]])
    for op in file.ops:
        found |= reader.results(op, found)
    return {name: each for name, each in found.items() if reader.constant(name) is None}


def moved(op: Op) -> list[str]:
    """The tensors whose values one of `MOVES` passes on."""
    return list(op.proto.input) if op.type == "Concat" else [op.input_at(0)]


class _CodeReader:
    def __init__(self, file: ModelFile, constant: Callable[[str], Array | None]) -> None:
        self.constant = constant
        self._file = file

    def operands(self, op: Op) -> Iterator[tuple[str, Quantization]]:
        if op.type in DEQUANTIZE:
            places = [(op.input_at(0), op.input_at(1), op.input_at(2))]
        elif op.type in QUANTIZED_FORMS:
            places = [(op.input_at(at), op.input_at(at + 1), op.input_at(at + 2)) for at in layout(op)[0]]
        elif op.type in INTEGER_PRODUCTS:
            places = [(op.input_at(at), "", op.input_at(at + 2)) for at in (0, 1)]
        else:
            return
        for name, scale, zero in places:
            given = self._file.inputs.get(name)
            dtype = helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type) if given else "uint8"
            if parameters := self._parameters(op, scale, zero, dtype):
                yield name, parameters

    def results(self, op: Op, known: dict[str, Quantization]) -> dict[str, Quantization]:
        parameters = None
        if op.type in QUANTIZE:
            dtype = helper.tensor_dtype_to_np_dtype(op.attribute("output_dtype") or 2)
            parameters = self._parameters(op, op.input_at(1), op.input_at(2), dtype)
        elif op.type in QUANTIZED_FORMS and op.input_at(at := layout(op)[1]):
            first = known.get(op.input_at(layout(op)[0][0]))
            parameters = self._parameters(
                op, op.input_at(at), op.input_at(at + 1), first.dtype if first else "uint8"
            )
        elif op.type in INTEGER_PRODUCTS and op.input_at(0) in known:
            second = known.get(op.input_at(1)) if self.constant(op.input_at(1)) is None else None
            parameters = Quantization(
                known[op.input_at(0)].scale * (second.scale if second else 1), dtype="int32"
            )
        elif op.type == "Add" and op.input_at(0) in known and known[op.input_at(0)].dtype == np.int32:
            parameters = known[op.input_at(0)] if self.constant(op.input_at(1)) is not None else None
        elif op.type in MOVES and len({known.get(name) for name in moved(op)}) == 1:
            parameters = known.get(op.input_at(0))
        results = op.outputs if op.type == "Split" else op.outputs[:1]
        return dict.fromkeys(results, parameters) if parameters else {}

    def _parameters(self, op: Op, scale_name: str, zero_name: str, dtype: object) -> Quantization | None:
        """None where the parameters are computed, run along an axis or are of a type that no device has."""
        scale = self.constant(scale_name) if scale_name else np.ones(())
        zero = self.constant(zero_name) if zero_name else np.zeros((), dtype)  # type: ignore[call-overload]
        if scale is None or zero is None or scale.size != 1 or zero.size != 1:
            return None
        if zero.dtype.name not in CODE_TYPES:
            return None
        try:
            return Quantization(scale, zero, dtype=zero.dtype)
        except DataError as error:
            raise ModelError(f"{self._file.path}, node {op.name!r}: {error} Quantise it again.") from None
