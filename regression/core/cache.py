"""The build cache: folders keyed on content, shared safely between processes."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from regression.core.errors import SettingsError

_PACKAGE = Path(__file__).parents[1]
_MANIFEST = ".manifest.json"
_WATCHED = ".watched.json"
_LIBRARIES = ("numpy-", "onnx-", "onnxruntime", "ai_edge_litert")
_DEFAULT_LIMIT = "4G"
# Another run may still be reading an entry that it was handed, so recent ones are never evicted.
_GRACE_SECONDS = 3600
_TRIM_INTERVAL_SECONDS = 60
_SETTLED_SECONDS = 3

Read = TypeVar("Read")


class CacheEntry(NamedTuple):
    path: Path
    size: int
    used: float


def root() -> Path:
    if chosen := os.environ.get("REGRESSION_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "pytest-npu-regression"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)I?B?\s*", text.upper())
    if not match:
        raise SettingsError(f"{text!r} is not a size. Write it like 500M or 4G.")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def size_limit() -> int:
    return parse_size(os.environ.get("REGRESSION_CACHE_LIMIT") or _DEFAULT_LIMIT)


def file_digest(path: str | Path) -> str:
    status = os.stat(path)  # noqa: PTH116
    # No one can set a change time back, but two writes within one tick of the clock share it.
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _hashed(path)
    return _remembered(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=1024)
def _remembered(path: str | Path, *status: int) -> str:
    return _hashed(path)


def _hashed(path: str | Path) -> str:
    # hashlib.file_digest clears a large buffer on each call, which costs more than hashing a small file.
    state = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(1 << 16):
            state.update(block)
    return state.hexdigest()


def digest(*parts: object) -> str:
    """SHA-256 of nested JSON values, bytes, arrays and paths. A `Path` counts by its content alone."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_fingerprint).encode()).hexdigest()


def _fingerprint(part: object) -> object:
    import numpy as np

    if isinstance(part, Path):
        if part.is_dir():
            return {name: file_digest(path) for name, path in _files_in(part)}
        return file_digest(part)
    if isinstance(part, bytes):
        return hashlib.sha256(part).hexdigest()
    if isinstance(part, np.ndarray):
        flat = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
        return [part.dtype.str, part.shape, hashlib.sha256(flat.data).hexdigest()]
    if isinstance(part, np.generic):
        return part.item()
    if isinstance(part, Mapping):
        return dict(part)
    raise TypeError(f"cannot take a digest of {type(part).__name__}")


