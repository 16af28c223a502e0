"""Users' kernel sources, as files of an archive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from regression.core import cache
from regression.core.errors import SettingsError
from regression.formats.mlf import csource, files, schema
from regression.model.kernels import SOURCE_SUFFIXES, UserCode

_FOLDER = "codegen/host/user"
_COMPILED_STAGES = {"csim", "hardware"}


def condition(stages: Sequence[str] | None) -> str | None:
    """The preprocessor test for these stages, or None where they are all that there are."""
    if stages is None or set(stages) >= _COMPILED_STAGES:
        return None
    return " || ".join(f"defined({csource.stage_macro(each)})" for each in sorted(set(stages))) or "0"


def collect(users: Iterable[UserCode], module: str) -> tuple[dict[str, bytes], list[schema.UserSource]]:
    """The files, and how to compile them.

    Each source is compiled once, however many nodes use it, by inclusion in a `<module>_lib<N>.c`. That keeps
    `codegen/host/src/*.c` the whole program, which is what firmware projects build.
    """
    found: dict[str, bytes] = {}
    units: dict[tuple[bytes, tuple[str, ...]], list[tuple[str, str, UserCode]]] = {}
    for user in users:
        folder = f"{_FOLDER}/{cache.digest(user.files)[:8]}"
        for name, content in sorted(user.files.items()):
            if not files.is_safe(name) or '"' in name:
                raise SettingsError(f"The kernel file {name!r} cannot be named so in an archive. Rename it.")
            found[f"{folder}/{name}"] = content
            if name.endswith(SOURCE_SUFFIXES):
                units.setdefault((content, user.flags), []).append((folder, name, user))
    sources = []
    for number, uses in enumerate(units.values(), start=2):
        folder, name, first = uses[0]
        limits = [user.stages for _, _, user in uses]
        stages = None if None in limits else sorted({stage for each in limits for stage in each or ()})
        test = condition(stages)
        include = f'#include "../user/{PurePosixPath(folder).name}/{name}"\n'
        wrapper = f"codegen/host/src/{module}_lib{number}{PurePosixPath(name).suffix}"
        found[wrapper] = (f"#if {test}\n{include}#endif\n" if test else include).encode()
        sources.append(
            schema.UserSource(
                path=f"{folder}/{name}",
                wrapper=wrapper,
                includes=[str(PurePosixPath(folder, each)) for each in first.includes],
                flags=list(first.flags),
                stages=stages if test else None,
            )
        )
    return found, sources
