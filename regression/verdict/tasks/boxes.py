"""Rows of x1, y1, x2, y2, score and class: their overlap, suppression and pairing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regression.core.result import Array

SCORE, CLASS = 4, 5
_SAME_OBJECT_IOU = 0.5
# An object whose score falls below this share of what it was has been lost, wherever the threshold is.
_LEAST_SCORE_KEPT = 0.5


def ious(first: Array, second: Array) -> Array:
    """`[len(first), len(second)]`."""
    low = np.maximum(first[:, None, :2], second[None, :, :2])
    high = np.minimum(first[:, None, 2:4], second[None, :, 2:4])
    shared = np.maximum(high - low, 0).prod(axis=2)
    areas = [(boxes[:, 2:4] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def suppressed(boxes: Array, most_iou: float, most_boxes: int) -> Array:
    """Best first, without those that overlap a better box of their class by more than `most_iou`."""
    rest = boxes[np.argsort(-boxes[:, SCORE], kind="stable")]
    kept: list[Array] = []
    while len(rest) and len(kept) < most_boxes:
        best, rest = rest[:1], rest[1:]
        kept.append(best[0])
        rest = rest[(rest[:, CLASS] != best[0, CLASS]) | (ious(best, rest)[0] <= most_iou)]
    return np.reshape(kept, (-1, 6))


class BoxPairing(NamedTuple):
    """Of the confident boxes. `kept` and `lost` are rows of the earlier answer, and `gained` of the later."""

    kept: list[int]
    lost: list[int]
    gained: list[int]


def pair(before: Array, after: Array, confident: float) -> BoxPairing:
    """One to one, closest first. A confident box may be paired with one that is not."""
    old, new = before[:, SCORE, None], after[None, :, SCORE]
    overlap = ious(before, after)
    overlap[(before[:, None, :4] == after[None, :, :4]).all(axis=2)] = 1  # even with no area
    alike = (before[:, CLASS, None] == after[None, :, CLASS]) & (overlap >= _SAME_OBJECT_IOU)
    alike &= np.abs(old - new) <= (1 - _LEAST_SCORE_KEPT) * np.maximum(np.abs(old), np.abs(new))
    rows, columns = np.nonzero(alike & (np.maximum(old, new) >= confident))
    partners: dict[int, int] = {}
    for at in np.argsort(-overlap[rows, columns], kind="stable"):
        if rows[at] not in partners and columns[at] not in partners.values():
            partners[int(rows[at])] = int(columns[at])
    return BoxPairing(
        list(partners),
        [int(row) for row in np.flatnonzero(old >= confident) if row not in partners],
        [int(column) for column in np.flatnonzero(new >= confident) if column not in partners.values()],
    )
