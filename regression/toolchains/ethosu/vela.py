"""Arm's Vela compiler. `use = "vela"` is the `fixed` reference with Vela's figures, and needs no device."""

from __future__ import annotations

import contextlib
import csv
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from regression import frontends
from regression.core import files, process, versions
from regression.core.errors import BuildError, ModelError, SettingsError, WrongKindError
from regression.core.result import Batch, Result
from regression.core.validation import PositiveInt, Table, matching
from regression.frontends.tflite.file import TfliteFile
from regression.model import Model, contract
from regression.model.contract import Backend, Runner, Toolchain
from regression.toolchains.adapter import copies
from regression.toolchains.ethosu.simulator.interpreter import placement
from regression.toolchains.standard.reference import open_reference
from regression.toolchains.steps.building import Reads, cached, paths_among

INSTALL = 'pip install "pytest-npu-regression[ethos-u]"'
_SECONDS = 1800
_BUNDLED_CONFIG = "Arm/vela.ini"


class VelaSettings(Table):
    accelerator: Annotated[str, matching(r"ethos-u\d+-\d+", "a name such as 'ethos-u55-128'")] | None = None
    """The NPU, such as `ethos-u65-256`. By default it is the platform's, the board's or else Vela's."""
    system_config: str | None = None
    """A section of the configuration file. Give it together with `memory_mode`."""
    memory_mode: str | None = None
    """A section of the configuration file. Give it together with `system_config`."""
    config: str | None = None
    """The configuration file, beside the case or among Vela's. By default it is `Arm/vela.ini`."""
    optimise: Literal["Size", "Performance"] | None = None
    """What Vela's scheduler aims for."""
    arena_cache_size: PositiveInt | None = None
    """Bytes of the arena's cache."""
    vela_options: list[str] = []
    """Further arguments for Vela."""

    def check_together(self) -> None:
        if (self.config or self.system_config or self.memory_mode) and not (
            self.system_config and self.memory_mode
        ):
            raise ValueError(
                "Vela needs system_config and memory_mode together. They name the sections "
                "[System_Config.NAME] and [Memory_Mode.NAME] of its configuration file"
            )


class VelaOptions(VelaSettings):
    artifact: str | None = None
    """A file that Vela has compiled already."""


class Compiled(NamedTuple):
    path: Path
    counters: dict[str, float]
    details: dict[str, str]


class VelaToolchain(Toolchain):
    """One that builds with Vela, from the `options` of its chip."""


def is_platform(model: Model) -> bool:
    return isinstance(contract.toolchain(model.chip.toolchain), VelaToolchain)


