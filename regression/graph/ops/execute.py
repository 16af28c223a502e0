"""Running whole graphs: in batches, through segments and host nodes, with state fed back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from regression.core.errors import DeviceError
from regression.core.feeding import Feeder, joined, to_real, to_stored
from regression.core.result import Array, Batch, Tensors
from regression.graph import Graph, ops
from regression.graph.ops.base import Operator
from regression.graph.ops.host import HostRunner, is_stateful
from regression.graph.ops.recurrent import Recurrent
from regression.graph.segments import POSITION, Segment, segments

SegmentRunner = Callable[[int, Tensors, bool], dict[str, Array]]
"""`(segment index, its inputs, trace)` to its outputs, and with `trace` every tensor that it can show.

Beside the segment's inputs it is given `POSITION`.
"""

_Values = dict[str, Array]

# A batch holds about this many elements over all tensors. A node takes few enough to stay in the cache.
_BATCH_ELEMENTS = 1 << 24
_NODE_ELEMENTS = 1 << 17


class Execution:
    """Takes samples through a graph, batch after batch. With `state` or `streaming` they are a sequence.

    `runner` runs the device segments in place of the integer reference.
    """

    def __init__(
        self,
        graph: Graph,
        runner: SegmentRunner | None = None,
        state: Mapping[str, str] | None = None,
        streaming: bool = False,
    ) -> None:
        self._graph, self._host = graph, HostRunner(graph)
        self._run_segment = runner or reference_runner(graph)
        self._starts = {segment.nodes[0]: (index, segment) for index, segment in enumerate(segments(graph))}
        self._is_sequence = bool(state) or streaming
        singly = any(node.on_host and is_stateful(node) for node in graph.nodes)
        size = 1 if singly else max(_BATCH_ELEMENTS // max(graph.elements, 1), 1)
        inputs, outputs = ([graph.tensors[name] for name in side] for side in (graph.inputs, graph.outputs))
        self._feeder = Feeder(inputs, outputs, state or {}, size)

    def parts(self, batch: Batch) -> Iterator[_Values]:
        """The tensors of each part of the batch, as stored."""
        return self._feeder.parts(batch, self._step)

    def _step(self, part: Batch) -> _Values:
        graph, values = self._graph, dict(part.inputs)
        if self._is_sequence:
            positions = np.arange(part.start, part.start + part.count, dtype=np.uint32)
        else:
            positions = np.zeros(part.count, np.uint32)
        if positions[0] == 0:
            self._host.reset()
        self._add_nodes(values, positions, part.dump_level)
        for tensor in (graph.tensors[name] for name in graph.outputs):
            if tensor.data is not None:
                values[tensor.name] = np.repeat(to_stored(tensor.data[None], tensor), part.count, axis=0)
        return values

    def run(self, batch: Batch) -> dict[str, Array]:
        """Tensors as stored, in the order of execution, or of the model's outputs where there are no more."""
        graph = self._graph
        kept = set(graph.tensors if batch.dump_level >= 2 else graph.outputs)
        if batch.dump_level == 1:
            kept.update(name for node in graph.nodes if node.op == "cpu" for name in node.outputs)
        found = joined([{name: part[name] for name in part if name in kept} for part in self.parts(batch)])
        order = graph.outputs if found.keys() == set(graph.outputs) else found
        return {name: np.ascontiguousarray(found[name]) for name in order}

    def _add_nodes(self, values: _Values, positions: Array, dump_level: int) -> None:
        for node in self._graph.nodes:
            if node.on_host:
                outputs = self._host.run(node, ops.operands(self._graph, node, values), len(positions))
                values.update(zip(node.outputs, outputs, strict=True))
            elif node in self._starts:
                index, segment = self._starts[node]
                given = {name: values[name] for name in segment.inputs} | {POSITION: positions}
                results = self._run_segment(index, given, dump_level >= 2)
                values.update(_checked(self._graph, segment, results, len(positions)))


def execute(
    graph: Graph,
    inputs: Tensors,
    runner: SegmentRunner | None = None,
    dump_level: int = 0,
    state: Mapping[str, str] | None = None,
    streaming: bool = False,
) -> dict[str, Array]:
    """An `Execution` of one batch."""
    return Execution(graph, runner, state, streaming).run(Batch(inputs, dump_level))


def reference_runner(graph: Graph) -> SegmentRunner:
    """Runs an integer graph's segments in NumPy."""
    return _runner(graph, _integer)


def float_batches(
    graph: Graph, inputs: Tensors, state: Mapping[str, str] | None = None, streaming: bool = False
) -> Iterator[_Values]:
    """Every tensor of a source graph in real values, part by part. Quantised tensors are rounded to codes."""
    for part in Execution(graph, _runner(graph, _real), state, streaming).parts(Batch(inputs, dump_level=2)):
        yield {name: to_real(values, graph.tensors[name]) for name, values in part.items()}


def _runner(graph: Graph, compute: Callable[[Operator, list[Array], Array], Array]) -> SegmentRunner:
    parts = segments(graph)
    operators = {node: ops.operator(node, graph) for segment in parts for node in segment.nodes}

    def run(index: int, inputs: Tensors, trace: bool) -> dict[str, Array]:
        values = dict(inputs)
        for node in parts[index].nodes:
            operands = ops.operands(graph, node, values)
            values[node.outputs[0]] = compute(operators[node], operands, inputs[POSITION])
        made = (node.outputs[0] for node in parts[index].nodes)
        return {name: values[name] for name in (made if trace else parts[index].outputs)}

    return run


def _real(bound: Operator, operands: list[Array], positions: Array) -> Array:
    with np.errstate(all="ignore"):
        if isinstance(bound, Recurrent):
            result = bound.in_sequence(bound.real_step, to_real(operands[0], bound.input), positions)
        else:
            result = bound.clamped_real(*operands)
    return to_stored(result, bound.output)


def _integer(bound: Operator, operands: list[Array], positions: Array) -> Array:
    # A lone sample may be the start of a sequence.
    if isinstance(bound, Recurrent) and (len(positions) == 1 or positions.any()):
        return bound.in_sequence(bound.integer_step, operands[0], positions)
    count = max(map(len, operands))
    step = max(_NODE_ELEMENTS // max(tensor.size for tensor in (*bound.inputs, bound.output)), 1)
    if step >= count:
        return bound.integer(*operands)
    slices = (
        [each[start : start + step] if len(each) > 1 else each for each in operands]
        for start in range(0, count, step)
    )
    return np.concatenate([bound.integer(*each) for each in slices])


def _checked(graph: Graph, segment: Segment, results: Tensors, count: int) -> _Values:
    """A runner's results in their tensors' shapes."""
    if missing := [name for name in segment.outputs if name not in results]:
        raise DeviceError(f"The device gave no output {missing[0]!r}.")
    tensors = [graph.tensors[name] for node in segment.nodes for name in node.outputs if name in results]
    for tensor in tensors:
        found = results[tensor.name]
        if found.dtype != tensor.dtype or found.size != count * tensor.size:
            raise DeviceError(
                f"The device gave {tensor.name!r} as {found.dtype}{list(found.shape)}; expected "
                f"{tensor.dtype}{[count, *tensor.shape]}."
            )
    return {tensor.name: results[tensor.name].reshape(count, *tensor.shape) for tensor in tensors}
