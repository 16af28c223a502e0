"""What the page shows of a task: the measure by class, and the samples whose answers changed most."""

from __future__ import annotations

import base64
import colorsys
import io
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from regression.core.entry import ChangedSampleEntry, ClassEntry, ConfusionEntry, DrawnBoxEntry, TaskEntry
from regression.core.result import Array
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import CaseRun
from regression.verdict.tasks import boxes
from regression.verdict.tasks.classification import classes_of
from regression.verdict.tasks.detection import confident_score
from regression.verdict.tasks.measures import StageMeasures
from regression.verdict.tasks.task import Answers, Task

if TYPE_CHECKING:
    from PIL import Image

_SHOWN_SAMPLES = 4
_SHOWN_CLASSES = 100
_CONFUSED_CLASSES = 16
_SHOWN_BOXES = 40
_LONGEST_SIDE = 256


def describe(case: ModelCase, ran: CaseRun, measured: Mapping[str, StageMeasures]) -> TaskEntry | None:
    """For the stage that keeps least of float's answers, and of equals for the one that ran most."""
    changed = {
        run: agreement.changes
        for run in ran.in_order()
        if run.stage != "float" and run.stage in measured
        if (agreement := measured[run.stage].agreement(tuple(run.samples)))
    }
    if not (changed and case.settings.task and (task := measured["float"].task)):
        return None
    run = max(reversed(changed), key=lambda run: (len(changed[run]), run.count))
    samples, changes = run.shared_with(ran.stages["float"]), changed[run]
    sides = measured["float"], measured[run.stage]
    before, after = (side.answers.checked for side in sides)
    entry = TaskEntry(name=case.settings.task, stage=run.stage, changed=len(changes), samples=[])
    for sample in sorted(changes, key=lambda sample: -changes[sample].size)[:_SHOWN_SAMPLES]:
        shown = ChangedSampleEntry(sample=sample, change=changes[sample].text)
        if file := case.samples.photos.file(sample):
            shown["file"] = file.name
        old, new = before[sample], after[sample]
        if case.settings.pictures and (photo := _photo(case, sample)):
            shown["photo"] = _as_url(photo, "jpeg")
        if case.settings.pictures and case.settings.task == "detection":
            shown["boxes"] = _boxes(task, old, new, confident_score(before, after, samples))
        elif case.settings.pictures and case.settings.task == "segmentation":
            shown["masks"] = [_as_url(_coloured(mask), "png") for mask in (old, new, (old != new) * -1)]
        entry["samples"].append(shown)
    if task.measures:
        entry["measure"] = task.measures[0] + ("" if case.has_labels else " against float")
        entry["by_class"] = _by_class(task, sides, samples)
    if case.settings.task == "classification":
        entry["confusion"] = _confusion(case, task, before, after, samples)
    return entry


def _by_class(task: Task, sides: tuple[StageMeasures, StageMeasures], samples: list[int]) -> list[ClassEntry]:
    """Those that fell most come first."""
    before, after = ((side.scorer or side.new_scorer()).by_class(samples) for side in sides)
    order = sorted(before | after, key=lambda index: (after.get(index, 0) - before.get(index, 0), index))
    return [
        ClassEntry(name=task.class_name(index), before=before.get(index), after=after.get(index))
        for index in order[:_SHOWN_CLASSES]
    ]


def _confusion(
    case: ModelCase, task: Task, before: Answers, after: Answers, samples: list[int]
) -> ConfusionEntry:
    in_float, found = classes_of(before, samples), classes_of(after, samples)
    truth = in_float if case.labels is None else case.labels[samples]
    wrong = Counter(np.concatenate([truth[truth != found], found[truth != found]]).tolist())
    shown = sorted(sorted(np.union1d(truth, found).tolist(), key=lambda one: -wrong[one])[:_CONFUSED_CLASSES])
    return ConfusionEntry(
        truth="float" if case.labels is None else "label",
        classes=[task.class_name(index).removeprefix("class ") for index in shown],
        counts=[[int(np.sum((truth == row) & (found == column))) for column in shown] for row in shown],
    )


def _boxes(task: Task, old: Array, new: Array, confident: float) -> list[DrawnBoxEntry]:
    """Those that came or went, and then the other confident ones."""
    pairing = boxes.pair(old, new, confident)
    kinds = {
        "lost": old[pairing.lost],
        "gained": new[pairing.gained],
        "float": np.delete(old, pairing.lost, axis=0),
        "stage": np.delete(new, pairing.gained, axis=0),
    }
    return [
        DrawnBoxEntry(
            kind=kind,
            corners=row[:4].round(3).tolist(),
            text=f"{task.class_name(int(row[boxes.CLASS]))} {row[boxes.SCORE]:.2f}",
        )
        for kind, rows in kinds.items()
        for row in rows[rows[:, boxes.SCORE] >= confident][:_SHOWN_BOXES]
    ]


def _photo(case: ModelCase, sample: int) -> Image.Image | None:
    """The input as the model saw it, with each channel spread over the whole range."""
    from PIL import Image

    if (frame := case.samples.photos.frame) is None:
        return None
    values = case.samples.take([sample])[frame.name].astype(np.float32)
    values = values.reshape(values.shape[-3:])
    values = values if frame.channels_last else np.moveaxis(values, 0, -1)
    if case.settings.images and case.settings.images.channel_order == "bgr":
        values = values[..., ::-1]
    values = (values - values.min(axis=(0, 1))) / np.maximum(np.ptp(values, axis=(0, 1)), 1e-12)
    image = Image.fromarray(np.broadcast_to(values * 255, (*values.shape[:2], 3)).astype(np.uint8))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


def _coloured(mask: Array) -> Image.Image:
    """Class 0 is dark, and -1, which marks a difference, is white."""
    from PIL import Image

    # Steps of the golden ratio keep the hues of any few classes apart.
    hues = [colorsys.hsv_to_rgb(index * 0.618 % 1, 0.65, 0.95) for index in range(1, int(mask.max()) + 1)]
    colours = (np.array([(0.1, 0.1, 0.1), *hues, (1, 1, 1)]) * 255).astype(np.uint8)
    image = Image.fromarray(colours[mask])
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.NEAREST)
    return image


def _as_url(image: Image.Image, kind: str) -> str:
    with io.BytesIO() as buffer:
        image.save(buffer, kind)
        return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
