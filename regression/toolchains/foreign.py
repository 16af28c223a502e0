"""What backends for other people's tools share: time limits, and tensors in the tools' own formats."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from regression.core import pairing
from regression.core.errors import DataError, SettingsError
from regression.core.feeding import Feeder
from regression.core.ir import Tensor
from regression.core.result import Array, Batch, Result, TensorSpec
from regression.core.validation import PositiveFloat
from regression.formats.layouts import TensorFormat
from regression.frontends import FilePort

Seconds = PositiveFloat | Literal["none"]


def seconds(limit: Seconds) -> float | None:
    return None if isinstance(limit, str) else limit


def port_formats(ports: Iterable[FilePort]) -> list[TensorFormat]:
    return [
        TensorFormat(
            port.name,
            tuple(1 if size is None else size for size in port.shape),
            port.dtype,
            port.quantization,
        )
        for port in ports
    ]


def in_order(specs: Sequence[TensorSpec], order: Sequence[str]) -> list[TensorSpec]:
    by_name = {spec.name: spec for spec in specs}
    if sorted(order) != sorted(by_name):
        raise SettingsError(f"output_order is {list(order)}. It must name each of {list(by_name)} once.")
    return [by_name[name] for name in order]


def pair(
    theirs: Sequence[TensorFormat], ours: Sequence[TensorSpec], kind: str, order: Sequence[str] | None = None
) -> list[TensorFormat]:
    """A toolchain's tensors, in its order, paired with the model's by name, or else by position."""
    names, known = [each.name for each in theirs], [spec.name for spec in ours]
    if len(names) != len(known):
        raise DataError(f"The toolchain has the {kind}s {names}, but the model has {known}.")
    paired = pairing.pair(names, known)
    if len(paired) < len(names):
        ours = in_order(ours, order) if order else ours
        if not order and any(names.index(their) != known.index(our) for their, our in paired.items()):
            raise DataError(
                f"The toolchain's {kind}s {names} match the model's {known} neither by name nor by position."
                + (" Set `output_order`." if kind == "output" else "")
            )
    else:
        ours = in_order(ours, list(paired.values()))
    return [tensor.renamed(spec.name, spec.shape) for tensor, spec in zip(theirs, ours, strict=True)]


def feeder(
    inputs: Iterable[TensorFormat],
    outputs: Iterable[TensorFormat],
    state: Mapping[str, str],
    size: int | None = None,
) -> Feeder:
    """It leaves inputs as they are, since a format quantises by its toolchain's convention as it encodes."""
    taken, made = (
        [Tensor(tensor.name, tensor.shape, tensor.dtype, tensor.quantization) for tensor in side]
        for side in (inputs, outputs)
    )
    return Feeder(taken, made, state, size, store=lambda values, _: values)


def sample_runner(
    inputs: Sequence[TensorFormat],
    outputs: Sequence[TensorFormat],
    state: Mapping[str, str],
    infer: Callable[[list[Array]], list[Array]],
) -> Callable[[Batch], Result]:
    """A runner for a real device, whose `infer` takes one sample's inputs and gives its outputs, in order."""
    feeding = feeder(inputs, outputs, state, size=1)
    scales = {tensor.name: tensor.quantization for tensor in outputs if tensor.quantization}

    def step(one: Batch) -> dict[str, Array]:
        made = infer([one.inputs[tensor.name][0] for tensor in inputs])
        return {tensor.name: values[None] for tensor, values in zip(outputs, made, strict=True)}

    return lambda batch: Result.of(feeding.run(batch, step), quantization=scales, emulated=False)
