"""Numbers in text, as simulators, dumps and sample files hold them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from regression.core.result import Array

_LINES_AT_ONCE = 4096


def words(data: bytes) -> list[str]:
    """Commas count as spaces."""
    return data.decode("utf-8-sig").replace(",", " ").split()


def parse(texts: Sequence[str], *, integers: bool | None) -> Array:
    """64-bit integers or floats; with `integers` None, as they are written. Raises `ValueError`."""
    if integers is not False:
        for dtype in (np.int64, np.uint64):
            with contextlib.suppress(ValueError, OverflowError):
                return np.array(texts, dtype)
    values = np.array(texts, np.float64)
    if not integers:
        return values
    is_whole = (np.abs(values) < 2**53) & (values == np.rint(values))
    if not is_whole.all():
        raise ValueError(f"{texts[is_whole.argmin()]!r} is not a whole number")
    return values.astype(np.int64)


def append(path: Path, values: Array) -> None:
    """One number a line, with as many digits as it takes to read each back exactly in any float type."""
    flat = values.reshape(-1).view(np.uint8) if values.dtype == np.bool_ else values.reshape(-1)
    with path.open("a", encoding="ascii", newline="\n") as file:
        for start in range(0, flat.size, _LINES_AT_ONCE):
            file.writelines(f"{value!r}\n" for value in flat[start : start + _LINES_AT_ONCE].tolist())
