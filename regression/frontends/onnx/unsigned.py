"""Shift the operands of integer kernels to uint8, where ONNX Runtime is exact on every CPU.

Without VNNI, x86 adds pairs of uint8 * int8 products in 16 bits and saturates. Adding 128 to codes and zero
point alike changes no result. The shift is chosen from the zero point's type, or the constant's own.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from regression.frontends.onnx import nodes

# The positions of (codes, zero point) for each operand, and of the output's zero point.
_OPERANDS: dict[str, tuple[list[tuple[int, int]], int | None]] = {
    "QLinearConv": ([(0, 2), (3, 5)], 7),
    "QLinearMatMul": ([(0, 2), (3, 5)], 7),
    "com.microsoft.QGemm": ([(0, 2), (3, 5)], 8),
    "ConvInteger": ([(0, 2), (1, 3)], None),
    "MatMulInteger": ([(0, 2), (1, 3)], None),
    "com.microsoft.MatMulIntegerToFloat": ([(0, 4), (1, 5)], None),
    "com.microsoft.DynamicQuantizeMatMul": ([(1, 3)], None),
}


def without_saturation(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, changed in place."""
    if any(nodes.type_of(node) in _OPERANDS for node in model.graph.node):
        _Shifter(model.graph).run()
    return model


class _Shifter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._names = nodes.defined(graph)
        self._nodes: list[onnx.NodeProto] = []
        types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
        types |= {each.name: each.data_type for each in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                types[node.output[0]] = node.attribute[0].t.data_type
        self._signed = {name for name, each in types.items() if each == TensorProto.INT8}

    def run(self) -> None:
        for original in self._graph.node:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            if nodes.type_of(node) in _OPERANDS:
                self._shift(node, *_OPERANDS[nodes.type_of(node)])
            else:
                self._nodes.append(node)
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)

    def _shift(self, node: onnx.NodeProto, operands: list[tuple[int, int]], result_zero: int | None) -> None:
        for codes, zero in operands:
            if self._signed.intersection([node.input[codes], *node.input[zero : zero + 1]]):
                node.input.extend([""] * (zero + 1 - len(node.input)))
                node.input[codes] = self._moved(node.input[codes], 128, TensorProto.UINT8)
                zero_point = node.input[zero] or self._constant(np.zeros((), np.int8))
                node.input[zero] = self._moved(zero_point, 128, TensorProto.UINT8)
        if result_zero is None or self._signed.isdisjoint(node.input[result_zero : result_zero + 1]):
            self._nodes.append(node)
            return
        node.input[result_zero] = self._moved(node.input[result_zero], 128, TensorProto.UINT8)
        result, node.output[0] = node.output[0], self._fresh()
        self._nodes.append(node)
        self._moved(node.output[0], -128, TensorProto.INT8, result)

    def _moved(self, name: str, offset: int, to: int, result: str = "") -> str:
        wide, added, result = self._fresh(), self._fresh(), result or self._fresh()
        self._nodes += [
            helper.make_node("Cast", [name], [wide], to=TensorProto.INT32),
            helper.make_node("Add", [wide, self._constant(np.array(offset, np.int32))], [added]),
            helper.make_node("Cast", [added], [result], to=to),
        ]
        return result

    def _constant(self, value: np.ndarray) -> str:
        name = self._fresh()
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _fresh(self) -> str:
        return nodes.fresh(f"unsigned {len(self._names)}", self._names)
