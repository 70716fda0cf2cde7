"""Photos, videos and recordings in, species out: by sight, by sound, or by both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image

from . import run_folder
from .audio import UnreadableAudio
from .detectors import Detector, is_detector, open_detector
from .errors import UserError, some
from .fusion import Fusion, surest_first
from .fusion_file import read_fusion
from .images import PHOTO_SUFFIXES, UnreadablePicture
from .journal import log
from .listening import Listened, listen
from .predictor import Predictor
from .predictors import open_model
from .schema import AudiovisualConfig, Device
from .scores import take_columns
from .species import Species, match, union
from .video import is_video, tracks
from .zoom import squared

if TYPE_CHECKING:
    from .sight_predictor import SightPredictor

BEST_FRAMES, THUMBNAIL_PX, LEAST_BOX_SCORE = 3, 320, 0.3
Method = Literal["calibrated", "score"]


@dataclass
class Observation:
    """Arrays are over the observer's species, with NaN where a side lacks one."""

    sight: np.ndarray | None = None
    sound: np.ndarray | None = None
    fused: np.ndarray = field(default_factory=lambda: np.zeros(0))
    decided_by: str = ""
    notes: list[str] = field(default_factory=list)
    frame_scores: list[tuple[float, np.ndarray]] = field(default_factory=list)
    best_frames: list[tuple[float, Image.Image]] = field(default_factory=list)
    listened: Listened | None = None


@dataclass
class Observer:
    eye: "SightPredictor | None"
    ear: Predictor | None
    fusion: Fusion
    detector: Detector | None = None

    def __post_init__(self) -> None:
        seen, heard = (side.species if side else () for side in (self.eye, self.ear))
        species = union([seen, heard])
        self.sight_columns, self.sound_columns = match(species, seen), match(species, heard)
        # A folder of photos gives one name, and the model for sound may know the others.
        self.species = tuple(
            each
            if each.common_name or at is None
            else Species(each.code, heard[at].scientific_name, heard[at].common_name)
            for each, at in zip(species, self.sound_columns, strict=True)
        )
        alone = [each for each, at in zip(seen, self.sound_columns, strict=False) if at is None]
        if heard and alone:
            log.warning(f"{len(alone)} of {len(seen)} species are known by sight only: {some(alone)}")

    def observe(self, path: Path) -> Observation:
        """Raises UnreadablePicture or UnreadableAudio if neither side can make anything of the file."""
        is_photo = path.suffix.lower() in PHOTO_SUFFIXES
        has_pictures, has_sound = tracks(path) if is_video(path) else (is_photo, not is_photo)
        result = Observation()
        if has_pictures and self.eye:
            try:
                self._look(path, self.eye, result)
            except UnreadablePicture as error:
                if not (has_sound and self.ear):
                    raise
                result.notes.append(str(error))
        if has_sound and self.ear:
            try:
                result.listened = listen(self.ear, path)
                result.sound = take_columns(result.listened.pooled(self.fusion.method)[None], self.sound_columns)[0]
                result.notes.append(result.listened.problem)
            except UnreadableAudio as error:
                if result.sight is None:
                    raise
                result.notes.append(f"its sound is unusable: {error}")
        elif self.ear and not is_photo:
            result.notes.append("no sound track")
        return self._decide(result, has_pictures)

    def _decide(self, result: Observation, has_pictures: bool) -> Observation:
        heard = result.sound is not None and self.fusion.hears(result.sound)
        if result.sound is not None and not heard:
            result.notes.append("no known bird is heard")
        if result.sight is not None:
            result.fused = self.fusion.fuse(result.sight, result.sound)
            result.decided_by = "sight and sound" if heard else "sight"
            if heard and result.sound is not None and (at := int(np.nanargmax(result.sound))) != result.fused.argmax():
                result.notes.append(f"it sounds more like {self.species[at].common_name or self.species[at].code}")
        elif result.sound is not None:
            result.fused, result.decided_by = np.nan_to_num(result.sound), "sound"
        elif has_pictures:
            raise UnreadablePicture("it has only pictures, and no --model is for sight")
        else:
            raise UnreadableAudio("it has no pictures, and no --model is for sound")
        result.notes = list(dict.fromkeys(filter(None, result.notes)))
        return result

    def _look(self, path: Path, eye: "SightPredictor", result: Observation) -> None:
        from .sight_predictor import stills

        frames, seen = stills(path, eye.run.config.frames), []
        for at_s, picture in frames:
            found = self.detector.find(picture).birds(LEAST_BOX_SCORE) if self.detector else None
            if found:
                picture = picture.crop(squared(found.corners[0], picture.size))
            logits, box = eye.see(picture, cropped=bool(found))
            shown = picture.crop(box)
            shown.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
            seen.append((at_s, logits, shown, bool(found)))
        result.notes.append(getattr(frames, "problem", ""))
        result.frame_scores = [(at_s, self._by_sight(logits[None])) for at_s, logits, _, _ in seen]
        with_bird = [each for each in seen if each[3]]
        if self.detector and not with_bird:
            result.notes.append("the detector found no bird")
        seen = with_bird or seen
        logits = np.stack([each[1] for each in seen])
        result.sight = self._by_sight(logits)
        result.best_frames = [(seen[at][0], seen[at][2]) for at in surest_first(logits)[:BEST_FRAMES]]

    def _by_sight(self, logits: np.ndarray) -> np.ndarray:
        return take_columns(self.fusion.sight(logits)[None], self.sight_columns)[0]


def open_eye(model: Path, device: Device) -> "SightPredictor":
    run = run_folder.open_run_of(AudiovisualConfig, model)

    from .hardware import choose
    from .sight_predictor import SightPredictor

    return SightPredictor(run, choose(device))


def sort_models(models: Sequence[Path | str]) -> dict[str, Path]:
    """By kind: audiovisual, audio or detector."""
    by_kind: dict[str, Path] = {}
    for model in (Path(model).expanduser() for model in models):
        kind = "detector" if is_detector(model) else run_folder.kind_of(model) or "audio"
        if by_kind.setdefault(kind, model) != model:
            raise UserError(
                f"{by_kind[kind]} and {model} are both taken as models for {run_folder.FOR[kind]}. Give one."
            )
    return by_kind


def open_observer(models: Sequence[Path | str], *, method: Method | None = None, device: Device = "auto") -> Observer:
    """A model for sound joins the sight run by species, in place of any sound network of its own."""
    by_kind = sort_models(models)
    for_sight, for_sound = by_kind.get("audiovisual"), by_kind.get("audio")
    if not for_sight and ("detector" in by_kind or not for_sound):
        raise UserError("Name a run that knows species by sight with --model, such as one of photos_laptop.")
    ear = open_model(for_sound, device) if for_sound else None
    detector = open_detector(by_kind["detector"], device) if "detector" in by_kind else None
    if not for_sight:
        return Observer(None, ear, Fusion())
    eye = open_eye(for_sight, device)
    if ear is None and eye.run.config.sound:
        own = read_fusion(for_sight, method or eye.run.config.fusion)
        return Observer(eye, open_model(for_sight / run_folder.SOUND, device), own, detector)
    own = read_fusion(for_sight, method or ("calibrated" if ear else eye.run.config.fusion))
    return Observer(eye, ear, replace(Fusion(), method=own.method, sight_temperature=own.sight_temperature), detector)
