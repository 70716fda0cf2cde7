"""Read Raven selection tables and Audacity labels, and find the recording that each selection belongs to."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, takewhile
from math import isfinite, isnan
from pathlib import Path

from ..common.logging import log, progress
from ..common.species import Species, folded, from_label, is_unnamed, match
from ..errors import UserError, some
from ..media.audio import Decoder, find_audio, stem_of
from ..media.audio_file import UnreadableAudio, stated_seconds
from .competition import files_by_stem
from .tables import Table, has_columns, parse_number, read_lines, read_table

BEGIN = "Begin Time (s)"
END = "End Time (s)"
SPECIES_COLUMNS = (
    "Species Code", "eBird Code", "Species", "Scientific Name", "Common Name", "Annotation", "Label", "Class",
)  # fmt: skip
# Titles of the columns in which people check detections. In a CHECK_TITLE column, 'no' may just mean unchecked.
VERDICT_TITLE = re.compile(r"\b(valid(ation|ity)?|correct|verify|verdict|true positive|tp|eval)\b", re.IGNORECASE)
CHECK_TITLE = re.compile(r"\b(validated|verified|confirmed)\b", re.IGNORECASE)
VALID = ("1", "1.0", "y", "yes", "t", "true", "tp", "right", "correct", "valid", "ok", "positive", "present")
NO = ("0", "0.0", "n", "no", "f", "false")
INVALID = ("-1", "fp", "wrong", "incorrect", "invalid", "negative", "absent", "rejected")
EMPTY = ("", "na", "n/a")
UNSURE = ("?", "u", "unsure", "uncertain", "unknown", "maybe")

COUNTING_RATE_HZ = 8_000
SLACK_S = 0.1  # programs disagree on the length of a compressed file


@dataclass(frozen=True)
class Selection:
    """A labelled time range, or mark, from Raven or Audacity.

    `file` is the recording's name or path, if the table gives one, and `end_file` is the file that the mark ends in.
    Raven can open many files as one sound. `file_start_s` is where `file` begins in that sequence. It is None if
    the table does not say, and the times may then count from the start of an earlier file.
    `present` is False for a detection that someone has rejected, and None for one that is unchecked or in doubt.
    """

    start_s: float
    end_s: float
    label: str
    file: str = ""
    end_file: str = field(default="", compare=False)
    file_start_s: float | None = field(default=None, compare=False)
    cells: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # (title, cell) of each species column
    present: bool | None = True


def is_label_file(path: Path) -> bool:
    """Return whether a text file holds Raven or Audacity labels. An empty file counts: its recording has no birds."""
    if not path.stat().st_size:
        return True
    starts = [line.split("\t")[:2] for line in read_lines(path)[:30] if line.strip()]
    timed = any(len(cells) == 2 and not any(isnan(parse_number(cell)) for cell in cells) for cells in starts)
    return not starts or timed or has_columns(path, BEGIN)


def read_marks(path: Path, label_column: str | None = None) -> list[Selection]:
    """Read a Raven selection table or Audacity labels. A selection that is listed once per view counts once."""
    if not path.stat().st_size:
        return []
    marks = (
        _read_raven(read_table(path, BEGIN, END), label_column) if has_columns(path, BEGIN) else _read_audacity(path)
    )
    return [_interpret_label(mark) for mark in {(mark, mark.cells): mark for mark in marks}.values()]


def choose_label_columns(
    marks: Mapping[str, Sequence[Selection]], species: Sequence[Species]
) -> dict[str, tuple[Selection, ...]]:
    """Relabel each recording's marks from the column that best matches `species`, where a table has several."""
    choices = Counter(mark.cells for marked in marks.values() for mark in marked if len(mark.cells) > 1)
    names = list({cell for cells in choices for _, cell in cells if cell})
    positions = match([from_label(name) for name in names], species)
    known = {name for name, index in zip(names, positions, strict=True) if index is not None}
    matches: dict[tuple[str, ...], Counter[str]] = {}
    for cells, count in choices.items():
        matches.setdefault(tuple(dict(cells)), Counter()).update(
            {title: count for title, cell in cells if cell in known}
        )
    # A column that a person corrected may match a little less often than the one that a program wrote.
    chosen = {
        titles: next(title for title in titles if 2 * counts[title] >= max(counts.values(), default=0))
        for titles, counts in matches.items()
    }

    def relabelled(mark: Selection) -> Selection:
        cells = dict(mark.cells)
        return _interpret_label(replace(mark, label=cells[chosen[tuple(cells)]])) if len(cells) > 1 else mark

    return {name: tuple(map(relabelled, marked)) for name, marked in marks.items()}


