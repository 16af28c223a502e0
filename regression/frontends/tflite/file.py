"""A TFLite flatbuffer: its tensors and operators, and smaller models cut out of it."""

from __future__ import annotations

import copy
import functools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regression.core.errors import ModelError
from regression.core.ir import Tensor
from regression.core.result import Array, Quantization
from regression.frontends.description import Shapes
from regression.frontends.limits import TENSOR_ALLOWANCE, check_size
from regression.frontends.tflite import writing
from regression.frontends.tflite.writing import schema

# Operators whose options name other subgraphs.
_CALLERS = ("CALL_ONCE", "IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")
_WIRING = ("inputs", "outputs", "intermediates")  # the fields of an operator that list tensors


@functools.cache
def _names(enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(), enumeration))
    return {value: name for name, value in members.items() if not name.startswith("_")}


def enum_name(enumeration: str, value: int) -> str:
    return _names(enumeration).get(value, f"UNKNOWN_{value}")


def integers(vector: Iterable[Any] | None) -> list[int]:
    return [] if vector is None else [int(each) for each in vector]


class TfliteFile:
    """Tensors go by their index in the main subgraph. Shapes and constants can be changed in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.content = path.read_bytes()
        try:
            self._model = schema().ModelT.InitFromPackedBuf(self.content, 0)
            self.subgraphs: list[Any] = self._model.subgraphs
            self._model.buffers = self._model.buffers or [schema().BufferT()]
            for subgraph in self.subgraphs:
                self._check(subgraph)
            main = self.subgraphs[0]
            # The subgraph of each signature, by name.
            self.signatures: dict[str, int] = {
                (each.signatureKey or b"").decode(errors="replace"): each.subgraphIndex
                for each in self._model.signatureDefs or ()
            }
        except (struct.error, LookupError, MemoryError, OverflowError, TypeError, ValueError) as error:
            raise ModelError(
                f"{path} is truncated or damaged: it is not a complete TFLite model ({error}). "
                "Export or download it again."
            ) from None
        self.tensors: list[Any] = main.tensors
        self.operators: list[Any] = main.operators
        # A variable may be listed as an input, but no sample feeds it.
        self.inputs = [index for index in integers(main.inputs) if not self.tensors[index].isVariable]
        self.outputs = integers(main.outputs)
        self.names = self._unique_names()
        self.resized = False
        if not self.inputs or not self.outputs:
            raise ModelError(f"{path} has no {'output' if self.inputs else 'input'}. Export it again.")

    def _check(self, subgraph: Any) -> None:
        """Raise for what would make a runtime read outside the file, and mend what only LiteRT minds."""
        subgraph.tensors, subgraph.operators = subgraph.tensors or [], subgraph.operators or []
        ends = integers(subgraph.inputs) + integers(subgraph.outputs)
        used = [index for each in subgraph.operators for index in integers(each.inputs) if index != -1]
        made = [index for each in subgraph.operators for index in integers(each.outputs)]
        if not all(0 <= index < len(subgraph.tensors) for index in ends + used + made):
            raise ValueError("it refers to a tensor that it does not have")
        for operator in subgraph.operators:
            self.kind(operator)
        for tensor in subgraph.tensors:
            shape = integers(tensor.shape)
            if min(shape, default=0) < 0:
                raise ValueError(f"a tensor has the shape {shape}")
            check_size(self.path, "one tensor takes", math.prod(shape), TENSOR_ALLOWANCE)
            self._load(self._model.buffers[tensor.buffer], math.prod(shape) * _dtype(tensor).itemsize, tensor)
            _mend_quantization(tensor.quantization, shape)

    def read_external(self, buffer: Any) -> None:
        """Bring in data that lies after the flatbuffer, as it does in large files."""
        if buffer.offset > 1:
            buffer.data = np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0

    def _load(self, buffer: Any, size: int, tensor: Any) -> None:
        self.read_external(buffer)
        if buffer.data is not None and not len(buffer.data):
            buffer.data = None
        if buffer.data is not None and _is_plain(tensor) and len(buffer.data) < size:
            raise ValueError(f"a constant has {len(buffer.data)} of its {size} bytes")

    def _unique_names(self) -> list[str]:
        """A tensor with no name, or a repeated one, gets its index. Inputs and outputs choose first."""
        names: dict[int, str] = {}
        taken = {""}
        for index in dict.fromkeys([*self.inputs, *self.outputs, *range(len(self.tensors))]):
            name = (self.tensors[index].name or b"").decode(errors="backslashreplace")
            while name in taken:
                name = f"{name or 'tensor'}_{index}"
            names[index] = name
            taken.add(name)
        return [names[index] for index in range(len(self.tensors))]

    def kind(self, operator: Any) -> str:
        """A builtin operator's name in the schema, or a custom one's own."""
        name, code = self.builtin_kind(operator), self._model.operatorCodes[operator.opcodeIndex]
        return (code.customCode or b"CUSTOM").decode(errors="replace") if name == "CUSTOM" else name

    def of_kind(self, kind: str) -> list[Any]:
        return [operator for operator in self.operators if self.kind(operator) == kind]

    def builtin_kind(self, operator: Any) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        return enum_name("BuiltinOperator", max(code.builtinCode, code.deprecatedBuiltinCode))

    def metadata(self, name: str) -> bytes | None:
        for entry in self._model.metadata or ():
            if entry.name == name.encode() and entry.buffer < len(self._model.buffers):
                buffer = self._model.buffers[entry.buffer]
                self.read_external(buffer)
                return None if buffer.data is None else bytes(buffer.data)
        return None

    def is_constant(self, index: int) -> bool:
        stored = self.tensors[index]
        empty = 0 in integers(stored.shape)
        return (empty or self._model.buffers[stored.buffer].data is not None) and not (
            stored.isVariable or index in self.inputs
        )

    def fed(self, operator: Any) -> list[int]:
        """The inputs that an operator has as a model of its own: all but its constants and variables."""
        read = (index for index in dict.fromkeys(integers(operator.inputs)) if index >= 0)
        return [index for index in read if not (self.tensors[index].isVariable or self.is_constant(index))]

    def has_variables(self, operator: Any) -> bool:
        return any(self.tensors[index].isVariable for index in integers(operator.inputs) if index >= 0)

    def is_resource(self, index: int) -> bool:
        return _type_name(self.tensors[index]) == "RESOURCE"

    def tensor(self, index: int) -> Tensor:
        """A type or storage that NumPy lacks gives the dtype `object`, and no data."""
        stored = self.tensors[index]
        shape, dtype = tuple(integers(stored.shape)), _dtype(stored)
        data = None
        if self.is_constant(index):
            data = self._data(stored, shape)
            dtype = np.dtype(object) if data is None else data.dtype
        return Tensor(self.names[index], shape, dtype, _quantization(stored.quantization, dtype), data)

    def _data(self, stored: Any, shape: tuple[int, ...]) -> Array | None:
        count, raw = math.prod(shape), self._model.buffers[stored.buffer].data
        if _type_name(stored) == "INT4" and 2 * len(raw) >= count:
            packed = raw.view(np.int8)
            return np.stack([packed << 4 >> 4, packed >> 4], axis=1).ravel()[:count].reshape(shape)
        if not _is_plain(stored):
            return None
        return np.frombuffer(b"" if raw is None else raw, _dtype(stored), count).reshape(shape).copy()

    def set_constant(self, index: int, values: Array) -> None:
        self.tensors[index].shape = list(values.shape)
        self.tensors[index].buffer = self.new_buffer(values)

    def new_tensor(self, shape: Sequence[int], dtype: Any, data: Array | None = None) -> int:
        self.tensors.append(writing.new_tensor(self._model, shape, dtype, data))
        self.names = self._unique_names()
        return len(self.tensors) - 1

    def new_constant(self, values: Array) -> int:
        return self.new_tensor(values.shape, values.dtype, values)

    def new_operator(
        self, kind: str, inputs: list[int], outputs: list[int], options: str | None = None, **fields: Any
    ) -> Any:
        return writing.new_operator(self._model, kind, inputs, outputs, options, **fields)

    def resize(self, shapes: Shapes) -> None:
        """Give the named inputs these shapes."""
        for index in self.inputs:
            stored = integers(self.tensors[index].shape)
            self.tensors[index].shape = list(shapes.get(self.names[index], stored))
            self.resized |= self.tensors[index].shape != stored

    def new_buffer(self, values: Array) -> int:
        return writing.add_buffer(self._model, values)

    def whole(self, operators: Sequence[Any] = ()) -> bytes:
        """The mended model, with the file's tensor indices, and other operators if any are given."""
        everything = range(len(self.tensors))
        main = self._part(operators or self.operators, self.inputs, self.outputs, everything, {})
        return self._packed([main, *self.subgraphs[1:]])

    def extract(
        self,
        operators: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        changes: Mapping[int, Mapping[str, Any]] | None = None,
    ) -> bytes:
        """A model of some operators. `changes` replaces fields of tensors."""
        lists = (integers(getattr(op, field)) for op in operators for field in _WIRING)
        used = [index for index in dict.fromkeys(index for each in lists for index in each) if index >= 0]
        calls = any(self.kind(operator) in _CALLERS for operator in operators)
        part = self._part(operators, inputs, outputs, used, changes or {})
        return self._packed([part, *(self.subgraphs[1:] if calls else ())])

    def _part(
        self,
        operators: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        used: Sequence[int],
        changes: Mapping[int, Mapping[str, Any]],
    ) -> Any:
        position = {index: n for n, index in enumerate(used)} | {-1: -1}

        def moved(indices: Iterable[int] | None) -> list[int]:
            return [position[index] for index in integers(indices)]

        def rewired(op: Any) -> Any:
            return _with(op, **{field: moved(getattr(op, field)) for field in _WIRING})

        tensors = [_with(self.tensors[n], **{"shapeSignature": None, **changes.get(n, {})}) for n in used]
        ends = {"inputs": moved(inputs), "outputs": moved(outputs)}
        return writing.table("SubGraph", tensors=tensors, operators=list(map(rewired, operators)), **ends)

    def _packed(self, subgraphs: Sequence[Any]) -> bytes:
        model = writing.new_model()

        def with_buffer(tensor: Any) -> Any:
            buffer = self._model.buffers[tensor.buffer]
            if buffer.data is None or tensor.isVariable:
                return _with(tensor, buffer=0, shape=integers(tensor.shape))
            model.buffers.append(buffer)
            return _with(tensor, buffer=len(model.buffers) - 1, shape=integers(tensor.shape))

        def with_code(operator: Any) -> Any:
            version = writing.first_version(self.kind(operator))
            model.operatorCodes.append(
                _with(self._model.operatorCodes[operator.opcodeIndex], version=version)
            )
            return _with(operator, opcodeIndex=len(model.operatorCodes) - 1)

        for each in subgraphs:
            tensors, operators = list(map(with_buffer, each.tensors)), list(map(with_code, each.operators))
            model.subgraphs.append(_with(each, tensors=tensors, operators=operators))
        return writing.serialize(model)


