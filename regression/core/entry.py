"""The shape of `results.json`. An entry is plain JSON, so it travels from any worker to the controller."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic validates only this one

SCHEMA = 1

Outcome = Literal["passed", "failed", "error", "skipped", "xfailed", "xpassed"]
Status = Literal["ran", "error", "skipped", "deselected", "not-applicable"]


class StageEntry(TypedDict):
    """Built-in counters: `instructions_per_sample`, `cycles_per_sample`, `flash_bytes`, `ram_bytes`."""

    backend: str | None
    status: Status
    emulated: bool | None
    samples: int
    seconds: float
    counters: dict[str, float]
    reason: NotRequired[str]
    label: NotRequired[str]  # "quantised reference" for a float stage that runs a quantised file
    accuracy: NotRequired[float]
    metrics: NotRequired[dict[str, float]]  # a task's measures, the user's, and what tests recorded
    failed_phases: NotRequired[list[str]]  # of the failures laid to this stage, such as "budget"
    details: NotRequired[dict[str, str]]
    layers_compared: NotRequired[int]
    layers_total: NotRequired[int]
    outputs_only: NotRequired[bool]  # no tensor but the model's outputs was compared
    samples_total: NotRequired[int]  # the case's, of which the stage ran `samples`
    sample_numbers: NotRequired[list[int]]  # those that it ran, if they are not the first
    samples_by_csim: NotRequired[int]  # how many of `samples` csim ran in its place
    layers_paired: NotRequired[list[int]]  # how many of the model's were found among a tool's, of how many
    caveat: NotRequired[str]  # why a simulator is not known to be bit-true


class ComparisonEntry(TypedDict):
    """For `reference = "golden"`, `actual` is the stage that was held to its golden."""

    reference: str
    actual: str
    output: str
    passed: bool
    mismatches: int
    snr_db: float | None
    elements: NotRequired[int]
    exact: NotRequired[bool]
    rule: NotRequired[str]
    message: NotRequired[str]
    snr_db_by_step: NotRequired[list[float | None]]  # streaming models: one value per time step


class DivergenceEntry(TypedDict):
    """A node that is wrong in isolation. `cause` is "unknown" where nothing fits."""

    stage: str
    node: str
    tensor: str
    cause: str
    causes: NotRequired[list[str]]  # each that fits; none if `cause` only says where the errors lie
    first: NotRequired[bool]
    op: NotRequired[str]
    sample: NotRequired[int]
    mismatches: NotRequired[int]
    elements: NotRequired[int]
    pattern: NotRequired[str]
    suspects: NotRequired[list[str]]  # where no one node was shown wrong; `node` is "FIRST to LAST"
    platform_toml: NotRequired[str]
    heat_map: NotRequired[list[list[float]]]  # largest error in steps per cell, at most 32 by 32
    heat_map_axes: NotRequired[list[str]]  # what rows and columns run along
    reproducer: NotRequired[str]  # a folder, relative to the report's


class LayerEntry(TypedDict):
    """One node in graph order. SNR compares `fixed` with `float`, and is null where they are equal."""

    node: str
    tensor: str
    op: str
    on_device: bool
    macs: int
    output_bytes: int
    weight_bytes: int
    snr_db: NotRequired[float | None]
    isolated_snr_db: NotRequired[float | None]
    added_snr_db: NotRequired[float]  # with no graph: of the noise that it adds to its inputs'
    saturation: NotRequired[float]  # share of elements whose float value lies outside the codes' range
    costly: NotRequired[bool]  # a failure names it among the layers that lose the most
    note: NotRequired[str]  # a mistake that explains a low SNR, such as a lost activation
    instructions: NotRequired[float]
    cycles: NotRequired[float]


class MeasureEntry(TypedDict):
    """One measure of one stage. `before` is its reference's, on the same samples."""

    stage: str
    name: str
    value: float
    samples: int  # 0 for a figure that a test recorded
    reference: NotRequired[str]
    before: NotRequired[float]
    interval: NotRequired[list[float]]  # of the drop from `before`, at 95%
    limits: NotRequired[str]
    passed: NotRequired[bool]


