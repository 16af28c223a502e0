"""The limits of one boundary, and how more specific tables refine them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated, Any

from regression.core.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, Table, within

GOOD_SNR_DB = 15
"""The least SNR against float at which a quantised output counts as sound, where a case states none."""
_Share = Annotated[float, within(0, 1)]
_ACCURACY_KEYS = ("min_accuracy", "max_accuracy_drop")
_RANK_KEYS = ("top_k", "min_top_k_agreement")


class Rule(Table):
    """Limits on one tensor. All that are stated must hold; with none stated, values must be equal."""

    exact: bool | None = None
    """Every element is equal."""
    max_steps: NonNegativeInt | None = None
    """No element is more than this many quantisation steps off. A float tensor must be equal."""
    atol: NonNegativeFloat | None = None
    """Everywhere, `abs(actual - expected) <= atol + rtol * abs(expected)`."""
    rtol: NonNegativeFloat | None = None
    """The relative part of that limit."""
    min_snr_db: float | None = None
    """The least `10 log10(sum(expected²) / sum((actual - expected)²))`."""
    min_cosine: Annotated[float, within(-1, 1)] | None = None
    """The least cosine between the two."""
    max_magnitude_error: NonNegativeFloat | None = None
    """Since a cosine ignores gain, the ratio of the norms is also within 1 ± this, by default 0.05."""
    top_k: PositiveInt | None = None
    """How many best classes must agree, along the last axis longer than 1. By default it is 1."""
    min_top_k_agreement: _Share | None = None
    """The share of decisions that must agree so. By default all must."""

    def check_together(self) -> None:
        if self.exact is False and not self.limits():
            raise ValueError("exact = false checks nothing. State a limit, such as max_steps = 1")
        if self.exact and len(self.limits()) > 1:
            raise ValueError("exact = true leaves no room for other limits on values. Keep one or the other")

    def limits(self) -> dict[str, Any]:
        """The stated limits on values."""
        stated = {key: getattr(self, key) for key in Rule.defaults}
        return {key: value for key, value in stated.items() if value is not None and value is not False}

    @property
    def demands_equality(self) -> bool:
        return bool(self.exact) or self.max_steps == 0 or not self.limits()

    @property
    def holds_per_element(self) -> bool:
        """True when samples that pass together also pass alone, unlike under SNR, cosine or rank."""
        return set(self.limits()) <= {"exact", "max_steps", "atol", "rtol"}

    def __str__(self) -> str:
        limits = self.limits()
        if self.min_snr_db == -math.inf:
            return "shown, not judged"
        return ", ".join(f"{key} = {limits[key]:g}" for key in limits if key != "exact") or "exact"


class OutputRule(Rule):
    """A rule, and limits on the output's top-1 accuracy."""

    min_accuracy: _Share | None = None
    """The least top-1 accuracy against the labels."""
    max_accuracy_drop: _Share | None = None
    """How far accuracy may be below the reference's, on the same samples."""

    @property
    def limits_accuracy(self) -> bool:
        return self.min_accuracy is not None or self.max_accuracy_drop is not None


class MetricLimits(Table):
    """Limits on one measure, such as `map`. All that are stated must hold."""

    min: float | None = None
    """The least that it may be."""
    max: float | None = None
    """The most that it may be."""
    max_drop: NonNegativeFloat | None = None
    """How far it may be below the reference's, on the same samples."""
    max_rise: NonNegativeFloat | None = None
    """How far it may be above the reference's."""

    def check_together(self) -> None:
        if not self.to_dict():
            raise ValueError("it limits nothing. State min, max, max_drop or max_rise")


class Tolerance(OutputRule):
    """A `[tolerance.BOUNDARY]` table, with rules for single outputs or the layers."""

    outputs: dict[str, OutputRule] = {}
    """Limits for one output or a slice of it, by name."""
    layers: Rule | None = None
    """Limits for the inner tensors."""
    metrics: dict[str, MetricLimits] = {}
    """Limits on the task's measures and your own, by name."""

    @classmethod
    def combine(cls, tables: Iterable[Tolerance], default: Rule) -> Tolerance:
        """Later tables win key by key. `default` holds only where none of them limits the values."""
        limits: dict[str, Any] = {}
        rest: dict[str, Any] = {"outputs": {}, "metrics": {}}
        for table in tables:
            if stated := table.limits():
                limits = stated if table.exact or "exact" in limits else limits | stated
            for key in (*_ACCURACY_KEYS, "layers"):
                if getattr(table, key) is not None:
                    rest[key] = getattr(table, key)
            rest["outputs"] |= table.outputs
            for name, stated_here in table.metrics.items():
                earlier = rest["metrics"].get(name, stated_here)
                rest["metrics"][name] = earlier.changed(**stated_here.to_dict())
        return cls(**(limits or default.limits()), **rest)

    @property
    def needs_labels(self) -> bool:
        return any(each.limits_accuracy for each in (self, *self.outputs.values()))

    def without_value_limits(self) -> Tolerance:
        return self.changed(**Rule.defaults)

    def only_showing(self, names: Iterable[str]) -> Tolerance:
        """Of these outputs, those with no limits of their own pass at any SNR."""
        outputs = dict(self.outputs)
        for name in names:
            if self.for_output(name) is self:
                outputs[name] = outputs.get(name, OutputRule()).changed(min_snr_db=-math.inf)
        return self.changed(outputs=outputs)

    def for_output(self, name: str) -> Rule:
        own = self.outputs.get(name)
        return own if own is not None and own.limits() else self

    def for_layers(self) -> Rule | None:
        """None when the boundary is judged by rank alone, which means nothing for a feature map."""
        if self.layers is not None:
            return self.layers
        limits = {key: value for key, value in self.limits().items() if key not in _RANK_KEYS}
        return Rule(**limits) if limits or not self.limits() else None
