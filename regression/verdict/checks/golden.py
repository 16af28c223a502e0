"""A case against its golden: the recorded outputs, and the frozen quantisation parameters."""

from __future__ import annotations

import dataclasses
import math
import shlex

from regression.core import versions
from regression.core.compare import Comparison, Rule
from regression.verdict import goldens, outcome, slices
from regression.verdict.findings import Compared, Failure, Findings, Reading
from regression.verdict.goldens import changes
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun, StageRun

_SHOWN_DRIFTS = 5
_NARROWING = ("--regression-stages=", "--regression-samples=")


def _record_command(case: ModelCase) -> str:
    """Without the options that narrow a run, since a refresh refuses a partial one."""
    words = [word for word in shlex.split(case.command) if not word.startswith(_NARROWING)]
    return shlex.join([*words, "--regression-update"])


def check_drift(case: ModelCase, ran: CaseRun, findings: Findings) -> None:
    drift = ran.drift
    if drift is None:
        findings.notes.append("Nothing to recalibrate against: no golden freezes this build's parameters.")
    elif drift and not case.options.update:
        shown = "\n".join([*drift[:_SHOWN_DRIFTS], *(["..."] if len(drift) > _SHOWN_DRIFTS else [])])
        text = (
            f"recalibrating moves the frozen parameters of {len(drift)} tensors, so the quantiser or the "
            f"runtime changed:\n{shown}\n"
            f"If that is meant: {_record_command(case)} --regression-recalibrate"
        )
        findings.fail("fixed", "golden", text)


def _held(part: slices.Part, run: StageRun, record: goldens.StageRecord) -> Comparison:
    if part.output in run.unusable:
        return Comparison.impossible(run.unusable[part.output])
    if part.output not in record.outputs:
        return Comparison.impossible("the golden has no such output.")
    ran = set(run.samples)
    rows = {sample: row for row, sample in enumerate(record.sample_numbers) if sample in ran}
    recorded, samples = record.outputs[part.output].take(list(rows.values())), list(rows)
    found = run.chunks(part.output, samples)
    if part.where is None or recorded.shape != run.outputs[part.output].shape:
        return recorded.check(found, part.rule, samples)
    if recorded.is_whole:
        return recorded.part(part.where).check(map(part.of, found), part.rule, samples)
    equal = recorded.check(found, Rule())
    return equal if equal.passed else Comparison(True, False, 0, 0, math.nan, undecided=True)


