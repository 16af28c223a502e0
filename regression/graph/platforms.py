"""Number formats: the built-in platforms, and chips that users describe on top of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from regression.core.errors import suggest
from regression.core.validation import Before, Table, within
from regression.graph.numerics import ROUNDINGS
from regression.graph.traits import Trait, having

ROUNDING_KEYS = ("default", *sorted([*having(Trait.ROUNDS), "depthwise_conv"]))
"""The keys of a chip's `rounding` table: the operators that rescale."""

Overflow = Literal["error", "wrap", "saturate"]
WeightRounding = Literal["nearest", "balanced"]


@dataclass(frozen=True)
class Platform:
    """How real values become integers, and how those are rounded.

    `radix` makes each activation scale the reciprocal of a float32, per channel where the operators allow.
    `kernels` names the runtime to follow where TFLite's runtimes differ. With no `accumulator_bits`, sums
    have 32 bits for 8-bit operands and 48 for wider ones.
    """

    name: str
    activation_bits: int = 8
    weight_bits: int = 8
    symmetric: bool = False
    radix: bool = False
    kernels: Literal["micro", "litert", "xnnpack"] = "micro"
    rounding: Mapping[str, str] = field(default_factory=dict)
    accumulator_bits: int | None = None
    overflow: Overflow = "error"
    weight_rounding: WeightRounding = "nearest"

    def rounding_for(self, key: str, fallback: str = "double") -> str:
        """The rule for one of `ROUNDING_KEYS`. `fallback` applies where this platform states none."""
        keys = (key, "conv", "default") if key == "depthwise_conv" else (key, "default")
        return next((self.rounding[each] for each in keys if each in self.rounding), fallback)

    def to_json(self) -> dict[str, Any]:
        """Goldens hold a digest of this, and the first were recorded before `weight_rounding` was a key."""
        stated = dataclasses.asdict(self)
        if self.weight_rounding == "nearest":
            del stated["weight_rounding"]
        return stated


_BUILT_IN = {
    platform.name: platform
    for platform in (
        Platform("int8"),
        Platform("int16x8", activation_bits=16, symmetric=True),
        Platform("radix8", symmetric=True, radix=True, rounding={"default": "single_even"}),
        Platform("radix16", 16, 16, symmetric=True, radix=True, rounding={"default": "single_even"}),
        Platform("litert", kernels="litert", rounding={"dense": "single_away"}),
        Platform(
            "xnnpack",
            kernels="xnnpack",
            rounding={
                "default": "float32",
                **dict.fromkeys(("add", "sub", "requantize"), "single_up"),
                **dict.fromkeys(("matmul", "prelu"), "double"),
            },
        ),
    )
}
NAMES = tuple(_BUILT_IN)


def _known_rules(given: object) -> object:
    rules = {"default": given} if isinstance(given, str) else given
    for key, rule in rules.items() if isinstance(rules, dict) else ():
        if key not in ROUNDING_KEYS:
            raise ValueError(f"{key!r} is no operator that rounds. {suggest(str(key), ROUNDING_KEYS)}")
        if rule not in ROUNDINGS:
            raise ValueError(f"{rule!r} is no rounding rule. {suggest(str(rule), ROUNDINGS)}")
    return rules


class PlatformChanges(Table):
    """A `[chips.NAME]` table: a base platform and what differs from it."""

    base: str = "int8"
    """The platform or other chip whose values the other keys start from."""
    rounding: Annotated[dict[str, str], Before(_known_rules)] = {}
    """A rounding rule, or a table of them by operator, where `default` replaces all of the base's."""
    accumulator_bits: Annotated[int, within(8, 48)] | None = None
    """The width of a complete sum with its bias, from 8 to 48. By default it is 32, or 48 with 16-bit
    operands."""
    overflow: Overflow | None = None
    """What a sum that does not fit does. By default `fixed` fails if wrapping changes a code."""
    weight_bits: Annotated[int, within(2, 16)] | None = None
    """The width of the weights, from 2 to 16."""
    weight_rounding: WeightRounding | None = None
    """With `"balanced"`, a float layer's weights are rounded so that their errors cancel."""

    def applied(self, name: str, base: Platform) -> Platform:
        inherited = {} if "default" in self.rounding else base.rounding
        keys = {"accumulator_bits", "overflow", "weight_bits", "weight_rounding"}
        stated = self.to_dict(keys)
        return dataclasses.replace(base, name=name, rounding={**inherited, **self.rounding}, **stated)


def resolve(name: str) -> Platform:
    """One of `NAMES`."""
    return _BUILT_IN[name]
