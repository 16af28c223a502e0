"""A program of generated code as a runtime behind the agent. `runtime/program.c.j2` is its glue."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regression.core.progress import progress
from regression.core.result import Array, Tensors
from regression.formats.mlf.program import Buffer, Entry, Program
from regression.graph.segments import POSITION
from regression.targets.boards import starting
from regression.targets.boards.image import Image
from regression.targets.boards.linking import FirmwareBuild
from regression.targets.boards.microcontroller import Microcontroller
from regression.targets.boards.session import AgentReply, AgentSession, Workload
from regression.targets.native import records
from regression.targets.native.building import CompileUnit, Templates, include_flags, program_units

_GUARD, _GUARD_BYTES = 0xE7, 16
_ALIGNMENT = 16  # as regression_program.h promises
_NUMBER = struct.Struct("<i")  # of the module, or of a broken guard
# No figure is about the agent's speed, and it should take as little of the user's flash and RAM as it can.
_SMALL = (
    "-Os",
    "-DREGRESSION_MOST_TENSORS=4",
    "-DREGRESSION_RECEIVED_BYTES=16",
    "-DREGRESSION_PRINTED_BYTES=192",
)


def build(program: Program, chip: Microcontroller[Any]) -> Image:
    firmware = FirmwareBuild(chip, chip.settings.compiler, chip.settings.flags, hosted=False)
    port, templates = firmware.port, firmware.templates
    # Last in the search path, so a compiler's own C library comes first where it has one.
    libc = ("-idirafter", str(templates.root / "firmware" / "libc"))
    ported = [
        CompileUnit(path, (*templates.includes, *include_flags(port.includes), *libc))
        for path in port.sources
    ]
    own = [
        templates.unit("firmware/runtime/agent.c", *libc, *_SMALL),
        *(templates.unit(f"firmware/{name}", *libc) for name in port.our_files),
        templates.library("firmware/libc/libc.c", *libc),
        CompileUnit(_glue(program, templates), (*templates.includes, *libc, *_SMALL)),
    ]

    def link(objects: list[Path], folder: Path) -> None:
        # Our own files need no maths, and the `printf` in one of them would be taken for `rintf`.
        callers = objects[: len(ported)] + objects[len(ported) + len(own) :]
        maths = ["libm/single.c", "libm/double.c"] if firmware.is_zig else ["libm/single.c"]
        firmware.link(firmware.toolchain.compile(templates.maths(maths, callers, *libc)) + objects, folder)

    # The program's data is last in RAM, so its overruns leave memory instead of hitting the firmware's.
    return firmware.built([*ported, *own, *program_units(program, libc)], link)


def _glue(program: Program, templates: Templates) -> Path:
    layouts = [_offsets(entry.inputs + entry.outputs) for entry in program.entries]
    return templates.rendered(
        "firmware/runtime/program.c.j2",
        entries=program.entries,
        offsets=[[_GUARD_BYTES + offset for offset in layout[:-1]] for layout in layouts],
        arena_bytes=max(layout[-1] for layout in layouts),
        guard=_GUARD,
        guard_bytes=_GUARD_BYTES,
    )


def _offsets(buffers: Sequence[Buffer]) -> list[int]:
    """Where each buffer starts, aligned and with two guards before the next, and where one more would."""
    offsets = [0]
    for buffer in buffers:
        padding = -buffer.nbytes % _ALIGNMENT
        offsets.append(offsets[-1] + buffer.nbytes + padding + 2 * _GUARD_BYTES)
    return offsets


def _is_data(buffers: Sequence[Buffer]) -> Array:
    """For each byte from the first buffer to the end of the last, whether it is a buffer's or a gap's."""
    starts = _offsets(buffers)[:-1]
    mask = np.zeros(starts[-1] + buffers[-1].nbytes if buffers else 0, bool)
    for start, buffer in zip(starts, buffers, strict=True):
        mask[start : start + buffer.nbytes] = True
    return mask


@contextlib.contextmanager
def running(program: Program, chip: Microcontroller[Any]) -> Iterator[ProgramOnBoard]:
    with starting.started(chip, build(program, chip)) as session:
        yield ProgramOnBoard(program, session)


class ProgramOnBoard:
    """A `SegmentRunner` on a board whose firmware was built around `program`."""

    def __init__(self, program: Program, session: AgentSession) -> None:
        self._program, self._session = program, session
        self._module: int | None = None

    def __call__(self, index: int, inputs: Tensors, trace: bool) -> dict[str, Array]:
        entry = self._program.entries[index]
        is_input, is_output = _is_data(entry.inputs), _is_data(entry.outputs)
        if index != self._module:
            layers = [(buffer.name, buffer.nbytes) for buffer in entry.traced]
            self._session.set_up(
                Workload((_NUMBER.size, is_input.size), (_NUMBER.size, is_output.size), layers)
            )
            self._module = index
        samples, buffers = records.pack(entry, inputs), records.returned(entry, trace)
        rows = np.empty((len(samples), sum(buffer.nbytes for buffer in buffers)), np.uint8)
        # A step of a sequence changes the state on the board, unless it is the first, which resets it.
        stateful = any(buffer.name == POSITION for buffer in entry.inputs)
        positions = inputs[POSITION] if stateful else [0] * len(samples)
        block = np.full(is_input.size, _GUARD, np.uint8)
        with progress(self._session.chip.device.url, len(samples)) as advance:
            for sample, row, position in zip(samples, rows, positions, strict=True):
                block[is_input] = sample
                request = _NUMBER.pack(index) + block.tobytes()
                reply = self._session.run(request, trace=trace, repeatable=not position)
                self._check_guards(entry, reply)
                self._count(entry, reply)
                outputs = np.frombuffer(reply.outputs, np.uint8, offset=_NUMBER.size)[is_output]
                traced = self._traced(entry, reply) if trace else b""
                row[:] = np.frombuffer(traced + outputs.tobytes(), np.uint8)
                advance(1)
        return records.unpack(buffers, rows)

    def _check_guards(self, entry: Entry, reply: AgentReply) -> None:
        (broken,) = _NUMBER.unpack_from(reply.outputs)
        if broken >= 0:
            index, after = divmod(broken, 2)
            side = "past the end" if after else "before the start"
            role = "input" if index < len(entry.inputs) else "output"
            name = (entry.inputs + entry.outputs)[index].name
            raise self._session.failure(f"stopped: the program wrote {side} of {role} {name!r}")

    def _count(self, entry: Entry, reply: AgentReply) -> None:
        for layer in reply.layers:
            self._session.layer_ticks[entry.traced[layer.position].name] += layer.ticks
        # What runs after the last traced tensor makes the outputs that are not traced.
        traced = {buffer.name for buffer in entry.traced}
        if untraced := [buffer.name for buffer in entry.outputs if buffer.name not in traced]:
            self._session.layer_ticks[untraced[0]] += reply.last_ticks

    def _traced(self, entry: Entry, reply: AgentReply) -> bytes:
        data = {layer.position: layer.data for layer in reply.layers}
        for position, buffer in enumerate(entry.traced):
            if position not in data or len(data[position]) != buffer.nbytes:
                raise self._session.failure(f"stopped: the program did not trace {buffer.name!r} whole")
        return b"".join(data[position] for position in range(len(entry.traced)))
