"""What it takes to build an archive's code today: stand-in headers, repairs, and refusals in one line."""

from __future__ import annotations

import io
import platform
import re
from pathlib import PurePosixPath

from regression.core import templating
from regression.core.errors import BuildError
from regression.formats.mlf.code import STATIC_WORKSPACE
from regression.formats.mlf.header import without_comments

_ARM_HEADER = re.compile(r"arm_\w+\.h|cmsis_\w+\.h")
_STANDARD_HEADER = re.compile(
    r"(std\w+|assert|ctype|errno|float|inttypes|limits|math|string|time)\.h|[a-z_]+|arm_(acle|mve|neon)\.h"
)
_REPAIRS = (
    # Project generators rewrote includes to suit their own folders.
    (r'(#include\s*["<])[^">\n]*/(tvm/runtime/|dlpack/)', r"\1\2"),
    # A declaration of mid-2021 that lists names and no types.
    (r"(int32_t \w+\()arg0(?:, ?arg\d+)*\);", r"\1);"),
    # Sections that only TVM's linker scripts place, and that Mach-O cannot name.
    (r'section\("\.\w+\.(?:\w+\.)?tvm"\)', "unused"),
    # Tables for TVM's own executor. Their layout changed from release to release, and nothing reads them.
    (r"#include <tvm/runtime/metadata_types\.h>|static const struct TVM\w+ kTvmgenMetadata[^;]*;", ""),
    (r"&kTvmgenMetadata\b", "0"),
)
# A compiler takes about two seconds for this many.
_KERNELS_IN_A_PART = 64
_MACHINES = {"x86_64": "EM_X86_64", "amd64": "EM_X86_64", "aarch64": "EM_AARCH64", "arm64": "EM_AARCH64"}
_HOST_MACHINE = _MACHINES.get(platform.machine().lower())


def headers(kind: str, folder: str) -> dict[str, bytes]:
    """Our stand-ins, by their paths below `folder`.

    The kind "include" is TVM's runtime headers. "legacy" is what only old TVM's code includes, such as the
    part of CMSIS that its Cortex-M schedules use.
    """
    source = templating.BUILT_IN / "mlf" / kind
    paths = sorted(source.rglob("*.h"))
    return {f"{folder}/{path.relative_to(source).as_posix()}": path.read_bytes() for path in paths}


def repaired(text: str) -> str:
    for pattern, replacement in _REPAIRS:
        text = re.sub(pattern, replacement, text)
    return text


def check_object(name: str, content: bytes, stage: str) -> None:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    wanted = "EM_ARM" if stage == "hardware" else _HOST_MACHINE
    try:
        machine = str(ELFFile(io.BytesIO(content))["e_machine"])
    except (ELFError, OverflowError, ValueError):
        if stage != "hardware" and platform.system() != "Linux":
            return
        machine = "another system"
    if wanted and machine != wanted:
        raise BuildError(
            f"{name} is an object file for {machine.removeprefix('EM_')}, and {_place(stage)} is "
            f"{wanted.removeprefix('EM_')}: export for target 'c', or leave {stage} out of `stages`."
        )


def in_parts(text: str) -> list[str]:
    """Our file of kernels as several that compile side by side, each with the prelude. Others stay whole."""
    prelude, first, rest = text.partition("\nTVMGEN_KERNEL ")
    kernels = re.split(r"(?<=\n}\n)(?=\n.)", first + rest)
    starts = range(0, len(kernels), _KERNELS_IN_A_PART)
    return [prelude + "".join(kernels[start : start + _KERNELS_IN_A_PART]) for start in starts]


def with_visible_workspace(text: str, symbol: str, spare_bytes: int) -> str:
    """The source with its static workspace enlarged, and exported as `symbol` with `symbol_bytes`."""
    enlarged = STATIC_WORKSPACE.sub(rf"static uint8_t global_workspace[(\1) + {spare_bytes}]", text)
    return (
        f"{enlarged}\nuint8_t* const {symbol} = global_workspace;\n"
        f"const uint32_t {symbol}_bytes = sizeof global_workspace;\n"
    )


def check_portable(name: str, text: str, stage: str, available: set[str] | None) -> None:
    """Say in one line what a compiler would say in pages. `available` holds the file names of all headers."""
    file, code = PurePosixPath(name).name, _unconditional(text)
    included = re.findall(r'#[ \t]*include[ \t]*[<"]([^>"\n]*)', code)
    arm_only = [*filter(_ARM_HEADER.fullmatch, included), *re.findall(r"__builtin_arm_\w+", code)]
    if _HOST_MACHINE == "EM_AARCH64":
        arm_only = [each for each in arm_only if each != "arm_neon.h"]
    if arm_only and stage != "hardware":
        raise BuildError(
            f"{file} uses Arm intrinsics ({arm_only[0]}) and cannot build for the host: leave {stage} out of "
            "`stages`."
        )
    if available is None:
        return
    for header in included:
        if not _STANDARD_HEADER.fullmatch(header) and PurePosixPath(header).name not in available:
            raise BuildError(
                f"{file} needs {header}, which the archive lacks, and cannot build for {_place(stage)}: add "
                "that library's headers and sources under codegen/host."
            )


def _unconditional(text: str) -> str:
    """The code that every build sees: what lies outside all `#if`s but include guards."""
    unguarded = re.sub(
        r"#[ \t]*ifndef[ \t]+(\w+)\s+#[ \t]*define[ \t]+\1\b", "#guard", without_comments(text)
    )
    parts = re.split(r"#[ \t]*(if|guard|endif)", unguarded)
    kept = parts[:1]
    conditions: list[bool] = []
    for directive, following in zip(parts[1::2], parts[2::2], strict=True):
        conditions = conditions[:-1] if directive == "endif" else [*conditions, directive == "if"]
        if not any(conditions):
            kept.append(following)
    return "".join(kept)


def _place(stage: str) -> str:
    return "the board" if stage == "hardware" else "the host"
