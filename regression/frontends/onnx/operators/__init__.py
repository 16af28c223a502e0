"""ONNX operators as nodes of the source graph. A mapping raises `NoKernelError` for a form it cannot take."""

from __future__ import annotations

from regression.frontends.onnx import codes
from regression.frontends.onnx.builder import Builder, NodeSite, require
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.operators import quantized

MAPPINGS = quantized.FLOAT_MAPPINGS | quantized.MAPPINGS


def map_operator(builder: Builder, op: Op) -> None:
    require(op.type in MAPPINGS, f"{op.type} has no integer kernel")
    traced, site = builder.traced, NodeSite(builder, op, op.type)
    computed = [name for name in op.inputs if not traced.is_constant(name)]
    fixed = all(name in traced.activations for name in computed)
    require(fixed and not traced.activations.keys().isdisjoint(op.outputs), "its shapes depend on the data")
    if quantized.map_dynamic(site):
        return
    used = [name for name in op.outputs if traced.readers[name] or name in builder.file.outputs]
    results = [name for name in used if name in traced.activations]
    require(op.type == "Split" or results == op.outputs[:1], "its further outputs are used")
    if op.type in quantized.MAPPINGS or all(traced.dtype(name).kind == "f" for name in computed + results):
        MAPPINGS[op.type](site)
    elif op.type in codes.MOVES:
        quantized.require_same_codes(site, results)
        MAPPINGS[op.type](site)
    else:
        quantized.map_on_codes(site)
