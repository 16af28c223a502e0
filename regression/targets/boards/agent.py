"""The agent: our firmware around a user's runtime, as files to export and as a built image."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regression.core import cache, templating
from regression.core.errors import BuildError, SettingsError
from regression.targets import cpus
from regression.targets.boards import image, linking
from regression.targets.boards.image import Image
from regression.targets.boards.microcontroller import Microcontroller, PortingLayer
from regression.targets.native.building import CompileUnit, LinkError, Templates, include_flags

MODEL_SOURCE = "model_file.c"
_TFLITE_MICRO_GLUE = "regression_tflite_micro.h"
_INCLUDED = re.compile(r'^#include "([\w.]+)"', re.M)
_ESCAPED = [f"\\{byte:o}" for byte in range(256)]
_BYTES_A_LINE = 1024
_STANDARD = ("-lc", "-lm", "-lgcc", "-lstdc++", "-lc++", "-lnosys")
# A name that C++ has mangled. Nothing requires this function, so the linker would not miss it.
_RESET = "regression_runtime_reset"
_MANGLED_RESET = b"_Z24regression_runtime_resetv"


@dataclass(frozen=True)
class RuntimeCode:
    """The user's code, and how it is compiled. A library is a file, or a name for `-l`."""

    sources: tuple[Path, ...]
    includes: tuple[Path, ...]
    libraries: tuple[Path | str, ...]
    compiler: str
    flags: tuple[str, ...]


def files(chip: Microcontroller[Any], model: Path | None) -> dict[str, bytes]:
    """All that the agent needs on this board, by its name in one flat folder."""
    port, overrides = chip.porting_layer(), chip.site.templates
    sources = {"agent.c": "runtime/agent.c", "system.c": "runtime/system.c"}
    sources[_TFLITE_MICRO_GLUE] = f"runtime/{_TFLITE_MICRO_GLUE}"
    sources |= {"startup.c" if name.endswith("startup.c") else "port.c": name for name in port.our_files}
    found, pending = {}, list(sources.items())
    while pending:
        name, template = pending.pop()
        found[name] = templating.find(f"firmware/{template}", overrides).read_bytes()
        for header in _INCLUDED.findall(found[name].decode(errors="replace")):
            places = (Path(template).with_name(header).as_posix(), header)
            known = [each for each in places if templating.find(f"firmware/{each}", overrides).is_file()]
            if known and header not in found:
                pending.append((header, known[0]))
    script = linking.linker_script(port, Templates((), overrides), heap=True).read_text(encoding="utf-8")
    found["link.ld"] = f"{script}\n{_mark(chip)} = 1;\n".encode()
    if model:
        found[MODEL_SOURCE] = _model_source(model).read_bytes()
    return found | _for_cmake(found, port, overrides)


def gcc_flags(core: str) -> str:
    return " ".join([*cpus.CORES[core].gcc, *cpus.family_of(core).gcc.options])


def _for_cmake(names: Collection[str], port: PortingLayer, overrides: Path | None) -> dict[str, bytes]:
    parts = {
        "regression_agent": ("agent.c", "system.c", MODEL_SOURCE),
        "regression_board": ("startup.c", "port.c"),
    }
    context = {
        "targets": {target: [name for name in part if name in names] for target, part in parts.items()},
        "core": port.core,
        "gcc": cpus.family_of(port.core).gcc.name,
        "flags": gcc_flags(port.core),
    }
    return {
        name: templating.render(f"firmware/runtime/{name}.j2", overrides, **context).encode()
        for name in ("CMakeLists.txt", "toolchain.cmake")
    }


def exported(chip: Microcontroller[Any], model: Path | None) -> Path:
    """A folder of the cache that holds `files`."""
    content = files(chip, model)
    return cache.entry(
        "agent",
        cache.digest(content),
        lambda folder: [(folder / name).write_bytes(each) for name, each in content.items()],
    )


def _mark(chip: Microcontroller[Any]) -> str:
    return f"regression_for_{chip.device.scheme}_{chip.porting_layer().memory.ram_origin:x}"


def _model_source(model: Path) -> Path:
    """The file as a string in C, which compiles many times faster than a list of numbers."""

    def write(folder: Path) -> None:
        content = model.read_bytes()
        lines = (
            f'"{"".join(map(_ESCAPED.__getitem__, content[start : start + _BYTES_A_LINE]))}"\n'
            for start in range(0, len(content), _BYTES_A_LINE)
        )
        (folder / MODEL_SOURCE).write_text(
            "/* The model file that the agent gives to regression_runtime_init. */\n#include <stdint.h>\n\n"
            f"const uint32_t regression_model_bytes = {len(content)};\n"
            f"__attribute__((aligned(16))) const uint8_t regression_model[] =\n{''.join(lines)};\n"
        )

    return cache.entry("model-source", cache.digest(model), write) / MODEL_SOURCE


