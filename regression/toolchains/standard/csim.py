"""The `csim` stage: the archive's C, built for the host and run as a separate process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from regression.core.feeding import Step
from regression.core.result import Batch, Result
from regression.model import Model, archives
from regression.model.contract import Backend, Runner
from regression.targets.native import SimulatorSettings, simulator
from regression.toolchains.standard.lanes import on_all_cores


@contextlib.contextmanager
def _open(stage: str, model: Model) -> Iterator[Runner]:
    program = archives.program(model, stage)
    simulators, stack = [], contextlib.ExitStack()

    def open_lane() -> Step:
        running = stack.enter_context(simulator(program, model.settings(stage), model.templates, model.base))
        simulators.append(running)
        return archives.execution(model, running).run

    def run(batch: Batch) -> Result:
        if batch.start == 0:
            for running in simulators:
                running.seconds = 0.0
        tensors, compiler = step(batch), simulators[0].compiler
        seconds = sum(running.seconds for running in simulators)
        return Result(
            fixed=tensors,
            backend="csim",
            counters={"seconds_per_sample": seconds / (batch.start + batch.count)},
            details={"compiler": compiler},
            versions={"csim compiler": compiler},
        )

    with stack:
        step = on_all_cores(model, open_lane)
        yield run


BACKEND = Backend(open=_open, stages=("csim",), settings=SimulatorSettings, free_layers=True, portable=True)
