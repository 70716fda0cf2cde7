"""Raven selection tables and Audacity labels, and the recording that each selection belongs to."""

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
# The titles of columns in which people check detections. Under the second, a no may mean that nobody has listened.
VERDICT_TITLE = re.compile(r"\b(valid(ation|ity)?|correct|verdict|true positive|tp|eval)\b", re.IGNORECASE)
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
    """`file` is the recording's name or path, where the table gives one, and `end_file` the one that it ends in.

    Raven can open many files as one sound. `file_start_s` is where `file` begins in that sequence. It is None where
    the table does not say, and the times may then count from the start of an earlier file.
    `present` is False for a detection that someone has rejected, and None for one that is unchecked or in doubt.
    """

    start_s: float
    end_s: float
    label: str
    file: str = ""
    end_file: str = field(default="", compare=False)
    file_start_s: float | None = field(default=None, compare=False)
    cells: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # each column that may name the species
    present: bool | None = True


def is_label_file(path: Path) -> bool:
    """Whether a text file is in one of the two formats. An empty one is a recording without birds."""
    if not path.stat().st_size:
        return True
    starts = [line.split("\t")[:2] for line in read_lines(path)[:30] if line.strip()]
    timed = any(len(cells) == 2 and not any(isnan(parse_number(cell)) for cell in cells) for cells in starts)
    return not starts or timed or has_columns(path, BEGIN)


def read_marks(path: Path, label_column: str | None = None) -> list[Selection]:
    """A Raven selection table or Audacity labels. A selection that is listed once per view counts once."""
    if not path.stat().st_size:
        return []
    marks = (
        _read_raven(read_table(path, BEGIN, END), label_column) if has_columns(path, BEGIN) else _read_audacity(path)
    )
    return [_named(mark) for mark in {(mark, mark.cells): mark for mark in marks}.values()]


def labelled_for(
    marks: Mapping[str, Sequence[Selection]], species: Sequence[Species]
) -> dict[str, tuple[Selection, ...]]:
    """Each recording's marks, labelled from the column that names these species, where a table has several."""
    choices = Counter(mark.cells for marked in marks.values() for mark in marked if len(mark.cells) > 1)
    names = list({cell for cells in choices for _, cell in cells if cell})
    found = match([from_label(name) for name in names], species)
    known = {name for name, at in zip(names, found, strict=True) if at is not None}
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
        return _named(replace(mark, label=cells[chosen[tuple(cells)]])) if len(cells) > 1 else mark

    return {name: tuple(map(relabelled, marked)) for name, marked in marks.items()}


def _read_raven(table: Table, label_column: str | None) -> list[Selection]:
    if not table.rows:
        return []
    present = [name for name in ([label_column] if label_column else SPECIES_COLUMNS) if table.title(name)]
    if not present:
        raise UserError(
            f"{table.path} has no column called {label_column or 'Species or Annotation'}. "
            f"Say which holds the species with --label-column: {some(filter(None, table.header), 20)}."
        )
    columns = {title: table.optional(title) for title in present if any(table.optional(title))}
    files = _files(table, "Begin")
    end_files = _files(table, "End")
    offsets = table.optional("File Offset (s)")
    verdicts = _verdicts(table)
    marks = []
    for at, (begin, end) in enumerate(zip(table.filled(BEGIN), table.filled(END), strict=True)):
        start_s = table.number(at, begin)
        end_s = table.number(at, end)
        if end_s < max(start_s, 0):
            raise table.error(at, f"a selection cannot run from {begin} to {end} s")
        if bool(files[at]) != bool(files[0]):
            raise table.error(at, "some selections name their file and some do not")
        file_start_s = None
        if offsets[at]:
            offset_s = table.number(at, offsets[at])
            file_start_s = start_s - offset_s
            end_s = offset_s + end_s - start_s
            start_s = offset_s
        start_s = max(start_s, 0.0)  # a box may be drawn past the edge
        end_s = max(end_s, 0.0)
        cells = tuple((title, column[at]) for title, column in columns.items())
        label = cells[0][1] if cells else ""
        marks.append(Selection(start_s, end_s, label, files[at], end_files[at], file_start_s, cells, verdicts[at]))
    return marks


