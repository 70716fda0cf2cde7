"""Which part of a picture to classify. Boxes are left, top, right, bottom in pixels. Pure functions."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .boxes import Box

MARGIN, LEAST_SIDE = 1.08, 0.15  # of the bird's longer side, and of the picture's shorter
LIKENESS = 0.4


def centre_box(size: tuple[int, int]) -> Box:
    (width, height), side = size, min(size)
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
    x, y = size[0] / attention.shape[1], size[1] / attention.shape[0]
    return squared((columns.start * x, rows.start * y, columns.stop * x, rows.stop * y), size, LEAST_SIDE * min(size))


def squared(box: Sequence[float], size: tuple[int, int], least_px: float = 16) -> Box:
    """A square around `box` with a margin, moved into the picture, and cut only where it is larger than that."""
    corners = np.reshape(box, (2, 2))
    sides = np.minimum(max(MARGIN * np.ptp(corners, axis=0).max(), least_px), size)
    first = np.clip(corners.mean(axis=0) - sides / 2, 0, size - sides)
    left, top, right, bottom = np.r_[first, np.minimum(first + sides, size)].tolist()
    return left, top, right, bottom
