"""Sets of named tensors on disk, in whatever form another tool left them."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from regression.core.errors import DataError
from regression.core.files import natural_order
from regression.core.result import Array, Quantization, Result
from regression.formats import numbers
from regression.formats.dumps import index
from regression.formats.dumps.pypto import PyptoTensor, read_pypto
from regression.formats.layouts.files import load_npy

Form = Literal["stacked", "array", "numbers", "bytes"]

_LAYER_OUTPUT = re.compile(r"layer_output_(?P<name>.+?)(?:_(?P<kind>fx|fl))?\.(?:txt|bin|npy)")
_SAMPLE_FOLDER = re.compile(r"(?:in|input|sample)?[_-]?\d+(?:\.txt)?")
_PYPTO_DUMP = "dump_tensor.txt"


@dataclass(frozen=True)
class Stored:
    """A tensor that is read when it is needed.

    `form` says what its files tell: `stacked` has samples on a leading axis, `array` may have, `numbers`
    has lost its shape and width, and `bytes` its type as well. `reals` are real values kept beside codes.
    """

    load: Callable[[], Array]
    form: Form
    quantization: Quantization | None = None
    reals: Stored | None = field(default=None, repr=False)


def of_result(result: Result) -> dict[str, Stored]:
    """A stage's tensors as a set: codes where it has them."""
    tensors = result.fixed | {name: each for name, each in result.floats.items() if name not in result.fixed}
    return {
        name: Stored(each.view, "stacked", result.quantization.get(name) if name in result.fixed else None)
        for name, each in tensors.items()
    }


def read(path: str | PathLike[str], *, task_bits: int = 16) -> dict[str, Stored]:
    """The tensors at `path` by name: in the order they were made where that is recorded, else by name.

    It may be an `.npz` or one tensor's file, a folder of `.npy`, `.bin` or `layer_output_*` files, an
    extracted PyPTO dump, or a raw one with its control log beside it.
    """
    path = Path(path)
    if not path.exists():
        raise DataError(f"{path} does not exist.").of_set_up()
    if path.is_dir() and (listing := index.read(path)):
        tensors = _indexed(path, listing)
    elif path.name == _PYPTO_DUMP or (path / _PYPTO_DUMP).is_file():
        tensors = _pypto(path / _PYPTO_DUMP if path.is_dir() else path, task_bits)
    elif path.is_dir():
        tensors = _folder(path)
    else:
        tensors = _npz(path) if path.suffix == ".npz" else _files({path.name: path})
    if not tensors:
        raise DataError(
            f"{path} holds no tensors. Give an .npz file, a folder of .npy, .bin or layer_output_* files, "
            "or a PyPTO dump."
        )
    return tensors


def _array(data: bytes, where: object) -> Array:
    try:
        values = load_npy(data)
    except DataError as error:
        raise DataError(f"{where}: {error}") from None
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _npy(path: Path) -> Array:
    return _array(path.read_bytes(), path)


def _text(path: Path, kind: str | None) -> Array:
    integers = (kind == "fx") if kind else None
    try:
        return numbers.parse(numbers.words(path.read_bytes()), integers=integers)
    except ValueError as error:
        advice = " Name a file of real values *_fl.txt." if integers else ""
        raise DataError(f"{path} is not a list of numbers: {error}.{advice}") from None


def _npz(path: Path) -> dict[str, Stored]:
    def load(member: zipfile.ZipInfo) -> Array:
        try:
            with zipfile.ZipFile(path) as archive:
                return _array(archive.read(member), f"{path}: {member.filename}")
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise DataError(f"{path} is damaged: {error}") from None

    tensors = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        for member in members:
            notes = json.loads(member.comment) if member.comment.startswith(b'{"stacked"') else {}
            tensors[member.filename.removesuffix(".npy")] = Stored(
                functools.partial(load, member), "stacked" if notes else "array", _quantization(notes)
            )
    except (zipfile.BadZipFile, ValueError, RuntimeError) as error:
        raise DataError(f"{path} is cut or is no .npz file: {error}") from None
    return tensors


def _quantization(entry: dict[str, Any]) -> Quantization | None:
    return Quantization.of(entry["quantization"]) if entry.get("quantization") else None


def _file(path: Path, kind: str | None = None) -> Stored:
    if path.suffix == ".npy":
        return Stored(functools.partial(_npy, path), "array")
    if path.suffix == ".txt":
        return Stored(functools.partial(_text, path, kind), "numbers")
    if kind == "fl":
        return Stored(functools.partial(np.fromfile, path, "<f4"), "numbers")
    return Stored(functools.partial(np.fromfile, path, np.uint8), "bytes")


def _files(paths: dict[str, Path]) -> dict[str, Stored]:
    """Tensors by name from files by relative path."""
    found: dict[str, Stored] = {}
    codes: dict[str, Stored] = {}
    reals: dict[str, Stored] = {}
    for relative, path in paths.items():
        if match := _LAYER_OUTPUT.fullmatch(path.name):
            name, kind = relative.removesuffix(path.name) + match["name"], match["kind"]
        elif path.suffix in (".npy", ".bin"):
            name, kind = relative.removesuffix(path.suffix), None
        else:
            continue
        # Names come sorted, so this prefers .npy to .bin, and .txt to both.
        stored = _file(path, kind)
        if kind == "fl":
            reals[name] = stored
        else:
            codes[name] = stored
        found[name] = replace(codes[name], reals=reals.get(name)) if name in codes else stored
    return found


