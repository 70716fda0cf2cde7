"""Find the recording that each of Raven's or Audacity's marks lies in, and its seconds there."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, takewhile
from pathlib import Path

from ..common.logging import log, progress
from ..common.species import folded
from ..errors import UserError
from ..media.audio import Decoder, UnreadableAudio, find_audio, stated_seconds, stem_of
from .competition import files_by_stem
from .raven import Mark, read_marks

COUNTING_RATE_HZ = 8_000
SLACK_S = 0.1  # programs disagree on the length of a compressed file
Marks = dict[Path, list[Mark]]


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

    def _paired(self, table: Path, marks: Sequence[Mark]) -> Marks:
        by_name: dict[str, list[Mark]] = {} if marks else {"": []}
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

    def _parts(self, table: Path, audio: Path, mark: Mark, starts_s: dict[Path, float]) -> Iterator[tuple[Path, Mark]]:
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

    def _next_file(self, table: Path, audio: Path, rest: Mark, at_s: float, starts_s: dict[Path, float]) -> Path | None:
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


def _in_sequence_s(mark: Mark) -> float:
    return mark.start_s + (mark.file_start_s or 0.0)


def _in_its_file(mark: Mark, file_start_s: float) -> Mark:
    if mark.file_start_s is not None:
        return mark
    return replace(mark, start_s=max(mark.start_s - file_start_s, 0.0), end_s=max(mark.end_s - file_start_s, 0.0))


def _shared_folders(name: str, file: Path) -> int:
    """How many of the last folders agree. Earlier ones differ once the data has moved to another computer."""
    pairs = zip(reversed(name.split("/")[:-1]), reversed(file.absolute().parent.parts), strict=False)
    return len(list(takewhile(lambda pair: folded(pair[0]) == folded(pair[1]), pairs)))
