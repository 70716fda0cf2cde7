"""Soundscapes with their labels, from whichever kind of table a folder has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, floor
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.metrics import as_matrix
from ..common.recordings import ROW_S, Row, Soundscape
from ..common.species import Species, described_misses, from_label, is_unnamed, match_typed
from ..errors import UserError, plural, some
from ..media.audio import find_audio
from . import birdclef, cornell, raven
from .competition import with_audio
from .marked_audio import MarkedAudio, measured_seconds
from .tables import has_columns

MIN_OVERLAP_S = 0.25  # of a mark with a window, unless the window holds half of the mark
Labels = dict[str, frozenset[str]]


@dataclass(frozen=True)
class LabelledAudio:
    """`drawn` and `lengths_s` go by a soundscape's name, and are empty where the labels are a table's rows."""

    soundscapes: tuple[Soundscape, ...]
    labels: Labels  # by row id
    drawn: Mapping[str, tuple[raven.Mark, ...]] = field(default_factory=dict)
    lengths_s: Mapping[str, float] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        """Whether marks were drawn around the sounds. Otherwise each is a row, with the bird somewhere in it."""
        return bool(self.drawn)

    @cached_property
    def marks(self) -> Mapping[str, tuple[raven.Mark, ...]]:
        """The species that are there, by a soundscape's name, in seconds of its file."""
        if self.exact:
            return {name: tuple(self.with_verdict(name, present=True)) for name in self.drawn}
        return {
            soundscape.name: tuple(
                raven.Mark(start_s, end_s, label)
                for row in soundscape.rows
                if self.labels[row.row_id]
                for start_s, end_s in [_span(soundscape, row)]
                for label in sorted(self.labels[row.row_id])
                if not is_unnamed(label)
            )
            for soundscape in self.soundscapes
        }

    def with_verdict(self, name: str, *, present: bool | None) -> list[raven.Mark]:
        """List a soundscape's drawn marks of species that are there, were rejected, or are in doubt (None)."""
        return [mark for mark in self.drawn.get(name, ()) if mark.label and mark.present is present]

    def spans(self, soundscape: Soundscape) -> list[tuple[float, float]]:
        """The stretches that someone labelled, in seconds. Of the rest of the file nothing is known."""
        if self.exact:
            return [(0.0, self.lengths_s[soundscape.name])]
        spans: list[tuple[float, float]] = []
        for start_s, end_s in sorted(_span(soundscape, row) for row in soundscape.rows):
            if spans and start_s <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end_s, spans[-1][1]))
            else:
                spans.append((start_s, end_s))
        return spans

    def for_species(self, species: Sequence[Species]) -> "LabelledAudio":
        """With the labels of whichever column of a Raven table names these species."""
        if not self.exact or not species:
            return self
        drawn = raven.labelled_for(self.drawn, species)
        return replace(self, drawn=drawn, labels=_row_labels(self.soundscapes, drawn))

    def truth(self, row_ids: Sequence[str], species: Sequence[Species]) -> np.ndarray:
        """(rows, species). Labels of other species are named in a warning, and count as no bird."""
        labels = self.for_species(species).labels
        names = sorted(frozenset().union(*labels.values()))
        columns = match_typed([from_label(name) for name in names], species)
        codes = {name: species[at].code for name, at in zip(names, columns, strict=True) if at is not None}
        if names and not codes:
            raise UserError(
                f"None of the labels ({some(names, 4)}) is a species of the model ({some(species, 4)}). "
                "Label with its codes, or with scientific or common names."
            )
        if unknown := [name for name in names if name not in codes]:
            misses = described_misses([from_label(name) for name in unknown], species)
            log.warning(f"labels that are not among the species, and count as no bird: {misses}")
        if doubts := sum(len(self.with_verdict(name, present=None)) for name in self.drawn):
            log.warning(f"{plural(doubts, 'mark is', 'marks are')} unchecked or in doubt, and counted as no bird")
        rows = [{codes[name] for name in labels[row_id] if name in codes} for row_id in row_ids]
        return as_matrix(rows, [each.code for each in species])


def read_solution(path: Path) -> Labels:
    """Each row's species, from Cornell's `birds`, BirdCLEF's soundscape labels, or a column of 0 and 1 per class."""
    if has_columns(path, "filename") and not has_columns(path, "row_id"):
        return birdclef.read_labels(path)
    if has_columns(path, "row_id", "birds") or not has_columns(path, "row_id"):
        return cornell.read_birds(path)
    row_ids, classes, values = birdclef.read_probabilities(path)
    if not np.isin(values, (0, 1)).all():
        raise UserError(f"{path} holds other values than 0 and 1, so it is no solution. The submission comes first.")
    return {
        row_id: frozenset(classes[at] for at in row.nonzero()[0]) for row_id, row in zip(row_ids, values, strict=True)
    }


