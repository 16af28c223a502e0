"""`gdb://`: a microcontroller behind a GDB server. `ports/debugger.c` is the board's end of the link."""

from __future__ import annotations

import contextlib
import errno
import shutil
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

from regression.core import process, text
from regression.core.errors import DeviceError, SettingsError
from regression.core.validation import PositiveFloat
from regression.targets import cpus
from regression.targets.boards.board import Board
from regression.targets.boards.debugger import Debugger, GdbLostError, GdbRefusedError
from regression.targets.boards.device import Device
from regression.targets.boards.errors import ProcessorFaultError, ServerError
from regression.targets.boards.image import Image
from regression.targets.boards.link import Link
from regression.targets.boards.microcontroller import BoardSite
from regression.targets.boards.own_board import OwnBoard, OwnBoardSettings

# OpenOCD and pyOCD, QEMU, Renode, J-Link. J-Link's is last, since on the first two it lets the core run.
# Renode may not have been started, and it parks a core that has been reset with no image.
_RESETS = (["reset halt"], ["system_reset"], ["machine Reset", "start", "cpu IsHalted false"], ["reset"])
_MAILBOX = struct.Struct("<5I")  # capacity, visited, given, taken, sent
_PAUSE_SECONDS = 0.1
_CHECK_MEMORY = "Check that `cpu` and the origins and sizes of flash and RAM are the board's."


class GdbSettings(OwnBoardSettings):
    """The keys of a board behind a GDB server."""

    server_command: list[str] = []
    """Starts the server, if you do not. It may use `{{ port }}` and `{{ probe }}`."""
    server_timeout: PositiveFloat = 30
    """Seconds for the server to start listening, and for each of its answers."""
    monitor_reset: str | None = None
    """The `monitor` command that resets and halts the core, or "" for none. By default it is found."""
    debugger: str | None = None
    """The gdb program. By default `gdb-multiarch`, or else the cross compiler's, or else `gdb`."""


