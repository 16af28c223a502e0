"""What a compiler and a linker read, so that their work is reused only while a fresh run would repeat it."""

from __future__ import annotations

import os
import re
import shlex
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from regression.core import cache, templating

_HEADER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_OTHER_VARIABLES = ("LIBRARY_PATH", "SOURCE_DATE_EPOCH", "CCC_OVERRIDE_OPTIONS", "ZIG_LIB_DIR", "ZIG_LIBC")
_PATH_OPTION = re.compile(r"-[ILTB]|-isystem|-iquote|-idirafter|-include|-imacros|@")
# The assembler opens these files itself, and no compiler lists them.
_ASSEMBLER_READS = re.compile(rb"\.(?:incbin|include)\b", re.I)
_PROBED_HEADER = re.compile(rb'__has_(?:include|include_next|embed)\s*\(\s*[<"]([^>"\n]+)')
_LIBRARY_BY_NAME = re.compile(r"(?:^|,)(?:-l|--library=)")
# A linker script that names more files, or an archive that holds only the paths of its members.
_LINKER_READS = re.compile(rb"\bINCLUDE\b|\b(?:INPUT|GROUP|STARTUP)\s*\(|\A!<thin>")

CompilerReads = dict[str, list[str]]
"""The `files` that were read, those of them `with_assembler_reads`, and the folders that were `searched`.

`names` are the parts of each header's path. A new header can hide one only under these names.
"""
_KINDS = ("files", "with_assembler_reads", "searched", "names")


def compiler_variables() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in (*_HEADER_VARIABLES, *_OTHER_VARIABLES)}


def is_ours(path: Path) -> bool:
    """Whatever lies in the cache or among our templates counts by content, in the key of what uses it."""
    return path.is_relative_to(cache.root() / "entries") or path.is_relative_to(templating.BUILT_IN)


def expanded(flags: Sequence[str], base: Path) -> list[str]:
    """The flags, and those in the response files that they name."""
    words = list(flags)
    for word in words:
        if word.startswith("@") and (base / word[1:]).is_file():
            listed = shlex.split(os.fsdecode((base / word[1:]).read_bytes()))
            words += [each for each in listed if each not in words]
    return words


def paths_named(flags: Sequence[str], base: Path) -> list[Path]:
    """The files and folders in flags such as `-Iinc`, `-include x.h` and `-Wl,-T,link.ld`."""
    paths = []
    is_path = False
    for flag in expanded(flags, base):
        for part in re.split("[,=]", flag) if flag.startswith(("-W", "--", "-specs")) else [flag]:
            option = _PATH_OPTION.match(part)
            text = part[option.end() :] if option else part
            if text and (option or is_path or os.path.exists(base / text)):  # noqa: PTH110 (never raises)
                paths.append(base / text)
            is_path = bool(option) and not text
    return paths


def header_folders(flags: Sequence[str], base: Path) -> list[Path]:
    """Where a header may be looked for, whether or not these folders exist yet."""
    inherited = [os.environ[name].split(os.pathsep) for name in _HEADER_VARIABLES if name in os.environ]
    named = [base if path.is_file() else path for path in paths_named(flags, base)]
    return [*named, *(base / folder for folders in inherited for folder in folders)]


def files_in_rule(rule: str, base: Path) -> list[Path]:
    """From a rule for `make`, which escapes spaces."""
    words = re.findall(r"(?:\\[ #]|\S)+", re.sub(r"\\\r?\n", " ", rule).partition(": ")[2])
    return [base / re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def unit_reads(files: Sequence[Path], folders: Sequence[Path], compilers_own: Path) -> CompilerReads:
    """For a unit that read `files`, and looked for headers in `folders`."""
    names = {part for path in files for part in path.parts}
    theirs = [path for path in files if not path.is_relative_to(compilers_own) and path.is_file()]
    with_assembler_reads = []
    for path in theirs:
        text = path.read_bytes()
        names.update(part for name in _PROBED_HEADER.findall(text) for part in os.fsdecode(name).split("/"))
        if _ASSEMBLER_READS.search(text):
            with_assembler_reads.append(str(path))
    searched = {*folders, *(path.parent for path in theirs)}
    return {
        "files": [str(path) for path in theirs if not is_ours(path)],
        "with_assembler_reads": with_assembler_reads,
        "searched": sorted(str(folder) for folder in searched if not is_ours(folder)),
        "names": sorted(names),
    }


def joined(units: Sequence[CompilerReads]) -> CompilerReads:
    """What was read for all of a program's units."""
    return {kind: sorted({name for unit in units for name in unit[kind]}) for kind in _KINDS}


def if_unedited(reads: CompilerReads, since: float) -> CompilerReads | None:
    """None if a file changed during the work, which then cannot be told to be of either version."""
    return None if any(Path(name).stat().st_ctime > since for name in reads["files"]) else reads


def present_state(reads: CompilerReads) -> object:
    """Equal at two moments only if the unit would be compiled from the same bytes at both."""
    if any(_holds(Path(name), _ASSEMBLER_READS) for name in reads["with_assembler_reads"]):
        return uuid.uuid4().hex
    digests = [cache.file_digest(name) if Path(name).is_file() else None for name in reads["files"]]
    return [digests, _namesakes(reads["searched"], set(reads["names"]))]


def _namesakes(folders: Iterable[str], names: set[str]) -> list[str]:
    """Every file that a path made of `names` reaches from one of the folders."""
    found, visited = [], set()
    pending = list(folders)
    while pending:
        folder = pending.pop()
        try:
            status = os.stat(folder)  # noqa: PTH116
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            present = names.intersection([*os.listdir(folder), os.pardir])  # noqa: PTH208
        except NotADirectoryError:
            found.append(folder)
        except OSError:
            continue
        else:
            pending += [f"{folder}/{name}" for name in sorted(present)]
    return sorted(found)


def linker_reads_unseen(arguments: Sequence[str], files: Iterable[Path]) -> bool:
    """Whether a link takes files that neither its arguments nor these files hold by path."""
    if any(_LIBRARY_BY_NAME.search(argument) for argument in arguments):
        return True
    return any(_holds(path, _LINKER_READS) for path in files)


def _holds(path: Path, pattern: re.Pattern[bytes]) -> bool:
    return path.is_file() and bool(pattern.search(path.read_bytes()))
