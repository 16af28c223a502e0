"""What the exporter writes: modules as flat lists of calls over named buffers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from regression.core.ir import Tensor
from regression.model.kernels import UserCode

STATE = "state_"
"""A kernel's constant with this prefix is a state. The kernel updates it, and its data is how it starts."""


@dataclass(frozen=True, eq=False)
class Value(Tensor):
    """A tensor's buffer. `alias` makes it a view of another value's bytes.

    `order` lists the axes as stored when that is not row-major; inputs and outputs never have one.
    A `traced` value is shown to the trace callback once it is computed.
    With a `reset_byte` it is a state: it lasts from one run to the next, and a reset fills it with that byte.
    """

    alias: str | None = None
    order: tuple[int, ...] | None = None
    traced: bool = False
    reset_byte: int | None = None

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes


def zero_point_of(tensor: Tensor) -> int:
    return int(tensor.quantization.zero_point.flat[0]) if tensor.quantization else 0


@dataclass(frozen=True, eq=False)
class Call:
    """One kernel run: `function(*inputs, *outputs)`, where `function` is a key of `ModulePlan.functions`.

    With `user`, that code is called on `user_inputs` and `outputs` instead. `function`
    may be None only when `user` applies to every stage.
    """

    function: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    node: str = ""
    user: UserCode | None = None
    user_inputs: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ModulePlan:
    """One module. `functions` holds TVM `PrimFunc`s under C identifiers; `text` is its source for `src/`."""

    name: str
    values: Mapping[str, Value]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: tuple[Call, ...]
    functions: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""

    def root(self, name: str) -> str:
        """The value that owns the bytes of this one."""
        while (alias := self.values[name].alias) is not None:
            name = alias
        return name
