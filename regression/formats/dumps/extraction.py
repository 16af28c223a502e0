"""A PyPTO dump written out as one `.npy` file per tensor."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from regression.core.errors import SettingsError
from regression.core.progress import progress
from regression.formats import numbers
from regression.formats.dumps import index
from regression.formats.dumps.pypto import PyptoDump, PyptoTensor

# Shared by all workers. Decoding makes a piece up to 12 times larger: two nibbles to float32, and copies.
_BYTES_IN_FLIGHT = 8 << 20


def extract(
    dump: PyptoDump, out: str | PathLike[str], *, text: bool = False, max_workers: int | None = None
) -> list[Path]:
    """Write a folder per sequence number and `index.json`, and return the `.npy` files in execution order.

    A tensor that was already written for an earlier operation becomes a link to that file.
    """
    if max_workers is not None and max_workers < 1:
        raise SettingsError(f"The number of workers must be at least 1; found {max_workers}.")
    files = [(each, _file(number, each)) for number, each in enumerate(dump.tensors)]
    stored = [(each, file) for each, file in files if each.offset is not None]
    originals: dict[object, tuple[PyptoTensor, str]] = {}
    for each, file in stored:
        originals.setdefault(_content(each), (each, file))
    with index.replacing(Path(out)) as folder:
        for sequence in {each.sequence for each, _ in stored}:
            (folder / str(sequence)).mkdir()
        _write_all(dump, list(originals.values()), folder, text, max_workers or min(8, os.cpu_count() or 1))
        for each, file in stored:
            if (original := originals[_content(each)][1]) != file:
                for suffix in (".npy", ".txt") if text else (".npy",):
                    _link(folder / f"{original}{suffix}", folder / f"{file}{suffix}")
        index.write(folder, _entries(files, text), stacked=False)
    return [Path(out, f"{file}.npy") for _, file in stored]


def _content(tensor: PyptoTensor) -> object:
    return tensor.address, tensor.dtype, tensor.shape


def _file(number: int, tensor: PyptoTensor) -> str:
    sequence, _, name = tensor.name.partition("/")
    kind = tensor.dtype if tensor.encoding.decoded else f"{tensor.dtype}_bytes"
    return f"{sequence}/" + "_".join([f"{number:06}", name, kind, *tensor.marks[:4]])


def _entries(files: list[tuple[PyptoTensor, str]], text: bool) -> Iterator[dict[str, Any]]:
    fields = ("name", "sequence", "task", "function", "operation", "magic", "address", "shape", "marks")
    for tensor, file in files:
        entry = {field: getattr(tensor, field) for field in fields}
        entry |= {"type": tensor.dtype, "raw_bytes": tensor.encoding.decoded is None, "files": []}
        if tensor.offset is not None:
            entry |= {"files": [f"{file}.npy"], "copies": [f"{file}.txt"] if text else []}
        yield entry


def _write_all(
    dump: PyptoDump, jobs: list[tuple[PyptoTensor, str]], folder: Path, text: bool, workers: int
) -> None:
    piece_bytes = max(_BYTES_IN_FLIGHT // workers // 8, 1) * 8
    # Workers pull from one iterator: a future per tensor would outweigh the data on a long log.
    waiting, lock, stop = iter(jobs), threading.Lock(), threading.Event()

    def write(tensor: PyptoTensor, file: str) -> None:
        dtype, shape = tensor.encoding.saved_dtype, tensor.encoding.array_shape(tensor.shape)
        with (folder / f"{file}.npy").open("wb") as output:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(output, header)
            if text:
                (folder / f"{file}.txt").touch()
            for piece in dump.pieces(tensor, piece_bytes):
                with np.errstate(invalid="ignore"):  # widening a signalling NaN
                    values = piece.astype(dtype, copy=False)
                output.write(values.data)
                if text:
                    numbers.append(folder / f"{file}.txt", values)
                if stop.is_set():
                    return
                with lock:
                    advance(values.nbytes)

    def work() -> None:
        try:
            while not stop.is_set() and (job := next(waiting, None)):
                write(*job)
        except BaseException:
            stop.set()
            raise

    total = sum(_saved_bytes(tensor) for tensor, _ in jobs)
    with progress("extract", total, unit="B") as advance, ThreadPoolExecutor(workers) as pool:
        try:
            for future in [pool.submit(work) for _ in range(min(workers, len(jobs)))]:
                future.result()
        finally:
            stop.set()


def _saved_bytes(tensor: PyptoTensor) -> int:
    return int(np.prod(tensor.encoding.array_shape(tensor.shape))) * tensor.encoding.saved_dtype.itemsize


def _link(original: Path, link: Path) -> None:
    try:
        link.symlink_to(os.path.relpath(original, link.parent))
    except OSError:  # Windows without the privilege, and FAT
        shutil.copyfile(original, link)
