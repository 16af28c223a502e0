"""The second step: which tensors are wrong on their own account, and which nodes are suspected of each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regression.core.compare import Rule, Values
from regression.core.errors import NotApplicableError, RegressionError
from regression.core.feeding import Feeder, joined
from regression.core.result import Array, Batch, Tensors
from regression.core.trace import Trace, same, take
from regression.diagnose import spans
from regression.diagnose.divergence import Divergence, Suspects, WrongTensor, as_stored, in_units
from regression.diagnose.evidence import Evidence, has_layers
from regression.diagnose.layers import file_graph
from regression.diagnose.spans import Span
from regression.graph import Graph
from regression.graph.ops.host import is_stateful
from regression.model import Model

# Fewer values than this fit a pattern by chance, or are too few to show one.
_FEW_VALUES = 16

# Real values carry noise that is no fault: last bits in float, and a step or two once they are quantised.
_FLOAT_NOISE = Rule(min_snr_db=80)
_QUANTISATION_NOISE = Rule(min_snr_db=20)


@dataclass(frozen=True, eq=False)
class Inquiry:
    """The `divergences` that one `trace` of the evidence shows. Each later step returns a new inquiry.

    With an `isolation` they were found node by node in the integer graph, and otherwise by name.
    """

    evidence: Evidence
    rule: Rule | None
    trace: Trace
    isolation: Isolation | None
    divergences: tuple[Divergence, ...]
    layers_compared: int
    layers_total: int

    @property
    def model(self) -> Model:
        return self.evidence.stage.model

    @property
    def graph(self) -> Graph | None:
        """The graph that the suspects belong to."""
        return self.model.graph if self.isolation else file_graph(self.model)


class Isolation:
    """A trace laid over the integer graph, so that the reference can be fed the stage's own inputs to a node.

    `shown` holds the tensors that the trace has, in the graph's units.
    """

    def __init__(self, model: Model, trace: Trace) -> None:
        self.model, self.graph, self.trace = model, model.graph, trace
        self._count = len(trace.samples)
        self.shown = {name: self._read(name) for name in trace.names if self._is_variable(name)}
        usable = {name: each for name, each in self.shown.items() if each.shape == self._shape(name)}
        self._usable, self._fed = usable.keys(), self._inputs(usable)
        self._sources = self._fed | self._stateful | usable
        self.spans = spans.spans(self.graph, self.shown.keys() - self._stateful.keys(), self._sources)

    def _is_variable(self, name: str) -> bool:
        return name in self.graph.tensors and self.graph.tensors[name].data is None

    def _shape(self, name: str) -> tuple[int, ...]:
        return (self._count, *self.graph.tensors[name].shape)

    def _read(self, name: str) -> Array:
        """An inner tensor may come without its axes of size 1. An output may not."""
        tensor, values, shape = self.graph.tensors[name], self.trace.values(name), self._shape(name)
        stored = np.asarray(values.stored)
        if name not in self.graph.outputs and np.squeeze(stored).shape == tuple(n for n in shape if n != 1):
            codes, floats = (
                None if each is None else each.reshape(shape) for each in (values.codes, values.floats)
            )
            values = Values(codes, floats, values.quantization)
        return in_units(values, tensor.quantization, tensor.dtype)

    def _inputs(self, shown: Tensors) -> dict[str, Array]:
        """What the stage was given. A state input is the stage's own output for the sample before."""
        graph, state, fed = self.graph, self.model.state, []
        carried = {
            name: as_stored(shown[name], graph.tensors[name].dtype)
            if name in shown
            else self._reference[name]
            for name in state.values()
        }

        def record(step: Batch) -> Tensors:
            fed.append(step.inputs)
            return take(carried, range(step.start, step.start + 1))

        inputs, outputs = ([graph.tensors[name] for name in names] for names in (graph.inputs, carried))
        Feeder(inputs, outputs, state).run(Batch(self.model.quantize_inputs(self.trace.inputs)), record)
        return joined(fed)

    @cached_property
    def _reference(self) -> dict[str, Array]:
        return self.model.execute(self.model.interface.prepare(self.trace.inputs), 2)

    @cached_property
    def _stateful(self) -> dict[str, Array]:
        """A node cannot run in isolation while its memory lasts from sample to sample, or is the host's."""
        nodes = [node for node in self.graph.nodes if is_stateful(node)]
        names = [name for node in nodes if node.on_host or self.model.streaming for name in node.outputs]
        return {name: self._reference[name] for name in names}

    def operands(self, span: Span) -> dict[str, Array]:
        return {name: as_stored(self._sources[name], self.graph.tensors[name].dtype) for name in span.inputs}

    def divergences(self) -> list[Divergence]:
        """In graph order, every input that the stage misread and every span that differs in isolation."""
        found = [
            Divergence(self._wrong(name, self._fed[name]), is_input=True)
            for name in self.graph.inputs
            if name in self.shown and not same(self._fed[name], self.shown[name])
        ]
        corrected = {divergence.tensor.name: divergence.tensor.expected for divergence in found}
        for span in self.spans:
            try:
                divergence = self._judge(span, corrected)
            except RegressionError:  # The stage's own inputs overflow the reference's accumulator.
                continue
            if divergence:
                found.append(divergence)
                corrected[span.output] = divergence.tensor.expected
        return found

    def _judge(self, span: Span, corrected: Tensors) -> Divergence | None:
        actual, operands = self.shown[span.output], self.operands(span)
        expected = spans.run(self.graph, span, operands)
        is_real = expected.dtype.kind == "f"
        if not is_real and actual.dtype != expected.dtype and span.output in self.graph.outputs:
            return self._divergence(span, expected, operands)
        if same(expected, actual):
            return None
        if corrected.keys() & operands.keys():
            # An input that is wrong only in the dump never reached this node, which is not to blame for it.
            others = {name: corrected.get(name, values) for name, values in operands.items()}
            other = spans.run(self.graph, span, others)
            if same(other, actual):
                return None
            if _closer(other, expected, actual):
                return self._divergence(span, other, others)
        divergence = self._divergence(span, expected, operands)
        if any(map(self._is_between_steps, span.inputs)):
            return divergence if divergence.tensor.breaks(_QUANTISATION_NOISE) else None
        return divergence if not is_real or divergence.tensor.breaks(_FLOAT_NOISE) else None

    def _is_between_steps(self, name: str) -> bool:
        """Then the stage's values are not the very ones that a kernel read."""
        return self._sources[name].dtype.kind == "f" and self.graph.tensors[name].quantization is not None

    def _wrong(self, name: str, expected: Array) -> WrongTensor:
        quantization, axis = self.graph.tensors[name].quantization, spans.channel_axis(self.graph, name)
        return WrongTensor(name, expected, self.shown[name], quantization, axis)

    def _divergence(self, span: Span, expected: Array, operands: Tensors) -> Divergence:
        suspects = Suspects.behind(span.output, self.graph, self._usable)
        return Divergence(self._wrong(span.output, expected), suspects, span=span, operands=operands)


