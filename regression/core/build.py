"""What a toolchain made of a model. The rest of the package asks what a build offers, never whose it is."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from regression.core.errors import NotApplicableError
from regression.core.ir import Graph
from regression.core.result import STAGES, Array, Quantization, by_name

Parameters = Mapping[str, Quantization]


class KernelFaults(Protocol):
    """Faults that can be planted in a build's kernels, all in one archive and switched on one at a time."""

    CONTROL: str
    """The name of the extra input that chooses the fault."""

    @property
    def FAULTS(self) -> Mapping[str, Any]: ...
    def control(self, mutant: int | None, start: int, count: int, run: int, /) -> Array: ...
    def write_archive(self, graph: Graph, mutants: Sequence[Any], path: Path) -> None: ...


class Build:
    """A compiled model. Every offer is optional, and a check that needs a missing one is not applicable."""

    def __init__(
        self,
        *,
        quantization: Mapping[str, Any] | None = None,
        artifacts: Mapping[str, str | PathLike[str]] | None = None,
        toolchain: str = "foreign",
        parameters: Mapping[str, Any] | None = None,
        graph: Graph | None = None,
        dumps: Collection[str] = STAGES,
        counters: Mapping[str, float] | None = None,
        versions: Mapping[str, str] | None = None,
        rtol: float | None = None,
        approximate: bool = False,
        cpu_nodes: Sequence[str] | None = None,
        calibrated: bool = False,
        stays_float: bool = False,
        archive_follows_graph: bool = False,
        choices: Sequence[Mapping[str, Any]] = (),
        forces: Sequence[str] = (),
        ignores_calibration_method: bool = False,
    ) -> None:
        variables = [tensor for tensor in graph.tensors.values() if tensor.data is None] if graph else []
        self.quantization = {tensor.name: tensor.quantization for tensor in variables if tensor.quantization}
        """A scale and zero point by tensor, with which inputs are quantised and codes are compared."""
        self.quantization |= by_name("`quantization`", quantization, Quantization.of)
        self.artifacts = by_name("`artifacts`, which are paths,", artifacts, Path)
        """Files by name. Commands and firmware take "compiled", and `csim` and `hardware` run "archive"."""
        self.toolchain = toolchain
        """The name that reports and goldens record."""
        self.parameters: Parameters | None = None
        """What calibration found, by tensor. A golden freezes them, and gives them back as `model.frozen`."""
        if parameters is not None:
            self.parameters = by_name("`parameters`", parameters, Quantization.of)
        self.graph = graph
        """From `model.integer_graph(scales)`. The default `fixed` stage, causes and reproducers need it."""
        self.dumps = tuple(dumps)
        """The stages that can show their layers. The others are never asked for them."""
        self.counters = by_name("`counters`", counters, lambda number: number)
        """Numbers by name, such as a compiler's estimates. They appear on every integer stage."""
        self.versions = by_name("`versions`", versions, str)
        """Versions, commits and hashes by name, which results and goldens record."""
        self.rtol = rtol
        """For outputs computed in float32: the relative error between stages, in place of bit for bit."""
        self.approximate = approximate
        """Its `fixed` only imitates the chip's arithmetic, so the next stage is held to `float` too."""
        if cpu_nodes is None and graph:
            cpu_nodes = [node.name for node in graph.nodes if node.op == "cpu"]
        self.cpu_nodes = None if cpu_nodes is None else list(cpu_nodes)
        """The nodes that it leaves on the CPU, which by default are those of `graph`. None if unknown."""
        self.calibrated = calibrated
        """The toolchain quantised the model, even if it tells no scales."""
        self.stays_float = stays_float
        """It runs a float model as it is, so `float` is a close reference for its outputs and layers."""
        self.archive_follows_graph = archive_follows_graph
        """The archive has a module for each device segment of `graph`, and is not one opaque model."""
        self.choices = tuple(choices)
        """What `regression tune` tries first: tables of a `calibration_method` or keys of the chip."""
        self.forces = tuple(forces)
        """Which of "force_int16" and "force_float" keep a node on the device. Tuning uses the first."""
        self.ignores_calibration_method = ignores_calibration_method
        """A case that states that key is told so."""

    def lacks(self, what: str) -> NotApplicableError:
        return NotApplicableError(f"it needs {what}, which the build by {self.toolchain!r} does not offer")

    def archive(self, name: str = "default") -> Path:
        """A Model Library Format archive whose entry function is `tvmgen_<name>_run`."""
        if name != "default" or "archive" not in self.artifacts:
            raise self.lacks("an archive" if name == "default" else f"an archive of the module {name!r}")
        return self.artifacts["archive"]

    def faults(self) -> KernelFaults:
        """What `regression mutate` needs to plant faults in the build's own kernels."""
        raise self.lacks("kernels to plant faults in")