def _with(table: Any, **fields: Any) -> Any:
    changed = copy.copy(table)
    vars(changed).update(fields)
    return changed


def _type_name(stored: Any) -> str:
    return enum_name("TensorType", stored.type)


def _dtype(stored: Any) -> np.dtype[Any]:
    name = _type_name(stored).lower()
    is_native = name in ("bool", "float16", "float32", "float64", "complex64", "complex128") or (
        name.removeprefix("u") in ("int8", "int16", "int32", "int64")
    )
    return np.dtype(name if is_native else object)


def _is_plain(stored: Any) -> bool:
    return stored.sparsity is None and _dtype(stored).kind != "O"


def _mend_quantization(stored: Any, shape: list[int]) -> None:
    """Old converters wrote a filter's channel axis on its bias too, and left zero points out."""
    if stored is None or stored.scale is None or not len(stored.scale):
        return
    count, axis = len(stored.scale), stored.quantizedDimension
    if stored.zeroPoint is None or len(stored.zeroPoint) != count:
        stored.zeroPoint = np.resize(np.array(integers(stored.zeroPoint)[:1] or [0], np.int64), count)
    if count == 1:
        stored.quantizedDimension = 0
    elif not 0 <= axis < len(shape) or shape[axis] != count:
        if count not in shape:
            raise ValueError(f"a tensor of shape {shape} has {count} scales")
        stored.quantizedDimension = shape.index(count)


def _quantization(stored: Any, dtype: np.dtype[Any]) -> Quantization | None:
    if stored is None or stored.scale is None or dtype.kind not in "iu":
        return None
    scales = np.asarray(stored.scale, np.float64)
    if not np.any(scales > 0) or not np.all(np.isfinite(scales) & (scales >= 0)):
        return None
    # A dead channel may have the scale 0. The least float32 gives the same multiplier, which is zero.
    scales = np.maximum(scales, np.finfo(np.float32).smallest_subnormal)
    return Quantization(scales, stored.zeroPoint, stored.quantizedDimension, dtype)
