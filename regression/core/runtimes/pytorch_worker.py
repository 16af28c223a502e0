"""What runs in PyTorch's process. It travels as source, so it imports nothing of ours.

torch is imported only by the calls that need it, since that takes seconds. A module that is given in Python
is in the user's process already, and `save` is called there.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import inspect
import io
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from regression.core.messages import Parent

_OPSET = 18  # the oldest that PyTorch's exporter writes
_FOLDED_INTO = ("aten.conv1d", "aten.conv2d", "aten.conv_transpose1d", "aten.conv_transpose2d", "aten.linear")


def load(path: str) -> Any:
    import torch

    with contextlib.suppress(ImportError):  # This registers the operators of a quantised program.
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    with Path(path).open("rb") as file:  # Given a name, torch minds its suffix.
        return torch.export.load(file)


def _operator(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", ""))


def _parameter(node: Any) -> str:
    """Its name in `forward`. The graph renames one that would hide a built-in, such as `input`."""
    plain: str = node.name.removesuffix("_1")
    return plain if hasattr(builtins, plain) else str(node.name)


class _TorchProgram:
    def __init__(self, path: str) -> None:
        import torch

        self.exported = load(path)
        # The guards would refuse a batch of one, where the batch was exported as dynamic.
        takes_guards = "check_guards" in inspect.signature(self.exported.module).parameters
        self.module = self.exported.module(**({"check_guards": False} if takes_guards else {}))
        graph = self.module.graph
        # An argument that is no tensor is a constant of the program.
        self.arguments = {
            _parameter(node): node.meta.get("val") for node in graph.find_nodes(op="placeholder")
        }
        self.inputs = {name: value for name, value in self.arguments.items() if torch.is_tensor(value)}
        self.outputs = self._named_outputs(graph.find_nodes(op="output")[0].args[0])

    def _named_outputs(self, results: Sequence[Any]) -> dict[str, Any]:
        """By the keys of the dict that `forward` returns, or else by the nodes that make them."""
        import torch
        from torch.utils import _pytree

        if not all(torch.is_tensor(getattr(node, "meta", {}).get("val")) for node in results):
            raise TypeError("it returns something that is no tensor. Return only tensors from `forward`")
        names = [node.name for node in results]
        returned = _pytree.tree_unflatten(names, self.exported.call_spec.out_spec)
        if isinstance(returned, Mapping) and all(isinstance(name, str) for name in returned.values()):
            names = [str(key) for key in returned]
        outputs = {}
        for name, node in zip(names, results, strict=True):
            while name in outputs or name in self.inputs:
                name += "_out"
            outputs[name] = node
        return outputs

    def run(self, sample: Mapping[str, Any], every_tensor: bool = False) -> dict[str, Any]:
        import torch

        layers = {}

        class Recorder(torch.fx.Interpreter):  # type: ignore[misc]
            def run_node(self, node: Any) -> Any:
                value = super().run_node(node)
                if every_tensor and _operator(node) and torch.is_tensor(value):
                    layers[_layer_name(node)] = value.clone()  # A later node may work in place.
                return value

        given = self.arguments | {name: torch.tensor(values) for name, values in sample.items()}
        with torch.no_grad():
            results = Recorder(self.module).run(*given.values(), enable_io_processing=False)
        inner = {name: value for name, value in layers.items() if value.dtype == torch.float32}
        for node in self.outputs.values():
            inner.pop(_layer_name(node), None)
        found = inner | dict(zip(self.outputs, results, strict=True))
        return {name: value.detach().numpy() for name, value in found.items()}


def _layer_name(node: Any) -> str:
    """Quantisers fold a batch norm into the layer before it, which then stands for both."""
    if _operator(node) == "aten.batch_norm":
        source = node.args[0]
        if _operator(source) in _FOLDED_INTO and len(source.users) == 1:
            return str(source.name)
    return str(node.name)


@functools.lru_cache(maxsize=4)
def _program(path: str, digest: str) -> _TorchProgram:
    return _TorchProgram(path)


def _port(name: str, value: Any) -> tuple[str, list[int | None], str]:
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return name, shape, str(value.dtype).removeprefix("torch.")


def describe(path: str, digest: str, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    program = _program(path, digest)
    nodes = program.module.graph.nodes
    inputs = [_port(name, value) for name, value in program.inputs.items()]
    inputs = [(name, list(shapes.get(name, shape)), dtype) for name, shape, dtype in inputs]
    outputs = [_port(name, node.meta["val"]) for name, node in program.outputs.items()]
    if not any(None in shape for _, shape, _ in inputs):
        random = np.random.default_rng(0)
        sample = {name: random.uniform(0, 1, shape).astype(dtype) for name, shape, dtype in inputs}  # type: ignore[arg-type]
        outputs = [_port(name, value) for name, value in _run_twice(program, sample).items()]
    return {"inputs": inputs, "outputs": outputs, "operators": Counter(filter(None, map(_operator, nodes)))}


def _run_twice(program: _TorchProgram, sample: Mapping[str, Any]) -> dict[str, Any]:
    """No stage after `float` could follow a program that draws random numbers or changes its own buffers."""

    def buffers() -> list[bytes]:
        return [buffer.numpy().tobytes() for buffer in program.module.buffers()]

    before = buffers()
    first, second = program.run(sample), program.run(sample)
    if buffers() != before or any(first[name].tobytes() != second[name].tobytes() for name in first):
        _program.cache_clear()
        raise ValueError(
            "it draws random numbers or changes its own buffers, as in training. Call `eval()` before "
            "`torch.export.export`, and pass any state as inputs and outputs, which `[state]` connects"
        )
    return first


def run(
    path: str, digest: str, samples: Sequence[Mapping[str, Any]], every_tensor: bool, threads: int
) -> list[dict[str, Any]]:
    import torch

    torch.set_num_threads(threads)
    return [_program(path, digest).run(sample, every_tensor) for sample in samples]


def to_onnx(path: str, digest: str) -> bytes:
    import torch

    program = _program(path, digest)
    names = {"input_names": list(program.inputs), "output_names": list(program.outputs)}
    exported = torch.onnx.export(load(path), opset_version=_OPSET, dynamo=True, verbose=False, **names)
    return bytes(exported.model_proto.SerializeToString())


def save(module: Any, example: Mapping[str, Any]) -> bytes:
    """The content of a `.pt2` file. `example` has arrays for the first parameters of `forward`, in order.

    Equal modules give equal bytes on any machine, whatever the example's values, so that goldens hold.
    """
    import torch

    content = io.BytesIO()
    if not isinstance(module, torch.export.ExportedProgram):
        module = torch.export.export(
            module, tuple(torch.tensor(np.zeros_like(values)) for values in example.values())
        )
        for node in module.graph.nodes:
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    torch.export.save(module, content)
    return content.getvalue()


def from_source(source: str, constants: Mapping[str, Any], example: Mapping[str, Any]) -> bytes:
    """As `save`, for the text of a `forward` function, which finds the `constants` on `self`."""
    import torch

    scope = {"torch": torch, "F": torch.nn.functional}
    exec(source, scope)
    module = type("Generated", (torch.nn.Module,), {"forward": scope["forward"]})()
    for name, values in constants.items():
        module.register_parameter(name, torch.nn.Parameter(torch.tensor(values), requires_grad=False))
    return save(module.eval(), example)


def versions() -> dict[str, str]:
    found = {}
    for package in ("torch", "onnxscript", "onnx-ir", "onnx"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _cause(error: BaseException) -> str:
    """The exporter wraps the cause in pages of advice on filing a report."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:600].rstrip(".") or type(error).__name__


def serve(parent: Parent) -> None:
    warnings.simplefilter("ignore")
    parent.send(versions())
    for name, arguments in parent:
        try:
            parent.send({"result": globals()[name](*arguments)})
        except Exception as error:
            parent.send({"error": _cause(error)})
