"""Kneron's settings: those of a platform, and the `use = "kneron"` form, which is translated into them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

from regression.core import text
from regression.core.errors import SettingsError
from regression.core.result import STAGES
from regression.core.validation import NonNegativeInt, PositiveFloat, PositiveInt, Table, matching
from regression.model import Model
from regression.toolchains.adapter import sdk
from regression.toolchains.steps.building import model_variables
from regression.toolchains.steps.folders import Folders
from regression.toolchains.steps.settings import Arguments, Chip

NAME = "kneron"


class KneronOptions(Table):
    """The `options` of a Kneron platform."""

    model_id: NonNegativeInt | None = None
    """The model's number in the NEF, which is 32768 unless it is given."""
    version: Annotated[str, matching(r"[0-9a-fA-F]{4}", "four hexadecimal digits")] = "0001"
    """The model's version, as four hexadecimal digits."""
    input_fmt: str | dict[str, str] | None = None
    """The layout of a 730's inputs, such as `"4W4C8B"`, or one for each input by name."""
    optimize: dict[str, Any] | Literal[False] = {}
    """Keyword arguments of `kneronnxopt.optimize`, or `false` to leave that step out."""
    analysis: dict[str, Any] = {}
    """Keyword arguments of `analysis`."""
    compile: dict[str, Any] = {}
    """Keyword arguments of `compile`."""
    bie: str | None = None
    """A prebuilt BIE file, in place of the analysis."""
    nef: str | None = None
    """A prebuilt NEF, in place of the whole build."""
    ioinfo: str | None = None
    """The `ioinfo.json` of a prebuilt NEF, or a 520's `ioinfo.csv`."""
    output_order: list[str] | None = None
    """The model's output names in the NEF's order, for a 520, which keeps no names."""
    # Whether two of the toolchain's simulators can share a machine is not documented.
    jobs: PositiveInt = 1
    """How many samples run at a time."""
    depends: list[str] | None = None
    """The files and folders that the toolchain consists of. Without them, no build is cached."""


class KneronStageSettings(KneronOptions, Folders):
    """A `[backends.STAGE]` table. On a Kneron platform, the options, `python` and `chip` are not set here."""

    python: str | Arguments | None = None
    """The toolchain's interpreter, or a list that starts it."""
    chip: Chip | None = None
    """520, 530, 630, 720 or 730."""
    env: dict[str, str] = {}
    """Variables for the toolchain."""
    timeout: PositiveFloat = 3600
    """Seconds for a sample, and for the build unless `build_timeout` is given."""
    build_timeout: PositiveFloat | None = None
    """Seconds for the build."""


class KneronSetup(NamedTuple):
    chip: str
    """520, 530, 630, 720 or 730."""
    python: list[str]
    """The toolchain's interpreter, or a list that starts it in a container."""
    options: KneronOptions
    limits: sdk.AdapterSettings


def setup(model: Model) -> KneronSetup:
    tables = _merged_tables(model)
    stated = KneronStageSettings.parse(tables, f'use = "{NAME}"')
    variables = model_variables(model)
    limits = sdk.AdapterSettings(
        timeout=stated.timeout,
        build_timeout=stated.build_timeout or stated.timeout,
        env=text.render_environment(stated.env, variables),
        workdir=stated.workdir,
        keep=stated.keep,
    )
    if model.chip.toolchain != NAME:
        if stated.python is None or stated.chip is None:
            missing = "chip" if stated.python else "python"
            raise SettingsError(f'use = "{NAME}": the key {missing!r} is required.')
        command = [stated.python] if isinstance(stated.python, str) else stated.python
        python = sdk.with_input(text.render_command(command, variables, model.base))
        return KneronSetup(str(stated.chip), python, stated, limits)
    if misplaced := sorted(tables.keys() - sdk.AdapterSettings.defaults.keys()):
        raise SettingsError(
            f"[backends]: on the platform {model.platform}, `{misplaced[0]}` belongs to its [chips] table, "
            "as `base`, `python` or one of `options`."
        )
    if not model.chip.python:
        raise SettingsError(
            f"{model.platform} needs Kneron's toolchain, which only Kneron distributes. Write a [chips.NAME] "
            f'table with base = "{NAME}-{model.chip.target}" and its interpreter as `python`.'
        )
    options = KneronOptions.parse(sdk.options(model), f"The options of {model.platform}")
    return KneronSetup(str(model.chip.target), sdk.interpreter(model, model.chip.python), options, limits)


def _merged_tables(model: Model) -> dict[str, Any]:
    """The stages share one toolchain, so a key under any of them holds for all."""
    merged: dict[str, Any] = {}
    for stage in STAGES:
        if model.backend(stage) != NAME:
            continue
        for key, value in model.settings(stage, expand=False).items():
            if merged.setdefault(key, value) != value:
                raise SettingsError(
                    f"[backends.{stage}]: {key} differs from an earlier stage's. Give it once."
                )
    return merged