def read_labelled(
    data: Path, labels: Path | None = None, label_column: str | None = None, species: Sequence[Species] = ()
) -> LabelledAudio:
    """`labels` is a table, or a folder of Raven or Audacity files. Without it they are looked for in `data`."""
    for place in (data, labels):
        if place and not place.exists():
            raise UserError(f"There is no {place}.")
    tables = [
        data / name for name in (cornell.SOLUTION, birdclef.LABELS, birdclef.LABELS_OF_2021) if (data / name).is_file()
    ]
    labels = labels or next(iter(tables), data)
    if labels.is_dir():
        files = [path for path in sorted(labels.rglob("*")) if path.suffix.lower() == ".txt"]
        visible = [path for path in files if not any(part.startswith(".") for part in path.relative_to(labels).parts)]
        found = _from_marks([path for path in visible if raven.is_label_file(path)], data, label_column)
    elif raven.is_label_file(labels) and not has_columns(labels, "row_id"):
        found = _from_marks([labels], data, label_column)
    else:
        found = _from_solution(labels, data)
    if not any(soundscape.path for soundscape in found.soundscapes):
        raise UserError(
            f"No labelled soundscapes were found in {data}. It needs their audio, and {cornell.SOLUTION}, "
            f"{birdclef.LABELS}, or Raven or Audacity files named like the audio. --labels names another table."
        )
    return found.for_species(species)


def _from_solution(path: Path, data: Path) -> LabelledAudio:
    labels = read_solution(path)
    if (data / cornell.TEST_TABLE).is_file():
        rows, row_ids = cornell.read_test_rows(data / cornell.TEST_TABLE)
        if labels.keys() & set(row_ids):
            if unlisted := labels.keys() - set(row_ids):
                raise UserError(f"{path} has rows that {cornell.TEST_TABLE} lacks: {some(sorted(unlisted), 3)}.")
            asked = {name: kept for name in rows if (kept := [row for row in rows[name] if row.row_id in labels])}
            return LabelledAudio(with_audio(asked, find_audio(data / cornell.TEST_AUDIO)), labels)
    own_audio = (
        find_audio(data / birdclef.LABELLED_AUDIO) if path.name in (birdclef.LABELS, birdclef.LABELS_OF_2021) else []
    )
    return LabelledAudio(with_audio(birdclef.rows_by_file(labels, path), own_audio or find_audio(data)), labels)


def _from_marks(tables: Iterable[Path], data: Path, label_column: str | None) -> LabelledAudio:
    audio = MarkedAudio(data)
    soundscapes = []
    drawn = {}
    lengths_s = {}
    for path, marks in sorted(audio.read(tables, label_column).items()):
        name = path.relative_to(data).as_posix()
        drawn[name] = tuple(marks)
        lengths_s[name] = audio.seconds(path)
        soundscapes.append(Soundscape(name, path, birdclef.rows_of_file(name, lengths_s[name])))
    return LabelledAudio(tuple(soundscapes), _row_labels(soundscapes, drawn), drawn, lengths_s)


def _row_labels(soundscapes: Iterable[Soundscape], marks: Mapping[str, Sequence[raven.Mark]]) -> Labels:
    return {
        row.row_id: labels
        for each in soundscapes
        for row, labels in zip(each.rows, window_labels(marks[each.name], len(each.rows)), strict=True)
    }


def _span(soundscape: Soundscape, row: Row) -> tuple[float, float]:
    if row.end_s is not None:
        return max(row.end_s - ROW_S, 0.0), row.end_s
    return 0.0, measured_seconds(soundscape.path) if soundscape.path else 0.0


def window_labels(marks: Iterable[raven.Mark], windows: int) -> list[frozenset[str]]:
    labels: list[set[str]] = [set() for _ in range(windows)]
    for mark in marks:
        enough_s = min(MIN_OVERLAP_S, (mark.end_s - mark.start_s) / 2)
        first = floor(mark.start_s / ROW_S)
        for window in range(first, min(max(ceil(mark.end_s / ROW_S), first + 1), windows)):
            overlap_s = min(mark.end_s, (window + 1) * ROW_S) - max(mark.start_s, window * ROW_S)
            if mark.label and mark.present and overlap_s >= enough_s:
                labels[window].add(mark.label)
    return list(map(frozenset, labels))
