"""Boxes with a score and a class. mAP is COCO's, from faster-coco-eval."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.samples import objects
from regression.verdict.tasks import boxes, intervals
from regression.verdict.tasks.boxes import CLASS, SCORE
from regression.verdict.tasks.task import AnswerChange, Answers, Scorer, Task, TaskAgreement, numbers

_WANTED = "rows of x1, y1, x2, y2, score and class, with the corners as fractions of the model's input"
_NEAR_THRESHOLD = 0.1
# Hardly any decoder's threshold is higher, so scores that all lie above this say nothing of it.
_HIGHEST_THRESHOLD = 0.7
_SURE_SCORE = 0.5
_LARGEST_FRACTION = 4


def confident_score(before: Answers, after: Answers, samples: Sequence[int]) -> float:
    """From here up, a box is clear of the decoder's threshold, which the lowest score of all gives away."""
    old, new = (np.concatenate([side[sample][:, SCORE] for sample in samples]) for side in (before, after))
    clear = min(old.min(initial=_HIGHEST_THRESHOLD), new.min(initial=_HIGHEST_THRESHOLD)) + _NEAR_THRESHOLD
    if not (old >= clear).any():  # Then all boxes count, or else nothing would be compared.
        return -np.inf if old.size else float(clear)
    # A decoder for mAP keeps many guesses, which rounding reshuffles and no application would act on.
    return float(max(clear, min(_SURE_SCORE, np.quantile(old[old >= clear], 0.75, method="lower"))))


def _records(sample: int, rows: Array, field: str) -> list[dict[str, Any]]:
    """As COCO lists them. `field` is what the fifth column holds."""
    return [
        {
            "image_id": sample,
            "category_id": int(index),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": max(x2 - x1, 0) * max(y2 - y1, 0),
            "iscrowd": 0,
            field: int(fifth) if field == "iscrowd" else fifth,
        }
        for x1, y1, x2, y2, fifth, index in rows.tolist()
    ]


class _AveragePrecision:
    """`truth` has a flag for a crowd where `found` has the score. Both are in the same units."""

    def __init__(self, found: Mapping[int, Array], truth: Mapping[int, Array]) -> None:
        from faster_coco_eval import COCO

        self._classes = sorted({int(index) for sample in found for index in truth[sample][:, CLASS]})
        self._sets = []
        for side, field in ((truth, "iscrowd"), (found, "score")):
            records = [record for sample in found for record in _records(sample, side[sample], field)]
            content = {
                "images": [{"id": sample} for sample in found],
                "categories": [{"id": index} for index in self._classes],
                "annotations": [record | {"id": number} for number, record in enumerate(records, 1)],
            }
            self._sets.append(COCO(content))
        self._ious: dict[tuple[int, int], Array] = {}
        self._known: dict[tuple[int, ...], dict[int, Array]] = {}

    def _remembered(self, compute: Callable[[int, int], Array], sample: int, index: int) -> Array:
        """An interval measures the same photos again and again, and their overlaps are half of the work."""
        if (sample, index) not in self._ious:
            self._ious[sample, index] = compute(sample, index)
        return self._ious[sample, index]

    def _precisions(self, samples: Sequence[int]) -> dict[int, Array]:
        """For each class that has an object, its average precision at each IoU from 0.5 to 0.95."""
        from faster_coco_eval import COCOeval_faster

        key = tuple(samples)
        if key not in self._known and self._classes:
            evaluation = COCOeval_faster(*self._sets, "bbox")
            chosen = evaluation.params
            chosen.imgIds, chosen.maxDets = list(samples), [100]
            chosen.areaRng, chosen.areaRngLbl = chosen.areaRng[:1], chosen.areaRngLbl[:1]
            evaluation.computeIoU = functools.partial(self._remembered, evaluation.computeIoU)
            evaluation.evaluate()
            evaluation.accumulate()
            by_class = evaluation.eval["precision"][:, :, :, 0, 0].mean(axis=1).T
            pairs = zip(self._classes, by_class, strict=True)
            self._known[key] = {index: by_iou for index, by_iou in pairs if by_iou[0] >= 0}
        return self._known.get(key, {})

    def values(self, samples: Sequence[int]) -> dict[str, float]:
        if not (found := list(self._precisions(samples).values())):
            return {}
        return {"map": float(np.mean(found)), "map50": float(np.mean(found, axis=0)[0])}

    def by_class(self, samples: Sequence[int]) -> dict[int, float]:
        return {index: float(by_iou.mean()) for index, by_iou in self._precisions(samples).items()}


