"""One stage of an adapter: samples to its worker, and what comes back as a `Result` in the model's names."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regression.core.build import Build
from regression.core.errors import DeviceError, NotApplicableError
from regression.core.feeding import Feeder, joined, stacked
from regression.core.ir import Tensor
from regression.core.progress import progress
from regression.core.result import Array, Batch, Quantization, Result, Tensors, TensorSpec
from regression.formats.axes import matching_axis
from regression.model import Model
from regression.toolchains import foreign
from regression.toolchains.adapter import building, copies, pairing, workers
from regression.toolchains.adapter.building import Built
from regression.toolchains.adapter.pairing import Pair
from regression.toolchains.adapter.sdk import Sdk
from regression.toolchains.steps import folders

_PAIRING_SAMPLES = 4


class _Answer(NamedTuple):
    """Outputs go by the model's names, and layers by the tool's."""

    outputs: dict[str, Array]
    layers: dict[str, Array]
    counters: dict[str, float]
    layer_counters: dict[str, dict[str, float]]
    versions: dict[str, str]
    details: dict[str, str]


class Seat(NamedTuple):
    """Where a build runs. `request` has the `job` and its `cwd` as that worker sees them."""

    worker: workers.Worker
    seconds: float | None
    request: dict[str, Any]


Seating = Callable[[Built], contextlib.AbstractContextManager[Seat]]


@contextlib.contextmanager
def _seat_here(sdk: Sdk, stage: str, model: Model, built: Built) -> Iterator[Seat]:
    limits = sdk.limits.get(stage, sdk.limits["build"])
    worker, folder = workers.acquire(sdk), folders.work_folder(model, limits, stage)
    yield Seat(worker, foreign.seconds(limits.timeout), {"cwd": folder, "job": built.job(model, sdk)})
    folders.discard(folder, limits)


def infer(sdk: Sdk, build: Build, stage: str, model: Model, inputs: Tensors, dump_level: int) -> Result:
    built = building.built(model, sdk)
    if stage in built.about.functions:
        return run(sdk, built, stage, model, inputs, dump_level, model.quantization)
    if stage == "fixed" and build.graph is not None:
        return Result(fixed=model.execute(inputs, dump_level), backend="numpy")
    raise NotApplicableError(f"{sdk.name} has no {stage} stage")


def run(
    sdk: Sdk,
    built: Built,
    stage: str,
    model: Model,
    inputs: Tensors,
    dump_level: int,
    scales: dict[str, Quantization],
    seating: Seating | None = None,
) -> Result:
    """An input with one of these `scales` is given as codes, and an output with one is turned into codes."""
    seating = seating or functools.partial(_seat_here, sdk, stage, model)
    return _AdapterRun(sdk, built, stage, model, inputs, scales, seating).result(dump_level)


@dataclass(frozen=True)
class _AdapterRun:
    sdk: Sdk
    built: Built
    stage: str
    model: Model
    inputs: Tensors
    scales: dict[str, Quantization]
    seating: Seating

    def result(self, dump_level: int) -> Result:
        built, about = self.built, self.built.about
        answer = self._answer(dump_level if self.stage in about.LAYERS else 0)
        result = Result(floats={}, backend=self.sdk.name, counters=answer.counters, details=answer.details)
        result.versions, result.caveat = about.versions | answer.versions, about.CAVEAT
        for name, values in answer.outputs.items():
            _store(result, name, values, self.scales.get(name))
        counted = built.made.layer_counters | answer.layer_counters
        names = built.made.names | {their: our for our, their in built.outputs_among(counted).items()}
        if dump_level == 2 and about.LAYERS == "as outputs" and built.shapes("layers"):
            self._add_second_build(answer.outputs, result)
        elif answer.layers and dump_level:
            names |= self._add_layers(answer.layers, result)
        result.layer_counters = {names.get(name, name): counters for name, counters in counted.items()}
        return result

    def _answer(self, dump_level: int) -> _Answer:
        stage, count = self.stage, Batch(self.inputs).count
        outputs_among = functools.cache(self.built.outputs_among)
        layers: list[Tensors] = []

        def step(part: Batch) -> Tensors:
            end, outputs = part.start + part.count, []
            messages = [{"samples": part.inputs, "last": end == count}]
            if part.start == 0:
                job = request["job"] | {"dump_level": dump_level, "count": count}
                messages.insert(0, request | {"call": stage, "job": job})
            for index in range(part.start, end):
                answer = worker.exchange(stage, seconds, *messages, where=f", on sample {index},")
                messages = []
                tensors = answer["tensors"]
                sources = {} if isinstance(tensors, list) else outputs_among(tuple(tensors))
                found, others = self._split(tensors, sources)
                outputs.append(found)
                layers.append(others)
                advance(1)
            return stacked(outputs)

        with self.seating(self.built) as (worker, seconds, request):
            with worker.guarded(), progress(stage, count) as advance:
                outputs = joined(list(self._feeder().parts(Batch(self.inputs), step)))
                done = worker.exchange(stage, seconds, where=", after the last sample,")["done"]
            return _Answer(outputs, stacked(layers), **done)

    def _feeder(self) -> Feeder:
        def stored(spec: TensorSpec) -> Tensor:
            scale = self.scales.get(spec.name)
            dtype = scale.dtype if scale and spec.dtype.kind == "f" else spec.dtype
            return Tensor(spec.name, spec.shape, dtype, scale)

        return Feeder(map(stored, self.model.inputs), map(stored, self.model.outputs), self.model.state)

    def _split(self, tensors: Any, sources: dict[str, str]) -> tuple[Tensors, Tensors]:
        """One sample's outputs and layers. In a dict, the outputs are at the tool's names in `sources`."""
        tool, outputs = self.sdk.name, self.built.shapes("outputs")
        if isinstance(tensors, list):
            if len(tensors) != len(outputs):
                raise DeviceError(f"{tool} gave {len(tensors)} outputs, but the model has {len(outputs)}.")
            return dict(zip(outputs, tensors, strict=True)), {}
        if missing := [name for name in outputs if name not in sources]:
            raise DeviceError(
                f"{tool} gave no output {missing[0]!r}, but {list(tensors)[:8]}. Yield it under "
                "that name, or return the tool's name for it in `names`."
            )
        return {our: tensors.pop(their) for our, their in sources.items()}, tensors

    def _add_second_build(self, outputs: Tensors, result: Result) -> None:
        """The model's outputs stay those of the real build."""
        second = functools.partial(building.built, self.model, self.sdk, layers_as_outputs=True)
        layers, result.details["layers"] = copies.layers_of_second_build(
            lambda: replace(self, built=second())._answer(0).outputs,
            outputs,
            must_agree=self.model.build.graph is not None,
        )
        if layers:
            scales = self.model.quantization | second().port_scales
            for name, values in layers.items():
                _store(result, name, values, scales.get(name))
            self._order_and_count(result)

    def _add_layers(self, layers: dict[str, Array], result: Result) -> dict[str, str]:
        """Returns the model's name for each layer that has a pair."""
        built, is_float = self.built, self.stage == "float"
        # The first stage to show a layer decides its pair, so that a fault in a later stage cannot move it.
        decided: dict[str, Pair | None] = self.model.workspace.once(f"{self.sdk.name} pairs {is_float}", dict)
        if new := {name: values for name, values in layers.items() if name not in decided}:
            taken = {each.name for name in layers if (each := decided.get(name))}
            decided |= dict.fromkeys(new) | self._paired(new, taken)
        pairs = {name: each for name in layers if (each := decided[name])}
        own = {*built.shapes("inputs"), *built.shapes("layers"), *(pair.name for pair in pairs.values())}
        known = {} if is_float else self.model.quantization
        for name, values in layers.items():
            scale = None if is_float else built.scales.get(name)
            pair = pairs.get(name)
            if pair and values[0].size == math.prod(pair.shape):
                if scale:
                    scale = _in_model_axes(scale, values.shape[1:], pair)
                _store(result, pair.name, pair.applied(values), scale or known.get(pair.name))
            elif pair or name not in own:  # The tool's two stages can still be compared on it.
                _store(result, pair.name if pair else name, values, scale)
        self._order_and_count(result)
        return {name: pair.name for name, pair in pairs.items()}

    def _order_and_count(self, result: Result) -> None:
        """The first layer that differs is the one to report, so outputs come last."""
        layers, outputs = self.built.shapes("layers"), self.built.shapes("outputs")
        position = {name: index for index, name in enumerate(layers)}
        for tensors in (result.fixed, result.floats):
            for name in sorted(tensors, key=lambda each: (each in outputs, position.get(each, len(layers)))):
                tensors[name] = tensors.pop(name)
        if layers:
            result.layers_paired = len(layers.keys() & (result.fixed | result.floats)), len(layers)

    def _paired(self, layers: dict[str, Array], taken: set[str]) -> dict[str, Pair]:
        model, stage, shapes = self.model, self.stage, self.built.shapes("layers")
        exact = stage != "float" and model.build.graph is not None
        is_plain = all(name in shapes and each.shape[1:] == shapes[name] for name, each in layers.items())
        if is_plain and (exact or stage == "float"):
            return {name: Pair.plain(name, shapes[name]) for name in layers}
        few = {name: values[:_PAIRING_SAMPLES] for name, values in self.inputs.items()}
        if exact:
            ours = _real(model.execute(few, 2), model.quantization)
        elif stage == "float":  # There is nothing earlier to compare with, so names alone decide.
            ours = {name: np.zeros((Batch(few).count, *shape), np.float32) for name, shape in shapes.items()}
        else:
            ours = model.run("float", few, 2).floats
        ports = {*model.inputs.names, *model.outputs.names}
        return pairing.pair(
            _real({name: values[:_PAIRING_SAMPLES] for name, values in layers.items()}, self.built.scales),
            {name: values for name, values in ours.items() if name not in taken | ports},
            ends=[ours[name] for name in ports if name in ours],
            stated=self.built.made.names,
            order=list(shapes),
            is_exact=exact,
        )


def _real(tensors: Tensors, scales: dict[str, Quantization]) -> dict[str, Array]:
    return {
        name: scales[name].dequantize(values) if name in scales and values.dtype.kind != "f" else values
        for name, values in tensors.items()
    }


def _store(result: Result, name: str, values: Array, scale: Quantization | None) -> None:
    if scale and scale.fits(values.shape[1:]):
        result.quantization[name] = scale
    if values.dtype.kind == "f":
        result.floats[name] = values
    elif scale and np.array_equal(values.astype(scale.dtype), values):  # Tools widen their codes.
        result.fixed[name] = values.astype(scale.dtype)
    else:
        result.fixed[name] = values


def _in_model_axes(scale: Quantization, shape: tuple[int, ...], pair: Pair) -> Quantization | None:
    """The scale of a tool's layer of this `shape`. None if its channels cannot be followed."""
    if scale.axis is None:
        return scale
    axis = matching_axis(shape, scale.axis, pair.shape) if len(pair.axes) == 1 else None
    return None if axis is None else Quantization(scale.scale, scale.zero_point, axis, scale.dtype)
