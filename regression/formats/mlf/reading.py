"""The public view of an archive."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from regression.formats.mlf.files import export_time
from regression.formats.mlf.limits import Limits
from regression.formats.mlf.view import Contents, restamped


class Archive(Contents):
    """What `read` and the `mlf` fixture return."""

    def expect(self, **limits: Any) -> None:
        """Raise `AssertionError` unless every limit holds. The keywords are those of the `[mlf]` table."""
        __tracebackhide__ = True
        if problems := Limits.parse(limits, "expect()").problems(self):
            raise AssertionError("\n".join([f"{self.path.name} is not as expected:", *problems]))


def read(path: str | PathLike[str]) -> Archive:
    """Versions 4 to 7, as a tar, compressed tar, folder or bare `metadata.json`. Nothing in it is run."""
    return Archive.read(Path(path))


def as_exported_now(path: Path) -> Archive:
    """A cached archive as `Model.export_mlf` would write it."""
    return Archive.of(path, restamped(path, export_time()))
