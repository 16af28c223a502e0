"""Edited copies of an ONNX file."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from regression.core.errors import SettingsError
from regression.core.ir import Graph
from regression.core.result import TensorSpec
from regression.core.runtimes.onnx import OnnxSession
from regression.frontends import endings, walks
from regression.frontends.description import Shapes
from regression.frontends.onnx import codes, nodes
from regression.frontends.onnx.file import ModelFile
from regression.frontends.onnx.trace import trace


def write_static(
    path: Path, target: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, int]:
    file = ModelFile.load(path)
    shapes = {spec.name: spec.shape for spec in inputs}
    model = file.with_shapes(shapes, [_declared(spec) for spec in outputs])
    _keep_origin(file, model)
    target.write_bytes(onnx.shape_inference.infer_shapes(model, data_prop=True).SerializeToString())
    return {}


def showing_layers(path: Path, shapes: Shapes) -> bytes:
    """For ONNX Runtime, with every computed tensor of a fixed shape as an output."""
    traced = trace(ModelFile.load(path), shapes)
    file = traced.file
    layers = [name for name in traced.activations if name in file.original_names and name not in file.inputs]
    return bytes(file.with_outputs(layers or file.outputs).SerializeToString())


def end_at(path: Path, target: Path, outputs: Sequence[str]) -> Sequence[Path]:
    """Dynamic dimensions stay so. Returns the data files that went into the copy."""
    file = ModelFile.load(path)
    endings.require_computed(outputs, file.producers, path.name)
    ops = walks.behind(file.ops, outputs)
    read = {name for op in ops for name in op.inputs}
    inputs = [port for name, port in file.inputs.items() if name in read]
    model = file.assemble(ops, inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    domains = {"", *(node.domain for node in nodes.all_nodes(model.graph.node))}
    for opset in [opset for opset in model.opset_import if opset.domain not in domains]:
        model.opset_import.remove(opset)
    # The runtime knows the types of more operators' results than the onnx package does.
    inferred = OnnxSession(model.SerializeToString(), path).numeric_outputs
    for port in model.graph.output:
        if port.name not in inferred:
            raise SettingsError(
                f"outputs: {port.name!r} of {path.name} is no tensor of numbers. Name another."
            )
        element, shape = inferred[port.name]
        kind = onnx.TensorProto.DataType.Value(element.upper())
        port.CopyFrom(helper.make_tensor_value_info(port.name, kind, shape or None))
    _keep_origin(file, model)
    target.write_bytes(model.SerializeToString())
    return file.files


def _keep_origin(file: ModelFile, model: onnx.ModelProto) -> None:
    """Importers name their results after the graph, and some go by who exported the file."""
    model.graph.name = file.model.graph.name
    model.producer_name, model.producer_version = file.model.producer_name, file.model.producer_version
    model.metadata_props.extend(file.model.metadata_props)


def _declared(spec: TensorSpec) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)


class OnnxCutter:
    """A QDQ file keeps a tensor's scale in the nodes around it, so a cut end gets a pair of its own."""

    def __init__(self, path: Path, graph: Graph) -> None:
        self._file, self._graph = ModelFile.load(path), graph
        self._traced = trace(self._file, {name: graph.tensors[name].shape for name in graph.inputs})

    def write(self, path: Path, output: str, known: Collection[str] = ()) -> dict[str, str]:
        file, taken = self._file, nodes.defined(self._file.model.graph)
        ops = walks.behind(file.ops, [output], {*file.inputs, *known} - {output})
        model = file.assemble(ops, [], [self._port(output, output)])
        graph = model.graph
        if self._is_scaled_float(output) and ops[-1].type not in codes.DEQUANTIZE:
            real = nodes.fresh(f"{output}_real", taken)
            graph.node[-1].output[list(ops[-1].proto.output).index(output)] = real
            graph.node.extend(self._pair(graph, real, output, taken))
        needed = {name for op in ops for name in op.inputs} - {name for op in ops for name in op.outputs}
        fed: dict[str, str] = {}
        pairs: list[onnx.NodeProto] = []
        for name in (*file.inputs, *file.producers):
            if name in needed:
                port = name
                if name not in file.inputs and self._is_scaled_float(name):
                    port = nodes.fresh(f"{name}_real", taken)
                    pairs += self._pair(graph, port, name, taken)
                graph.input.append(self._port(port, name))
                fed[port] = name
        for position, node in enumerate(pairs):
            graph.node.insert(position, node)
        onnx.save(model, path)
        return fed

    def _port(self, name: str, tensor: str) -> onnx.ValueInfoProto:
        return _declared(TensorSpec(name, self._traced.shape(tensor), self._traced.dtype(tensor)))

    def _is_scaled_float(self, name: str) -> bool:
        parameters = self._graph.tensors[name].quantization
        is_code = parameters is not None and parameters.dtype.name in codes.CODE_TYPES
        return is_code and self._traced.dtype(name).kind == "f"

    def _pair(
        self, graph: onnx.GraphProto, source: str, tensor: str, taken: set[str]
    ) -> list[onnx.NodeProto]:
        """The nodes that round `source` to the codes of `tensor`. Their constants are added to `graph`."""
        parameters = self._graph.tensors[tensor].quantization
        assert parameters is not None
        scale, zero, coded = (
            nodes.fresh(f"{tensor}_{part}", taken) for part in ("scale", "zero_point", "codes")
        )
        graph.initializer.append(numpy_helper.from_array(parameters.scale.astype(np.float32), scale))
        graph.initializer.append(
            numpy_helper.from_array(parameters.zero_point.astype(parameters.dtype), zero)
        )
        domain = next((op.proto.domain for op in self._file.ops if op.type in codes.DEQUANTIZE), "")
        return [
            helper.make_node("QuantizeLinear", [source, scale, zero], [coded], domain=domain or None),
            helper.make_node("DequantizeLinear", [coded, scale, zero], [tensor], domain=domain or None),
        ]


cutter = OnnxCutter
