"""A node computed with one of its attributes misread. The output keeps its shape, as a buffer does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from regression.core.result import Array
from regression.graph import Graph, Node, Tensor, ops
from regression.graph.numerics import round_half_away
from regression.graph.ops.base import Operator, scale, zero_point
from regression.graph.ops.linear import Conv, ConvTranspose
from regression.graph.ops.pooling import AveragePool, MaxPool
from regression.graph.traits import Trait, has

_ACTIVATIONS = {"Relu": (0.0, np.inf), "Relu6": (0.0, 6.0), "Relu from -1 to 1": (-1.0, 1.0)}
_BLEND_ONE = 1024
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "down": np.floor,
    "up": np.ceil,
    "with ties up": lambda positions: np.floor(positions + 0.5),
    "with ties down": lambda positions: np.ceil(positions - 0.5),
}

_Windowed = Conv | ConvTranspose | AveragePool | MaxPool


class Misreading(NamedTuple):
    """`words` begin with the attribute's name. `spread` rearranges the input as the misread node needs it."""

    words: str
    node: Node
    spread: Callable[[Array], Array] = np.asarray


_Found = Iterator[Misreading]


def misreadings(bound: Operator, graph: Graph, *, real: bool = False) -> _Found:
    """For an integer node, or with `real` for a node of the model file."""
    if isinstance(bound, _Windowed):
        moves = (
            *_steps(bound, "dilations", "dilation"),
            *_steps(bound, "strides", "stride"),
            *_padding(bound),
        )
        yield from (Misreading(words, _moved(bound, graph, attrs, real)) for words, attrs in moves)
    if isinstance(bound, Conv):
        yield from _depth_multiplier(bound)
    is_nearest = bound.node.op == "take" and bound.node.file_op.lower().startswith(("resize", "upsample"))
    if is_nearest or bound.node.op == "resize_linear":
        yield from _resize_modes(bound, real)
    yield from _activations(bound, real)


def _moved(bound: _Windowed, graph: Graph, attrs: dict[str, Any], real: bool) -> Node:
    """With other windows. A pool that leaves its padding out of the count goes on doing so."""
    node = bound.node.changed(attrs)
    if not isinstance(bound, AveragePool):
        return node
    divisor = bound.arrays["divisor"]
    if not np.array_equal(divisor.ravel(), _cells(bound).ravel()):
        return node
    counts = _cells(AveragePool(node, graph)).reshape(divisor.shape)
    node = node.changed(divisor=counts)
    return node if real else ops.with_rounding(node, graph, node.attrs["rounding"])


def _cells(pool: AveragePool) -> Array:
    """How many cells of each window lie inside the input."""
    inside = pool.geometry.images(np.ones((1, *pool.input.shape), np.int64))[:1, :, :, :1]
    return np.asarray(pool.geometry.windows(pool.geometry.padded(inside, np.int64)).sum(axis=(0, 3, 4, 5)))


def _steps(bound: _Windowed, key: str, word: str) -> Iterator[tuple[str, dict[str, Any]]]:
    geometry = bound.geometry
    rows, columns = right = getattr(geometry, key)
    for other in dict.fromkeys([(1, 1), (columns, rows), (rows, rows), (columns, columns)]):
        if other == right:
            continue
        text = f"{word} {list(right)} is read as {list(other)}"
        yield text, {key: other}
        if (geometry.top or geometry.left) and not isinstance(bound, ConvTranspose):
            steps = {"strides": geometry.strides, "dilations": geometry.dilations, key: other}
            if (pads := _same_padding(bound, **steps))[:2] != [geometry.top, geometry.left]:
                yield f"{text}, with the padding to match", {"pads": pads, key: other}


def _same_padding(bound: _Windowed, strides: Sequence[int], dilations: Sequence[int]) -> list[int]:
    geometry = bound.geometry
    sizes = geometry.images(np.broadcast_to(0, (1, *bound.input.shape))).shape[1:3]
    axes = zip((geometry.rows, geometry.columns), strides, geometry.kernel, dilations, sizes, strict=True)
    totals = [
        max((count - 1) * step + (taps - 1) * gap + 1 - size, 0) for count, step, taps, gap, size in axes
    ]
    return [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]


def _padding(bound: _Windowed) -> Iterator[tuple[str, dict[str, Any]]]:
    top, left, bottom, right = pads = list(bound.attrs.get("pads", (0, 0, 0, 0)))
    others = (
        ("is on the other side", [bottom, right, top, left]),
        ("of the rows is on the other side", [bottom, left, top, right]),
        ("of the columns is on the other side", [top, right, bottom, left]),
        ("has rows and columns exchanged", [left, top, right, bottom]),
        ("is all after the data", [0, 0, top + bottom, left + right]),
        ("is all before the data", [top + bottom, left + right, 0, 0]),
    )
    tried = [pads[:2]]
    for words, other in others:
        if other[:2] not in tried:
            tried.append(other[:2])
            yield f"padding {words}: {pads} is read as {other}", {"pads": other}


