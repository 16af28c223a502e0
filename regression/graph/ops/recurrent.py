"""Layers that remember: TFLite Micro's integer LSTM and SVDF."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from regression.core.result import Array
from regression.graph import Graph, Node
from regression.graph.numerics import Rescaler, split_factor, wrap
from regression.graph.ops import sigmoid
from regression.graph.ops.base import Rescaling, centered, scale
from regression.graph.platforms import Platform

State = list[Array]
"""Codes less their zero point, or real values. Either way a fresh state is all zeros."""

# A gate's sum is Q3.12, and its result Q0.15.
_SUM_SCALE, _GATE_SCALE = 2.0**-12, 2.0**-15


class Recurrent(Rescaling):
    """`integer` and `real` start every sample afresh. `in_sequence` carries the state along."""

    def __init__(self, node: Node, graph: Graph) -> None:
        super().__init__(node, graph)
        self._carried: State = []

    @abstractmethod
    def state_shapes(self) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def integer_step(self, state: State, codes: Array) -> Array:
        """The output for stacked samples, each with a state of its own, which this updates."""

    @abstractmethod
    def real_step(self, state: State, values: Array) -> Array: ...

    def _fresh(self, count: int) -> State:
        return [np.zeros((count, *shape), np.int64) for shape in self.state_shapes()]

    def integer(self, *inputs: Array) -> Array:
        return self.integer_step(self._fresh(len(inputs[0])), inputs[0])

    def real(self, *inputs: Array) -> Array:
        return self.real_step(self._fresh(len(inputs[0])), inputs[0])

    def in_sequence(self, step: Callable[[State, Array], Array], samples: Array, positions: Array) -> Array:
        """One sample after another. The state is reset where a position is 0, and lasts to the next call."""
        results = []
        for sample, position in zip(samples, positions, strict=True):
            if not position:
                self._carried = self._fresh(1)
            results.append(step(self._carried, sample[None]))
        return np.concatenate(results)


def _products(values: Array, weights: Array) -> Array:
    """Integer sums by way of BLAS. Sums of 16-bit by 8-bit products stay far below 2^53."""
    return np.asarray(values.astype(np.float64) @ weights).astype(np.int64)


def _saturated(values: Array, dtype: Any = np.int16, zero: int = 0) -> Array:
    """Values less a zero point, held to those that a type's codes can stand for."""
    limits = np.iinfo(dtype)
    return np.asarray(np.minimum(np.maximum(values, limits.min - zero), limits.max - zero))


