"""The host's side of the protocol, with the agent around any runtime and over any link."""

from __future__ import annotations

import collections
import contextlib
import enum
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regression.core.errors import DeviceError, SettingsError
from regression.core.result import Result, Tensors
from regression.targets.boards import protocol
from regression.targets.boards.errors import BoardHungError, ProcessorFaultError, TransportError
from regression.targets.boards.image import Image
from regression.targets.boards.microcontroller import Microcontroller
from regression.targets.boards.protocol import MOST_TENSORS, QUIET_SECONDS, Channel, Frame, FrameKind

_FRAME_BYTES = 32  # at most, around a frame's data
_SECONDS_PER_CHECKED_BYTE = 1e-5  # at most, even at a reset clock of a few MHz
# The stack pointer of an overflow can still be inside the stack: a push that faults leaves it unchanged.
_STACK_MARGIN = 256
_NOT_COUNTED = (
    "not reported, because the counter is absent, was changed, or had its interrupt masked. "
    "Define `regression_port_counter_start` and `regression_port_counter_stop`."
)
# As in agent.c.
_MODEL_ALIGNMENT = 16
_FAILURES = {
    1: (
        "could not start the runtime: regression_runtime_init failed with status {}",
        " Its arena may be too small for this model, or it may lack one of the model's operators.",
    ),
    2: ("stopped: regression_runtime_invoke failed with status {}", ""),
    3: (
        "stopped: regression_runtime_input({}) returned null",
        " Return a buffer for each of the model's inputs.",
    ),
    4: ("stopped: regression_runtime_output({}) returned null", " Return each of the model's outputs."),
    5: ("stopped: the runtime wrote past the end of its static data", " Its arena may be too small."),
    6: ("stopped: the runtime ran out of memory", ""),
    7: ("stopped: regression_counter takes {} names, each of up to 31 characters", " Use fewer or shorter."),
}


class _AgentFlag(enum.IntFlag):
    HAS_RESET = 1
    HOLDS_MODEL = 2
    HAS_STARTED = 4
    HAS_RUN = 8
    CAN_CHECK = 16


class _LostFrameError(Exception):
    """The request can be sent again over the same link."""


