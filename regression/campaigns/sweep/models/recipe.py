"""A generated model as the choices that make it. Any other choices also make a valid model, or none."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

from regression.core.result import Array

Shape = tuple[int, ...]
Role = Literal["attribute", "size", "values"]
"""What a choice decides. "values" stands for constants, scales and zero points."""
_T = TypeVar("_T")

# Around the widths of vector units, where a kernel has a tail to handle.
FEW_CHANNELS = (1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 33)
# Kernels work through hundreds of channels in blocks. A small plane must go with them, so they come up often.
CHANNELS = (*FEW_CHANNELS, 48, 64, 65, 100, 125, 128, 130, 160, 200, 256, 257, 300, 520)
LENGTHS = (*CHANNELS, 63, 129, 1030)
_PLANE = (1, 1, 1, 2, 3, 4, 5, 5, 6, 7, 7, 8, 8, 9, 12, 16, 17)
_BATCH = (*[1] * 10, 2, 2)
MOST_ELEMENTS = 8192
MOST_WEIGHTS = 1 << 17


class UnfitError(Exception):
    """These choices make no valid model."""


def require(condition: object) -> None:
    if not condition:
        raise UnfitError


class Decision(NamedTuple):
    """`simpler` has the values to try in its place, the simplest first. `options` has them all."""

    value: Any
    simpler: tuple[Any, ...] = ()
    role: Role = "attribute"
    options: tuple[Any, ...] = ()


@dataclass(frozen=True)
class RecipeStep:
    """An operator, or the model's input. `seed` gives its constants, and the choices not yet made."""

    op: str
    seed: int
    choices: Mapping[str, Decision] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Recipe:
    """`steps[0]` is the input, and each later step reads the one before.

    `samples` replace the generated ones for as long as they have the input's shape.
    """

    format: str
    steps: tuple[RecipeStep, ...]
    samples: Array | None = None

    @property
    def operators(self) -> list[str]:
        return [step.op for step in self.steps[1:]]

    @property
    def is_sequence(self) -> bool:
        return any(step.choices["sequence"].value for step in self.steps if "sequence" in step.choices)

    def to_json(self) -> dict[str, Any]:
        steps = [
            [step.op, step.seed, {name: choice.value for name, choice in step.choices.items()}]
            for step in self.steps
        ]
        samples = None if self.samples is None else [self.samples.dtype.name, self.samples.tolist()]
        return {"format": self.format, "steps": steps, "samples": samples}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Recipe:
        steps = []
        for op, seed, values in stored["steps"]:
            choices = {
                name: Decision(tuple(one) if isinstance(one, list) else one) for name, one in values.items()
            }
            steps.append(RecipeStep(op, seed, choices))
        dtype, samples = stored["samples"] or (None, None)
        return cls(stored["format"], tuple(steps), None if samples is None else np.array(samples, dtype))

    def changed(self, values: Mapping[tuple[int, str], Any]) -> Recipe:
        """With other values for some choices, each given by its step and name."""
        steps = list(self.steps)
        for (index, name), value in values.items():
            choices = {**steps[index].choices, name: Decision(value)}
            steps[index] = dataclasses.replace(steps[index], choices=choices)
        return dataclasses.replace(self, steps=tuple(steps))


