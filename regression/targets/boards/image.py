"""A built firmware, and what its ELF file says of it."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regression.core.errors import BuildError, SettingsError
from regression.targets import cpus

ELF, BINARY, _FACTS = "firmware.elf", "firmware.bin", "firmware.json"
UNSTAMPED = b"regression agent"
"""What a firmware is linked with in place of its id. `describe` writes the image's hash over it."""
# Parts further apart than this are different memories, and a flat file of both would be mostly padding.
_LARGEST_GAP = 1 << 24
# Tools that flash or sign an image fill in its first bytes: a header, a vector's checksum, security bits.
_HEADER_BYTES = 4096
_ENTRY_FIELD = slice(24, 28)  # of a 32-bit ELF file
_WRITABLE_IN_FLASH = (".preinit_array", ".init_array", ".fini_array", ".got", ".tdata", ".tbss")


@dataclass(frozen=True)
class Image:
    """`ram_bytes` leaves out the stack, whose bottom and top are `stack` if the linker names them.

    `build_id` is the first half of the SHA-256 of the flat binary, as the linker made it. `marks` are the
    symbols in which our linker script says what board it is for. The firmware may use RAM up to `ram_end`.
    `parts` are the name, address, size and CRC-32 of each section that a board must hold unchanged.
    """

    folder: Path
    build_id: bytes
    compiler: str
    machine: str
    marks: list[str]
    flash_bytes: int
    ram_bytes: int
    ram_end: int
    stack: tuple[int, int] | None
    functions: Sequence[tuple[int, int, str]]
    parts: Sequence[tuple[str, int, int, int]]

    @property
    def elf(self) -> Path:
        return self.folder / ELF

    @property
    def binary(self) -> Path:
        if not (self.folder / BINARY).exists():
            raise SettingsError(
                f"{self.elf} fills several memories, and a flat binary can hold only one. Flash it with "
                "{elf} in place of {bin}."
            )
        return self.folder / BINARY

    @property
    def entry(self) -> int:
        """The address of the first instruction, without the bit that marks Thumb code."""
        return int.from_bytes(self.elf.read_bytes()[_ENTRY_FIELD], "little") & ~1

    @property
    def family(self) -> cpus.Family:
        return next(each for each in cpus.FAMILIES if each.elf_machine == self.machine)

    def place(self, pc: int) -> str:
        """The end of a message about what happened at `pc`: its function, if that is known."""
        names = (name for start, size, name in self.functions if start <= pc < start + size)
        return next((f" in {_readable(name)}" for name in names), "")


def _readable(symbol: str) -> str:
    """A C++ function's namespaces and name, without its template arguments and parameters."""
    start = re.match(r"_ZL?(NK?)?(St)?", symbol)
    if not start:
        return symbol
    parts, rest = ["std"] if start[2] else [], symbol[start.end() :]
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:] if start[1] else ""
    return "::".join(each for each in parts if not each.startswith("_GLOBAL__N")) or symbol


def load(folder: Path) -> Image:
    facts = json.loads((folder / _FACTS).read_bytes())
    return Image(folder, **facts | {"build_id": bytes.fromhex(facts["build_id"])})


def describe(folder: Path, compiler: str | None = None) -> None:
    """Give the ELF file its id. Write the flat binary, and the facts that a cached run needs.

    With no `compiler`, the file is asked which made it.
    """
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    with (folder / ELF).open("rb") as file:
        elf = ELFFile(file)
        sections = [each for each in elf.iter_sections() if each["sh_flags"] & SH_FLAGS.SHF_ALLOC]
        written = [each for each in sections if each["sh_flags"] & SH_FLAGS.SHF_WRITE]
        ram = [each for each in written if each.name not in _WRITABLE_IN_FLASH]
        stored = [each for each in sections if each["sh_type"] != "SHT_NOBITS" and each["sh_size"]]
        table = elf.get_section_by_name(".symtab")
        symbols = list(table.iter_symbols()) if table else []
        addresses = {each.name: each["st_value"] for each in symbols}
        stack = [addresses.get(f"regression_stack_{end}") for end in ("bottom", "top")]
        loaded = {_load_address(elf, each): each for each in stored}
        memories = _flat({address: each.data() for address, each in loaded.items()})
        build_id = hashlib.sha256(b"".join(memories.values())).digest()[: len(UNSTAMPED)]
        origins = [origin for origin, memory in memories.items() if UNSTAMPED in memory]
        if not origins:
            raise BuildError(
                "The firmware does not hold the agent, or its `main` never calls `regression_agent`."
            )
        # The id is among the constants, which may lie in another memory than the one that the board boots.
        booted = [origin for origin, memory in memories.items() if 0 <= elf["e_entry"] - origin < len(memory)]
        facts = {
            "build_id": build_id.hex(),
            "compiler": compiler or _compilers(elf),
            "machine": elf["e_machine"],
            "marks": [name for name in addresses if name.startswith("regression_for_")],
            "flash_bytes": sum(each["sh_size"] for each in stored),
            "ram_bytes": sum(each["sh_size"] for each in ram if each.name != ".stack"),
            "ram_end": max((each["sh_addr"] + each["sh_size"] for each in ram), default=0),
            "stack": None if None in stack else stack,
            "functions": [
                (each["st_value"] & ~1, each["st_size"], each.name)
                for each in symbols
                if each["st_info"]["type"] == "STT_FUNC"
            ],
            "parts": _parts(loaded, written, (booted or origins)[0], build_id),
        }
    (folder / ELF).write_bytes((folder / ELF).read_bytes().replace(UNSTAMPED, build_id))
    if len(memories) == 1:  # The id vouches for all of them, so no file may carry it with only one.
        (folder / BINARY).write_bytes(memories[origins[0]].replace(UNSTAMPED, build_id))
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")


def _parts(
    loaded: dict[int, Any], written: Sequence[Any], origin: int, build_id: bytes
) -> list[tuple[str, int, int, int]]:
    """`loaded` has sections by load address. The header of the memory at `origin` is left out."""
    parts = []
    for address, section in sorted(loaded.items()):
        if any(0 <= address - each["sh_addr"] < each["sh_size"] for each in written):
            continue  # The firmware may have changed it.
        skipped = max(0, origin + _HEADER_BYTES - address) if address >= origin else 0
        if data := section.data().replace(UNSTAMPED, build_id)[skipped:]:
            parts.append((section.name, address + skipped, len(data), zlib.crc32(data)))
    return parts


def _load_address(elf: Any, section: Any) -> int:
    segment = next(each for each in elf.iter_segments("PT_LOAD") if each.section_in_segment(section))
    return int(segment["p_paddr"] + section["sh_offset"] - segment["p_offset"])


def _compilers(elf: Any) -> str:
    section = elf.get_section_by_name(".comment")
    names = section.data().decode(errors="replace").split("\0") if section else []
    return (
        "; ".join(name for name in dict.fromkeys(names) if name and not name.startswith("Linker"))
        or "unknown"
    )


def _flat(sections: dict[int, bytes]) -> dict[int, bytearray]:
    """Each memory by its origin, the lowest first, with gaps as erased flash."""
    memories: dict[int, bytearray] = {}
    origin = end = 0
    for address, data in sorted(sections.items()):
        if not memories or address - end > _LARGEST_GAP:
            origin = end = address
            memories[origin] = bytearray()
        memories[origin] += b"\xff" * (address - end) + data
        end = address + len(data)
    return memories
