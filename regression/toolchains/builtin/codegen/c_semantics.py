"""Rewrites that make TVM's C back end print what the TIR means.

Left alone, it prints floats with seven digits, reuses a stale load inside `min` and `max`, lets C promote
narrow integers, and overflows signed ones.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

HELPER_PREFIX = "tvmgen_op_"
"""Of the functions in `templates/codegen`."""


def dtype_of(expression: Any) -> str:
    return str(expression.ty.dtype)


def _cast(dtype: str, value: Any) -> Any:
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def _helper(dtype: str, name: str, *arguments: Any) -> Any:
    return tirx.call_pure_extern(dtype, HELPER_PREFIX + name, *arguments)


def _unsigned(dtype: str) -> str:
    return "uint64" if dtype.endswith("64") else "uint32"


def _ordered(node: Any) -> Any:
    dtype = dtype_of(node)
    wide = dtype if np.dtype(dtype).itemsize >= 4 else "int32"
    name = f"{type(node).__name__.lower()}_{wide}"
    return _cast(dtype, _helper(wide, name, _cast(wide, node.a), _cast(wide, node.b)))


def _exact_float(node: Any) -> Any:
    dtype = dtype_of(node)
    with np.errstate(over="ignore"):
        value = np.array(node.value, dtype)
    if np.isfinite(value) and float(f"{node.value:e}") == value.item():
        return node
    bits = int(value.view(_unsigned(dtype)))
    if dtype == "float32":
        return _helper(dtype, dtype, tirx.const(bits, "uint32"))
    high, low = (tirx.const(half, "uint64") for half in divmod(bits, 1 << 32))
    return _helper(dtype, dtype, tirx.BitwiseOr(tirx.LShift(high, tirx.const(32, "uint64")), low))


def _lowest_integer(node: Any) -> Any:
    # C reads -9223372036854775808 as the negation of a number that does not fit.
    if node.value != -(1 << 63):
        return node
    return tirx.Sub(tirx.const(node.value + 1, "int64"), tirx.const(1, "int64"))


def _declared_remainder(node: Any) -> Any:
    # The back end would print this call with no prototype.
    function = {"float32": "fmodf", "float64": "fmod"}.get(dtype_of(node))
    return tirx.call_pure_extern(dtype_of(node), function, node.a, node.b) if function else node


def _refuse_vector(node: Any) -> Any:
    raise TypeError(f"it computes on {dtype_of(node)}, which C99 has no type for. Export it for 'llvm'.")


def _library_free(call: Any) -> Any:
    name, dtype = getattr(call.op, "name", ""), call.ty
    if name == "tirx.reinterpret" and isinstance(dtype, tvm.ir.PrimType):
        source, target = dtype_of(call.args[0]), dtype_of(call)
        if source.startswith("float"):
            return _cast(target, _helper(_unsigned(source), f"bits_{source}", call.args[0]))
        if target.startswith("float"):
            return _helper(target, target, _cast(_unsigned(target), call.args[0]))
        return _cast(target, call.args[0])
    if name in ("tirx.fabs", "tirx.nearbyint"):
        return _helper(dtype_of(call), f"{name.removeprefix('tirx.')}_{dtype_of(call)}", *call.args)
    if name == "tirx.call_pure_extern" and call.args[0].value in ("nearbyintf", "nearbyint"):
        return _helper(dtype_of(call), f"nearbyint_{dtype_of(call)}", call.args[1])
    return call


def printable(body: Any) -> Any:
    """The same statement, in terms that the C back end prints exactly."""
    rewrites = [
        ((tirx.Min, tirx.Max), _ordered),
        (tirx.FloatImm, _exact_float),
        (tirx.IntImm, _lowest_integer),
        ((tirx.Ramp, tirx.Broadcast), _refuse_vector),
        (tirx.Mod, _declared_remainder),
        (tvm.ir.Call, _library_free),
    ]
    return tvm_ffi.structural_map(body, rewrites)


def _wrapping(node: Any) -> Any:
    dtype = dtype_of(node)
    if "int" not in dtype or dtype == _unsigned(dtype):
        return node
    unsigned = _unsigned(dtype)
    return _cast(dtype, type(node)(_cast(unsigned, node.a), _cast(unsigned, node.b)))


def _total_division(node: Any) -> Any:
    dtype = dtype_of(node)
    if "int" not in dtype or (isinstance(node.b, tirx.IntImm) and node.b.value > 0):
        return node
    zero = tirx.const(0, dtype)
    result = node
    if dtype.startswith("int"):
        by_minus_one = _wrapping(tirx.Sub(zero, node.a)) if isinstance(node, tirx.Div) else zero
        result = tirx.Select(tirx.EQ(node.b, tirx.const(-1, dtype)), by_minus_one, node)
    return tirx.Select(tirx.EQ(node.b, zero), zero, result)


def _defined_cast(node: Any) -> Any:
    source, target = dtype_of(node.value), dtype_of(node)
    if not source.startswith("float") or "int" not in target:
        return node
    # Narrow types go through int32 and then wrap, as they do on common processors.
    wide = target if np.dtype(target).itemsize >= 4 else "int32"
    limits = np.iinfo(wide)
    highest = np.nextafter(np.array(limits.max + 1, source), np.array(0, source))
    low, high = tirx.const(float(limits.min), source), tirx.const(float(highest), source)
    return _cast(target, tirx.Cast(wide, tirx.Min(tirx.Max(node.value, low), high)))


def without_undefined_behaviour(body: Any) -> Any:
    """Integer values wrap, division by zero gives zero, and floats saturate when they become integers."""
    rewrites = [
        ((tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift), _wrapping),
        ((tirx.Div, tirx.Mod), _total_division),
        (tirx.Cast, _defined_cast),
    ]

    def value(node: Any, mutator: Any) -> Any:
        rebuilt = mutator.default_mutate(node)
        return next(rewrite for types, rewrite in rewrites if isinstance(node, types))(rebuilt)

    # Addresses are in range already, and compilers vectorise signed ones better.
    callbacks = [(tvm.ir.TensorLoad, lambda load, _: load), *((types, value) for types, _ in rewrites)]

    def store(node: Any) -> Any:
        return tirx.BufferStore(node.buffer, tvm_ffi.structural_mutate(node.value, callbacks), node.indices)

    def bind(node: Any) -> Any:
        return tirx.Bind(node.var, tvm_ffi.structural_mutate(node.value, callbacks))

    return tvm_ffi.structural_map(body, [(tirx.BufferStore, store), (tirx.Bind, bind)])


def with_c_names(function: Any) -> Any:
    """Variables take their names from models, where they can be any text or a C keyword."""
    renamed: dict[Any, Any] = {}

    def rename(variable: Any) -> Any:
        if variable not in renamed:
            name = re.sub(r"[^A-Za-z0-9]+", "_", variable.name)[:40]
            fresh = tirx.Var(f"v_{name}", variable.ty)
            renamed[variable] = renamed[fresh] = fresh
        return renamed[variable]

    return tvm_ffi.structural_map(function, (tirx.Var, rename))
