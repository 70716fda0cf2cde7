"""Open-set recognition by nearest neighbours: whether an image is unlike all of a run's training photos."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common.storage import Format, read_arrays, write_arrays
from ..errors import UserError
from .export_folder import KNOWN_PHOTOS

NEIGHBOURS = 3
FOLDS = 5
CHUNK = 256  # rows of similarities in memory
KNOWN_PHOTOS_FORMAT = Format("known photos")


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
