"""Offsets in one workspace for buffers whose lifetimes are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from regression.formats.mlf.csource import aligned


class Block(NamedTuple):
    """`size` bytes that are in use from call `first` to call `last`, both included."""

    size: int
    first: int
    last: int


# No one order is best for every graph: largest first suits branches, and execution order suits chains.
_ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (block.first, -block.size),
    lambda block: (-block.last, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
)


def pack(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Aligned offsets at which no two blocks that are live together overlap, and the size of them all."""
    return min((_first_fit(blocks, order) for order in _ORDERS), key=lambda packing: packing[1])


def _first_fit(blocks: Sequence[Block], order: Callable[[Block], tuple[int, ...]]) -> tuple[list[int], int]:
    offsets = [0] * len(blocks)
    _, firsts, lasts = np.array(blocks, np.int64).reshape(-1, 3).T
    placed = np.zeros(len(blocks), bool)
    for index in sorted(range(len(blocks)), key=lambda index: order(blocks[index])):
        size, first, last = blocks[index]
        offset, live = 0, np.flatnonzero(placed & (firsts <= last) & (first <= lasts)).tolist()
        for start, length in sorted((offsets[each], blocks[each].size) for each in live):
            if offset + size <= start:
                break
            offset = max(offset, aligned(start + length))
        offsets[index], placed[index] = offset, True
    ends = (offset + block.size for offset, block in zip(offsets, blocks, strict=True) if block.size)
    return offsets, max(ends, default=0)
