"""Faults in how a node is computed. Its kernel is generated again, from other numbers or other loops."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regression.core.ir import Graph, Node
from regression.core.result import Array
from regression.graph.traits import Trait, has
from regression.toolchains.builtin.codegen.faults.schemata import Fault, Mutant, Surroundings
from regression.toolchains.builtin.codegen.kernels import KERNELS, convolution, linear
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel
from regression.toolchains.builtin.codegen.kernels.layout import Layout
from regression.toolchains.builtin.codegen.kernels.loops import Expr, cast, clamp
from regression.toolchains.builtin.codegen.kernels.products import Products
from regression.toolchains.builtin.codegen.plan import zero_point_of

_ROUNDINGS = (
    "double",
    "double_up",
    "single_up",
    "single_away",
    "single_even",
    "truncate",
    "toward_zero",
    "float32",
)


def _as_usual(kernel: Kernel, _: Surroundings) -> None:
    KERNELS[kernel.node.op](kernel)


def changed(node: Node, attrs: dict[str, Any] | None = None, **arrays: Array) -> Mutant | None:
    """None if nothing changes."""
    attrs = attrs or {}
    same = all(node.attrs[key] == value for key, value in attrs.items())
    if same and all(np.all(node.arrays[key] == value) for key, value in arrays.items()):
        return None
    return Mutant(node.changed(attrs, **arrays), _as_usual)


def _rescales(node: Node) -> bool:
    return "multiplier" in node.arrays and (node.op, node.attrs.get("method")) != ("average_pool", "divide")


def _rounding(rule: str, node: Node, graph: Graph) -> Mutant | None:
    # A float32 node's wide multipliers have all their bits, which the integer rules cannot take.
    wide = node.attrs.get("rounding") == "float32" and graph.tensors[node.inputs[0]].dtype.itemsize > 1
    if wide or not _rescales(node):
        return None
    # A product with a power of two is exact in float32, so that fault would be `rounding-single-even`.
    exact = rule == "float32" and np.all(node.arrays["multiplier"] == 1 << 30)
    return None if exact else changed(node, {"rounding": rule})


def _accumulator(overflow: str, node: Node, graph: Graph) -> Mutant | None:
    if "accumulator_bits" not in node.attrs:
        return None
    bits = 8 + 8 * graph.tensors[node.inputs[0]].dtype.itemsize
    return changed(node, {"accumulator_bits": bits, "overflow": overflow})


def _missing_clamp(node: Node, graph: Graph) -> Mutant | None:
    """The activation is left out. Where there is none, codes wrap at the ends of their type."""
    if not _rescales(node) or graph.tensors[node.outputs[0]].dtype.itemsize > 2:
        return None
    codes = np.iinfo(graph.tensors[node.outputs[0]].dtype)
    return changed(node, {"clamp": [codes.min, codes.max]}) or changed(node, {"clamp": [-(1 << 30), 1 << 30]})


def _missing_bias(node: Node, graph: Graph) -> Mutant | None:
    return changed(node, bias=np.zeros_like(node.arrays["bias"])) if "bias" in node.arrays else None


def _scales_at(node: Node, index: Array | int) -> Mutant | None:
    pairs = np.broadcast_arrays(node.arrays["multiplier"], node.arrays["shift"])
    multiplier, shift = (np.asarray(each.ravel()[index % each.size]) for each in pairs)
    return changed(node, multiplier=multiplier, shift=shift)


def _per_tensor(node: Node, graph: Graph) -> Mutant | None:
    return _scales_at(node, 0) if has(node.op, Trait.WEIGHTED) else None


def _wrong_axis(node: Node, graph: Graph) -> Mutant | None:
    """Scales are looked up by column instead of by channel."""
    shape = graph.tensors[node.outputs[0]].shape
    if node.op not in ("conv", "conv_transpose") or min(shape[-2:]) == 1:
        return None
    if not node.attrs["channels_last"]:
        return _scales_at(node, np.broadcast_to(np.arange(shape[-1]), shape[2:]))
    return _scales_at(node, np.broadcast_to(np.arange(shape[-2]), shape[1:-1])[..., None])


def _scaled(node: Node, numerator: Array | int, denominator: Array | int) -> Mutant | None:
    """For a ratio of at most 1. The result is normalised, as a compiler would have made it."""
    factor = (
        np.ldexp(node.arrays["multiplier"].astype(np.float64), node.arrays["shift"]) * numerator / denominator
    )
    fraction, exponent = np.frexp(factor)
    multiplier = np.minimum(np.rint(np.ldexp(fraction, 31)), (1 << 31) - 1).astype(np.int32)
    return changed(node, multiplier=multiplier, shift=np.maximum(exponent - 31, -31).astype(np.int32))


def _pool_divisor(node: Node, graph: Graph) -> Mutant | None:
    """Padding is counted. Where that changes nothing, the count is one too many."""
    source, output = graph.tensors[node.inputs[0]], graph.tensors[node.outputs[0]]
    if node.op == "reduce" and node.attrs["kind"] == "mean":
        return _scaled(node, source.size // output.size, source.size // output.size + 1)
    if node.op != "average_pool":
        return None
    right, cells = node.arrays["divisor"], int(np.prod(node.attrs["kernel"]))
    wrong = np.full_like(right, cells + int(right.min() >= cells))
    if node.attrs["method"] == "divide":
        return changed(node, divisor=wrong)
    shape = (*right.shape[4 - len(output.shape) :], *(1,) * node.attrs["channels_last"])
    return _scaled(node, right.reshape(shape), wrong.reshape(shape))


def _concat_copy(node: Node, graph: Graph) -> Mutant | None:
    def write(kernel: Kernel, _: Surroundings) -> None:
        output, axis, start = kernel.output(), node.attrs["axis"], 0
        for source in kernel.inputs:
            strides = output.layout.strides
            kernel.copy(output.through(Layout(source.shape, strides, start * strides[axis])), source)
            start += source.shape[axis]

    if node.op != "concat":
        return None
    parameters = {graph.tensors[name].quantization for name in (*node.inputs, *node.outputs)}
    return Mutant(node, write) if len(parameters) > 1 else None


def _zero_padding(node: Node, graph: Graph) -> Mutant | None:
    def write(kernel: Kernel, _: Surroundings) -> None:
        source = kernel.inputs[0]
        first = len(source.shape) - 2 - node.attrs["channels_last"]
        shape, corner = list(source.shape), [0] * len(source.shape)
        for axis, before, after in zip((first, first + 1), pads[:2], pads[2:], strict=True):
            shape[axis] += before + after
            corner[axis] += before
        padded = kernel.scratch("padded", shape, source.dtype, source.zero_point)
        kernel.fill(padded, 0)
        strides = padded.layout.strides
        kernel.copy(padded.through(Layout(source.shape, strides, int(np.dot(corner, strides)))), source)
        kernel.inputs[0] = padded
        convolution.conv(kernel)

    pads = node.attrs.get("pads", ())
    if (
        node.op != "conv"
        or not any(pads)
        or min(pads) < 0
        or not zero_point_of(graph.tensors[node.inputs[0]])
    ):
        return None
    return Mutant(node.changed({"pads": [0, 0, 0, 0]}), write)


class _SaturatedPairs(Products):
    """As x86's `pmaddubsw` does it: unsigned codes, and neighbouring products added into 16 bits."""

    may_pair = False

    def _multiply(self, group: Expr) -> None:
        kernel, source = self._kernel, self._kernel.inputs[0]
        offset = source.zero_point - int(np.iinfo(source.dtype).min)
        for channel, row in kernel.grid(self._channels, self.rows):
            total = kernel.variable("total", cast("int32", 0))
            for pair in kernel.loop(self._depth // 2):
                taps = 2 * pair, 2 * pair + 1
                a, b = (cast("int32", self._weights[group, channel, tap]) for tap in taps)
                x, y = (cast("int32", self.patches[row, tap]) + offset for tap in taps)
                total[()] += clamp(x * a + y * b, -32768, 32767) - (a + b) * offset
            if self._depth % 2:
                last = self._depth - 1
                total[()] += cast("int32", self.patches[row, last]) * self._weights[group, channel, last]
            self._sums[row, channel] = total[()]


def _pair_saturation(node: Node, graph: Graph) -> Mutant | None:
    if node.op not in ("conv", "dense") or graph.tensors[node.inputs[0]].dtype.itemsize > 1:
        return None
    if node.arrays["weights"].dtype != np.int8 or node.arrays["weights"].shape[-1] == 1:
        return None
    write = convolution.conv if node.op == "conv" else linear.dense
    return Mutant(node, lambda kernel, _: write(kernel, _SaturatedPairs))


def _power_of_two(node: Node, graph: Graph) -> Mutant | None:
    return changed(node, shift=np.maximum(node.arrays["shift"] - 1, -31)) if _rescales(node) else None


def _last_tap_dropped(node: Node, graph: Graph) -> Mutant | None:
    if not has(node.op, Trait.WEIGHTED):
        return None
    weights = node.arrays["weights"].copy()
    weights.reshape(len(weights), -1)[:, -1] = 0
    return changed(node, weights=weights)


def _flipped_filter(node: Node, graph: Graph) -> Mutant | None:
    return (
        changed(node, weights=node.arrays["weights"][:, ::-1, ::-1]) if node.op.startswith("conv") else None
    )


def _weight_bit(node: Node, graph: Graph) -> Mutant | None:
    if not has(node.op, Trait.WEIGHTED):
        return None
    weights = node.arrays["weights"].copy()
    weights.flat[weights.size // 2] ^= 0x40
    return changed(node, weights=weights)


def _coarse_multiplier(node: Node, graph: Graph) -> Mutant | None:
    """Only the top six bits are kept. Where that merges all channels' scales, it is `per-tensor` instead."""
    if not _rescales(node):
        return None
    fine, shift = node.arrays["multiplier"], node.arrays["shift"]
    coarse = fine >> 25 << 25
    merged = np.ptp(coarse) == 0 and np.ptp(shift) == 0 and np.ptp(fine) > 0
    return None if merged else changed(node, multiplier=np.asarray(coarse))


def _input_zero_point(node: Node, graph: Graph) -> Mutant | None:
    def write(kernel: Kernel, around: Surroundings) -> None:
        kernel.inputs[0] = replace(kernel.inputs[0], zero_point=kernel.inputs[0].zero_point + 3)
        _as_usual(kernel, around)

    applies = has(node.op, Trait.WEIGHTED) and graph.tensors[node.inputs[0]].dtype.itemsize == 1
    return Mutant(node, write) if applies else None


FAULTS: dict[str, Fault] = {
    **{f"rounding-{rule.replace('_', '-')}": partial(_rounding, rule) for rule in _ROUNDINGS},
    "zero-padding": _zero_padding,
    "accumulator-wrap": partial(_accumulator, "wrap"),
    "accumulator-saturation": partial(_accumulator, "saturate"),
    "pair-saturation": _pair_saturation,
    "missing-clamp": _missing_clamp,
    "missing-bias": _missing_bias,
    "wrong-axis": _wrong_axis,
    "per-tensor": _per_tensor,
    "pool-divisor": _pool_divisor,
    "concat-copy": _concat_copy,
    "power-of-two": _power_of_two,
    "last-tap-dropped": _last_tap_dropped,
    "flipped-filter": _flipped_filter,
    "weight-bit": _weight_bit,
    "coarse-multiplier": _coarse_multiplier,
    "input-zero-point": _input_zero_point,
}
