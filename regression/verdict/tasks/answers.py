"""From a stage's outputs to its answers, a chunk of samples at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regression.core.errors import DataError, RegressionError, SettingsError
from regression.core.progress import progress
from regression.core.result import Array
from regression.samples import functions
from regression.samples.spool import Spool
from regression.verdict.cases.settings import DECODERS
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import StageRun, split
from regression.verdict.spread import evenly
from regression.verdict.tasks.task import Task

# Smaller answers take less memory than a place in a file would.
_SPOOLED_BYTES = 4096
_MOST_INPUT_BYTES = 32 << 20
_PROBED_SAMPLES = 32


class SpooledAnswers(Mapping[int, Any]):
    """By the number of the sample. Large arrays wait on the disk."""

    def __init__(self) -> None:
        self.spool = Spool()
        self._readers: dict[int, Callable[[], Any]] = {}

    def add(self, sample: int, answer: Any) -> None:
        if isinstance(answer, np.ndarray) and answer.nbytes > _SPOOLED_BYTES and answer.dtype.kind in "biuf":
            stored = self.spool.keep(np.array(answer))
            self._readers[sample] = lambda: np.array(stored())
        else:
            # A view would keep its whole chunk in memory.
            kept = answer.copy() if isinstance(answer, np.ndarray) else answer
            self._readers[sample] = lambda: kept

    def __getitem__(self, sample: int) -> Any:
        return self._readers[sample]()

    def __contains__(self, sample: object) -> bool:
        return sample in self._readers

    def __iter__(self) -> Iterator[int]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class StageAnswers(NamedTuple):
    samples: frozenset[int]
    checked: SpooledAnswers
    """In the task's form. Empty with no task."""
    returned: SpooledAnswers
    """As `postprocess` gave them. Empty unless the case has `metrics`."""


def user_function(case: ModelCase, key: str) -> functions.UserFunction:
    definition = case.definition
    return functions.load(key, definition.objects.get(key) or getattr(case.settings, key), definition.resolve)


def _noise_like(values: Array, seed: int) -> Array:
    peak = np.abs(values[np.isfinite(values)], dtype=np.float64).max(initial=1)
    return np.random.RandomState(seed).uniform(-2 * peak, 2 * peak, values.shape).astype(values.dtype)


class AnswerReader:
    def __init__(self, case: ModelCase, task: Task | None) -> None:
        self._case, self._task = case, task
        self._is_prepared = False
        self._postprocess: Callable[..., Any] | None = None
        self._takes_inputs = False
        if (name := case.settings.postprocess) in DECODERS:
            from regression.verdict.tasks import decoders

            if (frame := case.samples.photos.frame) is None:
                raise SettingsError(f"postprocess = {name!r} needs a model whose input is an image.")
            self._postprocess = functools.partial(decoders.BY_NAME[name], frame=frame)
        elif name is not None:
            function = user_function(case, "postprocess")
            self._postprocess, self._takes_inputs = function, "inputs" in function.parameters

    def read(self, run: StageRun) -> StageAnswers:
        found, task = StageAnswers(frozenset(run.samples), SpooledAnswers(), SpooledAnswers()), self._task
        size = run.chunk_size
        if self._takes_inputs:
            size = min(size, max(1, _MOST_INPUT_BYTES // max(1, self._case.samples.inputs.sample_bytes)))
        with progress(f"the answers of {run.stage}", run.count) as advance:
            for chunk in split(run.samples, size):
                given = list(self._postprocessed(run, chunk))
                if task and not self._is_prepared:
                    with self._blaming(f"the first samples of {run.stage}"):
                        task.prepare(given)
                    self._is_prepared = True
                for sample, returned in zip(chunk, given, strict=True):
                    with self._blaming(f"sample {sample} of {run.stage}"):
                        if task and self._postprocess is None:
                            returned = task.from_output(returned)
                        if task:
                            found.checked.add(sample, task.answer(returned))
                    if self._case.settings.metrics:
                        found.returned.add(sample, returned)
                advance(len(chunk))
        return found

    def reads(self, run: StageRun, output: str) -> bool:
        """Whether noise in its place changes some answer. A function may unpack an output and drop it."""
        samples = evenly(run.samples, _PROBED_SAMPLES)
        try:
            with np.errstate(all="ignore"):
                return not all(
                    np.array_equal(
                        *self._postprocessed(run, [sample]), *self._postprocessed(run, [sample], output)
                    )
                    for sample in samples
                )
        except (DataError, ValueError):  # The second is for an answer of the wrong form, which `read` names.
            return True

    def _postprocessed(
        self, run: StageRun, samples: Sequence[int], noisy: str | None = None
    ) -> Iterator[Any]:
        """With no `postprocess`, the one output that is judged, or all of them by name."""
        case = self._case
        reals: dict[str, Array] = {name: run.values(name, samples).real() for name in case.answer_outputs}
        if noisy:
            reals[noisy] = _noise_like(reals[noisy], seed=samples[0])
        inputs = case.samples.take(samples) if self._takes_inputs else {}
        for row, sample in enumerate(samples):
            outputs = {name: values[row] for name, values in reals.items()}
            if self._postprocess is None:
                yield outputs if len(outputs) > 1 else next(iter(outputs.values()))
                continue
            extras = {"inputs": {name: values[row] for name, values in inputs.items()}} if inputs else {}
            where = f"`postprocess` failed on sample {sample} of {run.stage}"
            try:
                yield self._postprocess(outputs, **extras)
            except RegressionError as error:
                raise DataError(f"{where}: {error}") from None
            except (Exception, SystemExit) as error:
                raise DataError(f"{where}: {error!r}. The outputs are {list(outputs)}.") from error

    @contextlib.contextmanager
    def _blaming(self, where: str) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            what = "What `postprocess` returned" if self._postprocess else "The output"
            raise DataError(f"{what} for {where} does not fit the task: {error}") from None
