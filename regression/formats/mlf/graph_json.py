"""The graph executor's JSON, with every index checked."""

from __future__ import annotations

import re
from typing import Annotated, Any, NamedTuple

from regression.core.errors import DataError
from regression.core.validation import Before, sized
from regression.formats.mlf import dtypes
from regression.formats.mlf.program import Buffer
from regression.formats.mlf.schema import Record, Shape, Size, parse_json

_Reference = Annotated[list[Size], sized(2, 3)]


class _GraphNode(Record):
    op: str
    name: str
    inputs: list[_Reference]
    attrs: dict[str, Any] = {}


def _untagged(pair: object) -> object:
    if not isinstance(pair, list) or len(pair) != 2:
        raise ValueError("expected the name of a type, and then a list")
    return pair[1]


class _Attributes(Record):
    shape: Annotated[list[Shape], Before(_untagged)]
    dltype: Annotated[list[str], Before(_untagged)]
    storage_id: Annotated[list[Size], Before(_untagged)]


class _GraphFile(Record):
    nodes: list[_GraphNode]
    heads: list[_Reference]
    node_row_ptr: list[Size]
    attrs: _Attributes


class GraphCall(NamedTuple):
    """`arguments` are the entries of the inputs, then of the outputs."""

    function: str
    arguments: tuple[int, ...]
    flatten: bool


class ExecutorGraph(NamedTuple):
    """An *entry* is one output of one node. `arguments` are the entries of model inputs and parameters."""

    entries: tuple[Buffer, ...]
    storage_ids: tuple[int, ...]
    arguments: dict[str, int]
    heads: tuple[int, ...]
    calls: tuple[GraphCall, ...]

    def storage_sizes(self) -> dict[int, int]:
        """The bytes that each storage id needs: those of its largest user."""
        sizes: dict[int, int] = {}
        for entry, storage in zip(self.entries, self.storage_ids, strict=True):
            sizes[storage] = max(sizes.get(storage, 0), entry.nbytes)
        return sizes


def decode(content: bytes, name: str) -> ExecutorGraph:
    file = _GraphFile.parse(parse_json(content, name), name)
    try:
        return _graph(file)
    except DataError as error:
        raise DataError(f"{name} is malformed: {error}") from None


def _graph(file: _GraphFile) -> ExecutorGraph:
    rows = file.node_row_ptr
    shapes, types, storage = file.attrs.shape, file.attrs.dltype, file.attrs.storage_id
    if len(rows) != len(file.nodes) + 1 or rows[0] or rows != sorted(set(rows)):
        raise DataError("node_row_ptr must rise from 0 and be one longer than nodes.")
    if not len(shapes) == len(types) == len(storage) == rows[-1]:
        raise DataError(f"shape, dltype and storage_id must each list {rows[-1]} entries.")

    def entry(reference: list[int], before: int) -> int:
        node, output = reference[:2]
        if node >= before or rows[node] + output >= rows[node + 1]:
            raise DataError(f"{reference} refers to no output of an earlier node.")
        return rows[node] + output

    entries: list[Buffer] = []
    arguments, calls = {}, []
    for index, node in enumerate(file.nodes):
        outputs = range(rows[index], rows[index + 1])
        entries += [Buffer(node.name, tuple(shapes[at]), dtypes.from_name(types[at])) for at in outputs]
        function = node.attrs.get("func_name")
        if node.op == "null" and node.name not in arguments:
            arguments[node.name] = rows[index]
        elif node.op == "tvm_op" and isinstance(function, str) and re.fullmatch(r"\w+", function, re.ASCII):
            inputs = [entry(each, index) for each in node.inputs]
            calls.append(GraphCall(function, (*inputs, *outputs), node.attrs.get("flatten_data") == "1"))
        else:
            raise DataError(f"node {index} is neither an input with a name of its own nor a function call.")
    heads = tuple(entry(each, len(file.nodes)) for each in file.heads)
    return ExecutorGraph(tuple(entries), tuple(storage), arguments, heads, tuple(calls))
