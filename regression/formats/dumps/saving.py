"""A stage's tensors written in the forms that other tools read."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from regression.core.errors import SettingsError, suggest
from regression.core.result import Array, Result
from regression.formats import numbers
from regression.formats.dumps import index

FORMS = ("npz", "npy", "bin", "text")
_LONGEST_STEM = 120
_LONGEST_ZIP_COMMENT = 65535


def save(result: Result, path: str | PathLike[str], form: str | None = None) -> Path:
    """Write every tensor of a result, as codes where it has them, with its scales and in order.

    `form` is `npz` for one file, or `npy`, `bin` or `text` for a folder. It defaults to `npz` for a path
    with that suffix, and else to `npy`.
    """
    path = Path(path)
    form = form or ("npz" if path.suffix == ".npz" else "npy")
    if form not in FORMS:
        raise SettingsError(f"Unknown form {form!r}. {suggest(form, FORMS)}")
    if (form == "npz") != (path.suffix == ".npz"):
        raise SettingsError(
            f"The form npz goes to an .npz file and the others to a folder; found {form}, {path}."
        )
    tensors = result.fixed | {name: each for name, each in result.floats.items() if name not in result.fixed}
    scales = {name: each.to_json() for name, each in result.quantization.items() if name in result.fixed}
    if form == "npz":
        _save_npz(path, tensors, scales)
        return path
    with index.replacing(path) as folder:
        entries = [
            {
                "name": name,
                "dtype": values.dtype.name,
                "shape": values.shape,
                "quantization": scales.get(name),
            }
            | _save_tensor(folder, stem, values, result.floats.get(name), form)
            for (name, values), stem in zip(tensors.items(), _stems(tensors), strict=True)
        ]
        index.write(folder, entries, stacked=True)
    return path


def plain(name: str) -> str:
    """A tensor's name as it can stand in a file's name on any system."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _stems(names: Iterable[str]) -> Iterable[str]:
    # Windows reserves some names, and it and macOS ignore case.
    taken = {"", "con", "prn", "aux", "nul", *(f"{port}{n}" for port in ("com", "lpt") for n in range(10))}
    for name in names:
        stem = base = plain(name)[:_LONGEST_STEM]
        count = 1
        while stem.lower() in taken:
            count += 1
            stem = f"{base}~{count}"
        taken.add(stem.lower())
        yield stem


def _save_npz(path: Path, tensors: dict[str, Array], scales: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, values in tensors.items():
                # In a comment, the scales stay out of the keys that `numpy.load` lists.
                member = zipfile.ZipInfo(f"{name}.npy")
                member.comment = json.dumps({"stacked": True, "quantization": scales.get(name)}).encode()
                if len(member.comment) > _LONGEST_ZIP_COMMENT:
                    raise SettingsError(f"{name!r} has too many scales for an .npz file. Save to a folder.")
                with archive.open(member, "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, values, allow_pickle=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _save_tensor(
    folder: Path, stem: str, values: Array, reals: Array | None, form: str
) -> dict[str, list[str]]:
    if form == "npy":
        np.save(folder / f"{stem}.npy", values, allow_pickle=False)
        return {"files": [f"{stem}.npy"]}
    if form == "bin":
        return {"files": _per_sample(folder, f"{stem}.bin", values)}
    if values.dtype.kind == "f":
        return {"files": _per_sample(folder, f"layer_output_{stem}_fl.txt", values)}
    return {
        "files": _per_sample(folder, f"layer_output_{stem}_fx.txt", values),
        "copies": [] if reals is None else _per_sample(folder, f"layer_output_{stem}_fl.txt", reals),
    }


def _per_sample(folder: Path, name: str, values: Array) -> list[str]:
    files = [name] if len(values) == 1 else [f"sample_{n}/{name}" for n in range(len(values))]
    for number, file in enumerate(files):
        path, sample = folder / file, values[number : number + 1]
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".bin":
            sample.astype(sample.dtype.newbyteorder("<")).tofile(path)
        else:
            numbers.append(path, sample)
    return files
