"""Training examples for a detector, and their augmentations, including TH-Birds' blur and branches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import uniform_filter
from torch.utils.data import Dataset
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from ..common.boxes import are_birds
from ..data import EXAMPLE, Example, Seed
from ..formats.coco import Photo
from ..media.images import read_photo
from ..schema import BoxAugment

MAX_BOXES = 300
NO_BOX = -1
MIN_BOX_PX = 2
CROP_TRIALS = 10  # with torchvision's default of 40, failed crops of small birds take half of the loader's time
GREY = (124, 116, 104)

MIN_BIRD_PX = 25
BARK = np.array([87.35, 89.24, 82.97])
BARK_GRAIN = np.array([2.487, 2.497, 2.435])
BARK_SPREAD = 43.0  # the standard deviation of lightness among the measured barks
BARK_TINT = 8.0  # the standard deviation of each channel around that lightness
THICKNESS = 0.1  # of the bird's shorter side
THICKNESS_DEVIATION_PX = 1.0
STEP_PX = 8


def with_field_effects(
    pixels: np.ndarray, birds: np.ndarray, settings: BoxAugment, rng: np.random.Generator
) -> np.ndarray:
    """Add random blur and branches over the birds. Each has its own random stream, so one never affects the other."""
    for_blur, for_branches = rng.spawn(2)
    for box in birds:
        if settings.blur and for_blur.random() < settings.blur_p:
            blur = draw_blur(for_blur, box, settings.blur_reach, settings.motion_p)
            pixels = blurred(pixels, blur)
    for box in birds:
        if settings.branches and for_branches.random() < settings.branches_p:
            pixels = with_branches(pixels, draw_branches(for_branches, box, settings.branch_colours))
    return pixels


def with_standard_augmentations(
    image: Image.Image, corners: np.ndarray, size: tuple[int, int], settings: BoxAugment, rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """Expand, crop, flip, resize to `size` and jitter colours. A box whose centre is cropped away gets zero area."""
    changes = v2.Compose(
        [
            v2.RandomZoomOut(GREY, settings.expand_ratio, settings.expand_p),
            v2.RandomApply([v2.RandomIoUCrop(trials=CROP_TRIALS)], settings.crop_p if len(corners) else 0),
            v2.RandomHorizontalFlip(settings.flip_p),
            v2.Resize(size[::-1]),
            v2.RandomPhotometricDistort(p=settings.colour_p),
        ]
    )
    boxes = BoundingBoxes(torch.tensor(corners, dtype=torch.float32), format="XYXY", canvas_size=image.size[::-1])
    with torch.random.fork_rng(devices=[]):  # torchvision draws from torch's global state
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        image, boxes = changes(image, boxes)
    return image, boxes.numpy()


class BoxDataset(Dataset[Example]):
    """A dataset of augmented photos: a uint8 `image`, normalised cxcywh `boxes`, and `labels` padded with NO_BOX."""

    def __init__(
        self,
        photos: Sequence[Photo],
        labels: Mapping[str, int],
        size_px: int,
        settings: BoxAugment,
        seed: Seed,
        count: int,
    ) -> None:
        self.photos = photos
        self.labels = labels
        self.size_px = size_px
        self.settings = settings
        self.seed = seed
        self.count = count
        self.bird_keys = set(np.array(list(labels))[are_birds(list(labels))].tolist())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        side = self.size_px
        places = [(0, 0, side, side)]
        chosen = [(key[0] * self.count + key[1]) % len(self.photos)]
        if rng.random() < self.settings.mosaic_p:
            x, y = (side * rng.uniform(0.4, 0.6, 2)).astype(int).tolist()
            places = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
            chosen += rng.integers(len(self.photos), size=3).tolist()
        canvas = Image.new("RGB", (side, side))
        corners = []
        labels = []
        for (left, top, right, bottom), index in zip(places, chosen, strict=True):
            image, photo_corners, photo_labels = self._augment(self.photos[index], (right - left, bottom - top), rng)
            canvas.paste(image, (left, top))
            corners.append(photo_corners + np.array([left, top, left, top]))
            labels.append(photo_labels)
        first, last = np.split(np.concatenate(corners)[:MAX_BOXES] / side, 2, axis=1)
        padding = MAX_BOXES - len(first)
        return {
            "image": np.asarray(canvas).transpose(2, 0, 1).copy(),
            "boxes": np.pad(np.c_[(first + last) / 2, last - first], ((0, padding), (0, 0))).astype(np.float32),
            "labels": np.pad(np.concatenate(labels)[:MAX_BOXES], (0, padding), constant_values=NO_BOX),
        }

    def _augment(
        self, photo: Photo, size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Image.Image, np.ndarray, np.ndarray]:
        image = read_photo(photo.path, 2 * self.size_px)
        single = np.flatnonzero(~photo.crowd)
        corners = photo.corners[single] * np.tile(np.divide(image.size, photo.size), 2)
        keys = [photo.categories[row] for row in single]
        birds = corners[np.array([key in self.bird_keys for key in keys], bool)]
        image = Image.fromarray(with_field_effects(np.asarray(image), birds, self.settings, rng))
        image, corners = with_standard_augmentations(image, corners, size, self.settings, rng)
        kept = (corners[:, 2:] - corners[:, :2]).min(axis=1, initial=np.inf) >= MIN_BOX_PX
        return image, corners[kept], np.array([self.labels[key] for key in keys], np.int64)[kept]


# --- The augmentations of TH-Birds: stochastic blur and random branches
# Each is sampled from a seeded generator, then applied to uint8 pixels (height, width, 3). Boxes stay the same.


@dataclass(frozen=True)
class Blur:
    area: tuple[int, int, int, int]  # left, top, right, bottom
    kernel: tuple[int, int]  # height, width


@dataclass(frozen=True, eq=False)
class Branch:
    start: np.ndarray  # x, y
    end: np.ndarray
    thicknesses: np.ndarray  # at even steps from start to end
    colour: np.ndarray
    grain_seed: int


def draw_blur(rng: np.random.Generator, box: np.ndarray, reach: float, motion_p: float) -> Blur:
    """Sample a blur over at least half of each side of `box`. Its radius k is at most `reach` times the bird's size."""
    sides = box[2:] - box[:2]
    area_sides = sides * rng.uniform(0.5, 1, 2)
    first = box[:2] + rng.uniform(0, 1, 2) * (sides - area_sides)
    k = int(rng.integers(1, max(round(reach * np.sqrt(sides.prod())), 1) + 1))
    left, top, right, bottom = np.r_[np.floor(first), np.ceil(first + area_sides)].astype(int).tolist()
    return Blur((left, top, right, bottom), (1, 4 * k + 1) if rng.random() < motion_p else (2 * k + 1, 2 * k + 1))