def _read_raven(table: Table, label_column: str | None) -> list[Selection]:
    if not table.rows:
        return []
    titles = [name for name in ([label_column] if label_column else SPECIES_COLUMNS) if table.title(name)]
    if not titles:
        raise UserError(
            f"{table.path} has no column called {label_column or 'Species or Annotation'}. "
            f"Choose the species column with --label-column: {some(filter(None, table.header), 20)}."
        )
    columns = {title: table.optional(title) for title in titles if any(table.optional(title))}
    files = file_names(table, "Begin")
    end_files = file_names(table, "End")
    offsets = table.optional("File Offset (s)")
    # An empty verdict counts as present for a person's marks, but as unchecked in a table with a model's scores.
    unchecked = None if table.title("Confidence", "Score", "Probability") else True
    verdicts = read_validations(table, unchecked) or [True] * len(table.rows)
    marks = []
    for row, (begin, end) in enumerate(zip(table.filled(BEGIN), table.filled(END), strict=True)):
        start_s = table.number(row, begin)
        end_s = table.number(row, end)
        if end_s < max(start_s, 0):
            raise table.error(row, f"a selection cannot run from {begin} to {end} s")
        if bool(files[row]) != bool(files[0]):
            raise table.error(row, "some selections name their file and some do not")
        file_start_s = None
        if offsets[row]:
            offset_s = table.number(row, offsets[row])
            file_start_s = start_s - offset_s
            end_s = offset_s + end_s - start_s
            start_s = offset_s
        start_s = max(start_s, 0.0)  # a box may be drawn past the start of the file
        end_s = max(end_s, 0.0)
        cells = tuple((title, column[row]) for title, column in columns.items())
        label = cells[0][1] if cells else ""
        marks.append(Selection(start_s, end_s, label, files[row], end_files[row], file_start_s, cells, verdicts[row]))
    return marks


def read_validations(table: Table, unchecked: bool | None = None) -> list[bool | None]:
    """Return for each row whether someone found it right, or None if in doubt. An empty cell gives `unchecked`.

    The list is empty if the table has no column of validations.
    """
    verdicts: list[bool | None] = []
    for title in filter(None, table.header):
        is_verdict = VERDICT_TITLE.search(words := title.replace("_", " "))
        if not (is_verdict or CHECK_TITLE.search(words)):
            continue
        meanings = {**dict.fromkeys(VALID, True), **dict.fromkeys(INVALID, False), **dict.fromkeys(UNSURE)}
        meanings |= dict.fromkeys(NO, False if is_verdict else None) | dict.fromkeys(EMPTY, unchecked)
        cells = [folded(cell).replace(",", ".") for cell in table.optional(title)]
        others = [row for row, cell in enumerate(cells) if cell not in meanings]
        has_verdicts = any(cell in VALID + NO + INVALID for cell in cells)
        if others and (has_verdicts or VERDICT_TITLE.fullmatch(words)):
            problem = f"'{cells[others[0]]}' in the column {title} must be 1 (right), 0 (wrong) or empty"
            raise table.error(others[0], problem)
        if has_verdicts:
            return [meanings[cell] for cell in cells]
        if not others:  # otherwise it holds names or dates, as `Verified By` does
            verdicts = [meanings[cell] for cell in cells]
    return verdicts


def _interpret_label(mark: Selection) -> Selection:
    """Clear a label such as `unknown`, and turn one such as `Robin?` into a doubtful `Robin`."""
    if is_unnamed(mark.label):
        return replace(mark, label="")
    return (
        replace(mark, label=mark.label.rstrip("? "), present=mark.present and None)
        if mark.label.endswith("?")
        else mark
    )


def file_names(table: Table, edge: str) -> list[str]:
    """Return each row's file from the "Begin" or "End" columns, as chosen by `edge`.

    The path is preferred, as it tells same-named files apart. If the name disagrees, the file was renamed, so use that.
    """
    paths = [path.replace("\\", "/") for path in table.optional(f"{edge} Path")]
    names = [name.replace("\\", "/") for name in table.optional(f"{edge} File")]
    return [path if path.endswith(name) else name for path, name in zip(paths, names, strict=True)]


