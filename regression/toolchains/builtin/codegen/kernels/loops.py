"""Loop nests in TVM's TIR, written as Python.

`for i in nest.loop(n)` runs its body once and leaves a loop in the function; `for i in range(n)` unrolls.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from regression.toolchains.builtin.codegen.kernels.layout import Layout
from regression.toolchains.builtin.codegen.lowering import FLAT, IN_SCRATCH

Expr = Any
"""A TIR expression, or a Python number where it is known."""
Index = tuple[Expr, ...]
select = tirx.Select


def cast(dtype: Any, value: Expr) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(value, str(dtype))
    return value.astype(str(dtype))


def integer_type(limit: int) -> str:
    """The type to compute in, for values of at most this magnitude."""
    return "int32" if limit < 1 << 31 else "int64"


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    dtype = value.ty.dtype
    return tirx.max(tirx.min(value, cast(dtype, high)), cast(dtype, low))


def divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Quotient and remainder of an index that is not negative."""
    if isinstance(index, int):
        return divmod(index, divisor)
    return tirx.truncdiv(index, divisor), tirx.truncmod(index, divisor)


@dataclass(frozen=True, eq=False)
class View:
    """A buffer seen through a layout. Indices align at the last axis, so views broadcast as arrays do."""

    nest: Nest
    buffer: Any
    layout: Layout
    zero_point: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.buffer.dtype))

    @property
    def limit(self) -> int:
        """The largest magnitude of a code less its zero point."""
        codes = np.iinfo(self.dtype)
        return int(max(codes.max - self.zero_point, self.zero_point - codes.min))

    def through(self, layout: Layout) -> View:
        return replace(self, layout=layout)

    def _address(self, index: Index | Expr) -> Expr:
        indices = index if isinstance(index, tuple) else (index,)
        pairs = zip(reversed(indices), reversed(self.layout.strides), strict=False)
        terms = [each if stride == 1 else each * stride for each, stride in pairs if stride]
        known = self.layout.offset + sum(term for term in terms if isinstance(term, int))
        unknown = [term for term in reversed(terms) if not isinstance(term, int)]
        return functools.reduce(operator.add, [*unknown, known] if known or not unknown else unknown)

    def __getitem__(self, index: Index | Expr) -> Expr:
        return tirx.BufferLoad(self.buffer, [cast("int32", self._address(index))])

    def __setitem__(self, index: Index | Expr, value: Expr) -> None:
        address = cast("int32", self._address(index))
        self.nest.emit(tirx.BufferStore(self.buffer, cast(self.buffer.dtype, value), [address]))

    def centred(self, index: Index, dtype: str | None = None) -> Expr:
        """The code less its zero point."""
        dtype = dtype or integer_type(self.limit)
        return cast(dtype, self[index]) - cast(dtype, self.zero_point)

    def pointer(self, index: Index = ()) -> Expr:
        return tirx.address_of(self[index])


class Nest:
    """The statements of one function."""

    def __init__(self) -> None:
        self._temporaries: list[Any] = []
        self._blocks: list[list[Any]] = [[]]

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement if isinstance(statement, tirx.Stmt) else tirx.Evaluate(statement))

    def _close(self) -> Any:
        return tirx.stmt_seq(*(self._blocks.pop() or [0]))

    def buffer(self, name: str, layout: Layout, dtype: Any, zero_point: int = 0) -> View:
        return View(self, tirx.decl_buffer((layout.size,), str(dtype), name, layout=None), layout, zero_point)

    def scratch(self, name: str, shape: Sequence[int], dtype: Any, zero_point: int = 0) -> View:
        view = self.buffer(name, Layout.dense(shape), dtype, zero_point)
        self._temporaries.append(tirx.AllocBuffer(view.buffer, {IN_SCRATCH: True}))
        return view

    def variable(self, name: str, initial: Expr) -> View:
        """A scalar that can be assigned again, as `variable[()]`."""
        view = self.buffer(name, Layout.dense(()), initial.ty.dtype)
        self.emit(tirx.AllocBuffer(view.buffer))
        view[()] = initial
        return view

    def let(self, name: str, value: Expr) -> Expr:
        """Compute a value once, to use it several times."""
        if isinstance(value, int | tirx.IntImm | tirx.Var):
            return value
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def loop(self, extent: int, name: str = "i") -> Iterator[Expr]:
        if extent == 1:
            yield 0
        elif extent > 1:
            index = tirx.Var(name, "int32")
            self._blocks.append([])
            yield index
            self.emit(tirx.For(index, 0, extent, tirx.ForKind.SERIAL, self._close()))

    def grid(self, *extents: int) -> Iterator[Index]:
        if not extents:
            yield ()
        elif all(extents):
            for first in self.loop(extents[0]):
                for rest in self.grid(*extents[1:]):
                    yield (first, *rest)

    def positions(self, target: Layout) -> Iterator[Index]:
        """Every index of `target` in its stored order, with one loop for each axis."""
        order = target.order
        for indices in self.grid(*(target.shape[axis] for axis in order)):
            yield tuple(indices[order.index(axis)] for axis in range(len(order)))

    def elements(self, target: Layout, *others: Layout) -> Iterator[Index]:
        """Every index of `target` in its stored order, for use with it and with `others`.

        Axes that adjoin in all of them become one long loop, which vectorises better.
        """
        rank = len(target.shape)
        extents: dict[int, int] = {}
        inner = None
        for axis in reversed(target.order):
            if inner is not None and all(
                each.adjoins(axis - rank, inner - rank, extents[inner]) for each in (target, *others)
            ):
                extents[inner] *= target.shape[axis]
            else:
                inner, extents[axis] = axis, target.shape[axis]
        axes = list(reversed(extents))
        for indices in self.grid(*(extents[axis] for axis in axes)):
            known = dict(zip(axes, indices, strict=True))
            yield tuple(known.get(axis, 0) for axis in range(rank))

    def fill(self, target: View, value: int) -> None:
        for at in self.elements(target.layout):
            target[at] = value

    def copy(self, target: View, source: View) -> None:
        for at in self.elements(target.layout, source.layout):
            target[at] = source[at]

    @contextlib.contextmanager
    def when(self, *conditions: Expr) -> Iterator[None]:
        """Run the block if all conditions hold. Where there are any, `otherwise` may follow."""
        self._blocks.append([])
        yield
        body = self._close()
        if conditions:
            body = tirx.IfThenElse(tirx.all(*(cast("bool", each) for each in conditions)), body, None)
        self.emit(body)

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._blocks[-1].pop()
        self._blocks.append([])
        yield
        self.emit(tirx.IfThenElse(branch.condition, branch.then_case, self._close()))

    def function(self, parameters: Sequence[View]) -> Any:
        body = tirx.stmt_seq(*self._temporaries, self._close())
        attributes = tvm.ir.make_node("ir.DictAttrs", **{FLAT: True})
        return tirx.PrimFunc([each.buffer for each in parameters], body, attrs=attributes)
