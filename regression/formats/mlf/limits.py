"""The `[mlf]` table: what an archive is expected to be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Literal

from regression.core.errors import suggest
from regression.core.validation import NonNegativeFloat, NonNegativeInt, Table
from regression.formats.mlf import csource, signature
from regression.formats.mlf.view import Contents, Module, Port


class PortLimits(Table):
    dtype: str | None = None
    size_bytes: NonNegativeInt | None = None


class Limits(Table):
    """A key that is left out is not checked. Sizes count all modules together."""

    version: int | None = None
    """The format's version."""
    name: str | None = None
    """A module has this name."""
    style: Literal["full-model", "operator"] | None = None
    """Every module's style."""
    executor: Literal["aot", "graph"] | None = None
    """Every module's executor."""
    target: str | None = None
    """The target has each of these words."""
    max_age_seconds: NonNegativeFloat | None = None
    """The export date is at most this far from now."""
    files: list[str] | None = None
    """Each path or glob matches a file."""
    functions: list[str] | None = None
    """Each text or glob is part of a function's name."""
    function_count: NonNegativeInt | None = None
    """The number of functions."""
    inputs: list[str] | dict[str, PortLimits] | None = None
    """The names of the inputs. A table by name can add `dtype` and `size_bytes`."""
    outputs: list[str] | dict[str, PortLimits] | None = None
    """The same for the outputs."""
    workspace_bytes: NonNegativeInt | None = None
    """The exact size of the workspace."""
    constants_bytes: NonNegativeInt | None = None
    """The exact size of the constants."""
    io_bytes: NonNegativeInt | None = None
    """The exact size of the inputs and outputs."""
    max_workspace_bytes: NonNegativeInt | None = None
    """The largest workspace."""
    max_constants_bytes: NonNegativeInt | None = None
    """The most constants."""
    max_io_bytes: NonNegativeInt | None = None
    """The largest inputs and outputs."""

    def problems(self, archive: Contents) -> list[str]:
        """One line for each limit that the archive breaks."""
        found = [*self._identity(archive), *self._sizes(archive), *self._listings(archive)]
        for module in archive.modules.values():
            found += self._module(module)
        for side in ("inputs", "outputs"):
            if (wanted := getattr(self, side)) is not None:
                found += _ports(side, wanted, _of_all_modules(archive, side))
        return list(dict.fromkeys(found))

    def _identity(self, archive: Contents) -> Iterator[str]:
        if self.version not in (None, archive.version):
            yield f"version is {archive.version}, expected {self.version}."
        if self.name is not None and self.name not in archive.modules:
            yield f"name is {', '.join(map(repr, archive.modules))}, expected {self.name!r}."

    def _module(self, module: Module) -> Iterator[str]:
        if self.style not in (None, module.style):
            yield f"style is {module.style!r}, expected {self.style!r}."
        if self.executor is not None and self.executor not in module.executors:
            yield f"executor is {' and '.join(module.executors) or 'none'!r}, expected {self.executor!r}."
        if self.target is not None and not any(
            {*self.target.split()} <= {*t.split()} for t in module.targets
        ):
            yield f"target is {', '.join(map(repr, module.targets))}, expected {self.target!r}."
        if self.max_workspace_bytes is not None and module.style == "operator":
            yield "the operator style declares no workspace for max_workspace_bytes to hold. Remove it."
        age = (datetime.now(UTC) - module.exported).total_seconds()
        if self.max_age_seconds is not None and abs(age) > self.max_age_seconds:
            yield (
                f"it was exported at {module.exported:%Y-%m-%d %H:%M:%S} UTC, {abs(age):.0f} s "
                f"{'ago' if age > 0 else 'from now'}; max_age_seconds is {self.max_age_seconds:g}."
            )

    def _sizes(self, archive: Contents) -> Iterator[str]:
        for key in ("workspace_bytes", "constants_bytes", "io_bytes"):
            size, exact, most = getattr(archive, key), getattr(self, key), getattr(self, f"max_{key}")
            if exact not in (None, size):
                yield f"{key} is {size}, expected {exact}."
            if most is not None and size > most:
                yield f"{key} is {size}, which is {size - most} over max_{key} = {most}."

    def _listings(self, archive: Contents) -> Iterator[str]:
        for pattern in self.files or ():
            if not any(fnmatchcase(name, pattern.removeprefix("./")) for name in archive.files):
                yield f"no file matches {pattern!r}. {suggest(pattern, archive.files)}"
        functions = [name for module in archive.modules.values() for name in module.functions]
        for pattern in self.functions or ():
            if not any(fnmatchcase(name, f"*{pattern}*") for name in functions):
                yield f"no function's name holds {pattern!r}. {suggest(pattern, functions)}"
        if self.function_count not in (None, len(functions)):
            yield f"function_count is {len(functions)}, expected {self.function_count}."


def _of_all_modules(archive: Contents, side: str) -> dict[str, Port]:
    listings = (signature.ports(module, side) for module in archive.modules.values())
    return {name: port for each in listings for name, port in each.items()}


def _ports(
    side: str, wanted: list[str] | Mapping[str, PortLimits], ports: Mapping[str, Port]
) -> Iterator[str]:
    if sorted(map(csource.sanitize, wanted)) != sorted(map(csource.sanitize, ports)):
        yield f"{side} are {list(ports) or 'not recorded in this archive'}, expected {list(wanted)}."
        return
    if not isinstance(wanted, Mapping):
        return
    by_c_name = {csource.sanitize(name): port for name, port in ports.items()}
    for name, limits in wanted.items():
        port = ports.get(name) or by_c_name[csource.sanitize(name)]
        for key in ("dtype", "size_bytes"):
            if getattr(limits, key) not in (None, getattr(port, key)):
                yield f"{side}.{name}.{key} is {getattr(port, key)}, expected {getattr(limits, key)}."
