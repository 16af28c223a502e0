"""Tuning one case on one platform: the search, and then the proof on every stage."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regression import frontends
from regression.campaigns.tune.search import Search, Step
from regression.campaigns.tune.trials import OutOfTimeError, Trial, Trials, costs_of, until
from regression.campaigns.tune.tuning import Tuning
from regression.core.errors import RegressionError, SettingsError
from regression.core.progress import progress
from regression.graph import ops, widening
from regression.verdict import driver, outcome, planning, running, suite_hooks
from regression.verdict.cases import Case
from regression.verdict.findings import Failure
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions

# The rest is for building the answer's other stages and running them.
_SEARCH_SHARE = 0.75


@dataclass(frozen=True)
class Tuned:
    """What a search found. A member is empty where the time ran out before it was measured."""

    case: Case
    platform: str
    first: Trial | None = None
    """The case as it was, on all samples."""
    steps: Sequence[Step] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The tables to merge into the case."""
    on_all: Trial | None = None
    on_the_rest: Trial | None = None
    """On the samples that the search did not use."""
    checked: Sequence[driver.CheckedTarget] = ()
    """Every stage with those changes, on each device."""
    failures: Sequence[Failure] = ()
    """Those of that run which the case does not expect."""
    costs_before: Mapping[str, float] = field(default_factory=dict)
    """What `hardware` counted on the first device."""
    costs_after: Mapping[str, float] = field(default_factory=dict)
    trials: int = 0
    has_choices: bool = True
    ran_out_of_time: bool = False

    @property
    def is_green(self) -> bool:
        return bool(self.checked) and not self.failures

    @property
    def may_do_harm(self) -> bool:
        """The case met its limits against float, and the cheaper settings are not proved."""
        return bool(self.changes and self.first and self.first.passes) and not self.is_green

    @property
    def is_over_budget(self) -> bool:
        return bool(self.failures) and all(failure.phase in ("budget", "mlf") for failure in self.failures)


def run(case: Case, platform: str, seconds: float, options: RunOptions, device: str | None) -> Tuned:
    """`device` replaces the case's own."""
    if not {"float", "fixed"} & set(case.settings.stages) or case.settings.stages == ["float"]:
        raise SettingsError(
            f"{case.name} compares no integer stage with float, so it has no limit to tune for. "
            "List both in `stages`."
        )
    start = time.monotonic()
    targets = planning.targets(case, options, device)
    board = next((target.device for target in targets if target.applies), None)
    hook = suite_hooks.load(suite_hooks.conftests_of(case))
    subject = ModelCase(case, platform, board, options, hook=hook)
    with contextlib.closing(subject.workspace), progress(f"tuning {case.name}", unit="trial") as advance:
        try:
            trials = Trials(subject, start + seconds, advance)
        except OutOfTimeError:
            return Tuned(case, platform, ran_out_of_time=True)
        if trials.first.error:
            raise SettingsError(trials.first.error)
        return _Campaign(trials, device, start + _SEARCH_SHARE * seconds).run()


