"""`[kernels.NAME]`: a user's C function in place of the generated kernel of a node or an operator type."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from regression.core import templating
from regression.core.errors import SettingsError
from regression.core.ir import Graph, Node
from regression.core.validation import Table, matching, not_empty, within

_HEADER = "regression_kernel.h"
SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".S")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".inc")
_MOST_HEADER_BYTES = 64 << 20


@dataclass(frozen=True)
class UserCode:
    """A user's `int32_t symbol(void *argument..., void *scratch)`, which returns 0 on success.

    `files` maps relative paths to content, sources and headers alike. `stages` limits where it is built;
    elsewhere the generated function runs.
    """

    symbol: str
    files: Mapping[str, bytes]
    includes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    scratch_bytes: int = 0
    stages: tuple[str, ...] | None = None


class KernelSettings(Table):
    symbol: Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a C function")]
    """The function's name."""
    sources: Annotated[list[str], not_empty]
    """C, C++ or assembly files. They go into the archive with the headers beside them."""
    includes: list[str] = []
    """Folders of headers, which go into the archive up to 64 MB."""
    flags: list[str] = []
    """Compiler flags for these sources."""
    scratch_bytes: Annotated[int, within(0, 1 << 30)] = 0
    """Working memory, which keeps nothing between calls."""
    stages: Annotated[list[Literal["csim", "hardware"]], not_empty] | None = None
    """`["csim"]` or `["hardware"]`, to keep the generated kernel in the other."""


def names_of(node: Node) -> list[str]:
    """What a table can call a device node, the most specific first."""
    is_depthwise = node.op == "conv" and node.attrs["groups"] > 1 and node.arrays["weights"].shape[3] == 1
    names = [node.name, "depthwise_conv" if is_depthwise else "", node.file_op, node.op]
    return [name for name in names if name]


def by_node(tables: Mapping[str, UserCode], graph: Graph) -> dict[str, UserCode]:
    """The code for each device node that a table covers. A node's name stands for that node alone."""
    types = tables.keys() - {node.name for node in graph.nodes}
    found = {}
    for node in graph.nodes:
        if node.on_host:
            continue
        name, *others = names_of(node)
        if covering := [name] if name in tables else [each for each in others if each in types]:
            found[name] = tables[covering[0]]
    return found


def load(
    settings: Mapping[str, KernelSettings | Mapping[str, Any]], resolve: Callable[[str], Path]
) -> dict[str, UserCode]:
    """Read each node's sources, with the headers beside them and below its include folders."""
    found = {}
    for node, given in settings.items():
        where = f"[kernels.{node!r}]"
        table = given if isinstance(given, KernelSettings) else KernelSettings.parse(given, where)
        found[node] = _read(table, resolve, where)
    return found


def _read(table: KernelSettings, resolve: Callable[[str], Path], where: str) -> UserCode:
    sources, folders = (
        [resolve(each).resolve() for each in paths] for paths in (table.sources, table.includes)
    )
    for source in sources:
        if not source.is_file() or source.suffix not in SOURCE_SUFFIXES:
            raise SettingsError(
                f"{where}: {source} is no source file. Its name must end in {', '.join(SOURCE_SUFFIXES)}."
            )
    for folder in folders:
        if not folder.is_dir():
            raise SettingsError(f"{where}: the include folder {folder} does not exist. Correct `includes`.")
    nearby = [
        *(p for each in sources for p in each.parent.iterdir()),
        *(p for each in folders for p in each.rglob("*")),
    ]
    headers = [path for path in nearby if path.suffix in _HEADER_SUFFIXES and path.is_file()]
    if sum(path.stat().st_size for path in headers) > _MOST_HEADER_BYTES:
        raise SettingsError(
            f"{where}: the headers travel in the archive, and come to over {_MOST_HEADER_BYTES >> 20} MB. "
            "Name narrower folders in `includes`."
        )
    # Paths keep their relation to one another, so `#include "../x.h"` still works.
    top = Path(os.path.commonpath([*(each.parent for each in sources), *folders]))
    files = {path.relative_to(top).as_posix(): path.read_bytes() for path in (*sources, *headers)}
    # Beside each source, the header is found with no flags at all.
    for source in sources:
        name = (source.parent / _HEADER).relative_to(top).as_posix()
        files[name] = templating.find(f"kernels/{_HEADER}").read_bytes()
    includes = dict.fromkeys(each.relative_to(top).as_posix() for each in (*folders, sources[0].parent))
    stages = None if table.stages is None else tuple(table.stages)
    return UserCode(table.symbol, files, tuple(includes), tuple(table.flags), table.scratch_bytes, stages)