class DrawnBoxEntry(TypedDict):
    kind: str  # "lost" or "gained", or else whose it is: "float" or "stage"
    corners: list[float]
    text: str


class ChangedSampleEntry(TypedDict):
    """Pictures are `data:` URLs."""

    sample: int
    change: str
    file: NotRequired[str]
    photo: NotRequired[str]
    boxes: NotRequired[list[DrawnBoxEntry]]
    masks: NotRequired[list[str]]  # float's, the stage's, and where they differ


class ClassEntry(TypedDict):
    name: str
    before: float | None
    after: float | None


class ConfusionEntry(TypedDict):
    truth: str  # what the rows are: "label" or "float"
    classes: list[str]
    counts: list[list[int]]


class TaskEntry(TypedDict):
    """How the answers of `stage` differ from float's."""

    name: str
    stage: str
    changed: int
    samples: list[ChangedSampleEntry]  # those that changed most
    measure: NotRequired[str]
    by_class: NotRequired[list[ClassEntry]]
    confusion: NotRequired[ConfusionEntry]


class EventEntry(TypedDict):
    """What changed in a case on one run."""

    run: str
    texts: list[str]
    worse: bool
    tools: list[str]  # the versions, hashes and settings that changed with it
    worsened: NotRequired[list[str]]  # the figures that got worse
    span: NotRequired[str]  # the commits in which it began, where runs in between could not show it


class HistoryEntry(TypedDict):
    """A case over its runs, oldest first and ending with this one. A run is a key of `Results.runs`."""

    runs: list[str]
    outcomes: list[Outcome]
    figures: dict[str, dict[str, list[float | None]]]  # by chart, then by line
    events: list[EventEntry]
    flaky: bool
    since: NotRequired[EventEntry]  # where its present failure, skip or expected failure began


class SketchEntry(TypedDict):
    """Signed sums of each output's values, which are as far from another run's as the outputs are."""

    samples: str  # a digest of their numbers
    outputs: dict[str, list[float]]


class CaseEntry(TypedDict):
    case: str
    platform: str
    device: str | None
    outcome: Outcome
    cpu_nodes: list[str]
    device_mac_share: float | None
    stages: dict[str, StageEntry]
    comparisons: list[ComparisonEntry]
    divergences: list[DivergenceEntry]
    failures: NotRequired[list[str]]
    failed_checks: NotRequired[list[str]]  # of the failures laid to no stage: a phase, or a user's test
    warnings: NotRequired[list[str]]  # what was asked for and not checked, and passes that mean little
    notes: NotRequired[list[str]]
    reason: NotRequired[str]  # why it was skipped or expected to fail
    layers: NotRequired[list[LayerEntry]]
    layer_samples: NotRequired[int]  # how many samples the layers' SNR was measured on
    layer_costs: NotRequired[dict[str, dict[str, float]]]  # all that a history keeps of `layers`
    memory: NotRequired[dict[str, int]]  # the archive's workspace_bytes, constants_bytes and io_bytes
    versions: NotRequired[dict[str, str]]
    hashes: NotRequired[dict[str, str]]  # of the model, the samples, the settings and the golden
    settings: NotRequired[dict[str, str]]  # the case's keys by dotted path: a value, or a hash of it
    samples_read: NotRequired[dict[str, str]]  # a sentence each for "inputs" and "calibration"
    measures: NotRequired[list[MeasureEntry]]
    task: NotRequired[TaskEntry]
    awaited: NotRequired[list[list[str]]]  # the stage and name of each limit that another test must settle
    higher_is_better: NotRequired[list[str]]  # of the stages' metrics
    lower_is_better: NotRequired[list[str]]
    sketch: NotRequired[SketchEntry]  # where the case names a release or an installation of an SDK
    command: NotRequired[str]
    tags: NotRequired[list[str]]
    golden: NotRequired[dict[str, Any]]  # what a refresh did
    grown: NotRequired[list[str]]  # the metrics that broke the limit on growth
    history: NotRequired[HistoryEntry]


