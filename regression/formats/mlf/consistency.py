"""An archive held against itself: the metadata against the header, graph, parameters and code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from regression.core.errors import DataError
from regression.formats.mlf import csource, signature
from regression.formats.mlf.header import Header
from regression.formats.mlf.schema import NO_OPERATION
from regression.formats.mlf.view import Contents, Module

if TYPE_CHECKING:
    from regression.formats.mlf.graph_json import ExecutorGraph

# Old TVM wrote local time in spite of the Z, and no zone is further ahead than this.
_CLOCK_SLACK = timedelta(hours=14, minutes=5)


def problems(archive: Contents, *, sids: bool = True) -> list[str]:
    """Old TVM wrote wrong `sids` for most graphs, and they play no part in a run."""
    found = []
    for module in archive.modules.values():
        label = f"module {module.name!r}: " if len(archive.modules) > 1 else ""
        try:
            found += [label + each for each in _module(module)]
            if sids and module.graph:
                found += [label + each for each in _sids(module, module.graph)]
        except DataError as error:
            found.append(f"{label}{error}")
    return found


def _module(module: Module) -> Iterator[str]:
    yield from _metadata(module)
    if len(module.files) == 1:  # There is nothing but the metadata.
        return
    stored = sum(each.nbytes for each in module.parameters.values())
    if stored not in (0, module.constants_bytes):
        yield f"constants_size_bytes is {module.constants_bytes}, and the parameter file holds {stored}."
    if module.header:
        yield from _header(module, module.header)
    if module.graph:
        yield from _graph(module, module.graph)
    elif "graph" in module.executors:
        yield "the executor is 'graph', and there is no graph JSON."
    if module.code.is_empty:
        yield "there is no code under codegen/."
    else:
        yield from _code(module)
    if module.own and module.style == "full-model":
        yield from _own_interface(module)


def _metadata(module: Module) -> Iterator[str]:
    if module.exported > datetime.now(UTC) + _CLOCK_SLACK:
        yield f"export_datetime {module.exported:%Y-%m-%d %H:%M:%S} lies in the future."
    if module.style == "full-model" and not {"aot", "graph"} & set(module.executors):
        yield f"the executors are {list(module.executors)}; a full model needs 'aot' or 'graph'."
    # TVM's figure can overstate, since some releases count every Relay variable.
    listed = sum(port.size_bytes or 0 for port in (*module.inputs.values(), *module.outputs.values()))
    if listed > module.io_bytes:
        yield f"io_size_bytes is {module.io_bytes}, less than the {listed} of its inputs and outputs."
    for function, size in module.functions.items():
        if size > module.workspace_bytes:
            yield f"workspace_size_bytes is {module.workspace_bytes}, and {function} alone needs {size}."
    for function, ports in module.arguments.items():
        for port in ports:
            needed = signature.sized(port.name, port.shape, port.dtype).size_bytes
            if needed != port.size_bytes:
                yield f"{port.name!r} of {function} has {port.size_bytes} bytes; its shape needs {needed}."


def _header(module: Module, header: Header) -> Iterator[str]:
    if (size := header.size("WORKSPACE_SIZE")) not in (None, module.workspace_bytes):
        yield f"workspace_size_bytes is {module.workspace_bytes}, and the header says {size}."
    for side in ("inputs", "outputs"):
        members = header.structs.get(side, ())
        ports = (signature.ports(module, side) if module.own else {}) | getattr(module, side)
        if not ports:
            continue
        if len(members) != len(ports):
            yield f"the metadata lists {len(ports)} {side}, and the header {len(members)}: {list(members)}."
            continue
        # Our exporter may rename a member, and records their order.
        spelt = members if module.own else map(csource.sanitize, ports)
        by_member = dict(zip(spelt, ports.values(), strict=True))
        for member in members:
            if port := by_member.get(member):
                if (size := header.size(f"{member}_SIZE")) not in (None, port.size_bytes):
                    yield f"{port.name!r} has size {port.size_bytes} in the metadata, {size} in the header."
            elif side == "inputs":  # TVM 0.11 calls outputs `output` whatever the header says.
                yield f"the header's input {member!r} is none of the metadata's: {list(ports)}."


def _sids(module: Module, graph: ExecutorGraph) -> Iterator[str]:
    needed, listed = graph.storage_sizes(), {each.storage_id: each for each in module.sids}
    bound = {graph.storage_ids[entry]: name for name, entry in graph.arguments.items()}
    for sid in sorted(needed.keys() | listed.keys()):
        if sid not in listed or sid not in needed:
            yield f"sids: storage id {sid} is only in the {'graph' if sid in needed else 'metadata'}."
            continue
        if (size := listed[sid].size_bytes) != needed[sid]:
            yield f"sids: storage id {sid} has size_bytes {size}; the graph needs {needed[sid]}."
        if listed[sid].input_binding != bound.get(sid):
            yield (
                f"sids: storage id {sid} is bound to {listed[sid].input_binding!r}; "
                f"the graph binds it to {bound.get(sid)!r}."
            )


def _graph(module: Module, graph: ExecutorGraph) -> Iterator[str]:
    for name, data in module.parameters.items():
        entry = graph.entries[graph.arguments[name]] if name in graph.arguments else None
        if entry is None:
            yield f"parameter {name!r} is no node of the graph."
        elif (entry.shape, entry.dtype) != (data.shape, data.dtype):
            yield (
                f"parameter {name!r} is {data.dtype} {list(data.shape)}, and the graph expects "
                f"{entry.dtype} {list(entry.shape)}."
            )
    inputs, outputs = signature.of_graph(module, graph)
    sizes = {port.name: port.size_bytes for port in inputs}
    listed = {name: port.size_bytes for name, port in module.inputs.items()}
    if listed and sizes != listed:
        yield f"the inputs and their bytes are {listed} in the metadata and {sizes} in the graph."
    # Weights that neither the parameter file nor the code holds would pass for inputs.
    needed = sum(port.size_bytes or 0 for port in (*inputs, *outputs))
    if needed > module.io_bytes and not (module.code.is_empty or module.code.defines("_lookup_linked_param")):
        yield f"the graph's inputs {list(sizes)} and outputs exceed io_size_bytes. Are weights missing?"


def _code(module: Module) -> Iterator[str]:
    code, run = module.code, f"{module.prefix}_run"
    called = {call.function for call in module.graph.calls} if module.graph else set(module.arguments)
    if module.own:  # Our entry function calls each kernel in a line of this form.
        called.update(re.findall(rf"if \(({re.escape(module.prefix)}_\w+)\(.*\)\) return -1;", code.text))
    for function in sorted(called - {NO_OPERATION}):
        if not code.defines(function):
            yield f"the code does not define the operator function {function}."
    if "aot" in module.executors and not (code.defines(run) or signature.inner_function(module)):
        yield f"the code does not define {run}."
    names = [name for name in code.sources if re.search(rf"/{re.escape(module.name)}_lib\d+\.c$", name)]
    sizes = code.static_workspaces()
    reserved = sum(int(sizes[name]) for name in names if re.fullmatch(r"[0-9]{1,15}", sizes.get(name, "")))
    exact = module.own and "aot" in module.executors
    if reserved > module.workspace_bytes or (exact and reserved < module.workspace_bytes):
        yield f"workspace_size_bytes is {module.workspace_bytes}, and the C reserves {reserved}."
    if exact and not module.header and not signature.is_packed(code.functions.get(run, ())):
        yield f"{run} takes structs, and there is no header tvmgen_{module.name}.h to declare them."
    if exact:
        stored = sum(csource.constants_bytes(code.sources[name]) for name in names)
        if stored != module.constants_bytes:
            yield f"constants_size_bytes is {module.constants_bytes}, and the C holds {stored}."


def _own_interface(module: Module) -> Iterator[str]:
    sides = signature.declared(module)
    if (total := sum(port.size_bytes or 0 for side in sides for port in side)) != module.io_bytes:
        yield f"io_size_bytes is {module.io_bytes}, and its inputs and outputs have {total}."
    for side, ports in zip(sides, (module.inputs, module.outputs), strict=True):
        listed = {name: (port.dtype, port.size_bytes) for name, port in ports.items()}
        if listed and listed != (real := {port.name: (port.dtype, port.size_bytes) for port in side}):
            yield f"the metadata lists {listed}, and the code was generated for {real}."
