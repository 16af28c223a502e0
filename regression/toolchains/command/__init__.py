"""`use = "command"`: any stage as an outside program that reads and writes files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from regression.core import files
from regression.core.build import Build
from regression.core.errors import SettingsError
from regression.model import Model
from regression.model.contract import Backend, Runner
from regression.targets.boards import Device
from regression.targets.boards.sharing import BoardPool
from regression.toolchains.command import building, scales
from regression.toolchains.command.running import CommandStage, mentions
from regression.toolchains.command.settings import CommandSettings, settings_by_stage
from regression.toolchains.steps.building import model_variables

_RESET_SECONDS = 300


def _replaces_toolchain(stage: str, table: Mapping[str, Any]) -> bool:
    return "scales" in table or (stage == "fixed" and ("build" in table or "artifact" in table))


def build(model: Model) -> Build | None:
    """A foreign build, where the toolchain has scales of its own or makes the `fixed` stage's model.

    Otherwise the commands run what the built-in toolchain or an already quantised file defines.
    """
    stages = settings_by_stage(model)
    if not any(_replaces_toolchain(stage, model.settings(stage, expand=False)) for stage in stages):
        return None
    quantization = model.file_quantization
    # The earliest stage is the reference of the later ones, so its scales are the build's.
    if stage := next((stage for stage, each in stages.items() if each.scales), None):
        stored = scales.read(model, stages[stage])
        quantization |= {name: each.quantization for name, each in stored.items() if each.quantization}
    artifacts = {
        stage: building.locate(model, "artifact", each.artifact)
        for stage, each in stages.items()
        if each.artifact
    }
    toolchain = next((each.toolchain for each in stages.values() if each.toolchain), "command")
    return Build(quantization=quantization, artifacts=artifacts, toolchain=toolchain)


@contextlib.contextmanager
def _open(stage: str, model: Model) -> Iterator[Runner]:
    stages = settings_by_stage(model)
    settings = stages[stage]
    owner = settings if settings.scales else next((each for each in stages.values() if each.scales), None)
    stored = scales.read(model, owner, settings.chip) if owner and stage != "float" else {}
    # The float stage is the reference for the toolchain, so it waits only for a build of its own.
    unbuilt = stage == "float" and not settings.build
    variables = model_variables(model) if unbuilt else building.variables(model)
    if not unbuilt and (compiled := model.build.artifacts.get("compiled")):
        variables |= {"compiled": compiled, "artifact": compiled}
    if settings.artifact:
        variables["artifact"] = building.locate(model, "artifact", settings.artifact)
    if stage == "hardware":
        variables |= {"host": _host(model, settings), "device": _device(model, settings)}
    pool = _boards(stage, settings)
    if settings.reset_command and not pool:
        raise SettingsError(
            f"[backends.{stage}]: `reset_command` is for a leased board. Name one as `board`."
        )
    running = CommandStage(stage, model, settings, stored)
    if not pool:
        yield lambda batch: running.run(batch, variables)
        return

    def open_board(board: Device) -> contextlib.AbstractContextManager[Runner]:
        return contextlib.nullcontext(lambda batch: running.run(batch, {**variables, "board": board.target}))

    def reset(board: Device) -> None:
        given = {**variables, "board": board.target}
        running.run_alone("`reset_command`", settings.reset_command or (), given, {}, _RESET_SECONDS)

    sharing = settings.to_dict(["lease_timeout"])
    with BoardPool(pool, None, sharing, open_board, reset if settings.reset_command else None) as leased:
        yield leased.run


class _DeviceUrl(str):
    """`scheme` and `target` are the parts around `://`. It is empty if no device is named."""

    def __init__(self, url: str) -> None:
        self.scheme, _, rest = url.partition("://")
        self.target = unquote(rest.partition("?")[0])

    def __str__(self) -> str:
        if not self:
            raise SettingsError("{{ device }} is used, and no device is named. Give the case `devices`.")
        return super().__str__()


def _expands(settings: CommandSettings, name: str) -> bool:
    return any(f"${{REGRESSION_{name}}}" in each for each in (*settings.command, *settings.env.values()))


def _host(model: Model, settings: CommandSettings) -> str:
    """Read only for a command that is told it, since the verdict warns of a host that nothing read."""
    is_told = mentions(model, settings, "host") or _expands(settings, "HOST")
    return (model.host or "") if is_told else ""


def _device(model: Model, settings: CommandSettings) -> _DeviceUrl:
    """A command that is not told the device would run wherever it always does, under that device's name."""
    if model.stated_device is None:
        return _DeviceUrl("")
    from_environment = model.device == os.environ.get("REGRESSION_DEVICE") and _expands(settings, "DEVICE")
    if not from_environment and not mentions(model, settings, "device"):
        raise SettingsError(
            f"[backends.hardware]: the command is never told the device {model.device}, so it cannot run "
            "there. Pass {{ device }} in `command`, `env` or the `template`, or name no device for this case."
        )
    return _DeviceUrl(model.device)


def runs_archive(stage: str, model: Model) -> bool:
    return any(mentions(model, each, "archive") for each in settings_by_stage(model).values())


def _boards(stage: str, settings: CommandSettings) -> list[Device]:
    """The pool to lease one of. Real hardware that is not named is taken to be one and the same board."""
    chosen = settings.board or ("default" if stage == "hardware" and not settings.emulated else [])
    names = [chosen] if isinstance(chosen, str) else chosen
    return [Device(f"board {name!r}", "command", files.expand(name)) for name in names]


BACKEND = Backend(
    open=_open,
    settings=CommandSettings,
    applies=(),
    build=build,
    replaces_toolchain=_replaces_toolchain,
    runs_archive=runs_archive,
)
