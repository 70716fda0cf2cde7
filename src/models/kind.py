"""What every kind of model can be asked. A new kind is a subclass, and a line in `registry.KINDS`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from ..common.species import Species
from ..errors import UserError
from ..schema import PURPOSES, Device, Precision
from .predictor import Detector, Predictor

if TYPE_CHECKING:
    from .image_model import ImageModel

Task = Literal["audio", "audiovisual", "detector"]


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
