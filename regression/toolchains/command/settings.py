"""The `[backends.STAGE]` table of a command."""

from __future__ import annotations

import re
from typing import Annotated

from regression.core.result import STAGES
from regression.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt, not_empty
from regression.model import Model
from regression.toolchains.steps.folders import Folders
from regression.toolchains.steps.settings import Arguments, BuildStep, Chip, Format


def _counter_pattern(pattern: str) -> str:
    """A second group, before the number's, names a layer."""
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    if groups not in (1, 2):
        raise ValueError(
            "the regular expression needs one group, around the number, or two: layer and number"
        )
    return pattern


class CommandSettings(Folders):
    command: Arguments
    """The program and its arguments, each a Jinja2 template. It runs once for each sample."""
    template: str | None = None
    """A Jinja2 file, rendered into each sample's folder under its name less `.j2`."""
    env: dict[str, str] = {}
    """Variables added to the environment, each a template."""
    timeout: PositiveFloat = 600
    """Seconds for each sample."""
    jobs: PositiveInt | None = None
    """Samples at a time. By default it is this worker's share of the cores, and 1 for `hardware`."""

    build: BuildStep | None = None
    """A build step, which all stages share."""
    artifact: str | None = None
    """A prebuilt file beside the case, or `{{ build }}/NAME`."""
    scales: str | None = None
    """The toolchain's own scales, found likewise. By default they are another stage's."""
    toolchain: str | None = None
    """The toolchain's name in reports."""
    versions: dict[str, str | Arguments] = {}
    """By name, a text or a command whose first line is the version."""
    chip: Chip | None = None
    """Whose rules the DRAM layouts follow. By default it is 720."""

    input_format: Format = "npy"
    """The file format or DRAM layout of inputs."""
    output_format: Format = "npy"
    """The file format or DRAM layout of outputs."""
    layer_format: Format | None = None
    """That of layers. By default it is `output_format`."""
    input_file: str = "input_{{ index }}{{ suffix }}"
    """The name of an input's file in the sample's folder."""
    output_file: str = "output_{{ index }}{{ suffix }}"
    """The name of an output's file in the sample's folder."""
    layer_file: str | None = None
    """The name of the file that the tool dumps a layer to."""
    output_order: list[str] | None = None
    """The model's output names in the tool's order. By default it is the ioinfo's, or else the model's."""
    trailing: bool = False
    """Accept bytes after a binary output, as in a dump of a whole region."""

    emulated: bool | None = None
    """How reports label the stage. By default it is unknown."""
    board: str | Annotated[list[str], not_empty] | None = None
    """The board to lease, or a pool of them. Real hardware leases `default` if none is named."""
    reset_command: Arguments | None = None
    """Run for up to 300 s after a sample hangs on a leased board."""
    lease_timeout: NonNegativeFloat | None = None
    """Seconds to wait for the board. By default it is 3600."""
    counters: dict[str, Annotated[str, _counter_pattern]] = {}
    """By name, a regular expression for the log: one group around the number, or two for layer and number."""


def settings_by_stage(model: Model) -> dict[str, CommandSettings]:
    """The stages that are commands, in order."""
    return {
        stage: CommandSettings.parse(
            model.settings(stage, expand=False) | {"versions": model.stated_versions(stage)},
            f"[backends.{stage}]",
        )
        for stage in STAGES
        if model.backend(stage) == "command"
    }
