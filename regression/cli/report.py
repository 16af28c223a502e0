"""`regression report`: merge the results of several runs, or render stored ones again."""

from __future__ import annotations

import argparse
from pathlib import Path

from regression.core.entry import Results
from regression.core.errors import SettingsError
from regression.core.masking import masked
from regression.report import matrix, merge, store, terminal
from regression.report.history import History
from regression.report.past import Past


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    merging = actions.add_parser("merge", help="make one report from those of several shards or machines")
    merging.add_argument("sources", nargs="+", type=Path, metavar="REPORT", help="a folder or results.json")
    merging.add_argument("-o", "--out", required=True, type=Path, metavar="DIR", help="the new report")
    merging.add_argument("--keep-last", action="store_true", help="of a case in two reports, keep the later")
    merging.add_argument("--history", type=Path, metavar="DIR", help="keep the run here, with earlier ones")
    merging.set_defaults(action=_merge)
    rendering = actions.add_parser("render", help="write the pages of stored results again")
    rendering.add_argument("source", type=Path, metavar="REPORT", help="a folder or results.json")
    rendering.add_argument("-o", "--out", type=Path, metavar="DIR", help="default: the report's own folder")
    rendering.set_defaults(action=_render)
    for each in (merging, rendering):
        each.add_argument("--baseline", type=Path, metavar="REPORT", help="earlier results to compare with")
        each.add_argument("--templates", type=Path, metavar="DIR", help="a folder that overrides templates")
        each.add_argument("--check", action="store_true", help="exit 1 unless the whole run passed")


def run(arguments: argparse.Namespace) -> int:
    if arguments.templates and not arguments.templates.is_dir():
        raise SettingsError(f"--templates {arguments.templates} is not a folder.")
    folder, results = arguments.action(arguments)
    tone, headline = matrix.headline(results)
    lines = [*terminal.table(results["cases"]), *terminal.about_run(results)]
    print(*masked(lines), f"{headline}. Report: {folder / 'index.html'}", sep="\n")
    return int(arguments.check and tone != "passed")


def _merge(arguments: argparse.Namespace) -> tuple[Path, Results]:
    folder, sources = arguments.out, arguments.sources
    if folder.resolve() not in {_folder_of(source).resolve() for source in sources}:
        store.withdraw(folder)
    parts = [(source, store.identified(store.read(source))) for source in sources]
    history = History(arguments.history) if arguments.history else None
    given = arguments.baseline and store.read_baseline(arguments.baseline)
    results = merge.merged(parts, folder, keep_last=arguments.keep_last)
    if history or given:
        own = {part["id"] for _, part in parts}
        earlier = [run for run in history.runs if run["id"] not in own] if history else None
        Past(given, earlier).annotate(results)
    results["warnings"] += history.warnings if history else []
    store.save(folder, results, arguments.templates)
    if history:
        history.add([part for _, part in parts])
    return folder, results


def _folder_of(source: Path) -> Path:
    return source.parent if source.is_file() else source


def _render(arguments: argparse.Namespace) -> tuple[Path, Results]:
    source = arguments.source
    results = store.read(source)
    if arguments.baseline:
        Past(store.read_baseline(arguments.baseline)).annotate(results)
    if arguments.out:
        for entry in results["cases"]:
            merge.carry_reproducers(entry, source, arguments.out)
    folder = arguments.out or _folder_of(source)
    store.save(folder, results, arguments.templates)
    return folder, results
