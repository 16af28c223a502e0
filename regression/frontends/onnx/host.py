"""CPU nodes: parts of the file, each cut out as a complete model."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from regression.core.ir import Node
from regression.core.result import Array
from regression.core.runtimes.onnx import OnnxSession
from regression.frontends.onnx import nodes
from regression.frontends.onnx.builder import Builder
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.trace import TracedModel
from regression.frontends.onnx.unsigned import without_saturation

# For each product, the position of its weights or second operand.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "DeformConv": 1, "QLinearConv": 3}
_MATRIX_PRODUCTS = (
    *("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "QGemm", "FusedMatMul", "FusedGemm"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"),
)
_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
_COUNTED = (*_CONVOLUTIONS, *_MATRIX_PRODUCTS, *_RECURRENT, "ConvTranspose", "Einsum", "Attention")
# The other operators of the standard that do far more than a few operations for each element.
_UNCOUNTED = ("DFT", "STFT", "Det", "RoiAlign", "GridSample")


def add_cpu_node(builder: Builder, head: Op, ops: Sequence[Op], reason: str) -> None:
    """One node for these of the file's, if any of their results is a tensor that others need."""
    traced, inside = builder.traced, {op.name for op in ops}
    outputs = [
        name
        for op in ops
        for name in op.outputs
        if name in builder.file.outputs
        or (name in traced.activations and any(each.name not in inside for each in traced.readers[name]))
    ]
    if outputs:
        _add(builder, head, ops, outputs, reason)


def add_constant_output(builder: Builder, name: str) -> None:
    op = builder.file.producers.get(name)
    head = op or Op(name, helper.make_node("Constant", [], [name]))
    _add(builder, head, [op] if op else [], [name], "its result is constant")


def _add(builder: Builder, head: Op, ops: Sequence[Op], outputs: list[str], reason: str) -> None:
    traced = builder.traced
    members = _with_hidden_sources(traced, ops)
    made = {name for op in members for name in op.outputs}
    read = [name for op in members for name in op.inputs if name in traced.activations and name not in made]
    # A node with no input would not know how many samples there are.
    inputs = list(dict.fromkeys(read)) or list(builder.file.inputs)[:1]
    model = _cut(traced, members, inputs, outputs).SerializeToString()
    counts = [_macs(traced, op) for op in members]
    node = Node(
        head.name,
        "cpu",
        tuple(builder.aliases.get(name, name) for name in inputs),
        tuple(builder.declare(name) for name in outputs),
        {"runtime": "onnx", "macs": None if None in counts else sum(filter(None, counts)), "reason": reason},
        {"model": np.frombuffer(model, np.uint8)},
        head.type,
        tuple(op.name for op in members if op is not head),
    )
    builder.add_node(node)


def evaluate(traced: TracedModel, op: Op, value: Array) -> Array:
    """A node's result with other float32 values as its first input."""
    source = helper.make_tensor_value_info(op.input_at(0), TensorProto.FLOAT, value.shape)
    result = onnx.ValueInfoProto(name=op.outputs[0])
    model = traced.file.assemble([op], [source], [result], _constants(traced, op.inputs[1:]))
    return OnnxSession(model.SerializeToString(), traced.file.path).run({source.name: value})[result.name]


def _with_hidden_sources(traced: TracedModel, ops: Sequence[Op]) -> list[Op]:
    """These nodes, and the producers of any value they read that cannot pass between nodes as a tensor."""
    found, pending = set(ops), list(ops)
    while pending:
        for name in pending.pop().inputs:
            source = traced.file.producers.get(name)
            visible = name in traced.activations or traced.constant(name) is not None
            if source and not visible and source not in found:
                found.add(source)
                pending.append(source)
    return [op for op in traced.file.ops if op in found] if len(found) > 1 else list(ops)


def _constants(traced: TracedModel, names: Sequence[str]) -> list[onnx.TensorProto]:
    stored = traced.file.initializers
    values = {name: traced.constant(name) for name in names}
    return [
        stored.get(name) or numpy_helper.from_array(value, name)
        for name, value in values.items()
        if value is not None
    ]


def _cut(traced: TracedModel, ops: list[Op], inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    """Real values enter and leave as float32, whatever their width in the file."""
    taken = {name for op in ops for name in (*op.inputs, *op.outputs)}
    made = {name for op in ops for name in op.outputs}
    before: list[Op] = []
    after: list[Op] = []

    def port(name: str, is_input: bool) -> onnx.ValueInfoProto:
        dtype, outer = traced.dtype(name), name
        element = helper.np_dtype_to_tensor_dtype(dtype)
        if dtype.kind == "f" and dtype != np.float32:
            outer = nodes.fresh(f"{name}/float32", taken)
            if is_input:
                before.append(Op(outer, helper.make_node("Cast", [outer], [name], to=element)))
            else:
                after.append(Op(outer, helper.make_node("Cast", [name], [outer], to=TensorProto.FLOAT)))
            element = TensorProto.FLOAT
        # Only the rank is declared, for the reason given in `ModelFile.with_outputs`.
        return helper.make_tensor_value_info(outer, element, [None] * len(traced.shape(name)))

    constants = _constants(traced, sorted((taken | {*outputs}) - made))
    ports = [port(name, True) for name in inputs], [port(name, False) for name in outputs]
    return without_saturation(traced.file.assemble([*before, *ops, *after], *ports, constants))


def _may_be_heavy(node: onnx.NodeProto) -> bool:
    """Outside the standard, only the quantised forms of light operators are known to be light."""
    is_known = (
        node.domain in ("", "ai.onnx")
        or node.op_type.startswith("QLinear")
        or node.op_type.endswith("uantizeLinear")
    )
    return node.op_type in (*_COUNTED, *_UNCOUNTED) or not is_known


def _macs(traced: TracedModel, op: Op) -> int | None:
    """None for work that we cannot count, such as that inside a subgraph, where no shapes are known."""
    if not any(map(_may_be_heavy, nodes.all_nodes([op.proto]))):
        return 0
    if not all(map(traced.has_value, (*op.inputs, *op.outputs))):
        return None
    kind = op.proto.op_type
    shapes = [traced.shape(name) if name else () for name in op.proto.input]
    results = math.prod(traced.shape(op.outputs[0]))
    if kind in _CONVOLUTIONS:
        return results * math.prod(shapes[_CONVOLUTIONS[kind]][1:])
    if kind == "ConvTranspose":
        return math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if kind in _MATRIX_PRODUCTS:
        return results * shapes[0][-2 if op.attribute("transA") else -1]
    if kind in _RECURRENT:
        return math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    if kind == "Attention" and not op.proto.domain and not any(op.proto.input[4:]):  # with no past
        return (math.prod(shapes[0]) + results) * shapes[1][-2]
    if kind == "Einsum":
        terms = op.attribute("equation").replace(" ", "").partition("->")[0].split(",")
        # Letters count from the right, which takes a leading ellipsis as one axis.
        pairs = (
            zip(term[::-1], shape[::-1], strict=False) for term, shape in zip(terms, shapes, strict=True)
        )
        return math.prod({letter: size for each in pairs for letter, size in each}.values())
    return None
