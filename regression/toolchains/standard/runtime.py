"""The `float` stage: the untouched file in its own runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, TypeVar

from regression import frontends
from regression.core import process
from regression.core.errors import ModelError, SettingsError
from regression.core.feeding import Feeder, stacked
from regression.core.ir import Tensor
from regression.core.result import Batch, Result, Tensors
from regression.core.validation import Table, within
from regression.frontends import FilePort, FloatRuntime
from regression.model import Model
from regression.model.contract import Backend, Runner
from regression.model.interface import twin_names

_BATCH_BYTES = 1 << 18  # of inputs, in one exchange with the runtime's process
_SAMPLES_FOR_A_CORE = 2
_T = TypeVar("_T")


class FloatRuntimeSettings(Table):
    threads: Annotated[int, within(1, 256)] = 1
    """How many threads the runtime uses."""
    provider: str | None = None
    """The execution provider of ONNX Runtime. By default it is the CPU's."""


class _File:
    """The file that runs, which may be a float twin with names and unit axes of its own."""

    def __init__(self, model: Model) -> None:
        self.model, path = model, model.float_path
        declared = frontends.describe(path)
        self.inputs = twin_names(model.description.inputs, declared.inputs, "input", path)
        self.shapes = {port.name: self._shape(port) for port in declared.inputs}
        self.description = frontends.describe(path, self.shapes)
        self.outputs = twin_names(model.description.outputs, self.description.outputs, "output", path)
        for port in self.description.outputs:
            self._require_alike(port, port.shape, model.outputs[self.outputs[port.name]].shape)

    def _shape(self, port: FilePort) -> tuple[int, ...]:
        ours: tuple[int, ...] = self.model.inputs[self.inputs[port.name]].shape
        sizes = ours if len(ours) == len(port.shape) else (1,) * len(port.shape)
        shape = tuple(our if size is None else size for size, our in zip(port.shape, sizes, strict=True))
        self._require_alike(port, shape, ours)
        return shape

    def _require_alike(self, port: FilePort, theirs: tuple[int | None, ...], ours: tuple[int, ...]) -> None:
        if [size for size in theirs if size != 1] != [size for size in ours if size != 1]:
            raise ModelError(
                f"float_model {self.model.float_path}: {port.name!r} has shape {list(theirs)}, "
                "and the model's "
                f"tensor has {list(ours)}. Name a float model with the same shapes and axis order."
            )

    def feeder(self) -> Feeder:
        """Its tensors go by the model's names and shapes, and by this file's types."""
        specs = {spec.name: spec for spec in (*self.model.inputs, *self.model.outputs)}

        def tensors(ports: Sequence[FilePort], names: Mapping[str, str]) -> list[Tensor]:
            ours = [specs[names[port.name]] for port in ports]
            return [
                Tensor(spec.name, spec.shape, port.dtype, port.quantization)
                for spec, port in zip(ours, ports, strict=True)
            ]

        inputs = tensors(self.description.inputs, self.inputs)
        size = max(
            _SAMPLES_FOR_A_CORE * process.cores(),
            _BATCH_BYTES // max(1, sum(tensor.spec.nbytes for tensor in inputs)),
        )
        outputs = tensors(self.description.outputs, self.outputs)
        return Feeder(inputs, outputs, self.model.state, size)

    def with_own_codes(self, inputs: Tensors) -> Tensors:
        """Codes of the model's scale become real values, unless this file has the same scale."""
        found, scales = dict(inputs), self.model.file_quantization
        for port in self.description.inputs:
            name = self.inputs[port.name]
            if name in scales and inputs[name].dtype.kind != "f" and scales[name] != port.quantization:
                found[name] = scales[name].dequantize(inputs[name])
        return found

    def step(self, runtime: FloatRuntime, part: Batch) -> Tensors:
        every_tensor = part.dump_level == 2
        samples = [
            {
                name: part.inputs[our][index, ...].reshape(self.shapes[name])
                for name, our in self.inputs.items()
            }
            for index in range(part.count)
        ]
        if self.model.streaming:
            if part.start == 0:
                runtime.reset()
            made = [runtime.run(sample, every_tensor) for sample in samples]
        else:
            made = runtime.run_each(samples, every_tensor)
        if every_tensor:
            made = [sample | tensors for sample, tensors in zip(samples, made, strict=True)]
        found = self.renamed(stacked(made, required=self.outputs))
        if self.model.float_path != self.model.path:
            for spec in (*self.model.inputs, *self.model.outputs):
                if spec.name in found:
                    found[spec.name] = found[spec.name].reshape(part.count, *spec.shape)
        return found

    def renamed(self, by_name: Mapping[str, _T]) -> dict[str, _T]:
        """Under the model's names, without a layer that happens to be called as one of its ports is."""
        ours = self.inputs | self.outputs
        taken = set(ours.values()) - ours.keys()
        return {ours.get(name, name): value for name, value in by_name.items() if name not in taken}


@contextlib.contextmanager
def _open(stage: str, model: Model) -> Iterator[Runner]:
    settings = FloatRuntimeSettings.parse(model.settings(stage), f"[backends.{stage}]")
    if model.interface.float_program and settings.provider not in (None, "CPUExecutionProvider"):
        raise SettingsError(f"[backends.{stage}]: a PyTorch program runs on the CPU. Remove `provider`.")
    file = _File(model)
    runtime = frontends.open_runtime(
        model.float_path, file.shapes, threads=settings.threads, provider=settings.provider
    )
    if program := model.interface.float_program:
        from regression.frontends.pytorch.runtime import PyTorchRuntime

        # The stages after this one run the export. Two quantised runtimes round differently.
        checks_export = model.float_path == model.path and not file.description.quantized
        runtime = PyTorchRuntime(program, settings.threads, runtime, checks_export=checks_export)
    feeder, scales = file.feeder(), file.renamed(runtime.quantization)

    def run(batch: Batch) -> Result:
        own = replace(batch, inputs=file.with_own_codes(batch.inputs))
        tensors = feeder.run(own, lambda part: file.step(runtime, part))
        return Result(
            fixed={name: values for name, values in tensors.items() if name in scales},
            floats={name: values for name, values in tensors.items() if name not in scales},
            quantization={name: scales[name] for name in tensors if name in scales},
            backend=runtime.name,
            details={"runtime": f"{runtime.name} {runtime.version}"},
            versions={runtime.distribution: runtime.version},
        )

    yield run


BACKEND = Backend(open=_open, stages=("float",), settings=FloatRuntimeSettings, applies=())
