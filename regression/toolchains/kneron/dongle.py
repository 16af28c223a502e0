"""`kneron://`: a NEF on a USB dongle. The host quantises and lays out the inputs."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from regression.core import files
from regression.core.errors import SettingsError
from regression.core.result import Array, Batch, Result
from regression.core.validation import Before, NonNegativeInt, Table, sized
from regression.formats.axes import rearranged
from regression.formats.layouts import TensorFormat, ioinfo
from regression.model import Model
from regression.model.contract import Board, Runner
from regression.model.options import DEFAULT_BACKENDS
from regression.targets import boards
from regression.targets.boards import remote
from regression.targets.boards.board import FileRun
from regression.targets.boards.device import Device, Sharing
from regression.targets.boards.sharing import BoardPool
from regression.toolchains import foreign
from regression.toolchains.kneron import driver as kneron

_Files = Annotated[list[str], Before(lambda given: [given] if isinstance(given, str) else given)]


class DongleSettings(Table):
    nef: str | None = None
    """The file to load, in place of the build's."""
    model_id: NonNegativeInt | None = None
    """Which model of a combined NEF to run. By default it is the toolchain's, or the only one."""
    firmware: Annotated[_Files, sized(0, 2)] = []
    """`[scpu, ncpu]` for a dongle that boots over USB, or one file for a 730."""
    output_order: list[str] | None = None
    """The model's output names in the NEF's order."""
    timeout: foreign.Seconds = 60
    """Seconds per sample, or `"none"`. After a timeout the dongle is rebooted."""


def driver(device: Device, host: str | None) -> contextlib.AbstractContextManager[remote.Connection]:
    if device.target and not device.target.isdecimal():
        raise SettingsError(f"{device.url} names no dongle. Write kneron:// or kneron://USB_PORT_ID.")
    return remote.connect(kneron, device.url, host, port=int(device.target) if device.target else None)


@contextlib.contextmanager
def _connected(
    device: Device, host: str | None, table: Mapping[str, Any], firmware: list[Path]
) -> Iterator[tuple[remote.Connection, str]]:
    with driver(device, host) as board:
        if not device.target:
            board.call("find")  # The lock goes by the port.
        board.lock(Sharing.of(device, table).lease_timeout)
        chip = board.call("find")
        board.call("connect", firmware=[board.upload(path) for path in firmware])
        yield board, chip


class Network:
    """One model of a NEF, loaded on a dongle."""

    def __init__(self, board: remote.Connection, chip: str, nef: Path, settings: DongleSettings) -> None:
        self._board, self._chip, self._seconds = board, chip, foreign.seconds(settings.timeout)
        described = board.call(
            "load", path=board.upload(nef), model_id=settings.model_id, seconds=self._seconds
        )
        info = ioinfo.parse_ioinfo(described, chip, nef.name)
        self._nodes = described
        # The 520 keeps no names.
        self.inputs = [replace(each, name=each.name or f"input_{i}") for i, each in enumerate(info.inputs)]
        self.outputs = [replace(each, name=each.name or f"output_{i}") for i, each in enumerate(info.outputs)]

    def runner(self, state: Mapping[str, str]) -> Runner:
        run_samples = foreign.sample_runner(self.inputs, self.outputs, state, self._infer)

        def run(batch: Batch) -> Result:
            result = run_samples(batch)
            result.backend, result.blame = "kneron", "Kneron's compiler or the device"
            result.details = {"chip": f"KL{self._chip}"}
            return result

        return run

    def _infer(self, sample: list[Array]) -> list[Array]:
        limit = self._seconds and self._seconds + remote.GRACE_SECONDS
        buffers = list(map(_encode, self.inputs, self._nodes["input"], sample))
        reply = self._board.call("infer", limit, inputs=buffers)
        return list(map(_decode, self.outputs, self._nodes["output"], reply))


def _stated_axes(node: Mapping[str, Any]) -> list[int] | None:
    """The descriptor's permutation, where it moves anything. Without one, sizes tell the axes apart."""
    axes: list[int] = node.get("axes", [])
    return axes if axes != sorted(axes) else None


def _encode(tensor: TensorFormat, node: Mapping[str, Any], sample: Array) -> bytes:
    codes = tensor.quantize(sample.reshape(tensor.shape))
    if tensor.dtype.kind == "f":
        # Kneron's own helper scales and rounds a RAW_FLOAT input as it does any other.
        scaled = ioinfo.parse_node({**node, "data_format": "RAW_16B"}, tensor.chip, tensor.name)
        assert scaled.factor is not None
        codes = np.rint(codes.reshape(scaled.shape).astype(np.float64) * scaled.factor).astype(np.float32)
    if axes := _stated_axes(node):
        codes = codes.reshape(np.take(node["shape"], np.argsort(axes))).transpose(axes)
        tensor = replace(tensor, shape=codes.shape, quantization=None, factor=None)
    return tensor.encode(codes, "dram")


