"""The NPU's memories, for many samples at once, and the feature maps in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.toolchains.ethosu.simulator.stream import Registers, StreamError

SHRAM = 0x103
"""The region of the NPU's own memory, as a DMA names it."""
_BRICK = 16
_INPUT_TYPES = {0: "uint8", 1: "int8", 4: "uint16", 5: "int16", 9: "int32"}
_OUTPUT_TYPES = {0: "uint8", 1: "int8", 2: "uint16", 3: "int16", 5: "int32"}


class Region:
    """A row of bytes for each sample, and which of them are still blank. Addresses are alike for all."""

    def __init__(self, name: str, size: int, samples: int) -> None:
        self.name, self.size, self.is_writable = name, size, True
        whole_words = size + -size % 4
        self._rows = np.zeros((samples, whole_words), np.uint8)
        self._blank = np.ones(whole_words, np.uint8)

    @classmethod
    def constant(cls, name: str, content: Array) -> Region:
        """It has one row, which stands for every sample."""
        region = cls(name, content.size, 1)
        region.write_bytes(0, content)
        region.is_writable = False
        return region

    def read_bytes(self, start: int, length: int) -> Array:
        span = self._span(start, start + length, "reads")
        if self._blank[span].any():
            raise self._unwritten(start + int(self._blank[span].argmax()))
        return self._rows[:, span].copy()

    def read_table(self, start: int, length: int) -> bytes:
        """Weights, scales or a look-up table, which no sample may change."""
        rows = self.read_bytes(start, length)
        if (rows != rows[0]).any():
            raise StreamError(f"takes constants from {start:#x} of {self.name}, which holds activations")
        return bytes(rows[0])

    def write_bytes(self, start: int, rows: Array) -> None:
        span = self._span(start, start + rows.shape[-1], "writes")
        self._rows[:, span], self._blank[span] = rows, 0

    def copy_from(self, source: Region, origin: int, start: int, length: int) -> None:
        """Lengths are rounded up to 16 bytes, so blank bytes may be copied. They stay blank."""
        read = source._span(origin, origin + length, "reads")
        written = self._span(start, start + length, "writes")
        self._rows[:, written], self._blank[written] = source._rows[:, read], source._blank[read]

    def gather(self, addresses: Array, dtype: np.dtype[Any]) -> Array:
        elements = self._elements(addresses, dtype, "reads")
        blank = self._blank.view(dtype)[elements]
        if blank.any():
            raise self._unwritten(int(addresses[blank != 0][0]))
        return self._rows.view(dtype).take(elements, axis=1)

    def scatter(self, addresses: Array, values: Array) -> None:
        elements = self._elements(addresses, values.dtype, "writes")
        self._rows.view(values.dtype)[:, elements] = values
        self._blank.view(values.dtype)[elements] = 0

    def _elements(self, addresses: Array, dtype: np.dtype[Any], verb: str) -> Array:
        self._span(int(addresses.min()), int(addresses.max()) + dtype.itemsize, verb)
        if dtype.itemsize > 1 and (addresses % dtype.itemsize).any():
            raise StreamError(f"{verb} {dtype} values at unaligned addresses of {self.name}")
        return addresses // dtype.itemsize

    def _span(self, start: int, end: int, verb: str) -> slice:
        if verb == "writes" and not self.is_writable:
            raise StreamError(f"writes to {self.name}")
        if start < 0 or end > self.size:
            raise StreamError(f"{verb} {start:#x} to {end:#x} of {self.name}, which has {self.size:#x} bytes")
        return slice(start, end)

    def _unwritten(self, address: int) -> StreamError:
        return StreamError(f"reads {address:#x} of {self.name}, which nothing wrote")


Memory = Mapping[int, Region]


def region_of(memory: Memory, registers: Registers, name: str) -> Region:
    if registers[name] not in memory:
        raise StreamError(f"has the unknown region {registers[name]:#x} in {name}")
    return memory[registers[name]]


class FeatureMap:
    """The `IFM`, `IFM2` or `OFM` of an operation. Values are `[samples, height, width, depth]`."""

    def __init__(self, name: str, registers: Registers, memory: Memory) -> None:
        self._name, self._registers, self._memory = name, registers, memory
        types = _OUTPUT_TYPES if name == "OFM" else _INPUT_TYPES
        self.dtype = np.dtype(registers.choice(f"{name}_PRECISION", 0, 4, types))
        self.zero_point = self.code_in(f"{name}_ZERO_POINT")

    def code_in(self, register: str) -> int:
        """A register of 16 bits, which is signed if this feature map is."""
        return self._registers.signed(register, 16) if self.dtype.kind == "i" else self._registers[register]

    def read(self, height: int, width: int, depth: int) -> Array:
        """The codes less the zero point."""
        codes = self._region.gather(self._addresses(height, width, depth), self.dtype)
        return codes.astype(np.int64) - self.zero_point

    def write(self, codes: Array) -> None:
        self._region.scatter(self._addresses(*codes.shape[1:]), codes.astype(self.dtype))

    @property
    def _region(self) -> Region:
        return region_of(self._memory, self._registers, f"{self._name}_REGION")

    def _addresses(self, height: int, width: int, depth: int) -> Array:
        """There are up to four tiles: 0 above 2 on the left, and 1 above 3 on the right."""

        def register(name: str) -> int:
            return self._registers.signed(f"{self._name}_{name}", 32)

        if min(height, width) < 1 or height * width * depth > 1 << 28:
            raise StreamError(f"has an {self._name} of {height} x {width} x {depth} values")
        y, x, channel = np.arange(height)[:, None], np.arange(width), np.arange(depth)
        left_width = register("WIDTH0_M1") + 1
        is_right = x >= left_width
        upper_height = np.where(is_right, register("HEIGHT1_M1"), register("HEIGHT0_M1")) + 1
        is_lower = y >= upper_height
        bases = np.array([register(f"BASE{tile}") for tile in range(4)])
        pixels = (
            bases[2 * is_lower + is_right]
            + (y - is_lower * upper_height) * register("STRIDE_Y")
            + (x - is_right * left_width) * register("STRIDE_X")
        )
        if self._registers.bits(f"{self._name}_PRECISION", 6):
            channels = channel // _BRICK * register("STRIDE_C") + channel % _BRICK * self.dtype.itemsize
        else:
            channels = channel * self.dtype.itemsize
        return np.asarray(pixels[..., None] + channels)
