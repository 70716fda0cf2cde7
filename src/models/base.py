"""The interfaces that all kinds of model share, and the kernel head that corrects an adapted model's scores.

To add a kind of model, subclass `StoredModel` and list the subclass in `registry.KINDS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from ..common.boxes import Boxes
from ..common.species import Species
from ..common.window_scores import top_scores
from ..errors import UserError
from ..schema import PURPOSES, Device, PostProcess, Precision

if TYPE_CHECKING:
    from PIL import Image

    from .vision.image_model import ImageModel

# A scan stores no lower scores. Clipping here makes stored and freshly predicted scores give the same logits.
MIN_SCORE = 1e-3
MAX_PROBABILITY = 1 - 1e-6
KERNEL_GAMMA = 1.5

MIN_LOGIT = -87.0  # gives about the smallest probability that float32 holds at full precision

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

Task = Literal["audio", "audiovisual", "detector"]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Convert logits to probabilities. A NaN counts as the lowest logit."""
    return 1 / (1 + np.exp(-np.fmax(logits, MIN_LOGIT)))


def to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Convert probabilities to logits, after clipping them to `MIN_SCORE` and `MAX_PROBABILITY`."""
    clipped = probabilities.astype(np.float64).clip(MIN_SCORE, MAX_PROBABILITY)
    return np.log(clipped / (1 - clipped)).astype(np.float32)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A row of zeros is left unchanged."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows / np.maximum(lengths, 1e-12)[:, None]


def compressed(embeddings: np.ndarray) -> np.ndarray:
    """Take signed square roots and L2-normalise, so that neither loudness nor a few features dominate similarity."""
    embeddings = embeddings.astype(np.float32, copy=False)
    return unit_rows(np.copysign(np.sqrt(np.abs(embeddings)), embeddings))


def directions(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Compress the embeddings, subtract `centre`, and scale each row to unit length."""
    return unit_rows(compressed(embeddings) - centre)


