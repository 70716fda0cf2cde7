"""Photos, videos and recordings in, species out: by the image model, the audio model, or both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image

from ..common.logging import log
from ..common.species import Species, match, union
from ..common.window_scores import sparse, take_columns
from ..errors import UserError, some
from ..infer import batches, predict
from ..media.audio import Decoder, UnreadableAudio, regular_starts
from ..media.crops import squared
from ..media.images import PHOTO_SUFFIXES, UnreadableImage
from ..media.video import is_video, stills, tracks
from ..models import run_folder
from ..models.predictor import Detector, Predictor
from ..models.registry import find_model, open_detector, open_model, task_of
from ..schema import PURPOSES, Device
from .fusion import Fusion, read_fusion, surest_first

if TYPE_CHECKING:
    from ..models.image_predictor import ImagePredictor

BEST_FRAMES = 3
THUMBNAIL_PX = 320
MIN_BOX_SCORE = 0.3
Method = Literal["calibrated", "score"]


@dataclass(frozen=True)
class AudioScores:
    peak: np.ndarray  # (species,), over windows
    mean: np.ndarray
    windows: int
    scores: np.ndarray  # of SPARSE
    best_start_s: float
    best_waveform: np.ndarray
    problem: str

    def pooled(self, method: str) -> np.ndarray:
        return self.mean if method == "score" else self.peak


def predict_audio(predictor: Predictor, path: Path) -> AudioScores:
    """Raises UnreadableAudio."""
    rate_hz = predictor.rate_hz
    decoder = Decoder(path, predictor.rate_hz)
    peak, total = np.zeros((2, len(predictor.species)))
    windows = 0
    parts = []
    best = (0.0, np.zeros(0))
    for starts_s, waveforms in batches(
        decoder, regular_starts(predictor.window_s, rate_hz), rate_hz, predictor.window_s
    ):
        values = predict(predictor, waveforms).probabilities
        if not windows or values.max() > peak.max():
            row = values.max(axis=1).argmax()
            best = (float(starts_s[row]), waveforms[row].copy())
        parts.append(sparse(values, windows))
        peak = np.maximum(peak, values.max(axis=0))
        total = total + values.sum(axis=0)
        windows = windows + len(values)
    return AudioScores(peak, total / windows, windows, np.concatenate(parts), *best, decoder.problem)


@dataclass
class Identification:
    """Arrays are over the identifier's species, with NaN where a model lacks one."""

    image: np.ndarray | None = None
    audio: np.ndarray | None = None
    fused: np.ndarray = field(default_factory=lambda: np.zeros(0))
    decided_by: str = ""
    notes: list[str] = field(default_factory=list)
    frame_scores: list[tuple[float, np.ndarray]] = field(default_factory=list)
    best_frames: list[tuple[float, Image.Image]] = field(default_factory=list)
    windows: AudioScores | None = None


