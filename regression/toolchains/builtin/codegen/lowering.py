"""Static-shape `PrimFunc`s to plain functions: `int32_t name(T *argument..., uint8_t *scratch)`.

TVM's own pipeline ends in the packed calling convention, which needs its runtime. This one stops before
that, and moves temporaries from the stack into `scratch`. Arguments must not overlap where one is written.
"""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from regression.core import templating
from regression.core.errors import UnsupportedInModelLibraryFormatError
from regression.core.progress import progress
from regression.formats.mlf.csource import aligned
from regression.toolchains.builtin.codegen import c_semantics
from regression.toolchains.builtin.codegen.c_semantics import HELPER_PREFIX

FLAT = "regression.flat"
"""Marks a function whose buffers are flat, whose loops are final and whose arithmetic cannot overflow."""
IN_SCRATCH = "regression.in_scratch"
"""Marks an allocation that needs the alignment of `scratch`, however small it is."""

# The C that stands before the functions, from `templates/codegen`. Each part uses those before it.
_PRELUDE = ("scalars.h", "products.h", "bytes.h", "helium.h")
# Compilers keep arrays this small in registers.
_STACK_BYTES = 32
_C_TYPES = re.compile(r"bool|u?int(8|16|32|64)|float(32|64)")
_DEFINITION = re.compile(r"^ +\w+\*? (\w+) = .*;$", re.MULTILINE)
_SHORT_LOOP = re.compile(r"for \(int32_t \w+ = 0; \w+ < (\d+); \+\+\w+\) \{\n.*;\n *\}")


def lower_c(functions: Mapping[str, Any]) -> tuple[bytes, dict[str, int]]:
    """One C file with every function, and each one's workspace."""
    target, workspaces = tvm.target.Target("c"), {}
    parts = [templating.find(f"codegen/{name}").read_text(encoding="utf-8") for name in _PRELUDE]
    with progress("generating C", len(functions), "kernel") as advance:
        for name, function in functions.items():
            with _refusals(name):
                plain, workspaces[name] = _plain(name, function, target)
                body = plain.body
                if FLAT not in function.attrs:
                    body = c_semantics.without_undefined_behaviour(body)
                module = tvm.IRModule({name: plain.with_body(c_semantics.printable(body))})
                source = tvm.get_global_func("target.build.c")(module, target).inspect_source()
            parts.append(_freestanding(name, source))
            advance(1)
    return "\n".join(parts).encode(), workspaces


def lower_llvm(functions: Mapping[str, Any], target: Any) -> tuple[bytes, dict[str, int]]:
    """One object file with every function, and each one's workspace. `target` is as TVM takes it."""
    target = tvm.target.Target(target)
    plain, workspaces = {}, {}
    for name, function in functions.items():
        if FLAT in function.attrs:
            raise UnsupportedInModelLibraryFormatError(
                f"Function {name} is a quantised kernel, which is written for C. Export it with target 'c'."
            )
        with _refusals(name):
            plain[name], workspaces[name] = _plain(name, function, target)
    with _refusals(", ".join(functions)), tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lib.o"
        tvm.get_global_func("target.build.llvm")(tvm.IRModule(plain), target).write_to_file(str(path))
        return path.read_bytes(), workspaces


@contextlib.contextmanager
def _refusals(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise UnsupportedInModelLibraryFormatError(
            f"Function {name} has no freestanding form: {reason}"
        ) from error


def _passes() -> list[Any]:
    blocks, loops = s_tir.transform, tirx.transform
    return [
        blocks.CanonicalizeLoop(),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.LowerOpaqueBlock(),
        loops.FlattenBuffer(),
        loops.NarrowDataType(32),
        loops.UnrollLoop(),
        loops.StmtSimplify(),
        loops.StorageRewrite(),
        loops.RemoveNoOp(),
    ]


def _plain(name: str, function: Any, target: Any) -> tuple[Any, int]:
    """The function over bare pointers, and the bytes of scratch that it needs."""
    for parameter in function.params:
        if not tirx.is_buffer_var(parameter):
            raise TypeError(f"its parameter {parameter.name} is not a tensor.")
        _size(parameter)
    flat = FLAT in function.attrs
    function = function.with_attr({"global_symbol": name, "target": target})
    if not flat:
        function = _at_offset_zero(function)
        function = function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, _serial)))
    module = tvm.IRModule({name: function})
    # This pass takes time that is exponential in a chain of bindings, and flat functions seldom need it.
    intrinsics = [tirx.transform.LowerIntrin()] if not flat or _floors(function.body) else []
    for step in [*([] if flat else _passes()), *intrinsics]:
        module = step(module)
    function = module[name] if flat else c_semantics.with_c_names(module[name])

    scratch = _pointer("scratch", "uint8")
    body, workspace = _into_scratch(function.body, scratch)
    pointers = [_pointer(buffer.name, str(buffer.dtype)) for buffer in function.params]
    views = [tirx.DeclBuffer(buffer, data=at) for buffer, at in zip(function.params, pointers, strict=True)]
    body = tirx.SeqStmt([*views, *tirx.stmt_list(body), tirx.Return(tirx.const(0, "int32"))])
    attributes = tvm.ir.make_node("ir.DictAttrs", global_symbol=name, target=target)
    return tirx.PrimFunc([*pointers, scratch], body, tvm.ir.PrimType("int32"), attributes), workspace


