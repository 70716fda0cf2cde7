"""The interfaces through which jobs use every kind of model, without asking which kind it is.

A new kind of model is a subclass of `StoredModel`, and a line in `registry.KINDS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from ..common.boxes import Boxes
from ..common.species import Species
from ..errors import UserError
from ..schema import PURPOSES, Device, PostProcess, Precision

if TYPE_CHECKING:
    from PIL import Image

    from .vision.image_model import ImageModel

# A scan keeps no lower scores, so with this floor its stored scores give what the audio would.
MIN_SCORE = 1e-3
MAX_PROBABILITY = 1 - 1e-6
KERNEL_GAMMA = 1.5

MIN_LOGIT = -87.0  # its probability is the least that float32 holds in full

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

Task = Literal["audio", "audiovisual", "detector"]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """A logit that is not a number counts as the lowest."""
    return 1 / (1 + np.exp(-np.fmax(logits, MIN_LOGIT)))


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.astype(np.float64).clip(MIN_SCORE, MAX_PROBABILITY)
    return np.log(clipped / (1 - clipped)).astype(np.float32)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Each row at length 1; a row of zeros stays."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows / np.maximum(lengths, 1e-12)[:, None]


def compressed(embeddings: np.ndarray) -> np.ndarray:
    """Signed square roots at length 1, so that neither a few strong features nor loudness decide what is alike."""
    embeddings = embeddings.astype(np.float32, copy=False)
    return unit_rows(np.copysign(np.sqrt(np.abs(embeddings)), embeddings))


def directions(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return unit_rows(compressed(embeddings) - centre)


def kernel(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """(rows, landmarks) for two sets of `directions`: 1 for the same sound, and 0 for unrelated ones."""
    return np.expm1(KERNEL_GAMMA * (rows @ landmarks.T)) / np.float32(np.expm1(KERNEL_GAMMA))


@dataclass(frozen=True, eq=False)
class Correction:
    """What one round of adapting does to some species' logits: it adds kernel @ weights + bias."""

    columns: np.ndarray  # (changed,) among the adapted model's species
    centre: np.ndarray  # (features,)
    landmarks: np.ndarray  # (landmarks, features)
    weights: np.ndarray  # (landmarks, changed)
    bias: np.ndarray  # (changed,)

    def corrected(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """`probabilities` and the result have the shape (windows, changed)."""
        likeness = kernel(directions(embeddings, self.centre), self.landmarks)
        return sigmoid(logits_of(probabilities) + likeness @ self.weights + self.bias)


@dataclass(frozen=True, eq=False)
class Head:
    """`species` are the base's, then the new classes. Each round of adapting adds one of `corrections`."""

    species: tuple[Species, ...]
    corrections: tuple[Correction, ...] = ()

    @cached_property
    def columns(self) -> np.ndarray:
        """Those that it changes, in rising order."""
        return np.unique(np.concatenate([np.zeros(0, int), *(each.columns for each in self.corrections)]))

    def apply(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """From the base's probabilities (windows, its species) to (windows, species)."""
        result = np.zeros((len(probabilities), len(self.species)), np.float32)
        result[:, : probabilities.shape[1]] = probabilities
        result[:, self.columns] = self.corrected(result[:, self.columns], embeddings)
        return result

    def corrected(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """The same for `columns` alone. A new class comes in with the probability 0."""
        result = probabilities.astype(np.float32)
        for correction in self.corrections:
            own = np.searchsorted(self.columns, correction.columns)
            result[:, own] = correction.corrected(result[:, own], embeddings)
        return result


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray  # (windows, species)
    embeddings: np.ndarray  # (windows, features)


class Predictor(ABC):
    path: Path
    name: str
    fingerprint: str  # the same for a copy, and another for other weights
    licence: str  # one that may reach what it teaches; empty if none
    species: tuple[Species, ...]
    rate_hz: int
    window_s: float
    postprocess: PostProcess
    networks: int  # how many it averages; a caller short of time may lower it

    @abstractmethod
    def predict(self, waveforms: np.ndarray) -> Prediction:
        """Score float32 waveforms (windows, samples) of `window_s` at `rate_hz`."""

    @property
    def base(self) -> "Predictor":
        """The model that gives the embeddings: this one, unless it was adapted from another."""
        return self

    @property
    def head(self) -> Head:
        """What turns the base's scores into this model's. It changes nothing unless the model was adapted."""
        return Head(self.species)


class Detector(Protocol):
    name: str
    categories: tuple[str, ...]
    size_px: int
    batch_size: int  # how many images `find_each` should get

    def find(self, image: "Image.Image") -> Boxes: ...

    def find_each(self, images: Sequence["Image.Image"]) -> list[Boxes]: ...


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `info` and `runs` show. `facts` are lines of this kind's own, by their title."""

    title: str
    kind: str
    network: str
    species: tuple[Species, ...]
    facts: dict[str, str] = field(default_factory=dict)
    held_out: dict[str, float] = field(default_factory=dict)
    licence: str = ""
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class Bundled:
    """A model in a Kaggle bundle: its folder's name, its files by their place in that, and the wheels it needs."""

    name: str
    files: dict[Path, Path]
    requirements: tuple[str, ...] = ()
    warning: str = ""  # for whoever uploads it


@dataclass(frozen=True, kw_only=True)
class Companions:
    """Where a model's own range model and common names are: with the `published` model, or near its `labels`."""

    published: str = ""
    folder: Path | None = None
    labels: Path | None = None


class StoredModel(ABC):
    """A model that has been recognised, and not yet loaded. A kind overrides what its task allows."""

    task: Task
    noun = "a model"
    keeps_results = False  # whether `path` is a folder of ours, in which `tune` and `evaluate` store theirs

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def recognise(cls, path: Path) -> Self | None:
        """None if `path` is not of this kind. It must be quick, and import nothing slow."""

    @abstractmethod
    def describe(self) -> Description: ...

    @property
    def source(self) -> str:
        """What opens this model again, from any working folder."""
        return str(self.path.resolve())

    @property
    def base(self) -> "StoredModel":
        """The model that this one was adapted from, or else itself."""
        return self

    @property
    def origin(self) -> str:
        """The `source` that the base had when it was first adapted."""
        return self.source

    @property
    def learnt_from(self) -> tuple[str, ...]:
        """What each round of adapting learnt from."""
        return ()

    def companions(self) -> Companions:
        return Companions()

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        raise self.not_for("audio")

    def open_image_model(self, device: Device) -> "ImageModel":
        raise self.not_for("audiovisual")

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        raise self.not_for("detector")

    def bundled(self) -> Bundled:
        raise self.not_for("audio")

    def not_for(self, task: Task) -> UserError:
        return UserError(
            f"{self.path} is {self.noun} for {PURPOSES[self.task]}, and this needs one for {PURPOSES[task]}."
        )


def format_metrics(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items() if isinstance(value, float))
