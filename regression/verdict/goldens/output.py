"""One recorded output. A large one is kept as digests, a sample of its elements and a sketch of all."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regression.core.compare import Comparer, Comparison, Rule, Values, snr_db
from regression.core.result import Array, Quantization

ARRAYS = ("values", "digests", "sketch", "decisions")

_WHOLE_ELEMENTS = 1 << 17
_KEPT_ELEMENTS = 1 << 15
_LEAST_KEPT_PER_SAMPLE = 16
_SKETCH_BLOCKS = 16
# By Hoeffding's inequality, a sum under random signs goes beyond this with a chance below 1e-13.
_SKETCH_DEVIATIONS = 8
# n changed elements, one in g of which is kept, all escape with a chance of exp(-n / g), and sum to D with
# one of exp(-D^2 / 2n). At D = 8 sqrt(6 g), the product of the two is below 1e-12 for every n.
_UNSEEN_GAPS = 6


def _little_endian(values: Array) -> Array:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<"))


def _digests(values: Array) -> Array:
    """Eight bytes of SHA-256 per sample, so that any leading samples can be verified."""
    digests = b"".join(hashlib.sha256(sample.tobytes()).digest()[:8] for sample in _little_endian(values))
    return np.frombuffer(digests, "<u8")


def needs_whole(rule: Rule) -> bool:
    """Digests decide equality and the sketch decides SNR. Any other limit needs every element."""
    return not rule.demands_equality and set(rule.limits()) != {"min_snr_db"}


def _best_classes(real: Array) -> Array | None:
    is_one_row = sum(size > 1 for size in real.shape[1:]) == 1
    return real.reshape(len(real), -1).argmax(axis=1).astype("<i8") if is_one_row else None


def _kept_positions(size: int, per_sample: int) -> Array:
    """A stride with no factor of the size walks every axis; a round one could stay in one column."""
    stride = max(1, size // per_sample)
    while math.gcd(stride, size) != 1:
        stride += 1
    return np.arange(per_sample) * stride % size


def _kept(values: Array, per_sample: int) -> Array:
    size = math.prod(values.shape[1:])
    return values.reshape(len(values), size)[:, _kept_positions(size, per_sample)]


def _block_starts(size: int) -> Array:
    return np.unique(np.arange(_SKETCH_BLOCKS) * size // _SKETCH_BLOCKS)


def _block_sums(rows: Iterable[Array], size: int) -> Array:
    return np.stack([np.add.reduceat(row, _block_starts(size)) for row in rows])


def _sketch(real: Array) -> Array:
    """Sums of blocks under fixed random signs. They keep signal and error energy on average, so also SNR."""
    size = math.prod(real.shape[1:])
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(b"sketch").digest(size // 8 + 1), np.uint8))
    signs = bits[:size] * 2.0 - 1
    return _block_sums((sample.ravel() * signs for sample in real), size)


def _most_changed(kept_differs: Array, size: int) -> Array:
    """For each sample and block, a bound on the elements that differ, from the kept ones that do.

    Each kept element stands for those up to the next one, and a few more gaps cover what chance hides.
    """
    positions = _kept_positions(size, kept_differs.shape[1])
    marks = np.zeros(size, np.int64)
    edges = np.unique([*positions, *_block_starts(size)])
    marks[edges] = np.diff(edges, append=size)
    widest = np.maximum.reduceat(marks, _block_starts(size))
    blocks = np.searchsorted(_block_starts(size), positions, "right") - 1
    differing = np.stack([np.bincount(blocks, row, len(widest)) for row in kept_differs])
    return np.asarray((differing + _UNSEEN_GAPS) * widest)


def _sketch_slack(found: Values, rule: Rule, kept_differs: Array) -> Array | float:
    """How far errors within the rule's limits on each element can move each sum of the sketch."""
    real = found.real()
    if rule.atol is not None or rule.rtol is not None:
        # `rtol` counts from the golden's value, which may be this much larger than the one found.
        rtol = min(rule.rtol or 0, 0.999)
        allowed = ((rule.atol or 0) + rtol * np.abs(real, dtype=np.float64)) / (1 - rtol)
    elif rule.max_steps is not None:
        step = found.quantization.aligned(real.shape[1:])[0] if found.quantization else 0
        allowed = np.broadcast_to(rule.max_steps * step, real.shape)
    else:
        return math.inf
    size = math.prod(real.shape[1:])
    energy = _block_sums((np.square(sample).ravel() for sample in allowed), size)
    largest = np.stack([np.maximum.reduceat(sample.ravel(), _block_starts(size)) for sample in allowed])
    energy = np.minimum(energy, np.square(largest) * _most_changed(kept_differs, size))
    return np.asarray(_SKETCH_DEVIATIONS * np.sqrt(energy))


