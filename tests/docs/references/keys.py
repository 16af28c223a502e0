"""docs/keys.md, from the tables of settings and the docstrings under their fields."""

import inspect
import json
import typing

from regression.core import registry, validation
from regression.core.compare import Tolerance
from regression.core.compare.tolerance import MetricLimits
from regression.formats.mlf.limits import Limits
from regression.model.kernels import KernelSettings
from regression.model.options import ChipTable
from regression.samples.options import Images
from regression.targets.boards.device import Sharing
from regression.targets.boards.gdb import GdbSettings
from regression.targets.boards.own_board import OwnBoardSettings
from regression.targets.boards.serial import SerialSettings
from regression.targets.boards.settings import FirmwareSettings
from regression.toolchains.ethosu import board as ethosu
from regression.toolchains.ethosu import vela
from regression.toolchains.firmware.settings import RuntimeSettings
from regression.toolchains.kneron import dongle
from regression.toolchains.kneron.settings import KneronOptions, KneronStageSettings
from regression.toolchains.ssh.settings import SshSettings
from regression.toolchains.steps.settings import BuildStep
from regression.verdict.cases.settings import ExpectedFailure, Settings
from tests.docs.references import docstrings

_OPENING = f"""\
# Case keys

{docstrings.NOTICE}

```toml
model = "kws.onnx"
stages = ["float", "fixed", "csim"]

[backends.csim]
timeout = 10
```

These are the keys of [`case.toml`](cases.md), and of `[tool.regression]` in `pyproject.toml`. An unknown key
is an error."""


def _backend(name):
    return registry.load("backends", name, object).settings


def _sections():
    """Each heading, the sentence that says where its keys go, and their tables."""
    return [
        ("The case", "These go at the top of the file.", [Settings]),
        ("Tolerances", "These go under a [boundary](verdict.md) such as `[tolerance.fixed]`.", [Tolerance]),
        ("Limits on a measure", "These go under a name in a boundary's `metrics`.", [MetricLimits]),
        ("Images", "These go under [`[images]`](samples.md#images).", [Images]),
        ("Expected failures", "These go under [`[[xfail]]`](cases.md#expected-failures).", [ExpectedFailure]),
        ("Archive limits", "These go under [`[mlf]`](formats.md#check-an-archive).", [Limits]),
        ("Chips", "These go under [`[chips.NAME]`](platforms.md#describe-your-own-chip).", [ChipTable]),
        ("Kernels", "These go under [`[kernels.NAME]`](firmware.md#replace-one-kernel).", [KernelSettings]),
        ("The float stage", "These go under `[backends.float]`.", [_backend("runtime")]),
        ("The C simulator", "These go under `[backends.csim]`.", [_backend("csim")]),
        ("Boards", "These go under [`[backends.hardware]`](boards.md).", [FirmwareSettings, Sharing]),
        ("Your own board", "The tables for `gdb`, `serial` and `tcp` all take these.", [OwnBoardSettings]),
        ("Debug probes", "`[backends.hardware.gdb]` adds these.", [GdbSettings]),
        (
            "Serial boards",
            "`[backends.hardware.serial]` and `[backends.hardware.tcp]` add these.",
            [SerialSettings],
        ),
        ("Linux boards", "[`[backends.hardware.ssh]`](boards.md#linux-boards) takes these.", [SshSettings]),
        ("Firmware", 'With [`use = "firmware"`](firmware.md), a board also takes these.', [RuntimeSettings]),
        ("Commands", 'These go with [`use = "command"`](extending.md#a-command).', [_backend("command")]),
        ("Build steps", "These go under `[backends.STAGE.build]`.", [BuildStep]),
        ("Recordings", 'These go with [`use = "dump"`](extending.md#a-recording).', [_backend("dump")]),
        ("Adapters", "The stages of an adapter or a vendor's platform take these.", [_backend("adapter")]),
        (
            "Vela",
            "These are the `options` of an [Ethos-U platform](platforms.md#ethos-u). All but `artifact` "
            'also go with `use = "vela"`.',
            [vela.VelaOptions],
        ),
        (
            "Ethos-U boards",
            "`[backends.hardware.ethosu]` takes Vela's keys and these.",
            [ethosu.EthosuSettings],
        ),
        ("Kneron", "These are the `options` of [a Kneron platform](platforms.md#kneron).", [KneronOptions]),
        (
            "Kneron stages",
            'A stage with `use = "kneron"` takes those options and these.',
            [KneronStageSettings],
        ),
        ("Kneron dongles", "These go under `[backends.hardware.kneron]`.", [dongle.DongleSettings]),
    ]


def _choices(annotation):
    """The words that a key takes, if it takes nothing else."""
    if typing.get_origin(annotation) is typing.Annotated:
        return _choices(typing.get_args(annotation)[0])
    members = [member for member in typing.get_args(annotation) if member is not type(None)]
    if typing.get_origin(annotation) is typing.Literal:
        return members
    if typing.get_origin(annotation) is typing.Union and len(members) == 1:
        return _choices(members[0])
    return []


def _keys(table):
    """Its own keys first, since those that it inherits are the more general."""
    declared = [name for owner in table.__mro__ for name in inspect.get_annotations(owner)]
    return sorted(table.defaults, key=declared.index)


def _item(table, name):
    default = table.defaults[name]
    sentences = [docstrings.of_member(table, name)]
    if choices := _choices(table.annotations()[name]):
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if default is validation.REQUIRED:
        sentences.append("Required.")
    elif default not in (None, "", [], {}, ()):
        sentences.append(f"Default: `{json.dumps(default)}`.")
    return f"- `{name}`: {' '.join(sentences).strip()}".rstrip()


def text():
    parts, listed = [_OPENING], []
    for heading, sentence, tables in _sections():
        items = []
        for table in tables:
            # A table that extends one which is already listed shows only what it adds or changes.
            bases = [base for base in listed if issubclass(table, base)]
            inherited = {_item(base, name) for base in bases for name in base.defaults}
            items += [item for name in _keys(table) if (item := _item(table, name)) not in inherited]
            listed.append(table)
        parts += [f"## {heading}", sentence, "\n".join(dict.fromkeys(items))]
    return "\n\n".join(parts) + "\n"
