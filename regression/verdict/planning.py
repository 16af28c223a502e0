"""What a run will do: on which platforms and devices, in which stages and on which samples."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from regression.core import files
from regression.core.errors import RegressionError, SettingsError
from regression.core.result import STAGES
from regression.targets import boards
from regression.verdict import slices
from regression.verdict.cases import Case
from regression.verdict.cases.settings import BOUNDARIES
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions


class RunTarget(NamedTuple):
    """One platform and device of a case."""

    platform: str
    device: str | None
    applies: bool = True
    refusal: str | None = None
    """Why the case cannot run at all."""
    unchecked: tuple[str, ...] = ()
    """What the run was asked for and leaves out, in sentences."""


class Plan(NamedTuple):
    """The run of a case on one target."""

    stages: Sequence[str]
    samples: Sequence[int] | None = None
    """With these, just the `stages` run, on just these samples, and give only outputs.

    By default each stage runs after its reference, on the samples that the case allows, with its layers.
    """


def targets(case: Case, options: RunOptions, chosen: str | None) -> list[RunTarget]:
    """`chosen` is the device of the whole run, which replaces the case's own. No model is opened."""
    devices: list[str | None] = [chosen] if chosen else [*case.settings.devices] or [None]
    has_hardware = "hardware" in case.settings.stages
    usable = [device for device in devices if not has_hardware or _applies(case, device)]
    left_out = [device for device in devices if device not in usable]
    why = f"{' and '.join(map(str, left_out))} cannot run a model of this format"
    refusal, unchecked = None, []
    if not has_hardware or "hardware" not in options.stages:
        usable, left_out = (usable or devices)[:1], []
    elif not usable:
        usable, left_out, refusal = devices[:1], devices[1:], why
    elif left_out and "devices" in case.own:
        unchecked.append(f"{why}.")
    return [
        RunTarget(platform, device, device in usable, refusal, tuple(unchecked))
        for platform in case.settings.platforms
        for device in (*usable, *left_out)
    ]


def _applies(case: Case, device: str | None) -> bool:
    model = case.settings.model
    if device is None or "use" in case.settings.backends.get("hardware", {}):
        return True
    # A bad URL or an unset variable is for the test to report.
    with contextlib.suppress(RegressionError):
        if isinstance(model, str) and "model" not in case.objects:
            return boards.applies(files.expand(device), Path(model))
    return True


def require_checkable(case: ModelCase) -> None:
    """A limit that could never be checked is a mistake in the case."""
    if not all(map(str.strip, case.settings.devices)):
        raise SettingsError("`devices` has an empty entry. Give it a board's URL, or remove it.")
    outputs = case.model.outputs
    for boundary in BOUNDARIES:
        tolerance = case.limits.tolerance(boundary)
        try:
            slices.stated(tolerance, outputs)
        except SettingsError as error:
            raise SettingsError(f"[tolerance.{boundary}.outputs]: {error}") from None
        if case.labels is None and tolerance.needs_labels:
            raise SettingsError(
                f"[tolerance.{boundary}] limits accuracy, and the case has no `labels`. Add them."
            )


def asked_in_vain(cases: Sequence[Case], options: RunOptions, chosen: str | None) -> list[str]:
    """What the run's options ask for, and none of its cases has."""
    listed = {stage for case in cases for stage in case.settings.stages}
    idle = [stage for stage in STAGES[2:] if stage in options.stages and stage not in listed]
    named = set(options.stages) != set(STAGES)
    texts = [f"The stage {stage} was selected, and no selected case lists it." for stage in idle if named]
    if (place := chosen or options.host) and "hardware" in idle:
        texts = [f"Nothing ran on {place}: no selected case lists the stage hardware."]
    if options.recalibrate and not any(case.settings.golden for case in cases):
        texts.append("Nothing was recalibrated: no selected case keeps a golden.")
    return texts
