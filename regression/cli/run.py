"""`regression run`: one model on one device, from files to files, with no comparison."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from regression import frontends, samples
from regression.cli import flags
from regression.core import files
from regression.core.environment import chosen_device, chosen_host
from regression.core.errors import SettingsError
from regression.core.result import Result, Tensors
from regression.formats.layouts import TensorFormat
from regression.formats.layouts.files import suffix
from regression.frontends import FilePort, sources
from regression.model import Model, load
from regression.targets import boards
from regression.targets.boards.board import Board, FileRun
from regression.toolchains import foreign

_T = TypeVar("_T")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a model file, a file compiled by Vela, or a Kneron .nef")
    add("--device", metavar="URL", help=f"default: REGRESSION_DEVICE, or else {boards.DEFAULT}")
    add("--inputs", nargs="+", metavar="FILE", help=".npy or raw in the inputs' order, NAME=FILE, or an .npz")
    add("--output-dir", type=Path, default=".", metavar="DIR", help="for MODEL_ofm_I files (default: here)")
    add("--output-format", choices=("npy", "raw", "text"), default="npy", help="default: npy")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--floats", action="store_true", help="write real values, whatever the outputs' types")
    form("--codes", action="store_true", help="write the device's integers, whatever the outputs' types")
    add("--timeout", type=_seconds, metavar="SECONDS", help="for each sample, or `none`")
    add("--pmu", nargs="+", metavar="EVENT", help="Ethos-U events to count, by name or id")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="any key of [backends.hardware]")
    add("--platform", default="int8", help="how to quantise a float model (default: int8)")
    add("--compile-only", action="store_true", help="compile with Vela and print figures; needs no device")
    flags.add(parser, "--calibration", "--host")


def _seconds(text: str) -> float | str:
    return "none" if text.lower() == "none" else float(text)


def run(arguments: argparse.Namespace) -> int:
    url = chosen_device(arguments.device) or boards.DEFAULT
    host = chosen_host(arguments.host)
    table = _table(arguments)
    if arguments.compile_only:
        return _compile(arguments, table)
    if not arguments.inputs:
        raise SettingsError("Give the samples with --inputs.")
    # Before the run, so that a folder that cannot be made costs no time on the board.
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    result, outputs = _run_file(arguments, url, host, table)
    kind = {True: " (emulated)", False: "", None: " (not known to be real)"}[result.emulated]
    print(f"{arguments.model.name} ran on {result.details.get('device', url)}{kind}")
    for index, tensor in enumerate(outputs):
        _write(arguments, index, tensor, result)
    _print_figures(result.details, result.counters)
    return 0


def _table(arguments: argparse.Namespace) -> dict[str, Any]:
    table = flags.settings(line.removeprefix("backends.hardware.") for line in arguments.set)
    if arguments.timeout is not None:
        table["timeout"] = arguments.timeout
    if arguments.pmu:
        table["pmu"] = [event for word in arguments.pmu for event in word.split(",")]
    return table


def _schemes(able: Callable[[Board[Model]], object]) -> list[str]:
    return [f"{scheme}://" for scheme, board in boards.every_kind().items() if able(board)]


def _offer(url: str, wanted: Callable[[Board[Model]], _T | None], refusal: str) -> _T:
    """What the board at this URL offers. If it lacks that, the error names those that have it."""
    if found := wanted(boards.registered(boards.parse(url)[0].scheme)):
        return found
    raise SettingsError(f"{refusal} only on --device {' or '.join(_schemes(wanted))}, not {url}.")


def _compile(arguments: argparse.Namespace, table: dict[str, Any]) -> int:
    url = arguments.device or _schemes(lambda board: board.compile)[0]
    compile_for = _offer(url, lambda board: board.compile, "--compile-only works")
    compiled = compile_for(boards.parse(url)[0], load(arguments.model, backends={"hardware": table}))
    target = arguments.output_dir / compiled.name
    files.write_atomically(target, compiled.path.read_bytes())
    print(target)
    _print_figures(compiled.details, compiled.counters)
    return 0


def _run_file(
    arguments: argparse.Namespace, url: str, host: str | None, table: dict[str, Any]
) -> tuple[Result, list[TensorFormat]]:
    """A file that only its board can read, or else a model."""
    path, kind = arguments.model, arguments.model.suffix.lower()
    if _schemes(lambda board: kind in board.own_files):
        run_file = _offer(url, lambda board: board.own_files.get(kind), f"{path} runs")
        return run_file(FileRun(path, url, host, table, functools.partial(_samples_in, arguments.inputs)))
    described = frontends.describe(sources.unpacked(path))
    if described.compiled:
        _offer(url, lambda board: "vela" in board.formats, f"{path} was compiled by Vela, so it runs")
    inputs = _samples(arguments.inputs, described.inputs)
    calibration = _samples(arguments.calibration, described.inputs) if arguments.calibration else inputs
    model: Model = load(
        path,
        calibration=calibration,
        platform=arguments.platform,
        device=url,
        host=host,
        backends={"hardware": table},
    )
    return model.run("hardware", inputs), foreign.port_formats(model.description.outputs)


def _samples_in(words: list[str], formats: Sequence[TensorFormat]) -> Tensors:
    return _samples(words, [FilePort(one.name, one.shape, one.dtype, one.quantization) for one in formats])


def _samples(words: list[str], ports: Sequence[FilePort]) -> Tensors:
    names = [port.name for port in ports]
    named: dict[str, Any] = {}
    for word in words:
        if name := max((each for each in names if word.startswith(f"{each}=")), key=len, default=None):
            named.setdefault(name, []).append(word[len(name) + 1 :])
    if named and sum(map(len, named.values())) != len(words):
        raise SettingsError(f"Give each of {words} as NAME=FILE, or none. The inputs are {names}.")
    plain = all(Path(word).suffix != ".npz" and Path(word).is_file() for word in words)
    if not named and len(words) == len(names) > 1 and plain and {Path(w).stem for w in words} != set(names):
        named = dict(zip(names, words, strict=True))
    return samples.load(named or words, ports).inputs


def _write(arguments: argparse.Namespace, index: int, declared: TensorFormat, result: Result) -> None:
    """One sample has the tensor's own shape. Several are stacked on a leading axis."""
    name, scale = declared.name, result.quantization.get(declared.name)
    values = result.fixed[name] if name in result.fixed else result.floats[name]
    if scale and (arguments.floats or (declared.dtype.kind == "f" and not arguments.codes)):
        values = scale.dequantize(values).astype(declared.dtype if declared.dtype.kind == "f" else np.float32)
    values = values[0, ...] if len(values) == 1 else values
    path = arguments.output_dir / f"{arguments.model.stem}_ofm_{index}{suffix(arguments.output_format)}"
    stored = TensorFormat(name, values.shape, values.dtype)
    files.write_atomically(path, stored.encode(values, arguments.output_format))
    print(f"{path}: {name} {values.dtype} {list(values.shape)}")


def _print_figures(details: Mapping[str, str], counters: Mapping[str, float]) -> None:
    for name, text in details.items():
        if name != "device":
            print(f"{name}: {text}")
    for name, value in counters.items():
        print(f"{name}: {value:.12g}")
