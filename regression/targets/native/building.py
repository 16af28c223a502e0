"""Sources to objects to an executable, in parallel and cached by content."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from regression.core import cache, process, templating
from regression.core.errors import BuildError
from regression.core.progress import progress
from regression.formats.mlf.program import Program
from regression.targets.native import dependencies
from regression.targets.native.compilers import Compiler, failure
from regression.targets.native.targets import CompileTarget

_PREBUILT = (".o", ".obj", ".a")
_C_FOLDERS = ("csim", "firmware", "libm", "program")
_READS = "reads.json"
_FLOAT_ABI = "-mfloat-abi="
_CPP = (".cc", ".cpp", ".cxx")
_CALLED = re.compile(rb"(?:NARY\(|(?:double|float|void|long|int) )(\w{3,})[()]")
_MISSING_SYMBOL = re.compile(r"undefined (?:\w+ )?(?:symbol:|reference to) [`']?([^\n']+)", re.I)
# `-x` lets a C++ driver such as g++ be the compiler.
_LANGUAGES = {
    "c": ("-x", "c"),
    "c++": ("-std=gnu++17", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
    None: (),
}
_LANGUAGE_FLAGS = {
    "c": re.compile(r"-std=(c|gnu)\d"),
    "c++": re.compile(r"-std=(c|gnu)\+\+|-f(no-)?(rtti|threadsafe-statics|use-cxa-atexit|permissive)$"),
}
_DIALECT_OR_WARNING = re.compile(r"-std=|-W(?![lap],)|-pedantic")


class LinkError(BuildError):
    """`log` is all that the linker said, of which the message has the end."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log
        self.missing: list[str] = list(dict.fromkeys(_MISSING_SYMBOL.findall(log)))


class CompileUnit(NamedTuple):
    """One file to compile. It is kept as an object while all that the compiler read for it is unchanged.

    A `plain` one is compiled without the user's dialect and warnings. Their other flags may choose an ABI.
    """

    path: Path
    flags: tuple[str, ...] = ()
    plain: bool = False


