"""The ways in which firmware feeds an input wrongly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from regression.core.result import Array, Quantization
from regression.diagnose.causes import Cause
from regression.diagnose.explainers.patterns import permutations

_MOST_COLOURS = 4
_ALIGNMENTS = (4, 8, 16, 32, 64, 128)
_IMAGENET = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
# As (mean, deviation): the usual ways to bring pixels and sound to about -1 to 1 or 0 to 1.
_NORMALISATIONS = (
    (0, 255), (0, 256), (0, 128), (0, 127.5), (0, 32768), (0, 2),
    (127.5, 127.5), (128, 128), (127, 128), (127.5, 128), (128, 255), (0.5, 0.5),
    (128, 1), (127.5, 1), (0.5, 1), (1, 1), (0.1307, 0.3081),
)  # fmt: skip
# Within this factor, a gain at the input cannot be told from one in a layer, unless the match is exact.
_MILD_GAIN = 8
# Nor can a shift by less than this share of the samples' range be told from a layer's own zero point.
_MILD_SHIFT = 0.06

_Change = Callable[[Array], Array]


class WrongFeed(NamedTuple):
    """`apply` turns real samples into the real values that the model then sees, and `undo` turns them back.

    A `subtle` one looks like a fault further in, so only an exact match names it.
    """

    cause: Cause
    detail: str
    apply: _Change
    undo: _Change | None = None
    subtle: bool = False


def feeds(samples: Array, parameters: Quantization | None, channel_axis: int | None) -> Iterator[WrongFeed]:
    """The mistakes that can befall these real samples, the likelier first."""
    shape = samples.shape[1:]
    usual = [len(shape) - 1, len(shape) - 3] if len(shape) > 2 else []
    few = [axis for axis in usual if 1 < shape[axis] <= _MOST_COLOURS]
    known = [channel_axis] if channel_axis is not None and shape[channel_axis] > 1 else []
    for axis in few or known:
        text = f"its {shape[axis]} channels (axis {axis}) are in reverse order"
        if shape[axis] == 3:
            text += ", as BGR is to RGB"
        yield WrongFeed(Cause.INPUT_REVERSED, text, partial(np.flip, axis=axis + 1))
        if shape[axis] == 4:
            swap = partial(np.take, indices=[2, 1, 0, 3], axis=axis + 1)
            yield WrongFeed(Cause.INPUT_REVERSED, f"its channels (axis {axis}) are as BGRA is to RGBA", swap)
    for text, index in permutations(shape):
        yield WrongFeed(Cause.INPUT_LAYOUT, f"it is {text}", partial(_rearranged, index=index.ravel()))
    if samples.dtype == np.uint8:
        yield WrongFeed(Cause.INPUT_SIGN, "the top bit of each byte is flipped", partial(np.bitwise_xor, 128))
    if samples.dtype.kind != "f":  # Integers with no scale may be indices, which must stay valid.
        return
    yield from _signs(samples, parameters)
    yield from _normalisations(shape, [axis for axis in few if shape[axis] == 3])
    if parameters:
        yield from _unquantised(parameters)
    yield from _pitches(shape, parameters)


def _rearranged(samples: Array, index: Array, blank: Array | int = 0) -> Array:
    """Each place gets the value at its `index`, or `blank` where that is -1."""
    return np.where(index < 0, blank, samples.reshape(len(samples), -1)[:, index]).reshape(samples.shape)


def _signs(samples: Array, parameters: Quantization | None) -> Iterator[WrongFeed]:
    def codes(values: Array) -> Array:
        assert parameters is not None
        sign = np.array(1 << (8 * parameters.dtype.itemsize - 1)).astype(parameters.dtype)
        return parameters.dequantize(parameters.quantize(values) ^ sign)

    def pixels(values: Array, white: int, signed: bool) -> Array:
        whole = np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
        return np.asarray((whole.view(np.int8) if signed else whole ^ 128) / (255 / white), np.float32)

    flipped = partial(WrongFeed, Cause.INPUT_SIGN)
    if parameters:
        yield flipped("the top bit of each code is flipped, as when signed and unsigned are confused", codes)
    if samples.min() >= 0 and samples.max() <= 255:
        white = 1 if samples.max() <= 1 else 255
        yield flipped("the top bit of each pixel is flipped", partial(pixels, white=white, signed=False))
        yield flipped("unsigned pixels are read as signed", partial(pixels, white=white, signed=True))
    yield flipped("its values are negated", np.negative, subtle=True)


def _normalisations(shape: tuple[int, ...], colour_axes: list[int]) -> Iterator[WrongFeed]:
    def both_ways(mean: Array, deviation: Array, done: str, undone: str) -> Iterator[WrongFeed]:
        def normalised(values: Array) -> Array:
            return np.asarray((values - mean) / deviation)

        def restored(values: Array) -> Array:
            return np.asarray(values * deviation + mean)

        subtle = not mean.any() and deviation.max() < _MILD_GAIN
        yield WrongFeed(Cause.INPUT_SCALED, f"{done}, as if normalised twice", normalised, restored, subtle)
        yield WrongFeed(Cause.INPUT_SCALED, f"{undone}, as if not normalised", restored, normalised, subtle)

    for mean, deviation in _NORMALISATIONS:
        less = f"x - {mean:g}" if mean else "x"
        done = less if deviation == 1 else f"{f'({less})' if mean else less} / {deviation:g}"
        undone = _formula(deviation, mean, "g")
        constants = np.array(mean, np.float32), np.array(deviation, np.float32)
        yield from both_ways(
            *constants, f"each value x arrives as {done}", f"each value x arrives as {undone}"
        )
    for axis in colour_axes:
        centre, spread = (each.reshape(-1, *(1,) * (len(shape) - 1 - axis)) for each in _IMAGENET)
        for white in (1, 255):
            text = f"ImageNet's mean and deviation, for pixels from 0 to {white}, are"
            yield from both_ways(centre * white, spread * white, f"{text} applied", f"{text} undone")


def _formula(gain: float, offset: float, digits: str) -> str:
    text = "x" if gain == 1 else f"x * {gain:{digits}}"
    return f"{text} {'-' if offset < 0 else '+'} {abs(offset):{digits}}" if offset else text


def affine(gain: float, offset: float, span: float) -> WrongFeed:
    """Any other normalisation, of samples whose values have this `span`."""
    subtle = 1 / _MILD_GAIN < gain < _MILD_GAIN and abs(offset) < _MILD_SHIFT * span * max(gain, 1)
    return WrongFeed(
        Cause.INPUT_SCALED,
        f"each value x arrives as {_formula(gain, offset, '.3g')}",
        lambda values: values * gain + offset,
        lambda values: (values - offset) / gain,
        subtle,
    )


def _unquantised(parameters: Quantization) -> Iterator[WrongFeed]:
    """Slips between real values and codes."""
    limits = np.iinfo(parameters.dtype)

    def coded(values: Array, divided: bool, zero_points: int, rounded: _Change = np.rint) -> Array:
        scale, zero = parameters.aligned(values.shape[1:])
        codes = rounded(values / scale.astype(np.float32) if divided else values) + zero_points * zero
        return parameters.dequantize(codes.clip(limits.min, limits.max).astype(parameters.dtype))

    slips: dict[str, _Change] = {
        "its zero point is not added": partial(coded, divided=True, zero_points=0),
        "its zero point is subtracted": partial(coded, divided=True, zero_points=-1),
        "its zero point is added twice": partial(coded, divided=True, zero_points=2),
        "it is not divided by its scale": partial(coded, divided=False, zero_points=1),
        "real values are rounded, not quantised": partial(coded, divided=False, zero_points=0),
        "real values are cast, not quantised": partial(coded, divided=False, zero_points=0, rounded=np.trunc),
    }
    return (WrongFeed(Cause.INPUT_SCALED, text, slip) for text, slip in slips.items())


def blanks(parameters: Quantization | None) -> dict[str, Array]:
    """What a buffer that nothing wrote may hold, as a real value."""
    found = {"zeros": np.zeros((), np.float32)}
    if parameters and parameters.axis is None and parameters.zero_point:
        found["zero bytes"] = parameters.dequantize(np.zeros(1, parameters.dtype))[0]
    return found


def _pitches(shape: tuple[int, ...], parameters: Quantization | None) -> Iterator[WrongFeed]:
    """Rows that one side pads and the other does not."""
    sizes = tuple(size for size in shape if size > 1)
    index = np.arange(math.prod(sizes)).reshape(sizes)
    # Each view is the elements in the order of the memory, as rows of pixels of channels.
    views: list[Array] = [index.reshape(-1, sizes[-1], 1)] if len(sizes) > 1 else []
    if len(sizes) == 3 and sizes[2] <= _MOST_COLOURS:
        views = [index]
    elif len(sizes) == 3 and sizes[0] <= _MOST_COLOURS:
        views.append(index.transpose(1, 2, 0))
    for view in views:
        rows, width, channels = view.shape
        row = width * channels
        padded = {-(-row // unit) * unit for step in _ALIGNMENTS for unit in (step, step * channels)} - {row}
        for pitch in sorted(each for each in padded if each <= 2 * row + _ALIGNMENTS[2]):
            tight = np.pad(view.ravel(), (0, rows * pitch - view.size), constant_values=-1)
            spaced = np.pad(view.reshape(rows, row), ((0, 0), (0, pitch - row)), constant_values=-1)
            sources = {
                "written with no padding, and read {} apart": tight.reshape(rows, pitch)[:, :row].ravel(),
                "written {} apart, and read with no padding": spaced.ravel()[: view.size],
            }
            for side, source in sources.items():
                text = f"its rows of {row} values are {side.format(pitch)}"
                for blank in blanks(parameters).values():
                    moved = partial(_rearranged, index=source[np.argsort(view.ravel())], blank=blank)
                    yield WrongFeed(Cause.INPUT_PITCH, text, moved)


def stale(count: int, *, at_end: bool, first: Array | None = None) -> WrongFeed:
    """`count` values at one end are the sample's before. In the first they are `first`, or else right."""

    def apply(samples: Array) -> Array:
        flat = samples.reshape(len(samples), -1)
        old = slice(flat.shape[1] - count, None) if at_end else slice(count)
        result = flat.copy()
        result[1:, old] = flat[:-1, old]
        if first is not None:
            result[0, old] = first
        return result.reshape(samples.shape)

    end = "last" if at_end else "first"
    text = f"its {end} {count} values are the previous sample's, as when a cache is not cleaned"
    return WrongFeed(Cause.INPUT_STALE, text, apply, subtle=True)


