"""From a file's operators to a source graph: device nodes where they are exact, CPU nodes for the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from regression.core.errors import ModelError
from regression.core.feeding import to_stored
from regression.core.result import Array
from regression.core.runtimes.tflite import open_tflite
from regression.frontends.description import NoKernelError
from regression.frontends.precision import better_on_host
from regression.frontends.tflite import (
    custom,
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    softmax,
    variables,
)
from regression.frontends.tflite.file import TfliteFile, integers
from regression.frontends.tflite.operation import Operation
from regression.frontends.tflite.runtime import has_state, is_quantized
from regression.graph import Graph, Node, ops, widening

TRANSLATORS = {
    kind: translator
    for family in (layers, recurrent, elementwise, movement, indexing)
    for kind, translator in family.TRANSLATORS.items()
}

_NEVER_CONSTANT = ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")
# How far a translation may be from LiteRT's result: in steps, or as a share of the largest float. LiteRT
# quantises the input of a float layer whose weights are integers, which costs it about 1%.
_CHECK_STEPS, _CHECK_SHARE = 4, 0.05


def read(file: TfliteFile, traced: Mapping[str, Array], force_float: Collection[str]) -> Graph:
    """`traced` has LiteRT's tensors for one sample, to check each translation against."""
    on_host: dict[str, str] = {}
    while True:
        reader = _TfliteReader(file, traced, on_host)
        if _has_hidden_resources(file):
            reader.add_whole_model()
        else:
            for operator in file.operators:
                reader.add(operator)
        graph = reader.graph()
        moves = {reader.origins[node]: reason for node, reason in better_on_host(graph).items()}
        # Forced nodes go last: the rules would otherwise leave on the device what they protect without them.
        moves = moves or {name: "it is listed in force_float" for name in force_float if name not in on_host}
        if not moves:
            widening.named(graph, "force_float", force_float)  # It refuses a name that is no node's.
            return graph
        on_host |= moves


def _has_hidden_resources(file: TfliteFile) -> bool:
    """Whether variables or tables are used other than by plain reads and writes in the main subgraph."""
    setups = {op.builtinOptions.initSubgraphIndex for op in file.of_kind("CALL_ONCE")}
    others = [each for n, each in enumerate(file.subgraphs) if n and n not in setups]
    users = [op for op in file.operators if any(file.is_resource(n) for n in integers(op.inputs) if n >= 0)]
    return any(file.kind(op) not in variables.ACCESSES for op in users) or any(
        file.kind(op) == "VAR_HANDLE" for each in others for op in each.operators
    )


