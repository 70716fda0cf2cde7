"""The interface of image classifiers, its ONNX implementation, and the test for birds of unknown species."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from ...common.boxes import Box
from ...common.logging import log
from ...common.species import Species
from ...common.storage import Format, read_arrays, write_arrays
from ...errors import UserError
from ...media.images import as_array, bird_box, centre_box
from ..base import unit_rows
from ..export_folder import KNOWN_PHOTOS, Export, ImageSettings
from ..onnx_session import open_session

NEIGHBOURS = 3
FOLDS = 5
CHUNK = 256  # rows of the similarity matrix that are in memory at once
CAUGHT_SHARE = 0.9  # the share of an unknown species' photos that `near_miss` should flag
MAX_DOUBTED_SHARE = 0.12  # of the known species' photos
# If no two known species are alike, leaving one out gives too low a limit. This floor was chosen on training photos.
MIN_NEAR_MISS_LIMIT = 0.75
KNOWN_PHOTOS_FORMAT = Format("known photos")

# Maps uint8 (images, 3, size, size) to attention (images, rows, columns) and patches (images, rows, columns, features).
Attend = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

CLASSIFIED = ("logits", "features")
ATTENDED = ("attention", "patches")  # outputs that only a network with `zoom` has


@dataclass(frozen=True)
class KnownPhotos:
    """The training photos' features, and how similar a photo must be to a species' average for a sure answer."""

    features: np.ndarray  # (photos, features), of unit length
    threshold: float
    means: np.ndarray | None = None  # (species, features), from the mean of all photos, and of unit length
    min_cosines: np.ndarray | None = None  # (species,)

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.features.mean(axis=0)

    def near_miss(self, features: np.ndarray) -> np.ndarray:
        """Return for each row whether it is so little like its nearest species that it may be a relative."""
        if self.means is None or self.min_cosines is None:
            return np.zeros(len(features), bool)
        cosines = unit_rows(unit_rows(features) - self._centre) @ self.means.T
        return cosines.max(axis=1) < self.min_cosines[cosines.argmax(axis=1)]

    def unknown(self, features: np.ndarray) -> np.ndarray:
        """Return for each row whether its similarity to the nearest known photos is below the threshold."""
        return _top_k_mean(unit_rows(features) @ self.features.T) < self.threshold


def fit_known_photos(
    features: np.ndarray, labels: np.ndarray, unknown_share: float, videos: Sequence[np.ndarray] = ()
) -> KnownPhotos:
    """Keep the photos' features, with a similarity threshold that rejects at most `unknown_share` of held-out photos.

    A fold is a run of consecutive photos, so that shots from one burst are not compared with each other. `videos` holds
    each video's frame features. Frames are poorer than photos, so the same limit applies to each video's best frame.
    """
    features = unit_rows(features)
    folds = np.zeros(len(labels), int)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        folds[rows] = label * FOLDS + np.arange(len(rows)) * FOLDS // len(rows)
    known = _held_out_similarity(features, folds)
    other_species = _held_out_similarity(features, labels)
    # If a species' photos are all alike, the quantile alone would reject every new photo.
    halfway = (np.median(known) + np.median(other_species)) / 2
    best_frames = [_top_k_mean(unit_rows(frames) @ features.T).max() for frames in videos]
    quantiles = [np.quantile(similarities, unknown_share) for similarities in (known, best_frames) if len(similarities)]
    return KnownPhotos(features, float(min(halfway, *quantiles)), *_fit_near_misses(features, labels, folds, videos))


def _fit_near_misses(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, videos: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `means` and `min_cosines` of `KnownPhotos`, by leaving out each species in turn.

    Species differ in how much their photos vary, so a cosine counts as a share of what is typical of that species.
    """
    centre = features.mean(axis=0)
    centred = unit_rows(features - centre)
    _, columns = np.unique(labels, return_inverse=True)
    members = [np.flatnonzero(columns == column) for column in range(columns.max() + 1)]
    means = unit_rows(np.stack([centred[rows].mean(axis=0) for rows in members]))
    held_out = np.zeros(len(labels))
    for rows in members:
        others = (folds[rows, None] != folds[rows]) @ centred[rows]
        held_out[rows] = (unit_rows(others) * centred[rows]).sum(axis=1)
    typical = np.array([max(np.median(held_out[rows]), 0.01) for rows in members])

    def shares(cosines: np.ndarray) -> np.ndarray:
        return cosines.max(axis=1) / typical[cosines.argmax(axis=1)]

    left_out = shares(np.where(columns[:, None] == np.arange(len(means)), -1, centred @ means.T))
    best_frames = [shares(unit_rows(unit_rows(frames) - centre) @ means.T).max() for frames in videos]
    limits = [
        np.quantile(known, MAX_DOUBTED_SHARE) for known in (held_out / typical[columns], best_frames) if len(known)
    ]
    return means, typical * min(max(np.quantile(left_out, CAUGHT_SHARE), MIN_NEAR_MISS_LIMIT), *limits)


