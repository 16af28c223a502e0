"""Giving work to one board of a pool: waiting, retrying, resetting and giving up."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from regression.core.errors import DeviceError
from regression.core.result import Result
from regression.targets.boards.board import parse
from regression.targets.boards.device import Device
from regression.targets.boards.errors import BoardDeadError, BoardHungError, ServerError, TransportError
from regression.targets.boards.leases import Lease

_POLL_SECONDS = 0.05

Work = Callable[[Device], Result]
Reset = Callable[[Device], None]


def with_device(
    url: str,
    host: str | None,
    work: Work,
    settings: Mapping[str, Any] | None = None,
    reset: Reset | None = None,
) -> Result:
    """Do `work` on the first free, living board of the pool `url`, which no one else can use meanwhile.

    `settings` is `[backends.hardware]`. `reset` revives a board that hung, or raises `DeviceError`.
    """
    with contextlib.closing(BoardPool(parse(url), host, settings or {}, reset)) as boards:
        result = boards.do(work)
    result.counters.setdefault("retries", 0)
    return result


class BoardPool:
    """Boards of which any may do the work. The one that does stays leased until `close`."""

    def __init__(
        self, devices: Sequence[Device], host: str | None, settings: Mapping[str, Any], reset: Reset | None
    ) -> None:
        self._leases = [Lease(device, host, settings) for device in devices]
        self._reset = reset
        self._dead: dict[Lease, str] = {}
        self._held: Lease | None = None
        self._holding = contextlib.ExitStack()
        self._retries = 0

    def close(self) -> None:
        self._held = None
        self._holding.close()

    def do(self, work: Work) -> Result:
        while True:
            lease = self._held = self._held or self._first_free()
            try:
                result = self._work_on(lease, work)
                break
            except BoardDeadError as error:
                if not isinstance(error, ServerError):
                    lease.mark_dead(str(error), answered_before=False)
                self._dead[lease] = str(error)
                self.close()
        result.details["device"] = lease.device.url
        if self._dead:
            result.details["dead_devices"] = ", ".join(dead.device.url for dead in self._dead)
        if self._retries:
            result.counters["retries"] = result.counters.get("retries", 0) + self._retries
        return result

    def _first_free(self) -> Lease:
        patience = max(lease.sharing.lease_timeout for lease in self._leases)
        deadline = time.monotonic() + patience
        while True:
            for lease in self._leases:
                if lease not in self._dead and self._take(lease):
                    return lease
            if len(self._dead) == len(self._leases):
                raise BoardDeadError("\n".join(self._dead.values()))
            if time.monotonic() >= deadline:
                urls = " and ".join(lease.device.url for lease in self._leases)
                raise DeviceError(
                    f"{urls}: still in use by another worker or run after {patience:g} s. Wait for that to "
                    "end, add boards to the pool, or raise `lease_timeout`."
                )
            time.sleep(_POLL_SECONDS)

    def _take(self, lease: Lease) -> bool:
        held = self._holding.enter_context(lease.attempt())
        if cause := lease.cause_of_death():
            self._dead[lease] = f"{lease.device.url} was found dead earlier in this run: {cause}"
        elif held:
            return True
        self._holding.close()
        return False

    def _work_on(self, lease: Lease, work: Work) -> Result:
        failures = 0
        while True:
            try:
                return work(lease.device)
            except TransportError as error:
                failures += 1
                if failures > lease.sharing.retries:
                    raise DeviceError(
                        f"{error} The link to {lease.device.url} failed {failures} times."
                    ) from None
                self._retries += 1
            except BoardHungError as error:
                # Never passed to the next board: a model that hangs one would take down the whole pool.
                raise DeviceError(f"{error}{self._revive(lease)}") from None

    def _revive(self, lease: Lease) -> str:
        """Reset a board that hung, and tell how it went."""
        if self._reset is None:
            return ""
        try:
            self._reset(lease.device)
        except DeviceError as error:
            if not isinstance(error, ServerError):
                lease.mark_dead(f"it hung, and a reset did not bring it back. {error}", answered_before=True)
            return f"\nA reset did not bring the board back: {error}"
        return "\nThe board was reset and answers again."
