"""The keys of `case.toml`. `docs/keys.md` is written from their docstrings."""

from __future__ import annotations

from typing import Annotated, Literal

from regression import samples
from regression.core.compare import Tolerance
from regression.core.errors import SettingsError
from regression.core.result import STAGES
from regression.core.validation import (
    Before,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Table,
    keys_from,
    not_empty,
    within,
)
from regression.formats.mlf.limits import Limits
from regression.model import chips
from regression.model.options import ModelOptions

Phase = Literal["load", "build", "run", "compare", "golden", "budget", "mlf"]
Stage = Literal["float", "fixed", "csim", "hardware"]
SampleLimit = PositiveInt | Literal["all"]
TaskName = Literal["classification", "detection", "segmentation", "embedding"]
DECODERS = ("yolov5", "yolov8", "ssd")
FUNCTION_KEYS = ("preprocess", "postprocess", "metrics")
IN_MEMORY = "<in memory>"
BOUNDARIES = (*STAGES, "golden")
# As marks, these would change how pytest runs the test.
_RESERVED_TAGS = ("skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings", "timeout")


def _by_url(given: object) -> object:
    if not isinstance(given, dict):
        raise ValueError("this key holds limits by board. Did you mean 'devices'?")
    for url in given:
        if "://" not in url and "${" not in url:
            raise ValueError(
                f'{url!r} is no URL. Write a table such as [device."qemu://mps2-an386".budgets.hardware]'
            )
    return given


def _is_not_the_list(given: object) -> object:
    if not isinstance(given, dict):
        raise ValueError("this key holds limits by platform. Did you mean 'platforms'?")
    return given


