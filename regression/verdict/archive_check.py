"""What `test_mlf` and `regression mlf check` hold an archive to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from regression.core.errors import DataError, NotApplicableError, StageSkippedError
from regression.core.ir import Graph
from regression.formats.mlf import consistency, signature
from regression.formats.mlf.limits import Limits
from regression.formats.mlf.view import Contents, Module, Port
from regression.graph.segments import Segment, segments
from regression.model import Model, archives, contract
from regression.verdict import outcome
from regression.verdict.cases.settings import Phase
from regression.verdict.checks.coverage import runs_archive
from regression.verdict.findings import Findings
from regression.verdict.judging import failure_from
from regression.verdict.model_case import ModelCase
from regression.verdict.time_limit import TimeLimitExceeded


def judge(case: ModelCase) -> outcome.Verdict:
    findings = Findings()
    phase: Phase = "load"
    try:
        model, phase = case.model, "mlf"
        _require_shipped(case)
        archive = case.archive
        findings.memory = {
            key: getattr(archive, key) for key in ("workspace_bytes", "constants_bytes", "io_bytes")
        }
        for problem in against_model(archive, case.limits.mlf(), model):
            findings.fail(None, "mlf", f"archive: {problem}")
    except NotApplicableError as error:
        findings.skipped = f"not applicable: {error}"
        if case.limits.states("mlf"):
            findings.warn(f"[mlf] was not applied: {error}.", unchecked=case.limits.insists_on("mlf"))
        return outcome.conclude(findings, case.options)
    except StageSkippedError as error:
        return outcome.skipped(str(error), case.options)
    except (Exception, TimeLimitExceeded) as error:
        findings.failures.append(failure_from(case, phase, error))
    expected = outcome.expected_failures(case)
    due = [one for one in expected if one.phase == "mlf"]
    if any(failure.phase == "build" for failure in findings.failures):
        # One build serves all stages, so a stage that is expected to have none has no archive either.
        expected += [one.changed(stage=None) for one in expected if one.phase is None]
    return outcome.conclude(findings, case.options, expected, due)


def _require_shipped(case: ModelCase) -> None:
    """A verdict on an archive that no stage runs would be one on code that the user does not ship."""
    settings = case.settings
    stages = [stage for stage in ("csim", "hardware") if stage in settings.stages]
    running = [stage for stage in stages if runs_archive(case.model, stage)]
    board = contract.backend(case.model.backend("hardware")) if "hardware" in stages else None
    if settings.archive:
        return
    if board and board.on_boards and "hardware" not in running:
        raise NotApplicableError("the firmware does not ship this archive")
    if not running and not case.limits.states("mlf"):
        raise NotApplicableError("no stage of the case ships this archive")


def against_model(archive: Contents, limits: Limits, model: Model) -> list[str]:
    """Every way in which the metadata disagrees with the limits, the archive's other files or the model."""
    found = [*limits.problems(archive), *consistency.problems(archive, sids=archive.sidecar is not None)]
    if model.build.archive_follows_graph:
        found += _against_graph(archive, model.graph)
    else:
        try:
            signature.fitting(archive, *archives.stored_specs(model))
        except DataError as error:
            found.append(str(error))
    return list(dict.fromkeys(found))


def _against_graph(archive: Contents, graph: Graph) -> Iterator[str]:
    yield from Limits(version=7, style="full-model", executor="aot", target="c").problems(archive)
    parts = segments(graph)
    if len(parts) != len(archive.modules):
        yield f"the archive has {len(archive.modules)} modules, and the model {len(parts)} device segments."
        return
    for module, segment in zip(archive.modules.values(), parts, strict=True):
        yield from _against_segment(module, segment, graph)


def _against_segment(module: Module, segment: Segment, graph: Graph) -> Iterator[str]:
    yield from _against_tensors("inputs", module.inputs, segment.inputs, graph)
    yield from _against_tensors("outputs", module.outputs, segment.outputs, graph)
    # Equal weights are stored once, so only the largest layer is a sure bound. An affine may be immediates.
    layers = [node for node in segment.nodes if "weights" in node.arrays and node.op != "affine"]
    weights = max((node.arrays["weights"].size for node in layers), default=0)
    if module.constants_bytes < weights:
        yield f"constants_size_bytes is {module.constants_bytes}, and one layer alone has {weights} weights."


def _against_tensors(
    side: str, ports: Mapping[str, Port], names: Sequence[str], graph: Graph
) -> Iterator[str]:
    listed = {name: (port.dtype, port.size_bytes) for name, port in ports.items()}
    wanted = {name: (graph.tensors[name].dtype.name, graph.tensors[name].spec.nbytes) for name in names}
    if listed != wanted:
        yield f"the {side} with their types and bytes are {listed} in the metadata and {wanted} in the model."
