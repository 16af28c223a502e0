"""A board's driver in a Python of its own: here, or over SSH on the machine that has the board.

A self-contained module that names a class as `DRIVER` travels as source, so the far end needs only Python
and the vendor's library. Locally too, a driver that crashes or hangs takes only that process. It says what
went wrong by the built-in exception that it raises (`_ERRORS`).
"""

from __future__ import annotations

import contextlib
import inspect
import math
import re
import shlex
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from regression.core import process
from regression.core.errors import DeviceError, RegressionError, SettingsError
from regression.core.messages import BOOTSTRAP
from regression.targets.boards import remote_agent
from regression.targets.boards.errors import BoardBusyError, BoardDeadError, BoardHungError, TransportError

SETUP_SECONDS = 120.0
GRACE_SECONDS = 10.0
"""How long past its own time limit a driver may take to give up."""
_CONNECT_SECONDS = 30
_ERRORS: dict[str, type[RegressionError]] = {
    "TimeoutError": BoardHungError,
    "ConnectionError": TransportError,
    "FileNotFoundError": BoardDeadError,
    "ImportError": BoardDeadError,
    "ValueError": SettingsError,
    "Exception": DeviceError,
}


class Host(NamedTuple):
    """`[user@]name[:port]`, then any of `//python=PATH`, `//ssh_config=FILE` and `//env:NAME=VALUE`."""

    destination: str
    python: str
    ssh_config: str | None
    environment: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Host:
        destination, *parts = re.split(r"//(?=[\w:]+=)", text.removeprefix("ssh=").removeprefix("ssh://"))
        options = dict(part.split("=", 1) for part in parts)
        environment = {key[4:]: options.pop(key) for key in list(options) if key.startswith("env:")}
        host = cls(
            destination, options.pop("python", "python3"), options.pop("ssh_config", None), environment
        )
        if options or not re.fullmatch(r"[\w\[][\w.@:%\[\]-]*", destination):
            raise SettingsError(
                f"{text!r} names no host. Write [user@]name[:port], then any of //python=PATH, "
                "//ssh_config=FILE and //env:NAME=VALUE."
            )
        return host

    def command(self) -> list[str]:
        """It starts the host's Python, which then waits for `Child.load`."""
        # Nobody is there to type a password, and a link that drops must not hang the run.
        options = ["BatchMode=yes", f"ConnectTimeout={_CONNECT_SECONDS}", "ServerAliveInterval=15"]
        config = ["-F", self.ssh_config] if self.ssh_config else []
        name = f"ssh://{self.destination}" if re.search(r":\d+$", self.destination) else self.destination
        home = "~/" if self.python.startswith("~/") else ""
        python = home + shlex.join([self.python.removeprefix(home), "-u", *BOOTSTRAP])
        if self.environment:
            # Before Python starts, or PYTHONPATH and LD_LIBRARY_PATH would have no effect.
            python = f"{shlex.join(['env', *map('='.join, self.environment.items())])} {python}"
        return ["ssh", "-T", *config, *(f"-o{each}" for each in options), "--", name, python]


class Connection:
    """Calls on one driver. Arguments and results are what `core/messages.py` can carry."""

    def __init__(self, label: str, child: process.Child, remote: bool) -> None:
        self.label, self._child, self._remote = label, child, remote
        self._handed_over = False

    @property
    def exit_status(self) -> int | None:
        return None if self._child.is_running else self._child.end().returncode

    def call(self, method: str, limit: float | None = SETUP_SECONDS, /, **arguments: Any) -> Any:
        """`limit` is in seconds, or None to wait for ever."""
        self._child.send((method, arguments, math.ceil(limit) + 1 if limit else 0))
        try:
            kind, value = self._child.receive(limit)
        except process.ChildEndedError as ended:
            lost = TransportError if self._remote else DeviceError
            error = BoardHungError if ended.finished.timed_out else lost
            raise error(self._no_answer(method, limit, ended.finished)) from None
        if kind != "ok":
            raise _ERRORS[kind](f"{self.label}: {value}")
        return value

    def upload(self, path: Path) -> str:
        """The far end's path for a copy of this file."""
        try:
            content = path.read_bytes()
        except OSError as error:
            raise SettingsError(f"{self.label}: {path} cannot be read ({error.strerror}).") from None
        name = f"{uuid.uuid4().hex}{path.suffix}"
        return f"{self.call('write_files', files={name: content})}/{name}"

    def hand_over(self, module: ModuleType, function: str, arguments: list[str]) -> process.Child:
        """From now on the far end is `module.function(parent)`, with these `sys.argv`, and takes no `call`.

        The board stays locked. However that ends, what it started is ended and its files are removed.
        """
        self._handed_over = True
        request = {"source": inspect.getsource(module), "function": function, "arguments": arguments}
        self._child.send(("hand_over", request, 0))
        return self._child

    def lock(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.call("lock"):
            if time.monotonic() >= deadline:
                raise BoardBusyError(f"{self.label} is in use by another run, and was for {seconds:g} s.")
            time.sleep(0.2)

    def start(self) -> None:
        limit = 2 * _CONNECT_SECONDS
        try:
            self._child.load(remote_agent, limit)
        except process.ChildEndedError as ended:
            raise BoardDeadError(self._no_answer("the start of Python", limit, ended.finished)) from None

    def stop(self) -> None:
        """Let the far end release the board and remove its files."""
        if not self._handed_over:
            with contextlib.suppress(RegressionError):
                self.call("close", GRACE_SECONDS)
        self._child.end(GRACE_SECONDS)

    def _no_answer(self, what: str, limit: float | None, finished: process.Finished) -> str:
        if finished.timed_out and limit is not None:
            return f"{self.label} hangs: no answer to {what} in {limit:g} s."
        who = "ssh" if self._remote else "the process with the driver"
        last_words = finished.log[-1000:].strip()
        return f"{self.label}: no answer to {what}: {who} {finished.cause}. {last_words}".strip()


@contextlib.contextmanager
def connect(driver: ModuleType, url: str, host: Host | str | None, /, **options: Any) -> Iterator[Connection]:
    """`driver.DRIVER(**options)`, on the board's `Host`, on a machine named in text, or in a child here."""
    far = host if isinstance(host, Host) else None
    label = url
    if host and isinstance(host, str):
        far = Host.parse(host)
        label = f"{url} on {far.destination}"
    command = far.command() if far else [sys.executable, "-u", *BOOTSTRAP]
    try:
        connection = Connection(label, process.Child(command), remote=bool(far))
    except OSError as error:
        raise BoardDeadError(f"{label}: {command[0]} cannot be started ({error.strerror}).") from None
    try:
        connection.start()
        connection.call(
            "open", source=inspect.getsource(driver), path=[] if far else sys.path, options=options
        )
        yield connection
    finally:
        connection.stop()
