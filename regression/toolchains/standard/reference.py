"""The `fixed` stage: the integer graph in NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from regression.core.feeding import Step
from regression.core.result import Result
from regression.graph.ops.execute import Execution
from regression.model import Model
from regression.model.contract import Backend, Runner
from regression.toolchains.standard.lanes import on_all_cores


@contextlib.contextmanager
def open_reference(stage: str, model: Model) -> Iterator[Runner]:
    def open_lane() -> Step:
        execution = Execution(model.graph, None, model.state, model.streaming)
        return lambda batch: execution.run(replace(batch, inputs=model.quantize_inputs(batch.inputs)))

    step = on_all_cores(model, open_lane)
    yield lambda batch: Result(fixed=step(batch), backend="numpy")


BACKEND = Backend(open=open_reference, stages=("fixed",), settings=(), applies=(), free_layers=True)
