"""The options that several commands take. Each is defined and read here, so it has one meaning."""

from __future__ import annotations

import argparse
import json
import re
import tomllib
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from regression.core.errors import SettingsError
from regression.verdict import cases
from regression.verdict.cases import toml
from regression.verdict.cases.settings import FUNCTION_KEYS, TaskName

_SHARED: dict[str, dict[str, Any]] = {
    "case": {"metavar": "MODEL_OR_CASE", "help": "a model file, a case.toml or its folder"},
    "--inputs": {
        "nargs": "+",
        "metavar": "FILE",
        "help": "files, folders or globs (default: the case's, or seeded random)",
    },
    "--calibration": {"nargs": "+", "metavar": "FILE", "help": "calibration samples (default: the inputs)"},
    "--platform": {"nargs": 1, "help": "the platform (default: the case's first, or int8)"},
    "--shape": {"action": "append", "metavar": "NAME=1,3,48,192", "help": "a dynamic input's shape"},
    "--samples": {"action": "append", "metavar": "[STAGE=]N", "help": "at most N samples, or all"},
    "--device": {"metavar": "URL", "help": "the board (or set REGRESSION_DEVICE)"},
    "--host": {"metavar": "USER@HOST", "help": "reach the board over SSH (or set REGRESSION_HOST)"},
}
_PLAIN_KEYS = ("task", "postprocess", "metrics", "edge_samples")
_PATH_KEYS = ("float_model", "inputs", "calibration", "labels")
# A key, parts of which may be quoted, and a value that does not begin as a text, list or table does in TOML.
_PLAIN_TEXT = re.compile(r"""((?:[^="']|"[^"]*"|'[^']*')+)=\s*([^\s"'[{].*)""")


def add(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(name, **_SHARED[name])


def add_case_keys(parser: argparse.ArgumentParser) -> None:
    """All that a bare model may need to become a case."""
    add(parser, "--inputs", "--calibration", "--shape")
    own = parser.add_argument
    own("--labels", metavar="FILE", help="each sample's class, or for a task its boxes or mask")
    own("--task", choices=typing.get_args(TaskName), help="judge the model by this task's measures")
    own("--postprocess", metavar="FILE.py:FUNCTION", help="from outputs to an answer; or yolov5, yolov8, ssd")
    own("--metrics", metavar="FILE.py:FUNCTION", help="measures of your own")
    own("--float-model", metavar="FILE", help="what the float stage runs for a quantised model")
    own("--platform", action="append", help="repeat it to compare several (default: int8, or the case's own)")
    own("--set", action="append", metavar="KEY=VALUE", help="any other case key, as TOML or plain text")


def case(arguments: argparse.Namespace) -> cases.Case:
    """The one that the command line names, with the keys that its options stand for."""
    found = cases.from_argument(arguments.case, **keys(arguments))
    if found.skip_reason:
        raise SettingsError(f"{found.name} cannot run: {found.skip_reason}. Set it.")
    return found


def _absolute(path: str) -> Path:
    return Path(path).absolute()


def keys(arguments: argparse.Namespace, placed: Callable[[str], Path] = _absolute) -> dict[str, Any]:
    """Those of a case, from whichever options the command has. `placed` gives a path as the case holds it."""
    given = {option: value for option, value in vars(arguments).items() if value not in (None, "")}
    found = {key: given[key] for key in given if key in _PLAIN_KEYS}
    for key in filter(given.__contains__, _PATH_KEYS):
        texts = [given[key]] if isinstance(given[key], str) else given[key]
        paths = [literal(placed(text)) for text in texts]
        found[key] = paths if len(paths) > 1 else paths[0]
    if "platform" in given:
        found["platforms"] = given["platform"]
    if "shape" in given:
        found["shapes"] = shapes(given["shape"])
    found = cases.merged(found, settings(given.get("set")))
    # A file that is named on a command line is looked for from where the command runs.
    front = found.get("preprocess")
    places = [(front, "model")] if isinstance(front, dict) else []
    for table, key in (*places, *((found, key) for key in FUNCTION_KEYS)):
        if isinstance(text := table.get(key), str) and Path(re.sub(r"(?<=\.py):\w+$", "", text)).is_file():
            table[key] = literal(placed(text))
    return found


def literal(path: Path) -> str:
    """The shell has expanded what it was meant to, so what looks like a variable here is text."""
    return path.as_posix().replace("${", "$${")


def settings(lines: Iterable[str] | None) -> dict[str, Any]:
    """The tables that `--set` gives."""
    tables: dict[str, Any] = {}
    for line in lines or ():
        try:
            tables = cases.merged(tables, _setting(line))
        except tomllib.TOMLDecodeError as error:
            raise SettingsError(
                f"--set takes KEY=VALUE, like images.mean=127.5 or 'force_float=[\"soft\"]'; {line}: {error}."
            ) from None
    return tables


def _setting(line: str) -> dict[str, Any]:
    """A shell drops quotes, so a text needs none."""
    try:
        return toml.parse(line, "--set")
    except tomllib.TOMLDecodeError:
        if not (plain := _PLAIN_TEXT.fullmatch(line)):
            raise
        return toml.parse(f"{plain[1]} = {json.dumps(plain[2], ensure_ascii=False)}", "--set")


def shapes(texts: Iterable[str] | None, default_name: str = "") -> dict[str, list[int]]:
    """From `NAME=1,3,48,192`. A command that has only one tensor gives a `default_name`."""
    found = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        parts = sizes.replace("x", ",").split(",")
        if not (name or default_name) or not all(p.strip().isdecimal() and len(p) < 19 for p in parts):
            raise SettingsError(f"--shape {text} is no shape. Write it like x=1,3,48,192.")
        found[name or default_name] = [int(part) for part in parts]
    return found
