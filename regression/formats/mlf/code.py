"""The code of an archive: what it defines, and what memory it asks for."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property

from regression.formats.mlf.files import Files

_CODE = re.compile(r"codegen/[^/]+/(src/[^/]+\.(c|cc|cpp)|lib/[^/]+\.o)")
# Opening with the letters, and not with \b, lets the search skip through megabytes of weights.
_DEFINITION = re.compile(r"int(?<!\wint)(?:32_t)?\s+(\w+)\s*\(([^()]*)\)\s*\{", re.ASCII)
_ALLOCATION = re.compile(r"TVMBackendAllocWorkspace\(\s*\w+\s*,\s*\w+\s*,\s*(?:\(uint64_t\))?(\d{1,12})?")
STATIC_WORKSPACE = re.compile(r"static\s+uint8_t\s+global_workspace\[([^\]]*)\]")


class Code:
    """`sources` holds C and C++ as Latin-1, which keeps every byte."""

    def __init__(self, files: Files) -> None:
        names = sorted(name for name in files if _CODE.fullmatch(name))
        self.objects = {name: files[name] for name in names if name.endswith(".o")}
        self.sources = {name: files[name].decode("latin-1") for name in names if name not in self.objects}

    @property
    def is_empty(self) -> bool:
        return not self.sources and not self.objects

    @cached_property
    def text(self) -> str:
        return "\n".join(self.sources.values())

    @cached_property
    def functions(self) -> dict[str, tuple[str, ...]]:
        """The parameters of each function that the sources define."""
        found = _DEFINITION.findall(self.text)
        return {name: tuple(filter(None, map(str.strip, listed.split(",")))) for name, listed in found}

    def defines(self, function: str) -> bool:
        symbol = function.encode() + b"\0"
        return function in self.functions or any(symbol in each for each in self.objects.values())

    def body(self, function: str) -> str:
        """The text from the function's start to the next function."""
        for definition in _DEFINITION.finditer(self.text):
            if definition[1] == function:
                following = _DEFINITION.search(self.text, definition.end())
                return self.text[definition.end() : following.start() if following else None]
        return ""

    def allocations(self) -> list[list[int]] | None:
        """The sizes that each function asks the allocator for, or None if some cannot be read."""
        if any(b"TVMBackendAllocWorkspace" in each for each in self.objects.values()):
            return None
        by_function = defaultdict(list)
        if "TVMBackendAllocWorkspace" in self.text:
            for index, part in enumerate(_DEFINITION.split(self.text)):
                for size in _ALLOCATION.findall(part):
                    if not size:
                        return None
                    by_function[index].append(int(size))
        return list(by_function.values())

    def static_workspaces(self) -> dict[str, str]:
        """The size of `global_workspace`, as C, in each file that has one."""
        found = {name: STATIC_WORKSPACE.search(text) for name, text in self.sources.items()}
        return {name: match[1] for name, match in found.items() if match}
