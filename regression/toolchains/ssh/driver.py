"""What `remote.py` holds on a Linux board. It travels as source, and keeps to Python 3.8."""

from __future__ import annotations

import platform
import sys


class LinuxBoard:
    identity = "linux"  # One lease covers the whole board, under any of its names.

    def versions(self) -> dict[str, str]:
        try:
            import numpy
        except ImportError as error:
            raise ImportError(f"{sys.executable}: {error}. Install NumPy there, or set `python`.") from None
        return {
            "board system": f"{platform.system()} {platform.release()} {platform.machine()}",
            "board python": platform.python_version(),
            "board numpy": numpy.__version__,
        }

    def close(self) -> None:
        """Nothing is open."""


DRIVER = LinuxBoard
