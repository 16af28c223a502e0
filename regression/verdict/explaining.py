"""What explains a verdict and never changes it: the table of layers, and the diagnosis of each mismatch."""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from regression.core import cache
from regression.core.entry import DivergenceEntry, LayerEntry, TaskEntry
from regression.core.files import file_stem
from regression.core.trace import Trace, same
from regression.diagnose.layers import layer_table
from regression.verdict.findings import Difference, Failure, describe
from regression.verdict.model_case import ModelCase
from regression.verdict.outcome import Verdict
from regression.verdict.runs import CaseRun, StageRun, split, without_gaps
from regression.verdict.time_limit import TimeLimitExceeded

if TYPE_CHECKING:
    from regression.core.result import Tensors
    from regression.diagnose.cutting.cuts import Budget
    from regression.diagnose.evidence import Mismatch
    from regression.diagnose.pipeline import Diagnosis

# Of the inputs and outputs that diagnosis is handed around the sample that fails.
_WINDOW_ELEMENTS = 1 << 23


@dataclass
class ExplainedRun:
    layers: list[LayerEntry] = field(default_factory=list)
    layer_samples: int = 0
    """How many samples the layers' SNR was measured on."""
    lines: dict[Failure, list[str]] = field(default_factory=dict)
    """Who, where and why, for the first mismatch of each stage."""
    divergences: list[DivergenceEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    task: TaskEntry | None = None


def diagnose(case: ModelCase, ran: CaseRun, verdict: Verdict) -> ExplainedRun:
    explanation = ExplainedRun()
    if ran.load_error or ran.out_of_time:
        return explanation
    explanation.notes += [f"No SNR by layer: {run.no_dump}" for run in ran.in_order() if run.no_dump]
    if batched := case.model.interface.batches_of_one:
        names = ", ".join(map(repr, batched))
        explanation.notes.append(f"The dynamic batch of {names} ran as 1. Set [shapes] to test more.")
    try:
        _add_layers(case, ran, explanation)
        for run in ran.in_order():
            _explain_stage(case, ran, run, verdict.failures, explanation)
        _explain_task(case, ran, verdict, explanation)
    except TimeLimitExceeded as error:
        explanation.notes.append(f"Diagnosis stopped: {error}")
    return explanation


def _explain_task(case: ModelCase, ran: CaseRun, verdict: Verdict, explanation: ExplainedRun) -> None:
    """What changed in the answers, or with no task, whether one would help."""
    findings = verdict.findings
    if case.settings.task and findings.measured:
        from regression.verdict.tasks import pictures

        explanation.task = pictures.describe(case, ran, findings.measured)
        return
    noisy = [one for one in findings.comparisons if one.reference == "float" and not one.found.passed]
    for failure, lines in explanation.lines.items():
        outputs = [
            one.tensor for one in noisy if one.stage == failure.stage and math.isfinite(one.found.snr_db)
        ]
        if outputs and failure.stage and not case.limits.stays_float:
            from regression.verdict.tasks.hints import hints

            lines += hints(case, ran.stages["float"], ran.stages[failure.stage], outputs)


def _add_layers(case: ModelCase, ran: CaseRun, explanation: ExplainedRun) -> None:
    """SNR is that of the first integer stage, and each counter that of the last stage to report it."""
    integer = [run for run in ran.in_order() if run.stage != "float"]
    if not integer and not (ran.build and ran.build.graph):
        return
    in_float = ran.stages["float"].dump if "float" in ran.stages else None
    in_integers = next((run.dump for run in integer if run.dump), None)
    try:
        layers = layer_table(case.model, *(dump.result if dump else None for dump in (in_float, in_integers)))
        for run in ran.in_order():
            _add_costs(layers, run)
    except Exception as error:
        explanation.notes.append(f"The table of layers failed: {describe(error)}")
        return
    explanation.layers = layers
    if in_float and in_integers and any("snr_db" in layer for layer in layers):
        explanation.layer_samples = min(len(in_float.samples), len(in_integers.samples))


def _add_costs(layers: list[LayerEntry], run: StageRun) -> None:
    counted = run.summary.layer_counters | (run.dump.result.layer_counters if run.dump else {})
    if not counted:
        return
    for layer in layers:
        names = (layer["tensor"], layer["node"], file_stem(layer["tensor"]))
        counters = next((counted[name] for name in names if name in counted), {})
        for unit in ("instructions", "cycles"):
            for key in counters.keys() & {unit, f"{unit}_per_layer"}:
                layer[unit] = float(counters[key])


def _explain_stage(
    case: ModelCase, ran: CaseRun, run: StageRun, failures: Sequence[Failure], explanation: ExplainedRun
) -> None:
    own = [failure for failure in failures if failure.stage == run.stage and failure.phase == "compare"]
    try:
        if own and (origin := _origin_of_nan(case, ran, run)):
            explanation.divergences.append(origin)
            explanation.lines[own[0]] = [
                f"It starts at {origin['node']!r} ({origin['op']}), in sample {origin['sample']}.",
                f"  Cause: {origin['cause']}.",
                f"  {origin['pattern'][0].upper()}{origin['pattern'][1:]}.",
            ]
        elif differences := {failure: failure.difference for failure in own if failure.difference}:
            _explain_difference(case, ran, run, differences, explanation)
    except Exception as error:
        explanation.notes.append(f"Diagnosis of {run.stage} failed: {describe(error)}")


def _origin_of_nan(case: ModelCase, ran: CaseRun, run: StageRun) -> DivergenceEntry | None:
    sample = _first_not_finite(run)
    if sample is None or (run.stage != "float" and "float" in ran.stages and ran.stages["float"].unusable):
        return None
    from regression.diagnose import not_finite

    # A sequence and a recording can only be run from their start.
    from_start = case.model.streaming or run.summary.origin.recording
    inputs = case.samples.take(range(0 if from_start else sample, sample + 1))

    def tensors_of(stage: str) -> Tensors:
        return {
            name: values[-1:] for name, values in (inputs | case.model.run(stage, inputs, 2).floats).items()
        }

    in_float = tensors_of("float") if run.stage != "float" and case.has_float_model else {}
    return not_finite.trace(case.model, run.stage, sample, tensors_of(run.stage), in_float)


def _first_not_finite(run: StageRun) -> int | None:
    for samples in split(run.samples, run.chunk_size):
        for name in run.outputs:
            stored = run.values(name, samples).stored
            if stored is not None and stored.dtype.kind == "f" and not np.isfinite(stored).all():
                return samples[int(np.argwhere(~np.isfinite(stored))[0][0])]
    return None


def _explain_difference(
    case: ModelCase,
    ran: CaseRun,
    run: StageRun,
    differences: dict[Failure, Difference],
    explanation: ExplainedRun,
) -> None:
    first = min(differences, key=lambda failure: differences[failure].sample)
    lines = explanation.lines[first] = [f"At fault: {run.summary.blame}."] if run.summary.blame else []
    if found := _diagnosis(case, ran, run, differences[first], explanation.layers):
        lines += found.lines
        explanation.divergences += found.divergences
        return
    from regression.diagnose.losses import explain_loss

    in_float = ran.stages["float"].dump if "float" in ran.stages else None
    loss = explain_loss(case.model, explanation.layers, in_float, run.dump, case.samples.inputs)
    lines += loss.lines
    explanation.layers = loss.layers


def _diagnosis(
    case: ModelCase, ran: CaseRun, run: StageRun, difference: Difference, layers: list[LayerEntry]
) -> Diagnosis | None:
    """None where quantisation noise is the cause, so that the layers are ranked by theirs instead."""
    quantized = run.summary.quantization or (ran.build and ran.build.calibrated)
    if run.stage != "fixed" and not (difference.reference == "float" and quantized):
        return explain(case, ran, run, difference)
    if case.model.build.graph is not None:
        return None
    measured = {layer["tensor"] for layer in layers if "snr_db" in layer}
    if len(layers) > 1 and measured <= set(case.model.outputs.names):  # There are no layers to rank.
        return explain(case, ran, run, difference)
    # The first layer to pass a limit on accumulated noise is no more wrong than the one before it.
    found = explain(case, ran, run, difference, locate=False)
    return found if found.names_a_mistake else None


def explain(
    case: ModelCase, ran: CaseRun, run: StageRun, difference: Difference, *, locate: bool = True
) -> Diagnosis:
    """Only with `locate` is the model cut, and are reproducers written."""
    from regression.diagnose import pipeline

    report = case.options.report
    return pipeline.explain(
        case.model,
        _mismatch(case, ran.stages[difference.reference], run, difference),
        folder=artifact_folder(report, case) if report and locate else None,
        case=case.definition.tables,
        rule=case.limits.tolerance(run.stage, difference.reference).for_layers(),
        budget=_budget(case) if locate else None,
    )


def _mismatch(case: ModelCase, reference: StageRun, run: StageRun, difference: Difference) -> Mismatch:
    from regression.diagnose.evidence import Mismatch

    sample, dumps = difference.sample, difference.dumps
    if dumps:
        expected, actual = dumps
    elif reference.dump and run.dump and _dump_repeats(reference, sample) and _dump_repeats(run, sample):
        expected, actual = reference.dump, run.dump  # which saves diagnosis a run
    else:
        window = _window(case, run.shared_with(reference), sample)
        inputs = case.samples.take(window)
        expected, actual = (Trace(inputs, side.result(window), window[0]) for side in (reference, run))
    samples = actual.inputs if actual is run.edge_dump else cast("Tensors", case.samples.inputs.columns)
    return Mismatch(reference.stage, run.stage, expected, actual, sample, samples)


def _window(case: ModelCase, samples: list[int], failing: int) -> list[int]:
    """The samples around one that fails. A small set is one window."""
    size = max(2, _WINDOW_ELEMENTS // case.port_elements)
    (neighbours,) = (part for part in without_gaps(samples) if failing in part)
    start = max(0, neighbours.index(failing) + 1 - size)
    return list(neighbours[start : start + size])


def _dump_repeats(run: StageRun, sample: int) -> bool:
    """Whether the first dump holds this sample, and has the same outputs up to there."""
    if not run.dump or run.unusable or sample not in run.dump.samples:
        return False
    dumped, outputs = run.dump.result.floats, run.result(run.samples[: sample + 1]).floats
    return all(
        name in dumped and same(values, dumped[name][: sample + 1]) for name, values in outputs.items()
    )


def _budget(case: ModelCase) -> Budget | None:
    """At most half of what is left of the case's own time limit."""
    from regression.diagnose.cutting.cuts import Budget

    settings = case.settings
    left = signal.getitimer(signal.ITIMER_REAL)[0] if case.timeout else 0
    seconds = min(settings.bisect_seconds, left / 2 or math.inf)
    return Budget(settings.bisect_builds, seconds) if settings.bisect_builds else None


def artifact_folder(report: Path, case: ModelCase) -> Path:
    """Distinct for any names, and readable for ordinary ones."""
    name = f"{case.name}-{case.platform}"
    readable = "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in name)
    return report / "failures" / f"{readable[:80]}-{cache.digest(case.name, case.platform, case.device)[:6]}"