@dataclass(frozen=True)
class TargetCompiler:
    """A compiler set up for one target. Paths in the user's `flags` are relative to `base`."""

    compiler: Compiler
    target: CompileTarget
    flags: tuple[str, ...] = ()
    base: Path | None = None

    @functools.cached_property
    def identity(self) -> str:
        variables = dependencies.compiler_variables()
        return cache.digest(
            self.compiler.identity, repr(self.target), self.flags, self._files, variables, _ours()
        )

    @property
    def _folder(self) -> Path:
        return (self.base or Path()).absolute()

    @functools.cached_property
    def _files(self) -> list[Path]:
        return [path for path in dependencies.paths_named(self.flags, self._folder) if path.is_file()]

    @property
    def _machine(self) -> list[str]:
        """Given two float ABIs, GCC links the libraries of another processor."""
        chosen = any(flag.startswith(_FLOAT_ABI) for flag in self.flags)
        return [flag for flag in self.target.machine if not (chosen and flag.startswith(_FLOAT_ABI))]

    def compile(self, units: Sequence[CompileUnit]) -> list[Path]:
        """An object for each unit, in order."""
        from concurrent.futures import ThreadPoolExecutor

        label = f"compiling for {self.target.name}"
        with ThreadPoolExecutor(process.cores()) as pool, progress(label, len(set(units)), "file") as advance:
            largest_first = sorted(set(units), key=lambda unit: -unit.path.stat().st_size)
            objects = {}
            for unit, made in zip(largest_first, pool.map(self._object, largest_first), strict=True):
                objects[unit] = made
                advance(1)
        return [objects[unit] for unit in units]

    def program(
        self,
        units: Sequence[CompileUnit],
        inputs: Sequence[str | Path],
        link: Callable[[list[Path], Path], object],
    ) -> Path:
        """The folder that `link(objects, folder)` fills. `inputs` are its libraries and scripts.

        It is one entry of the cache, so the objects are not looked at while their sources are unchanged. A
        library that is given by its name, or a file that a script names, may change unseen. Such a program
        is linked again every time.
        """

        def make(folder: Path) -> dependencies.CompilerReads | None:
            started, objects = time.time(), self.compile(units)
            link(objects, folder)
            compiled = [made for unit, made in zip(units, objects, strict=True) if made != unit.path]
            reads = dependencies.joined(
                [json.loads(made.with_name(_READS).read_bytes()) for made in compiled]
            )
            return dependencies.if_unedited(reads, started)

        words = dependencies.expanded(self.flags, self._folder)
        words += [each for each in inputs if isinstance(each, str)]
        prebuilt = [unit.path for unit in units if unit.path.suffix in _PREBUILT]
        files = [*self._files, *prebuilt, *(each for each in inputs if isinstance(each, Path))]
        if not dependencies.linker_reads_unseen(words, files):
            key = cache.digest([self._key(unit) for unit in units], inputs)
            return cache.watched_entry("linked", key, make, dependencies.present_state)
        with tempfile.TemporaryDirectory(prefix="regression-link-") as name:
            link(self.compile(units), Path(name))
            return cache.kept("linked", Path(name))

    def link(
        self,
        objects: Sequence[Path],
        output: Path,
        options: Sequence[str | Path] = (),
        stand_ins: Sequence[Path] = (),
    ) -> None:
        """`stand_ins` are linked only for as long as the C library is not."""
        # With no -O, zig would first spend ten seconds building a sanitizer's runtime.
        for libraries in self.target.links:
            inputs = objects if "-lc" in libraries else [*objects, *stand_ins]
            arguments = [*self._machine, "-O2", *inputs, *options, *self._flags_for(None), *libraries]
            with progress(f"linking for {self.target.name}"):  # zig may first build a C library.
                finished = self.compiler.run([*arguments, "-o", output], self.base)
            if finished.ok:
                return
            missing = _MISSING_SYMBOL.findall(finished.log)
            hopeless = any(name.startswith("regression_") for name in missing)  # No library has these.
            if hopeless or not re.search("undefined (symbol|reference|hidden)", finished.log, re.I):
                break
        raise LinkError(failure(f"link the program for {self.target.name}", finished), finished.log)

    def _flags_for(self, language: str | None) -> list[str]:
        """The user's flags, without those that are only for another language."""
        others = [pattern for name, pattern in _LANGUAGE_FLAGS.items() if name != language]
        return [flag for flag in self.flags if not any(pattern.match(flag) for pattern in others)]

    def _key(self, unit: CompileUnit) -> object:
        # What the compiler read is recorded by path, so it says nothing of an equal file in another place.
        places = [unit.path, *dependencies.header_folders([*unit.flags, *self.flags], self._folder)]
        return [self.identity, unit, [str(path) for path in places]]

    def _object(self, unit: CompileUnit) -> Path:
        if unit.path.suffix in _PREBUILT:
            return unit.path
        language = "c++" if unit.path.suffix in _CPP else "c" if unit.path.suffix == ".c" else None
        theirs = [
            flag for flag in self._flags_for(language) if not (unit.plain and _DIALECT_OR_WARNING.match(flag))
        ]
        options = [*self._machine, *self.target.compile, *_LANGUAGES[language], *unit.flags, *theirs]

        def make(folder: Path) -> dependencies.CompilerReads | None:
            started, listing = time.time(), folder / "unit.d"
            arguments: process.Arguments
            arguments = [*options, "-MD", "-MF", listing, "-c", unit.path, "-o", folder / "unit.o"]
            if not (finished := self.compiler.run(arguments, self.base)).ok:
                raise BuildError(failure(f"compile {unit.path.name} for {self.target.name}", finished))
            rule = os.fsdecode(listing.read_bytes()) if listing.exists() else ""  # Plain assembly has none.
            listing.unlink(missing_ok=True)
            files = [unit.path, *dependencies.files_in_rule(rule, self._folder), *self._files]
            folders = dependencies.header_folders(options, self._folder)
            reads = dependencies.unit_reads(files, folders, self.compiler.own_headers)
            (folder / _READS).write_text(json.dumps(reads), encoding="utf-8")
            return dependencies.if_unedited(reads, started)

        key = cache.digest(self._key(unit))
        return cache.watched_entry("object", key, make, dependencies.present_state) / "unit.o"