def _decode(tensor: TensorFormat, node: Mapping[str, Any], data: bytes) -> Array:
    """`kp` gives an output in the order of the hardware's axes."""
    sent = TensorFormat(tensor.name, tensor.layout_shape or tensor.shape, np.dtype(np.int32))
    codes = sent.decode(data, "sequential")
    if axes := _stated_axes(node):
        return tensor.quantize(codes.reshape(node["shape"]).transpose(np.argsort(axes)).reshape(tensor.shape))
    return tensor.quantize(rearranged(codes, tensor.shape))


@contextlib.contextmanager
def _loaded(
    device: Device, host: str | None, nef: Path, table: Mapping[str, Any], base: Path
) -> Iterator[Network]:
    """`table` is `[backends.hardware]`, whose paths count from `base`."""
    settings = device.settings(DongleSettings, table)
    firmware = [files.resolve(each, base) for each in settings.firmware]
    with _connected(device, host, table, firmware) as (board, chip):
        yield Network(board, chip, nef, settings)


def _reboot(device: Device, host: str | None) -> None:
    with _connected(device, host, {}, []) as (board, _):
        board.call("reboot")


@contextlib.contextmanager
def _open(device: Device, model: Model) -> Iterator[Runner]:
    table = model.settings("hardware", expand=False)
    settings = device.settings(DongleSettings, table)
    # A NEF of the user's, with only our own stages before it, has nothing to do with the build.
    follows_build = not settings.nef or any(
        model.backend(stage) != DEFAULT_BACKENDS[stage] for stage in ("fixed", "csim")
    )
    index_file = model.build.artifacts.get("nef index") if follows_build else None
    index = json.loads(index_file.read_bytes()) if index_file else {}
    if settings.model_id is None:
        table["model_id"] = index.get("model_id")
    nef = model.resolve(settings.nef) if settings.nef else _built_nef(model)
    order = settings.output_order or (None if settings.nef else index.get("output_order"))
    with _loaded(device, model.host, nef, table, model.base) as network:
        network.inputs = foreign.pair(network.inputs, model.inputs, "input")
        network.outputs = foreign.pair(network.outputs, model.outputs, "output", order)
        run_on_dongle = network.runner(model.state)

        def run(batch: Batch) -> Result:
            result = run_on_dongle(batch)
            if follows_build:
                _adopt_build_scales(result, network, model)
            return result

        yield run


def _built_nef(model: Model) -> Path:
    nef = next((path for path in model.build.artifacts.values() if path.suffix == ".nef"), None)
    if nef is None:
        raise SettingsError(
            "A Kneron dongle runs a NEF. Set `nef` under [backends.hardware.kneron], or choose a platform "
            "such as kneron-720."
        )
    return nef


def _adopt_build_scales(result: Result, network: Network, model: Model) -> None:
    """A descriptor may spell the build's step with more digits, or a 16-bit one with another radix."""
    for tensor in network.outputs:
        ours = model.build.quantization.get(tensor.name)
        if ours and tensor.name in result.fixed and ours != tensor.quantization:
            codes = ours.codes_of(tensor.dequantize(result.fixed[tensor.name]))
            if codes is not None:
                result.fixed[tensor.name], result.quantization[tensor.name] = codes, ours


def _probe(device: Device, host: str | None) -> str:
    with driver(device, host) as board:
        found = board.call("scan")
        if device.target or not found:
            return f"KL{board.call('find', patient=False)}"
    return ", ".join(f"KL{chip} at kneron://{port}" for port, chip in found.items())


def _run_nef(nef: FileRun) -> tuple[Result, list[TensorFormat]]:
    """A NEF says what it takes only once it is on a dongle."""
    outputs: list[TensorFormat] = []

    @contextlib.contextmanager
    def open_board(device: Device) -> Iterator[Runner]:
        with _loaded(device, nef.host, nef.path, nef.settings, Path()) as network:
            outputs[:] = network.outputs
            yield lambda _: network.runner({})(Batch(nef.samples(network.inputs)))

    reset = functools.partial(_reboot, host=nef.host)
    with BoardPool(boards.parse(nef.url), nef.host, nef.settings, open_board, reset) as pool:
        return pool.run(Batch({})), outputs


BOARD = Board(
    open=_open,
    reset=lambda device, model: _reboot(device, model.host),
    probe=_probe,
    formats=("onnx",),
    settings=DongleSettings,
    own_files={".nef": _run_nef},
)
