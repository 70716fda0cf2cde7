"""Judge a network on the first window of each recording that it did not train on."""

from collections.abc import Sequence

import numpy as np

from . import metrics
from .data import Labelled
from .predictor import Predictor
from .recordings import Recording
from .scores import Scores

THRESHOLD = 0.5
WINDOWS_AT_ONCE = 32


def first_windows(predictor: Predictor, recordings: Sequence[Recording], items: Sequence[Labelled]) -> Scores:
    length = round(predictor.window_s * predictor.rate_hz)
    values = [
        predictor.predict(np.stack([item.sound.read(0, length) for item in items[at : at + WINDOWS_AT_ONCE]]))
        for at in range(0, len(items), WINDOWS_AT_ONCE)
    ]
    starts_s = np.zeros(len(items))
    keys = np.array([recording.key for recording in recordings])
    probabilities = np.concatenate([prediction.probabilities for prediction in values])
    return Scores(keys, starts_s, starts_s + predictor.window_s, predictor.species, probabilities)


def truth_of(scores: Scores) -> np.ndarray:
    """A recording's key starts with its species."""
    labels = [{key.rpartition("/")[0]} for key in scores.files]
    return metrics.as_matrix(labels, [species.code for species in scores.species])


def figures(scores: Scores) -> dict[str, float]:
    truth, chosen = truth_of(scores), scores.values > THRESHOLD
    of_truth = np.where(truth, scores.values, 1 - scores.values).clip(min=1e-7)
    return {
        "val_loss": float(-np.log(of_truth).mean()),
        "micro_f1": metrics.micro_f1(truth, chosen),
        "samples_f1": metrics.row_f1(truth, chosen),
        "top1": float(truth[np.arange(len(truth)), scores.values.argmax(axis=1)].mean()),
    }


def per_species(scores: Scores) -> dict[str, list[float]]:
    truth = truth_of(scores)
    precision, recall = metrics.precision_recall(truth, scores.values > THRESHOLD)
    return {
        "validated": truth.sum(axis=0).tolist(),
        "precision": precision.tolist(),
        "recall": recall.tolist(),
        "average_precision": metrics.average_precisions(truth, scores.values).tolist(),
    }
