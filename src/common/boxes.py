"""Bounding boxes, the common output of all detectors: their geometry, NMS, fusion and decoding from DETR queries.

Corners are left, top, right, bottom, in pixels of the upright image.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

Box = tuple[float, float, float, float]
# A detector. It maps images (n, 3, height, width) to scores (n, queries, categories) and boxes (n, queries, 4).
# Each box is a centre, width and height, as fractions of the image's size.
Queries = Callable[[np.ndarray], Sequence[np.ndarray]]
BIRD = "bird"
DUPLICATE_IOU = 0.5
NESTED_SHARE = 0.85  # of the smaller box
LIKE_SIZE = 0.2  # a box with less of another's area may be a small bird in front of a large one
MAX_BOXES = 100  # the most that COCO's metrics count for one image
# RT-DETR's published weights spell some COCO classes as PASCAL VOC did.
SPELLINGS = {
    "birds": BIRD, "motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv",
}  # fmt: skip
NON_BIRD_CATEGORY = re.compile(
    r"(person|people|human|vehicle|deer|elk|moose|boar|fox|coyote|wolf|dog|bobcat|lynx|bear|badger|marten|otter|skunk"
    r"|raccoon|opossum|possum|squirrel|chipmunk|rabbit|hare|hedgehog|rodent|mouse|cow|cattle|sheep|goat|horse|mammal)$"
    r"(?<!titmouse)(?<!killdeer)|^(car|cat|domesticcat|rat|pig|bat|insect|reptile)$"
)


@dataclass(frozen=True, eq=False)
class Boxes:
    """The boxes detected in one image, in descending order of score. `labels` are indices into `categories`."""

    corners: np.ndarray  # (boxes, 4)
    scores: np.ndarray
    labels: np.ndarray
    categories: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.labels[chosen], self.categories)

    def birds(self, min_score: float = 0) -> "Boxes":
        """Return the boxes that are birds and score at least `min_score`."""
        return self[are_birds(self.categories)[self.labels] & (self.scores >= min_score)]

    def moved(self, scale: Sequence[float] = (1, 1), shift: Sequence[float] = (0, 0)) -> "Boxes":
        """Return the boxes multiplied by `scale` and then moved by `shift`, both given as (x, y)."""
        return replace(self, corners=self.corners * np.tile(scale, 2) + np.tile(shift, 2))

    def nms(self, max_iou: float, max_inside: float = 1) -> "Boxes":
        """Drop each box that overlaps a higher-scoring box of its category too much, or lies too far inside it."""
        kept = list[int]()
        sizes = areas(self.corners)
        for index in range(len(self)):
            rivals = np.array(kept, int)[self.labels[kept] == self.labels[index]]
            intersections = intersection_areas(self.corners[rivals], self.corners[index])
            if not np.any(
                (intersections > max_iou * (sizes[rivals] + sizes[index] - intersections))
                | (intersections > max_inside * sizes[index] + 1e-6)
            ):
                kept.append(index)
        return self[np.array(kept, int)]

    def distinct(self) -> "Boxes":
        """Keep one box for each object. A box within or around a better one of a like size is the same object again."""
        kept = list[int]()
        sizes = areas(self.corners)
        for index in range(len(self)):
            shared = intersection_areas(self.corners[kept], self.corners[index])
            smaller, larger = np.minimum(sizes[kept], sizes[index]), np.maximum(sizes[kept], sizes[index])
            is_nested = (shared > NESTED_SHARE * smaller) & (smaller > LIKE_SIZE * larger)
            if not np.any(is_nested | (shared > DUPLICATE_IOU * (smaller + larger - shared))):
                kept.append(index)
        return self[np.array(kept, int)]

    def people(self, min_score: float) -> "Boxes":
        are_people = np.array([category_key(name) in ("person", "people", "human") for name in self.categories])
        return self[are_people[self.labels] & (self.scores >= min_score)]

    def weighted_box_fusion(self, max_iou: float) -> "Boxes":
        """Apply NMS, then move each kept box to the weighted mean of itself and its duplicates, to even out errors."""
        kept = self.nms(max_iou)
        shared = intersection_areas(kept.corners[:, None], self.corners)
        overlaps = shared > max_iou * (areas(kept.corners)[:, None] + areas(self.corners) - shared)
        weights = overlaps * (kept.labels[:, None] == self.labels) * self.scores**2
        return replace(kept, corners=weights @ self.corners / weights.sum(axis=1, keepdims=True))


def category_key(name: str) -> str:
    """Normalise a category's name, so that all its spellings compare equal."""
    plain = "".join(filter(str.isalnum, name.casefold()))
    return SPELLINGS.get(plain, plain)


