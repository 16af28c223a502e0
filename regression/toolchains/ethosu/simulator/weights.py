"""A convolution's compressed weights, and its record of bias and scale for each channel."""

from __future__ import annotations

import importlib
import itertools
import math
from typing import NamedTuple

import numpy as np

from regression.core.result import Array
from regression.core.worker import CrashError, Remote
from regression.toolchains.ethosu.simulator.stream import StreamError

RECORD_BYTES = 10
_INPUT_GROUP = 8
_LARGEST_SUBKERNEL = 8


class WeightLayout(NamedTuple):
    """All that decides the order of one core's weights.

    `shape` is outputs, height, width and inputs. `traversal` is "depth", "kernel" or "depthwise".
    Output channels come in blocks of `block`, and within those in groups of `group`.
    """

    shape: tuple[int, int, int, int]
    dilation: tuple[int, int]
    traversal: str
    input_bits: int
    block: int
    group: int


class WeightDecoder:
    """Vela's own codec unpacks the stream. It ends its process on a damaged one."""

    def __init__(self) -> None:
        self._codec = Remote("Vela's weight codec", _Codec)
        self._decoded: dict[tuple[bytes, WeightLayout], Array] = {}

    def decode(self, stream: bytes, layout: WeightLayout) -> Array:
        if (stream, layout) not in self._decoded:
            try:
                values = self._codec.call("decode", stream)
            except CrashError:
                raise StreamError("has weights that cannot be decoded") from None
            self._decoded[stream, layout] = _in_order(values, layout)
        return self._decoded[stream, layout]


class _Codec:
    def decode(self, stream: bytes) -> Array:
        return np.array(importlib.import_module("ethosu.mlw_codec").decode(bytearray(stream)), np.int16)


def _spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _in_order(stream: Array, layout: WeightLayout) -> Array:
    """The stream holds a padded brick for each block of outputs, block of inputs and part of the kernel."""
    weights, position = np.empty(layout.shape, np.int16), 0
    input_block = 32 if (layout.traversal, layout.input_bits) == ("depth", 8) else 16
    steps = (layout.block, *(_LARGEST_SUBKERNEL // step for step in layout.dilation), input_block)
    output_spans, row_spans, column_spans, input_spans = map(_spans, layout.shape, steps)
    for output_span, input_span, rows, columns in itertools.product(
        output_spans, input_spans, row_spans, column_spans
    ):
        target = weights[output_span, rows, columns, input_span]
        outputs, height, width, inputs = target.shape
        taps = height * width
        # The axes are: groups of inputs, groups of outputs, taps, groups of inputs again, outputs, inputs.
        outer, inner, lanes = 1, 1, _INPUT_GROUP
        if layout.traversal == "depthwise":
            taps_at_once, lanes = 4, 1
        elif layout.traversal == "kernel":
            taps_at_once, outer = 32 // layout.input_bits, -(-inputs // _INPUT_GROUP)
        else:
            taps_at_once, inner = 1, input_block // _INPUT_GROUP
        padded_taps = taps + -taps % taps_at_once
        groups = -(-outputs // layout.group)
        shape = (outer, groups, padded_taps, inner, layout.group, lanes)
        size = math.prod(shape)
        if position + size > stream.size:
            raise StreamError(f"has only {stream.size} weights, too few for the shape {list(layout.shape)}")
        brick = stream[position : position + size].reshape(shape)
        padded = brick.transpose(1, 4, 2, 0, 3, 5).reshape(groups * layout.group, padded_taps, -1)
        target[...] = padded[:outputs, :taps, :inputs].reshape(target.shape)
        position += size
    return weights


def channel_records(stream: bytes, channels: int) -> Array:
    """A row of bias, scale and shift for each channel. They have 40 bits with a sign, 32 bits and 6."""
    if len(stream) < channels * RECORD_BYTES:
        raise StreamError(f"has scales for {len(stream) // RECORD_BYTES} of its {channels} channels")
    fields = np.dtype([("low", "<u4"), ("high", "i1"), ("scale", "<u4"), ("shift", "u1")])
    records = np.frombuffer(stream, fields, channels)
    biases = (records["high"].astype(np.int64) << 32) + records["low"]
    return np.stack([biases, records["scale"], records["shift"] & 0x3F], axis=1)
