"""Scores and metrics on what a fold holds out: each recording's first window, and every window of a soundscape."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..common import metrics
from ..common.recordings import Recording
from ..common.window_scores import Scores, concatenate
from ..infer import predict_windows
from ..models.base import Predictor
from .recordings import Labelled
from .soundscapes import Track

THRESHOLD = 0.5


@dataclass(frozen=True)
class HeldOut:
    """Scores on held-out audio. `truth` has the shape of their values, and is 1, 0, or NaN where unknown."""

    scores: Scores
    truth: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls(concatenate([part.scores for part in parts]), np.concatenate([part.truth for part in parts]))

    def by_file(self) -> "HeldOut":
        """Reduce to one row per file: each species' highest score, and whether it is labelled anywhere in the file."""
        scores = self.scores
        firsts = np.flatnonzero(scores.start_s == 0)
        values = np.maximum.reduceat(scores.values, firsts)
        ends_s = np.maximum.reduceat(scores.end_s, firsts)
        whole = Scores(scores.files[firsts], scores.start_s[firsts], ends_s, scores.species, values)
        return HeldOut(whole, np.fmax.reduceat(self.truth, firsts))

    def only(self, species: np.ndarray) -> "HeldOut":
        """Return a copy in which the truth is unknown (NaN) for all but the flagged species."""
        return HeldOut(self.scores, np.where(species, self.truth, np.nan))

    def soundscape_metrics(self) -> dict[str, float]:
        return _ranking_metrics(self) | {"file_cmap": _ranking_metrics(self.by_file())["cmap"]}


@dataclass(frozen=True)
class Validation:
    recordings: HeldOut | None
    soundscapes: HeldOut | None

    @classmethod
    def joined(cls, parts: Sequence["Validation"]) -> "Validation":
        recordings = [part.recordings for part in parts if part.recordings]
        soundscapes = [part.soundscapes for part in parts if part.soundscapes]
        return cls(
            HeldOut.joined(recordings) if recordings else None, HeldOut.joined(soundscapes) if soundscapes else None
        )

    def metrics(self) -> dict[str, float]:
        """Compute the validation metrics, macro AUC and cmAP first. Undefined ones are left out."""
        results: dict[str, float] = {}
        if self.recordings:
            results |= _ranking_metrics(self.recordings) | _recording_metrics(self.recordings)
        if self.soundscapes:
            prefix = "soundscape_" if self.recordings else ""
            results |= {prefix + name: value for name, value in self.soundscapes.soundscape_metrics().items()}
        return {name: value for name, value in results.items() if not np.isnan(value)}


def score_first_windows(predictor: Predictor, recordings: Sequence[Recording], items: Sequence[Labelled]) -> HeldOut:
    """Score the first window of each recording, and pair the scores with the recording's labels."""
    length = round(predictor.window_s * predictor.rate_hz)
    starts = range(0, len(items) * length, length)
    scored = predict_windows(predictor, (item.sound.read(0, length) for item in items), starts)
    starts_s = np.zeros(len(items))
    keys = np.array([recording.key for recording in recordings])
    probabilities = np.concatenate([batch.probabilities for batch in scored])
    truth = np.zeros_like(probabilities)
    for row, item in enumerate(items):
        truth[row, [item.label, *item.also]] = 1
    return HeldOut(Scores(keys, starts_s, starts_s + predictor.window_s, predictor.species, probabilities), truth)


def score_every_window(predictor: Predictor, tracks: Sequence[Track]) -> HeldOut:
    """Score every window of each track, cut as `scan` cuts them, and pair the scores with the labels."""
    window_s = predictor.window_s
    parts = []
    for track in tracks:
        for batch in predict_windows(predictor, track.sound.blocks()):
            start_s = batch.start_s
            names = np.full(len(start_s), track.file.name)
            scores = Scores(names, start_s, start_s + window_s, predictor.species, batch.probabilities)
            truth = [track.labels.of_window(start, min(start + window_s, track.seconds)) for start in start_s]
            parts.append(HeldOut(scores, np.stack(truth)))
    return HeldOut.joined(parts)


def per_species_metrics(held_out: HeldOut) -> dict[str, list[float]]:
    present = held_out.truth == 1
    known = np.isfinite(held_out.truth)
    precision, recall = metrics.precision_recall(present, known & (held_out.scores.values > THRESHOLD))
    return {
        "validated": present.sum(axis=0).tolist(),
        "precision": precision.tolist(),
        "recall": recall.tolist(),
        "average_precision": metrics.average_precisions(present, held_out.scores.values, known).tolist(),
    }


def _ranking_metrics(held_out: HeldOut) -> dict[str, float]:
    arguments = (held_out.truth == 1, held_out.scores.values, np.isfinite(held_out.truth))
    return {"macro_auc": metrics.macro_auc(*arguments), "cmap": metrics.cmap(*arguments)}


def _recording_metrics(held_out: HeldOut) -> dict[str, float]:
    truth = held_out.truth == 1
    values = held_out.scores.values
    chosen = values > THRESHOLD
    of_truth = np.where(truth, values, 1 - values).clip(min=1e-7)
    return {
        "val_loss": float(-np.log(of_truth).mean()),
        "micro_f1": metrics.micro_f1(truth, chosen),
        "samples_f1": metrics.row_f1(truth, chosen),
        "top1": float(truth[np.arange(len(truth)), values.argmax(axis=1)].mean()),
    }
