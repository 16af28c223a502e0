"""What to do about a custom operator that no runtime here has."""

from __future__ import annotations

from collections.abc import Iterable

from regression.core.ir import Node
from regression.frontends import endings
from regression.frontends.tflite.file import TfliteFile, integers

# Each of these stands for layers that a compiler has packed into one operator.
_COMPILED_FOR = {"edgetpu-custom-op": "the Edge TPU", "NeutronGraph": "NXP's Neutron NPU"}


def advice(file: TfliteFile, refusal: str) -> str:
    """The end of a message about a runtime's `refusal`. It is empty if that is about something else."""
    kind = next((kind for kind in map(file.kind, file.operators) if f"custom op: {kind}." in refusal), None)
    if kind is None:
        return ""
    if kind in _COMPILED_FOR:
        return (
            f"\nThe file was compiled for {_COMPILED_FOR[kind]}, so its layers cannot be read. "
            "Name the model that the compiler was run on."
        )

    def names(indices: Iterable[int] | None) -> tuple[str, ...]:
        return tuple(file.names[index] for index in integers(indices) if index >= 0)

    nodes = [Node("", file.kind(op), names(op.inputs), names(op.outputs)) for op in file.operators]
    blocking = [node for node in nodes if node.op == kind]
    ending = endings.advice(nodes, blocking, names(file.inputs), names(file.outputs))
    return f"\n{kind} is a custom operator. {ending}"
