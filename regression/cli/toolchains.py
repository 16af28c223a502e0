"""`regression toolchains`: list and install the vendors' toolchains."""

from __future__ import annotations

import argparse
import sys

from regression.core.environment import toolchains_root
from regression.core.errors import SettingsError, suggest
from regression.report.terminal import aligned
from regression.toolchains.adapter.sdk import in_words
from regression.toolchains.vendors import VENDORS, Vendor, environments


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", help="what each takes, and whether it is installed (the default)")
    install = actions.add_parser("install", help="make a pinned environment under REGRESSION_TOOLCHAINS")
    install.add_argument(
        "names",
        nargs="+",
        metavar="NAME",
        help=f"{', '.join(VENDORS)}; or NAME==VERSION, for another release beside the pinned one",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "install":
        for vendor in [_vendor(name) for name in arguments.names]:  # A wrong name costs no download.
            _install(vendor)
    else:
        _list()
    return 0


def _vendor(requirement: str) -> Vendor:
    name, equals, release = requirement.partition("==")
    if name not in VENDORS:
        raise SettingsError(f"Unknown toolchain {name!r}. {suggest(name, VENDORS)}")
    return VENDORS[name].at(release if equals else None)


def _install(vendor: Vendor) -> None:
    print(f"{vendor.name} {vendor.version}: about {vendor.size}; licence: {vendor.licence}", flush=True)
    made = environments.install(vendor, lambda step: print(f"{step}...", file=sys.stderr, flush=True))
    print(f"{vendor.name} is {'now' if made else 'already'} installed in {environments.folder(vendor)}")
    if vendor.release:
        print(f'To use it, write version = "{vendor.release}" in a [chips.NAME] table.')


def _list() -> None:
    rows = [("toolchain", "version", "state", "takes", "size", "licence")]
    for vendor in VENDORS.values():
        takes = " or ".join(map(in_words, vendor.takes))
        for release in (vendor, *environments.other_releases(vendor)):
            state = "installed" if environments.is_installed(release) else "not installed"
            rows.append((vendor.name, release.version, state, takes, vendor.size, vendor.licence))
    print(*aligned(rows), "\nPlatforms:", sep="\n")
    for each in VENDORS.values():
        print(f"  {', '.join(f'{each.name}-{target}' for target in each.targets) or each.name}")
    print(f"\nThey are in {toolchains_root()}. To add one: regression toolchains install NAME")
