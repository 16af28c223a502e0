"""Which file holds which tensor in a sample's folder, and how."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regression.core import text
from regression.core.errors import NotApplicableError, SettingsError
from regression.core.files import file_stem
from regression.core.result import Quantization, TensorSpec
from regression.formats.layouts import TensorFormat, files
from regression.model import Model
from regression.toolchains import foreign
from regression.toolchains.command.settings import CommandSettings


@dataclass(frozen=True)
class TensorFile:
    """What a template sees of a tensor. As text it is the file's path."""

    tensor: TensorFormat
    format: str
    index: int
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __getitem__(self, key: str) -> Any:
        """Jinja2 tries this for an attribute that the class lacks."""
        tensor, quantization = self.tensor, self.tensor.quantization
        known: dict[str, Any] = {
            "name": tensor.name,
            "shape": list(tensor.shape),
            "size": math.prod(tensor.shape),
            "dtype": "float32" if files.holds_floats(self.format) else tensor.dtype.name,
            "layout": self.format if self.format not in files.FORMATS else tensor.layout,
        }
        return (known if quantization is None else quantization.to_json() | known)[key]

    def under(self, folder: Path) -> TensorFile:
        return replace(self, path=folder / self.path)


@dataclass(frozen=True)
class SampleFiles:
    inputs: list[TensorFile]
    outputs: list[TensorFile]
    layers: list[TensorFile]


def plan(
    stage: str, model: Model, settings: CommandSettings, stored: Mapping[str, TensorFormat], with_layers: bool
) -> SampleFiles:
    """Paths are relative to a sample's folder. `stored` holds the toolchain's own formats, if it has any."""
    scales = model.file_quantization if stored or stage == "float" else model.quantization

    def formats(specs: Iterable[TensorSpec]) -> list[TensorFormat]:
        return [_format(spec, stored, scales.get(spec.name), settings.chip) for spec in specs]

    inputs = _ordered(model.inputs, stored)
    outputs = _ordered(model.outputs, stored)
    if settings.output_order:
        outputs = foreign.in_order(model.outputs, settings.output_order)
    inner = _layers(stage, model) if with_layers and settings.layer_file else []
    layer_format = settings.layer_format or settings.output_format
    found = SampleFiles(
        _named(formats(inputs), settings.input_format, settings.input_file),
        _named(formats(outputs), settings.output_format, settings.output_file),
        _named(formats(inner), layer_format, settings.layer_file or ""),
    )
    _check_distinct(found)
    if stored:
        for each in found.inputs + found.outputs:
            require_scale(each)
    return found


def require_scale(file: TensorFile) -> None:
    if file.tensor.dtype.kind == "f" and not files.holds_floats(file.format) and not file.tensor.layout:
        raise SettingsError(
            f"The toolchain gives no scale for {file.tensor.name!r}, so its codes have no meaning. Add it to "
            "the `scales` file, or use a float- format."
        )


def _ordered(specs: Iterable[TensorSpec], stored: Mapping[str, TensorFormat]) -> list[TensorSpec]:
    """In the toolchain's order where its file lists them all, else in the model's."""
    listed, positions = list(specs), list(stored)
    if all(spec.name in stored for spec in listed):
        listed.sort(key=lambda spec: positions.index(spec.name))
    return listed


def _format(
    spec: TensorSpec, stored: Mapping[str, TensorFormat], scale: Quantization | None, chip: str | int | None
) -> TensorFormat:
    found = stored.get(spec.name) or TensorFormat(*spec[:2], scale.dtype if scale else spec.dtype, scale)
    return replace(found, shape=spec.shape, chip=str(chip or found.chip))


def _layers(stage: str, model: Model) -> list[TensorSpec]:
    """The inner tensors, in graph order."""
    try:
        graph = model.source_graph if stage == "float" else model.graph
    except NotApplicableError:
        graph = model.source_graph
    tensors = [graph.tensors[name] for node in graph.nodes for name in node.outputs]
    return [each.spec for each in tensors if not each.internal and each.name not in graph.outputs]


def _named(tensors: Sequence[TensorFormat], form: str, pattern: str) -> list[TensorFile]:
    named = []
    for index, tensor in enumerate(tensors):
        given = {"index": index, "name": file_stem(tensor.name), "suffix": files.suffix(form)}
        path = Path(text.render(pattern, given))
        if path.is_absolute() or ".." in path.parts or not path.name:
            raise SettingsError(
                f"The file {pattern!r} is not inside the sample's own folder, so it could be stale or "
                "another sample's. Give a relative name."
            )
        named.append(TensorFile(tensor, form, index, path))
    return named


def _check_distinct(found: SampleFiles) -> None:
    owners: dict[Path, str] = {}
    for each in found.inputs + found.outputs + found.layers:
        if each.path in owners:
            raise SettingsError(
                f"{owners[each.path]!r} and {each.tensor.name!r} would share the file {each.path}. Give "
                "inputs, outputs and layers different file names, with {{ index }} in them."
            )
        owners[each.path] = each.tensor.name
