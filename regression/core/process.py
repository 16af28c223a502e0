"""Child processes with no shell, a time limit and nothing left behind."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import math
import os
import pickle
import pkgutil
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from regression.core import lifeline, messages
from regression.core.errors import SettingsError
from regression.core.masking import masked
from regression.core.streams import FLOOD_BYTES, Log, Pipes

Arguments = Sequence[str | os.PathLike[str]]

_LOADER = """
import sys
sys.path[:] = filter(None, sys.path)  # The current folder could hide a module.
messages, module = dict(__name__="regression_messages"), dict(__name__="regression_child")
exec(compile({messages!r}, "<messages>", "exec"), messages)
parent = messages["Parent"]()
exec(compile({module!r}, "<child>", "exec"), module)
module["serve"](parent)
"""
_OUR_PYTHON = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as p; p.serve_named(sys.argv[1])"
_EXIT_SECONDS = 5  # for a child that has closed its output


def debugging() -> bool:
    return os.environ.get("REGRESSION_DEBUG", "") not in ("", "0")


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_cores() -> int:
    """This process's share of them, where pytest's workers run beside it."""
    return max(1, cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def thread_limits(workers: int) -> dict[str, str]:
    """The variables that give each worker's BLAS its share of the cores, unless the user has set one.

    Each would otherwise start a thread per core, and they would spend their time waiting in turn.
    """
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return {} if os.environ.keys() & names else dict.fromkeys(names, str(max(1, cores() // workers)))


def memory() -> float:
    """In bytes: the machine's, or the address space that `ulimit -v` leaves this process."""
    import resource

    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return physical if cap == resource.RLIM_INFINITY else min(cap, physical)


def show(arguments: Arguments) -> str:
    """The command as it would be typed."""
    return masked(shlex.join(os.fspath(each) for each in arguments))


def without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[mK]", "", text)


class Finished(NamedTuple):
    command: str
    returncode: int
    log: str
    timed_out: bool
    flooded: bool = False

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out and not self.flooded

    @property
    def cause(self) -> str:
        if self.flooded:
            return f"printed more than {FLOOD_BYTES >> 30} GiB, which is the limit for a log"
        if self.timed_out:
            return "ran past its time limit"
        if self.returncode < 0:
            return f"was killed by signal {-self.returncode} ({signal.strsignal(-self.returncode)})"
        return f"exited with status {self.returncode}"

    def tail(self, lines: int = 20) -> str:
        last = masked(without_colour(self.log)).splitlines()[-lines:]
        return "\n".join(line[:400] for line in last)


class ChildEndedError(Exception):
    """A child died or ran out of time before it answered. The caller words it for the user."""

    def __init__(self, finished: Finished) -> None:
        super().__init__(f"{finished.command} {finished.cause}")
        self.finished = finished


