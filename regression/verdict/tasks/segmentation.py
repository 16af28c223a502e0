"""A class for each pixel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.samples.masks import UNLABELLED, Masks
from regression.verdict.tasks.task import (
    AnswerChange,
    Answers,
    Scorer,
    Task,
    TaskAgreement,
    decided,
    numbers,
    threshold_for,
)

_WANTED = "a class for each pixel, as whole numbers of shape [height, width]"
_MOST_CLASSES = 4096
# A class with less than this share of the pixels outside the largest class is a speck.
_SPECK = 0.01
# A mask has a class that covers this much of it, and loses one that keeps under `_LEAST_KEPT` of that.
_LEAST_PIXELS, _LEAST_SHARE = 4, 0.001
_LEAST_KEPT = 0.25
_UNCHANGED_IOU = 0.98
_KEPT_SIDE = 48


def _overlap(truth: Array, found: Array) -> Array:
    """`[2, classes]`: the pixels that both give each class, and those that either does."""
    truth, found = truth.ravel(), found.ravel()
    size = int(max(truth.max(initial=0), found.max(initial=0))) + 1
    both = np.bincount(truth[truth == found], minlength=size)
    return np.stack([both, np.bincount(truth, minlength=size) + np.bincount(found, minlength=size) - both])


def _ious(overlap: Array, least_pixels: float = 0) -> dict[int, float]:
    both, either = overlap
    return {int(index): float(both[index] / either[index]) for index in np.flatnonzero(either > least_pixels)}


def _mean_without_specks(overlap: Array) -> float:
    """Counting pixels would hide a small object behind its background, so each class counts alike."""
    either = overlap[1]
    return float(np.mean(list(_ious(overlap, _SPECK * (either.sum() - either.max())).values())))


class _Overlaps:
    def __init__(self, by_sample: dict[int, Array]) -> None:
        classes = max(overlap.shape[1] for overlap in by_sample.values())
        self._pixels = np.zeros((max(by_sample) + 1, 2, classes), np.int64)
        for sample, overlap in by_sample.items():
            self._pixels[sample, :, : overlap.shape[1]] = overlap

    def total(self, samples: Sequence[int]) -> Array:
        return np.asarray(self._pixels[list(samples)].sum(axis=0))

    def by_class(self, samples: Sequence[int]) -> dict[int, float]:
        return _ious(self.total(samples))

    def values(self, samples: Sequence[int]) -> dict[str, float]:
        ious = list(self.by_class(samples).values())
        return {"miou": float(np.mean(ious))} if ious else {}


class Segmentation(Task):
    measures = ("miou",)
    things = "masks"
    _threshold: float | None = None

    @cached_property
    def _masks(self) -> Masks:
        path = self.case.definition.file("labels")
        assert path is not None
        return Masks(path, self.case.samples.photos)

    def label(self, sample: int) -> Array:
        return self._masks.read(sample)

    def _channels_first(self, output: Array) -> Array:
        while output.ndim > 3 and output.shape[0] == 1:
            output = output[0]
        if output.ndim == 2:
            return output[None]
        if output.ndim != 3:
            raise DataError(f"it has the shape {list(output.shape)}. Have `postprocess` return {_WANTED}.")
        first, middle, last = output.shape
        frame = self.case.samples.photos.frame
        if frame is None:
            is_last = last < first
        else:
            # The pixels' axes are those in the input's proportions. Where both pairs are, follow the input.
            skews = [
                abs(np.log(h / w * frame.width / frame.height)) for h, w in ((first, middle), (middle, last))
            ]
            is_last = frame.channels_last if skews[0] == skews[1] else skews[0] < skews[1]
        return np.moveaxis(output, -1, 0) if is_last else output

    def prepare(self, returned: Sequence[Any]) -> None:
        if self.case.settings.postprocess is None and len(self._channels_first(returned[0])) == 1:
            self._threshold = threshold_for(returned)

    def from_output(self, output: Array) -> Array:
        scores = self._channels_first(output)
        return decided(scores[0], self._threshold) if len(scores) == 1 else np.asarray(scores.argmax(axis=0))

    def answer(self, returned: Any) -> Array:
        mask = numbers(returned, _WANTED)
        mask = np.squeeze(mask) if mask.ndim > 2 else mask
        if mask.ndim != 2 or not mask.size:
            raise DataError(f"it has the shape {list(np.shape(returned))}. Return {_WANTED}.")
        has_fractions = mask.dtype.kind == "f" and (mask != np.rint(mask)).any()
        if has_fractions or mask.min() < 0 or int(mask.max()) >= _MOST_CLASSES:
            raise DataError(f"it holds values from {mask.min()} to {mask.max()}. Return {_WANTED}.")
        return mask.astype(np.int16)

    def agreement(self, before: Answers, after: Answers, samples: Sequence[int]) -> TaskAgreement:
        by_sample, changes, had, lost = {}, {}, Counter[int](), Counter[int]()
        for sample in samples:
            old, new = before[sample], after[sample]
            if old.shape != new.shape:
                raise DataError(f"Sample {sample} has masks of {list(old.shape)} and {list(new.shape)}.")
            by_sample[sample] = overlap = _overlap(old, new)
            pixels = np.bincount(old.ravel(), minlength=overlap.shape[1])
            present = np.flatnonzero(pixels >= max(_LEAST_PIXELS, _LEAST_SHARE * old.size))
            had.update(present.tolist())
            lost.update(present[overlap[0, present] < _LEAST_KEPT * pixels[present]].tolist())
            if _mean_without_specks(overlap) < _UNCHANGED_IOU:
                share = 1 - overlap[0].sum() / old.size
                changes[sample] = AnswerChange(share, f"{share:.1%} of the pixels changed class")
        overlaps = _Overlaps(by_sample)
        value, interval = self.jackknifed(lambda some: _mean_without_specks(overlaps.total(some)), samples)
        both, either = overlaps.total(samples)
        worst = int(np.argmax((either - both) / np.sqrt(np.maximum(either, 1))))
        text = f"{self.class_name(worst)} overlaps by {both[worst] / max(either[worst], 1):.3f}"
        return TaskAgreement(value, interval, changes, text, had, lost)

    def scorer(self, answers: Answers, truth: Answers | None = None) -> Scorer:
        if truth is not None:
            return _Overlaps({n: _overlap(truth[n], answers[n]) for n in answers if n in truth})
        return _Overlaps({sample: self._against_label(sample, answers[sample]) for sample in answers})

    def _against_label(self, sample: int, answer: Array) -> Array:
        """At the label's own size. What a crop cut off is left out."""
        label = self._masks.read(sample)
        rows, columns = self.case.samples.photos.placement(sample).cells(label.shape, answer.shape)
        seen = label[np.ix_(rows >= 0, columns >= 0)]
        found, labelled = answer[np.ix_(rows[rows >= 0], columns[columns >= 0])], seen != UNLABELLED
        return _overlap(seen[labelled], found[labelled])

    def compact(self, answer: Array) -> Array:
        step = -(-max(answer.shape) // _KEPT_SIDE)
        return answer[::step, ::step]

    def doubts(self, answers: Answers) -> list[str]:
        first = next(iter(answers.values())).flat[0]
        if any((mask != first).any() for mask in answers.values()):
            return []
        return [f"float gives every pixel {self.class_name(first)}. Check the samples and their scaling."]
