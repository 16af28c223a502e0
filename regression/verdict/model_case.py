"""One case on one platform and device. Files are opened when they are first needed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regression.core import cache, files
from regression.core.errors import DataError, SettingsError, suggest
from regression.core.result import STAGES, Array, Result
from regression.model import Model, chips, dispatch, hooks
from regression.model.checking import check_settings
from regression.model.interface import Interface
from regression.model.workspace import Workspace
from regression.targets import boards
from regression.verdict import goldens
from regression.verdict.cases import Case
from regression.verdict.cases.limits import CaseLimits
from regression.verdict.cases.samples import CaseSamples
from regression.verdict.cases.settings import SampleLimit
from regression.verdict.options import RunOptions

if TYPE_CHECKING:
    from regression.formats.mlf.reading import Archive

EMULATED_SAMPLES = 2
# The system's timers overflow beyond some weeks.
_LONGEST_TIMEOUT = 1e6


class CaseGolden:
    """`path` is None where the case or the run keeps none. `error` says why its file cannot be read.

    In a refresh, the case's tests and devices share it, and `recorded` becomes what is about to be written.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.recorded: goldens.Golden | None = None
        self.error: DataError | None = None
        self.board_samples = 0  # the most samples of `hardware` on which a device has settled it
        try:
            self.recorded = goldens.read(path) if path and path.exists() else None
        except DataError as error:
            self.error = error
        self.figures = dict(self.recorded.figures) if self.recorded else {}

    def settle(self, new: goldens.Golden | None, board_samples: int = 0) -> None:
        self.board_samples = max(self.board_samples, board_samples)
        if new:
            self.recorded, self.error = new, None


