"""The NPU's operations: convolutions, pools, elementwise arithmetic and copies."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from regression.core.result import Array
from regression.toolchains.ethosu.simulator import stream
from regression.toolchains.ethosu.simulator.memory import SHRAM, FeatureMap, Memory, Region, region_of
from regression.toolchains.ethosu.simulator.output import rounding_in, scale_in, scaled, write_output
from regression.toolchains.ethosu.simulator.stream import Registers, StreamError
from regression.toolchains.ethosu.simulator.weights import WeightDecoder, WeightLayout, channel_records

_UPSCALING = {0: "none", 1: "nearest", 2: "zeros"}
_POOLS = {0: "max", 1: "average", 2: "sum"}
_ELEMENTWISE = dict(enumerate(["mul", "add", "sub", "min", "max", "lrelu", "abs", "clz", "shr", "shl"]))
_SCALED_OPERANDS = {0: "both", 1: "first", 2: "second"}
_BELOW_ANY_CODE = -(1 << 40)


class CommandStream:
    """The commands of one `ethos-u` operator."""

    def __init__(self, payload: bytes) -> None:
        self._configuration, words = stream.unpack(payload)
        if self._configuration.family not in ("u55", "u65"):
            raise StreamError(f"is for an {self._configuration.accelerator}, which is not simulated")
        self._operations = list(stream.operations(words))
        self._decoder = WeightDecoder()

    def run(self, regions: Memory) -> None:
        """Another program may use the NPU between two streams, so its own memory starts blank."""
        memory = {**regions, SHRAM: Region("the NPU's own memory", self._configuration.shram_bytes, 1)}
        for offset, kind, registers in self._operations:
            try:
                if kind == "DMA":
                    _copy(registers, memory)
                elif kind == "POOL":
                    write_output(_pool(registers, memory), registers, memory)
                elif kind == "ELEMENTWISE":
                    write_output(_elementwise(registers, memory), registers, memory)
                else:
                    write_output(self._convolve(registers, memory, kind == "DEPTHWISE"), registers, memory)
            except StreamError as error:
                raise StreamError(f"has a {kind} command at offset {offset:#x} that {error}") from None

    def _convolve(self, registers: Registers, memory: Memory, is_depthwise: bool) -> Array:
        window = _NpuWindow(registers)
        source = FeatureMap("IFM", registers, memory)
        depth = _output_shape(registers)[2] if is_depthwise else registers["IFM_DEPTH_M1"] + 1
        # float64 holds every sum exactly, since the NPU's own have at most 40 bits.
        values = window.padded(window.read(source, depth), 0).astype(np.float64)
        weights, records = self._constants(registers, memory, window, source, is_depthwise)
        sums = np.zeros((len(values), *_output_shape(registers)))
        for tap, tap_weights in zip(window.taps(values), weights.astype(np.float64), strict=True):
            if is_depthwise:
                sums += tap * tap_weights[0]
            else:
                sums += (tap.reshape(-1, depth) @ tap_weights).reshape(sums.shape)
        unused_bits = 24 if registers["ACC_FORMAT"] == 1 else 32
        accumulators = sums.astype(np.int64) << unused_bits >> unused_bits
        biases, multipliers, shifts = records.T
        return scaled(accumulators + biases, multipliers, shifts, rounding_in(registers, "OFM_PRECISION"))

    def _constants(
        self, registers: Registers, memory: Memory, window: _NpuWindow, source: FeatureMap, is_depthwise: bool
    ) -> tuple[Array, Array]:
        """Weights as `[taps, inputs, outputs]`, and the records. Two cores take channels in turn."""
        outputs, cores = _output_shape(registers)[2], registers.bits("PARALLEL_MODE", 0) + 1
        if is_depthwise:
            inputs, traversal = 1, "depthwise"
        else:
            inputs = registers["IFM_DEPTH_M1"] + 1
            traversal = registers.choice("KERNEL_STRIDE", 2, 1, {0: "depth", 1: "kernel"})

        def table(kind: str, core: int) -> bytes:
            name = f"{kind}1" if core else kind
            region = region_of(memory, registers, f"{kind}_REGION")
            return region.read_table(registers[f"{name}_BASE"], registers[f"{name}_LENGTH"])

        weights = np.empty((outputs, *window.kernel, inputs), np.int16)
        records = np.empty((outputs, 3), np.int64)
        for core in range(min(cores, outputs)):
            channels = len(range(core, outputs, cores))
            layout = WeightLayout(
                shape=(channels, *window.kernel, inputs),
                dilation=window.dilation,
                traversal=traversal,
                input_bits=8 * source.dtype.itemsize,
                block=max(len(range(core, registers["OFM_BLK_DEPTH_M1"] + 1, cores)), 1),
                group=4 if self._configuration.macs == 32 else 8,
            )
            weights[core::cores] = self._decoder.decode(table("WEIGHT", core), layout)
            records[core::cores] = channel_records(table("SCALE", core), channels)
        return weights.reshape(outputs, -1, inputs).transpose(1, 2, 0), records


def _output_shape(registers: Registers) -> tuple[int, int, int]:
    return registers["OFM_HEIGHT_M1"] + 1, registers["OFM_WIDTH_M1"] + 1, registers["OFM_DEPTH_M1"] + 1


def _read_upscaled(source: FeatureMap, registers: Registers, height: int, width: int, depth: int) -> Array:
    """The input as the operation sees it, which may be twice the height and width of what is stored."""
    upscaling = registers.choice("IFM_UPSCALE", 0, 16, _UPSCALING)
    if upscaling == "none":
        return source.read(height, width, depth)
    values = source.read((height + 1) // 2, (width + 1) // 2, depth).repeat(2, axis=1).repeat(2, axis=2)
    if upscaling == "zeros":
        values[:, 1::2] = values[:, :, 1::2] = 0
    return values[:, :height, :width]


class _NpuWindow:
    """The geometry of a convolution or pool. Pairs are of height and width."""

    def __init__(self, registers: Registers) -> None:
        def field(lowest: int, count: int = 1) -> int:
            return registers.bits("KERNEL_STRIDE", lowest, count)

        registers.choice("KERNEL_STRIDE", 5, 1, {0: "the kernel is split into parts of 8 x 8"})
        self._registers = registers
        self._strides = (1 + field(1) + 2 * field(9, 3), 1 + field(0) + 2 * field(6, 3))
        self.dilation = (1 + field(4), 1 + field(3))
        self._reach = (registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1)
        self.kernel = (-(-self._reach[0] // self.dilation[0]), -(-self._reach[1] // self.dilation[1]))
        self.padding = (
            (registers["IFM_PAD_TOP"], registers["IFM_PAD_BOTTOM"]),
            (registers["IFM_PAD_LEFT"], registers["IFM_PAD_RIGHT"]),
        )
        # From the first window's corner to just after the last one's.
        self._travel = [(_output_shape(registers)[axis] - 1) * self._strides[axis] + 1 for axis in (0, 1)]

    def read(self, source: FeatureMap, depth: int) -> Array:
        """No register has the input's height or width. They follow from the output, kernel and padding."""
        height, width = (self._travel[n] + self._reach[n] - 1 - sum(self.padding[n]) for n in (0, 1))
        return _read_upscaled(source, self._registers, height, width, depth)

    def padded(self, values: Array, filler: int) -> Array:
        return np.pad(values, ((0, 0), *self.padding, (0, 0)), constant_values=filler)

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each position in the kernel, row by row, what it sees from each position of the output."""
        for y in range(0, self._reach[0], self.dilation[0]):
            rows = padded[:, y : y + self._travel[0] : self._strides[0]]
            for x in range(0, self._reach[1], self.dilation[1]):
                yield rows[:, :, x : x + self._travel[1] : self._strides[1]]

    def reduced(self, function: np.ufunc, values: Array, filler: int) -> Array:
        """Over each window, one axis after the other, since a pool's kernel can be large."""
        values = self.padded(values, filler)
        for axis in (0, 1):
            windows = np.lib.stride_tricks.sliding_window_view(values, self._reach[axis], axis + 1)
            starts = np.arange(0, self._travel[axis], self._strides[axis])
            values = function.reduce(windows, axis=-1).take(starts, axis + 1)
        return values


