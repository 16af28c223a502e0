"""A vector for each sample, of which only the direction counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regression.core.compare.metrics import cosine_and_gain
from regression.core.errors import DataError
from regression.core.result import Array
from regression.verdict.tasks.task import AnswerChange, Answers, Task, TaskAgreement, numbers

# Rounding to 8 bits alone leaves a cosine of about 0.9999.
_UNCHANGED_COSINE = 0.999
_KEPT_VALUES = 128
# Of the median length. A shorter vector, such as that of silence, may point anywhere after rounding.
_LEAST_LENGTH = 0.1


def _cosine(before: Array, after: Array) -> float:
    if before.shape != after.shape:
        return 0.0
    old, new = before.astype(np.float64), after.astype(np.float64)
    return cosine_and_gain(float(old @ old), float(new @ new), float(old @ new))[0]


class Embedding(Task):
    def answer(self, returned: Any) -> Array:
        vector = np.squeeze(numbers(returned, "a vector"))
        if vector.ndim != 1 or not vector.size:
            raise DataError(
                f"it has the shape {list(np.shape(returned))}, which is no vector. Name a `postprocess` "
                "that pools it as your application does."
            )
        return vector.astype(np.float32)

    def agreement(self, before: Answers, after: Answers, samples: Sequence[int]) -> TaskAgreement:
        cosines = np.zeros(max(samples) + 1)
        cosines[list(samples)] = [_cosine(before[sample], after[sample]) for sample in samples]
        value, interval = self.jackknifed(lambda some: np.clip(cosines[list(some)].mean(), 0, 1), samples)
        changes = {
            sample: AnswerChange(1 - cosines[sample], f"cosine {cosines[sample]:.3f}")
            for sample in samples
            if cosines[sample] < _UNCHANGED_COSINE
        }
        text = f"the lowest cosine is {cosines[list(samples)].min():.3f}"
        lengths = {sample: np.linalg.norm(before[sample].astype(np.float64)) for sample in samples}
        shortest = _LEAST_LENGTH * np.median(list(lengths.values()))
        by_sample = {sample: max(cosines[sample], 0) for sample in samples if lengths[sample] > shortest}
        return TaskAgreement(value, interval, changes, text, by_sample=by_sample)

    def compact(self, answer: Array) -> Array:
        kept = answer[:: -(-len(answer) // _KEPT_VALUES)]
        return np.asarray(kept / (np.abs(kept).max() or 1), np.float16)
