"""Frames between host and firmware: SLIP around a kind, a sequence number, a payload and a CRC-32."""

from __future__ import annotations

import collections
import enum
import os
import struct
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from regression.targets.boards.link import Link

VERSION = 1
# A board that may have missed a request, or whose reply may be lost, is pinged after this much silence.
QUIET_SECONDS = 0.25
_NOISE_KEPT = 400

_END, _ESC = b"\xc0", b"\xdb"
_HEAD, _CRC = struct.Struct("<BI"), struct.Struct("<I")

MOST_TENSORS = 64
NO_COUNT = (1 << 64) - 1  # REGRESSION_NO_COUNT

# The fixed fields that open a payload. `templates/firmware/runtime/agent.c` describes each frame.
SET_UP = struct.Struct(f"<II{MOST_TENSORS}II")
CHECK = struct.Struct("<II")
IDENTITY = struct.Struct("<I")
LAYER = struct.Struct("<QI")
DONE = struct.Struct("<QIII")
DESCRIPTION = struct.Struct("<III")
FAILED = struct.Struct("<iB")
FAULT = struct.Struct("<IIII")
PRINTED = struct.Struct("<I")
COUNTER = struct.Struct("<32sI")


class FrameKind(enum.IntEnum):
    DAMAGED = 0x00  # Never sent: what the decoder makes of noise or a bad checksum.
    PING = 0x01
    RUN = 0x02
    DESCRIBE = 0x03
    SET_UP = 0x04
    RESET = 0x05
    CHECK = 0x06
    IDENTITY = 0x81
    STARTED = 0x82
    LAYER = 0x83
    DONE = 0x84
    FAILED = 0x85
    FAULT = 0x87
    PRINTED = 0x88
    COUNTERS = 0x89


class Frame(NamedTuple):
    kind: int
    sequence: int
    payload: bytes = b""

    def encode(self) -> bytes:
        body = _HEAD.pack(self.kind, self.sequence) + self.payload
        body += _CRC.pack(zlib.crc32(body))
        return _END + body.replace(_ESC, b"\xdb\xdd").replace(_END, b"\xdb\xdc") + _END


class Decoder:
    """Frames from a stream of bytes, however it is cut."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        *ends, rest = data.split(_END)
        frames = []
        for end in ends:
            if raw := bytes(self.unfinished + end):
                frames.append(_decode(raw))
            self.unfinished.clear()
        self.unfinished += rest
        return frames


def _decode(raw: bytes) -> Frame:
    body = raw.replace(b"\xdb\xdc", _END).replace(b"\xdb\xdd", _ESC)
    content, checksum = body[: -_CRC.size], body[-_CRC.size :]
    if len(content) < _HEAD.size or _CRC.pack(zlib.crc32(content)) != checksum:
        return Frame(FrameKind.DAMAGED, 0, raw)
    kind, sequence = _HEAD.unpack_from(content)
    return Frame(kind, sequence, content[_HEAD.size :])


class Channel:
    """Each request has a new sequence number, which tells its replies from old ones."""

    def __init__(self, link: Link) -> None:
        self.link, self._decoder = link, Decoder()
        self._frames: collections.deque[Frame] = collections.deque()
        self._sequence = int.from_bytes(os.urandom(3))
        self._noise = b""
        self._sent_by = 0.0

    def send(self, kind: FrameKind, payload: bytes = b"") -> int:
        self._sequence += 1
        data = Frame(kind, self._sequence, payload).encode()
        self._sent_by = time.monotonic() + len(data) * self.link.seconds_per_byte
        self.link.write(data)
        return self._sequence

    def receive(self, deadline: float) -> Frame | None:
        """The next frame, or None after a short silence or at the deadline.

        A write returns while its bytes are still on their way, and that time is no silence.
        """
        while not self._frames:
            now = time.monotonic()
            if now >= deadline:
                return None
            data = self.link.read(min(deadline - now, QUIET_SECONDS))
            if not data and now >= self._sent_by:
                return None
            self._frames.extend(self._decoder.feed(data))
        frame = self._frames.popleft()
        if frame.kind == FrameKind.DAMAGED:
            self._noise = (self._noise + frame.payload)[-_NOISE_KEPT:]
        return frame

    def halt(self) -> tuple[int, list[Frame]] | None:
        """Where the firmware was stopped, and the frames that it had still to send."""
        if (halted := self.link.halt()) is None:
            return None
        return halted[0], [*self._frames, *self._decoder.feed(halted[1])]

    @property
    def inside_frame(self) -> bool:
        return bool(self._decoder.unfinished)

    def noise(self) -> str:
        """The end of an error message: the last bytes that made no frame, such as a boot log."""
        last = (self._noise + self._decoder.unfinished[-_NOISE_KEPT:])[-_NOISE_KEPT:]
        return f"\nLast bytes outside a frame: {last!r}" if last else ""

    def identify(self, seconds: float, other: Callable[[Frame], None] | None = None) -> bytes | None:
        """The id of the build that the board holds, or None if it is silent. `other` sees other frames."""
        deadline = time.monotonic() + seconds
        first = self._sequence + 1
        while time.monotonic() < deadline:
            last = self.send(FrameKind.PING)
            again = min(deadline, time.monotonic() + QUIET_SECONDS)
            while frame := self.receive(again):
                if frame.kind == FrameKind.IDENTITY and first <= frame.sequence <= last:
                    return frame.payload.removeprefix(IDENTITY.pack(VERSION))
                if other:
                    other(frame)
        return None
