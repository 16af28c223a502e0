"""From sources to an image for a board."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from regression.core import templating
from regression.core.errors import DeviceError, SettingsError
from regression.targets import cpus
from regression.targets.boards import image
from regression.targets.boards.microcontroller import Microcontroller, PortingLayer
from regression.targets.native import compilers, targets
from regression.targets.native.building import CompileUnit, LinkError, TargetCompiler, Templates

_OVERFLOW = re.compile(r"region [`'](\w+)':? overflowed by (\d+) bytes")


class FirmwareBuild:
    """The agent on one board. Around a user's runtime it is `hosted`, with a heap and a real C library."""

    def __init__(self, chip: Microcontroller[Any], name: str, flags: Sequence[str], *, hosted: bool) -> None:
        self.port, compiler = chip.porting_layer(), compilers.find(name, chip.site.base)
        _refuse_idle_overrides(chip.site.templates)
        target = (targets.runtime if hosted else targets.board)(self.port.core, compiler)
        self.toolchain = TargetCompiler(compiler, target, tuple(flags), chip.site.base)
        self.is_zig = compiler.family == "zig"
        self.templates = Templates(("firmware", "firmware/runtime", "libm"), chip.site.templates)
        self._script = self.port.linker_script or linker_script(self.port, self.templates, heap=hosted)

    def built(
        self, units: Sequence[CompileUnit], link: Callable[[list[Path], Path], None], *libraries: str | Path
    ) -> image.Image:
        return image.load(self.toolchain.program(units, [*libraries, self._script], link))

    def link(
        self, objects: Sequence[Path], folder: Path, *libraries: str | Path, stand_ins: Sequence[Path] = ()
    ) -> None:
        options = ["-T", str(self._script), "-Wl,-e,Reset_Handler", "-Wl,--gc-sections", *libraries]
        try:
            self.toolchain.link(objects, folder / image.ELF, options, stand_ins)
        except LinkError as error:
            _raise_if_too_large(error.log, self.port)
            raise
        image.describe(folder, self.toolchain.compiler.version)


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


def _refuse_idle_overrides(overrides: Path | None) -> None:
    if overrides is None:
        return
    paths = [*overrides.glob("firmware/**/*.c"), *overrides.glob("firmware/**/*.j2")]
    idle = [path for path in paths if not (templating.BUILT_IN / path.relative_to(overrides)).exists()]
    if idle:
        raise SettingsError(
            f"{idle[0]} takes the place of no template, so it would not be used. The firmware is "
            "firmware/runtime/agent.c, and firmware/runtime/program.c.j2 joins it to generated code."
        )
