"""The `Identifier`, which names the species in photos, videos and recordings with image and audio models."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ..common.logging import log
from ..common.machine import in_order, usable_cores
from ..common.species import Species, ebird_names, is_species, match, union
from ..common.window_scores import sparse, take_columns
from ..errors import UserError, some
from ..infer import predict_windows
from ..media.audio import Decoder
from ..media.audio_file import UnreadableAudio
from ..media.images import PHOTO_SUFFIXES, UnreadableImage, squared
from ..media.video import is_video, stills, tracks
from ..models import run_folder
from ..models.base import Detector, Predictor
from ..models.registry import find_model, open_detector, open_model, task_of
from ..models.vision.image_model import ImageModel, ImagePrediction
from ..schema import PURPOSES, Device
from .fusion import Fusion, rank_frames, read_fusion
from .places import Places

BEST_FRAMES = 3
SURE = 0.6
NONE_OF_THESE = "none of these"
YES_NO = {True: "yes", False: "no", None: ""}
Method = Literal["calibrated", "score"]

Unreadable = UnreadableImage | UnreadableAudio

THUMBNAIL_PX = 320
MIN_BOX_SCORE = 0.3
MIN_COUNTED_SCORE = 0.5
MAX_READERS = 8

Stills = Iterable[tuple[float, Image.Image]]


@dataclass(frozen=True)
class Frame:
    at_s: float
    prediction: ImagePrediction
    thumbnail: Image.Image
    birds: int  # how many the detector found in the image


@dataclass
class MediaFile:
    """A file and its predicted frames. `error` says why its images are unreadable; `problem` notes lesser damage."""

    path: Path
    has_images: bool = False
    has_sound: bool = False
    frames: list[Frame] = field(default_factory=list)
    error: UnreadableImage | None = None
    problem: str = ""


@dataclass(frozen=True)
class AudioScores:
    peak: np.ndarray  # (species,), the maximum over windows
    mean: np.ndarray
    windows: int
    scores: np.ndarray  # window, species and score, with the dtype SPARSE
    best_start_s: float
    best_waveform: np.ndarray
    problem: str

    def pooled(self, method: str) -> np.ndarray:
        """Return the file-level scores for a fusion method: the mean over windows for `score`, else the maximum."""
        return self.mean if method == "score" else self.peak


def predict_audio(predictor: Predictor, path: Path) -> AudioScores:
    """Score every window of a file's audio and pool the scores. Raise UnreadableAudio if it cannot be decoded."""
    decoder = Decoder(path, predictor.rate_hz)
    peak, total = np.zeros((2, len(predictor.species)))
    windows = 0
    parts = []
    best = (0.0, np.zeros(0))
    for batch in predict_windows(predictor, decoder):
        values = batch.probabilities
        if not windows or values.max() > peak.max():
            row = values.max(axis=1).argmax()
            best = (float(batch.start_s[row]), batch.waveforms[row].copy())
        parts.append(sparse(values, windows))
        peak = np.maximum(peak, values.max(axis=0))
        total = total + values.sum(axis=0)
        windows = windows + len(values)
    return AudioScores(peak, total / windows, windows, np.concatenate(parts), *best, decoder.problem)


@dataclass
class Identification:
    """The result for one file. Arrays have a value per species of the identifier, and NaN where a model lacks one."""

    image: np.ndarray | None = None
    audio: np.ndarray | None = None
    fused: np.ndarray = field(default_factory=lambda: np.zeros(0))
    ranking: list[int] = field(default_factory=list)  # the species that may be named, best first
    unknown: bool | None = None  # whether the images are unlike every species; None if no model can tell
    near_miss: bool = False  # whether they may as well show a relative of the top species
    excluded: int | None = None  # the species that would have been the answer, if it is not allowed here
    is_heard: bool = False  # whether the audio model has the same top species
    decided_by: str = ""
    notes: list[str] = field(default_factory=list)
    frame_scores: list[tuple[float, np.ndarray]] = field(default_factory=list)
    best_frames: list[tuple[float, Image.Image]] = field(default_factory=list)
    windows: AudioScores | None = None

    @property
    def none_of_these(self) -> bool:
        """Whether the images resemble no known species and the audio does not confirm the top one."""
        return bool(self.unknown) and not self.is_heard

    @property
    def is_named(self) -> bool:
        """Whether the top species is an answer, and not merely the nearest to a bird that is unknown or excluded."""
        return bool(self.ranking) and not self.none_of_these and (self.excluded is None or self.is_sure(SURE))

    def is_sure(self, min_score: float) -> bool:
        """Check that the top species scores enough, and that its images are typical of it or it is heard too."""
        is_doubted = (self.unknown or self.near_miss) and not self.is_heard
        return bool(self.ranking) and not is_doubted and bool(self.fused.max() >= min_score)


