"""What the function for one node is built in: its operands, its constants and its loops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from regression.core.ir import Node
from regression.core.result import Array
from regression.toolchains.builtin.codegen.c_semantics import HELPER_PREFIX
from regression.toolchains.builtin.codegen.kernels.layout import Layout, Order
from regression.toolchains.builtin.codegen.kernels.loops import Expr, Index, Nest, View, cast
from regression.toolchains.builtin.codegen.plan import Value, zero_point_of


def layout_of(value: Value) -> Layout:
    return Layout.dense(value.shape, value.order)


def stored_as(value: Value, order: Order | None) -> Value:
    return replace(value, order=None if Layout.dense(value.shape, order).is_row_major else order)


class Operand:
    """Numbers that broadcast against the output: an immediate when all are equal, else a constant."""

    def __init__(self, source: View | float) -> None:
        self.source = source

    def at(self, index: Index, dtype: str) -> Expr:
        return cast(dtype, self.source[index] if isinstance(self.source, View) else self.source)


class Kernel(Nest):
    """The function takes the node's inputs, then `constants`, then the output.

    `result` is the output's value. Unless it is `pinned` to the file's layout, the kernel chooses its order,
    or makes it an alias and has no function.
    """

    def __init__(self, node: Node, sources: Sequence[Value], result: Value, *, pinned: bool) -> None:
        super().__init__()
        self.node, self.attrs, self.arrays = node, node.attrs, node.arrays
        self.sources, self.result, self.pinned = sources, result, pinned
        self.inputs = [
            self.buffer(f"input{position}", layout_of(value), value.dtype, zero_point_of(value))
            for position, value in enumerate(sources)
        ]
        self.constants: list[tuple[str, Array]] = []
        self._parameters = list(self.inputs)
        self._broadcast: list[Layout] = []
        self._output = self.buffer("output", layout_of(result), result.dtype, zero_point_of(result))

    def row_major(self, view: View) -> View:
        if view.layout.is_row_major:
            return view
        copy = self.scratch("reordered", view.shape, view.dtype, view.zero_point)
        self.copy(copy, view)
        return copy

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        """The same elements under another shape, by way of a copy if their layout requires one."""
        if layout := view.layout.reshaped(shape):
            return view.through(layout)
        return self.row_major(view).through(Layout.dense(shape))

    def output(self, order: Order | None = None) -> View:
        """The output, stored in `order` if there is a choice."""
        if not self.pinned:
            self.result = stored_as(self.result, order)
        return self._output.through(layout_of(self.result))

    def output_like_inputs(self) -> View:
        """The output, in the order of the largest computed input of its rank."""
        alike = [each for each in self.sources if len(each.shape) == len(self.result.shape)]
        largest = max(alike, key=lambda each: (each.data is None, layout_of(each).size), default=self.result)
        return self.output(largest.order)

    def alias(self, layout: Layout | None) -> bool:
        """Make the output a view of the input's bytes, if `layout` covers each of them once."""
        source = self.sources[0]
        if self.pinned or not layout or not layout.is_dense or layout.size != layout_of(source).size:
            return False
        self.result = replace(stored_as(self.result, layout.order), alias=source.alias or source.name)
        return True

    def constant(self, name: str, data: Array) -> View:
        view = self.buffer(name, Layout.dense(data.shape), data.dtype)
        self.constants.append((name, np.asarray(data, order="C")))
        self._parameters.append(view)
        return view

    def operand(self, name: str, data: Array) -> Operand:
        data = np.asarray(data)
        if data.min() == data.max():
            return Operand(data.flat[0].item())
        view = self.constant(name, data)
        self._broadcast.append(view.layout)
        return Operand(view)

    def helper(self, name: str, *arguments: Expr) -> None:
        """Call a function of the prelude."""
        self.emit(tirx.call_extern("void", HELPER_PREFIX + name, *arguments))

    @contextlib.contextmanager
    def unless_helium(self, name: str, arguments: Sequence[Expr] | None) -> Iterator[None]:
        """With Helium, the helper takes the block's place. There is none to call if `arguments` is None."""
        if arguments is None:
            yield
            return
        with self.when(tirx.call_extern("int32", HELPER_PREFIX + "has_helium") > 0):
            self.helper(name, *arguments)
        with self.otherwise():
            yield

    def each(self, output: View, *inputs: View) -> Iterator[Index]:
        """Every index of the output, for use with these inputs and with the operands made so far."""
        return self.elements(output.layout, *(view.layout for view in inputs), *self._broadcast)

    def build(self) -> Any:
        return self.function([*self._parameters, self._output])
