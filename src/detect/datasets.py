"""Training examples for a detector: photos with their boxes, changed at random."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from ..common.boxes import are_birds
from ..data import EXAMPLE, Example, Seed
from ..formats.coco import Photo
from ..media.images import read_photo
from ..schema import BoxAugment
from . import field_effects

MAX_BOXES = 300
NO_BOX = -1
MIN_BOX_PX = 2
CROP_TRIALS = 10  # with torchvision's 40, crops that no small bird can meet take half of the loader's time
GREY = (124, 116, 104)


def with_field_effects(
    pixels: np.ndarray, birds: np.ndarray, settings: BoxAugment, rng: np.random.Generator
) -> np.ndarray:
    """Each effect has its own stream of random numbers, so switching one changes nothing else."""
    for_blur, for_branches = rng.spawn(2)
    for box in birds:
        if settings.blur and for_blur.random() < settings.blur_p:
            blur = field_effects.draw_blur(for_blur, box, settings.blur_reach, settings.motion_p)
            pixels = field_effects.blurred(pixels, blur)
    for box in birds:
        if settings.branches and for_branches.random() < settings.branches_p:
            pixels = field_effects.with_branches(
                pixels, field_effects.draw_branches(for_branches, box, settings.branch_colours)
            )
    return pixels


def with_standard_augmentations(
    image: Image.Image, corners: np.ndarray, size: tuple[int, int], settings: BoxAugment, rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """Expansion, crop, flip and colour, at `size`. A box whose middle is cropped away comes back without area."""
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
    """`image` in bytes; centred `boxes` in shares of it and their `labels`, padded with NO_BOX."""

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
        for (left, top, right, bottom), at in zip(places, chosen, strict=True):
            image, own_corners, own_labels = self._changed(self.photos[at], (right - left, bottom - top), rng)
            canvas.paste(image, (left, top))
            corners.append(own_corners + np.array([left, top, left, top]))
            labels.append(own_labels)
        first, last = np.split(np.concatenate(corners)[:MAX_BOXES] / side, 2, axis=1)
        spare = MAX_BOXES - len(first)
        return {
            "image": np.asarray(canvas).transpose(2, 0, 1).copy(),
            "boxes": np.pad(np.c_[(first + last) / 2, last - first], ((0, spare), (0, 0))).astype(np.float32),
            "labels": np.pad(np.concatenate(labels)[:MAX_BOXES], (0, spare), constant_values=NO_BOX),
        }

    def _changed(
        self, photo: Photo, size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Image.Image, np.ndarray, np.ndarray]:
        image = read_photo(photo.path, 2 * self.size_px)
        single = np.flatnonzero(~photo.crowd)
        corners = photo.corners[single] * np.tile(np.divide(image.size, photo.size), 2)
        keys = [photo.categories[at] for at in single]
        birds = corners[np.array([key in self.bird_keys for key in keys], bool)]
        image = Image.fromarray(with_field_effects(np.asarray(image), birds, self.settings, rng))
        image, corners = with_standard_augmentations(image, corners, size, self.settings, rng)
        kept = (corners[:, 2:] - corners[:, :2]).min(axis=1, initial=np.inf) >= MIN_BOX_PX
        return image, corners[kept], np.array([self.labels[key] for key in keys], np.int64)[kept]
