"""One report from those of several shards or machines."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from regression.core import cache, phrases
from regression.core.entry import CaseEntry, ChangeEntry, Results, ShardEntry, identity, places
from regression.core.errors import DataError
from regression.report import remarks, store, units

_MISSING = "No report was given for shard"

Part = tuple[Path, Results]


def merged(parts: Sequence[Part], folder: Path, *, keep_last: bool = False) -> Results:
    """The results of all `parts`, with their reproducers copied into `folder`."""
    found: dict[tuple[str, str, str], tuple[CaseEntry, int]] = {}
    repeats: dict[str, None] = {}
    for number, (source, part) in enumerate(parts):
        for entry in part["cases"]:
            if identity(entry) in found and not keep_last:
                earlier, origin = found[identity(entry)]
                if earlier != entry:
                    raise DataError(
                        f"{entry['case']}-{entry['platform']} is in both {parts[origin][0]} "
                        f"({earlier['outcome']}) and {source} ({entry['outcome']}). If the second is a "
                        "rerun, give --keep-last."
                    )
                repeats[f"The results in {parts[origin][0]} were given twice, again as {source}."] = None
            found[identity(entry)] = entry, number
    for entry, number in found.values():
        carry_reproducers(entry, parts[number][0], folder)
    results = store.assemble(entry for entry, _ in found.values())
    runs = [part for _, part in parts]
    for key in ("commit", "number"):
        if len(values := {run[key] for run in runs if key in run}) == 1:
            results[key] = values.pop()
    results["shards"] = [shard for run in runs for shard in run.get("shards", [])]
    results["problems"] = [*repeats, *_problems(parts, keep_last), *_missing(results["shards"])]
    results["warnings"] = list(dict.fromkeys(text for run in runs for text in run.get("warnings", [])))
    results["runs"] = {key: each for run in runs for key, each in run.get("runs", {}).items()}
    if compared := [run for run in runs if "changes" in run]:
        results["changes"] = _changes(runs, {key: number for key, (_, number) in found.items()})
        results["baseline"] = compared[-1].get("baseline", {})
    return results


def _problems(parts: Sequence[Part], keep_last: bool) -> Iterator[str]:
    for number, (source, part) in enumerate(parts):
        reruns = [places(each) for _, each in parts[number + 1 :]] if keep_last else []
        if not part.get("shards") or places(part) not in reruns:
            # A shard that an earlier merge lacked may be here now.
            yield from (f"{source}: {text}" for text in part.get("problems", []) if _MISSING not in text)
    commits = sorted(
        {units.short_hash(part["commit"]) for _, part in parts if {"commit", "shards"} <= {*part}}
    )
    if len(commits) > 1 and not keep_last:
        yield f"The shards ran on different commits: {', '.join(commits)}. Is one left from an earlier run?"


def _missing(shards: Sequence[ShardEntry]) -> Iterator[str]:
    """Shards that dealt out different tests do not complete each other: a case may have been in neither."""
    sets: dict[tuple[int, str | None, str | None], set[int]] = {}
    for each in shards:
        sets.setdefault((each["count"], each["device"], each.get("selection")), set()).add(each["index"])
    for (count, device, _), given in sets.items():
        if absent := [f"{index}/{count}" for index in range(1, count + 1) if index not in given]:
            text = f"{_MISSING} {phrases.first(absent, 10)}{f' on {device}' if device else ''}"
            if sum(key[:2] == (count, device) for key in sets) > 1:
                text += (
                    f" of the tests that shard {min(given)}/{count} selected. "
                    "Run every shard with the same cases, paths, -k and -m"
                )
            yield f"{text}."


def _changes(runs: Sequence[Results], origins: Mapping[tuple[str, str, str], int]) -> list[ChangeEntry]:
    """What each part found of the cases taken from it. To one shard, the other shards' cases are absent."""
    kept = {
        (identity(change), change["metric"]): change
        for number, run in enumerate(runs)
        for change in run.get("changes", [])
        if origins.get(identity(change), number) == number
    }
    return remarks.in_order(kept.values())


def carry_reproducers(entry: CaseEntry, source: Path, folder: Path) -> None:
    """Copy the entry's reproducers from the report at `source` into `folder`, and point it at the copies."""
    root = (source if source.is_dir() else source.parent).resolve()
    for divergence in entry["divergences"]:
        if (name := divergence.pop("reproducer", None)) is None:
            continue
        origin = (root / name).resolve()
        if root in origin.parents and origin.is_dir() and not _has_links(origin):
            copy = _copy(origin, folder / origin.relative_to(root))
            divergence["reproducer"] = copy.relative_to(folder).as_posix()
        else:
            note = f"The reproducer {name} was not carried over: it is no plain folder inside {source}."
            entry.setdefault("notes", []).append(note)


def _has_links(folder: Path) -> bool:
    return any(path.is_symlink() for path in folder.rglob("*"))


def _copy(origin: Path, wanted: Path) -> Path:
    """Nothing is overwritten: a name that holds other files gets a number."""
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    free = (
        path
        for path in itertools.chain([wanted], numbered)
        if not path.exists() or cache.digest(path) == cache.digest(origin)
    )
    if not (target := next(free)).exists():
        shutil.copytree(origin, target)
    return target