@dataclass
class Identifier:
    """An image model, an audio model or both, with their fusion. `likely` returns a file's mask of species in range."""

    image_model: ImageModel | None
    audio_model: Predictor | None
    fusion: Fusion
    detector: Detector | None = None
    likely: Callable[[Path], np.ndarray] | None = None

    def __post_init__(self) -> None:
        self._audio_scores = lru_cache(maxsize=2)(predict_audio)  # for the several birds of one video
        in_images = self.image_model.species if self.image_model else ()
        in_audio = self.audio_model.species if self.audio_model else ()
        species = union([in_images, in_audio])
        self.image_columns = match(species, in_images)
        self.audio_columns = match(species, in_audio)
        # A photo folder gives a species only one name, so take its other names from the audio model or from eBird.
        self.species = tuple(
            entry
            if entry.common_name
            else _with_names(entry, ebird_names(entry) if column is None else in_audio[column])
            for entry, column in zip(species, self.audio_columns, strict=True)
        )
        self._other_sounds = np.array(
            [
                column is None and not is_species(entry)
                for entry, column in zip(species, self.image_columns, strict=True)
            ]
        )
        image_only = [entry for entry, column in zip(in_images, self.audio_columns, strict=False) if column is None]
        if in_audio and image_only:
            log.warning(
                f"{len(image_only)} of {len(in_images)} species are known only to the image model: {some(image_only)}"
            )

    def name_of(self, column: int) -> str:
        return self.species[column].common_name or self.species[column].code

    def answer(self, result: Identification, sure: float = SURE) -> str:
        """Describe the answer in a short phrase for logs and cards, with its doubts if it does not reach `sure`."""
        if not result.ranking:
            return "no species of the model is likely here"
        best = result.ranking[0]
        name = self.name_of(best)
        if result.none_of_these:
            return f"{NONE_OF_THESE} (the nearest is {name})"
        if result.is_sure(sure):
            return f"{name} {result.fused[best]:.2f}"
        if result.excluded is not None:
            return f"{NONE_OF_THESE} (it is most like {self.name_of(result.excluded)}, which is unlikely here)"
        if result.near_miss and not result.is_heard:
            kind = self.species[best].common_name.rpartition(" ")[2].lower() or f"relative of {name}"
            return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}, or a species that I do not know (nearest: {name})"
        return f"unsure; perhaps {name} {result.fused[best]:.2f}"

    def identify(self, path: Path) -> Identification:
        """Identify the species in one file. Raise UnreadableImage or UnreadableAudio if neither model can use it."""
        (file,) = predict_frames([path], self.image_model, self.detector)
        return self.identify_frames(file)

    def identify_all(self, paths: Iterable[Path]) -> Iterator[Identification | Unreadable]:
        """Yield each file's identification in order, or the error that `identify` would raise for it."""
        for file in predict_frames(paths, self.image_model, self.detector):
            try:
                yield self.identify_frames(file)
            except (UnreadableImage, UnreadableAudio) as error:
                yield error

    def identify_frames(self, file: MediaFile) -> Identification:
        """Pool a file's frame predictions, score its audio, and fuse the two."""
        result = Identification()
        if file.error:
            if not (file.has_sound and self.audio_model):
                raise file.error
            result.notes.append(str(file.error))
        elif file.frames:
            self._pool_frames(file, result)
        if file.has_sound and self.audio_model:
            try:
                self._pool_audio(self._audio_scores(self.audio_model, file.path), result)
            except UnreadableAudio as error:
                if result.image is None:
                    raise
                result.notes.append(f"its sound is unusable: {error}")
        elif self.audio_model and is_video(file.path):
            result.notes.append("no sound track")
        if result.image is None and result.audio is None:
            if file.has_images:
                raise UnreadableImage("it has only images, and no --model is an image model")
            raise UnreadableAudio("it has no images, and no --model is an audio model")
        self._decide(result, self.likely(file.path) if self.likely else np.ones(len(self.species), bool))
        result.notes = list(dict.fromkeys(filter(None, result.notes)))
        return result

    def _decide(self, result: Identification, likely: np.ndarray) -> None:
        """Fuse and rank the scores in `result`. As in a scan, out-of-range species are dropped without rescaling."""
        if not likely.all():
            unfiltered, decided_by = self._fuse(result, result.audio)
            best = int(unfiltered.argmax())
            is_named = decided_by == "sound" or not result.unknown
            if is_named and not likely[best] and unfiltered[best] >= self.fusion.heard_from:
                result.excluded = best
                result.notes.append(f"{self.name_of(best)} scores {unfiltered[best]:.2f}, but is unlikely here")
        audio = None if result.audio is None else result.audio * likely
        fused, result.decided_by = self._fuse(result, audio)
        result.fused = fused * likely
        sides = [side for side in (result.image, audio) if side is not None]
        candidates = likely & ~np.isnan(sides).all(axis=0)
        order = np.argsort(-result.fused, kind="stable")
        result.ranking = order[candidates[order]].tolist()
        if audio is not None and not self.fusion.has_bird(audio):
            result.notes.append("no known bird is heard")
        elif audio is not None:
            audio_best = int(np.nanargmax(audio))
            result.is_heard = audio_best == int(result.fused.argmax())
            if not result.is_heard:
                result.notes.append(f"it sounds more like {self.name_of(audio_best)}")

    def _fuse(self, result: Identification, audio: np.ndarray | None) -> tuple[np.ndarray, str]:
        """Return the fused scores and their source: `sight`, `sound`, or `sight and sound`."""
        if result.image is None:
            assert audio is not None
            return np.nan_to_num(audio), "sound"
        if audio is None or not self.fusion.has_bird(audio):
            return self.fusion.fuse(result.image, None), "sight"
        if result.unknown and np.isnan(result.image[np.nanargmax(audio)]):  # seen and heard: an unknown species
            return np.nan_to_num(audio), "sound"
        return self.fusion.fuse(result.image, audio), "sight and sound"

    def _pool_audio(self, windows: AudioScores, result: Identification) -> None:
        """Store the file-level audio scores in `result`. Sounds that are not species only go into its notes."""
        audio = take_columns(windows.pooled(self.fusion.method)[None], self.audio_columns)[0]
        result.notes.append(windows.problem)
        if others := np.flatnonzero(self._other_sounds & (audio >= self.fusion.heard_from)).tolist():
            result.notes.append(f"other sounds: {some(map(self.name_of, others), 3)}")
        audio[self._other_sounds] = np.nan
        result.windows = windows
        result.audio = audio

    def _pool_frames(self, file: MediaFile, result: Identification) -> None:
        """Pool frame scores into `result`, preferring frames with a detected bird, then those of a known species."""
        result.notes.append(file.problem)
        result.frame_scores = [(frame.at_s, self._image_scores(frame.prediction.logits[None])) for frame in file.frames]
        detected = [frame for frame in file.frames if frame.birds]
        if self.detector and not detected:
            result.notes.append("the detector found no bird")
        frames = detected or file.frames
        frames = [frame for frame in frames if not frame.prediction.unknown] or frames
        result.unknown = frames[0].prediction.unknown
        result.near_miss = all(frame.prediction.near_miss for frame in frames)
        if (birds := max(frame.birds for frame in frames)) > 1:
            result.notes.append(f"it shows {birds} birds, and this is the clearest; `detect` names each")
        if result.unknown:
            result.notes.append("it looks like none of the image model's species")
        logits = np.stack([frame.prediction.logits for frame in frames])
        result.image = self._image_scores(logits)
        result.best_frames = [(frames[row].at_s, frames[row].thumbnail) for row in rank_frames(logits)[:BEST_FRAMES]]

    def _image_scores(self, logits: np.ndarray) -> np.ndarray:
        return take_columns(self.fusion.image_scores(logits)[None], self.image_columns)[0]


