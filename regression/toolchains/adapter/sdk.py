"""An adapter with its interpreter and settings, and what it says about itself and its builds."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from regression.core import cache, files
from regression.core.errors import SettingsError, WrongKindError
from regression.core.result import STAGES
from regression.core.validation import PositiveFloat, Table
from regression.model import Model
from regression.toolchains.foreign import Seconds
from regression.toolchains.steps.folders import Folders

Kind = Literal["float onnx", "quantised onnx", "float tflite", "quantised tflite"]


class AdapterSettings(Folders):
    """A `[backends.STAGE]` table."""

    timeout: Seconds = 600
    """Seconds that one sample may take, or `"none"`."""
    build_timeout: Seconds = 3600
    """The same for the build."""
    env: dict[str, str] = {}
    """Variables for the SDK's process."""


@dataclass(frozen=True)
class Sdk:
    """`env` adds to the environment, and None removes a variable.

    `depends` are the files that the tool consists of besides its adapter. With None, builds are cached
    only if the adapter has `DEPENDS`. `source` is a float file to build instead of the model.
    """

    name: str
    file: Path
    python: Sequence[str]
    target: str | None
    options: Mapping[str, Any]
    limits: Mapping[str, AdapterSettings]
    env: Mapping[str, str | None] = field(default_factory=dict)
    depends: Sequence[Path] | None = ()
    source: Path | None = None
    calibrates: bool = True


def _compiles(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None


class Choice(Table):
    """Settings for `regression tune` to try."""

    calibration_method: str | None = None
    options: dict[str, Any] | None = None
    targets: list[str] | None = None
    """The chips on which it is sound. By default it is all."""


class About(Table):
    """What the worker found in the adapter's file."""

    functions: list[str]
    versions: dict[str, str]
    fingerprint: str
    has_depends: bool
    TAKES: Kind | list[Kind] | None = None
    OPTIONS: list[str] | None = None
    LAYERS: Literal["as outputs"] | list[str] = list(STAGES)
    CAVEAT: str | None = None
    ERRORS: list[Annotated[str, _compiles]] = []
    CHOICES: list[Choice] = []
    FORCES: list[Literal["force_float", "force_int16"]] = []


class BuildReport(Table):
    """What `build` returns. Tensors go by the tool's names."""

    compiled: str | None = None
    artifacts: dict[str, str] = {}
    scales: dict[str, Any] = {}
    names: dict[str, str] = {}
    counters: dict[str, int | float] = {}
    rtol: PositiveFloat | None = None
    approximate: bool = False
    cpu_nodes: list[str] | None = None
    layer_counters: dict[str, dict[str, int | float]] = {}


def limits(model: Model, backend: str) -> dict[str, AdapterSettings]:
    """By stage, and under "build" those of all the backend's stages together."""
    tables = {stage: model.settings(stage) for stage in STAGES if model.backend(stage) == backend}
    found = {stage: AdapterSettings.parse(table, f"[backends.{stage}]") for stage, table in tables.items()}
    shared = {key: value for table in tables.values() for key, value in table.items()}
    shared["env"] = {name: value for table in found.values() for name, value in table.env.items()}
    for stage, table in found.items():
        if differing := [name for name, value in table.env.items() if value != shared["env"][name]]:
            raise SettingsError(
                f"[backends.{stage}]: another stage gives env.{differing[0]} another value, and one process "
                "serves them all. Give it one value."
            )
    return found | {"build": AdapterSettings.parse(shared, "[backends]")}


def options(model: Model) -> dict[str, Any]:
    return dict(files.expand_all(dict(model.chip.options)))


def interpreter(model: Model, given: str | Sequence[str]) -> list[str]:
    """The case's `python`: a program on PATH, a path from the case's folder, or a command."""
    program, *rest = [given] if isinstance(given, str) else given
    bare = Path(files.expand(program)).name == files.expand(program)
    found = (bare and shutil.which(files.expand(program))) or model.resolve(program)
    # The interpreter itself may be a link, by which it finds its virtual environment.
    return with_input([str(Path(found).parent.resolve() / Path(found).name), *map(files.expand, rest)])


def with_input(command: list[str]) -> list[str]:
    """A worker reads its standard input, which a container gets only if it is asked for."""
    if Path(command[0]).name in ("docker", "podman") and command[1:2] in (["run"], ["exec"]):
        return [*command[:2], "--interactive", *command[2:]]
    return command


def in_cache(file: Path) -> Path:
    """A copy of one of our files, which a container can see where it cannot see this package."""
    return cache.file_entry("adapter", file.name, None, file.read_bytes)


def require_kind(model: Model, takes: str | Sequence[str]) -> None:
    kinds = [takes] if isinstance(takes, str) else takes
    kind = f"{'quantised' if model.description.quantized else 'float'} {model.description.format}"
    if kind not in kinds:
        raise WrongKindError(
            f"{model.platform} takes a {' or a '.join(map(in_words, kinds))} model, and {model.path.name} "
            f"is a {in_words(kind)} model. Give it one of that kind, or choose another platform."
        )


def in_words(kind: str) -> str:
    return kind.replace("onnx", "ONNX").replace("tflite", "TFLite").replace("pt2", "PyTorch")
