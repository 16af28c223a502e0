"""Putting settings into a case file, whose comments and layout stay as they are."""

from __future__ import annotations

import contextlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit
import webencodings
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from regression.campaigns.tune.tuning import leaves
from regression.core import files
from regression.core.errors import SettingsError
from regression.verdict.cases import merged

_LONGEST_LINE = 100


def edited(text: str, changes: Mapping[str, Any]) -> str | None:
    """None if the result would mean anything but the text with these changes."""
    wanted = merged(tomllib.loads(text), changes)
    # Among dotted keys, a new table's header would take in the keys that follow it.
    for inline in (False, True):
        with contextlib.suppress(tomllib.TOMLDecodeError, TOMLKitError):
            if tomllib.loads(result := _with_changes(text, changes, inline=inline)) == wanted:
                return result
    return None


def _with_changes(text: str, changes: Mapping[str, Any], *, inline: bool) -> str:
    # A key that is added after a last line with no end would join that line.
    document = tomlkit.parse(text.removesuffix("\n") + "\n")
    for (*path, key), value in leaves(changes):
        table: Any = document
        for name in path:
            if name not in table:
                is_inline = inline or isinstance(table, InlineTable)
                table[name] = tomlkit.inline_table() if is_inline else tomlkit.table()
            table = table[name]
        if isinstance(value, list):
            _set_list(table, key, value)
        else:
            table[key] = value
    return document.as_string()


def _set_list(table: Any, key: str, values: list[str]) -> None:
    """Item by item, since each may have a comment."""
    if key not in table:
        is_long = len(f"{key} = {values}") > _LONGEST_LINE and not isinstance(table, InlineTable)
        table[key] = tomlkit.array().multiline(is_long)
    listed = table[key]
    for position in reversed(range(len(listed))):
        if listed[position] not in values:
            del listed[position]
    listed.extend([value for value in values if value not in listed])


def write(path: Path, changes: Mapping[str, Any]) -> None:
    """The file is read again here, so that what was edited during the search is kept."""
    before = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    after = edited(before.replace("\r\n", "\n"), changes)
    if after is None:
        raise SettingsError(
            f"{path} is laid out in a way that cannot be edited safely. Add the keys by hand."
        )
    if "\r\n" in before:
        after = after.replace("\n", "\r\n")
    mode = path.stat().st_mode
    files.write_atomically(path.resolve(), after.encode())
    path.chmod(mode)