def fitted(expected: Array, actual: Array, channel_axis: int | None) -> str | None:
    """Words for a gain and an offset, overall or by channel, that turn a shown input into what it is."""
    is_codes = expected.dtype.kind != "f"
    x, y = expected.astype(np.float64), actual.astype(np.float64)
    if not np.isfinite(y).all() or np.abs(y - x).max() <= is_codes:
        return None
    if line := _line(x.ravel(), y.ravel(), is_codes):
        return f"each {'code' if is_codes else 'value'} x arrives as {line}"
    if channel_axis is None or x.shape[channel_axis + 1] > _MOST_COLOURS:
        return None
    planes = zip(*(np.moveaxis(each, channel_axis + 1, 0) for each in (x, y)), strict=True)
    lines = [_line(first.ravel(), second.ravel(), is_codes) for first, second in planes]
    return f"by channel, each x arrives as {', '.join(map(str, lines))}" if all(lines) else None


def _line(x: Array, y: Array, is_codes: bool) -> str | None:
    """Values at either end may have been clamped, so the line is drawn through the others."""
    free = (y > y.min()) & (y < y.max()) & (x > x.min()) & (x < x.max())
    if np.unique(y[free]).size < 2 * _MOST_COLOURS or np.ptp(x[free]) == 0:
        return None
    gain, offset = np.polyfit(x[free], y[free], 1)
    slack = 0.6 * (1 + abs(gain)) if is_codes else 1e-4 * np.ptp(y)
    inner = (x > x.min()) & (x < x.max())
    misses = np.abs((gain * x + offset).clip(y.min(), y.max()) - y)[inner]
    fits = gain > 0 and misses.max() <= slack < np.ptp(y) / 8
    return f"{gain:.3g} * x {'-' if offset < 0 else '+'} {abs(offset):.3g}" if fits else None
