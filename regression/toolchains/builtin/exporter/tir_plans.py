"""Bare TIR functions as a plan."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import tirx

from regression.core.errors import UnsupportedInModelLibraryFormatError
from regression.formats.mlf import dtypes
from regression.graph import unused_name
from regression.toolchains.builtin.codegen.plan import Call, ModulePlan, Value


def static_value(name: str, shape: Any, dtype: Any, where: str) -> Value:
    """`where` names the tensor in an error."""
    if shape is None or not all(isinstance(extent, tirx.IntImm) for extent in shape):
        extents = ", ".join(str(getattr(extent, "value", extent)) for extent in shape or ())
        shown = "not known before it runs" if shape is None else f"[{extents}]"
        raise UnsupportedInModelLibraryFormatError(
            f"{where} has a dynamic shape, {shown}, and an archive's memory is planned in advance. "
            "Give every dimension a fixed size."
        )
    if str(dtype) not in dtypes.NAMES:
        raise UnsupportedInModelLibraryFormatError(f"{where} is {dtype}, which the format has no type for.")
    return Value(name, tuple(int(extent) for extent in shape), dtypes.from_name(str(dtype)))


def require_cpu(target: Any, where: str) -> None:
    if target is not None and target.kind.name not in ("c", "llvm"):
        raise UnsupportedInModelLibraryFormatError(
            f"{where} is for the target {target.kind.name!r}, and an archive holds code for CPUs only."
        )


def plan(name: str, functions: Mapping[str, Any], text: str) -> ModulePlan:
    """One call for each function. The plan's inputs and outputs are those of the first."""
    values: dict[str, Value] = {}
    calls: list[Call] = []
    for symbol, function in functions.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", symbol, re.ASCII):
            raise UnsupportedInModelLibraryFormatError(f"The function name {symbol!r} is no C identifier.")
        require_cpu(function.attrs.get("target"), f"Function {symbol}")
        arguments: dict[str, Value] = {}
        for buffer in function.params:
            where = f"Argument {buffer.name} of {symbol}"
            if not tirx.is_buffer_var(buffer):
                raise UnsupportedInModelLibraryFormatError(f"{where} is no tensor. Bind it to a constant.")
            binding = unused_name(buffer.name, arguments)
            arguments[binding] = static_value(binding, buffer.shape, buffer.dtype, where)
        keys = tuple(f"{symbol}/{each}" if calls else each for each in arguments)
        values |= zip(keys, arguments.values(), strict=True)
        count = _input_count(function)
        calls.append(Call(symbol, keys[:count], keys[count:]))
    return ModulePlan(name, values, calls[0].inputs, calls[0].outputs, tuple(calls), functions, text)


def _input_count(function: Any) -> int:
    """The outputs are the last arguments, as far back as the function writes them."""
    stores: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tirx.BufferStore, stores.append))
    count = len(function.params)
    while count and any(function.params[count - 1].same_as(each.buffer) for each in stores):
        count -= 1
    return count
