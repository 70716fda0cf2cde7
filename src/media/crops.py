"""Where to crop a photo so that the bird fills it. Pure functions."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..common.boxes import Box

MARGIN = 1.08  # of the bird's longer side
MIN_SIDE = 0.15  # of the image's shorter side
LIKENESS = 0.4


def centre_box(size: tuple[int, int]) -> Box:
    width, height = size
    side = min(size)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def bird_box(attention: np.ndarray, patches: np.ndarray, size: tuple[int, int]) -> Box:
    """Around the connected patches that look like those attended to. Attention alone would find only the head."""
    centred = patches - np.median(patches, axis=(0, 1))
    likeness = centred @ np.tensordot(attention, centred, 2)
    regions, count = ndimage.label(likeness >= LIKENESS * likeness.max(), np.ones((3, 3)))
    if not count:
        return centre_box(size)
    best = int(np.argmax(ndimage.sum_labels(attention, regions, range(1, count + 1))))
    rows, columns = ndimage.find_objects(regions)[best]
    x = size[0] / attention.shape[1]
    y = size[1] / attention.shape[0]
    return squared((columns.start * x, rows.start * y, columns.stop * x, rows.stop * y), size, MIN_SIDE * min(size))


def squared(box: Sequence[float], size: tuple[int, int], min_px: float = 16) -> Box:
    """A square around `box` with a margin, moved into the image, and cut only where it is larger than that."""
    corners = np.reshape(box, (2, 2))
    sides = np.minimum(max(MARGIN * np.ptp(corners, axis=0).max(), min_px), size)
    first = np.clip(corners.mean(axis=0) - sides / 2, 0, size - sides)
    left, top, right, bottom = np.r_[first, np.minimum(first + sides, size)].tolist()
    return left, top, right, bottom
