"""Graphs on disk: an `.npz` file of arrays and one JSON description. Equal graphs give equal bytes."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np

from regression.core import cache
from regression.core.errors import ModelError
from regression.core.ir import Graph, Node, Tensor
from regression.core.result import Array, Quantization

_FORMAT = 1
DESCRIPTION = "graph.json"
"""The member that marks an `.npz` file as a graph."""


def cached(kind: str, key: str, make: Callable[[], Graph]) -> Graph:
    """A graph through the build cache."""
    return load(cache.entry(kind, key, lambda folder: save(make(), folder / "graph.npz")) / "graph.npz")


def save(graph: Graph, path: str | PathLike[str]) -> None:
    with zipfile.ZipFile(path, "w") as archive:

        def put(array: Array) -> str:
            member = f"{len(archive.filelist)}.npy"
            with archive.open(zipfile.ZipInfo(member), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(array, order="C"), allow_pickle=False)
            return member

        def of_tensor(tensor: Tensor) -> dict[str, Any]:
            return vars(tensor) | {
                "dtype": tensor.dtype.name,
                "quantization": tensor.quantization and tensor.quantization.to_json(),
                "data": None if tensor.data is None else put(tensor.data),
            }

        def of_node(node: Node) -> dict[str, Any]:
            arrays = {key: put(node.arrays[key]) for key in sorted(node.arrays)}
            return vars(node) | {"attrs": dict(node.attrs), "arrays": arrays}

        tensors, nodes = list(map(of_tensor, graph.tensors.values())), list(map(of_node, graph.nodes))
        description = {"format": _FORMAT, "tensors": tensors, "nodes": nodes}
        description |= {"inputs": graph.inputs, "outputs": graph.outputs}
        text = json.dumps(description, sort_keys=True, default=lambda value: value.tolist())
        archive.writestr(zipfile.ZipInfo(DESCRIPTION), text)


def load(path: str | PathLike[str]) -> Graph:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive)
    except (OSError, zipfile.BadZipFile, AttributeError, EOFError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a saved graph that this version can read: {error}") from None


def _read(archive: zipfile.ZipFile) -> Graph:
    def get(member: str) -> Array:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def tensor(
        name: str, shape: list[int], dtype: str, quantization: Any, data: Any, internal: bool
    ) -> Tensor:
        parameters = quantization and Quantization.of(quantization)
        return Tensor(name, tuple(shape), np.dtype(dtype), parameters, data and get(data), internal)

    def node(arrays: dict[str, str], **fields: Any) -> Node:
        fields |= {key: tuple(fields[key]) for key in ("inputs", "outputs", "covers")}
        return Node(arrays={key: get(member) for key, member in arrays.items()}, **fields)

    description = json.loads(archive.read(DESCRIPTION))
    if description["format"] != _FORMAT:
        raise ValueError(f"it has format {description['format']}, not {_FORMAT}")
    tensors = {each["name"]: tensor(**each) for each in description["tensors"]}
    nodes = tuple(node(**each) for each in description["nodes"])
    return Graph(tensors, nodes, tuple(description["inputs"]), tuple(description["outputs"]))
