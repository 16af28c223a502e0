"""The way to one board. The agent's protocol is the same over every link."""

from __future__ import annotations

from typing import Protocol

from regression.targets.boards.image import Image


class Link(Protocol):
    """Bytes to and from a board, and its image. A subclass must define `load`, `write` and `read`.

    A link that reaches the board's memory can move the bytes through a mailbox there, as `gdb://` does.
    """

    answer_seconds: float = 60
    """How long the firmware may take to start and answer."""
    seconds_per_byte: float = 0
    """What a transfer adds to the time limit."""
    can_load: bool = True
    """False where the user must flash the board by hand."""
    always_loads: bool = False
    """True if `load` must start each session, and itself leaves out writing an image that is there."""
    if_silent: str = ""
    """What the user should check, as a sentence that ends an error message. The next two are like it."""
    if_stale: str = ""
    if_not_restarted: str = ""

    def load(self, image: Image) -> None:
        """Put `image.elf` or `image.binary` on the board and start it. The link is closed meanwhile."""

    def reset(self, image: Image) -> None:
        """Start the firmware again. The link is closed meanwhile."""
        self.load(image)

    def open(self, patience: float) -> None:
        """Prepare for `write` and `read`. A board that was just started has `patience` seconds to appear."""
        return

    def close(self) -> None:
        """Undo `open`. It is also called on a link that is closed."""
        return

    def write(self, data: bytes) -> None:
        """Send bytes. A board that is not listening is found out by the next `read`."""

    def read(self, seconds: float) -> bytes:
        """What has arrived, or nothing after `seconds`. Raises `EOFError`, with the reason, if it is gone."""

    def halt(self) -> tuple[int, bytes] | None:
        """If it can, stop a firmware that is out of time. Gives the program counter and any unread bytes."""
        return None