def _below(folder: Path) -> dict[str, Stored]:
    """Folders that all the files share, such as a simulator's mode, are no part of their names."""
    files = (path for path in folder.rglob("*") if path.is_file())
    paths = {path.relative_to(folder).as_posix(): path for path in files}
    visible = [name for name in paths if not any(part.startswith(".") for part in name.split("/"))]
    tensors = _files({name: paths[name] for name in sorted(visible, key=natural_order)})
    parents = {name.rpartition("/")[0] for name in tensors}
    if len(parents) == 1 and any(path.name.startswith("layer_output_") for path in paths.values()):
        return {name.rpartition("/")[2]: each for name, each in tensors.items()}
    return tensors


def _folder(folder: Path) -> dict[str, Stored]:
    tensors = _below(folder)
    tops = sorted({name.partition("/")[0] if "/" in name else "" for name in tensors}, key=natural_order)
    if not tensors or not all(_SAMPLE_FOLDER.fullmatch(top) for top in tops):
        return tensors
    samples = [_below(folder / top) for top in tops]
    if not all(sample.keys() == samples[0].keys() for sample in samples):
        return tensors
    return {name: _joined(name, [sample[name] for sample in samples]) for name in samples[0]}


def _joined(name: str, samples: Sequence[Stored]) -> Stored:
    def load() -> Array:
        arrays = [sample.load() for sample in samples]
        if len({each.shape for each in arrays}) > 1:
            sizes = ", ".join(str(list(each.shape)) for each in arrays[:8])
            raise DataError(f"The samples of {name!r} differ in size ({sizes}). One of the files is cut.")
        return np.stack(arrays) if samples[0].form == "array" else np.concatenate(arrays)

    reals = [sample.reals for sample in samples if sample.reals]
    form = "stacked" if samples[0].form == "array" else samples[0].form
    return Stored(load, form, reals=_joined(name, reals) if len(reals) == len(samples) else None)


def _indexed(folder: Path, listing: dict[str, Any]) -> dict[str, Stored]:
    def load(entry: dict[str, Any]) -> Array:
        with _damage_to_index(folder):
            paths = [folder / file for file in entry["files"]]
            if missing := [path for path in paths if not path.is_file()]:
                raise DataError(f"{missing[0]} is listed in {index.NAME} and is missing.")
            if paths[0].suffix == ".npy":
                return _npy(paths[0])
            dtype = np.dtype(entry["dtype"])
            files = [_file(path, "fl" if dtype.kind == "f" else "fx") for path in paths]
            return fit(_joined(entry["name"], files), f"{paths[0]}", tuple(entry["shape"][1:]), dtype)

    form: Form = "stacked" if listing.get("stacked") else "array"
    with _damage_to_index(folder):
        entries = [each for each in listing["tensors"] if each["files"]]
        return {
            each["name"]: Stored(functools.partial(load, each), form, _quantization(each)) for each in entries
        }


@contextlib.contextmanager
def _damage_to_index(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{folder / index.NAME} is damaged ({error!r}). Write the folder again.") from None


def _pypto(dump: Path, task_bits: int) -> dict[str, Stored]:
    def load(tensor: PyptoTensor) -> Array:
        return opened.read(tensor).astype(tensor.encoding.saved_dtype, copy=False)

    logs = sorted(dump.parent.glob("*aicpu_ctrl*"))
    if len(logs) != 1:
        raise DataError(
            f"{dump} needs one control log (*aicpu_ctrl*) beside it; found {len(logs)}. For another log, run "
            "`regression dump extract DUMP LOG --out DIR` and give DIR."
        )
    opened = read_pypto(dump, logs[0], task_bits=task_bits)
    present = (each for each in opened.tensors if each.offset is not None)
    return {each.name: Stored(functools.partial(load, each), "array") for each in present}


def fit(stored: Stored, what: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The tensor as `[samples, *shape]`, with `dtype` standing in where its files do not give a type.

    An array of another shape is returned as it is, for the comparison to fail on.
    """
    values = stored.load()
    if stored.form == "stacked" or (stored.form == "array" and values.shape[1:] == shape and values.ndim):
        return values
    if stored.form == "array" and (values.shape == shape or values.ndim > 1):
        return values[None]
    size = int(np.prod(shape)) * (dtype.itemsize if stored.form == "bytes" else 1)
    holds_whole_samples = values.size % size == 0 if size and values.size else size == values.size
    if not holds_whole_samples:
        raise DataError(
            f"{what} holds {values.size} {'bytes' if stored.form == 'bytes' else 'values'}, which is no "
            f"whole number of {dtype} tensors of shape {list(shape)} ({size} each)."
        )
    if stored.form == "bytes":
        values = values.view(dtype.newbyteorder("<")).astype(dtype)
    elif stored.form == "numbers":
        values = _narrowed(values, dtype)
    return values.reshape(-1 if size else 1, *shape)


def _narrowed(values: Array, dtype: np.dtype[Any]) -> Array:
    """Text has no width. Integers take `dtype` where all fit it, and real values any float type."""
    if dtype.kind == "f":
        return values.astype(dtype) if values.dtype.kind == "f" else values
    if values.dtype.kind == "f":
        return values
    narrow = values.astype(dtype)
    return narrow if np.array_equal(narrow, values) else values