class ChangeEntry(TypedDict):
    """A difference from earlier results. `metric` is a figure, a stage, "outcome" or "setup"."""

    kind: Literal["new failure", "stopped running", "fixed", "drift", "changed", "new", "absent"]
    case: str
    platform: str
    device: str | None
    metric: str
    before: float | str | None
    after: float | str | None
    worse: bool
    text: str
    tools: NotRequired[list[str]]  # those whose versions changed with it, which `text` ends with
    summary: NotRequired[str]  # `text` without the tools


class RunEntry(TypedDict, total=False):
    created: str
    commit: str
    number: str  # the CI server's


class ShardEntry(TypedDict):
    index: int
    count: int
    device: str | None  # the shards of another board are another set
    selection: NotRequired[str]  # a digest of the tests that were dealt out


class Results(RunEntry):
    schema: int
    cases: list[CaseEntry]
    id: NotRequired[str]
    shards: NotRequired[list[ShardEntry]]
    problems: NotRequired[list[str]]  # what fails the run, whatever its cases did
    warnings: NotRequired[list[str]]  # about the run as a whole
    baseline: NotRequired[RunEntry]
    runs: NotRequired[dict[str, RunEntry]]  # by id, those that the cases' histories name
    changes: NotRequired[list[ChangeEntry]]  # against earlier results


FAILING: tuple[Outcome, ...] = ("failed", "error", "xpassed")
# Of a case's tests the worst counts. One that is skipped, as `test_mlf` is with no archive, hides no verdict.
_SEVERITY = ("skipped", "passed", "xfailed", "xpassed", "error", "failed")


def places(run: Results) -> tuple[tuple[int, int, str | None], ...]:
    """Which shards a run holds, whatever tests they had that time."""
    return tuple((each["index"], each["count"], each["device"]) for each in run.get("shards", []))


def identity(entry: CaseEntry | ChangeEntry) -> tuple[str, str, str]:
    """What no two entries of a run share."""
    return entry["case"], entry["platform"], entry["device"] or ""


def _ran(entry: CaseEntry) -> bool:
    return any(stage["status"] != "deselected" for stage in entry["stages"].values())


def combined(entries: Sequence[CaseEntry]) -> CaseEntry:
    """The entry that ran the stages, with what the case's other tests found."""
    worst_first = sorted(entries, key=lambda each: -_SEVERITY.index(each["outcome"]))
    main, worst = next(filter(_ran, worst_first), entries[0]).copy(), worst_first[0]
    if not (main["outcome"] == "skipped" and worst["outcome"] == "passed"):
        main["outcome"] = worst["outcome"]
    if "reason" in worst:
        main["reason"] = worst["reason"]
    if failures := [text for each in entries for text in each.get("failures", [])]:
        main["failures"] = list(dict.fromkeys(failures))
    main["warnings"] = list(dict.fromkeys(text for each in entries for text in each.get("warnings", [])))
    if checks := [check for each in entries for check in each.get("failed_checks", [])]:
        main["failed_checks"] = list(dict.fromkeys(checks))
    if grown := [name for each in entries for name in each.get("grown", [])]:
        main["grown"] = grown
    for each in entries:
        if "memory" in each:
            main["memory"] = each["memory"]
        if "golden" in each and main.get("golden", {}).get("action") in (None, "unchanged", "kept"):
            main["golden"] = each["golden"]  # A test may have recorded a figure in it.
    _add_recorded(main, entries)
    return main


def _add_recorded(main: CaseEntry, entries: Sequence[CaseEntry]) -> None:
    """What the case's other tests recorded. A figure of the stages' own is never replaced."""
    for entry in entries:
        known = {(each["stage"], each["name"]) for each in main.get("measures", [])}
        added = [each for each in entry.get("measures", []) if (each["stage"], each["name"]) not in known]
        if not added:
            continue
        main["measures"] = [*main.get("measures", []), *added]
        main["stages"] = stages = dict(main["stages"])
        for each in added:
            metrics = stages[each["stage"]].get("metrics", {}) | {each["name"]: each["value"]}
            stages[each["stage"]] = stages[each["stage"]] | {"metrics": metrics}
        main["higher_is_better"] = [*main.get("higher_is_better", []), *entry.get("higher_is_better", [])]
        main["lower_is_better"] = [*main.get("lower_is_better", []), *entry.get("lower_is_better", [])]
