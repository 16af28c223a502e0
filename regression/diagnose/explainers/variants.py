"""Other arithmetic that a node may have been computed with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from regression.core.result import Array
from regression.diagnose import causes
from regression.diagnose.causes import Cause
from regression.diagnose.explainers import attributes, saturating_pairs
from regression.diagnose.explainers.sites import Layer, NodeKernel, Site, held
from regression.graph import Graph, Node, numerics, ops
from regression.graph.ops.base import Operator, Rescaling, centered, scale, zero_point
from regression.graph.ops.linear import Conv, ConvTranspose, Dense, MatMul
from regression.graph.ops.pooling import AveragePool, MaxPool, Reduce

_ACCUMULATOR_BITS = (16, 24, 32, 20, *range(12, 16), 17, 18, 19, 21, 22, 23, *range(25, 32), 40)
_OVERFLOWS = {"wrap": Cause.ACCUMULATOR_WRAP, "saturate": Cause.ACCUMULATOR_SATURATION}
_SHIFTS = (1, -1, 2, -2)
ROUND_ONCE: dict[str, Callable[[Array], Array]] = {
    "single_even": np.rint,
    "single_away": numerics.round_half_away,
    "single_up": lambda values: np.floor(values + 0.5),
    "truncate": np.floor,
    "toward_zero": np.trunc,
}
"""Real values as whole numbers, under each rule that rounds once."""


class Variant(NamedTuple):
    """One way to be wrong, which may apply to many nodes.

    `setting` holds the keys of a chip that has it. An `unusual` one is named only if no other fits.
    An `ideal` one has no error in its multipliers, which a chip's settings cannot say.
    """

    cause: Cause
    detail: str = ""
    setting: tuple[tuple[str, str | int], ...] = ()
    unusual: bool = False
    ideal: bool = False


_Found = Iterator[tuple[Variant, NodeKernel]]


def variants(node: Node, graph: Graph) -> dict[Variant, NodeKernel]:
    """All that apply to this node, the likelier first."""
    if node.on_host:
        return {}
    bound = ops.operator(node, graph)
    families = (
        _roundings,
        _float_roundings,
        _padding,
        _omissions,
        _scales,
        _divisors,
        _concat,
        _shifts,
        _attributes,
        _product_pairs,
        _accumulators,
    )
    return dict(each for family in families for each in family(bound, graph))


def _changed(bound: Operator, attrs: dict[str, Any] | None = None, **arrays: Array) -> NodeKernel:
    return partial(Site.run, node=bound.node.changed(attrs, **arrays))


def _divided_by(bound: Rescaling, count: Array) -> NodeKernel:
    return _changed(bound, None, **bound.pair(bound.ratio(scale(bound.input)) / count))


def _roundings(bound: Operator, graph: Graph) -> _Found:
    node = bound.node
    if isinstance(bound, AveragePool) and node.attrs["method"] == "divide":
        for rule in ("truncate", "toward_zero", "single_up", "single_even"):
            yield Variant(causes.ROUNDING[rule], "in the division"), partial(_divided, rule=rule)
    if ops.rounding_key(node, graph) is None:
        return
    for rule, cause in causes.ROUNDING.items():
        variant = Variant(cause, setting=(("rounding", rule),))
        yield variant, partial(Site.run, node=ops.with_rounding(node, graph, rule))
        # A float32 chip derives its multipliers in float32 too, but a kernel may use those it was given.
        if "float32" in (rule, node.attrs["rounding"]):
            yield variant._replace(detail="of the stored multipliers"), _changed(bound, {"rounding": rule})
        if node.op in ("add", "sub"):
            yield Variant(cause, "of the sum only"), partial(_sum_rounded, rule=rule)
        if rule in ROUND_ONCE:
            yield variant._replace(detail="of the exact result", ideal=True), partial(_ideal, rule=rule)


def _ideal(site: Site, rule: str) -> Array:
    """As a simulator in float64 has it. It meets exact ties where a multiplier, say for 1/6, cannot."""
    bound, node = site.operator, site.node
    if isinstance(bound, Layer):
        weight_scale = site.per_channel(node.arrays["weight_scale"].astype(np.float64))
        real = site.sums * (scale(bound.input).max() * weight_scale)
    elif isinstance(bound, AveragePool):
        zero = zero_point(bound.input)
        sums = _pooled(site, np.add, zero) - zero * math.prod(node.attrs["kernel"])
        real = sums / _over_plane(bound, np.maximum(node.arrays["divisor"], 1)) * scale(bound.input)
    elif isinstance(bound, Reduce) and node.attrs["kind"] == "mean":
        mean = centered(site.operands[0], bound.input).mean(axis=bound.axes)
        real = bound.shaped(mean) * scale(bound.input)
    elif node.op in ("add", "sub"):
        terms = zip(bound.centered(*site.operands), bound.inputs, strict=True)
        real = bound.combine(*(term * scale(tensor) for term, tensor in terms))
    else:
        return site.run(ops.with_rounding(node, site.graph, rule))
    return np.asarray(bound.to_codes(ROUND_ONCE[rule](real / scale(bound.output)).astype(np.int64)))


def _float_roundings(bound: Operator, graph: Graph) -> _Found:
    """A layer rescaled by `roundf`, a cast or a fused multiply, with the zero point added before or after."""

    def kernel(site: Site, factor: Array, rule: str, early: bool, product_type: type) -> Array:
        zero = zero_point(bound.output) if early else 0
        real = site.sums.astype(product_type) * factor.astype(product_type) + product_type(zero)
        return np.asarray(site.operator.to_codes(ROUND_ONCE[rule](real).astype(np.int64) - zero))

    if not isinstance(bound, Layer):
        return
    nodes = {"": bound.node, ", from float32 scales": ops.with_rounding(bound.node, graph, "float32")}
    for source, node in nodes.items():
        factor = np.ldexp(node.arrays["multiplier"].astype(np.float64), node.arrays["shift"] - 31)
        for rule, early in itertools.product(ROUND_ONCE, (False, True)):
            cause = causes.ROUNDING[rule]
            detail = f"{'with' if early else 'before'} the zero point{source}"
            if rule.startswith("single"):
                variant = Variant(Cause.FLOAT32, f"{cause} {detail}", unusual=True)
            else:
                variant = Variant(cause, f"in float32, {detail}", unusual=True)
            yield variant, partial(kernel, factor=factor, rule=rule, early=early, product_type=np.float32)
        fused = partial(kernel, factor=factor.astype(np.float32), rule="single_even", early=False)
        variant = Variant(Cause.FLOAT32, f"with a fused multiply{source}", unusual=True)
        yield variant, partial(fused, product_type=np.float64)


def _sum_rounded(site: Site, rule: str) -> Array:
    bound, arrays = site.operator, site.node.arrays
    terms = zip(("_a", "_b"), bound.centered(*site.operands), strict=True)
    total = bound.combine(*(bound.rescaler(each)(term << bound.attrs["left_shift"]) for each, term in terms))
    return np.asarray(bound.to_codes(numerics.rescale(total, arrays["multiplier"], arrays["shift"], rule)))


def _pooled(site: Site, merge: np.ufunc, fill: int) -> Array:
    """Each window's sum or maximum of codes, with `fill` outside the input."""
    geometry = site.operator.geometry
    padded = geometry.padded(geometry.images(site.operands[0]), np.int64, fill)
    return np.asarray(geometry.restored(site.operator.pooled(merge, padded)))


