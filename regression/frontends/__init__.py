"""Model files to descriptions, source graphs and runtimes. A file's content decides its format."""

from __future__ import annotations

import importlib
import json
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import ModuleType

from regression.core import cache, worker
from regression.core.errors import ModelError, SettingsError, suggest
from regression.core.ir import Graph
from regression.core.progress import progress
from regression.core.result import TensorSpec
from regression.frontends.description import Cutter, Description, FilePort, FloatRuntime, Shapes, shape_text
from regression.frontends.limits import check_files, check_size

__all__ = ["Cutter", "Description", "FilePort", "FloatRuntime"]

_EXPORT = "Give an ONNX or TFLite file, or the .pt2 file that torch.export.save writes"
_SOURCE = "Name the model that it was made from"
_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, not the model. Run `git annex get`",
    b"<!doctype": "a web page, not a model. Download the raw file",
    b"<html": "a web page, not a model. Download the raw file",
    b"pk\x03\x04": f"a zip archive, a PyTorch or Keras checkpoint, or cut short. {_EXPORT}",
    b"\x80\x02": f"a pickle, such as an old PyTorch checkpoint. {_EXPORT}",
    b"rknn": f"compiled by RKNN. {_SOURCE}, with a platform such as rknn-rk3588",
    b"ldmk": f"compiled by nncase. {_SOURCE}, with the platform nncase-k230",
    b"cvimodel": f"compiled by TPU-MLIR. {_SOURCE}, with a platform such as tpu-mlir-cv181x",
    b"\xee\xaau\xff": f"compiled by TPU-MLIR. {_SOURCE}, with a platform such as tpu-mlir-bm1684x",
    b"\x89hdf": "an HDF5 or Keras file. Export it as ONNX or TFLite",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}


def describe(path: Path, shapes: Shapes | None = None) -> Description:
    """Inputs, outputs and operators. Once `shapes` settles the inputs, every dimension is known."""
    frontend = _frontend(path)
    settled = _settled(path, shapes) if shapes else {}

    def make(folder: Path) -> Sequence[Path]:
        worker.start()  # It starts while the frontend's libraries are imported.
        with progress(f"reading {path.name}"):
            found: Description = frontend.describe(path, settled)
        (folder / "description.json").write_text(json.dumps(found.to_json(path.parent)), encoding="utf-8")
        return found.files

    folder = _entry("description", path, settled, make)
    return Description.from_json(json.loads((folder / "description.json").read_bytes()), path.parent)


def read_graph(path: Path, shapes: Shapes, force_float: Collection[str] = ()) -> Graph:
    """The source graph, checked against the file. The nodes named in `force_float` become CPU nodes."""
    from regression.frontends.precision import with_wide_results
    from regression.graph import store

    description = describe(path, shapes)
    if description.compiled:
        raise ModelError(
            f"{path} was compiled by Vela, so its layers are an opaque Ethos-U command stream. "
            "Give the model that Vela was run on."
        )
    _require_static(path, description)
    frontend, settled, forced = _frontend(path), description.input_shapes, sorted(force_float)

    def make() -> Graph:
        with progress(f"translating {path.name}"):
            return with_wide_results(frontend.read_graph(path, settled, forced))

    return store.cached("source", cache.digest(path, description.files, settled, forced), make)


def open_runtime(
    path: Path, shapes: Shapes, *, threads: int = 1, provider: str | None = None
) -> FloatRuntime:
    """The untouched file in its own runtime."""
    description = describe(path, shapes)
    _require_static(path, description)
    if description.format != "onnx" and provider not in (None, "CPUExecutionProvider"):
        raise SettingsError(
            f"Only ONNX Runtime has providers, so {path} has no provider {provider!r}. Remove that key."
        )
    runtime: FloatRuntime = _frontend(path).open_runtime(path, description, threads, provider)
    return runtime


def write_static(
    path: Path, target: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, int]:
    """Copy a model into one file with static shapes. `outputs` may be any of its tensors.

    Returns each tensor's index, if the format has those.
    """
    return dict(_editing(path).write_static(path, target, inputs, outputs))


