"""Toolchains, backends and boards by name. Entry points fill it, those of this package like any other's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Literal, TypeVar

from regression.core.errors import SettingsError

Kind = Literal["toolchains", "backends", "boards"]
_T = TypeVar("_T")


@functools.lru_cache(maxsize=1)
def _installed(search_path: tuple[str, ...]) -> dict[str, dict[str, list[metadata.EntryPoint]]]:
    found: dict[str, dict[str, list[metadata.EntryPoint]]] = {}
    points = metadata.entry_points()
    for kind in ("toolchains", "backends", "boards"):
        for each in points.select(group=f"regression.{kind}"):
            found.setdefault(kind, {}).setdefault(each.name, []).append(each)
    if len(found) < 3:
        raise SettingsError("This package's entry points are missing. Install it again with pip.")
    return found


def entries(kind: Kind) -> Mapping[str, list[metadata.EntryPoint]]:
    """By name. Nothing is imported."""
    return _installed(tuple(sys.path))[kind]


def load(kind: Kind, name: str, expected: type[_T]) -> _T:
    point, *others = entries(kind)[name]
    if others:
        raise SettingsError(
            f"{point.value} and {others[0].value} are both registered as {name!r} in regression.{kind}. "
            "Uninstall one of their packages, or rename it."
        )
    try:
        found = point.load()
    except Exception as error:
        raise SettingsError(
            f"{point.value}, which is registered as {name!r} in regression.{kind}, cannot be loaded: "
            f"{error!r}. Repair or uninstall its package."
        ) from error
    if not isinstance(found, expected):
        raise SettingsError(
            f"The entry point {name!r} in regression.{kind} is a {type(found).__name__}. "
            f"Point it at a regression.{expected.__name__}."
        )
    return found
