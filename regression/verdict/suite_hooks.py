"""A suite's hooks as a case calls them. Commands find them in conftests and plugins, as pytest does."""

from __future__ import annotations

import ast
import configparser
import contextlib
import importlib
import importlib.util
import itertools
import os
import shlex
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from regression.core.errors import RegressionError, SettingsError, StageSkippedError
from regression.model import dispatch, hooks
from regression.verdict import suite_files
from regression.verdict.cases import Case

# In pytest's order, each with the section that holds its settings.
_ROOT_FILES = {
    "pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
    "setup.py": "",
}


def conftests_of(case: Case) -> tuple[Path, ...]:
    """As pytest finds them, the outermost first. A bare model belongs to no suite.

    The suite's root folder comes before them, and stands for the plugins that pytest loads first.
    """
    if case.path is None:
        return ()
    suite = next(filter(_has_suite, (case.folder, *case.folder.parents)), case.folder)
    require_reachable(case.folder, suite)
    root = _root_of(suite)
    folders = [folder for folder in (suite, *suite.parents) if folder.is_relative_to(root)]
    files = [folder / "conftest.py" for folder in reversed(folders)]
    return (root, *(file for file in files if file.is_file()))


def _has_suite(folder: Path) -> bool:
    return any(suite_files.describe(path).runs_cases for path in folder.glob("test_*.py"))


def require_reachable(case_folder: Path, test_folder: Path) -> None:
    """Hooks are called through the test item, which never sees a conftest below its own file."""
    folder = case_folder
    while folder != test_folder and folder != folder.parent:
        conftest = folder / "conftest.py"
        if os.access(conftest, os.R_OK) and plugins_in([conftest]):
            raise SettingsError(
                f"{conftest} is inside a case folder, where its hooks are never called. Move them to "
                f"{test_folder / 'conftest.py'} or above, and choose cases by `model.name`."
            )
        folder = folder.parent


def _root_of(start: Path) -> Path:
    for folder in (start, *start.parents):
        if any((folder / name).is_file() for name in _ROOT_FILES):
            return folder
    return Path(os.path.commonpath([Path.cwd(), start]))


def _settings_in(file: Path) -> Mapping[str, Any]:
    section = _ROOT_FILES[file.name]
    if not section or not file.is_file():
        return {}
    text = file.read_text("utf-8-sig")
    if file.suffix == ".toml":
        table = tomllib.loads(text).get(section, {})
        table = table.get("pytest", {}) if section == "tool" else table
        return dict(table.get("ini_options", table))
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return parser[section] if parser.has_section(section) else {}


def _words(root: Path, key: str) -> list[str]:
    """One of pytest's settings, from the first file that has any."""
    settings = next(filter(None, (_settings_in(root / name) for name in _ROOT_FILES)), {})
    stated = settings.get(key, "")
    return shlex.split(stated) if isinstance(stated, str) else list(stated)


