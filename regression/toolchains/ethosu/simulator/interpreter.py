"""A compiled file as the firmware runs it: operator after operator, in the arena that Vela planned."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regression.core.errors import DeviceError, ModelError
from regression.core.result import Array
from regression.frontends.tflite import variables
from regression.frontends.tflite.file import TfliteFile, integers
from regression.toolchains.ethosu.simulator import stream
from regression.toolchains.ethosu.simulator.cpu import CpuOperator
from regression.toolchains.ethosu.simulator.memory import Region
from regression.toolchains.ethosu.simulator.npu import CommandStream
from regression.toolchains.ethosu.simulator.stream import StreamError

_NPU_OPERATOR = "ethos-u"
# Of arena, over the samples that run at once. Each byte becomes several 64-bit values on its way.
_BATCH_BYTES = 1 << 19


class NpuPlacement(NamedTuple):
    """The NPU that a file is compiled for, as Vela spells it, and the tensors that the CPU computes."""

    accelerator: str
    cpu_tensors: list[str]


def placement(path: Path) -> NpuPlacement:
    file = TfliteFile(path)
    first = file.of_kind(_NPU_OPERATOR)[0]
    on_cpu = [operator for operator in file.operators if file.kind(operator) != _NPU_OPERATOR]
    with _refusals(file, "the command stream"):
        configuration, _ = stream.unpack(_content(file, first.inputs[0]).tobytes())
    made = [file.names[index] for operator in on_cpu for index in integers(operator.outputs)]
    return NpuPlacement(configuration.accelerator, made)


@contextlib.contextmanager
def _refusals(file: TfliteFile, subject: str) -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        raise DeviceError(
            f"In {file.path.name}, {subject} {error}. If Vela wrote the file as it is, try other settings or "
            "another release of Vela."
        ) from None


def _content(file: TfliteFile, index: int) -> Array:
    data = file.tensor(index).data
    return np.zeros(0, np.uint8) if data is None else data.ravel().view(np.uint8)


class EthosuInterpreter:
    """Inputs and outputs are in the file's order. `batch` samples at a time suit it best."""

    def __init__(self, path: Path) -> None:
        self._file = file = TfliteFile(path)
        if _NPU_OPERATOR in (file.kind(op) for body in file.subgraphs[1:] for op in body.operators):
            raise ModelError(
                "Vela put operators inside a loop or a branch on the NPU, which the simulator cannot follow. "
                "Unroll the model, or leave `csim` out of `stages`."
            )
        self._offsets = _planned_offsets(file)
        self._arena_bytes = max(start + file.tensor(n).spec.nbytes for n, start in self._offsets.items())
        self.batch = max(_BATCH_BYTES // max(self._arena_bytes, 1), 1)
        self._streams: dict[Any, CommandStream] = {}
        self._on_cpu: dict[Any, CpuOperator] = {}
        for operator in file.operators:
            if file.kind(operator) == _NPU_OPERATOR:
                with _refusals(file, f"command stream {len(self._streams)}"):
                    self._streams[operator] = CommandStream(_content(file, operator.inputs[0]).tobytes())
            elif file.kind(operator) not in (*variables.DECLARATIONS, *variables.ACCESSES):
                self._on_cpu[operator] = CpuOperator(file, operator)
        self.cpu_runtimes = sorted({operator.runtime for operator in self._on_cpu.values()})
        accesses = [operator for kind in variables.ACCESSES for operator in file.of_kind(kind)]
        self._accessed = {operator: variables.name(file, operator) for operator in accesses}
        reads = file.of_kind("READ_VARIABLE")
        self._initial = {self._accessed[read]: variables.initial_value(file, read)[None] for read in reads}
        self._resources: dict[str, Array] = {}
        self._variables = [index for index in self._offsets if file.tensors[index].isVariable]
        self._state: dict[int, Array] = {}

    def run(self, inputs: Sequence[Array], *, resume: bool = False) -> list[Array]:
        """Stacked samples, each from a reset. With `resume`, one sample that follows the last."""
        file, count = self._file, len(inputs[0])
        if not resume:
            self._resources = dict(self._initial)
            self._state = {index: variables.zeros(file, index)[None] for index in self._variables}
        arena = _Arena(file, self._offsets, Region("the arena", self._arena_bytes, count), count)
        for index, values in (*self._state.items(), *zip(file.inputs, inputs, strict=True)):
            arena.write(index, values)
        for operator in file.operators:
            self._run_operator(operator, arena, resume)
        self._state = {index: arena.read(index) for index in self._variables}
        return [arena.read(index) for index in dict.fromkeys(file.outputs)]

    def _run_operator(self, operator: Any, arena: _Arena, resume: bool) -> None:
        kind, inputs = self._file.kind(operator), integers(operator.inputs)
        if operator in self._streams:
            with _refusals(self._file, f"command stream {list(self._streams).index(operator)}"):
                self._streams[operator].run(arena.regions(*inputs[1:4]))
        elif cpu := self._on_cpu.get(operator):
            results = cpu.run([arena.read(index) for index in cpu.inputs], arena.count, resume)
            for index, values in zip(cpu.outputs, results, strict=True):
                arena.write(index, values)
        elif kind == "READ_VARIABLE":
            arena.write(operator.outputs[0], self._resources[self._accessed[operator]])
        elif kind == "ASSIGN_VARIABLE":
            self._resources[self._accessed[operator]] = arena.read(inputs[1])


def _planned_offsets(file: TfliteFile) -> dict[int, int]:
    """Where the tensors of the main subgraph lie in the arena. The plan has three words of header."""
    plan = np.frombuffer(file.metadata("OfflineMemoryAllocation") or b"", "<i4")[3:][: len(file.tensors)]
    offsets = {
        index: int(offset) for index, offset in enumerate(plan) if offset >= 0 and not file.is_resource(index)
    }
    if not offsets:
        raise ModelError(f"{file.path} has lost Vela's plan of its memory. Compile it again.")
    return offsets


class _Arena:
    """The tensors of one run. Those that Vela gave no place are the CPU's alone, and are kept aside."""

    def __init__(self, file: TfliteFile, offsets: dict[int, int], region: Region, count: int) -> None:
        self._file, self._offsets, self._region, self.count = file, offsets, region, count
        self._aside: dict[int, Array] = {}

    def regions(self, constants: int, scratch: int, fast_scratch: int) -> dict[int, Region]:
        """What a command stream addresses. Dedicated SRAM is a cache that lies outside the arena."""
        cache = Region("the cache in SRAM", self._file.tensor(fast_scratch).size, self.count)
        return {
            0: Region.constant("the constants", _content(self._file, constants)),
            1: self._region,
            2: self._region if fast_scratch == scratch else cache,
        }

    def write(self, index: int, values: Array) -> None:
        tensor = self._file.tensor(index)
        rows = np.ascontiguousarray(values, tensor.dtype).reshape(len(values), tensor.size)
        if index in self._offsets:
            self._region.write_bytes(self._offsets[index], rows.view(np.uint8))
        else:
            self._aside[index] = rows

    def read(self, index: int) -> Array:
        tensor = self._file.tensor(index)
        with _refusals(self._file, f"the CPU, to get {tensor.name!r},"):
            if tensor.data is not None:
                rows = tensor.data.reshape(1, tensor.size)
            elif index in self._offsets:
                rows = self._region.read_bytes(self._offsets[index], tensor.spec.nbytes).view(tensor.dtype)
            elif index in self._aside:
                rows = self._aside[index]
            else:
                raise StreamError("reads memory that nothing wrote")
        return np.broadcast_to(rows, (self.count, tensor.size)).reshape(self.count, *tensor.shape)