def _read_audacity(path: Path) -> list[Selection]:
    marks = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip() or line.lstrip('" ').startswith("\\"):  # the frequency range of the label above
            continue
        start, end, label, *_ = (cell.strip().strip('"') for cell in [*line.split("\t"), "", ""])
        start_s = parse_number(start)
        end_s = parse_number(end)
        if not (isfinite(start_s) and isfinite(end_s) and end_s >= max(start_s, 0)):
            raise UserError(
                f"{path}, line {number}: Audacity labels are start, end and label, separated by tabs, "
                f"and a Raven table has the column {BEGIN}. This is neither: {line.strip()[:80]}"
            )
        marks.append(Selection(max(start_s, 0.0), end_s, label))
    return marks


Marks = dict[Path, list[Selection]]


def measured_seconds(path: Path) -> float:
    """Measure a file's duration by decoding it. If it cannot be read, log a warning and return 0."""
    try:
        return sum(map(len, Decoder(path, COUNTING_RATE_HZ))) / COUNTING_RATE_HZ
    except UnreadableAudio as error:
        log.warning(f"left out {path}: {error}")
        return 0.0


class MarkedAudio:
    """The recordings under one folder, to which the marks in Raven or Audacity files are assigned."""

    def __init__(self, data: Path) -> None:
        self.data = data
        self.seconds = cache(measured_seconds)
        self._stated_seconds = cache(stated_seconds)
        self._by_stem = files_by_stem(find_audio(data))
        self._folders: dict[Path, list[Path]] = {}
        for _, files in sorted(self._by_stem.items()):
            for folder, file in {file.parent: file for file in reversed(files)}.items():
                self._folders.setdefault(folder, []).append(file)

    def read(self, tables: Iterable[Path], label_column: str | None) -> Marks:
        """Read label files, and return the marks of each readable recording, timed from that recording's start."""
        paired = {table: self._group_by_audio(table, read_marks(table, label_column)) for table in tables}
        recordings = sorted({audio for marks in paired.values() for audio in marks})
        placed: Marks = {
            audio: [] for audio in progress(recordings, what="Measuring", unit="file") if self.seconds(audio)
        }
        for table, marks in paired.items():
            starts_s = self._file_starts(table, marks)
            for audio in (audio for audio in marks if audio in placed):
                file_marks = [_relative_to_file(mark, starts_s[audio]) for mark in marks[audio]]
                if late := sum(mark.start_s > self.seconds(audio) for mark in file_marks):
                    log.warning(f"{audio} lasts {self.seconds(audio):.0f} s, and {late} of its labels start later")
                for mark in file_marks:
                    for file, part in self._split_across_files(table, audio, mark, starts_s):
                        placed.setdefault(file, []).append(part)
        return placed

    def _group_by_audio(self, table: Path, marks: Sequence[Selection]) -> Marks:
        by_name: dict[str, list[Selection]] = {} if marks else {"": []}
        for mark in marks:
            by_name.setdefault(mark.file, []).append(mark)
        paired: Marks = {}
        best_fit: dict[Path, int] = {}
        audio_by_name = {name: self._find_audio_for(table, name) for name in by_name}
        for name, audio in audio_by_name.items():
            if audio:
                best_fit[audio] = max(best_fit.get(audio, 0), shared_depth(name, audio))
        for name, audio in audio_by_name.items():
            # If another site has a file of the same name whose audio is missing, its marks must not go to this file.
            if audio and ("/" not in name or shared_depth(name, audio) == best_fit[audio]):
                paired.setdefault(audio, []).extend(by_name[name])
            elif marks:
                log.warning(f"left out {table}: no audio in {self.data} is named like {name or 'it'}")
        return paired

    def _find_audio_for(self, table: Path, name: str) -> Path | None:
        """Find the audio file `name`, or without a name the one named like the table (rec.Table.1.selections.txt)."""
        title = table.name
        stems = [title[:end] for end in range(len(title) - 1, 0, -1) if not title[end].isalnum()]
        keys = map(folded, [stem_of(name)] if name else stems)
        candidates = next((self._by_stem[key] for key in keys if key in self._by_stem), [])
        best_fit = max((shared_depth(name, file) for file in candidates), default=0)
        candidates = [file for file in candidates if shared_depth(name, file) == best_fit]
        candidates = [file for file in candidates if file.parent == table.parent] or candidates
        if len({file.parent for file in candidates}) > 1:
            raise UserError(
                f"{table} may belong to {candidates[0]} or {candidates[-1]}. "
                "Put it beside its recording, or give it Raven's Begin Path column."
            )
        return next(iter(candidates), None)

    def _file_starts(self, table: Path, marks: Marks) -> dict[Path, float]:
        """Return where each file begins on the table's time axis, from File Offset or else from the files' lengths."""
        if all(mark.file_start_s is not None or not mark.file for group in marks.values() for mark in group):
            return {audio: group[0].file_start_s or 0.0 if group else 0.0 for audio, group in marks.items()}

        def fits(starts_s: dict[Path, float]) -> bool:
            return all(
                -SLACK_S <= _start_in_sequence_s(mark) - starts_s[audio] < self.seconds(audio)
                for audio, group in marks.items()
                for mark in group
                if self.seconds(audio)
            )

        zero_starts = dict.fromkeys(marks, 0.0)
        if len(marks) == 1 and fits(zero_starts):
            return zero_starts
        named = sorted(marks, key=lambda audio: min(map(_start_in_sequence_s, marks[audio])))
        # Files without a mark may have been in the sequence too.
        folders = dict.fromkeys(audio.parent for audio in named)
        all_files = [file for folder in folders for file in self._folders[folder]]
        layouts = []
        for files in (named, all_files[all_files.index(named[0]) :], all_files):
            lengths_s = (self.seconds(file) if file in marks else self._stated_seconds(file) for file in files)
            starts_s = dict(zip(files, accumulate(lengths_s, initial=0.0), strict=False))
            if starts_s.keys() >= marks.keys() and fits(starts_s):
                layouts.append({audio: starts_s[audio] for audio in marks})
        if layouts and all(layout == layouts[0] for layout in layouts):
            return layouts[0]
        if not layouts and (len(marks) == 1 or fits(zero_starts)):
            return zero_starts
        raise UserError(
            f"{table} spans several files, and their lengths do not show where each one begins. "
            "In Raven, add the measurement File Offset (s) and save the table again."
        )

    def _split_across_files(
        self, table: Path, audio: Path, mark: Selection, starts_s: dict[Path, float]
    ) -> Iterator[tuple[Path, Selection]]:
        """Yield (file, mark) for each part of a mark that may run from one file of a sequence into the next."""
        file: Path | None = audio
        file_start_s = starts_s[audio]
        while file and mark.start_s <= (length_s := self.seconds(file)) and length_s:
            yield file, replace(mark, end_s=min(mark.end_s, length_s))
            if mark.end_s <= length_s + SLACK_S:
                return
            mark = replace(mark, start_s=0.0, end_s=mark.end_s - length_s)
            file_start_s += length_s
            file = self._next_file(table, file, mark, file_start_s, starts_s)

    def _next_file(
        self, table: Path, audio: Path, rest: Selection, at_s: float, starts_s: dict[Path, float]
    ) -> Path | None:
        """Find the file in which a mark continues after the end of `audio`, or return None."""
        last = self._find_audio_for(table, rest.end_file) if rest.end_file else None
        if last == audio or not (rest.end_file or any(start_s > SLACK_S for start_s in starts_s.values())):
            return None  # not a sequence of files: the mark was just drawn past the end
        if last and rest.end_s <= self.seconds(last) + SLACK_S:
            return last
        if marked := [file for file, start_s in starts_s.items() if abs(start_s - at_s) <= SLACK_S]:
            return marked[0]
        siblings = self._folders[audio.parent]
        following = siblings[siblings.index(audio) + 1 :]
        if following and following[0] not in starts_s and (last or not rest.end_file):
            return following[0]
        log.warning(f"{table}: a mark runs past the end of {audio}, and the file after it is not known")
        return None


def _start_in_sequence_s(mark: Selection) -> float:
    return mark.start_s + (mark.file_start_s or 0.0)


def _relative_to_file(mark: Selection, file_start_s: float) -> Selection:
    if mark.file_start_s is not None:
        return mark
    return replace(mark, start_s=max(mark.start_s - file_start_s, 0.0), end_s=max(mark.end_s - file_start_s, 0.0))


def shared_depth(name: str, file: Path) -> int:
    """Count the trailing folders that two paths share. Leading ones differ once data moves to another computer."""
    pairs = zip(reversed(name.split("/")[:-1]), reversed(file.absolute().parent.parts), strict=False)
    return len(list(takewhile(lambda pair: folded(pair[0]) == folded(pair[1]), pairs)))
