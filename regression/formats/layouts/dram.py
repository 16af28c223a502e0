"""DRAM layouts. In `aWbCnB`, a 16-byte entry holds `a` columns of `b` channels at `n` bits.

A layout is a map from each element of a tensor to a slot of the buffer. Packing scatters through that map
and unpacking gathers, so padding is written as zero and never read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from regression.core.errors import DataError, SettingsError, suggest
from regression.core.result import Array

CHIPS = ("520", "530", "630", "720", "730")
_ENTRY = 16


class _DramLayout(NamedTuple):
    order: Literal["grouped", "compact", "raw", "strided"]
    dtype: str
    columns: int = 1
    lanes: int = 1
    high_low: bool = False


_LAYOUTS = {
    "4W4C8B": _DramLayout("grouped", "i1", 4, 4),
    "1W16C8B": _DramLayout("grouped", "i1", 1, 16),
    "16W1C8B": _DramLayout("grouped", "i1", 16, 1),
    "8W1C16B": _DramLayout("grouped", "<i2", 8, 1),
    "4W4C8BHL": _DramLayout("grouped", "<i2", 4, 4, high_low=True),
    "1W16C8BHL": _DramLayout("grouped", "<i2", 1, 16, high_low=True),
    "16W1C8BHL": _DramLayout("grouped", "<i2", 16, 1, high_low=True),
    "1W16C8B_CH_COMPACT": _DramLayout("compact", "i1", 1, 16),
    "1W16C8BHL_CH_COMPACT": _DramLayout("compact", "<i2", 1, 16, high_low=True),
    "RAW_8B": _DramLayout("raw", "i1"),
    "RAW_16B": _DramLayout("raw", "<i2"),
    "RAW_FLOAT": _DramLayout("raw", "<f4"),
    "RGBA": _DramLayout("grouped", "i1", 16, 4),
    "HW4C8B_KEEP_A": _DramLayout("strided", "i1"),
    "HW4C8B_DROP_A": _DramLayout("strided", "i1"),
    "HW1C8B": _DramLayout("strided", "i1"),
    "HW1C16B_LE": _DramLayout("strided", "<i2"),
    "HW1C16B_BE": _DramLayout("strided", ">i2"),
}
NAMES = tuple(_LAYOUTS)
_SPELLINGS = {"RAW": "RAW_8B", "RAW8": "RAW_8B", "RAW16": "RAW_16B", "RAWFLOAT": "RAW_FLOAT"}
_ON_520 = ("4W4C8B", "RGBA", "16W1C8B", "RAW_8B", "RAW_FLOAT")


def chip_name(chip: str | int) -> str:
    """`720` for 720, "720", "KL720" or "kdp720"."""
    name = str(chip).lower().removeprefix("kl").removeprefix("kdp")
    if name not in CHIPS:
        raise SettingsError(f"Unknown chip {chip!r}. Use one of {', '.join(CHIPS)}.")
    return name


def layout_name(name: str) -> str:
    spelt = str(name).upper()
    spelt = _SPELLINGS.get(spelt, spelt)
    if spelt not in _LAYOUTS:
        raise SettingsError(f"Unknown layout {name!r}. {suggest(spelt, NAMES)}")
    return spelt


def element_type(name: str) -> np.dtype[Any]:
    """int8, int16 or float32: what `unpack` returns for this layout."""
    return np.dtype(_LAYOUTS[layout_name(name)].dtype).newbyteorder("=")


def pack(
    array: ArrayLike, name: str, chip: str | int = "720", *, strides: Sequence[int] | None = None
) -> bytes:
    """The DRAM image of integer codes shaped (C,), (N, C), (C, H, W) or (N, C, H, W).

    `strides` are those of a KL730 descriptor, in elements; with them, or a raw layout, any rank will do.
    Every 16-bit layout drops bit 0.
    """
    values = np.asarray(array)
    layout, slots, count = _plan(layout_name(name), chip_name(chip), values.shape, _tuple(strides))
    _check_values(values, name)
    buffer = np.zeros(count, layout.dtype)
    buffer[slots] = values.ravel()
    if buffer.itemsize == 2:
        buffer &= -2
    if not layout.high_low:
        return buffer.tobytes()
    words = buffer.view("<u2").reshape(-1, 1, _ENTRY)
    return np.concatenate([(words >> 1) & 0x7F, words >> 8], axis=1).astype(np.uint8).tobytes()


def unpack(
    data: bytes | bytearray | memoryview | Array,
    name: str,
    shape: Sequence[int],
    chip: str | int = "720",
    *,
    strides: Sequence[int] | None = None,
    trailing: bool = False,
) -> Array:
    """The inverse of `pack`. `trailing` accepts bytes after the tensor, as in a dump of a whole region."""
    layout, slots, count = _plan(layout_name(name), chip_name(chip), tuple(shape), _tuple(strides))
    raw = np.frombuffer(data, np.uint8)
    size = count * np.dtype(layout.dtype).itemsize
    if raw.size < size or (raw.size > size and not trailing):
        raise DataError(
            f"{raw.size} bytes are too {'few' if raw.size < size else 'many'}: shape {list(shape)} in {name} "
            f"on the {chip_name(chip)} takes {size}. Check the layout, the shape and the chip."
        )
    if layout.high_low:
        low, high = raw[:size].reshape(-1, 2, _ENTRY).astype(np.uint16).transpose(1, 0, 2)
        buffer = ((high << 8) | ((low & 0x7F) << 1)).view(np.int16).ravel()
    else:
        buffer = raw[:size].view(layout.dtype)
    values: Array = buffer[slots].astype(element_type(name)).reshape(shape)
    return values & -2 if values.itemsize == 2 else values


def _tuple(strides: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if strides is None else tuple(int(each) for each in strides)


def _check_values(values: Array, name: str) -> None:
    dtype = element_type(name)
    if dtype.kind == "f" and values.dtype.kind in "iuf":
        return
    if values.dtype.kind not in "iu":
        raise DataError(f"{name} holds integer codes, not {values.dtype}. Quantise the values first.")
    limits = np.iinfo(dtype)
    if values.min() < limits.min or values.max() > limits.max:
        raise DataError(
            f"{name} holds {limits.min} to {limits.max}, but the values run from {values.min()} to "
            f"{values.max()}. Use a wider layout, or signed codes."
        )


@functools.lru_cache(maxsize=16)
def _plan(
    name: str, chip: str, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> tuple[_DramLayout, Array, int]:
    """The layout, each element's slot in row-major order, and the number of slots."""
    if any(size < 1 for size in shape):
        raise DataError(f"Shape {list(shape)} holds no elements, so it has no layout.")
    if chip == "520" and name not in _ON_520:
        raise SettingsError(f"The 520 has no {name}. It reads 4W4C8B (RGBA) and writes 16W1C8B.")
    layout = _LAYOUTS["RGBA" if (chip, name) == ("520", "4W4C8B") else name]
    if strides is not None:
        slots, count = _strided(layout, shape, strides)
    elif layout.order == "strided":
        raise SettingsError(f"The row alignment of {name} is not documented. Give the descriptor's strides.")
    elif layout.order == "raw":
        slots, count = np.arange(math.prod(shape)), math.prod(shape)
    else:
        nchw = _as_nchw(shape)
        if name == "RGBA" and nchw[1] > layout.lanes:
            raise DataError(f"RGBA holds at most 4 channels; found shape {list(shape)}. Put channels first.")
        slots, count = _grouped(layout, nchw, rows_first=chip == "520")
    if layout.high_low:
        count = _round_up(count, _ENTRY)
    return layout, slots.ravel(), count


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _as_nchw(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) > 4:
        raise DataError(f"Shape {list(shape)} has more than 4 axes. Give its strides, or reshape it to NCHW.")
    has_batch = len(shape) in (2, 4)
    padded = (*shape, 1, 1) if has_batch else (1, *shape, 1, 1, 1)
    return padded[:4]


