"""A place for arrays that were dear to make, which spills from memory into a file."""

from __future__ import annotations

import functools
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any, Literal, TypeVar

import numpy as np

from regression.core import cache
from regression.core.errors import DataError
from regression.core.result import Array

_IN_MEMORY_BYTES = 16 << 20
_T = TypeVar("_T")

Stored = Callable[[], Array]
"""Gives an array, which may be mapped from a file. Only the part that is used takes memory, until dropped."""


class Spool:
    def __init__(self) -> None:
        self.size = 0
        self._lock = threading.Lock()

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        # The system's temporary folder is often held in memory. A file with no name cannot be left behind.
        cache.root().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache.root())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def has_memory_for(self, size: int) -> bool:
        return self.size + size <= _IN_MEMORY_BYTES or not size

    def require_room(self, what: str, size: int) -> None:
        if self.has_memory_for(size):
            return
        folder = next(folder for folder in (cache.root(), *cache.root().parents) if folder.exists())
        if size > (free := shutil.disk_usage(folder).free):
            raise DataError(
                f"{what} would take {size >> 20:,} MiB, and {folder} has {free >> 20:,} MiB free. Save it as "
                ".npy files, which are read in place, or set REGRESSION_CACHE to a folder with room."
            )

    def keep(self, values: Array) -> Stored:
        if not self.has_memory_for(values.nbytes):
            return self.write([values.tobytes()], values.dtype, values.shape)
        self.size += values.nbytes
        return lambda: values

    def keep_object(self, value: _T) -> Callable[[], _T]:
        """Each call gives a copy."""
        stored = self.keep(np.frombuffer(pickle.dumps(value), np.uint8))
        return lambda: pickle.loads(stored().data)

    def write(
        self,
        blocks: Iterable[bytes],
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        order: Literal["C", "F"] = "C",
    ) -> Stored:
        with self._lock:
            try:
                offset = self._file.seek(0, 2)
                self.size += sum(map(self._file.write, blocks))
                self._file.flush()
            except OSError as error:
                raise DataError(
                    f"The samples cannot be unpacked into {cache.root()}: {error.strerror}. Free that disk, "
                    "or set REGRESSION_CACHE to another folder."
                ) from None

        def mapped() -> Array:
            with self._lock:  # NumPy moves the file's position.
                return np.memmap(self._file, dtype, "r", offset, shape, order)

        return mapped