@dataclass(frozen=True, eq=False)
class Output:
    """`values` is `[samples, *shape]`, or `[samples, kept]` beside `digests`, `sketch` and `decisions`."""

    shape: tuple[int, ...]
    values: Array
    quantization: Quantization | None = None
    digests: Array | None = None
    sketch: Array | None = None
    decisions: Array | None = None

    @classmethod
    def record(cls, chunks: Iterable[Values], count: int, *, whole: bool = False) -> Output:
        """How much of each sample is kept depends on their `count`."""
        parts = [_recorded(chunk, count, whole) for chunk in chunks]
        joined = {kind: np.concatenate([part.arrays[kind] for part in parts]) for kind in parts[0].arrays}
        return parts[0]._with(joined)

    @property
    def arrays(self) -> dict[str, Array]:
        """Each has a row for every sample."""
        return {kind: array for kind in ARRAYS if (array := getattr(self, kind)) is not None}

    def _with(self, arrays: dict[str, Any]) -> Output:
        return dataclasses.replace(self, **arrays)

    def take(self, rows: slice | list[int]) -> Output:
        return self._with({kind: array[rows] for kind, array in self.arrays.items()})

    def classes(self) -> Array | None:
        """The class that each sample decides for, where the output is one row of scores."""
        if not self.is_whole:
            return self.decisions
        real = _as_values(self.values, self.quantization).real()
        return np.rint(real).ravel() if math.prod(self.shape) == 1 else _best_classes(real)

    def part(self, index: tuple[slice, ...]) -> Output:
        """Of an output that is kept whole."""
        return _recorded(_as_values(self.values, self.quantization).part(index), 1, whole=True)

    @property
    def is_whole(self) -> bool:
        return self.digests is None

    def check(self, chunks: Iterable[Values], rule: Rule, numbers: Sequence[int] | None = None) -> Comparison:
        """`chunks` hold the recorded samples, or the first of them. Messages call those by `numbers`."""
        if not self.is_whole:
            return _check_summary(self, chunks, rule, numbers)
        comparer, start = Comparer(rule, numbers), 0
        for found in chunks:
            stop = start + len(np.asarray(found.stored))
            comparer.add(_as_values(self.values[start:stop], self.quantization), found)
            start = stop
        return comparer.result()


def _as_values(stored: Array, quantization: Quantization | None) -> Values:
    return Values(stored, None, quantization) if quantization else Values(None, stored)


def _kept_values(kept: Array, quantization: Quantization | None, shape: tuple[int, ...]) -> Values:
    """Per-channel parameters become one per kept element."""
    if quantization is None or quantization.axis is None:
        return _as_values(kept, quantization)
    spread = (np.broadcast_to(parameter, shape)[None] for parameter in quantization.aligned(shape))
    scale, zero_point = (_kept(parameter, kept.shape[1])[0] for parameter in spread)
    return Values(kept, None, Quantization(scale, zero_point, 0))


def _recorded(found: Values, count: int, whole: bool) -> Output:
    stored = _little_endian(np.asarray(found.stored))
    shape, quantization = stored.shape[1:], found.quantization if found.is_quantized else None
    size, per_sample = math.prod(shape), max(_LEAST_KEPT_PER_SAMPLE, _KEPT_ELEMENTS // count)
    if whole or count * size <= _WHOLE_ELEMENTS or size <= 4 * per_sample:
        return Output(shape, stored, quantization)
    real, kept = found.real(), _kept(stored, per_sample)
    return Output(shape, kept, quantization, _digests(stored), _sketch(real), _best_classes(real))


def _check_summary(
    recorded: Output, chunks: Iterable[Values], rule: Rule, numbers: Sequence[int] | None
) -> Comparison:
    assert recorded.digests is not None
    assert recorded.sketch is not None
    comparer, count, changed, sketches, is_beyond_slack = Comparer(rule, numbers), 0, [], [], False
    for found in chunks:
        stored, quantization = np.asarray(found.stored), found.quantization if found.is_quantized else None
        if stored.shape[1:] != recorded.shape:
            return Comparison.impossible(
                f"its shape is {list(stored.shape[1:])}, expected {list(recorded.shape)}"
            )
        rows = slice(count, count + len(stored))
        old = _kept_values(recorded.values[rows], recorded.quantization, recorded.shape)
        new = _kept_values(_kept(stored, recorded.values.shape[1]), quantization, recorded.shape)
        comparer.add(old, new)
        differing = np.flatnonzero(_digests(stored) != recorded.digests[rows])
        sketch = recorded.sketch[rows].copy()
        if differing.size:
            sketch[differing] = _sketch(found.real()[differing])
            slack = _sketch_slack(found, rule, old.real() != new.real())
            is_beyond_slack |= not np.all(np.abs(sketch - recorded.sketch[rows]) <= slack)
        changed += (count + differing).tolist()
        sketches.append(sketch)
        count = rows.stop
    kept = comparer.result()
    if not kept.passed:
        message = f"among the elements that the golden keeps, {kept.message}"
        return dataclasses.replace(kept, message=message)
    if not changed:
        return dataclasses.replace(kept, elements=count * math.prod(recorded.shape))
    snr = snr_db(recorded.sketch[:count], np.concatenate(sketches))
    result = dataclasses.replace(kept, exact=False, mismatches=max(1, kept.mismatches), snr_db=snr)
    if rule.demands_equality:
        message = (
            f"the digests of {len(changed)} of {count} samples differ, "
            f"first that of sample {numbers[changed[0]] if numbers else changed[0]}"
        )
    elif not snr >= (-math.inf if rule.min_snr_db is None else rule.min_snr_db):
        message = f"SNR over all elements is about {snr:.1f} dB, below {rule}"
    elif is_beyond_slack:
        message = f"elements that the golden does not keep are far beyond {rule}"
    else:
        return dataclasses.replace(result, undecided=needs_whole(rule))
    return dataclasses.replace(result, passed=False, message=f"{message}.", first_sample=changed[0])
