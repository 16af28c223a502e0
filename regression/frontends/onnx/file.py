"""Loading an ONNX file, and assembling runnable models from its nodes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, helper, numpy_helper

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.frontends import endings
from regression.frontends.description import Shapes
from regression.frontends.limits import check_files
from regression.frontends.onnx import nodes
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.unsigned import without_saturation

_OLDEST_OPSET = 7
# Before this version of the format, every initialiser had to be listed as an input too.
_OLDEST_IR = 4


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A model with its external data read in, its functions inlined and its nodes in order.

    `original_names` are the file's tensors. Inlining adds others, and makes the model `rewritten`.
    """

    path: Path
    model: onnx.ModelProto
    files: tuple[Path, ...]
    original_names: frozenset[str]
    operators: dict[str, int]
    rewritten: bool

    @classmethod
    def load(cls, path: Path) -> ModelFile:
        model = _parse(path)
        files = _load_external_data(path, model)
        names = frozenset(nodes.definitions(model.graph))
        operators = Counter(nodes.type_of(node) for node in nodes.all_nodes(model.graph.node))
        if has_functions := bool(model.functions):
            try:
                _share_opsets(model)
                model = onnx.inliner.inline_local_functions(model, convert_version=True)
            except (RuntimeError, onnx.checker.ValidationError) as error:
                raise ModelError(f"{path} has a bad function: {error}. Export the model again.") from None
        file = cls(path, model, files, names, dict(sorted(operators.items())), has_functions)
        file._validate()
        return file

    @functools.cached_property
    def opset(self) -> int:
        versions = [each.version for each in self.model.opset_import if each.domain in ("", "ai.onnx")]
        return max(versions, default=onnx.defs.onnx_opset_version())

    @functools.cached_property
    def ops(self) -> list[Op]:
        return nodes.named(nodes.in_order(list(self.model.graph.node)))

    @functools.cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs}

    @functools.cached_property
    def initializers(self) -> dict[str, onnx.TensorProto]:
        return {each.name: each for each in self.model.graph.initializer}

    @functools.cached_property
    def inputs(self) -> dict[str, onnx.ValueInfoProto]:
        """An initialiser that is also listed as an input counts as a constant."""
        return {each.name: each for each in self.model.graph.input if each.name not in self.initializers}

    @functools.cached_property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.model.graph.output))

    def stored(self, name: str) -> Array | None:
        """The value of an initialiser or a Constant node."""
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        op = self.producers.get(name)
        if op and op.type == "Identity":
            return self.stored(op.input_at(0))
        value: Array | None = op.attribute("value") if op and op.type == "Constant" else None
        return value

    def assemble(
        self,
        ops: Iterable[Op],
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        initializers: Sequence[onnx.TensorProto] | None = None,
    ) -> onnx.ModelProto:
        """A model of these nodes under the file's opsets. By default it has the constants that they read."""
        graph = helper.make_graph([], "part", inputs, outputs, initializers)
        read = {port.name for port in outputs}
        for op in ops:
            graph.node.append(op.proto)
            graph.node[-1].name = op.name
            read.update(op.inputs)
        if initializers is None:
            graph.initializer.extend(tensor for name, tensor in self.initializers.items() if name in read)
            sparse = self.model.graph.sparse_initializer
            graph.sparse_initializer.extend(tensor for tensor in sparse if tensor.values.name in read)
        versions = {
            "" if each.domain == "ai.onnx" else each.domain: each.version for each in self.model.opset_import
        }
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        ir_version = max(self.model.ir_version, _OLDEST_IR)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)

    def with_outputs(self, outputs: Iterable[str]) -> onnx.ModelProto:
        """The whole model for ONNX Runtime, with these outputs, whose types it infers.

        Dynamic dimensions stay so: with them fixed, a branch that is never taken could fail to load.
        """
        untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
        return without_saturation(self.assemble(self.ops, list(self.inputs.values()), untyped))

    def with_shapes(self, shapes: Shapes, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The whole model, with inputs of these shapes."""
        inputs = [
            helper.make_tensor_value_info(name, declared.type.tensor_type.elem_type, shapes[name])
            for name, declared in self.inputs.items()
        ]
        return self.assemble(self.ops, inputs, outputs)

    def advice_to_end_before(self, blocking: Collection[Op]) -> str:
        return endings.advice(self.ops, blocking, self.inputs, self.outputs)

    def _validate(self) -> None:
        known = nodes.defined(self.model.graph)
        used = [name for op in self.ops for name in op.inputs] + self.outputs
        problem = None
        if self.opset < _OLDEST_OPSET:
            raise ModelError(
                f"{self.path} uses opset {self.opset}, and the oldest one supported is {_OLDEST_OPSET}. "
                "Convert it with onnx.version_converter."
            )
        if len(self.ops) < len(self.model.graph.node):
            problem = "its nodes form a cycle"
        elif missing := [name for name in used if name not in known]:
            problem = f"nothing produces the tensor {missing[0]!r}"
        elif not self.inputs or not self.outputs:
            problem = f"it has no {'outputs' if self.inputs else 'inputs'}"
        if problem:
            raise ModelError(f"{self.path} is not a valid model: {problem}. Export it again.")


def _parse(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    # Opsets follow the graph in the file, so one that is cut just after the graph still parses.
    if not model.HasField("graph") or not model.opset_import or not _has_valid_text(model):
        raise ModelError(
            f"{path} is not a valid ONNX or TFLite model: it is truncated, damaged or another kind of file. "
            "Export or download it again."
        )
    return model


def _share_opsets(model: onnx.ModelProto) -> None:
    """The inliner leaves a function alone if it names other opsets than the model does.

    One whose operators mean the same in both gets the model's. Any other is left to the version converter.
    """
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            if opset.domain not in versions:
                versions[opset.domain] = opset.version
                model.opset_import.append(opset)
            used = [node for node in nodes.all_nodes(function.node) if node.domain == opset.domain]
            if all(_since(node, opset.version) == _since(node, versions[opset.domain]) for node in used):
                opset.version = versions[opset.domain]


def _since(node: onnx.NodeProto, version: int) -> int | None:
    """The opset that last changed this operator, or None for one that is not standard."""
    try:
        return int(onnx.defs.get_schema(node.op_type, version, node.domain).since_version)
    except onnx.defs.SchemaError:
        return None


def _has_valid_text(message: Message) -> bool:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name == "doc_string":
            continue
        value = getattr(message, field.name)
        if isinstance(value, Message):
            value = [value] if message.HasField(field.name) else []
        for each in [value] if isinstance(value, str | bytes) else value:
            if not (isinstance(each, str) or (isinstance(each, Message) and _has_valid_text(each))):
                return False
    return True


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    bodies = [node for function in model.functions for node in function.node]
    for node in nodes.all_nodes([*model.graph.node, *bodies]):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
        for graph in nodes.subgraphs(node):
            yield from graph.initializer


def _load_external_data(path: Path, model: onnx.ModelProto) -> tuple[Path, ...]:
    tensors = [each for each in _tensors(model) if external_data_helper.uses_external_data(each)]
    places = [{entry.key: entry.value for entry in each.external_data} for each in tensors]
    files = tuple(dict.fromkeys(path.parent / place.get("location", "") for place in places))
    check_files(path, files)
    for tensor, place in zip(tensors, places, strict=True):
        tensor.raw_data = _read_range(path, path.parent / place["location"], place)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return files


def _read_range(model: Path, file: Path, place: dict[str, str]) -> bytes:
    size = file.stat().st_size
    offset, length = place.get("offset", "0"), place.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal()) or int(offset) + int(length) > size:
        raise ModelError(
            f"The external data file {file} has {size:,} bytes, but {model} reads {length} from offset "
            f"{offset}. It is truncated or a Git LFS pointer: fetch it again."
        )
    with file.open("rb") as stream:
        stream.seek(int(offset))
        return stream.read(int(length) or -1)
