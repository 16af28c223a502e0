"""`regression convert`: one tensor, between floats, codes and a chip's files."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from pathlib import Path

from regression.cli import flags
from regression.core.errors import DataError, SettingsError
from regression.core.result import Array
from regression.formats.axes import squeezed
from regression.formats.layouts import dram, files, ioinfo
from regression.formats.layouts.files import TensorFormat


def configure(parser: argparse.ArgumentParser) -> None:
    formats = f"{', '.join(files.FORMATS)}, or a layout such as 4W4C8B"
    parser.add_argument("source", type=Path, help="one sample, or a .npy file with samples on a leading axis")
    parser.add_argument("target", type=Path, help="several samples are written as STEM_0, STEM_1, ...")
    parser.add_argument("--from", dest="reads", metavar="FORMAT", help=f"{formats}; not needed for .npy")
    parser.add_argument("--to", dest="writes", metavar="FORMAT", required=True, help="as for --from")
    parser.add_argument("--chip", default="720", help=f"{', '.join(dram.CHIPS)} (default: 720)")
    parser.add_argument("--trailing", action="store_true", help="ignore bytes after the tensor")
    described = parser.add_argument_group("a tensor from an ioinfo.json")
    described.add_argument(
        "--ioinfo", type=Path, metavar="FILE", help="take shape, scales and layout from here"
    )
    described.add_argument(
        "--tensor", help="its name, input:N or output:N (default: the only input or output that can be meant)"
    )
    typed = parser.add_argument_group("a tensor described here")
    typed.add_argument("--shape", metavar="[NAME=]1,3,48,192", help="its shape (default: the .npy file's)")
    typed.add_argument("--radix", type=_integers, help="one, or one per channel; write --radix=-3,2")
    typed.add_argument("--scale", type=_reals, help="one, or one per channel (default: 1)")
    typed.add_argument("--ch-dim", type=int, default=1, help="the channel axis (default: 1)")
    typed.add_argument(
        "--bits", type=int, choices=(8, 16), help="the width (default: the layout's, or else 8)"
    )
    typed.add_argument("--strides", type=_integers, help="a KL730 descriptor's stride_npu")


def _integers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def _reals(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


def run(arguments: argparse.Namespace) -> int:
    source: Path = arguments.source
    if not arguments.reads and source.suffix != ".npy":
        raise SettingsError(f"Say how {source} is stored with --from: {', '.join(files.FORMATS)}.")
    reads, writes = files.format_name(arguments.reads or "npy"), files.format_name(arguments.writes)
    layouts = [each for each in (reads, writes) if each in dram.NAMES and not files.holds_floats(each)]
    data = source.read_bytes()
    try:
        array = files.load_npy(data) if reads.endswith("npy") else None
        if arguments.ioinfo:
            real = files.holds_floats(reads) if array is None else array.dtype.kind == "f"
            tensor = _from_ioinfo(arguments, to_chip=real or writes in ("dram", *layouts))
        else:
            tensor = _from_flags(arguments, array, layouts)
        if array is None:
            samples = [tensor.decode(data, reads, trailing=arguments.trailing)]
        else:
            samples = _samples(array, tensor)
        if files.holds_floats(writes) and tensor.dtype.kind != "f":
            samples = [tensor.dequantize(sample) for sample in samples]
        encoded = [tensor.encode(sample, writes) for sample in samples]
    except DataError as error:
        raise DataError(f"{source}: {error}") from None
    target: Path = arguments.target
    paths = [target]
    if len(encoded) > 1:
        paths = [target.with_stem(f"{target.stem}_{number}") for number in range(len(encoded))]
    if any(path.exists() and path.samefile(source) for path in paths):
        raise SettingsError(f"That would overwrite {source}. Name another target.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for path, content in zip(paths, encoded, strict=True):
        path.write_bytes(content)
        print(f"{path}: {tensor.name or 'tensor'} {list(tensor.shape)} as {writes}, {len(content)} bytes")
    return 0


def _from_ioinfo(arguments: argparse.Namespace, to_chip: bool) -> TensorFormat:
    given = [key for key in ("shape", "radix", "scale", "bits") if getattr(arguments, key) is not None]
    if given:
        raise SettingsError(f"--{given[0]} and --ioinfo both describe the tensor. Give one of them.")
    info = ioinfo.read_ioinfo(arguments.ioinfo, arguments.chip)
    candidates = info.inputs if to_chip else info.outputs
    if arguments.tensor is None and len(candidates) != 1:
        raise SettingsError(f"Choose one of {[each.name for each in candidates]} with --tensor.")
    tensor = candidates[0] if arguments.tensor is None else info.find(arguments.tensor)
    return replace(tensor, strides=tuple(arguments.strides)) if arguments.strides else tensor


def _from_flags(arguments: argparse.Namespace, array: Array | None, layouts: list[str]) -> TensorFormat:
    if arguments.shape is not None:
        name, shape = flags.shapes([arguments.shape], default_name=arguments.source.stem).popitem()
    elif array is not None:
        name, shape = arguments.source.stem, list(array.shape)
    else:
        raise SettingsError("Describe the tensor with --ioinfo, or with --shape.")
    if arguments.scale and arguments.radix is None:
        raise SettingsError("--scale needs --radix: a real value is code / (scale * 2**radix).")
    wide = array is not None and array.dtype == "int16" and not layouts
    fields = {
        "name": name,
        "shape": shape,
        "data_format": layouts[0] if layouts else None,
        "bitw": arguments.bits or (16 if wide else None),
        "ch_dim": arguments.ch_dim,
        "radix": arguments.radix or 0,
        "scale": arguments.scale or 1.0,
        "stride_npu": arguments.strides,
    }
    # Three axes mean (C, H, W) here, as they do for `pack`.
    tensor = replace(ioinfo.parse_node(fields, arguments.chip, "The options"), layout_shape=None)
    return tensor if arguments.radix else replace(tensor, quantization=None, factor=None)


def _samples(array: Array, tensor: TensorFormat) -> list[Array]:
    for shape in (array.shape, array.shape[1:]):
        if array.size and squeezed(shape) == squeezed(tensor.shape):
            return list(array.reshape(array.size // math.prod(tensor.shape), *tensor.shape))
    raise DataError(f"{tensor.name!r} has shape {list(tensor.shape)}; found {list(array.shape)}.")
