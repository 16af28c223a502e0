"""One worker process for each adapter and interpreter. Cases take turns on it, and a failure ends it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from regression.core import cache, process, session
from regression.core.errors import BuildError, DeviceError, RegressionError, SettingsError
from regression.core.messages import BOOTSTRAP
from regression.toolchains import foreign
from regression.toolchains.adapter import worker
from regression.toolchains.adapter.sdk import About, Sdk

# An idle SDK may hold a gigabyte, so only the most recently used stay.
_KEPT = 3
_EXIT_SECONDS = 2
# A tool prints dozens of these as it dies, which would push the cause out of the log's end.
_STACK_FRAME = re.compile(
    r"""^(\ *\#?\d+\ +\S*\ *0x[0-9a-f]{8,}.*      # LLVM
        |.*\)\ ?\[0x[0-9a-f]+\]                     # glibc
        |\ +at\ [\w.]+.*\(.*\).*                    # .NET
        |\ \ File\ ".*",\ line\ .*(\n\ {4}.*)*      # Python
    )\n""",
    re.MULTILINE | re.VERBOSE,
)


class CompilerCrashError(BuildError, DeviceError):
    """The build died of a signal or hung. A compiler that refuses a model raises a plain `BuildError`."""


class SdkFiles(NamedTuple):
    """As the worker sees them, which may be inside a container. `states` are of the files asked about."""

    loaded: list[str]
    changed_since_loading: bool
    states: list[object]


class Worker:
    """The near end of `worker.py`, which runs here or on a board."""

    about: About

    def __init__(self, sdk: Sdk, child: process.Child) -> None:
        self.sdk, self._child = sdk, child

    @classmethod
    def start(cls, sdk: Sdk, environment: dict[str, str]) -> Worker:
        command = [*sdk.python, *BOOTSTRAP, str(sdk.file)]
        try:
            started = cls(sdk, process.Child(command, env=environment, starts_others=True))
        except OSError as error:
            raise SettingsError(
                f"The Python of {sdk.name}, {sdk.python[0]}, cannot be started: {error.strerror}. "
                "Set `python` to the SDK's interpreter."
            ) from None
        seconds = foreign.seconds(sdk.limits["build"].build_timeout)
        load = functools.partial(started._child.load, worker, seconds)
        with started.guarded():
            about = started._answer("start", "", seconds, load)
            if "restarting" in about:  # with the variables that the adapter's `environment` gave
                about = started._answer("start", "", seconds, load)
            started.about = About.parse(about, str(sdk.file))
        return started

    def close(self) -> None:
        self._child.end()

    @property
    def is_usable(self) -> bool:
        return self._child.is_running

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """After an interruption nobody knows which answer comes next, so the worker has to go."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def inspect(self, paths: Sequence[str] = ()) -> SdkFiles:
        seconds = foreign.seconds(self.sdk.limits["build"].build_timeout)
        with self.guarded():
            return SdkFiles(**self.exchange("build", seconds, {"inspect": list(paths)}))

    def exchange(self, call: str, seconds: float | None, *messages: Any, where: str = "") -> Any:
        """Send the messages, and wait for one answer."""
        for message in messages:
            self._child.send(message)
        return self._answer(call, where, seconds, lambda: self._child.receive(seconds))

    def _answer(self, call: str, where: str, seconds: float | None, receive: Callable[[], Any]) -> Any:
        try:
            answer = receive()
        except process.ChildEndedError as ended:
            raise self._failure(call, where, None, seconds if ended.finished.timed_out else None) from None
        if "error" in answer:
            raise self._failure(call, where, answer, None)
        return answer

    def _failure(self, call: str, where: str, answer: Any, expired: float | None) -> RegressionError:
        ended = self._child.end(_EXIT_SECONDS)  # C libraries flush what they printed as it exits.
        ended = ended._replace(log=_STACK_FRAME.sub("", ended.log.rpartition(worker.NEW_REQUEST)[2]))
        if expired:
            cause = f"ran past its time limit of {expired:g} s (`{'' if where else 'build_'}timeout`)"
        elif answer is None:
            cause = ended.cause
        else:
            line = f" ({self.sdk.file.name}, line {answer['line']})" if answer["line"] else ""
            cause = f"failed: {process.without_colour(answer['error']).strip().rstrip('.')[:2000]}{line}"
        what = {"start": "adapter", "build": "build", "hardware": "runtime"}.get(call, "simulator")
        text = f"The {what} of {self.sdk.name}{where} {cause}."
        unusable = answer["missing"] if answer else call == "start"
        if unusable:
            text += (
                f" It ran in {process.show(self.sdk.python)}, which needs the SDK and NumPy: set `python`."
            )
        if tail := "".join(f"\n    {line}" for line in ended.tail().splitlines()):
            text += f"\n  end of its log:{tail}"
        if call == "start" or unusable:
            return SettingsError(text)
        if call != "build":
            return DeviceError(text)
        crashed = answer["crashed"] if answer else ended.returncode < 0
        return (CompilerCrashError if crashed else BuildError)(text)


_pool: dict[str, Worker] = {}  # least recently used first


def _close_all() -> None:
    while _pool:
        _pool.popitem()[1].close()


def sources(sdk: Sdk) -> str:
    """The adapter, and the files beside it that it may import."""
    return cache.digest(sdk.file, sorted(sdk.file.parent.glob("*.py")))


def up_to_date(sdk: Sdk) -> Worker:
    """Python never imports a module twice, so a worker whose SDK has changed under it is replaced."""
    if (found := acquire(sdk)).inspect().changed_since_loading:
        found.close()
    return acquire(sdk)


def acquire(sdk: Sdk) -> Worker:
    # pytest names the current test in a variable, which would give each test a worker of its own.
    wanted = {**os.environ, "PYTEST_CURRENT_TEST": None, **sdk.env, **sdk.limits["build"].env}
    environment = {name: value for name, value in wanted.items() if value is not None}
    # An SDK may bind one target's simulator for the life of the process, as TPU-MLIR does.
    key = cache.digest(sdk.name, sdk.target, list(sdk.python), str(sdk.file), sources(sdk), environment)
    key += f"-{os.getpid()}"  # A forked copy must not talk to its parent's workers.
    found = _pool.pop(key, None)
    if found is None or not found.is_usable:
        if found:
            found.close()
        if not _pool:
            session.cleanup.callback(_close_all)
        while len(_pool) >= _KEPT:
            _pool.pop(next(iter(_pool))).close()
        found = Worker.start(sdk, environment)
    _pool[key] = found
    return found
