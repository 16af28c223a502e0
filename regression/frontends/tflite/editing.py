"""Edited copies of a TFLite file, for other people's tools."""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from regression.core.errors import SettingsError, suggest
from regression.core.ir import Graph
from regression.core.result import TensorSpec
from regression.frontends import endings
from regression.frontends.tflite.file import TfliteFile, integers
from regression.frontends.tflite.mending import mended
from regression.frontends.tflite.runtime import settle_shapes
from regression.frontends.tflite.writing import schema, serialize

# Where the schema's Model table lists these two vectors.
_SUBGRAPHS, _SIGNATURES = 8, 18


def write_static(
    path: Path, target: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, int]:
    """A file that is static already stays as it is, byte for byte."""
    file = mended(TfliteFile(path))
    indices = {name: index for index, name in enumerate(file.names)}
    wanted = [indices[spec.name] for spec in outputs]
    content = file.content
    if wanted != file.outputs or any(-1 in integers(tensor.shapeSignature) for tensor in file.tensors):
        if any(file.tensor(indices[spec.name]).shape != spec.shape for spec in inputs):
            settle_shapes(file, {spec.name: spec.shape for spec in inputs})
        content = _unmended(file, wanted)
    target.write_bytes(content)
    return indices


def _unmended(file: TfliteFile, outputs: list[int]) -> bytes:
    """The file as it was stored, with these outputs and the shapes that `file` has now."""
    model = schema().ModelT.InitFromPackedBuf(file.content, 0)
    main = model.subgraphs[0]
    for index, tensor in enumerate(main.tensors):
        tensor.shapeSignature = None
        if not file.is_constant(index):
            tensor.shape = integers(file.tensors[index].shape)
    for buffer in model.buffers or ():
        file.read_external(buffer)
    if outputs != file.outputs:
        main.outputs, model.signatureDefs = outputs, None
    return serialize(model)


def with_signature(path: Path, signature: str) -> bytes:
    """Runtimes and chips run a file's first subgraph. Only eight bytes change, so goldens hold anywhere."""
    file = TfliteFile(path)
    if signature not in file.signatures:
        raise SettingsError(f"{path} has no signature {signature!r}. {suggest(signature, file.signatures)}")
    index = file.signatures[signature]
    if not 0 <= index < len(file.subgraphs):
        raise SettingsError(f"The signature {signature!r} of {path} has no subgraph. Export it again.")
    content, table = bytearray(file.content), schema().Model.GetRootAs(file.content)._tab
    subgraphs, signatures = (table.Vector(table.Offset(each)) for each in (_SUBGRAPHS, _SIGNATURES))
    # An entry is the distance from itself to its table, and a vector's length comes just before it.
    (distance,) = struct.unpack_from("<I", content, subgraphs + 4 * index)
    struct.pack_into("<I", content, subgraphs, distance + 4 * index)
    struct.pack_into("<I", content, signatures - 4, 0)
    return bytes(content)


def end_at(path: Path, target: Path, outputs: Sequence[str]) -> Sequence[Path]:
    """Dynamic dimensions stay so. A TFLite file has no data files to return."""
    file = TfliteFile(path)
    written = {file.names[index]: index for op in file.operators for index in integers(op.outputs)}
    endings.require_computed(outputs, written, path.name)
    last = [written[name] for name in outputs]
    operators, read = _upstream(file, last, file.inputs)
    kept = {
        index: {"name": name, "shapeSignature": file.tensors[index].shapeSignature}
        for index, name in enumerate(file.names)
    }
    target.write_bytes(file.extract(operators, [index for index in file.inputs if index in read], last, kept))
    return ()


class TfliteCutter:
    """It reads the file unmended, since a toolchain's fault may lie in what mending removes."""

    def __init__(self, path: Path, graph: Graph) -> None:
        self._file, self._graph = TfliteFile(path), graph

    def write(self, path: Path, output: str, known: Collection[str] = ()) -> dict[str, str]:
        file, last = self._file, self._file.names.index(output)
        ends = {*file.inputs, *(index for index, name in enumerate(file.names) if name in known)} - {last}
        operators, inputs = _upstream(file, [last], ends)
        # A name that the file repeats or lacks would be numbered differently in the cut.
        changes: dict[int, dict[str, Any]] = {index: {"name": name} for index, name in enumerate(file.names)}
        for index, name in enumerate(file.names):
            if (tensor := self._graph.tensors.get(name)) and tensor.data is None:
                changes[index]["shape"] = list(tensor.shape)
        path.write_bytes(file.extract(operators, inputs, [last], changes))
        return {file.names[index]: file.names[index] for index in inputs}


cutter = TfliteCutter


def _upstream(file: TfliteFile, last: Collection[int], ends: Collection[int]) -> tuple[list[Any], list[int]]:
    """The operators and inputs behind some tensors. A variable brings its set-up and its writers along."""
    producers = {index: operator for operator in file.operators for index in integers(operator.outputs)}
    kept, seen, waiting = set(), set(), list(last)
    while waiting:
        if (index := waiting.pop()) in seen or index < 0:
            continue
        seen.add(index)
        needed = [producers[index]] if index in producers and index not in ends else []
        if file.is_resource(index):
            needed += [operator for operator in file.operators if _maintains(file, operator, index)]
        for operator in needed:
            kept.add(id(operator))
            waiting += integers(operator.inputs)
    return [operator for operator in file.operators if id(operator) in kept], sorted(seen.intersection(ends))


def _maintains(file: TfliteFile, operator: Any, variable: int) -> bool:
    kind = file.kind(operator)
    return kind == "CALL_ONCE" or (kind == "ASSIGN_VARIABLE" and operator.inputs[0] == variable)
