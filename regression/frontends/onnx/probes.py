"""Made-up inputs, on which a model shows its shapes and a rewrite is checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import helper

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.core.worker import HangError
from regression.frontends.description import Shapes
from regression.frontends.onnx.file import ModelFile

Probe = dict[str, Array]


def run_probes(file: ModelFile, shapes: Shapes, run: Callable[[Probe], Mapping[str, Array]]) -> list[Probe]:
    """Inputs and results of two runs: on values of both signs, and on positive ones, as Log needs.

    Whole numbers are often indices, lengths or modes that only some values suit, so several are tried.
    """
    types = {
        name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        for name, each in file.inputs.items()
    }
    random = np.random.default_rng(0)
    choices = _choices(file, shapes) if any(_is_setting(dtype) for dtype in types.values()) else [None]
    results: list[Probe] = []
    errors: list[ModelError] = []
    for whole in choices:
        for positive in (False, True):
            probe = {name: _values(random, shapes[name], types[name], positive, whole) for name in types}
            try:
                results.append(probe | dict(run(probe)))
            except HangError:
                raise
            except ModelError as error:
                errors.append(error)
        if results:
            return results
    raise errors[0]


def _is_setting(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize > 2


def _choices(file: ModelFile, shapes: Shapes) -> list[int | None]:
    """What the model compares an input with, then 0 or 1 at random (None), then likely lengths and rates."""
    compared = [
        int(value.item())
        for op in file.ops
        if op.type == "Equal" and not file.inputs.keys().isdisjoint(op.inputs)
        for value in map(file.stored, op.inputs)
        if value is not None and value.size == 1 and value.dtype.kind == "i" and value.item() > 1
    ]
    lengths = sorted({size for shape in shapes.values() for size in shape}, reverse=True)
    return list(dict.fromkeys([*compared, None, 1, 0, *lengths[:4], 16000]))


def _values(
    random: np.random.Generator, shape: Any, dtype: np.dtype[Any], positive: bool, whole: int | None
) -> Array:
    if dtype.kind == "f":
        values = random.uniform(0.05, 1, shape) if positive else random.normal(size=shape)
    elif dtype.kind != "b" and not _is_setting(dtype):
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    elif dtype.kind == "b" or whole is None:
        values = np.ones(shape) if positive else random.integers(0, 2, shape) * (np.prod(shape) > 1)
    else:
        values = np.full(shape, whole)
    return np.asarray(values).astype(dtype)
