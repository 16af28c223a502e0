"""Arguments, file names and ini files from Jinja2 templates. A value is inserted as text and never parsed."""

from __future__ import annotations

import functools
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regression.core import files
from regression.core.errors import SettingsError

if TYPE_CHECKING:
    import jinja2

Variables = Mapping[str, Any]
_LONE_NAME = re.compile(r"\{\{\s*(\w+)\s*\}\}")


class Lazy:
    """A path that is made only if a template mentions it."""

    def __init__(self, make: Callable[[], Path]) -> None:
        self._make = functools.cache(make)

    def __str__(self) -> str:
        return str(self._make())


def names_in(source: str) -> set[str]:
    import jinja2.meta

    try:
        return jinja2.meta.find_undeclared_variables(jinja2.Environment().parse(source))
    except (jinja2.TemplateError, RecursionError) as error:
        raise SettingsError(f"The template {source!r:.80} cannot be rendered: {error}.") from None


def _one_line(value: object) -> str:
    # A line break in a tensor's name would start a new key.
    return str(value).replace("\r", "\\r").replace("\n", "\\n")


@functools.lru_cache(maxsize=256)
def _compiled(source: str, is_file: bool) -> jinja2.Template:
    import jinja2

    return jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        finalize=_one_line if is_file else None,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    ).from_string(source)


def render(source: str, variables: Variables, *, file: Path | None = None) -> str:
    """A setting, in which `${NAME}` comes from the environment, or else the text of a template `file`."""
    import jinja2

    try:
        return _compiled(source if file else files.expand(source), bool(file)).render(variables)
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise SettingsError(
            f"The template {file or repr(source)[:200]} cannot be rendered: {error}. "
            f"It can use: {', '.join(sorted(variables))}."
        ) from None


def render_path(source: str, variables: Variables, base: Path) -> Path:
    return (base / Path(render(source.replace("\\", "/"), variables)).expanduser()).absolute()


def render_command(command: Sequence[str], variables: Variables, base: Path) -> list[str]:
    """Each template is one argument, except that a lone `{{ inputs }}` or `{{ outputs }}` is one per file."""
    words: list[str] = []
    for source in command:
        lone = _LONE_NAME.fullmatch(source)
        value = variables.get(lone[1]) if lone else None
        words += map(str, value) if isinstance(value, list) else [render(source, variables)]
    return [_program(words[0], base), *words[1:]]


def render_environment(environment: Mapping[str, str], variables: Variables) -> dict[str, str]:
    return {name: render(value, variables) for name, value in environment.items()}


def _program(word: str, base: Path) -> str:
    """A command runs in its work folder, so its program is found first: on PATH, or else beside the case."""
    found = None if os.sep in word or "/" in word else shutil.which(word)
    beside = base / word
    return str(Path(found).absolute() if found else beside.absolute() if beside.exists() else word)