class Detection(Task):
    measures = ("map", "map50")
    things = "confident boxes"
    jackknife_groups = 10

    @functools.cached_property
    def _labels(self) -> objects.Annotations:
        path = self.case.definition.file("labels")
        assert path is not None
        return objects.read(path, self.case.samples.photos, self.case.settings.classes)

    def label(self, sample: int) -> Array:
        """In the form of an answer, with a score of 1 and no crowds."""
        rows = self._labels.boxes[sample]
        rows = rows[rows[:, SCORE] == 0]
        corners = self.case.samples.photos.placement(sample).to_input(rows[:, :4], self._labels.sizes[sample])
        return np.column_stack([corners, np.ones(len(rows)), rows[:, CLASS]])

    def class_name(self, index: int) -> str:
        names = self._labels.names if self.case.has_labels else ()
        return names[index] if 0 <= index < len(names) else super().class_name(index)

    def prepare(self, returned: Sequence[Any]) -> None:
        corners = np.concatenate([self.answer(rows)[:, :4] for rows in returned])
        if corners.size and np.median(corners.max(axis=1)) > _LARGEST_FRACTION:
            raise DataError(f"its corners reach {corners.max():.0f}, as pixels would. Return {_WANTED}.")

    def answer(self, returned: Any) -> Array:
        rows = numbers(returned, _WANTED).astype(np.float64)
        if rows.size and (rows.shape[-1:] != (6,) or np.squeeze(rows).ndim > 2):
            raise DataError(f"it has the shape {list(rows.shape)}. Return {_WANTED}.")
        rows = rows.reshape(-1, 6)
        if not np.isfinite(rows).all() or (rows[:, CLASS] != np.rint(rows[:, CLASS])).any():
            raise DataError(f"it holds an infinity, or a class that is no whole number. Return {_WANTED}.")
        return rows

    def agreement(self, before: Answers, after: Answers, samples: Sequence[int]) -> TaskAgreement:
        confident = confident_score(before, after, samples)
        changes, kept, lost, gained = {}, Counter[int](), Counter[int](), 0
        for sample in samples:
            old, new = before[sample].astype(np.float64), after[sample].astype(np.float64)
            pairing = boxes.pair(old, new, confident)
            kept.update(map(int, old[pairing.kept, CLASS]))
            lost.update(map(int, old[pairing.lost, CLASS]))
            gained += len(pairing.gained)
            moved = {"lost": old[pairing.lost], "gained": new[pairing.gained]}
            if texts := [f"{verb} {self._listed(rows)}" for verb, rows in moved.items() if len(rows)]:
                size = sum(rows[:, SCORE].sum() for rows in moved.values())
                changes[sample] = AnswerChange(float(size), "; ".join(texts))
        total = kept.total() + lost.total() + gained
        value, interval = kept.total() / total if total else 1.0, intervals.of_share(kept.total(), total)
        text = (
            f"of the confident boxes, {kept.total():,} were kept, {lost.total():,} lost and {gained:,} gained"
        )
        return TaskAgreement(value, interval, changes, text, kept + lost, lost)

    def _listed(self, rows: Array) -> str:
        counts = Counter(self.class_name(int(index)) for index in rows[:, CLASS])
        return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.most_common(4))

    def scorer(self, answers: Answers, truth: Answers | None = None) -> Scorer:
        if truth is not None:
            shared = [sample for sample in answers if sample in truth]
            confident = confident_score(truth, truth, shared)
            as_labels = {sample: truth[sample].copy() for sample in shared}
            # As with a crowd, finding a doubtful box is neither right nor wrong.
            for rows in as_labels.values():
                rows[:, SCORE] = rows[:, SCORE] < confident
            return _AveragePrecision({sample: answers[sample] for sample in shared}, as_labels)
        labels, photos = self._labels, self.case.samples.photos
        found = {sample: rows.copy() for sample, rows in answers.items()}
        for sample, rows in found.items():
            rows[:, :4] = photos.placement(sample).to_photo(rows[:, :4], labels.sizes[sample])
        return _AveragePrecision(found, dict(enumerate(labels.boxes)))

    def compact(self, answer: Array) -> Array:
        return answer[np.argsort(-answer[:, SCORE], kind="stable")[:100]].astype(np.float16)

    def doubts(self, answers: Answers) -> list[str]:
        last = max((rows[:, CLASS].max(initial=-1) for rows in answers.values()), default=-1)
        if last < 0 and len(answers) == self.case.count:
            raise DataError(
                f"float finds nothing in any of the {len(answers):,} samples, so no stage can be judged. "
                "Check the samples, their scaling and `postprocess`."
            )
        if self.case.has_labels and 0 < len(self._labels.names) <= last:
            return [
                f"float finds class {last:.0f}, and the labels have {len(self._labels.names)} categories. "
                "If the model numbers them otherwise, list its names in order, as classes = [...]."
            ]
        return []
