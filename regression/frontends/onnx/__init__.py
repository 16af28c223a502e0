"""The ONNX frontend. Only `runtime` serves a cached run, so it never imports onnx."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from regression.core.ir import Graph
from regression.frontends.description import Description, Shapes
from regression.frontends.onnx.runtime import OnnxRuntime

open_runtime = OnnxRuntime


def describe(path: Path, shapes: Shapes) -> Description:
    from regression.frontends.onnx.ports import describe_file

    return describe_file(path, shapes)


def read_graph(path: Path, shapes: Shapes, force_float: Collection[str]) -> Graph:
    from regression.frontends.onnx.reader import read

    return read(path, shapes, force_float)