class ModelCase:
    """What the `model_case` fixture gives: one case on one platform and device."""

    def __init__(
        self,
        case: Case,
        platform: str | None = None,
        device: str | None = None,
        options: RunOptions | None = None,
        *,
        hook: Any = None,
        workspace: Workspace | None = None,
        unchecked: Sequence[str] = (),
        command: str = "pytest",
        in_pytest: bool = False,
    ) -> None:
        """`unchecked` is what the run was asked for and is known to leave out, in sentences.

        `command` runs this case again. `in_pytest` says that a user's own tests may run on it too.
        """
        self.definition, self.settings = case, case.settings
        self.name = case.name
        """The case's path below the test file."""
        self.platform = platform or case.settings.platforms[0]
        """The platform's name."""
        self.stated_device = device or next(iter(case.settings.devices), None)
        self.device = self.stated_device or boards.DEFAULT
        """The board's URL."""
        self.options = options or RunOptions()
        self.workspace = workspace or Workspace()
        self.unchecked, self.command = unchecked, command
        self._hook, self.in_pytest = hook, in_pytest
        self.recorded: dict[str, dict[str, float]] = {}

    def __repr__(self) -> str:
        return f"ModelCase({self.name!r}, {self.platform!r})"

    def for_trial(self, case: Case) -> ModelCase:
        """With other settings for the toolchain. The model file and the samples are not read again."""
        device, workspace = self.stated_device, Workspace(is_trial=True)
        other = ModelCase(case, self.platform, device, self.options, hook=self._hook, workspace=workspace)
        other._interface, other.samples = self._interface, self.samples
        return other

    @cached_property
    def _interface(self) -> Interface:
        case, settings = self.definition, self.settings
        path = case.file("model")
        assert path is not None
        twin = case.file("float_model")
        return Interface(
            path,
            twin,
            settings.shapes,
            settings.state or {},
            settings.signature,
            settings.outputs,
            takes_programs=lambda: chips.takes_programs(self.platform, settings.chips),
        )

    @cached_property
    def samples(self) -> CaseSamples:
        return CaseSamples(self.definition, self._interface)

    @cached_property
    def inputs(self) -> dict[str, Array]:
        """All samples at once, for a user's test."""
        return self.samples.take(range(self.count))

    @property
    def count(self) -> int:
        return self.samples.count

    @property
    def labels(self) -> Array | None:
        """Each sample's class, if the case has labels."""
        return self.samples.labels

    @property
    def has_labels(self) -> bool:
        """Of any kind."""
        return self.settings.labels is not None or self.labels is not None

    @property
    def labels_output(self) -> str:
        names = self.model.outputs.names
        name = self.settings.labels_output or next(
            (each for each in names if each not in self.model.state.values()), names[0]
        )
        if name not in names:
            raise SettingsError(f"labels_output: the model has no output {name!r}. {suggest(name, names)}")
        return name

    @property
    def outputs_beside_state(self) -> list[str]:
        """An output that is fed back counts if the case reads it, or if the model has no other."""
        names, state = self.model.outputs.names, self.model.state.values()
        read = [name for name in names if name not in state or name == self.settings.labels_output]
        return read or list(names)

    @property
    def answer_outputs(self) -> list[str]:
        """Those that a sample's answer is made from."""
        settings = self.settings
        if settings.postprocess:
            return list(self.model.outputs.names)
        if settings.task or settings.labels_output or self.labels is not None:
            return [self.labels_output]
        return self.outputs_beside_state

    @cached_property
    def model(self) -> Model:
        """The case's `Model`."""
        settings = self.definition.settings_on(self.platform)
        dispatcher = dispatch.Dispatcher(self._hook or hooks.standalone(dispatch, ()))
        platforms, stated = sorted(self.definition.known_platforms), self.definition.own
        check_settings(settings, dispatcher, platforms=platforms, stated=stated, stages=settings.stages)
        if (own := settings.platform.get(self.platform)) and (stated := own.replacements):
            check_settings(
                settings, dispatcher, platforms=[self.platform], stated=stated, stages=settings.stages
            )
        samples = self.samples  # They settle the model's dynamic dimensions.
        model = Model(
            self._interface,
            settings,
            dispatcher=dispatcher,
            name=self.name,
            platform=self.platform,
            base=self.definition.file("backend_folder") or self.definition.folder,
            calibration=samples.calibration,
            archive=self.definition.file("archive"),
            device=self.stated_device and files.expand(self.stated_device),
            host=self.options.host,
            templates=self.definition.file("templates"),
            workspace=self.workspace,
        )
        golden = self.golden.recorded
        if golden and all(golden.hashes.get(key) == digest for key, digest in model.identity.items()):
            model.frozen = golden.parameters
        return model

    @cached_property
    def archive(self) -> Archive:
        """The archive that the case names, or else ours as it would be exported now."""
        from regression.formats.mlf.reading import as_exported_now, read

        build = self.model.build
        named = build.artifacts.get("archive")
        return read(named) if named else as_exported_now(build.archive())

    @cached_property
    def golden(self) -> CaseGolden:
        wanted = self.settings.golden and self.options.goldens
        # Cases made in Python may share a folder.
        name = self.platform if self.definition.path else f"{self.name}-{self.platform}"
        path = goldens.path_for(self.definition.folder, name) if wanted else None
        if self.options.update:
            return self.workspace.once("golden", lambda: CaseGolden(path))
        return CaseGolden(path)

    def samples_in_golden(self, stage: str) -> Sequence[int]:
        golden = self.golden.recorded
        if golden and stage in golden.stages and golden.hashes.get("inputs") == self.hashes["inputs"]:
            return golden.stages[stage].sample_numbers
        return ()

    @cached_property
    def limits(self) -> CaseLimits:
        return CaseLimits(
            self.definition,
            self.platform,
            self.device,
            self.workspace,
            lambda: self.model.description.quantized,
        )

    @cached_property
    def hashes(self) -> dict[str, str]:
        hashes = {**self.model.identity, **self.samples.hashes}
        if self._interface.float_path:
            hashes["float_model"] = cache.digest(self._interface.float_files)
        return hashes

    @property
    def port_elements(self) -> int:
        """Of one sample's inputs and outputs."""
        return max(1, sum(math.prod(spec.shape) for spec in (*self.model.inputs, *self.model.outputs)))

    @property
    def has_float_model(self) -> bool:
        """False where `float` runs a quantised file."""
        return not self.model.description.quantized or self.model.float_path != self.model.path

    @property
    def stages(self) -> list[str]:
        """The selected ones, in order."""
        return [each for each in STAGES if each in self.settings.stages and each in self.options.stages]

    @property
    def timeout(self) -> float | None:
        seconds = self.settings.timeout or self.options.timeout
        return seconds and min(seconds, _LONGEST_TIMEOUT)

    def stated_samples(self, stage: str) -> SampleLimit | None:
        return self.options.samples.get(stage) or self.limits.samples.get(stage)

    def sample_limit(self, stage: str) -> int | None:
        """None where nothing is stated for `hardware`: that depends on whether the board is emulated."""
        limit = self.stated_samples(stage)
        if limit is None and stage == "hardware" and self.count > EMULATED_SAMPLES:
            return None
        return min(limit, self.count) if isinstance(limit, int) else self.count

    def record(self, stage: str, name: str, value: float) -> None:
        """Adds a figure of your own to a stage's metrics. Its limits are checked when the test ends."""
        if stage not in STAGES:
            raise SettingsError(f"There is no stage {stage!r}. {suggest(str(stage), STAGES)}")
        try:
            is_number = not isinstance(value, str) and math.isfinite(value)
        except TypeError:
            is_number = False
        if not is_number or not isinstance(name, str):
            raise SettingsError(f"Record a name and one finite number; found {name!r} and {value!r:.60}.")
        self.recorded.setdefault(stage, {})[name] = float(value)

    def run(self, stage: str, dump_level: int = 0) -> Result:
        """One stage on the first of `inputs`: as many as `[samples]` allows, or two on an emulated board."""
        limit = self.sample_limit(stage)
        result = self.model.run(stage, self.samples.take(range(limit or EMULATED_SAMPLES)), dump_level)
        return result if limit or result.emulated else self.model.run(stage, self.inputs, dump_level)
