"""A `torch.nn.Module` that was given in Python, as a `.pt2` file."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from regression.core import cache
from regression.core.errors import ModelError, SettingsError, suggest
from regression.core.result import Array
from regression.core.runtimes import pytorch_worker
from regression.frontends.description import Shapes


def saved(module: Any, samples: Any, shapes: Shapes) -> Path:
    """It is traced on the first of the stacked `samples`, or on zeros of these `shapes`."""
    if hasattr(module, "forward"):
        content = _traced(copy.deepcopy(module).cpu().eval(), samples, shapes)
    else:
        content = pytorch_worker.save(module, {})
    return cache.file_entry("model", f"{type(module).__name__}.pt2", content, lambda: content)


def _traced(module: Any, samples: Any, shapes: Shapes) -> bytes:
    stacks = _by_parameter(module, samples, shapes)
    # A sample has a batch axis of its own, or else the axis that counts the samples is the batch.
    with_own_batch = {name: values[0, ...] for name, values in stacks.items()}
    as_batch = {name: values[:1] for name, values in stacks.items()}
    examples = [with_own_batch, as_batch]
    if not all(values.shape[:1] == (1,) for values in with_own_batch.values()):
        examples.reverse()
    causes = []
    for example in examples:
        example |= {name: np.resize(stacks[name], shape) for name, shape in shapes.items()}
        try:
            return pytorch_worker.save(module, example)
        except Exception as error:
            shown = ", ".join(f"{name} {list(values.shape)}" for name, values in example.items())
            causes.append(f"{shown}: {str(error).strip().partition(chr(10))[0].rstrip('.')}")
    raise ModelError(
        f"torch.export cannot trace {type(module).__name__} on {causes[0]}. Give its inputs' `shapes`, or "
        "export it yourself and give the ExportedProgram."
    )


def _by_parameter(module: Any, samples: Any, shapes: Shapes) -> dict[str, Array]:
    """Stacked values for the first parameters of `forward`, in their order."""
    parameters = list(inspect.signature(module.forward).parameters)
    if samples is not None and not isinstance(samples, Mapping):
        samples = {parameters[0]: samples}
    given = {name: np.zeros((1, *shape), np.float32) for name, shape in shapes.items()}
    for name, values in (samples or {}).items():
        first = np.asarray(values[:1])
        given[name] = first.astype(np.float32) if first.dtype == np.float64 else first
    for name in given:
        if name not in parameters:
            raise SettingsError(
                f"`forward` of {type(module).__name__} has no parameter {name!r}. {suggest(name, parameters)}"
            )
    wanted = parameters[: len(given) or 1]
    if missing := [name for name in wanted if name not in given]:
        raise SettingsError(
            f"{type(module).__name__} is traced on an example of each input, and {missing[0]!r} has none. "
            f"Give arrays as samples, or shapes={{{missing[0]!r}: [1, ...]}}."
        )
    return {name: given[name] for name in wanted}
