"""A limit on the time that one case may take."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

from regression.core.errors import SettingsError


class TimeLimitExceeded(BaseException):
    """Not an `Exception`, so that no retry loop in a backend can swallow it."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupts Python code and waits for child processes, but not a call that stays inside native code."""
    outer, _ = signal.getitimer(signal.ITIMER_REAL)
    if seconds is None or 0 < outer <= seconds:  # There is one timer, and the earlier limit keeps it.
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        raise SettingsError("A case's `timeout` needs the main thread. Remove it here.")

    def expire(*_: object) -> None:
        raise TimeLimitExceeded(
            f"the case ran past its time limit of {seconds:g} s. If it needs this long, raise `timeout`."
        )

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        unused, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, outer - (seconds - unused))
