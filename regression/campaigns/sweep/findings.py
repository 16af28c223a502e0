"""Failures grouped into findings, one for each root cause."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from regression.campaigns.sweep import models, triggers
from regression.campaigns.sweep.outcome import HUNG, SweepTrial
from regression.campaigns.sweep.pool import Pool
from regression.campaigns.sweep.rounding import shared_rules
from regression.campaigns.sweep.shrinking import Shrinker
from regression.campaigns.sweep.triggers import Trigger
from regression.diagnose import causes
from regression.diagnose.causes import Cause

_MOST_FAULTS_IN_A_GROUP = 5


@dataclass(frozen=True)
class Finding:
    """`members` are the generated models, or parts of them, that failed this way.

    `spared` are models that passed, although they differ from a failing one in a single setting.
    """

    cause: str
    smallest: SweepTrial
    members: list[SweepTrial]
    trigger: Trigger
    spared: list[SweepTrial]

    @property
    def op(self) -> str:
        """Where operators only fail together, the last of them."""
        return self.smallest.recipe.operators[-1]

    @property
    def trials(self) -> list[SweepTrial]:
        return [self.smallest, *self.members]

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(trial.recipe.operators[-1] for trial in self.trials))

    @property
    def max_steps(self) -> int:
        return max(trial.outcome.max_steps for trial in self.trials)

    @property
    def rules(self) -> list[str]:
        return shared_rules(self.trials)

    @property
    def is_slight(self) -> bool:
        return self.smallest.outcome.column == "one step"

    def shares_a_cause_with(self, other: Finding) -> bool:
        return not set(self.cause.split(" or ")).isdisjoint(other.cause.split(" or "))

    @property
    def is_named(self) -> bool:
        return not self.cause.startswith(Cause.UNKNOWN)


def grouped(trials: Iterable[SweepTrial]) -> list[list[SweepTrial]]:
    """A float model's operators get new scales when they run alone, and may then miss the ties that they met.

    So a model that a rounding rule reproduces is left out if one of its operators shows that rule alone.
    """
    faults, groups = [each for each in trials if each.outcome.is_fault], defaultdict(list)

    def roundings(trial: SweepTrial) -> set[tuple[str, str]]:
        return set(itertools.product(trial.recipe.operators, trial.outcome.rules))

    shown = {pair for each in faults if len(each.recipe.operators) == 1 for pair in roundings(each)}
    for each in faults:
        *before, last = each.recipe.operators
        if not before or shown.isdisjoint(roundings(each)):
            # The same words from a tool are the same fault, in whatever operator.
            place = ("", "", False) if each.outcome.is_quoted else (last, each.recipe.format, bool(before))
            groups[place, each.outcome.signature].append(each)
    return [groups[key] for key in sorted(groups)]


def _size(trial: SweepTrial) -> tuple[int, int, int]:
    recipe = trial.recipe
    return len(recipe.operators), len(triggers.attributes(recipe)), models.make(recipe).elements


def examine(group: list[SweepTrial], pool: Pool, budget: int, likely: list[str]) -> list[Finding]:
    """A member that lacks what the shrunk model needs has another fault, and is shrunk in turn.

    The `likely` rules fit the whole sweep, so they are named before others that fit this group.
    """
    found: list[Finding] = []
    waiting = group
    while waiting:
        start = min(waiting, key=_size)
        smallest = Shrinker(start, pool.run, budget).shrink()
        outcome, spared = smallest.outcome, []
        # Rounding shows by chance, whatever the attributes, and a tool's message already tells faults apart.
        is_one_fault = outcome.is_quoted or outcome.column == "one step" or shared_rules(waiting)
        if is_one_fault or outcome.cause == HUNG or len(found) + 1 == _MOST_FAULTS_IN_A_GROUP:
            trigger = Trigger() if outcome.is_quoted else triggers.of(smallest.recipe)
            members, waiting = waiting, []
        else:
            trigger, others = triggers.probed(start, smallest, pool.run, budget)
            members = [trial for trial in waiting if trial is start or trigger.is_met_by(trial.recipe)]
            spared = [trial for trial in others if trial.outcome.passed]
            others = [trial for trial in others if trial not in spared]
            others += triggers.failing_without(trigger, members[:budget], pool.run)
            met = [trigger, *(finding.trigger for finding in found)]
            waiting = [trial for trial in waiting if trial not in members]
            waiting += [trial for trial in others if not any(one.is_met_by(trial.recipe) for one in met)]
        cause = _cause(start, smallest, members, pool, likely)
        found.append(Finding(cause, smallest, [one for one in members if one in group], trigger, spared))
    return found


def by_root_cause(found: list[Finding]) -> list[Finding]:
    found = _without_lone_feeds(found)
    return _merged(_merged(found, _is_one_fault_of_an_operator), _is_one_fault_of_shared_code)


def _merged(found: list[Finding], is_one: Callable[[Finding, Finding], bool]) -> list[Finding]:
    kept: list[Finding] = []
    for finding in sorted(found, key=lambda one: (one.is_slight, not one.is_named, _size(one.smallest))):
        for position, first in enumerate(kept):
            if is_one(first, finding):
                is_as_large = finding.is_slight == first.is_slight
                trigger = first.trigger.joined(finding.trigger) if is_as_large else first.trigger
                members, spared = first.members + finding.members, first.spared + finding.spared
                kept[position] = replace(first, members=members, trigger=trigger, spared=spared)
                break
        else:
            kept.append(finding)
    return kept


def _is_one_fault_of_an_operator(first: Finding, second: Finding) -> bool:
    ours, theirs = first.smallest.outcome, second.smallest.outcome
    if (first.op, ours.kind, ours.stage) != (second.op, theirs.kind, theirs.stage):
        return False
    if second.is_slight and not first.is_slight:  # A large fault may happen to cost only one step.
        is_met = all(first.trigger.is_met_by(trial.recipe) for trial in second.members)
        return bool(first.trigger.values) and is_met and not second.rules
    if ours.kind == "mismatch" and first.is_named and second.is_named:
        needed = first.trigger.values.keys(), second.trigger.values.keys()
        shares_a_need = bool(needed[0] & needed[1]) or not all(needed) or bool(first.rules)
        return shares_a_need and first.shares_a_cause_with(second)
    # The second may need all that the first does, and something more for the error to show.
    is_within = bool(first.trigger.values) and first.trigger.is_met_by(second.smallest.recipe)
    is_alike = first.smallest.fails_like(second.smallest)
    return is_alike and (first.is_slight or is_within or first.trigger.overlaps(second.trigger))


def _is_one_fault_of_shared_code(first: Finding, second: Finding) -> bool:
    if not first.is_named or not first.shares_a_cause_with(second) or first.op == second.op:
        return False
    is_one_trigger = bool(first.trigger.values) and first.trigger.overlaps(second.trigger)
    return is_one_trigger or not set(first.rules).isdisjoint(second.rules)


def _without_lone_feeds(found: list[Finding]) -> list[Finding]:
    """A wrong Transpose or Neg looks like a wrongly fed input, which would spoil other operators too."""

    def is_lone(finding: Finding) -> bool:
        is_feed = finding.cause.startswith(tuple(causes.WRONG_FEED))
        return is_feed and all(each.op == finding.op for each in found if each.cause == finding.cause)

    return [replace(each, cause=Cause.UNKNOWN) if is_lone(each) else each for each in found]


def _cause(
    start: SweepTrial, smallest: SweepTrial, members: list[SweepTrial], pool: Pool, likely: list[str]
) -> str:
    operators = smallest.recipe.operators
    context = f", after {' and '.join(operators[:-1])}" if operators[1:] else ""
    if smallest.outcome.kind != "mismatch":
        return smallest.outcome.cause + context
    if rules := shared_rules([smallest, *members]):
        rules = [each for each in rules if each in likely] or rules
        return " or ".join(causes.ROUNDING[rule] for rule in rules) + context
    # Fewer causes fit the model before shrinking by chance, but it may also have a rounding of its own.
    for trial in (start, smallest) if smallest.outcome.column == "larger" else (start,):
        if trial.outcome.reference != "float":
            explained = pool.run(trial.recipe, explain=True).outcome
            if explained.kind == "mismatch" and explained.cause:
                return explained.cause + context
    needed, batch = triggers.attributes(smallest.recipe), smallest.recipe.steps[0].choices.get("batch")
    if batch and batch.value > 1:
        needed["batch"] = batch.value
    if needed and smallest.outcome.column == "larger":
        return f"{Cause.UNKNOWN}, with {triggers.describe_choices(needed)}{context}"
    return Cause.UNKNOWN + context
