"""What was expected: one file per case and platform. `docs/formats.md` gives the format."""

from regression.verdict.goldens.format import (
    Golden,
    NewerFormatError,
    StageRecord,
    encode,
    is_golden,
    path_for,
    read,
    store,
    write,
)
from regression.verdict.goldens.output import Output, needs_whole

__all__ = [
    "Golden",
    "NewerFormatError",
    "Output",
    "StageRecord",
    "encode",
    "is_golden",
    "needs_whole",
    "path_for",
    "read",
    "store",
    "write",
]
