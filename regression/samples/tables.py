"""Tables of numbers in text, as loggers and spreadsheets save them."""

from __future__ import annotations

import array
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from regression.core.errors import DataError
from regression.core.result import Array
from regression.formats import numbers
from regression.samples.files import read_text

# Where two find as many numbers, the earlier one wins: "0,5;1,5" has decimal commas.
_SEPARATORS = "\t;| ,"
# The first lines show how a table is laid out, and the rest are held to that.
_LEADING_LINES, _LEADING_CHARACTERS = 500, 100_000
_PADDING = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\x1a"
_EMPTY_CELLS = _PADDING + ",;|"
_FLAGS = re.IGNORECASE | re.ASCII
is_number = re.compile(
    r"[-+]?(?:(?:\d+(?:\.\d*|,\d+)?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", _FLAGS
).fullmatch
# Text that is not meant as a value, unlike "0.5x", "N/A", "#DIV/0!" and an empty cell.
_is_word = re.compile(
    r"(?!(?:n/?a|nan|inf|infinity|null|none)$)(?![-+.,]?\d|#[\w/]+[!?]$|#N/A$|-*$)", _FLAGS
).match
_may_group_thousands = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}").fullmatch
# A spreadsheet's #N/A or #DIV/0! is a missing value, and no comment.
_COMMENT = re.compile(r"(?:^|(?<=\s))#(?!N/A|[A-Z/0]+[!?]).*")


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]


class TextTable(NamedTuple):
    """`cells` holds one row after another. `names` is empty where the file has no heading."""

    path: Path
    names: list[str]
    separator: str
    width: int
    cells: list[str]
    lines: Sequence[int]
    """The line that each row stands on."""
    has_notes: bool
    """Whether lines other than the heading, comments and empty ones were left out."""

    def texts(self, column: int) -> list[str]:
        return self.cells[column :: self.width]

    def numbers(self, columns: Sequence[int]) -> Array:
        """`[rows, columns]`: int64 if all are written as integers, else float64."""
        starts = range(0, len(self.cells), self.width)
        words = [self.cells[start + column] for start in starts for column in columns]
        if not all(map(is_number, words)):
            index = next(index for index, word in enumerate(words) if not is_number(word))
            row, position = divmod(index, len(columns))
            raise DataError(
                f"{self.path}, line {self.lines[row]}: expected a number in column {columns[position] + 1}, "
                f"found {words[index][:40]!r}. Correct that line, or choose other columns with `columns`."
            )
        if commas := [word for word in words if "," in word]:
            if all(map(_may_group_thousands, commas)) or any("." in word for word in words):
                raise DataError(
                    f"{self.path}, line {self.lines[words.index(commas[0]) // len(columns)]}: the comma in "
                    f"{commas[0]!r} may be a decimal mark or may separate thousands. Save the numbers with a "
                    "point and no separators."
                )
            words = [word.replace(",", ".") for word in words]
        return numbers.parse(words, integers=None).reshape(len(self.lines), len(columns))


def read(path: Path, wanted: Sequence[str | int] = ()) -> TextTable:
    """Titles above the data and notes below it are left out. `wanted` are the columns that the case names."""
    lines = _lines(read_text(path))
    leading = _leading(lines)
    if not leading:
        raise DataError(f"{path} holds no numbers.")
    separator = max(_SEPARATORS, key=lambda candidate: _count_numbers(leading, candidate))
    rows = [_row(path, *line, separator) for line in leading]
    above, numeric = _above_data(path, rows, wanted)
    width = len(numeric)
    headings = [row.cells for row in above if _is_heading(row, numeric)]
    if not headings and above and _names_empty_columns(above[-1], rows[len(above)], separator):
        headings = [above[-1].cells]
    names = headings[0] if headings else []
    empty_cells = [""] * (len(names) - width)
    cells: list[str] = []
    data_lines = array.array("i")
    note: Row | None = None
    for row in itertools.chain(rows[len(above) :], (_row(path, *line, separator) for line in lines)):
        if row.cells in headings:  # Two logs were joined.
            continue
        if width > 1 and _is_word(row.cells[0]) and not any(map(is_number, row.cells)) and any(numeric):
            note = note or row
        elif note or len(row.cells) != width:
            raise _misfit(path, note or row, width)
        else:
            cells += row.cells + empty_cells
            data_lines.append(row.line)
    if not cells:
        raise DataError(f"{path} holds no numbers.")
    has_notes = bool(note) or len(above) > bool(names)
    return TextTable(path, names, separator, len(names) or width, cells, data_lines, has_notes)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(text.replace("\N{MINUS SIGN}", "-"), newline=None), 1):
        content = _COMMENT.sub("", line) if "#" in line else line
        if content.strip(_EMPTY_CELLS):
            yield number, content.rstrip("\n")


