"""A PyTorch program for other people's tools, which fix its shapes as they trace it again."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from regression.core.errors import SettingsError
from regression.core.result import TensorSpec


def write_static(
    path: Path, target: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, int]:
    shutil.copyfile(path, target)
    return {}


def end_at(path: Path, target: Path, outputs: Sequence[str]) -> None:
    raise SettingsError(
        f"`outputs` cuts ONNX and TFLite files, and {path} is a PyTorch program. Return those tensors from "
        "`forward`, and remove the key."
    )
