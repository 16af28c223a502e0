"""Samples that are read as they are needed."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from regression.core import process
from regression.core.errors import DataError
from regression.core.progress import progress
from regression.core.result import Array, Tensors
from regression.frontends.description import shape_text
from regression.samples.conform import frozen
from regression.samples.files import require_fits

BATCH_BYTES = 16 << 20
# Decoding a photo lets other threads run. Reading a small array does not.
_LEAST_THREADED_READS, _LEAST_THREADED_BYTES = 4, 1 << 16


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive samples of one input. `read` gives a slice of them, stacked."""

    count: int
    read: Callable[[slice], Array]
    path: Path | None = None

    @classmethod
    def of(cls, values: Array) -> Piece:
        return cls(len(values), values.__getitem__)


class Column:
    """The samples of one input. It has a length and can be sliced, as their stacked array would."""

    def __init__(self, name: str, pieces: Sequence[Piece]) -> None:
        self.name, self._pieces = name, pieces
        self._starts = np.cumsum([0, *(piece.count for piece in pieces)])
        self._positions = np.arange(self._starts[-1])

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, indices: slice | Array) -> Array:
        positions = self._positions[indices]
        if not len(positions):
            return frozen(self.first[:0])
        owners = self._owners(positions)
        # Each stretch of neighbours in one piece takes one read.
        ends = np.flatnonzero((np.diff(positions) != 1) | (np.diff(owners) != 0)) + 1
        stretches = [
            (owners[start], positions[start], end - start)
            for start, end in zip([0, *ends], [*ends, len(positions)], strict=True)
        ]
        if len(stretches) >= _LEAST_THREADED_READS and self.first.nbytes >= _LEAST_THREADED_BYTES:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(process.spare_cores()) as threads:
                parts = list(threads.map(lambda stretch: self._read(*stretch), stretches))
        else:
            parts = [self._read(*stretch) for stretch in stretches]
        return frozen(parts[0] if len(parts) == 1 else np.concatenate(parts))

    @cached_property
    def first(self) -> Array:
        """`[1, *shape]`. Every sample must have its shape and type."""
        return self._pieces[0].read(slice(0, 1))

    def repeated(self, count: int) -> Column:
        return Column(self.name, [Piece.of(np.broadcast_to(self.first, (count, *self.first.shape[1:])))])

    def file(self, index: int) -> Path | None:
        return self._pieces[int(self._owners(np.array(index)))].path

    def _owners(self, positions: Array) -> Array:
        return np.searchsorted(self._starts, positions, "right") - 1

    def _read(self, owner: int, position: int, count: int) -> Array:
        piece, start, first = self._pieces[owner], position - self._starts[owner], self.first
        values = piece.read(slice(int(start), int(start + count)))
        if (values.shape[1:], values.dtype) != (first.shape[1:], first.dtype):
            raise DataError(
                f"Samples of {self.name!r} must share one shape and type, but {self._pieces[0].path} has "
                f"{first.dtype} {shape_text(first.shape[1:])} and {piece.path} has {values.dtype} "
                f"{shape_text(values.shape[1:])}."
            )
        return values


class SampleSet(Mapping[str, Array]):
    """Read-only samples by input name.

    As a mapping it gives each input's stacked array, and then holds that in memory. `take`, `batches`
    and `columns` read only what they are asked for.
    """

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self.count = max(map(len, columns.values()), default=0)
        self._stacked: dict[str, Array] = {}
        self._fingerprint: dict[str, object] | None = None

    @classmethod
    def of(cls, given: Tensors) -> SampleSet:
        if isinstance(given, SampleSet):
            return given
        return cls({name: Column(name, [Piece.of(values)]) for name, values in given.items()})

    def __getitem__(self, name: str) -> Array:
        if name not in self._stacked:
            column = self.columns[name]
            require_fits(f"As one array, the samples of {name!r}", len(column) * column.first.nbytes)
            self._stacked[name] = column[:]
        return self._stacked[name]

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def __repr__(self) -> str:
        return f"SampleSet({self.count} samples of {list(self.columns)})"

    @property
    def sample_bytes(self) -> int:
        return sum(column.first.nbytes for column in self.columns.values())

    def take(self, indices: Sequence[int] | Array) -> dict[str, Array]:
        require_fits(f"All at once, {len(indices):,} samples", len(indices) * self.sample_bytes)
        return {name: column[np.asarray(indices, np.intp)] for name, column in self.columns.items()}

    def file(self, index: int) -> Path | None:
        """The file that a sample's first input came from. None for arrays from Python and random samples."""
        return next(filter(None, (column.file(index) for column in self.columns.values())), None)

    def prepared(self, prepare: Callable[[Tensors], Tensors]) -> SampleSet:
        """With the inputs that `prepare` adds to the first sample, such as a state of zeros, in its order."""
        first = SampleSet.of(prepare(self.take([0]))).columns
        return SampleSet(
            {name: self.columns[name] if name in self else first[name].repeated(self.count) for name in first}
        )

    def batches(self, most_bytes: int = BATCH_BYTES) -> Iterator[dict[str, Array]]:
        """All samples in order, at least one at a time. The first whole pass also takes the fingerprint."""
        size = max(most_bytes // max(self.sample_bytes, 1), 1)
        hashes = {name: hashlib.sha256() for name in self.columns if self._fingerprint is None}
        for start in range(0, self.count, size):
            batch = {name: column[start : start + size] for name, column in self.columns.items()}
            for name, state in hashes.items():
                state.update(batch[name].reshape(-1).view(np.uint8).data)
            yield batch
        if self._fingerprint is None:
            self._fingerprint = {
                name: [
                    column.first.dtype.str,
                    [len(column), *column.first.shape[1:]],
                    hashes[name].hexdigest(),
                ]
                for name, column in self.columns.items()
            }

    @property
    def fingerprint(self) -> dict[str, object]:
        """What `cache.digest` makes of the stacked arrays. Goldens hold its digest, so it cannot change."""
        if self._fingerprint is None:
            with progress("reading samples", self.count) as advance:
                for batch in self.batches():
                    advance(max(map(len, batch.values())))
        return self._fingerprint or {}
