"""Reading and writing a report folder."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, cast

from regression.core import cache
from regression.core.entry import SCHEMA, CaseEntry, Results, identity
from regression.core.errors import DataError
from regression.core.files import write_atomically
from regression.core.masking import masked
from regression.report import pages

# While this folder exists, it holds the last report that had cases, and the report above it has none.
_SET_ASIDE = ".previous"
_FILES = ("results.json", "index.html", "summary.md")
UNFINISHED = "The run has not finished: it is under way, it crashed or was killed, or it was refused."
INTERRUPTED = "was interrupted."
NO_PAGE = f"<!DOCTYPE html><title>No report</title><h1>No report</h1><p>{UNFINISHED}</p>"


def write(folder: Path, entries: Iterable[CaseEntry], *, templates: Path | None = None) -> None:
    save(folder, assemble(entries), templates)


def assemble(entries: Iterable[CaseEntry]) -> Results:
    now = datetime.now(UTC)
    return {
        "schema": SCHEMA,
        "id": f"{now:%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:8]}",
        "created": now.isoformat(timespec="seconds"),
        "cases": _strict(sorted(entries, key=identity)),
    }


def identified(results: Results) -> Results:
    """The first release gave a run no id."""
    if "id" not in results:
        results["id"] = f"0-{cache.digest(results)[:8]}"
    return results


def save(folder: Path, results: Results, templates: Path | None = None) -> None:
    results = masked(results)
    save_json(folder / "results.json", results)
    if results["cases"]:
        drop_earlier(folder)
    _replace(folder / "index.html", pages.html(results, templates))
    _replace(folder / "summary.md", pages.summary(results, templates))


def save_json(path: Path, results: Results) -> None:
    results = masked(results)
    # One case a line: it diffs and greps well, and `indent` would leave the fast encoder.
    head = json.dumps({key: value for key, value in results.items() if key != "cases"}, allow_nan=False)
    cases = ",\n".join(json.dumps(entry, allow_nan=False) for entry in results["cases"])
    _replace(path, f'{head[:-1]}, "cases": [\n{cases}\n]}}\n')


def exists(folder: Path) -> bool:
    return (folder / "results.json").is_file()


def withdraw(folder: Path) -> bool:
    """Before a run, replace the earlier report by a notice. Returns whether `restore` can undo it."""
    if not exists(folder):
        return False
    notices = (
        json.dumps({"schema": SCHEMA, "problems": [UNFINISHED], "cases": []}),
        NO_PAGE,
        f"## NPU regression: no report\n\n{UNFINISHED}",
    )
    return replace_by_notices(folder, dict(zip(_FILES, notices, strict=True)))


def replace_by_notices(folder: Path, notices: Mapping[str, str]) -> bool:
    """Returns whether it set the files aside, which it does not where an unfinished run has done so."""
    aside = folder / _SET_ASIDE
    first = not aside.exists()
    try:
        aside.mkdir(parents=True, exist_ok=True)
        for name, notice in notices.items():
            if first:
                with contextlib.suppress(FileNotFoundError):
                    (folder / name).replace(aside / name)
            (folder / name).write_text(notice + "\n")  # No part of it is green, so no sync is needed.
    except OSError as error:
        raise DataError(f"{folder} cannot be written: {error.strerror}. Choose another folder.") from None
    return first


def restore(folder: Path) -> None:
    """Undo `withdraw`, after a run that turned out to hold no model case."""
    for name in _FILES:
        with contextlib.suppress(FileNotFoundError):
            (folder / _SET_ASIDE / name).replace(folder / name)
    drop_earlier(folder)


def drop_earlier(folder: Path) -> None:
    shutil.rmtree(folder / _SET_ASIDE, ignore_errors=True)


def last_finished(path: Path) -> Path:
    """A file of a report that a run withdrew and never replaced is still the last word."""
    aside = path.parent / _SET_ASIDE / path.name
    return aside if aside.is_file() else path


def read_baseline(path: Path) -> Results:
    return read(last_finished(path / "results.json" if path.is_dir() else path))


@functools.cache
def _validator() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Results)


def read(path: Path) -> Results:
    """`path` is a `results.json` or its folder."""
    from pydantic import ValidationError

    path = path / "results.json" if path.is_dir() else path
    try:
        content = json.loads(raw := path.read_bytes())
        if b"NaN" in raw or b"Infinity" in raw:  # The walk is too slow for every run of a history.
            content = _strict(content)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Give a report's folder.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON, or is cut short: {error}.") from None
    schema = content.get("schema") if isinstance(content, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise DataError(
            f"{path} has schema {schema}; this version reads up to {SCHEMA}. Upgrade the package."
        )
    try:
        _validator().validate_python(content, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise DataError(f"{path} is not the results.json of a run: {place}: {first['msg']}.") from None
    for entry in content["cases"]:
        _upgrade(entry)
    return cast(Results, content)


def _upgrade(entry: CaseEntry) -> None:
    """Version 0.1 stored a board's password, and kept two of a stage's fields among its details."""
    if "@" in (entry["device"] or ""):
        entry["device"] = masked(entry["device"])
    for stage in entry["stages"].values():
        details = stage.get("details", {})
        if "bit-true" in details:
            stage.setdefault("caveat", details["bit-true"])
        if paired := re.fullmatch(r"(\d+) of (\d+)", details.get("layers paired", "")):
            stage.setdefault("layers_paired", [int(paired[1]), int(paired[2])])


def _strict(value: Any, key: str = "") -> Any:
    """Plain JSON values. A number that is not finite is null for an SNR, and else left out or capped."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if "snr_db" in key else sys.float_info.max
    if isinstance(value, Mapping):
        return {
            name: _strict(each, name)
            for name, each in value.items()
            if not isinstance(each, Real) or math.isfinite(each) or "snr_db" in name
        }
    if isinstance(value, list | tuple):
        return [_strict(each, key) for each in value]
    return _strict(value.tolist(), key) if hasattr(value, "tolist") else str(value)


def _replace(path: Path, text: str) -> None:
    try:
        write_atomically(path, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error.strerror}. Choose another folder.") from None
