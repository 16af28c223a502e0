"""One generated model as a case: it is run and judged like any other, and its verdict is then classified."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from regression.campaigns.sweep import models
from regression.campaigns.sweep.models.recipe import Recipe
from regression.campaigns.sweep.outcome import WRONG_KIND, Outcome, of_error
from regression.campaigns.sweep.subject import Subject
from regression.core.compare import Values, snr_db
from regression.core.errors import (
    AccumulatorOverflowError,
    BuildError,
    DeviceError,
    ModelError,
    RegressionError,
    SettingsError,
    StageSkippedError,
    WrongKindError,
)
from regression.core.messages import Parent
from regression.core.result import Array, Result, Tensors
from regression.diagnose.divergence import in_units
from regression.diagnose.explainers.replay import replay_each
from regression.graph import Graph, ops
from regression.graph.numerics import ROUNDINGS
from regression.graph.ops.execute import execute
from regression.graph.segments import segments
from regression.model import loading
from regression.verdict import explaining, running, suite_hooks
from regression.verdict.cases import Case
from regression.verdict.findings import Compared, describe, is_absent
from regression.verdict.judging import judge
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions
from regression.verdict.outcome import Verdict
from regression.verdict.planning import Plan
from regression.verdict.runs import CaseRun, StageRun, StageStop

_SEVERITY = ("unchecked", "exact", "close", "one step", "larger", "missing", "refused", "crash")
# Against float, an error is a fault only if plain 8-bit quantisation does this much better on enough values.
_NOISE_MARGIN_DB = 15
_FEWEST_VALUES = 32
_FEWEST_ERRORS = 12


def serve(parent: Parent) -> None:
    """A pool's worker. It answers with the stages that it enters, and then with an outcome or an error."""
    subject = parent.receive()
    hook = suite_hooks.load(subject.hook_files)
    parent.send("ready")
    for recipe, explain in parent:
        try:
            parent.send(_run(subject, hook, recipe, explain, parent.send))
        except Exception as error:
            # What the toolchain raises has become an outcome, so anything else is not its fault.
            if is_absent(error) or isinstance(error, StageSkippedError):
                parent.send(RegressionError(str(error)))
            else:
                parent.send(Outcome("unchecked", message=describe(error)))


def _run(
    subject: Subject, hook: Any, recipe: Recipe, explain: bool, entering: Callable[[str], object]
) -> Outcome:
    """`entering` is told each stage before it runs. With `explain`, a mismatch is diagnosed."""
    made = models.make(recipe)
    # The pool removes this variable's folder, so a worker that is killed leaves nothing behind.
    with tempfile.TemporaryDirectory(dir=os.environ["REGRESSION_WORKDIR"]) as folder:
        path = made.save(Path(folder))
        definition = Case(
            "sweep",
            folder=subject.folder,
            model=path.as_posix(),
            inputs=made.samples(),
            stages=list(dict.fromkeys(["fixed", *subject.stages])),
            tolerance={**subject.step_limits, **subject.float_limit},
            **subject.keys_for(recipe, path),
        )
        case = ModelCase(definition, None, subject.device, RunOptions(host=subject.host), hook=hook)
        with contextlib.closing(case.workspace):
            ran = _run_stages(case, entering)
            verdict = judge(case, ran)
            outcome = _with_rules(case, ran, _classified(subject, case, ran, verdict.findings.comparisons))
            if explain and outcome.kind == "mismatch":
                entering(outcome.stage)
                return dataclasses.replace(outcome, cause=_cause(case, ran, verdict, outcome.stage))
            if outcome.has_a_culprit and len(recipe.operators) > 1:
                entering("float")
                with contextlib.suppress(RegressionError):  # The operators then get fresh samples.
                    return dataclasses.replace(outcome, tensors=_tensors(case))
            return outcome


