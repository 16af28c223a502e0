"""Building parts of a model with the case's own toolchain, and running both stages on them."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from regression.core.compare import Rule, Values, compare, snr_db
from regression.core.compare.tolerance import GOOD_SNR_DB
from regression.core.phrases import shortened
from regression.core.progress import progress
from regression.core.result import Array, Origin, Result, Tensors
from regression.core.trace import Trace, same
from regression.diagnose.divergence import in_units
from regression.diagnose.evidence import Rerun, RerunError
from regression.diagnose.location import Inquiry
from regression.graph.ops.execute import float_batches
from regression.model import Model, cutting
from regression.samples.sample_set import Column, Piece, SampleSet
from regression.samples.spool import Spool, Stored

_GROSS_BELOW_DB, _GROSS_SHARE = 30, 0.75
_LONGEST_REASON = 200
_AGAINST_FLOAT = Rule(min_snr_db=GOOD_SNR_DB)


class Budget(NamedTuple):
    """No cut model is built past this many, or after this long."""

    builds: int
    seconds: float


class NoAnswerError(Exception):
    """A cut says nothing. It is `final` if no other cut would either."""

    def __init__(self, reason: str, *, final: bool = False) -> None:
        super().__init__(shortened(reason.strip().partition("\n")[0], _LONGEST_REASON).rstrip("."))
        self.final = final


@dataclass(eq=False)
class Cut:
    """A part of the model, and what the reference and the stage made of its one output.

    It is not fed exactly where the reference hides a tensor, and the float model's stands in.
    """

    model: Model
    tensor: str
    expected: Trace
    actual: Trace
    fails: bool
    first_sample: int
    is_fed_exactly: bool

    @cached_property
    def _wrong(self) -> Array:
        """Where the two differ by more than half a step, with one row for each sample."""
        wanted, found = (each.values(self.tensor) for each in (self.expected, self.actual))
        step = wanted.quantization.scale.min() if wanted.quantization else 0
        wrong = np.abs(wanted.real() - found.real()) > step / 2
        return np.asarray(wrong).reshape(len(self.actual.samples), -1)

    @property
    def is_grossly_wrong(self) -> bool:
        """Beyond what another way of rounding could do, in the size of its errors or in their number."""
        wanted, found = (each.values(self.tensor) for each in (self.expected, self.actual))
        if not self.fails or (wanted.quantization and self._wrong.mean() > _GROSS_SHARE):
            return self.fails
        step = wanted.quantization.scale.max() if wanted.quantization else 0
        largest = np.abs(wanted.real().astype(np.float64) - found.real()).max()
        return not (largest < 1.5 * step or snr_db(wanted.real(), found.real()) >= _GROSS_BELOW_DB)

    def is_wrong_like(self, other: Cut) -> bool:
        """Both grossly, or both in the same places of their buffers."""
        if self.is_grossly_wrong and other.is_grossly_wrong:
            return True
        return self.fails and other.fails and same(*(np.argwhere(each._wrong) for each in (self, other)))


def _reference_layers(inquiry: Inquiry) -> Trace | None:
    """The reference on the inquiry's samples, with all that it shows."""
    model, inputs, reference = inquiry.model, inquiry.trace.inputs, inquiry.evidence.reference
    if inquiry.isolation and reference.name != "float":
        return Trace(inputs, Result(fixed=model.execute(inputs, 2), quantization=model.quantization))
    return reference.try_run(inputs)


