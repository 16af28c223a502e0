"""The `hardware` stage: one board of the pool that the device's URL names, leased for all of its batches."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from regression.core import files, registry
from regression.core.build import Build
from regression.core.errors import SettingsError, suggest
from regression.core.result import Batch, Result
from regression.formats.mlf.program import Program
from regression.model import Model, archives, contract
from regression.model.contract import Runner
from regression.targets import boards
from regression.targets.boards import Device, generated, starting
from regression.targets.boards.device import Sharing, settings_for
from regression.targets.boards.image import Image
from regression.targets.boards.microcontroller import BoardSite, Microcontroller
from regression.targets.boards.settings import FirmwareSettings
from regression.targets.boards.sharing import BoardPool, Opener, Reset


class HardwareSettings(FirmwareSettings, Sharing):
    """The table as far as it can be checked with no device. The device's own check follows as it runs."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        schemes = registry.entries("boards")
        for scheme in values.keys() & schemes.keys():
            table, own = boards.registered(scheme).settings, values[scheme]
            if table and isinstance(own, Mapping):
                _refuse_unknown(own, [*table.defaults, *cls.defaults], f"[backends.hardware.{scheme}]")
        common = {key: value for key, value in values.items() if key not in schemes}
        if common.keys() - cls.defaults.keys():  # Only then is every kind of board imported.
            tables = [board.settings for board in boards.every_kind().values()]
            if None not in tables:  # A board that declares no keys may take any.
                known = [key for table in tables if table for key in table.defaults]
                _refuse_unknown(common, [*cls.defaults, *known], where)
        return cls.unchecked({})


def _refuse_unknown(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    if unknown := [key for key in table if key not in known]:
        raise SettingsError(f"{where}: unknown key {unknown[0]!r}. {suggest(unknown[0], known)}")


@contextlib.contextmanager
def leased(model: Model, open_board: Opener, reset: Reset | None) -> Iterator[Runner]:
    """Runs batches on a board of the model's pool."""
    devices, table = boards.parse(model.device), model.settings("hardware", expand=False)
    with BoardPool(devices, model.host, table, open_board, reset, sequence=model.streaming) as pool:
        yield pool.run


def microcontroller(device: Device, keys: Mapping[str, Any], model: Model | None) -> Microcontroller[Any]:
    """The board at `device`, with `keys` as its settings, for a case's `model` or for none."""
    board = boards.registered(device.scheme)
    if board.microcontroller is None:
        able = [f"{scheme}://" for scheme, kind in boards.every_kind().items() if kind.microcontroller]
        raise SettingsError(
            f"{device.url} runs no firmware of yours. These kinds of board do: {', '.join(able)}."
        )
    site, where = BoardSite(), device.url
    if model:
        sharing = Sharing.of(device, model.settings("hardware", expand=False))
        site = BoardSite(model.base, model.templates, model.host, sharing)
        where = f"[backends.hardware] for {device.url}"
    return board.microcontroller(device, (board.settings or FirmwareSettings).parse(keys, where), site)


def _keys(device: Device, model: Model) -> dict[str, Any]:
    """A board expands its own keys when it needs them, so a flash command's variables may be unset."""
    return {
        key: files.expand_all(value) if key in FirmwareSettings.defaults else value
        for key, value in settings_for(device, model.settings("hardware", expand=False)).items()
    }


def _has_port(chip: Microcontroller[Any]) -> bool:
    port = chip.porting_layer()
    return bool(port.sources or port.templates)


@contextlib.contextmanager
def _archive_on(
    chip: Microcontroller[Any], image: Image | None, program: Program, model: Model
) -> Iterator[Runner]:
    if image is None:
        with chip.link() as link, contextlib.closing(link):
            link.open(patience=0)  # An absent board is the more useful thing to be told.
        raise SettingsError(
            f"{chip.device.url} needs a porting layer: list its C files as `sources` in "
            f"[backends.hardware.{chip.device.scheme}]. docs/boards.md has an example."
        )
    with starting.started(chip, image) as session:
        execution, samples = archives.execution(model, generated.ProgramOnBoard(program, session)), 0

        def run(batch: Batch) -> Result:
            nonlocal samples
            tensors = execution.run(batch)
            samples += batch.count
            return session.result(samples, tensors)

        yield run


def _open(stage: str, model: Model) -> AbstractContextManager[Runner]:
    devices = boards.parse(model.device)
    board = boards.registered(devices[0].scheme)
    if board.prepare:
        for device in devices:
            board.prepare(device, model)
    if board.run or board.open:
        reset = board.reset
        return leased(
            model,
            lambda device: contract.opened_board(board, device, model),
            (lambda device: reset(device, model)) if reset else None,
        )
    chips = {device: microcontroller(device, _keys(device, model), model) for device in devices}
    program = archives.program(model, stage)
    # Built before the lease, so that no board stands idle.
    images = {device: generated.build(program, chip) for device, chip in chips.items() if _has_port(chip)}
    return leased(
        model,
        lambda device: _archive_on(chips[device], images.get(device), program, model),
        None if board.emulator else lambda device: starting.revive(chips[device], images[device]),
    )


def float_build(model: Model, runtime: str) -> Build | None:
    """A runtime that runs a float file ships nothing of our quantiser's, so it is held to `float`."""
    if model.description.quantized or not contract.toolchain(model.chip.toolchain).optional:
        return None
    return Build(toolchain=runtime, stays_float=True)


BACKEND = contract.Backend(
    open=_open, stages=("hardware",), settings=HardwareSettings, on_boards=True, portable=True
)
