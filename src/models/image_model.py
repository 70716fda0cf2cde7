"""An image model once it is open: what a run and its export share. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..common.boxes import Box
from ..common.species import Species
from ..media.crops import bird_box, centre_box
from ..media.images import as_array
from .export_folder import ImageSettings
from .known_photos import KnownPhotos, read_known_photos

# From bytes (images, 3, size, size) to attention (images, rows, columns) and patches (images, rows, columns, features).
Attend = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class ImagePrediction:
    logits: np.ndarray  # (species,)
    box: Box  # what was classified
    unknown: bool | None  # whether it is unlike every species; None if the model cannot tell


class ImageModel(ABC):
    """`folder` also holds the fusion, and any audio model."""

    batch_size = 1

    def __init__(self, folder: Path, species: tuple[Species, ...], settings: ImageSettings) -> None:
        self.folder = folder
        self.species = species
        self.settings = settings
        self.known_photos: KnownPhotos | None = read_known_photos(folder) if settings.tells_unknown else None

    def predict(self, images: Sequence[Image.Image], cropped: Sequence[bool]) -> list[ImagePrediction]:
        """One batch. A `cropped` image shows the bird alone already."""
        pixels, boxes = bird_views(images, cropped, self.settings.size_px, self._attend if self.settings.zoom else None)
        logits, features = self._classify(pixels)
        unknown = self.known_photos.unknown(features).tolist() if self.known_photos else [None] * len(images)
        return list(map(ImagePrediction, logits, boxes, unknown))

    @abstractmethod
    def _attend(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    @abstractmethod
    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Logits (images, species) and features (images, features)."""


def bird_views(
    images: Sequence[Image.Image], cropped: Sequence[bool], size_px: int, attend: Attend | None
) -> tuple[np.ndarray, list[Box]]:
    """The bytes (images, 3, size, size) to classify, and their boxes: where `attend` finds the bird, or the centre."""
    size = (size_px, size_px)
    boxes = [
        (0.0, 0.0, *image.size) if whole else centre_box(image.size)
        for image, whole in zip(images, cropped, strict=True)
    ]
    searched = [at for at, whole in enumerate(cropped) if not whole]
    if attend and searched:
        attention, patches = attend(np.stack([as_array(images[at], size) for at in searched]))
        for row, at in enumerate(searched):
            boxes[at] = bird_box(attention[row], patches[row], images[at].size)
    return np.stack([as_array(image, size, box) for image, box in zip(images, boxes, strict=True)]), boxes
