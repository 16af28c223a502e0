"""Running and judging a case under other settings, against the clock."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regression.campaigns.tune.tuning import Tuning, leaves
from regression.core.errors import RegressionError
from regression.core.result import STAGES
from regression.model import chips
from regression.verdict import running
from regression.verdict.findings import Findings, Margin
from regression.verdict.judging import judge
from regression.verdict.model_case import ModelCase
from regression.verdict.planning import Plan
from regression.verdict.runs import CaseRun, StageRun
from regression.verdict.time_limit import TimeLimitExceeded, time_limit

_MOST_SEARCH_SAMPLES = 64
_MOST_DECIBELS = 1000  # A float holds this as a power.
_COST_WORDS = ("instructions", "cycles", "bytes")


class OutOfTimeError(Exception):
    """The time that a trial had was spent before it ended."""


@dataclass(frozen=True)
class Trial:
    """What some settings gave on some samples."""

    tuning: Tuning
    samples: int
    error: str | None = None
    """Why they could not be built or run."""
    unmet: Sequence[str] = ()
    """The judge's words for each limit that failed. Budgets wait for the run of every stage."""
    shortfall: float = 0
    """How far a measure is beyond its limit. The judge lets that pass where chance explains it."""
    task_loss: float = math.inf
    noise: float = math.inf
    figures: Mapping[str, float] = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)

    @property
    def passes(self) -> bool:
        return self.error is None and not self.unmet

    @property
    def meets(self) -> bool:
        """A search tries so many settings that it must not count on chance."""
        return self.passes and not self.shortfall


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """The runner and the judge record an interruption as a failure, so the clock decides what it was."""
    if (left := deadline - time.monotonic()) <= 0:
        raise OutOfTimeError
    try:
        with time_limit(left):
            yield
    except (TimeLimitExceeded, RegressionError):
        if time.monotonic() < deadline:
            raise
    if time.monotonic() >= deadline:
        raise OutOfTimeError


def costs_of(ran: CaseRun, stage: str) -> dict[str, float]:
    """What a stage and its compiler count, and the sizes in an integer graph."""
    counters = ran.counters(stage).items()
    found = {name: value for name, value in counters if any(word in name for word in _COST_WORDS)}
    if not found and ran.build and (graph := ran.build.graph):
        nodes = [node for node in graph.nodes if not node.on_host]
        constants = (array for node in nodes for key, array in node.arrays.items() if key != "weight_scale")
        found["weight_bytes"] = sum(array.nbytes for array in constants)
        found["activation_bytes"] = sum(graph.tensors[node.outputs[0]].spec.nbytes for node in nodes)
    return found


