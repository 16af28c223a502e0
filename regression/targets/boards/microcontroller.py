"""What a board tells of itself so that firmware can be built for it and run on it."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from regression.targets import cpus
from regression.targets.boards.device import Device, Sharing
from regression.targets.boards.link import Link
from regression.targets.boards.settings import FirmwareSettings
from regression.targets.cpus.family import Memory

_Settings = TypeVar("_Settings", bound=FirmwareSettings)


@dataclass(frozen=True)
class PortingLayer:
    """What a board adds to the firmware."""

    core: str
    """The processor, such as `cortex-m4`."""
    memory: Memory
    """The memory map, for the generated linker script."""
    templates: tuple[str, ...] = ()
    """Files of ours that implement `regression_port.h`, named from `templates/firmware/`."""
    sources: tuple[Path, ...] = ()
    """Other files that implement it."""
    includes: tuple[Path, ...] = ()
    """Their header folders."""
    linker_script: Path | None = None
    """In place of the generated one."""
    startup: bool = True
    """False if `sources` have start-up code of their own."""

    @property
    def our_files(self) -> list[str]:
        """The start-up code and `templates`."""
        startup = [cpus.family_of(self.core).startup] if self.startup else []
        return [*startup, *self.templates]


@dataclass(frozen=True)
class BoardSite:
    """Where a case meets its board: the case's folder and templates, and the machine that has the board."""

    base: Path = Path()
    templates: Path | None = None
    host: str | None = None
    sharing: Sharing = field(default_factory=Sharing)


class Microcontroller(abc.ABC, Generic[_Settings]):
    """One board that runs the agent. It has its `device`, its `settings` and the `site` of the case."""

    unit: str = "cycles"
    """What the firmware's counter counts."""
    units_per_tick: float = 1
    """How many of them one step of the counter is."""
    emulated: bool | None = None
    """Whether it is an emulator, if that is known."""
    versions: Mapping[str, str] = {}
    """The versions of its tools, for the results."""

    def __init__(self, device: Device, settings: _Settings, site: BoardSite) -> None:
        self.device, self.settings, self.site = device, settings, site

    @abc.abstractmethod
    def porting_layer(self) -> PortingLayer:
        """The core, the memory map and the C files of the board's end of the link."""

    @abc.abstractmethod
    def link(self) -> AbstractContextManager[Link]:
        """The host's end of the link, which is entered while the board is leased."""