def _verdicts(table: Table) -> list[bool | None]:
    """Say of each row whether its species is there. A person's mark needs no check, and a model's detection does."""
    unchecked = None if table.title("Confidence", "Score", "Probability") else True
    verdicts: list[bool | None] = [True] * len(table.rows)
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
            problem = f"'{cells[others[0]]}' in the column {title} is neither 1 for right, nor 0 for wrong, nor empty"
            raise table.error(others[0], problem)
        if has_verdicts:
            return [meanings[cell] for cell in cells]
        if not others:  # otherwise it holds names or dates, as `Verified By` does
            verdicts = [meanings[cell] for cell in cells]
    return verdicts


def _named(mark: Selection) -> Selection:
    """Read `unknown` as a sound without a name, and `Robin?` as a doubt."""
    if is_unnamed(mark.label):
        return replace(mark, label="")
    return (
        replace(mark, label=mark.label.rstrip("? "), present=mark.present and None)
        if mark.label.endswith("?")
        else mark
    )


def _files(table: Table, edge: str) -> list[str]:
    """A path tells files of one name apart. Where it disagrees with the name, the file was renamed since."""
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
    """0, with a warning, for a file that cannot be read."""
    try:
        return sum(map(len, Decoder(path, COUNTING_RATE_HZ))) / COUNTING_RATE_HZ
    except UnreadableAudio as error:
        log.warning(f"left out {path}: {error}")
        return 0.0


