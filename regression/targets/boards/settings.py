"""The keys of `[backends.hardware]` for boards that run firmware."""

from __future__ import annotations

import math
from typing import Annotated

from regression.core import cache
from regression.core.errors import SettingsError
from regression.core.validation import Before, PositiveFloat, Word, within
from regression.targets.cpus.family import Memory
from regression.targets.native import CompilerSettings


def _bytes(given: object) -> object:
    try:
        return cache.parse_size(given) if isinstance(given, str) else given
    except SettingsError:
        raise ValueError('write a size as bytes, or like "256K" or "4M"') from None


Size = Annotated[int, Before(_bytes), within(1, (1 << 32) - 1)]


class FirmwareSettings(CompilerSettings):
    """The keys of every board that runs firmware."""

    timeout: Annotated[PositiveFloat, Word("none", math.inf)] = 120
    """Seconds that one sample may take, or "none". On a real link, the transfer time is added."""
    flash_size: Size | None = None
    """Bytes, or like "512K". By default an emulator's own, and otherwise 1M."""
    ram_size: Size | None = None
    """Likewise, and otherwise 256K."""
    stack_size: Annotated[Size, within(1024)] | None = None
    """The stack's part of the RAM. By default 8K, or on an emulator a sixteenth, up to 256K."""

    def memory(self, board: Memory) -> Memory:
        """The board's memory map, with the sizes that are given."""
        return board._replace(**self.to_dict(Memory._fields))
