"""`ethosu://`: a `.tflite` file compiled by Vela and run on an Ethos-U under Linux."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from regression import frontends
from regression.core.errors import SettingsError
from regression.core.result import Array, Batch, Result, TensorSpec
from regression.core.validation import Before, PositiveInt
from regression.formats.layouts import TensorFormat
from regression.model import Model
from regression.model.contract import Board, Runner
from regression.targets.boards import remote
from regression.targets.boards.board import CompiledModel
from regression.targets.boards.device import Device, Sharing, settings_for
from regression.toolchains import foreign
from regression.toolchains.ethosu import driver as ethosu
from regression.toolchains.ethosu import events, vela
from regression.toolchains.ethosu.simulator.interpreter import placement


def _events(given: Any) -> Any:
    """A URL gives its list as text, joined with `+`. Event 0 is a counter left off."""
    words = re.split(r"[+\s]+", str(given)) if isinstance(given, str | int) else given
    if not isinstance(words, list):
        return words
    counted = (each for each in words if str(each).upper() not in ("0", "NO_EVENT"))
    return [int(each) if str(each).isdecimal() else each for each in counted]


class EthosuSettings(vela.VelaOptions):
    driver: Literal["arm", "nxp"] | None = None
    """Whose Python driver to use. By default it is the first that imports."""
    timeout: foreign.Seconds = 60
    """Seconds per sample, or `"none"`."""
    pmu: Annotated[list[str | PositiveInt], Before(_events)] = []
    """Events to count, by name or id: at most 4, or 8 on a U85."""


def settings_of(device: Device, model: Model) -> EthosuSettings:
    given = vela.stated_settings(model, settings_for(device, model.settings("hardware", expand=False)))
    return EthosuSettings.parse(given, f"[backends.hardware] for {device.url}")


def driver(
    device: Device, host: str | None, chosen: str | None = None
) -> contextlib.AbstractContextManager[remote.Connection]:
    return remote.connect(ethosu, device.url, host, name=device.target or "ethosu0", driver=chosen)


@contextlib.contextmanager
def _connected(device: Device, model: Model) -> Iterator[tuple[remote.Connection, dict[str, Any]]]:
    """The board, and what it says of itself."""
    with driver(device, model.host, settings_of(device, model).driver) as board:
        board.lock(Sharing.of(device, model.settings("hardware")).lease_timeout)
        yield board, board.call("connect")


def reset(device: Device, model: Model) -> None:
    """The kernel driver restarts the firmware when a cancel fails. What is left to do is to see it answer."""
    with _connected(device, model):
        pass


@contextlib.contextmanager
def _open(device: Device, model: Model) -> Iterator[Runner]:
    settings = settings_of(device, model)
    with _connected(device, model) as (board, identity):
        _check_board(board.label, identity, settings)
        compiled = _compiled(model, settings, identity["accelerator"])
        accelerator = placement(compiled.path).accelerator
        _require_same(board.label, identity, accelerator, f"{compiled.path.name} is compiled for")
        npu = identity["accelerator"] or accelerator
        counted, seconds = events.ids(settings.pmu, npu), foreign.seconds(settings.timeout)
        details = compiled.details | {"driver": identity["driver"]}
        if events.renumbered(settings.pmu, npu):
            details["pmu"] = events.U85_CAVEAT
        names = ["cycles_per_sample", *map(events.counter_name, settings.pmu)]
        counts: dict[str, list[int]] = defaultdict(list)
        inputs, outputs = _loaded(board, model, compiled.path)

        def infer(sample: list[Array]) -> list[Array]:
            buffers = [tensor.encode(values, "raw") for tensor, values in zip(inputs, sample, strict=True)]
            limit = seconds and seconds + remote.GRACE_SECONDS
            reply = board.call("infer", limit, inputs=buffers, seconds=seconds, events=counted)
            for name, count in zip(names, [reply["cycles"], *reply["counts"]], strict=False):
                if count is not None:
                    counts[name].append(count)
            return [
                tensor.decode(data, "raw") for tensor, data in zip(outputs, reply["outputs"], strict=True)
            ]

        run_samples = foreign.sample_runner(inputs, outputs, model.state, infer)

        def run(batch: Batch) -> Result:
            if batch.start == 0:
                counts.clear()
            result = run_samples(batch)
            result.backend, result.blame, result.details = "ethosu", "Vela or the device", dict(details)
            result.counters = compiled.counters | {name: statistics.fmean(counts[name]) for name in counts}
            return result

        yield run


def _loaded(board: remote.Connection, model: Model, path: Path) -> tuple[list[TensorFormat], ...]:
    """Put a compiled file on the board. Returns its inputs and outputs, under the model's names."""
    described = frontends.describe(path)
    inputs = foreign.pair(foreign.port_formats(described.inputs), model.inputs, "input")
    inputs = [tensor for tensor in inputs if all(tensor.shape)]
    outputs = foreign.pair(foreign.port_formats(described.outputs), model.outputs, "output")
    board.call("load", path=board.upload(path), inputs=_sizes(inputs), outputs=_sizes(outputs))
    return inputs, outputs


def _compiled(model: Model, settings: EthosuSettings, accelerator: str | None) -> vela.Compiled:
    if not (settings.accelerator or accelerator or settings.artifact or model.description.compiled):
        raise SettingsError(
            "The board does not say which NPU it has. Set `accelerator`, such as ethos-u65-256."
        )
    chosen = {"accelerator": settings.accelerator or accelerator}
    return vela.compiled_file(model, settings.changed(**chosen))


def _require_same(label: str, identity: dict[str, Any], stated: str | None, what: str) -> None:
    """`stated` is an accelerator, or just its family. A board of an unknown family still tells its MACs."""
    if stated is None:
        return
    family = "-".join(stated.split("-")[:2])
    actual = identity["accelerator"] or f"{family}-{identity['macs']}"
    if not f"{actual}-".startswith(f"{stated}-"):
        found = identity["accelerator"] or f"NPU of {identity['macs']} MACs"
        raise SettingsError(f"{label} is an {found}, but {what} {stated}. Compile for this board.")


def _check_board(label: str, identity: dict[str, Any], settings: EthosuSettings) -> None:
    _require_same(label, identity, settings.accelerator, "the platform or `accelerator` is")
    # No driver reports the board's memories. Arm's system configurations do name their NPU.
    if family := re.match(r"Ethos_(U\d+)_", settings.system_config or ""):
        _require_same(label, identity, f"ethos-{family[1].lower()}", f"{settings.system_config} is for an")
    if len(settings.pmu) > identity["counters"]:
        raise SettingsError(
            f"pmu names {len(settings.pmu)} events, but {label} counts at most {identity['counters']} "
            f"through {identity['driver']}. Ask for fewer."
        )


def _sizes(tensors: Sequence[TensorFormat]) -> list[int]:
    return [TensorSpec(each.name, each.shape, each.dtype).nbytes for each in tensors]


def _probe(device: Device, host: str | None) -> str:
    with driver(device, host, device.options.get("driver")) as board:
        if not board.call("lock"):
            return "in use by another run"
        identity = board.call("connect")
    return f"{identity['accelerator'] or 'an unknown NPU'} through {identity['driver']}"


def _compile(device: Device, model: Model) -> CompiledModel:
    compiled = vela.compile_model(model, settings_of(device, model))
    return CompiledModel(compiled.path, f"{model.path.stem}_vela.tflite", compiled.details, compiled.counters)


BOARD = Board(
    open=_open,
    reset=reset,
    probe=_probe,
    formats=("tflite", "vela"),
    settings=EthosuSettings,
    compile=_compile,
)
