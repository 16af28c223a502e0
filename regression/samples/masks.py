"""A folder of masks, each named like its sample and read when it is needed."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

import numpy as np

from regression.core.errors import DataError
from regression.core.result import Array
from regression.samples import files, images
from regression.samples.arrays import read_array
from regression.samples.photos import Photos

UNLABELLED = 255
_SUFFIXES = (".png", ".bmp", ".pgm", ".tif", ".tiff", ".npy")


class Masks:
    def __init__(self, folder: Path, photos: Photos) -> None:
        paths = [path for path in folder.rglob("[!.]*") if path.suffix.lower() in _SUFFIXES]
        if not paths:
            raise DataError(f"{folder} is no folder of masks ({', '.join(_SUFFIXES)}). Name one in `labels`.")
        self._paths = []
        names = [str(path.relative_to(folder)) for path in paths]
        for sample, index in enumerate(photos.paired(names, folder)):
            if index is None:
                raise DataError(f"{folder} has no mask named like {photos.file(sample)}. Give it that name.")
            self._paths.append(paths[index])

    @cached_property
    def _are_black_and_white(self) -> bool:
        """Then white is the one class, and not a pixel to leave out."""
        return all(np.isin(_stored(path), (0, UNLABELLED)).all() for path in self._paths)

    def read(self, sample: int) -> Array:
        """A class for each pixel, or `UNLABELLED`."""
        mask = _stored(self._paths[sample])
        return (mask > 0).astype(mask.dtype) if self._are_black_and_white else mask


def _stored(path: Path) -> Array:
    mask = np.asarray(
        images.upright(path) if path.suffix.lower() in files.IMAGES else read_array(path, "mask")
    )
    if mask.ndim == 3 and mask.shape[2] in (3, 4) and (mask[..., :3] == mask[..., :1]).all():
        mask = mask[..., 0]
    if mask.ndim != 2 or mask.dtype.kind not in "biu" or mask.min() < 0 or int(mask.max()) >= 1 << 15:
        raise DataError(
            f"{path} holds colours or other values than classes. Save it with a palette or in grey, so that "
            "each pixel is the number of its class."
        )
    return mask.astype(np.int16)
