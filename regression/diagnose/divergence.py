"""A tensor that is wrong, the nodes that may have made it so, and what explains it. None of them changes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from regression.core.compare import Rule, Values, compare
from regression.core.errors import DataError
from regression.core.result import Array, Quantization, Tensors
from regression.diagnose import causes, spans
from regression.diagnose.causes import Cause
from regression.diagnose.spans import Span
from regression.graph import Graph, Node

# Real values with no scale may still have been rounded, to about this many steps.
_STEPS_IN_FLOAT = 100


@dataclass(frozen=True, eq=False)
class WrongTensor:
    """`expected` and `actual` are stacked and in the same units. `actual` may have another shape or type."""

    name: str
    expected: Array
    actual: Array
    quantization: Quantization | None = None
    channel_axis: int | None = None

    @property
    def is_between_steps(self) -> bool:
        """Whether real values stand where codes should, so that no replay can be bit for bit."""
        return self.actual.dtype.kind == "f" and self.quantization is not None

    @cached_property
    def aligned(self) -> Array | None:
        """`actual` in the expected shape, in the order of its memory. None if it has another size."""
        return self.actual.reshape(self.expected.shape) if self.actual.size == self.expected.size else None

    @cached_property
    def wrong(self) -> Array:
        if self.aligned is None:
            return np.ones(self.expected.shape, bool)
        return np.asarray(self.aligned != self.expected)

    @cached_property
    def wrong_places(self) -> Array:
        """The elements that are wrong in any sample."""
        return np.asarray(self.wrong.any(axis=0))

    @cached_property
    def wrong_samples(self) -> list[int]:
        return np.flatnonzero(self.wrong.reshape(len(self.wrong), -1).any(axis=1)).tolist() or [0]

    @cached_property
    def errors(self) -> Array:
        """`actual - expected` in float64, in steps for a quantised tensor."""
        with np.errstate(invalid="ignore"):
            found = self.expected if self.aligned is None else self.aligned
            return np.where(self.wrong, found.astype(np.float64) - self.expected, 0)

    @property
    def zero_point(self) -> Array | int:
        return self.quantization.aligned(self.expected.shape[1:])[1] if self.quantization else 0

    def as_values(self, array: Array) -> Values:
        """`expected` or `actual` as a stage would give it."""
        if array.dtype.kind != "f":
            return Values(array, None, self.quantization)
        if self.quantization and array.shape == self.expected.shape:
            return Values(floats=self.quantization.dequantize(array))
        return Values(floats=array)

    def breaks(self, rule: Rule) -> bool:
        return not compare(self.as_values(self.expected), self.as_values(self.actual), rule)


@dataclass(frozen=True)
class Suspects:
    """The `nodes` since the last tensors that were compared, and the model's inputs that they read `unseen`.

    Even a single node is `doubted` if cutting the model led to it and did not show it to be wrong.
    """

    nodes: tuple[Node, ...] = ()
    unseen: tuple[str, ...] = ()
    doubted: bool = False

    @classmethod
    def behind(cls, tensor: str, graph: Graph, compared: Collection[str]) -> Suspects:
        span = spans.reach(graph, tensor, compared)
        unseen = tuple(name for name in span.inputs if name in graph.inputs and name not in compared)
        return cls(spans.suspects(graph, span), unseen)

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.nodes]


@dataclass(frozen=True)
class Explanation:
    """What an explainer found. Several `causes` are those that no sample tells apart.

    With no cause, the `notes` are only a suspicion, and later explainers are still asked.
    """

    causes: tuple[Cause, ...] = ()
    notes: tuple[str, ...] = ()
    node: Node | None = None
    """The one suspect in which the fault starts."""
    input: str | None = None
    """The model's input, where that is at fault and no node is."""
    is_output: bool = False
    """Whether the code that reads this output is at fault, and no node is."""
    partner: Divergence | None = None
    """The tensor that this one changed places with."""
    covers: tuple[str, ...] = ()
    """Other tensors that are wrong for the same reason, and so are not listed."""
    platform: Mapping[str, Any] | None = None
    """The `[chips.NAME]` table under which the reference computes what the stage does."""

    @classmethod
    def of(cls, cause: Cause, *notes: str, **more: Any) -> Explanation:
        return cls((cause,), tuple(filter(None, notes)), **more)


@dataclass(frozen=True, eq=False)
class Divergence:
    """With a `span`, the expected values are what its nodes make of `operands`, the stage's own inputs."""

    tensor: WrongTensor
    suspects: Suspects = Suspects()
    is_input: bool = False
    span: Span | None = None
    operands: Tensors = field(default_factory=dict)
    explanation: Explanation = Explanation()

    @property
    def causes(self) -> tuple[Cause, ...]:
        return self.explanation.causes

    @property
    def node(self) -> Node | None:
        """The last suspect, until an explainer has shown which one is wrong."""
        return self.explanation.node or (self.suspects.nodes[-1] if self.suspects.nodes else None)

    @property
    def is_located(self) -> bool:
        """Whether the explanation clears the other suspects."""
        found = self.explanation
        return bool(found.node or found.input or found.is_output or found.partner)

    @property
    def is_range(self) -> bool:
        return (len(self.suspects.nodes) > 1 or self.suspects.doubted) and not self.is_located

    @property
    def is_integration_mistake(self) -> bool:
        return not causes.INTEGRATION.isdisjoint(self.causes)

    @property
    def may_be_fed_wrongly(self) -> bool:
        """One node that reads a hidden input, with errors that nothing explains and rounding cannot."""
        if not self.suspects.unseen or self.is_range or self.causes:
            return False
        tensor = self.tensor
        step = 1 if tensor.quantization else np.ptp(tensor.expected.astype(np.float64)) / _STEPS_IN_FLOAT
        return bool(np.abs(tensor.errors).max() > step)

    def explained(self, new: Explanation) -> Divergence:
        """A cause takes the place of earlier suspicions. Anything else adds to what is known."""
        if not new.causes:
            old = self.explanation
            new = replace(old, notes=old.notes + new.notes, platform=new.platform or old.platform)
        return replace(self, explanation=new)


Explained = Iterator[tuple[Divergence, Explanation]]
"""What an explainer yields."""


def in_units(values: Values, quantization: Quantization | None, dtype: np.dtype[Any]) -> Array:
    """A stage's tensor as codes under `quantization`, or as it is stored if that is None.

    Real values and codes under other parameters are converted without clamping. Where they lie between the
    steps, the result is float64.
    """
    codes = values.codes
    if codes is not None and codes.dtype.kind != "f" and values.quantization in (None, quantization):
        return codes
    try:
        real = values.real()
        if quantization is None:
            return real
        scale, zero_point = quantization.aligned(real.shape[1:])
    except DataError:
        return np.asarray(values.stored)
    unclamped = Quantization(quantization.scale, quantization.zero_point, quantization.axis, np.int32)
    whole = unclamped.codes_of(real.astype(np.float64))
    if whole is None:
        return np.asarray(real.astype(np.float64) / scale + zero_point)
    stored = as_stored(whole, dtype)
    return stored if np.array_equal(stored, whole) else whole.astype(np.int64)


def as_stored(values: Array, dtype: np.dtype[Any]) -> Array:
    """The nearest values that a tensor of this type can hold."""
    if values.dtype == dtype or dtype.kind not in "iu":
        return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    return np.asarray(np.rint(np.nan_to_num(values.astype(np.float64))).clip(limits.min, limits.max), dtype)