class Draw:
    """Replays a step's choices, makes those that it lacks, and records them all."""

    def __init__(self, step: RecipeStep) -> None:
        self._step, self._random = step, random.Random(step.seed)
        self.made: dict[str, Decision] = {}
        self.data = np.random.default_rng(step.seed)

    def pick(self, name: str, *options: _T, role: Role = "attribute", any_value: bool = False) -> _T:
        """`options` start with the simplest, and a repeated one is likelier.

        A recorded value that is no longer among them gives way to the first, unless `any_value` will do.
        """
        distinct: list[Any] = list(dict.fromkeys(options))
        value: Any = (
            self._step.choices[name].value if name in self._step.choices else self._random.choice(options)
        )
        if value in distinct:
            simpler = distinct[: distinct.index(value)]
        elif any_value:
            simpler = [each for each in distinct if each < value] if role == "size" else distinct[:1]
        else:
            value, simpler = distinct[0], []
        self.made[name] = Decision(value, tuple(simpler), role, tuple(distinct))
        return cast("_T", value)

    def size(self, name: str, options: Sequence[int]) -> int:
        return self.pick(name, *sorted(options), role="size", any_value=True)

    def values(self, name: str, *options: _T) -> _T:
        return self.pick(name, *options, role="values", any_value=True)

    def flag(self, name: str, one_in: int = 2) -> bool:
        return self.pick(name, *[False] * (one_in - 1), True)

    def pair(self, name: str, *options: int) -> tuple[int, int]:
        """For rows and columns. Most models treat them alike, so two in three do here."""
        pairs = [(each, each) for each in options for _ in range(len(options))]
        pairs += [(rows, columns) for rows in options for columns in options]
        return self.pick(name, *sorted(pairs, key=lambda each: (sum(each), each)), any_value=True)

    def axis(self, shape: Shape, name: str = "axis") -> int:
        """Most often the last, and the batch only where there is no other."""
        last = len(shape) - 1
        return self.pick(name, last, *range(last, 0, -1))

    def input_shape(self, ranks: Sequence[int], channels_last: bool) -> Shape:
        rank = self.pick("rank", *sorted(ranks), any_value=True, role="size")
        inner = {1: [], 2: [], 3: ["width"]}.get(rank, ["height", "width"])
        sizes = {"batch": _BATCH, "channels": CHANNELS if inner else LENGTHS} | dict.fromkeys(inner, _PLANE)
        return tuple(self.size(name, sizes[name]) for name in axis_names(rank, channels_last))


def axis_names(rank: int, channels_last: bool) -> list[str]:
    require(1 <= rank <= 4)
    inner = ["height", "width"][4 - rank :]
    return ["batch", *([*inner, "channels"] if channels_last else ["channels", *inner])][-rank:]


class OperatorRecipe(NamedTuple):
    """`make(builder, x)` adds it. `weight` is about how often real models use it."""

    make: Callable[[Any, Any], Any]
    weight: float = 1
    ranks: tuple[int, ...] = (2, 3, 4, 4, 4)
    int16: bool = False


def named(make: Callable[..., Any], weights: Mapping[str, float], **fields: Any) -> dict[str, OperatorRecipe]:
    """Operators that one function adds, which is told the `kind`."""
    return {
        kind: OperatorRecipe(partial(make, kind=kind), weight, **fields) for kind, weight in weights.items()
    }


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def windows(size: int, taps: int, stride: int, dilation: int = 1, padding: int = 0) -> int:
    """How many fit along an axis."""
    count = (size + padding - (taps - 1) * dilation - 1) // stride + 1
    require(count > 0)
    return count


def second_shape(draw: Draw, shape: Shape, channel_axis: int) -> Shape:
    """For the other operand of arithmetic."""
    kind = draw.pick("broadcast", "none", "none", "none", "by channel", "scalar", "by position")
    if kind == "none":
        return shape
    kept = {"by channel": [channel_axis], "scalar": []}.get(kind, set(range(len(shape))) - {channel_axis})
    return tuple(size if axis in kept else 1 for axis, size in enumerate(shape))


def noise(data: np.random.Generator, shape: Shape, count: int, centre: float = 0) -> Array:
    """Samples from -1 to 1: even noise, the two extremes, values near `centre`, and values that repeat."""
    patterns: list[Callable[[], Array]] = [
        lambda: data.uniform(-1, 1, shape),
        lambda: data.choice([-1.0, 1.0], shape),
        lambda: data.normal(centre, 0.15, shape),
        lambda: np.where(data.random(shape) < 0.5, data.uniform(-1, 1), data.uniform(-1, 1, shape)),
    ]
    return np.stack([patterns[index % len(patterns)]() for index in range(count)]).clip(-1, 1)
