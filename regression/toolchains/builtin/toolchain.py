"""The built-in toolchain in three cached steps: calibrate, lower to integers, generate the archive.

Each step is keyed on the result of the one before, so frozen and fresh parameters that agree share the rest.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
from pathlib import Path

from regression.core import cache, templating, versions
from regression.core.build import Build, KernelFaults, Parameters
from regression.core.errors import BuildError, SettingsError, StageSkippedError
from regression.core.ir import Graph
from regression.core.progress import progress
from regression.core.result import Quantization
from regression.graph.segments import segments
from regression.model import Model
from regression.model.contract import Toolchain
from regression.samples import SampleSet

_CHOICES = [
    {"weight_rounding": "balanced"},
    *({"calibration_method": method} for method in ("minmax", "mse", "percentile")),
]


def require_tvm() -> None:
    if importlib.util.find_spec("tvm") is None:
        raise BuildError(
            "Generating C needs TVM, which is not installed. Run: pip install 'apache-tvm==0.27.*'"
        )


def _to_json(parameters: Parameters) -> dict[str, object]:
    return {name: each.to_json() for name, each in parameters.items()}


def _calibrate(model: Model, method: str) -> Parameters:
    from regression.graph.lowering import needs_calibration
    from regression.toolchains.builtin.calibration import calibrate

    if not needs_calibration(model.source_graph):
        return {}
    if not model.calibration:
        raise SettingsError(
            f"{model.path.name} has float tensors to quantise, which needs samples. Pass `calibration=`."
        )
    return calibrate(
        model.source_graph,
        model.calibration,
        model.number_format,
        method,
        model.state,
        streaming=model.streaming,
    )


def _calibrated(model: Model, method: str) -> Parameters:
    """They do not depend on `force_int16`, so every choice of wide nodes shares one calibration."""

    def make(folder: Path) -> None:
        with progress("calibrating"):
            parameters = _calibrate(model, method)
        (folder / "parameters.json").write_text(json.dumps(_to_json(parameters)), encoding="utf-8")

    samples = SampleSet.of(model.calibration).fingerprint
    key = cache.digest(
        model.source_digest, model.identity["platform"], samples, method, versions.environment()
    )
    stored = json.loads((cache.entry("calibration", key, make) / "parameters.json").read_bytes())
    return {name: Quantization.of(each) for name, each in stored.items()}


def _parameters(model: Model) -> Parameters:
    chosen = _calibrated(model, model.calibration_method)
    if not model.force_int16:
        return chosen
    from regression.graph import widening

    graph = widening.marked(model.source_graph, model.force_int16)
    return widening.parameters(graph, model.number_format, model.state, chosen, _calibrated(model, "minmax"))


class _BuiltInBuild(Build):
    graph: Graph

    def __init__(self, model: Model) -> None:
        parameters = _parameters(model) if model.frozen is None else model.frozen
        graph = model.integer_graph(parameters)
        super().__init__(
            toolchain="builtin",
            parameters=parameters,
            graph=graph,
            archive_follows_graph=True,
            choices=_CHOICES if parameters else (),
            forces=["force_int16"] if parameters else (),
        )
        self._key = cache.digest(model.identity["model"], model.identity["platform"], _to_json(parameters))
        # The model itself would make a cycle, which keeps its work folder until the next garbage collection.
        self._model = model.derived(calibration={})

    def archive(self, name: str = "default") -> Path:
        if not segments(self.graph):
            raise StageSkippedError("every node is a CPU node, so there is no code for the device")
        require_tvm()
        self.versions |= versions.installed("apache-tvm")
        kernels = self._model.kernels

        def make(folder: Path) -> None:
            with progress(f"generating C for {len(self.graph.nodes):,} nodes"):
                from regression.toolchains.builtin.codegen import emit, integer

                emit.write_archive(integer.plans(self.graph, name, kernels), folder / "model.tar")

        key = cache.digest(
            self._key,
            name,
            {node: dataclasses.asdict(code) for node, code in kernels.items()},
            versions.installed("apache-tvm"),
            [templating.BUILT_IN / folder for folder in ("codegen", "mlf", "program")],
        )
        return cache.entry("archive", key, make) / "model.tar"

    def faults(self) -> KernelFaults:
        require_tvm()
        from regression.toolchains.builtin.codegen import faults

        return faults


TOOLCHAIN = Toolchain(
    _BuiltInBuild, applies=("force_float", "force_int16", "calibration_method", "kernels"), optional=True
)
