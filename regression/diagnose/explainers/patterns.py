"""Faults that show in a tensor's values alone: they were moved, multiplied, or came late."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from regression.core.compare import snr_db
from regression.core.errors import RegressionError
from regression.core.result import Array
from regression.core.trace import same
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation, WrongTensor
from regression.diagnose.explainers.variants import ROUND_ONCE
from regression.diagnose.location import Inquiry
from regression.formats.layouts import dram

_BLOCKS = (2, 4, 8, 16, 32, 64)
_MOST_AXES = 5
_LARGE = 1 << 15
# Patterns take several passes over a tensor, and in a flood of wrong nodes the first ones tell the story.
_MOST_ELEMENTS = 1 << 24
# Against real values, a pattern must turn a result that is plainly wrong into one that is plainly right.
_PLAINLY_WRONG_DB, _PLAINLY_RIGHT_DB, _GAIN_ERROR = 10, 20, 0.02
# Among so many rearrangements, one fits a few moved values by chance, as when a Softmax's peak moves.
_EVIDENCE_FOR_OWN_AXES, _EVIDENCE_FOR_OTHERS = 2, 5

_Candidates = Iterator[tuple[str, Array]]


def changes_between_runs(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    unstable = inquiry.evidence.unstable
    for divergence in divergences:
        # A node that only passes on an unstable input is stable itself.
        inputs = divergence.span.inputs if divergence.span else ()
        if divergence.tensor.name in unstable and unstable.isdisjoint(inputs):
            differing = Explanation.of(Cause.UNSTABLE, "two runs on the same samples differ")
            yield divergence, _stale(divergence.tensor) or differing


def in_the_values(
    inquiry: Inquiry, divergences: Sequence[Divergence], *, after_many_nodes: bool
) -> Explained:
    elements = 0
    for divergence in divergences:
        if after_many_nodes != bool(divergence.span and len(divergence.span.nodes) > 1):
            continue
        if found := recognise(divergence, [each for each in inquiry.divergences if each is not divergence]):
            yield divergence, found
        elements += divergence.tensor.expected.size
        if elements >= _MOST_ELEMENTS:
            return


def recognise(divergence: Divergence, others: Sequence[Divergence]) -> Explanation | None:
    """The first pattern that reproduces it."""
    tensor = divergence.tensor
    if found := _swapped(tensor, others) or _stale(tensor):
        return found
    earlier_shapes = [
        each.shape[1:] for each in divergence.operands.values() if each.size == tensor.expected.size
    ]
    if note := _transposed(tensor, earlier_shapes):
        return Explanation.of(Cause.TRANSPOSED, note)
    if note := _packed(tensor):
        return Explanation.of(Cause.PACKED, note)
    if note := _factor(tensor):
        return Explanation.of(Cause.POWER_OF_TWO, note)
    return _despite_noise(tensor, [other.tensor for other in others])


def _despite_noise(tensor: WrongTensor, others: Sequence[WrongTensor]) -> Explanation | None:
    """A float reference differs from any quantised stage, so no pattern can reproduce that one exactly."""
    expected, actual = tensor.expected, tensor.aligned
    if expected.dtype.kind != "f" or actual is None or _evidence(tensor) < _EVIDENCE_FOR_OTHERS:
        return None
    if not snr_db(expected, actual) < _PLAINLY_WRONG_DB:
        return None

    def candidates() -> Iterator[tuple[Cause, str, Array, Array]]:
        for other in others:
            if other.aligned is not None and other.expected.size == expected.size:
                wanted = np.concatenate([other.expected.ravel(), expected.ravel()])
                found = np.concatenate([actual.ravel(), other.aligned.ravel()])
                yield Cause.SWAPPED, f"it holds the values of {other.name!r}", wanted, found
        if len(expected) > 1 and snr_db(expected[1:], actual[1:]) < _PLAINLY_WRONG_DB:
            yield Cause.STALE, "results come one sample late", expected[:-1], actual[1:]
        gain = float(np.vdot(expected, actual) / np.vdot(expected, expected))
        power = round(math.log2(gain)) if 0 < gain < math.inf else 0
        if abs(gain / 2.0**power - 1) < _GAIN_ERROR:
            note = f"the values are 2^{power} times the expected ones"
            yield Cause.POWER_OF_TWO, note, expected * 2.0**power, actual
        for note, index in permutations(expected.shape[1:]):
            yield Cause.TRANSPOSED, note, expected.reshape(len(expected), -1)[:, index.ravel()], actual

    for cause, note, wanted, found in candidates():
        if (snr := snr_db(wanted.ravel(), found.ravel())) >= _PLAINLY_RIGHT_DB:
            return Explanation.of(cause, f"{note}, to {snr:.0f} dB")
    return None


def _holds_values_of(tensor: WrongTensor, other: WrongTensor) -> bool:
    """The same codes, or the same real values."""
    if tensor.actual.size != other.expected.size:
        return False
    if same(tensor.actual.ravel(), other.expected.ravel()):
        return True
    if not (tensor.quantization and other.quantization) or tensor.quantization.axis is not None:
        return False
    mine = tensor.quantization.dequantize(tensor.actual)
    theirs = other.quantization.dequantize(other.expected)
    return bool(np.abs(mine.ravel() - theirs.ravel()).max() < 0.01 * other.quantization.scale.min())


def _swapped(tensor: WrongTensor, others: Sequence[Divergence]) -> Explanation | None:
    # A tensor that only repeats another has taken nobody's place.
    if not any(_holds_values_of(other.tensor, tensor) for other in others):
        return None
    for other in others:
        if _holds_values_of(tensor, other.tensor):
            return Explanation.of(
                Cause.SWAPPED, f"it holds the values of {other.tensor.name!r}", partner=other
            )
    return None


def _stale(tensor: WrongTensor) -> Explanation | None:
    """Each wrong sample holds the one before. The first has none to show, and may hold anything."""
    actual, expected = tensor.aligned, tensor.expected
    late = [sample for sample in tensor.wrong_samples if sample]
    if actual is None or np.count_nonzero(tensor.wrong[late]) < 2:
        return None
    origin = {sample: sample for sample in range(len(expected))}
    for sample in late:
        held = [each for each in (sample - 1, origin[sample - 1]) if same(actual[sample], expected[each])]
        if not held:
            return None
        origin[sample] = held[0]
    if any(origin[sample] < sample - 1 for sample in late):
        return Explanation.of(Cause.STALE, "an earlier result is never replaced")
    return Explanation.of(Cause.STALE, "results come one sample late")


def _evidence(tensor: WrongTensor) -> int:
    """How many different pairs of expected and actual value the errors have."""
    assert tensor.aligned is not None
    pairs = (each[tensor.wrong][:4096].tolist() for each in (tensor.expected, tensor.aligned))
    return len(set(zip(*pairs, strict=True)))


def _moved_by(tensor: WrongTensor, candidates: _Candidates) -> str | None:
    """A candidate gives for each place the index that was read into it, or -1 where anything may be."""
    expected = tensor.expected.reshape(len(tensor.expected), -1)[tensor.wrong_samples]
    actual = tensor.actual.reshape(len(tensor.expected), -1)[tensor.wrong_samples]
    probe = np.flatnonzero(actual[0] != actual[0, 0])[:16]
    for note, index in candidates:
        index = index.ravel()[: actual.shape[1]]
        # A layout that is nearly all padding fits almost anything.
        least_read = min(index.size, expected.shape[1]) // 4
        if index.size != actual.shape[1] or 2 * np.count_nonzero(index >= 0) < least_read:
            continue
        if any(index[place] >= 0 and expected[0, index[place]] != actual[0, place] for place in probe):
            continue
        read = index >= 0
        moved = expected[:, index[read]]
        telling = actual.shape != expected.shape or np.count_nonzero(moved != expected[:, read]) > 1
        if telling and same(moved, actual[:, read]):
            return note
    return None


def _both_ways(note: str, index: Array, size: int) -> _Candidates:
    """Data written in a layout and read as plain, and plain data read as that layout."""
    yield f"written {note}", index
    places = np.flatnonzero(index.ravel() >= 0)
    inverse = np.empty(size, np.intp)
    inverse[index.ravel()[places]] = np.where(places < size, places, -1)
    yield f"read as if {note}", inverse


def permutations(shape: tuple[int, ...]) -> _Candidates:
    """Each other order of the axes: words for it, and the index that each place then holds."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    index = np.arange(math.prod(shape)).reshape([shape[axis] for axis in axes])
    for order in itertools.islice(itertools.permutations(range(len(axes))), 1, math.factorial(_MOST_AXES)):
        note = f"with the axes of {list(shape)} in the order {[axes[each] for each in order]}"
        yield from _both_ways(note, index.transpose(order), index.size)


