"""Recordings: tables, sound and C arrays as their files hold them, before they are cut into samples."""

from __future__ import annotations

import fnmatch
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.samples import files
from regression.samples.conform import Target, row_widths
from regression.samples.options import Options

if TYPE_CHECKING:
    from regression.formats import c_arrays
    from regression.samples.tables import TextTable

# A recorder that writes to a pipe leaves a length of about 2 or 4 GiB in the header.
_UNKNOWN_LENGTH = 0x7FFF0000


class Recording(NamedTuple):
    """`values` is `[rows, columns]`. `labels` has one for each row, and `rate` is that of a sound."""

    values: Array
    columns: Sequence[str] = ()
    labels: Sequence[str] | None = None
    rate: int | None = None
    arrays: Sequence[str] = ()
    """The C arrays that were picked out of several."""
    left_out: Sequence[str] = ()
    """In words, for the report."""


def read_table(path: Path, options: Options, target: Target | None) -> Recording:
    from regression.samples import columns, tables

    table = tables.read(path, options.columns or ())
    if options.columns:
        taken: Sequence[int] = columns.chosen(path, options.columns, table.names, table.width)
    else:
        taken = columns.unstated(table, target)
    label = columns.label_column(table)
    labels = None if label is None or label in taken else table.texts(label)
    others = sorted(set(range(table.width)) - {*taken, label}) if len(taken) < table.width else []
    left_out = [f"column {(table.names and table.names[column]) or column}" for column in others]
    if table.has_notes:
        left_out.append("lines of text above or below the rows")
    headings = [table.names[column] for column in taken] if table.names else []
    values = table.numbers(taken)
    if table.width == len(taken) == 2 and not (headings or options.columns):
        _refuse_decimal_commas(table, target)
    return Recording(values, headings, labels, left_out=left_out)


def _refuse_decimal_commas(table: TextTable, target: Target | None) -> None:
    """Two whole numbers a row are believed where the input takes two, and the second has no leading zero."""
    wholes, fractions = table.texts(0), table.texts(1)
    if table.separator != "," or not all(map(str.isdecimal, fractions)) or "." in "".join(wholes):
        return
    is_padded = "-0" in wholes or any(len(cell) > 1 and cell[0] == "0" for cell in fractions)
    if is_padded or (target and 2 not in row_widths(target.stored_shape)):
        raise DataError(
            f"{table.path} may hold two whole numbers a row, or one with a decimal comma. State "
            "columns = [0, 1] for two, or save it with decimal points."
        )


def read_sound(path: Path, options: Options) -> Recording:
    """From -1 to 1 whatever the depth, with a column for each channel."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(files.read_bytes(path))) as sound:
            files.require_fits(str(path), sound.frames * sound.channels * 8)
            values, rate, log = sound.read(always_2d=True), sound.samplerate, sound.extra_info
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"{path} cannot be read as sound: {error.error_string} Save it as a PCM WAV file."
        ) from None
    lengths = re.search(r"data : (\d+) \(should be (\d+)", log)
    if lengths and int(lengths[2]) < int(lengths[1]) < _UNKNOWN_LENGTH:
        raise DataError(f"{path} is cut short: it has {lengths[2]} of its {lengths[1]} bytes. Copy it again.")
    if options.sample_rate not in (None, rate):
        raise DataError(
            f"{path} is sampled at {rate} Hz, and `sample_rate` is {options.sample_rate}. Resample it."
        )
    if options.columns:
        from regression.samples.columns import chosen

        values = values[:, chosen(path, options.columns, (), values.shape[1])]
    return Recording(values, rate=rate)


def read_c(path: Path, options: Options, target: Target | None) -> Recording:
    from regression.formats import c_arrays

    found = c_arrays.find(path, files.read_text(path))
    if not found:
        raise DataError(f"{path} holds no array with values. Name the file that defines it, not its header.")
    names = list(found)
    if options.arrays:
        names = [name for name in names if fnmatch.fnmatchcase(name, options.arrays)]
    elif len(names) > 1:
        names = [name for name in names if target and name == target.name]
    if not names:
        listed = ", ".join(f"{name}[{array.size}]" for name, array in found.items())
        largest = max(found, key=lambda name: found[name].size)
        raise DataError(
            f'{path} holds {listed}. Choose the samples by a name or a pattern, such as arrays = "{largest}".'
        )
    arrays = [_as_meant(found[name].parse(), options, target) for name in names]
    size = math.prod(size or 1 for size in target.shape) if target else 1
    for name, values in zip(names, arrays, strict=True):
        if len(names) > 1 and (values.size % size or values.dtype != arrays[0].dtype):
            raise DataError(
                f"{path}: {name} holds {values.size} {values.dtype} values. Arrays that are joined must have "
                "one type and hold whole samples. Narrow the pattern in `arrays`."
            )
    return Recording(
        np.concatenate(arrays)[:, None],
        arrays=names if len(found) > 1 else (),
        left_out=[f"array {name}" for name in found if name not in names],
    )


def _as_meant(array: c_arrays.CArray, options: Options, target: Target | None) -> Array:
    """Bytes and unsigned words may be memory, which the firmware copies into its input."""
    stored = array.values.dtype
    if stored.itemsize > 1 and stored.kind != "u":
        return array.values
    own = target and (target.code_type or target.dtype)
    if options.raw_dtype:
        dtype = np.dtype(options.raw_dtype)
    elif array.is_hex and own and own.itemsize == stored.itemsize and own.kind in "iu":
        dtype = own
    elif array.is_hex and own and stored.itemsize > 1:
        raise DataError(
            f"{array.where} holds {8 * stored.itemsize}-bit words in hexadecimal, which may be the memory of "
            f'{target}. Declare what they hold, as in `raw_dtype = "{own}"`.'
        )
    else:
        return array.values
    if array.values.nbytes % dtype.itemsize:
        raise DataError(
            f"{array.where} has {array.values.nbytes} bytes, which are no whole number of {dtype.name} "
            "values. Check `raw_dtype`."
        )
    return array.values.view(dtype)


def read(path: Path, options: Options, target: Target | None) -> Recording:
    suffix = path.suffix.lower()
    if suffix in files.SOUND:
        return read_sound(path, options)
    return read_c(path, options, target) if suffix in files.C_SOURCES else read_table(path, options, target)