def stated_settings(model: Model, own: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What the platform and a `fixed` stage that uses Vela say about it, and then a board's `own` table.

    On an Ethos-U platform all stages run one file, so no table may ask for another.
    """
    uses_vela = contract.backend(model.backend("fixed")) is BACKEND
    stated = {**(model.settings("fixed", expand=False) if uses_vela else {}), **(own or {})}
    if not is_platform(model):
        return stated
    accelerator = f"ethos-{model.chip.target}"
    options = {"accelerator": accelerator, **model.chip.options}
    VelaOptions.parse(options, f"[chips.{model.platform}.options]")
    if options["accelerator"] != accelerator:
        raise SettingsError(f"[chips.{model.platform}]: its `base` names the NPU. Remove `accelerator`.")
    is_compiled = "artifact" in options or model.description.compiled
    if is_compiled and (unread := options.keys() - {"accelerator", "artifact"}):
        raise SettingsError(
            f"[chips.{model.platform}]: the file is compiled already, so nothing reads {min(unread)}. "
            "Remove that key."
        )
    for key in stated.keys() & VelaOptions.defaults.keys():
        if stated[key] != options.get(key):
            raise SettingsError(
                f"A backend sets {key} = {stated[key]!r}, and the platform {model.platform} does not. All "
                "its stages run one compiled file, so give Vela's settings as the `options` of a chip."
            )
    return stated | options


@contextlib.contextmanager
def _open(stage: str, model: Model) -> Iterator[Runner]:
    compiled = compiled_file(model, VelaOptions.parse(stated_settings(model), f"[backends.{stage}]"))
    with open_reference(stage, model) as reference:

        def run(batch: Batch) -> Result:
            result = reference(batch)
            result.counters |= compiled.counters
            result.details |= compiled.details
            result.versions |= versions.installed("ethos-u-vela")
            return result

        yield run


def compiled_file(model: Model, options: VelaOptions) -> Compiled:
    """The file that the case brings, or else the one that Vela makes."""
    if not (options.artifact or model.description.compiled):
        return compile_model(model, options)
    path = model.resolve(options.artifact) if options.artifact else model.path
    if not frontends.describe(path).compiled:
        raise ModelError(f"The artifact {path} was not compiled by Vela. Name its _vela.tflite file.")
    return Compiled(path, {}, {})


def compile_model(model: Model, settings: VelaSettings, *, layers_as_outputs: bool = False) -> Compiled:
    if model.description.format != "tflite" or model.description.compiled:
        raise ModelError(f"Vela compiles plain .tflite files, and {model.path.name} is not one.")
    version = versions.of("ethos-u-vela")
    if version is None:
        raise SettingsError(f"Vela is not installed. Run: {INSTALL}")
    options = _options(settings, model.base)

    def make(folder: Path) -> None:
        copies.write(model, model.path, folder, layers_as_outputs=layers_as_outputs)
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir", ".", *options]
        finished = process.run(command, cwd=folder, timeout=_SECONDS)
        figures = _figures(folder, finished.log) if finished.ok else None
        if figures is None:
            raise BuildError(
                f"Vela {'wrote no model' if finished.ok else finished.cause} on {model.path.name}: "
                f"{finished.tail(1)}\n  command: {finished.command}"
            )
        (folder / "model.tflite").unlink()
        (folder / "figures.json").write_text(json.dumps(figures), encoding="utf-8")

    reads = Reads(paths_among(options, model.base), [version, options, layers_as_outputs])
    folder = cached(model, "vela", reads, make)
    counters, details = json.loads((folder / "figures.json").read_bytes())
    if not frontends.describe(folder / "model_vela.tflite").compiled:
        raise WrongKindError(
            f"Vela left every operator of {model.path.name} on the CPU, so nothing would run on the NPU. "
            "Quantise the model to int8 or int16, and see Vela's list of supported operators."
        )
    return Compiled(folder / "model_vela.tflite", counters, {"compiler": f"Vela {version}", **details})


def _options(settings: VelaSettings, base: Path) -> list[str]:
    config = _BUNDLED_CONFIG if settings.system_config else None
    if settings.config:
        own = files.resolve(settings.config, base)
        config = str(own) if own.is_file() else settings.config
    given = {
        "accelerator-config": settings.accelerator,
        "config": config,
        "system-config": settings.system_config,
        "memory-mode": settings.memory_mode,
        "optimise": settings.optimise,
        "arena-cache-size": settings.arena_cache_size,
    }
    words = [word for name, value in given.items() if value for word in (f"--{name}", str(value))]
    return words + settings.vela_options


def _figures(folder: Path, log: str) -> tuple[dict[str, float], dict[str, str]] | None:
    """The summary has the memory and the cycles. Only the log counts the operators."""
    summary = next(folder.glob("model_summary_*.csv"), None)
    operators = dict(re.findall(r"^([CN]PU) operators = (\d+)", log, re.MULTILINE))
    if summary is None or len(operators) != 2 or not (folder / "model_vela.tflite").exists():
        return None
    row: Mapping[str, Any] = next(csv.DictReader(summary.read_text(encoding="utf-8").splitlines()))

    def used(*areas: str) -> int:
        return round(1024 * sum(float(row[f"{area}_memory_used"]) for area in areas))

    counters: dict[str, float] = {
        "vela_sram_bytes": used("sram"),
        "vela_flash_bytes": used("on_chip_flash", "off_chip_flash"),
        "vela_dram_bytes": used("dram"),
        "vela_cycles": round(float(row["cycles_total"])),
        "vela_cpu_operators": int(operators["CPU"]),
        "vela_npu_operators": int(operators["NPU"]),
    }
    details = {
        "accelerator": row["accelerator_configuration"].lower().replace("_", "-"),
        "system_config": row["system_config"],
        "memory_mode": row["memory_mode"],
    }
    if len(TfliteFile(folder / "model_vela.tflite").subgraphs) > 1:
        return {}, details | {"estimates": "None, since Vela's cover only the last of the model's subgraphs."}
    # Vela's own list of them, --show-cpu-operations, crashes on some models.
    if counters["vela_cpu_operators"] and counters["vela_npu_operators"]:
        details["cpu_operators"] = ", ".join(placement(folder / "model_vela.tflite").cpu_tensors)
    return counters, details


BACKEND = Backend(open=_open, stages=("fixed",), settings=VelaSettings, applies=())