class _GdbLink(Link):
    """The core runs during `read`, until it next halts at the breakpoint with something to say."""

    always_loads = True
    seconds_per_byte = 1e-4  # A probe may take a tenth of a second to notice each halt.
    if_silent = _CHECK_MEMORY

    def __init__(self, chip: GdbMicrocontroller) -> None:
        self._chip, self._settings, self._url = chip, chip.settings, chip.device.url
        self.answer_seconds = chip.settings.server_timeout
        self._opened = contextlib.ExitStack()
        self._server: process.Child | None = None

    def close(self) -> None:
        self._opened.close()

    def load(self, image: Image) -> None:
        self.close()
        self._unsent, self._visited = bytearray(), False
        self._last_stray_halt: int | None = None
        self._gdb = Debugger(self._chip.program(), image.elf, self.answer_seconds)
        with contextlib.ExitStack() as opening:
            opening.callback(self._end_server)
            opening.callback(self._gdb.close)
            try:
                self._find_port(image)
                self._connect()
                self._write_image()
                self._gdb.command(f"break *{self._breakpoint}")
                if image.stack:
                    self._gdb.command(f"set $sp = {image.stack[1]}")
                self._gdb.resume(image.entry)
            except GdbLostError as error:
                raise ServerError(f"{self._url} cannot be started. {self._explained(error)}") from None
            except GdbRefusedError as error:
                why = f"{_CHECK_MEMORY} {self._explained(error)}"
                raise DeviceError(f"{self._url} did not take the image. {why}") from None
            self._opened = opening.pop_all()

    def write(self, data: bytes) -> None:
        self._unsent += data

    def read(self, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        with self._watching_server():
            if not self._gdb.running:
                self._give_input()
            while (left := deadline - time.monotonic()) > 0 and self._gdb.wait_for_halt(left):
                if output := self._at_halt():
                    return output
                self._give_input()
        return b""

    def halt(self) -> tuple[int, bytes]:
        with self._watching_server():
            unread = self._gdb.running  # At a halt that `read` saw, it emptied the mailbox.
            self._gdb.halt()
            return self._gdb.value("$pc"), self._take_output() if unread else b""

    @contextlib.contextmanager
    def _watching_server(self) -> Iterator[None]:
        try:
            yield
        except (GdbLostError, GdbRefusedError) as error:
            raise EOFError(self._explained(error)) from None

    def _explained(self, error: GdbLostError | GdbRefusedError) -> str:
        what = f"Its GDB server {error}." if isinstance(error, GdbLostError) else f"gdb says: {error}"
        if self._server is None:
            return what
        finished = self._server.end(_PAUSE_SECONDS)
        ending = "" if finished.timed_out else f"\n`server_command` {finished.cause}."
        return f"{what}{ending}\nCommand: {finished.command}\n{finished.tail()}".rstrip()

    def _end_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.end()

    def _find_port(self, image: Image) -> None:
        try:
            self._mailbox = self._gdb.value("&regression_mailbox")
            self._breakpoint = self._gdb.value("&regression_host_turn") & ~1
        except GdbRefusedError:
            raise SettingsError(
                f"{image.elf} has no port for gdb://, or no symbols. Build it with the files of "
                f"`regression firmware export FOLDER --device {self._url}`, and do not strip it."
            ) from None

    def _connect(self) -> None:
        self._server = self._chip.start_server()
        deadline = time.monotonic() + self.answer_seconds
        while True:
            try:
                self._gdb.connect(*self._chip.device.address(), self._settings.command_timeout)
                self._require_stated_cpu()
                return
            except GdbRefusedError as error:
                self._require_stated_cpu()  # gdb may give up on another processor's registers.
                if self._server is None:
                    raise ServerError(
                        f"{self._url} has no GDB server that gdb can use: {error} Start one, or set "
                        f"`server_command` in {self._chip.table}."
                    ) from None
                if not self._server.is_running:
                    raise GdbLostError("ended before gdb could connect") from None
                if time.monotonic() >= deadline:
                    raise GdbLostError(f"did not listen within {self.answer_seconds:g} s ({error})") from None
            time.sleep(_PAUSE_SECONDS)

    def _require_stated_cpu(self) -> None:
        if "not compatible" in self._gdb.printed:
            raise SettingsError(f"{self._url} is no {self._settings.cpu}. Set `cpu` in {self._chip.table}.")

    def _write_image(self) -> None:
        """Flash wears out, so it is written only if it differs."""
        self._reset()
        if not self._holds_image():
            self._gdb.command("load", self._settings.command_timeout)
            self._reset()  # The server's flash routine has run on the core.
            if not self._holds_image():  # A simulator's reset puts back what it was started with.
                self._gdb.command("load", self._settings.command_timeout)
                if not self._holds_image():
                    raise GdbRefusedError("The memory differs from the image after `load`.")

    def _holds_image(self) -> bool:
        with contextlib.suppress(GdbRefusedError):
            self._gdb.command("compare-sections", self._settings.command_timeout)
            return "matched" in self._gdb.printed and "MIS-MATCHED" not in self._gdb.printed
        return False

    def _reset(self) -> None:
        """Servers answer a command that they lack as if all were well, so a reset is known by its effect.

        Where none has any, the firmware still starts again from its entry point.
        """
        stated = self._settings.monitor_reset
        if stated == "":
            return
        self._gdb.command(f"set $pc = {self._breakpoint}")
        for commands in [[stated]] if stated else _RESETS:
            with contextlib.suppress(GdbRefusedError):
                for command in commands:
                    self._gdb.command(f"monitor {command}")
            self._gdb.command("flushregs")
            if self._gdb.value("$pc") != self._breakpoint:
                return
        if stated:
            raise SettingsError(f"`monitor {stated}` did not reset {self._url}. Correct `monitor_reset`.")

    def _at_halt(self) -> bytes:
        """A server may halt as a fault's handler begins. That goes on, and reports the fault."""
        pc = self._gdb.value("$pc")
        self._at_breakpoint = pc == self._breakpoint
        if self._at_breakpoint:
            self._last_stray_halt = None
            return self._take_output()
        if pc == self._last_stray_halt:
            raise ProcessorFaultError("a breakpoint or a lock-up", pc, 0, self._gdb.value("$sp"))
        self._last_stray_halt = pc
        return b""

    def _take_output(self) -> bytes:
        header = self._gdb.read(self._mailbox, _MAILBOX.size)
        self._capacity, visited, _, taken, sent = _MAILBOX.unpack(header)
        if self._visited and not visited:
            raise DeviceError(f"{self._url} restarted during a run. Check its watchdog and power supply.")
        if sent > self._capacity:
            raise DeviceError(f"{self._url} stopped: the program has overwritten the firmware's memory.")
        del self._unsent[:taken]
        return self._gdb.read(self._mailbox + _MAILBOX.size, sent) if sent else b""

    def _give_input(self) -> None:
        if self._at_breakpoint:
            given = self._unsent[: self._capacity]
            self._gdb.write(self._mailbox, _MAILBOX.pack(self._capacity, 1, len(given), 0, 0) + given)
            self._visited = True
        self._gdb.resume()


class GdbMicrocontroller(OwnBoard[GdbSettings]):
    port_files = ("ports/debugger.c",)

    @contextlib.contextmanager
    def link(self) -> Iterator[Link]:
        self.device.address()
        if self.site.host:
            raise SettingsError(
                f"{self.device.url} is reached from this machine, and not through {self.site.host}. Name no "
                "host, and forward the server's port with `ssh -L`."
            )
        yield _GdbLink(self)

    def program(self) -> str:
        cross = cpus.family_of(self.settings.cpu).gcc.name.removesuffix("gcc") + "gdb"
        names = [self.settings.debugger] if self.settings.debugger else ["gdb-multiarch", cross, "gdb"]
        for name in names:
            if found := shutil.which(name) or shutil.which(self.site.base.absolute() / name):
                return str(found)
        raise DeviceError(
            f"{names[0]} was not found. Install it with `apt install gdb-multiarch`, or set `debugger` in "
            f"{self.table}."
        ).of_set_up()

    def start_server(self) -> process.Child | None:
        if not self.settings.server_command:
            return None
        host, port = self.device.address()
        if _is_taken(host, port):
            raise ServerError(
                f"{self.device.url}: another program has that port, and may serve another board. End it, or "
                "remove `server_command` to use it."
            )
        variables = {"port": port, "probe": self.settings.probe}
        command = text.render_command(self.settings.server_command, variables, self.site.base)
        try:
            return process.Child(command, cwd=self.site.base, talks=False, starts_others=True)
        except OSError as error:
            raise SettingsError(f"`server_command` cannot start {command[0]!r}: {error.strerror}.") from None


def _is_taken(host: str, port: int) -> bool:
    """Found without connecting, because some servers exit when a client leaves."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((host, port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def _probe(device: Device, host: str | None) -> str:
    """The server is left alone: a connection would halt a board that another run may be using."""
    chip = GdbMicrocontroller(device, device.settings(GdbSettings), BoardSite())
    version = process.run([chip.program(), "--version"], timeout=30).log.partition("\n")[0]
    if not device.target or chip.settings.server_command:
        return version
    name, port = device.address()
    if name not in ("localhost", "127.0.0.1", "::1"):
        return f"{version}. The server was not tried."
    if not _is_taken(name, port):
        raise DeviceError("No server listens there. Start one, unless your cases have a `server_command`.")
    return f"{version}, and a server listens"


GDB: Board[Any] = Board(
    microcontroller=GdbMicrocontroller, settings=GdbSettings, probe=_probe, example="gdb://localhost:3333"
)
