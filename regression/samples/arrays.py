"""Files that state their own shape and type: NumPy's and ONNX's."""

from __future__ import annotations

import contextlib
import functools
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.samples.files import read_bytes, require_fits
from regression.samples.spool import Spool, Stored

_DAMAGE = (
    OSError,
    ValueError,
    TypeError,
    SyntaxError,
    OverflowError,
    EOFError,
    MemoryError,
    RuntimeError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(f"{path} is damaged or cut short: {error}.") from None


def _header(
    path: Path, stream: IO[bytes], size: int
) -> tuple[np.dtype[Any], tuple[int, ...], Literal["C", "F"]]:
    """Type, shape and order. `size` counts the bytes of the whole stream."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        raise DataError(
            f"{path} holds pickled Python objects, which are never loaded. Save plain arrays of one "
            "shape, as numpy.savez(path, name=numpy.stack(samples)) does."
        )
    if math.prod(shape) * dtype.itemsize > size - stream.tell():
        raise EOFError(f"it has too few bytes for the shape {list(shape)}")
    return dtype, shape, "F" if is_fortran else "C"


def _mapped(path: Path) -> Array:
    with _reading(path), path.open("rb") as file:
        dtype, shape, order = _header(path, file, path.stat().st_size)
        return np.memmap(file, dtype, "r", file.tell(), shape, order)


def _unpacked(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, spool: Spool) -> Stored:
    with archive.open(member) as stream:
        dtype, shape, order = _header(path, stream, member.file_size)
        if spool.has_memory_for(math.prod(shape) * dtype.itemsize):
            return spool.keep(np.ndarray(shape, dtype, stream.read(), order=order))
        stored = spool.write(iter(functools.partial(stream.read, 1 << 20), b""), dtype, shape, order)
        if stream.tell() < member.file_size:
            raise EOFError(f"{member.filename} ends early")
        return stored


def open_numpy(path: Path, spool: Spool, only: str | None = None) -> Stored | dict[str, Stored]:
    """The array of an .npy file or the arrays of an .npz, or just the one named `only` if it has that."""
    start = read_bytes(path, 64)
    if start.startswith(b"\x93NUMPY"):
        return functools.partial(_mapped, path)
    if not start.startswith(b"PK"):
        raise DataError(f"{path} is not a NumPy file. Write it with numpy.save or numpy.savez.")
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if only in members:
            members = {only: members[only]}
        spool.require_room(f"Unpacked, {path}", sum(member.file_size for member in members.values()))
        return {name: _unpacked(path, archive, member, spool) for name, member in members.items()}


def open_array(path: Path, spool: Spool, name: str) -> Stored:
    """The array of an .npy file, or of an .npz the one of this name or else the only one."""
    content = open_numpy(path, spool, name)
    if not isinstance(content, dict):
        return content
    if len(content) != 1:
        raise DataError(f"{path} has {list(content)}; expected {name!r}, or a single array.")
    return next(iter(content.values()))


def in_memory(path: Path, stored: Stored) -> Array:
    require_fits(str(path), stored().nbytes)
    return np.array(stored())


def read_array(path: Path, name: str) -> Array:
    return in_memory(path, open_array(path, Spool(), name))


def read_tensor_proto(path: Path) -> tuple[str, Array]:
    """The tensor's name, which may be empty, and its values."""
    from google.protobuf.message import DecodeError
    from onnx import TensorProto, numpy_helper

    try:
        tensor = TensorProto.FromString(read_bytes(path))
        if tensor.data_location == TensorProto.EXTERNAL:
            raise DataError(f"{path} keeps its values in another file. Save the tensor with its data.")
        return tensor.name, numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise DataError(f"{path} is not an ONNX TensorProto, or is cut short: {error}") from None