class _TfliteReader:
    """`on_host` has reasons by output name. `origins` names the operator behind each translated node."""

    def __init__(self, file: TfliteFile, traced: Mapping[str, Array], on_host: Mapping[str, str]) -> None:
        self._file, self._traced, self._on_host = file, traced, on_host
        self.origins: dict[Node, str] = {}
        self._quantized = is_quantized(file)
        self._tensors = {tensor.name: tensor for tensor in map(file.tensor, file.inputs)}
        self.nodes: list[Node] = []

    def graph(self) -> Graph:
        file = self._file
        inputs, outputs = (
            tuple(dict.fromkeys(file.names[n] for n in ends)) for ends in (file.inputs, file.outputs)
        )
        tensors = {tensor.name: tensor for tensor in map(file.tensor, file.outputs)} | self._tensors
        known = {*inputs, *(name for name, tensor in tensors.items() if tensor.data is not None)}
        for needed, made in (*((node.inputs, node.outputs) for node in self.nodes), (outputs, ())):
            if missing := [name for name in needed if name not in known]:
                raise ModelError(
                    f"{file.path} is damaged: nothing computes {missing[0]!r} before it is read."
                )
            known.update(made)
        return Graph(tensors, tuple(self.nodes), inputs, outputs)

    def add(self, operator: Any) -> None:
        operation = Operation(self._file, operator, self._quantized)
        if operation.kind in variables.DECLARATIONS:
            return
        if operation.kind in variables.ACCESSES:
            self._add_variable_access(operation)
        elif not operation.outputs:
            raise ModelError(f"{self._file.path}: its {operation.kind} operator has no output.")
        elif not self._folded(operation):
            try:
                self._translate(operation)
            except NoKernelError as reason:
                self._add_cpu_node(operation, str(reason))

    def _folded(self, operation: Operation) -> bool:
        """Make constants of an operator's outputs, if they do not depend on the samples."""
        file = self._file
        if operation.kind == "SHAPE":
            results = [np.array(operation.operand(0).shape, operation.output.dtype)]
        elif operation.kind in _NEVER_CONSTANT or not all(
            n < 0 or file.is_constant(n) for n in operation.input_indices
        ):
            return False
        else:
            try:
                model = file.extract([operation.operator], [], operation.output_indices)
                results = open_tflite(model).run([])
            except (ModelError, RuntimeError, ValueError) as error:
                name = operation.output.name
                raise ModelError(f"{file.path}: the constant {name!r} cannot be computed: {error}") from None
        for index, values in zip(operation.output_indices, results, strict=True):
            file.set_constant(index, values)
        return True

    def _translate(self, operation: Operation) -> None:
        for tensor in operation.outputs:
            if tensor.name in self._on_host:
                raise NoKernelError(self._on_host[tensor.name])
        if operation.kind == "DEQUANTIZE" and self._only_ends_the_model(operation):
            # The output keeps its input's codes, which is how results are compared anyway.
            operation.emit("requantize", [operation.operand(0)])
        elif operation.kind in TRANSLATORS:
            try:
                TRANSLATORS[operation.kind](operation)
                if operation.micro_only:
                    operation.nodes[-1] = self._with_cpu_form(operation, operation.nodes[-1])
                else:
                    self._check(operation)
            except (ArithmeticError, AttributeError, IndexError, ValueError) as error:
                raise NoKernelError(f"its tensors and options do not fit each other ({error})") from None
        else:
            raise NoKernelError(f"there is no integer kernel for {operation.kind}")
        self.nodes.extend(operation.nodes)
        self.origins |= dict.fromkeys(operation.nodes, operation.output.name)
        self._tensors.update(operation.tensors)

    def _only_ends_the_model(self, operation: Operation) -> bool:
        index, source = operation.output_indices[0], operation.operand(0)
        from_device = any(source.name in node.outputs and not node.on_host for node in self.nodes)
        return from_device and not any(index in integers(each.inputs) for each in self._file.operators)

    def _check(self, operation: Operation) -> None:
        """Refuse a translation that does not compute what LiteRT did from the same inputs."""
        if not self._traced or any(node.on_host or "table" in node.arrays for node in operation.nodes):
            return
        graph = Graph(operation.tensors, (), (), ())
        values = {name: self._traced.get(name, tensor.data) for name, tensor in operation.tensors.items()}
        for node in operation.nodes:
            output, expected = graph.tensors[node.outputs[0]], values[node.outputs[0]]
            with np.errstate(all="ignore"):
                (result,) = ops.run_float(
                    node, graph, [np.asarray(values[name])[None] for name in node.inputs]
                )
            if expected is None:
                values[output.name] = result[0]
            elif _differs(to_stored(result, output)[0], expected):
                raise NoKernelError("its integer kernel would not compute what LiteRT does")

    def _with_cpu_form(self, operation: Operation, node: Node) -> Node:
        """The node with what replaces it on the platforms that follow LiteRT."""
        reason = "its kernel follows TFLite Micro, and this platform follows LiteRT"
        model, inputs, attrs = self._cut_out(operation, reason)
        cpu = {"inputs": self._declared(inputs), "attrs": attrs | {"runtime": "tflite", "follows": "LiteRT"}}
        return dataclasses.replace(
            node,
            attrs={**node.attrs, "micro_only": True, "litert_cpu": cpu},
            arrays={**node.arrays, "litert_model": np.frombuffer(model, np.uint8)},
        )

    def _add_cpu_node(self, operation: Operation, reason: str) -> None:
        model, inputs, attrs = self._cut_out(operation, reason)
        self._add_model(operation.kind, model, inputs, operation.output_indices, attrs)

    def _cut_out(self, operation: Operation, reason: str) -> tuple[bytes, list[int], dict[str, Any]]:
        """The operator as a model of its own, that model's inputs, and a CPU node's attributes."""
        file, operator = self._file, operation.operator
        inputs = file.fed(operator)
        model = file.extract(softmax.without_aborts(file, operator), inputs, operation.output_indices)
        attrs = {"reason": reason, "macs": layers.macs(operation), "stateful": file.has_variables(operator)}
        return model, inputs, attrs

    def add_whole_model(self) -> None:
        file = self._file
        counts = [layers.macs(Operation(file, operator, self._quantized)) for operator in file.operators]
        attrs = {
            "reason": "its subgraphs share variables or tables",
            "macs": sum(filter(None, counts)),
            "stateful": has_state(file),
        }
        self._add_model("MODEL", file.whole(), file.inputs, file.outputs, attrs)

    def _add_model(
        self, kind: str, model: bytes, inputs: Sequence[int], outputs: Sequence[int], attrs: dict[str, Any]
    ) -> None:
        read, made = self._declared(inputs), self._declared(outputs)
        try:
            session = open_tflite(model)
        except ModelError as error:
            advice = custom.advice(self._file, str(error))
            raise ModelError(
                f"{self._file.path}: node {made[0]!r} ({kind}) has no kernel. {error}{advice}"
            ) from None
        attrs |= {"runtime": "tflite", "stateful": attrs["stateful"] or session.stateful}
        attrs["follows"] = session.label
        self.nodes.append(
            Node(made[0], "cpu", read, made, attrs, {"model": np.frombuffer(model, np.uint8)}, kind)
        )

    def _declared(self, indices: Sequence[int]) -> tuple[str, ...]:
        tensors = [self._file.tensor(index) for index in indices]
        for tensor in tensors:
            if tensor.dtype.kind == "O":
                raise ModelError(
                    f"{self._file.path}: {tensor.name!r} does not hold numbers, which is not supported."
                )
            self._tensors[tensor.name] = tensor
        return tuple(tensor.name for tensor in tensors)

    def _add_variable_access(self, operation: Operation) -> None:
        """The host holds the variable, so that the layers around it stay on the device."""
        file, access = self._file, operation.operator
        variable = variables.name(file, access)
        inputs, outputs = (
            self._declared(operation.input_indices[1:]),
            self._declared(operation.output_indices),
        )
        tensor = self._tensors[(inputs + outputs)[0]]
        arrays = {"initial": variables.initial_value(file, access)} if outputs else {}
        name = outputs[0] if outputs else f"{variable}/write{len(self.nodes)}"
        attrs = {"runtime": "variable", "variable": variable, "real": tensor.dtype.kind == "f", "macs": 0}
        attrs["reason"] = "the host holds the model's variables"
        self.nodes.append(Node(name, "cpu", inputs, outputs, attrs, arrays, operation.kind))


def _differs(actual: Array, expected: Array) -> bool:
    finite = np.isfinite(expected)
    errors = np.abs(actual[finite].astype(np.float64) - expected[finite])
    if expected.dtype.kind != "f":
        return not np.all(errors <= _CHECK_STEPS)
    return not np.all(errors <= _CHECK_SHARE * np.abs(expected[finite]).max(initial=1e-6))
