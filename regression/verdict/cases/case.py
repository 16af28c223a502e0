"""One case: its settings over the project's defaults."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regression import samples
from regression.core import cache, files
from regression.core.compare import Rule, Tolerance
from regression.core.errors import SettingsError, StageSkippedError
from regression.core.validation import as_toml_values
from regression.frontends import sources
from regression.verdict.cases.settings import (
    FUNCTION_KEYS,
    IN_MEMORY,
    Download,
    LimitTables,
    PlatformLimits,
    Settings,
)

_MODEL_KEYS = ("model", "float_model")
_SAMPLE_KEYS = ("inputs", "calibration")


class Project(NamedTuple):
    """`[tool.regression]` as written, with its paths made absolute, and its checked tolerances."""

    tables: Mapping[str, Any] = {}
    tolerance: Mapping[str, Tolerance] = {}


def merged(tables: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, unless the keys cannot go together.

    A table of samples is replaced whole, and so is one that names another backend. `exact` excludes every
    other limit.
    """
    result = dict(tables)
    if "use" in changes and changes["use"] != tables.get("use"):
        result = {}
    elif changes.keys() & Rule.defaults.keys() and (changes.get("exact") or tables.get("exact")):
        result = {key: value for key, value in tables.items() if key not in Rule.defaults}
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if is_nested and key not in _SAMPLE_KEYS else value
    return result


def table_at(table: Any, keys: Sequence[str]) -> Any:
    """What a path of keys leads to, or None."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _is_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def tables_for_device(keys: Collection[str], device: str) -> list[str]:
    """Those of `[device."KEY"]` that hold on this board, the most general first."""

    def spelt(url: str) -> str:
        with contextlib.suppress(StageSkippedError):  # A variable that is not set stays as it is.
            return files.expand(url)
        return url

    url = spelt(device)
    # The options of a pool's first board are followed by its other boards.
    names = [url.partition("?")[0], url] if url.count("://") == 1 else [url]
    return [key for name in dict.fromkeys(names) for key in keys if spelt(key) == name]


class Case:
    """A case made in Python, with the keys of `case.toml` as arguments.

    `model` may also be a `torch.nn.Module`, an ONNX `ModelProto`, a file's bytes, or a function that returns
    one of those when the case runs.
    `inputs`, `calibration` and `labels` may be arrays. `folder` is where relative paths start and
    goldens are kept; without one the case has no golden.
    """

    def __init__(self, name: str, /, *, folder: str | os.PathLike[str] | None = None, **keys: Any) -> None:
        keys = as_toml_values(keys)
        if folder is None and keys.setdefault("golden", False):
            raise SettingsError(f"Case {name!r} has golden=True and no place for it. Pass `folder=`.")
        objects = {
            key: keys[key]
            for key in (*_MODEL_KEYS, *_SAMPLE_KEYS, "labels")
            if keys.get(key) is not None and not _is_text(keys[key])
        }
        objects |= {key: keys[key] for key in FUNCTION_KEYS if callable(keys.get(key))}
        tables = keys | dict.fromkeys(objects, IN_MEMORY)
        self._set_up(name, Path(folder or ".").absolute(), None, tables, Project(), objects)

    @classmethod
    def from_tables(cls, name: str, path: Path, tables: Mapping[str, Any], project: Project) -> Case:
        case = cls.__new__(cls)
        case._set_up(name, path.parent, path, tables, project, {})
        return case

    def changed(self, changes: Mapping[str, Any]) -> Case:
        """This case, as it would be if these tables were merged into its file."""
        case, tables = copy.copy(self), merged(self.own, changes)
        case._set_up(self.name, self.folder, self.path, tables, self._project, self.objects)
        case.known_platforms |= self.known_platforms
        return case

    def _set_up(
        self,
        name: str,
        folder: Path,
        path: Path | None,
        tables: Mapping[str, Any],
        project: Project,
        objects: Mapping[str, Any],
    ) -> None:
        self.name, self.folder, self.path = name, folder, path
        self.objects = objects
        self.own = dict(tables)  # without the project's defaults, which need not fit every case
        self.tables = merged(project.tables, tables)
        if "tolerance" in tables:  # The project's is a layer of its own: see `Tolerance.combine`.
            self.tables["tolerance"] = tables["tolerance"]
        self.settings = Settings.parse(self.tables, str(path or f"Case {name!r}"))
        self.known_platforms = set(self.settings.platforms)  # also those that a command line leaves out
        self._project = project

    def __repr__(self) -> str:
        return f"Case({self.name!r})"

    def resolve(self, text: str) -> Path:
        return files.resolve(text, self.folder)

    @property
    def skip_reason(self) -> str | None:
        try:
            files.expand_all({key: value for key, value in self.tables.items() if key != "xfail"})
        except StageSkippedError as error:
            return str(error)
        return None

    def file(self, key: str) -> Path | None:
        """The path that a key names, after a download or saving a model held in memory."""
        given = getattr(self.settings, key)
        if key in self.objects:
            return self._saved(key)
        if isinstance(given, Download):
            return samples.fetch(files.expand(given.url), given.sha256)
        return None if given is None else self.resolve(given)

    def _saved(self, key: str) -> Path:
        given = self.objects[key]
        if callable(given) and not sources.is_pytorch_object(given):
            given = given()
        if sources.is_pytorch_object(given):
            arrays = self.objects.get("inputs", self.objects.get("calibration"))
            return sources.saved_program(given, arrays, self.settings.shapes)
        content = given.SerializeToString() if hasattr(given, "SerializeToString") else given
        if isinstance(content, str | os.PathLike):
            return self.folder / content
        if not isinstance(content, bytes | bytearray):
            raise SettingsError(
                f"Case {self.name!r}: {key} is a {type(given).__name__}. Give a path, "
                "a torch.nn.Module, an ONNX ModelProto or bytes."
            )
        name = "model.tflite" if content[4:8] == b"TFL3" else "model.onnx"
        return (
            cache.entry("model", cache.digest(bytes(content)), lambda at: (at / name).write_bytes(content))
            / name
        )

    def settings_on(self, platform: str) -> Settings:
        own = self.settings.platform.get(platform)
        return self.settings.changed(**own.replacements) if own else self.settings

    def limit_tables(self, platform: str, device: str | None) -> dict[tuple[str, ...], LimitTables]:
        """Those that hold on this platform and board, by the keys that lead to each. A later one wins."""
        general: dict[tuple[str, ...], PlatformLimits] = {(): self.settings}
        if platform in self.settings.platform:
            general["platform", platform] = self.settings.platform[platform]
        found: dict[tuple[str, ...], LimitTables] = {**general}
        for path, table in general.items():
            for url in tables_for_device(table.device, device) if device else ():
                found[*path, "device", url] = table.device[url]
        return found

    def tolerances(self, boundary: str, platform: str, device: str | None = None) -> list[Tolerance]:
        """The boundary's tables, the most general first."""
        own = (each.tolerance for each in self.limit_tables(platform, device).values())
        return [table[boundary] for table in (self._project.tolerance, *own) if boundary in table]
