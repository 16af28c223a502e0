"""Holding each stage's outputs and layers to those of its reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from regression.core.compare import Comparer, Comparison, Rule, Tolerance, Values, snr_db
from regression.core.trace import Trace
from regression.verdict import slices
from regression.verdict.checks import lost_slices
from regression.verdict.findings import Compared, Difference, Failure, Findings, LayerCount
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun, StageRun, split

_Pairs = Iterable[tuple[Values, Values]]


def check(case: ModelCase, ran: CaseRun, findings: Findings, reference: StageRun, run: StageRun) -> None:
    tolerance = case.limits.tolerance(run.stage, reference.stage, findings.only_shown)
    failures = _check_outputs(case, findings, reference, run, tolerance)
    if reference.stage == "float":
        lost_slices.check(case, findings, reference, run, tolerance)
    if run.dump and reference.dump and (reference.stage != "float" or case.limits.stays_float):
        layered = _layer_reference(case, ran, findings, reference)
        _count_layers(case, findings, layered, run, tolerance)
        if not (failures or run.unusable or reference.unusable):
            failures = _check_layers(case, findings, layered, run, tolerance)
    if failures and _csim_is_to_blame(ran, findings, reference, run):
        why = "\nThe outputs of hardware equal those of fixed, so the fault is in csim."
        findings.failures.append(Failure("csim", "compare", failures[0].text + why))
        findings.failures += [Failure("csim", "compare", failure.text) for failure in failures[1:]]
    elif failures:
        findings.failures += failures
    elif len(run.shared_with(reference)) < run.count:
        _check_further_samples(case, ran, findings, reference, run)


def _compared(pairs: _Pairs, rule: Rule, numbers: Sequence[int] | None = None) -> Comparison:
    comparer = Comparer(rule, numbers)
    for expected, actual in pairs:
        comparer.add(expected, actual)
    return comparer.result()


def _pairs(part: slices.Part, reference: StageRun, run: StageRun, samples: Sequence[int]) -> _Pairs:
    expected, actual = (map(part.of, side.chunks(part.output, samples)) for side in (reference, run))
    return zip(expected, actual, strict=True)


def _snr_by_step(pairs: _Pairs) -> Iterator[float]:
    for expected, actual in pairs:
        yield from map(snr_db, expected.real(), actual.real())


def _check_outputs(
    case: ModelCase, findings: Findings, reference: StageRun, run: StageRun, tolerance: Tolerance
) -> list[Failure]:
    samples, failures = run.shared_with(reference), []
    if run.stage == "csim" and reference.own_count:
        samples = samples[: reference.own_count]
        findings.notes.append(
            f"csim equalled fixed on the first {len(samples):,} samples, and ran the other "
            f'{run.count - len(samples):,} for both. To compare all, set samples.fixed = "all".'
        )
    for part in slices.judged(tolerance, case.model.outputs):
        about = reference.stage, run.stage, part.label, part.rule
        if reason := run.unusable.get(part.output) or reference.unusable.get(part.output):
            findings.comparisons.append(Compared(*about, Comparison.impossible(reason)))
            continue
        found, by_step = _compared(_pairs(part, reference, run, samples), part.rule, samples), None
        if case.model.streaming and not found.exact:
            by_step = list(_snr_by_step(_pairs(part, reference, run, samples)))
        findings.comparisons.append(Compared(*about, found, snr_db_by_step=by_step))
        if not found.passed:
            text = f"{run.stage} against {reference.stage}, output {part.label!r}: {found.message}"
            difference = Difference(reference.stage, samples[found.first_sample or 0])
            failures.append(Failure(run.stage, "compare", text, difference=difference))
    return failures


def _check_further_samples(
    case: ModelCase, ran: CaseRun, findings: Findings, reference: StageRun, run: StageRun
) -> None:
    """Samples that the reference did not run. `fixed` stands in for a `csim` that has equalled it so far."""
    compared, fixed = len(run.shared_with(reference)), ran.stages.get("fixed")
    stands_in = reference.stage == "csim" and _equals_its_reference(findings, "csim")
    if fixed and stands_in and len(run.shared_with(fixed)) > compared:
        compared = len(run.shared_with(fixed))
        findings.failures += _check_outputs(case, findings, fixed, run, case.limits.tolerance(run.stage))
    if compared < run.count:
        text = (
            f"Only {compared} of the {run.count} samples of {run.stage} were compared, since "
            f"{reference.stage} ran no more."
        )
        findings.warn(text, unchecked=case.stated_samples(run.stage) is not None, stage=run.stage)


def _equals_its_reference(findings: Findings, stage: str) -> bool:
    return all(compared.found.exact for compared in findings.comparisons if compared.stage == stage)


def _layer_reference(case: ModelCase, ran: CaseRun, findings: Findings, reference: StageRun) -> StageRun:
    """`fixed` stands in for a `csim` that equals it and cannot dump, so a board's layers are still judged."""
    count = findings.layers.get(reference.stage)
    cannot_dump = count is not None and count.compared <= len(case.model.outputs) < count.total
    if cannot_dump and "fixed" in ran.stages and _equals_its_reference(findings, reference.stage):
        return ran.stages["fixed"]
    return reference


