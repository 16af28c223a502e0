"""Versions 4 to 7 of the format as one typed view."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from regression.core.errors import DataError, suggest
from regression.core.result import Array, Quantization
from regression.formats.mlf import files, header, params, schema
from regression.formats.mlf.code import Code
from regression.formats.mlf.files import METADATA, Files
from regression.formats.mlf.schema import SIDECAR

if TYPE_CHECKING:
    from regression.formats.mlf.graph_json import ExecutorGraph


class Port(NamedTuple):
    """An input, output or argument. What the archive does not say is None."""

    name: str
    dtype: str | None = None
    size_bytes: int | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Module:
    """One model or operator library.

    Its `name`, `style`, `executors`, `targets`, `tvm_version`, `workspace_bytes`, `constants_bytes` and
    `io_bytes` are as its metadata declares them.
    """

    name: str
    style: str
    executors: tuple[str, ...]
    targets: tuple[str, ...]
    exported: datetime
    """When it was exported. Old TVM wrote local time and marked it as UTC."""
    tvm_version: str | None
    functions: dict[str, int]
    """The workspace of each operator function, in bytes."""
    io_bytes: int
    files: Files = field(repr=False, compare=False)
    code: Code = field(repr=False, compare=False)
    own: schema.SidecarModule | None = field(repr=False, compare=False)
    """What our exporter recorded of it."""
    workspace_bytes: int = 0
    constants_bytes: int = 0
    inputs: dict[str, Port] = field(default_factory=dict)
    """The `Port` of each input by name. It is empty in version 5 and before TVM 0.11."""
    outputs: dict[str, Port] = field(default_factory=dict)
    """The same for the outputs."""
    sids: tuple[schema.Storage, ...] = ()
    """The buffers of the graph executor."""
    arguments: dict[str, tuple[Port, ...]] = field(default_factory=dict)
    """In the operator style, the `Port`s of each function."""

    @cached_property
    def prefix(self) -> str:
        """How the module's C symbols start. TVM lower-cased the name in headers, and nowhere else."""
        exact = f"tvmgen_{self.name}"
        code = (content for name, content in self.files.items() if name.startswith("codegen/"))
        is_kept = exact.islower() or any(f"{exact}_".encode() in content for content in code)
        return exact if is_kept else exact.lower()

    def _first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.files), None)

    @cached_property
    def header_path(self) -> str | None:
        return self._first(*(f"codegen/host/include/tvmgen_{n}.h" for n in (self.name, self.name.lower())))

    @cached_property
    def header(self) -> header.Header | None:
        """The parsed C header, if it has one."""
        return header.decode(self.files[self.header_path], self.name) if self.header_path else None

    @cached_property
    def parameters(self) -> dict[str, Array]:
        """The tensors of the parameter file. AOT code usually holds its weights itself, leaving none."""
        name = self._first(f"parameters/{self.name}.params")
        return params.decode(self.files[name], name) if name else {}

    @cached_property
    def graph(self) -> ExecutorGraph | None:
        """The parsed JSON of the graph executor, if it has one."""
        name = self._first(
            f"executor-config/graph/{self.name}.graph",
            "executor-config/graph/graph.json",
            "runtime-config/graph/graph.json",
        )
        if name is None:
            return None
        from regression.formats.mlf import graph_json

        return graph_json.decode(self.files[name], name)

    @cached_property
    def text(self) -> str | None:
        """The Relay, Relax or TIR that the code was made from."""
        name = self._first(f"src/{self.name}.relay", "src/relay.txt", "src/tir-1.txt")
        return self.files[name].decode(errors="replace") if name else None


