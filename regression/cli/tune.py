"""`regression tune`: find the cheapest settings with which a case meets its own limits."""

from __future__ import annotations

import argparse
import shlex
import time

from regression.campaigns.tune import campaign, writing
from regression.cli import flags
from regression.core.environment import chosen_device, chosen_host
from regression.core.errors import SettingsError
from regression.report import tuning
from regression.verdict import cases
from regression.verdict.options import RunOptions

# The system's timers overflow beyond some weeks.
_MOST_SECONDS = 1e6


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, "case")
    flags.add_case_keys(parser)
    add = parser.add_argument
    add("--seconds", type=float, default=600, metavar="N", help="end within this time (default: 600)")
    add("--write", action="store_true", help="put the settings in the case file")
    add("--device", metavar="URL", help="the board that proves the answer (or set REGRESSION_DEVICE)")


def run(arguments: argparse.Namespace) -> int:
    """Exit status 0 if the case meets its limits with the settings that were found, on every platform."""
    if not 0 < arguments.seconds <= _MOST_SECONDS:
        raise SettingsError(f"--seconds {arguments.seconds:g} is no time limit. Give one such as 600.")
    deadline = time.monotonic() + arguments.seconds
    case = flags.case(arguments)
    if arguments.write and case.path is None:
        raise SettingsError("--write needs a case file. Make one with `regression add`, or leave it out.")
    if arguments.write and (others := [key for key in flags.keys(arguments) if key != "platforms"]):
        raise SettingsError(
            f"With --write, the answer must hold for {case.path} as it is. Put `{others[0]}` in that file."
        )
    options = RunOptions(host=chosen_host(None), goldens=False)
    device = chosen_device(arguments.device, needed="hardware" in case.settings.stages)
    platforms, is_green = case.settings.platforms, True
    for done, platform in enumerate(platforms):
        seconds = (deadline - time.monotonic()) / (len(platforms) - done)
        tuned = campaign.run(case, platform, seconds, options, device)
        print(*tuning.lines(tuned), sep="\n", flush=True)
        if tuned.may_do_harm:
            print("The case's own settings meet its limits against float, so they stay.")
        elif tuned.changes and arguments.write:
            _write(tuned)
        elif tuned.changes and case.path:
            print("Run again with --write to put these settings in the case.")
        is_green &= tuned.is_green
    return int(not is_green)


def _write(tuned: campaign.Tuned) -> None:
    path = tuned.case.path
    assert path is not None
    changes = dict(tuned.changes)
    if tuned.platform not in (listed := cases.read(path).settings.platforms):
        changes["platforms"] = [*listed, tuned.platform]
    writing.write(path, changes)
    added = f", and added {tuned.platform} to its platforms" if "platforms" in changes else ""
    print(f"Wrote {path}{added}.")
    if tuned.case.settings.golden:
        command = shlex.join(["pytest", str(path.parent), "--regression-update"])
        print(f"The outputs change, so record the golden again: {command}")
