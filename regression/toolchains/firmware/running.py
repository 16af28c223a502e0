"""Samples on their way through a user's runtime."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from regression.core.feeding import Feeder
from regression.core.ir import Tensor
from regression.core.result import Array, Batch, Result, TensorSpec
from regression.graph.ops.host import is_stateful
from regression.model import Model, archives
from regression.model.contract import Runner
from regression.targets.boards import starting
from regression.targets.boards.session import AgentReply, AgentSession, ReportedLayer, Workload
from regression.toolchains.firmware import building, layers
from regression.toolchains.firmware.layers import OperatorOutput
from regression.toolchains.firmware.settings import RuntimeTarget

_AGENT_COUNTERS = re.compile(r"(instructions|cycles)_per_sample|(flash|ram|stack|heap)_bytes|retries")


@contextlib.contextmanager
def opened(target: RuntimeTarget, model: Model) -> Iterator[Runner]:
    image, given = building.firmware(target, model)
    operators = model.workspace.once(f"positions in {given}", lambda: layers.by_position(model, given))
    inputs, outputs = _exchanged(model, target.settings.io)
    workload = Workload(
        [spec.nbytes for spec in inputs],
        [spec.nbytes for spec in outputs],
        [(name, max((form.nbytes for form in forms), default=0)) for name, forms in operators],
    )
    content = given.read_bytes() if given else b""
    with starting.started(target.chip, image, content, sequence=model.streaming) as session:
        session.set_up(workload, content)
        yield _RuntimeOnBoard(model, session, inputs, outputs, operators).run


def _exchanged(model: Model, io: str | None) -> tuple[Sequence[TensorSpec], Sequence[TensorSpec]]:
    """The inputs and outputs in the runtime's types. By default a quantised file's are as it declares."""

    def as_float(spec: TensorSpec) -> TensorSpec:
        return spec._replace(dtype=np.dtype(np.float32)) if spec.name in model.file_quantization else spec

    if io == "floats":
        return list(map(as_float, model.inputs)), list(map(as_float, model.outputs))
    if io is None and model.description.quantized:
        return model.inputs, model.outputs
    return archives.stored_specs(model)


class _RuntimeOnBoard:
    def __init__(
        self,
        model: Model,
        session: AgentSession,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        operators: Sequence[OperatorOutput],
    ) -> None:
        self._model, self._session = model, session
        self._inputs, self._outputs, self._operators = inputs, outputs, operators
        scales = model.quantization
        self._feeder = Feeder(
            [Tensor(*spec, scales.get(spec.name)) for spec in inputs],
            [Tensor(*spec, scales.get(spec.name)) for spec in outputs],
            model.state,
            size=1,
        )
        self._samples = 0
        self._counters: dict[str, int] = {}

    def run(self, batch: Batch) -> Result:
        model, session, graph = self._model, self._session, self._model.build.graph
        tensors, scales = self._feeder.run(batch, self._run_sample), model.quantization
        # An integer graph stores a tensor that has no scale as it is, even if it holds real values.
        floats = {
            name: values
            for name, values in tensors.items()
            if values.dtype.kind == "f" and (graph is None or name in scales)
        }
        fixed = {name: values for name, values in tensors.items() if name not in floats}
        result = session.result(self._samples, fixed, floats)
        result.counters["heap_bytes"] = session.heap_bytes
        result.counters |= self._counters
        result.details["reset"] = "regression_runtime_reset" if session.can_reset else "none"
        has_state = graph is not None and any(map(is_stateful, graph.nodes))
        if has_state and not (session.can_reset or model.streaming):
            result.blame = (
                "perhaps the glue: the model has state, and `regression_runtime_reset` is not defined"
            )
        return result

    def _run_sample(self, sample: Batch) -> dict[str, Array]:
        sequence = self._model.streaming
        reply = self._session.run(
            b"".join(sample.inputs[spec.name].tobytes() for spec in self._inputs),
            trace=sample.dump_level == 2,
            reset=not sequence or sample.start == 0,
            repeatable=not sequence,
        )
        self._samples += 1
        self._count(reply)
        self._keep_greatest(reply.counters)
        tensors = {}
        for layer in reply.layers:
            name, forms = self._operators[layer.position]
            if layer.data and forms:
                tensors[name] = _decoded(layer.data, self._form_of(layer))
        start = 0
        for spec in self._outputs:
            tensors[spec.name] = _decoded(reply.outputs[start : start + spec.nbytes], spec)
            start += spec.nbytes
        return tensors

    def _keep_greatest(self, counters: dict[str, int]) -> None:
        for name, value in counters.items():
            if _AGENT_COUNTERS.fullmatch(name) or not re.fullmatch(r"\w+", name, re.ASCII):
                raise self._session.failure(
                    f"called regression_counter with the name {name!r}",
                    advice=" Use letters, digits and underscores, and no name of a built-in counter.",
                )
            self._counters[name] = max(value, self._counters.get(name, 0))

    def _count(self, reply: AgentReply) -> None:
        """An operator whose output no stage shows counts with the next one, into which it is fused."""
        ticks, shown = 0, None
        for layer in reply.layers:
            ticks += layer.ticks
            if self._operators[layer.position].forms:
                shown = self._operators[layer.position].name
                self._session.layer_ticks[shown] += ticks
                ticks = 0
        if shown:
            self._session.layer_ticks[shown] += ticks + reply.last_ticks

    def _form_of(self, layer: ReportedLayer) -> TensorSpec:
        name, forms = self._operators[layer.position]
        for form in forms:
            if form.nbytes == len(layer.data):
                return form
        raise self._session.failure(
            f"called regression_layer for position {layer.position} with {len(layer.data):,} bytes, and its "
            f"output {name!r}, {forms[0].dtype} {list(forms[0].shape)}, has {forms[0].nbytes:,}",
            advice=" Give the operator's position in the model file, counted from 0.",
        )


def _decoded(data: bytes, spec: TensorSpec) -> Array:
    return np.frombuffer(data, spec.dtype).reshape(1, *spec.shape)
