"""What PyTorch's exporter writes, in the form that vendors' importers read."""

from __future__ import annotations

import copy

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from regression.frontends.onnx import nodes
from regression.frontends.onnx.trace import dimensions

# The exporter writes no opset before 18, whose reductions TPU-MLIR refuses. Both go with this file format.
_OPSET, _IR_VERSION = 17, 8
# Attributes of opset 18, with the values at which they change nothing.
_NEUTRAL = {"antialias": 0, "keep_aspect_ratio_policy": b"stretch", "noop_with_empty_axes": 0}


def tidy(content: bytes) -> bytes:
    model = onnx.load_model_from_string(content)
    # Stack traces and versions would tie a golden to one machine.
    _clear_notes(model)
    model.ir_version, model.producer_version = _IR_VERSION, ""
    _name_nodes(model.graph)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Reshape" and not _holds_zero(constants.get(node.input[1])):
            _remove_attribute(node, "allowzero")  # nncase refuses it.
    older = _in_older_opset(model)
    try:
        onnx.checker.check_model(older)
    except onnx.checker.ValidationError:  # It has an operator or an option that came with opset 18.
        older = model
    return bytes(older.SerializeToString())


def _clear_notes(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                _clear_notes(part)


def _name_nodes(graph: onnx.GraphProto) -> None:
    """A layer gets the path of its module, such as `features.0`, and any other node its output's name."""
    taken: set[str] = set()
    for node in graph.node:
        modules = [name.removesuffix(".weight") for name in node.input if name.endswith(".weight")]
        node.name = nodes.fresh([*modules, *node.output][0], taken)


def _holds_zero(tensor: onnx.TensorProto | None) -> bool:
    return tensor is not None and not numpy_helper.to_array(tensor).all()


def _remove_attribute(node: onnx.NodeProto, name: str) -> None:
    for attribute in [attribute for attribute in node.attribute if attribute.name == name]:
        node.attribute.remove(attribute)


def _in_older_opset(original: onnx.ModelProto) -> onnx.ModelProto:
    """Whatever this leaves of opset 18 fails the checker."""
    model = copy.deepcopy(original)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: dimensions(value) for value in (*graph.input, *graph.value_info, *graph.output)}
    for node in graph.node:
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        for name, neutral in _NEUTRAL.items():
            if given.get(name) == neutral:
                _remove_attribute(node, name)
        is_reduction = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if is_reduction and node.input[-1] in constants and len(node.input) == 2:
            axes = numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(
                helper.make_attribute("axes", axes.ravel().tolist(), attr_type=onnx.AttributeProto.INTS)
            )
        if "num_outputs" in given and (shape := shapes.get(node.input[0])):
            _state_sizes(graph, node, shape[given.get("axis", 0)])
    read = {name for node in graph.node for name in nodes.reads(node)} | {port.name for port in graph.output}
    for listing in (graph.initializer, graph.value_info):
        for unread in [entry for entry in listing if entry.name in constants.keys() - read]:
            listing.remove(unread)
    for opset in model.opset_import:
        if opset.domain == "":
            opset.version = _OPSET
    return model


def _state_sizes(graph: onnx.GraphProto, split: onnx.NodeProto, length: int | None) -> None:
    """Equal parts, of which the last may be shorter."""
    if length is None:
        return
    part = -(-length // len(split.output))
    sizes = np.diff([*range(0, length, part), length]).astype(np.int64)
    graph.initializer.append(numpy_helper.from_array(sizes, f"{split.name}_sizes"))
    split.input.append(graph.initializer[-1].name)
    _remove_attribute(split, "num_outputs")
