"""Walks over nodes that are listed in the order in which they run, whether a file's or a graph's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol, TypeVar


class Wired(Protocol):
    @property
    def inputs(self) -> Sequence[str]: ...
    @property
    def outputs(self) -> Sequence[str]: ...


_Node = TypeVar("_Node", bound=Wired)


def readers(nodes: Iterable[_Node]) -> dict[str, list[_Node]]:
    found = defaultdict(list)
    for node in nodes:
        for name in dict.fromkeys(node.inputs):
            found[name].append(node)
    return found


def downstream(nodes: Iterable[_Node], starts: Callable[[_Node], bool]) -> list[_Node]:
    """The nodes that start, and those that they reach without leaving `nodes`."""
    reached: set[str] = set()
    found = []
    for node in nodes:
        if starts(node) or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found


def upstream(
    nodes: Sequence[_Node], ends: Callable[[_Node], bool], given: Collection[str] = ()
) -> list[_Node]:
    """The nodes that end, and those that reach them without leaving `nodes` or passing a `given` tensor."""
    needed: set[str] = set()
    found = []
    for node in reversed(nodes):
        if ends(node) or not needed.isdisjoint(node.outputs):
            needed.update(name for name in node.inputs if name not in given)
            found.append(node)
    return found[::-1]


def behind(nodes: Sequence[_Node], tensors: Iterable[str], given: Collection[str] = ()) -> list[_Node]:
    """The nodes that it takes to compute some tensors from the `given` ones."""
    wanted = {name for name in tensors if name not in given}
    return upstream(nodes, lambda node: not wanted.isdisjoint(node.outputs), given)
