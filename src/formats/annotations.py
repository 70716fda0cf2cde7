"""Soundscape annotations: read any kind of label table, and turn its labels into targets for a window."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from ..common.file_search import find_files
from ..common.logging import log
from ..common.metrics import as_matrix
from ..common.recordings import ROW_S, Soundscape
from ..common.remote import RemotePath
from ..common.species import Species, describe_missing, folded, from_label, is_unnamed, match_user_names
from ..errors import UserError, plural, some
from ..media.audio import find_audio
from . import birdclef, cornell, raven
from .competition import with_audio
from .raven import MarkedAudio, measured_seconds
from .tables import has_columns

MIN_OVERLAP_S = 0.25  # a window needs this much of an exact annotation, or half of a shorter one, to be positive
MIN_COVERED = 0.8  # the share of a window that must lie in fully labelled spans for other species to count as absent
NO_BIRD = ("other", "silence", "noise", "background", "nocall")  # labels that name no species
Labels = dict[str, frozenset[str]]


@dataclass(frozen=True)
class Annotation:
    """A person's label for one species in a time range of a file.

    Attributes:
        present: True if the species is there, False if it was ruled out, and None if that is unchecked or in doubt.
        exact: Whether the range was drawn tightly around the sound. Otherwise the sound is somewhere within it.
    """

    start_s: float
    end_s: float
    species: Species
    present: bool | None = True
    exact: bool = True


@dataclass(frozen=True)
class AnnotatedFile:
    """An audio file with its annotations.

    Attributes:
        spans: The time ranges, in seconds, in which every bird is labelled. Elsewhere only annotations are known.
        recording: A name shared by clips of one recording, so that they are held out together. By default, the path.
        channel: The only channel that was listened to, counted from 1.
        excerpt: An excerpt that is read instead of the file. All times then count from `excerpt_start_s`.
    """

    path: Path
    annotations: tuple[Annotation, ...] = ()
    spans: tuple[tuple[float, float], ...] = ()
    site: str = ""
    recording: str = ""
    channel: int | None = None
    excerpt: Path | None = None
    excerpt_start_s: float = 0.0

    @property
    def audio(self) -> Path:
        return self.excerpt or self.path

    @property
    def is_labelled(self) -> bool:
        return bool(self.annotations or self.spans)

    @property
    def name(self) -> str:
        """The name under which a training run lists this file."""
        start = f" from {self.excerpt_start_s:g} s" if self.excerpt else ""
        return f"{self.path.absolute().parent.name}/{self.path.name}{start}"

    def species(self, *, present: bool | None = True) -> list[Species]:
        """List the species of each annotation that has this value of `present`."""
        return [annotation.species for annotation in self.annotations if annotation.present is present]


class WindowTargets:
    """Training targets for any window of an annotated file. `columns` maps each species to its target column."""

    def __init__(self, file: AnnotatedFile, columns: Mapping[Species, int], n_species: int) -> None:
        used = [label for label in file.annotations if label.species in columns or label.present is None]
        used.sort(key=lambda annotation: annotation.start_s)
        self._start_s = np.array([annotation.start_s for annotation in used])
        self._end_s = np.array([annotation.end_s for annotation in used])
        self._latest_end_s = np.maximum.accumulate(self._end_s)
        self._columns = np.array([columns.get(annotation.species, -1) for annotation in used], int)
        self._present = np.array([annotation.present for annotation in used], float)  # NaN where in doubt
        half_s = (self._end_s - self._start_s) / 2
        self._enough_s = np.where([annotation.exact for annotation in used], half_s.clip(max=MIN_OVERLAP_S), half_s)
        self._spans = file.spans
        self._rules_out = bool((self._present == 0).any())
        self._unlabelled = np.zeros(n_species, np.float32)

    @property
    def present_columns(self) -> np.ndarray:
        """The columns of the species that are annotated as present anywhere in the file."""
        return np.unique(self._columns[self._present == 1])

    def with_unknown(self, species: np.ndarray) -> "WindowTargets":
        """Return a copy in which the species in the boolean mask are unknown, not absent, where not annotated."""
        targets = copy(self)
        targets._unlabelled = np.where(species, np.nan, self._unlabelled)
        return targets

    def of_window(self, start_s: float, end_s: float) -> np.ndarray:
        """Return a window's target for each species: 1, 0, or NaN if it is unlabelled or barely overlaps the window."""
        near, overlap_s = self._overlaps(start_s, end_s)
        columns, present = self._columns[near], self._present[near]
        covered_s = sum(max(min(last_s, end_s) - max(first_s, start_s), 0) for first_s, last_s in self._spans)
        # A sound that is in doubt may be any species.
        is_complete = covered_s >= MIN_COVERED * (end_s - start_s) and not np.isnan(present[overlap_s > 0]).any()
        target = self._unlabelled + np.float32(0 if is_complete else np.nan)
        target[self.ruled_out(start_s, end_s)] = 0
        target[columns[(present == 1) & (overlap_s > 0)]] = np.nan
        target[columns[(present == 1) & (overlap_s >= self._enough_s[near])]] = 1
        return target

    def ruled_out(self, start_s: float, end_s: float) -> np.ndarray:
        """Return the columns of the species that a listener has ruled out in at least half of the window."""
        if not self._rules_out:
            return self._columns[:0]
        near, overlap_s = self._overlaps(start_s, end_s)
        return self._columns[near][(self._present[near] == 0) & (overlap_s >= (end_s - start_s) / 2)]

    def _overlaps(self, start_s: float, end_s: float) -> tuple[slice, np.ndarray]:
        """Return the slice of annotations that may overlap a window, and the overlap of each in seconds."""
        near = slice(self._latest_end_s.searchsorted(start_s), self._start_s.searchsorted(end_s))
        return near, np.minimum(self._end_s[near], end_s) - np.maximum(self._start_s[near], start_s)