class GoldenCheck:
    """`runs` are `float` and the first integer stage that this build has: the later ones are held to that."""

    def __init__(self, case: ModelCase, ran: CaseRun, findings: Findings) -> None:
        self.case, self.ran, self.findings = case, ran, findings
        self.old = self.case.golden.recorded
        self.changed = changes.changed_hashes(self.old, self.case.hashes) if self.old else []
        integer = next(filter(self._has_stage, ("fixed", "csim", "hardware")), "fixed")
        self.runs = [ran.stages[stage] for stage in ("float", integer) if stage in ran.stages]
        self._command = _record_command(case)

    def _has_stage(self, stage: str) -> bool:
        if stage == "fixed" and self.ran.build and self.ran.build.approximate:
            return False  # No later stage is held to it.
        listed = stage == "fixed" or stage in self.case.settings.stages
        return listed and self.ran.status(stage) != "not-applicable"

    def is_ours_to_choose(self, run: StageRun) -> bool:
        """How many samples an emulator runs by default varies with the firmware, and with our release."""
        return bool(
            run.stage == "hardware" and run.summary.emulated and not self.case.stated_samples("hardware")
        )

    def _parts(self, run: StageRun) -> list[slices.Part]:
        return slices.judged(self.case.limits.in_golden(run.stage), self.case.model.outputs)

    def needs_whole(self, run: StageRun, name: str) -> bool:
        """Whether the case's limits on an output can be decided only from all of its elements."""
        parts = (part for part in self._parts(run) if part.output == name)
        return any(part.where or goldens.needs_whole(part.rule) for part in parts)

    def compare(self, run: StageRun, record: goldens.StageRecord) -> list[tuple[str, Rule, Comparison]]:
        names = self.case.model.outputs.names
        gone = Comparison.impossible("it is missing from the result")
        return [
            *((part.label, part.rule, _held(part, run, record)) for part in self._parts(run)),
            *((name, Rule(), gone) for name in record.outputs if name not in names),
        ]

    def verify(self) -> None:
        case, fail = self.case, self.findings.fail
        if case.golden.error:
            fail(None, "golden", str(case.golden.error), error=True, absent=True)
        elif self.old is None:
            if not self._is_expected_to_have_none:
                text = f"has no golden at {case.golden.path}. Record it with: {self._command}"
                fail(None, "golden", text, absent=True)
        else:
            if self.changed:
                text = f"{changes.in_words(self.changed)} changed since the golden was recorded"
                fail(None, "golden", f"golden: {text}. If that is meant: {self._command}", absent=True)
            if "inputs" not in self.changed:
                for run in self.runs:
                    self._verify_stage(run, self.old)

    @property
    def _is_expected_to_have_none(self) -> bool:
        """An expected failure in a stage that the golden would hold keeps it from ever being recorded."""
        excused = set(self.findings.failures) - set(self.unexpected_failures())
        return any(failure.stage in ("float", "fixed") for failure in excused)

    def unexpected_failures(self) -> list[Failure]:
        return outcome.unexpected(self.findings.failures, outcome.expected_failures(self.case))

    def _verify_stage(self, run: StageRun, old: goldens.Golden) -> None:
        stage, findings, differences = run.stage, self.findings, []
        if stage not in old.stages:
            text = f"the golden has no {stage} stage. Record it with: {self._command}"
            findings.fail(stage, "golden", text, absent=True)
            return
        record = old.stages[stage]
        for name, rule, found in self.compare(run, record):
            # Only `float` may pass undecided: it differs between machines, and a golden must hold on any.
            if found.undecided and stage != "float":
                message = f"it has changed, and the golden keeps too little of it to decide {rule}."
                found = dataclasses.replace(found, passed=False, message=message)
            findings.comparisons.append(Compared("golden", stage, name, rule, found))
            if not found.passed and name not in run.unusable:
                differences.append(f"{stage} against its golden, output {name!r}: {found.message}")
            elif found.undecided:
                text = (
                    f"{stage} differs from its golden in output {name!r}, of which the golden keeps too "
                    f"little to decide {rule}. Record it whole with: {self._command}"
                )
                findings.warn(text, unchecked=True, stage=stage)
        if differences and not self.changed:
            differences[-1] += f"\n{self._suspects(run, old)}\nIf the change is meant: {self._command}"
        findings.failures += [Failure(stage, "golden", text) for text in differences]
        held = len({*record.sample_numbers} & {*run.samples})
        if held < run.count and record.samples <= run.count and not self.is_ours_to_choose(run):
            text = (
                f"The golden holds only {held} of the {run.count} samples of {stage}. "
                f"Record the rest with: {self._command}"
            )
            findings.warn(text, unchecked=True, stage=stage)
        if stage in findings.metrics:
            self._verify_measures(run, record)

    def _verify_measures(self, run: StageRun, record: goldens.StageRecord) -> None:
        """The samples and the code are the same as then, so no change is put down to chance."""
        from regression.verdict.metrics import accuracy, limits

        case, findings, stage = self.case, self.findings, run.stage
        tolerance, now = case.limits.in_golden(stage), findings.metrics[stage]
        then = record.metrics if record.sample_numbers == tuple(run.samples) else {}
        unjudged, texts = [], list[str]()
        for name in [name for name in tolerance.metrics if name in now]:
            reading = Reading(stage, name, now[name], run.count, "golden", then.get(name))
            if not limits.hold(findings, reading, tolerance.metrics[name], "golden"):
                unjudged.append((f"The limit on the change in {name}", name))
        if "accuracy" in now:
            # `[tolerance.float]` is also that stage's own table, whose least accuracy has been checked.
            if stage != "float":
                texts += accuracy.too_low(case, findings, stage, now["accuracy"], run.count, tolerance)
            if "accuracy" in then:
                sides = then["accuracy"], now["accuracy"]
                texts += accuracy.fallen(case, findings, stage, sides, run.count, tolerance)
            elif tolerance.max_accuracy_drop is not None:
                unjudged.append(("max_accuracy_drop", "accuracy"))
        for text in texts:
            findings.fail(stage, "golden", f"{stage} against its golden: {text}")
        for limit, name in unjudged:
            text = (
                f"{limit} was not applied to {stage} against its golden, which has no {name} for these "
                f"{run.count} samples. Run them all, or record it again."
            )
            findings.warn(text, unchecked=True, stage=stage)

    def _corrected_nodes(self, old: goldens.Golden) -> str:
        """The nodes that had no device kernel in the release whose goldens name TVM as their toolchain.

        Their version does not tell them apart, since the release after that one also recorded 0.1.0.
        """
        graph = self.case.model.build.graph
        if graph is None or not old.versions.get("toolchain", "").startswith("TVM "):
            return ""
        corrected = [node for node in graph.nodes if node.attrs.get("micro_only")]
        return ", ".join(f"{node.name!r} ({node.file_op})" for node in corrected)

    def _suspects(self, run: StageRun, old: goldens.Golden) -> str:
        if run.stage != "float" and (nodes := self._corrected_nodes(old)):
            return (
                f"The golden was recorded when {nodes} ran on the CPU in LiteRT. The reference now follows "
                "TFLite Micro there, bit for bit, and the two runtimes round differently."
            )
        tools = versions.changed(old.versions, self.ran.versions)
        text = "Model, inputs and platform are unchanged, so the toolchain changed"
        same = ", ".join(f"{tool} {version}" for tool, version in old.versions.items())
        text += f": {', '.join(tools)}." if tools else f", though both runs had {same}."
        if run.stage != "float" and self.ran.cpu_nodes:
            text += (
                "\nCPU nodes run in float and differ between CPUs: state a limit under [tolerance.golden]."
            )
        return text
