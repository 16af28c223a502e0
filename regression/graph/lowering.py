"""From a source graph and its parameters to the integer graph. The result is the same on any machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from regression.core.errors import BuildError
from regression.core.feeding import to_real
from regression.core.result import Quantization
from regression.graph import Graph, Node, Tensor, ops, ranges, sharing, unused_name, widening
from regression.graph.ops.base import parameters as parameters_of
from regression.graph.platforms import Platform
from regression.graph.segments import in_fewest_segments
from regression.graph.traits import Trait, has

_LOWERED = "lowered"
# XNNPACK leaves to LiteRT what it has no kernel for.
_PREFIXES = {"micro": (), "litert": ("litert_",), "xnnpack": ("litert_", "xnnpack_")}


def needs_calibration(graph: Graph) -> bool:
    """Whether the device computes on tensors for which the file gives no parameters."""
    return bool(sharing.groups(graph, {}, per_channel=False))


def lower(graph: Graph, platform: Platform, parameters: Mapping[str, Quantization]) -> Graph:
    """The integer graph. Tensors and nodes that are already integer stay as they are."""
    if all(node.on_host or node.attrs.get(_LOWERED) for node in graph.nodes):
        return graph
    return _Lowering(graph, platform, {**parameters, **sharing.inherited(graph)}).run()


class _Lowering:
    def __init__(self, source: Graph, platform: Platform, parameters: Mapping[str, Quantization]) -> None:
        self._source, self._platform, self._parameters = source, platform, parameters
        self._tensors = dict(source.tensors)
        self._graph = Graph(self._tensors, (), source.inputs, source.outputs)
        self._nodes: list[Node] = []
        self._node_names = {node.name for node in source.nodes}
        self._device_copies: dict[str, str] = {}

    def run(self) -> Graph:
        self._quantize_activations()
        for node in self._source.nodes:
            chosen = node if node.on_host else _for_kernels(node, self._platform.kernels)
            if chosen.on_host:
                self._nodes.append(chosen)
            else:
                self._add_device_node(chosen)
        nodes = in_fewest_segments(self._nodes)
        used = (name for node in nodes for name in node.inputs + node.outputs)
        names = (*self._source.inputs, *used, *self._source.outputs)
        return dataclasses.replace(
            self._graph, tensors={name: self._tensors[name] for name in names}, nodes=nodes
        )

    def _quantize_activations(self) -> None:
        """A float tensor from the host stays float if the host needs it too. The device then gets a copy."""
        source = self._source
        from_device = {node.outputs[0] for node in source.nodes if not node.on_host}
        for_host = {name for node in source.nodes if node.on_host for name in node.inputs}.union(
            source.outputs
        )
        for name in sharing.real_device_tensors(source):
            if name not in self._parameters:
                raise BuildError(
                    f"Tensor {name!r} has no quantisation parameters. Calibrate the model again."
                )
            if name in from_device or name not in for_host:
                self._tensors[name] = _quantized(self._tensors[name], self._parameters[name])

    def _add_device_node(self, node: Node) -> None:
        output = self._tensors[node.outputs[0]]
        keeps = ops.operator(node, self._graph).keeps_parameters
        shared = parameters_of(output) if has(node.op, Trait.MERGES) else None
        platform = widening.platform_of(node, self._platform)
        inputs = [self._on_device(name, shared, platform) for name in node.inputs]
        # TFLite copies codes whatever the parameters say. Elsewhere, a change of parameters is a node.
        converts = keeps and not node.attrs.get("tflite")
        if converts and shared:
            inputs = [self._converted(tensor, shared) for tensor in inputs]
        node = dataclasses.replace(node, inputs=tuple(tensor.name for tensor in inputs))
        if converts and not _has(output, parameters_of(inputs[0])):
            moved = self._copy(output, parameters_of(inputs[0]))
            self._emit(dataclasses.replace(node, outputs=(moved.name,)))
            self._emit(self._conversion("requantize", moved, output))
        else:
            self._emit(node)

    def _on_device(self, name: str, constant_parameters: Quantization | None, platform: Platform) -> Tensor:
        """The tensor in which the device reads `name`."""
        tensor = self._tensors[name]
        if tensor.dtype.kind != "f":
            return tensor
        if tensor.data is not None:
            own = ranges.covering(*ranges.finite_range(tensor.data), platform)
            return self._copy(tensor, constant_parameters or own)
        if name not in self._device_copies:
            copy = self._copy(tensor, self._parameters[name])
            self._nodes.append(self._conversion("quantize", tensor, copy))
            self._device_copies[name] = copy.name
        return self._tensors[self._device_copies[name]]

    def _converted(self, tensor: Tensor, parameters: Quantization) -> Tensor:
        if _has(tensor, parameters):
            return tensor
        copy = self._copy(tensor, parameters)
        if tensor.data is None:
            self._emit(self._conversion("requantize", tensor, copy))
        return copy

    def _copy(self, tensor: Tensor, parameters: Quantization) -> Tensor:
        name = unused_name(f"{tensor.name}/quantized", self._tensors)
        self._tensors[name] = dataclasses.replace(_quantized(tensor, parameters), name=name, internal=True)
        return self._tensors[name]

    def _conversion(self, op: str, source: Tensor, target: Tensor) -> Node:
        name = unused_name(target.name, self._node_names)
        self._node_names.add(name)
        return Node(name, op, (source.name,), (target.name,))

    def _emit(self, node: Node) -> None:
        lowered = ops.lower_node(node, self._graph, widening.platform_of(node, self._platform))
        self._nodes.append(lowered.changed({_LOWERED: True}))


def _for_kernels(node: Node, kernels: str) -> Node:
    """A TFLite node with another runtime's attributes and arrays in place of TFLite Micro's."""

    def chosen(entries: Mapping[str, Any]) -> dict[str, Any]:
        found = {key: value for key, value in entries.items() if not key.startswith(_PREFIXES["xnnpack"])}
        for prefix in _PREFIXES[kernels]:
            found |= {key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)}
        return found

    attrs, arrays = chosen(node.attrs), chosen(node.arrays)
    if cpu := attrs.get("cpu"):  # The device has no kernel for that runtime's arithmetic.
        model = {"model": arrays["model"]}
        return dataclasses.replace(
            node, op="cpu", inputs=tuple(cpu["inputs"]), attrs=cpu["attrs"], arrays=model
        )
    return dataclasses.replace(node, attrs=attrs, arrays=arrays)


def _has(tensor: Tensor, parameters: Quantization) -> bool:
    return tensor.quantization == parameters and tensor.dtype == parameters.dtype


def _quantized(tensor: Tensor, parameters: Quantization) -> Tensor:
    data = tensor.data
    if data is not None:
        data = np.asarray(parameters.quantize(to_real(data[None], tensor))[0])
    return dataclasses.replace(tensor, dtype=parameters.dtype, quantization=parameters, data=data)
