"""The settings that `regression.load` and a case file share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from regression.core.result import STAGES
from regression.core.validation import PositiveInt, Table, keys_from
from regression.graph import platforms
from regression.model.kernels import KernelSettings

DEFAULT_TOOLCHAIN = "builtin"
DEFAULT_BACKENDS = {"float": "runtime", "fixed": "reference", "csim": "csim", "hardware": "hardware"}


class ChipTable(platforms.PlatformChanges):
    """A `[chips.NAME]` table."""

    toolchain: str | None = None
    """An adapter's Python file, from the case's folder."""
    options: dict[str, Any] = {}
    """Settings for a vendor's toolchain or an adapter."""
    python: str | list[str] | None = None
    """The interpreter that has the SDK: a program, a path or a command."""
    version: str | None = None
    """The release of a vendor's toolchain, as installed with `NAME==VERSION`. By default, the pinned one."""


@dataclasses.dataclass(frozen=True)
class Chip:
    """A resolved platform. `file` and `python` are as the case wrote them."""

    number_format: platforms.Platform
    toolchain: str = DEFAULT_TOOLCHAIN
    target: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    file: str | None = None
    python: str | list[str] | None = None
    version: str | None = None
    backends: Mapping[str, str] = dataclasses.field(default_factory=DEFAULT_BACKENDS.copy)
    """By stage, where the case has no `use`."""

    def to_json(self) -> dict[str, Any]:
        """What a golden depends on. Where the tools are installed is no part of it."""
        own = {"toolchain": self.toolchain, "target": self.target, "options": self.options}
        return self.number_format.to_json() | ({} if self.toolchain == DEFAULT_TOOLCHAIN else own)


def backend_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """A `[backends.STAGE]` table without the keys that every backend takes."""
    return {key: value for key, value in table.items() if key not in ("use", "versions")}


def _backend_table(table: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(table.get("use", ""), str):
        raise ValueError("`use` takes the name of a backend")
    versions = table.get("versions", {})
    if not isinstance(versions, dict) or not all(isinstance(each, str | list) for each in versions.values()):
        raise ValueError('`versions` takes texts by name, as in { cmsis_nn = "7.0" }')
    return table


_BackendTable = Annotated[dict[str, Any], _backend_table]


class ModelOptions(Table):
    shapes: dict[str, list[PositiveInt]] = {}
    """The shape of each input that has dynamic dimensions. By default the samples settle it."""
    signature: str | None = None
    """Which signature of a TFLite file to run."""
    outputs: list[str] = []
    """Tensors of an ONNX or TFLite file at which the model ends, in place of its own outputs."""
    state: dict[str, str] | None = None
    """Each input that an output feeds at the next step. Even when empty, it makes the samples a sequence."""
    force_float: list[str] = []
    """Nodes that stay in float: on the CPU, or in the float type of a vendor's chip."""
    force_int16: list[str] = []
    """Nodes that stay on the device with 16-bit weights and results."""
    calibration_method: Literal["minmax", "percentile", "mse"] = "minmax"
    """How a tensor's range is chosen from the calibration samples."""
    chips: dict[str, ChipTable] = {}
    """Platforms of your own, by name."""
    kernels: dict[str, KernelSettings] = {}
    """Your own C functions, by node or operator type."""
    backends: Annotated[dict[str, _BackendTable], keys_from(STAGES)] = {}
    """By stage, `use`, the settings of the backend that it names, and `versions` to record, by name."""