def _clamped(site: Site, codes: Array) -> Array:
    return np.asarray(codes.clip(*site.node.attrs["clamp"]), site.operator.output.dtype)


def _over_plane(bound: AveragePool, divisor: Array) -> Array:
    """`[rows, columns]` of divisors, shaped to broadcast against the output."""
    plane = divisor if len(bound.output.shape) == 4 else divisor.ravel()
    return plane[..., None] if bound.geometry.channels_last else plane


def _divided(site: Site, rule: str = "single_away", divisor: Array | None = None, fill: int = 0) -> Array:
    divisor = site.node.arrays["divisor"] if divisor is None else divisor
    return _clamped(site, ROUND_ONCE[rule](_pooled(site, np.add, fill) / _over_plane(site.operator, divisor)))


def _padding(bound: Operator, graph: Graph) -> _Found:
    def average(site: Site) -> Array:
        cells = math.prod(site.node.attrs["kernel"])
        return np.asarray(site.operator.finish(_pooled(site, np.add, 0) - zero_point(bound.input) * cells))

    variant = Variant(Cause.ZERO_PADDING)
    if isinstance(bound, Conv | ConvTranspose) and zero_point(bound.input):
        yield variant, lambda site: site.finish(site.products(0) - site.zero_terms + site.bias)
    elif isinstance(bound, AveragePool) and bound.attrs["method"] == "rescale":
        yield variant, average
    elif isinstance(bound, MaxPool):
        yield variant, lambda site: _clamped(site, _pooled(site, np.maximum, 0))
    elif bound.node.op == "take":
        yield variant, _changed(bound, {"fill": 0})


