"""`--known`: which findings an earlier `sweep.json` has already, and which of its own are gone."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models.recipe import Recipe
from regression.campaigns.sweep.outcome import SweepTrial, without_numbers
from regression.campaigns.sweep.pool import Pool
from regression.core.errors import DataError
from regression.diagnose.causes import Cause

Entry = Mapping[str, Any]
"""A finding as `sweep.json` has it. Those of version 0.1 lack `operators`, `needs` and `recipe`."""
_REQUIRED = {"op": str, "kind": str, "cause": str, "max_steps": int}


def read(path: Path, platform: str) -> list[Entry]:
    try:
        summary = json.loads(path.read_bytes())
        found, theirs = list(summary["findings"]), summary.get("platform", platform)
        if not all(isinstance(entry[key], kind) for entry in found for key, kind in _REQUIRED.items()):
            raise ValueError("a finding has a value of the wrong type")
        for entry in found:
            _recipes(entry)
    except OSError as error:
        raise DataError(f"--known {path} cannot be read: {error.strerror}. Name a sweep.json.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"--known {path} is not the sweep.json of a sweep that finished ({error!r}). Name one that is."
        ) from None
    if theirs != platform:
        raise DataError(f"--known {path} is of the platform {theirs}, not {platform}. Name this platform's.")
    return found


def _recipes(entry: Entry) -> list[Recipe | None]:
    """Its smallest model, and then those that it spared. None is one that this version cannot make."""

    def remade(stored: Entry) -> Recipe | None:
        recipe = Recipe.from_json(stored)
        operators = models.operators(recipe.format) if recipe.format in models.FORMATS else ()
        return models.completed(recipe) if all(op in operators for op in recipe.operators) else None

    return [*map(remade, [entry["recipe"], *entry.get("spared", ())])] if "recipe" in entry else [None]


class Gate:
    """The known findings' own models run again, and so do those that passed beside them.

    Only the first can show that a fault is mended, and only the others that it has spread, or that a new
    fault hides behind it.
    """

    def __init__(self, known: Sequence[Entry], weights: models.Weights, pool: Pool) -> None:
        def replay(recipe: Recipe | None) -> SweepTrial | None:
            return pool.run(recipe) if recipe and (recipe.format, recipe.operators[-1]) in weights else None

        replays = pool.map(lambda entry: [*map(replay, _recipes(entry))], known, "known", "finding")
        self._known, self._own = known, [trials[0] for trials in replays]
        self._once_spared = [trial for trials in replays for trial in trials[1:] if trial]
        self.faults = [one for one in (*self._own, *self._once_spared) if one and one.outcome.is_fault]

    def is_known(self, new: Entry, members: Sequence[SweepTrial]) -> bool:
        if any(trial in members for trial in self._once_spared):
            return False
        return all(any(_covers(old, new, op) for old in self._known) for op in new["operators"])

    def mended(self, summary: Entry) -> Iterator[dict[str, Any]]:
        """`replayed` is false for a finding that kept no model, and that this sweep just did not meet."""
        for old, replay in zip(self._known, self._own, strict=True):
            is_met = any(_covers(old, new, op) for new in summary["findings"] for op in new["operators"])
            # A sweep that leaves out the board says nothing of the board's faults.
            stage_ran = any(old.get("stage", "") in pair for pair in summary["compared"])
            counts = summary["operators"].get(old["op"], {}).get("outcomes", {})
            passed = replay.outcome.passed if replay else counts.get("exact") or counts.get("close")
            if stage_ran and passed and not is_met:
                yield {"op": old["op"], "cause": old["cause"], "replayed": replay is not None}


def _covers(old: Entry, new: Entry, op: str) -> bool:
    """Whether `new`, as it shows in one operator, is the fault of `old` met on another model."""
    if old["kind"] != new["kind"] or old.get("stage", new["stage"]) != new["stage"]:
        return False
    operators = old.get("operators", [old["op"]])
    # A message or a rounding that was met in several operators lies in code that they all share. But two
    # pools that lose their clamp are no excuse for a convolution that does.
    is_shared = len(operators) > 1 and (new["kind"] != "mismatch" or _is_rounding(old))
    if op not in operators and not (is_shared and _causes(old) & _causes(new)):
        return False
    if new["kind"] != "mismatch":
        (was,), (now,) = _causes(old), _causes(new)
        return now.startswith(was) and _has_the_needs(old, new)
    if _is_rounding(old):
        return _is_rounding(new)
    if "needs" not in old:
        return bool(_causes(old) & _causes(new)) or not (_causes(old) or _causes(new))
    if _causes(old) and _causes(new):
        is_same_cause = bool(_causes(old) & _causes(new))
        return (is_same_cause or _is_rounding(new)) and old["needs"].keys() <= new["needs"].keys()
    if len(old["recipe"]["steps"]) > 2 and len(new["recipe"]["steps"]) == 2:
        return False  # The old fault took two operators.
    # With no cause to go by, a fault is known by the settings that bring it about.
    return bool(old["needs"] or set(new["formats"]) <= set(old["formats"])) and _has_the_needs(old, new)


def _has_the_needs(old: Entry, new: Entry) -> bool:
    return all(set(values) & set(new["needs"].get(name, ())) for name, values in old.get("needs", {}).items())


def _is_rounding(entry: Entry) -> bool:
    return bool(entry["max_steps"] <= 1 or entry.get("is_rounding"))


def _causes(entry: Entry) -> set[str]:
    """Each that was named, or a tool's message."""
    cause = entry["cause"].partition(", after ")[0]
    if entry["kind"] != "mismatch":
        return {without_numbers(cause)}
    return set() if cause.startswith(Cause.UNKNOWN) else set(cause.split(" or "))
