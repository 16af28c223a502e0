"""`serial://` and `tcp://`: a microcontroller at a port or a socket, with the user's porting layer."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from regression.core import files, process
from regression.core.errors import DeviceError, SettingsError
from regression.targets.boards import remote, serial_port, starting
from regression.targets.boards.board import Board
from regression.targets.boards.device import Device, Sharing, settings_for
from regression.targets.boards.errors import BoardBusyError, BoardDeadError, TransportError
from regression.targets.boards.image import Image
from regression.targets.boards.leases import Lease
from regression.targets.boards.link import Link, LinkAdvice
from regression.targets.boards.microcontroller import BoardSite
from regression.targets.boards.own_board import OwnBoard, OwnBoardSettings

_BITS_PER_BYTE = 10


class SerialSettings(OwnBoardSettings):
    """Commands may use `{elf}`, `{bin}`, `{port}` and `{probe}`."""

    baud: int = Field(default=115200, gt=0)
    """The speed of the port, or of what lies behind the socket."""
    flash_command: list[str] = Field(default=[])
    """Writes the image and restarts the board. Without it you flash by hand, and the error gives the file."""
    reset_command: list[str] = Field(default=[])
    """Restarts the board. Without it a serial port's DTR is pulsed."""
    ping_timeout: float = Field(default=5, gt=0)
    """Seconds for the board to answer, and for its port to return after a reset."""


class _ThisMachine:
    """The machine that has the port and runs the commands."""

    def __init__(self, port: serial_port.PortDriver, base: Path) -> None:
        self._port, self._base = port, base

    def call(self, method: str, limit: float = 0, /, **arguments: Any) -> Any:
        """The port's method of this name, which ends by itself within `limit` seconds."""
        return getattr(self._port, method)(**arguments)

    def path_of(self, file: Path) -> str:
        return str(file)

    def run(self, command: list[str], seconds: float) -> process.Finished:
        return process.run(command, cwd=self._base, timeout=seconds)


class _FarMachine:
    """The same at the other end of `connection`."""

    def __init__(self, connection: remote.Connection) -> None:
        self._connection = connection

    def call(self, method: str, limit: float = 0, /, **arguments: Any) -> Any:
        return self._connection.call(method, limit + remote.SETUP_SECONDS, **arguments)

    def path_of(self, file: Path) -> str:
        return self._connection.upload(file)

    def run(self, command: list[str], seconds: float) -> process.Finished:
        ending = self.call("run", seconds, command=command, seconds=seconds)
        return process.Finished(process.show(command), *ending)


class _SerialLink(Link):
    """The port is open only to talk, because flashing and resetting often need it or make it vanish."""

    def __init__(self, chip: SerialMicrocontroller, machine: _ThisMachine | _FarMachine) -> None:
        settings = chip.settings
        self._device, self._settings, self._machine = chip.device, settings, machine
        self.answer_seconds = settings.ping_timeout
        self.seconds_per_byte = _BITS_PER_BYTE / settings.baud
        self.can_load = bool(settings.flash_command)
        self.advice = LinkAdvice(
            silent=f"Check its power, the porting layer and `baud`, which is {settings.baud}.",
            stale="Check that `flash_command` writes {elf} or {bin} to this board and restarts it."
            if self.can_load
            else f"Or set `flash_command` in {chip.table}.",
            not_restarted=f"Set `reset_command` in {chip.table}.",
        )

    def load(self, image: Image) -> None:
        self._command("flash_command", self._settings.flash_command, image)

    def reset(self, image: Image) -> None:
        if self._settings.reset_command:
            self._command("reset_command", self._settings.reset_command, image)
        else:
            self.open(patience=0)
            self._machine.call("pulse_reset")
            self.close()

    def open(self, patience: float) -> None:
        deadline = time.monotonic() + patience  # A USB port takes a moment to return after a reset.
        while problem := self._machine.call("attach", self.answer_seconds):
            if time.monotonic() >= deadline:
                raise BoardDeadError(f"{self._device.url} is absent or cannot be opened: {problem}")
            time.sleep(serial_port.PAUSE_SECONDS)

    def close(self) -> None:
        # A far machine that is lost has closed the port, and its own error says more.
        with contextlib.suppress(TransportError):
            self._machine.call("close")

    def write(self, data: bytes) -> None:
        seconds = self.answer_seconds + 2 * len(data) * self.seconds_per_byte
        self._machine.call("write", seconds, data=data, seconds=seconds)

    def read(self, seconds: float) -> bytes:
        data: bytes | str = self._machine.call("read", seconds, seconds=seconds)
        if isinstance(data, str):
            raise EOFError(f"Its port says: {data}")
        return data

    def _command(self, key: str, template: Sequence[str], image: Image) -> None:
        values: dict[str, Callable[[], str]] = {
            "elf": lambda: self._machine.path_of(image.elf),
            "bin": lambda: self._machine.path_of(image.binary),
            "port": lambda: self._device.target,
            "probe": lambda: self._settings.probe,
        }
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        command = [placeholder.sub(lambda name: values[name[1]](), files.expand(word)) for word in template]
        try:
            finished = self._machine.run(command, self._settings.command_timeout)
        except OSError as error:
            raise SettingsError(f"`{key}` cannot start {command[0]!r}: {error.strerror}.") from None
        if not finished.ok:
            raise DeviceError(f"`{key}` {finished.cause}.\nCommand: {finished.command}\n{finished.tail()}")


class SerialMicrocontroller(OwnBoard[SerialSettings]):
    @contextlib.contextmanager
    def link(self) -> Iterator[Link]:
        device, site = self.device, self.site
        if device.scheme == "tcp":
            options: dict[str, Any] = {"address": device.address(), "seconds": self.settings.ping_timeout}
        else:
            options = {"name": device.target, "baud": self.settings.baud}
        if site.host is None:
            yield _SerialLink(self, _ThisMachine(serial_port.DRIVER(**options), site.base))
            return
        with remote.connect(serial_port, device.url, site.host, **options) as connection:
            connection.lock(site.sharing.lease_timeout)  # Runs from other machines may have it.
            yield _SerialLink(self, _FarMachine(connection))


def _probe(device: Device, host: str | None) -> str:
    if not device.target and device.scheme == "tcp":
        return "for an RTT server, ser2net or a simulator's UART, as tcp://HOST:PORT"
    if not device.target:
        from serial.tools import list_ports

        if ports := sorted(port.device for port in list_ports.comports()):
            return ", ".join(ports)
        raise DeviceError("No serial port was found. Connect a board by USB or a serial adapter.")
    settings = SerialSettings.parse(settings_for(device, {}), device.url)
    chip = SerialMicrocontroller(device, settings, BoardSite(host=host, sharing=Sharing(lease_timeout=0)))
    with Lease(device, host).attempt() as held, contextlib.suppress(BoardBusyError):
        if held:
            return f"answers, and holds build {starting.held_build(chip).hex()}"
    return "in use by another run"


SERIAL: Board[Any] = Board(
    microcontroller=SerialMicrocontroller,
    settings=SerialSettings,
    probe=_probe,
    example="serial:///dev/ttyACM0",
)
TCP: Board[Any] = Board(
    microcontroller=SerialMicrocontroller,
    settings=SerialSettings,
    probe=_probe,
    example="tcp://localhost:19021",
)
