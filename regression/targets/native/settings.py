"""The keys of `[backends.csim]`, and those that it shares with `[backends.hardware]`."""

from typing import Annotated

from regression.core.validation import PositiveFloat, Table, not_empty


class CompilerSettings(Table):
    """`compiler` is `zig`, or the name or path of a GCC or Clang. `flags` follow ours, so they win."""

    compiler: Annotated[str, not_empty] = "zig"
    """The bundled zig, or a GCC or Clang by name or path."""
    flags: list[str] = []
    """Added after our own flags. Paths in them start at the case."""


class SimulatorSettings(CompilerSettings):
    """`timeout` is in seconds per sample."""

    timeout: PositiveFloat = 60
    """Seconds that one sample may take."""
