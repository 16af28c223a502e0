"""Model Library Format: reading, writing and preparing archives, all without TVM."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regression.core import cache, templating
from regression.core.errors import BuildError, DataError
from regression.core.result import TensorSpec
from regression.formats.mlf import dtypes, files
from regression.formats.mlf.program import Buffer, Entry, Program, Source

_DESCRIPTION = "program.json"


def prepare(
    path: Path,
    stage: str,
    inputs: Sequence[TensorSpec] = (),
    outputs: Sequence[TensorSpec] = (),
    *,
    measure: bool = False,
) -> Program:
    """One entry for each module. Given a model's tensors, the one entry that fits them, under their names."""

    def make(folder: Path) -> None:
        from regression.formats.mlf.unpack import Unpacker
        from regression.formats.mlf.view import Contents

        contents = Contents.read(path)
        try:
            described = Unpacker(contents, stage, measure).write(folder, inputs, outputs)
        except (DataError, BuildError) as error:
            raise type(error)(f"{path.name}: {error}") from None
        (folder / _DESCRIPTION).write_text(json.dumps(described, default=str), encoding="utf-8")

    # Reading a folder vets it, so that no link is followed and no huge file hashed.
    content = path if path.is_file() else files.load(path)
    specs = [[(name, shape, dtype.name) for name, shape, dtype in side] for side in (inputs, outputs)]
    key = cache.digest(content, stage, specs, measure, templating.BUILT_IN / "mlf")
    folder = cache.entry("program", key, make)
    described = json.loads((folder / _DESCRIPTION).read_bytes())
    return Program(
        sources=tuple(
            Source(folder / name, (*(f"-I{folder / each}" for each in includes), *flags))
            for name, includes, flags in described["sources"]
        ),
        includes=tuple(folder / name for name in described["includes"]),
        entries=tuple(Entry(name, *map(_buffers, sides)) for name, *sides in described["entries"]),
    )


def _buffers(listed: list[Any]) -> tuple[Buffer, ...]:
    return tuple(
        Buffer(name, tuple(shape), dtypes.from_name(dtype), None if order is None else tuple(order))
        for name, shape, dtype, order in listed
    )
