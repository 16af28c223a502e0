"""State that the stage carries where it should not, or drops where it should carry it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from regression.core.result import Array
from regression.core.trace import Trace, same, take
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation
from regression.diagnose.explainers.replay import ModelReplay
from regression.diagnose.location import Inquiry
from regression.graph.ops.host import is_stateful


class StateMistake(NamedTuple):
    """`lost` is the one state input that is not fed back, where the others are."""

    cause: Cause
    words: str
    predict: Callable[[], Array | None]
    lost: str | None = None


def mishandled_state(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    model, evidence, graph = inquiry.model, inquiry.evidence, inquiry.graph
    holders = [node for node in graph.nodes if is_stateful(node)] if graph else []
    if not (holders or model.state) or evidence.blames_the_reference:
        return
    earliest = inquiry.trace if evidence.failed.start else evidence.failed
    seen = earliest.part(earliest.samples[: evidence.replay_count])
    found = _search(inquiry, seen)
    if not found:
        more = evidence.outputs_on_many_samples(inquiry.trace)
        found = _search(inquiry, more) if len(more.samples) > len(seen.samples) else None
    if found:
        found = replace(found, covers=tuple(each.tensor.name for each in inquiry.divergences))
        if holders:
            yield divergences[0], replace(found, node=holders[0], input=None)
        else:
            yield divergences[0], replace(found, input=found.input or next(iter(model.state)))


def _search(inquiry: Inquiry, seen: Trace) -> Explanation | None:
    replay = ModelReplay(inquiry, inquiry.model.outputs.names, seen)
    return _first_proven(replay, _within_a_run(replay)) or _between_runs(replay)


def _first_proven(replay: ModelReplay, mistakes: Iterable[StateMistake]) -> Explanation | None:
    for mistake, agreement in replay.compare(mistakes, lambda mistake: mistake.predict()).items():
        if agreement.is_proof:
            return Explanation.of(mistake.cause, mistake.words, str(agreement), input=mistake.lost)
    return None


def _within_a_run(replay: ModelReplay) -> Iterator[StateMistake]:
    model, forgets = replay.model, "each step starts from the initial state"
    if replay.inquiry.isolation is None:
        if model.streaming:
            yield StateMistake(Cause.STATE_NOT_KEPT, forgets, partial(_step_by_step, replay))
        return
    with_state = partial(replay.run_graph, model.graph, replay.seen.inputs)
    if model.streaming:
        yield StateMistake(Cause.STATE_NOT_KEPT, forgets, partial(with_state, {}, streaming=False))
    else:
        words = "each sample starts from the state that the one before left"
        yield StateMistake(Cause.STATE_NOT_RESET, words, partial(with_state, {}, streaming=True))
    for lost in model.state if len(model.state) > 1 else ():
        kept = {name: source for name, source in model.state.items() if name != lost}
        predict = partial(with_state, kept, streaming=True)
        yield StateMistake(Cause.STATE_NOT_KEPT, f"{lost!r} is not fed back", predict, lost)


def _step_by_step(replay: ModelReplay) -> Array | None:
    steps = [replay.run(take(replay.seen.inputs, range(n, n + 1))) for n in range(len(replay.seen.samples))]
    results = [step for step in steps if step is not None]
    return np.concatenate(results) if len(results) == len(steps) else None


def _between_runs(replay: ModelReplay) -> Explanation | None:
    """A device that is never reset holds unknown state, which fades as it runs the samples three times."""
    if replay.inquiry.isolation is None or replay.expected is None or replay.actual is None:
        return None
    if same(replay.expected[0], replay.actual[0]):
        return None
    inputs = replay.seen.inputs
    *_, third_run = [replay.on_other_samples(inputs) for _ in range(3)]

    def last_of_three() -> Array | None:
        thrice = {name: np.concatenate([values] * 3) for name, values in inputs.items()}
        results = replay.run_graph(replay.model.graph, thrice, replay.model.state, streaming=True)
        return None if results is None else results[2 * len(results) // 3 :]

    words = "each run starts from the state that the one before left"
    mistake = StateMistake(Cause.STATE_NOT_RESET, words, last_of_three)
    return _first_proven(third_run, [mistake]) if third_run else None
