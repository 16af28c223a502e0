"""How far chance could move a measure on a set of this size. Every interval is at 95%."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

Interval = tuple[float, float]
Measure = Callable[[Sequence[int]], Mapping[str, float]]
_Z = 1.96
# Student's t by degrees of freedom. Beyond these, _Z + 2.7 / degrees is within 1% of it.
_T = (math.inf, 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def of_share(hits: int, count: int) -> Interval:
    """Wilson's interval."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    spread = hits * (count - hits) / count if count else 0
    half = _Z * math.sqrt(spread + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def of_paired_drop(lost: int, won: int, count: int) -> Interval:
    """Agresti and Min's interval for a drop in a share. Only samples whose result changed add to it."""
    centre = (lost - won) / (count + 2)
    half = _Z * math.sqrt(lost + won + 1 - (lost - won) ** 2 / (count + 2)) / (count + 2)
    return centre - half, centre + half


def by_jackknife(measure: Measure, samples: Sequence[int], groups: int) -> dict[str, Interval]:
    """For any measure of a set: leave out each group of samples in turn, and see how far it moves."""
    whole = measure(samples)
    groups = min(groups, len(samples))
    if groups < 2:
        return dict.fromkeys(whole, (-math.inf, math.inf))
    # Sets are often sorted or periodic, so groups are drawn. This generator never changes its numbers.
    group_of = np.random.RandomState(0).permutation(len(samples)) % groups
    without = [measure(np.asarray(samples)[group_of != group].tolist()) for group in range(groups)]
    t = _T[groups - 1] if groups <= len(_T) else _Z + 2.7 / (groups - 1)
    found = {}
    for name, value in whole.items():
        half = t * math.sqrt((groups - 1) * np.var([rest.get(name, value) for rest in without]))
        found[name] = value - half, value + half
    return found


def of_drops(before: Measure, after: Measure, samples: Sequence[int], groups: int) -> dict[str, Interval]:
    def drops(some: Sequence[int]) -> dict[str, float]:
        now = after(some)
        return {name: value - now[name] for name, value in before(some).items() if name in now}

    return by_jackknife(drops, samples, groups)
