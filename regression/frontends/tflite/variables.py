"""A file's resource variables, which `READ_VARIABLE` and `ASSIGN_VARIABLE` reach through a handle."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.core.runtimes.tflite import open_tflite
from regression.frontends.tflite.file import TfliteFile, integers

ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")
DECLARATIONS = ("CALL_ONCE", "VAR_HANDLE")


def _handle(file: TfliteFile, access: Any) -> Any:
    for handle in file.of_kind("VAR_HANDLE"):
        if handle.outputs[0] == access.inputs[0]:
            return handle
    raise ModelError(f"{file.path} is damaged: it uses a variable that it never declares.")


def name(file: TfliteFile, access: Any) -> str:
    options = _handle(file, access).builtinOptions
    return b"/".join(part or b"" for part in (options.container, options.sharedName)).decode(errors="replace")


def initial_value(file: TfliteFile, read: Any) -> Array:
    operators, result = [*file.of_kind("CALL_ONCE"), _handle(file, read), read], integers(read.outputs)
    with contextlib.suppress(ModelError, RuntimeError, ValueError):  # Nothing sets this variable up.
        return open_tflite(file.extract(operators, [], result)).run([])[0]
    return zeros(file, result[0])


def zeros(file: TfliteFile, index: int) -> Array:
    """The codes for zero, which TFLite Micro starts a variable from."""
    tensor = file.tensor(index)
    return np.full(tensor.shape, tensor.quantization.zero_point if tensor.quantization else 0, tensor.dtype)