def _pool(registers: Registers, memory: Memory) -> Array:
    mode, window = registers.choice("MODE", 0, 16, _POOLS), _NpuWindow(registers)
    depth = registers["IFM_DEPTH_M1"] + 1 if mode == "sum" else _output_shape(registers)[2]
    values = window.read(FeatureMap("IFM", registers, memory), depth)
    if mode == "max":
        return window.reduced(np.maximum, values, _BELOW_ANY_CODE)
    sums = window.reduced(np.add, values.sum(axis=3, keepdims=True) if mode == "sum" else values, 0)
    rounding = rounding_in(registers, "OFM_PRECISION")
    if mode == "average" and np.any(window.padding):
        # The NPU counts what each window covers. We take it to divide as Vela does for an unpadded pool.
        counts = np.maximum(window.reduced(np.add, np.ones_like(values[:1, :, :, :1]), 0), 1)
        _, bits = np.frexp(counts - 1)
        shifts = 31 + bits.astype(np.int64)
        return scaled(sums, ((1 << shifts) + (1 << bits)) // counts, shifts, rounding)
    registers.choice("OFM_PRECISION", 8, 1, {1: "one scale for all channels"})
    return scaled(sums, *scale_in(registers, "OFM_SCALE"), rounding)


def _elementwise(registers: Registers, memory: Memory) -> Array:
    mode, source = registers.choice("MODE", 0, 16, _ELEMENTWISE), FeatureMap("IFM", registers, memory)
    first = _read_upscaled(source, registers, *_output_shape(registers))
    rounding = rounding_in(registers, "OFM_PRECISION")

    def rescaled(values: Array) -> Array:
        multiplier, shift = scale_in(registers, "OFM_SCALE")
        # With 32-bit operands only the shift applies, whatever the multiplier.
        return scaled(values, 1 if source.dtype == np.int32 else multiplier, shift, rounding)

    if mode == "abs":
        return rescaled(np.abs(first))
    if mode == "lrelu":
        return np.where(first < 0, rescaled(first), first)
    if mode == "clz":
        _, lengths = np.frexp(first & 0xFFFFFFFF)
        return np.asarray(32 - lengths, np.int64)
    first, second = np.broadcast_arrays(first, _second_operand(registers, memory))
    if registers.bits("IFM2_BROADCAST", 6):
        first, second = second, first
    if mode in ("min", "max"):
        return np.asarray(np.minimum(first, second) if mode == "min" else np.maximum(first, second))
    if mode == "shr":
        return scaled(first, 1, second & 63, rounding)
    if mode == "shl":
        return np.asarray(first << (second & 31))
    if mode == "mul":
        return rescaled(first * second)
    first, second = _on_one_scale(first, second, registers, 8 * source.dtype.itemsize)
    return rescaled(first + second if mode == "add" else first - second)


def _second_operand(registers: Registers, memory: Memory) -> Array:
    source = FeatureMap("IFM2", registers, memory)
    if registers.bits("IFM2_BROADCAST", 7):
        return np.array(source.code_in("IFM2_SCALAR") - source.zero_point)
    sizes = enumerate(_output_shape(registers))
    return source.read(*(1 if registers.bits("IFM2_BROADCAST", axis) else size for axis, size in sizes))


def _on_one_scale(first: Array, second: Array, registers: Registers, bits: int) -> tuple[Array, Array]:
    """Either both operands of a sum get a whole factor, or one gets a scale and the other a fixed shift."""
    which = registers.choice("IFM_PRECISION", 8, 2, _SCALED_OPERANDS)
    if which == "both":
        return first * registers.bits("OPA_SCALE", 0, 16), second * registers.bits("OPB_SCALE", 0, 16)
    headroom = 20 if bits == 8 else 15
    multiplier, shift = scale_in(registers, "OPA_SCALE")

    def finer(values: Array) -> Array:
        # The register's shift has the headroom taken off, which double rounding must still see.
        return scaled(
            values << headroom, multiplier, shift + headroom, rounding_in(registers, "IFM_PRECISION")
        )

    if which == "first":
        return finer(first), second << (headroom - 1)
    return first << (headroom - 1), finer(second)


def _copy(registers: Registers, memory: Memory) -> None:
    source, target = (region_of(memory, registers, f"DMA_{end}_REGION") for end in ("SRC", "DST"))
    target.copy_from(source, registers["DMA_SRC"], registers["DMA_DST"], registers["DMA_LEN"])
