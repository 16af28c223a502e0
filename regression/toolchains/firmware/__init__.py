"""`use = "firmware"`: the user's own runtime on our boards."""

from __future__ import annotations

from contextlib import AbstractContextManager

from regression.core import text
from regression.core.build import Build
from regression.model import Model
from regression.model.contract import Backend, Runner
from regression.targets import boards
from regression.targets.boards import starting
from regression.toolchains.firmware import building, running, settings
from regression.toolchains.standard import hardware


def build(model: Model) -> Build | None:
    wants_codes = model.settings("hardware", expand=False).get("io") == "codes"
    if wants_codes or _runs_archive("hardware", model):
        return None
    return hardware.float_build(model, "firmware")


def _open(stage: str, model: Model) -> AbstractContextManager[Runner]:
    devices = boards.parse(model.device)
    targets = {device: settings.target(device, model) for device in devices}
    # Built before the lease, so that no board stands idle.
    images = {device: building.firmware(target, model).image for device, target in targets.items()}
    return hardware.leased(
        model,
        lambda device: running.opened(targets[device], model),
        None if devices[0].emulator else lambda device: starting.revive(targets[device].chip, images[device]),
    )


def _runs_archive(stage: str, model: Model) -> bool:
    step = model.settings(stage, expand=False).get("build")
    words = step.get("command", ()) if isinstance(step, dict) else ()
    return any("archive" in text.names_in(str(word)) for word in words)


BACKEND = Backend(
    open=_open,
    stages=("hardware",),
    settings=settings.RuntimeTable,
    build=build,
    on_boards=True,
    runs_archive=_runs_archive,
)
