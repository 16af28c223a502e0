"""`serial://` and `tcp://`: a microcontroller at a port or a socket, with the user's porting layer."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from regression.core import files, process
from regression.core.errors import DeviceError, SettingsError
from regression.core.validation import PositiveFloat, PositiveInt
from regression.targets.boards import remote, serial_port, starting
from regression.targets.boards.board import Board
from regression.targets.boards.device import Device, Sharing
from regression.targets.boards.errors import BoardBusyError, BoardDeadError, TransportError
from regression.targets.boards.image import Image
from regression.targets.boards.leases import Lease
from regression.targets.boards.link import Link
from regression.targets.boards.microcontroller import BoardSite
from regression.targets.boards.own_board import OwnBoard, OwnBoardSettings

_BITS_PER_BYTE = 10


class SerialSettings(OwnBoardSettings):
    """Commands may use `{elf}`, `{bin}`, `{port}` and `{probe}`."""

    baud: PositiveInt = 115200
    """The speed of the port, or of what lies behind the socket."""
    flash_command: list[str] = []
    """Writes the image and restarts the board. Without it you flash by hand, and the error gives the file."""
    reset_command: list[str] = []
    """Restarts the board. Without it a serial port's DTR is pulsed."""
    ping_timeout: PositiveFloat = 5
    """Seconds for the board to answer, and for its port to return after a reset."""


class _SerialLink(Link):
    """The port is open only to talk, because flashing and resetting often need it or make it vanish.

    `port` is its driver here, or the connection to the machine that has it and that runs the commands.
    """

    def __init__(self, chip: SerialMicrocontroller, port: serial_port.PortDriver | remote.Connection) -> None:
        settings = chip.settings
        self._device, self._settings, self._base, self._port = chip.device, settings, chip.site.base, port
        self.answer_seconds = settings.ping_timeout
        self.seconds_per_byte = _BITS_PER_BYTE / settings.baud
        self.can_load = bool(settings.flash_command)
        self.if_silent = f"Check its power, the porting layer and `baud`, which is {settings.baud}."
        self.if_not_restarted = f"Set `reset_command` in {chip.table}."
        if self.can_load:
            self.if_stale = "Check that `flash_command` writes all of {elf} or {bin} and restarts the board."
        else:
            self.if_stale = f"Or set `flash_command` in {chip.table}."

    def load(self, image: Image) -> None:
        self._command("flash_command", self._settings.flash_command, image)

    def reset(self, image: Image) -> None:
        if self._settings.reset_command:
            self._command("reset_command", self._settings.reset_command, image)
        else:
            self.open(patience=0)
            self._call("pulse_reset")
            self.close()

    def open(self, patience: float) -> None:
        deadline = time.monotonic() + patience  # A USB port takes a moment to return after a reset.
        while problem := self._call("attach", self.answer_seconds):
            if time.monotonic() >= deadline:
                raise BoardDeadError(f"{self._device.url} is absent or cannot be opened: {problem}")
            time.sleep(serial_port.PAUSE_SECONDS)

    def close(self) -> None:
        # A far machine that is lost has closed the port, and its own error says more.
        with contextlib.suppress(TransportError):
            self._call("close")

    def write(self, data: bytes) -> None:
        seconds = self.answer_seconds + 2 * len(data) * self.seconds_per_byte
        self._call("write", seconds, data=data, seconds=seconds)

    def read(self, seconds: float) -> bytes:
        data: bytes | str = self._call("read", seconds, seconds=seconds)
        if isinstance(data, str):
            raise EOFError(f"Its port says: {data}")
        return data

    def _call(self, method: str, limit: float = 0, /, **arguments: Any) -> Any:
        """The driver's method of this name, which ends by itself within `limit` seconds."""
        if isinstance(self._port, remote.Connection):
            return self._port.call(method, limit + remote.SETUP_SECONDS, **arguments)
        return getattr(self._port, method)(**arguments)

    def _command(self, key: str, template: Sequence[str], image: Image) -> None:
        far = self._port if isinstance(self._port, remote.Connection) else None
        path_of = far.upload if far else str
        values: dict[str, Callable[[], str]] = {
            "elf": lambda: path_of(image.elf),
            "bin": lambda: path_of(image.binary),
            "port": lambda: self._device.target,
            "probe": lambda: self._settings.probe,
        }
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        command = [placeholder.sub(lambda name: values[name[1]](), files.expand(word)) for word in template]
        seconds = self._settings.command_timeout
        try:
            if far:
                ending = self._call("run", seconds, command=command, seconds=seconds)
                finished = process.Finished(process.show(command), *ending)
            else:
                finished = process.run(command, cwd=self._base, timeout=seconds)
        except OSError as error:
            raise SettingsError(f"`{key}` cannot start {command[0]!r}: {error.strerror}.") from None
        if not finished.ok:
            raise DeviceError(f"`{key}` {finished.cause}.\nCommand: {finished.command}\n{finished.tail()}")


class SerialMicrocontroller(OwnBoard[SerialSettings]):
    def driver_options(self) -> dict[str, Any]:
        return {"name": self.device.target, "baud": self.settings.baud}

    @staticmethod
    def available() -> str:
        """For `regression doctor`, when no board is named."""
        from serial.tools import list_ports

        if ports := sorted(port.device for port in list_ports.comports()):
            return ", ".join(ports)
        raise DeviceError("No serial port was found. Connect a board by USB or a serial adapter.")

    @contextlib.contextmanager
    def link(self) -> Iterator[Link]:
        if self.site.host is None:
            yield _SerialLink(self, serial_port.DRIVER(**self.driver_options()))
            return
        with remote.connect(serial_port, self.device.url, self.site.host, **self.driver_options()) as far:
            far.lock(self.site.sharing.lease_timeout)  # Runs from other machines may have it.
            yield _SerialLink(self, far)


class SocketMicrocontroller(SerialMicrocontroller):
    def driver_options(self) -> dict[str, Any]:
        return {"address": self.device.address(), "seconds": self.settings.ping_timeout}

    @staticmethod
    def available() -> str:
        return "for an RTT server, ser2net or a simulator's UART, as tcp://HOST:PORT"


def _board(kind: type[SerialMicrocontroller], example: str) -> Board[Any]:
    def probe(device: Device, host: str | None) -> str:
        if not device.target:
            return kind.available()
        site = BoardSite(host=host, sharing=Sharing(lease_timeout=0))
        chip = kind(device, device.settings(SerialSettings), site)
        with Lease(device, host).attempt() as held, contextlib.suppress(BoardBusyError):
            if held:
                return f"answers, and holds build {starting.held_build(chip).hex()}"
        return "in use by another run"

    return Board(microcontroller=kind, settings=SerialSettings, probe=probe, example=example)


SERIAL = _board(SerialMicrocontroller, "serial:///dev/ttyACM0")
TCP = _board(SocketMicrocontroller, "tcp://localhost:19021")
