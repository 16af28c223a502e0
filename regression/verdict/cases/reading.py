"""Reading case files and the project's defaults. No model is opened here."""

from __future__ import annotations

import difflib
import os
from pathlib import Path
from typing import Any

from regression.core.errors import SettingsError
from regression.verdict.cases import toml
from regression.verdict.cases.case import Case, Project
from regression.verdict.cases.finding import FILE_NAME
from regression.verdict.cases.settings import DECODERS, Defaults

_TABLE_NAMES = ("regression", "pytest-npu-regression", "npu-regression")


def _anchored(value: Any, folder: Path, is_path: bool) -> Any:
    """A default with its paths made absolute, since it is read from other folders."""
    if isinstance(value, dict):
        return {key: _anchored(each, folder, is_path and "url" not in value) for key, each in value.items()}
    if isinstance(value, list):
        return [_anchored(each, folder, is_path) for each in value]
    if not isinstance(value, str):
        return value
    value = value.replace("${PROJECT_DIR}", folder.as_posix())
    return (folder / value).as_posix() if is_path and not value.startswith(("${", "~")) else value


def _refuse_misnamed_tables(path: Path, document: dict[str, Any]) -> None:
    """A table with a name like ours and one of our keys was meant for us."""
    groups = {"": document} | {f"{name}.": each for name, each in document.items() if isinstance(each, dict)}
    for prefix, group in groups.items():
        for name, table in group.items():
            ours = isinstance(table, dict) and table.keys() & Defaults.defaults.keys()
            alike = ours and difflib.get_close_matches(name.lower(), _TABLE_NAMES, cutoff=0.8)
            if alike and prefix + name != "tool.regression":
                raise SettingsError(f"{path}: [{prefix}{name}] is never read. Rename it [tool.regression].")


def _project_in(path: Path) -> Project | None:
    document = toml.read(path)
    _refuse_misnamed_tables(path, document)
    tools = document.get("tool")
    tables = tools.get("regression") if isinstance(tools, dict) else None
    if tables is None:
        return None
    if not isinstance(tables, dict):
        raise SettingsError(f"{path}: tool.regression is no table. Write it as [tool.regression].")
    defaults = Defaults.parse(tables, f"{path} [tool.regression]")
    anchored = {key: _anchored(value, path.parent, key in toml.PATH_KEYS) for key, value in tables.items()}
    if defaults.postprocess in DECODERS:
        anchored["postprocess"] = defaults.postprocess
    return Project(anchored, defaults.tolerance)


def project_above(folder: Path, known: dict[Path, Project] | None = None) -> Project:
    """From the nearest `pyproject.toml` that has our table. `known` remembers the answers by folder."""
    known = {} if known is None else known
    if folder not in known:
        project = _project_in(path) if (path := folder / "pyproject.toml").is_file() else None
        if project is None:
            project = Project() if folder == folder.parent else project_above(folder.parent, known)
        known[folder] = project
    return known[folder]


def _case_tables(file: Path) -> dict[str, Any]:
    """`${PROJECT_DIR}` is the folder of the nearest `pyproject.toml`."""
    tables = toml.read(file)
    if "${PROJECT_DIR}" not in str(tables):
        return tables
    home = next((each for each in file.parents if (each / "pyproject.toml").is_file()), None)
    if home is None:
        raise SettingsError(
            f"{file} uses ${{PROJECT_DIR}}, and no pyproject.toml above it marks the project."
        )
    return dict(_anchored(tables, home, False))


def read(
    path: str | os.PathLike[str], name: str | None = None, projects: dict[Path, Project] | None = None
) -> Case:
    """The case in a `case.toml` or its folder."""
    file = Path(os.path.abspath(path))  # noqa: PTH100 (drops `..` and keeps links)
    file = file / FILE_NAME if os.path.isdir(file) else file  # noqa: PTH112 (never raises)
    return Case.from_tables(
        name or file.parent.name, file, _case_tables(file), project_above(file.parent, projects)
    )


def from_argument(model_or_case: str | os.PathLike[str], /, **keys: Any) -> Case:
    """The case that a command line names: a case file, its folder, or a bare model. `keys` override it."""
    path = Path(model_or_case)
    if path.is_dir() and not (path / FILE_NAME).is_file():
        raise SettingsError(f"{path} has no {FILE_NAME}. Name a case's folder or a model file.")
    if not path.is_dir() and path.suffix.lower() != ".toml":
        tables = {"model": str(path.absolute()).replace("${", "$${"), "golden": False, **keys}
        return Case(path.stem, **tables)
    return read(path).changed(keys)
