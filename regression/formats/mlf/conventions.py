"""How each generation of archive is called: the body of one entry of the glue, as C statements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from regression.core.errors import BuildError, DataError
from regression.formats.mlf import csource, dtypes, signature
from regression.formats.mlf.header import Header
from regression.formats.mlf.program import Buffer, Entry
from regression.formats.mlf.schema import NO_OPERATION
from regression.formats.mlf.view import Module

if TYPE_CHECKING:
    from regression.formats.mlf.graph_json import ExecutorGraph

# TVM's LLVM code assumes this of every buffer, and loads vectors accordingly.
OBJECT_ALIGNMENT = 128


class Caller:
    """Collects the statements that run a module on `inputs[]` and `outputs[]`, and what they need.

    `pools` and `buffers` are static arrays by name. `graph_bytes` counts the graph executor's own buffers.
    """

    def __init__(self, module: Module, entry: Entry, index: int) -> None:
        self.module, self.entry, self.own = module, entry, module.own
        self.has_state = bool(self.own and self.own.has_state)
        self.statements: list[str] = []
        self.prototypes: dict[str, str] = {}
        self.constants: list[str] = []
        self.pools: dict[str, int] = {}
        self.buffers: dict[str, int] = {}
        self.header: str | None = None
        self.graph_bytes = self.most_arguments = 0
        self._code, self._index = module.code, index
        self._copies_out: list[str] = []
        self._realign = bool(module.code.objects) and not self.own
        self._call()
        self.statements += self._copies_out

    def _call(self) -> None:
        module, code = self.module, self._code
        run, inner = f"{module.prefix}_run", signature.inner_function(module)
        if module.graph:
            self._graph(module.graph)
        elif "graph" in module.executors:
            raise DataError(f"module {module.name!r} uses the graph executor and has no graph JSON.")
        elif module.arguments:
            self._packed(next(iter(module.arguments)), self._arguments())
        elif code.defines(run):
            header = module.header
            if header and header.run_arguments and not signature.is_packed(code.functions.get(run, ())):
                self._structs(header)
            else:
                self._packed(run, self._arguments())
        elif inner and self._takes_packed(inner):
            self._packed(inner, self._arguments())
        elif inner:
            self._pointers(inner)
        else:
            raise BuildError(
                f"no file under codegen/ defines {run}, so module {module.name!r} cannot be run."
            )

    def _takes_packed(self, function: str) -> bool:
        """An object file shows no parameters, so there the build's options decide."""
        if function in self._code.functions:
            return signature.is_packed(self._code.functions[function])
        return not self.module.header and not any("-unpacked-api=1" in each for each in self.module.targets)

    def _static(self, arrays: dict[str, int], size: int) -> str:
        name = f"memory_{self._index}_{len(self.pools) + len(self.buffers)}"
        arrays[name] = size
        return name

    def _input(self, index: int) -> str:
        if not self._realign:
            return f"inputs[{index}]"
        size = self.entry.inputs[index].nbytes
        name = self._static(self.buffers, size)
        self.statements.append(f"glue_copy({name}, inputs[{index}], {size}u);")
        return name

    def _output(self, index: int) -> str:
        if not self._realign:
            return f"outputs[{index}]"
        return self._copy_out(index, self._static(self.buffers, self.entry.outputs[index].nbytes))

    def _copy_out(self, index: int, source: str) -> str:
        self._copies_out.append(
            f"glue_copy(outputs[{index}], {source}, {self.entry.outputs[index].nbytes}u);"
        )
        return source

    def _arguments(self) -> list[tuple[str, Buffer]]:
        """The inputs, the outputs, and a workspace for each further buffer that the function takes."""
        found = [(self._input(index), each) for index, each in enumerate(self.entry.inputs)]
        found += [(self._output(index), each) for index, each in enumerate(self.entry.outputs)]
        count = 0 if self.own else signature.argument_count(self.module)
        size = self.module.workspace_bytes
        if 0 < count < len(found):
            raise DataError(f"its entry function takes {count} tensors, and {len(found)} are expected.")
        if count > len(found) and "global_const_workspace" in self._code.text:
            raise BuildError(
                "its entry function leaves the weights for TVM's C++ runtime to load, and cannot run alone: "
                "build it with the `crt` runtime."
            )
        pool = Buffer("pool", (size,), dtypes.from_name("uint8"))
        return found + [(self._static(self.pools, size), pool) for _ in range(count - len(found))]

    def _pointers(self, function: str) -> None:
        pointers = [pointer for pointer, _ in self._arguments()]
        self.prototypes[function] = ", ".join(["void*"] * len(pointers))
        self.statements.append(f"if ({function}({', '.join(pointers)})) return -1;")

    def _packed(self, function: str, arguments: Sequence[tuple[str, Buffer]], flatten: bool = False) -> None:
        if not self._code.defines(function):
            raise BuildError(f"no file under codegen/ defines {function}, which the module calls.")
        self.prototypes[function] = "void*, void*, int32_t, void*, void*, void*"
        self.most_arguments = max(self.most_arguments, len(arguments))
        for index, (pointer, buffer) in enumerate(arguments):
            shape = (math.prod(buffer.shape),) if flatten else buffer.shape
            code, bits, _ = dtypes.to_dlpack(buffer.dtype)
            self.statements.append(
                f"{{ static const int64_t shape[] = {{{', '.join(map(str, shape or (1,)))}}}; "
                f"glue_bind({index}, {pointer}, {code}, {bits}, {len(shape)}, shape); }}"
            )
        self.statements.append(f"if (call_packed({function}, {len(arguments)})) return -1;")

    def _structs(self, header: Header) -> None:
        prefix, taken = self.module.prefix, header.run_arguments
        self.header = (self.module.header_path or "").rpartition("/")[2]
        pools = header.structs.get("workspace_pools", ())
        members = {"workspace_pools": [self._pool(header, name) for name in pools]}
        if "inputs" in taken:
            members["inputs"] = [self._input(index) for index in range(len(self.entry.inputs))]
        if "outputs" in taken:
            members["outputs"] = [self._output(index) for index in range(len(self.entry.outputs))]
        for name in taken:
            values = ", ".join(members.get(name, ())) or "0"
            self.statements.append(f"struct {prefix}_{name} the_{name} = {{{values}}};")
        if "outputs" not in taken:
            self._map_into_pools(header)
        self.statements.append(f"if ({prefix}_run({', '.join(f'&the_{name}' for name in taken)})) return -1;")

    def _map_into_pools(self, header: Header) -> None:
        """The planner placed the inputs and outputs in the workspace, and two functions say where."""
        prefix = self.module.prefix
        pools = "&the_workspace_pools" if "workspace_pools" in header.run_arguments else ""
        for side in ("inputs", "outputs"):
            self.statements.append(f"struct {prefix}_{side} the_{side} = {prefix}_map_{side}({pools});")
        for index, member in enumerate(header.structs.get("inputs", ())):
            size = self.entry.inputs[index].nbytes
            self.statements.append(f"glue_copy(the_inputs.{member}, inputs[{index}], {size}u);")
        for index, member in enumerate(header.structs.get("outputs", ())):
            self._copy_out(index, f"the_outputs.{member}")

    def _pool(self, header: Header, member: str) -> str:
        data = f"{member}_CONSTANT_POOL_DATA".upper()
        if data in header.macros:
            name, macro = f"constants_{self._index}_{member}", f"{self.module.prefix.upper()}_{data}"
            self.constants.append(f"ALIGNED static const uint8_t {name}[] = {{{macro}}};")
            return f"(void*){name}"
        size = header.size(f"{member}_WORKSPACE_POOL_SIZE")
        return self._static(self.pools, self.module.workspace_bytes if size is None else size)

    def _graph(self, graph: ExecutorGraph) -> None:
        """Storage sizes come from the graph, since the `sids` in the metadata are often wrong."""
        sizes, storage = graph.storage_sizes(), graph.storage_ids
        inputs = [graph.arguments[port.name] for port in signature.of_graph(self.module, graph).inputs]
        if len(inputs) != len(self.entry.inputs) or len(graph.heads) != len(self.entry.outputs):
            raise DataError("its graph, parameter file and list of tensors disagree on inputs or outputs.")
        address = {}
        for name, entry in graph.arguments.items():
            size = sizes[storage[entry]]
            if size != graph.entries[entry].nbytes:
                raise DataError(f"its graph puts a larger tensor in the storage of {name!r}.")
            is_input = entry in inputs
            address[storage[entry]] = (
                self._input(inputs.index(entry)) if is_input else self._parameter(name, storage[entry], size)
            )
        for index, entry in enumerate(graph.heads):
            sid = storage[entry]
            if sid not in address and sizes[sid] == graph.entries[entry].nbytes:
                address[sid] = self._output(index)
            else:
                address[sid] = self._copy_out(
                    index, address.get(sid) or self._static(self.buffers, sizes[sid])
                )
        for sid in sorted(sizes.keys() - address.keys()):
            address[sid] = self._static(self.buffers, sizes[sid])
            self.graph_bytes += sizes[sid]
        for call in graph.calls:
            if call.function != NO_OPERATION:
                arguments = [(address[storage[entry]], graph.entries[entry]) for entry in call.arguments]
                self._packed(call.function, arguments, call.flatten)

    def _parameter(self, name: str, sid: int, size: int) -> str:
        symbol = f"parameter_{self._index}_{sid}"
        data = self.module.parameters.get(name)
        if data is None:
            self.prototypes["_lookup_linked_param"] = "void*, void*, int32_t, void*, void*, void*"
            self.statements.append(f"void* {symbol} = linked_parameter({sid});")
            return symbol
        if data.nbytes != size:
            raise DataError(f"parameter {name!r} has {data.nbytes} bytes, and its graph expects {size}.")
        alignment = OBJECT_ALIGNMENT if self._realign else csource.ALIGNMENT
        self.constants.append(csource.constant(symbol, data, alignment))
        return f"(void*){symbol}.bytes"
