"""The settings of a build step, and the kinds of value that commands' tables share."""

from __future__ import annotations

from typing import Annotated

from regression.core.errors import SettingsError
from regression.core.validation import PositiveFloat, Table, not_empty
from regression.formats.layouts import dram, files


def _format(name: str) -> str:
    try:
        return files.format_name(name)
    except SettingsError as error:
        raise ValueError(str(error)) from None


def _chip(name: str | int) -> str:
    try:
        return dram.chip_name(name)
    except SettingsError as error:
        raise ValueError(str(error)) from None


Arguments = Annotated[list[str], not_empty]
Format = Annotated[str, _format]
Chip = Annotated[str | int, _chip]


class BuildStep(Table):
    command: Arguments
    """The arguments, each a template."""
    depends: list[str] | None = None
    """The files and folders that the toolchain consists of. Only with this key, even empty, is the build
    cached."""
    calibration_format: Format = "npy"
    """The file format of the calibration samples."""
    env: dict[str, str] = {}
    """Variables to add to the environment."""
    timeout: PositiveFloat = 3600
    """Seconds that the step may take."""
