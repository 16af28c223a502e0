"""A model in ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from regression.core import process, versions
from regression.core.errors import ModelError, SettingsError
from regression.core.result import Array
from regression.core.worker import Remote

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_LARGE_BYTES = 1 << 16  # of a sample whose run outweighs the start of a thread
_LEVELS = {"none": "ORT_DISABLE_ALL", "basic": "ORT_ENABLE_BASIC", "all": "ORT_ENABLE_ALL"}
_FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
_NUMERIC = re.compile(r"tensor\((float|double|float16|bool|u?int(8|16|32|64))\)")


class OnnxSession:
    """`model` is a file or its content, and `origin` the file that its errors name.

    `rewrites` are the runtime's graph optimisations. It saves their result as `rewritten`, if that is given.
    """

    def __init__(
        self,
        model: Path | bytes,
        origin: Path | None = None,
        *,
        rewrites: Literal["none", "basic", "all"] = "none",
        threads: int = 1,
        provider: str | None = None,
        rewritten: Path | None = None,
    ) -> None:
        self._origin = origin or "the model"
        # One thread for each sample keeps its sums in one order, however many cores there are.
        self._width = process.spare_cores() if threads == 1 and provider is None else 1
        source = model if isinstance(model, bytes) else str(model.absolute())
        arguments = source, _LEVELS[rewrites], threads, provider, str(rewritten or "")
        label = f"{origin}: ONNX Runtime" if origin else "ONNX Runtime"
        self._remote = Remote(label, _InferenceSession, *arguments)
        try:
            version, inputs, outputs = self._remote.call("describe")
        except RuntimeError as error:
            raise ModelError(
                f"ONNX Runtime {versions.of('onnxruntime') or 'as installed'} cannot load {self._origin} on "
                f"{provider or 'the CPU'}: {_cause(error)}. Export the model again with standard operators, "
                "or update onnxruntime."
            ) from None
        self.version: str = version
        self.float_types = [_FLOATS.get(kind) for kind in inputs.values()]
        self._inputs = list(inputs)
        self.numeric_outputs: dict[str, tuple[str, list[int | str | None]]] = {
            name: (found[1], shape)
            for name, (kind, shape) in outputs.items()
            if (found := _NUMERIC.fullmatch(kind))
        }
        """The element type and the shape that the runtime infers, for each tensor of a NumPy type."""

    def reset(self) -> None:
        """ONNX has no variables."""

    def run(self, sample: Mapping[str, Array], names: Sequence[str] | None = None) -> dict[str, Array]:
        return self.run_named([sample], names)[0]

    def run_each(self, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
        feeds = [dict(zip(self._inputs, inputs, strict=True)) for inputs in samples]
        return [list(outputs.values()) for outputs in self.run_named(feeds)]

    def run_named(
        self, samples: Sequence[Mapping[str, Array]], names: Sequence[str] | None = None
    ) -> list[dict[str, Array]]:
        """For each sample the named outputs, or all that are tensors of a NumPy type."""
        wanted = list(self.numeric_outputs if names is None else names)
        feeds = [{name: np.asarray(value, order="C") for name, value in each.items()} for each in samples]
        is_large = any(sum(value.nbytes for value in feed.values()) >= _LARGE_BYTES for feed in feeds[:1])
        width = self._width if is_large else 1
        groups = (feeds[start : start + width] for start in range(0, len(feeds), width))
        try:
            parts = self._remote.call_each("run", ((group, wanted) for group in groups))
        except RuntimeError as error:
            shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in feeds[0].items())
            raise ModelError(
                f"ONNX Runtime cannot run {self._origin} on {shapes}: {_cause(error)}. "
                "Check the samples and [shapes] against the model."
            ) from None
        return [dict(zip(wanted, each, strict=True)) for part in parts for each in part]


def _cause(error: Exception) -> str:
    """The message without its status code and the C++ location that raised it."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^()]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text[:600].rstrip(".")


class _InferenceSession:
    """The part that lives in the worker. `model` is a path or the content."""

    def __init__(
        self, model: str | bytes, level: str, threads: int, provider: str | None, saved: str
    ) -> None:
        import onnxruntime

        self._version = onnxruntime.__version__
        chosen = _CPU if provider is None else _provider(provider, onnxruntime.get_available_providers())
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        options.optimized_model_filepath = saved
        # A model may have thousands of CPU nodes, each with a session that would keep its own arena.
        options.enable_cpu_mem_arena = isinstance(model, str)
        options.add_session_config_entry("session.load_model_format", "ONNX")
        self._session = onnxruntime.InferenceSession(model, options, [chosen], enable_fallback=0)
        if chosen not in self._session.get_providers():
            raise SettingsError(
                f"The execution provider {chosen} is installed but did not start. "
                "Check its driver and libraries, or remove `provider`."
            )

    def describe(self) -> tuple[str, dict[str, str], dict[str, tuple[str, list[int | str | None]]]]:
        """The version, which only the module knows, the inputs' types, and the outputs' types and shapes."""
        inputs = {port.name: port.type for port in self._session.get_inputs()}
        outputs = {port.name: (port.type, port.shape) for port in self._session.get_outputs()}
        return self._version, inputs, outputs

    def run(self, feeds: Sequence[Mapping[str, Array]], names: list[str]) -> list[list[Array]]:
        """Each sample on a thread of its own."""
        if len(feeds) == 1:
            return [self._session.run(names, feeds[0])]
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(feeds)) as threads:
            return list(threads.map(lambda feed: self._session.run(names, feed), feeds))


def _provider(wanted: str, available: list[str]) -> str:
    for name in available:
        if wanted.lower() in (name.lower(), name.lower().removesuffix("executionprovider")):
            return name
    raise SettingsError(
        f"The execution provider {wanted!r} is not in this ONNX Runtime, which has {', '.join(available)}. "
        "Install a build that has it, such as onnxruntime-gpu for CUDA, or remove `provider`."
    )