def _files_in(folder: str | Path, prefix: str = "", links: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each file's name from `folder`, and its path. Every case lists the templates, and `rglob` is slow.

    `links` are the linked folders that led here, so that a circle of links is followed only once.
    """
    with os.scandir(folder) as found:
        for each in found:
            if each.is_file():
                yield prefix + each.name, each.path
            elif each.name == "__pycache__":  # Python writes it as it runs, from the files beside it.
                continue
            elif each.is_dir(follow_symlinks=False):
                yield from _files_in(each.path, f"{prefix}{each.name}/", links)
            elif each.is_dir() and (target := os.path.realpath(each.path)) not in links:
                yield from _files_in(target, f"{prefix}{each.name}/", (*links, target))


@functools.cache
def code_digest() -> str:
    """Of the whole package and the libraries that read models, so that no upgrade leaves an entry in use."""
    sources = {name: _hashed(path) for name, path in _files_in(_PACKAGE) if name.endswith(".py")}
    # The name of the folder that describes an installed package holds its version.
    installed = {path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    return digest(sources, sorted(name for name in installed if name.startswith(_LIBRARIES)))


def entry(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """The read-only folder for `key`. When it is absent or damaged, `make` fills an empty one, once.

    `make` works in a staging folder that is then renamed, so it must not record that folder's path.
    """
    folder = root() / "entries" / f"{kind}-{digest(key, code_digest())[:32]}"
    if not is_intact(folder):
        with _locked(folder):
            if not is_intact(folder):
                _fill(folder, make)
        _trim_now_and_then()
    with contextlib.suppress(OSError):
        os.utime(folder / _MANIFEST)
    return folder


def file_entry(kind: str, name: str, key: object, content: Callable[[], bytes]) -> Path:
    """An `entry` that is one file. `key` is anything that `digest` takes."""
    return entry(kind, digest(key, name), lambda folder: (folder / name).write_bytes(content())) / name


def watched_entry(
    kind: str, key: str, make: Callable[[Path], Read | None], state_of: Callable[[Read], object]
) -> Path:
    """An `entry` for work that learns what it reads only as it runs, as a compiler learns its headers.

    `make` returns that as JSON values, or None if its folder must never be used again. The folder is used
    again while `state_of` them is as it was. Each other state leads to an entry of its own.
    """
    is_fresh = False

    def fill(folder: Path) -> None:
        nonlocal is_fresh
        read = make(folder)
        record = None if read is None else {"read": read, "state": digest(state_of(read))}
        (folder / _WATCHED).write_text(json.dumps(record), encoding="utf-8")
        is_fresh = True

    while True:
        folder = entry(kind, key, fill)
        if is_fresh:
            return folder
        record = json.loads((folder / _WATCHED).read_bytes())
        state = record and digest(state_of(record["read"]))
        if record and state == record["state"]:
            return folder
        key = digest(key, state)


def kept(kind: str, folder: Path) -> Path:
    """A copy in the cache, whose path depends on nothing but its content."""
    return entry(kind, digest(folder), lambda copy: shutil.copytree(folder, copy, dirs_exist_ok=True))


def is_intact(folder: Path) -> bool:
    try:
        files = json.loads((folder / _MANIFEST).read_bytes())["files"]
        return all(file_digest(folder / name) == expected for name, expected in files.items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock

    try:
        for parent in (root() / "locks", folder.parent):
            parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root() / "locks" / f"{folder.name}.lock").acquire()
    except OSError as error:
        raise _unwritable(error) from None
    with lock:
        yield


def _unwritable(error: OSError) -> SettingsError:
    return SettingsError(
        f"The build cache {root()} cannot be written ({error.strerror}). Run `regression cache clear`, "
        "or set REGRESSION_CACHE to another folder."
    )


def _fill(folder: Path, make: Callable[[Path], object]) -> None:
    staging = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        make(staging)
        files = [path for path in staging.rglob("*") if path.is_file()]
        manifest = {
            "files": {path.relative_to(staging).as_posix(): file_digest(path) for path in files},
            "size": sum(path.stat().st_size for path in files),
        }
        (staging / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _unwritable(error) from None
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def entries() -> list[CacheEntry]:
    """All entries, least recently used first. What a killed build left behind has no size."""
    found = []
    for folder in (root() / "entries").glob("*"):
        manifest = folder / _MANIFEST
        try:
            found.append(
                CacheEntry(folder, int(json.loads(manifest.read_bytes())["size"]), manifest.stat().st_mtime)
            )
        except (OSError, ValueError, KeyError, TypeError):
            with contextlib.suppress(OSError):
                found.append(CacheEntry(folder, 0, folder.stat().st_mtime))
    return sorted(found, key=lambda each: each.used)


def remove(folder: Path) -> None:
    with _locked(folder.with_name(folder.name.removesuffix(".partial"))):
        shutil.rmtree(folder, ignore_errors=True)


def trim(limit: int, grace_seconds: float = _GRACE_SECONDS) -> list[CacheEntry]:
    """Remove the least recently used entries until the rest fit `limit`, and return those removed."""
    found = entries()
    excess = sum(each.size for each in found) - limit
    removed = []
    for each in found:
        if excess <= 0 or time.time() - each.used < grace_seconds:
            break
        remove(each.path)
        removed.append(each)
        excess -= each.size
    return removed


def _trim_now_and_then() -> None:
    # Listing the cache after every build would make a cold run quadratic in its cases.
    stamp = root() / "trimmed"
    if not stamp.exists() or time.time() - stamp.stat().st_mtime > _TRIM_INTERVAL_SECONDS:
        stamp.touch()
        trim(size_limit())
