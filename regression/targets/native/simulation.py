"""The C simulator: a program built for the host behind `templates/csim/harness.c`, in its own process."""

from __future__ import annotations

import contextlib
import json
import os
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from regression.core.errors import DeviceError
from regression.core.process import Arguments, Child
from regression.core.result import Array, Tensors
from regression.formats.mlf.program import Buffer, Program
from regression.targets.native import compilers, records, targets
from regression.targets.native.building import TargetCompiler, Templates, program_units
from regression.targets.native.settings import SimulatorSettings

_REQUEST = struct.Struct("=III")  # entry, samples, trace
_NANOSECONDS = np.dtype("=u8")
# By default the undefined-behaviour sanitizer prints a line and carries on, which would pass.
_SANITIZERS = {"UBSAN_OPTIONS": "halt_on_error=1"}


class Simulator:
    """A `Runner`. `seconds` is the time spent so far inside the program, without tracing and transfers."""

    def __init__(self, program: Program, child: Child, timeout: float, compiler: str) -> None:
        self._program, self._child, self._timeout = program, child, timeout
        self.compiler = compiler
        self.seconds = 0.0

    def __call__(self, index: int, inputs: Tensors, trace: bool) -> dict[str, Array]:
        entry = self._program.entries[index]
        samples = records.pack(entry, inputs)
        buffers = records.returned(entry, trace)
        self._child.write(_REQUEST.pack(index, len(samples), trace) + samples.tobytes())
        rows = self._receive(len(samples), _NANOSECONDS.itemsize + sum(each.nbytes for each in buffers))
        self.seconds += int(rows[:, : _NANOSECONDS.itemsize].copy().view(_NANOSECONDS).sum()) / 1e9
        return records.unpack(buffers, rows[:, _NANOSECONDS.itemsize :])

    def _receive(self, samples: int, width: int) -> Array:
        rows = np.empty(samples * width, np.uint8)
        filled, deadline = 0, time.monotonic() + self._timeout
        while filled < rows.size:
            try:
                chunk = self._child.read(deadline - time.monotonic())
            except EOFError:
                raise self._failure(grace_seconds=5) from None
            if not chunk or filled + len(chunk) > rows.size:
                raise self._failure(grace_seconds=0)
            if (filled + len(chunk)) // width > filled // width:
                deadline = time.monotonic() + self._timeout
            rows[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
        return rows.reshape(samples, width)

    def _failure(self, grace_seconds: float) -> DeviceError:
        finished = self._child.end(grace_seconds)
        log = finished.tail(40).splitlines()
        if finished.timed_out:
            cause = (
                f"did not finish a sample within its time limit of {self._timeout:g} s. If the model needs "
                "longer, raise `timeout` in [backends.csim]"
            )
        elif log and log[-1].startswith("csim: "):
            cause = f"stopped: {log.pop().removeprefix('csim: ')}"
        else:
            cause = f"{finished.cause} before it finished the sample"
            if not log:
                cause += (
                    '. To find the place, set `compiler = "gcc"` and `flags = ["-g", '
                    '"-fsanitize=address,undefined"]` in [backends.csim]'
                )
            # A sanitizer's report opens with its finding and ends with pages of shadow memory.
            start = next((at for at, line in enumerate(finished.log.splitlines()) if "==ERROR" in line), None)
            log = log if start is None else finished.log.splitlines()[start : start + 20]
        return DeviceError("\n".join([f"The C simulator {cause}.", f"Command: {finished.command}", *log]))


@contextlib.contextmanager
def simulator(
    program: Program,
    settings: Mapping[str, Any] | None = None,
    templates: Path | None = None,
    base: Path | None = None,
) -> Iterator[Simulator]:
    """Build `program` and start it. `settings` is `[backends.csim]`, with paths relative to `base`."""
    chosen = SimulatorSettings.parse(settings or {}, "[backends.csim]")
    compiler = compilers.find(chosen.compiler, base)
    toolchain = TargetCompiler(compiler, targets.host(compiler.family), tuple(chosen.flags), base)
    ours = Templates(("csim", "libm"), templates)

    def link(objects: list[Path], folder: Path) -> None:
        maths = toolchain.compile(ours.maths(["libm/single.c"], objects))
        toolchain.link([*objects, *maths], folder / "csim")

    folder = toolchain.program([*program_units(program), ours.unit("csim/harness.c", "-O1")], [], link)
    ini = ours.rendered("csim/run.ini.j2", entries=program.entries, label=_label)
    with spawned([folder / "csim", ini], _SANITIZERS) as child:
        yield Simulator(program, child, chosen.timeout, compiler.version)


def spawned(arguments: Arguments, env: Mapping[str, str] | None = None) -> Child:
    """Starts a program of the cache. `env` gives defaults for variables that are not set."""
    try:
        return Child(arguments, env={**(env or {}), **os.environ})
    except OSError as error:
        raise DeviceError(
            f"{arguments[0]} cannot be started: {error.strerror}. If the build cache is on a file "
            "system that forbids running programs, set REGRESSION_CACHE to another folder."
        ) from None


def _label(buffer: Buffer) -> str:
    """The name on one line, for the harness's messages."""
    return json.dumps(buffer.name[:200], ensure_ascii=not buffer.name.isprintable())
