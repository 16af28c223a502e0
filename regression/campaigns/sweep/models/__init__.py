"""Seeded, valid models of one to three operators."""

from __future__ import annotations

import dataclasses
import heapq
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from regression.campaigns.sweep.models.recipe import (
    Decision,
    Draw,
    OperatorRecipe,
    Recipe,
    RecipeStep,
    UnfitError,
    axis_names,
    require,
)
from regression.core.errors import SettingsError, suggest
from regression.core.result import Array, Tensors

FORMATS = ("onnx", "tflite", "tflite-int16", "pt2")
INPUT = "input"
Operator = tuple[str, str]
"""Its format and its name."""
Weights = Mapping[Operator, float]
_SHARE_OF_SECOND_TYPE = 0.25
_LENGTHS = (1, 1, 1, 1, 1, 1, 2, 2, 3)
_ATTEMPTS = 50
_STEPS_OF_A_SEQUENCE = 12


def _maker(format: str) -> tuple[Callable[[], Any], Mapping[str, OperatorRecipe]]:
    """What makes a builder, and the operators that it takes. A format's libraries are imported only here."""
    if format.startswith("tflite"):
        from regression.campaigns.sweep.models.tflite_builder import TfliteBuilder
        from regression.campaigns.sweep.models.tflite_operators import OPERATORS

        if format == "tflite":
            return partial(TfliteBuilder, "int8"), OPERATORS
        return partial(TfliteBuilder, "int16"), {name: each for name, each in OPERATORS.items() if each.int16}
    from regression.campaigns.sweep.models import onnx_builder, onnx_operators, pytorch_builder

    if format == "onnx":
        return onnx_builder.OnnxBuilder, onnx_operators.OPERATORS
    return pytorch_builder.PyTorchBuilder, pytorch_builder.OPERATORS


def operators(format: str) -> Mapping[str, OperatorRecipe]:
    return _maker(format)[1]


@dataclass(frozen=True)
class Made:
    """A model. Its `recipe` has every choice, and `values` has what each step gives."""

    recipe: Recipe
    values: list[Any]
    _builder: Any

    @property
    def elements(self) -> int:
        return sum(math.prod(each.shape) for each in self.values)

    def samples(self) -> dict[str, Array]:
        given, x, seed = self.recipe.samples, self.values[0], self.recipe.steps[0].seed
        if given is not None and given.shape[1:] == x.shape:
            return {**self._builder.samples(seed, len(given)), x.name: given}
        count = _STEPS_OF_A_SEQUENCE if self.recipe.is_sequence else self._builder.sample_count
        return dict(self._builder.samples(seed, count))

    def save(self, folder: Path) -> Path:
        path = folder / f"model{self._builder.suffix}"
        path.write_bytes(self._builder.content())
        return path

    def part(self, start: int, stop: int, tensors: Tensors) -> Recipe:
        """The operators from `start` to before `stop`, fed what `tensors` has for their input."""
        steps, x = self.recipe.steps, self.values[start]
        if start == 0:
            return dataclasses.replace(self.recipe, steps=steps[: stop + 1])
        sizes = zip(axis_names(len(x.shape), self._builder.channels_last), x.shape, strict=True)
        choices = {"rank": Decision(len(x.shape))} | {name: Decision(size) for name, size in sizes}
        first = RecipeStep(INPUT, steps[0].seed, choices | self._builder.choices_for(x))
        return Recipe(self.recipe.format, (first, *steps[start + 1 : stop + 1]), tensors.get(x.name))


def make(recipe: Recipe) -> Made:
    """Raises `UnfitError` where the choices make no valid model."""
    new_builder, known = _maker(recipe.format)
    builder, steps, values = new_builder(), [], list[Any]()
    for step in recipe.steps:
        builder.draw = Draw(step)
        if values:
            require(builder.is_activation(values[-1]))
            values.append(known[step.op].make(builder, values[-1]))
        else:
            values.append(builder.first_input(known[recipe.steps[1].op].ranks))
        steps.append(dataclasses.replace(step, choices=builder.draw.made))
    return Made(dataclasses.replace(recipe, steps=tuple(steps)), values, builder)


def completed(recipe: Recipe) -> Recipe | None:
    """With every choice made, or None if its own make no valid model."""
    try:
        return make(recipe).recipe
    except UnfitError:
        return None


def select(formats: Sequence[str], names: Sequence[str] = ()) -> dict[Operator, float]:
    """Weights by format and operator. A name that no format spells that way may have any case."""
    known = {(format, op): each.weight for format in formats for op, each in operators(format).items()}
    known |= {key: known[key] * _SHARE_OF_SECOND_TYPE for key in known if is_second_type(key, known)}
    kinds = dict.fromkeys(format.removesuffix("-int16") for format in formats)
    chosen: dict[Operator, float] = {}
    for name in names:
        exact = [key for key in known if key[1] == name]
        found = exact or [key for key in known if key[1].lower() == name.lower()]
        if not found:
            raise SettingsError(
                f"There are no {' or '.join(kinds)} models with the operator {name!r}. "
                f"{suggest(name, dict.fromkeys(op for _, op in known))}"
            )
        chosen |= {key: known[key] for key in found}
    return dict(sorted(chosen.items())) or known


def is_second_type(operator: Operator, weights: Weights) -> bool:
    """Whether it is the 16-bit form of an operator that is also swept in 8 bits."""
    return operator[0] == "tflite-int16" and ("tflite", operator[1]) in weights


def turns(weights: Weights, seed: int) -> Iterator[Operator]:
    """Without end. Operators take turns by weight, so that none is left out by chance."""
    chance = random.Random(f"order {seed}")
    queue = [(chance.random() / weight, operator) for operator, weight in weights.items()]
    heapq.heapify(queue)
    while True:
        due, operator = queue[0]
        heapq.heapreplace(queue, (due + 1 / weights[operator], operator))
        yield operator


def _step(op: str, chance: random.Random) -> RecipeStep:
    return RecipeStep(op, chance.getrandbits(32))


def single(operator: Operator, chance: random.Random) -> Recipe:
    format, op = operator
    while True:
        if recipe := completed(Recipe(format, (_step(INPUT, chance), _step(op, chance)))):
            return recipe


def lengthened(recipe: Recipe, weights: Weights, chance: random.Random) -> Recipe:
    """One model in three gets another operator or two."""
    followers = {op: weight for (format, op), weight in weights.items() if format == recipe.format}
    length = chance.choice(_LENGTHS)
    for op in chance.choices(list(followers), list(followers.values()), k=_ATTEMPTS) if followers else ():
        if len(recipe.operators) >= length:
            break
        recipe = completed(Recipe(recipe.format, (*recipe.steps, _step(op, chance)))) or recipe
    return recipe


def near(recipe: Recipe, kept: float, chance: random.Random) -> Recipe | None:
    """The same operators with new constants, keeping about this share of the choices."""
    for _ in range(_ATTEMPTS):
        steps = []
        for step in recipe.steps:
            choices = {name: choice for name, choice in step.choices.items() if chance.random() < kept}
            steps.append(dataclasses.replace(_step(step.op, chance), choices=choices))
        if found := completed(Recipe(recipe.format, tuple(steps))):
            return found
    return None
