"""`regression goldens`: list golden files, show one, and prune those that no case uses."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from regression.core.errors import SettingsError
from regression.verdict import goldens
from regression.verdict.goldens import inventory


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in (
        ("list", "list the goldens below a folder"),
        ("orphans", "list those that no case uses, and fail if there are any"),
        ("prune", "delete those that no case uses"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument(
            "folder", nargs="?", type=Path, default=Path(), help="where to look (default: here)"
        )
        if name == "prune":
            action.add_argument("--dry-run", action="store_true", help="only say what would be deleted")
    actions.add_parser("show", help="print one golden as text").add_argument(
        "file", type=Path, help="a golden"
    )


def _show(path: Path) -> None:
    golden = goldens.read(path)
    for title, table in (("hash", golden.hashes), ("version", golden.versions), ("figure", golden.figures)):
        for key, value in table.items():
            print(f"{title} {key}: {value}")
    for stage, record in golden.stages.items():
        print(f"stage {stage}: {record.samples} samples, accuracy {record.accuracy}, SNR {record.snr_db} dB")
        for name, output in record.outputs.items():
            kept = "whole" if output.is_whole else "as digests and a sample"
            print(f"  {name!r}: {output.values.dtype} {list(output.shape)}, kept {kept}")
    for name, each in (golden.parameters or {}).items():
        print(f"frozen {name!r}: scale {each.scale.tolist()}, zero point {each.zero_point.tolist()}")


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "show":
        _show(arguments.file)
        return 0
    if not arguments.folder.is_dir():
        raise SettingsError(f"{arguments.folder} is no folder. Name the one that holds the cases.")
    found = list(inventory.find(arguments.folder))
    orphans = [each for each in found if each.orphaned]
    for each in found if arguments.action == "list" else orphans:
        print(f"{each.path}{f': orphan, {each.orphaned}' if each.orphaned else ''}")
    deleting = arguments.action == "prune" and not arguments.dry_run
    for each in orphans if deleting else []:
        each.path.unlink()
        with contextlib.suppress(OSError):
            each.path.parent.rmdir()
    print(f"{len(found) - len(orphans)} in use, {len(orphans)} {'deleted' if deleting else 'orphaned'}.")
    return int(arguments.action == "orphans" and bool(orphans))
