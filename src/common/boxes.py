"""What every detector's output becomes. Corners are left, top, right, bottom, in pixels of the upright image."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

Box = tuple[float, float, float, float]
# From images (n, 3, height, width): scores (n, queries, categories), and boxes (n, queries, 4) as centre and sides
# in shares of the image.
Queries = Callable[[np.ndarray], Sequence[np.ndarray]]
BIRD = "bird"
MAX_BOXES = 100  # as many as COCO's measures take
# RT-DETR's published weights spell some COCO classes as PASCAL VOC did.
SPELLINGS = {
    "birds": BIRD, "motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv",
}  # fmt: skip
NO_BIRDS = re.compile(
    r"(person|people|human|vehicle|deer|elk|moose|boar|fox|coyote|wolf|dog|bobcat|lynx|bear|badger|marten|otter|skunk"
    r"|raccoon|opossum|possum|squirrel|chipmunk|rabbit|hare|hedgehog|rodent|mouse|cow|cattle|sheep|goat|horse|mammal)$"
    r"(?<!titmouse)(?<!killdeer)|^(car|cat|domesticcat|rat|pig|bat|insect|reptile)$"
)


@dataclass(frozen=True, eq=False)
class Boxes:
    """Highest score first. `labels` are positions in `categories`."""

    corners: np.ndarray  # (boxes, 4)
    scores: np.ndarray
    labels: np.ndarray
    categories: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.labels[chosen], self.categories)

    def birds(self, min_score: float = 0) -> "Boxes":
        return self[are_birds(self.categories)[self.labels] & (self.scores >= min_score)]

    def moved(self, scale: Sequence[float] = (1, 1), shift: Sequence[float] = (0, 0)) -> "Boxes":
        return replace(self, corners=self.corners * np.tile(scale, 2) + np.tile(shift, 2))

    def nms(self, max_iou: float, max_inside: float = 1) -> "Boxes":
        """NMS: without those that overlap a surer box of their category too much, or lie too far inside it."""
        kept = list[int]()
        sizes = areas(self.corners)
        for at in range(len(self)):
            rivals = np.array(kept, int)[self.labels[kept] == self.labels[at]]
            shared = shared_areas(self.corners[rivals], self.corners[at])
            if not np.any(
                (shared > max_iou * (sizes[rivals] + sizes[at] - shared)) | (shared > max_inside * sizes[at] + 1e-6)
            ):
                kept.append(at)
        return self[np.array(kept, int)]

    def weighted_box_fusion(self, max_iou: float) -> "Boxes":
        """NMS, with each kept box at the weighted mean of itself and its duplicates, which evens out their errors."""
        kept = self.nms(max_iou)
        shared = shared_areas(kept.corners[:, None], self.corners)
        overlaps = shared > max_iou * (areas(kept.corners)[:, None] + areas(self.corners) - shared)
        weights = overlaps * (kept.labels[:, None] == self.labels) * self.scores**2
        return replace(kept, corners=weights @ self.corners / weights.sum(axis=1, keepdims=True))


def category_key(name: str) -> str:
    """The same for every spelling of a category."""
    plain = "".join(filter(str.isalnum, name.casefold()))
    return SPELLINGS.get(plain, plain)


def are_birds(categories: Sequence[str]) -> np.ndarray:
    """Where no category is called bird, all are taken for kinds of bird, except what else camera traps see."""
    keys = list(map(category_key, categories))
    return np.array([key == BIRD if BIRD in keys else not NO_BIRDS.search(key) for key in keys], bool)


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(min=0).prod(axis=-1)


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return areas(np.concatenate([np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]], axis=-1))


def as_coco(corners: np.ndarray) -> np.ndarray:
    """Left, top, width, height."""
    return np.concatenate([corners[..., :2], corners[..., 2:] - corners[..., :2]], axis=-1)


def joined(parts: Sequence[Boxes]) -> Boxes:
    corners, scores, labels = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("corners", "scores", "labels")
    )
    return Boxes(corners, scores, labels, parts[0].categories)[np.argsort(-scores, kind="stable")]


@dataclass(frozen=True)
class Decoding:
    """With `duplicate_iou`, weighted box fusion joins duplicates, and `flip_tta` adds the mirror image's boxes."""

    duplicate_iou: float | None = None
    flip_tta: bool = True


def boxes_from_queries(
    ask: Queries, pixels: np.ndarray, sizes: Sequence[tuple[int, int]], categories: tuple[str, ...], decoding: Decoding
) -> list[Boxes]:
    """`pixels` is a batch of images, and `sizes` has each one's width and height from before it was resized."""
    scores, centred = ask(pixels)
    if decoding.duplicate_iou is not None and decoding.flip_tta:
        more, mirrored = ask(pixels[..., ::-1].copy())
        scores = np.concatenate([scores, more], axis=1)
        centred = np.concatenate([centred, mirrored * [-1, 1, 1, 1] + [1, 0, 0, 0]], axis=1)
    found = [_best_boxes(*each, categories) for each in zip(scores, centred, sizes, strict=True)]
    if decoding.duplicate_iou is None:
        return found
    return [boxes.weighted_box_fusion(decoding.duplicate_iou) for boxes in found]


def _best_boxes(scores: np.ndarray, centred: np.ndarray, size: tuple[int, int], categories: tuple[str, ...]) -> Boxes:
    queries, labels = np.unravel_index(np.argsort(-scores, axis=None, kind="stable")[:MAX_BOXES], scores.shape)
    middles, sides = np.split(centred[queries].astype(float), 2, axis=1)
    corners = np.concatenate([middles - sides / 2, middles + sides / 2], axis=1).clip(0, 1) * np.tile(size, 2)
    boxes = Boxes(corners, scores[queries, labels].astype(float), labels, categories)
    return boxes[(boxes.scores > 0) & (areas(corners) > 0)]


def fitted_size(size: tuple[int, int], side_px: int, *, keeps_shape: bool) -> tuple[int, int]:
    """What a detector resizes an image to: a square, or `side_px` on the shorter side."""
    if not keeps_shape:
        return side_px, side_px
    scale = side_px / max(min(size), 0.6 * max(size))  # DETR's 800 by at most 1,333
    return max(round(size[0] * scale), 32), max(round(size[1] * scale), 32)
