"""The first step: getting a stage to show its layers on the failing sample, and whether it repeats itself.

No limit in diagnosis reads a clock, so its answer is the same on a busy machine. Work is counted instead,
in the units of `spans.cost`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regression.core.feeding import to_real
from regression.core.result import Array, Origin, Result, Tensors
from regression.core.trace import Trace, count, take
from regression.diagnose import spans
from regression.diagnose.layers import file_graph
from regression.graph import Graph
from regression.model import Model, contract

SECOND = 1_000_000_000
"""The work that the reference does in about a second."""

_WINDOW, _WIDE_WINDOW, _MOST_SAMPLES = 4, 12, 32
_SPARE_WORK = 6 * SECOND
_MOST_INPUT_ELEMENTS = 1 << 19
# One further batch has at most this many samples, this much work for the reference, and this many elements.
_BATCH, _BATCH_WORK, _BATCH_ELEMENTS = 128, 300_000_000, 4_000_000
_BATCH_SIZES = (16, 64, _BATCH, _BATCH)

# How much more than the reference a stage is taken to cost: on the host, and on a board or its simulator.
_ON_THE_HOST, _ON_A_DEVICE = 10, 30
# For a compiled model, whose nodes cannot be read.
_COST_OF_AN_INPUT_VALUE = 1000
# To or from a real board, whose link may be a serial line at 115,200 baud.
_COST_OF_A_BYTE_SENT = SECOND // 11_520


class Mismatch(NamedTuple):
    """`stage` gave `actual` where `reference` gave `expected`.

    Both traces start at the same sample and hold `sample`, the first of the case's that fails.
    `inputs` are all the case's samples, of which diagnosis slices out the few that it runs again.
    """

    reference: str
    stage: str
    expected: Trace
    actual: Trace
    sample: int
    inputs: Tensors


class RerunError(Exception):
    """The stage gave no usable result this time."""


@dataclass(frozen=True, eq=False)
class Rerun:
    """A stage that diagnosis can run again. `origin` and `emulated` are as in its earlier result."""

    model: Model
    name: str
    origin: Origin
    emulated: bool | None = None

    @property
    def is_recording(self) -> bool:
        """A recording answers with its own samples, from the first on, whatever it is asked."""
        return self.origin.recording

    @property
    def backend(self) -> contract.Backend | None:
        """None where a hook answers."""
        return contract.backend(self.origin.backend) if self.origin.backend else None

    @cached_property
    def sample_cost(self) -> int:
        if graph := file_graph(self.model):
            cost = spans.graph_cost(graph)
        else:
            cost = _COST_OF_AN_INPUT_VALUE * self.input_size
        if self.name == "float":
            return cost
        on_the_host = self.name == "fixed" or (self.backend and self.backend.free_layers)
        return cost * (_ON_THE_HOST if on_the_host else _ON_A_DEVICE)

    @property
    def input_size(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.model.inputs)

    def affordable(self, work: int, *, dumps: bool = True) -> int:
        """How many samples of our choice it can run with this much work."""
        if self.is_recording:
            return 0
        cost = self.sample_cost
        if self.backend and self.backend.on_boards and not self.emulated:
            graph = file_graph(self.model) if dumps and self._shows_layers else None
            cost += _COST_OF_A_BYTE_SENT * (graph.elements if graph else self.input_size)
        return work // max(cost, 1)

    @property
    def _shows_layers(self) -> bool:
        built = self.model.workspace.built
        return built is None or self.name == "float" or self.name in built.dumps

    def run(self, inputs: Tensors, start: int = 0, dump_level: int = 2) -> Trace:
        try:
            result = self.model.run(self.name, inputs, dump_level if self._shows_layers else 0)
        except (Exception, SystemExit) as error:  # A user's hook may raise anything; the mismatch must stand.
            raise RerunError(f"{type(error).__name__}: {error}") from None
        answered = _samples_in(result, self.model)
        if answered not in (0, count(inputs), result.samples):
            raise RerunError(f"it gave {answered} samples for {count(inputs)}")
        # A stage may hand out the same buffers again, and the next run would overwrite this one.
        result.fixed = {name: values.copy() for name, values in result.fixed.items()}
        result.floats = {name: values.copy() for name, values in result.floats.items()}
        return _trimmed(Trace(inputs, result, start), self.model)

    def try_run(self, inputs: Tensors, start: int = 0, dump_level: int = 2) -> Trace | None:
        try:
            return self.run(inputs, start, dump_level)
        except RerunError:
            return None


def _trimmed(trace: Trace, model: Model) -> Trace:
    """Without the inputs that the stage gave no outputs for."""
    answered = _samples_in(trace.result, model) or len(trace.samples)
    return Trace(take(trace.inputs, range(answered)), trace.result, trace.start)


def _samples_in(result: Result, model: Model) -> int:
    tensors = result.floats | result.fixed
    return count({name: tensors[name] for name in model.outputs.names if name in tensors})


@dataclass(frozen=True, eq=False)
class Evidence:
    """What `stage` has shown, and the means to ask it for more.

    `failed` is the run that failed, and `wanted` the reference's. `traces` are the stage's runs around the
    failing sample, the most telling first, and `unstable` the tensors that differ between them.
    `inputs` are all the case's samples, which need not be in memory.
    """

    stage: Rerun
    reference: Rerun
    inputs: Tensors
    failed: Trace
    wanted: Trace
    traces: tuple[Trace, ...] = ()
    unstable: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()

    @property
    def blames_the_reference(self) -> bool:
        return self.stage is self.reference

    @property
    def _total(self) -> int:
        return max(map(len, self.inputs.values()))

    @property
    def replay_count(self) -> int:
        """How many samples to replay: enough for a small output to prove something, but few large ones."""
        return min(max(_MOST_INPUT_ELEMENTS // self.stage.input_size, _WINDOW), _MOST_SAMPLES, self._total)

    def widened(self, seen: Trace) -> Trace | None:
        """The same samples and some after them, if that is cheap and changes nothing that was seen."""
        if self.unstable or self.notes or self.blames_the_reference:
            return None
        elements = sum(values.size for values in (seen.result.floats | seen.result.fixed).values())
        size = min(
            _WIDE_WINDOW,
            self._total - seen.start,
            _BATCH_ELEMENTS * len(seen.samples) // max(elements, 1),
            self.stage.affordable(_SPARE_WORK),
        )
        if size <= len(seen.samples):
            return None
        wider = self.stage.try_run(take(self.inputs, range(seen.start, seen.start + size)), seen.start)
        return wider if wider and not wider.part(seen.samples).differences(seen) else None

    def outputs_on_many_samples(self, seen: Trace) -> Trace:
        """The stage on the case's first samples, or `seen` if the fault shows only on later ones."""
        if seen.start or self.blames_the_reference:
            return seen
        if self.failed.start == 0 and len(self.failed.samples) >= len(seen.samples):
            seen = self.failed
        size = min(self.replay_count, self.stage.affordable(2 * _SPARE_WORK, dumps=False))
        if size <= len(seen.samples):
            return seen.part(seen.samples[: self.replay_count])
        return self.stage.try_run(take(self.inputs, range(size)), dump_level=0) or seen

    def further(self, seen: Trace, probes: Sequence[tuple[str, Array]] = ()) -> Iterator[Trace]:
        """Runs on more samples, while work is left: `probes`, the case's own, then variations of those."""
        if self.stage.is_recording:
            return
        model, random = self.stage.model, np.random.default_rng(0)
        elements = model.graph.elements
        largest = max(min(_BATCH_WORK // spans.graph_cost(model.graph), _BATCH_ELEMENTS // elements), 2)
        left = max(self.stage.affordable(_SPARE_WORK), len(seen.samples))
        originals = take(
            self.inputs, range(min(2 * _BATCH, max(_BATCH_ELEMENTS // self.stage.input_size, 2)))
        )
        start = 0 if model.streaming else seen.samples.stop
        for wanted in _BATCH_SIZES:
            size = min(wanted, largest, left)
            if size == 0:
                return
            own = take(self.inputs, range(start, start + size))
            samples = {
                name: np.concatenate([own[name], _varied(originals[name], size - count(own), random)])
                for name in own
            }
            trace = self.stage.try_run(_with_probes(samples, probes, model.graph), start)
            if trace is None:
                return
            yield trace
            start, left, probes = start + size, left - size, ()


def gather(model: Model, mismatch: Mismatch) -> Evidence:
    """Run the stage twice with dumps. The run that failed is the last resort, if no later one fails alike."""
    failed, wanted = _trimmed(mismatch.actual, model), _trimmed(mismatch.expected, model)
    stage = Rerun(model, mismatch.stage, failed.result.origin, failed.result.emulated)
    reference = Rerun(model, mismatch.reference, wanted.result.origin, wanted.result.emulated)
    inputs, sample = mismatch.inputs, min(mismatch.sample, failed.samples[-1])
    known = Evidence(stage, reference, inputs, failed, wanted)
    if stage.is_recording:
        # It can only be read from its start, and all that comes before a late sample may not fit in memory.
        is_early = failed.start == 0 or sample < _MOST_SAMPLES
        recorded = stage.try_run(take(inputs, range(max(_MOST_SAMPLES, sample + 2)))) if is_early else None
        return replace(known, traces=(recorded or failed,))
    windows = _windows(stage, failed, sample)
    for window in windows:
        seen = failed.part(_overlap(window, failed))
        dumped = [failed] if has_layers(model, failed) and window == failed.samples else []
        try:
            while len(dumped) < 2:
                dumped.append(stage.run(take(inputs, window), window.start))
        except RerunError as error:
            return replace(
                known, traces=(*dumped, seen), notes=(f"{stage.name} could not run again: {error}",)
            )
        changed = seen.differences(dumped[0].part(seen.samples))
        if unstable := dumped[0].differences(dumped[1]):
            return replace(known, traces=(*dumped, seen), unstable=frozenset(unstable | changed))
        if not changed:
            return replace(known, traces=(dumped[0], seen))
    return _unrepeated(known, failed.part(_overlap(windows[0], failed)), dumped[0])


def has_layers(model: Model, trace: Trace) -> bool:
    return not set(trace.names) <= set(model.outputs.names)


def _windows(stage: Rerun, failed: Trace, sample: int) -> list[range]:
    """The sample with its neighbours, which a stale result needs. Then, if that is cheap, all that ran."""
    ran = failed.samples.stop
    start = 0 if sample < _WINDOW or stage.model.streaming else sample - 1
    around = range(start, min(ran, max(start + _WINDOW, sample + 2)))
    is_cheap = len(around) < ran <= min(_MOST_SAMPLES, stage.affordable(_SPARE_WORK))
    return [around, range(ran)] if is_cheap else [around]


def _overlap(window: range, failed: Trace) -> range:
    """A window may start before the batch that failed."""
    return range(max(window.start, failed.start), window.stop)


def _unrepeated(known: Evidence, seen: Trace, dumped: Trace) -> Evidence:
    """Runs with dumps agree with each other and not with the failure. Only the same call can tell why."""
    stage, failed = known.stage, known.failed
    lacks_state = stage.model.streaming and failed.start > 0
    if len(failed.samples) <= stage.affordable(_SPARE_WORK) and not lacks_state:
        again = stage.try_run(failed.inputs, failed.start, 2 if has_layers(stage.model, failed) else 0)
        if again and (unstable := failed.differences(again)):
            return replace(known, traces=(seen,), unstable=frozenset(unstable))
    note = (
        f"{stage.name} gives other results with dumps or on fewer samples, so only its failing run is used."
    )
    return replace(known, traces=(seen, dumped) if dumped.samples == seen.samples else (seen,), notes=(note,))


def _with_probes(samples: Tensors, probes: Sequence[tuple[str, Array]], graph: Graph) -> dict[str, Array]:
    """A probe gives codes for one input, and takes the others from the first sample."""
    longer = {name: np.concatenate([each, each[[0] * len(probes)]]) for name, each in samples.items()}
    for row, (name, codes) in enumerate(probes, count(samples)):
        is_real = longer[name].dtype.kind == "f"
        longer[name][row] = to_real(codes[None], graph.tensors[name])[0] if is_real else codes
    return longer


def _varied(samples: Array, wanted: int, random: np.random.Generator) -> Array:
    """Samples with their values moved, and real ones scaled down, so that all stay valid for the model."""
    rows = samples[random.integers(len(samples), size=wanted)]
    for row in rows.reshape(wanted, samples[0].size):
        moved = np.roll(row, random.integers(max(row.size, 1)))
        swapped = random.integers(max(row.size, 1), size=(2, row.size // 8 + min(row.size, 1)))
        moved[swapped[0]] = moved[swapped[1]]
        row[:] = moved * random.uniform(0.8, 1) if row.dtype.kind == "f" else moved
    return rows
