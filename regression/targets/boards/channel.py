"""Frames over a link."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Callable

from regression.targets.boards import protocol
from regression.targets.boards.link import Link
from regression.targets.boards.protocol import Frame, Kind

# A board that may have missed a request, or whose reply may be lost, is pinged after this much silence.
QUIET_SECONDS = 0.25
_NOISE_KEPT = 400


class Channel:
    """Each request has a new sequence number, which tells its replies from old ones."""

    def __init__(self, link: Link) -> None:
        self.link, self._decoder = link, protocol.Decoder()
        self._frames: collections.deque[Frame] = collections.deque()
        self._sequence = int.from_bytes(os.urandom(3))
        self._noise = b""
        self._sent_by = 0.0

    def send(self, kind: Kind, payload: bytes = b"") -> int:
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
        if frame.kind == Kind.DAMAGED:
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
            last = self.send(Kind.PING)
            again = min(deadline, time.monotonic() + QUIET_SECONDS)
            while frame := self.receive(again):
                if frame.kind == Kind.IDENTITY and first <= frame.sequence <= last:
                    return frame.payload.removeprefix(protocol.IDENTITY.pack(protocol.VERSION))
                if other:
                    other(frame)
        return None