def are_birds(categories: Sequence[str]) -> np.ndarray:
    """Flag the bird categories: "bird" if it exists, otherwise all but the other usual subjects of camera traps."""
    keys = list(map(category_key, categories))
    return np.array([key == BIRD if BIRD in keys else not NON_BIRD_CATEGORY.search(key) for key in keys], bool)


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(min=0).prod(axis=-1)


def intersection_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the areas of intersection of two arrays of corners, which are broadcast against each other."""
    return areas(np.concatenate([np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]], axis=-1))


def as_coco(corners: np.ndarray) -> np.ndarray:
    """Convert corners to COCO's format: left, top, width, height."""
    return np.concatenate([corners[..., :2], corners[..., 2:] - corners[..., :2]], axis=-1)


def joined(parts: Sequence[Boxes]) -> Boxes:
    """Concatenate several sets of boxes, and sort them in descending order of score."""
    corners, scores, labels = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("corners", "scores", "labels")
    )
    return Boxes(corners, scores, labels, parts[0].categories)[np.argsort(-scores, kind="stable")]


@dataclass(frozen=True)
class Decoding:
    """Box decoding options: `duplicate_iou` turns on weighted box fusion, to which `flip_tta` adds mirrored boxes."""

    duplicate_iou: float | None = None
    flip_tta: bool = True


def boxes_from_queries(
    ask: Queries, pixels: np.ndarray, sizes: Sequence[tuple[int, int]], categories: tuple[str, ...], decoding: Decoding
) -> list[Boxes]:
    """Run the detector `ask` on a batch of images, and return their boxes, scaled to the original `sizes` (w, h)."""
    scores, centred = ask(pixels)
    if decoding.duplicate_iou is not None and decoding.flip_tta:
        mirrored_scores, mirrored = ask(pixels[..., ::-1].copy())
        scores = np.concatenate([scores, mirrored_scores], axis=1)
        centred = np.concatenate([centred, mirrored * [-1, 1, 1, 1] + [1, 0, 0, 0]], axis=1)
    detections = [_best_boxes(*outputs, categories) for outputs in zip(scores, centred, sizes, strict=True)]
    if decoding.duplicate_iou is None:
        return detections
    return [boxes.weighted_box_fusion(decoding.duplicate_iou) for boxes in detections]


def _best_boxes(scores: np.ndarray, centred: np.ndarray, size: tuple[int, int], categories: tuple[str, ...]) -> Boxes:
    """Return the `MAX_BOXES` highest-scoring boxes of one image, with their corners in pixels."""
    queries, labels = np.unravel_index(np.argsort(-scores, axis=None, kind="stable")[:MAX_BOXES], scores.shape)
    middles, sides = np.split(centred[queries].astype(float), 2, axis=1)
    corners = np.concatenate([middles - sides / 2, middles + sides / 2], axis=1).clip(0, 1) * np.tile(size, 2)
    boxes = Boxes(corners, scores[queries, labels].astype(float), labels, categories)
    return boxes[(boxes.scores > 0) & (areas(corners) > 0)]


def fitted_size(size: tuple[int, int], side_px: int, *, keeps_shape: bool) -> tuple[int, int]:
    """Return the size to which a detector resizes an image: a square, or at most `side_px` on the shorter side."""
    if not keeps_shape:
        return side_px, side_px
    scale = side_px / max(min(size), 0.6 * max(size))  # DETR's 800 by at most 1,333
    return max(round(size[0] * scale), 32), max(round(size[1] * scale), 32)