class _Campaign:
    def __init__(self, trials: Trials, device: str | None, search_deadline: float) -> None:
        self._trials, self._device, self._case = trials, device, trials.case
        self._search_deadline, self._deadline = search_deadline, trials.deadline
        model, key = trials.case.model, next(iter(trials.build.forces), None)
        self._start = Tuning(key=key, wide=tuple(getattr(model, key))) if key else Tuning()

    def run(self) -> Tuned:
        layers = self._layers()
        found = latest = self._search(layers)
        while latest.failures and not latest.ran_out_of_time:
            kept = [step for step in latest.steps if step.is_kept]
            widened = [node for node in kept[-1].trial.tuning.wide if node in layers]
            chosen = [step.choice for step in kept if step.choice]
            if latest.is_over_budget and widened:  # Some other layers together may cost less than this one.
                del layers[max(widened, key=layers.__getitem__)]
            elif not latest.is_over_budget and chosen:  # The chip may lack what the tool's reference has.
                self._trials.choices.remove(chosen[-1])
            else:
                break
            latest = self._search(layers)
        found = dataclasses.replace(latest if latest.is_green else found, trials=len(self._trials))
        return self._with_board_costs(found)

    def _layers(self) -> dict[str, float]:
        """The nodes that can be widened and are not, each with its share of the work and the weights."""
        model = self._case.model
        if self._start.key is None:
            return {}
        if self._trials.build.graph:
            graph = model.source_graph
            nodes = widening.candidates(graph)
        else:  # What is a CPU node to our toolchain is a layer like any other to a vendor's.
            try:
                graph = frontends.read_graph(model.path, model.interface.shapes)
            except RegressionError:  # A tool may take a model that we cannot take apart.
                return {}
            real = (node for node in graph.nodes if graph.tensors[node.outputs[0]].dtype.kind == "f")
            nodes = [node for node in real if not widening.only_carries(node, graph)]
        taken = widening.named(graph, self._start.key, [*model.force_int16, *model.force_float])
        work = {node: ops.macs(node, graph) + graph.tensors[node.outputs[0]].size for node in nodes}
        weights = {node: sum(array.size for array in node.arrays.values()) for node in nodes}
        all_work, all_weights = sum(work.values()) or 1, sum(weights.values()) or 1
        return {
            node.name: work[node] / all_work + weights[node] / all_weights
            for node in nodes
            if node not in taken
        }

    def _search(self, layers: Mapping[str, float]) -> Tuned:
        trials, case, platform = self._trials, self._case.definition, self._case.platform
        trials.deadline = self._search_deadline
        search = Search(trials, self._start, layers)
        steps = search.run()
        trials.deadline = self._deadline
        tuning = next((step.trial.tuning for step in reversed(steps) if step.is_kept), self._start)
        found = Tuned(
            case,
            platform,
            trials.first,
            steps,
            trials.changes(tuning),
            has_choices=bool(layers or trials.choices),
            ran_out_of_time=search.ran_out_of_time,
        )
        try:
            on_all = trials.run(tuning, trials.all_samples)
            found = dataclasses.replace(found, on_all=on_all)
            if on_all.passes:
                found = self._checked(found)
            rest = sorted({*trials.all_samples} - {*search.samples})
            if rest and found.changes and not self._case.model.streaming:
                found = dataclasses.replace(found, on_the_rest=trials.run(tuning, rest))
        except OutOfTimeError:
            found = dataclasses.replace(found, ran_out_of_time=True)
        return found

    def _checked(self, found: Tuned) -> Tuned:
        """As pytest will run the case, apart from its golden."""
        case = self._case.definition.changed({**found.changes, "platforms": [found.platform]})
        checked = []
        with until(self._deadline):
            for target in driver.check_case(case, self._case.options, self._device):
                checked.append(target)
                if time.monotonic() >= self._deadline:  # The alarm rings only once.
                    break
        checks = (check for target in checked for check in (target.stages, target.archive) if check)
        failures = [failure for check in checks for failure in self._unexpected(check)]
        return dataclasses.replace(found, checked=checked, failures=failures)

    def _unexpected(self, check: driver.Checked) -> list[Failure]:
        """An `[[xfail]]` that covers the loss which tuning mends is no excuse for what the settings break."""
        expected, loss = outcome.expected_failures(check.case), Failure(self._trials.stage, "compare", "")
        if not self._trials.first.passes:
            expected = [one for one in expected if outcome.unexpected([loss], [one])]
        return outcome.unexpected(check.verdict.findings.failures, expected)

    def _with_board_costs(self, found: Tuned) -> Tuned:
        if not found.changes or not found.checked or "hardware" not in found.checked[0].stages.ran.stages:
            return found
        after = found.checked[0].stages.ran
        samples = after.stages["hardware"].samples[:2]
        with contextlib.suppress(OutOfTimeError):
            with until(self._deadline):
                before = running.run(self._case, planning.Plan(("hardware",), samples))
            if "hardware" in before.stages:
                found = dataclasses.replace(found, costs_before=costs_of(before, "hardware"))
        return dataclasses.replace(found, costs_after=costs_of(after, "hardware"))