def cutter(path: Path, graph: Graph) -> Cutter:
    """What cuts smaller files out of this one. `graph` is its source graph."""
    made: Cutter = _editing(path).cutter(path, graph)
    return made


def ended_at(path: Path, outputs: Sequence[str]) -> Path:
    """A copy with these outputs, and with only the nodes and inputs that they need."""
    editing, ends = _editing(path), list(dict.fromkeys(outputs))
    made = _entry("ended", path, [path.name, ends], lambda at: editing.end_at(path, at / path.name, ends))
    return made / path.name


def _entry(kind: str, path: Path, settings: object, make: Callable[[Path], Sequence[Path]]) -> Path:
    """A cache entry made from a model. `make` returns the model's data files, which then count too."""

    def fill(folder: Path) -> list[str]:
        return [file.relative_to(path.parent).as_posix() for file in make(folder)]

    def beside(names: list[str]) -> list[Path]:
        files = [path.parent / name for name in names]
        if files:
            check_files(path, files)  # They may have gone since.
        return files

    return cache.watched_entry(kind, cache.digest(path, settings), fill, beside)


def is_program(path: Path) -> bool:
    """Whether it is PyTorch's."""
    return _format(path) == "pytorch"


def _editing(path: Path) -> ModuleType:
    if (name := _format(path)) == "saved":
        raise SettingsError(f"{path} is a saved integer graph, which cannot be cut or copied.")
    return importlib.import_module(f".{name}.editing", __name__)


def _frontend(path: Path) -> ModuleType:
    return importlib.import_module(f".{_format(path)}", __name__)


def _format(path: Path) -> str:
    """The name of the file's frontend."""
    try:
        check_size(path, "the file has", path.stat().st_size)
        if not path.is_file():
            raise ModelError(f"The model {path} is not a file. Name an .onnx, .tflite or .pt2 file.")
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise ModelError(f"The model {path} cannot be read: {error.strerror}. Check its path.") from None
    if not head:
        raise ModelError(f"The model {path} is empty. Export or download it again.")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[4:6] == b"ET" and head[6:8].isdigit():
        raise ModelError(
            f"{path} is a program that ExecuTorch compiled. {_SOURCE}, as the .pt2 file that "
            "torch.export.save writes, with the platform executorch-xnnpack or executorch-tosa."
        )
    if head.startswith(b"PK") and path.suffix == ".npz":
        return "saved"
    if head.startswith(b"PK") and _holds_program(path):
        return "pytorch"
    for start, what in _NOT_MODELS.items():
        if head.lstrip().lower().startswith(start):
            raise ModelError(f"{path} is {what}.")
    return "onnx"


def _holds_program(archive: Path) -> bool:
    import zipfile

    try:
        with zipfile.ZipFile(archive) as opened:
            names = opened.namelist()
    except zipfile.BadZipFile:
        return False
    # Up to PyTorch 2.7 the program had the second name.
    return any(name.endswith(("models/model.json", "serialized_exported_program.json")) for name in names)


def _settled(path: Path, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The given shapes that say more than the file does, checked against it."""
    ports = {port.name: port for port in describe(path).inputs}
    settled = {}
    for name, given in shapes.items():
        if name not in ports:
            raise SettingsError(f"{path} has no input {name!r} to give a shape. {suggest(name, ports)}")
        declared = ports[name].shape
        if len(given) != len(declared) or not all(
            (size > 0 and fixed in (None, size)) or size == fixed
            for size, fixed in zip(given, declared, strict=True)
        ):
            raise SettingsError(
                f"The shape {list(given)} does not fit input {name!r} of {path}, which is "
                f"{shape_text(declared)}. Correct [shapes] or the samples."
            )
        if None in declared:
            settled[name] = tuple(int(size) for size in given)
            check_size(path, f"input {name!r} takes", math.prod(settled[name]) * ports[name].dtype.itemsize)
    return settled


def _require_static(path: Path, description: Description) -> None:
    for port in description.inputs:
        if None in port.shape:
            raise SettingsError(
                f"Input {port.name!r} of {path} has dynamic dimensions: {shape_text(port.shape)}. "
                "Give samples, or its shape under [shapes]."
            )