@functools.cache
def _ours() -> str:
    """A digest of our own C files and their templates, which no one edits during a run."""
    return cache.digest([templating.BUILT_IN / name for name in _C_FOLDERS])


def include_flags(folders: Iterable[Path]) -> tuple[str, ...]:
    return tuple(f"-I{folder.absolute()}" for folder in folders)


def program_units(program: Program, flags: tuple[str, ...] = ()) -> list[CompileUnit]:
    includes = include_flags([*program.includes, templating.BUILT_IN / "program"])
    return [
        CompileUnit(source.path.absolute(), (*includes, *flags, *source.flags)) for source in program.sources
    ]


class Templates:
    """Our files in some folders of `templates/`, with the user's overrides."""

    def __init__(self, folders: Sequence[str], overrides: Path | None) -> None:
        self.overrides, self.root = overrides, templating.BUILT_IN
        theirs = {name: overrides / name for name in _C_FOLDERS if overrides and (overrides / name).is_dir()}

        def overlay(root: Path) -> None:
            for folder in [*(templating.BUILT_IN / name for name in _C_FOLDERS), *theirs.values()]:
                shutil.copytree(folder, root / folder.name, ignore_dangling_symlinks=True, dirs_exist_ok=True)

        if theirs:  # A compiler takes a header from beside its source first, whatever the search path.
            self.root = cache.entry("templates", cache.digest(_ours(), theirs), overlay)
        # Their own folders follow, for a path in an override that leads out of them.
        roots = [self.root, overrides.absolute()] if overrides else [self.root]
        self.folders = [root / name for root in roots for name in folders if (root / name).is_dir()]
        self.includes = include_flags([*self.folders, self.root / "program"])

    def unit(self, name: str, *flags: str) -> CompileUnit:
        if self.overrides and (original := self.overrides / name).is_file():
            # Its copy is compiled, and the paths in it count from the original.
            flags = (f"-iquote{original.parent.absolute()}", *flags)
        return CompileUnit(self.root / name, (*self.includes, *flags))

    def library(self, name: str, *flags: str) -> CompileUnit:
        """A part of the C library. With built-ins on, its functions would become calls to themselves."""
        return self.unit(name, *flags, "-fno-builtin")

    def maths(self, names: Sequence[str], objects: Sequence[Path], *flags: str) -> list[CompileUnit]:
        """These parts of the maths library, or none if no object names anything that they might define."""
        units = [self.library(name, *flags) for name in names]
        words = {word for unit in units for word in _CALLED.findall(unit.path.read_bytes())}
        # A symbol's name ends with a zero byte. `UNARY(exp)` defines expf.
        symbol = re.compile(rb"(?:%b)f?\0" % b"|".join(sorted(words)))
        return units if any(symbol.search(each.read_bytes()) for each in objects) else []

    def rendered(self, template: str, **context: object) -> Path:
        """A file in the cache. An override may include any other file, so it is rendered on every run."""
        name = Path(template).stem

        def text() -> str:
            return templating.render(template, self.overrides, **context)

        values = {key: repr(value) for key, value in context.items() if not callable(value)}
        key = cache.digest(template, text() if self.overrides else [_ours(), values])
        folder = cache.entry("text", key, lambda empty: (empty / name).write_text(text(), encoding="utf-8"))
        return folder / name
