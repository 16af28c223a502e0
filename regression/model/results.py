"""What a hook or a backend gave, as the verdict needs it: in the model's shapes, as codes and as floats."""

from __future__ import annotations

import contextlib
import copy
import math

import numpy as np

from regression.core.errors import RegressionError
from regression.core.result import Array, Quantization, Result
from regression.formats.axes import matching_axis, squeezed
from regression.model.model import Model


def completed(model: Model, stage: str, result: Result, *, layer_floats: bool = True) -> Result:
    """A copy with both forms of each tensor, by the result's own scales or else the build's."""
    done = copy.copy(result)
    done.fixed = {name: np.asarray(codes) for name, codes in result.fixed.items()}
    # Floats that were derived earlier must not stand in for codes that a wrapper has since removed.
    done.floats = {
        name: np.asarray(values)
        for name, values in result.floats.items()
        if values is not result.derived.get(name)
    }
    done.quantization = {name: Quantization.of(scale) for name, scale in result.quantization.items()}
    _fit_shapes(model, stage, done)
    if stage != "float":
        _recover_codes(model, done)
    _add_scales(model, stage, done)
    for name, codes in done.fixed.items():
        if name not in done.quantization:
            done.floats[name] = codes
        elif not layer_floats and name not in model.outputs.names:
            done.floats.pop(name, None)
        elif codes.dtype.kind in "iuf" and done.quantization[name].fits(codes.shape[1:]):
            done.floats[name] = done.quantization[name].dequantize(codes)
    done.derived = {name: values for name, values in done.floats.items() if name in done.fixed}
    return done


def _recover_codes(model: Model, result: Result) -> None:
    """So that the rounding of a tool's floats is no difference. No build is started for the sake of it."""
    built = model.workspace.built
    scales = model.file_quantization | (built.quantization if built else {}) | result.quantization
    given_as_codes = [name for name in model.outputs.names if name in result.fixed]
    count = len(result.fixed)
    for name, values in result.floats.items():
        if name in scales and name not in result.fixed:
            codes = scales[name].codes_of(values)
            if codes is not None:
                result.fixed[name], result.quantization[name] = codes, scales[name]
            elif name in model.outputs.names and values.ndim and len(values) > 1:
                result.floats[name] = _on_codes(values, scales[name])
    if len(result.fixed) > count:  # The first tensor that differs is reported, so layers go before outputs.
        for name in given_as_codes:
            result.fixed[name] = result.fixed.pop(name)


def _on_codes(values: Array, scale: Quantization) -> Array:
    """Each sample as it would be in a batch of its own, so that no result depends on where batches end."""
    codes = [scale.codes_of(sample) for sample in values[:, None]]
    pairs = zip(values[:, None], codes, strict=True)
    return np.concatenate([sample if own is None else scale.dequantize(own) for sample, own in pairs])


def _add_scales(model: Model, stage: str, result: Result) -> None:
    """Only the file can give a scale to an output that it declares an integer, so that needs no build."""
    integers = {spec.name for spec in model.outputs if spec.dtype.kind != "f"}
    unscaled = result.fixed.keys() - result.quantization.keys()
    needs_build = stage != "float" and (model.workspace.built is not None or unscaled - integers)
    known = model.quantization if needs_build else model.file_quantization
    result.quantization |= {name: known[name] for name in result.fixed if name in unscaled and name in known}


def _layer_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    built = model.workspace.built
    with contextlib.suppress(RegressionError):  # A compiled model hides its layers.
        graph = built.graph if built and built.graph else model.source_graph
        return {name: tensor.shape for name, tensor in graph.tensors.items()}
    return {}


def _fit_shapes(model: Model, stage: str, result: Result) -> None:
    """Tools add axes of length 1 or flatten, which moves no value. Any other shape is left for the verdict.

    A name that the model lacks keeps the first shape that a stage gave it.
    """
    shapes = {spec.name: spec.shape for spec in model.outputs}
    if stage != "float" and (result.fixed | result.floats).keys() - shapes.keys():
        shapes = model.workspace.once("layer shapes", lambda: _layer_shapes(model) | shapes)
    for tensors in (result.fixed, result.floats):
        for name, values in tensors.items():
            found, wanted = values.shape[1:], shapes.setdefault(name, values.shape[1:])
            if found == wanted or not values.ndim or math.prod(found) != math.prod(wanted):
                continue
            own = result.quantization.get(name)
            if squeezed(found) == squeezed(wanted):
                if own and own.axis is not None and own.fits(found):
                    axis = matching_axis(found, own.axis, wanted)
                    result.quantization[name] = Quantization(own.scale, own.zero_point, axis, own.dtype)
            elif len(squeezed(found)) > 1 and len(squeezed(wanted)) > 1:
                continue
            tensors[name] = values.reshape(len(values), *wanted)
