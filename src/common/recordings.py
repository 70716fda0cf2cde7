"""What the readers of every data layout return: recordings to train on, and rows to answer."""

from dataclasses import dataclass
from pathlib import Path

from .species import Species

ROW_S = 5.0  # both competitions ask about 5 s at a time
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
    also: tuple[str, ...] = ()  # as surely in it as `code`, whereas `secondary` species only may be
    cut_from: Path | None = None  # the soundscape, of a clip

    @property
    def key(self) -> str:
        """Its name in a run's files, which survives a move of the data and a change of audio format."""
        return f"{self.code}/{self.stem}"


@dataclass(frozen=True)
class Collection:
    species: tuple[Species, ...]
    recordings: tuple[Recording, ...]
    noise: tuple[Path, ...] = ()
    licences: tuple[str, ...] = ()  # of models that labelled any of it
    negatives: tuple[Recording, ...] = ()  # clips in which a listener did not hear their species


@dataclass(frozen=True)
class Row:
    """The 5 s that end at `end_s`, or the whole file when that is None."""

    row_id: str
    end_s: float | None


@dataclass(frozen=True)
class Soundscape:
    """A file and the rows asked about it."""

    name: str
    path: Path | None
    rows: tuple[Row, ...]
