"""Kinds of board, and the URLs that name a board of each."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote

from regression.core import registry
from regression.core.errors import SettingsError, suggest
from regression.core.files import C_SOURCES
from regression.core.result import Batch, Result, Tensors
from regression.core.validation import Table
from regression.targets.boards.device import Device

if TYPE_CHECKING:
    from regression.formats.layouts import TensorFormat
    from regression.targets.boards.microcontroller import Microcontroller

DEFAULT = "unicorn://cortex-m4"

_Model = TypeVar("_Model")  # `regression.Model`, which is in a layer above this one


class CompiledModel(NamedTuple):
    """`name` is what a user's copy of the file at `path` is called."""

    path: Path
    name: str
    details: Mapping[str, str]
    counters: Mapping[str, float]


class FileRun(NamedTuple):
    """A file to run on the pool `url`. `samples` reads the samples once the file's inputs are known."""

    path: Path
    url: str
    host: str | None
    settings: Mapping[str, Any]
    samples: Callable[[Sequence[TensorFormat]], Tensors]


@dataclass(frozen=True)
class Board(Generic[_Model]):
    """A kind of device, chosen by the scheme of its URL. It has `run`, `open` or `microcontroller`."""

    run: Callable[[Device, _Model, Tensors, int], Result] | None = None
    """Runs samples while the board is leased. A sequence reaches it in one call."""
    prepare: Callable[[Device, _Model], object] | None = None
    """Slow work, such as compiling, that is done before the lease so that no board stands idle."""
    reset: Callable[[Device, _Model], None] | None = None
    """Revives a board that hung."""
    probe: Callable[[Device, str | None], str] | None = None
    """For `regression doctor`: what answers at the device on this host."""
    targets: tuple[str, ...] = ()
    """The only targets that a URL may name, the default first."""
    formats: tuple[str, ...] = ("onnx", "tflite")
    """The kinds of model file that it takes: `"onnx"`, `"tflite"`, and `"vela"` for what Vela compiled."""
    emulator: bool = False
    """Each user starts one of its own, so there is no lease."""
    open: Callable[[Device, _Model], AbstractContextManager[Callable[[Batch], Result]]] | None = None
    """A context manager that loads the model once, and yields a function from a `Batch` to a `Result`."""
    microcontroller: type[Microcontroller[Any]] | None = None
    """For a board that runs firmware: our generated code, and a user's runtime with `use = "firmware"`."""
    settings: type[Table] | None = None
    """Its keys in `[backends.hardware]`, which are then checked as the case is read."""
    example: str | None = None
    """For a kind whose URL must name a target: a URL to show when one does not."""
    compile: Callable[[Device, _Model], CompiledModel] | None = None
    """For `regression run --compile-only`: compiles the model for the device, which need not be there."""
    own_files: Mapping[str, Callable[[FileRun], tuple[Result, list[TensorFormat]]]] = field(
        default_factory=dict
    )
    """For `regression run`, by suffix: runs a file that only this board can read, and names its outputs."""
    whole_sequences: bool = False
    """What `open` yields keeps no state between batches, so a sequence reaches it in one."""

    def __post_init__(self) -> None:
        if (self.run and self.open) or not (self.run or self.open or self.microcontroller):
            raise SettingsError("A Board needs one of `run`, `open` and `microcontroller`.")


def registered(scheme: str) -> Board[Any]:
    return registry.load("boards", scheme, Board)


def every_kind() -> dict[str, Board[Any]]:
    """By scheme. This imports them all."""
    return {scheme: registered(scheme) for scheme in registry.entries("boards")}


def parse(url: str) -> tuple[Device, ...]:
    """The devices of a comma-separated pool. Any one of them may be given the work."""
    pool = tuple(_device(part.strip()) for part in re.split(r",(?=\s*[\w+.-]+://)", url))
    if len({device.scheme for device in pool}) > 1:
        raise SettingsError(
            f"The pool {url!r} mixes kinds of board, so one could stand in for another unnoticed. To run a "
            "case on each, list them in its `devices`."
        )
    return pool


def _device(url: str) -> Device:
    match = re.fullmatch(r"([\w+.-]+)://([^?]*)(?:\?(.*))?", url)
    if not match:
        raise SettingsError(f"{url!r} is not a device URL. Write it like {DEFAULT} or serial:///dev/ttyACM0.")
    scheme, target = match[1], unquote(match[2])
    if scheme not in (schemes := registry.entries("boards")):
        raise SettingsError(f"{url}: unknown kind of board {scheme!r}. {suggest(scheme, schemes)}")
    board = registered(scheme)
    if board.targets:
        target = target.rstrip("/") or board.targets[0]
        if target not in board.targets:
            known = ", ".join(board.targets)
            raise SettingsError(f"{url}: {scheme} cannot emulate {target!r}. Choose from {known}.")
    if board.example and not target:
        raise SettingsError(f"{url} names no board. Write it like {board.example}.")
    try:
        # A plus sign stays one: it is common in paths and never means a space here.
        options = parse_qsl((match[3] or "").replace("+", "%2B"), keep_blank_values=True, strict_parsing=True)
    except ValueError:
        raise SettingsError(f"{url}: write options like ?timeout=30&retries=1.") from None
    return Device(url, scheme, target, dict(options), board.emulator)


def applies(url: str, model_path: Path) -> bool:
    """Whether this kind of board can run such a model at all."""
    kind = "tflite" if model_path.suffix.lower() in (".tflite", *C_SOURCES) else "onnx"
    return kind in registered(parse(url)[0].scheme).formats
