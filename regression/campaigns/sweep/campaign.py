"""A whole sweep: generate, run, group, shrink, save, and sum up."""

from __future__ import annotations

import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regression.campaigns.sweep import findings, known, models, rounding, saving, triggers
from regression.campaigns.sweep.findings import Finding
from regression.campaigns.sweep.likeness import Likeness
from regression.campaigns.sweep.models import Weights
from regression.campaigns.sweep.models.recipe import Recipe
from regression.campaigns.sweep.outcome import WRONG_KIND, SweepTrial, without_numbers
from regression.campaigns.sweep.pool import Pool
from regression.campaigns.sweep.shrinking import isolated
from regression.campaigns.sweep.steering import ROUND, Steering
from regression.campaigns.sweep.subject import Subject
from regression.core.errors import NotApplicableError

COLUMNS = ("exact", "close", "one step", "larger", "crash", "refused", "missing", "unchecked")
CASES = "findings"
CASE_NAME = re.compile(r"[\w-]+-(larger|crash|refused|one-step)(-\d+)?")
_ORDER = ("larger", "one step", "crash", "refused")
_MOST_CHARACTERS, _MOST_SPARED = 4000, 8


def run(
    pool: Pool,
    like: Likeness,
    folder: Path,
    *,
    count: int,
    seed: int,
    shrink: int,
    earlier: Sequence[known.Entry] | None,
) -> dict[str, Any]:
    """Saves a case for each finding below `folder`, and returns the content of `sweep.json`."""
    subject = pool.subject
    # Of a user's adapter, only its own file can say which formats it takes.
    weights = _taken(like.weights, pool) if subject.chip.file else like.weights
    recipes, by_model = _run_models(Steering(weights, seed, like.examples), count, pool)
    trials = [trial for parts in by_model for trial in parts]
    _require_a_check(subject, trials)
    gate = known.Gate(earlier or (), weights, pool)
    trials += gate.faults
    groups, likely = findings.grouped(trials), rounding.chip_rules(trials)
    examined = pool.map(lambda one: findings.examine(one, pool, shrink, likely), groups, "shrinking", "group")
    found = [finding for part in examined for finding in part]
    chip = rounding.chip_settings(subject.chip, trials, [finding.smallest for finding in found])
    found = findings.by_root_cause(found)
    found.sort(key=lambda one: (_ORDER.index(one.smallest.outcome.column), -len(one.members)))
    entries = []
    for finding, home in zip(found, _names(found), strict=True):
        saving.write(folder / home, finding, subject, pool.limit)
        entries.append(entry := _entry(finding, folder, home, trials))
        if earlier is not None:
            entry["known"] = gate.is_known(entry, finding.members)
    operators = _conformance(trials, recipes)
    summary = {
        "models": count,
        "failed": sum(any(trial.outcome.is_fault for trial in parts) for parts in by_model),
        "platform": subject.platform,
        "device": subject.device,
        "seed": seed,
        "compared": sorted({pair for trial in trials for pair in trial.outcome.compared}),
        "versions": dict(sorted(pair for trial in trials for pair in trial.outcome.versions.items())),
        "findings": entries,
        "chip": chip,
        "operators": operators,
        "missing": _missing(trials),
        "not_reached": sorted({op for _, op in weights} - operators.keys()),
        "not_generated": like.left_out,
        "unchecked": dict(
            Counter(one.outcome.message.splitlines()[0] for one in trials if one.outcome.kind == "unchecked")
        ),
    }
    return summary if earlier is None else summary | {"mended": list(gate.mended(summary))}


def _run_models(pilot: Steering, count: int, pool: Pool) -> tuple[list[Recipe], list[list[SweepTrial]]]:
    """Each model, and the trials that stand for it."""
    recipes: list[Recipe] = []
    by_model = []
    while left := count - len(recipes):
        batch = [pilot.next() for _ in range(min(left, ROUND))]
        label = f"running {len(recipes) + 1} to {len(recipes) + len(batch)} of {count}"
        for parts in pool.map(lambda recipe: isolated(pool.run(recipe), pool.run), batch, label):
            by_model.append(parts)
            pilot.learn(parts)
        recipes += batch
    return recipes, by_model


