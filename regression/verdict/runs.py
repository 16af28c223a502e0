"""What running a case gave, as plain data. The judge reads nothing else of a run."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from regression.core import versions
from regression.core.build import Build
from regression.core.compare import Values
from regression.core.entry import Status
from regression.core.result import STAGES, Array, Quantization, Result
from regression.core.trace import Trace
from regression.graph import ops
from regression.samples.spool import Spool, Stored

# Outputs are read back in chunks whose size depends on the model alone, and so does every verdict.
_CHUNK_ELEMENTS = 1 << 21


def split(samples: Sequence[int], size: int) -> list[Sequence[int]]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def without_gaps(samples: Sequence[int]) -> list[tuple[int, ...]]:
    """The runs of neighbours. A batch or a trace numbers its samples from its first, so it can hold one."""
    parts = itertools.groupby(enumerate(samples), key=lambda pair: pair[1] - pair[0])
    return [tuple(sample for _, sample in part) for _, part in parts]


class StoredOutput:
    """One output of one stage over all its samples, kept on disk once it is large."""

    def __init__(self, shape: tuple[int, ...], spool: Spool) -> None:
        self.shape, self._spool = shape, spool
        self._starts = [0]  # the first row of each batch, and then the number of rows
        self._batches: list[Stored] = []
        # Whether a batch holds codes, and their parameters. A stage may give real values for some only.
        self._forms: list[tuple[bool, Quantization | None]] = []

    def add(self, values: Values) -> None:
        stored = np.array(values.stored)  # A stage may hand out the same buffer again.
        self._batches.append(self._spool.keep(stored))
        self._forms.append((values.codes is not None, values.quantization))
        self._starts.append(self._starts[-1] + len(stored))

    def read(self, rows: Sequence[int]) -> Values:
        """Where the batches differ in form, all rows come as real values, however they were batched."""
        parts = {
            batch: np.asarray(self._batches[batch]()[np.subtract(list(own), self._starts[batch])])
            for batch, own in itertools.groupby(rows, lambda row: bisect.bisect(self._starts, row) - 1)
        }
        if all(form == self._forms[0] for form in self._forms[1:]):
            return self._as_values(0, np.concatenate(list(parts.values())))
        reals = [self._as_values(batch, part).real() for batch, part in parts.items()]
        return Values(None, np.concatenate(reals))

    def _as_values(self, batch: int, stored: Array) -> Values:
        are_codes, quantization = self._forms[batch]
        return Values(stored, None, quantization) if are_codes else Values(None, stored, quantization)


@dataclass(frozen=True, eq=False)
class StageRun:
    """A stage that ran."""

    stage: str
    samples: Sequence[int]
    """The numbers of the case's samples that it ran, in rising order."""
    outputs: Mapping[str, StoredOutput]
    unusable: Mapping[str, str]
    """Why an output cannot be compared."""
    summary: Result
    """Who answered and where, and the counters. It holds no tensor."""
    dump: Trace | None = None
    """Every tensor that it could give, for the first samples."""
    later_dumps: Sequence[Callable[[], Trace]] = ()
    """The same for further samples. They wait on the disk."""
    edge_dump: Trace | None = None
    no_dump: str | None = None
    """Why a float stage gave no layers."""
    seconds: float = 0.0
    own_count: int | None = None
    """How many of the first samples it ran itself, where `csim` carried the rest."""

    @property
    def count(self) -> int:
        return len(self.samples)

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {sample: row for row, sample in enumerate(self.samples)}

    @property
    def chunk_size(self) -> int:
        elements = sum(math.prod(output.shape) for output in self.outputs.values())
        return max(1, _CHUNK_ELEMENTS // max(1, elements))

    def shared_with(self, other: StageRun) -> list[int]:
        return [sample for sample in self.samples if sample in other._rows]

    def values(self, name: str, samples: Sequence[int]) -> Values:
        return self.outputs[name].read([self._rows[sample] for sample in samples])

    def chunks(self, name: str, samples: Sequence[int] | None = None) -> Iterator[Values]:
        """One output on these samples, or on all that ran."""
        for chunk in split(self.samples if samples is None else samples, self.chunk_size):
            yield self.values(name, chunk)

    def never_changes(self, name: str) -> bool:
        first = self.values(name, self.samples[:1]).real()
        return all((chunk.real() == first).all() for chunk in self.chunks(name))

    def result(self, samples: Sequence[int]) -> Result:
        """The usable outputs of a few samples, and who gave them."""
        found = {name: self.values(name, samples) for name in self.outputs if name not in self.unusable}
        result = Result(
            fixed={name: values.codes for name, values in found.items() if values.codes is not None},
            floats={name: values.real() for name, values in found.items()},
            quantization={name: values.quantization for name, values in found.items() if values.quantization},
            backend=self.summary.backend,
            emulated=self.summary.emulated,
        )
        result.origin = self.summary.origin
        return result


@dataclass(frozen=True)
class StageStop:
    """A stage that gave nothing."""

    status: Status
    reason: str
    error: BaseException | None = None
    seconds: float = 0.0
    by_hook: bool = False
    """A hook stopped it, so its backend was not asked."""


@dataclass(frozen=True)
class CaseRun:
    stages: Mapping[str, StageRun] = field(default_factory=dict)
    stops: Mapping[str, StageStop] = field(default_factory=dict)
    build: Build | None = None
    build_error: Exception | None = None
    load_error: BaseException | None = None
    """With one, no stage was tried."""
    drift: Sequence[str] | None = None
    """How recalibrating moved the frozen parameters. None where there are none, or it was not asked for."""
    out_of_time: bool = False

    def status(self, stage: str) -> Status:
        if stage in self.stages:
            return "ran"
        return self.stops[stage].status if stage in self.stops else "deselected"

    def in_order(self) -> list[StageRun]:
        return [self.stages[stage] for stage in STAGES if stage in self.stages]

    def before(self, stage: str) -> list[StageRun]:
        """The nearest first."""
        return [self.stages[name] for name in reversed(STAGES[: STAGES.index(stage)]) if name in self.stages]

    def reference_of(self, stage: str) -> StageRun | None:
        """The nearest earlier stage with usable outputs. `float` never stands in for a broken `fixed`."""
        earlier = self.before(stage)
        if self.build and self.build.approximate:
            earlier = [run for run in earlier if run.stage != "fixed"]
        elif stage != "fixed" and self.status("fixed") in ("ran", "error"):
            earlier = [run for run in earlier if run.stage != "float"]
        return next((run for run in earlier if not run.unusable), earlier[0] if earlier else None)

    def figures(self, stage: str) -> dict[str, object]:
        """All that a stage reported. What a compiler estimates holds for every stage that runs its build."""
        estimates = self.build.counters if self.build and stage != "float" else {}
        given = {**estimates, **self.stages[stage].summary.counters}
        return {str(name): np.asarray(value).tolist() for name, value in given.items()}

    def counters(self, stage: str) -> dict[str, float]:
        """The figures that a budget can hold."""
        numbers = {
            name: value for name, value in self.figures(stage).items() if isinstance(value, int | float)
        }
        return {name: value for name, value in numbers.items() if math.isfinite(value)}

    @property
    def cpu_nodes(self) -> list[str]:
        return (self.build.cpu_nodes or []) if self.build else []

    @property
    def device_mac_share(self) -> float | None:
        return ops.device_share(self.build.graph, self.cpu_nodes) if self.build and self.build.graph else None

    @property
    def versions(self) -> dict[str, str]:
        found = versions.environment()
        for run in self.in_order():
            found |= run.summary.versions
        if self.build:
            found |= {"toolchain": self.build.toolchain, **self.build.versions}
        return found