def write_known_photos(folder: Path, known: KnownPhotos) -> None:
    write_arrays(folder / KNOWN_PHOTOS, KNOWN_PHOTOS_FORMAT, **asdict(known))


def read_known_photos(folder: Path) -> KnownPhotos:
    if not (folder / KNOWN_PHOTOS).is_file():
        raise UserError(f"{folder} has lost its {KNOWN_PHOTOS}. Copy the whole folder.")
    arrays = read_arrays(folder / KNOWN_PHOTOS, KNOWN_PHOTOS_FORMAT)
    return KnownPhotos(arrays["features"], float(arrays["threshold"]), arrays.get("means"), arrays.get("min_cosines"))


def _held_out_similarity(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each photo's mean similarity to its nearest neighbours in other groups."""
    parts = []
    for first in range(0, len(features), CHUNK):
        rows = slice(first, first + CHUNK)
        parts.append(_top_k_mean(np.where(groups[rows, None] == groups, -1, features[rows] @ features.T)))
    return np.concatenate(parts)


def _top_k_mean(cosines: np.ndarray) -> np.ndarray:
    """Return the mean of the `NEIGHBOURS` highest values in each row."""
    count = min(NEIGHBOURS, cosines.shape[1])
    return np.partition(cosines, -count, axis=1)[:, -count:].mean(axis=1)


@dataclass(frozen=True)
class ImagePrediction:
    logits: np.ndarray  # (species,)
    box: Box  # the part of the image that was classified
    unknown: bool | None  # whether it is unlike every species; None if the model cannot tell
    near_miss: bool = False  # whether it may be a similar species that the model does not know


class ImageModel(ABC):
    """A loaded image classifier. Its `folder` also holds the fusion settings and the audio model, if any."""

    batch_size = 1
    has_fusion = True  # whether `folder` holds fitted settings for combining sight and sound

    def __init__(self, folder: Path, species: tuple[Species, ...], settings: ImageSettings) -> None:
        self.folder = folder
        self.species = species
        self.settings = settings
        self.known_photos: KnownPhotos | None = read_known_photos(folder) if settings.tells_unknown else None

    def predict(self, images: Sequence[Image.Image], cropped: Sequence[bool]) -> list[ImagePrediction]:
        """Classify one batch of images. `cropped` marks those that are already cropped to the bird."""
        pixels, boxes = bird_views(images, cropped, self.settings.size_px, self._attend if self.settings.zoom else None)
        logits, features = self._classify(pixels)
        if not (known := self.known_photos):
            return list(map(ImagePrediction, logits, boxes, [None] * len(images)))
        return list(
            map(ImagePrediction, logits, boxes, known.unknown(features).tolist(), known.near_miss(features).tolist())
        )

    def _attend(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what `Attend` describes. Only a model with `zoom` needs it."""
        raise NotImplementedError

    @abstractmethod
    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return logits (images, species) and features (images, features)."""


def bird_views(
    images: Sequence[Image.Image], cropped: Sequence[bool], size_px: int, attend: Attend | None
) -> tuple[np.ndarray, list[Box]]:
    """Crop and resize images for classifying. Return uint8 pixels (images, 3, size, size) and the crop boxes.

    A `cropped` image is used whole. Others are cropped to where `attend` finds the bird, or without it to the centre.
    """
    size = (size_px, size_px)
    boxes = [
        (0.0, 0.0, *image.size) if whole else centre_box(image.size)
        for image, whole in zip(images, cropped, strict=True)
    ]
    searched = [index for index, whole in enumerate(cropped) if not whole]
    if attend and searched:
        attention, patches = attend(np.stack([as_array(images[index], size) for index in searched]))
        for row, index in enumerate(searched):
            boxes[index] = bird_box(attention[row], patches[row], images[index].size)
    return np.stack([as_array(image, size, box) for image, box in zip(images, boxes, strict=True)]), boxes


class ExportImageModel(ImageModel):
    def __init__(self, export: Export) -> None:
        assert export.image
        super().__init__(export.folder, export.species, export.image)
        self._session = open_session(export.network_files[0], by_path=True)
        log.info(f"{export.name}: {export.number_type} ONNX on the CPU")

    def _attend(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(ATTENDED, pixels)

    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(CLASSIFIED, pixels)

    def _run(self, outputs: tuple[str, str], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tuple(self._session.run(outputs, {"pictures": pixels.astype(np.float32)}))
