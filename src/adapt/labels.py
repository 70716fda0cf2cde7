"""What a `--data` folder says about its audio: labelled soundscapes, class folders, or the clips of a review."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.file_search import find_files, site_folder, site_name
from ..common.logging import log
from ..common.species import Species, from_label
from ..errors import UserError, some
from ..formats import birdclef, cornell, raven
from ..formats.class_folders import Clip, is_review, read_class_folders, read_review_clips
from ..formats.competition import is_test_audio
from ..formats.soundscape_labels import read_labelled
from ..media.audio import stated_seconds


@dataclass(frozen=True)
class Label:
    species: Species
    start_s: float
    end_s: float


@dataclass(frozen=True, kw_only=True)
class LabelledFile:
    """Nothing is known outside `spans`. Where it is `complete`, a species without a label is absent."""

    path: Path
    recording: str  # files of one recording are held out together
    site: str = ""
    channel: int | None = None
    spans: Sequence[tuple[float, float]]
    labels: Sequence[Label]
    absent: Sequence[Species] = ()  # wherever they have no label
    doubts: Sequence[Label] = ()
    complete: bool = True
    exact: bool = False  # whether labels were drawn around the sound, or only hold it somewhere

    @property
    def seconds(self) -> float:
        return sum(end_s - start_s for start_s, end_s in self.spans)


def read_data(
    data: Path, species: Sequence[Species], labels: Path | None = None, label_column: str | None = None
) -> list[LabelledFile]:
    """`species` are the model's, and choose among the columns of a Raven table."""
    if not data.is_dir():
        raise UserError(f"There is no folder {data}. --data names labelled soundscapes, or a folder for each class.")
    if is_review(data):
        files = list(map(_of_clip, read_review_clips(data)))
    elif labels or _has_tables(data):
        files = _soundscapes(data, species, labels, label_column)
    else:
        files = list(map(_of_clip, read_class_folders(data)))
    if not files:
        raise UserError(
            f"There are no labels in {data}. It needs recordings with Raven or Audacity files named like them, "
            "or a folder of clips for each class. A scan's verdicts come in through --scan."
        )
    if tests := [file.path.name for file in files if is_test_audio(file.path)]:
        log.warning(f"{some(tests, 3)}: test soundscapes. Adapting to them spoils every score on them.")
    return files


def _has_tables(data: Path) -> bool:
    if any((data / name).is_file() for name in (cornell.SOLUTION, birdclef.LABELS, birdclef.LABELS_OF_2021)):
        return True
    return any(path.stat().st_size and raven.is_label_file(path) for path in find_files(data, (".txt",)))


def _soundscapes(
    data: Path, species: Sequence[Species], labels: Path | None, label_column: str | None
) -> list[LabelledFile]:
    labelled = read_labelled(data, labels, label_column, species)
    if lost := [each.name for each in labelled.soundscapes if each.path is None]:
        log.warning(f"labelled, but without audio in {data}, and left out: {some(lost)}")
    return [
        LabelledFile(
            path=each.path,
            recording=str(each.path.resolve()),
            site=site_folder(each.path.parent.relative_to(data)) or site_name(data.resolve()),
            spans=labelled.spans(each),
            labels=_labels(labelled.marks[each.name]),
            absent=[label.species for label in _labels(labelled.with_verdict(each.name, present=False))],
            doubts=_labels(labelled.with_verdict(each.name, present=None)),
            exact=labelled.exact,
        )
        for each in labelled.soundscapes
        if each.path
    ]


def _labels(marks: Sequence[raven.Mark]) -> list[Label]:
    return [Label(from_label(mark.label), mark.start_s, mark.end_s) for mark in marks]


def _of_clip(clip: Clip) -> LabelledFile:
    seconds = stated_seconds(clip.path)
    return LabelledFile(
        path=clip.path,
        recording=clip.source or str(clip.path.resolve()),
        spans=[(0.0, seconds)],
        labels=[Label(species, 0.0, seconds) for species in clip.classes.present],
        absent=clip.classes.absent,
        complete=clip.classes.complete,
    )