def _layer_rule(case: ModelCase, tolerance: Tolerance) -> Rule | None:
    return None if case.settings.layer_samples == 0 else tolerance.for_layers()


def _count_layers(
    case: ModelCase, findings: Findings, reference: StageRun, run: StageRun, tolerance: Tolerance
) -> None:
    assert reference.dump
    assert run.dump
    outputs = set(case.model.outputs.names)
    layers = set(reference.dump.names) - set(case.model.inputs.names)
    shared = layers & set(run.dump.names)
    if _layer_rule(case, tolerance) is None:
        shared &= outputs
    outputs_only = shared < layers and shared <= outputs
    findings.layers[run.stage] = LayerCount(len(shared), len(layers), outputs_only)
    if shared < layers:
        extent = "outputs only" if outputs_only else f"{len(shared)} of {len(layers)} layers"
        findings.notes.append(f"{run.stage} against {reference.stage}: {extent} compared.")


def _dumps(reference: StageRun, run: StageRun) -> Iterator[tuple[Trace, Trace]]:
    """Those of the same samples, side by side."""
    if reference.dump and run.dump:
        yield reference.dump, run.dump
    for expected, actual in zip(reference.later_dumps, run.later_dumps, strict=False):
        yield expected(), actual()
    if reference.edge_dump and run.edge_dump:
        yield reference.edge_dump, run.edge_dump


def _compared_in_dumps(name: str, expected: Trace, actual: Trace, rule: Rule) -> Comparison:
    samples = min(expected.samples, actual.samples, key=len)
    pair = expected.values(name).first(len(samples)), actual.values(name).first(len(samples))
    return _compared([pair], rule, samples)


def _check_layers(
    case: ModelCase, findings: Findings, reference: StageRun, run: StageRun, tolerance: Tolerance
) -> list[Failure]:
    """The first tensor that both dumped and that fails, if there is one."""
    outputs, layer_rule = case.model.outputs.names, _layer_rule(case, tolerance)
    for expected, actual in _dumps(reference, run):
        present = set(actual.names)
        for name in expected.names:
            rule = tolerance.for_output(name) if name in outputs else layer_rule
            # Outputs were judged on all samples. A limit on their average would be a harder one on a few.
            averaged = name in outputs and rule is not None and not rule.holds_per_element
            if rule is None or averaged or (name not in present and name not in outputs):
                continue
            found = _compared_in_dumps(name, expected, actual, rule)
            if not found.passed:
                count = min(expected.samples.stop, actual.samples.stop)
                where = "edge samples" if actual is run.edge_dump else f"the first {count} samples"
                found = dataclasses.replace(found, message=f"on {where}, {found.message}")
                findings.comparisons.append(Compared(reference.stage, run.stage, name, rule, found))
                text = f"{run.stage} against {reference.stage}, tensor {name!r}: {found.message}"
                difference = Difference(
                    reference.stage, actual.start + (found.first_sample or 0), (expected, actual)
                )
                return [Failure(run.stage, "compare", text, difference=difference)]
    return []


def _csim_is_to_blame(ran: CaseRun, findings: Findings, reference: StageRun, run: StageRun) -> bool:
    fixed = ran.stages.get("fixed")
    csim_failed = any(failure.stage == "csim" for failure in findings.failures)
    if reference.stage != "csim" or not csim_failed or fixed is None or fixed.unusable or run.unusable:
        return False
    for name in run.outputs:
        if not _compared(_pairs(slices.Part(name, name, Rule()), fixed, run, run.shared_with(fixed)), Rule()):
            return False
    return all(
        _compared_in_dumps(name, expected, actual, Rule())
        for expected, actual in _dumps(fixed, run)
        for name in expected.result.fixed.keys() & actual.result.fixed.keys()
    )


def check_published(case: ModelCase, findings: Findings, run: StageRun) -> None:
    """Outputs that came with the inputs are a golden that someone else recorded."""
    for part in slices.judged(case.limits.tolerance("float"), case.model.outputs):
        published = case.samples.published_outputs.get(part.output)
        if published is None or part.output in run.unusable:
            continue
        comparer = Comparer(part.rule)
        for chunk in split(run.samples, run.chunk_size):
            actual, stored = run.values(part.output, chunk), published[chunk[0] : chunk[-1] + 1]
            are_codes = actual.is_quantized and stored.dtype.kind != "f"
            expected = Values(stored, None, actual.quantization) if are_codes else Values(None, stored)
            comparer.add(part.of(expected), part.of(actual))
        found = comparer.result()
        findings.comparisons.append(Compared("golden", "float", part.label, part.rule, found, published=True))
        if not found.passed:
            text = f"float against test_data_set, output {part.label!r}: {found.message}"
            findings.fail("float", "compare", text)