class MarkedAudio:
    """The recordings under one folder."""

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
        """The marks of each readable recording that has a table, each within its recording."""
        paired = {table: self._paired(table, read_marks(table, label_column)) for table in tables}
        recordings = sorted({audio for marks in paired.values() for audio in marks})
        placed: Marks = {
            audio: [] for audio in progress(recordings, what="Measuring", unit="file") if self.seconds(audio)
        }
        for table, marks in paired.items():
            starts_s = self._file_starts(table, marks)
            for audio in (audio for audio in marks if audio in placed):
                own = [_in_its_file(mark, starts_s[audio]) for mark in marks[audio]]
                if late := sum(mark.start_s > self.seconds(audio) for mark in own):
                    log.warning(f"{audio} lasts {self.seconds(audio):.0f} s, and {late} of its labels start later")
                for mark in own:
                    for file, part in self._parts(table, audio, mark, starts_s):
                        placed.setdefault(file, []).append(part)
        return placed

    def _paired(self, table: Path, marks: Sequence[Selection]) -> Marks:
        by_name: dict[str, list[Selection]] = {} if marks else {"": []}
        for mark in marks:
            by_name.setdefault(mark.file, []).append(mark)
        paired: Marks = {}
        best_fit: dict[Path, int] = {}
        found = {name: self._audio_of(table, name) for name in by_name}
        for name, audio in found.items():
            if audio:
                best_fit[audio] = max(best_fit.get(audio, 0), _shared_folders(name, audio))
        for name, audio in found.items():
            # A namesake from a site whose audio is missing must not lend its birds to this one.
            if audio and ("/" not in name or _shared_folders(name, audio) == best_fit[audio]):
                paired.setdefault(audio, []).extend(by_name[name])
            elif marks:
                log.warning(f"left out {table}: no audio in {self.data} is named like {name or 'it'}")
        return paired

    def _audio_of(self, table: Path, name: str) -> Path | None:
        """The file that a table names, or else the one whose name starts the table's: rec.Table.1.selections.txt."""
        title = table.name
        stems = [title[:at] for at in range(len(title) - 1, 0, -1) if not title[at].isalnum()]
        keys = map(folded, [stem_of(name)] if name else stems)
        found = next((self._by_stem[key] for key in keys if key in self._by_stem), [])
        best_fit = max((_shared_folders(name, file) for file in found), default=0)
        found = [file for file in found if _shared_folders(name, file) == best_fit]
        found = [file for file in found if file.parent == table.parent] or found
        if len({file.parent for file in found}) > 1:
            raise UserError(
                f"{table} may belong to {found[0]} or {found[-1]}. "
                "Put it beside its recording, or give it Raven's Begin Path column."
            )
        return next(iter(found), None)

    def _file_starts(self, table: Path, marks: Marks) -> dict[Path, float]:
        """Where each file begins on the table's time axis. Without File Offset, the files' lengths have to tell."""
        if all(mark.file_start_s is not None or not mark.file for own in marks.values() for mark in own):
            return {audio: own[0].file_start_s or 0.0 if own else 0.0 for audio, own in marks.items()}

        def fits(starts_s: dict[Path, float]) -> bool:
            return all(
                -SLACK_S <= _in_sequence_s(mark) - starts_s[audio] < self.seconds(audio)
                for audio, own in marks.items()
                for mark in own
                if self.seconds(audio)
            )

        apart = dict.fromkeys(marks, 0.0)
        if len(marks) == 1 and fits(apart):
            return apart
        named = sorted(marks, key=lambda audio: min(map(_in_sequence_s, marks[audio])))
        # Files without a mark may have been in the sequence too.
        folders = dict.fromkeys(audio.parent for audio in named)
        everything = [file for folder in folders for file in self._folders[folder]]
        layouts = []
        for files in (named, everything[everything.index(named[0]) :], everything):
            lengths_s = (self.seconds(file) if file in marks else self._stated_seconds(file) for file in files)
            starts_s = dict(zip(files, accumulate(lengths_s, initial=0.0), strict=False))
            if starts_s.keys() >= marks.keys() and fits(starts_s):
                layouts.append({audio: starts_s[audio] for audio in marks})
        if layouts and all(layout == layouts[0] for layout in layouts):
            return layouts[0]
        if not layouts and (len(marks) == 1 or fits(apart)):
            return apart
        raise UserError(
            f"{table} spans several files, and their lengths do not tell where each one begins. "
            "In Raven, add the measurement File Offset (s) and save the table again."
        )

    def _parts(
        self, table: Path, audio: Path, mark: Selection, starts_s: dict[Path, float]
    ) -> Iterator[tuple[Path, Selection]]:
        """A mark, cut where it runs from one file of a sequence into the next."""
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
        last = self._audio_of(table, rest.end_file) if rest.end_file else None
        if last == audio or not (rest.end_file or any(start_s > SLACK_S for start_s in starts_s.values())):
            return None  # no sequence: the mark was just drawn past the end
        if last and rest.end_s <= self.seconds(last) + SLACK_S:
            return last
        if marked := [file for file, start_s in starts_s.items() if abs(start_s - at_s) <= SLACK_S]:
            return marked[0]
        beside = self._folders[audio.parent]
        following = beside[beside.index(audio) + 1 :]
        if following and following[0] not in starts_s and (last or not rest.end_file):
            return following[0]
        log.warning(f"{table}: a mark runs past the end of {audio}, and the file after it is not known")
        return None


def _in_sequence_s(mark: Selection) -> float:
    return mark.start_s + (mark.file_start_s or 0.0)


def _in_its_file(mark: Selection, file_start_s: float) -> Selection:
    if mark.file_start_s is not None:
        return mark
    return replace(mark, start_s=max(mark.start_s - file_start_s, 0.0), end_s=max(mark.end_s - file_start_s, 0.0))


def _shared_folders(name: str, file: Path) -> int:
    """How many of the last folders agree. Earlier ones differ once the data has moved to another computer."""
    pairs = zip(reversed(name.split("/")[:-1]), reversed(file.absolute().parent.parts), strict=False)
    return len(list(takewhile(lambda pair: folded(pair[0]) == folded(pair[1]), pairs)))
