"""A finding as an ordinary case, which fails for as long as the fault is there."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from regression.campaigns.sweep import models
from regression.campaigns.sweep.findings import Finding
from regression.campaigns.sweep.models.recipe import Recipe
from regression.campaigns.sweep.outcome import HUNG
from regression.campaigns.sweep.subject import Subject
from regression.campaigns.sweep.triggers import describe_choices
from regression.core.masking import masked


def describe(recipe: Recipe) -> list[str]:
    """A line for the input and one for each operator, with the choices that are not at their simplest."""
    made, lines = models.make(recipe), []
    for step, value in zip(recipe.steps, made.values, strict=True):
        chosen = {
            name: each.value for name, each in step.choices.items() if each.simpler and each.role != "size"
        }
        lines.append(f"{step.op} {list(value.shape)}" + (f": {describe_choices(chosen)}" if chosen else ""))
    return lines


def write(folder: Path, finding: Finding, subject: Subject, timeout: float) -> None:
    made, outcome = models.make(finding.smallest.recipe), finding.smallest.outcome
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = made.save(folder)
    (folder / "failure.txt").write_text(masked(f"{outcome.message}\n"), encoding="utf-8", errors="replace")
    samples: dict[str, Any] = made.samples()
    np.savez(folder / "inputs.npz", **samples)
    # Only what failed is judged: a later stage pulls in the one before it as its reference.
    stages = [each for each in subject.stages if each != "fixed" or outcome.stage == "fixed"]
    if outcome.reference == "float":
        stages.insert(0, "float")
    keys: dict[str, Any] = {"model": model.name, "inputs": "inputs.npz", "stages": stages}
    keys |= subject.keys_for(made.recipe, model)
    if subject.device:
        keys["devices"] = [subject.device]
    if outcome.cause == HUNG:
        keys["timeout"] = timeout
    if keys.keys() & {"backends", "chips", "kernels"}:
        keys["backend_folder"] = Path(os.path.relpath(subject.folder.resolve(), folder.resolve())).as_posix()
    if "hardware" in stages:
        keys["samples"] = {"hardware": "all"}
    if limits := subject.float_limit if outcome.reference == "float" else subject.step_limits:
        keys["tolerance"] = limits
    lines = [f"{finding.op}, {outcome.kind}: {finding.cause}", *describe(made.recipe)]
    comment = "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in lines)
    (folder / "case.toml").write_text(masked(comment) + tomlkit.dumps(masked(keys)), encoding="utf-8")
