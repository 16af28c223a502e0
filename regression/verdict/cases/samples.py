"""A case's samples and labels, fitted to its model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from regression import samples
from regression.core import cache
from regression.core.errors import DataError, SettingsError
from regression.core.phrases import plural
from regression.core.result import Array
from regression.model.interface import Interface
from regression.samples import preprocessing
from regression.samples.labels import load_stored
from regression.verdict.cases.case import Case

if TYPE_CHECKING:
    from regression.samples.photos import Photos


class CaseSamples:
    def __init__(self, case: Case, interface: Interface) -> None:
        self._case, self._interface = case, interface
        self._has_classes = case.settings.task in (None, "classification")
        self._preprocess = self._find_preprocess()
        self._calibration: samples.Loaded | None = None
        self._loaded = self._load_inputs()
        self.inputs, self.published_outputs = self._loaded.inputs, self._loaded.expected
        self.count, self.take = self.inputs.count, self.inputs.take

    def _find_preprocess(self) -> preprocessing.Preprocess | None:
        case, settings = self._case, self._case.settings
        if settings.preprocess is None:
            return None
        if settings.inputs is None or "inputs" in case.objects:
            raise SettingsError("`preprocess` turns files into inputs. Name the recordings in `inputs`.")
        return preprocessing.find(case.objects.get("preprocess") or settings.preprocess, case.resolve)

    def _load(self, key: str) -> samples.Loaded:
        case, interface = self._case, self._interface
        if key in case.objects:
            given = samples.SampleSet.of(interface.prepare(case.objects[key]))
            return samples.Loaded(given, {}, summary=f"{plural(given.count, 'sample')} from Python")
        labels = None if "labels" in case.objects else case.settings.labels
        loaded = samples.load(
            getattr(case.settings, key),
            interface.declared.inputs,
            resolve=case.resolve,
            options=case.settings,
            shapes=interface.known_shapes,
            optional=interface.state,
            outputs=interface.declared.outputs,
            aliases=interface.input_aliases,
            preprocess=self._preprocess,
            not_samples=[case.resolve(labels)] if isinstance(labels, str) else [],
            labelled=key == "inputs" and case.settings.labels is None and self._has_classes,
        )
        return loaded._replace(inputs=loaded.inputs.prepared(interface.prepare))

    def _load_inputs(self) -> samples.Loaded:
        interface, settings = self._interface, self._case.settings
        if settings.inputs is not None:
            return self._load("inputs")
        self._load_calibration()  # it may settle dynamic dimensions
        specs = [spec for spec in interface.inputs if spec.name not in interface.state]
        generated = samples.SampleSet.of(samples.generate(specs, settings.random_samples))
        summary = f"{plural(generated.count, 'random sample')}, since the case names no `inputs`"
        return samples.Loaded(generated.prepared(interface.prepare), {}, summary=summary)

    def _load_calibration(self) -> samples.Loaded | None:
        if self._calibration is None and self._case.settings.calibration is not None:
            self._calibration = self._load("calibration")
        return self._calibration

    def calibration(self) -> samples.SampleSet:
        return (self._load_calibration() or self._loaded).inputs

    @property
    def summaries(self) -> dict[str, str]:
        """What was read, by case key. Calibration samples are among it once something has asked for them."""
        loaded = {"inputs": self._loaded, "calibration": self._calibration}
        return {key: found.summary for key, found in loaded.items() if found}

    @cached_property
    def photos(self) -> Photos:
        from regression.samples.photos import Photos, frame_of

        images = self._case.settings.images
        return Photos(self.inputs, frame_of(self._interface.inputs), images.fit if images else "stretch")

    @cached_property
    def labels(self) -> Array | None:
        """Class indices. With no task, labels of any other kind are for the case's `metrics`."""
        try:
            return self._classes() if self._has_classes else None
        except DataError:
            if self._case.settings.metrics and not self._case.settings.task:
                return None
            raise

    @cached_property
    def stored_labels(self) -> Sequence[Any] | Array:
        case = self._case
        if self.labels is not None:
            return self.labels
        if "labels" not in case.objects:
            return load_stored(case.resolve(str(case.settings.labels)), self.count)
        if len(given := case.objects["labels"]) != self.count:
            raise DataError(f"Give {self.count} labels, one per sample; found {len(given)}.")
        return list(given)

    def _classes(self) -> Array | None:
        case = self._case
        if "labels" in case.objects:
            labels = np.asarray(case.objects["labels"])
            if labels.shape != (self.count,) or labels.dtype.kind not in "iu":
                raise DataError(
                    f"Give {self.count} class indices as labels; found {labels.dtype} {list(labels.shape)}."
                )
            return labels
        path = case.file("labels")
        if path is None:
            return self._loaded.labels
        return samples.load_labels(path, self.count, case.settings.classes)

    @cached_property
    def hashes(self) -> dict[str, str]:
        hashes = {"inputs": cache.digest(self.inputs.fingerprint)}
        if self._preprocess:
            hashes["preprocess"] = self._preprocess.digest
        return hashes
