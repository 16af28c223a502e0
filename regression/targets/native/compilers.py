"""Finding a C compiler, telling it from every other, and calling it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from regression.core import cache, process, versions
from regression.core.errors import BuildError

_TIME_LIMIT_SECONDS = 1800
# A file this small is a wrapper script or a driver, and cheap to hash.
_WRAPPER_BYTES = 1 << 18

CompilerFamily = Literal["zig", "gcc", "clang"]


@dataclass(frozen=True)
class Compiler:
    path: Path
    family: CompilerFamily
    version: str
    identity: str

    @property
    def own_headers(self) -> Path:
        """zig's headers are part of its release, which `identity` covers. Other compilers have none here."""
        return self.path.parent / "lib" if self.family == "zig" else Path(os.devnull)

    def run(self, arguments: process.Arguments, cwd: Path | None) -> process.Finished:
        if self.family != "zig":
            return process.run([self.path, *arguments], cwd=cwd, timeout=_TIME_LIMIT_SECONDS)
        # zig's global cache holds the runtime libraries that it builds once. Its local one would keep a
        # second copy of every object for ever.
        libraries = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(cache.root() / "zig")
        with tempfile.TemporaryDirectory(prefix="regression-zig-") as objects:
            folders = {"ZIG_GLOBAL_CACHE_DIR": libraries, "ZIG_LOCAL_CACHE_DIR": objects}
            # At -O0 zig turns a sanitizer on, whose runtime no board has. A later -fsanitize still holds.
            command: process.Arguments = [self.path, "cc", "-fno-sanitize=undefined", *arguments]
            return process.run(command, cwd=cwd, timeout=_TIME_LIMIT_SECONDS, env=folders)


def find(name: str, base: Path | None = None) -> Compiler:
    """The ziglang wheel's compiler for `zig`; else a program on the search path, or a path from `base`."""
    if name == "zig":
        wheel = importlib.util.find_spec("ziglang")
        found = wheel and wheel.origin and shutil.which("zig", path=Path(wheel.origin).parent)
        remedy = "Install it with `pip install ziglang`, or set `compiler` to a GCC or Clang."
    else:
        is_path = Path(name).name != name
        found = shutil.which((base or Path()) / Path(name).expanduser() if is_path else name)
        remedy = "Install it, or remove `compiler` to use the bundled zig."
    if not found:
        raise BuildError(f"The compiler {name!r} was not found. {remedy}").of_set_up()
    path = Path(found).absolute()
    if name == "zig" and (release := versions.of("ziglang")):  # which saves starting it on a cached run
        return Compiler(path, "zig", f"zig cc {release}", cache.digest(release, path.stat().st_size))
    return _identify(path, path.stat().st_ctime_ns)


@functools.cache
def _identify(path: Path, changed: int) -> Compiler:
    """`changed` only makes a compiler that was replaced while this process ran count as another."""
    is_zig = path.stem == "zig"
    try:
        answer = process.run([path, "version" if is_zig else "--version"], timeout=60)
    except OSError as error:
        raise BuildError(f"The compiler {path} cannot be started: {error.strerror}.") from None
    if not answer.ok or not answer.log.strip():
        raise BuildError(f"`{answer.command}` {answer.cause} and gave no version. Is it a GCC or Clang?")
    version = answer.log.strip().splitlines()[0]
    if is_zig:
        return Compiler(path, "zig", f"zig cc {version}", cache.digest(answer.log, _stamp(path)))
    identity = cache.digest(answer.log, _stamp(path), _behind_the_driver(path))
    return Compiler(path, "clang" if "clang" in answer.log else "gcc", version, identity)


def _stamp(program: Path) -> object:
    status = program.stat()
    return program if status.st_size < _WRAPPER_BYTES else [status.st_size, status.st_mtime_ns]


def _behind_the_driver(driver: Path) -> object:
    """The commands that it would run, with what a wrapper adds, and the programs and files that they name."""
    # `-###` runs nothing, and `-save-temps` takes the random names out of what it prints.
    plan = process.run([driver, "-###", "-save-temps", "-x", "c", os.devnull], cwd=Path(os.sep), timeout=60)
    programs = [shutil.which(name) for name in re.findall(r'^ "?([^\s"]+)', plan.log, re.M)]
    named = {Path(name) for name in [*programs, *re.findall(r'/[^\s"\']+', plan.log)] if name}
    return [plan.log, [_stamp(path) for path in sorted(named) if os.path.isfile(path)]]  # noqa: PTH113


@functools.cache
def library_flags(gcc: Path) -> tuple[str, ...]:
    """A GCC with no C library of its own, as Debian's for RISC-V, may have picolibc beside it."""

    def has(name: str) -> bool:
        return Path(process.run([gcc, f"-print-file-name={name}"], timeout=60).log.strip()).is_absolute()

    return ("--specs=picolibc.specs",) if not has("libc.a") and has("picolibc.specs") else ()


def failure(action: str, finished: process.Finished) -> str:
    """One line that holds the compiler's first error, then the command and the end of its log."""
    lines = finished.log.splitlines()
    telling = re.compile(r"\berror\b|undefined reference|will not fit|file format not recognized", re.I)
    reason = next((line for line in lines if telling.search(line)), f"the compiler {finished.cause}")
    # The folders of a cache entry's path tell a reader nothing.
    reason = re.sub(r"^.*?[/\\](?=[^/\\]+:\d+:)", "", reason)
    return f"Cannot {action}: {reason.strip()[:300]}\nCommand: {finished.command}\n{finished.tail(12)}"