def _run_stages(case: ModelCase, entering: Callable[[str], object]) -> CaseRun:
    """`float` is left out where `fixed` follows its graph, since the two then differ by noise alone."""

    def run_outputs(*stages: str) -> CaseRun:
        return running.run(case, Plan(stages, range(case.count)), entering)

    ran = run_outputs(*case.stages)
    if ran.load_error:
        raise ran.load_error
    graph, fixed = ran.build and ran.build.graph, ran.stages.get("fixed")
    if not ran.stages or (graph and fixed and _reproducing(case, fixed, {"its own": graph})):
        return ran
    in_float = run_outputs("float")
    if "float" not in in_float.stages:
        raise in_float.stops["float"].error or RegressionError(in_float.stops["float"].reason)
    return dataclasses.replace(ran, stages={**in_float.stages, **ran.stages})


def _classified(subject: Subject, case: ModelCase, ran: CaseRun, comparisons: list[Compared]) -> Outcome:
    """The worst that happens stands for the model.

    Of equal faults that is the earliest, which may cause the others, and of equal passes the latest.
    """
    found = [Outcome("unchecked", message="no two stages could be compared")]
    for stage in case.stages:
        if ran.status(stage) == "not-applicable":
            if stage == "hardware" and subject.needs_device:
                reason = ran.stops[stage].reason
                raise SettingsError(f"Nothing runs on {subject.device}: {reason}. Leave the device out.")
        elif stage in ran.stops:
            found.append(_of_stop(ran, stage, ran.stops[stage]))
            break
        elif own := [compared for compared in comparisons if compared.stage == stage]:
            found.append(max((_of_comparison(subject, case, ran, one) for one in own), key=_gravity))
    versions = dict(ran.build.versions) if ran.build else {}
    for stage_run in ran.in_order():
        versions |= stage_run.summary.versions
    pairs = tuple(f"{outcome.stage} against {outcome.reference}" for outcome in found if outcome.reference)
    candidates = [outcome for outcome in found if outcome.has_a_culprit] or found[::-1]
    worst = max(candidates, key=lambda outcome: _SEVERITY.index(outcome.column))
    return dataclasses.replace(worst, compared=pairs, versions=versions)


def _gravity(outcome: Outcome) -> tuple[int, int]:
    return _SEVERITY.index(outcome.column), outcome.max_steps


def _of_stop(ran: CaseRun, stage: str, stop: StageStop) -> Outcome:
    error = stop.error or RegressionError(stop.reason)
    is_empty = ran.build is not None and ran.build.graph is not None and not segments(ran.build.graph)
    if isinstance(error, AccumulatorOverflowError) or (is_empty and isinstance(error, StageSkippedError)):
        return Outcome("unchecked", stage, message=str(error))
    if isinstance(error, WrongKindError):
        return Outcome("unchecked", stage, message=str(error), cause=WRONG_KIND)
    if is_absent(error) or isinstance(error, StageSkippedError):
        raise error
    declined = isinstance(error, BuildError | ModelError) and not isinstance(error, DeviceError)
    text = str(error) if isinstance(error, RegressionError) else repr(error)
    return dataclasses.replace(of_error("refused" if declined else "crash", stage, text), message=stop.reason)


def _of_comparison(subject: Subject, case: ModelCase, ran: CaseRun, compared: Compared) -> Outcome:
    stage, reference, name, found = compared.stage, compared.reference, compared.tensor, compared.found
    message = f"{stage} against {reference}, output {name!r}: {found.message}"
    if found.passed:
        return Outcome("exact" if found.exact else "close", stage, reference)
    if math.isnan(found.snr_db):
        return Outcome("crash", stage, message=message, cause="it gave no usable output")
    if reference == "float" and _is_noise(subject, case, ran, compared):
        return Outcome("close", stage, reference)
    both = _values(ran, reference, name), _values(ran, stage, name)
    return Outcome("mismatch", stage, reference, message, _steps(*both), look=_look(*both))


def _values(ran: CaseRun, stage: str, name: str) -> Values:
    return ran.stages[stage].values(name, ran.stages[stage].samples)


