"""From the model that a user names to the file that is built. Each step leaves a copy in the cache."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regression import frontends
from regression.core import cache
from regression.core.errors import DataError, ModelError, SettingsError
from regression.core.files import C_SOURCES
from regression.core.progress import progress
from regression.frontends.description import Shapes


class ModelSource(NamedTuple):
    """If `path` is an export to ONNX, `program` is the PyTorch file that it was made from."""

    path: Path
    program: Path | None = None


def is_pytorch_object(given: object) -> bool:
    """Whoever holds one has imported torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(given, torch.nn.Module | torch.export.ExportedProgram)


def saved_program(given: Any, samples: Any, shapes: Shapes) -> Path:
    from regression.frontends.pytorch import modules

    return modules.saved(given, samples, shapes)


def prepare(
    path: Path,
    signature: str | None = None,
    outputs: Sequence[str] = (),
    *,
    takes_programs: Callable[[], bool] = lambda: False,
) -> ModelSource:
    """A PyTorch program is exported to ONNX, unless the toolchain `takes_programs`.

    That is asked only about a program, since the answer imports the toolchain.
    """
    path = unpacked(path)
    if signature is not None:
        path = _with_signature(path, signature)
    if outputs:
        path = frontends.ended_at(path, outputs)
    if frontends.is_program(path) and not takes_programs():
        from regression.frontends.pytorch import exported

        frontends.describe(path)  # PyTorch's own refusal says more than its exporter's.
        return ModelSource(exported(path), path)
    return ModelSource(path)


def unpacked(path: Path) -> Path:
    """The TFLite file in a C source. Any other path stays as it is."""
    if path.suffix.lower() not in C_SOURCES or not path.is_file():
        return path
    return cache.file_entry("unpacked", f"{path.stem}.tflite", path, lambda: _model_in(path))


def _with_signature(path: Path, signature: str) -> Path:
    from regression.frontends.tflite.editing import with_signature

    if frontends.describe(path).format != "tflite":
        raise SettingsError(f"{path} is no TFLite file, so it has no signatures. Remove `signature`.")
    return cache.file_entry(
        "signature", path.name, [path, signature], lambda: with_signature(path, signature)
    )


def _model_in(path: Path) -> bytes:
    from regression.formats import c_arrays

    try:
        with progress(f"reading {path.name}"):
            arrays = c_arrays.find(path, path.read_text("utf-8-sig", errors="replace"))
            models = {name: array for name, array in arrays.items() if array.first_bytes(8)[4:] == b"TFL3"}
            if len(models) == 1:
                return models.popitem()[1].parse().values.astype("uint8").tobytes()
    except DataError as error:
        raise ModelError(str(error)) from None
    if models:
        raise ModelError(f"{path} holds several models: {', '.join(models)}. Keep each in a file of its own.")
    raise ModelError(
        f"{path} holds no array with the bytes of a TFLite model. If it is a header, name the source file "
        "that defines the array. If it is generated code, name the model that it was generated from."
    )