def _with_names(species: Species, known: Species | None) -> Species:
    return Species(species.code, known.scientific_name, known.common_name) if known else species


def models_by_kind(models: Sequence[Path | str]) -> dict[str, Path]:
    """Return the models' paths by kind (audiovisual, audio or detector), and refuse two of the same kind."""
    by_kind: dict[str, Path] = {}
    for model in (Path(model).expanduser() for model in models):
        kind = task_of(model)
        if by_kind.setdefault(kind, model) != model:
            raise UserError(f"{by_kind[kind]} and {model} are both models for {PURPOSES[kind]}. Give only one.")
    return by_kind


def open_identifier(
    models: Sequence[Path | str], *, method: Method | None = None, device: Device = "auto", places: Places | None = None
) -> Identifier:
    """Load models as an `Identifier`. A separate audio model is matched by species and replaces the image run's own."""
    places = places or Places()
    by_kind = models_by_kind(models)
    image_run = by_kind.get("audiovisual")
    audio_path = by_kind.get("audio")
    if not image_run and ("detector" in by_kind or not audio_path):
        raise UserError("Name an image model with --model, such as bioclip-2 or a run of photos_laptop.")
    audio_model = open_model(audio_path, device) if audio_path else None
    detector = open_detector(by_kind["detector"], device) if "detector" in by_kind else None
    image_model = find_model(image_run).among(places.candidates).open_image_model(device) if image_run else None
    fusion = Fusion(method=method or "calibrated") if image_model else Fusion()
    if image_model and image_model.has_fusion:
        settings = image_model.settings
        fusion = read_fusion(image_model.folder, method or ("calibrated" if audio_model else settings.fusion))
        if audio_model is None and settings.has_audio_model:
            audio_model = open_model(image_model.folder / run_folder.SOUND, device)
        else:
            fusion = Fusion(method=fusion.method, sight_temperature=fusion.sight_temperature)
    identifier = Identifier(image_model, audio_model, fusion, detector)
    identifier.likely = places.expected(identifier.species, find_model(audio_path).source if audio_path else "")
    return identifier