class Lstm(Recurrent):
    """An LSTM over the steps of a sequence, with 8-bit or 16-bit activations."""

    @property
    def _units(self) -> int:
        return self.output.shape[2]

    def state_shapes(self) -> list[tuple[int, ...]]:
        return [(self.output.shape[1 if self.attrs["time_major"] else 0], self._units)] * 2

    def macs(self) -> int:
        return self.output.size * 4 * (self.input.shape[2] + self._units)

    def lower(self, platform: Platform) -> Node:
        cell_scale, clip = self.attrs["cell_scale"], self.attrs["cell_clip"]
        limit = min(int(clip / cell_scale), 32767)
        # The cell's Tanh reads the scale as the nearest power of two.
        doublings = round(math.log2(cell_scale / _SUM_SCALE))
        attrs = {
            "cell_clamp": [-limit, limit] if clip > 0 else [-32768, 32767],
            "factor": 3 << max(doublings, 0),
            "bits": max(-doublings, 0),
        }
        return self.changed(attrs, table=sigmoid.sigmoid_table())

    def multipliers(self) -> dict[str, Array]:
        cell_scale, hidden_scale = self.attrs["cell_scale"], self.attrs["hidden_scale"]
        found = self.pair(np.array(_GATE_SCALE**2 / hidden_scale))
        found |= self.pair(np.array(_GATE_SCALE), "_forget")
        found |= self.pair(np.array(_GATE_SCALE**2 / cell_scale), "_update")
        for source, step in (("input", scale(self.input)), ("hidden", hidden_scale)):
            factors = np.float64(step) * self.arrays[f"{source}_weight_scale"] / _SUM_SCALE
            if self._is_wide:
                found[f"multiplier_{source}"], found[f"shift_{source}"] = split_factor(factors, wide=True)
            else:
                found |= self.pair(factors, f"_{source}")
        return found

    @property
    def _is_wide(self) -> bool:
        return self.input.dtype.itemsize > 1

    def _gate_rescaler(self, source: str) -> Rescaler:
        multiplier, shift = (self.arrays[f"{each}_{source}"][:, None] for each in ("multiplier", "shift"))
        return Rescaler(multiplier, shift, "single_up" if self._is_wide else self.attrs["rounding"])

    @cached_property
    def _rescalers(self) -> tuple[Rescaler, ...]:
        others = (
            Rescaler(self.arrays[f"multiplier{each}"], self.arrays[f"shift{each}"], self.attrs["rounding"])
            for each in ("_forget", "_update", "")
        )
        return (self._gate_rescaler("input"), self._gate_rescaler("hidden"), *others)

    @cached_property
    def _matrices(self) -> list[Array]:
        stored = (self.arrays["input_weights"], self.arrays["hidden_weights"])
        return [each.reshape(4 * self._units, -1).T.astype(np.float64) for each in stored]

    def _by_gate(self, sums: Array) -> Array:
        return sums.reshape(*sums.shape[:-1], 4, self._units)

    def _time_first(self, values: Array) -> Array:
        return np.moveaxis(values, 1 if self.attrs["time_major"] else 2, 0)

    def integer_step(self, state: State, codes: Array) -> Array:
        from_input, from_hidden, forgetting, updating, showing = self._rescalers
        table, zero, (hidden, cell) = self.arrays["table"], self.attrs["hidden_zero_point"], state
        sums = self._by_gate(_products(centered(codes, self.input), self._matrices[0])) + self.arrays["bias"]
        driven = _saturated(from_input(sums if self._is_wide else wrap(sums, 32)))
        output = np.empty((len(codes), *self.output.shape), self.output.dtype)
        for drive, result in zip(self._time_first(driven), self._time_first(output), strict=True):
            echo = _saturated(from_hidden(self._by_gate(_products(hidden, self._matrices[1]))))
            arguments = 3 * _saturated(drive + echo)
            admit, keep, _, show = np.moveaxis(sigmoid.logistic(table, arguments), -2, 0)
            candidate = sigmoid.tanh(table, arguments[..., 2, :])
            cell = _saturated(forgetting(keep * cell)) + _saturated(updating(admit * candidate))
            cell = cell.clip(*self.attrs["cell_clamp"])
            squashed = sigmoid.tanh(
                table, sigmoid.arguments_of(cell, self.attrs["factor"], self.attrs["bits"])
            )
            hidden = _saturated(showing(squashed * show), self.output.dtype, zero)
            result[...] = hidden + zero
        state[:] = hidden, cell
        return output

    def real_step(self, state: State, values: Array) -> Array:
        hidden, cell = state
        steps, hidden_steps = (self.arrays[f"{each}_weight_scale"][:, None] for each in ("input", "hidden"))
        driven = (self._by_gate(values @ self._matrices[0]) + self.arrays["bias"] * scale(self.input)) * steps
        limit = self.attrs["cell_clip"] if self.attrs["cell_clip"] > 0 else np.inf
        output = np.empty((len(values), *self.output.shape), np.float32)
        for drive, result in zip(self._time_first(driven), self._time_first(output), strict=True):
            sums = drive + self._by_gate(hidden @ self._matrices[1]) * hidden_steps
            admit, keep, _, show = np.moveaxis((1 + np.tanh(sums / 2)) / 2, -2, 0)
            cell = (keep * cell + admit * np.tanh(sums[..., 2, :])).clip(-limit, limit)
            result[...] = hidden = show * np.tanh(cell)
        state[:] = hidden, cell
        return output


class Svdf(Recurrent):
    """A filter over time of each of several features of the input."""

    def state_shapes(self) -> list[tuple[int, ...]]:
        return [(self.output.shape[0], *self.arrays["time_weights"].shape)]

    def macs(self) -> int:
        return self.output.shape[0] * (self.arrays["feature_weights"].size + self.arrays["time_weights"].size)

    def multipliers(self) -> dict[str, Array]:
        step = self.attrs["state_scale"]
        feature = scale(self.input) * self.attrs["feature_scale"] / step
        return self.pair(np.asarray(feature), "_feature") | self.pair(
            self.ratio(step, self.attrs["time_scale"])
        )

    @cached_property
    def _features(self) -> Array:
        return self.arrays["feature_weights"].T.astype(np.float64)

    @cached_property
    def _feature_rescaler(self) -> Rescaler:
        return self.rescaler("_feature")

    def _filtered(self, state: State, newest: Array) -> Array:
        """Each unit's sum over its filters' memories, once the oldest value has made way for the newest."""
        state[0] = np.concatenate([state[0][..., 1:], newest[..., None]], axis=-1)
        products = state[0] * self.arrays["time_weights"]
        return np.asarray(products.reshape(len(newest), *self.output.shape, -1).sum(axis=-1))

    def integer_step(self, state: State, codes: Array) -> Array:
        features = self._feature_rescaler(_products(centered(codes, self.input), self._features))
        dtype, zero = self.arrays["time_weights"].dtype, self.attrs["state_zero_point"]
        # TFLite Micro saturates before it adds the zero point, so the code can wrap.
        newest = wrap(_saturated(features, dtype) + zero, 8 * dtype.itemsize) - zero
        return self.finish(wrap(self._filtered(state, newest) + self.arrays["bias"], 32))

    def real_step(self, state: State, values: Array) -> Array:
        sums = self._filtered(state, values @ self._features * self.attrs["feature_scale"])
        reals = (sums + self.arrays["bias"] * self.attrs["state_scale"]) * self.attrs["time_scale"]
        return np.asarray(reals, np.float32)
