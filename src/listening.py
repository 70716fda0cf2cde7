"""What a model for sound makes of one whole file, in memory that hardly grows with its length."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .audio import Decoder, regular_starts
from .detections import sparse
from .infer import batches, predict
from .predictor import Predictor


@dataclass(frozen=True)
class Listened:
    peak: np.ndarray  # (species,), over windows
    mean: np.ndarray
    windows: int
    scores: np.ndarray  # of SPARSE
    best_start_s: float
    best_waveform: np.ndarray
    problem: str

    def pooled(self, method: str) -> np.ndarray:
        return self.mean if method == "score" else self.peak


def listen(predictor: Predictor, path: Path) -> Listened:
    """Raises UnreadableAudio."""
    rate_hz, decoder = predictor.rate_hz, Decoder(path, predictor.rate_hz)
    peak, total = np.zeros((2, len(predictor.species)))
    windows, parts, best = 0, [], (0.0, np.zeros(0))
    for starts_s, waveforms in batches(
        decoder, regular_starts(predictor.window_s, rate_hz), rate_hz, predictor.window_s
    ):
        values = predict(predictor, waveforms).probabilities
        if not windows or values.max() > peak.max():
            row = values.max(axis=1).argmax()
            best = (float(starts_s[row]), waveforms[row].copy())
        parts.append(sparse(values, windows))
        peak, total, windows = np.maximum(peak, values.max(axis=0)), total + values.sum(axis=0), windows + len(values)
    return Listened(peak, total / windows, windows, np.concatenate(parts), *best, decoder.problem)