def _once_each(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _serve_as_marks(tags: list[str]) -> list[str]:
    for tag in tags:
        if not tag[:1].isalpha() or not tag.replace("-", "_").isidentifier() or tag in _RESERVED_TAGS:
            raise ValueError(f"{tag!r} cannot be a pytest mark. Use a word of your own, such as 'nightly'")
    return tags


class Download(Table):
    url: str
    sha256: str


class ExpectedFailure(Table):
    """Each key that is left out matches everything."""

    reason: Annotated[str, not_empty]
    """Why the failure is expected."""
    platform: str | None = None
    """Covers only this platform."""
    stage: Stage | None = None
    """Covers only this stage."""
    phase: Phase | None = None
    """Covers only failures in this step, where `load` is reading files and `compare` is a tolerance."""
    device: str | None = None
    """Covers only devices whose URL starts with this."""


class LimitTables(Table):
    """The tables that `[platform.NAME]` and `[device."URL"]` can override."""

    samples: Annotated[dict[str, SampleLimit], keys_from(STAGES)] = {}
    """By stage, the most samples to run, or `"all"`. An emulated board runs a few seconds' worth, unless
    its accuracy is limited."""
    tolerance: Annotated[dict[str, Tolerance], keys_from(BOUNDARIES)] = {}
    """Limits on the differences, by boundary."""
    budgets: Annotated[dict[str, dict[str, float]], keys_from(STAGES)] = {}
    """By stage, the most that each counter may be. A counter that the stage did not report fails."""
    mlf: Limits | None = None
    """Limits on the archive."""


class PlatformLimits(LimitTables):
    device: Annotated[dict[str, LimitTables], Before(_by_url)] = {}
    """By URL, a board's own `tolerance`, `budgets`, `samples` and `mlf` tables, which win over a platform's.
    A URL with no options also covers that board with any."""


class PlatformTable(PlatformLimits):
    """`[platform.NAME]`: those limits, and keys that replace the case's own on that platform."""

    calibration_method: Literal["minmax", "percentile", "mse"] | None = None
    force_float: list[str] | None = None
    force_int16: list[str] | None = None

    @property
    def replacements(self) -> dict[str, object]:
        return self.to_dict(self.defaults.keys() - PlatformLimits.defaults.keys())


class Defaults(ModelOptions, PlatformLimits, samples.Options):
    """`[tool.regression]`: every key of a case, none required."""

    model: str | Download | None = None
    """An ONNX, TFLite or `.pt2` file, a TFLite file as a C array, or a table with its `url` and `sha256`."""
    float_model: str | Download | None = None
    """What the `float` stage runs for a quantised model."""
    archive: str | None = None
    """An existing archive for `csim` and `hardware` to run."""
    inputs: samples.Source | None = None
    """The samples. By default they are random."""
    calibration: samples.Source | None = None
    """The samples that set the scales. By default they are the inputs."""
    task: TaskName | None = None
    """What the model is for. Its measures then judge quantisation, in place of the default SNR."""
    postprocess: str | None = None
    """`"FILE.py:FUNCTION"`, `"yolov5"`, `"yolov8"` or `"ssd"`, from a sample's outputs to its answer."""
    metrics: str | None = None
    """`"FILE.py:FUNCTION"`, which gives measures of your own from all answers and labels."""
    pictures: bool = True
    """Whether reports may show the samples whose answers changed most."""
    labels: str | None = None
    """Each sample's class, or for a task its boxes or mask."""
    labels_output: str | None = None
    """The output that labels or a task apply to, with no `postprocess`. By default it is the first."""
    layer_samples: NonNegativeInt | Literal["all"] | None = None
    """How many samples are compared at every layer, or `"all"`. With 0, a board sends only outputs."""
    random_samples: Annotated[int, within(1, 1_000_000)] = 16
    """How many samples to generate when there are no `inputs`, up to 1,000,000."""
    edge_samples: Annotated[int, within(0, 10_000)] = 0
    """How many extreme samples the integer stages also run, up to 10,000."""
    platforms: Annotated[list[str], not_empty, _once_each] = ["int8"]
    """The toolchains and number formats to test."""
    stages: Annotated[list[Stage], not_empty, _once_each] = ["float", "fixed", "csim", "hardware"]
    """The stages to run."""
    devices: Annotated[list[str], _once_each] = []
    """The URLs of the boards, by default an emulated Cortex-M4. One that cannot run the model is left out
    with a warning."""
    bisect_builds: NonNegativeInt = 12
    """How many cut models diagnosis may build. 0 turns cutting off."""
    bisect_seconds: PositiveFloat = 600
    """No further cut is built after this long."""
    golden: bool = True
    """Whether the case is held to a golden."""
    allow_cpu_nodes: bool = True
    """Whether nodes may run on the host."""
    templates: str | None = None
    """A folder whose files replace the built-in templates of the same path."""
    backend_folder: str | None = None
    """Where paths in `backends`, `chips` and `kernels` start. By default it is the case's folder."""
    tags: Annotated[list[str], _serve_as_marks] = []
    """pytest marks, to select with `-m`."""
    timeout: PositiveFloat | None = None
    """Seconds that each of the case's tests may take."""
    xfail: list[ExpectedFailure] = []
    """Expected failures."""
    platform: Annotated[dict[str, PlatformTable], Before(_is_not_the_list)] = {}
    """By platform, its own `tolerance`, `budgets`, `samples` and `mlf` tables, and its own
    `calibration_method`, `force_float` and `force_int16`."""


class Settings(Defaults):
    model: str | Download

    def check_together(self) -> None:
        self._check_task_keys()
        self._check_platforms()

    def _check_task_keys(self) -> None:
        decoders = ", ".join(map(repr, DECODERS))
        if self.task == "detection" and self.postprocess is None:
            raise ValueError(f'a detector needs `postprocess`: "FILE.py:FUNCTION", or one of {decoders}')
        if self.postprocess in DECODERS and self.task != "detection":
            raise ValueError(f'postprocess = {self.postprocess!r} gives boxes. Set task = "detection"')
        if self.postprocess not in (None, IN_MEMORY, *DECODERS) and ".py" not in str(self.postprocess):
            raise ValueError(f'`postprocess` is "FILE.py:FUNCTION" or one of {decoders}')
        if self.postprocess and not (self.task or self.metrics):
            raise ValueError("nothing reads what `postprocess` returns. Give the case a `task` or `metrics`")
        if self.task == "embedding" and self.labels and not self.metrics:
            raise ValueError("an embedding has no measure against `labels`. Give `metrics`, or remove them")

    def _check_platforms(self) -> None:
        for name in (*self.platforms, *self.platform, *(each.platform for each in self.xfail)):
            try:
                if name is not None and name not in self.chips:
                    chips.resolve(name, self.chips)
            except SettingsError as error:
                raise ValueError(str(error).replace("Unknown platform", "there is no platform")) from None