def _depth_multiplier(layer: Conv) -> _Found:
    """Output channel `n` should read input channel `n // multiplier`."""
    outputs, groups = np.arange(len(layer.arrays["weights"])), layer.groups
    if layer.arrays["weights"].shape[3] > 1 or not 1 < groups < len(outputs):
        return
    text = f"depth multiplier {len(outputs) // groups} is misread: output channel n reads input channel"
    others = {f"n mod {groups}": outputs % groups, "n, or the last": outputs.clip(max=groups - 1)}
    for words, sources in others.items():
        spread = partial(np.take, indices=sources, axis=1 + layer.output_axis())
        yield Misreading(f"{text} {words}", layer.node.changed({"groups": len(outputs)}), spread)


def _activations(bound: Operator, real: bool) -> _Found:
    """Those that clamp more than the node's own. One that only clamps less is a missing clamp."""
    if real and has(bound.node.op, Trait.CLAMPS):
        given = zip(bound.attrs.get("clamp") or (None, None), (-np.inf, np.inf), strict=True)
        low, high = (unlimited if end is None else end for end, unlimited in given)
    elif not real and "clamp" in bound.attrs and bound.output.quantization:
        low, high = bound.attrs["clamp"]
    else:
        return
    for name, ends in _ACTIVATIONS.items():
        clamp = list(ends) if real else _as_codes(ends, bound.output)
        if clamp[0] > low or clamp[1] < high:
            yield Misreading(f"fused activation is read as {name}", bound.node.changed({"clamp": clamp}))


def _as_codes(ends: Sequence[float], tensor: Tensor) -> Sequence[float]:
    """With a scale for each channel, only the ends of a plain Relu are the same codes in all."""
    limits, steps = np.iinfo(tensor.dtype), (np.array(ends) / scale(tensor).max()).clip(-(2.0**40), 2.0**40)
    return [int(each) for each in (round_half_away(steps) + zero_point(tensor)).clip(limits.min, limits.max)]


def _positions(mode: str, size: int, count: int, ten_bits: bool) -> Array:
    """Where each output reads from. TFLite's integer kernel rounds its step to ten bits."""
    spans = (size - 1, count - 1) if mode == "align_corners" and count > 1 else (size, count)
    if ten_bits:
        whole = (_BLEND_ONE * spans[0] + spans[1] // 2) // spans[1]
        step, start = whole / _BLEND_ONE, (whole // 2) / _BLEND_ONE - 0.5
    else:
        step, start = spans[0] / spans[1], (spans[0] / spans[1] - 1) / 2
    positions = np.arange(count) * step + (start if mode == "half_pixel" else 0)
    return np.asarray(positions.round(10).clip(0, size - 1))


def _resize_modes(bound: Operator, real: bool) -> _Found:
    before, after = bound.input.shape, bound.output.shape
    moving = [axis for axis, sizes in enumerate(zip(before, after, strict=False)) if sizes[0] != sizes[1]]
    if len(before) != len(after) or not 0 < len(moving) <= 2:
        return
    axes = (moving * 2)[:2]

    def blended(positions: Sequence[Array]) -> Node:
        """Nearest neighbours are a blend of whole positions. A single axis is left alone the second time."""
        arrays = {}
        for n, each in enumerate([*positions, np.arange(len(positions[0]))][:2]):
            arrays[f"low_{n}"], arrays[f"high_{n}"] = np.floor(each).astype(int), np.ceil(each).astype(int)
            arrays[f"weight_{n}"] = each % 1 if real else np.rint(each % 1 * _BLEND_ONE).astype(np.int32)
        return dataclasses.replace(bound.node, op="resize_linear", attrs={"axes": axes}, arrays=arrays)

    for mode in ("half_pixel", "align_corners", "asymmetric"):
        exact, coarse = (
            [_positions(mode, before[n], after[n], ten) for n in moving] for ten in (False, True)
        )
        yield Misreading(f"Resize mode is read as linear, {mode}", blended(exact))
        if not all(map(np.array_equal, exact, coarse)):
            yield Misreading(f"Resize mode is read as linear, {mode}, in ten bits", blended(coarse))
        for words, rounded in _NEAREST.items():
            yield Misreading(
                f"Resize mode is read as nearest, {mode}, rounded {words}", blended([*map(rounded, exact)])
            )
