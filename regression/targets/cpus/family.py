"""What the rest of the package needs to know about a family of processors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

K, M = 1 << 10, 1 << 20
EMULATED_STACK = 256 * K


class Memory(NamedTuple):
    """A board's memory map. `vectors_origin` is set where the core starts from somewhere other than flash."""

    flash_origin: int
    flash_size: int
    ram_origin: int
    ram_size: int
    stack_size: int
    vectors_origin: int | None = None


class Machine(NamedTuple):
    """An emulated board. `memory` has the largest sizes that it can give."""

    core: str
    memory: Memory
    instructions_per_tick: float = 1
    qemu_name: str = ""
    qemu_options: tuple[str, ...] = ()


class Core(NamedTuple):
    """How each compiler is told of one core.

    `zig` is its architecture, ABI and features. Under zig, `workarounds` are for all code and `tuning` is
    for our own kernels. `library` names a core whose C library serves this one too: each is slow to build.
    """

    zig: tuple[str, str, str]
    gcc: tuple[str, ...]
    clang_target: str
    workarounds: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    library: str | None = None


class DebianProgram(NamedTuple):
    name: str
    debian_packages: str
    options: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Family:
    """Files are named from `templates/firmware/`. `fault` puts the status in a fault report into words."""

    elf_machine: str
    cores: Mapping[str, Core]
    gcc: DebianProgram
    startup: str
    fault: Callable[[int], str]
    unicorn_cores: tuple[str, ...]
    unicorn_header: str
    qemu: DebianProgram
    qemu_machines: Mapping[str, Machine]
    qemu_port: str
    thread_local: bool = False
    """Whether `startup` sets up thread-local data, in which some C libraries keep `errno`."""
