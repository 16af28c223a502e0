"""`preprocess`: a Python function or another model that turns a recording into inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regression import frontends
from regression.core import cache
from regression.core.errors import DataError, RegressionError, SettingsError
from regression.core.result import Array
from regression.frontends.description import shape_text
from regression.samples import files, functions
from regression.samples.arrays import in_memory, open_numpy, read_array, read_tensor_proto
from regression.samples.conform import Target, conform, has_batch_axis
from regression.samples.flat import as_pcm, check_columns, untyped
from regression.samples.images import upright
from regression.samples.options import FrontEnd, Options
from regression.samples.recordings import Recording
from regression.samples.spool import Spool


class Preprocess(NamedTuple):
    """`apply` gives one array, or arrays by input name. `digest` goes into the golden."""

    apply: Callable[[Path, Recording | None, Options, Mapping[str, Target]], Any]
    digest: str
    takes_rate: bool = False
    is_model: bool = False


def find(given: str | FrontEnd | Callable[..., Any], resolve: Callable[[str], Path]) -> Preprocess:
    if isinstance(given, FrontEnd) or (isinstance(given, str) and not functions.is_named(given)):
        front = given if isinstance(given, FrontEnd) else FrontEnd(model=given)
        if not (path := resolve(front.model)).is_file():
            raise SettingsError(
                f'`preprocess`: {path} does not exist. Name a model file, or "FILE.py:FUNCTION".'
            )
        return Preprocess(
            functools.partial(_through_model, path, front.step), cache.digest(path, front.step), is_model=True
        )
    function = functions.load("preprocess", given, resolve)
    return Preprocess(
        functools.partial(_call, function), function.digest, "sample_rate" in function.parameters
    )


def _content(path: Path, found: Recording | None, options: Options, only: str | None = None) -> Any:
    """The file's values as they are stored, or of an .npz `only` one array. One column is one axis."""
    suffix = path.suffix.lower()
    if found:
        return found.values[:, 0] if found.values.shape[1] == 1 else found.values
    if suffix in files.IMAGES:
        image = upright(path)
        if image.mode in ("P", "CMYK"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return np.array(image)
    if suffix in files.RAW:
        data, dtype = files.read_bytes(path), np.dtype(options.raw_dtype or "uint8")
        if len(data) % dtype.itemsize:
            raise DataError(
                f"{path} has {len(data)} bytes, which are no whole {dtype.name} values. Check `raw_dtype`."
            )
        return np.frombuffer(data, dtype).copy()
    if suffix == ".pb":
        return read_tensor_proto(path)[1]
    if only is None and suffix == ".npz" and isinstance(arrays := open_numpy(path, Spool()), dict):
        return {name: in_memory(path, stored) for name, stored in arrays.items()}
    return read_array(path, only or "")


def _call(
    function: functions.UserFunction,
    path: Path,
    found: Recording | None,
    options: Options,
    targets: Mapping[str, Target],
) -> Any:
    content = _content(path, found, options)
    extras = {
        "path": path,
        "sample_rate": found and found.rate,
        "columns": list(found.columns) if found else [],
    }
    try:
        made = function(content, **{name: extras[name] for name in function.parameters if name in extras})
    except (Exception, SystemExit) as error:
        raise DataError(f"`preprocess` failed on {path}: {error!r}.") from error
    if made is None:
        raise DataError(
            f"`preprocess` returned nothing for {path}. Return an array, or a dict of them by input."
        )
    return made


def _windows(path: Path, found: Recording | None, options: Options, port: Target, step: int | None) -> Array:
    """As many as fit. What is left at the end is too short for another, and is dropped."""
    values = _content(path, found, options, port.name)
    shape = (1, *port.shape[1:]) if has_batch_axis(port.shape) else port.shape
    row = math.prod(values.shape[1:])
    size = values.size if None in shape else math.prod(size or 1 for size in shape)
    if (
        not values.ndim
        or not size
        or size % row
        or len(values) < size // row
        or (found and found.rate and row not in (1, *shape))
    ):
        raise DataError(
            f"{path} has shape {list(values.shape)}, which gives no whole window for the front end's {port}."
        )
    view = np.lib.stride_tricks.sliding_window_view(values, size // row, axis=0)[:: step or size // row]
    files.require_fits(f"The windows of {path}", view.size * view.itemsize, len(view))
    windows = np.moveaxis(view, -1, 1)
    shaped = windows.reshape(len(view), *(-1 if each is None else each for each in shape))
    # An input with its channels first, as a Conv1d has, takes each window turned.
    if not _fills(windows.shape[1:], shaped.shape[1:]) and _fills(view.shape[1:], shaped.shape[1:]):
        shaped = view.reshape(shaped.shape)
    elif found:
        check_columns(path, found, shaped.shape[1:], port)
    elif not _fills(windows.shape[1:], shaped.shape[1:]):
        raise DataError(
            f"{path} has shape {shape_text(values.shape)}, whose rows do not fit the front end's {port}."
        )
    if found and found.rate:
        return as_pcm(shaped, port)
    return untyped(shaped, port, str(path)) if path.suffix.lower() in files.TEXT else shaped


def _fills(pieces: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether a reshape keeps the last axes together: it only joins or splits the leading ones."""
    given, wanted = ([size for size in shape if size != 1] for shape in (pieces, whole))
    return len(given) < 2 or len(wanted) < 2 or all(map(operator.eq, given[:0:-1], wanted[:0:-1]))


def _through_model(
    front: Path,
    step: int | None,
    path: Path,
    found: Recording | None,
    options: Options,
    targets: Mapping[str, Target],
) -> Any:
    declared = frontends.describe(front)
    if len(declared.inputs) != 1:
        raise SettingsError(
            f"`preprocess`: {front} has {len(declared.inputs)} inputs. A front end takes one."
        )
    (port,) = declared.inputs
    codes = port.quantization.dtype if port.quantization else None
    taken = Target(port.name, port.shape, port.dtype, codes)
    try:
        outputs = _outputs(
            front, port, conform(_windows(path, found, options, taken, step), taken, "A window")
        )
    except RegressionError as error:
        raise type(error)(f"`preprocess` failed on {path}: {error}") from None
    names = [output.name for output in declared.outputs]
    if len(names) != len(targets) and not targets.keys() <= set(names):
        raise SettingsError(
            f"`preprocess`: {front} gives {list(names)}, and the model takes {list(targets)}."
        )
    sources = targets if targets.keys() <= set(names) else names
    return {
        target.name: _gathered(outputs[name], target, f"`preprocess` on {path}")
        for name, target in zip(sources, targets.values(), strict=True)
    }


def _outputs(front: Path, port: frontends.FilePort, windows: Array) -> dict[str, Array]:
    """Real values. The model's variables last for one recording, as a microphone's noise estimate would."""
    if port.quantization and windows.dtype.kind == "f":
        windows = port.quantization.quantize(windows)
    runtime = frontends.open_runtime(front, {port.name: windows.shape[1:]})
    results = [runtime.run({port.name: window}) for window in windows.astype(port.dtype)]
    outputs = {name: np.stack([result[name] for result in results]) for name in results[0]}
    scales = runtime.quantization
    return {
        name: scales[name].dequantize(values) if name in scales else values
        for name, values in outputs.items()
    }


def _gathered(values: Array, target: Target, where: str) -> Array:
    """The outputs of successive windows fill the model's input, as rows fill a spectrogram."""
    shape = [1 if size is None and axis == 0 else size for axis, size in enumerate(target.stored_shape)]
    size = math.prod(size or 1 for size in shape)
    if None in shape and values.size % size == 0:
        shape, size = [each or values.size // size for each in shape], values.size
    if values.size < size or (size % values[0].size and values[0].size % size):
        raise DataError(
            f"{where} gives {len(values)} windows of {values[0].size} values, and {target} takes {size}. "
            "Check `step`, and the length of the recording."
        )
    whole = [each or 1 for each in shape]
    # A count of 2 stands for any number of windows, so that a window's own axes are never the leading ones.
    pieces = values.shape[1:] if values[0].size >= size else (2, *values.shape[1:])
    ends = [math.prod(whole[start:]) for start in range(len(whole))]
    if not (_fills(pieces, whole) or (np.squeeze(values[0]).ndim < 2 and values[0].size in ends)):
        advice = "Leave out `channels_last`" if target.channels_last else "Declare `channels_last = true`"
        raise DataError(
            f"{where} gives windows of {shape_text(values.shape[1:])}, which are not the last axes of "
            f"{target}. {advice} if only their order differs."
        )
    return values.ravel()[: values.size // size * size].reshape(-1, *whole)
