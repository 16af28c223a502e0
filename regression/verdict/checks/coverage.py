"""What a case asks for and its run did not check. The project's defaults need not fit every case."""

from __future__ import annotations

from collections.abc import Iterator

from regression.core.result import STAGES
from regression.model import Model, contract
from regression.targets import boards
from regression.verdict.cases.case import table_at, tables_for_device
from regression.verdict.cases.settings import BOUNDARIES
from regression.verdict.findings import Findings
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun

_Gap = tuple[tuple[str, ...], str]
"""The keys of a setting, and why it had no effect."""


def check(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    for platform in sorted(case.definition.own.get("platform", {}).keys() - case.definition.known_platforms):
        findings.warn(f"[platform.{platform}] was not applied: `platforms` does not list it.", unchecked=True)
    if signatures := case.model.description.other_signatures:
        text = (
            f"The file has signatures that were not run: {', '.join(map(repr, signatures))}. "
            "Give each a case that names it as `signature`, and name this case's too."
        )
        findings.warn(text, unchecked=True)
    _check_device_tables(case, findings)
    _check_board(case, ran, findings)
    _check_samples(case, ran, findings)
    _check_calibration_method(case, ran, findings)
    # After an error much is left unchecked, and the error says so.
    if not any(each.error for each in findings.failures):
        for keys, why in _gaps(case, ran, findings):
            if case.limits.states(*keys):
                setting = f"[{'.'.join(keys)}]" if len(keys) > 1 else f"`{keys[0]}`"
                unlisted = keys[-1] in STAGES and keys[-1] not in case.settings.stages
                findings.warn(
                    f"{setting} was not applied: {why}.", unchecked=unlisted or case.limits.insists_on(*keys)
                )


def _check_device_tables(case: ModelCase, findings: Findings) -> None:
    """A table may be for a board that only some runs name. Beside a board with none, it may be misspelt."""
    listed = case.settings.devices or [boards.DEFAULT]
    for path in ((), ("platform", case.platform)):
        urls = table_at(case.definition.own, (*path, "device")) or {}
        if "hardware" not in case.stages or tables_for_device(urls, case.device):
            continue
        for url in urls:
            if not any(tables_for_device([url], device) for device in listed):
                table = ".".join([*path, f'device."{url}"'])
                text = (
                    f"[{table}] was not applied: `devices` does not list it, and {case.device} has no table."
                )
                findings.warn(text, unchecked=True)


def _check_board(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    device, host = case.stated_device, case.options.host
    named = set(case.options.stages) != set(STAGES) or case.limits.states("stages")
    if ran.status("hardware") == "not-applicable" and (device or named):
        text = f"Nothing ran on {device or 'hardware'}: {ran.stops['hardware'].reason.rstrip('.')}."
        findings.warn(text, unchecked=case.limits.insists_on("devices"), stage="hardware")
    if "hardware" not in ran.stages:
        return
    summary = ran.stages["hardware"].summary
    if device and summary.origin.device is None:
        text = f"hardware never read `model.device`, so it may not have run on {device}."
        findings.warn(text, unchecked=True, stage="hardware")
    if host and summary.emulated and not device:
        text = f"Nothing ran on {host}: no device is named, so hardware was emulated here."
        findings.warn(text, unchecked=True, stage="hardware")
    elif host and summary.origin.host is None:
        text = (
            f"hardware may not have run on {host}: it was never told the host. Pass "
            "{{ host }} to a command, or read `model.host` in a hook."
        )
        findings.warn(text, unchecked=True, stage="hardware")


def _check_samples(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    for stage, run in ran.stages.items():
        if case.stated_samples(stage) and run.count < (wanted := case.sample_limit(stage) or 0):
            text = f"{stage} was asked for {wanted} samples, and gave {run.count}."
            findings.warn(text, unchecked=True, stage=stage)


def _check_calibration_method(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    """Only the build can tell, since a quantised file may have left some tensors to calibrate."""
    key = "calibration_method"
    if not (case.limits.states(key) and ran.build):
        return
    if case.model.description.quantized and not ran.build.parameters:
        text = f"`{key}` was not applied: the file is quantised already. Remove the key."
    elif ran.build.ignores_calibration_method:
        text = f"`{key}` was not applied: the build by {ran.build.toolchain!r} never read it. Remove the key."
    else:
        return
    if case.limits.insists_on(key):
        findings.fail(None, "load", text, absent=True)
    else:
        findings.warn(text)


def _gaps(case: ModelCase, ran: CaseRun, findings: Findings) -> Iterator[_Gap]:
    settings, built = case.settings, ran.build
    for stage in STAGES:
        if why := _why_idle(case, ran, stage):
            yield ("budgets", stage), why
    for boundary in BOUNDARIES:
        if why := _why_unjudged(case, ran, findings, boundary):
            yield ("tolerance", boundary), why
        elif why := _why_no_layers(case, ran, findings, boundary):
            yield ("tolerance", boundary, "layers"), why
    if "hardware" not in settings.stages:
        yield ("devices",), "`stages` does not list hardware"
        if case.limits.states("backends", "hardware", "use"):
            yield ("backends", "hardware"), "`stages` does not list hardware"
    for name, kernel in settings.kernels.items():
        meant = (each for each in kernel.stages or STAGES[2:] if not _why_idle(case, ran, each))
        if settings.archive or not any(runs_archive(case.model, each) for each in meant):
            yield ("kernels", name), "no stage of the case runs the code that it is built into"
    if not settings.allow_cpu_nodes and built and built.cpu_nodes is None:
        yield ("allow_cpu_nodes",), f"the build by {built.toolchain!r} does not show its nodes"
    complete = _is_whole(case) and not any(ran.status(each) == "skipped" for each in STAGES)
    if settings.edge_samples and complete and sum(run.edge_dump is not None for run in ran.in_order()) < 2:
        yield ("edge_samples",), "it needs two integer stages that can run them"


def runs_archive(model: Model, stage: str) -> bool:
    backend = contract.backend(model.backend(stage))
    if backend is None:  # Only a hook knows what it runs.
        return True
    return backend.runs_archive(stage, model) if backend.runs_archive else backend.portable


def _is_whole(case: ModelCase) -> bool:
    """Whether the command line left none of the case's stages out."""
    return set(case.stages) == set(case.settings.stages)


def _why_idle(case: ModelCase, ran: CaseRun, stage: str) -> str | None:
    """None for a stage that ran or was skipped, and for one that the command line left out."""
    if ran.status(stage) == "not-applicable":
        return f"{stage} is not applicable on {case.platform}"
    unlisted = stage not in case.settings.stages
    # `float` and `fixed` also run unlisted, as the reference of a stage that may have been left out.
    if unlisted and ran.status(stage) == "deselected" and (_is_whole(case) or stage in STAGES[2:]):
        return f"`stages` does not list {stage}"
    return None


def _why_unjudged(case: ModelCase, ran: CaseRun, findings: Findings, boundary: str) -> str | None:
    tolerance = case.limits.tables(boundary)
    rules = [rule for table in tolerance for rule in (table, *table.outputs.values())]
    needs_reference = any(rule.limits() or rule.max_accuracy_drop is not None for rule in rules)
    changes = (
        limits.to_dict().keys() - {"min", "max"} for table in tolerance for limits in table.metrics.values()
    )
    needs_reference |= any(changes)
    if boundary == "golden":
        return None if case.settings.golden else "the case has golden = false"
    if (
        boundary == "float"
        and needs_reference
        and not (case.settings.golden or case.samples.published_outputs)
    ):
        return "float has neither a golden nor test_data_set outputs to be compared with"
    if boundary == "fixed":
        if any(compared.reference == "float" for compared in findings.comparisons):
            return None
        if not _is_whole(case) or any(ran.status(each) == "skipped" for each in STAGES):
            return None
        if needs_reference and "fixed" in ran.stages:
            return _why_idle(case, ran, "float")
    return _why_idle(case, ran, boundary)


def _why_no_layers(case: ModelCase, ran: CaseRun, findings: Findings, boundary: str) -> str | None:
    if boundary not in STAGES[2:]:
        return None if case.limits.stays_float else "layers are judged only in csim and hardware"
    count = findings.layers.get(boundary)
    if boundary in ran.stages and (count is None or count.outputs_only or count.compared == 0):
        return f"only the outputs of {boundary} could be compared"
    return None
