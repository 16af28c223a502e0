"""The case keys that say how to read samples."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np

from regression.core.validation import Before, PositiveFloat, PositiveInt, Table, sized, within

Source = str | list[str] | dict[str, str | list[str]]
"""A file, folder or glob; a list of those; or a table of either by input name."""


def _in_any_case(order: object) -> object:
    return order.lower().replace("grey", "gray") if isinstance(order, str) else order


def _is_a_number_type(name: str) -> str:
    try:
        if np.dtype(name).kind in "biuf":
            return name
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError("expected a number type such as 'float32', 'int8' or '>f4' (big-endian)")


class Images(Table):
    """`value = (pixel - mean) * scale / std`, with pixels from 0 to 255 and lists in `channel_order`."""

    size: Annotated[list[PositiveInt], sized(2, 2)] | None = None
    """`[height, width]`. By default it is the model's, or else the image's."""
    mean: float | list[float] = 0.0
    """Subtracted from each pixel: a number, or one for each channel."""
    scale: float | list[float] = 1.0
    """Multiplies the result, likewise."""
    std: PositiveFloat | list[PositiveFloat] = 1.0
    """Divides the result, likewise."""
    channel_order: Annotated[Literal["rgb", "bgr", "gray"], Before(_in_any_case)] | None = None
    """By default `rgb`, or `gray` for one channel."""
    fit: Literal["stretch", "crop", "letterbox"] = "stretch"
    """To keep the aspect ratio, a crop cuts around the centre, and a letterbox adds bars on both sides."""
    resample: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    """Pillow's filter for resizing."""
    background: Annotated[int, within(0, 255)] | None = None
    """The grey behind transparent pixels, which need it, from 0 for black to 255 for white. It is also
    that of a letterbox's bars, which are otherwise 114."""


class FrontEnd(Table):
    """A model that turns windows of a recording into inputs. `step` counts the rows between their starts."""

    model: str
    """The file of the front end, which has one input."""
    step: PositiveInt | None = None
    """The rows between the starts of two windows. By default, windows do not overlap."""


class Options(Table):
    preprocess: str | FrontEnd | None = None
    """`"FILE.py:FUNCTION"` or a table with a `model` and its `step`, to turn each file into inputs."""
    columns: list[str | int] | None = None
    """The columns of a table or channels of a sound to read, by heading or by number from 0."""
    arrays: str | None = None
    """The name of the C arrays to read, which may be a pattern such as `"input_*"`."""
    sample_rate: PositiveInt | None = None
    """The rate in Hz that every sound must have."""
    classes: list[str] | None = None
    """The names of the model's classes, in the order of its scores."""
    channels_last: bool | list[str] = False
    """The files have their channels last and the model takes them first. A list names such inputs."""
    raw_dtype: Annotated[str, _is_a_number_type] | None = None
    """The NumPy type of what raw files, text and C arrays of bytes hold, such as `"float32"`."""
    images: Images | None = None
    """How the pixels of an image become the model's input."""