def blurred(pixels: np.ndarray, blur: Blur) -> np.ndarray:
    """Return a copy of the pixels with a mean filter applied to the blur's area."""
    left, top, right, bottom = blur.area
    margin = max(blur.kernel)
    x = max(left - margin, 0)
    y = max(top - margin, 0)
    result = pixels.copy()
    around = uniform_filter(pixels[y : bottom + margin, x : right + margin].astype(np.float32), (*blur.kernel, 1))
    result[top:bottom, left:right] = around[top - y : bottom - y, left - x : right - x].round()
    return result


def draw_branches(rng: np.random.Generator, box: np.ndarray, colours: Literal["grey", "varied"]) -> list[Branch]:
    """Sample two or three random branches that end inside `box`, or none for a small bird."""
    sides = box[2:] - box[:2]
    branches = []
    for _ in range(rng.integers(2, 4) if sides.min() > MIN_BIRD_PX else 0):
        centre = rng.uniform(box[:2], box[2:])
        slope = np.tan(rng.uniform(-1.5, 1.5))
        ends = []
        for side in (box[0], box[2]):
            x = centre[0] + (side - centre[0]) * rng.uniform(0.5, 1)
            y = np.clip(centre[1] + slope * (x - centre[0]), box[1], box[3])
            ends.append(np.array([centre[0] + (y - centre[1]) / slope if y in box[1::2] and slope else x, y]))
        steps = 2 + int(np.linalg.norm(ends[1] - ends[0]) / STEP_PX)
        thicknesses = rng.normal(THICKNESS * sides.min() * rng.uniform(0.6, 1.2), THICKNESS_DEVIATION_PX, steps)
        colour = BARK + (rng.normal(0, BARK_SPREAD) + rng.normal(0, BARK_TINT, 3) if colours == "varied" else 0)
        branches.append(
            Branch(ends[0], ends[1], thicknesses.clip(1, sides.min() / 4), colour, int(rng.integers(2**32)))
        )
    return branches


def with_branches(pixels: np.ndarray, branches: list[Branch]) -> np.ndarray:
    """Return a copy of the pixels with the branches painted on."""
    result = pixels.copy()
    for branch in branches:
        reach = branch.thicknesses.max() / 2
        along = branch.end - branch.start
        left, top = np.maximum(np.minimum(branch.start, branch.end) - reach, 0).astype(int)
        right, bottom = (np.maximum(branch.start, branch.end) + reach + 1).astype(int)
        part = result[top:bottom, left:right]
        y, x = np.ogrid[: part.shape[0], : part.shape[1]]
        x = x + left + 0.5 - branch.start[0]
        y = y + top + 0.5 - branch.start[1]
        share = ((x * along[0] + y * along[1]) / max(along @ along, 1e-9)).clip(0, 1)
        thickness = np.interp(share, np.linspace(0, 1, len(branch.thicknesses)), branch.thicknesses)
        covered = np.hypot(x - share * along[0], y - share * along[1]) <= thickness / 2
        grain = np.random.default_rng(branch.grain_seed).normal(0, BARK_GRAIN, (covered.sum(), 3))
        part[covered] = (branch.colour + grain).clip(0, 255).round()
    return result
