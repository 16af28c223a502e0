"""`use = "dump"`: tensors that a device wrote earlier stand as a stage's result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from regression.core import pairing
from regression.core.errors import DataError, ModelError, NotApplicableError
from regression.core.result import Array, Batch, Quantization, Result, Tensors, TensorSpec
from regression.core.validation import Table
from regression.formats import dumps
from regression.formats.axes import squeezed
from regression.formats.dumps.sets import Stored, fit
from regression.graph import Graph
from regression.model import Model
from regression.model.contract import Backend, Runner


class DumpSettings(Table):
    path: str
    """The file or folder of tensors that the device wrote."""
    names: dict[str, str] = {}
    """The dump's name for each of the model's tensors, where the two differ."""
    channels_last: bool = False
    """Whether the dump's tensors of rank 4 have their channels last."""
    task_bits: int = 16
    """The width of the operation index in PyPTO's task ids: 20 up to its r0.2.0."""
    emulated: bool | None = None
    """How reports label the stage. By default it is unknown."""


@contextlib.contextmanager
def _open(stage: str, model: Model) -> Iterator[Runner]:
    settings = DumpSettings.parse(model.settings(stage, expand=False), f"[backends.{stage}]")
    path = model.resolve(settings.path)
    stored = dumps.read(path, task_bits=settings.task_bits)
    specs = _specs(stage, model, stored, settings.names)
    pairing.require_known(settings.names, specs, stored)
    partners = pairing.pair(specs, stored, stated=settings.names)
    outputs = [spec.name for spec in model.outputs]
    if missing := [name for name in outputs if name not in partners]:
        raise DataError(
            f"{path} has no tensor for the output {missing[0]!r}, only {', '.join(list(stored)[:20])}. Pair "
            f"the names in [backends.{stage}.names]."
        )

    @functools.cache
    def recorded(name: str) -> Array:
        return _read(
            stored[partners[name]], f"{path}: {partners[name]!r}", specs[name], settings.channels_last
        )

    def run(batch: Batch) -> Result:
        names = [name for name in partners if batch.dump_level or name in outputs or name in batch.inputs]
        tensors = {name: recorded(name)[batch.start : batch.start + batch.count].copy() for name in names}
        count = min(len(tensors[name]) for name in outputs)
        _check_inputs(tensors, model, batch, count, f"{path}")
        kept = {name: each[:count] for name, each in tensors.items() if batch.dump_level or name in outputs}
        kept = {name: each for name, each in kept.items() if len(each) == count}
        codes = {name: each for name, each in kept.items() if each.dtype.kind != "f" and stage != "float"}
        return Result(
            fixed=codes,
            floats={name: each for name, each in kept.items() if name not in codes},
            quantization={name: own for name in codes if (own := stored[partners[name]].quantization)},
            backend="dump",
            emulated=settings.emulated,
            samples=count,
            details={"dump": str(path)},
        )

    yield run


def _specs(
    stage: str, model: Model, stored: Mapping[str, Stored], renamed: Mapping[str, str]
) -> dict[str, TensorSpec | None]:
    """Shape and type as the stage stores each tensor. None for a layer that only the dump knows."""
    scales: Mapping[str, Quantization] = {}
    if stage != "float":
        with contextlib.suppress(NotApplicableError):
            return dict(_variables(model.graph))
        scales = model.build.quantization
    specs = {spec.name: spec for spec in (*model.inputs, *model.outputs)}
    if len(stored) > len(model.outputs):
        with contextlib.suppress(ModelError, NotApplicableError):  # A compiled model hides its layers.
            specs = _variables(model.source_graph) | specs
    specs |= {name: specs[name]._replace(dtype=each.dtype) for name, each in scales.items() if name in specs}
    claimed = {*pairing.pair(specs, stored).values(), *renamed.values()}
    others = [name for name, each in stored.items() if each.form == "stacked" and name not in claimed]
    return {**specs, **{name: None for name in others if name not in specs}}


def _variables(graph: Graph) -> dict[str, TensorSpec]:
    return {name: each.spec for name, each in graph.tensors.items() if each.data is None}


def _read(stored: Stored, what: str, spec: TensorSpec | None, channels_last: bool) -> Array:
    if spec is None:
        return stored.load()
    order = (0, 2, 3, 1) if channels_last and len(spec.shape) == 4 else tuple(range(len(spec.shape)))
    shape = tuple(spec.shape[axis] for axis in order)
    values = fit(stored, what, shape, spec.dtype)
    if squeezed(values.shape[1:]) == squeezed(shape):
        values = values.reshape(len(values), *shape).transpose(0, *(np.argsort(order) + 1))
    return np.ascontiguousarray(values)


def _check_inputs(tensors: Tensors, model: Model, batch: Batch, count: int, where: str) -> None:
    """A dump that holds its inputs must hold the case's, or the device would get the blame."""
    inputs = batch.inputs
    for name in inputs.keys() & tensors.keys():
        given, dumped = inputs[name][:count], tensors[name][:count]
        if dumped.dtype.kind != "f" and given.dtype.kind == "f":
            given = model.quantize_inputs(inputs)[name][:count]
        if (given.dtype.kind == "f") != (dumped.dtype.kind == "f"):
            continue
        # Real values may have been rounded to a step, or printed with few digits.
        parameters = model.build.quantization.get(name) if dumped.dtype.kind == "f" else None
        if parameters:
            given, dumped = parameters.quantize(given), parameters.quantize(dumped)
        for sample, (wanted, found) in enumerate(zip(given, dumped, strict=False), batch.start):
            if wanted.shape != found.shape or not np.allclose(wanted, found, rtol=1e-6, atol=1e-6):
                raise DataError(
                    f"{where} was taken on other inputs: its {name!r} differs from the case's sample "
                    f"{sample}. Run the device on the case's samples, in order."
                )


BACKEND = Backend(open=_open, recording=True, settings=DumpSettings, applies=())
