"""Running batches on one board of a pool: waiting, retrying, resetting and giving up."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from regression.core.errors import DeviceError
from regression.core.result import Batch, Result
from regression.targets.boards.device import Device
from regression.targets.boards.errors import BoardDeadError, BoardHungError, ServerError, TransportError
from regression.targets.boards.leases import Lease

_POLL_SECONDS = 0.05

Opener = Callable[[Device], contextlib.AbstractContextManager[Callable[[Batch], Result]]]
Reset = Callable[[Device], None]


class BoardPool(contextlib.AbstractContextManager["BoardPool"]):
    """Runs batches on the first free, living board, which stays leased and open to the end of the block.

    `table` is `[backends.hardware]`. `reset` revives a board that hung, or raises `DeviceError`. A board is
    opened anew after an error, and for a batch that starts afresh. In a `sequence`, the earlier batches then
    run again, since nothing else brings its state back.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        host: str | None,
        table: Mapping[str, Any],
        open_board: Opener,
        reset: Reset | None = None,
        *,
        sequence: bool = False,
    ) -> None:
        self._leases = [Lease(device, host, table) for device in devices]
        self._open, self._reset = open_board, reset
        self._replays = sequence and not devices[0].emulator  # An emulator's link loses nothing.
        self._earlier: list[Batch] = []
        self._dead: dict[Lease, str] = {}
        self._held: Lease | None = None
        self._runner: Callable[[Batch], Result] | None = None
        self._holding, self._opened = contextlib.ExitStack(), contextlib.ExitStack()
        self._retries = 0

    def __exit__(self, *_: object) -> None:
        with self._holding:
            self._close_board()

    def run(self, batch: Batch) -> Result:
        if batch.start == 0:
            self._close_board()
            self._earlier.clear()
        while True:
            lease = self._held = self._held or self._first_free()
            try:
                result = self._run_with_retries(lease, batch)
                break
            except BoardDeadError as error:
                if not isinstance(error, ServerError):
                    lease.mark_dead(str(error), answered_before=False)
                self._dead[lease], self._held = str(error), None
                self._holding.close()
        if self._replays:
            self._earlier.append(dataclasses.replace(batch, dump_level=0))
        result.details["device"] = lease.device.url
        if self._dead:
            result.details["dead_devices"] = ", ".join(dead.device.url for dead in self._dead)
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

    def _run_with_retries(self, lease: Lease, batch: Batch) -> Result:
        failures = 0
        while True:
            try:
                return self._run_once(lease.device, batch)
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

    def _run_once(self, device: Device, batch: Batch) -> Result:
        try:
            if self._runner is None:
                self._runner = self._opened.enter_context(self._open(device))
                for earlier in self._earlier:
                    self._runner(earlier)
            return self._runner(batch)
        except BaseException:
            self._close_board()
            raise

    def _close_board(self) -> None:
        self._runner = None
        self._opened.close()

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
