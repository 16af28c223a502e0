"""Running a case's verdict once for each mutant."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from regression.campaigns.mutate import expectations
from regression.campaigns.mutate.surroundings import MISTAKES, Mistake
from regression.core import cache
from regression.core.build import Build
from regression.core.compare import Rule, Values, compare
from regression.core.errors import DeviceError, NotApplicableError, SettingsError, suggest
from regression.core.progress import progress
from regression.core.result import Array, Origin, Result, Tensors
from regression.formats import mlf
from regression.model import Model, archives, contract, dispatch, hooks
from regression.targets import native
from regression.verdict import driver, outcome, suite_hooks
from regression.verdict.cases import Case
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions
from regression.verdict.runs import split

# Samples whose every tensor is held at once, while looking for one that a fault changes.
_BATCH = 16


@dataclass(frozen=True)
class FaultTrial:
    """One fault at one node or input. It is `dormant` when it changes no tensor on any of the case's samples.

    It is `in_range` when diagnosis named no one node, and gave a range that holds the right one.
    """

    fault: str
    node: str
    outcome: Literal["caught", "missed", "dormant"]
    found_node: str | None = None
    cause: str | None = None
    naming: expectations.Naming | None = None
    in_range: bool = False


class _BuiltIn:
    """Answers where the suite's hooks do not. Mutants are made from the platform's own build."""

    pytest_regression_infer = staticmethod(dispatch.pytest_regression_infer)

    @hooks.hookimpl(trylast=True)
    def pytest_regression_build(self, model: Model) -> Build:
        return model.default_build()


class _MutantHooks:
    """Answers `csim` from the archive of mutants, and remembers the other stages, which no mutant changes."""

    def __init__(self, suite: Any, shows_layers: bool) -> None:
        self._suite, self._shows_layers = suite, shows_layers
        self._remembered: dict[str, Result | None] = {}
        self._runs = itertools.count()
        self.simulator: native.Simulator | None = None
        self.fault: int | Mistake | None = None  # A number is that of a mutant in the archive.

    def pytest_regression_build(self, model: Model) -> Any:
        return self._suite.pytest_regression_build(model=model)

    def pytest_regression_infer(
        self, stage: str, model: Model, inputs: Tensors, dump_level: int
    ) -> Result | None:
        if stage == "csim":
            result = self._mutated(model, inputs, dump_level)
            result.origin = Origin(model.backend(stage))
            return result
        key = cache.digest(stage, inputs, dump_level)
        if key not in self._remembered:
            self._remembered[key] = self._suite.pytest_regression_infer(
                stage=stage, model=model, inputs=inputs, dump_level=dump_level
            )
        return self._remembered[key]

    def _mutated(self, model: Model, inputs: Tensors, dump_level: int) -> Result:
        run, done, faults = next(self._runs), dict[int, int](), model.build.faults()
        mutant = self.fault if isinstance(self.fault, int) else None

        def runner(segment: int, values: Tensors, trace: bool) -> dict[str, Array]:
            assert self.simulator is not None
            count, start = max(map(len, values.values()), default=1), done.get(segment, 0)
            done[segment] = start + count
            return self.simulator(
                segment, {**values, faults.CONTROL: faults.control(mutant, start, count, run)}, trace
            )

        def rightly(model: Model, inputs: Tensors) -> dict[str, Array]:
            return archives.execute(model, inputs, runner, dump_level if self._shows_layers else 0)

        run_model = partial(self.fault.commit, rightly) if isinstance(self.fault, Mistake) else rightly
        return Result.of(run_model(model, inputs), backend="csim")


def _spread(items: Sequence[Any], count: int | None) -> list[Any]:
    """Evenly spread, and always with the last: it has the fewest values, so faults hide best there."""
    if count is None or len(items) <= count:
        return list(items)
    return [items[index] for index in sorted(np.linspace(len(items) - 1, 0, count).round().astype(int))]


def _mutants(model: Model, kinds: Collection[str], nodes: int | None) -> list[tuple[str, Any]]:
    try:
        faults, graph = model.build.faults(), model.graph
    except NotApplicableError as error:
        raise NotApplicableError(f"Nothing was tried: {error}. Name a built-in --platform.") from None
    for kind in kinds:
        if kind not in faults.FAULTS and kind not in MISTAKES:
            raise SettingsError(f"There is no fault {kind!r}. {suggest(kind, [*faults.FAULTS, *MISTAKES])}")
    on_device = [node for node in graph.nodes if not node.on_host]
    return [
        (kind, mutant)
        for kind, fault in faults.FAULTS.items()
        if not kinds or kind in kinds
        for mutant in _spread(list(filter(None, (fault(node, graph) for node in on_device))), nodes)
    ]


def _mistakes(case: ModelCase, kinds: Collection[str]) -> list[tuple[str, Mistake]]:
    chosen = [kind for kind in MISTAKES if not kinds or kind in kinds]
    return [
        (kind, each) for kind in chosen for each in MISTAKES[kind](case.model, case.samples.take(range(1)))
    ]


def run(
    case: Case,
    platform: str,
    kinds: Collection[str] = (),
    nodes: int | None = None,
    *,
    outputs_only: bool = False,
) -> list[FaultTrial]:
    """Try each of `kinds` (default: all) at `nodes` nodes (default: all), with the case's `csim` settings."""
    if "csim" not in case.settings.stages:
        raise SettingsError(
            f"Mutants run as the csim stage, which {case.name} leaves out. Add it to `stages`."
        )
    suite = suite_hooks.load(suite_hooks.conftests_of(case), _BuiltIn())
    hook = _MutantHooks(suite, shows_layers=not outputs_only)
    # The archive of mutants is the whole model's, so no cut can run on it.
    case = case.changed({"bisect_builds": 0})
    options = RunOptions(("csim",), goldens=False)
    model_case = ModelCase(case, platform, None, options, hook=hooks.standalone(hook, ()))
    model = model_case.model
    mutants, mistakes = _mutants(model, kinds, nodes), _mistakes(model_case, kinds)
    if not mutants and not mistakes:
        raise NotApplicableError("None of these faults can occur in this model on the device.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mutants.tar"
        model.build.faults().write_archive(model.graph, [mutant for _, mutant in mutants], path)
        program = mlf.prepare(path, "csim")
    backend = contract.backend(model.backend("csim"))
    settings = model.settings("csim") if backend and backend.portable else {}
    with native.simulator(program, settings, model.templates, model.base) as hook.simulator:
        healthy = _checked(model_case)
        if failed := [one for one in healthy.verdict.findings.comparisons if not one.found.passed]:
            raise SettingsError(
                f"{case.name} fails at {failed[0].tensor!r} with no fault injected. Make it pass first."
            )
        planted: list[tuple[str, str, int | Mistake]] = [
            *((kind, mutant.node.name, number) for number, (kind, mutant) in enumerate(mutants)),
            *((kind, mistake.place, mistake) for kind, mistake in mistakes),
        ]
        trials = []
        with progress("mutants", len(planted), "mutant") as advance:
            for kind, place, fault in planted:
                hook.fault = fault
                trials.append(_trial(healthy, kind, place))
                advance(1)
    return trials


def _checked(case: ModelCase) -> driver.Checked:
    checked = driver.check_stages(case)
    for stage in ("fixed", "csim"):
        if stage in checked.ran.stops:
            raise DeviceError(f"The {stage} stage did not run: {checked.ran.stops[stage].reason}")
    return checked


def _failure_count(checked: driver.Checked) -> int:
    """What an `[[xfail]]` covers leaves the case green, so it catches nothing."""
    return len(outcome.unexpected(checked.verdict.findings.failures, outcome.expected_failures(checked.case)))


def _trial(healthy: driver.Checked, fault: str, node: str) -> FaultTrial:
    checked = _checked(healthy.case)
    if _failure_count(checked) <= _failure_count(healthy):
        return FaultTrial(fault, node, "missed" if _changes_a_tensor(checked.case) else "dormant")
    if not checked.explanation.divergences:
        return FaultTrial(fault, node, "caught", naming="unnamed")
    found = checked.explanation.divergences[0]
    naming, in_range = expectations.naming(fault, found), node in found.get("suspects", ())
    return FaultTrial(fault, node, "caught", found["node"], found["cause"], naming, in_range)


def _changes_a_tensor(case: ModelCase) -> bool:
    for samples in split(range(case.count), case.count if case.model.streaming else _BATCH):
        inputs = case.samples.take(samples)
        expected, actual = (case.model.run(stage, inputs, 2) for stage in ("fixed", "csim"))
        for name in actual.fixed | actual.floats:
            if not compare(Values.of(expected, name), Values.of(actual, name), Rule()).passed:
                return True
    return False
