"""A model once it is open. Jobs use every kind through these, and never ask which kind it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ..common.boxes import Boxes
from ..common.species import Species
from ..schema import PostProcess

if TYPE_CHECKING:
    from PIL import Image

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
MIN_LOGIT = -87.0  # its probability is the least that float32 holds in full


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray  # (windows, species)
    embeddings: np.ndarray  # (windows, features)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """A logit that is not a number counts as the lowest."""
    return 1 / (1 + np.exp(-np.fmax(logits, MIN_LOGIT)))


class Predictor(Protocol):
    path: Path
    name: str
    fingerprint: str  # the same for a copy, and another for other weights
    licence: str  # one that may reach what it teaches; empty if none
    species: tuple[Species, ...]
    rate_hz: int
    window_s: float
    postprocess: PostProcess
    networks: int  # how many it averages; a caller short of time may lower it

    def predict(self, waveforms: np.ndarray) -> Prediction:
        """For float32 waveforms (windows, samples) of `window_s` at `rate_hz`."""
        ...


class Detector(Protocol):
    name: str
    categories: tuple[str, ...]
    size_px: int
    batch_size: int  # how many images `find_each` should get

    def find(self, image: "Image.Image") -> Boxes: ...

    def find_each(self, images: Sequence["Image.Image"]) -> list[Boxes]: ...