def _require_a_check(subject: Subject, trials: Sequence[SweepTrial]) -> None:
    if all(trial.outcome.kind in ("unchecked", "missing") for trial in trials):
        first = trials[0].outcome
        text = f"No model was checked on {subject.platform}: {first.message.rstrip('.')}."
        if first.cause != WRONG_KIND:
            text += " Name a platform, device or case that runs what it builds, or other operators."
        raise NotApplicableError(text)


def _missing(trials: Sequence[SweepTrial]) -> list[dict[str, Any]]:
    """What the toolchain said that it lacks, by operator."""
    checked = (trial for trial in trials if trial.outcome.kind != "unchecked")
    tried = Counter(trial.recipe.operators[-1] for trial in checked)
    reasons: dict[str, list[str]] = defaultdict(list)
    for recipe, outcome in trials:
        if outcome.kind == "missing":
            reasons[recipe.operators[-1]].append(outcome.cause)
    return [
        {
            "op": op,
            "count": len(texts),
            "tried": tried[op],
            "reasons": list({without_numbers(text): text for text in texts}.values()),
        }
        for op, texts in sorted(reasons.items())
    ]


def _taken(weights: Weights, pool: Pool) -> Weights:
    """Without the formats that the platform says it does not take, when it is given one model of each."""

    def is_taken(format: str) -> bool:
        operator = next(operator for operator in weights if operator[0] == format)
        return pool.run(models.single(operator, random.Random(0))).outcome.cause != WRONG_KIND

    if len(formats := sorted({format for format, _ in weights})) == 1:
        return weights
    taken = set(itertools.compress(formats, pool.map(is_taken, formats, "trying each format")))
    return {operator: weight for operator, weight in weights.items() if operator[0] in taken} or weights


def _names(found: Sequence[Finding]) -> list[str]:
    seen, names = Counter[str](), []
    for each in found:
        name = re.sub(r"\W", "-", f"{each.op} {each.smallest.outcome.column}".lower())
        seen[name] += 1
        names.append(f"{CASES}/{name}" + (f"-{seen[name]}" if seen[name] > 1 else ""))
    return names


def _entry(finding: Finding, folder: Path, home: str, trials: Sequence[SweepTrial]) -> dict[str, Any]:
    outcome, operators = finding.smallest.outcome, finding.operators
    alone = [[op] for op in operators]
    passed = (trial for trial in trials if trial.outcome.passed and trial.recipe.operators in alone)
    # Stored samples would take most of the file.
    spared = [recipe for recipe, _ in (*finding.spared, *passed) if recipe.samples is None]
    return {
        "op": finding.op,
        "kind": outcome.kind,
        "cause": finding.cause,
        "max_steps": finding.max_steps,
        "count": max(1, len(finding.members)),
        "case": home,
        "stage": outcome.stage,
        "model": saving.describe(finding.smallest.recipe),
        "operators": operators,
        "formats": sorted({trial.recipe.format for trial in finding.trials}),
        "needs": finding.trigger.to_json(),
        "is_rounding": bool(finding.rules),
        "failure": outcome.message[:_MOST_CHARACTERS],
        "recipe": finding.smallest.recipe.to_json(),
        "spared": [recipe.to_json() for recipe in spared[:_MOST_SPARED]],
        "files": sorted(path.name for path in (folder / home).iterdir()),
    }


def _conformance(trials: Sequence[SweepTrial], recipes: Sequence[Recipe]) -> dict[str, Any]:
    """For each operator, what became of it and the values that each of its choices took."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for recipe, outcome in trials:
        for op in recipe.operators[-1:] if outcome.has_a_culprit else recipe.operators:
            counts[op][outcome.column] += 1
    covered: dict[str, dict[str, set[Any]]] = defaultdict(lambda: defaultdict(set))
    for recipe in recipes:
        first = {f"input {name}": each for name, each in recipe.steps[0].choices.items()}
        for position, step in enumerate(recipe.steps[1:]):
            for name, choice in {**step.choices, **({} if position else first)}.items():
                covered[step.op][name].add(choice.value)
    return {
        op: {
            "outcomes": {column: counts[op][column] for column in COLUMNS},
            "covered": {
                name: list(map(triggers.describe_value, sorted(each))) for name, each in covered[op].items()
            },
        }
        for op in sorted(counts, key=lambda op: (-counts[op].total(), op))
    }
