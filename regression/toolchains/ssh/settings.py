"""The keys of an `ssh://` board."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regression.core import files
from regression.core.errors import SettingsError
from regression.core.validation import PositiveInt, Table
from regression.targets.boards.device import Device, settings_for
from regression.targets.boards.remote import Host
from regression.toolchains.foreign import Seconds


class SshSettings(Table):
    python: str = "python3"
    """The board's interpreter, which needs NumPy and the runtime."""
    ssh_config: str | None = None
    """A file of settings for `ssh`, in place of the user's own."""
    env: dict[str, str] = {}
    """Variables for the board's Python."""
    timeout: Seconds = 600
    """Seconds for each sample, or `"none"`. The first includes copying and loading the model."""
    delegate: str | None = None
    """For a TFLite file, the path of a LiteRT delegate on the board."""
    provider: str | None = None
    """For an ONNX file, the execution provider of ONNX Runtime. By default it is the CPU's."""
    runtime_options: dict[str, str | int | float] = {}
    """Options for that delegate or provider."""
    threads: PositiveInt | None = None
    """How many threads LiteRT or ONNX Runtime uses."""

    @classmethod
    def of(cls, device: Device, table: Mapping[str, Any]) -> SshSettings:
        given = files.expand_all(settings_for(device, table))
        return cls.parse(given, f"[backends.hardware] for {device.url}")

    @property
    def for_runtime(self) -> dict[str, Any]:
        """What is stated of the keys that only LiteRT and ONNX Runtime read."""
        return self.to_dict(("delegate", "provider", "runtime_options", "threads"))

    def host(self, device: Device, base: Path) -> Host:
        if "/" in device.target:
            raise SettingsError(f"{device.url} has a path. Write it like ssh://user@board:22?python=PATH.")
        config = self.ssh_config and str(base / Path(self.ssh_config).expanduser())
        return Host(Host.parse(device.target).destination, self.python, config, self.env)