def _reproducing(case: ModelCase, run: StageRun, graphs: Mapping[str, Graph]) -> frozenset[str]:
    """The names of those graphs that give the stage's outputs."""
    model = case.model
    if run.unusable:
        return frozenset()

    def joined(arrays: Iterable[Array]) -> Array:
        return np.concatenate([array.ravel() for array in arrays])

    def predict(name: str) -> Array:
        codes = execute(graphs[name], model.quantize_inputs(case.inputs), streaming=model.streaming)
        return joined(codes[output] for output in model.graph.outputs)

    outputs = (model.graph.tensors[name] for name in model.graph.outputs)
    actual = joined(in_units(run.values(y.name, run.samples), y.quantization, y.dtype) for y in outputs)
    return frozenset(name for name, fit in replay_each(graphs, predict, actual, actual) if fit.reproduces)


def _is_noise(subject: Subject, case: ModelCase, ran: CaseRun, compared: Compared) -> bool:
    expected, found_db = _values(ran, "float", compared.tensor).real(), compared.found.snr_db
    if found_db >= subject.least_snr_db or expected.size < _FEWEST_VALUES or np.ptp(expected) == 0:
        return True
    plain = loading.load(case.model.path, calibration=case.inputs)
    codes = Result(fixed=plain.execute(case.inputs), quantization=plain.quantization)
    return snr_db(expected, Values.of(codes, compared.tensor).real()) < found_db + _NOISE_MARGIN_DB


def _with_rules(case: ModelCase, ran: CaseRun, outcome: Outcome) -> Outcome:
    if ran.build is None or (graph := ran.build.graph) is None or outcome.kind not in ("exact", "mismatch"):
        return outcome
    keys = {node: key for node in graph.nodes if (key := ops.rounding_key(node, graph))}

    def rounding(rule: str) -> Graph:
        nodes = tuple(ops.with_rounding(node, graph, rule) if node in keys else node for node in graph.nodes)
        return dataclasses.replace(graph, nodes=nodes)

    if keys:
        rules = _reproducing(case, ran.stages[outcome.stage], {rule: rounding(rule) for rule in ROUNDINGS})
    else:
        rules = frozenset(() if outcome.is_fault else ROUNDINGS)
    return dataclasses.replace(outcome, rules=rules, rounding_keys=frozenset(keys.values()))


def _cause(case: ModelCase, ran: CaseRun, verdict: Verdict, stage: str) -> str:
    """Empty where diagnosis names none."""
    difference = next(one.difference for one in verdict.failures if one.stage == stage and one.difference)
    diagnosis = explaining.explain(case, ran, ran.stages[stage], difference, locate=False)
    return next((found["cause"] for found in diagnosis.divergences if found["causes"]), "")


def _tensors(case: ModelCase) -> Tensors:
    """What each operator is fed, in the types of the file."""
    if case.model.description.quantized:
        return execute(case.model.integer_graph(), case.inputs, None, 2, streaming=case.model.streaming)
    return case.model.run("float", case.inputs, 2).floats


def _steps(expected: Values, actual: Values) -> int:
    """The largest error. Where neither stage gives a scale, a step is 1/255 of the expected range."""
    quantization = expected.quantization or actual.quantization
    wanted, found = (each.real().astype(np.float64) for each in (expected, actual))
    step = quantization.aligned(wanted.shape[1:])[0] if quantization else np.ptp(wanted) / 255 or 1
    is_index = quantization is None and expected.real().dtype.kind != "f"
    return max(round(float((np.abs(wanted - found) / (1 if is_index else step)).max())), 1)


def _look(expected: Values, actual: Values) -> str:
    wanted, found = (values.real().astype(np.float64).ravel() for values in (expected, actual))
    errors = (found - wanted)[found != wanted]
    if errors.size < _FEWEST_ERRORS:
        return ""
    if np.ptp(found) == 0:
        return "constant"
    if (errors > 0).all() or (errors < 0).all():
        return "too high" if errors[0] > 0 else "too low"
    return "inverted" if np.ptp(wanted) and np.corrcoef(wanted, found)[0, 1] < -0.5 else "scattered"
