"""Which models a sweep tries next: near what has failed, and where it has not been."""

from __future__ import annotations

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models import Operator, Weights
from regression.campaigns.sweep.models.recipe import Recipe
from regression.campaigns.sweep.outcome import SweepTrial

ROUND = 40
"""Models between two looks at the results. It is fixed, so that the number of jobs changes no model."""
_CANDIDATES = 3
_KEPT_OF_A_FAILURE, _KEPT_OF_AN_EXAMPLE = 0.5, 0.8
_TRIES_BEFORE_GIVING_UP = 2


class Steering:
    """`examples` have the sizes of a user's own layers, by operator."""

    def __init__(self, weights: Weights, seed: int, examples: Mapping[Operator, Sequence[Recipe]]) -> None:
        self._weights, self._seed, self._examples = weights, seed, examples
        self._turns = models.turns(weights, seed)
        self._number = 0
        self._unreached = {op: format for format, op in reversed(list(weights))}
        self._outcomes: dict[Operator, Counter[str]] = defaultdict(Counter)
        self._failures: dict[str, list[Recipe]] = defaultdict(list)
        self._combinations: set[object] = set()

    def learn(self, trials: Iterable[SweepTrial]) -> None:
        for recipe, outcome in trials:
            self._outcomes[recipe.format, recipe.operators[-1]][outcome.kind] += 1
            if outcome.column in ("larger", "crash"):
                self._failures[recipe.operators[-1]].append(recipe)

    def next(self) -> Recipe:
        chance = random.Random(f"model {self._seed} {self._number}")
        # After the first round, of every five models one goes to a failure and two to operators not yet met.
        slot = self._number % 5 if self._number >= ROUND else None
        self._number += 1
        recipe = self._near_a_failure(chance) if slot == 0 else None
        if recipe is None:
            op = next(iter(self._unreached), None) if slot in (1, 2) else None
            first = (self._unreached[op], op) if op else self._next_turn()
            # The rarest combinations have many odd settings, so every other model is left as it comes.
            count = _CANDIDATES if slot is not None and self._number % 2 else 1
            candidates = [self._starting_with(first, chance) for _ in range(count)]
            recipe = max(candidates, key=lambda one: len(_combinations(one) - self._combinations))
        self._combinations |= _combinations(recipe)
        self._unreached.pop(recipe.operators[0], None)
        return recipe

    def _wanted(self) -> Weights:
        """Not the operators that the toolchain lacks, and 16 bits only after a first round in 8."""
        wanted = {}
        for operator, weight in self._weights.items():
            outcomes = self._outcomes[operator]
            is_lacking = outcomes["missing"] == outcomes.total() >= _TRIES_BEFORE_GIVING_UP
            must_wait = self._number <= ROUND and models.is_second_type(operator, self._weights)
            if not is_lacking and not must_wait:
                wanted[operator] = weight
        return wanted or self._weights

    def _next_turn(self) -> Operator:
        wanted = self._wanted()
        return next(operator for operator in self._turns if operator in wanted)

    def _near_a_failure(self, chance: random.Random) -> Recipe | None:
        if not self._failures:
            return None
        failed = chance.choice(self._failures[chance.choice(sorted(self._failures))])
        return models.near(failed, _KEPT_OF_A_FAILURE, chance)

    def _starting_with(self, first: Operator, chance: random.Random) -> Recipe:
        examples = self._examples.get(first)
        start = models.near(chance.choice(examples), _KEPT_OF_AN_EXAMPLE, chance) if examples else None
        return models.lengthened(start or models.single(first, chance), self._wanted(), chance)


def _combinations(recipe: Recipe) -> set[object]:
    """Each pair of the first operator's settings. Sizes count by their power of two."""
    settings = []
    for step in recipe.steps[:2]:
        for name, choice in step.choices.items():
            if choice.role != "values":
                value = choice.value.bit_length() if choice.role == "size" else choice.value
                settings.append((step.op, name, value))
    return {(recipe.format, pair) for pair in itertools.combinations(settings, 2)}