@dataclass(frozen=True)
class LabelledSet:
    """Labelled soundscapes with the 5 s rows that they are evaluated on.

    The labels are either `row_labels`, from a competition's table, or `selections`, from Raven or Audacity files.
    `selections` and `lengths_s` are keyed by soundscape name.
    """

    soundscapes: tuple[Soundscape, ...]
    row_labels: Labels = field(default_factory=dict)
    selections: Mapping[str, Sequence[raven.Selection]] = field(default_factory=dict)
    lengths_s: Mapping[str, float] = field(default_factory=dict)

    def files(self, species: Sequence[Species] = ()) -> list[AnnotatedFile]:
        """List the annotated soundscapes that have audio. `species` decides which Raven label column is used."""
        if absent := [soundscape.name for soundscape in self.soundscapes if soundscape.path is None]:
            log.warning(f"labelled soundscapes whose audio is missing are left out: {some(absent)}")
        if self.selections:
            return self._files_from_selections(species)
        return [self._file_from_rows(soundscape, soundscape.path) for soundscape in self.soundscapes if soundscape.path]

    def labels(self, species: Sequence[Species] = ()) -> Labels:
        """Return the labels of each 5 s row, keyed by row id."""
        labels = dict(self.row_labels)
        for soundscape, file in zip(self.soundscapes, self._files_from_selections(species), strict=False):
            named = list(set(file.species()))
            targets = WindowTargets(file, {bird: column for column, bird in enumerate(named)}, len(named))
            for number, row in enumerate(soundscape.rows):
                is_present = targets.of_window(number * ROW_S, (number + 1) * ROW_S) == 1
                labels[row.row_id] = frozenset(bird.code for bird in compress(named, is_present))
        return labels

    def truth(self, row_ids: Sequence[str], species: Sequence[Species]) -> np.ndarray:
        """Return the ground truth as (rows, species). Labels of other species log a warning and count as no bird."""
        labels = self.labels(species)
        names = sorted(frozenset().union(*labels.values()))
        columns = match_user_names([from_label(name) for name in names], species)
        codes = {name: species[index].code for name, index in zip(names, columns, strict=True) if index is not None}
        if names and not codes:
            raise UserError(
                f"None of the labels ({some(names, 4)}) is a species of the model ({some(species, 4)}). "
                "Label with its codes, or with scientific or common names."
            )
        if unknown := [name for name in names if name not in codes]:
            misses = describe_missing([from_label(name) for name in unknown], species)
            log.warning(f"labels that are not among the species, and count as no bird: {misses}")
        if doubts := sum(len(file.species(present=None)) for file in self._files_from_selections(species)):
            log.warning(f"{plural(doubts, 'mark is', 'marks are')} unchecked or in doubt, and counted as no bird")
        rows = [{codes[name] for name in labels[row_id] if name in codes} for row_id in row_ids]
        return as_matrix(rows, [bird.code for bird in species])

    def _files_from_selections(self, species: Sequence[Species]) -> list[AnnotatedFile]:
        selections = raven.choose_label_columns(self.selections, species) if species else self.selections
        files = []
        for soundscape in self.soundscapes:
            if soundscape.path and soundscape.name in selections:
                annotations = tuple(
                    Annotation(mark.start_s, mark.end_s, from_label(mark.label), mark.present)
                    for mark in selections[soundscape.name]
                    if mark.label and folded(mark.label) not in NO_BIRD
                )
                files.append(AnnotatedFile(soundscape.path, annotations, ((0.0, self.lengths_s[soundscape.name]),)))
        return files

    def _file_from_rows(self, soundscape: Soundscape, path: Path) -> AnnotatedFile:
        spans = {
            row.row_id: (0.0, measured_seconds(path)) if row.end_s is None else (max(row.end_s - ROW_S, 0), row.end_s)
            for row in soundscape.rows
        }
        annotations = tuple(
            Annotation(*span, from_label(label), exact=False)
            for row_id, span in spans.items()
            for label in sorted(self.row_labels[row_id])
            if not is_unnamed(label) and folded(label) not in NO_BIRD
        )
        return AnnotatedFile(path, annotations, joined_spans(spans.values()))


