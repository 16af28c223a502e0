"""From a platform's name to its toolchain, that toolchain's settings and the reference's number format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from regression.core import registry
from regression.core.errors import SettingsError, suggest
from regression.graph import platforms
from regression.model import contract
from regression.model.options import DEFAULT_BACKENDS, DEFAULT_TOOLCHAIN, Chip, ChipTable

_FROM_FILE = "adapter"  # the toolchain behind `toolchain = "FILE.py"`


def _default_backends(toolchain: str) -> dict[str, str]:
    own = contract.backend(toolchain)
    taken = [stage for stage in contract.toolchain(toolchain).stages if own and stage in own.stages]
    return DEFAULT_BACKENDS | dict.fromkeys(taken, toolchain)


def _vendors() -> list[str]:
    return [name for name in registry.entries("toolchains") if name not in (DEFAULT_TOOLCHAIN, _FROM_FILE)]


def _platforms_of(toolchain: str) -> dict[str, str | None]:
    return {f"{toolchain}-{each}": each for each in contract.toolchain(toolchain).targets} or {
        toolchain: None
    }


def _registered(name: str) -> Chip | None:
    if name in platforms.NAMES:
        return Chip(platforms.resolve(name))
    for toolchain in _vendors():
        if name.startswith(toolchain) and name in (targets := _platforms_of(toolchain)):
            number_format = dataclasses.replace(platforms.resolve("int8"), name=name)
            return Chip(number_format, toolchain, targets[name], backends=_default_backends(toolchain))
    return None


def resolve(name: str, tables: Mapping[str, ChipTable], derived: tuple[str, ...] = ()) -> Chip:
    """A table with a built-in platform's name amends that, so its cases keep their goldens and history."""
    built_in = _registered(name)
    if built_in and name not in tables:
        return built_in
    if name not in tables:
        where = f"[chips.{derived[-1]}]: unknown base" if derived else "Unknown platform"
        known = [*platforms.NAMES, *tables, *(each for one in _vendors() for each in _platforms_of(one))]
        raise SettingsError(f"{where} {name!r}. {suggest(name, known)}")
    if name in derived:
        raise SettingsError(f"[chips.{name}] is its own base: {' -> '.join((*derived, name))}.")
    table = tables[name]
    if built_in and (table.base == name or not table.states("base")):
        base = built_in
    else:
        base = resolve(table.base, tables, (*derived, name))
    if built_in and (
        table.toolchain or (base.toolchain, base.target) != (built_in.toolchain, built_in.target)
    ):
        raise SettingsError(
            f"[chips.{name}] has the name of a built-in platform, and another toolchain or target. "
            "Give it a name of its own."
        )
    if table.toolchain:
        base = Chip(
            base.number_format, _FROM_FILE, file=table.toolchain, backends=_default_backends(_FROM_FILE)
        )
    if base.toolchain == DEFAULT_TOOLCHAIN and (table.options or table.python or table.version):
        raise SettingsError(
            f"[chips.{name}]: `options`, `python` and `version` are not for the built-in toolchain. "
            "Name a vendor's platform as `base`, or an adapter as `toolchain`."
        )
    return dataclasses.replace(
        base,
        number_format=table.applied(name, base.number_format),
        options={**base.options, **table.options},
        python=table.python or base.python,
        version=table.version or base.version,
    )


def takes_programs(platform: str, tables: Mapping[str, ChipTable]) -> bool:
    """Whether it builds a PyTorch program itself, and not its export to ONNX."""
    return "pt2" in contract.toolchain(resolve(platform, tables).toolchain).formats
