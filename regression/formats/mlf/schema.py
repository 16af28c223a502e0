"""The JSON files of an archive, as written. Unknown keys are ignored, since TVM added some silently."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from regression.core.errors import DataError, SettingsError
from regression.core.validation import Before, Table, sized, within

DATE_FORMAT = "%Y-%m-%d %H:%M:%SZ"
SIDECAR = "regression.json"
NO_OPERATION = "__nop"
"""The function of a reshape whose result shares its input's storage."""

Size = Annotated[int, within(0, (1 << 48) - 1)]
Shape = Annotated[list[Size], sized(0, 32)]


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


class Record(Table):
    ignores_unknown_keys = True

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        if not isinstance(values, dict):
            raise DataError(f"{where} is malformed: it holds no JSON object.")
        try:
            return super().parse(values, f"{where} is malformed")
        except SettingsError as error:
            raise DataError(f"{error!s:.500}") from None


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


def _date(text: object) -> datetime:
    date = datetime.fromisoformat(str(text))
    if date.tzinfo is None:
        raise ValueError("expected a time zone")
    return date


class Dependency(Record):
    version_spec: str | None = None


class ModuleFields(Record):
    model_name: str
    export_datetime: Annotated[datetime, Before(_date)]
    style: Literal["full-model", "operator"]
    target: dict[str, str] | list[str]
    executors: list[str] = []
    runtimes: list[str] = []
    """The executors' name in version 4."""
    external_dependencies: list[Dependency] = []


class Functions(Record):
    main: list[Main]
    """One for each device."""
    operator_functions: list[Function]


class ModelMemory(Record):
    functions: Functions
    sids: list[Storage] = []


class FullModel(ModuleFields):
    memory: ModelMemory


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