def _closer(first: Array, second: Array, actual: Array) -> bool:
    """Whether `first` has the values of `actual` in any order, or at most half as many others as `second`."""
    if actual.size != first.size:
        return True
    flat = actual.ravel()
    misses = [int(np.count_nonzero(each.ravel() != flat)) for each in (first, second)]
    return 2 * misses[0] <= misses[1] or same(np.sort(first, axis=None), np.sort(flat))


def locate(evidence: Evidence, rule: Rule | None) -> Inquiry:
    """Tensors within `rule` are left out while any is beyond it."""
    for trace in evidence.traces:
        inquiry = _examine(evidence, trace, rule)
        if inquiry.divergences:
            break
    tensors = [divergence.tensor for divergence in inquiry.divergences]
    is_thin = any(min(np.count_nonzero(each.wrong), each.expected[0].size) < _FEW_VALUES for each in tensors)
    if is_thin and (wider := inquiry.evidence.widened(inquiry.trace)):
        return _examine(evidence, wider, rule)
    return inquiry


def _examine(evidence: Evidence, trace: Trace, rule: Rule | None) -> Inquiry:
    model, reference = evidence.stage.model, _reference_for(evidence, trace)
    # The state in the middle of a sequence is not known, so no node can be computed from there.
    if _has_graph(model, evidence.wanted) and not (model.streaming and trace.start):
        inquiry = _in_isolation(evidence, trace, reference, rule)
    else:
        layers = set(reference.names if reference else ()) - set(model.inputs.names)
        graph = file_graph(model)
        total = max(len(layers), len(graph.nodes) if graph else 0)
        inquiry = Inquiry(evidence, rule, trace, None, (), len(layers.intersection(trace.names)), total)
    if inquiry.divergences or reference is None:
        return inquiry
    return replace(inquiry, divergences=_by_name(model, reference, trace, rule))


