"""From a model that fails to the fewest operators, and then the simplest choices, that fail alike."""

from __future__ import annotations

from typing import Any

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models.recipe import UnfitError
from regression.campaigns.sweep.outcome import HUNG, Run, SweepTrial

_Place = tuple[int, str]


def isolated(whole: SweepTrial, run: Run) -> list[SweepTrial]:
    """The trials that stand for a model: itself, or else each operator alone and any run that fails.

    Each is fed what the reference gave it, so one operator's error is never put down to the next.
    """
    count = len(whole.recipe.operators)
    if not whole.outcome.has_a_culprit or count == 1:
        return [whole]
    made, trials = models.make(whole.recipe), list[SweepTrial]()
    for length in range(1, count):
        for start in range(count - length + 1):
            try:
                part = models.make(made.part(start, start + length, whole.outcome.tensors)).recipe
            except UnfitError:
                continue
            if (trial := run(part)).outcome.has_a_culprit or length == 1:
                trials.append(trial)
        if any(trial.outcome.has_a_culprit for trial in trials):
            return trials
    return [*trials, whole]


class Shrinker:
    """It simplifies many choices at once, and halves the set where the fault then goes away."""

    def __init__(self, start: SweepTrial, run: Run, budget: int) -> None:
        self.best, self._run, self._budget = start, run, budget
        self._tried: set[str] = set()

    def shrink(self) -> SweepTrial:
        """Attributes first, since those that remain say when the fault occurs."""
        self._simplify(self._places("attribute", "size", "values"), split=False)
        for role in ("attribute", "values", "size"):
            self._simplify(self._places(role))
        for place in self._places("size"):
            self._bisect(place)
        return self.best

    def _places(self, *roles: str) -> list[_Place]:
        return [
            (index, name)
            for index, step in enumerate(self.best.recipe.steps)
            for name, choice in step.choices.items()
            if choice.simpler and choice.role in roles
        ]

    def _simpler(self, place: _Place) -> tuple[Any, ...]:
        choice = self.best.recipe.steps[place[0]].choices.get(place[1])
        return choice.simpler if choice else ()

    def _simplify(self, places: list[_Place], split: bool = True) -> None:
        values = {place: simpler[0] for place in places if (simpler := self._simpler(place))}
        if values and not self._accepts(values) and split and len(values) > 1:
            self._simplify(list(values)[: len(values) // 2])
            self._simplify(list(values)[len(values) // 2 :])

    def _bisect(self, place: _Place) -> None:
        """A small size is likeliest to do, so the search starts there."""
        sizes = self._simpler(place)[1:]
        if any(self._accepts({place: size}) for size in sizes[:3]):
            return
        low, high = 3, len(sizes)
        while low < high:
            middle = (low + high) // 2
            if self._accepts({place: sizes[middle]}):
                high = middle
            else:
                low = middle + 1

    def _accepts(self, values: dict[_Place, Any]) -> bool:
        recipe = models.completed(self.best.recipe.changed(values))
        if recipe is None or repr(recipe.steps) in self._tried or len(self._tried) >= self._budget:
            return False
        self._tried.add(repr(recipe.steps))
        trial = self._run(recipe)
        if trial.outcome.cause == HUNG:  # Each such trial costs the whole time limit.
            self._budget = 0
        if fails_alike := trial.fails_like(self.best):
            self.best = trial
        return fails_alike
