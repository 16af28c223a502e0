"""A batch that is worth it runs in slices, one on each core and each in a runner of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from regression.core import process
from regression.core.feeding import Step, joined
from regression.core.result import Batch, Tensors
from regression.graph import ops
from regression.model import Model

# About 20 ms of generated code. Less does not pay for a thread and a process.
_LEAST_MACS_IN_A_SLICE = 200_000_000


def on_all_cores(model: Model, open_lane: Callable[[], Step]) -> Step:
    """`open_lane` is called now, and again for each further core that a batch has work for."""
    lanes = [open_lane()]

    def step(batch: Batch) -> Tensors:
        if (width := _width(model, batch)) == 1:
            return lanes[0](batch)
        from concurrent.futures import ThreadPoolExecutor

        lanes.extend([open_lane() for _ in range(width - len(lanes))])
        ends = [batch.count * lane // width for lane in range(width + 1)]
        slices = [_slice(batch, start, end) for start, end in itertools.pairwise(ends)]
        threads = ThreadPoolExecutor(width - 1)
        others = [threads.submit(lanes[lane], slices[lane]) for lane in range(1, width)]
        threads.shutdown(wait=False)  # An error or an interruption here does not wait for them.
        return joined([lanes[0](slices[0]), *(future.result() for future in others)])

    return step


def _width(model: Model, batch: Batch) -> int:
    graph = model.build.graph
    if graph is None or model.streaming or batch.dump_level:
        return 1
    work = batch.count * sum(ops.macs(node, graph) for node in graph.nodes)
    return max(1, min(process.spare_cores(), batch.count, work // _LEAST_MACS_IN_A_SLICE))


def _slice(batch: Batch, start: int, end: int) -> Batch:
    return Batch({name: values[start:end] for name, values in batch.inputs.items()}, 0, batch.start + start)
