"""`regression mutate`: inject faults into the kernels and around them, and list those that a case misses."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

from regression.campaigns.mutate import campaign, matrix
from regression.cli import flags
from regression.core import files
from regression.core.errors import SettingsError
from regression.core.masking import masked


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, "case", "--inputs", "--platform")
    add = parser.add_argument
    add("--fault", action="append", metavar="KIND", help="only this kind; repeatable (default: every kind)")
    add("--nodes", default="3", metavar="N", help="nodes to try each kind at, or all (default: 3)")
    add("--edge-samples", type=int, metavar="N", help="override the case's `edge_samples`")
    add("--outputs-only", action="store_true", help="hide the layers, as a black box does")
    add("--json", type=Path, metavar="FILE", help="also write every trial here")


def run(arguments: argparse.Namespace) -> int:
    """Exit status 1 when a fault changes a tensor and the case still passes."""
    if arguments.nodes != "all" and not (arguments.nodes.isdecimal() and int(arguments.nodes) > 0):
        raise SettingsError(f"--nodes {arguments.nodes} is no count. Give a positive number or all.")
    nodes = None if arguments.nodes == "all" else int(arguments.nodes)
    case, kinds = flags.case(arguments), arguments.fault or ()
    trials = campaign.run(case, case.settings.platforms[0], kinds, nodes, outputs_only=arguments.outputs_only)
    print("\n".join([*matrix.table(trials), "", *matrix.findings(trials)]).rstrip())
    if arguments.json:
        listed = masked([dataclasses.asdict(each) for each in trials])
        files.write_atomically(arguments.json, json.dumps(listed, indent=1).encode())
    return int(any(each.outcome == "missed" for each in trials))
