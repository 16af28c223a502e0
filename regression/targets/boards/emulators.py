"""`unicorn://` and `qemu://`: an emulator in a process of its own for each piece of work."""

from __future__ import annotations

import abc
import contextlib
import importlib.util
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from regression.core import process, versions
from regression.core.errors import DeviceError, SettingsError
from regression.targets import cpus
from regression.targets.boards.board import Board
from regression.targets.boards.device import Device
from regression.targets.boards.errors import ProcessorFaultError
from regression.targets.boards.image import Image
from regression.targets.boards.link import Link
from regression.targets.boards.microcontroller import BoardSite, Microcontroller, PortingLayer
from regression.targets.boards.settings import FirmwareSettings
from regression.targets.cpus.family import EMULATED_STACK, K, M, Machine, Memory
from regression.targets.native import compilers, targets
from regression.targets.native.building import TargetCompiler, Templates, include_flags
from regression.targets.native.simulation import spawned

_ENDING_SECONDS = 5
_UNICORN_FAULT = re.compile(r"^fault: (.+) pc=(\w+) address=(\w+) sp=(\w+)$", re.M)
_UNICORN_MEMORY = Memory(0, 256 * M, 0x2000_0000, 256 * M, EMULATED_STACK)
_UNICORN = {core: Machine(core, _UNICORN_MEMORY) for each in cpus.FAMILIES for core in each.unicorn_cores}
_QEMU = {name: machine for each in cpus.FAMILIES for name, machine in each.qemu_machines.items()}


class _ProcessLink(Link):
    """The standard streams of an emulator, which is started with the image."""

    def __init__(self, command: Callable[[Image], process.Arguments]) -> None:
        self._command, self._running = command, contextlib.ExitStack()

    def close(self) -> None:
        self._running.close()

    def load(self, image: Image) -> None:
        self._child = self._running.enter_context(spawned(self._command(image)))

    def write(self, data: bytes) -> None:
        self._child.write(data)

    def read(self, seconds: float) -> bytes:
        try:
            return self._child.read(seconds)
        except EOFError:
            finished = self._child.end(_ENDING_SECONDS)
        if fault := _UNICORN_FAULT.search(finished.log):
            raise ProcessorFaultError(fault[1], *(int(number, 16) for number in fault.groups()[1:]))
        raise EOFError(f"The emulator {finished.cause}.\nCommand: {finished.command}\n{finished.tail()}")


class _Emulator(Microcontroller[FirmwareSettings]):
    unit = "instructions"
    emulated = True
    machine: Machine
    port_file: str

    @abc.abstractmethod
    def command(self, image: Image) -> process.Arguments: ...

    def porting_layer(self) -> PortingLayer:
        largest = self.machine.memory
        memory = self.settings.memory(largest)
        for key, size, most in (
            ("flash_size", memory.flash_size, largest.flash_size),
            ("ram_size", memory.ram_size, largest.ram_size),
        ):
            if size > most:
                raise SettingsError(
                    f"[backends.hardware]: {key} can be at most {most // M}M on {self.device.url}."
                )
        # A small part has a small stack: the default would otherwise take all of its RAM.
        stack_size = self.settings.stack_size or max(K, min(EMULATED_STACK, memory.ram_size // 16))
        return PortingLayer(self.machine.core, memory._replace(stack_size=stack_size), (self.port_file,))

    def link(self) -> contextlib.AbstractContextManager[Link]:
        return contextlib.nullcontext(_ProcessLink(self.command))


class Unicorn(_Emulator):
    port_file = "ports/unicorn.c"

    def __init__(self, device: Device, settings: FirmwareSettings, site: BoardSite) -> None:
        super().__init__(device, settings, site)
        self.machine = _UNICORN[device.target]
        self.versions = versions.installed("unicorn")

    def command(self, image: Image) -> process.Arguments:
        ram_bytes = image.ram_end - self.machine.memory.ram_origin
        return unicorn_command(self.machine.core, image.binary, ram_bytes, self.site.templates)


class Qemu(_Emulator):
    def __init__(self, device: Device, settings: FirmwareSettings, site: BoardSite) -> None:
        super().__init__(device, settings, site)
        self.machine = _QEMU[device.target]
        self.port_file = cpus.family_of(self.machine.core).qemu_port
        self.units_per_tick = self.machine.instructions_per_tick

    def command(self, image: Image) -> process.Arguments:
        machine = self.machine
        quiet = ("-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none", "-no-reboot")
        link = ("-semihosting-config", "enable=on,target=native")
        board = ("-M", machine.qemu_name, *machine.qemu_options, "-icount", "shift=0")
        return [_qemu_program(machine), *board, *quiet, *link, "-kernel", image.elf]


def _unicorn_library() -> Path:
    """Found without importing it: Unicorn is only ever loaded in the emulator's own process."""
    package = importlib.util.find_spec("unicorn")
    folder = Path(package.origin).parent / "lib" if package and package.origin else None
    for name in ("libunicorn.so.2", "libunicorn.2.dylib"):
        if folder and (folder / name).is_file():
            return folder / name
    raise DeviceError("Unicorn was not found. Install it with `pip install unicorn`.").of_set_up()


def _qemu_program(machine: Machine) -> Path:
    name, packages, _ = cpus.family_of(machine.core).qemu
    if found := shutil.which(name):
        return Path(found)
    raise DeviceError(f"{name} was not found on PATH. Install it: `apt install {packages}`.").of_set_up()


def unicorn_command(core: str, binary: Path, ram_bytes: int, overrides: Path | None) -> process.Arguments:
    library = _unicorn_library()
    toolchain = TargetCompiler(compilers.find("zig"), targets.host("zig"))
    family = f'-DFAMILY_HEADER="{cpus.family_of(core).unicorn_header}"'
    flags = (*include_flags([library.parent.parent / "include"]), family)
    unit = Templates(("firmware",), overrides).unit("firmware/emulator/unicorn.c", *flags)
    folder = toolchain.program([unit], [], lambda objects, empty: toolchain.link(objects, empty / "unicorn"))
    return [folder / "unicorn", library, core, binary, str(_UNICORN_MEMORY.ram_origin), str(ram_bytes)]


def _probe_unicorn(device: Device, host: str | None) -> str:
    _unicorn_library()
    return f"Unicorn {versions.of('unicorn')}"


def _probe_qemu(device: Device, host: str | None) -> str:
    machine = _QEMU[device.target]
    qemu = _qemu_program(machine)
    if machine.qemu_name not in process.run([qemu, "-M", "help"], timeout=30).log.split():
        raise DeviceError(f"{qemu} has no machine {machine.qemu_name}. Install a newer QEMU.")
    return process.run([qemu, "--version"], timeout=30).log.partition("\n")[0]


UNICORN: Board[Any] = Board(
    microcontroller=Unicorn,
    settings=FirmwareSettings,
    probe=_probe_unicorn,
    targets=tuple(_UNICORN),
    emulator=True,
)
QEMU: Board[Any] = Board(
    microcontroller=Qemu, settings=FirmwareSettings, probe=_probe_qemu, targets=tuple(_QEMU), emulator=True
)
