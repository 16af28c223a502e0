"""The object that hooks receive and `regression.load` returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol

from regression import frontends
from regression.core import cache, files
from regression.core.build import Build, Parameters
from regression.core.errors import SettingsError, suggest
from regression.core.ir import Graph
from regression.core.result import STAGES, Array, Quantization, Result, Tensors
from regression.graph import store
from regression.model import kernels
from regression.model.interface import Interface, Specs
from regression.model.options import Chip, ChipTable, ModelOptions, backend_keys
from regression.model.workspace import Workspace
from regression.samples import SampleSet
from regression.targets import boards


class OpenStage(Protocol):
    @property
    def is_with_hooks(self) -> bool:
        """Whether a plugin's hook took the last batch, or raised, without leaving it to the backend."""

    def run(
        self,
        inputs: Any,
        dump_level: int = 0,
        start: int = 0,
        *,
        layer_floats: bool = True,
        backend_level: int = 0,
    ) -> Result:
        """The next batch, whose first sample has the number `start`. At 0, state and counters start afresh.

        A backend runs at `backend_level` or above, and that one run serves the hooks' calls at level 0 and at
        its own level, if they come in turn with the very same `inputs`.
        Without `layer_floats`, layers that have codes get no floats, which are most of a dump's cost.
        """


class Dispatching(Protocol):
    """What a model needs of the hooks and the registry, whose entries are themselves given the model."""

    @property
    def has_infer_plugins(self) -> bool: ...
    def chip(self, platform: str, tables: Mapping[str, ChipTable]) -> Chip: ...
    def build(self, model: Model) -> Build: ...
    def toolchain_build(self, model: Model) -> Build: ...
    def takes_batches(self, model: Model, stage: str) -> bool: ...
    def open(self, model: Model, stage: str) -> AbstractContextManager[OpenStage]: ...
    def note_read(self, what: Literal["device", "host"], value: str | None) -> None: ...


