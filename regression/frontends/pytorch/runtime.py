"""The float stage of a PyTorch program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regression.core import cache
from regression.core.compare import Rule, Values, compare
from regression.core.errors import ModelError
from regression.core.feeding import stacked
from regression.core.result import Array, Result
from regression.core.runtimes.pytorch import pytorch
from regression.frontends.description import FloatRuntime

# Two float runtimes differ by 100 dB or so, and 8-bit quantisation would hide all above 40.
_EXPORT_RULE = Rule(min_snr_db=60)


def call(path: Path, function: str, *arguments: object) -> Any:
    torch = pytorch()
    try:
        return torch.call(function, path.absolute(), cache.digest(path), *arguments)
    except RuntimeError as error:
        raise ModelError(f"PyTorch {torch.versions['torch']} cannot run {path}: {error}.") from None


class PyTorchRuntime(FloatRuntime):
    """With the runtime of its ONNX `export`, layers come from that, under the names that other stages use.

    If it `checks_export`, that must also give PyTorch's outputs.
    """

    name, distribution = "pytorch", "torch"

    def __init__(
        self, path: Path, threads: int, export: FloatRuntime | None = None, *, checks_export: bool = False
    ) -> None:
        self._path, self._threads, self._export, self._checks_export = path, threads, export, checks_export
        self.version = pytorch().versions["torch"]
        self.quantization = export.quantization if export else {}

    def run_each(
        self, samples: Sequence[Mapping[str, Array]], every_tensor: bool = False
    ) -> list[dict[str, Array]]:
        own_layers = every_tensor and self._export is None
        results: list[dict[str, Array]] = call(self._path, "run", samples, own_layers, self._threads)
        if self._export is None or not (every_tensor or self._checks_export):
            return results
        exported = self._export.run_each(samples, every_tensor)
        if self._checks_export:
            self._require_alike(results, exported)
        return [layers | outputs for layers, outputs in zip(exported, results, strict=True)]

    def _require_alike(self, own: list[dict[str, Array]], exported: list[dict[str, Array]]) -> None:
        for name in own[0]:
            expected, actual = (
                Values.of(Result(floats=stacked([{name: tensors[name]} for tensors in side])), name)
                for side in (own, exported)
            )
            if not (found := compare(expected, actual, _EXPORT_RULE)):
                raise ModelError(
                    f"The export of {self._path} to ONNX does not compute what PyTorch does, at output "
                    f"{name!r}: {found.message.rstrip('.')}. Write the operator at fault in another way, or "
                    "give an ONNX file of your own as `model` and this program as `float_model`."
                )
