"""The rounding rules that account for a sweep's mismatches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from regression.campaigns.sweep.outcome import SweepTrial
from regression.diagnose.wording import chip_toml
from regression.graph.numerics import ROUNDINGS
from regression.model.options import Chip


def shared_rules(trials: Iterable[SweepTrial]) -> list[str]:
    """Those that reproduce every one of them."""
    shared = set(ROUNDINGS).intersection(*(trial.outcome.rules for trial in trials))
    return [rule for rule in ROUNDINGS if rule in shared]


def _telling(trials: Iterable[SweepTrial]) -> list[SweepTrial]:
    """An error that no rule could cause says nothing about how the chip rounds."""
    rounding = (each for each in trials if each.outcome.rounding_keys)
    return [each for each in rounding if each.outcome.rules or each.outcome.column == "one step"]


def chip_rules(trials: Iterable[SweepTrial]) -> list[str]:
    return shared_rules(_telling(trials))


def chip_settings(chip: Chip, trials: list[SweepTrial], shrunk: list[SweepTrial]) -> dict[str, Any] | None:
    """Those that account for mismatches, and also fit every model that passed."""
    wrong = [each for each in trials if each.outcome.kind == "mismatch"]
    rounding, explained = _matching(wrong, _telling([*trials, *shrunk]))
    if not explained:
        return None
    toml = chip_toml(chip.number_format, {"rounding": rounding})
    return {"toml": toml, "explains": explained, "mismatches": len(wrong)}


def _matching(wrong: list[SweepTrial], telling: list[SweepTrial]) -> tuple[str | dict[str, str], int]:
    """One rule, or else one for each operator, and how many of the mismatches that accounts for."""
    rules = shared_rules(telling)
    if rules and (explained := sum(rules[0] in each.outcome.rules for each in wrong)):
        return rules[0], explained
    table, explained = {}, 0
    for key in sorted({key for each in wrong for key in each.outcome.rounding_keys}):
        alone = [each for each in telling if each.outcome.rounding_keys == {key}]
        if (rules := shared_rules(alone)) and (count := sum(each in alone for each in wrong)):
            table[key], explained = rules[0], explained + count
    # The rule for "conv" would otherwise pass to depthwise convolutions too.
    depthwise = [each for each in telling if each.outcome.rounding_keys == {"depthwise_conv"}]
    if "conv" in table and depthwise and (rules := shared_rules(depthwise)):
        table.setdefault("depthwise_conv", rules[0])
    return table, explained