def _grouped(layout: _DramLayout, shape: tuple[int, ...], rows_first: bool) -> tuple[Array, int]:
    batch, channels, height, width = shape
    n, c, h, w = np.indices(shape, sparse=True)
    groups, padded = -(-channels // layout.lanes), _round_up(width, layout.columns)
    group, lane = np.divmod(c, layout.lanes)
    if layout.order == "compact":
        pixel = (h * padded + w) * groups + group
    elif rows_first:
        pixel = (h * groups + group) * padded + w
    else:
        pixel = (group * height + h) * padded + w
    per_image = groups * height * padded * layout.lanes
    return n * per_image + pixel * layout.lanes + lane, batch * per_image


def _strided(layout: _DramLayout, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Array, int]:
    # An ioinfo.json wraps negative strides to uint32, and those describe no layout.
    if len(strides) != len(shape) or not shape or not all(0 <= each < 1 << 31 for each in strides):
        raise DataError(f"Strides {list(strides)} do not fit shape {list(shape)}: give one for each axis.")
    index = np.indices(shape, sparse=True)
    slots = np.asarray(sum(each * stride for each, stride in zip(index, strides, strict=True)))
    spans = [size * stride for size, stride in zip(shape, strides, strict=True)]
    count = max(spans)
    if layout.order == "grouped" and layout.lanes == _ENTRY:
        # These strides describe one group of 16 channels. The next group starts where that one ends.
        if 1 not in strides:
            raise DataError(f"Strides {list(strides)} have no channel axis, which is the one with stride 1.")
        candidates = [axis for axis, stride in enumerate(strides) if stride == 1]
        axis = max(candidates, key=lambda axis: shape[axis])
        span = max([_ENTRY, *spans[:axis], *spans[axis + 1 :]])
        slots = slots + index[axis] // _ENTRY * (span - _ENTRY)
        count = span * -(-shape[axis] // _ENTRY)
    if slots.max() >= count or np.unique(slots).size != slots.size:
        raise DataError(f"Strides {list(strides)} make elements of shape {list(shape)} overlap.")
    return slots, count
