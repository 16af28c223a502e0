"""`min_accuracy` and `max_accuracy_drop`, which are limits on all of a case's samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from regression.core.compare import OutputRule, decisions
from regression.verdict.findings import Findings
from regression.verdict.metrics.limits import SLACK
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import StageRun


def check(case: ModelCase, findings: Findings, reference: StageRun | None, run: StageRun) -> None:
    stage = run.stage
    tolerance = case.limits.tolerance(stage, reference.stage if reference else None)
    for name, limits in [(case.labels_output, tolerance), *tolerance.outputs.items()]:
        if name in run.unusable or not limits.limits_accuracy:
            continue
        found = _accuracy(case, findings, run, name, run.samples)
        for text in too_low(case, findings, stage, found, run.count, limits):
            findings.fail(stage, "compare", f"{stage}, output {name!r}: {text}")
        if reference is not None and name not in reference.unusable:
            shared = run.shared_with(reference)
            before, after = (_accuracy(case, findings, side, name, shared) for side in (reference, run))
            for text in fallen(case, findings, stage, (before, after), len(shared), limits):
                findings.fail(stage, "compare", f"{stage} against {reference.stage}, output {name!r}: {text}")


def _accuracy(case: ModelCase, findings: Findings, run: StageRun, name: str, samples: Sequence[int]) -> float:
    assert case.labels is not None
    measures = findings.measured.get(run.stage)
    if measures and measures.scorer and name == case.labels_output:
        return measures.scorer.values(samples)["accuracy"]
    decided = np.concatenate([decisions(chunk.real()) for chunk in run.chunks(name, samples)])
    return float(np.mean(decided == case.labels[list(samples)]))


def too_low(
    case: ModelCase, findings: Findings, stage: str, found: float, count: int, limits: OutputRule
) -> Iterator[str]:
    """Samples that did not run count as right."""
    if (limit := limits.min_accuracy) is not None:
        _warn_if_partial(case, findings, stage, "min_accuracy", count)
        if 1 - (1 - found) * count / case.count < limit - SLACK:
            yield f"top-1 accuracy is {found:.4g} on {count} samples, below min_accuracy = {limit:g}."


def fallen(
    case: ModelCase,
    findings: Findings,
    stage: str,
    sides: tuple[float, float],
    count: int,
    limits: OutputRule,
) -> Iterator[str]:
    """Each sample that did not run counts as one that the stage won back."""
    if (limit := limits.max_accuracy_drop) is not None:
        _warn_if_partial(case, findings, stage, "max_accuracy_drop", count)
        before, after = sides
        lost = (before - after) * count - (case.count - count)
        if lost / case.count > limit + SLACK:
            yield (
                f"top-1 accuracy fell by {before - after:.4g}, from {before:.4g} to {after:.4g}, "
                f"beyond max_accuracy_drop = {limit:g}."
            )


def _warn_if_partial(case: ModelCase, findings: Findings, stage: str, key: str, count: int) -> None:
    if count < case.count:
        text = (
            f"{key} on {stage} needs all {case.count} samples, and was judged on {count}. "
            "Lift the limit in [samples] or --regression-samples, or record every sample."
        )
        findings.warn(text, unchecked=True, stage=stage)
