"""`regression firmware`: the agent's C files, for a firmware that is built elsewhere."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from regression.core.errors import SettingsError
from regression.targets import boards, cpus
from regression.targets.boards import agent
from regression.targets.boards.device import settings_for
from regression.toolchains.standard.hardware import microcontroller


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    export = actions.add_parser("export", help="write the agent, a board's files and CMake targets")
    export.add_argument("folder", type=Path, metavar="FOLDER", help="where to write them")
    export.add_argument(
        "--device",
        metavar="URL",
        default=boards.DEFAULT,
        help="the board, with its settings as options: 'serial://any?cpu=rv32imac' (default: %(default)s)",
    )
    export.add_argument(
        "--model", type=Path, metavar="FILE", help="put this file in flash (default: each case sends its own)"
    )
    export.add_argument("--force", action="store_true", help="replace files that differ")


def run(arguments: argparse.Namespace) -> int:
    device, folder = boards.parse(arguments.device)[0], arguments.folder
    chip = microcontroller(device, settings_for(device, {}), None)
    port, content = chip.porting_layer(), agent.files(chip, arguments.model)
    # A model or a port that an earlier export left would be built into the firmware.
    present = [name for name in {*content, agent.MODEL_SOURCE} if (folder / name).exists()]
    differing = sorted(name for name in present if (folder / name).read_bytes() != content.get(name))
    if differing and not arguments.force:
        raise SettingsError(
            f"{folder} already has other versions of {', '.join(differing)}. Choose another folder, "
            "or replace them with --force."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / agent.MODEL_SOURCE).unlink(missing_ok=True)
    for name, each in content.items():
        (folder / name).write_bytes(each)
    gcc, place = cpus.family_of(port.core).gcc, shlex.quote(str(folder))
    yours = "YOUR_SOURCES" if port.templates else "YOUR_PORT YOUR_SOURCES"
    print(f"Wrote {', '.join(sorted(content))} to {folder}, for {device.url}. Build them like this:\n")
    print(f"  {gcc.name} {agent.gcc_flags(port.core)} -O2 -nostartfiles -Wl,--gc-sections \\")
    print(f"    -I {place} -T {place}/link.ld {place}/*.c {yours} -lm -o app.elf\n")
    print("For C++ sources, add -fno-exceptions, and -lstdc++ if they use its library.")
    print('Then set use = "firmware" and elf = "app.elf" in [backends.hardware].')
    print("With CMake, see CMakeLists.txt there. For TFLite Micro, see regression_tflite_micro.h.")
    return 0
