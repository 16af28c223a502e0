"""What a sweep runs its models on: a platform, a device, and the tools of a case."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regression.campaigns.sweep.models.recipe import Recipe
from regression.core import files
from regression.core.compare import Rule, Tolerance
from regression.core.compare.tolerance import GOOD_SNR_DB
from regression.core.errors import SettingsError
from regression.core.result import STAGES
from regression.model import chips, contract, kernels, loading
from regression.model.checking import check_settings, without_unread
from regression.model.dispatch import Dispatcher
from regression.model.options import Chip
from regression.targets import boards
from regression.verdict import suite_hooks
from regression.verdict.cases import Case

_BORROWED = ("calibration_method", "chips", "backends", "kernels")


@dataclass(frozen=True)
class Subject:
    """`tables` go into every model's case, and their paths start at `folder`.

    It `needs_device` if that was asked for. `step_limits` are `[tolerance]` tables.
    `hook_files` are those of `suite_hooks` that answer for the case.
    """

    platform: str
    chip: Chip
    device: str | None
    needs_device: bool
    host: str | None
    formats: tuple[str, ...]
    stages: tuple[str, ...]
    tables: Mapping[str, Any]
    folder: Path
    hook_files: tuple[Path, ...]
    step_limits: Mapping[str, Any]
    least_snr_db: float

    @property
    def float_limit(self) -> dict[str, Any]:
        return {"fixed": {"min_snr_db": self.least_snr_db}}

    def keys_for(self, recipe: Recipe, model: Path) -> dict[str, Any]:
        """Those that a generated model has both in its trial and in its saved case."""
        keys: dict[str, Any] = {"platforms": [self.platform], "golden": False, **self.tables}
        if recipe.is_sequence:
            keys["state"] = {}
        # A `[kernels]` table must cover a node, so only those for this model's operator types are kept.
        if given := keys.pop("kernels", None):
            nodes = loading.load(model).source_graph.nodes
            types = {name for node in nodes for name in kernels.names_of(node)[1:]}
            if used := {name: table for name, table in given.items() if name in types}:
                keys["kernels"] = used
        return keys


def of(case: Case, device: str | None, host: str | None, format: str | None) -> Subject:
    settings, platform, needs_device = case.settings, case.settings.platforms[0], device is not None
    chip, device = chips.resolve(platform, settings.chips), device or next(iter(settings.devices), None)
    _refuse_recordings(case)
    folder = case.file("backend_folder") or case.folder
    hook_files = suite_hooks.conftests_of(case) if settings.model else ()
    dispatcher = Dispatcher(suite_hooks.load(hook_files))
    if not (dispatcher.has_infer_plugins or dispatcher.has_build_plugins):
        hook_files = ()
    own = contract.backend(chip.toolchain)
    # The default board only runs the same C as the simulator, so it takes part where it is asked for.
    has_hardware = (
        device
        or "hardware" in settings.backends
        or (own and "hardware" in own.stages)
        or dispatcher.has_infer_plugins
    )
    stages: list[str] = [stage for stage in ("fixed", "csim") if stage in settings.stages]
    if needs_device or (has_hardware and "hardware" in settings.stages):
        stages.append("hardware")
    if not stages:
        raise SettingsError(f"{case.name} has no integer stage to sweep. Add one to `stages`.")

    def limit(boundary: str) -> Tolerance:
        return Tolerance.combine(case.tolerances(boundary, platform, device), Rule())

    tables = {key: case.tables[key] for key in _BORROWED if key in case.tables}
    if templates := case.file("templates"):
        tables["templates"] = templates.as_posix()
    check_settings(settings, dispatcher, platforms=[platform], stated={})
    tables = without_unread(tables, chip, stages, dispatcher)
    stated = limit("fixed").min_snr_db
    return Subject(
        platform=platform,
        chip=chip,
        device=device,
        needs_device=needs_device,
        host=host,
        formats=(format,) if format else _formats(case, chip, device),
        stages=tuple(stages),
        tables=tables,
        folder=folder,
        hook_files=hook_files,
        step_limits={stage: {"max_steps": n} for stage in STAGES[2:] if (n := limit(stage).max_steps)},
        least_snr_db=GOOD_SNR_DB if stated is None else min(stated, GOOD_SNR_DB),
    )


def _refuse_recordings(case: Case) -> None:
    for stage, table in case.settings.backends.items():
        if (backend := contract.backend(table.get("use", ""))) and backend.recording:
            raise SettingsError(
                f"[backends.{stage}] of {case.name} replays a recording, which cannot run new models. "
                "Name a case whose backends build from the model file."
            )


def _formats(case: Case, chip: Chip, device: str | None) -> tuple[str, ...]:
    """Of several, that of the case's own model, which its tools are known to take."""
    taken = list(contract.toolchain(chip.toolchain).formats)
    for board in boards.parse(files.expand(device)) if device else ():
        taken = [each for each in taken if each in contract.board(board.scheme).formats]
    if not taken:
        raise SettingsError(f"{device} takes no kind of model that this platform does. Choose another.")
    if len(taken) > 1 and case.settings.model and (model := case.file("model")):
        taken = [each for each in taken if model.suffix.lower() == f".{each}"] or taken
    if len(taken) > 1 and not importlib.util.find_spec("ai_edge_litert"):
        taken.remove("tflite")
    if "tflite" in taken:
        taken.append("tflite-int16")
        if chip.number_format.activation_bits == 16:
            taken.remove("tflite")
    return tuple(taken)
