"""`regression sweep`: run generated models on a toolchain, and list what it gets wrong."""

from __future__ import annotations

import argparse
import contextlib
import math
from pathlib import Path

from regression.campaigns.sweep import campaign, known, likeness, models, subject
from regression.campaigns.sweep.pool import Pool
from regression.cli import flags
from regression.core import process
from regression.core.environment import chosen_device, chosen_host
from regression.core.errors import SettingsError
from regression.report import store
from regression.report import sweep as report
from regression.verdict import cases
from regression.verdict.cases.reading import project_above

_MOST_MODELS = 100_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("case", nargs="?", metavar="CASE", help="a case whose chips, backends, device and hooks to use")
    flags.add(parser, "--platform", "--device", "--host")
    add("--count", type=int, default=200, metavar="N", help="how many models (default: 200)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed gives the same models (default: 0)")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--operators", default="", metavar="LIST", help="only these, such as CONV_2D,ADD or Conv,Add")
    choose("--like", type=Path, metavar="PATH", help="take operators, types and sizes from a model or cases")
    add("--known", type=Path, metavar="FILE", help="an earlier sweep.json: exit 1 only for findings it lacks")
    add(
        "--format",
        choices=models.FORMATS,
        help="of the models (default: what platform, device and case take)",
    )
    add("--jobs", type=int, metavar="N", help="models at a time (default: one a core)")
    add("--shrink", type=int, default=32, metavar="N", help="models to try for each finding (default: 32)")
    add("--timeout", type=float, metavar="SECONDS", help="for one stage (default: from what others took)")
    add("--report", type=Path, required=True, metavar="DIR", help="for sweep.json, index.html and cases")


def run(arguments: argparse.Namespace) -> int:
    """Exit status 1 when it finds anything that is not known."""
    report.prepare(arguments.report)  # First, so that a refused sweep leaves no green report either.
    if not 1 <= arguments.count <= _MOST_MODELS:
        raise SettingsError(f"--count is {arguments.count}. Give a number from 1 to {_MOST_MODELS}.")
    if arguments.shrink < 0:
        raise SettingsError(f"--shrink is {arguments.shrink}. Give 0 or more.")
    for flag in ("jobs", "timeout"):
        if (value := getattr(arguments, flag)) is not None and not 0 < value < math.inf:
            raise SettingsError(f"--{flag} is {value}. Give a positive number.")
    device, host = chosen_device(arguments.device), chosen_host(arguments.host)
    tested = subject.of(_case(arguments), device, host, arguments.format)
    earlier = arguments.known and known.read(store.last_finished(arguments.known), tested.platform)
    if arguments.like:
        like = likeness.of(arguments.like, tested.formats)
    else:
        like = likeness.Likeness(models.select(tested.formats, arguments.operators.replace(",", " ").split()))
    sizes = {"count": arguments.count, "seed": arguments.seed, "shrink": arguments.shrink}
    with contextlib.closing(Pool(tested, arguments.jobs or process.cores(), arguments.timeout)) as pool:
        summary = campaign.run(pool, like, arguments.report, earlier=earlier, **sizes)
    report.write(arguments.report, summary)
    print("\n".join(report.lines(arguments.report, summary)))
    if summary["findings"] and tested.hook_files:
        print(f"These cases need the hooks of {tested.hook_files[-1]}: move them below it.")
    return int(any(not finding.get("known") for finding in summary["findings"]))


def _case(arguments: argparse.Namespace) -> cases.Case:
    """If none is named, one that has the project's defaults and no model."""
    if arguments.case:
        return flags.case(arguments)
    here, tables = Path.cwd(), {"model": "", **flags.keys(arguments)}
    return cases.Case.from_tables("sweep", here / cases.FILE_NAME, tables, project_above(here))
