"""`regression doctor`: what can be used from this machine, and how to get the rest."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regression.cli import flags
from regression.core import versions
from regression.core.environment import chosen_device, chosen_host
from regression.core.errors import RegressionError
from regression.targets import boards, cpus
from regression.targets.boards import Device
from regression.targets.native import compilers
from regression.toolchains.ethosu import vela
from regression.toolchains.vendors import VENDORS, environments

_PACKAGES = {
    "apache-tvm": "pip install pytest-npu-regression",
    "onnxruntime": "pip install onnxruntime",
    "ai-edge-litert": 'pip install "pytest-npu-regression[tflite]"',
    "ethos-u-vela": vela.INSTALL,
}
_COMPILERS = {
    "zig": "pip install ziglang",
    "gcc": "apt install gcc",
    "clang": "apt install clang",
    **{family.gcc.name: f"apt install {family.gcc.debian_packages}" for family in cpus.FAMILIES},
}
_DEFAULT_STAGES_NEED = ("apache-tvm", "onnxruntime", "zig", boards.DEFAULT)


class _Check(NamedTuple):
    """A board has no `remedy` of its own: its error says what to do."""

    name: str
    usable: bool
    detail: str
    remedy: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="URL", help="a board that must work (default: REGRESSION_DEVICE)")
    flags.add(parser, "--host")


def run(arguments: argparse.Namespace) -> int:
    """Exits 1 when the default stages, or a device that was asked for, cannot run."""
    url = chosen_device(arguments.device)
    asked = boards.parse(url) if url else ()
    found = [*_tools(), *_boards(asked, chosen_host(arguments.host))]
    width = max(len(check.name) for check in found)
    for check in found:
        print(f"{'ok' if check.usable else 'no':3}{check.name:{width}}  {check.detail}")
        if check.remedy:
            print(f"{'':{width + 5}}-> {check.remedy}")
    needed = {*_DEFAULT_STAGES_NEED, *(device.url for device in asked)}
    if missing := [check.name for check in found if check.name in needed and not check.usable]:
        print(f"\nNeeded and not usable: {', '.join(missing)}")
    return 1 if missing else 0


def _tools() -> Iterator[_Check]:
    for name, remedy in _PACKAGES.items():
        yield _installed(name, versions.of(name), remedy)
    for name, vendor in VENDORS.items():
        yield _installed(name, environments.installed_version(vendor), vendor.install_command)
    for name, remedy in _COMPILERS.items():
        try:
            yield _Check(name, True, compilers.find(name).version)
        except RegressionError as error:
            yield _Check(name, False, "not installed" if error.absent else str(error), remedy)
    yield _installed("ssh", shutil.which("ssh"), "apt install openssh-client")


def _installed(name: str, detail: str | None, remedy: str) -> _Check:
    return _Check(name, True, detail) if detail else _Check(name, False, "not installed", remedy)


def _boards(asked: Sequence[Device], host: str | None) -> Iterator[_Check]:
    """The boards that were `asked` for, and of every other kind, what there is."""
    for scheme, board in boards.every_kind().items():
        if board.probe is None:
            continue
        usual = [Device(f"{scheme}://{target}", scheme, target) for target in board.targets or ("",)]
        for device in [device for device in asked if device.scheme == scheme] or usual:
            try:
                yield _Check(device.url, True, board.probe(device, host))
            except (RegressionError, OSError) as error:
                yield _Check(device.url, False, str(error))