@dataclass(frozen=True)
class Contents:
    """A whole archive. Sizes are sums over its modules, since each has memory of its own."""

    path: Path
    version: int
    """The format's version."""
    modules: dict[str, Module]
    """Each `Module` by name."""
    metadata: dict[str, Any] = field(repr=False)
    """The JSON as it was written."""
    files: Files = field(repr=False)
    """Each file's bytes by path."""
    sidecar: schema.Sidecar | None = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(path, files.load(path))

    @classmethod
    def of(cls, path: Path, found: Files) -> Self:
        try:
            metadata, sidecar = schema.parse_json(found[METADATA], METADATA), None
            if SIDECAR in found:
                sidecar = schema.Sidecar.parse(schema.parse_json(found[SIDECAR], SIDECAR), SIDECAR)
            code, own = Code(found), {each.name: each for each in sidecar.modules} if sidecar else {}
            modules = [_module(each, found, code, own) for each in _module_fields(metadata)]
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        by_name = {each.name: each for each in modules}
        in_execution_order = {name: by_name[name] for name in (*own, *by_name) if name in by_name}
        return cls(path, metadata["version"], in_execution_order, metadata, found, sidecar)

    def module(self, name: str | None = None) -> Module:
        """The named module, or else the first."""
        if name is not None and name not in self.modules:
            raise DataError(f"{self.path} has no module {name!r}. {suggest(name, self.modules)}")
        return next(iter(self.modules.values())) if name is None else self.modules[name]

    @property
    def workspace_bytes(self) -> int:
        """The workspace of all modules."""
        return sum(each.workspace_bytes for each in self.modules.values())

    @property
    def constants_bytes(self) -> int:
        """The constants of all modules."""
        return sum(each.constants_bytes for each in self.modules.values())

    @property
    def io_bytes(self) -> int:
        """The inputs and outputs of all modules."""
        return sum(each.io_bytes for each in self.modules.values())

    @property
    def quantization(self) -> dict[str, Quantization]:
        """Scales by tensor name. Only our own exporter records them."""
        return {
            tensor.name: Quantization.of(tensor.quantization)
            for each in (self.sidecar.modules if self.sidecar else [])
            for tensor in (*each.inputs, *each.outputs, *each.traced)
            if tensor.quantization
        }


def _module_fields(metadata: Any) -> list[Any]:
    """The JSON object of each module: version 7 nests those of full models, and all others are flat."""
    version = metadata.get("version") if isinstance(metadata, dict) else None
    if type(version) is not int or not 4 <= version <= 7:
        raise DataError(f"{METADATA} gives version {version!r:.40}; versions 4 to 7 can be read.")
    modules = metadata.get("modules", {"": metadata})
    if not isinstance(modules, dict) or not modules:
        raise DataError(f"{METADATA} lists no modules.")
    for key, each in modules.items():
        if not isinstance(each, dict) or key not in ("", each.get("model_name")):
            raise DataError(f"{METADATA} lists a module as {key!r:.80} that has another model_name.")
    return list(modules.values())


def _module(values: dict[str, Any], found: Files, code: Code, own: dict[str, schema.SidecarModule]) -> Module:
    is_operator = values.get("style") == "operator"
    fields = (
        schema.Operators.parse(values, METADATA) if is_operator else schema.FullModel.parse(values, METADATA)
    )
    return Module(
        name=fields.model_name,
        style=fields.style,
        executors=tuple(fields.executors or fields.runtimes),
        targets=tuple(fields.target.values() if isinstance(fields.target, dict) else fields.target),
        exported=fields.export_datetime,
        tvm_version=fields.external_dependencies[0].version_spec if fields.external_dependencies else None,
        files=found,
        code=code,
        own=own.get(fields.model_name),
        **(_operator_memory(fields) if isinstance(fields, schema.Operators) else _model_memory(fields)),
    )


def _operator_memory(operators: schema.Operators) -> dict[str, Any]:
    arguments = {
        # Later releases of TVM lost the names, and wrote null.
        name: tuple(
            Port(a.input_binding or f"arg{at}", a.dtype, a.size_bytes, tuple(a.shape))
            for at, a in enumerate(each)
        )
        for name, each in operators.memory.items()
    }
    io_bytes = sum(a.size_bytes for each in operators.memory.values() for a in each)
    return {"functions": dict.fromkeys(arguments, 0), "io_bytes": io_bytes, "arguments": arguments}


def _model_memory(model: schema.FullModel) -> dict[str, Any]:
    devices = model.memory.functions.main
    return {
        "functions": {
            each.function_name: sum(device.workspace_size_bytes for device in each.workspace)
            for each in model.memory.functions.operator_functions
        },
        "io_bytes": sum(each.io_size_bytes for each in devices),
        "workspace_bytes": sum(each.workspace_size_bytes for each in devices),
        "constants_bytes": sum(each.constants_size_bytes for each in devices),
        "inputs": {name: Port(name, p.dtype, p.size) for each in devices for name, p in each.inputs.items()},
        "outputs": {
            name: Port(name, p.dtype, p.size) for each in devices for name, p in each.outputs.items()
        },
        "sids": tuple(model.memory.sids),
    }


def restamped(path: Path, date: datetime) -> Files:
    """The files of a sound archive, with another export date."""
    found = files.load(path)
    metadata = schema.parse_json(found[METADATA], METADATA)
    for each in _module_fields(metadata):
        each["export_datetime"] = date.strftime(schema.DATE_FORMAT)
    return found | {METADATA: schema.dump_json(metadata)}


def restamp(source: Path, target: Path) -> None:
    """Copy an archive, dated now or at SOURCE_DATE_EPOCH."""
    date = files.export_time()
    files.save(restamped(source, date), target, date)