def _early_plugins(root: Path) -> Iterator[object]:
    """Those that pytest loads before any conftest: from `-p`, installed packages and PYTEST_PLUGINS."""
    from importlib import metadata

    _extend_path(root)
    words = [*_words(root, "addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    names = [name for flag, name in itertools.pairwise(words) if flag == "-p"]
    names += [word[2:] for word in words if word.startswith("-p")]
    installed = metadata.entry_points(group="pytest11")
    if not (os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") or "--disable-plugin-autoload" in words):
        names += [entry_point.name for entry_point in installed]
    names += os.environ.get("PYTEST_PLUGINS", "").split(",")
    for name in names:
        if not name or name.startswith("no:") or f"no:{name}" in names:
            continue
        if name in installed.names:
            yield from _with_named_plugins(installed[name].load())
        else:
            yield from _named_plugins([name])


def _extend_path(root: Path, *first: Path) -> None:
    folders = map(str, [*first, *(root / name for name in _words(root, "pythonpath"))])
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]


def plugins_in(conftests: Sequence[Path]) -> list[object]:
    """The modules that have a hook, in the order in which pytest registers them."""
    modules: list[object] = []
    for file in conftests:
        try:
            with _outcomes_as_errors():
                modules += _early_plugins(file) if file.is_dir() else _with_named_plugins(_import(file))
        except StageSkippedError:
            raise
        except Exception as error:
            what = f"A pytest plugin of the suite in {file}" if file.is_dir() else file
            raise SettingsError(f"{what} cannot be imported: {error!r}. Repair it.") from error
    return [module for module in modules if any(name.startswith(hooks.PREFIX) for name in dir(module))]


def load(conftests: Sequence[Path], built_in: object = dispatch) -> Any:
    """In pytest's order: the entry-point group `regression`, these files from the last, then `built_in`."""
    return guarded(hooks.standalone(built_in, plugins_in(conftests), installed_win=True))


def left_to_pytest(conftests: Sequence[Path]) -> Iterator[str]:
    """A sentence for each hook in a class. Only pytest runs the `pytest_configure` that registers one."""
    for file in filter(Path.is_file, conftests):
        classes = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.ClassDef)]
        for plugin in classes:
            if any(getattr(member, "name", "").startswith(hooks.PREFIX) for member in plugin.body):
                yield f"The hooks of {plugin.name} in {file} were not called. Run pytest to apply them."


def _import(file: Path) -> ModuleType:
    """pytest's own way: the folder above its outermost package comes first on the path."""
    base, packages = file.parent, list[str]()
    while (base / "__init__.py").is_file():
        base, packages = base.parent, [base.name, *packages]
    _extend_path(_root_of(file.parent), base)
    module = ModuleType(".".join([*packages, file.stem]))
    module.__file__, module.__package__ = str(file), ".".join(packages)
    sys.modules[module.__name__] = module
    # An import would leave a `__pycache__`.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _with_named_plugins(module: object) -> Iterator[object]:
    yield module
    named = getattr(module, "pytest_plugins", ())
    yield from _named_plugins(named.split(",") if isinstance(named, str) else named)


def _named_plugins(names: Sequence[str]) -> Iterator[object]:
    for name in names:
        # pytest's own plugins, such as `pytester`, are named without their package and have no hook of ours.
        if name != "regression.plugin" and (importlib.util.find_spec(name) or "." in name):
            yield from _with_named_plugins(importlib.import_module(name))


@contextlib.contextmanager
def _outcomes_as_errors(stop: Callable[[str], object] | None = None) -> Iterator[None]:
    try:
        yield
    except BaseException as outcome:
        pytest = sys.modules.get("pytest")  # If it was never imported, this is none of its outcomes.
        if pytest is None:
            raise
        if isinstance(outcome, pytest.skip.Exception):
            raise StageSkippedError(str(outcome.msg)) from None
        if stop and isinstance(outcome, pytest.exit.Exception):
            stop(outcome.msg or "pytest.exit")
        if isinstance(outcome, pytest.fail.Exception | pytest.exit.Exception):
            raise RegressionError(str(outcome.msg)) from None
        raise


class _GuardedHook:
    def __init__(self, caller: Any, stop: Callable[[str], object] | None) -> None:
        self._caller, self._stop = caller, stop
        self.get_hookimpls = caller.get_hookimpls

    def __call__(self, **arguments: Any) -> Any:
        with _outcomes_as_errors(self._stop):
            return self._caller(**arguments)


def guarded(relay: Any, stop: Callable[[str], object] | None = None) -> SimpleNamespace:
    """Hooks in which `pytest.skip` and `pytest.fail` affect one stage alone. `pytest.exit` calls `stop`."""
    names = (name for name in vars(hooks.Specifications) if name.startswith(hooks.PREFIX))
    return SimpleNamespace(**{name: _GuardedHook(getattr(relay, name), stop) for name in names})
