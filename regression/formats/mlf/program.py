"""An unpacked archive as runners see it: C files behind the one call in `regression_program.h`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regression.core.result import Array


class Buffer(NamedTuple):
    """A tensor in the program's memory. `order` lists its axes as stored, when that is not row-major."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def decode(self, raw: bytes | bytearray | memoryview | Array, samples: int) -> Array:
        """`[samples, *shape]` from that many copies of the buffer, back to back."""
        order = self.order or tuple(range(len(self.shape)))
        stored = np.frombuffer(raw, self.dtype).reshape(samples, *(self.shape[axis] for axis in order))
        return stored.transpose(0, *(1 + order.index(axis) for axis in range(len(order))))


class Entry(NamedTuple):
    """One module. Each of `traced` is reported once per run, by its index, as soon as it is computed."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    traced: tuple[Buffer, ...] = ()


class Source(NamedTuple):
    """A C, C++ or object file, with flags of its own."""

    path: Path
    flags: tuple[str, ...] = ()


class Program(NamedTuple):
    sources: tuple[Source, ...]
    includes: tuple[Path, ...]
    entries: tuple[Entry, ...]
