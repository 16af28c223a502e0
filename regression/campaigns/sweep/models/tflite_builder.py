"""Writing a quantised TFLite file, with scales that keep its outputs from being all zero or all clipped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regression.campaigns.sweep.models.recipe import (
    MOST_ELEMENTS,
    MOST_WEIGHTS,
    Decision,
    Draw,
    Shape,
    noise,
    require,
)
from regression.core.result import Array
from regression.frontends.tflite import writing

_MOST_BIAS = 1 << 29  # which leaves a 32-bit sum room for the products
_ZERO_POINTS = (0, -128, -128, -1, 1, 5, -17, 23, -60, 50, 127)
_RANGES = {"fitted": 1.0, "narrow": 0.35, "wide": 3.0}


class TfliteValue(NamedTuple):
    index_in_file: int
    shape: Shape
    scale: float
    zero_point: int
    dtype: str

    @property
    def name(self) -> str:
        return f"t{self.index_in_file}"

    @property
    def span(self) -> float:
        """The width of its real range."""
        return self.scale * (1 << np.iinfo(self.dtype).bits)

    @property
    def spread(self) -> float:
        """The root mean square of its real values, if the codes are spread evenly."""
        return math.hypot(self.span / math.sqrt(12), self.zero_point * self.scale)


class TfliteBuilder:
    """`draw` is that of the step being added."""

    suffix, channels_last, sample_count = ".tflite", True, 4
    draw: Draw

    def __init__(self, dtype: str) -> None:
        self.dtype, self.sum_type = dtype, "int32" if dtype == "int8" else "int64"
        self._model = writing.new_model()
        self._graph = writing.add_subgraph(self._model, name="main")
        self._inputs: list[TfliteValue] = []

    def first_input(self, ranks: Sequence[int]) -> TfliteValue:
        shape = self.draw.input_shape(ranks, self.channels_last)
        span = self.draw.values("range", 16.0, 16.0, 8.0, 1.0, 13.7, 13.7, 21.3, 6.1, 2.3, 47.0)
        return self._input(self.tensor(shape, span / self._codes, self._zero_point("zero point")))

    def is_activation(self, x: TfliteValue) -> bool:
        return x.dtype == self.dtype

    def choices_for(self, x: TfliteValue) -> dict[str, Decision]:
        """Those of `first_input`, less the shape, that give this tensor's parameters."""
        return {"range": Decision(x.span), "zero point": Decision(x.zero_point)}

    @property
    def _codes(self) -> int:
        return 1 << np.iinfo(self.dtype).bits

    def _input(self, x: TfliteValue) -> TfliteValue:
        self._inputs.append(x)
        self._graph.inputs.append(x.index_in_file)
        return x

    def _zero_point(self, name: str) -> int:
        return self.draw.values(name, *_ZERO_POINTS) if self.dtype == "int8" else 0

    def tensor(
        self,
        shape: Sequence[int],
        scale: Any = None,
        zero_point: int = 0,
        dtype: str | None = None,
        data: Any = None,
        axis: int = 0,
        variable: bool = False,
    ) -> TfliteValue:
        sizes, dtype, index = tuple(map(int, shape)), dtype or self.dtype, len(self._graph.tensors)
        require(
            min(sizes, default=1) > 0
            and math.prod(sizes) <= (MOST_ELEMENTS if data is None else MOST_WEIGHTS)
        )
        stored = writing.new_tensor(self._model, sizes, dtype, data, name=f"t{index}", isVariable=variable)
        scales = np.atleast_1d(np.asarray(1 if scale is None else scale, np.float32)).tolist()
        if scale is not None:
            stored.quantization = writing.quantization(scales, zero_point, axis)
        self._graph.tensors.append(stored)
        return TfliteValue(index, sizes, scales[0], zero_point, dtype)

    def like(self, x: TfliteValue, shape: Sequence[int] | None = None, data: Any = None) -> TfliteValue:
        return self.tensor(x.shape if shape is None else shape, x.scale, x.zero_point, x.dtype, data)

    def integers(self, values: Any) -> TfliteValue:
        return self.tensor(np.shape(values), dtype="int32", data=values)

    def _scale(self, wanted: Any) -> Any:
        """With powers of two, a rescaled sum is often exactly half a step, where rounding rules differ."""
        if self._has_ties():
            return np.exp2(np.round(np.log2(wanted)))
        return wanted * self.draw.data.uniform(0.8, 1.25, np.shape(wanted))

    def _has_ties(self) -> bool:
        made = self.draw.made.get("scales")
        kind = made.value if made else self.draw.values("scales", "any", "any", "powers of two")
        return bool(kind != "any")

    def output(self, shape: Sequence[int], span: float) -> TfliteValue:
        """`span` is a real range that would hold most of its values."""
        fit = _RANGES[self.draw.values("output range", "fitted", "fitted", "fitted", "narrow", "wide")]
        return self.tensor(
            shape, self._scale(span * fit / self._codes), self._zero_point("output zero point")
        )

    def codes(self, shape: Shape) -> Array:
        limits = np.iinfo(self.dtype)
        return self.draw.data.integers(limits.min, limits.max, shape, endpoint=True)

    def operand(self, shape: Shape, span: float | TfliteValue, constant: bool | None = None) -> TfliteValue:
        """A further input of an operator, with a range of about `span` or with that tensor's parameters."""
        if constant is None:
            constant = self.draw.pick("second operand", "input", "input", "constant") == "constant"
        data = self.codes(shape) if constant else None
        if isinstance(span, TfliteValue):
            made = self.like(span, shape, data)
        else:
            scale, zero_point = self._scale(span / self._codes), self._zero_point("second zero point")
            made = self.tensor(shape, scale, zero_point, data=data)
        return made if constant else self._input(made)

    def weights(
        self, x: TfliteValue, shape: Shape, axis: int = 0, by_channel: int = 3, packable: bool = True
    ) -> tuple[TfliteValue, TfliteValue | None]:
        """Weights that keep the spread of `x`, and a bias. `by_channel` is the odds of per-channel scales."""
        require(math.prod(shape) <= MOST_WEIGHTS)
        draw, channels = self.draw, shape[axis]
        taps = math.prod(shape) / channels
        is_packed = packable and self.dtype == "int8" and draw.flag("4-bit weights", 5)
        largest = 7 if is_packed else 127
        gain = draw.pick("gain", *["usual"] * 8, "above one", "minute")
        if gain == "above one":  # About two weights of each channel are 1 or -1, or every sum would clip.
            values = draw.data.choice([-1, 1], shape) * (draw.data.random(shape) < 2 / taps)
            wanted = np.full(1, 3.0)
        elif draw.values("weights", *["even"] * 5, "extreme") == "extreme":
            values = draw.data.choice([-largest, largest], shape)
            wanted = np.full(1, 1 / largest / math.sqrt(taps))
        else:
            values = draw.data.integers(-largest, largest + 1, shape)
            wanted = np.full(1, math.sqrt(3 / taps) / largest)
        if draw.pick("weight scales", "one", *["by channel"] * by_channel) != "one":
            wanted = wanted * np.exp2(draw.data.uniform(-1.5, 0.5, channels))
        if gain == "minute":  # as in the channels that training switched off
            wanted[::2] *= np.exp2(-draw.data.uniform(14, 26, wanted[::2].shape))
        scales = np.float32(self._scale(wanted))
        weights = self.tensor(shape, scales, 0, "int8", values, axis if scales.size > 1 else 0)
        if is_packed:
            writing.pack_in_four_bits(self._model, self._graph.tensors[weights.index_in_file])
        return weights, self._bias(x, scales, channels)

    def _bias(self, x: TfliteValue, scales: Any, channels: int) -> TfliteValue | None:
        if self.draw.flag("no bias", 5):
            return None
        size = {"zero": 0, "small": 0.3, "large": 2}[
            self.draw.values("bias", "zero", *["small"] * 4, "large")
        ]
        bias = np.rint(self.draw.data.uniform(-size, size, channels) * x.spread / (x.scale * scales))
        return self.tensor(
            [channels], np.float32(x.scale) * scales, 0, self.sum_type, bias.clip(-_MOST_BIAS, _MOST_BIAS)
        )

    def operator(
        self,
        kind: str,
        inputs: Sequence[TfliteValue | None],
        outputs: TfliteValue | list[TfliteValue],
        options: str | None = None,
        **fields: Any,
    ) -> TfliteValue:
        """`options` names a table of the schema, less its suffix. Returns the first output."""
        made = outputs if isinstance(outputs, list) else [outputs]
        read = [-1 if value is None else value.index_in_file for value in inputs]
        written = [value.index_in_file for value in made]
        self._graph.operators.append(
            writing.new_operator(self._model, kind, read, written, options, **fields)
        )
        return made[0]

    def intermediates(self, hidden: TfliteValue) -> None:
        """The five empty tensors of the last operator, an LSTM. The fifth has its state's parameters."""
        made = [*(self.tensor([1], dtype="float32") for _ in range(4)), self.like(hidden, [1])]
        self._graph.operators[-1].intermediates = [each.index_in_file for each in made]
        for each in made:
            self._graph.tensors[each.index_in_file].shape = [0]

    def content(self) -> bytes:
        """Tensors that nothing reads are the outputs."""
        self._graph.outputs = writing.unread_tensors(self._graph)
        return writing.serialize(self._model)

    def samples(self, seed: int, count: int) -> dict[str, Array]:
        data, made = np.random.default_rng(seed), {}
        for x in self._inputs:
            half = self._codes / 2
            values = noise(data, x.shape, count, x.zero_point / half) * half
            made[x.name] = np.rint(values).clip(-half, half - 1).astype(x.dtype)
        return made
