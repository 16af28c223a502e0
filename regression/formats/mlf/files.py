"""The files of an archive, in memory. Reading trusts nothing about them and writes nothing."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import IO, Any

from regression.core.errors import DataError, SettingsError
from regression.core.files import write_atomically

METADATA = "metadata.json"
Files = Mapping[str, bytes]

_MAX_BYTES = 2 << 30
_MAX_MEMBERS = 20_000
_MAX_HEADER_BYTES = 1 << 16
# Generated C compresses about tenfold. Far beyond that, a small file is asking for a lot of memory.
_MAX_RATIO = 200
_ALWAYS_ALLOWED_BYTES = 64 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError, RecursionError)


def load(path: Path) -> dict[str, bytes]:
    """Every file of a tar, compressed tar or folder. A bare JSON file counts as `metadata.json`."""
    if not path.is_dir() and not path.is_file():
        raise DataError(f"{path} is no file or folder. Name a Model Library Format archive.").of_set_up()
    try:
        return _rooted(_folder(path) if path.is_dir() else _file(path))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except MemoryError:
        raise DataError(f"{path} needs more memory than there is. It may be damaged.") from None
    except _DAMAGE as error:
        raise DataError(
            f"{path} is truncated, damaged or no tar file ({error}). Copy or export it again."
        ) from None


def is_safe(name: str) -> bool:
    """Whether a relative path stays inside its folder on every system."""
    return not re.search(r"^/|^$|^[A-Za-z]:|[\\\x00-\x1f\ud800-\udfff]|(^|/)\.\.(/|$)|[^/]{256}", name)


def _folder(root: Path) -> dict[str, bytes]:
    if not (root / METADATA).is_file() and len(list(root.glob(f"*/{METADATA}"))) != 1:
        raise DataError(f"there is no {METADATA} in this folder, so it is no unpacked archive.")
    found = {}
    total = 0
    for count, path in enumerate(root.rglob("*")):
        name = path.relative_to(root).as_posix()
        _check_member(name, count, plain=not path.is_symlink() and (path.is_file() or path.is_dir()))
        if path.is_file():
            total += path.stat().st_size
            _check_size(name, total, _MAX_BYTES)
            found[name] = path
    return {name: found[name].read_bytes() for name in sorted(found)}


def _file(path: Path) -> dict[str, bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        for magic, decompress in _DECOMPRESSORS.items():
            if start.startswith(magic):
                with decompress(file) as stream:
                    return _tar(stream, min(_MAX_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MAX_RATIO * size)))
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            _check_size(path.name, size, _ALWAYS_ALLOWED_BYTES)
            return {METADATA: file.read()}
        return _tar(file, min(_MAX_BYTES, size))


class _Member(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        # tarfile reads long names and pax records whole, at whatever size they claim.
        if self.size < 0 or (not self.isreg() and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def _tar(stream: IO[bytes], budget: int) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_Member) as tar:
        for count, member in enumerate(tar):
            plain = member.isdir() or (member.isreg() and not member.issparse())
            _check_member(member.name, count, plain=plain)
            _check_size(member.name, member.offset_data + member.size, budget)
            if content := tar.extractfile(member):
                name = PurePosixPath(member.name).as_posix()
                if name in found:
                    raise DataError(f"it holds {name!r} twice. Pack it again from a folder.")
                found[name] = content.read()
        # tarfile takes a missing or damaged header for the end. Reading on also verifies any checksum.
        stream.seek(tar.offset)
        padding = stream.read(1 << 20)
        if len(padding) < tarfile.BLOCKSIZE or any(padding[: tarfile.BLOCKSIZE]):
            raise tarfile.ReadError("the end marker is missing")
    return found


def _check_member(name: str, count: int, *, plain: bool) -> None:
    if not is_safe(name):
        raise DataError(f"the member {name!r:.200} has an unsafe path. Nothing was unpacked.")
    if not plain:
        raise DataError(f"the member {name!r} is a link or special file. Pack plain files only.")
    if count >= _MAX_MEMBERS:
        raise DataError(f"it has over {_MAX_MEMBERS} members, far more than any exporter writes.")


def _check_size(name: str, end: int, budget: int) -> None:
    if end > budget:
        raise DataError(
            f"{name!r} would end at byte {end}, and this file can hold at most {budget}. "
            "It is truncated or its sizes are absurd; copy or export it again."
        )


def _folders(files: Files) -> set[str]:
    return {parent.as_posix() for name in files for parent in PurePosixPath(name).parents}


def _rooted(files: dict[str, bytes]) -> dict[str, bytes]:
    """People repack archives with one folder around them."""
    if clashes := _folders(files) & files.keys():
        raise DataError(f"{min(clashes)!r} is both a file and a folder. Pack it again from a folder.")
    if METADATA in files:
        return files
    roots = [name.removesuffix(METADATA) for name in files if name.split("/")[1:] == [METADATA]]
    if len(roots) != 1:
        raise DataError(f"it has no {METADATA}, so it is not in Model Library Format.")
    return {name.removeprefix(roots[0]): data for name, data in files.items() if name.startswith(roots[0])}


def export_time() -> datetime:
    """Now in UTC, or SOURCE_DATE_EPOCH where it is set."""
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    if not epoch:
        return datetime.now(UTC).replace(microsecond=0)
    if not re.fullmatch(r"[0-9]{1,11}", epoch):
        raise SettingsError(f"SOURCE_DATE_EPOCH must be whole seconds since 1970; found {epoch!r}.")
    return datetime.fromtimestamp(int(epoch), UTC)


def save(files: Files, path: Path, date: datetime) -> None:
    """Write an uncompressed tar, whole or not at all. Its bytes depend on the arguments alone."""
    folders, content = _folders(files) - {"."}, io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as tar:
        for name in sorted(folders | files.keys()):
            member, data = tarfile.TarInfo(f"./{name}"), files.get(name, b"")
            member.size, member.mtime = len(data), int(date.timestamp())
            if name in folders:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(member, io.BytesIO(data))
    try:
        write_atomically(path, content.getvalue())
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None