def _transposed(tensor: WrongTensor, views: Iterable[tuple[int, ...]]) -> str | None:
    if tensor.aligned is None:
        return None
    sample, size = tensor.wrong_samples[0], tensor.expected[0].size
    if not same(np.sort(tensor.expected[sample], axis=None), np.sort(tensor.aligned[sample], axis=None)):
        return None
    evidence = _evidence(tensor)
    shapes = [tensor.expected.shape[1:], *views] if evidence >= _EVIDENCE_FOR_OWN_AXES else []
    if evidence >= _EVIDENCE_FOR_OTHERS and max(tensor.expected.shape[1:]) == size:
        shapes += [(rows, size // rows) for rows in range(2, math.isqrt(size) + 1) if size % rows == 0]
    return _moved_by(tensor, itertools.chain.from_iterable(map(permutations, shapes)))


def _packed(tensor: WrongTensor) -> str | None:
    if tensor.actual.shape[:1] != tensor.expected.shape[:1] or tensor.actual.size < tensor.expected.size:
        return None
    # A layout that is mostly padding also reproduces a blank buffer.
    found = tensor.actual if tensor.aligned is None else tensor.aligned[tensor.wrong]
    if np.unique(found).size < _EVIDENCE_FOR_OTHERS:
        return None
    if tensor.expected[0].size > _LARGE and not _only_moved(tensor):
        return _recoded(tensor)
    return _moved_by(tensor, _layouts(tensor)) or _recoded(tensor) or _misplaced(tensor)


def _only_moved(tensor: WrongTensor) -> bool:
    """Whether at most one value, the padding, is more frequent than it should be."""
    sides = [each[tensor.wrong_samples[0]] for each in (tensor.expected, tensor.actual)]
    expected, actual = (dict(zip(*np.unique(each, return_counts=True), strict=True)) for each in sides)
    return sum(count > expected.get(value, 0) for value, count in actual.items()) <= 1


def _layouts(tensor: WrongTensor) -> _Candidates:
    shape, size = tensor.expected.shape[1:], tensor.expected[0].size
    index = np.arange(size).reshape(shape or 1)
    for block in _BLOCKS:
        if size % block == 0 and block * tensor.expected.itemsize <= 16 and size > block:
            yield f"each group of {block} values is reversed", index.reshape(-1, block)[:, ::-1]
    for axis in (axis for axis, length in enumerate(shape) if length > 1):
        for block in (each for each in _BLOCKS if each <= 8 * shape[axis]):
            widths = [(0, 0)] * len(shape)
            widths[axis] = (0, -shape[axis] % block)
            padded = np.pad(index, widths, constant_values=-1)
            if padded.size > size and math.prod(shape[:axis]) > 1:
                yield from _both_ways(f"with axis {axis} padded to a multiple of {block}", padded, size)
            blocked = padded.reshape(*shape[:axis], -1, block, *shape[axis + 1 :])
            for note, layout in (
                ("innermost", np.moveaxis(blocked, axis + 1, -1)),
                ("outermost", np.moveaxis(blocked, axis, 0)),
            ):
                if size > shape[axis]:
                    yield from _both_ways(f"in blocks of {block} along axis {axis}, {note}", layout, size)


def _wrong_codes(tensor: WrongTensor) -> tuple[Array, Array] | None:
    """The samples that are wrong, as expected and as found, if both are codes of one size."""
    actual = tensor.aligned
    if actual is None or tensor.expected.dtype.kind not in "iu" or actual.dtype.kind == "f":
        return None
    expected = np.ascontiguousarray(tensor.expected[tensor.wrong_samples])
    return expected, actual[tensor.wrong_samples].astype(expected.dtype)


def _recoded(tensor: WrongTensor) -> str | None:
    """Faults inside the bytes of each code."""
    if not (sides := _wrong_codes(tensor)):
        return None
    expected, actual = sides
    data, sign = expected.view(np.uint8), np.array(1 << (8 * expected.itemsize - 1)).astype(expected.dtype)
    candidates = {
        "the bytes of each code are swapped": expected.byteswap(),
        "the halves of each byte are swapped": ((data << 4) | (data >> 4)).view(expected.dtype),
        "signed and unsigned codes are confused": expected ^ sign,
    }
    return next((note for note, values in candidates.items() if same(values, actual)), None)


def _misplaced(tensor: WrongTensor) -> str | None:
    """One of a chip's DRAM layouts mistaken for another."""
    if not (sides := _wrong_codes(tensor)):
        return None
    layouts = [name for name in dram.NAMES if dram.element_type(name) == tensor.expected.dtype]
    for written, read in itertools.permutations(layouts, 2):
        with contextlib.suppress(RegressionError):
            if all(same(_misread(each, written, read), found) for each, found in zip(*sides, strict=True)):
                return f"written as {written} and read as {read}"
    return None


def _misread(sample: Array, written: str, read: str) -> Array:
    needed = len(dram.pack(sample, read))
    return dram.unpack(dram.pack(sample, written).ljust(needed, b"\0"), read, sample.shape, trailing=True)


def _factor(tensor: WrongTensor) -> str | None:
    if tensor.aligned is None or tensor.expected.dtype.kind == "b" or _evidence(tensor) < 2:
        return None
    codes, actual, zeros = (
        np.broadcast_to(each, tensor.expected.shape)[tensor.wrong_samples].ravel()
        for each in (tensor.expected, tensor.aligned, tensor.zero_point)
    )
    # A glance at some of the values turns most candidates down.
    random = np.random.default_rng(0)
    glance = random.integers(codes.size, size=_LARGE) if codes.size > _LARGE else slice(None)
    for origin, about in ((zeros, ""), (np.zeros_like(zeros), ", counted from code 0")):
        few = codes[glance], actual[glance].astype(np.float64), origin[glance]
        for power in _likely_powers(few[0].astype(np.float64) - few[2], few[1] - few[2]):
            if _is_scaled(*few, power) and _is_scaled(codes, actual.astype(np.float64), origin, power):
                return f"the values are 2^{power} times the expected ones{about}"
    return None


def _likely_powers(expected: Array, actual: Array) -> list[int]:
    """From the smallest values, which no clamp or wrap has touched, and from the largest."""
    telling = np.isfinite(expected) & np.isfinite(actual) & (expected != 0) & (actual != 0)
    ratios = np.log2(np.abs(actual[telling] / expected[telling]))[np.argsort(np.abs(expected[telling]))]
    ends = (ratios[: len(ratios) // 16 + 1], ratios, ratios[-len(ratios) // 16 :]) if ratios.size else ()
    medians = [round(float(np.median(end))) for end in ends]
    return [power for power in dict.fromkeys([*medians, 1, -1]) if power]


def _is_scaled(codes: Array, actual: Array, origin: Array, power: int) -> bool:
    scaled = np.ldexp(codes.astype(np.float64) - origin, power)
    if codes.dtype.kind == "f":
        return bool(np.allclose(actual, scaled, rtol=1e-6, atol=0))
    if np.allclose(actual - origin, scaled, rtol=1e-6, atol=0.01):
        return True
    limits = np.iinfo(codes.dtype)
    for rounded in ROUND_ONCE.values() if power < 0 else [np.rint]:
        whole = rounded(scaled) + origin
        wrapped = (whole - limits.min) % (2.0**limits.bits) + limits.min
        if any(same(each, actual) for each in (whole, whole.clip(limits.min, limits.max), wrapped)):
            return True
    # A shift before the rounding moves each value by up to half a step of the coarser side. The factor is
    # still certain if the ratio holds over many values that are far larger than that.
    slack = max(2.0**power, 1) / 2 + min(2.0**power, 1) / 2
    clamped_above = (actual == actual.max()) & (scaled + origin > actual)
    clamped_below = (actual == actual.min()) & (scaled + origin < actual)
    free = ~clamped_above & ~clamped_below
    if power < 0:  # An expected code at either end was clamped, so its true size is not known.
        free &= (codes != codes.max()) & (codes != codes.min())
    close = np.abs(actual - origin - scaled) <= slack
    return bool(np.all(close[free]) and np.unique(scaled[free & (np.abs(scaled) >= 8 * slack)]).size >= 4)
