"""The float stage of an ONNX file."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from regression.core import cache
from regression.core.errors import ModelError
from regression.core.result import Array, Quantization
from regression.core.runtimes.onnx import OnnxSession
from regression.frontends.description import Description, FloatRuntime, shape_text


class OnnxRuntime(FloatRuntime):
    name = distribution = "onnxruntime"

    def __init__(self, path: Path, description: Description, threads: int, provider: str | None) -> None:
        self._path = path
        self._description = description
        self._open = functools.partial(OnnxSession, origin=path, threads=threads, provider=provider)
        self.quantization = {}
        if description.quantized:
            copies = cache.entry("quantized", cache.digest(path, description.files), self._write_quantized)
            # The runtime's own option against 16-bit saturation is a graph optimisation. With those off, a
            # file that could saturate runs from an equivalent copy on unsigned codes.
            self._session = self._open(next(copies.glob("unsigned.onnx"), path))
            stored = json.loads((copies / "quantization.json").read_bytes())
            self.quantization = {name: Quantization.of(each) for name, each in stored.items()}
        else:
            self._session = self._open(path, rewrites="all")
        self.version = self._session.version

    def _write_quantized(self, folder: Path) -> None:
        """The parameters of the file's codes and, if any of its kernels could saturate, the unsigned copy."""
        from regression.frontends.onnx.codes import code_parameters
        from regression.frontends.onnx.file import ModelFile

        file = ModelFile.load(self._path)
        parameters = {name: each.to_json() for name, each in code_parameters(file).items()}
        (folder / "quantization.json").write_text(json.dumps(parameters), encoding="utf-8")
        model = file.with_outputs(file.outputs)
        if len(model.graph.node) > len(file.ops):
            (folder / "unsigned.onnx").write_bytes(model.SerializeToString())

    def run_each(
        self, samples: Sequence[Mapping[str, Array]], every_tensor: bool = False
    ) -> list[dict[str, Array]]:
        results = self._session.run_named(samples, [port.name for port in self._description.outputs])
        for outputs in results:
            self._check_shapes(outputs)
        if not every_tensor:
            return results
        return [
            {name: np.asarray(value) for name, value in sample.items()} | layers | outputs
            for sample, layers, outputs in zip(
                samples, self._instrumented.run_named(samples), results, strict=True
            )
        ]

    def _check_shapes(self, outputs: Mapping[str, Array]) -> None:
        for port in self._description.outputs:
            if outputs[port.name].shape != port.shape:
                raise ModelError(
                    f"Output {port.name!r} of {self._path} has shape {shape_text(port.shape)} for some "
                    f"inputs and {shape_text(outputs[port.name].shape)} for others. A device needs fixed "
                    "shapes: with `outputs`, cut the model before the node that depends on data."
                )

    @functools.cached_property
    def _instrumented(self) -> OnnxSession:
        path, shapes = self._path, self._description.input_shapes

        def content() -> bytes:
            from regression.frontends.onnx.editing import showing_layers

            return showing_layers(path, shapes)

        key = [path, self._description.files, shapes]
        return self._open(cache.file_entry("instrumented", "model.onnx", key, content))
