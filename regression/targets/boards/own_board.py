"""A microcontroller that the case describes: its core, its memory and its C files."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, TypeVar

from regression.core import files
from regression.core.errors import SettingsError, suggest
from regression.core.validation import PositiveFloat, within
from regression.targets.boards.device import Device
from regression.targets.boards.microcontroller import BoardSite, Microcontroller, PortingLayer
from regression.targets.boards.settings import FirmwareSettings
from regression.targets.cpus import CORES
from regression.targets.cpus.family import Memory

_Address = Annotated[int, within(0, (1 << 32) - 1)]
_MEMORY = Memory(
    flash_origin=0, flash_size=1 << 20, ram_origin=0x2000_0000, ram_size=256 << 10, stack_size=8 << 10
)


def _core(name: str) -> str:
    if name not in CORES:
        raise ValueError(f"unknown core. {suggest(name, CORES)}")
    return name


class OwnBoardSettings(FirmwareSettings):
    """The keys that describe a user's board, however it is reached."""

    cpu: Annotated[str, _core] = "cortex-m4"
    """The core: a Cortex-M from `cortex-m0` to `cortex-m85`, or `rv32imac`."""
    sources: list[str] = []
    """The porting layer's C, C++ or assembly files."""
    includes: list[str] = []
    """The porting layer's header folders."""
    linker_script: str | None = None
    """Your own, in place of the generated one."""
    startup: bool = True
    """False if `sources` has the vendor's start-up code, with a `Reset_Handler` that calls `main`."""
    flash_origin: _Address | None = None
    """For the generated linker script. By default 0."""
    ram_origin: _Address | None = None
    """For the generated linker script. By default 0x20000000."""
    probe: str = ""
    """The name of the debug probe, for commands. In a pool, give each board its own in its URL."""
    command_timeout: PositiveFloat = 300
    """Seconds for writing the image, or for a command that resets the board."""
    emulated: bool | None = None
    """False for silicon and true for an emulator. Reports show it."""


_Settings = TypeVar("_Settings", bound=OwnBoardSettings)


class OwnBoard(Microcontroller[_Settings]):
    port_files: tuple[str, ...] = ()
    """Ours, for a link whose far end is the same on every board."""

    def __init__(self, device: Device, settings: _Settings, site: BoardSite) -> None:
        super().__init__(device, settings, site)
        self.emulated = settings.emulated
        self.table = f"[backends.hardware.{device.scheme}]"

    def porting_layer(self) -> PortingLayer:
        settings = self.settings
        script = self._existing("linker_script", settings.linker_script) if settings.linker_script else None
        return PortingLayer(
            settings.cpu,
            settings.memory(_MEMORY),
            templates=self.port_files,
            sources=tuple(self._existing("sources", text) for text in settings.sources),
            includes=tuple(self._existing("includes", text) for text in settings.includes),
            linker_script=script,
            startup=settings.startup,
        )

    def _existing(self, key: str, text: str) -> Path:
        path = files.resolve(text, self.site.base).absolute()
        if not path.exists():
            raise SettingsError(f"{self.table}: {key} names {path}, which does not exist.")
        return path