class Child:
    """A process in a group of its own, with a log. It ends with its block, or at the latest with its parent.

    Talk to it in bytes (`write`, `read`) or in messages (`send`, `receive`), but not in both. If it `talks`,
    the log is its standard error, and otherwise its standard output as well. `env` is its whole environment.
    If it `starts_others` and fails or is killed, the processes that left its group are ended too. After a
    success they stay, because a tool may start a server for later calls, as `adb` does.

    Raises `OSError` when the program cannot be started.
    """

    def __init__(
        self,
        arguments: Arguments,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        talks: bool = True,
        starts_others: bool = False,
    ) -> None:
        if os.name != "posix":
            raise SettingsError("Running a model needs Linux or macOS. On Windows, use WSL.")
        self._command, self._owner = show(arguments), os.getpid()
        self._finished: Finished | None = None
        self._family = lifeline.new_family() if starts_others else None
        if self._family:
            env = {**(os.environ if env is None else env), self._family: "1"}
        self._log = Log(log)
        (stdin, to_child), (from_child, stdout), (logged, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._pipes = Pipes(to_child, from_child)
        self._answers: io.BufferedReader = io.BufferedReader(self._pipes)
        streams = (stdin, stdout, stderr) if talks else (subprocess.DEVNULL, stderr, stderr)
        try:
            self._process = self._start(arguments, streams, cwd, env)
        except BaseException:
            os.close(logged)
            self._release()
            raise
        finally:
            for descriptor in (stdin, stdout, stderr):
                os.close(descriptor)
        self._log.follow(logged, on_flood=self.kill)

    def _start(
        self, arguments: Arguments, streams: Sequence[int], cwd: Path | None, env: Mapping[str, str] | None
    ) -> subprocess.Popen[bytes] | _Fork:
        return _popen(arguments, stdin=streams[0], stdout=streams[1], stderr=streams[2], cwd=cwd, env=env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def write(self, data: bytes | memoryview) -> None:
        """It never waits. If the process has ended, the next read says so."""
        self._pipes.write(data)

    def read(self, seconds: float) -> bytes:
        """What has arrived, or nothing after `seconds`. Raises `EOFError` once the process has ended."""
        self._pipes.deadline = time.monotonic() + seconds
        try:
            if self._finished or not (chunk := self._answers.read1(1 << 16)):
                raise EOFError
        except TimeoutError:
            return b""
        return chunk

    def load(self, module: ModuleType, seconds: float | None) -> Any:
        """Have a Python that was started with `messages.BOOTSTRAP` call `module.serve(parent)`.

        The module travels as source, so it imports nothing of ours. It must speak first, and what it says
        is returned.
        """
        ours, theirs = (Path(str(sent.__file__)).read_text(encoding="utf-8") for sent in (messages, module))
        self.write(f"{_LOADER.format(messages=ours, module=theirs)!a}\n".encode())
        return self.receive(seconds)

    def send(self, message: Any) -> None:
        self.write(messages.dumps(message))

    def receive(self, seconds: float | None) -> Any:
        """The next message. If none comes in time, the child is ended and `ChildEndedError` says how."""
        if self._finished:
            raise ChildEndedError(self._finished)
        self._pipes.deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        try:
            return self._decode(self._answers)
        except TimeoutError:
            raise ChildEndedError(self.end()) from None
        except (EOFError, pickle.UnpicklingError):
            raise ChildEndedError(self.end(_EXIT_SECONDS)) from None
        except BaseException:
            self.end()  # After an interruption, nobody knows which message comes next.
            raise

    def _decode(self, pipe: io.BufferedReader) -> Any:
        return messages.load(pipe)

    def kill(self) -> None:
        """Any thread may call this. The one that is waiting for the child then wakes."""
        if not self._finished and os.getpid() == self._owner:  # A forked copy leaves its parent's children.
            kill(self._process)

    def end(self, grace_seconds: float | None = 0) -> Finished:
        """Close its input and wait for it. After `grace_seconds` it is killed, and counts as timed out."""
        if self._finished or os.getpid() != self._owner:
            return self._finished or Finished(self._command, 0, "", False)
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        # A timer, because `Popen.wait` polls when it has a limit, which adds up to 50 ms to a short command.
        limit = math.inf if grace_seconds is None else grace_seconds
        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        try:
            if limit:
                self._pipes.hang_up()
                timer.start()
            else:
                expire()
            self._process.wait()
        finally:
            timer.cancel()
            self.kill()
            status = self._process.wait()
            if status and self._family:
                lifeline.end_family(self._family)
            lifeline.forget(self._process.pid)
            self._release()
            timed_out = expired.is_set() and status == -signal.SIGKILL
            self._finished = Finished(self._command, status, self._log.text(), timed_out, self._log.flooded)
        return self._finished

    def _release(self) -> None:
        self._pipes.close()
        self._log.close()
        if self._family:
            lifeline.forget(self._family)


class OwnChild(Child):
    """A child that calls `serve(parent)` in this package's own Python, so its messages can be any objects.

    Where that is safe it is a forked copy, which has its imports done already.
    """

    def __init__(self, serve: Callable[[messages.Parent], None], env: Mapping[str, str] | None = None):
        self._serve = serve
        name = f"{serve.__module__}:{serve.__name__}"
        super().__init__([sys.executable, "-c", _OUR_PYTHON, name, *map(str, sys.path)], env=env)

    def _start(
        self, arguments: Arguments, streams: Sequence[int], cwd: Path | None, env: Mapping[str, str] | None
    ) -> subprocess.Popen[bytes] | _Fork:
        # In a copy, a lock that another thread held would stay locked for ever.
        has_one_thread = len(list(Path("/proc/self/task").glob("*"))) == 1
        if has_one_thread and env is None:
            return _Fork(self._serve, streams)
        return super()._start(arguments, streams, cwd, env)

    def send(self, message: Any) -> None:
        self.write(_pickled(message))

    def _decode(self, pipe: io.BufferedReader) -> Any:
        return pickle.load(pipe)


def serve_named(name: str) -> None:
    """Where an `OwnChild` begins if it is a new interpreter."""
    parent = messages.Parent(_pickled, pickle.load)
    pkgutil.resolve_name(name)(parent)


def _pickled(message: Any) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class _Fork:
    """A copy of this process, with as much of `Popen` as `Child` uses."""

    def __init__(self, serve: Callable[[messages.Parent], None], streams: Sequence[int]) -> None:
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid:
            os.setpgid(self.pid, self.pid)  # Here, so that the group exists before anyone can kill it.
            lifeline.watch(self.pid)
            return
        try:
            gc.freeze()  # Collecting one of the parent's files would close a number that has been reused.
            faulthandler.disable()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            # This lets go of the parent's leases, and of its other children's pipes.
            os.closerange(3, max(int(path.name) for path in Path("/proc/self/fd").iterdir()) + 1)
            serve(messages.Parent(_pickled, pickle.load))
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def _reap(self, options: int) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, options)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status


def _popen(arguments: Arguments, **options: Any) -> subprocess.Popen[bytes]:
    if debugging():
        print(f"regression: {show(arguments)}", file=sys.stderr)
    child = subprocess.Popen([os.fspath(word) for word in arguments], start_new_session=True, **options)
    lifeline.watch(child.pid)
    return child


def kill(child: subprocess.Popen[bytes] | _Fork) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


@contextlib.contextmanager
def started(arguments: Arguments, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """For a child whose streams are the caller's business, such as one that prints to the terminal."""
    with _popen(arguments, **options) as child:
        try:
            yield child
        finally:
            kill(child)
            lifeline.forget(child.pid)


def run(
    arguments: Arguments,
    *,
    cwd: Path | None = None,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
) -> Finished:
    """Run to the end, with both output streams in one log. `env` adds to this process's environment.

    Raises `OSError` when the program cannot be started.
    """
    environment = {**os.environ, **(env or {})}
    return Child(arguments, cwd=cwd, env=environment, talks=False, starts_others=True).end(timeout)
