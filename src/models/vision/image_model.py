"""An open image classifier, from a run or an export, and its test for birds that it does not know."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ...common.boxes import Box
from ...common.logging import log
from ...common.species import Species
from ...common.storage import Format, read_arrays, write_arrays
from ...errors import UserError
from ...media.images import as_array, bird_box, centre_box
from ..export_folder import KNOWN_PHOTOS, Export, ImageSettings
from ..onnx_session import UnusableNetwork, start_session

NEIGHBOURS = 3
FOLDS = 5
CHUNK = 256  # rows of similarities in memory
KNOWN_PHOTOS_FORMAT = Format("known photos")

# From bytes (images, 3, size, size) to attention (images, rows, columns) and patches (images, rows, columns, features).
Attend = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

CLASSIFIED = ("logits", "features")
ATTENDED = ("attention", "patches")  # only of a network that zooms


@dataclass(frozen=True)
class KnownPhotos:
    features: np.ndarray  # (photos, features), of unit length
    threshold: float

    def unknown(self, features: np.ndarray) -> np.ndarray:
        """A flag for each row."""
        return _nearest(_unit(features) @ self.features.T) < self.threshold


def fit_known_photos(
    features: np.ndarray, labels: np.ndarray, unknown_share: float, videos: Sequence[np.ndarray] = ()
) -> KnownPhotos:
    """With the threshold that `unknown_share` of the photos fall under when they are held out.

    A fold is a run of consecutive photos, so that the shots of one burst do not vouch for each other. `videos`
    have the features of their frames, which are poorer than photos, and no larger a share of them may fall under it.
    """
    features = _unit(features)
    folds = np.zeros(len(labels), int)
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        folds[own] = label * FOLDS + np.arange(len(own)) * FOLDS // len(own)
    known = _held_out(features, folds)
    strangers = _held_out(features, labels)
    # Where a species' photos are all alike, the quantile alone would refuse any new one.
    halfway = (np.median(known) + np.median(strangers)) / 2
    best_frames = [_nearest(_unit(frames) @ features.T).max() for frames in videos]
    quantiles = [np.quantile(each, unknown_share) for each in (known, best_frames) if len(each)]
    return KnownPhotos(features, float(min(halfway, *quantiles)))


def write_known_photos(folder: Path, known: KnownPhotos) -> None:
    write_arrays(folder / KNOWN_PHOTOS, KNOWN_PHOTOS_FORMAT, features=known.features, threshold=known.threshold)


def read_known_photos(folder: Path) -> KnownPhotos:
    if not (folder / KNOWN_PHOTOS).is_file():
        raise UserError(f"{folder} has lost its {KNOWN_PHOTOS}. Copy the whole folder.")
    arrays = read_arrays(folder / KNOWN_PHOTOS, KNOWN_PHOTOS_FORMAT)
    return KnownPhotos(arrays["features"], float(arrays["threshold"]))


def _held_out(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each photo's similarity to those of other groups."""
    parts = []
    for first in range(0, len(features), CHUNK):
        rows = slice(first, first + CHUNK)
        parts.append(_nearest(np.where(groups[rows, None] == groups, -1, features[rows] @ features.T)))
    return np.concatenate(parts)


def _nearest(cosines: np.ndarray) -> np.ndarray:
    """The mean of each row's highest."""
    count = min(NEIGHBOURS, cosines.shape[1])
    return np.partition(cosines, -count, axis=1)[:, -count:].mean(axis=1)


def _unit(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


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


class ExportImageModel(ImageModel):
    def __init__(self, export: Export) -> None:
        assert export.image
        super().__init__(export.folder, export.species, export.image)
        try:
            self._session = start_session(export.network_files[0], 0)  # by its path, which loads twice as fast
        except UnusableNetwork as error:
            raise UserError(f"{export.network_files[0]} cannot be opened ({error}). Export the run again.") from None
        log.info(f"{export.name}: {export.number_type} ONNX on the CPU")

    def _attend(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(ATTENDED, pixels)

    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(CLASSIFIED, pixels)

    def _run(self, outputs: tuple[str, str], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tuple(self._session.run(outputs, {"pictures": pixels.astype(np.float32)}))
