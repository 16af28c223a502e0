"""The processors that a program is built for, and how each compiler is told of them."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from regression.targets import cpus
from regression.targets.native.compilers import Compiler, CompilerFamily, library_flags


@dataclass(frozen=True)
class CompileTarget:
    """`machine` goes to the compiler and the linker. `links` are tried in order while symbols are missing.

    `identity` holds what the flags leave unsaid, such as which CPU `native` means.
    """

    name: str
    machine: tuple[str, ...]
    compile: tuple[str, ...]
    links: tuple[tuple[str, ...], ...]
    identity: str = ""


_SECTIONS = ("-ffunction-sections", "-fdata-sections", "-fno-unwind-tables")
# A fused multiply-add rounds once where the reference rounds twice, and only some processors have it.
_EXACT_FLOATS = ("-ffp-contract=off", "-fno-math-errno")


def host(family: CompilerFamily) -> CompileTarget:
    arm = platform.machine().lower() in ("arm64", "aarch64")
    native = () if family == "zig" else ("-mcpu=native" if arm else "-march=native",)
    if family != "gcc" and "avx512f" in _this_cpu():
        # With AVX-512, LLVM 22 overwrote the int16 after the tail of a five-channel row, from valid C.
        # The level below it is named, since zig takes -mno-avx512f to mean a processor without AVX2.
        native = ("-march=x86_64_v3" if family == "zig" else "-march=x86-64-v3",)
    # zig takes 5 s to build its compiler runtime, which few programs need beside the C library.
    links = (("-lm", "-rtlib=none"), ("-lm",)) if family == "zig" else (("-lm",),)
    return CompileTarget("the host", native, ("-O3", "-g0", *_EXACT_FLOATS), links, _this_cpu())


def _machine(name: str, compiler: Compiler, *, musl: bool = False) -> tuple[str, ...]:
    core = cpus.CORES[name]
    if compiler.family == "zig":
        architecture, abi, features = core.zig
        system = f"linux-musl{abi}" if musl else f"freestanding-{abi or 'none'}"
        return "-target", f"{architecture}-{system}", f"-mcpu={features}"
    if compiler.family == "clang":
        return f"--target={core.clang_target}", *core.gcc
    return *core.gcc, *library_flags(compiler.path)


def board(core: str, compiler: Compiler) -> CompileTarget:
    """For generated code, which gets the small C library of `templates/firmware/libc`."""
    links: tuple[tuple[str, ...], ...]
    if compiler.family == "zig":
        # Without -g, zig strips the symbols that name a fault's place.
        links, tuning = (("-g", "-nostdlib"), ("-g",)), cpus.CORES[core].workarounds + cpus.CORES[core].tuning
    else:
        runtime = ("-lgcc",) if compiler.family == "gcc" else ()
        links, tuning = (("-nostdlib", *runtime), ("-nostartfiles", "-lm")), ()
    # A freestanding build turns each four-byte memcpy into a call. GCC may have no library headers to be
    # hosted with, and Clang ignores -fbuiltin unless it is hosted.
    builtins = ("-ffreestanding", "-fbuiltin") if compiler.family == "gcc" else ("-fhosted",)
    options = ("-O2", "-g0", *builtins, *_SECTIONS, *tuning, *_EXACT_FLOATS)
    return CompileTarget(core, _machine(core, compiler), options, links)


def runtime(core: str, compiler: Compiler) -> CompileTarget:
    """For a user's runtime, with the compiler's own C and C++ libraries and nothing that slows it."""
    options: tuple[str, ...] = ("-O2", "-g0", "-fomit-frame-pointer", "-fno-math-errno", *_SECTIONS)
    if compiler.family != "zig":
        libraries = ("-Wl,--start-group", "-lstdc++", "-lm", "-lc", "-Wl,--end-group")
        return CompileTarget(
            core, _machine(core, compiler), options, (("-nostartfiles", "-lm"), ("-nostartfiles", *libraries))
        )
    # zig has a C library only for Linux, so the code is built for that and told that it is not there. Each
    # library takes zig a minute to build, so a link first tries without.
    bare = ("-U__linux__", "-U__linux", "-U__gnu_linux__", "-U__unix__", "-U__unix", "-Ulinux", "-Uunix")
    plain = ("-UNDEBUG", "-fno-pic", "-fno-stack-protector", "-D_LIBCPP_HAS_THREAD_API_PTHREAD=1", "-lc++")
    options += cpus.CORES[core].workarounds
    alone = (*_machine(core, compiler), "-g")
    musl = (
        *_machine(cpus.CORES[core].library or core, compiler, musl=True),
        "-g",
        "-static",
        "-lc",
        "-nostartfiles",
    )
    links = ((*alone, "-nostdlib"), alone, musl, (*musl, "-lc++"))
    return CompileTarget(core, (), (*_machine(core, compiler, musl=True), *options, *bare, *plain), links)


@functools.cache
def _this_cpu() -> str:
    """Tells this machine from another that shares the cache and lacks some of its instructions."""
    telling = ("model name", "flags", "Features", "CPU part", "isa")
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as listing:
            cpu = "".join(
                line for line in listing.read(8192).split("\n\n")[0].split("\n") if line.startswith(telling)
            )
    except OSError:
        cpu = ""
    return f"{platform.system()} {platform.machine()} {platform.libc_ver()} {cpu or platform.node()}"
