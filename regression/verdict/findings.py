"""What the checks of a case found. A finding is added, and never changed."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from regression.core.compare import Comparison, Rule, finite
from regression.core.errors import OUT_OF_MEMORY, BuildError, DeviceError, RegressionError, SettingsError
from regression.targets.boards.errors import BoardBusyError, BoardDeadError
from regression.verdict.cases.settings import Phase
from regression.verdict.time_limit import TimeLimitExceeded

if TYPE_CHECKING:
    from regression.core.trace import Trace
    from regression.verdict.goldens import Golden
    from regression.verdict.tasks.measures import StageMeasures

BUILT_IN_MEASURES = ("accuracy", "map", "map50", "miou", "agreement")


class Difference(NamedTuple):
    """Where diagnosis starts: the first sample on which a stage parts from its reference."""

    reference: str
    sample: int
    dumps: tuple[Trace, Trace] | None = None
    """Those of the reference and the stage that show it, if it was not found in their outputs."""


@dataclass(frozen=True, eq=False)
class Failure:
    stage: str | None
    phase: Phase
    text: str
    error: bool = False
    """It kept a check from being made. Anything else is a check that failed."""
    absent: bool = False
    """A fault of the set-up, such as a missing file or board, which says nothing of the chip."""
    difference: Difference | None = None


class Caution(NamedTuple):
    """Advice, or with `unchecked` something that was asked for and not checked, which fails a strict run."""

    text: str
    unchecked: bool = False
    stage: str | None = None


class Compared(NamedTuple):
    """One tensor of `stage`, or a slice of it, held to `reference`, which is a stage or "golden"."""

    reference: str
    stage: str
    tensor: str
    rule: Rule
    found: Comparison
    published: bool = False
    """The golden is the outputs that came with the inputs."""
    snr_db_by_step: Sequence[float] | None = None


class Reading(NamedTuple):
    """One measure of one stage, beside its reference's on the same samples."""

    stage: str
    name: str
    value: float
    samples: int
    """0 for a figure that a test recorded."""
    reference: str | None = None
    before: float | None = None
    interval: tuple[float, float] | None = None
    """Of the drop from `before`, at 95%."""


class Margin(NamedTuple):
    """One limit on a reading. `margin` is how far within it the reading lies, and negative beyond it."""

    reading: Reading
    key: str
    bound: float
    margin: float
    passed: bool
    """A reading that is beyond its limit by chance alone passes."""
    is_sure: bool = True
    """False where the samples are too few to tell."""
    is_default: bool = False


class LayerCount(NamedTuple):
    compared: int
    total: int
    outputs_only: bool


class Refresh(NamedTuple):
    """What `--regression-update` makes of a case's golden. `figures` are old against new."""

    action: str
    why: str
    figures: Mapping[str, object] = {}
    golden: Golden | None = None
    """The one to record."""
    board_samples: int = 0


@dataclass
class Findings:
    failures: list[Failure] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    comparisons: list[Compared] = field(default_factory=list)
    layers: dict[str, LayerCount] = field(default_factory=dict)
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """By stage, then by name, on all samples that the stage ran."""
    readings: list[Reading] = field(default_factory=list)
    margins: list[Margin] = field(default_factory=list)
    awaited: list[tuple[str, str]] = field(default_factory=list)
    """The stage and name of each limited figure that another test must record."""
    measured: dict[str, StageMeasures] = field(default_factory=dict)
    """By stage."""
    only_shown: list[str] = field(default_factory=list)
    """The outputs that have no default SNR against float, since a task judges them or they are only state."""
    memory: dict[str, int] = field(default_factory=dict)
    refresh: Refresh | None = None
    skipped: str | None = None
    """Why the case as a whole was not checked."""

    def fail(
        self, stage: str | None, phase: Phase, text: str, *, error: bool = False, absent: bool = False
    ) -> None:
        self.failures.append(Failure(stage, phase, text, error, absent))

    def warn(self, text: str, *, unchecked: bool = False, stage: str | None = None) -> None:
        self.cautions.append(Caution(text, unchecked, stage))

    def snr_against_float(self, stage: str | None = None) -> dict[str, float]:
        """By output, for those that quantisation changes."""
        return {
            compared.tensor: snr
            for compared in self.comparisons
            if compared.reference == "float"
            and stage in (None, compared.stage)
            and (snr := finite(compared.found.snr_db)) is not None
        }


def describe(error: BaseException) -> str:
    """A user's mistake reads as its message. Anything else is a bug, and needs its trace."""
    if isinstance(error, DeviceError) and not isinstance(error, BuildError):
        return f"device error: {error}"
    if isinstance(error, RegressionError | TimeLimitExceeded):
        return str(error)
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    frames = traceback.extract_tb(error.__traceback__)
    telling = [frame for frame in frames if Path(frame.filename).parent.name != "pluggy"]
    trace = "".join(traceback.format_list(telling[-4:]))
    return f"{type(error).__name__}: {error}\n{trace.rstrip()}"


def is_absent(error: BaseException) -> bool:
    marked = isinstance(error, RegressionError) and error.absent
    return marked or isinstance(error, SettingsError | BoardDeadError | BoardBusyError)
