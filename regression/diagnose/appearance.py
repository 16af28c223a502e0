"""Where a tensor's errors lie and what they look like, in words and as a heat map."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from regression.core.result import Array
from regression.core.trace import same
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import WrongTensor, as_stored

_CELLS = 32
_WIDEST_BORDER = 3
# Errors count as confined only if scattered ones would so rarely fall in such a place.
_CHANCE = 0.01


class Place(NamedTuple):
    """A region that holds every error, and its share of the tensor."""

    share: float
    cause: Cause
    text: str


def confinement(tensor: WrongTensor) -> Place | None:
    """The smallest of the borders, one channel and the tail that holds every error."""
    hit = tensor.wrong_places
    if tensor.aligned is None or not hit.any():
        return None
    evidence, axes = np.count_nonzero(tensor.wrong), _channel_axes(tensor)
    if np.count_nonzero(hit) == 1:  # One element is a region only in a vector, where it is a whole channel.
        found = [each for axis in axes if hit.shape[axis] == hit.size for each in _by_channel(hit, axis)]
        return next((each for each in found if each.share ** (evidence - 1) < _CHANCE), None)
    # The same place wrong in every sample is not as telling as that many different places.
    evidence = min(evidence, 2 * np.count_nonzero(hit))
    found = [*(each for axis in axes for each in _by_channel(hit, axis)), *_tail(hit)]
    found += [each for axis in axes for each in _borders(hit, axis)]

    def chance(place: Place) -> float:
        # The borders are known beforehand. A channel or a tail is chosen to hold the first error.
        return float(place.share ** (evidence if place.cause == Cause.BORDERS else evidence - 1))

    unlikely = [place for place in found if chance(place) < _CHANCE]
    return min(unlikely, key=lambda place: place.share, default=None)


def _channel_axes(tensor: WrongTensor) -> list[int]:
    """Both usual ones, where the graph does not say."""
    shape = tensor.expected.shape[1:]
    if tensor.channel_axis is not None and tensor.channel_axis < len(shape):
        return [tensor.channel_axis]
    if len(shape) > 2:
        return [1, len(shape) - 1]
    return [len(shape) - 1] if shape else []


def _along(hit: Array, axis: int) -> Array:
    return np.flatnonzero(np.moveaxis(hit, axis, 0).reshape(hit.shape[axis], -1).any(axis=1))


def _by_channel(hit: Array, axis: int) -> Iterator[Place]:
    wrong, channels = _along(hit, axis), hit.shape[axis]
    if len(wrong) == 1 and channels > 1:
        yield Place(1 / channels, Cause.ONE_CHANNEL, f"channel {wrong[0]} of {channels} (axis {axis})")
    elif (last := channels - int(wrong[0])) * 2 <= channels and hit.size > channels and 2 * len(wrong) > last:
        yield Place(last / channels, Cause.TAIL, f"the last {last} of {channels} channels")


def _tail(hit: Array) -> Iterator[Place]:
    wrong = np.flatnonzero(hit)
    last = hit.size - int(wrong[0])
    # Errors in a block that stops well short of the end are not in a tail.
    if 2 * last <= hit.size and 4 * (hit.size - 1 - wrong[-1]) <= last:
        yield Place(last / hit.size, Cause.TAIL, f"the last {last} of {hit.size} elements")


def _borders(hit: Array, channel_axis: int) -> Iterator[Place]:
    spatial = [axis for axis in range(1, hit.ndim) if axis != channel_axis and hit.shape[axis] > 2]
    plane = np.asarray(hit.any(axis=tuple(axis for axis in range(hit.ndim) if axis not in spatial)))
    if hit.ndim < 3 or not spatial or np.count_nonzero(plane) < 2:
        return
    for width in range(1, _WIDEST_BORDER + 1):
        interior = plane[tuple(slice(width, -width) for _ in spatial)]
        if interior.size and not interior.any():
            text = "the outermost rows and columns" if width == 1 else f"the outer {width} rows and columns"
            yield Place(1 - interior.size / plane.size, Cause.BORDERS, text)
            return


def describe(tensor: WrongTensor) -> list[str]:
    """What can be said of the errors without knowing their cause."""
    expected, actual = tensor.expected, tensor.actual
    facts = []
    if actual.shape != expected.shape:
        facts.append(f"its shape is {list(actual.shape)}, expected {list(expected.shape)}")
    if actual.dtype.kind != "f" and actual.dtype != expected.dtype:
        widened = actual.dtype == np.int64 and not same(as_stored(actual, expected.dtype), actual)
        facts.append(f"its values {'do not fit' if widened else f'are {actual.dtype}, not'} {expected.dtype}")
    if tensor.aligned is None or not tensor.wrong.any():
        return facts
    facts.append(_sizes(tensor))
    if place := confinement(tensor):
        facts.append(f"all in {place.text}")
    elif np.count_nonzero(hit := tensor.wrong_places) <= 3:
        is_channel = np.count_nonzero(hit) == 1 < hit.size == max(hit.shape)
        facts.append(
            f"only in channel {hit.argmax()}"
            if is_channel
            else "only at " + ", ".join(str(each.tolist()) for each in np.argwhere(hit))
        )
    elif hit.ndim and hit.shape[0] > 1 and not hit[0].any():
        facts.append("the first item of the batch is right")
    if tensor.is_between_steps:
        facts.append("the values lie between the tensor's steps")
    return facts + list(_oddities(tensor))


def _sizes(tensor: WrongTensor) -> str:
    errors = tensor.errors[tensor.wrong]
    if broken := np.count_nonzero(~np.isfinite(errors)):
        return f"{broken} values are NaN or infinite"
    largest = float(np.abs(errors).max())
    side, unit = "high" if errors[0] > 0 else "low", ""
    if tensor.quantization:
        unit = " step" if largest == 1 else " steps"
    if errors.min() == errors.max():
        size = f"{largest:.4g}{unit} too {side}"
        return f"each is {size}" if errors.size > 1 else f"it is {size}"
    direction = "in both directions"
    if errors.min() > 0 or errors.max() < 0:
        direction = f"all too {side}"
    return f"errors of up to {largest:.4g}{unit}, {direction}"


def _oddities(tensor: WrongTensor) -> Iterator[str]:
    assert tensor.aligned is not None
    sample = tensor.wrong_samples[0]
    expected, actual = tensor.expected[sample].ravel(), tensor.aligned[sample].ravel()
    wrong = tensor.aligned[tensor.wrong]
    if wrong.size > 3 and np.all(wrong == wrong[0]):
        yield f"every wrong value is {wrong[0]:g}, as in a buffer that was not written"
    elif same(np.sort(expected), np.sort(actual)):
        yield "it has the right values in another order"
    elif actual.dtype == expected.dtype and actual.dtype.kind in "iu" and wrong.size > 3:
        flipped = np.unique((wrong ^ tensor.expected[tensor.wrong]).astype(f"u{wrong.itemsize}"))
        if len(flipped) == 1 and int(flipped[0]).bit_count() == 1:
            yield f"only bit {int(flipped[0]).bit_length() - 1} differs"
    if len(tensor.wrong_samples) < len(tensor.expected):
        yield f"in {len(tensor.wrong_samples)} of {len(tensor.expected)} samples"


def heat_map(tensor: WrongTensor) -> tuple[list[list[float]], list[str]]:
    """The largest error in each of at most 32 by 32 cells, and what rows and columns run along."""
    errors = np.abs(tensor.errors)
    finite = np.isfinite(errors)
    errors = np.where(finite, errors, max(float(errors[finite].max(initial=0)), 1))
    shape = errors.shape[1:]
    channels = (_channel_axes(tensor) or [0])[-1]
    spatial = [axis for axis, size in enumerate(shape) if size > 1 and axis != channels][-2:]
    place = confinement(tensor)
    if len(spatial) == 2 and (place is None or place.cause == Cause.BORDERS):
        others = tuple(axis for axis in range(errors.ndim) if axis - 1 not in spatial)
        plane, axes = errors.max(axis=others), ["row", "column"]
    elif spatial and shape[channels] > 1:
        plane = np.moveaxis(errors.max(axis=0), channels, 0).reshape(shape[channels], -1)
        axes = ["channel", "position"]
    else:
        plane, axes = errors.reshape(len(errors), -1), ["sample", "element"]
    for axis, size in enumerate(plane.shape):
        plane = np.maximum.reduceat(plane, np.arange(0, size, math.ceil(size / _CELLS)), axis=axis)
    return [[float(f"{cell:.4g}") for cell in row] for row in plane.tolist()], axes
