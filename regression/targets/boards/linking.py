"""Linking objects into an image for a board."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from regression.core.errors import DeviceError
from regression.targets import cpus
from regression.targets.boards import image
from regression.targets.boards.microcontroller import PortingLayer
from regression.targets.native.building import LinkError, TargetCompiler, Templates

_OVERFLOW = re.compile(r"region [`'](\w+)':? overflowed by (\d+) bytes")


def link(
    toolchain: TargetCompiler,
    objects: Sequence[Path],
    port: PortingLayer,
    script: Path,
    folder: Path,
    libraries: Sequence[str | Path] = (),
    stand_ins: Sequence[Path] = (),
) -> None:
    """Make the image in `folder`."""
    options = ["-T", str(script), "-Wl,-e,Reset_Handler", "-Wl,--gc-sections"]
    try:
        toolchain.link(objects, folder / image.ELF, [*options, *libraries], stand_ins)
    except LinkError as error:
        _raise_if_too_large(error.log, port)
        raise
    image.describe(folder, toolchain.compiler.version)


def linker_script(port: PortingLayer, templates: Templates, *, heap: bool) -> Path:
    thread_local = cpus.family_of(port.core).thread_local
    return templates.rendered("firmware/link.ld.j2", memory=port.memory, heap=heap, thread_local=thread_local)


def _raise_if_too_large(log: str, port: PortingLayer) -> None:
    excess: dict[str, int] = {}
    for region, count in _OVERFLOW.findall(log):
        excess[region] = max(excess.get(region, 0), int(count))
    if not excess:
        return
    ours = {
        "FLASH": f"flash (`flash_size` is {port.memory.flash_size:,})",
        "RAM": f"RAM (`ram_size` is {port.memory.ram_size:,}, `stack_size` {port.memory.stack_size:,})",
    }
    names = {} if port.linker_script else ours
    needs = " and ".join(
        f"{count:,} more bytes of {names.get(region, region)}" for region, count in excess.items()
    )
    raise DeviceError(
        f"The model is too large for the board: it needs {needs}. Use a smaller model, or a board with more "
        "memory and its sizes in [backends.hardware]."
    ) from None
