"""The platforms `ethos-u55-MACS` and `ethos-u65-MACS`: Vela compiles, and `csim` executes what it made."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from regression import frontends
from regression.core import cache, versions
from regression.core.build import Build
from regression.core.errors import ModelError, SettingsError, StageSkippedError
from regression.core.feeding import Feeder
from regression.core.ir import Graph, Node, Tensor
from regression.core.result import Array, Batch, Result
from regression.frontends import FilePort
from regression.model import Model
from regression.model.contract import Backend, Runner
from regression.toolchains import foreign
from regression.toolchains.adapter import copies
from regression.toolchains.adapter.sdk import require_kind
from regression.toolchains.ethosu import vela
from regression.toolchains.ethosu.simulator.interpreter import EthosuInterpreter, placement

_TARGETS = ("u55-32", "u55-64", "u55-128", "u55-256", "u65-256", "u65-512")
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_STANDING = "It is written from Vela's sources, and has not been compared with silicon."


def _options(model: Model) -> vela.VelaOptions:
    return vela.VelaOptions.parse(vela.stated_settings(model), f"[chips.{model.platform}.options]")


def _build(model: Model) -> Build:
    options = _options(model)
    if not model.description.compiled:
        require_kind(model, "quantised tflite")
    if versions.of("ethos-u-vela") is None:
        raise StageSkippedError(f"Vela is not installed. Run: {vela.INSTALL}")
    compiled = vela.compiled_file(model, options)
    accelerator, cpu_tensors = placement(compiled.path)
    if accelerator != options.accelerator:
        raise SettingsError(
            f"{compiled.path.name} is compiled for {accelerator}, and the platform is {options.accelerator}. "
            "Make them agree."
        )
    tools = versions.installed("ethos-u-vela")
    if options.artifact:
        _require_same_ports(model, compiled.path)
        tools = {"compiled file": cache.digest(compiled.path)}
    graph = None if model.description.compiled else model.integer_graph()
    # Only a file that Vela compiles here can be compiled again to show its layers.
    is_compiled_here = not (options.artifact or model.description.compiled)
    return Build(
        toolchain="vela",
        graph=graph,
        cpu_nodes=_nodes_making(cpu_tensors, graph) if graph else cpu_tensors,
        artifacts={"compiled": compiled.path},
        dumps=("float", "fixed", "csim") if is_compiled_here else ("float", "fixed"),
        counters=compiled.counters | {"compiled_bytes": compiled.path.stat().st_size},
        versions=tools,
    )


def _nodes_making(tensors: list[str], graph: Graph) -> list[str]:
    """Conversions at the model's ends are left out, as on every platform."""
    ends = {*graph.inputs, *graph.outputs}

    def converts_an_end(node: Node) -> bool:
        return (
            node.op != "cpu" and node.file_op in _CONVERSIONS and bool(ends & {*node.inputs, *node.outputs})
        )

    return [node.name for node in graph.nodes if set(node.outputs) & {*tensors} and not converts_an_end(node)]


def _require_same_ports(model: Model, artifact: Path) -> None:
    def ports(described: frontends.Description) -> list[FilePort]:
        return [port._replace(name="") for port in (*described.inputs, *described.outputs)]

    if ports(frontends.describe(artifact)) != ports(model.description):
        raise ModelError(
            f"An artifact serves only the model that Vela made it from. {artifact} was not compiled from "
            f"{model.path.name}: the shapes, types or scales of their inputs and outputs differ."
        )


class _Simulation:
    """A compiled file, fed and read by the model's names. Any further outputs keep their own."""

    def __init__(self, model: Model, path: Path) -> None:
        self.interpreter = interpreter = EthosuInterpreter(path)
        self._streaming = model.streaming
        described = frontends.describe(path)
        theirs, count = foreign.port_formats(described.outputs), len(model.outputs)
        inputs = foreign.pair(foreign.port_formats(described.inputs), model.inputs, "input")
        outputs = foreign.pair(theirs[:count], model.outputs, "output") + theirs[count:]
        self._inputs = [Tensor(port.name, port.shape, port.dtype, port.quantization) for port in inputs]
        self._outputs = [Tensor(port.name, port.shape, port.dtype, port.quantization) for port in outputs]
        size = 1 if model.streaming else interpreter.batch
        self._feeder = Feeder(self._inputs, self._outputs, model.state, size)

    def run(self, batch: Batch) -> dict[str, Array]:
        return self._feeder.run(batch, self._step)

    def _step(self, part: Batch) -> dict[str, Array]:
        inputs = [part.inputs[tensor.name] for tensor in self._inputs]
        made = self.interpreter.run(inputs, resume=self._streaming and part.start > 0)
        pairs = zip(self._outputs, made, strict=True)
        return {tensor.name: values.reshape(part.count, *tensor.shape) for tensor, values in pairs}


@contextlib.contextmanager
def _open(stage: str, model: Model) -> Iterator[Runner]:
    if not vela.is_platform(model):
        raise SettingsError('The Ethos-U is chosen as a platform: write platforms = ["ethos-u55-128"].')
    build, options = model.build, _options(model)
    simulation = _Simulation(model, build.artifacts["compiled"])
    runtimes = simulation.interpreter.cpu_runtimes
    details = vela.compiled_file(model, options).details | {"simulator": _STANDING}
    if runtimes:
        details["cpu_kernels"] = " and ".join(runtimes)
    blame = "Vela or the NPU's own arithmetic"
    if options.artifact:
        blame = f"an artifact that was compiled from other weights, or else {blame}"

    @functools.cache
    def with_layers() -> _Simulation:
        """Vela keeps no layer whole, so a second build has them as outputs."""
        return _Simulation(model, vela.compile_model(model, options, layers_as_outputs=True).path)

    def run(batch: Batch) -> Result:
        tensors, noted = simulation.run(batch), dict(details)
        if batch.dump_level == 2 and "csim" in build.dumps and copies.inner_layers(model):
            layers, noted["layers"] = copies.layers_of_second_build(
                lambda: with_layers().run(batch), tensors, must_agree=True
            )
            tensors = layers | tensors
        return Result.of(
            tensors,
            backend="ethos-u simulator",
            details=noted,
            versions=versions.installed(*runtimes),
            blame=blame,
        )

    yield run


TOOLCHAIN = vela.VelaToolchain(_build, _TARGETS, ("tflite",), applies=("options",))
BACKEND = Backend(open=_open, stages=("csim",), settings=(), applies=())
