"""Late fusion of image and audio scores: applying, fitting and storing it. NaN marks a species that a model lacks."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.special import log_softmax, softmax

from ..common.settings import build
from ..common.storage import Format, read_json, write_json
from ..errors import UserError
from ..models.export_folder import FUSION

TEMPERATURES = np.geomspace(0.2, 5, 41)
WEIGHTS = np.linspace(0.05, 0.95, 19)
IMAGE_SMOOTHING = 0.005  # the share of probability that is spread evenly over the species
AUDIO_SMOOTHING = 0.2  # the bird that is heard is often not the one in the image
PRIOR_STRENGTH = 2.0  # pulls a fit on few videos towards a temperature of 1 and equal weights
MAX_AUDIO_ONLY = 50  # how many species that only the audio model knows take part in a fusion
TINY = 1e-7
FUSION_FORMAT = Format("fusion")


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """A rule for combining image and audio scores.

    The method `score` is the published weighted mean. `calibrated` is a weighted product of temperature-scaled
    probabilities, and treats a sound track as noise if no species scores at least `heard_from`.
    """

    method: Literal["score", "calibrated"] = "calibrated"
    sight_temperature: float = 1.0
    sound_temperature: float = 1.0
    sound_weight: float = 0.5
    heard_from: float = 0.2

    def image_scores(self, logits: np.ndarray) -> np.ndarray:
        """Pool logits (frames, species) into probabilities (species,). `calibrated` uses the more confident half."""
        if self.method == "score":
            return softmax(logits, axis=1).mean(axis=0)
        return softmax(logits[rank_frames(logits)[: ceil(len(logits) / 2)]].mean(axis=0) / self.sight_temperature)

    def has_bird(self, audio: np.ndarray) -> bool:
        """Return whether any species' audio score is high enough for the sound to be used."""
        return bool((audio >= (TINY if self.method == "score" else self.heard_from)).any())

    def audio_scores(self, audio: np.ndarray) -> np.ndarray:
        """Turn the audio model's independent per-species probabilities into a distribution that sums to 1."""
        clipped = audio.astype(float).clip(TINY, 1 - TINY)
        evidence = (
            np.log(clipped) if self.method == "score" else np.log(clipped / (1 - clipped)) / self.sound_temperature
        )
        return np.where(np.isnan(audio), np.nan, softmax(np.nan_to_num(evidence, nan=-np.inf)))

    def fuse(self, image: np.ndarray, audio: np.ndarray | None) -> np.ndarray:
        """Combine the result of `image_scores` with the audio model's raw probabilities, if it detects a bird."""
        if audio is None or not self.has_bird(audio):
            return np.nan_to_num(image)
        sides = np.stack([image, self.audio_scores(audio)])
        weights = np.array([[1 - self.sound_weight], [self.sound_weight]])
        if self.method == "score":
            return (weights * np.nan_to_num(sides)).sum(axis=0)
        # A species that a model lacks is taken to be as likely as one that it knows but did not rank first.
        choices = (~np.isnan(sides)).sum(axis=1).min()
        smoothing = np.array([[IMAGE_SMOOTHING], [AUDIO_SMOOTHING]])
        sides = np.where(np.isnan(sides), (1 - np.nanmax(sides, axis=1, keepdims=True)) / choices, sides)
        evidence = (2 * weights * np.log((1 - smoothing) * sides + smoothing / choices)).sum(axis=0)
        # Without this cap, a published model's thousands of low-scoring species would take most of the probability.
        audio_only = np.flatnonzero(np.isnan(image))
        evidence[audio_only[np.argsort(-audio[audio_only], kind="stable")[MAX_AUDIO_ONLY:]]] = -np.inf
        return softmax(evidence)


def rank_frames(logits: np.ndarray) -> np.ndarray:
    """Return the indices of the frames in descending order of their top probability."""
    return np.argsort(-log_softmax(logits, axis=1).max(axis=1), kind="stable")


def fit_fusion(
    start: Fusion, logits: Sequence[np.ndarray], audios: Sequence[np.ndarray | None], labels: Sequence[int]
) -> Fusion:
    """Fit each model's temperature, then the audio weight, by likelihood on examples that neither model trained on."""

    def log_loss(probabilities: Sequence[np.ndarray], truth: Sequence[int]) -> float:
        return -sum(np.log(scores[label] + TINY) for scores, label in zip(probabilities, truth, strict=True))

    fusion = start
    with_bird = [
        (audio, label)
        for audio, label in zip(audios, labels, strict=True)
        if audio is not None and start.has_bird(audio)
    ]
    if start.method == "calibrated":
        fusion = min(
            (replace(fusion, sight_temperature=float(value)) for value in TEMPERATURES),
            key=lambda trial: (
                log_loss(list(map(trial.image_scores, logits)), labels)
                + PRIOR_STRENGTH * np.log(trial.sight_temperature) ** 2
            ),
        )
        fusion = min(
            (replace(fusion, sound_temperature=float(value)) for value in TEMPERATURES),
            key=lambda trial: (
                log_loss(
                    [
                        (1 - AUDIO_SMOOTHING) * trial.audio_scores(audio) + AUDIO_SMOOTHING / len(audio)
                        for audio, _ in with_bird
                    ],
                    [label for _, label in with_bird],
                )
                + PRIOR_STRENGTH * np.log(trial.sound_temperature) ** 2
            ),
        )
    images = list(map(fusion.image_scores, logits))
    return min(
        (replace(fusion, sound_weight=round(float(value), 2)) for value in WEIGHTS),
        key=lambda trial: (
            log_loss(list(map(trial.fuse, images, audios)), labels)
            + PRIOR_STRENGTH * np.log(trial.sound_weight / (1 - trial.sound_weight)) ** 2
        ),
    )


def write_fusions(run: Path, fusions: Iterable[Fusion], fitted_on: str) -> None:
    write_json(run / FUSION, FUSION_FORMAT, {"fitted_on": fitted_on, "fusions": [asdict(fusion) for fusion in fusions]})


def read_fusion(run: Path, method: str) -> Fusion:
    stored = read_json(run / FUSION, FUSION_FORMAT).get("fusions", ()) if (run / FUSION).is_file() else ()
    if matching := [fusion for fusion in (build(Fusion, values) for values in stored) if fusion.method == method]:
        return matching[0]
    raise UserError(f"The model in {run} has lost its {FUSION} or its {method} fusion. Copy the whole folder.")
