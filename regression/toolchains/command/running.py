"""One stage: write each sample's files, run the command on them, and read what it wrote."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regression.core import cache, process, text
from regression.core.errors import DataError, SettingsError
from regression.core.feeding import stacked
from regression.core.progress import progress
from regression.core.result import Array, Batch, Result, Tensors
from regression.formats.layouts import TensorFormat
from regression.model import Model
from regression.toolchains import foreign
from regression.toolchains.command import tensors
from regression.toolchains.command.settings import CommandSettings
from regression.toolchains.steps import folders, jobs
from regression.toolchains.steps.settings import BuildStep


class CommandStage:
    """Carries state and counters from one batch to the next. `stored` holds the toolchain's own formats."""

    def __init__(
        self, stage: str, model: Model, settings: CommandSettings, stored: Mapping[str, TensorFormat]
    ) -> None:
        self._stage, self._model, self._settings, self._stored = stage, model, settings, stored
        self._template = _read_template(model, settings.template)
        self._files = tensors.plan(stage, model, settings, stored, with_layers=False)
        inputs, outputs = (
            [file.tensor for file in side] for side in (self._files.inputs, self._files.outputs)
        )
        self._feeder = foreign.feeder(inputs, outputs, model.state)
        self._written_at: dict[Path, int] = {}
        self._counts: dict[tuple[str, str | None], list[float]] = defaultdict(list)

    def run(self, batch: Batch, variables: text.Variables) -> Result:
        stage, model, settings = self._stage, self._model, self._settings
        if batch.start == 0:
            self._counts.clear()
        self._files = tensors.plan(stage, model, settings, self._stored, with_layers=batch.dump_level > 0)
        folder = folders.work_folder(model, settings, stage)
        given = {**variables, "stage": stage, "dump_level": batch.dump_level}
        values = self._feeder.run(batch, lambda part: self._step(part, folder, given))
        folders.discard(folder, settings)
        formats = [file.tensor for file in self._files.outputs + self._files.layers]
        scales = {tensor.name: tensor.quantization for tensor in formats if tensor.name in values}
        result = Result.of(values, backend="command", emulated=settings.emulated)
        result.quantization = {name: scale for name, scale in scales.items() if scale}
        for (name, layer), counts in self._counts.items():
            into = result.counters if layer is None else result.layer_counters.setdefault(layer, {})
            into[name] = statistics.fmean(counts)
        result.versions = model.workspace.once(f"{stage} versions", lambda: self._versions(variables))
        if folders.is_kept(settings):
            result.details["work_folder"] = str(folder)
        return result

    def _step(self, part: Batch, folder: Path, variables: dict[str, Any]) -> Tensors:
        prepared = (self._prepare(part, index, folder, variables) for index in range(part.count))
        # A board is one device, and a sample at a time is all that it can be assumed to take.
        width = self._settings.jobs or (1 if self._stage == "hardware" else process.spare_cores())
        read: dict[jobs.Job, dict[str, Array]] = {}
        with (
            contextlib.closing(jobs.run(prepared, width)) as ended,
            progress(self._stage, part.count) as advance,
        ):
            for job in ended:
                read[job] = self._read(job, part.dump_level)
                self._count(job)
                advance(1)
        ordered = sorted(read, key=lambda job: int(job.folder.name))
        for job in ordered:
            if missing := sorted(read[job].keys() ^ read[ordered[0]].keys()):
                raise job.failure(f"and the first sample did not both dump {missing[0]!r}.")
        return stacked(read[job] for job in ordered)

    def _prepare(self, part: Batch, index: int, parent: Path, variables: dict[str, Any]) -> jobs.Job:
        number = part.start + index
        folder = parent / f"{number:06}"
        inputs = [each.under(folder) for each in self._files.inputs]
        outputs = [each.under(folder) for each in self._files.outputs]
        for directory in {folder / each.path.parent for each in inputs + outputs + self._files.layers}:
            directory.mkdir(parents=True, exist_ok=True)
        # The file system's own clock, which on a shared disk is not this machine's.
        self._written_at[folder] = folder.stat().st_mtime_ns
        for each in inputs:
            each.path.write_bytes(each.tensor.encode(part.inputs[each.tensor.name][index], each.format))
        given = variables | {"sample": number, "folder": folder, "inputs": inputs, "outputs": outputs}
        given |= {"input": inputs[0], "output": outputs[0]}
        if self._template:
            file, source = self._template
            given["ini"] = ini = folder / file.name.removesuffix(".j2")
            ini.write_text(text.render(source, given, file=file), encoding="utf-8")
        arguments = text.render_command(self._settings.command, given, self._model.base)
        environment = text.render_environment(self._settings.env, given)
        label = f"The {self._stage} command, on sample {number},"
        return jobs.Job(label, arguments, folder, environment, self._settings.timeout)

    def _read(self, job: jobs.Job, dump_level: int) -> dict[str, Array]:
        dumped = [each for each in self._files.layers if (job.folder / each.path).exists()]
        if self._files.layers and not dumped and dump_level > 1:
            raise job.failure(f"dumped no layer: `layer_file` names, for one, {self._files.layers[0].path}.")
        if self._stored:
            for each in dumped:
                tensors.require_scale(each)
        return {each.tensor.name: self._read_file(job, each) for each in dumped + self._files.outputs}

    def _read_file(self, job: jobs.Job, file: tensors.TensorFile) -> Array:
        path, name = job.folder / file.path, file.tensor.name
        if not path.is_file():
            found = sorted(each.name for each in path.parent.glob("*"))[:12]
            raise job.failure(f"exited with status 0, but {file.path} ({name!r}) is missing among {found}.")
        if path.stat().st_mtime_ns < self._written_at[job.folder]:
            raise job.failure(f"exited with status 0, but {file.path} is stale: it is older than the inputs.")
        try:
            return file.tensor.decode(path.read_bytes(), file.format, trailing=self._settings.trailing)
        except (DataError, OSError) as error:
            raise job.failure(f"exited with status 0, but {file.path} cannot be used. {error}") from None

    def _count(self, job: jobs.Job) -> None:
        for name, pattern in self._settings.counters.items():
            matches = re.findall(pattern, job.log, re.MULTILINE)
            # With one group there is no layer. Of several numbers for one thing, the last counts.
            printed = dict((None, each) if isinstance(each, str) else each for each in matches)
            try:
                numbers = {layer: float(number) for layer, number in printed.items()}
            except ValueError:
                numbers = {}
            if not numbers:
                raise job.failure(f"printed no number for the counter {name!r} ({pattern}).")
            for layer, number in numbers.items():
                self._counts[name, layer].append(number)

    def _versions(self, variables: text.Variables) -> dict[str, str]:
        """The artifact's hash, and each of `versions`: a text, or the first line that a command prints."""
        artifact = variables.get("artifact")
        found = {f"{self._stage} artifact": cache.digest(Path(artifact))[:16]} if artifact else {}
        for name, given in self._settings.versions.items():
            if isinstance(given, str):
                found[name] = text.render(given, variables)
            else:
                log = self.run_alone(f"The version of {name!r}", given, variables, self._settings.env, 60)
                found[name] = log.strip().partition("\n")[0]
        return found

    def run_alone(
        self,
        label: str,
        command: Sequence[str],
        given: text.Variables,
        env: Mapping[str, str],
        seconds: float,
    ) -> str:
        """The log of a command that takes no sample."""
        arguments = text.render_command(command, given, self._model.base)
        folder = folders.work_folder(self._model, self._settings, "command")
        (job,) = jobs.run([jobs.Job(label, arguments, folder, text.render_environment(env, given), seconds)])
        folders.discard(folder, self._settings)
        return job.log


def _read_template(model: Model, name: str | None) -> tuple[Path, str] | None:
    if name is None:
        return None
    path = model.resolve(name)
    try:
        return path, path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"The template {path} cannot be read: {error}.") from None


def mentions(model: Model, settings: CommandSettings, name: str) -> bool:
    """Whether the command, its environment, its template or its build uses a template variable."""
    steps: list[CommandSettings | BuildStep] = [settings, settings.build] if settings.build else [settings]
    sources = [source for step in steps for source in (*step.command, *step.env.values())]
    template = _read_template(model, settings.template)
    return any(name in text.names_in(source) for source in (*sources, template[1] if template else ""))
