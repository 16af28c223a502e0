"""The far end of `remote.py`. It travels as source, so it keeps to Python 3.8 and the standard library."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regression.core.messages import Parent

# The first of these that an exception is an instance of tells the near end what kind of failure it is.
_KINDS = (TimeoutError, ConnectionError, FileNotFoundError, ImportError, ValueError, Exception)
_EXIT_SECONDS = 2
_POLL_MILLISECONDS = 20


class BoardKeeper:
    """Holds one board. A call that this class lacks goes to the board."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.board: Any = None
        self.lock_file: Path | None = None

    def open(self, source: str, path: list[str], options: dict[str, Any]) -> None:
        sys.path.extend(each for each in path if each not in sys.path)
        namespace: dict[str, Any] = {"__name__": "board"}
        exec(compile(source, "<board>", "exec"), namespace)
        self.board = namespace["DRIVER"](**options)

    def lock(self) -> bool:
        """Runs on other machines share no lease with this one, so they meet here. Exiting frees the lock."""
        name = re.sub(r"\W", "_", self.board.identity)
        path = Path(os.environ.get("REGRESSION_LOCKS") or "/tmp", f"pytest-npu-regression-{name}.lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # In a sticky folder, O_CREAT is refused on another user's file.
            descriptor = os.open(path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o444)
        except FileNotFoundError:  # Its holder has just removed it.
            return False
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # A lock on a removed file binds nobody.
                self.lock_file = path
                return True
        os.close(descriptor)
        return False

    def write_files(self, files: dict[str, bytes]) -> str:
        """Returns the folder that the names count from."""
        for name, content in files.items():
            Path(self.folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(self.folder, name).write_bytes(content)
        return self.folder


def _hand_over(parent: Parent, folder: str, source: str, function: str, arguments: list[str]) -> int:
    """Runs the function in a copy of this process, so that this one can clean up after a crash or a hang."""
    child = os.fork()
    if child == 0:
        try:
            os.setsid()
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            sys.argv[1:] = arguments
            namespace: dict[str, Any] = {"__name__": "regression_child"}
            exec(compile(source, "<child>", "exec"), namespace)
            namespace[function](parent)
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        return _wait_for(child, parent)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)  # The board is not free until it has gone.


def _wait_for(child: int, parent: Parent) -> int:
    """Its exit status. Once the parent has hung up, it has little time left."""
    line = select.poll()
    line.register(parent.requests_descriptor, getattr(select, "POLLRDHUP", select.POLLHUP))
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended and os.WIFSIGNALED(status):
            print(f"The board's Python was killed by {signal.Signals(os.WTERMSIG(status)).name}.")
            return 128 + os.WTERMSIG(status)
        if ended:
            return os.WEXITSTATUS(status)
        if deadline is None and line.poll(_POLL_MILLISECONDS):
            deadline = time.monotonic() + _EXIT_SECONDS
        elif deadline:
            time.sleep(_POLL_MILLISECONDS / 1000)
    return 1


def serve(parent: Parent) -> None:
    parent.send("ready")
    with tempfile.TemporaryDirectory(prefix="regression-") as folder:
        keeper = BoardKeeper(folder)
        try:
            _answer(parent, keeper)
        finally:
            if keeper.lock_file:
                with contextlib.suppress(OSError):  # It may be another user's.
                    keeper.lock_file.unlink()


def _answer(parent: Parent, keeper: BoardKeeper) -> None:
    for method, arguments, seconds in parent:
        if method == "hand_over":
            sys.exit(_hand_over(parent, keeper.folder, **arguments))
        # This frees the board even if the link is down, or a driver that hangs holds Python's lock.
        signal.alarm(seconds)
        try:
            target = keeper if hasattr(keeper, method) else keeper.board
            reply = "ok", getattr(target, method)(**arguments)
        except Exception as error:
            kind = next(each for each in _KINDS if isinstance(error, each))
            reply = kind.__name__, str(error) or repr(error)
        signal.alarm(0)
        parent.send(reply)
