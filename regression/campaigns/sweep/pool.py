"""Worker processes, each replaced when a model kills it or hangs it."""

from __future__ import annotations

import math
import os
import queue
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from regression.campaigns.sweep import trial
from regression.campaigns.sweep.models.recipe import Recipe
from regression.campaigns.sweep.outcome import HUNG, Outcome, SweepTrial
from regression.campaigns.sweep.subject import Subject
from regression.core import process
from regression.core.errors import DeviceError, RegressionError
from regression.core.progress import progress

_T = TypeVar("_T")
_R = TypeVar("_R")
# With no stated limit, a model gets `_SLACK` times what the slowest took, and `_FIRST_LIMIT` until one has.
_FIRST_LIMIT, _LEAST_LIMIT, _SLACK = 300, 30, 10
_PARTING_SECONDS = 5


def _start(subject: Subject, folder: str) -> process.Child:
    threads = process.thread_limits(process.cores())  # One each: these models are too small for more.
    child = process.OwnChild(trial.serve, {**os.environ, **threads, "REGRESSION_WORKDIR": folder})
    child.send(subject)
    try:
        child.receive(_FIRST_LIMIT)
    except process.ChildEndedError as ended:
        raise DeviceError(f"A worker process did not start. It printed:\n{ended.finished.log}") from None
    return child


def _try(child: process.Child, recipe: Recipe, explain: bool, seconds: float) -> Outcome:
    """`seconds` are for each stage. Reading the model and running it in float are not under test."""
    child.send((recipe, explain))
    stage = "float"
    try:
        while isinstance(reply := child.receive(_FIRST_LIMIT if stage == "float" else seconds), str):
            stage = reply
    except process.ChildEndedError as ended:
        cause = HUNG if ended.finished.timed_out else f"the process {ended.finished.cause}"
        message = f"{stage}: {cause}\n{ended.finished.tail()}".rstrip()
        return Outcome("unchecked" if stage == "float" else "crash", stage, message=message, cause=cause)
    if isinstance(reply, RegressionError):
        raise reply
    assert isinstance(reply, Outcome)
    return reply


class Pool:
    """`map` runs tasks side by side, and each may call `run` as often as it needs."""

    def __init__(self, subject: Subject, jobs: int, timeout: float | None) -> None:
        self.subject, self._timeout, self._slowest = subject, timeout, 0.0
        self._threads = ThreadPoolExecutor(jobs)
        self._idle: queue.SimpleQueue[process.Child] = queue.SimpleQueue()
        self._all: set[process.Child] = set()
        self._folder = tempfile.TemporaryDirectory(prefix="regression-", ignore_cleanup_errors=True)
        self._is_closed = False

    @property
    def limit(self) -> float:
        """Seconds for one stage of a model."""
        learnt = max(_LEAST_LIMIT, math.ceil(_SLACK * self._slowest)) if self._slowest else _FIRST_LIMIT
        return self._timeout or learnt

    def map(self, task: Callable[[_T], _R], items: Sequence[_T], label: str, unit: str = "model") -> list[_R]:
        results = []
        with progress(label, len(items), unit) as advance:
            for result in self._threads.map(task, items):
                results.append(result)
                advance(1)
        return results

    def run(self, recipe: Recipe, *, explain: bool = False) -> SweepTrial:
        if self._is_closed:
            raise CancelledError
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = _start(self.subject, self._folder.name)
            self._all.add(child)
        start = time.monotonic()
        outcome = _try(child, recipe, explain, self.limit * (_SLACK if explain else 1))
        if child.is_running:
            self._idle.put(child)
        else:
            self._all.remove(child)
            child.end()
        if child.is_running and not explain and outcome.kind != "crash":
            self._slowest = max(self._slowest, time.monotonic() - start)
        return SweepTrial(recipe, outcome)

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._idle.qsize() < len(self._all):
            for child in list(self._all):
                child.kill()
        self._threads.shutdown()
        for child in self._all:
            child.end(_PARTING_SECONDS)  # It has this long to stop the tools that it keeps running.
        self._folder.cleanup()
