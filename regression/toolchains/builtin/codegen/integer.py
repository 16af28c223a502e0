"""An integer graph as plans: a module for each device segment, and a function for each distinct kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm_ffi

from regression.core.ir import Graph, Node
from regression.core.progress import progress
from regression.core.result import Array
from regression.graph.segments import Segment, segments
from regression.model.kernels import UserCode
from regression.toolchains.builtin.codegen import user_kernels
from regression.toolchains.builtin.codegen.kernels import KERNELS
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel, layout_of
from regression.toolchains.builtin.codegen.plan import STATE, Call, ModulePlan, Value


def plans(
    graph: Graph, name: str = "default", kernels: Mapping[str, UserCode] | None = None
) -> list[ModulePlan]:
    """The modules `name`, `name_1`, ... in segment order. `kernels` is users' code by node or type."""
    users, parts = user_kernels.chosen(kernels or {}, graph), segments(graph)
    found = []
    with progress("writing kernels", sum(len(each.nodes) for each in parts), "node") as advance:
        for index, segment in enumerate(parts):
            planner = Planner(graph, segment)
            for node in segment.nodes:
                planner.add(node, user=users.get(node.name))
                advance(1)
            found.append(planner.plan(name, index))
    return found


class Planner:
    """Collects the calls of one module. Inner tensors are stored in the order that suits their kernels."""

    def __init__(self, graph: Graph, segment: Segment) -> None:
        self._graph, self._segment = graph, segment
        self._values = {name: self._value(name) for name in segment.inputs}
        self._calls: list[Call] = []
        self._functions: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._text: list[str] = []

    def add(self, node: Node, user: UserCode | None = None) -> None:
        (output,) = node.outputs
        sources = [self._values.setdefault(name, self._value(name)) for name in node.inputs]
        if user:
            sources = [self._row_major(node, source) for source in sources]
        pinned = user is not None or output in self._segment.outputs
        kernel = Kernel(node, sources, replace(self._value(output), traced=True), pinned=pinned)
        KERNELS[node.op](kernel)
        self._values[output] = kernel.result
        self._text.append(_describe(node, kernel.result))
        if kernel.result.alias is not None:
            return
        call = self._call(kernel, node.op)
        if user:
            arrays = [self._constant(node, *each) for each in user_kernels.arguments(node, self._graph)]
            states = [name for name in call.inputs if self._values[name].reset_byte is not None]
            call = replace(call, user=user, user_inputs=(*(each.name for each in sources), *arrays, *states))
        self._calls.append(call)

    def plan(self, name: str, index: int) -> ModulePlan:
        name = f"{name}_{index}" if index else name
        inputs, outputs = self._segment.inputs, self._segment.outputs
        header = f"def @main({', '.join(_typed(self._values[each]) for each in inputs)}) {{"
        text = "\n".join([header, *self._text, f"  ({', '.join(map(repr, outputs))})", "}", ""])
        return ModulePlan(
            name, self._values, tuple(inputs), tuple(outputs), tuple(self._calls), self._functions, text
        )

    def _value(self, name: str) -> Value:
        return Value(**vars(self._graph.tensors[name]))

    def _unused_name(self, name: str) -> str:
        while name in self._values or name in self._graph.tensors:
            name += "'"
        return name

    def _constant(self, node: Node, role: str, data: Array) -> str:
        name = self._unused_name(f"{node.name}:{role}")
        if role.startswith(STATE):
            self._values[name] = Value(name, data.shape, data.dtype, reset_byte=data.tobytes()[0])
        else:
            self._values[name] = Value(name, data.shape, data.dtype, data=data)
        return name

    def _call(self, kernel: Kernel, stem: str) -> Call:
        function = kernel.build()
        name = self._names.setdefault(tvm_ffi.StructuralKey(function), f"{stem}_{len(self._names)}")
        self._functions.setdefault(name, function)
        constants = [self._constant(kernel.node, *each) for each in kernel.constants]
        inputs = (*(each.name for each in kernel.sources), *constants)
        return Call(name, inputs, (kernel.result.name,), kernel.node.name)

    def _row_major(self, node: Node, source: Value) -> Value:
        """A user's kernel sees tensors as the model file has them."""
        if layout_of(source).is_row_major:
            return source
        copy = Value(self._unused_name(source.name), source.shape, source.dtype, source.quantization)
        kernel = Kernel(node, [source], copy, pinned=True)
        KERNELS["reshape"](kernel)
        self._values[copy.name] = copy
        self._calls.append(self._call(kernel, "reorder"))
        return copy


def _typed(value: Value) -> str:
    return f"{value.name!r}: {value.dtype}{list(value.shape)}"


def _describe(node: Node, result: Value) -> str:
    arguments = [*map(repr, node.inputs), *(f"{key}={value!r}" for key, value in sorted(node.attrs.items()))]
    return f"  {_typed(result)} = {node.op}({', '.join(arguments)})"