def build(runtime: RuntimeCode, model: Path | None, chip: Microcontroller[Any]) -> Image:
    """The runtime, the port, the agent and the `model` file, compiled and linked."""
    # The standard libraries are linked when they are needed, and zig cannot be asked for them sooner.
    flags = [each for each in runtime.flags if each not in _STANDARD]
    firmware = linking.FirmwareBuild(chip, runtime.compiler, flags, hosted=True)
    port, templates = firmware.port, firmware.templates
    own = [templates.unit(f"firmware/{name}") for name in ("runtime/agent.c", *port.our_files)]
    own.append(templates.library("firmware/runtime/system.c"))
    if model:
        own.append(CompileUnit(_model_source(model)))
    if firmware.is_zig:  # With these, most runtimes link without waiting for zig to build musl.
        own.append(templates.library("firmware/libc/libc.c", "-DREGRESSION_REAL_LIBRARY"))
    includes = [*runtime.includes, *port.includes, *templates.folders]
    theirs = [_shared_unit(path, includes) for path in (*port.sources, *runtime.sources)]
    names = [each if isinstance(each, Path) else f"-l{each}" for each in runtime.libraries]
    names = [each for each in names if each not in _STANDARD]
    grouped = names if firmware.is_zig else ["-Wl,--start-group", *names, "-Wl,--end-group"]

    def link(objects: list[Path], folder: Path) -> None:
        their_objects = objects[len(own) :]
        if any(_MANGLED_RESET in each.read_bytes() for each in their_objects):
            raise BuildError(
                "`regression_runtime_reset` has C++ linkage, so it would never be called. "
                'Include "regression_runtime.h" before its definition.'
            )
        needed = templates.maths(["libm/double.c"], their_objects) if firmware.is_zig else []
        maths = firmware.toolchain.compile(_plain(needed))
        # The agent's reference to the reset is weak, and that takes nothing out of a library.
        asked = [f"-Wl,-u,{_RESET}"] if names else []
        try:
            firmware.link(objects, folder, *asked, *grouped, stand_ins=maths)
        except LinkError as error:
            if _RESET not in error.missing or not asked:
                raise
            # GNU's linker insists on what it is asked for.
            firmware.link(objects, folder, *grouped, stand_ins=maths)

    try:
        return firmware.built([*_plain(own), *theirs], link, *names)
    except LinkError as error:
        raise _explained(error) from None


def _plain(units: Sequence[CompileUnit]) -> list[CompileUnit]:
    return [unit._replace(plain=True) for unit in units]


def _shared_unit(path: Path, includes: Sequence[Path]) -> CompileUnit:
    """Nothing in it tells which case named the file, so all cases share its object."""
    source, folders = path.parent.resolve() / path.name, [folder.resolve() for folder in includes]
    # `__FILE__` must not tell two checkouts apart.
    prefixes = [f"-ffile-prefix-map={folder}=." for folder in (source.parent, *folders)]
    return CompileUnit(source, (*include_flags(folders), *prefixes))


def _explained(error: LinkError) -> BuildError:
    def listed(prefix: str) -> str:
        return ", ".join(f"`{name}`" for name in error.missing if name.startswith(prefix))

    if functions := listed("regression_runtime_"):
        return BuildError(
            f"The runtime is missing {functions}. Define each in one of the `sources`, after including "
            '"regression_runtime.h", which gives it C linkage.'
        )
    if functions := listed("regression_port_"):
        return BuildError(
            f"The board's porting layer is missing {functions}. List its C files as `sources` in the "
            "board's table, such as [backends.hardware.serial]. docs/boards.md has an example."
        )
    return error


def adopt(elf: Path, chip: Microcontroller[Any]) -> Image:
    """A firmware that the user has built around the agent."""
    from elftools.common.exceptions import ELFError

    device = chip.device
    export = f"`regression firmware export FOLDER --device {device.url}`"

    def make(folder: Path) -> None:
        shutil.copyfile(elf, folder / image.ELF)
        try:
            image.describe(folder)
        except (ELFError, StopIteration):
            raise SettingsError(f"`elf` names {elf}, which is not a linked ELF file.") from None
        except BuildError as error:
            raise BuildError(f"{elf} cannot be run. {error} Build it with the files of {export}.") from None

    found = image.load(cache.entry("firmware", cache.digest(elf), make))
    families = [cpus.family_of(chip.porting_layer().core)] if device.emulator else cpus.FAMILIES
    if all(found.machine != each.elf_machine for each in families):
        raise SettingsError(
            f"{elf} is for another processor ({found.machine}) than that of {device.url}. "
            f"Build it with the files of {export}."
        )
    if device.emulator and found.marks and _mark(chip) not in found.marks:
        raise SettingsError(f"{elf} was linked for another board. Build it with the files of {export}.")
    return found
