"""A source graph under construction."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regression.core.ir import Graph, Node, Tensor
from regression.core.result import Quantization
from regression.frontends import walks


@dataclass
class Draft:
    """`origins` gives the file's node behind each node; one of the file's may become several."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)

    def consumers(self) -> dict[str, list[Node]]:
        return walks.readers(self.nodes)

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    def activations(self, node: Node) -> list[str]:
        return [name for name in node.inputs if self.tensors[name].data is None]

    def file_nodes(self, node: Node) -> list[str]:
        return [self.origins[node.name], *node.covers]

    def merged(self, head: Node, others: Iterable[Node], **changes: Any) -> Node:
        """`head` with these changes, doing the work of the others too."""
        names = dict.fromkeys(name for node in (head, *others) for name in self.file_nodes(node))
        return dataclasses.replace(head, covers=tuple(names)[1:], **changes)

    def set_quantization(self, name: str, quantization: Quantization) -> None:
        changes: dict[str, Any] = {"quantization": quantization, "dtype": quantization.dtype}
        self.tensors[name] = dataclasses.replace(self.tensors[name], **changes)

    def is_wide(self, name: str) -> bool:
        """Whether a tensor holds accumulators, which a device can write but not read."""
        return self.tensors[name].dtype == np.int32

    def graph(self) -> Graph:
        names = [*self.inputs, *(name for node in self.nodes for name in (*node.inputs, *node.outputs))]
        return Graph(
            {name: self.tensors[name] for name in names}, tuple(self.nodes), self.inputs, self.outputs
        )
