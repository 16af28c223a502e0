"""The board, its host and the toolchains' folder, from an option or else the environment."""

from __future__ import annotations

import os
from pathlib import Path

from regression.core import cache, masking
from regression.core.errors import SettingsError


def chosen_device(given: str | None, *, needed: bool = True) -> str | None:
    """An empty value is a variable that a script failed to fill, so the emulator must not stand in."""
    url = os.environ.get("REGRESSION_DEVICE") if given is None else given
    if needed and url is not None and not url.strip():
        source = "REGRESSION_DEVICE" if given is None else "The device option"
        raise SettingsError(
            f"{source} is empty. Give it a board's URL, or unset it to use each case's own devices."
        )
    masking.hide_passwords_in(url or "")
    return url or None


def chosen_host(given: str | None) -> str | None:
    return given or os.environ.get("REGRESSION_HOST") or None


def toolchains_root() -> Path:
    if chosen := os.environ.get("REGRESSION_TOOLCHAINS"):
        return Path(chosen).expanduser().absolute()
    return cache.root().with_name(f"{cache.root().name}-toolchains")


class Installation:
    """The folder that `regression toolchains install` fills for a toolchain."""

    SHUT_OUT = ("PYTHONPATH", "PYTHONHOME")
    """Nothing of this Python may reach the pinned one."""

    def __init__(self, name: str) -> None:
        self.folder = toolchains_root() / name
        self.python = self.folder / "venv" / "bin" / "python"
        self.stamp = self.folder / "installed"
        """Written last, so it shows that the rest is whole."""
