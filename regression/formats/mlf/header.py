"""What `tvmgen_<name>.h` says: the only place that gives the order of a module's arguments."""

from __future__ import annotations

import re
from typing import NamedTuple


class Header(NamedTuple):
    """`structs` and `run_arguments` use names less the prefix, such as `inputs` and `workspace_pools`.

    `macros` holds the text of each macro, also less the prefix: `WORKSPACE_SIZE`.
    """

    structs: dict[str, tuple[str, ...]]
    macros: dict[str, str]
    run_arguments: tuple[str, ...]

    def size(self, macro: str) -> int | None:
        text = self.macros.get(macro.upper(), "")
        return int(text) if re.fullmatch(r"[0-9]{1,15}", text) else None


def without_comments(code: str) -> str:
    return re.sub(r"/\*.*?(?:\*/|\Z)|//[^\n]*", " ", code, flags=re.DOTALL)


def decode(content: bytes, module: str) -> Header:
    code = without_comments(content.decode("latin-1")).replace("\r", "").replace("\\\n", "")
    prefix = f"(?i:tvmgen_{re.escape(module)}_)"
    structs = {
        name: tuple(re.findall(r"\*\s*(\w+)\s*;", body, re.ASCII))
        for name, body in re.findall(rf"struct\s+{prefix}(\w+)\s*\{{([^{{}}]*)\}}", code, re.ASCII)
    }
    macros = {name: text.strip() for name, text in re.findall(rf"#define\s+{prefix}(\w+)(.*)", code)}
    run = re.search(rf"{prefix}run\s*\(([^()]*)\)", code)
    return Header(structs, macros, tuple(re.findall(rf"{prefix}(\w+)", run[1] if run else "", re.ASCII)))
