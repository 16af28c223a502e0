"""What a fault needs in order to show: the values of some attributes, and perhaps a large size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models.recipe import Decision, Recipe
from regression.campaigns.sweep.outcome import Run, SweepTrial

# A smaller size that survives shrinking is mostly there to give the error a chance to show.
_LARGE = 32


@dataclass(frozen=True)
class Trigger:
    values: Mapping[str, frozenset[Any]] = field(default_factory=dict)
    """By attribute of the last operator, those that are known to bring the fault about."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The least that did."""

    def is_met_by(self, recipe: Recipe) -> bool:
        chosen = _choices(recipe)
        has_values = all(name in chosen and chosen[name].value in self.values[name] for name in self.values)
        return has_values and all(
            name in chosen and chosen[name].value >= self.sizes[name] for name in self.sizes
        )

    def overlaps(self, other: Trigger) -> bool:
        is_alike = (self.values.keys(), self.sizes.keys()) == (other.values.keys(), other.sizes.keys())
        return is_alike and all(self.values[name] & other.values[name] for name in self.values)

    def joined(self, other: Trigger) -> Trigger:
        """What is needed by either."""
        values = {
            name: self.values[name] | other.values[name] for name in self.values if name in other.values
        }
        sizes = {name: min(self.sizes[name], other.sizes[name]) for name in self.sizes if name in other.sizes}
        return Trigger(values, sizes)

    def to_json(self) -> dict[str, list[str]]:
        needs = {name: sorted(map(describe_value, values)) for name, values in self.values.items()}
        return needs | {name: ["large"] for name in self.sizes}


def _choices(recipe: Recipe) -> dict[str, Decision]:
    of_input = {f"input {name}": choice for name, choice in recipe.steps[0].choices.items()}
    return {**of_input, **recipe.steps[-1].choices}


def attributes(recipe: Recipe) -> dict[str, Any]:
    """Those of the last operator that are not at their simplest."""
    choices = recipe.steps[-1].choices.items()
    return {name: choice.value for name, choice in choices if choice.simpler and choice.role == "attribute"}


def of(smallest: Recipe) -> Trigger:
    values = {name: frozenset([value]) for name, value in attributes(smallest).items()}
    sizes = {name: choice.value for name, choice in _choices(smallest).items() if choice.role == "size"}
    return Trigger(values, {name: size for name, size in sizes.items() if size >= _LARGE})


def probed(
    start: SweepTrial, smallest: SweepTrial, run: Run, budget: int
) -> tuple[Trigger, list[SweepTrial]]:
    """The trigger with the other values that fail alike, and the probes that pass or have another fault.

    The probes keep the sizes of `start`, since an error needs many values to show what kind it is.
    """
    trigger, choices = of(smallest.recipe), start.recipe.steps[-1].choices
    needless = attributes(start.recipe).keys() - trigger.values.keys()
    plain = _without(needless, start, run) if needless and trigger.values else None
    base = plain if plain and plain.fails_like(start) else start
    values, others = dict(trigger.values), []
    for name in sorted(trigger.values.keys() & choices.keys()):
        own = choices[name].value
        untried = [value for value in choices[name].options[1:] if value != own][: budget // len(values)]
        tried = {value: trial for value in untried if (trial := _with({name: value}, base, run))}
        # Named modes have code of their own, so two are taken for one fault only if no mode works.
        is_by_mode = isinstance(own, str) and not all(trial.fails_like(start) for trial in tried.values())
        for value, trial in tried.items():
            if trial.fails_like(start) and not (is_by_mode or trial.outcome.looks_unlike(base.outcome)):
                values[name] |= {value}
            elif trial.fails_like(start) or trial.outcome.passed:
                others.append(trial)
    return Trigger(values, trigger.sizes), others


def failing_without(trigger: Trigger, trials: Iterable[SweepTrial], run: Run) -> Iterator[SweepTrial]:
    """A model that still fails once its trigger is taken away has a second fault, which the first hid."""
    for trial in trials:
        names = trigger.values.keys() & trial.recipe.steps[-1].choices.keys()
        again = _without(names, trial, run) if len(attributes(trial.recipe)) > len(names) > 0 else None
        if again and again.fails_like(trial):
            yield again


def _without(names: Iterable[str], trial: SweepTrial, run: Run) -> SweepTrial | None:
    """With these attributes at their simplest."""
    return _with({name: trial.recipe.steps[-1].choices[name].options[0] for name in names}, trial, run)


def _with(values: Mapping[str, Any], trial: SweepTrial, run: Run) -> SweepTrial | None:
    """With other values in its last operator, if they make a model."""
    recipe = models.completed(trial.recipe.changed({(-1, name): value for name, value in values.items()}))
    return run(recipe) if recipe else None


def describe_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(describe_value, value))})"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def describe_choices(values: dict[str, Any]) -> str:
    return ", ".join(
        name if each is True else f"{name} {describe_value(each)}" for name, each in values.items()
    )