class Trials:
    """Each is the first integer stage against `float`, and none is run twice."""

    def __init__(self, case: ModelCase, deadline: float, advance: Callable[[int], object]) -> None:
        self.case, self.deadline, self._advance = case, deadline, advance
        self._floats: dict[tuple[int, ...], StageRun] = {}
        self._known: dict[Hashable, Trial] = {}
        with until(deadline):
            ran = self._find_stage()
            self.first = self._judged(case, Tuning(), ran)
            """The case as it is, on all samples."""
        self.build = case.model.build
        self.choices = [choice for choice in self.build.choices if self._is_open(choice)]
        self.search_samples = self._choose_search_samples()

    def __len__(self) -> int:
        return len(self._known) + 1

    def _find_stage(self) -> CaseRun:
        case = self.case
        for stage in ("fixed", *(stage for stage in STAGES[2:] if stage in case.settings.stages)):
            limits = (case.sample_limit(name) or case.count for name in ("float", stage))
            self.stage, self.all_samples = stage, range(min(limits))
            ran = self._run(case, self.all_samples)
            if ran.status(stage) != "not-applicable":
                break
        _raise_stop(ran)
        return ran

    def _is_open(self, choice: Mapping[str, Any]) -> bool:
        """Not if the case has it already, or if it would change another platform whose base this one is."""
        case, changes = self.case.definition, self.changes(Tuning(choice))
        before, after = case.settings.chips, case.changed(changes).settings.chips
        others = case.known_platforms - {self.case.platform}
        return bool(changes) and all(
            chips.resolve(name, before) == chips.resolve(name, after) for name in others
        )

    def _choose_search_samples(self) -> Sequence[int]:
        count = min(math.ceil(len(self.all_samples) / 2), _MOST_SEARCH_SAMPLES)
        if self.case.model.streaming:
            return range(count)
        # At random, since a data set may be sorted by class, or go through the classes in turn.
        return sorted(random.Random(0).sample(self.all_samples, count))

    def changes(self, tuning: Tuning) -> dict[str, Any]:
        return tuning.changes(self.case.definition, self.case.platform)

    def run(self, tuning: Tuning, samples: Sequence[int], deadline: float = math.inf) -> Trial:
        changes = self.changes(tuning)
        if not changes and len(samples) == len(self.all_samples):
            return dataclasses.replace(self.first, tuning=tuning)
        key = repr(sorted(leaves(tuning.choices))), frozenset(tuning.wide), tuple(samples)
        if key not in self._known:
            case = self.case.for_trial(self.case.definition.changed(changes))
            with contextlib.closing(case.workspace), until(min(deadline, self.deadline)):
                trial = self._judged(case, tuning, self._run(case, samples))
            self._known[key] = trial
            self._advance(1)
        return dataclasses.replace(self._known[key], tuning=tuning)

    def _run(self, case: ModelCase, samples: Sequence[int]) -> CaseRun:
        samples = tuple(samples)
        if samples not in self._floats:
            floats = running.run(self.case, Plan(("float",), samples))
            _raise_stop(floats)
            self._floats[samples] = floats.stages["float"]
        ran = running.run(case, Plan((self.stage,), samples))
        return dataclasses.replace(ran, stages={"float": self._floats[samples], **ran.stages})

    def _judged(self, case: ModelCase, tuning: Tuning, ran: CaseRun) -> Trial:
        count = ran.stages["float"].count
        if self.stage not in ran.stages:
            return Trial(tuning, count, error=ran.stops[self.stage].reason)
        findings = judge(case, ran).findings
        if errors := [failure.text for failure in findings.failures if failure.error]:
            return Trial(tuning, count, error=errors[0])
        failures = [
            found for found in findings.failures if found.stage != "float" and found.phase == "compare"
        ]
        margins = [round(limit.margin, 9) for limit in findings.margins if self._is_aimed_at(limit)]
        metrics, snrs = findings.metrics.get(self.stage, {}), findings.snr_against_float(self.stage)
        is_usable = not ran.stages[self.stage].unusable
        return Trial(
            tuning,
            count,
            unmet=[failure.text for failure in failures],
            shortfall=max(0, -min(margins, default=0)),
            # Agreement falls with every changed answer, while a measure against labels can rise by luck.
            task_loss=-metrics.get("agreement", min(margins, default=0)) if is_usable else math.inf,
            noise=_noise(findings) if is_usable else math.inf,
            figures=({"snr_db": min(snrs.values())} if snrs else {}) | metrics,
            costs=costs_of(ran, self.stage),
        )

    def _is_aimed_at(self, limit: Margin) -> bool:
        """A default limit against labels is left to the judge, since float's own mistakes blur it."""
        reading = limit.reading
        return reading.stage == self.stage and (not limit.is_default or reading.name == "agreement")

    def loss(self, trial: Trial) -> tuple[float, float]:
        """By the task where that is what the case misses. The noise decides between equal answers."""
        task_loss = trial.task_loss if self.first.shortfall or trial.error else 0
        return task_loss, trial.noise


def _raise_stop(ran: CaseRun) -> None:
    if not ran.stops:
        return
    stage, stop = next(iter(ran.stops.items()))
    if isinstance(stop.error, RegressionError | TimeLimitExceeded):
        raise stop.error
    raise RegressionError(f"{stage}: {stop.reason}")


def _noise(findings: Findings) -> float:
    """The outputs' noise power, each as a share of what its limit allows."""
    compared = [one for one in findings.comparisons if one.reference == "float"]
    # An output that a task judges, or that is only state, has a limit of minus infinity.
    limited = [one for one in compared if one.rule.min_snr_db != -math.inf]
    excess = [(one.rule.min_snr_db or 0) - one.found.snr_db for one in limited]
    excess = excess or [-one.found.snr_db for one in compared]
    if any(math.isnan(decibels) for decibels in excess):
        return math.inf
    return sum(10 ** (min(decibels, _MOST_DECIBELS) / 10) for decibels in excess)