PendingFrame = tuple[MediaFile, float, Image.Image]


def predict_frames(paths: Iterable[Path], model: ImageModel | None, detector: Detector | None) -> Iterator[MediaFile]:
    """Run the image model in batches that span files, and yield each file, in order, once its frames are done."""
    # One thread cannot decode photos as fast as a GPU takes them.
    readers = min(usable_cores(), MAX_READERS) if model and model.batch_size > 1 else 1
    unfinished = deque[MediaFile]()
    batch: list[PendingFrame] = []
    for file, images in in_order(partial(_open_media, model=model), paths, readers):
        unfinished.append(file)
        for at_s, image in _until_error(file, images):
            assert model
            batch.append((file, at_s, image))
            if len(batch) == model.batch_size:
                _predict_batch(batch, model, detector)
                batch.clear()
        while unfinished and not (batch and batch[0][0] is unfinished[0]):
            yield unfinished.popleft()
    if model and batch:
        _predict_batch(batch, model, detector)
    yield from unfinished


def _open_media(path: Path, model: ImageModel | None) -> tuple[MediaFile, Stills]:
    """Return a file's description and its images. A photo is decoded at once, and a video's frames lazily."""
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
    """Yield the images until one is unreadable, and record any error or damage in `file`."""
    try:
        yield from images
    except UnreadableImage as error:
        file.error = error
    file.problem = getattr(images, "problem", "")


def _predict_batch(batch: list[PendingFrame], model: ImageModel, detector: Detector | None) -> None:
    """Crop each image to the detector's best bird box, if any, classify it, and add the result to its file."""
    images = [image for _, _, image in batch]
    counts = [0] * len(batch)
    if detector:
        parts = (images[first : first + detector.batch_size] for first in range(0, len(images), detector.batch_size))
        for row, boxes in enumerate([boxes for part in parts for boxes in detector.find_in_batch(part)]):
            if birds := boxes.birds(MIN_BOX_SCORE).distinct():
                images[row] = images[row].crop(squared(birds.corners[0], images[row].size))
                counts[row] = max(len(birds.birds(MIN_COUNTED_SCORE)), 1)
    for row, prediction in enumerate(model.predict(images, list(map(bool, counts)))):
        file, at_s, _ = batch[row]
        thumbnail = images[row].crop(prediction.box)
        thumbnail.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
        file.frames.append(Frame(at_s, prediction, thumbnail, counts[row]))