def kernel(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return similarities (rows, landmarks) between two sets of `directions`: 1 if identical, 0 if unrelated."""
    return np.expm1(KERNEL_GAMMA * (rows @ landmarks.T)) / np.float32(np.expm1(KERNEL_GAMMA))


@dataclass(frozen=True, eq=False)
class Correction:
    """The change that one round of adapting makes to some species' logits: it adds kernel @ weights + bias."""

    columns: np.ndarray  # (changed,) indices into the adapted model's species
    centre: np.ndarray  # (features,)
    landmarks: np.ndarray  # (landmarks, features)
    weights: np.ndarray  # (landmarks, changed)
    bias: np.ndarray  # (changed,)

    def corrected(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Return the probabilities with this correction applied. Both have the shape (windows, changed)."""
        similarity = kernel(directions(embeddings, self.centre), self.landmarks)
        return sigmoid(to_logits(probabilities) + similarity @ self.weights + self.bias)


@dataclass(frozen=True, eq=False)
class Head:
    """The corrections that turn a base model's scores into an adapted model's, one for each round of adapting.

    `species` lists the base model's species first, then the new classes.
    """

    species: tuple[Species, ...]
    corrections: tuple[Correction, ...] = ()

    @cached_property
    def columns(self) -> np.ndarray:
        """The indices of the species that any correction changes, in ascending order."""
        return np.unique(np.concatenate([np.zeros(0, int), *(correction.columns for correction in self.corrections)]))

    def apply(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Turn the base model's probabilities (windows, base species) into the adapted model's (windows, species)."""
        result = np.zeros((len(probabilities), len(self.species)), np.float32)
        result[:, : probabilities.shape[1]] = probabilities
        # Corrections start from the scores that a scan stores, so that `apply` gives the same result.
        stored = result[:, self.columns] * top_scores(result, MIN_SCORE)[:, self.columns]
        result[:, self.columns] = self.corrected(stored, embeddings)
        return result

    def corrected(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """Apply every correction to probabilities that hold only `columns`. Pass 0 for a new class."""
        result = probabilities.astype(np.float32)
        for correction in self.corrections:
            positions = np.searchsorted(self.columns, correction.columns)
            result[:, positions] = correction.corrected(result[:, positions], embeddings)
        return result


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray  # (windows, species)
    embeddings: np.ndarray  # (windows, features)
    rows: np.ndarray | None = field(default=None, kw_only=True)  # (windows, rows, species), if the model has `rows`


class Predictor(ABC):
    """A loaded audio model, which gives species probabilities and embeddings for windows of audio."""

    path: Path
    name: str
    fingerprint: str  # identifies the weights, so a copy of the model has the same one
    licence: str  # terms that may also bind a model trained on this one's scores; empty if there are none
    species: tuple[Species, ...]
    rate_hz: int
    window_s: float
    postprocess: PostProcess
    networks: int  # the number of networks averaged; a caller that is short of time may lower it
    rows = 0  # how many 5 s rows at the start of a long window it scores separately
    batch_size = 16  # how many windows keep its device busy

    @abstractmethod
    def predict(self, waveforms: np.ndarray) -> Prediction:
        """Score float32 waveforms (windows, samples) of `window_s` at `rate_hz`."""

    @property
    def base(self) -> "Predictor":
        """The model that computes the embeddings: this one, unless it was adapted from another."""
        return self

    @property
    def head(self) -> Head:
        """The head that turns the base model's scores into this model's. It is empty unless the model was adapted."""
        return Head(self.species)


class Detector(Protocol):
    name: str
    categories: tuple[str, ...]
    size_px: int
    batch_size: int  # how many images to pass to `find_in_batch` at a time

    def find(self, image: "Image.Image") -> Boxes: ...

    def find_in_batch(self, images: Sequence["Image.Image"]) -> list[Boxes]: ...


@dataclass(frozen=True, kw_only=True)
class Description:
    """The details of a model that `info` and `runs` show. `facts` maps titles to lines specific to its kind."""

    title: str
    kind: str
    network: str
    species: tuple[Species, ...]
    facts: dict[str, str] = field(default_factory=dict)
    held_out: dict[str, str] = field(default_factory=dict)  # formatted metrics by name
    judged_by: str = ""
    settings: dict[str, object] = field(default_factory=dict)
    licence: str = ""
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class Bundled:
    """A model's part of a Kaggle bundle: its folder name, its files by path in that folder, and the wheels it needs."""

    name: str
    files: dict[Path, Path]
    requirements: tuple[str, ...] = ()
    warning: str = ""  # shown to the user who uploads the bundle


@dataclass(frozen=True, kw_only=True)
class Companions:
    """Where to find a model's range model and common names: from the `published` model, or in local files."""

    published: str = ""
    folder: Path | None = None
    labels: Path | None = None


class StoredModel(ABC):
    """A model that has been recognised but not loaded yet. A subclass overrides the methods that its task supports."""

    task: Task
    noun = "a model"
    keeps_results = False  # whether `path` is a fieldmark folder in which `tune` and `evaluate` can store results

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def recognise(cls, path: Path) -> Self | None:
        """Return the model at `path`, or None if it is of another kind. This must be fast and avoid slow imports."""

    @abstractmethod
    def describe(self) -> Description: ...

    @property
    def source(self) -> str:
        """The name or absolute path that opens this model from any working directory."""
        return str(self.path.resolve())

    @property
    def base(self) -> "StoredModel":
        """The model that this one was adapted from, or this model if it is not adapted."""
        return self

    @property
    def origin(self) -> str:
        """The `source` that the base model had when it was first adapted."""
        return self.source

    @property
    def learnt_from(self) -> tuple[str, ...]:
        """A description of the training data of each round of adapting."""
        return ()

    def companions(self) -> Companions:
        """Return where to find this model's range model and common names."""
        return Companions()

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        raise self.wrong_task_error("audio")

    def among(self, candidates: Callable[[], Sequence[Species]]) -> "StoredModel":
        """Return this model with the species to choose among. Only a model without its own asks for them."""
        return self

    def open_image_model(self, device: Device) -> "ImageModel":
        raise self.wrong_task_error("audiovisual")

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        raise self.wrong_task_error("detector")

    def bundled(self) -> Bundled:
        """Return the files and requirements that a Kaggle bundle needs for this model."""
        raise self.wrong_task_error("audio")

    def wrong_task_error(self, task: Task) -> UserError:
        return UserError(
            f"{self.path} is {self.noun} for {PURPOSES[self.task]}, and this needs one for {PURPOSES[task]}."
        )


def format_metrics(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items() if isinstance(value, float))