class Workload(NamedTuple):
    """The bytes of each input and output, and the name and most bytes of the layer at each position."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    layers: Sequence[tuple[str, int]]


class ReportedLayer(NamedTuple):
    position: int
    ticks: int
    data: bytes


@dataclass
class AgentReply:
    """`last_ticks` were counted after the last layer."""

    layers: list[ReportedLayer] = field(default_factory=list)
    last_ticks: int = 0
    outputs: bytes = b""
    counters: dict[str, int] = field(default_factory=dict)


class AgentSession:
    """Requests to a board that runs `image`. Call `is_fresh`, then `set_up`, then `run` for each sample.

    Ticks are those of the board's counter, summed over all samples. The caller adds up `layer_ticks`.
    """

    def __init__(self, chip: Microcontroller[Any], channel: Channel, image: Image) -> None:
        self.chip, self.image, self._channel = chip, image, channel
        self._ticks = self._retries = self._stack_bytes = self.heap_bytes = 0
        self.layer_ticks: collections.Counter[str] = collections.Counter()
        self._ticks_are_sure = True
        self._lossless = chip.device.emulator
        self._workload = Workload((), (), ())
        self._flags, self._free_ram = _AgentFlag(0), 0
        self._place = self._printed = ""

    @property
    def can_reset(self) -> bool:
        return _AgentFlag.HAS_RESET in self._flags

    def failure(self, what: str, kind: type[DeviceError] = DeviceError, advice: str = "") -> DeviceError:
        noise = "" if self._lossless else self._channel.noise()
        return kind(f"{self.chip.device.url} {what}{self._place}.{advice}{self._printed}{noise}")

    def await_start(self) -> bytes:
        """The id that answers after a load. The image may fault before it does."""
        with self._watching_link():
            held = self._channel.identify(self._channel.link.answer_seconds, self._hear)
        if held is None:
            advice = self._channel.noise() if self._lossless else f" {self._channel.link.if_silent}"
            raise self.failure("did not start its firmware", advice=advice)
        return held

    def differing_part(self) -> str | None:
        """The first section that the board holds otherwise than the image. A tool may skip a memory."""
        self._describe()
        if _AgentFlag.CAN_CHECK not in self._flags:
            raise self.failure(
                "has an agent that cannot show what was flashed", advice=" Export the agent and build again."
            )
        for name, address, size, crc in self.image.parts:
            request = FrameKind.CHECK, protocol.CHECK.pack(address, size)
            try:
                reply = self._ask([request], size * _SECONDS_PER_CHECKED_BYTE)
            except DeviceError as error:
                raise type(error)(
                    f"{error}\nIt was reading {name} at {address:#010x}, to check what was flashed. Map "
                    "external memory in `regression_port_init`."
                ) from None
            if int.from_bytes(reply.outputs, "little") != crc:
                return f"{name} at {address:#010x}"
        return None

    def _describe(self) -> int:
        """Learns the agent's flags and free RAM, and gives the CRC-32 of its model."""
        flags, crc, self._free_ram = protocol.DESCRIPTION.unpack(
            self._ask([(FrameKind.DESCRIBE, b"")]).outputs
        )
        self._flags = _AgentFlag(flags)
        return int(crc)

    def is_fresh(self, model: bytes, *, sequence: bool) -> bool:
        """False where an earlier run has left the board with another model, or with state that stays."""
        same_model = self._describe() == zlib.crc32(model)
        if _AgentFlag.HOLDS_MODEL in self._flags:
            if model and not same_model:
                raise self.failure(
                    "runs a firmware that holds another model file than the case's",
                    advice=" Export the agent with this model and build again, or export it with none.",
                )
        elif _AgentFlag.HAS_STARTED in self._flags and not same_model:
            return False
        keeps_state = _AgentFlag.HAS_RUN in self._flags and not self.can_reset
        return not (sequence and keeps_state)

    def set_up(self, workload: Workload, model: bytes = b"") -> None:
        """Start the runtime on `model`, unless it has started. Later runs have this `workload`."""
        sizes = [*workload.inputs, *workload.outputs]
        if len(sizes) > MOST_TENSORS:
            raise SettingsError(
                f"The model has {len(sizes)} inputs and outputs, and the agent takes at most {MOST_TENSORS}."
            )
        if self._flags & (_AgentFlag.HAS_STARTED | _AgentFlag.HOLDS_MODEL):
            model = b""
        if model and len(model) + _MODEL_ALIGNMENT > self._free_ram:
            raise self.failure(
                f"has {self._free_ram:,} bytes of free RAM, and the model file has {len(model):,}",
                advice=" Put the model in flash with `regression firmware export --model`, or set "
                '`model = ""` in [backends.hardware] if the runtime needs no file.',
            )
        sizes += [0] * (MOST_TENSORS - len(sizes))
        head = protocol.SET_UP.pack(len(workload.inputs), len(workload.outputs), *sizes, len(model))
        self._ask([(FrameKind.SET_UP, head + model)])
        self._workload = workload

    def run(self, inputs: bytes, *, trace: bool, reset: bool = False, repeatable: bool = True) -> AgentReply:
        """One sample. It is not `repeatable` if running it twice would leave another state than once."""
        _, outputs, layers = self._workload
        reply_bytes = sum(outputs) + _FRAME_BYTES * (len(layers) + 3)
        if trace:
            reply_bytes += sum(size for _, size in layers)
        requests = [(FrameKind.RESET, b"")] if reset and self.can_reset else []
        requests.append((FrameKind.RUN, bytes([trace]) + inputs))
        return self._ask(requests, self._transfer_seconds(reply_bytes), repeatable=repeatable)

    def result(self, samples: int, fixed: Tensors, floats: Tensors | None = None) -> Result:
        """With what the board measured. `samples` is how many the whole session has run."""
        chip, image = self.chip, self.image
        ticks = self._ticks if self._ticks_are_sure else 0
        scale = chip.units_per_tick / samples
        # A port with no counter or no stack measurement reports 0, and a budget must not pass on that.
        counts = {f"{chip.unit}_per_sample": round(ticks * scale), "stack_bytes": self._stack_bytes}
        counters = {name: value for name, value in counts.items() if value}
        counters["flash_bytes"] = image.flash_bytes
        counters["ram_bytes"] = image.ram_bytes + self.heap_bytes
        counters["retries"] = self._retries
        layer_ticks = self.layer_ticks if ticks else {}
        details = {"compiler": image.compiler, "build": image.build_id.hex()}
        if not self._ticks_are_sure:
            details[chip.unit] = _NOT_COUNTED
        versions = {"hardware compiler": image.compiler, "hardware image": image.build_id.hex()}
        return Result(
            fixed=fixed,
            floats=floats,
            backend=chip.device.scheme,
            emulated=chip.emulated,
            counters=counters,
            layer_counters={name: {chip.unit: round(count * scale)} for name, count in layer_ticks.items()},
            details=details,
            versions={**versions, **chip.versions},
        )

    @contextlib.contextmanager
    def _watching_link(self) -> Iterator[None]:
        try:
            yield
        except ProcessorFaultError as fault:
            raise self.failure(_fault_in_words(self.image, *fault.args)) from None
        except EOFError as reason:
            raise self.failure("was disconnected", BoardHungError, f" {reason}") from None

    def _transfer_seconds(self, count: int) -> float:
        return 2 * count * self._channel.link.seconds_per_byte  # At worst every byte is escaped.

    def _ask(
        self, requests: Sequence[tuple[FrameKind, bytes]], more_seconds: float = 0, *, repeatable: bool = True
    ) -> AgentReply:
        """The last request's reply. After a loss, all are sent again."""
        seconds = self.chip.settings.timeout + self._transfer_seconds(len(requests[-1][1])) + more_seconds
        tries = self.chip.site.sharing.retries + 1
        for _ in range(tries):
            try:
                with self._watching_link():
                    return [self._exchange(kind, payload, seconds) for kind, payload in requests][-1]
            except _LostFrameError:
                if self._lossless:
                    raise self.failure(
                        "sent a damaged reply: the program has overwritten the firmware's memory"
                    ) from None
                if not repeatable:
                    # The board may have taken the step already, so the whole sequence must start again.
                    url = self.chip.device.url
                    raise TransportError(f"{url} lost or damaged a frame of a sequence.") from None
                self._retries += 1
        self._place = ""
        raise self.failure(
            f"lost or damaged a frame in each of {tries} tries of one sample",
            advice=" Check the cable and baud rate, and that the port drops no bytes.",
        )

    def _exchange(self, kind: FrameKind, payload: bytes, seconds: float) -> AgentReply:
        deadline, reply = time.monotonic() + seconds, AgentReply()
        started = suspect = False
        self._place = ""
        sequence = self._channel.send(kind, payload)
        while time.monotonic() < deadline:
            frame = self._channel.receive(deadline)
            if frame is None:
                if suspect or not started or self._channel.inside_frame:
                    self._channel.send(FrameKind.PING)
            elif frame.kind == FrameKind.DAMAGED:
                suspect = True  # Or only noise: if the reply turns out whole, it stands.
            elif frame.kind == FrameKind.IDENTITY and frame.sequence > sequence:
                raise _LostFrameError  # The board is idle, so the request or the reply's end was lost.
            elif frame.kind == FrameKind.IDENTITY and frame.sequence == 0 and started:
                raise self.failure("restarted during a run", advice=" Check its watchdog and power supply.")
            elif frame.kind in (FrameKind.FAULT, FrameKind.PRINTED):
                self._hear(frame)
            elif frame.sequence == sequence:
                started = True
                if frame.kind == FrameKind.DONE:
                    return self._finished(reply, frame.payload)
                if frame.kind == FrameKind.LAYER:
                    reply.layers.append(self._layer(frame.payload))
                elif frame.kind == FrameKind.COUNTERS:
                    reply.counters = _counters(frame.payload)
                elif frame.kind == FrameKind.FAILED:
                    number, where = protocol.FAILED.unpack(frame.payload)
                    what, advice = _FAILURES[where]
                    raise self.failure(what.format(number), advice=advice)
        where = ""
        if halted := self._channel.halt():
            pc, unread = halted
            where = f", and was halted{self.image.place(pc)} at pc {pc:#010x}"
            for frame in unread:
                self._hear(frame)
                if frame.kind == FrameKind.LAYER:
                    self._layer(frame.payload)
        elif not self._lossless and self._channel.identify(2 * QUIET_SECONDS):
            raise _LostFrameError
        raise self.failure(
            f"did not finish a sample within its time limit of {self.chip.settings.timeout:g} s{where}",
            BoardHungError,
            " If the model needs longer, raise `timeout` in [backends.hardware].",
        )

    def _hear(self, frame: Frame) -> None:
        """A frame that counts whatever its sequence number, which a fault may have overwritten."""
        if frame.kind == FrameKind.PRINTED:
            self._printed = _last_words(frame.payload)
        elif frame.kind == FrameKind.FAULT:
            status, *registers = protocol.FAULT.unpack(frame.payload)
            raise ProcessorFaultError(self.image.family.fault(status), *registers)

    def _layer(self, payload: bytes) -> ReportedLayer:
        ticks, position = protocol.LAYER.unpack_from(payload)
        layers = self._workload.layers
        if position >= len(layers):
            raise self.failure(
                f"called regression_layer for position {position}, and the model has {len(layers)} operators",
                advice=" Count them from 0, and start again at each run.",
            )
        self._place = f"; the last tensor it finished was {layers[position][0]!r}"
        return ReportedLayer(position, ticks, payload[protocol.LAYER.size :])

    def _finished(self, reply: AgentReply, done: bytes) -> AgentReply:
        reply.last_ticks, frames_sent, stack_bytes, heap_bytes = protocol.DONE.unpack_from(done)
        reply.outputs = done[protocol.DONE.size :]
        if frames_sent != len(reply.layers) + bool(reply.counters):
            raise _LostFrameError
        self._place = ""
        if self.image.stack and stack_bytes >= self.image.stack[1] - self.image.stack[0]:
            raise self.failure(_overflow(self.image.stack))
        counts = [reply.last_ticks, *(layer.ticks for layer in reply.layers)]
        self._ticks += sum(counts)
        if protocol.NO_COUNT in counts:
            self._ticks_are_sure = False
        self._stack_bytes = max(self._stack_bytes, stack_bytes)
        self.heap_bytes = max(self.heap_bytes, heap_bytes)
        return reply


def _fault_in_words(image: Image, cause: str, pc: int, address: int, sp: int) -> str:
    where = image.place(pc)
    if image.stack and image.stack[0] - (1 << 28) < sp < image.stack[0] + _STACK_MARGIN:
        return _overflow(image.stack, where)
    return f"faulted on {cause}{f' (address {address:#010x})' if address else ''}{where} at pc {pc:#010x}"


def _overflow(stack: tuple[int, int], where: str = "") -> str:
    return f"had a stack overflow{where}: {stack[1] - stack[0]:,} bytes are too few (see `stack_size`)"


def _counters(payload: bytes) -> dict[str, int]:
    named = protocol.COUNTER.iter_unpack(payload)
    return {name.rstrip(b"\0").decode(errors="replace"): value for name, value in named}


def _last_words(printed: bytes) -> str:
    """The end of an error message."""
    (refused,) = protocol.PRINTED.unpack_from(printed)
    text = printed[protocol.PRINTED.size :].decode(errors="replace").strip()
    words = f"\nThe runtime printed: {text}" if text else ""
    if refused:
        words += f"\nThe heap could not grow by {refused:,} bytes: RAM is too small (see `ram_size`)."
    return words