class CutBench(contextlib.ExitStack):
    """Cuts of the inquiry's model, run on its trace's samples. Their files and builds last until closed."""

    def __init__(self, inquiry: Inquiry, budget: Budget) -> None:
        super().__init__()
        self.model, self._whole, self._budget = inquiry.model, inquiry.trace, budget
        self.stage, self.reference = inquiry.evidence.stage.name, inquiry.evidence.reference.name
        self.rule = inquiry.rule or (_AGAINST_FLOAT if self.reference == "float" else Rule())
        self._layers = _reference_layers(inquiry)
        self._deadline = time.monotonic() + budget.seconds
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="regression-cuts-")))
        label = f"locating the fault in {self.stage}"
        self._advance = self.enter_context(progress(label, budget.builds, "cut"))
        self.builds = 0

    @cached_property
    def _cutter(self) -> cutting.Cutter:
        return cutting.cutter(self.model)

    def run(self, tensor: str, known: Collection[str] = (), *, may_repeat: bool = False) -> Cut:
        """The nodes that make `tensor`, from the reference's values of the `known` ones or else the inputs.

        With `may_repeat`, the tensor can rightly hold the same values as an output of the whole model.
        """
        if self.builds >= self._budget.builds:
            raise NoAnswerError(f"all {self._budget.builds} of `bisect_builds` are spent", final=True)
        if time.monotonic() > self._deadline:
            raise NoAnswerError(f"its {self._budget.seconds:.3g} s are spent (`bisect_seconds`)", final=True)
        self.builds += 1
        try:
            part, inputs, is_exact = self._part(tensor, known)
        except Exception as error:  # ONNX and the runtimes have errors of their own, and another cut may do.
            raise NoAnswerError(f"the file cannot be cut there: {error}") from None
        self.callback(part.workspace.close)
        actual, expected = (self._traced(part, each, inputs, tensor) for each in (self.stage, self.reference))
        self._advance(1)
        before, now = self._whole.result, actual.result
        if (now.origin.backend, now.backend) != (before.origin.backend, before.backend):
            raise NoAnswerError(f"another backend answers for {self.stage} on a cut model", final=True)
        found = compare(expected.values(tensor), actual.values(tensor), self.rule)
        if not found and not may_repeat and self._repeats_the_whole(actual.values(tensor)):
            raise NoAnswerError(f"{self.stage} gives the whole model's output for a cut one", final=True)
        return Cut(part, tensor, expected, actual, not found, found.first_sample or 0, is_exact)

    def _part(self, tensor: str, known: Collection[str]) -> tuple[Model, dict[str, Array], bool]:
        # A command or hook may go by the file's name.
        path = self._folder / str(self.builds) / self.model.path.name
        path.parent.mkdir()
        fed = self._cutter.write(path, tensor, known)
        part = self.model.derived(path, self._calibration(fed))
        inputs = {}
        for port in part.description.inputs:
            values = self._values(fed[port.name])
            if values.codes is not None and values.quantization == port.quantization:
                inputs[port.name] = values.codes
            elif port.quantization and fed[port.name] not in self._whole.inputs:
                inputs[port.name] = port.quantization.quantize(values.real())
            else:
                inputs[port.name] = values.real()
        shown = {*self._whole.inputs, *(self._layers.names if self._layers else ())}
        return part, part.interface.prepare(inputs), shown.issuperset(fed.values())

    def _traced(self, part: Model, name: str, inputs: Tensors, tensor: str) -> Trace:
        try:
            trace = Rerun(part, name, Origin()).run(inputs, dump_level=0)
        except RerunError as error:
            raise NoAnswerError(f"{name} cannot run a cut model: {error}") from None
        stored, shape = trace.values(tensor).stored, (len(self._whole.samples), *part.outputs[0].shape)
        if stored is None or stored.shape != shape:
            raise NoAnswerError(
                f"{name} does not give the output of the cut model that it is handed", final=True
            )
        return trace

    def _repeats_the_whole(self, values: Values) -> bool:
        """Whether these values begin as an output of the whole model does, as a fixed artifact's would."""
        for name in self.model.outputs.names:
            if (whole := self._whole.values(name).stored) is not None:
                first, second = (np.asarray(each).reshape(len(whole), -1) for each in (whole, values.stored))
                size = min(first.shape[1], second.shape[1])
                if same(first[:, :size], second[:, :size]) and np.ptp(first[:, :size].astype(float)):
                    return True
        return False

    def _values(self, name: str) -> Values:
        """The reference's own tensor if it shows that one, else the model's in float."""
        if name in self._whole.inputs and name not in self.model.state:
            given = self._whole.inputs[name]
            if given.dtype.kind == "f":
                return Values(floats=given)
            return Values(given, None, self.model.file_quantization.get(name))
        shown = self._layers.values(name) if self._layers else Values()
        shape = (len(self._whole.samples), *self.model.source_graph.tensors[name].shape)
        if shown.stored is not None and shown.stored.shape == shape:
            return shown
        return Values(None, self._in_float(SampleSet.of(self._whole.inputs), [name])[name][:])

    def _in_float(self, samples: SampleSet, names: Collection[str]) -> dict[str, Column]:
        """A layer's values on a whole calibration set may not fit in memory, so they spill into a file."""
        model, spool = self.model, Spool()
        pieces: dict[str, list[Piece]] = {name: [] for name in names}
        inputs = cast(Tensors, samples.columns)
        for batch in float_batches(model.source_graph, inputs, model.state, model.streaming):
            for name, kept in pieces.items():
                kept.append(_piece(len(batch[name]), spool.keep(batch[name])))
        return {name: Column(name, kept) for name, kept in pieces.items()}

    def _calibration(self, fed: Mapping[str, str]) -> Tensors:
        """What the cut's inputs hold while the whole model is calibrated, so it finds the same scales."""
        if not (given := SampleSet.of(self.model.calibration)):
            return {}
        is_given = all(name in given and name not in self.model.state for name in fed.values())
        columns = given.columns if is_given else self._in_float(given, fed.values())
        return SampleSet({port: columns[name] for port, name in fed.items()})

    def changes(self, cut: Cut) -> str | None:
        """How the cut was quantised or computed otherwise than the same nodes in the whole model."""
        whole = self._layers.values(cut.tensor) if self._layers else Values()
        before = whole.quantization or self.model.quantization.get(cut.tensor)
        after = cut.expected.values(cut.tensor).quantization or cut.actual.values(cut.tensor).quantization
        if before and after and before != after:
            old, new = (
                f"{each.scale.max():.6g} (zero point {each.zero_point.max()})" for each in (before, after)
            )
            return f"The cut changed the calibration: the scale of {cut.tensor!r} went from {old} to {new}."
        if whole.codes is not None and self.reference != "float":
            own = in_units(cut.expected.values(cut.tensor), whole.quantization, whole.codes.dtype)
            if not same(own.ravel(), whole.codes.ravel()):
                return (
                    f"The cut changed what {self.reference} computes for {cut.tensor!r}, "
                    "so it was fused or calibrated otherwise than the whole model."
                )
        return None


def _piece(count: int, stored: Stored) -> Piece:
    return Piece(count, lambda rows: np.array(stored()[rows]))
