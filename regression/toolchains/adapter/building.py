"""An adapter's build, made once for each content and shared through the cache."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from regression.core import pairing, process
from regression.core.build import Build
from regression.core.errors import BuildError, DataError, SettingsError, suggest
from regression.core.progress import progress
from regression.core.result import STAGES, Quantization
from regression.model import Model
from regression.toolchains import foreign
from regression.toolchains.adapter import copies, forcing, workers
from regression.toolchains.adapter.sdk import About, BuildReport, Sdk, require_kind
from regression.toolchains.steps.building import Reads, cached, is_missing_or_empty, paths_among
from regression.toolchains.steps.calibration import write_stacks

_RECORD = ".regression.json"
_SAMPLES = ".calibration"
_LOG = ".regression.log"
_ERRORS_SHOWN = 5


@dataclass(frozen=True)
class Built:
    """`copy` describes the tool's copy of the model, and `scales` are by the tool's names."""

    folder: Path
    about: About
    copy: dict[str, Any]
    made: BuildReport
    scales: dict[str, Quantization]
    read_calibration_method: bool

    @property
    def artifacts(self) -> dict[str, Path]:
        compiled = {"compiled": self.made.compiled} if self.made.compiled else {}
        return {name: self.folder / path for name, path in (self.made.artifacts | compiled).items()}

    def shapes(self, side: str) -> dict[str, tuple[int, ...]]:
        """Of the copy's "inputs", "outputs" or "layers"."""
        return {name: tuple(shape) for name, shape, *_ in self.copy[side]}

    def outputs_among(self, theirs: Collection[str]) -> dict[str, str]:
        """The tool's name for each of the model's outputs that is there."""
        outputs, layers = list(self.shapes("outputs")), list(self.shapes("layers"))
        # Of several tensors that are named after an output, the last is the one that the tool hands out.
        found = pairing.pair(reversed(list(theirs)), layers + outputs, stated=self.made.names, affixed=True)
        partners = {our: their for their, our in found.items()}
        return {name: partners[name] for name in outputs if name in partners}

    @property
    def port_scales(self) -> dict[str, Quantization]:
        """By the model's names. An input has one only under its own name, since it then gets codes."""
        inputs = {name: self.scales[name] for name in self.shapes("inputs") if name in self.scales}
        return inputs | {our: self.scales[their] for our, their in self.outputs_among(self.scales).items()}

    def job(self, model: Model, sdk: Sdk) -> dict[str, Any]:
        return _job(model, sdk, self.folder, self.copy) | {"artifacts": self.artifacts}


def _job(model: Model, sdk: Sdk, folder: Path, copy: dict[str, Any]) -> dict[str, Any]:
    return copy | {
        "model": folder / copy["model"],
        "folder": folder,
        "base": model.base.absolute(),
        "target": sdk.target,
        "calibration_method": model.calibration_method,
        "states_calibration_method": model.states_calibration_method,
        "options": dict(sdk.options),
        "restart": copy["restart"] and not model.streaming,
    }


class AdapterBuild(Build):
    """It offers its adapter, whose `hardware` function a Linux board runs."""

    def __init__(self, sdk: Sdk, **offered: Any) -> None:
        super().__init__(**offered)
        self.sdk = sdk


def offers(model: Model, sdk: Sdk) -> Build:
    found = built(model, sdk)
    made, about = found.made, found.about
    # A quantised file defines its own arithmetic, so with no reference of the tool's it is held to ours.
    ours = model.description.quantized and "fixed" not in about.functions
    calibrates = _calibrates(model, sdk, about)
    choices = [choice for choice in about.CHOICES if not choice.targets or sdk.target in choice.targets]
    settings_to_try = [choice.to_dict(("calibration_method", "options")) for choice in choices]
    hidden = () if about.LAYERS == "as outputs" else set(about.functions) - set(about.LAYERS)
    compiled = found.artifacts.get("compiled")
    size = {"compiled_bytes": compiled.stat().st_size} if compiled and compiled.is_file() else {}
    return AdapterBuild(
        sdk,
        toolchain=sdk.name,
        graph=model.integer_graph() if ours else None,
        quantization=found.port_scales,
        artifacts=found.artifacts,
        dumps=[stage for stage in STAGES if stage not in hidden],
        counters=size | made.counters,
        versions=about.versions,
        rtol=made.rtol,
        approximate=made.approximate,
        cpu_nodes=made.cpu_nodes,
        calibrated=calibrates,
        choices=settings_to_try if calibrates else (),
        forces=about.FORCES if calibrates else (),
        ignores_calibration_method=not found.read_calibration_method,
    )


def built(model: Model, sdk: Sdk, *, layers_as_outputs: bool = False) -> Built:
    return model.workspace.once(
        f"{sdk.name} build {sdk.options} {layers_as_outputs}", lambda: _build(model, sdk, layers_as_outputs)
    )


