"""PyTorch programs, as `torch.export.save` writes them. Most platforms take their export to ONNX."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np

from regression.core import cache
from regression.core.errors import ModelError
from regression.core.ir import Graph
from regression.core.progress import progress
from regression.core.runtimes.pytorch import pytorch
from regression.frontends.description import Description, FilePort, FloatRuntime, Shapes
from regression.frontends.pytorch.runtime import PyTorchRuntime, call

_NUMPY_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def describe(path: Path, shapes: Shapes) -> Description:
    found = call(path, "describe", shapes)

    def port(name: str, shape: list[int | None], dtype: str) -> FilePort:
        if dtype not in _NUMPY_TYPES:
            raise ModelError(f"{name!r} of {path} has the type {dtype}. Export the model in float32.")
        return FilePort(name, tuple(shape), np.dtype(dtype))

    inputs, outputs = (tuple(port(*row) for row in found[side]) for side in ("inputs", "outputs"))
    quantized = any(operator.startswith("quantized_decomposed.") for operator in found["operators"])
    return Description("pt2", inputs, outputs, quantized, operators=found["operators"])


def read_graph(path: Path, shapes: Shapes, force_float: Collection[str]) -> Graph:
    raise ModelError(f"{path} is a PyTorch program, whose nodes are read only from its export to ONNX.")


def open_runtime(path: Path, description: Description, threads: int, provider: str | None) -> FloatRuntime:
    return PyTorchRuntime(path, threads)


def exported(path: Path) -> Path:
    """The program as an ONNX file, whose inputs and outputs have the same names."""
    exporter = pytorch(exports=True)

    def content() -> bytes:
        from regression.frontends.pytorch.tidying import tidy

        try:
            with progress(f"exporting {path.name} to ONNX"):
                as_exported = exporter.call("to_onnx", path.absolute(), cache.digest(path))
        except RuntimeError as error:
            raise ModelError(
                f"PyTorch cannot export {path} to ONNX: {error}. Write that part of the model with other "
                "operators, or choose a platform that takes the program itself, such as executorch-xnnpack."
            ) from None
        return tidy(as_exported)

    return cache.file_entry("export", f"{path.stem}.onnx", [path, exporter.versions], content)
