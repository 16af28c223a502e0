"""Holding a measure to its limits. The defaults of every task stand here, and nowhere else in the code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from regression.core.compare.tolerance import MetricLimits
from regression.verdict.cases.settings import Phase
from regression.verdict.findings import Findings, Margin, Reading

DEFAULT_DROP = MetricLimits(max_drop=0.02)
"""For the main measure against labels."""


class AgreementDefault(NamedTuple):
    least: float
    collapse: float
    """Below this, no set is too small to tell."""


DEFAULT_AGREEMENT = {
    "classification": AgreementDefault(0.9, 0.5),
    "detection": AgreementDefault(0.8, 0.5),
    "segmentation": AgreementDefault(0.85, 0.5),
    "embedding": AgreementDefault(0.97, 0.9),
}
_COLLAPSE_DROP = 0.5
LEAST_OF_A_CLASS = 0.5
# A sound stage may change this share of a class whose answers are all close calls.
_CHANGED_BY_CHANCE = 0.25
_LEAST_LOST = 4
# One sample in 200 is 0.005, and 0.915 - 0.905 is a little more than 0.01 in binary.
SLACK = 1e-9


def margins(reading: Reading, limits: MetricLimits, *, is_default: bool = False) -> Iterator[Margin]:
    """A change needs `reading.before`. It fails only if its interval shows that it is no chance."""
    value = reading.value
    for key, bound in limits.to_dict().items():
        sign = 1 if key in ("min", "max_drop") else -1  # 1 where more is better
        if key in ("min", "max"):
            margin = sign * (value - bound)
            yield Margin(reading, key, bound, margin, margin >= -SLACK, is_default=is_default)
        elif reading.before is not None:
            loss = sign * (reading.before - value)
            low, high = sorted(sign * end for end in reading.interval or (sign * loss,) * 2)
            is_chance = low <= 0 and loss <= _COLLAPSE_DROP
            passed = loss <= bound + SLACK or is_chance
            is_sure = not passed or max(high, loss) <= bound + SLACK
            yield Margin(reading, key, bound, bound - loss, passed, is_sure, is_default)


def hold(findings: Findings, reading: Reading, limits: MetricLimits, phase: Phase) -> bool:
    """With no room for chance. False where a limit on the change has no earlier figure to count from."""
    found = list(margins(reading, limits))
    for margin in found:
        # `[tolerance.float]` is also that stage's own table, whose levels are held as such.
        if not (phase == "golden" and reading.stage == "float" and margin.key in ("min", "max")):
            findings.margins.append(margin)
            if not margin.passed:
                findings.fail(reading.stage, phase, failure_text(margin))
    return len(found) == len(limits.to_dict())


def is_beyond_chance(lost: int, had: int, classes: int) -> bool:
    """Whether a sound stage would lose this much of any of the `classes` less than one time in 20."""
    if lost < _LEAST_LOST:
        return False
    # Chernoff's bound on the binomial's tail, which is exact where all are lost.
    outcomes = (lost, _CHANGED_BY_CHANCE), (had - lost, 1 - _CHANGED_BY_CHANCE)
    surprise = sum(count * math.log(count / (had * chance)) for count, chance in outcomes if count)
    return classes * math.exp(-surprise) < 0.05


def on_a_part(margin: Margin) -> Margin:
    """A level is meant for the whole set, so on a part of it only a collapse fails."""
    is_near = margin.key in ("min", "max") and -margin.margin <= abs(margin.bound) / 2
    return margin._replace(passed=True) if is_near else margin


def default_agreement(reading: Reading, task: str) -> Margin:
    """The reading is a drop from float's 1, so its interval is that of what was not kept."""
    least, collapse = DEFAULT_AGREEMENT[task]
    low, high = reading.interval or (1 - reading.value,) * 2
    passed = 1 - low >= least - SLACK and reading.value >= collapse
    is_sure = not passed or 1 - high >= least - SLACK
    return Margin(reading, "min", least, reading.value - least, passed, is_sure, is_default=True)


def _figures(reading: Reading) -> str:
    name, value, before, interval = reading.name, reading.value, reading.before, reading.interval
    if before is None:
        return f"{name} is {value:.4g}"
    if name == "agreement" and reading.reference == "float":
        text, ends = f"agreement is {value:.4g}", interval and (1 - interval[1], 1 - interval[0])
    else:
        verb, sign = ("fell", 1) if value <= before else ("rose", -1)
        change = round(abs(before - value), 4) or float(f"{abs(before - value):.1g}")
        text = f"{name} {verb} by {change:.4g}, from {before:.4g} to {value:.4g}"
        ends = interval and (min(sign * end for end in interval), max(sign * end for end in interval))
    return f"{text} (95% interval {ends[0]:.3f} to {ends[1]:.3f})" if ends else text


def _limit(margin: Margin) -> str:
    return f"{'the default ' if margin.is_default else ''}{margin.key} = {margin.bound:g}"


def _subject(reading: Reading) -> str:
    against = {None: "", "golden": " against its golden"}.get(reading.reference)
    return reading.stage + (f" against {reading.reference}" if against is None else against)


def failure_text(margin: Margin, detail: str = "") -> str:
    reading, key = margin.reading, margin.key
    if key == "min":
        passing = math.floor((margin.bound + margin.margin) * 1000) / 1000
    else:
        passing = math.ceil((margin.bound - margin.margin) * 1000) / 1000
    side = {"min": "below", "max": "above"}.get(key, "beyond")
    samples = f" on {reading.samples:,} samples" if reading.samples else ""
    return (
        f"{_subject(reading)}: {_figures(reading)}{samples}, {side} {_limit(margin)}"
        f"{f': {detail}' if detail else ''}. It would pass with metrics.{reading.name}.{key} = {passing:g}."
    )


def doubt_text(doubtful: list[Margin]) -> str:
    """For the limits of one stage that its samples can neither confirm nor break."""
    first = doubtful[0].reading
    parts = "; ".join(f"{_figures(margin.reading)}, against {_limit(margin)}" for margin in doubtful)
    count = "1 sample is" if first.samples == 1 else f"{first.samples:,} samples are"
    return f"{_subject(first)}: {count} too few to tell: {parts}. Give more samples."
