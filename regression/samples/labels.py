"""Class labels, one per sample."""

from __future__ import annotations

import contextlib
import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regression.core.errors import DataError, suggest
from regression.core.result import Array
from regression.frontends.description import shape_text
from regression.samples import files
from regression.samples.arrays import read_array
from regression.samples.conform import exactly, frozen


def folded(name: str) -> str:
    """One spelling of a class's name. A Mac stores an accent in a folder's name as a letter of its own."""
    if re.fullmatch(r"[0-9]{1,9}(\.0*)?", name):
        return str(int(float(name)))
    return unicodedata.normalize("NFKC", name).casefold()


def _is_index(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", folded(name)))


def indices(
    names: Sequence[str],
    known: Collection[str],
    classes: Sequence[str] | None,
    scores: Collection[int],
    where: str,
) -> Array:
    """Class indices for names, out of all the `known` ones. `scores` are the sizes of the model's outputs.

    A number is an index, unless `classes` has numbers among its names.
    """
    known = sorted(set(known))
    if all(map(_is_index, known)) and not any(map(_is_index, classes or ())):
        size = len(classes) if classes else max(scores, default=1)
        if (last := max(int(folded(name)) for name in known)) >= size > 1:
            raise DataError(
                f"{where} has the class {last}, and the model's {size} classes count from 0. "
                f"List the names of the model's in order, as classes = [...]."
            )
        return frozen(np.array([int(folded(name)) for name in names], np.int64))
    order = [folded(name) for name in classes] if classes else list(dict.fromkeys(map(folded, known)))
    if classes is None and scores and len(order) not in scores:
        raise DataError(
            f"{where} has {len(order)} classes ({', '.join(known[:12])}), and the model scores "
            f"{' or '.join(map(str, sorted(scores)))}. List all of the model's in order, as classes = [...]."
        )
    if len(set(order)) < len(order):
        raise DataError(f"{where}: `classes` lists a name twice. List each once.")
    index_of = {}
    for name in dict.fromkeys(names):
        if folded(name) not in order:
            raise DataError(
                f"{where} has the class {name!r}, which is not in `classes`. {suggest(name, order)}"
            )
        index_of[name] = order.index(folded(name))
    return frozen(np.array([index_of[name] for name in names], np.int64))


def load_labels(path: Path, count: int, classes: Sequence[str] | None = None) -> Array:
    """`count` class indices as int64, from indices, names or one-hot rows."""
    values = np.atleast_1d(_read(path))
    if len(values) != count or not values.size:
        raise DataError(
            f"{path} has shape {shape_text(values.shape)}; expected {count} labels, one per sample."
        )
    if values.dtype.kind in "UT" and values.size == count:
        names = values.ravel().tolist()
        if classes is None:
            raise DataError(
                f"{path} holds names, such as {names[0][:40]!r}, and no class indices. List the model's "
                "classes in order, as classes = [...]."
            )
        return indices(names, names, classes, (), str(path))
    if values.dtype.kind not in "biuf":
        raise DataError(f"{path} holds {values.dtype.name}. Labels are class indices: 0, 1, 2 and so on.")
    rows = exactly(values.reshape(count, -1).astype(np.float64), np.dtype(np.int64), str(path))
    if rows.min() < 0:
        raise DataError(f"{path} holds the label {rows.min()}. Class indices start at 0.")
    if rows.shape[1] == 1:
        names = [str(label) for label in rows[:, 0]]
        return indices(names, names, classes, (), str(path)) if classes else frozen(rows[:, 0])
    if not np.all(rows.sum(axis=1) == 1):
        raise DataError(f"{path} has shape {shape_text(values.shape)}; expected [{count}], or one-hot rows.")
    return frozen(rows.argmax(axis=1).astype(np.int64))


def load_stored(path: Path, count: int) -> Sequence[Any] | Array:
    """Labels that are no classes: an array's rows, a JSON list's items, or a text's lines or numbers."""
    found: Any
    if path.suffix.lower() == ".json":
        try:
            found = json.loads(files.read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}.") from None
    elif path.suffix.lower() in files.TEXT:
        found = files.read_text(path).splitlines()
        with contextlib.suppress(DataError):
            table = _read_text(path)
            found = np.squeeze(table) if table.dtype.kind in "iuf" else found
    else:
        found = _read(path)
    found = np.atleast_1d(found) if isinstance(found, np.ndarray) else found
    if not isinstance(found, list | np.ndarray) or len(found) != count:
        raise DataError(f"{path} does not hold a list of {count} labels, one per sample.")
    return found


def _read_text(path: Path) -> Array:
    from regression.samples import columns, tables

    table = tables.read(path)
    label = columns.label_column(table)
    others = [column for column in range(table.width) if column != label]
    # A table with no number in it is read as one column, so only its heading shows that it has several.
    heading = re.split("[,;]", table.cells[0])
    has_text = table.width > 1 and not all(tables.is_number(table.cells[column]) for column in others)
    if has_text or (len(heading) > 1 and any(columns.LABEL.fullmatch(cell.strip()) for cell in heading)):
        raise DataError(
            f"{path} has a column of text, such as file names, and labels pair by position alone. "
            "Keep just the labels, or sort the files into a folder for each class."
        )
    taken = others if label is None else [label]
    names = table.texts(taken[0])
    if len(taken) > 1 or all(map(tables.is_number, names)):
        return table.numbers(taken)
    # With no number to show where the rows begin, they follow the heading, if there is one.
    above = next((row for row, name in enumerate(names) if columns.LABEL.fullmatch(name)), -1)
    return np.array(names[above + 1 :], "T")


def _read(path: Path) -> Array:
    return _read_text(path) if path.suffix.lower() in files.TEXT else read_array(path, "labels")
