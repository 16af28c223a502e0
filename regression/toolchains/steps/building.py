"""The cached build step, through which every outside compiler runs."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regression import frontends
from regression.core import cache, text
from regression.core.errors import BuildError, SettingsError
from regression.model import Model
from regression.toolchains.steps import jobs
from regression.toolchains.steps.calibration import write_sample_files
from regression.toolchains.steps.folders import Folders, discard, work_folder
from regression.toolchains.steps.settings import BuildStep

# Stands for the build's folder, which differs from run to run, wherever a key is made.
_ANY_FOLDER = Path("/<build>")
# These tell one run, terminal or CI job from the next. Any other variable may be one that a compiler reads.
_OF_THE_RUN = re.compile(
    r"(PYTEST|REGRESSION|COVERAGE|GITHUB|ACTIONS|RUNNER|CI|GITLAB|SSH|XDG|TERM|TMUX|VSCODE|DBUS|JOURNAL)(_.*)?"
    r"|_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|HOSTNAME|INVOCATION_ID|SYSTEMD_EXEC_PID"
)


@dataclass(frozen=True)
class Reads:
    """All that a build reads besides the model. Two builds that read the same share one cache entry.

    `files` are files and folders, which count by their content. `settings` are plain values, such as
    arguments, variables and the versions of tools. `calibration` says whether it reads those samples.
    The environment always counts. With `state_of`, the build returns what more it read, for
    `cache.watched_entry`.
    """

    files: Sequence[Path] = ()
    settings: object = None
    calibration: bool = False
    state_of: Callable[[Any], object] | None = None

    def key(self, model: Model) -> str:
        samples = model.identity["calibration"] if self.calibration else None
        float_model = [model.float_path, *frontends.describe(model.float_path).files]
        inherited = {name: value for name, value in os.environ.items() if not _OF_THE_RUN.fullmatch(name)}
        try:
            return cache.digest(
                model.identity["model"], float_model, samples, self.files, self.settings, inherited
            )
        except OSError as error:
            raise SettingsError(
                f"The build depends on {error.filename}, which cannot be read: {error.strerror}."
            ) from None


def cached(
    model: Model,
    kind: str,
    reads: Reads | None,
    make: Callable[[Path], object],
    folders: Folders | None = None,
) -> Path:
    """The folder that `make` fills. If what it reads is unknown, it lasts only as long as the model."""
    if reads is not None and reads.state_of:
        return cache.watched_entry(kind, reads.key(model), make, reads.state_of)
    if reads is not None:
        return cache.entry(kind, reads.key(model), make)
    folders = folders or Folders()
    folder = work_folder(model, folders, "build")
    make(folder)
    model.workspace.cleanup.callback(discard, folder, folders)
    return folder


def model_variables(model: Model) -> dict[str, Any]:
    """What every template of a case can use."""
    return {
        "model": model.path,
        "float_model": model.float_path,
        "case": model.base.absolute(),
        "platform": model.platform,
        "python": sys.executable,
        "archive": text.Lazy(lambda: model.build.archive()),
    }


def located(key: str, source: str, variables: text.Variables, base: Path, *, folder: bool = True) -> Path:
    """The path that a setting names, beside the case or in the build's folder. It may be a `folder`."""
    path = text.render_path(source, variables, base)
    if not path.exists() or (path.is_dir() and not folder):
        raise SettingsError(
            f"`{key}` names {path}, which cannot be found. It is relative to the case; write "
            "{{ build }}/NAME for a file that the build step makes."
        )
    return path


def declared_files(model: Model, depends: Sequence[str]) -> list[Path]:
    """The files and folders that a case says its toolchain consists of."""
    paths = [text.render_path(source, model_variables(model), model.base) for source in depends]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise SettingsError(f"The build `depends` on {', '.join(missing)}, which cannot be found.")
    return paths


def run_step(
    model: Model, step: BuildStep, variables: text.Variables, folders: Folders, products: Sequence[str] = ()
) -> Path:
    """The folder that a case's build command fills. `products` are templates of the files that stages use.

    We cannot see what a command reads, so it is cached only if the step has `depends`. Either way, one
    command runs once for a model. A failure leaves its folder for the user.
    """
    anywhere = {**variables, "build": _ANY_FOLDER, "calibration": "<calibration>"}
    words = text.render_command(step.command, anywhere, model.base)
    paths = [text.render_path(source, anywhere, model.base) for source in products]
    expected = [str(path.relative_to(_ANY_FOLDER)) for path in paths if path.is_relative_to(_ANY_FOLDER)]
    settings = [words, text.render_environment(step.env, anywhere), step.calibration_format, expected]

    def run(folder: Path) -> None:
        _run_command(model, step, variables, folder, expected)

    def run_and_copy(entry: Path) -> None:
        # The cache removes what a failed build leaves in an entry, so the command works outside it.
        folder = work_folder(model, folders, "build")
        run(folder)
        shutil.copytree(folder, entry, dirs_exist_ok=True, ignore_dangling_symlinks=True)
        discard(folder, folders)

    def build() -> Path:
        if step.depends is None:
            return cached(model, "step", None, run, folders)
        read = [*declared_files(model, step.depends), *paths_among(words, model.base)]
        return cached(model, "step", Reads(read, settings, calibration=True), run_and_copy)

    try:
        return model.workspace.once(f"build step {cache.digest(settings)}", build)
    except BuildError:
        model.workspace.keep()
        raise


def paths_among(option: object, base: Path) -> list[Path]:
    """The files and folders that an option names, however deep in its lists and tables.

    A folder that holds the case, the cache or temporary files is left out, since every run changes it.
    """
    if isinstance(option, dict):
        return paths_among(list(option.values()), base)
    if isinstance(option, list):
        return [path for part in option for path in paths_among(part, base)]
    if not isinstance(option, str):
        return []
    paths = [base / os.path.expanduser(name) for name in (option, *option.split("=", 1)[1:])]  # noqa: PTH111
    ours = [folder.resolve() for folder in (base, cache.root(), Path(tempfile.gettempdir()))]
    return [
        path
        for path in paths
        # Unlike those of `Path`, these take a text that is too long for a path.
        if (os.path.isfile(path) or os.path.isdir(path))  # noqa: PTH112, PTH113
        and not any(folder.is_relative_to(path.resolve()) for folder in ours)
    ]


def _run_command(
    model: Model, step: BuildStep, variables: text.Variables, folder: Path, expected: Sequence[str]
) -> None:
    calibration = text.Lazy(
        lambda: write_sample_files(model, folder / "calibration", step.calibration_format)
    )
    given = {**variables, "build": folder, "calibration": calibration}
    arguments = text.render_command(step.command, given, model.base)
    environment = text.render_environment(step.env, given)
    job = jobs.Job("The build step", arguments, folder, environment, step.timeout, BuildError)
    with contextlib.closing(jobs.run([job])) as ended:
        next(ended)
    # Compilers are known to exit 0 on failure, so a build is judged by its files too.
    for name in expected:
        if is_missing_or_empty(folder / name):
            raise job.failure(f"exited with status 0, but left {Path(name).name} missing or empty.")
    shutil.rmtree(folder / "calibration", ignore_errors=True)


def is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or (path.is_file() and not path.stat().st_size)
