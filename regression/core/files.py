"""Paths as users write them, and files that are replaced whole or not at all."""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from pathlib import Path
from typing import Any

from regression.core import masking
from regression.core.errors import StageSkippedError

PARTIAL_SUFFIX = ".partial"
C_SOURCES = (".h", ".hpp", ".c", ".cc", ".cpp")
# File names hold 255 bytes, which leaves room for a prefix and a suffix.
_LONGEST_STEM = 240
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")


def expand(text: str) -> str:
    """Replace each `${NAME}` from the environment. `$${NAME}` stands for the text `${NAME}`."""

    def value(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if not os.environ.get(match[2]):
            raise StageSkippedError(f"the environment variable {match[2]} is not set")
        masking.hide_variable(match[2])
        return os.environ[match[2]]

    expanded = _VARIABLE.sub(value, text)
    masking.hide_passwords_in(expanded)
    return expanded


def expand_all(value: Any) -> Any:
    """A copy of nested settings, with the variables in every text replaced."""
    if isinstance(value, dict):
        return {key: expand_all(each) for key, each in value.items()}
    if isinstance(value, list):
        return [expand_all(each) for each in value]
    return expand(value) if isinstance(value, str) else value


def resolve(text: str | os.PathLike[str], base: Path) -> Path:
    """A path from a settings file in `base`, with variables, `~` and either kind of slash."""
    if not isinstance(text, str):
        return base / text
    path = Path(os.path.expanduser(expand(text.replace("\\", "/"))))  # noqa: PTH111 (keeps an unknown ~name)
    # A variable is set in a shell, so a relative folder in it counts from where the command runs.
    if (leading := _VARIABLE.match(text)) and not leading[1] and not (base / path).exists():
        return path.absolute()
    return base / path


def natural_order(name: str) -> tuple[list[int | str], str]:
    """A key for sorting in which numbers count by value, so that 2.bin comes before 10.bin."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def file_stem(name: str) -> str:
    """A tensor's name with `_` for each unsafe character. One too long for a file ends in its hash."""
    stem = re.sub(r"[^\w.-]|^\.", "_", name)
    if len(stem.encode()) <= _LONGEST_STEM:
        return stem
    start = stem.encode()[: _LONGEST_STEM - 9].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def write_atomically(path: Path, content: bytes) -> None:
    """A kill or a full disk at any moment leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
