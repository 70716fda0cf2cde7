"""Soundscapes with their labels, from whichever kind of table a folder has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.metrics import as_matrix
from ..common.recordings import ROW_S, Soundscape
from ..common.species import Species, folded, from_label, match
from ..errors import UserError, some
from ..media.audio import Decoder, UnreadableAudio, find_audio
from . import birdclef, cornell, raven
from .competition import files_by_stem, with_audio
from .tables import has_columns

MIN_OVERLAP_S = 0.25  # of a mark with a window, unless the window holds half of the mark
COUNTING_RATE_HZ = 8_000
Labels = dict[str, frozenset[str]]


@dataclass(frozen=True)
class LabelledAudio:
    soundscapes: tuple[Soundscape, ...]
    labels: Labels  # by row id

    def truth(self, row_ids: Sequence[str], species: Sequence[Species]) -> np.ndarray:
        """(rows, species). Labels of other species are named in a warning, and count as no bird."""
        names = sorted(frozenset().union(*self.labels.values()))
        columns = match([from_label(name) for name in names], species)
        codes = {name: species[at].code for name, at in zip(names, columns, strict=True) if at is not None}
        if names and not codes:
            raise UserError(
                f"None of the labels ({some(names, 4)}) is a species of the model ({some(species, 4)}). "
                "Label with its codes, or with scientific or common names."
            )
        if unknown := [name for name in names if name not in codes]:
            log.warning(f"labels that are not among the species, and count as no bird: {some(unknown)}")
        rows = [{codes[name] for name in self.labels[row_id] if name in codes} for row_id in row_ids]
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


def read_labelled(data: Path, labels: Path | None = None, label_column: str | None = None) -> LabelledAudio:
    """`labels` is a table, or a folder of Raven or Audacity files. Without it they are looked for in `data`."""
    for place in (data, labels):
        if place and not place.exists():
            raise UserError(f"There is no {place}.")
    tables = [data / name for name in (cornell.SOLUTION, birdclef.LABELS) if (data / name).is_file()]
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
    return found


def _from_solution(path: Path, data: Path) -> LabelledAudio:
    labels = read_solution(path)
    if (data / cornell.TEST_TABLE).is_file():
        rows, row_ids = cornell.read_test_rows(data / cornell.TEST_TABLE)
        if labels.keys() & set(row_ids):
            if unlisted := labels.keys() - set(row_ids):
                raise UserError(f"{path} has rows that {cornell.TEST_TABLE} lacks: {some(sorted(unlisted), 3)}.")
            asked = {name: kept for name in rows if (kept := [row for row in rows[name] if row.row_id in labels])}
            return LabelledAudio(with_audio(asked, find_audio(data / cornell.TEST_AUDIO)), labels)
    own_audio = find_audio(data / birdclef.LABELLED_AUDIO) if path.name == birdclef.LABELS else []
    return LabelledAudio(with_audio(birdclef.rows_by_file(labels, path), own_audio or find_audio(data)), labels)


def _from_marks(tables: Iterable[Path], data: Path, label_column: str | None) -> LabelledAudio:
    by_stem = files_by_stem(find_audio(data))
    marks: dict[Path, list[raven.Mark]] = {}
    for table in tables:
        read = raven.read_marks(table, label_column)
        for name in {mark.file for mark in read} or {""}:
            if audio := _audio_of(table, name, by_stem):
                marks.setdefault(audio, []).extend(mark for mark in read if mark.file == name)
            elif read:
                log.warning(f"left out {table}: no audio in {data} is named like {name or 'it'}")

    soundscapes = []
    labels = Labels()
    for audio, marked in progress(sorted(marks.items()), what="Measuring", unit="file"):
        name = audio.relative_to(data).as_posix()
        try:
            duration_s = sum(map(len, Decoder(audio, COUNTING_RATE_HZ))) / COUNTING_RATE_HZ
        except UnreadableAudio as error:
            log.warning(f"left out {audio}: {error}")
            continue
        if late := [mark for mark in marked if mark.start_s > duration_s]:
            log.warning(f"{audio} lasts {duration_s:.0f} s, and {len(late)} of its labels start later")
        rows = birdclef.rows_of_file(name, duration_s)
        soundscapes.append(Soundscape(name, audio, rows))
        labels |= dict(zip((row.row_id for row in rows), window_labels(marked, len(rows)), strict=True))
    return LabelledAudio(tuple(soundscapes), labels)


def window_labels(marks: Iterable[raven.Mark], windows: int) -> list[frozenset[str]]:
    labels: list[set[str]] = [set() for _ in range(windows)]
    for mark in marks:
        enough_s = min(MIN_OVERLAP_S, (mark.end_s - mark.start_s) / 2)
        first = floor(mark.start_s / ROW_S)
        for window in range(first, min(max(ceil(mark.end_s / ROW_S), first + 1), windows)):
            overlap_s = min(mark.end_s, (window + 1) * ROW_S) - max(mark.start_s, window * ROW_S)
            if mark.label and overlap_s >= enough_s:
                labels[window].add(mark.label)
    return list(map(frozenset, labels))


def _audio_of(table: Path, name: str, by_stem: Mapping[str, list[Path]]) -> Path | None:
    """The file that a table names, or else the one whose name starts the table's: rec.Table.1.selections.txt."""
    title = table.name
    stems = [name] if name else [title[:at] for at in range(len(title) - 1, 0, -1) if not title[at].isalnum()]
    found = next((by_stem[folded(stem)] for stem in stems if folded(stem) in by_stem), [])
    found = [file for file in found if file.parent == table.parent] or found
    if len({file.parent for file in found}) > 1:
        raise UserError(f"{table} may belong to {found[0]} or {found[-1]}. Put it beside its recording.")
    return next(iter(found), None)
