"""PyPTO's memory dump (`dump_tensor.txt`), read through the rows of its control log."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from regression.core.errors import DataError, SettingsError
from regression.core.result import Array
from regression.formats.dumps.pypto_log import LogRow, read_rows
from regression.formats.dumps.pypto_types import TYPES, DataType, NibbleOrder

_WORD = struct.Struct("<Q")


class _DumpBlock(NamedTuple):
    address: int
    size: int
    offset: int


@dataclass(frozen=True, slots=True)
class PyptoTensor:
    """One operand of one operation.

    `name` leaves the address out, so it is the same in two runs of one program. `marks` are like `input0`,
    or `output1+64` for a tensor that starts 64 bytes into output 1. `offset` is the place of its bytes in
    the dump, and None for a null tensor.
    """

    name: str
    sequence: int
    task: int
    function: int
    operation: int
    magic: int
    address: int
    dtype: str
    shape: tuple[int, ...]
    marks: tuple[str, ...]
    offset: int | None
    encoding: DataType

    @property
    def nbytes(self) -> int:
        return self.encoding.byte_count(self.shape)


@dataclass(frozen=True)
class PyptoDump:
    """`tensors` are in execution order. `notes` say what the reader could not decode or had to assume."""

    path: Path
    tensors: tuple[PyptoTensor, ...]
    notes: tuple[str, ...]
    nibble_order: NibbleOrder

    def read(self, tensor: PyptoTensor) -> Array:
        """A read-only array over the mapped file, in the tensor's type, or as bytes if it has none."""
        shape = tensor.encoding.array_shape(tensor.shape)
        return self._values(tensor, 0, tensor.nbytes)[: math.prod(shape)].reshape(shape)

    def pieces(self, tensor: PyptoTensor, size: int) -> Iterator[Array]:
        """The flat values, `size` bytes (a multiple of 8) at a time. Each piece has a mapping of its own."""
        left = math.prod(tensor.encoding.array_shape(tensor.shape))
        for start in range(0, tensor.nbytes, size):
            piece = self._values(tensor, start, min(size, tensor.nbytes - start))[:left]
            left -= piece.size
            yield piece

    def _values(self, tensor: PyptoTensor, start: int, size: int) -> Array:
        if tensor.offset is None:
            raise DataError(f"{tensor.name} is a null tensor (address 0), so the dump has no data for it.")
        data = np.memmap(self.path, np.uint8, "r", tensor.offset + start, size) if size else np.empty(0, "u1")
        return tensor.encoding.decode(np.asarray(data), self.nibble_order)


def read_pypto(
    dump: str | PathLike[str],
    log: str | PathLike[str],
    *,
    task_bits: int = 16,
    nibble_order: NibbleOrder = "low",
) -> PyptoDump:
    """Check a dump against its log, and list its tensors without reading their data.

    `task_bits` is the width of the operation index in a task id: 20 up to PyPTO r0.2.0, and 16 since. The
    result has `tensors` in execution order, with their `name`, `marks` and `offset`, and `read(tensor)`.
    """
    if not 0 < task_bits < 64 or nibble_order not in ("low", "high"):
        raise SettingsError("Give 1 to 63 task bits (16 or 20 in PyPTO), and a nibble order of low or high.")
    dump, log = Path(dump), Path(log)
    for path in (dump, log):
        if not path.is_file():
            raise DataError(f"{path} is not a file. Give dump_tensor.txt and then the control CPU's log.")
    tensors = tuple(_tensors(_DumpedMemory(dump), log, task_bits))
    return PyptoDump(dump, tensors, tuple(_notes(tensors, task_bits, nibble_order)), nibble_order)


