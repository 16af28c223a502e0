"""An input that reaches the model otherwise than it should. `feeds` lists the ways."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from regression.core.result import Array, Tensors
from regression.core.trace import same, take
from regression.diagnose import causes
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation, WrongTensor
from regression.diagnose.evidence import SECOND
from regression.diagnose.explainers import feeds
from regression.diagnose.explainers.feeds import WrongFeed
from regression.diagnose.explainers.replay import MARGIN, Agreement, ModelReplay, replay_each, rivals
from regression.diagnose.explainers.variants import ROUND_ONCE
from regression.diagnose.location import Inquiry
from regression.graph import Graph
from regression.graph.traits import Trait, has

# Every feed gets a glance on this many samples, or steps of a sequence. The finalists get all of them.
_GLANCE, _STEPS_IN_A_GLANCE, _MOST_FINALISTS = 2, 4, 16
_ELEMENTS_IN_A_RUN = 1 << 19
_STALE_HALVINGS, _LEAST_DISTINCT = 9, 3
_WORK = 30 * SECOND
# Gains, and offsets in deviations of the samples, from the best of which a fit starts.
_FIT_STARTS = list(itertools.product((1, 0.5, 2, 0.25, 4), (0, -1.5, 1.5)))
_FIT_ROUNDS, _FIT_REACH = 8, 0.05
# Two free numbers fit more easily than a known mistake does, so they must leave less of the error.
_LESS_WHEN_FITTED = 100


def rounding_of_an_input(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    """The stage quantised it under another rule."""
    for divergence in (each for each in divergences if each.is_input):
        tensor, samples = divergence.tensor, inquiry.trace.inputs[divergence.tensor.name]
        if samples.dtype.kind != "f" or not tensor.quantization or tensor.expected.dtype.kind == "f":
            continue
        scale, zero_point = tensor.quantization.aligned(samples.shape[1:])
        steps, limits = samples.astype(np.float32) / scale.astype(np.float32), np.iinfo(tensor.expected.dtype)
        fitting = tuple(
            causes.ROUNDING[rule]
            for rule, rounded in ROUND_ONCE.items()
            if same((rounded(steps) + zero_point).clip(limits.min, limits.max), tensor.actual)
        )
        yield divergence, Explanation(fitting)


def feed_of_a_shown_input(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    for divergence in (each for each in divergences if each.is_input):
        replay = ModelReplay(inquiry, inquiry.model.outputs.names, inquiry.trace)
        if found := _FeedSearch(replay, divergence.tensor.name).explain_shown(divergence.tensor):
            yield divergence, found


def feed_of_an_unseen_input(
    inquiry: Inquiry,
    divergences: Sequence[Divergence],
    names: Collection[str] | None = None,
    in_any_node: bool = False,
) -> Explained:
    """For the first wrong tensor that was made from an input, among `names`, that the stage does not show.

    With `in_any_node`, other nodes are wrong too when they are fed, so no one layer is to blame.
    """
    model, readers = inquiry.model, [each for each in divergences if each.suspects.unseen]
    # Rounding alone moves a first layer by one step, and no wrong feed is so gentle.
    if not readers or (readers[0].tensor.quantization and np.abs(readers[0].tensor.errors).max() <= 1):
        return
    for name in readers[0].suspects.unseen:
        if name in model.state or (names is not None and name not in names):
            continue
        wrong = tuple(each.tensor.name for each in readers if name in each.suspects.unseen)
        seen = inquiry.trace
        if set(wrong) <= set(model.outputs.names):
            seen = inquiry.evidence.outputs_on_many_samples(seen)
        found = _FeedSearch(ModelReplay(inquiry, wrong, seen), name).explain_unseen(in_any_node)
        if found and found.causes:
            yield readers[0], Explanation(found.causes, found.notes, input=name, covers=wrong)
            return
        if found:
            yield readers[0], found


class _FeedSearch:
    """Looks for a wrong feed of the input `name` that makes the reference give what the stage gave."""

    def __init__(self, replay: ModelReplay, name: str) -> None:
        self._replay, self._name, self._inputs = replay, name, replay.seen.inputs
        self._parameters = replay.model.quantization.get(name)
        self._axis = _channel_axis(replay.inquiry.graph, name)
        self._samples = self._real(self._inputs)
        self._samples_left = _WORK // max(replay.sample_cost, 1)

    def _real(self, inputs: Tensors) -> Array:
        values = inputs[self._name]
        is_codes = values.dtype.kind != "f"
        return self._parameters.dequantize(values) if self._parameters and is_codes else values

    def _with(self, inputs: Tensors, real: Array) -> dict[str, Array]:
        dtype = inputs[self._name].dtype
        values = self._parameters.quantize(real) if self._parameters and dtype.kind != "f" else real
        return {**inputs, self._name: np.ascontiguousarray(values, dtype)}

    def _fed(self, inputs: Tensors, feed: WrongFeed) -> dict[str, Array]:
        return self._with(inputs, feed.apply(self._real(inputs)))

    def _stored(self, inputs: Tensors) -> Array:
        return self._parameters.quantize(self._real(inputs)) if self._parameters else inputs[self._name]

    def _flattens(self, feed: WrongFeed, inputs: Tensors) -> bool:
        return np.unique(self._stored(self._fed(inputs, feed))).size == 1

    def _feeds(self) -> Iterator[WrongFeed]:
        """Those that change the samples, without any that only repeats an earlier one."""
        tried = {hash(self._stored(self._inputs).tobytes())}
        for feed in feeds.feeds(self._samples, self._parameters, self._axis):
            key = hash(self._stored(self._fed(self._inputs, feed)).tobytes())
            if key not in tried:
                tried.add(key)
                yield feed

    def _compare(self, candidates: Iterable[WrongFeed]) -> dict[WrongFeed, Agreement]:
        return self._replay.compare(candidates, lambda feed: self._replay.run(self._fed(self._inputs, feed)))

    def _compare_values(self, real: Array) -> Agreement | None:
        """With these values in place of the samples."""
        return next(iter(self._compare([WrongFeed(Cause.UNKNOWN, "", lambda _: real)]).values()), None)

    def _run_if_affordable(self, inputs: Tensors) -> Array | None:
        if self._samples_left <= 0:
            return None
        self._samples_left -= len(inputs[self._name])
        return self._replay.run(inputs)

    def explain_unseen(self, in_any_node: bool) -> Explanation | None:
        found = self._compare(self._finalists())
        named = self._named(found, in_any_node)
        return named if named and named.causes else self._absent(found) or named

    def _exact_blanks(self) -> Iterator[tuple[str, Agreement]]:
        for text, blank in feeds.blanks(self._parameters).items():
            if (fit := self._compare_values(np.full_like(self._samples, blank))) and fit.is_exact:
                yield text, fit

    def _absent(self, found: dict[WrongFeed, Agreement]) -> Explanation | None:
        """The stage gives one result for all samples, and that is the result of a blank input."""
        for text, fit in self._exact_blanks():
            # An output buffer that nothing wrote is blank too, and says nothing of the input.
            if fit.is_flat and np.unique(fit.actual).size >= _LEAST_DISTINCT:
                named = [Cause.INPUT_ABSENT]
                notes = [f"the outputs are those of an input of {text}", str(fit)]
                # Only a stage that can run again shows whether a scaling flattened the input.
                flattening = [feed for feed, other in found.items() if other.is_exact]
                if flattening and self._replay.inquiry.evidence.stage.is_recording:
                    named.append(flattening[0].cause)
                    notes.append(f"it would be the same if {flattening[0].detail}")
                return Explanation(tuple(named), tuple(notes))
        return None

    def _partly_stale(self) -> dict[WrongFeed, Agreement]:
        """The further its length is from the true one, the worse it fits. So the search closes in on that."""
        few, actual = take(self._inputs, range(_STEPS_IN_A_GLANCE)), self._replay.actual
        size = few[self._name][0].size
        if actual is None or len(actual) < 2 or size < 2:
            return {}

        @functools.cache
        def miss(at_end: bool, count: int) -> float:
            rows = self._run_if_affordable(self._fed(few, feeds.stale(count, at_end=at_end)))
            return np.inf if rows is None else float(np.square(rows - actual[: len(rows)])[1:].sum())

        lengths = {max(1, size >> power) for power in range(1, _STALE_HALVINGS)} | {3 * size // 4}
        at_end, count = min(itertools.product((True, False), sorted(lengths)), key=lambda pair: miss(*pair))
        if not miss(at_end, count) < miss(True, 0):
            return {}
        step = 1 << (count.bit_length() - 1)
        while step and miss(at_end, count):
            near = (count, count // step * step, count - step, count + step)
            count = min((one for one in near if 0 < one < size), key=functools.partial(miss, at_end))
            step //= 2
        firsts = [None, *feeds.blanks(self._parameters).values()]
        return self._compare(feeds.stale(count, at_end=at_end, first=first) for first in firsts)

    def _named(self, found: dict[WrongFeed, Agreement], in_any_node: bool) -> Explanation | None:
        for search in (self._partly_stale, functools.partial(self._fitted, in_any_node)):
            if not _fitting(found, in_any_node):
                found = search()
        if not (fitting := _fitting(found, in_any_node)):
            return None
        best = min(fitting, key=lambda feed: found[feed].residual)
        agreement = found[best]
        close, is_proof = rivals(found, agreement), self._is_proof(agreement)
        if not is_proof or len(close) > 1:
            for feed in close[:3]:
                if proof := self._proof_by_undoing(feed, found[feed]):
                    best, agreement, close, is_proof = feed, proof, [feed], True
                    break
        if not is_proof:
            suspicion = f"a wrong feed of {self._name!r} would give this ({best.detail})"
            return Explanation(notes=(f"{suspicion}, but the values say too little to name it",))
        named = tuple(dict.fromkeys(feed.cause for feed in close))
        if agreement.is_exact:
            return Explanation(named, (", or ".join(feed.detail for feed in close[:3]), str(agreement)))
        return Explanation(named, (best.detail, str(agreement))) if len(named) == 1 else None

    def _finalists(self) -> list[WrongFeed]:
        """Each feed on the most wrong samples. Unless those are a sequence, many feeds share one run."""
        expected, actual = self._replay.expected, self._replay.actual
        if expected is None or actual is None or expected.shape != actual.shape:
            return []
        if self._replay.model.streaming:
            chosen, size = np.arange(min(_STEPS_IN_A_GLANCE, len(actual))), 1
        else:
            chosen = np.argsort(-np.abs(actual - expected).sum(axis=1))[:_GLANCE]
            size = max(_ELEMENTS_IN_A_RUN // (_GLANCE * self._inputs[self._name][chosen].size), 1)
        few = {name: values[chosen] for name, values in self._inputs.items()}
        candidates, results = list(self._feeds()), dict[WrongFeed, Array]()
        for start in range(0, len(candidates), size):
            fed = {feed: self._fed(few, feed) for feed in candidates[start : start + size]}
            joined = {name: np.concatenate([inputs[name] for inputs in fed.values()]) for name in few}
            if (rows := self._run_if_affordable(joined)) is not None:
                results.update(zip(fed, np.array_split(rows, len(fed)), strict=True))
        glances = dict(replay_each(results, results.get, expected[chosen], actual[chosen]))
        promising = [feed for feed, glance in glances.items() if glance.is_promising]
        return sorted(promising, key=lambda feed: glances[feed].residual)[:_MOST_FINALISTS]

    def _fitted(self, in_any_node: bool) -> dict[WrongFeed, Agreement]:
        """The gain and offset that fit best, in the fewest digits, if they leave next to nothing."""
        real = self._samples
        if real.dtype.kind != "f" or _is_normalised_inside(self._replay.inquiry.graph, self._name):
            return {}
        span = float(np.ptp(real))
        if not 0 < span < np.inf or not (line := self._gain_and_offset(float(real.std()))):
            return {}
        gain, offset = line
        gain_digits, offset_digits = (-math.floor(math.log10(size)) for size in (gain, gain * span / 2))
        rounded = [
            feeds.affine(round(gain, gain_digits + more), round(offset, offset_digits + more), span)
            for more in range(4)
        ]
        # Unless the input is rounded, a gain on it equals one on the first weights, bit for bit.
        if any(feed.subtle for feed in rounded) and not (self._parameters or in_any_node):
            return {}
        good = {
            feed: fit
            for feed, fit in self._compare(rounded).items()
            if not fit.is_flat
            and fit.residual * _LESS_WHEN_FITTED < fit.error
            and fit.beats_a_rescaled_result
        }
        least = min((fit.residual for fit in good.values()), default=0)
        return next(({feed: fit} for feed, fit in good.items() if fit.residual <= 1.5 * least), {})

    def _gain_and_offset(self, spread: float) -> tuple[float, float] | None:
        """By Gauss-Newton, with differences long enough to see past the rounding."""
        if self._replay.actual is None:
            return None
        few, actual = take(self._inputs, range(_STEPS_IN_A_GLANCE)), self._replay.actual[:_STEPS_IN_A_GLANCE]
        real = self._real(few)

        def misses(point: Array) -> Array:
            gain, offset = point
            rows = (
                self._run_if_affordable(self._with(few, real * gain + offset * spread)) if gain > 0 else None
            )
            return np.full(actual.size, np.inf) if rows is None else (rows - actual).ravel()

        def best(points: Iterable[Array]) -> tuple[Array, Array]:
            return min(((point, misses(point)) for point in points), key=lambda pair: pair[1] @ pair[1])

        point, left = best(np.array(_FIT_STARTS))
        for _ in range(_FIT_ROUNDS):
            reach = _FIT_REACH * point[0]
            slopes = np.stack([misses(point + d) - misses(point - d) for d in reach * np.eye(2)], axis=1)
            if not np.isfinite(slopes).all() or not np.isfinite(left).all():
                return None
            step = np.linalg.lstsq(slopes / (2 * reach), -left, rcond=None)[0]
            moved, after = best([point + step, point + step / 2])
            improvement = (left @ left) / (after @ after or 1e-300)
            if improvement > 1:
                point, left = moved, after
            if improvement < 1.1:
                break
        return float(point[0]), float(point[1]) * spread

    def _is_proof(self, agreement: Agreement) -> bool:
        """One result for all samples proves no feed if an input that never arrives gives that result too."""
        return agreement.is_proof and not (agreement.is_flat and any(self._exact_blanks()))

    def _proof_by_undoing(self, feed: WrongFeed, before: Agreement) -> Agreement | None:
        """Run the stage on samples that this mistake would put right. Flat results then vary again."""
        if feed.undo is None:
            return None
        few = take(self._inputs, range(2 * _STEPS_IN_A_GLANCE))
        undone = self._with(few, feed.undo(self._real(few)))
        # Samples that are given as codes may have no room for that, and would arrive blank again.
        if self._flattens(feed, undone):
            return None
        replay = self._replay.on_other_samples(undone)
        after = _FeedSearch(replay, self._name)._compare([feed]).get(feed) if replay else None
        if after is None or after.is_flat:
            return None
        joined = before.joined(after)
        return joined if joined.is_proof else None

    def explain_shown(self, tensor: WrongTensor) -> Explanation | None:
        if tensor.aligned is None:
            return None
        shown = tensor.aligned
        effect = self._compare_values(tensor.as_values(shown).real())
        if effect and effect.residual > effect.error / MARGIN:  # Only the dump is wrong, and not the feed.
            return None
        is_blank = same(shown, np.full_like(shown, shown.flat[0]))
        feed = self._flattening_feed(effect) if is_blank else self._nearest_feed(tensor, shown)
        if feed:
            return Explanation.of(feed.cause, feed.detail)
        if is_blank and not same(tensor.expected, np.full_like(tensor.expected, tensor.expected.flat[0])):
            return Explanation.of(Cause.INPUT_ABSENT, f"every value of it is {shown.flat[0]}")
        late = tensor.wrong[1:]
        if np.count_nonzero(late) >= _LEAST_DISTINCT**2 and same(shown[1:][late], tensor.expected[:-1][late]):
            return Explanation.of(Cause.INPUT_STALE, "each wrong value is the previous sample's")
        words = feeds.fitted(tensor.expected, shown, self._axis)
        return Explanation.of(Cause.INPUT_SCALED, words) if words else None

    def _nearest_feed(self, tensor: WrongTensor, shown: Array) -> WrongFeed | None:
        def stored(feed: WrongFeed) -> Array:
            return self._stored(self._fed(self._inputs, feed))

        def is_near(fit: Agreement) -> bool:
            if self._parameters is None:
                return fit.largest_miss <= 1e-5 * float(np.abs(shown).max())
            # An input is quantised once, so two ways to normalise it differ by one step, and seldom.
            missed = int(np.count_nonzero(fit.predicted != shown))
            return fit.largest_miss <= 1 and 20 * missed < int(tensor.wrong.sum())

        fits = replay_each(self._feeds(), stored, tensor.expected, shown)
        residuals = {feed: fit.residual for feed, fit in fits if is_near(fit)}
        return min(residuals, key=residuals.__getitem__, default=None)

    def _flattening_feed(self, effect: Agreement | None) -> WrongFeed | None:
        """An input that never arrives is blank too, so a scaling that blanks it must be proven by undoing."""
        if effect is None:
            return None
        every = feeds.feeds(self._samples, self._parameters, self._axis)
        flattening = [feed for feed in every if feed.undo and self._flattens(feed, self._inputs)]
        return next((feed for feed in flattening[:3] if self._proof_by_undoing(feed, effect)), None)


def _fitting(found: dict[WrongFeed, Agreement], in_any_node: bool) -> list[WrongFeed]:
    """The exact ones, or else the close ones that no fault in a layer could be mistaken for."""
    return [feed for feed, fit in found.items() if fit.is_exact] or [
        feed
        for feed, fit in found.items()
        if fit.is_close and (not feed.subtle or (in_any_node and fit.beats_a_rescaled_result))
    ]


def _is_normalised_inside(graph: Graph | None, name: str) -> bool:
    """Whether the model itself first scales or shifts the input, so that a wrong line may be that node's."""
    plain = {name}
    for node in (each for each in graph.nodes if plain.intersection(each.inputs)) if graph else ():
        if node.op in ("affine", "add", "sub", "mul"):
            return True
        if has(node.op, Trait.MOVES) or node.on_host or node.op == "requantize":
            plain.update(node.outputs)
    return False


def _channel_axis(graph: Graph | None, name: str) -> int | None:
    """As the first layer with a notion of channels has it, if the input reaches that one in its own shape."""
    node = next((each for each in graph.nodes if "channels_last" in each.attrs), None) if graph else None
    if not (graph and node) or graph.tensors[node.inputs[0]].shape != graph.tensors[name].shape:
        return None
    return len(graph.tensors[name].shape) - 1 if node.attrs["channels_last"] else 1
