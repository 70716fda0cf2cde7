"""Read a competition's test soundscapes and rows, pair them with audio files, and write the submission."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.recordings import Row, Soundscape
from ..common.species import Species, folded
from ..errors import UserError
from ..media.audio import AUDIO_SUFFIXES, find_audio, stem_of
from ..media.audio_file import stated_seconds
from ..postprocess import Answers
from . import birdclef, cornell


def is_test_audio(file: Path) -> bool:
    return any(part.lower() in (cornell.TEST_AUDIO, birdclef.TEST_AUDIO) for part in file.absolute().parts)


@dataclass(frozen=True)
class Competition:
    """A competition's test set. `classes` holds BirdCLEF's columns, and is None for Cornell, whose rows list names."""

    name: str
    audio: Path
    soundscapes: tuple[Soundscape, ...]
    row_ids: list[str]
    classes: list[str] | None = None

    @property
    def has_audio(self) -> bool:
        return any(soundscape.path for soundscape in self.soundscapes)

    def write_submission(self, path: Path, answers: Answers, species: Sequence[Species]) -> None:
        if self.classes is not None:
            self.write_scores(path, answers, species, verbatim=True)
            return
        birds = {
            row_id: [species[column].code for column in chosen.nonzero()[0]]
            for row_id, chosen in zip(answers.row_ids, answers.chosen, strict=True)
        }
        cornell.write_submission(path, self.row_ids, birds)

    def write_scores(self, path: Path, answers: Answers, species: Sequence[Species], *, verbatim: bool = False) -> None:
        values = dict(zip(answers.row_ids, answers.probabilities, strict=True))
        birdclef.write_probabilities(path, self.row_ids, [bird.code for bird in species], values, verbatim=verbatim)


def read_competition(data: Path) -> Competition:
    if birdclef.is_competition(data):
        return _read_birdclef(data)
    if not (data / cornell.TEST_TABLE).is_file():
        raise UserError(
            f"{data.absolute()} has neither Cornell's {cornell.TEST_TABLE} nor BirdCLEF's {birdclef.SAMPLE}. "
            "Give --data the competition's folder."
        )
    rows, row_ids = cornell.read_test_rows(data / cornell.TEST_TABLE)
    audio = data / cornell.TEST_AUDIO
    return Competition("Cornell Birdcall", audio, with_audio(rows, find_audio(audio)), row_ids)


def files_by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Group audio files by normalised stem. Within a group, the format that is fastest to decode comes first."""
    by_stem: dict[str, list[Path]] = {}
    for file in sorted(files, key=lambda file: AUDIO_SUFFIXES.index(file.suffix.lower())):
        by_stem.setdefault(folded(file.stem), []).append(file)
    return by_stem


def with_audio(rows: Mapping[str, Sequence[Row]], files: Iterable[Path]) -> tuple[Soundscape, ...]:
    """Build soundscapes by pairing each name's rows with the audio file of that name, whatever its extension."""
    by_stem = files_by_stem(files)
    # BirdCLEF 2021's row ids omit the date in file names such as 7001_SSW_20170304.ogg.
    short = {stem: re.sub(r"_\d{8}$", "", stem) for stem in by_stem}
    uses = Counter(short.values())
    undated = {name: by_stem[stem] for stem, name in short.items() if uses[name] == 1}
    soundscapes = []
    for name, file_rows in rows.items():
        matches = by_stem.get(folded(stem_of(name))) or undated.get(folded(name), [])
        if elsewhere := [file for file in matches if file.parent != matches[0].parent]:
            raise UserError(f"'{name}' may mean {matches[0]} or {elsewhere[0]}. Rename or move one of them.")
        soundscapes.append(Soundscape(name, matches[0] if matches else None, tuple(file_rows)))
    return tuple(soundscapes)


def _read_birdclef(data: Path) -> Competition:
    row_ids, classes = birdclef.read_sample(data)
    rows: Mapping[str, Sequence[Row]] = birdclef.rows_by_file(row_ids, data / birdclef.SAMPLE)
    files = find_audio(data / birdclef.TEST_AUDIO)
    lengths_s = {file.stem: stated_seconds(file) for file in files}
    mode_s = Counter(filter(None, lengths_s.values())).most_common(1) or [(0.0, 0)]
    by_audio = {stem: birdclef.rows_of_file(stem, length_s or mode_s[0][0]) for stem, length_s in lengths_s.items()}
    # The sample submission lists every row only in Kaggle's scoring run. Before that it has a few example rows.
    if files and (len(row_ids) <= birdclef.PLACEHOLDER_ROWS or not rows.keys() & by_audio.keys()):
        rows = by_audio
        row_ids = [row.row_id for file_rows in rows.values() for row in file_rows]
    return Competition("BirdCLEF", data / birdclef.TEST_AUDIO, with_audio(rows, files), row_ids, classes)
