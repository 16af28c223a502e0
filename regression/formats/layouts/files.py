"""One sample of a tensor as a file."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from regression.core.errors import DataError, SettingsError, suggest
from regression.core.files import file_stem
from regression.core.result import Array, Quantization, Result
from regression.formats import numbers
from regression.formats.axes import matching_axis, rearranged, squeezed
from regression.formats.layouts import dram

FORMATS = ("npy", "text", "sequential", "dram", "float-npy", "float-text", "float-sequential")
_SPELLINGS = {"raw": "sequential", "float-raw": "float-sequential"}
_FLOAT32 = np.dtype(np.float32)


def format_name(name: str) -> str:
    """One of `FORMATS`, or a layout's name, which stands for `dram` in that layout."""
    if (spelt := _SPELLINGS.get(name, name)) in FORMATS:
        return spelt
    try:
        return dram.layout_name(name)
    except SettingsError:
        raise SettingsError(f"Unknown format {name!r}. {suggest(name, FORMATS + dram.NAMES)}") from None


def holds_floats(form: str) -> bool:
    return form.startswith("float-") or form == "RAW_FLOAT"


def suffix(form: str) -> str:
    return {"npy": ".npy", "text": ".txt"}.get(form.removeprefix("float-"), ".bin")


@dataclass(frozen=True, eq=False)
class TensorFormat:
    """How a toolchain stores one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    factor: Array | None = None
    """`scale * 2**radix`, shaped to broadcast, which makes rounding follow Kneron's to the last bit."""
    layout: str | None = None
    layout_shape: tuple[int, ...] | None = None
    """The hardware's shape, which the layout follows where it differs from the model's `shape`."""
    strides: tuple[int, ...] | None = None
    chip: str = "720"

    def quantize(self, values: Array) -> Array:
        """Codes for one sample or several stacked. Integers are codes already."""
        if values.dtype.kind != "f":
            return self._narrowed(values)
        if self.dtype.kind == "f":
            return values.astype(self.dtype, copy=False)
        quantization = self._parameters()
        if self.factor is None or np.isnan(values).any():
            return quantization.quantize(values.reshape(-1, *self.shape)).reshape(values.shape)
        limits = np.iinfo(self.dtype)
        codes: Array = np.clip(np.rint(values.astype(np.float64) * self.factor), limits.min, limits.max)
        return codes.astype(self.dtype)

    def dequantize(self, values: Array) -> Array:
        """float32 values of one sample or several stacked. Floats are values already."""
        if values.dtype.kind == "f":
            return values.astype(np.float32, copy=False)
        if self.factor is None:
            return self._parameters().dequantize(values.reshape(-1, *self.shape)).reshape(values.shape)
        # A float32 division gives the device library's floats exactly; a reciprocal does not.
        return np.asarray(values.astype(np.float32) / self.factor.astype(np.float32))

    def encode(self, sample: Array, form: str) -> bytes:
        """The file for one sample, which is quantised or dequantised as the format asks."""
        form = format_name(form)
        if sample.size != math.prod(self.shape):
            raise DataError(f"{self.name!r} has shape {list(self.shape)}; found {list(sample.shape)}.")
        sample = sample.reshape(self.shape)
        if not holds_floats(form):
            sample = self.quantize(sample)
        elif self.quantization or self.dtype.kind == "f":
            sample = self.dequantize(sample)
        else:
            sample = sample.astype(np.float32)
        match form.removeprefix("float-"):
            case "npy":
                file = io.BytesIO()
                np.save(file, sample, allow_pickle=False)
                return file.getvalue()
            case "text":
                return _text(sample)
            case "sequential":
                return sample.astype(sample.dtype.newbyteorder("<")).tobytes()
        laid_out = rearranged(sample, self.layout_shape or self.shape)
        return dram.pack(laid_out, self._layout(form), self.chip, strides=self.strides)

    def decode(self, data: bytes, form: str, *, trailing: bool = False) -> Array:
        """One sample in the model's shape: float32 for a `float-` format, else of this tensor's type."""
        form = format_name(form)
        dtype = _FLOAT32 if holds_floats(form) else self.dtype
        match form.removeprefix("float-"):
            case "npy":
                values = self._same_axes(load_npy(data))
                if (values.dtype.kind == "f") != (dtype.kind == "f"):
                    raise DataError(
                        f"{self.name!r} should be {dtype}, but the file holds {values.dtype}. "
                        "The format npy is for codes, and float-npy for real values."
                    )
            case "text":
                values = _numbers(data, dtype)
            case "sequential":
                size = math.prod(self.shape) * dtype.itemsize
                if len(data) < size or (len(data) > size and not trailing):
                    raise DataError(
                        f"{len(data)} bytes are too {'few' if len(data) < size else 'many'}: "
                        f"{self.name!r}, {dtype} {list(self.shape)}, takes {size}."
                    )
                values = np.frombuffer(data[:size], dtype.newbyteorder("<"))
            case _:
                shape = self.layout_shape or self.shape
                values = dram.unpack(
                    data, self._layout(form), shape, self.chip, strides=self.strides, trailing=trailing
                )
                values = rearranged(values, self.shape)
        if values.size != math.prod(self.shape):
            raise DataError(
                f"{values.size} values are too {'few' if values.size < math.prod(self.shape) else 'many'}: "
                f"{self.name!r} has shape {list(self.shape)}."
            )
        values = values.reshape(self.shape)
        return values.astype(dtype) if dtype.kind == "f" else self._narrowed(values)

    def renamed(self, name: str, shape: tuple[int, ...]) -> TensorFormat:
        """The same storage under a model's name and shape, which may differ in axes of size 1."""
        if squeezed(shape) != squeezed(self.shape):
            raise DataError(
                f"The toolchain's {self.name!r} has shape {list(self.shape)}, but the model's {name!r} has "
                f"{list(shape)}. Check that both come from the same model, in the same order."
            )
        quantization, factor = self.quantization, self.factor
        if quantization and quantization.axis is not None:
            axis = matching_axis(self.shape, quantization.axis, shape)
            quantization = Quantization(quantization.scale, quantization.zero_point, axis, quantization.dtype)
            factor = None if factor is None else factor.reshape(quantization.aligned(shape)[0].shape)
        layout_shape = self.layout_shape or self.shape
        return replace(
            self, name=name, shape=shape, quantization=quantization, factor=factor, layout_shape=layout_shape
        )

    def _parameters(self) -> Quantization:
        if self.quantization is None:
            raise DataError(f"{self.name!r} has no scale, so floats cannot stand for its codes. Give it one.")
        return self.quantization

    def _layout(self, form: str) -> str:
        layout = self.layout if form == "dram" else form
        if layout is None:
            raise SettingsError(
                f"{self.name!r} has no DRAM layout. Take one from an ioinfo.json, or name it as the format."
            )
        if self.dtype.itemsize == 1 and dram.element_type(layout) == np.int16:
            raise SettingsError(
                f"{self.name!r} has 8-bit codes, and {layout} would drop their last bit. Use an 8-bit layout."
            )
        return layout

    def _narrowed(self, values: Array) -> Array:
        narrow = values.astype(self.dtype, copy=False)
        if values.dtype != self.dtype and not np.array_equal(narrow, values):
            raise DataError(
                f"{self.name!r} is {self.dtype}, but the values run from {values.min()} to {values.max()}."
            )
        return narrow

    def _same_axes(self, values: Array) -> Array:
        is_flat = values.size == max(values.shape, default=1)
        if not is_flat and squeezed(values.shape) != squeezed(self.shape):
            raise DataError(f"{self.name!r} has shape {list(self.shape)}; found {list(values.shape)}.")
        return values


