"""Where each sample's photo lies in the model's input, so that boxes and masks can be mapped back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regression.core.errors import DataError
from regression.core.files import natural_order
from regression.core.result import Array, TensorSpec
from regression.samples import files, images
from regression.samples.sample_set import SampleSet


class ImageInput(NamedTuple):
    """The input that takes an image."""

    name: str
    height: int
    width: int
    channels_last: bool


def frame_of(inputs: Iterable[TensorSpec]) -> ImageInput | None:
    for name, shape, _ in inputs:
        axes = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
        if len(axes) == 3 and axes[0] in (1, 3) and min(axes[1:]) > 1:
            return ImageInput(name, axes[1], axes[2], channels_last=False)
        if len(axes) == 3 and axes[2] in (1, 3) and min(axes[:2]) > 1:
            return ImageInput(name, axes[0], axes[1], channels_last=True)
    return None


class PhotoPlacement(NamedTuple):
    """The photo's corner and size, as fractions of the input. After a crop it reaches beyond the input."""

    left: float = 0
    top: float = 0
    width: float = 1
    height: float = 1

    def to_photo(self, corners: Array, size: Sequence[float]) -> Array:
        """Rows of x1, y1, x2, y2, for a photo of this width and height. Nothing lies in the bars."""
        fractions = (corners - np.tile(self[:2], 2)) / np.tile(self[2:], 2)
        has_bars = min(self.width, self.height) < 1
        return np.asarray((fractions.clip(0, 1) if has_bars else fractions) * np.tile(size, 2))

    def to_input(self, corners: Array, size: Sequence[float]) -> Array:
        return np.asarray(corners / np.tile(size, 2) * np.tile(self[2:], 2) + np.tile(self[:2], 2))

    def cells(self, photo: Sequence[int], grid: Sequence[int]) -> tuple[Array, Array]:
        """For each row and column of the photo, that of a grid over the input, or -1 outside it."""

        def along(start: float, length: float, pixels: int, cells: int) -> Array:
            found = np.floor((start + (np.arange(pixels) + 0.5) / pixels * length) * cells).astype(np.intp)
            return np.where((found >= 0) & (found < cells), found, -1)

        rows = along(self.top, self.height, photo[0], grid[0])
        return rows, along(self.left, self.width, photo[1], grid[1])


class Photos:
    def __init__(self, samples: SampleSet, frame: ImageInput | None, fit: str) -> None:
        self._samples, self.frame, self._fit = samples, frame, fit
        self.count = samples.count
        self._sizes: dict[int, tuple[int, int]] = {}

    def file(self, sample: int) -> Path | None:
        """None unless the sample has a file of its own, by whose name its label can be found."""
        path = self._samples.file(sample)
        neighbours = (other for other in (sample - 1, sample + 1) if 0 <= other < self.count)
        if path is None or any(self._samples.file(other) == path for other in neighbours):
            return None
        return path if self.count > 1 or path.suffix.lower() in files.IMAGES else None

    def size(self, sample: int) -> tuple[int, int] | None:
        """The width and height of an image file, once upright."""
        path = self.file(sample)
        if sample not in self._sizes and path and path.suffix.lower() in files.IMAGES:
            self._sizes[sample] = images.upright_size(path)
        return self._sizes.get(sample)

    def placement(self, sample: int) -> PhotoPlacement:
        frame = self.frame
        if self._fit == "stretch" or frame is None or (size := self.size(sample)) is None:
            return PhotoPlacement()
        width, height = frame.width, frame.height
        if self._fit == "letterbox":
            return PhotoPlacement(*np.divide(images.letterbox(size, (width, height)), [width, height] * 2))
        gain = max(width / size[0], height / size[1])
        covered = max(size[0] * gain / width, 1), max(size[1] * gain / height, 1)
        return PhotoPlacement((1 - covered[0]) / 2, (1 - covered[1]) / 2, *covered)

    def paired(self, names: Sequence[str], where: Path) -> list[int | None]:
        """For each sample, which of these file names is its label's. Arrays pair in the names' order."""
        paths = [self.file(sample) for sample in range(self.count)]
        if None in paths:
            if len(names) != self.count:
                raise DataError(
                    f"{where} has labels for {len(names):,} images, and the {self.count:,} samples have no "
                    "file names to find theirs by. Give each sample a file, or one label each, in order."
                )
            in_order = sorted(range(len(names)), key=lambda index: natural_order(names[index]))
            return list(in_order)
        labelled = [Path(name.replace("\\", "/").casefold()).with_suffix("") for name in names]
        by_stem: dict[str, list[int]] = {}
        for index, label in enumerate(labelled):
            by_stem.setdefault(label.name, []).append(index)
        found: list[int | None] = []
        for path in filter(None, paths):
            same = by_stem.get(path.stem.casefold(), [])
            if len(same) > 1:  # Then their folders must tell them apart.
                folder = path.parent.name.casefold()
                if len(same := [index for index in same if labelled[index].parent.name == folder]) != 1:
                    raise DataError(f"{where} has several labels named like {path}. Give each its own name.")
            found.append(same[0] if same else None)
        return found
