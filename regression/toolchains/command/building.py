"""The build step that a model's commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from regression.core.errors import BuildError, SettingsError
from regression.model import Model
from regression.toolchains.command.settings import settings_by_stage
from regression.toolchains.steps.building import located, model_variables, run_step


def variables(model: Model) -> dict[str, Any]:
    """What every template of this model can use. The build step runs now, if it has not yet."""
    found = model_variables(model)
    stages = settings_by_stage(model)
    steps = {stage: settings.build for stage, settings in stages.items() if settings.build}
    if not steps:
        return found
    first = next(iter(steps))
    if any(step != steps[first] for step in steps.values()):
        raise SettingsError(
            f"The stages {' and '.join(steps)} have different build steps. All stages share one: keep one."
        )
    products = [name for settings in stages.values() for name in (settings.artifact, settings.scales) if name]
    under_way: list[bool] = model.workspace.once("build step is running", list)
    if under_way:
        raise BuildError(
            "The build step uses {{ archive }}, which only the built-in toolchain makes, but it also "
            "replaces that toolchain's scales. Start from {{ model }}, or give no `scales`."
        )
    under_way.append(True)
    try:
        return found | {"build": run_step(model, steps[first], found, stages[first], products)}
    finally:
        under_way.clear()


def locate(model: Model, key: str, source: str) -> Path:
    """An `artifact` or `scales` file: in the build's folder or beside the case."""
    return located(key, source, variables(model), model.base)