def _leading(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    taken, size = [], 0
    for number, line in itertools.islice(lines, _LEADING_LINES):
        taken.append((number, line))
        size += len(line)
        # However long the lines are, the data must outnumber a heading.
        if size > _LEADING_CHARACTERS and len(taken) >= 8:
            break
    return taken


def _cells(line: str, separator: str) -> list[str]:
    """Without the empty ones at the end."""
    line = line.rstrip(_EMPTY_CELLS)
    if separator == " ":
        line = line.strip(_PADDING)
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip(_PADDING + "\"'") for cell in cells]


def _count_numbers(lines: list[tuple[int, str]], separator: str) -> int:
    try:
        return sum(bool(is_number(cell)) for _, line in lines for cell in _cells(line[:1000], separator))
    except csv.Error:
        return 0


def _row(path: Path, number: int, line: str, separator: str) -> Row:
    try:
        return Row(number, line, _cells(line, separator))
    except csv.Error as error:
        raise DataError(f"{path}, line {number}: {error}. Is this a table of numbers?") from None


def _misfit(path: Path, row: Row, width: int) -> DataError:
    expected = "one number" if width == 1 else f"{width} values"
    return DataError(
        f"{path}, line {row.line}: expected {expected}, found {row.text.strip()[:40]!r}. Give every row the "
        "same columns, write numbers with a decimal point, and start any other line with #."
    )


def _above_data(
    path: Path, rows: list[Row], wanted: Sequence[str | int]
) -> tuple[list[Row], tuple[bool, ...]]:
    """The rows above the data, and which columns hold numbers in the commonest kind of row."""
    kinds = [tuple(bool(is_number(cell)) for cell in row.cells) for row in rows]
    counts = Counter(kind for kind in kinds if any(kind))
    if not counts:
        return [], kinds[-1]
    # Of two kinds that are as common, the data is the one with the greater share of numbers.
    numeric = max(counts, key=lambda kind: (counts[kind], sum(kind) / len(kind)))
    start = next(index for index, row in enumerate(rows) if _is_data(row, numeric))
    first, second = rows[start], rows[start + 1 : start + 2]
    if second and _counts_columns(first.cells, second[0].cells):
        if not first.cells[0] or any(name in first.cells for name in wanted):
            return rows[: start + 1], numeric
        if not any(_is_heading(row, numeric) for row in rows[:start]):
            names = ", ".join(f'"{cell}"' for cell in first.cells[:12])
            raise DataError(
                f"{path}, line {first.line}: {first.text[:40]!r} may be data, or the heading that pandas "
                f"gives unnamed columns. If it is a heading, remove it or list its names, as in "
                f"columns = [{names}]. If it is data, add a heading above it."
            )
    return rows[:start], numeric


def _is_data(row: Row, numeric: Sequence[bool]) -> bool:
    """Whether a row is meant as data, however damaged. A title such as "Rate,100" starts with a word."""
    if len(row.cells) != len(numeric):
        return bool(is_number(row.cells[0])) and not any(map(_is_word, row.cells))
    values = list(itertools.compress(row.cells, numeric))
    if len(values) > 2 or not _is_word(row.cells[0]) or not numeric[0]:
        return any(map(is_number, values)) or not any(map(_is_word, row.cells))
    return False


def _is_heading(row: Row, numeric: Sequence[bool]) -> bool:
    if len(row.cells) != len(numeric):
        return False
    return not any(map(is_number, row.cells)) or not any(map(_is_word, row.cells))


def _names_empty_columns(row: Row, data: Row, separator: str) -> bool:
    """Whether it is a heading whose last columns, such as "notes", have separators below and no values."""
    empty = data.text[len(data.text.rstrip(_EMPTY_CELLS)) :].count(separator)
    is_as_wide = separator != " " and len(row.cells) == len(data.cells) + empty
    return is_as_wide and all(row.cells) and not any(map(is_number, row.cells))


def _counts_columns(first: list[str], second: list[str]) -> bool:
    """Whether a row reads 0, 1, 2 and so on, unless the next goes on counting. A blank corner may lead it."""

    def is_count(cells: list[str]) -> bool:
        return all(cell == str(number) for number, cell in enumerate(cells))

    if not first[0]:
        return len(first) > 1 and is_count(first[1:]) and second[0] == "0"
    # A row of whole numbers is 0 or 0, 1 too often by chance.
    stands_out = len(first) > 2 or (len(first) == 2 and "." in "".join(second))
    return stands_out and is_count(first) and not is_count(first + second)
