"""The JSON files of an archive, as written. Unknown keys are ignored, since TVM added some silently."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from regression.core.errors import DataError

DATE_FORMAT = "%Y-%m-%d %H:%M:%SZ"
SIDECAR = "regression.json"
NO_OPERATION = "__nop"
"""The function of a reshape whose result shares its input's storage."""

Size = Annotated[int, Field(ge=0, lt=1 << 48)]
Shape = Annotated[list[Size], Field(max_length=32)]


def parse_json(content: bytes, name: str) -> Any:
    try:
        values = json.loads(content)
        # Python lets half a surrogate pair through, which then can be neither printed nor saved.
        json.dumps(values, ensure_ascii=False).encode()
    except (ValueError, RecursionError, MemoryError) as error:
        raise DataError(f"{name} is truncated or no JSON ({error}). Export the archive again.") from None
    return values


def dump_json(values: Any) -> bytes:
    return json.dumps(values, indent=2, sort_keys=True).encode() + b"\n"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True, protected_namespaces=())

    @classmethod
    def parse(cls, values: Any, name: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "the top level"
            raise DataError(f"{name} is malformed at {key!r:.200}: {first['msg']}.") from None


class PortSize(Record):
    dtype: str
    size: Size


class WorkspaceSize(Record):
    workspace_size_bytes: Size


class Main(WorkspaceSize):
    constants_size_bytes: Size
    io_size_bytes: Size
    inputs: dict[str, PortSize] = {}
    outputs: dict[str, PortSize] = {}


class Function(Record):
    function_name: str
    workspace: list[WorkspaceSize]


class Storage(Record):
    """One buffer of the graph executor."""

    storage_id: Size
    size_bytes: Size
    input_binding: str | None = None


class Argument(Record):
    size_bytes: Size
    shape: Shape
    dtype: str
    input_binding: str | None


class ModuleFields(Record):
    model_name: str
    export_datetime: AwareDatetime = Field(strict=False)
    style: Literal["full-model", "operator"]
    target: dict[str, str] | list[str]
    executors: list[str] = Field([], validation_alias=AliasChoices("executors", "runtimes"))
    tvm_version: str | None = Field(
        None, validation_alias=AliasPath("external_dependencies", 0, "version_spec")
    )


class FullModel(ModuleFields):
    devices: list[Main] = Field(validation_alias=AliasPath("memory", "functions", "main"))
    functions: list[Function] = Field(validation_alias=AliasPath("memory", "functions", "operator_functions"))
    sids: list[Storage] = Field([], validation_alias=AliasPath("memory", "sids"))


class Operators(ModuleFields):
    memory: dict[str, list[Argument]]


class SidecarTensor(Record):
    name: str
    shape: Shape
    dtype: str
    order: list[int] | None = None
    quantization: dict[str, Any] | None = None


class SidecarModule(Record):
    """A module's tensors under their real names, in argument order."""

    name: str
    inputs: list[SidecarTensor]
    outputs: list[SidecarTensor]
    traced: list[SidecarTensor] = []
    has_state: bool = False


class UserSource(Record):
    """How to compile one file of a user's kernel. `stages` is None where it applies to all."""

    path: str
    wrapper: str
    includes: list[str]
    flags: list[str]
    stages: list[str] | None


class Sidecar(Record):
    """What our exporter knows and the format has no field for. Modules are in execution order."""

    modules: list[SidecarModule]
    user_sources: list[UserSource] = []
