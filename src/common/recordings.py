"""The types that the readers of all data layouts return: recordings to train on, and soundscape rows to predict."""

from dataclasses import dataclass
from pathlib import Path

from .species import Species

ROW_S = 5.0  # the length of a row in both competitions
NOCALL = "nocall"


@dataclass(frozen=True)
class Recording:
    """A weakly labelled recording. `path` is None when a table lists it and no file has its name."""

    code: str
    stem: str
    path: Path | None
    extra: bool = False
    recordist: str = ""
    secondary: tuple[str, ...] = ()
    model_labelled: bool = False
    also: tuple[str, ...] = ()  # species as certain as `code`, whereas `secondary` species are only possible
    cut_from: Path | None = None  # for a clip, the soundscape that it was cut from
    weight: float = 1.0  # how often it is drawn, relative to the others

    @property
    def key(self) -> str:
        """The recording's name in a run's files. It stays the same if the data moves or changes audio format."""
        return f"{self.code}/{self.stem}"


@dataclass(frozen=True)
class Collection:
    """A training set: its species, labelled recordings and noise files."""

    species: tuple[Species, ...]
    recordings: tuple[Recording, ...]
    noise: tuple[Path, ...] = ()
    licences: tuple[str, ...] = ()  # of the models that labelled any of the recordings
    negatives: tuple[Recording, ...] = ()  # clips in which a listener did not hear the labelled species
    filtered_out: tuple[Recording, ...] = ()  # by the user's function; they still count when folds are dealt


@dataclass(frozen=True)
class Row:
    """A row to predict: the 5 s that end at `end_s`, or the whole file if `end_s` is None."""

    row_id: str
    end_s: float | None


@dataclass(frozen=True)
class Soundscape:
    """A soundscape file and the rows to predict for it."""

    name: str
    path: Path | None
    rows: tuple[Row, ...]
