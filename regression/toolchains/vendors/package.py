"""A vendor's toolchain as something to install: its facts, its pins and its release."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from regression.core.environment import Installation
from regression.core.errors import SettingsError

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class VendorPackage:
    """`pythons` are the versions that its pins have wheels for, and `conda` what it needs besides.

    `takes` starts with the usual kind of model. `release` is a version to use in place of the pinned one.
    `resolved` are the packages whose dependencies vary with their build, so that no list can pin them.
    """

    name: str
    takes: tuple[str, ...]
    licence: str
    size: str
    pythons: tuple[str, ...]
    targets: tuple[str, ...] = ()
    conda: tuple[str, ...] = ()
    free_layers: bool = False
    release: str | None = None
    resolved: tuple[str, ...] = ()

    def at(self, release: str | None) -> Self:
        if release is None or release == self.version:
            return self
        if not re.fullmatch(r"[0-9][0-9A-Za-z.+]*", release):
            raise SettingsError(
                f"{release!r} is no version of {self.name}. Write one such as {self.version}."
            )
        return replace(self, release=release)

    @property
    def installation(self) -> Installation:
        return Installation(f"{self.name}-{self.release}" if self.release else self.name)

    @property
    def pins(self) -> Path:
        return _FOLDER / "pins" / f"{self.name}.txt"

    @property
    def file(self) -> Path:
        return _FOLDER / "adapters" / f"{self.name.replace('-', '_')}.py"

    @property
    def install_command(self) -> str:
        return f"regression toolchains install {self.name}" + (f"=={self.release}" if self.release else "")

    @property
    def requirements(self) -> list[str]:
        """Its own package comes first. Another `release` replaces it and those released with it."""
        lines = self.pins.read_text("utf-8").splitlines()
        pins = [line.split("==") for line in lines if line and not line.startswith("#")]
        own = pins[0][1]
        return [f"{name}=={self.release if self.release and pin == own else pin}" for name, pin in pins]

    @property
    def version(self) -> str:
        return self.requirements[0].partition("==")[2]
