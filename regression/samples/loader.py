"""Pairing files and arrays with a model's inputs."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regression.core.errors import DataError
from regression.core.progress import progress
from regression.core.result import Array
from regression.samples.arrays import read_tensor_proto
from regression.samples.conform import Target, conform, fits
from regression.samples.inputs import Inputs, ModelPort
from regression.samples.options import Options, Source
from regression.samples.preprocessing import Preprocess
from regression.samples.reader import Pieces, Reader
from regression.samples.sample_set import Column, Piece, SampleSet

_DATA_SET_FILE = re.compile(r"(input|output)_(\d+)\.pb")


class Loaded(NamedTuple):
    """`expected` holds the outputs that came with the inputs, as in ONNX's `test_data_set_*` folders."""

    inputs: SampleSet
    expected: dict[str, Array]
    labels: Array | None = None
    """From the names of class folders, or a table's column of labels."""
    summary: str = ""
    """What was read and what was left out, for the report."""


def load(
    source: Source,
    ports: Sequence[ModelPort],
    *,
    resolve: Callable[[str], Path] = Path,
    options: Options | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    optional: Collection[str] = (),
    outputs: Sequence[ModelPort] = (),
    aliases: Mapping[str, str] | None = None,
    preprocess: Preprocess | None = None,
    labelled: bool = False,
    not_samples: Collection[Path] = (),
) -> Loaded:
    """Samples from files. `aliases` maps other names of inputs, such as a float model's, to the model's.

    A folder or glob leaves out `not_samples`, such as the file of labels.
    """
    options = options or Options()
    inputs = Inputs(ports, shapes, optional, aliases, options.channels_last)
    reader = Reader(inputs, options, preprocess)
    expected: Pieces = defaultdict(list)
    where = "The table of sample files" if isinstance(source, Mapping) else str(source)
    listed: list[tuple[Path, Target | None]] = []
    if isinstance(source, Mapping):
        for key, own in inputs.pair(source, where).items():
            listed += [(path, own) for path in reader.paths(source[key], resolve, not_samples)]
    else:
        listed += [(path, None) for path in reader.paths(source, resolve, not_samples)]
        where = str(listed[0][0]) if len(listed) == 1 else where
    with progress("Reading samples", len(listed), "file") as advance:
        for path, target in listed:
            if target or not (match := _DATA_SET_FILE.fullmatch(path.name)):
                reader.read(path, target)
            elif candidates := ports if match[1] == "input" else outputs:
                name, values = _data_set_tensor(path, int(match[2]), candidates, inputs)
                (reader.pieces if match[1] == "input" else expected)[name].append(reader.kept(values, path))
            advance(1)
    joined = _joined(reader.pieces, inputs, where)
    scores = {math.prod(size or 1 for size in port.shape) for port in outputs}
    return Loaded(
        joined,
        _expected(expected, joined.count),
        reader.labels(joined, scores, where) if labelled else None,
        reader.summary(joined.count),
    )


def coerce(
    given: Any,
    ports: Sequence[ModelPort],
    shapes: Mapping[str, Sequence[int]] | None = None,
    optional: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Array]:
    """Samples from Python: by input name, a list of per-sample arrays or the same stacked."""
    inputs = Inputs(ports, shapes, optional, aliases)
    if not isinstance(given, Mapping):
        raise DataError(
            f"Samples are a dict of arrays by input name ({list(inputs.targets)}); "
            f"found {type(given).__name__}."
        )
    where = "The dict of samples"
    pieces = {name: [Piece.of(values)] for name, values in inputs.conformed(given, where).items()}
    joined = _joined(pieces, inputs, where)
    return {name: column[:] for name, column in joined.columns.items()}


def _data_set_tensor(
    path: Path, position: int, ports: Sequence[ModelPort], inputs: Inputs
) -> tuple[str, Array]:
    """One sample exactly as it is stored: a batch in it stays one, as in the outputs beside it."""
    name, values = read_tensor_proto(path)
    names = [port.name for port in ports]
    if name not in names:
        if position >= len(names):
            raise DataError(f"{path} holds {name or 'an unnamed tensor'!r}; the model has only {names}.")
        name = names[position]
    if path.name.startswith("output"):
        return name, values[None]
    target = dataclasses.replace(inputs.targets[name], channels_last=False)
    return name, conform(values[None] if fits(values.shape, target.shape) else values, target, str(path))


def _joined(pieces: Pieces, inputs: Inputs, where: str) -> SampleSet:
    inputs.pair(pieces, where)
    columns = {name: Column(name, pieces[name]) for name in inputs.targets if name in pieces}
    counts = {name: len(column) for name, column in columns.items()}
    count = max(counts.values(), default=0)
    for name, column in columns.items():
        if len(column) == count:
            continue
        # A scalar such as a sample rate may be given once for all, and so may the state to start from.
        if len(column) > 1 or (column.first.ndim > 1 and name not in inputs.optional):
            raise DataError(f"{where} must give every input the same number of samples; found {counts}.")
        columns[name] = column.repeated(count)
    return SampleSet(columns)


def _expected(pieces: Pieces, count: int) -> dict[str, Array]:
    for name, found in pieces.items():
        if len(found) != count:
            raise DataError(
                f"There are {count} samples but {len(found)} expected values of output {name!r}, such as "
                f"{found[0].path}. Give every test_data_set folder the same files."
            )
    return {name: Column(name, found)[:] for name, found in pieces.items()}
