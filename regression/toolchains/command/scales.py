"""A toolchain's own scales: an `ioinfo.json`, or `{tensor: {scale, zero_point, axis, dtype}}`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regression.core.errors import DataError
from regression.core.result import Quantization
from regression.formats.layouts import TensorFormat, ioinfo
from regression.model import Model
from regression.toolchains import foreign
from regression.toolchains.command import building
from regression.toolchains.command.settings import CommandSettings


def read(model: Model, owner: CommandSettings, chip: str | int | None = None) -> dict[str, TensorFormat]:
    """The tensors in the `scales` file of `owner`, under the model's names and in the toolchain's order.

    An inner layer has no shape yet: the file gives none.
    """
    assert owner.scales
    path = building.locate(model, "scales", owner.scales)
    return read_file(model, path, chip or owner.chip or "720", owner.output_order)


def read_file(
    model: Model, path: Path, chip: str | int, output_order: list[str] | None = None
) -> dict[str, TensorFormat]:
    document = ioinfo.read_json(path)
    info = ioinfo.parse_ioinfo(document, chip, str(path)) if ioinfo.is_ioinfo(document) else None
    try:
        if info is None:
            return _plain(model, document)
        inputs = foreign.pair(info.inputs, model.inputs, "input")
        outputs = foreign.pair(info.outputs, model.outputs, "output", output_order)
        return {each.name: each for each in inputs + outputs}
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _plain(model: Model, document: Any) -> dict[str, TensorFormat]:
    if not isinstance(document, Mapping) or not document:
        raise DataError('Expected an ioinfo, or {"tensor": {"scale": ..., "zero_point": ...}, ...}.')
    shapes = {spec.name: spec.shape for spec in (*model.inputs, *model.outputs)}
    found = {}
    for name in [*(name for name in shapes if name in document), *document]:
        try:
            quantization = Quantization.of(document[name])
        except DataError as error:
            raise DataError(f"{name!r}: {error}") from None
        if quantization.dtype.kind not in "iu":
            raise DataError(f"{name!r}: codes have an integer dtype; found {quantization.dtype}.")
        found[name] = TensorFormat(name, shapes.get(name, ()), quantization.dtype, quantization)
    return found