def _omissions(bound: Operator, graph: Graph) -> _Found:
    node = bound.node
    if clamp := node.attrs.get("clamp"):
        limits, unlimited = np.iinfo(bound.output.dtype), 1 << 62
        clamps = {
            "of the fused activation": [limits.min, limits.max],
            "of the fused activation's upper limit": [clamp[0], limits.max],
            "of the fused activation's lower limit": [limits.min, clamp[1]],
        }
        if isinstance(bound, Rescaling):
            clamps["to the type, so codes wrap"] = [-unlimited, unlimited]
            clamps["to the type's largest code, so codes wrap"] = [clamp[0], unlimited]
            clamps["to the type's least code, so codes wrap"] = [-unlimited, clamp[1]]
        for detail, other in clamps.items():
            if list(clamp) != other:
                yield Variant(Cause.MISSING_CLAMP, detail), _changed(bound, {"clamp": other})
    if isinstance(bound, Layer):
        yield Variant(Cause.MISSING_BIAS), lambda site: site.finish(site.sums - site.bias)
    elif "bias" in node.arrays:
        yield Variant(Cause.MISSING_BIAS), _changed(bound, bias=np.zeros_like(node.arrays["bias"]))


def _scales(bound: Operator, graph: Graph) -> _Found:
    node, shape = bound.node, bound.output.shape
    if not isinstance(bound, Rescaling) or "shift" not in node.arrays:
        return
    if node.op in ("concat", "average_pool"):  # Their several factors are not those of channels.
        return
    multiplier, shift = (
        each.ravel() for each in np.broadcast_arrays(node.arrays["multiplier"], node.arrays["shift"])
    )
    factors, count = np.ldexp(multiplier.astype(np.float64), shift - 31), len(multiplier)
    if np.all(factors == factors[0]):
        return

    def read_at(index: Callable[[], Any]) -> NodeKernel:
        return lambda site: _changed(bound, multiplier=multiplier[index()], shift=shift[index()])(site)

    chosen = {"first": 0, "largest": factors.argmax(), "smallest": factors.argmin(), "last": -1}
    for word, channel in chosen.items():
        yield Variant(Cause.PER_TENSOR, f"the {word} scale"), read_at(partial(int, channel))
    yield Variant(Cause.PER_TENSOR, "the mean scale"), _changed(bound, None, **bound.pair(factors.mean()))

    for axis, along in enumerate(np.indices(shape, sparse=True)):
        if shape[axis] > 1:
            yield Variant(Cause.WRONG_AXIS, f"along axis {axis}"), read_at(partial(np.mod, along, count))
            repeated = Variant(Cause.WRONG_AXIS, f"along axis {axis}, the last repeated")
            yield repeated, read_at(partial(np.minimum, along, count - 1))
    if (size := bound.output.size) > count:
        for word, run in (("first", size // count), ("last", 1)):
            index = partial(lambda run: np.arange(size).reshape(shape) // run % count, run)
            yield Variant(Cause.WRONG_AXIS, f"as if channels came {word}"), read_at(index)
    if isinstance(bound, Layer) and node.arrays["weights"].shape[-1] == count:
        yield (
            Variant(Cause.WRONG_AXIS, "along the input channels"),
            partial(_by_input_channel, factors=factors),
        )


def _by_input_channel(site: Site, factors: Array) -> Array:
    layer = site.operator
    weights = layer.arranged(site.node.arrays["weights"] * factors)
    sums = layer.restored(layer.sums(site.operands[0], zero_point(layer.input), weights))
    return np.asarray(layer.to_codes(np.rint(sums + site.bias * site.per_channel(factors)).astype(np.int64)))


def _divisors(bound: Operator, graph: Graph) -> _Found:
    if isinstance(bound, Reduce) and bound.attrs["kind"] == "mean":
        for word, count in _counts(bound.input.size // bound.output.size).items():
            yield Variant(Cause.POOL_DIVISOR, word), _divided_by(bound, count)
    if not isinstance(bound, AveragePool):
        return
    geometry = bound.geometry
    area, pads = math.prod(geometry.kernel), bound.attrs.get("pads", (0, 0, 0, 0))
    inside = np.ones(geometry.images(np.empty((1, *bound.input.shape), bool)).shape[1:3], np.int64)
    padded = np.pad(inside, [(0, max(pads[2], 0)), (0, max(pads[3], 0))], constant_values=1)

    def covered(cells: Array, start: int) -> Array:
        plane = geometry.padded(cells[None, :, :, None], np.int64)
        plane[:, : max(geometry.top, 0), : geometry.left + cells.shape[1]] = start
        plane[:, : geometry.top + cells.shape[0], : max(geometry.left, 0)] = start
        return np.asarray(np.maximum(geometry.windows(plane).sum(axis=(0, 3, 4, 5)), 1))

    whole = np.full((geometry.rows, geometry.columns), area)
    divisors = {"padding left out": covered(inside, 0), "padding counted": covered(padded, 1)}
    divisors |= {"the whole window counted": whole} | _counts(bound.arrays["divisor"])
    for word, divisor in divisors.items():
        if np.array_equal(divisor, bound.arrays["divisor"]):
            continue
        variant = Variant(Cause.POOL_DIVISOR, word)
        if bound.attrs["method"] == "rescale":
            yield variant, _divided_by(bound, _over_plane(bound, divisor))
        else:
            yield variant, partial(_divided, divisor=divisor)
            kernel = partial(_divided, divisor=divisor, fill=zero_point(bound.input))
            yield variant._replace(detail=f"{word}, as real zeros"), kernel


def _counts(count: Any) -> dict[str, Array]:
    """Miscounts of a window, and the shifts that stand in for a division."""
    power = np.log2(count)
    return {
        "one too many": np.asarray(count + 1),
        "one too few": np.maximum(count - 1, 1),
        "the next power of two": 2 ** np.ceil(power).astype(np.int64),
        "the power of two below": 2 ** np.floor(power).astype(np.int64),
    }


def _concat(bound: Operator, graph: Graph) -> _Found:
    def copied(site: Site, which: Sequence[int]) -> Array:
        axis = 1 + bound.attrs["axis"] % len(bound.output.shape)
        result = site.outputs[0].copy()
        parts = np.split(result, np.cumsum([each.shape[axis] for each in site.operands]), axis)
        for index in which:
            parts[index][...] = site.operands[index]
        return result

    if bound.node.op != "concat":
        return
    everything = range(len(bound.inputs))
    yield Variant(Cause.CONCAT_COPY, "bytes copied"), partial(copied, which=everything)
    for index in everything:
        yield Variant(Cause.CONCAT_COPY, f"input {index} copied"), partial(copied, which=[index])
    unscaled, shift = numerics.split_factor(np.ones(len(everything)))
    yield Variant(Cause.CONCAT_COPY, "zero points only"), _changed(bound, multiplier=unscaled, shift=shift)
    first = {key: bound.arrays[key][[0] * len(everything)] for key in ("multiplier", "shift")}
    yield Variant(Cause.CONCAT_COPY, "the first input's scale for all"), _changed(bound, None, **first)


def _attributes(bound: Operator, graph: Graph) -> _Found:
    def misread(site: Site, each: attributes.Misreading) -> Array:
        return ops.run_integer(each.node, graph, [each.spread(site.operands[0]), *site.operands[1:]])[0]

    for each in attributes.misreadings(bound, graph):
        yield Variant(Cause.ATTRIBUTE, each.words), partial(misread, each=each)
    if isinstance(bound, Conv | Dense) and zero_point(bound.input):
        slips: dict[str, NodeKernel] = {
            "is not subtracted": lambda site: site.finish(site.products(0) + site.bias),
            "is added, not subtracted": lambda site: site.finish(site.sums + 2 * site.zero_terms),
        }
        for words, kernel in slips.items():
            yield Variant(Cause.ATTRIBUTE, f"input zero point {words}"), kernel


def _shifts(bound: Operator, graph: Graph) -> _Found:
    if ops.rounding_key(bound.node, graph) is not None:
        for bits in _SHIFTS:
            shift = np.clip(bound.arrays["shift"] + bits, -31, 30)
            yield Variant(Cause.POWER_OF_TWO, f"times 2^{bits}"), _changed(bound, shift=shift)


def _product_pairs(bound: Operator, graph: Graph) -> _Found:
    def saturated(site: Site, offset: int, order: Array) -> Array:
        lost = saturating_pairs.loss(site.operator, site.operands[0], offset, order)
        return site.finish(site.sums + lost) if lost.any() else site.outputs[0]

    if isinstance(bound, Conv | Dense):
        lowest = int(np.iinfo(bound.input.dtype).min)
        offsets = {"unsigned codes": lowest, "centred codes": zero_point(bound.input), "stored codes": 0}
        for operands, offset in offsets.items():
            for word, order in saturating_pairs.orders(bound).items():
                variant = Variant(Cause.PAIR_SATURATION, f"{operands}, {word}")
                yield variant, partial(saturated, offset=offset, order=order)


def _accumulators(bound: Operator, graph: Graph) -> _Found:
    def narrowed(site: Site, bits: int, overflow: str, part: NodeKernel | None = None) -> Array:
        """`part` gives what passes through the accumulator, where the rest is added afterwards."""
        if not part and site.peak >> (min(bits, bound.attrs["accumulator_bits"]) - 1) == 0:
            return site.outputs[0]
        sums = part(site) if part else site.sums
        return np.asarray(site.operator.finish(held(sums, bits, overflow) + (site.sums - sums)))

    parts: dict[str, NodeKernel] = {"before the bias": lambda site: site.sums - site.bias}
    if isinstance(bound, Layer) and zero_point(bound.input):
        parts["before the bias and the zero point"] = lambda site: site.sums - site.bias + site.zero_terms

    if not isinstance(bound, Layer | MatMul):
        return
    for bits in _ACCUMULATOR_BITS:
        for overflow, cause in _OVERFLOWS.items():
            kernel = partial(narrowed, bits=bits, overflow=overflow)
            yield Variant(cause, f"{bits} bits", (("accumulator_bits", bits), ("overflow", overflow))), kernel
            if bits % 8 == 0:
                for words, part in parts.items():
                    yield Variant(cause, f"{bits} bits, {words}"), partial(kernel, part=part)