class _DumpedMemory:
    """The dump's blocks, and which of them are the program's inputs and outputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        with path.open("rb") as file:
            ports = {
                f"{kind}{index}": address
                for kind in ("input", "output")
                for index, address in enumerate(self._addresses(file, kind))
                if address
            }
            self._blocks = sorted(self._read_blocks(file))
        self._starts = [block.address for block in self._blocks]
        self._reach = list(itertools.accumulate((each.address + each.size for each in self._blocks), max))
        self._ports = {label: (address, self._extent(label, address)) for label, address in ports.items()}

    def _need(self, file: BinaryIO, count: int, what: str) -> None:
        if count > self.size - file.tell():
            raise DataError(
                f"{self.path} is cut or is no PyPTO dump: {what} needs {count} bytes at offset "
                f"{file.tell()}, but the file ends at offset {self.size}. Copy it again, as a binary file."
            )

    def _word(self, file: BinaryIO, what: str) -> int:
        self._need(file, _WORD.size, what)
        return int(_WORD.unpack(file.read(_WORD.size))[0])

    def _addresses(self, file: BinaryIO, kind: str) -> list[int]:
        count = self._word(file, f"the {kind} count")
        self._need(file, count * _WORD.size, f"the list of {count} {kind}s")
        return [self._word(file, f"an {kind}") for _ in range(count)]

    def _read_blocks(self, file: BinaryIO) -> Iterator[_DumpBlock]:
        while (start := file.tell()) < self.size:
            address, size = (self._word(file, f"the header of the block at offset {start}") for _ in range(2))
            if not address and not size:
                raise DataError(f"{self.path} has zeros for a block header at offset {start}. Copy it again.")
            self._need(file, size, f"the block at offset {start} (address {address:#x})")
            yield _DumpBlock(address, size, file.tell())
            file.seek(size, 1)

    def holding(self, address: int, size: int) -> list[_DumpBlock]:
        """The blocks that contain the whole range, in the file's order."""
        found = []
        index = bisect.bisect_right(self._starts, address) - 1
        while index >= 0 and self._reach[index] >= address + size:
            if self._blocks[index].address + self._blocks[index].size >= address + size:
                found.append(self._blocks[index])
            index -= 1
        return sorted(found, key=lambda block: block.offset)

    def _extent(self, label: str, address: int) -> int:
        own = [block for block in self.holding(address, 0) if block.address == address]
        if not own and not self.holding(address, 1):
            raise DataError(
                f"{self.path} is cut: it ends at offset {self.size} with no block for {label} (address "
                f"{address:#x}). Copy it again."
            )
        return own[-1].size if own else 0

    def marks(self, address: int) -> tuple[str, ...]:
        return tuple(
            label if address == start else f"{label}+{address - start}"
            for label, (start, size) in self._ports.items()
            if start <= address < start + max(size, 1)
        )

    def locate(self, row: LogRow, size: int, log: Path) -> int | None:
        if not row.address:
            return None
        # The host's copies of inputs and outputs come last and are taken after the run, so later blocks win.
        if blocks := self.holding(row.address, size):
            return blocks[-1].offset + row.address - blocks[-1].address
        if not size:
            return 0
        problem = f"no block up to the dump's end at offset {self.size} holds that address"
        if started := self.holding(row.address, 1):
            block = started[-1]
            problem = f"the block that holds it ends at offset {block.offset + block.size}"
        raise DataError(
            f"{self.path} does not match {log}: line {row.line} (offset {row.offset}) names {size} bytes at "
            f"address {row.address} ({row.address:#x}), but {problem}. Give the dump and log of one run."
        )


def _tensors(memory: _DumpedMemory, log: Path, task_bits: int) -> Iterator[PyptoTensor]:
    seen: dict[str, list[tuple[object, ...]]] = collections.defaultdict(list)
    for row in read_rows(log):
        encoding = TYPES.get(row.dtype) or DataType(8 * row.element_bytes)
        if row.element_bytes != (encoding.bits + 7) // 8:
            raise DataError(
                f"{log}: line {row.line} (offset {row.offset}) gives {row.dtype} {row.element_bytes} bytes "
                f"an element, not {(encoding.bits + 7) // 8}. The log is damaged: copy it again."
            )
        function, operation = divmod(row.task, 1 << task_bits)
        name = f"{row.sequence}/f{function}_op{operation}_raw{row.magic}"
        namesakes, identity = seen[name], (row.address, row.dtype, row.shape)
        if identity in namesakes:
            continue
        namesakes.append(identity)
        yield PyptoTensor(
            name=name if len(namesakes) == 1 else f"{name}_{len(namesakes)}",
            sequence=row.sequence,
            task=row.task,
            function=function,
            operation=operation,
            magic=row.magic,
            address=row.address,
            dtype=row.dtype,
            shape=row.shape,
            marks=memory.marks(row.address),
            offset=memory.locate(row, encoding.byte_count(row.shape), log),
            encoding=encoding,
        )


def _notes(tensors: tuple[PyptoTensor, ...], task_bits: int, nibble_order: str) -> Iterator[str]:
    if raw := sorted({each.dtype for each in tensors if each.encoding.decoded is None}):
        yield f"No known decoding for {', '.join(raw)}: those tensors are raw bytes."
    if packed := sorted({each.dtype for each in tensors if each.encoding.in_nibbles}):
        yield f"{', '.join(packed)}: read {nibble_order} nibble first by assumption (--nibble-order)."
    if nulls := sum(each.offset is None for each in tensors):
        yield f"{nulls} of the rows have address 0: null tensors have no data."
    functions = {each.function for each in tensors}
    if task_bits == 16 and any(functions) and not any(function % 16 for function in functions):
        yield "Every function index is a multiple of 16. For PyPTO r0.2.0 or older, use --task-bits 20."
    if task_bits == 20 and any(each.operation >> 16 for each in tensors):
        yield "An operation index is above 65535. For a PyPTO newer than r0.2.0, use --task-bits 16."