def _floors(body: Any) -> bool:
    """Whether there is a floor division, which C has no operator for."""
    found: list[Any] = []
    tvm_ffi.structural_walk(body, ((tirx.FloorDiv, tirx.FloorMod), found.append))
    return bool(found)


def _at_offset_zero(function: Any) -> Any:
    """TVMScript and `te.extern` may leave a buffer's offset to the caller, who passes whole tensors."""
    offsets = [each.elem_offset for each in function.params if isinstance(each.elem_offset, tirx.Var)]
    zeros = {each: tirx.const(0, c_semantics.dtype_of(each)) for each in offsets}
    return tvm_ffi.structural_map(function, (tirx.Var, lambda var: zeros.get(var, var)))


def _serial(loop: Any) -> Any:
    """There is no thread pool, and vectorising is left to the compiler."""
    if loop.kind == tirx.ForKind.THREAD_BINDING:
        raise ValueError(f"its loop {loop.loop_var.name} is bound to GPU threads.")
    if loop.kind in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, step=loop.step)


def _pointer(name: str, dtype: str) -> Any:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))


def _size(buffer: Any) -> int:
    if not _C_TYPES.fullmatch(str(buffer.dtype)):
        raise TypeError(f"{buffer.name} is {buffer.dtype}, which C99 has no type for.")
    if not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
        raise ValueError(f"{buffer.name} has the dynamic shape {list(buffer.shape)}.")
    return math.prod(int(extent) for extent in buffer.shape) * np.dtype(str(buffer.dtype)).itemsize


def _into_scratch(body: Any, scratch: Any) -> tuple[Any, int]:
    end = 0

    def place(allocation: Any) -> Any:
        nonlocal end
        buffer = allocation.buffer
        if _size(buffer) <= _STACK_BYTES and IN_SCRATCH not in allocation.annotations:
            return allocation
        start = aligned(end)
        end = start + _size(buffer)
        pointer = tirx.Var(buffer.name, tirx.buffer_data_pointer_type(buffer))
        address = tvm.ir.Call(
            "tirx.handle_add_byte_offset", [scratch, tirx.const(start, "int32")], ret_ty=pointer.ty
        )
        return tirx.SeqStmt([tirx.Bind(pointer, address), tirx.DeclBuffer(buffer, data=pointer)])

    return tvm_ffi.structural_map(body, (tirx.AllocBuffer, place)), end


def _freestanding(name: str, source: str) -> str:
    """Keep the definition, and the prototypes of the library functions that it calls."""
    head, _, definition = source.rpartition("TVM_DLL ")
    signature, _, body = definition.partition("\n")
    prototypes = dict.fromkeys(re.findall(r"^TVM_DLL (.*;)$", head, re.MULTILINE))
    external = [line for line in prototypes if HELPER_PREFIX not in line and f" {name}(" not in line]
    signature = f"TVMGEN_KERNEL {signature.replace('* ', ' *restrict ')}"
    return "\n".join([*external, signature, _with_unrolling(_without_warnings(body.rstrip())), ""])


def _with_unrolling(body: str) -> str:
    """Mark the long loops of one statement. The back end has no way to print a pragma."""
    return _SHORT_LOOP.sub(lambda loop: f"TVMGEN_UNROLL(8) {loop[0]}" if int(loop[1]) > 16 else loop[0], body)


def _without_warnings(body: str) -> str:
    """A value can lose its last use, as an index does on an axis of size 1."""
    uses = Counter(re.findall(r"\w+", body))
    return _DEFINITION.sub(lambda line: line[0] + (f" (void){line[1]};" if uses[line[1]] == 1 else ""), body)
