"""The files of a `Program`: an archive's code, made fit to build, and glue."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from regression.core import templating
from regression.core.errors import DataError
from regression.core.result import TensorSpec
from regression.formats.mlf import csource, files, porting, schema, signature
from regression.formats.mlf.conventions import OBJECT_ALIGNMENT, Caller
from regression.formats.mlf.program import Buffer, Entry
from regression.formats.mlf.view import Contents
from regression.graph.segments import POSITION

PEAK = Buffer("measured workspace peak", (), np.dtype("uint64"))
"""The extra output of each entry in a measuring build."""

_POSITION = Buffer(POSITION, (), np.dtype("uint32"))
_GLUE = "regression_glue.c"
_MAX_STATIC_BYTES = 1 << 30
# Room for code that overruns its workspace to be measured rather than to crash.
_SPARE_BYTES = 4 << 20
# What compilers let pass when TVM generated this code, and what that code assumes.
_OLD_C_FLAGS = ("-w", "-fwrapv", "-fno-strict-aliasing")
_OLD_C_ERRORS = ("implicit-function-declaration", "incompatible-pointer-types", "int-conversion")


class Unpacker:
    """`_files` is what gets written, and `_sources` holds (path, include folders, flags) for each unit."""

    def __init__(self, contents: Contents, stage: str, measure: bool) -> None:
        self._contents, self._stage, self._measure = contents, stage, measure
        self._code = contents.module().code
        self._files = {
            name: content
            for name, content in contents.files.items()
            if name.startswith(("codegen/", "runtime/include/"))
        }
        self._sources: list[tuple[str, list[str], list[str]]] = []
        self._regions: list[str] = []

    def write(
        self, folder: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> dict[str, Any]:
        """Returns the fields of the `Program`, with paths that are relative to the folder."""
        if self._code.is_empty:
            raise DataError("it holds no code under codegen/. Name the whole archive.")
        self._files |= porting.headers("include", "stand-ins")
        if self._contents.sidecar is None:
            self._files |= porting.headers("legacy", "stand-ins")
        self._add_code()
        if outputs:
            chosen = [signature.fitting(self._contents, inputs, outputs)]
        else:
            chosen = [(module, signature.entry_of(module)) for module in self._contents.modules.values()]
        callers = [Caller(module, entry, index) for index, (module, entry) in enumerate(chosen)]
        self._files[_GLUE] = self._glue(callers).encode()
        self._sources.append((_GLUE, [], []))
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return {
            "sources": self._sources,
            "includes": ["codegen/host/include", "stand-ins", "runtime/include"],
            "entries": [self._entry(each) for each in callers],
        }

    def _entry(self, caller: Caller) -> Entry:
        """With the arguments that the glue adds."""
        entry = caller.entry
        inputs = (*entry.inputs, _POSITION) if caller.has_state else entry.inputs
        return entry._replace(
            inputs=inputs, outputs=(*entry.outputs, PEAK) if self._measure else entry.outputs
        )

    def _add_code(self) -> None:
        sidecar, stage = self._contents.sidecar, self._stage
        for name, content in self._code.objects.items():
            porting.check_object(name, content, stage)
            self._sources.append((name, [], []))
        users = sidecar.user_sources if sidecar else []
        for user in users:
            if user.stages is None or stage in user.stages:
                self._add_user_source(user)
        stage_flags = [f"-D{csource.stage_macro(stage)}"] if users else []
        wrappers = {user.wrapper for user in users}
        headers = {PurePosixPath(name).name for name in self._files}
        measured = self._code.static_workspaces() if self._measure else {}
        for index, name in enumerate(each for each in self._code.sources if each not in wrappers):
            text = self._code.sources[name]
            if not sidecar:
                text = porting.repaired(text)
                porting.check_portable(name, text, stage, headers)
            if name in measured:
                self._regions.append(f"regression_workspace_{index}")
                text = porting.with_visible_workspace(text, self._regions[-1], _SPARE_BYTES)
            for number, part in enumerate(porting.in_parts(text) if sidecar else [text]):
                path = f"{name}.{number}.c" if number else name
                self._files[path] = part.encode("latin-1")
                self._sources.append((path, [], stage_flags if sidecar else _old_flags(name, index)))

    def _add_user_source(self, user: schema.UserSource) -> None:
        if user.path not in self._files or not all(map(files.is_safe, user.includes)):
            raise DataError(f"{schema.SIDECAR} lists {user.path!r} or its folders, which the archive lacks.")
        porting.check_portable(user.path, self._files[user.path].decode("latin-1"), self._stage, None)
        self._sources.append((user.path, user.includes, user.flags))

    def _glue(self, callers: list[Caller]) -> str:
        alignment = OBJECT_ALIGNMENT if self._code.objects else csource.ALIGNMENT
        arena_bytes = self._arena_bytes(alignment)
        static = [size for each in callers for size in (*each.pools.values(), *each.buffers.values())]
        static += [b.nbytes for each in callers for b in (*each.entry.inputs, *each.entry.outputs)]
        if arena_bytes + sum(static) > _MAX_STATIC_BYTES:
            raise DataError(f"it asks for {arena_bytes + sum(static)} bytes of buffers, which is absurd.")
        return templating.render(
            "mlf/glue.c.j2",
            callers=callers,
            prototypes={name: text for each in callers for name, text in each.prototypes.items()},
            alignment=alignment,
            arena_bytes=arena_bytes,
            is_foreign=self._contents.sidecar is None,
            has_objects=bool(self._code.objects),
            measure=self._measure,
            spare_bytes=_SPARE_BYTES if self._measure else 0,
            regions=self._regions,
        )

    def _arena_bytes(self, alignment: int) -> int:
        """What the allocator calls can hold at once, read from the code: the metadata may be wrong."""
        by_function = self._code.allocations()
        if by_function is None:
            return 2 * self._contents.workspace_bytes + 512 * alignment
        # Each block has a header and padding. An AOT main function keeps its blocks while a kernel runs.
        totals = sorted(sum(size + 2 * alignment for size in sizes) for sizes in by_function)
        nested = any("aot" in module.executors for module in self._contents.modules.values())
        return sum(totals[-2:] if nested else totals[-1:])


def _old_flags(name: str, index: int) -> list[str]:
    tolerated = [f"-Wno-{each}" for each in _OLD_C_ERRORS] if name.endswith(".c") else []
    # Every file or module may define these, and the glue uses neither.
    renamed = [f"-D{symbol}={symbol}_{index}" for symbol in ("TVMSystemLibEntryPoint", "__tvm_module_ctx")]
    return [*_OLD_C_FLAGS, *tolerated, *renamed]
