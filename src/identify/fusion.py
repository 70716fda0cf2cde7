"""Fusion of image and audio scores, and its file in a run. NaN marks a species that a model does not know."""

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
IMAGE_DOUBT = 0.005
AUDIO_DOUBT = 0.2  # the bird that is heard is often not the one in the image
PRIOR = 2.0  # how firmly a fit on a few videos is held to a temperature of 1 and equal weights
MAX_AUDIO_ONLY = 50  # species that the image model lacks, and that take part in a fusion
TINY = 1e-7
FUSION_FORMAT = Format("fusion")


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """`score` is the published weighted mean. Under `heard_from`, `calibrated` takes a sound track for noise."""

    method: Literal["score", "calibrated"] = "calibrated"
    sight_temperature: float = 1.0
    sound_temperature: float = 1.0
    sound_weight: float = 0.5
    heard_from: float = 0.2

    def image_scores(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities (species,) from logits (frames, species): of all frames, or of the surer half."""
        if self.method == "score":
            return softmax(logits, axis=1).mean(axis=0)
        return softmax(logits[surest_first(logits)[: ceil(len(logits) / 2)]].mean(axis=0) / self.sight_temperature)

    def has_bird(self, audio: np.ndarray) -> bool:
        return bool((audio >= (TINY if self.method == "score" else self.heard_from)).any())

    def audio_scores(self, audio: np.ndarray) -> np.ndarray:
        """Each species' own probability, as shares of one."""
        clipped = audio.astype(float).clip(TINY, 1 - TINY)
        evidence = (
            np.log(clipped) if self.method == "score" else np.log(clipped / (1 - clipped)) / self.sound_temperature
        )
        return np.where(np.isnan(audio), np.nan, softmax(np.nan_to_num(evidence, nan=-np.inf)))

    def fuse(self, image: np.ndarray, audio: np.ndarray | None) -> np.ndarray:
        """For what `image_scores` returned, and the audio model's own probabilities."""
        if audio is None or not self.has_bird(audio):
            return np.nan_to_num(image)
        sides = np.stack([image, self.audio_scores(audio)])
        weights = np.array([[1 - self.sound_weight], [self.sound_weight]])
        if self.method == "score":
            return (weights * np.nan_to_num(sides)).sum(axis=0)
        # What a side does not know is as likely as what it knows and did not choose.
        choices = (~np.isnan(sides)).sum(axis=1).min()
        doubt = np.array([[IMAGE_DOUBT], [AUDIO_DOUBT]])
        sides = np.where(np.isnan(sides), (1 - np.nanmax(sides, axis=1, keepdims=True)) / choices, sides)
        evidence = (2 * weights * np.log((1 - doubt) * sides + doubt / choices)).sum(axis=0)
        # Or the thousands that a published model knows, and does not hear, would add up to the largest share.
        audio_only = np.flatnonzero(np.isnan(image))
        evidence[audio_only[np.argsort(-audio[audio_only], kind="stable")[MAX_AUDIO_ONLY:]]] = -np.inf
        return softmax(evidence)


def surest_first(logits: np.ndarray) -> np.ndarray:
    return np.argsort(-log_softmax(logits, axis=1).max(axis=1), kind="stable")


def fit_fusion(
    start: Fusion, logits: Sequence[np.ndarray], audios: Sequence[np.ndarray | None], labels: Sequence[int]
) -> Fusion:
    """By likelihood, on examples that neither network trained on: first each side's temperature, then the weight."""

    def log_loss(probabilities: Sequence[np.ndarray], truth: Sequence[int]) -> float:
        return -sum(np.log(each[label] + TINY) for each, label in zip(probabilities, truth, strict=True))

    fusion = start
    with_bird = [
        (audio, label)
        for audio, label in zip(audios, labels, strict=True)
        if audio is not None and start.has_bird(audio)
    ]
    if start.method == "calibrated":
        fusion = min(
            (replace(fusion, sight_temperature=float(value)) for value in TEMPERATURES),
            key=lambda each: (
                log_loss(list(map(each.image_scores, logits)), labels) + PRIOR * np.log(each.sight_temperature) ** 2
            ),
        )
        fusion = min(
            (replace(fusion, sound_temperature=float(value)) for value in TEMPERATURES),
            key=lambda each: (
                log_loss(
                    [(1 - AUDIO_DOUBT) * each.audio_scores(audio) + AUDIO_DOUBT / len(audio) for audio, _ in with_bird],
                    [label for _, label in with_bird],
                )
                + PRIOR * np.log(each.sound_temperature) ** 2
            ),
        )
    images = list(map(fusion.image_scores, logits))
    return min(
        (replace(fusion, sound_weight=round(float(value), 2)) for value in WEIGHTS),
        key=lambda each: (
            log_loss(list(map(each.fuse, images, audios)), labels)
            + PRIOR * np.log(each.sound_weight / (1 - each.sound_weight)) ** 2
        ),
    )


def write_fusions(run: Path, fusions: Iterable[Fusion], fitted_on: str) -> None:
    write_json(run / FUSION, FUSION_FORMAT, {"fitted_on": fitted_on, "fusions": [asdict(fusion) for fusion in fusions]})


def read_fusion(run: Path, method: str) -> Fusion:
    stored = read_json(run / FUSION, FUSION_FORMAT).get("fusions", ()) if (run / FUSION).is_file() else ()
    if found := [fusion for fusion in (build(Fusion, values) for values in stored) if fusion.method == method]:
        return found[0]
    raise UserError(f"The model in {run} has lost its {FUSION}, or the {method} fusion in it. Copy the whole folder.")
