"""The keys of `[backends.hardware]` with `use = "firmware"`."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from regression.core.validation import Table
from regression.model import Model
from regression.targets.boards import Device
from regression.targets.boards.device import settings_for
from regression.targets.boards.microcontroller import Microcontroller
from regression.toolchains.standard.hardware import HardwareSettings, microcontroller
from regression.toolchains.steps.settings import BuildStep

# A board's own table adds to these, since a porting layer does not take the runtime's place.
_ADDED = ("sources", "includes", "libraries")


class RuntimeSettings(Table):
    """Paths are templates, and count from the case file."""

    sources: list[str] = []
    """C, C++17, assembly and object files. `*` and `**` are wildcards, and `!PATTERN` takes files out of
    those before it."""
    includes: list[str] = []
    """Header folders."""
    libraries: list[str] = []
    """Static libraries, by path, or by name as for `-l`."""
    elf: str | None = None
    """A firmware that you have built yourself, in place of `sources`."""
    build: BuildStep | None = None
    """A command that makes sources, a model file or the ELF file."""
    model: str | None = None
    """The file that the runtime is given, or "" for none. By default the model or its compiled file."""
    io: Literal["codes", "floats"] | None = None
    """What the runtime takes and gives, where that is not what the model file declares."""

    def check_together(self) -> None:
        if (self.elf is None) == (not self.sources and not self.libraries):
            raise ValueError("give either the runtime's `sources`, or the `elf` that you have built")


class RuntimeTable(HardwareSettings, RuntimeSettings):
    """The keys that are checked as the case is read."""


class RuntimeTarget(NamedTuple):
    """A board, and what is to be built for it. `chip.settings` has the compiler and its flags."""

    chip: Microcontroller[Any]
    settings: RuntimeSettings


def target(device: Device, model: Model) -> RuntimeTarget:
    table = model.settings("hardware", expand=False)
    keys = settings_for(device, table)
    for key in _ADDED:
        common, own = table.get(key), keys.get(key)
        if isinstance(common, list) and isinstance(own, list) and own is not common:
            keys[key] = common + own
    # The board is left no `sources`, since its porting layer's files are among the runtime's.
    runtime = {key: keys.pop(key) for key in RuntimeSettings.defaults if key in keys}
    chip = microcontroller(device, keys, model)
    return RuntimeTarget(chip, RuntimeSettings.parse(runtime, f"[backends.hardware] for {device.url}"))