def load_npy(data: bytes) -> Array:
    try:
        values: Array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError, SyntaxError, TokenError, TypeError) as error:
        raise DataError(f"This is not a whole .npy file of numbers: {error}") from None
    if values.dtype.kind not in "biuf":
        raise DataError(f"This .npy file holds {values.dtype}, not numbers.")
    return values


def _text(sample: Array) -> bytes:
    """One number a line. Nine digits bring any float32 back exactly, and 17 any float64."""
    if sample.dtype.kind != "f":
        line = "%d\n"
    elif sample.itemsize < 8:
        line = "%.9g\n"
    else:
        line = "%.17g\n"
    # One formatting of all the lines is several times faster than one for each.
    return (line * sample.size % tuple(sample.ravel().tolist())).encode()


def _numbers(data: bytes, dtype: np.dtype[Any]) -> Array:
    try:
        return numbers.parse(numbers.words(data), integers=dtype.kind != "f")
    except ValueError as error:
        advice = "" if dtype.kind == "f" else " The format float-text is for real values."
        raise DataError(f"Expected one {dtype} number a line: {error!s:.100}.{advice}") from None


def save_result(
    result: Result, folder: str | PathLike[str], form: str, formats: Iterable[TensorFormat] = ()
) -> list[Path]:
    """Write `<folder>/<sample>/<tensor>.<suffix>` for each sample and tensor, and return those paths.

    `formats`, such as the outputs of an `ioinfo.json`, gives the layouts that `dram` needs.
    """
    form = format_name(form)
    known = {each.name: each for each in formats}
    files: dict[Path, bytes] = {}
    for name, samples in (result.floats | result.fixed).items():
        stored = known.get(name) or TensorFormat(
            name, samples.shape[1:], samples.dtype, result.quantization.get(name)
        )
        for index, sample in enumerate(samples):
            path = Path(folder, f"{index:06}", file_stem(name) + suffix(form))
            if path in files:
                raise DataError(f"Two tensors would both be written to {path}. Rename one in the Result.")
            files[path] = stored.encode(sample, form)
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return list(files)
