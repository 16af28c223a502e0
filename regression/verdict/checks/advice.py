"""Passes that mean little, for someone who runs a model for the first time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from regression.core.result import Array
from regression.verdict.findings import Findings
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun, StageRun

_CHANCE_DEVIATIONS = 3
_LEAST_DEVICE_SHARE = 0.5


def give(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    # The first integer stage stands for the later ones, which are held to it.
    runs = ran.in_order()[: 2 if "float" in ran.stages else 1]
    for text in (*_constant_samples(case), *_constant_outputs(case, runs), *_chance(case, runs, findings)):
        findings.warn(text)
    share, has_budgets = ran.device_mac_share, case.limits.budgets("hardware")
    if share is None and ran.cpu_nodes and has_budgets:
        findings.warn(
            "The host does work that we cannot count, and the hardware budgets leave it out. "
            "`regression inspect` lists the CPU nodes."
        )
    elif share is not None and share < _LEAST_DEVICE_SHARE and has_budgets:
        findings.warn(
            f"Only {share:.1%} of the multiplications run on the device, and the hardware budgets do not "
            "count the rest, which runs on the host. `regression inspect` lists the CPU nodes."
        )


def _constant_samples(case: ModelCase) -> Iterator[str]:
    def samples_of(name: str) -> Iterator[Array]:
        """One at a time, since varied samples show in the first few."""
        return (case.samples.inputs.columns[name][number : number + 1] for number in range(case.count))

    if case.count == 1:
        yield "There is one sample, so a device that ignores its input could pass. Give several."
    for name, shape, _ in case.model.inputs:
        if name in case.model.state or not math.prod(shape):
            continue
        first = next(samples_of(name))
        if case.count > 1 and all((sample == first).all() for sample in samples_of(name)):
            what = f"is the same in all {case.count} samples"
        elif math.prod(shape) > 1 and all((sample == sample.flat[0]).all() for sample in samples_of(name)):
            what = "is constant within each sample"
        else:
            continue
        yield f"The input {name!r} {what}, so the samples test little. Give varied ones."


def _constant_outputs(case: ModelCase, runs: list[StageRun]) -> Iterator[str]:
    for name in case.model.outputs.names:
        for run in runs:
            if name not in run.unusable and run.count > 1 and run.never_changes(name):
                yield (
                    f"The output {name!r} never changes over the {run.count} samples of {run.stage}, so a "
                    "device that ignores its input would pass on it. Give samples that move it."
                )
                break


def _chance(case: ModelCase, runs: list[StageRun], findings: Findings) -> Iterator[str]:
    for run in runs:
        accuracy = findings.metrics.get(run.stage, {}).get("accuracy")
        if accuracy is None or case.labels is None:
            continue
        size = math.prod(case.model.outputs[case.labels_output].shape)
        chance = 1 / (size if size > 1 else max(2, len(np.unique(case.labels))))
        margin = _CHANCE_DEVIATIONS * math.sqrt(chance * (1 - chance) / run.count)
        if accuracy <= chance + min(max(margin, 0.05), (1 - chance) / 2):
            yield (
                f"The accuracy of output {case.labels_output!r} is {accuracy:.3g} in {run.stage}, near "
                f"the {chance:.3g} of guessing. Check the labels' order and how the samples are scaled."
            )
            return
