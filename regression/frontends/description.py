"""What every frontend says about a model file, and how it runs one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from regression.core.result import Array, Quantization

Shapes = Mapping[str, Sequence[int]]


class NoKernelError(Exception):
    """This form of an operator stays on the host. The message is the reason that reports give."""


class FilePort(NamedTuple):
    """An input or output as the file types it. An unknown dimension is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Description:
    """`files` are the external data files, and `compiled` marks the output of a vendor's compiler.

    `other_signatures` names the entry points of a TFLite file that these inputs and outputs do not cover.
    """

    format: str
    inputs: tuple[FilePort, ...]
    outputs: tuple[FilePort, ...]
    quantized: bool = False
    files: tuple[Path, ...] = ()
    operators: Mapping[str, int] = field(default_factory=dict)
    compiled: bool = False
    other_signatures: tuple[str, ...] = ()
    has_variables: bool = False

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {port.name: tuple(size or 0 for size in port.shape) for port in self.inputs}

    def to_json(self, folder: Path) -> dict[str, Any]:
        """Files are stored relative to the model's folder, because equal models share a cache entry."""
        return vars(self) | {
            "inputs": [_port_to_json(port) for port in self.inputs],
            "outputs": [_port_to_json(port) for port in self.outputs],
            "files": [file.relative_to(folder).as_posix() for file in self.files],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], folder: Path) -> Description:
        parsed: dict[str, Any] = {
            "inputs": tuple(_port_from_json(*port) for port in stored["inputs"]),
            "outputs": tuple(_port_from_json(*port) for port in stored["outputs"]),
            "files": tuple(folder / name for name in stored["files"]),
            "other_signatures": tuple(stored["other_signatures"]),
        }
        return cls(**(stored | parsed))


def _port_to_json(port: FilePort) -> list[Any]:
    shape = [size if size is None else int(size) for size in port.shape]
    return [port.name, shape, port.dtype.name, port.quantization and port.quantization.to_json()]


def _port_from_json(name: str, shape: list[int | None], dtype: str, quantization: Any) -> FilePort:
    return FilePort(name, tuple(shape), np.dtype(dtype), quantization and Quantization.of(quantization))


class FloatRuntime(ABC):
    """A whole file in its own runtime. Samples have no leading axis, and tensors are typed as in the file."""

    name: str
    distribution: str
    version: str
    quantization: Mapping[str, Quantization]
    """The parameters of the integer tensors that it returns."""

    @abstractmethod
    def run_each(
        self, samples: Sequence[Mapping[str, Array]], every_tensor: bool = False
    ) -> list[dict[str, Array]]:
        """Samples that have nothing to do with each other: each starts from a reset."""

    def run(self, sample: Mapping[str, Array], every_tensor: bool = False) -> dict[str, Array]:
        """The next sample of a sequence."""
        return self.run_each([sample], every_tensor)[0]

    def reset(self) -> None:  # noqa: B027 (only a TFLite file has variables)
        """Forget any state that the model keeps between samples."""


class Cutter(Protocol):
    def write(self, path: Path, output: str, known: Collection[str] = ()) -> dict[str, str]:
        """Write the operators that make `output` from the model's inputs and the `known` tensors.

        All shapes are static. Returns, for each input of the new file, the model's tensor that feeds it.
        """


def shape_text(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
