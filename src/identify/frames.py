"""The image model's predictions for many files, in batches that may span them."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from ..common.machine import usable_cores
from ..common.threads import in_order
from ..media.crops import squared
from ..media.images import PHOTO_SUFFIXES, UnreadableImage
from ..media.video import is_video, stills, tracks
from ..models.image_model import ImageModel, ImagePrediction
from ..models.predictor import Detector

THUMBNAIL_PX = 320
MIN_BOX_SCORE = 0.3
MAX_READERS = 8


@dataclass(frozen=True)
class Frame:
    at_s: float
    prediction: ImagePrediction
    thumbnail: Image.Image
    detected: bool


@dataclass
class MediaFile:
    """`error` says why its images could not be read, and `problem` what was wrong with those that were."""

    path: Path
    has_images: bool = False
    has_sound: bool = False
    frames: list[Frame] = field(default_factory=list)
    error: UnreadableImage | None = None
    problem: str = ""


Stills = Iterable[tuple[float, Image.Image]]
Waiting = tuple[MediaFile, float, Image.Image]


def predict_frames(paths: Iterable[Path], model: ImageModel | None, detector: Detector | None) -> Iterator[MediaFile]:
    """Each file in its turn, as soon as all its frames have been through the model."""
    # One thread cannot decode photos as fast as a GPU takes them.
    readers = min(usable_cores(), MAX_READERS) if model and model.batch_size > 1 else 1
    unfinished = deque[MediaFile]()
    batch: list[Waiting] = []
    for file, images in in_order(partial(_open, model=model), paths, readers):
        unfinished.append(file)
        for at_s, image in _until_error(file, images):
            assert model
            batch.append((file, at_s, image))
            if len(batch) == model.batch_size:
                _predict(batch, model, detector)
                batch.clear()
        while unfinished and not (batch and batch[0][0] is unfinished[0]):
            yield unfinished.popleft()
    if model and batch:
        _predict(batch, model, detector)
    yield from unfinished


def _open(path: Path, model: ImageModel | None) -> tuple[MediaFile, Stills]:
    """A photo is decoded here, and a video's frames when they are asked for."""
    file = MediaFile(path)
    is_photo = path.suffix.lower() in PHOTO_SUFFIXES
    try:
        file.has_images, file.has_sound = tracks(path) if is_video(path) else (is_photo, not is_photo)
        if model and file.has_images:
            return file, stills(path, model.settings.frames)
    except UnreadableImage as error:
        file.error = error
    return file, ()


def _until_error(file: MediaFile, images: Stills) -> Stills:
    try:
        yield from images
    except UnreadableImage as error:
        file.error = error
    file.problem = getattr(images, "problem", "")


def _predict(batch: list[Waiting], model: ImageModel, detector: Detector | None) -> None:
    images = [image for _, _, image in batch]
    detected = [False] * len(batch)
    if detector:
        parts = (images[first : first + detector.batch_size] for first in range(0, len(images), detector.batch_size))
        for row, boxes in enumerate([boxes for part in parts for boxes in detector.find_each(part)]):
            if found := boxes.birds(MIN_BOX_SCORE):
                images[row] = images[row].crop(squared(found.corners[0], images[row].size))
                detected[row] = True
    for row, prediction in enumerate(model.predict(images, detected)):
        file, at_s, _ = batch[row]
        thumbnail = images[row].crop(prediction.box)
        thumbnail.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
        file.frames.append(Frame(at_s, prediction, thumbnail, detected[row]))