def _has_graph(model: Model, wanted: Trace) -> bool:
    """Whether the integer graph describes the reference: a plugged-in one may have scales of its own."""
    try:
        tensors = model.graph.tensors
    except NotApplicableError:
        return False
    stated = wanted.result.quantization
    return all(tensors[name].quantization == stated[name] for name in model.outputs.names if name in stated)


def _reference_for(evidence: Evidence, trace: Trace) -> Trace | None:
    """The reference on the same samples, with its layers if the trace has any."""
    model, wanted = evidence.stage.model, evidence.wanted
    is_covered = wanted.start <= trace.start and trace.samples.stop <= wanted.samples.stop
    in_hand = wanted.part(trace.samples) if is_covered else None
    if in_hand and (has_layers(model, wanted) or not has_layers(model, trace)):
        return in_hand
    again = evidence.reference.try_run(trace.inputs, trace.start)
    return again if again and again.samples == trace.samples else in_hand


def _in_isolation(evidence: Evidence, trace: Trace, reference: Trace | None, rule: Rule | None) -> Inquiry:
    model = evidence.stage.model
    isolation = Isolation(model, trace)
    found, compared = isolation.divergences(), len(isolation.spans)
    if reference and evidence.reference.name != "float":
        # A fault that both stages share is no part of the difference between them.
        shared = set(reference.names) - trace.differences(reference)
        found = [divergence for divergence in found if divergence.tensor.name not in shared]
        if not found and (found := (other := Isolation(model, reference)).divergences()):
            trace, isolation = reference, other
            evidence = replace(evidence, stage=evidence.reference, unstable=frozenset(), notes=())
    total = len(model.graph.producers)
    return Inquiry(evidence, rule, trace, isolation, _beyond(rule, found), compared, total)


def _beyond(rule: Rule | None, found: list[Divergence]) -> tuple[Divergence, ...]:
    """Those that break the rule, or all of them where only their sum does."""
    if rule is None or rule.demands_equality:
        return tuple(found)
    return tuple([divergence for divergence in found if divergence.tensor.breaks(rule)] or found)


def _by_name(model: Model, expected: Trace, actual: Trace, rule: Rule | None) -> tuple[Divergence, ...]:
    """The first tensor that differs, and each later one that no earlier difference can have reached."""
    graph, shown = file_graph(model), set(actual.names)
    names = _in_order([name for name in expected.names if name in shown], model, graph)
    differing = [_compared(name, expected, actual, graph, set(names)) for name in names]
    found = _beyond(rule, list(filter(None, differing)))
    wrong = {divergence.tensor.name: divergence.tensor for divergence in found}
    if graph is None or not wrong.keys() <= graph.tensors.keys():
        return found if wrong.keys() <= set(model.outputs.names) else found[:1]
    reached: set[str] = set()
    for node in graph.nodes:
        if any(name in wrong or name in reached for name in node.inputs):
            reached.update(node.outputs)

    def may_be_swapped(tensor: WrongTensor) -> bool:
        others = (other for other in wrong.values() if other is not tensor)
        return any(same(tensor.actual.ravel(), other.expected.ravel()) for other in others)

    return tuple(each for each in found if each.tensor.name not in reached or may_be_swapped(each.tensor))


def _in_order(names: list[str], model: Model, graph: Graph | None) -> list[str]:
    order = [*graph.inputs, *graph.producers] if graph else []
    if set(names) <= set(order):
        return sorted(names, key=order.index)
    # Stages list their layers as they ran, but often after the outputs.
    return sorted(names, key=lambda name: (name not in model.inputs.names, name in model.outputs.names))


def _compared(
    name: str, expected: Trace, actual: Trace, graph: Graph | None, compared: set[str]
) -> Divergence | None:
    reference = expected.values(name)
    wanted = np.asarray(reference.stored)
    quantization = reference.quantization if reference.is_quantized else None
    found = in_units(actual.values(name), quantization, wanted.dtype)
    if not wanted.size or wanted.shape[:1] != (len(expected.samples),):
        return None
    if same(wanted, found) and (wanted.dtype == found.dtype or wanted.dtype.kind == "f"):
        return None
    if graph and name in graph.producers:
        tensor = WrongTensor(name, wanted, found, quantization, spans.channel_axis(graph, name))
        return Divergence(tensor, Suspects.behind(name, graph, compared))
    is_input = graph is not None and name in graph.inputs
    return Divergence(WrongTensor(name, wanted, found, quantization), is_input=is_input)
