"""What a toolchain, a backend and a board provide."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from regression.core import registry
from regression.core.build import Build
from regression.core.errors import SettingsError, suggest
from regression.core.result import STAGES, Batch, Result, Tensors
from regression.core.validation import Table
from regression.model.counters import RunningCounters
from regression.model.model import Model
from regression.targets import boards
from regression.targets.boards import Board as Board
from regression.targets.boards import Device

_T = TypeVar("_T")

Runner = Callable[[Batch], Result]
"""A stage that is open. It carries a sequence on, and its counters cover all since a batch started at 0."""

TOOLCHAIN_SETTINGS = ("force_float", "force_int16", "calibration_method", "kernels", "options", "python")


@dataclass(frozen=True)
class Toolchain:
    """Turns a model into a `Build`. A backend of the same name is the default for the stages it serves."""

    build: Callable[[Model], Build]
    """Quantises and compiles a model."""
    targets: tuple[str, ...] = ()
    """Its platforms are `NAME-TARGET` for each of these, or else `NAME`."""
    formats: tuple[str, ...] = ("onnx", "tflite")
    """The kinds of model file that it takes, which a sweep then generates."""
    applies: tuple[str, ...] = TOOLCHAIN_SETTINGS
    """The case keys and chip keys that it applies. A case that sets another for it is refused."""
    stages: tuple[str, ...] = STAGES
    """The stages that the backend of its name takes by default, of those that it can run."""
    optional: bool = False
    """A runtime that takes the float file, such as your firmware, does without its build."""


@dataclass(frozen=True)
class Backend:
    """A way to run stages, chosen with `use = "NAME"`. It has either `infer` or `open`."""

    infer: Callable[[str, Model, Tensors, int], Result] | None = None
    """A function like the hook. A sequence reaches it in one call."""
    stages: tuple[str, ...] = STAGES
    """The stages that it can run."""
    build: Callable[[Model], Build | None] | None = None
    """Asked for the build before the platform's toolchain. None from it leaves the build to that."""
    free_layers: bool = False
    """Layers cost little more than outputs, so they are compared on as many samples as fit in memory."""
    recording: bool = False
    """It answers with samples that were recorded earlier, so diagnosis does not try others."""
    on_boards: bool = False
    """It runs on `model.device`, which the results then record."""
    portable: bool = False
    """It runs any integer graph, so a reproducer can run one node on it again."""
    runs_archive: Callable[[str, Model], bool] | None = None
    """Whether a stage runs the build's archive, which `test_mlf` then judges. Default: if it is portable."""
    open: Callable[[str, Model], AbstractContextManager[Runner]] | None = None
    """A context manager that sets a stage up once, and yields a function from a `Batch` to a `Result`."""
    settings: type[Table] | Collection[str] | None = None
    """The keys of its `[backends.STAGE]` table, which is then checked as the case is read."""
    applies: tuple[str, ...] = ("templates",)
    """The case keys that it applies, beside those of the toolchain."""
    replaces_toolchain: Callable[[str, Mapping[str, Any]], bool] | None = None
    """Whether, with this stage's table, `build` gives a build and the toolchain's keys go unread."""

    def __post_init__(self) -> None:
        if (self.infer is None) == (self.open is None):
            raise SettingsError("A Backend needs either `infer` or `open`.")

    def check(self, stage: str, table: Mapping[str, Any]) -> None:
        where = f"[backends.{stage}]"
        if isinstance(self.settings, type):
            self.settings.parse(table, where)
        elif self.settings is not None and (unknown := [key for key in table if key not in self.settings]):
            raise SettingsError(f"{where}: unknown key {unknown[0]!r}. {suggest(unknown[0], self.settings)}")

    def opened(self, stage: str, model: Model) -> AbstractContextManager[Runner]:
        return self.open(stage, model) if self.open else _call_by_call(self.infer, stage, model)


def opened_board(board: Board[Model], device: Device, model: Model) -> AbstractContextManager[Runner]:
    """A runner for a board that has `open` or `run`."""
    return board.open(device, model) if board.open else _call_by_call(board.run, device, model)


def _call_by_call(
    function: Callable[[_T, Model, Tensors, int], Result] | None, where: _T, model: Model
) -> AbstractContextManager[Runner]:
    """A runner for a function that keeps nothing from one call to the next."""
    assert function is not None
    counters = RunningCounters()

    def run(batch: Batch) -> Result:
        result = function(where, model, batch.inputs, batch.dump_level)
        if not isinstance(result, Result):
            raise SettingsError(
                f"The backend for {where} returned {type(result).__name__}. Return a regression.Result."
            )
        return counters.including(batch, result)

    return contextlib.nullcontext(run)


def toolchain(name: str) -> Toolchain:
    return registry.load("toolchains", name, Toolchain)


def backend(name: str | None) -> Backend | None:
    """None for a name that only a hook can answer to."""
    return registry.load("backends", name, Backend) if name and name in registry.entries("backends") else None


def backend_for(stage: str, name: str) -> Backend | None:
    """A stage that ran another stage's backend would compare a result with itself, so that is refused."""
    found = backend(name)
    if found and stage not in found.stages:
        known = {other: backend(other) for other in registry.entries("backends")}
        able = ", ".join(repr(other) for other, one in known.items() if one and stage in one.stages)
        raise SettingsError(f"[backends.{stage}]: use = {name!r} cannot run this stage. These can: {able}.")
    return found


def board(scheme: str) -> Board[Model]:
    return boards.registered(scheme)
