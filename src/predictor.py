"""What `--model` opens. Jobs use any kind of model through this, and never ask which kind it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from .schema import PostProcess
from .species import Species


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray  # (windows, species)
    embeddings: np.ndarray  # (windows, features)


class Predictor(Protocol):
    path: Path
    name: str
    fingerprint: str  # the same for a copy, and another for other weights
    terms: str  # a licence that may reach what it teaches; empty if none
    species: tuple[Species, ...]
    rate_hz: int
    window_s: float
    postprocess: PostProcess
    networks: int  # how many it averages; a caller short of time may lower it

    def predict(self, waveforms: np.ndarray) -> Prediction:
        """For float32 waveforms (windows, samples) of `window_s` at `rate_hz`."""
        ...
