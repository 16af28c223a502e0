"""One board, and the settings that apply to it."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from regression.core import registry
from regression.core.errors import SettingsError
from regression.core.validation import NonNegativeFloat, NonNegativeInt, Table

SHARING_KEYS = ("retries", "lease_timeout")
_Settings = TypeVar("_Settings", bound=Table)


@dataclass(frozen=True)
class Device:
    """`scheme://target?option=value`."""

    url: str
    scheme: str
    target: str
    options: Mapping[str, str] = field(default_factory=dict, compare=False)
    emulator: bool = False

    def address(self) -> tuple[str, int]:
        """The target as a host and a port."""
        match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):([0-9]{1,5})/?", self.target)
        if not match or not 0 < int(match[3]) < 1 << 16:
            raise SettingsError(f"{self.url} needs a host and a port, as in {self.scheme}://localhost:3333.")
        return match[1] or match[2], int(match[3])

    def settings(self, keys: type[_Settings], table: Mapping[str, Any] | None = None) -> _Settings:
        """Those of its URL, and of `table`, which is a case's `[backends.hardware]`."""
        where = self.url if table is None else f"[backends.hardware] for {self.url}"
        return keys.parse(settings_for(self, table or {}), where)


class Sharing(Table):
    """The keys that every kind of board takes."""

    retries: NonNegativeInt = 2
    """Further tries after a transport fault. A mismatch is never retried."""
    lease_timeout: NonNegativeFloat = 3600
    """Seconds to wait for a board that is in use."""

    @classmethod
    def of(cls, device: Device, table: Mapping[str, Any]) -> Sharing:
        given = {key: value for key, value in all_settings(device, table).items() if key in SHARING_KEYS}
        return cls.parse(given, f"[backends.hardware] for {device.url}")


def all_settings(device: Device, table: Mapping[str, Any]) -> dict[str, Any]:
    """`[backends.hardware]`, then its table for the device's scheme, then the options in the URL."""
    own = table.get(device.scheme, {})
    if not isinstance(own, Mapping):
        raise SettingsError(f"[backends.hardware]: {device.scheme} must be a table; found {own!r}.")
    common = {key: value for key, value in table.items() if key not in registry.entries("boards")}
    return {**common, **own, **{key: _decoded(key, text) for key, text in device.options.items()}}


def settings_for(device: Device, table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the board's own backend validates: all but those of sharing."""
    return {key: value for key, value in all_settings(device, table).items() if key not in SHARING_KEYS}


def _decoded(key: str, text: str) -> Any:
    if key == "probe":  # A serial number is text, even when it is all digits.
        return text
    with contextlib.suppress(ValueError):
        return int(text, 0)
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text