def _build(model: Model, sdk: Sdk, layers_as_outputs: bool) -> Built:
    about = workers.up_to_date(sdk).about
    _check(model, sdk, about)
    calibrates = _calibrates(model, sdk, about)

    def make(folder: Path) -> list[str]:
        copy = copies.write(model, sdk.source or model.path, folder, layers_as_outputs=layers_as_outputs)
        copy |= forcing.job_fields(model)
        made, read_method = BuildReport(compiled=copy["model"]), False
        if "build" in about.functions:
            samples = write_stacks(model, folder / _SAMPLES) if calibrates else {}
            made, read_method = _compile(
                sdk, _job(model, sdk, folder, copy) | {"calibration": samples}, folder
            )
            shutil.rmtree(folder / _SAMPLES, ignore_errors=True)
        record = {"copy": copy, "made": made.to_dict(), "read_method": read_method}
        (folder / _RECORD).write_text(json.dumps(record, default=np.ndarray.tolist), encoding="utf-8")
        return workers.acquire(sdk).inspect().loaded

    reads = _reads(model, sdk, about, layers_as_outputs)
    folder = cached(model, "sdk", reads, make, sdk.limits["build"])
    record = json.loads((folder / _RECORD).read_bytes())
    made = BuildReport(**record["made"])
    return Built(folder, about, record["copy"], made, _scales(sdk, made), record["read_method"])


def _reads(model: Model, sdk: Sdk, about: About, layers_as_outputs: bool) -> Reads | None:
    if sdk.depends is None and not about.has_depends:
        return None
    tool = [workers.sources(sdk), about.versions, about.fingerprint, sdk.limits["build"].env]
    return Reads(
        files=[*(sdk.depends or ()), *paths_among(dict(sdk.options), model.base)],
        settings=[tool, sdk.target, repr(sdk.options), model.states_calibration_method, layers_as_outputs],
        calibration=_calibrates(model, sdk, about),
        state_of=lambda loaded: workers.acquire(sdk).inspect(loaded).states,
    )


def _calibrates(model: Model, sdk: Sdk, about: About) -> bool:
    is_float = sdk.source is not None or not model.description.quantized
    return sdk.calibrates and is_float and "build" in about.functions


def _check(model: Model, sdk: Sdk, about: About) -> None:
    if not about.functions:
        raise SettingsError(f"{sdk.file} is no adapter. Define `build`, `fixed`, `csim` or `hardware` in it.")
    if about.TAKES:
        require_kind(model, about.TAKES)
    forcing.check(model, about, _calibrates(model, sdk, about))
    for name in sdk.options:
        if about.OPTIONS is not None and name not in about.OPTIONS:
            raise SettingsError(f"{model.platform} has no option {name!r}. {suggest(name, about.OPTIONS)}")


def _compile(sdk: Sdk, job: dict[str, Any], folder: Path) -> tuple[BuildReport, bool]:
    """What the adapter made, and whether it read the calibration method."""
    worker, seconds = workers.acquire(sdk), foreign.seconds(sdk.limits["build"].build_timeout)
    with worker.guarded(), progress(f"building with {sdk.name}"):
        request = {"call": "build", "cwd": folder, "job": job, "log": _LOG if worker.about.ERRORS else None}
        answer = worker.exchange("build", seconds, request)
    returned = answer["done"]
    if worker.about.ERRORS:
        _require_clean_log(sdk, worker.about, folder / _LOG)
    if not isinstance(returned, dict | None):
        raise SettingsError(f'`build` in {sdk.file} must return a dict, such as {{"compiled": "model.bin"}}.')
    made = BuildReport.parse(returned or {}, f"What `build` in {sdk.file} returned")

    def kept(name: str) -> str:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise SettingsError(f"`build` in {sdk.file} returned {name}. Write it in the current folder.")
        if is_missing_or_empty(path):
            raise BuildError(f"The build of {sdk.name} ended well, but left {path.name} missing or empty.")
        return path.relative_to(folder.resolve()).as_posix()

    artifacts = {name: kept(path) for name, path in made.artifacts.items()}
    compiled = made.compiled and kept(made.compiled)
    return made.changed(compiled=compiled, artifacts=artifacts), answer["read_method"]


def _require_clean_log(sdk: Sdk, about: About, log: Path) -> None:
    """A compiler may report an error, write a file that is wrong on the chip, and exit with 0."""
    lines = process.without_colour(log.read_text("utf-8", errors="replace")).splitlines()
    if errors := [line for line in lines if any(re.search(pattern, line) for pattern in about.ERRORS)]:
        shown = "".join(f"\n    {line[:400]}" for line in errors[:_ERRORS_SHOWN])
        count = "an error" if len(errors) == 1 else f"{len(errors)} errors"
        raise BuildError(
            f"The build of {sdk.name} ended well, but logged {count}, so its file cannot be trusted. "
            f"Change the layer or the option that it objects to.{shown}"
        )


def _scales(sdk: Sdk, made: BuildReport) -> dict[str, Quantization]:
    scales = {}
    for name, given in made.scales.items():
        try:
            scales[name] = Quantization.of(given)
        except DataError as error:
            raise BuildError(f"{sdk.name} gave {name!r} an unusable scale. {error}") from None
    return scales
