"""`regression mlf`: export, inspect, check and compare Model Library Format archives."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any

import regression
from regression import mlf
from regression.cli import flags
from regression.core import files
from regression.core.errors import BuildError, DataError, DeviceError, SettingsError
from regression.core.phrases import plural
from regression.formats.mlf import consistency, summary
from regression.formats.mlf.limits import Limits
from regression.targets import workspaces
from regression.verdict.cases import toml


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(handler: Any, text: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(handler.__name__.lstrip("_"), help=text, description=text)
        subparser.set_defaults(handler=handler)
        return subparser

    export = action(_export, "compile model files, or the TVM modules of Python files, into an archive")
    export.add_argument(
        "sources", nargs="+", metavar="[NAME=]SOURCE", help="FILE.onnx, FILE.tflite or FILE.py[:VARIABLE]"
    )
    export.add_argument("-o", "--output", type=Path, help="the archive (default: the last argument)")
    export.add_argument("--name", default="default", help="the module's name (default: default)")
    export.add_argument("--style", choices=("full-model", "operator"), help="default: as the source asks")
    export.add_argument("--executor", choices=("aot", "graph"), default="aot", help="default: aot")
    export.add_argument(
        "--interface", choices=("c", "packed"), default="c", help="`c`, the default, adds a header"
    )
    export.add_argument("--target", default="c", help="`c`, or `llvm` with options such as -mtriple=...")
    export.add_argument("--version", type=int, choices=(7, 5), default=7, help="of the format (default: 7)")
    flags.add(export, "--shape")
    export.add_argument("--kernels", type=Path, metavar="TOML", help="a file with [kernels.NODE] tables")

    inspect = action(_inspect, "show what an archive declares")
    inspect.add_argument("archive", type=Path, help="a tar, a folder or a metadata.json")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    diff = action(_diff, "show what grew or changed between two archives")
    diff.add_argument("old", type=Path, help="the earlier archive")
    diff.add_argument("new", type=Path, help="the later archive")
    diff.add_argument("--json", action="store_true", help="print JSON")

    check = action(_check, "hold an archive against itself; this builds and runs its code")
    check.add_argument("archive", type=Path, help="a tar, a folder or a metadata.json")
    check.add_argument(
        "--limits", type=Path, metavar="TOML", help="a file with an [mlf] table, such as a case"
    )
    check.add_argument("--no-run", action="store_true", help="run no code, and so measure no workspace")


def _export(arguments: argparse.Namespace) -> int:
    words, output = list(arguments.sources), arguments.output
    if output is None:
        if len(words) < 2 or not words[-1].endswith(".tar"):
            raise SettingsError("Name the archive to write: last and ending in .tar, or with -o.")
        output = Path(words.pop())
    named = [_named(word, arguments.name) for word in words]
    if len(dict(named)) < len(named):
        raise SettingsError("Each module needs a name of its own: write NAME=SOURCE.")
    if any(output.resolve() == path.resolve() for _, path in named):
        raise SettingsError(f"{output} is a source too. Choose another path for the archive.")
    if len(named) > 1 and (arguments.shape or arguments.kernels):
        raise SettingsError(
            "--shape and --kernels apply to one source. For several, use regression.mlf.export."
        )
    first = named[0][0]
    mlf.export(
        {name: _source(path) for name, path in named},
        output,
        shapes={first: flags.shapes(arguments.shape)},
        kernels={first: _kernels(arguments.kernels) if arguments.kernels else {}},
        **{key: getattr(arguments, key) for key in ("style", "executor", "interface", "target", "version")},
    )
    archive = mlf.read(output)
    print(
        f"Wrote {output}: workspace {archive.workspace_bytes}, constants {archive.constants_bytes}, "
        f"inputs and outputs {archive.io_bytes} bytes."
    )
    return 0


def _named(word: str, default: str) -> tuple[str, Path]:
    match = re.fullmatch(r"(\w+)=(.+)", word, re.ASCII)
    return (match[1], Path(match[2])) if match and not Path(word).exists() else (default, Path(word))


def _source(path: Path) -> Any:
    if path.suffix == ".tflite":
        return regression.load(path)
    script = re.fullmatch(r"(.+\.py)(?::(\w+))?", str(path))
    if script is None:
        return path
    from regression.toolchains.builtin.exporter import sources

    return sources.from_script(Path(script[1]), script[2] or "")


def _table(path: Path, key: str) -> dict[str, Any]:
    if not isinstance(table := toml.read(path).get(key), dict):
        raise SettingsError(f"{path} has no [{key}] table.")
    return table


def _kernels(path: Path) -> dict[str, Any]:
    """With paths relative to the file."""
    from regression.model.kernels import KernelSettings

    found = {}
    for node, table in _table(path, "kernels").items():
        settings = KernelSettings.parse(table if isinstance(table, dict) else {}, f"{path}: [kernels.{node}]")
        found[node] = settings.to_dict()
        for key in ("sources", "includes"):
            found[node][key] = [
                files.resolve(each, path.absolute().parent) for each in getattr(settings, key)
            ]
    return found


def _inspect(arguments: argparse.Namespace) -> int:
    described = summary.describe(mlf.read(arguments.archive))
    print(json.dumps(described, indent=2) if arguments.json else "\n".join(summary.lines(described)))
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    changes = summary.changes(mlf.read(arguments.old), mlf.read(arguments.new))
    text = "\n".join(map(summary.change_line, changes)) or "No size, name or type differs."
    print(json.dumps(changes, indent=2) if arguments.json else text)
    return 0


def _check(arguments: argparse.Namespace) -> int:
    archive = mlf.read(arguments.archive)
    table = _table(arguments.limits, "mlf") if arguments.limits else {}
    limits = Limits.parse(table, str(arguments.limits))
    problems = [*limits.problems(archive), *consistency.problems(archive)]
    problems += _measure(archive, skip=arguments.no_run)
    for problem in problems:
        print(f"FAILED: {problem}")
    print(f"{arguments.archive}: {plural(len(problems), 'problem') if problems else 'no problems'}.")
    return 1 if problems else 0


def _measure(archive: mlf.Archive, *, skip: bool) -> list[str]:
    """Code that cannot run here is a problem unless --no-run waives the measurement."""
    if skip or not any(name.startswith("codegen/") for name in archive.files):
        print(f"The workspace was not measured: {'--no-run' if skip else 'the archive holds no code'}.")
        return []
    try:
        peaks = workspaces.measured_workspaces(archive)
    except (BuildError, DataError, DeviceError) as error:
        return [f"the workspace cannot be measured (--no-run leaves that out). {error}"]
    problems = []
    for name, peak in peaks.items():
        module = archive.modules[name]
        declared = "none" if module.style == "operator" else module.workspace_bytes
        print(f"Workspace of {name}: measured peak {peak} bytes, declared {declared}.")
        if module.style != "operator" and peak > module.workspace_bytes:
            problems.append(
                f"module {name!r} declares a workspace of {declared} bytes, and a run used {peak}."
            )
    return problems
