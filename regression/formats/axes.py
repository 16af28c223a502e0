"""Shapes that hold the same tensor: with other axes of size 1, or transposed."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from regression.core.result import Array


def squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _permutation(shape: Iterable[int], other: Iterable[int]) -> list[int] | None:
    """The transposition, if any, between the squeezed shapes. Axes of equal size keep their order."""
    ours, theirs = squeezed(shape), squeezed(other)
    if sorted(ours) != sorted(theirs):
        return None
    order: list[int] = np.argsort(ours, stable=True)[np.argsort(np.argsort(theirs, stable=True))].tolist()
    return order


def rearranged(values: Array, shape: tuple[int, ...]) -> Array:
    """Between a model's shape and the hardware's: transposed if one permutes the other, else reshaped."""
    order = _permutation(values.shape, shape)
    return (values.squeeze().transpose(order) if order else values).reshape(shape)


def matching_axis(shape: tuple[int, ...], axis: int, other: tuple[int, ...]) -> int | None:
    """The axis of `other` that runs over the same elements as `axis` of `shape`, once `rearranged`."""
    if shape[axis] > 1 and (order := _permutation(shape, other)):
        squeezed_axis = len(squeezed(shape[:axis]))
        long_axes = [index for index, size in enumerate(other) if size != 1]
        return long_axes[order.index(squeezed_axis)]
    inner = math.prod(shape[axis % len(shape) + 1 :])
    found = (i for i, size in enumerate(other) if size == shape[axis] and math.prod(other[i + 1 :]) == inner)
    return next(found, None)