@dataclass
class Identifier:
    image_model: "ImagePredictor | None"
    audio_model: Predictor | None
    fusion: Fusion
    detector: Detector | None = None

    def __post_init__(self) -> None:
        in_images = self.image_model.species if self.image_model else ()
        in_audio = self.audio_model.species if self.audio_model else ()
        species = union([in_images, in_audio])
        self.image_columns = match(species, in_images)
        self.audio_columns = match(species, in_audio)
        # A folder of photos gives one name, and the audio model may know the others.
        self.species = tuple(
            each
            if each.common_name or at is None
            else Species(each.code, in_audio[at].scientific_name, in_audio[at].common_name)
            for each, at in zip(species, self.audio_columns, strict=True)
        )
        alone = [each for each, at in zip(in_images, self.audio_columns, strict=False) if at is None]
        if in_audio and alone:
            log.warning(f"{len(alone)} of {len(in_images)} species are known only to the image model: {some(alone)}")

    def identify(self, path: Path) -> Identification:
        """Raises UnreadableImage or UnreadableAudio if neither model can make anything of the file."""
        is_photo = path.suffix.lower() in PHOTO_SUFFIXES
        has_images, has_sound = tracks(path) if is_video(path) else (is_photo, not is_photo)
        result = Identification()
        if has_images and self.image_model:
            try:
                self._predict_frames(path, self.image_model, result)
            except UnreadableImage as error:
                if not (has_sound and self.audio_model):
                    raise
                result.notes.append(str(error))
        if has_sound and self.audio_model:
            try:
                result.windows = predict_audio(self.audio_model, path)
                result.audio = take_columns(result.windows.pooled(self.fusion.method)[None], self.audio_columns)[0]
                result.notes.append(result.windows.problem)
            except UnreadableAudio as error:
                if result.image is None:
                    raise
                result.notes.append(f"its sound is unusable: {error}")
        elif self.audio_model and not is_photo:
            result.notes.append("no sound track")
        return self._decide(result, has_images)

    def _decide(self, result: Identification, has_images: bool) -> Identification:
        has_bird = result.audio is not None and self.fusion.has_bird(result.audio)
        if result.audio is not None and not has_bird:
            result.notes.append("no known bird is heard")
        if result.image is not None:
            result.fused = self.fusion.fuse(result.image, result.audio)
            result.decided_by = "sight and sound" if has_bird else "sight"
            if (
                has_bird
                and result.audio is not None
                and (at := int(np.nanargmax(result.audio))) != result.fused.argmax()
            ):
                result.notes.append(f"it sounds more like {self.species[at].common_name or self.species[at].code}")
        elif result.audio is not None:
            result.fused = np.nan_to_num(result.audio)
            result.decided_by = "sound"
        elif has_images:
            raise UnreadableImage("it has only images, and no --model is an image model")
        else:
            raise UnreadableAudio("it has no images, and no --model is an audio model")
        result.notes = list(dict.fromkeys(filter(None, result.notes)))
        return result

    def _predict_frames(self, path: Path, image_model: "ImagePredictor", result: Identification) -> None:
        frames = stills(path, image_model.run.config.frames)
        seen = []
        for at_s, image in frames:
            found = self.detector.find(image).birds(MIN_BOX_SCORE) if self.detector else None
            if found:
                image = image.crop(squared(found.corners[0], image.size))
            logits, box = image_model.predict(image, cropped=bool(found))
            shown = image.crop(box)
            shown.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
            seen.append((at_s, logits, shown, bool(found)))
        result.notes.append(getattr(frames, "problem", ""))
        result.frame_scores = [(at_s, self._image_scores(logits[None])) for at_s, logits, _, _ in seen]
        with_bird = [each for each in seen if each[3]]
        if self.detector and not with_bird:
            result.notes.append("the detector found no bird")
        seen = with_bird or seen
        logits = np.stack([each[1] for each in seen])
        result.image = self._image_scores(logits)
        result.best_frames = [(seen[at][0], seen[at][2]) for at in surest_first(logits)[:BEST_FRAMES]]

    def _image_scores(self, logits: np.ndarray) -> np.ndarray:
        return take_columns(self.fusion.image_scores(logits)[None], self.image_columns)[0]


def sort_models(models: Sequence[Path | str]) -> dict[str, Path]:
    """By kind: audiovisual, audio or detector."""
    by_kind: dict[str, Path] = {}
    for model in (Path(model).expanduser() for model in models):
        kind = task_of(model)
        if by_kind.setdefault(kind, model) != model:
            raise UserError(f"{by_kind[kind]} and {model} are both taken as models for {PURPOSES[kind]}. Give one.")
    return by_kind


def open_identifier(
    models: Sequence[Path | str], *, method: Method | None = None, device: Device = "auto"
) -> Identifier:
    """An audio model joins the image model by species, in place of any that its run has."""
    by_kind = sort_models(models)
    image_run = by_kind.get("audiovisual")
    audio_path = by_kind.get("audio")
    if not image_run and ("detector" in by_kind or not audio_path):
        raise UserError("Name an image model with --model, such as a run of photos_laptop.")
    audio_model = open_model(audio_path, device) if audio_path else None
    detector = open_detector(by_kind["detector"], device) if "detector" in by_kind else None
    if not image_run:
        return Identifier(None, audio_model, Fusion())
    image_model = find_model(image_run).open_image_model(device)
    if audio_model is None and image_model.run.config.sound:
        own = read_fusion(image_run, method or image_model.run.config.fusion)
        return Identifier(image_model, open_model(image_run / run_folder.SOUND, device), own, detector)
    own = read_fusion(image_run, method or ("calibrated" if audio_model else image_model.run.config.fusion))
    return Identifier(
        image_model,
        audio_model,
        replace(Fusion(), method=own.method, sight_temperature=own.sight_temperature),
        detector,
    )
