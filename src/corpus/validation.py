"""Scores and metrics on what a fold holds out: each recording's first window, and every window of a soundscape."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common import metrics
from ..common.machine import in_order, usable_cores
from ..common.recordings import ROW_S, Recording
from ..common.window_scores import Scores
from ..formats import birdclef, cornell
from ..infer import predict_all, predict_rows
from ..media.audio import SHORTEST_TAIL_S
from ..media.cache import identity
from ..models.base import Predictor
from ..models.out_of_fold import HeldOut
from .recordings import Labelled
from .soundscapes import Track

THRESHOLD = 0.5
OF_SOUNDSCAPES = "soundscape_"  # the prefix of their metrics, in a run that also validates on recordings


@dataclass(frozen=True)
class Validation:
    """The scores of one fold, or of several, on held-out recordings and soundscapes."""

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
            prefix = OF_SOUNDSCAPES if self.recordings else ""
            results |= {prefix + name: value for name, value in soundscape_metrics(self.soundscapes).items()}
        return {name: value for name, value in results.items() if not np.isnan(value)}


def telling_metrics(data: Path) -> tuple[str, ...]:
    """Name the metrics that count for the data in a folder, with the one that says most about a test set first."""
    if birdclef.is_competition(data) or (data / birdclef.LABELS).is_file():
        is_2023 = birdclef.is_competition(data) and birdclef.read_sample(data)[1][0] == birdclef.FIRST_CLASS_OF_2023
        name = "cmap" if is_2023 else "macro_auc"
        return OF_SOUNDSCAPES + name, name
    if (data / cornell.TEST_TABLE).is_file():
        return f"{OF_SOUNDSCAPES}cmap", "samples_f1", "micro_f1", "cmap"
    return f"{OF_SOUNDSCAPES}cmap", "cmap", "file_cmap"


def score_first_windows(
    predictor: Predictor, recordings: Sequence[Recording], items: Sequence[Labelled], fold: int
) -> HeldOut:
    """Score the first window of each recording, and pair the scores with the recording's labels."""
    length = round(predictor.window_s * predictor.rate_hz)
    crops = in_order(lambda item: item.sound.read(0, length), items, usable_cores())
    _, probabilities = predict_all(predictor, crops, range(0, len(items) * length, length))
    starts_s = np.zeros(len(items))
    keys = np.array([recording.key for recording in recordings])
    truth = np.zeros_like(probabilities)
    for row, item in enumerate(items):
        truth[row, [item.label, *item.also]] = 1
    scores = Scores(keys, starts_s, starts_s + predictor.window_s, predictor.species, probabilities)
    audio = np.array([str(item.sound.source.absolute()) for item in items])
    return HeldOut(scores, truth, np.full(len(items), fold), audio, np.full(len(items), ""))


def score_every_window(predictor: Predictor, tracks: Sequence[Track], fold: int) -> HeldOut:
    """Score every window of each track, and pair the scores with the labels. Long windows are scored by 5 s row."""
    window_s = ROW_S if predictor.rows else predictor.window_s
    parts = []
    for track in tracks:
        start_s, values = (predict_rows if predictor.rows else predict_all)(predictor, track.sound.blocks())
        count = max(int(np.sum(start_s <= track.seconds - SHORTEST_TAIL_S)), 1)
        start_s = start_s[:count]
        scores = Scores(np.full(count, track.file.name), start_s, start_s + window_s, predictor.species, values[:count])
        truth = [track.labels.of_window(start, min(start + window_s, track.seconds)) for start in start_s]
        facts = (fold, str(track.file.audio.absolute()), identity(track.file.audio))
        parts.append(HeldOut(scores, np.stack(truth), *(np.full(count, fact) for fact in facts)))
    return HeldOut.joined(parts)


def per_species_metrics(held_out: HeldOut) -> dict[str, list[float]]:
    """Compute the columns of a run's table of species. The ranking metrics are means over the folds."""
    present = held_out.truth == 1
    precision, recall = metrics.precision_recall(
        present, np.isfinite(held_out.truth) & (held_out.scores.values > THRESHOLD)
    )
    return {
        "validated": present.sum(axis=0).tolist(),
        "precision": precision.tolist(),
        "recall": recall.tolist(),
        "average_precision": held_out.measure(metrics.average_precisions).tolist(),
        "auc": held_out.measure(metrics.aucs).tolist(),
    }


def soundscape_metrics(held_out: HeldOut) -> dict[str, float]:
    return _ranking_metrics(held_out) | {"file_cmap": float(held_out.by_file().measure(metrics.cmap))}


def _ranking_metrics(held_out: HeldOut) -> dict[str, float]:
    return {metric.__name__: float(held_out.measure(metric)) for metric in (metrics.macro_auc, metrics.cmap)}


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
