"""Which of the model's tensors each of a tool's layers is: by name, then by values, then by order."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from regression.core import pairing
from regression.core.result import Array
from regression.formats.axes import squeezed

# Fewer values than this agree too easily by chance.
_LEAST_VALUES = 8
_MOST_AXES = 4
# The share of a layer's variance that must be explained for values alone to pair it: against float, where
# 8 bits may cost much, and against our integer reference, which it should all but equal.
_ALIKE_FLOAT, _ALIKE_INTEGER = 0.8, 0.98


class Pair(NamedTuple):
    """The tool's tensor, taken as `stored` and with its axes in the order `axes`, is the model's `name`."""

    name: str
    shape: tuple[int, ...]
    stored: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def plain(cls, name: str, shape: tuple[int, ...]) -> Pair:
        return cls(name, shape, (math.prod(shape),), (0,))

    def applied(self, values: Array) -> Array:
        moved = values.reshape(len(values), *self.stored).transpose(0, *(axis + 1 for axis in self.axes))
        return moved.reshape(len(values), *self.shape)


def _layouts(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> list[Pair]:
    """The ways in which a tensor of one shape can hold another."""
    theirs, ours = tuple(squeezed(found)), tuple(squeezed(wanted))
    if math.prod(found) != math.prod(wanted):
        return []
    if theirs == ours or min(len(theirs), len(ours)) < 2 or len(theirs) > 5:
        return [Pair.plain(name, wanted)]
    orders = itertools.permutations(range(len(theirs)))
    moved = [Pair(name, wanted, theirs, axes) for axes in orders if tuple(theirs[n] for n in axes) == ours]
    return moved or [Pair.plain(name, wanted)]


def _misdescribed(name: str, wanted: tuple[int, ...]) -> list[Pair]:
    """The other orders in which a tool may have stored the tensor, whatever shape it gives the file."""
    ours = tuple(squeezed(wanted))
    orders = itertools.permutations(range(len(ours))) if len(ours) <= _MOST_AXES else ()
    return [
        Pair(name, wanted, tuple(ours[axis] for axis in order), tuple(map(order.index, range(len(order)))))
        for order in orders
    ]


def _likeness(values: Array, reference: Array) -> float:
    """The share of the reference's variance that the values explain. Bare codes may have any scale."""
    step = 1 + reference.size // 4099  # a prime, so that every channel is among the values that are taken
    ours, theirs = (each.ravel()[::step].astype(np.float64) for each in (reference, values))
    spread = ours.var()
    if not (spread > 0 and theirs.var() > 0):
        return -math.inf
    if values.dtype.kind == "f":
        return float(1 - np.mean((ours - theirs) ** 2) / spread)
    return max(0.0, float(np.corrcoef(ours, theirs)[0, 1])) ** 2


def pair(
    theirs: Mapping[str, Array],
    ours: Mapping[str, Array],
    *,
    ends: Collection[Array],
    stated: Mapping[str, str],
    order: list[str],
    is_exact: bool,
) -> dict[str, Pair]:
    """Pairs by the tool's names. Both sides hold the same samples, and `order` lists the model's layers.

    A name outweighs values, since a layer whose values are wrong is the very one that must be paired.
    `ends` are the model's inputs and outputs, which are paired already.
    Where the values should be exact, another order of them is a fault, and so no layout is searched for.
    """
    least = _ALIKE_INTEGER if is_exact else _ALIKE_FLOAT

    @functools.cache
    def best_layout(their: str, our: str) -> tuple[float, Pair] | None:
        scored = [
            (_likeness(layout.applied(theirs[their]), ours[our]), layout)
            for layout in _layouts(our, theirs[their].shape[1:], ours[our].shape[1:])
        ]
        is_namesake = our in (their, stated.get(their))
        if scored and is_namesake and not is_exact and max(score for score, _ in scored) < least:
            for layout in _misdescribed(our, ours[our].shape[1:]):
                if (score := _likeness(layout.applied(theirs[their]), ours[our])) >= least:
                    scored.append((score, layout))
        rounded = [(round(score, 4), layout) for score, layout in scored]
        return max(rounded, key=lambda option: option[0], default=None)

    def is_like(their: str, our: str) -> bool:
        best = best_layout(their, our)
        return best is not None and best[0] >= least

    def copies_an_end(their: str) -> bool:
        return any(theirs[their].size == end.size and _likeness(theirs[their], end) >= least for end in ends)

    def rank(their: str, our: str) -> tuple[float, bool, bool] | None:
        best = best_layout(their, our)
        # A tool may name its copy of an output after the tensor before that.
        misleads = our not in (their, stated.get(their)) and not is_like(their, our) and copies_an_end(their)
        if best is None or misleads:
            return None
        # A reshape repeats the values of its input, so shapes and order settle a tie.
        return best[0], theirs[their].shape == ours[our].shape, our in order

    def by_values(left: Sequence[str], free: Sequence[str]) -> pairing.Candidates:
        large = [name for name in free if ours[name].size >= _LEAST_VALUES]
        return (candidate for candidate in itertools.product(left, large) if is_like(*candidate))

    def by_sizes(left: Sequence[str], free: Sequence[str]) -> pairing.Candidates:
        """After a wrong layer no values agree. What is left pairs up if its sizes come in the same order."""
        left = [name for name in left if not copies_an_end(name)]
        wanted = [name for name in order if name in free]
        same = [theirs[name].size for name in left] == [ours[name].size for name in wanted]
        return zip(left, wanted, strict=True) if same else ()

    names = pairing.pair(theirs, ours, stated=stated, affixed=True, evidence=[by_values, by_sizes], rank=rank)
    return {their: best[1] for their, our in names.items() if (best := best_layout(their, our))}
