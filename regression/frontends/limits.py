"""How large a model may be, and where the files with its weights may lie."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from regression.core import cache, process
from regression.core.errors import ModelError

_VARIABLE = "REGRESSION_MODEL_LIMIT"
_DEFAULT = "1G"
_MOST_AXES = 32
# All tensors of one sample may take this many times the limit on a file's size.
TENSOR_ALLOWANCE = 4
# Reading a model holds them for two samples, in the runtime's process and here, and compares them in float64.
_COPIES = 6


def check_size(path: Path, what: str, size: int, allowance: int = 1) -> None:
    """Refuse `size` bytes beyond `allowance` times the limit, before anything tries to hold them."""
    _require(path, what, size, allowance * _limit())


def check_files(model: Path, files: Collection[Path]) -> None:
    # A model that is itself a link, as in a Hugging Face cache, has its data beside the link's target.
    folders = (model.parent.resolve(), model.resolve().parent)
    for file in files:
        if "\0" in str(file) or not any(file.resolve().is_relative_to(folder) for folder in folders):
            raise ModelError(
                f"{model} names the external data {file}, which escapes the model's folder. "
                "Save the model again with its data beside it."
            )
        if not file.is_file():
            raise ModelError(
                f"{model} keeps weights in the external data file {file}, which is missing. "
                "Copy it there, under that name."
            )
    size = sum(each.stat().st_size for each in (model, *files))
    check_size(model, "with its external data it has", size)


def check_tensors(path: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    """`shapes` are those of one sample's tensors, each of which is held in float32 at some point."""
    total = TENSOR_ALLOWANCE * _limit()
    if not os.environ.get(_VARIABLE):
        total = int(min(total, process.memory() / _COPIES))
    sizes = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
    _require(path, "the tensors of one sample take", sum(sizes.values()), total)
    for name, shape in shapes.items():
        _require(path, f"the tensor {name!r} takes", sizes[name], total // TENSOR_ALLOWANCE)
        if len(shape) > _MOST_AXES:
            raise ModelError(
                f"{path}: the tensor {name!r} has {len(shape)} axes, and the limit is {_MOST_AXES}. "
                "Export the model without the axes of size 1."
            )


def _limit() -> int:
    return cache.parse_size(os.environ.get(_VARIABLE) or _DEFAULT)


def _require(path: Path, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(
            f"{path} is too large: {what} {size:,} bytes, and the size limit is {limit:,}. "
            f"Use a smaller model or smaller inputs, or raise {_VARIABLE}."
        )