class Model:
    """One model file on one platform."""

    def __init__(
        self,
        interface: Interface,
        options: ModelOptions,
        *,
        dispatcher: Dispatching,
        name: str,
        platform: str,
        base: Path,
        calibration: Callable[[], Tensors],
        archive: Path | None = None,
        device: str | None = None,
        host: str | None = None,
        templates: Path | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        if templates is not None and not templates.is_dir():
            raise SettingsError(f"`templates` names {templates}, which is no folder. Correct the path.")
        self.interface, self.dispatcher = interface, dispatcher
        self.name = name
        """The case's name."""
        self.base = base
        """The folder that paths in settings count from."""
        self.templates = templates
        """The folder of template overrides, if there is one."""
        self.path = interface.path
        """The model file."""
        self.float_path = interface.float_path or interface.path
        """The float model, or else the model."""
        self.platform = platform
        """The platform's name."""
        self.chip = dispatcher.chip(platform, options.chips)
        """The platform's `toolchain`, `target`, `options`, `python` and adapter `file`."""
        self.number_format = self.chip.number_format
        """The widths and rounding of the reference on this platform."""
        self.calibration_method = options.calibration_method
        """The case key of that name."""
        self.force_float = options.force_float
        """The case key of that name."""
        self.force_int16 = options.force_int16
        """The case key of that name."""
        self.states_calibration_method = options.states("calibration_method")
        """Whether the case chose the method. If it did not, a tool may keep its own default."""
        self.state = options.state or {}
        """For each input that is fed back, the output that feeds it."""
        self.streaming = options.state is not None
        """Whether the samples are a sequence."""
        self.workspace = workspace or Workspace()
        """What all tests of the case and platform share: `once(key, make)`, `cleanup` and `keep()`."""
        self.frozen: Parameters | None = None
        """The build's `parameters` as the golden holds them, or None."""
        self._options, self._calibration, self._foreign_archive = options, calibration, archive
        self._device, self._host = device, host

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, platform={self.platform!r})"

    @property
    def stated_device(self) -> str | None:
        """The URL that the user named, or None. A `hardware` hook must read this or `device`."""
        self.dispatcher.note_read("device", self._device)
        return self._device

    @property
    def device(self) -> str:
        """The board's URL."""
        url = self._device or boards.DEFAULT
        self.dispatcher.note_read("device", url)
        return url

    @device.setter
    def device(self, url: str) -> None:
        self._device = url

    @property
    def host(self) -> str | None:
        """The machine that the board is attached to, if it is not this one."""
        self.dispatcher.note_read("host", self._host)
        return self._host

    @host.setter
    def host(self, name: str | None) -> None:
        self._host = name

    @property
    def description(self) -> frontends.Description:
        """The file's `format`, `inputs`, `outputs`, data `files`, `quantized` and `compiled`."""
        return self.interface.description

    @property
    def inputs(self) -> Specs:
        """The `(name, shape, dtype)` of each input, by position or by name."""
        return self.interface.inputs

    @property
    def outputs(self) -> Specs:
        """The `(name, shape, dtype)` of each output, by position or by name."""
        return self.interface.outputs

    @cached_property
    def calibration(self) -> Tensors:
        """The calibration samples, stacked by input name."""
        return self._calibration()

    @property
    def workdir(self) -> Path:
        """A folder for a backend's files. It is removed at the end, unless the case failed."""
        return self.workspace.folder

    def resolve(self, text: str) -> Path:
        """A path from a setting: relative to the case file, with its variables replaced."""
        return files.resolve(text, self.base)

    def backend(self, stage: str) -> str:
        """The stage's `use`, or else the platform's backend for it."""
        return str(self._table(stage).get("use", self.chip.backends[stage]))

    def settings(self, stage: str, *, expand: bool = True) -> dict[str, Any]:
        """The stage's `[backends.STAGE]` table without `use` and `versions`, with `${VARIABLES}` replaced."""
        table = backend_keys(self._table(stage))
        return dict(files.expand_all(table) if expand else copy.deepcopy(table))

    def stated_versions(self, stage: str) -> dict[str, Any]:
        """The stage's `versions`, as the case wrote them."""
        return dict(self._table(stage).get("versions", {}))

    def _table(self, stage: str) -> Mapping[str, Any]:
        if stage not in STAGES:
            raise SettingsError(f"There is no stage {stage!r}. {suggest(str(stage), STAGES)}")
        return self._options.backends.get(stage, {})

    @cached_property
    def source_digest(self) -> str:
        """A digest of all that decides `source_graph` and the values that pass through it."""
        paths = [self.path, *self.interface.declared.files]
        return cache.digest(paths, self.interface.shapes, sorted(self.force_float), self._options.state)

    @cached_property
    def identity(self) -> dict[str, str]:
        """Digests of all that decides the quantisation parameters, apart from the tools."""
        source = self.source_digest
        return {
            "model": cache.digest(source, sorted(self.force_int16)) if self.force_int16 else source,
            "calibration": cache.digest(SampleSet.of(self.calibration).fingerprint, self.calibration_method),
            "platform": cache.digest(self.chip.to_json()),
        }

    @property
    def has_infer_plugins(self) -> bool:
        return self.dispatcher.has_infer_plugins

    @property
    def build(self) -> Build:
        """The `Build`, made when it is first read."""
        return self.workspace.build(lambda: self.dispatcher.build(_AsTheToolchainBuildsIt(self)))

    def default_build(self) -> Build:
        """The build that the model has where no hook and no backend gives another."""
        if self._foreign_archive is None:
            return self.workspace.once("default build", lambda: self.dispatcher.toolchain_build(self))
        from regression.formats.mlf.view import Contents

        return Build(
            quantization={**self.file_quantization, **Contents.read(self._foreign_archive).quantization},
            artifacts={"archive": self._foreign_archive},
            toolchain=f"archive {self._foreign_archive.name}",
        )

    @property
    def file_quantization(self) -> dict[str, Quantization]:
        """The scales that an already quantised file gives its inputs and outputs."""
        ports = (*self.description.inputs, *self.description.outputs)
        return {port.name: port.quantization for port in ports if port.quantization}

    @property
    def quantization(self) -> dict[str, Quantization]:
        """The build's scales, over those of the file."""
        return self.file_quantization | self.build.quantization

    @cached_property
    def source_graph(self) -> Graph:
        """The file's nodes after fusion, with their `name`, `op`, `inputs` and `outputs`."""
        return frontends.read_graph(self.path, self.interface.shapes, self.force_float)

    @property
    def graph(self) -> Graph:
        """The build's integer graph."""
        if self.build.graph is None:
            raise self.build.lacks("an integer graph")
        return self.build.graph

    def integer_graph(self, scales: Mapping[str, Any] | None = None) -> Graph:
        """The model in the reference's arithmetic. `scales` are for tensors that the file leaves float."""
        parameters = {name: Quantization.of(each) for name, each in (scales or {}).items()}

        def lower() -> Graph:
            from regression.graph import lowering, widening

            source = widening.marked(self.source_graph, self.force_int16)
            return lowering.lower(source, self.number_format, parameters)

        if self.workspace.is_trial:
            return lower()
        stated = {name: each.to_json() for name, each in parameters.items()}
        key = cache.digest(self.identity["model"], self.number_format.to_json(), stated)
        return store.cached("graph", key, lower)

    @property
    def kernels(self) -> dict[str, kernels.UserCode]:
        """The C code that the case key of that name gives."""
        return kernels.load(self._options.kernels, self.resolve)

    def derived(self, path: Path | None = None, calibration: Tensors | None = None) -> Model:
        """This or another file on the same platform, backends and device, to be built with nothing frozen."""
        interface, options = self.interface, self._options
        if path is not None:
            interface = Interface(path, None, {}, {}, takes_programs=lambda: self.description.format == "pt2")
            # `state = {}` names no tensor, so it holds for any file.
            state = None if options.state else options.state
            options = options.changed(shapes={}, state=state, force_float=[], force_int16=[], kernels={})
        return Model(
            interface,
            options,
            dispatcher=self.dispatcher,
            name=self.name,
            platform=self.platform,
            base=self.base,
            calibration=self._calibration if calibration is None else lambda: calibration,
            archive=self._foreign_archive if path is None else None,
            device=self._device,
            host=self._host,
            templates=self.templates,
        )

    def export_mlf(self, path: str | PathLike[str], name: str = "default") -> Path:
        """Write the Model Library Format archive, with `tvmgen_<name>_run` as its entry function."""
        from regression.formats.mlf.view import restamp

        restamp(self.build.archive(name), Path(path))
        return Path(path)

    def quantize_inputs(self, inputs: Any) -> dict[str, Array]:
        """Samples as the build takes them. Integers stay as they are, and so does an input with no scale."""
        parameters = self.quantization
        prepared = self.interface.prepare(inputs)
        for name, values in prepared.items():
            if name in parameters and values.dtype.kind == "f":
                prepared[name] = parameters[name].quantize(values)
        return prepared

    def execute(self, inputs: Any, dump_level: int = 0) -> dict[str, Array]:
        """The build's integer graph in NumPy, as codes."""
        from regression.graph.ops.execute import execute

        graph, codes = self.graph, self.quantize_inputs(inputs)
        return execute(graph, codes, None, dump_level, self.state, streaming=self.streaming)

    def run(self, stage: str, inputs: Any, dump_level: int = 0) -> Result:
        """One stage on these samples. `dump_level`: 0 outputs, 1 also CPU nodes, 2 every tensor."""
        with self.open(stage) as opened:
            return opened.run(inputs, dump_level)

    def open(self, stage: str) -> AbstractContextManager[OpenStage]:
        """A stage whose `run(inputs, dump_level, start)` takes batch after batch without restarting."""
        return self.dispatcher.open(self, stage)

    def takes_batches(self, stage: str) -> bool:
        """False where the stage needs all samples in one call, as a hook needs a sequence."""
        return self.dispatcher.takes_batches(self, stage)


class _AsTheToolchainBuildsIt(Model):
    """What a build hook is given, so that it can start from the platform's own build."""

    def __init__(self, model: Model) -> None:
        self.__dict__ = model.__dict__  # All else is shared, and so is whatever either works out later.

    @property
    def build(self) -> Build:
        return self.default_build()
