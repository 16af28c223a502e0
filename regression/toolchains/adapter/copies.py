"""The copy of the model that a tool is given: one file with static shapes, and perhaps layers as outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from regression import frontends
from regression.core.errors import RegressionError
from regression.core.result import Array, Tensors, TensorSpec
from regression.model import Model

# Name, shape, dtype, and for TFLite the tensor's index in the file.
Row = tuple[str, list[int], str, int | None]


def write(model: Model, source: Path, folder: Path, *, layers_as_outputs: bool) -> dict[str, Any]:
    """Write the copy, and return its name and its tensors as a job lists them."""
    described = frontends.describe(source)
    path = folder / f"model.{described.format}"
    layers = inner_layers(model)
    outputs = [*model.outputs, *(layers if layers_as_outputs else ())]
    indices = frontends.write_static(source, path, model.inputs, outputs)

    def rows(specs: Iterable[TensorSpec]) -> list[Row]:
        return [(each.name, list(each.shape), each.dtype.name, indices.get(each.name)) for each in specs]

    tensors = {"inputs": rows(model.inputs), "outputs": rows(outputs), "layers": rows(layers)}
    return {"model": path.name, "restart": described.has_variables, **tensors}


def inner_layers(model: Model) -> list[TensorSpec]:
    """What the nodes write after fusion, apart from the model's outputs."""
    with contextlib.suppress(RegressionError):  # A tool may take a model that we cannot take apart.
        graph = model.source_graph
        made = (graph.tensors[name] for node in graph.nodes for name in node.outputs)
        return [each.spec for each in made if not each.internal and each.name not in model.outputs.names]
    return []


def layers_of_second_build(
    run: Callable[[], Tensors], outputs: Tensors, *, must_agree: bool
) -> tuple[dict[str, Array], str]:
    """For a tool that shows layers only as outputs: those that `run` gives, and a note for the report.

    `outputs` are those of the real build. A second build that fails costs only the layers.
    """
    try:
        tensors = run()
    except RegressionError as error:
        return {}, f"None, since a build with them as outputs fails: {str(error).splitlines()[0]}"
    agrees = all(np.array_equal(values, tensors[name], equal_nan=True) for name, values in outputs.items())
    if must_agree and not agrees:
        return {}, "None, since a build with them as outputs computes other results."
    layers = {name: values for name, values in tensors.items() if name not in outputs}
    return layers, "From a second build, which has them as outputs."