def joined_spans(spans: Iterable[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
    """Sort (start, end) time spans, and merge those that overlap or touch."""
    joined: list[tuple[float, float]] = []
    for start_s, end_s in sorted(spans):
        if joined and start_s <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end_s, joined[-1][1]))
        else:
            joined.append((start_s, end_s))
    return tuple(joined)


def label_table(data: Path) -> Path | None:
    """Find a competition's table of labelled rows in a folder."""
    return next(
        filter(Path.is_file, (data / name for name in (cornell.SOLUTION, birdclef.LABELS, birdclef.LABELS_OF_2021))),
        None,
    )


def has_label_tables(data: Path) -> bool:
    """Return whether a folder holds BirdCLEF's soundscape labels, or Raven or Audacity files."""
    texts = (path for path in find_files(data, (".txt",)) if path.stat().st_size)
    return (data / birdclef.LABELS).is_file() or any(map(raven.is_label_file, texts))


def read_solution(path: Path) -> Labels:
    """Read each row's species from Cornell's `birds` column, BirdCLEF's soundscape labels, or 0/1 class columns."""
    if has_columns(path, "filename") and not has_columns(path, "row_id"):
        return birdclef.read_labels(path)
    if has_columns(path, "row_id", "birds") or not has_columns(path, "row_id"):
        return cornell.read_birds(path)
    row_ids, classes, values = birdclef.read_probabilities(path)
    if not np.isin(values, (0, 1)).all():
        raise UserError(f"{path} has values other than 0 and 1, so it is not a solution. Give the submission first.")
    return {
        row_id: frozenset(classes[i] for i in row.nonzero()[0]) for row_id, row in zip(row_ids, values, strict=True)
    }


def read_labelled(data: Path, labels: Path | None = None, label_column: str | None = None) -> LabelledSet:
    """Read the labelled soundscapes in the folder `data`.

    `labels` is a table, or a folder of Raven or Audacity files. By default the labels are looked for in `data`.
    """
    for given in (data, labels):
        if given and not given.exists():
            raise UserError(f"There is no {given}.")
    labels = labels or label_table(data) or data
    if labels.is_dir():
        files = [
            path
            for path in sorted(labels.files() if isinstance(labels, RemotePath) else labels.rglob("*"))
            if path.suffix.lower() == ".txt"
        ]
        visible = [path for path in files if not any(part.startswith(".") for part in path.relative_to(labels).parts)]
        labelled = _read_selection_tables([path for path in visible if raven.is_label_file(path)], data, label_column)
    elif raven.is_label_file(labels) and not has_columns(labels, "row_id"):
        labelled = _read_selection_tables([labels], data, label_column)
    else:
        labelled = _read_solution_set(labels, data)
    if not any(soundscape.path for soundscape in labelled.soundscapes):
        raise UserError(
            f"No labelled soundscapes were found in {data}. It needs their audio, and {cornell.SOLUTION}, "
            f"{birdclef.LABELS}, or Raven or Audacity files named like the audio. Give other labels with --labels."
        )
    return labelled


def _read_solution_set(path: Path, data: Path) -> LabelledSet:
    """Read a competition's solution table, and pair its rows with the audio files in `data`."""
    labels = read_solution(path)
    if (data / cornell.TEST_TABLE).is_file():
        rows, row_ids = cornell.read_test_rows(data / cornell.TEST_TABLE)
        if labels.keys() & set(row_ids):
            if unlisted := labels.keys() - set(row_ids):
                raise UserError(f"{path} has rows that {cornell.TEST_TABLE} lacks: {some(sorted(unlisted), 3)}.")
            labelled = {name: kept for name in rows if (kept := [row for row in rows[name] if row.row_id in labels])}
            return LabelledSet(with_audio(labelled, find_audio(data / cornell.TEST_AUDIO)), labels)
    train_audio = (
        find_audio(data / birdclef.LABELLED_AUDIO) if path.name in (birdclef.LABELS, birdclef.LABELS_OF_2021) else []
    )
    return LabelledSet(with_audio(birdclef.rows_by_file(labels, path), train_audio or find_audio(data)), labels)


def _read_selection_tables(tables: Iterable[Path], data: Path, label_column: str | None) -> LabelledSet:
    """Read Raven or Audacity files, and pair their selections with the audio files in `data`."""
    audio = MarkedAudio(data)
    by_path = audio.read(tables, label_column)
    paths = {path.relative_to(data).as_posix(): path for path in sorted(by_path)}
    lengths_s = {name: audio.seconds(path) for name, path in paths.items()}
    soundscapes = tuple(
        Soundscape(name, path, birdclef.rows_of_file(name, lengths_s[name])) for name, path in paths.items()
    )
    return LabelledSet(soundscapes, {}, {name: by_path[path] for name, path in paths.items()}, lengths_s)
