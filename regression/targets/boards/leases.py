"""Who holds a board, and which boards this run has found dead.

A lease is a lock that the system holds on a file, so it binds every worker and run on this machine and ends
with its holder, however that ends.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from regression.core import cache, files
from regression.core.errors import SettingsError
from regression.targets.boards.device import Device, Sharing, settings_for

_FORGET_AFTER_SECONDS = 7 * 86400
_ORPHAN_SECONDS = 2


def _folder() -> Path:
    # Not in the cache or TMPDIR: runs that differ in those must still meet here.
    return Path(os.environ.get("REGRESSION_LOCKS") or "/tmp/pytest-npu-regression-locks")


@contextlib.contextmanager
def _after_any_orphans(marker: Path) -> Iterator[None]:
    """A killed holder frees its lock at once, while its tools keep the board until `lifeline` ends them."""
    if marker.exists():
        time.sleep(_ORPHAN_SECONDS)
    with contextlib.suppress(OSError):  # another user's marker serves as well
        marker.touch()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()


class Lease:
    """A case's claim on a board. `table` is its `[backends.hardware]`."""

    def __init__(self, device: Device, host: str | None, table: Mapping[str, Any] | None = None) -> None:
        self.device, self.sharing = device, Sharing.of(device, table or {})
        self._settings = repr(sorted(settings_for(device, table or {}).items()))
        # A port has many names: /dev/serial/by-id/... is a link to /dev/ttyACM0.
        is_local_file = not host and Path(device.target).is_absolute()
        target = os.path.realpath(device.target) if is_local_file else device.target
        target = re.sub(r"(?i)^localhost:", "127.0.0.1:", target).rstrip("/")
        self._name = f"{device.scheme}-{cache.digest(host, target)[:16]}"

    @contextlib.contextmanager
    def attempt(self) -> Iterator[bool]:
        """Holds the board for the block if it is free, and says whether it was."""
        if self.device.emulator:  # Each user starts an emulator of its own.
            yield True
            return
        from filelock import FileLock, Timeout

        folder = _folder()
        lock = FileLock(folder / f"{self._name}.lock", mode=0o666)
        try:
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                folder.chmod(0o777)  # Other users of this machine share its boards.
            lock.acquire(blocking=False)
        except Timeout:
            yield False
            return
        except OSError as error:
            raise SettingsError(
                f"{self.device.url} cannot be leased in {folder} ({error.strerror}). Set REGRESSION_LOCKS to "
                "a folder that all its users can write."
            ) from None
        try:
            with _after_any_orphans(folder / f"{self._name}.held"):
                yield True
        finally:
            lock.release()

    def cause_of_death(self) -> str | None:
        records = [self._death_record(settings) for settings in (None, self._settings)]
        return next((path.read_text(encoding="utf-8") for path in records if path and path.is_file()), None)

    def mark_dead(self, cause: str, *, answered_before: bool) -> None:
        """If the board never answered, the case's settings may be to blame, so others still try it."""
        if record := self._death_record(None if answered_before else self._settings):
            for old in record.parent.glob("*.dead"):
                with contextlib.suppress(OSError):
                    if time.time() - old.stat().st_mtime > _FORGET_AFTER_SECONDS:
                        old.unlink()
            files.write_atomically(record, cause.encode(errors="replace"))

    def _death_record(self, settings: str | None) -> Path | None:
        """Kept per run, whose workers share `REGRESSION_RUN`: the next run tries the board again."""
        run = os.environ.get("REGRESSION_RUN")
        return _folder() / f"{self._name}-{cache.digest(run, settings)[:16]}.dead" if run else None
