"""`regression check`: one model or case through all stages, with no project and no goldens."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from regression import report
from regression.cli import flags
from regression.core.entry import FAILING
from regression.core.environment import chosen_device, chosen_host
from regression.report import terminal
from regression.verdict import driver
from regression.verdict.entries import was_checked
from regression.verdict.options import RunOptions, parse_samples, parse_stages


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, "case")
    flags.add_case_keys(parser)
    parser.add_argument("--stages", metavar="LIST", help="run only these, such as float,fixed")
    flags.add(parser, "--samples", "--device", "--host")
    parser.add_argument("--strict", action="store_true", help="fail whatever was asked for and not checked")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write results.json and index.html here")


def run(arguments: argparse.Namespace) -> int:
    if arguments.report:
        report.withdraw(arguments.report)
    case = flags.case(arguments)
    options = RunOptions(
        stages=parse_stages(arguments.stages),
        samples=parse_samples(arguments.samples or ()),
        host=chosen_host(arguments.host),
        strict=arguments.strict,
        report=arguments.report and arguments.report.absolute(),
        goldens=False,
        advise=True,
    )
    chosen = chosen_device(arguments.device, needed="hardware" in options.stages)
    entries, bad_input = [], False
    for target in driver.check_case(case, options, chosen, shlex.join(["regression", *sys.argv[1:]])):
        entries.append(target.entry())
        bad_input |= target.had_bad_input

    failures = [text for entry in entries for text in entry.get("failures", [])]
    print("\n".join([*failures, *terminal.notes(entries), *terminal.table(entries)]))
    if options.report:
        report.write(options.report, entries, templates=case.file("templates"))
        print(f"Report: {options.report / 'index.html'}")
    if not (checked := any(map(was_checked, entries))):
        print("Nothing was checked, which fails any run.")
    return 2 if bad_input else int(not checked or any(entry["outcome"] in FAILING for entry in entries))
