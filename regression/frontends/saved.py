"""An integer graph that `graph.store` saved, as reproducers hold. It has no runtime of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from regression.core.errors import NotApplicableError, SettingsError
from regression.core.ir import Graph
from regression.frontends.description import Description, FilePort, FloatRuntime, Shapes
from regression.graph import store


def describe(path: Path, shapes: Shapes) -> Description:
    graph = store.load(path)

    def ports(names: tuple[str, ...]) -> tuple[FilePort, ...]:
        tensors = [graph.tensors[name] for name in names]
        return tuple(FilePort(each.name, each.shape, each.dtype, each.quantization) for each in tensors)

    operators = Counter(node.file_op or node.op for node in graph.nodes)
    return Description("graph", ports(graph.inputs), ports(graph.outputs), True, operators=operators)


def read_graph(path: Path, shapes: Shapes, force_float: Collection[str]) -> Graph:
    if force_float:
        raise SettingsError(f"{path} is a saved integer graph, which has no float form. Remove force_float.")
    return store.load(path)


def open_runtime(path: Path, description: Description, threads: int, provider: str | None) -> FloatRuntime:
    raise NotApplicableError(f"{path} is a saved integer graph, which has no float form.")
