"""Folders of clips: a folder for each class, the model-labelled clips of `pseudo-label`, and the clips of `review`."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..common.file_search import HIDDEN_FOLDERS
from ..common.logging import log
from ..common.recordings import Collection, Recording
from ..common.species import Species, folded, from_label, is_unnamed, match
from ..common.storage import Format, read_json
from ..errors import UserError, some
from ..media.audio import find_audio, stem_of
from ..media.audio_file import stated_seconds
from .annotations import NO_BIRD, AnnotatedFile, Annotation
from .tables import Table, read_table

NAMES = ("clip", "species_code", "scientific_name", "common_name")
PSEUDO_TABLE = "model_labels.csv"
PSEUDO_MANIFEST = "pseudo_labels.json"
PSEUDO_CLIPS = "clips"
PSEUDO_COLUMNS = (*NAMES, "score", "also_heard", "file", "start_s")
REVIEW_TABLE = "clips.csv"
REVIEW_MANIFEST = "review.json"
REVIEW_COLUMNS = (*NAMES, "verdict", "file", "start_s")
ALSO_SEPARATOR = "|"
PSEUDO_FORMAT = Format("pseudo-labels")
REVIEW_FORMAT = Format("review")


def with_pseudo_labels(collection: Collection, folder: Path) -> Collection:
    """The clips join as extra recordings, so they are never validated on. Rows that a user deleted stay out."""
    folder = folder.parent if folder.name == PSEUDO_TABLE else folder
    if not (folder / PSEUDO_MANIFEST).is_file():
        raise UserError(
            f"{folder} has no {PSEUDO_MANIFEST}. pseudo_labels names a folder that `fieldmark pseudo-label` wrote."
        )
    licences = [
        str(each["terms"]) for each in read_json(folder / PSEUDO_MANIFEST, PSEUDO_FORMAT).get("model_labelled_by", ())
    ]
    table = read_table(folder / PSEUDO_TABLE, *NAMES[:2])
    also = table.optional("also_heard")
    clips = [
        replace(clip, secondary=tuple(filter(None, also[row].split(ALSO_SEPARATOR))), model_labelled=True)
        for row, clip in _clips(table, collection, "model-labelled")
    ]
    return replace(collection, recordings=(*collection.recordings, *clips), licences=tuple(licences))


def with_reviewed(collection: Collection, folder: Path) -> Collection:
    """Right clips join as extra recordings, and wrong ones as negatives."""
    if not is_review(folder):
        raise UserError(f"{folder} has no {REVIEW_MANIFEST}. reviewed names a folder that `fieldmark review` wrote.")
    table, is_right = _read_review(folder)
    clips = _clips(table, collection, "reviewed")
    recordings = (*collection.recordings, *(clip for row, clip in clips if is_right[row]))
    return replace(collection, recordings=recordings, negatives=tuple(clip for row, clip in clips if not is_right[row]))


def _read_review(folder: Path) -> tuple[Table, list[bool]]:
    """Read a review's table of clips, and whether each row's verdict is right."""
    read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
    table = read_table(folder / REVIEW_TABLE, *NAMES[:2], "verdict")
    verdicts = list(map(folded, table.filled("verdict")))
    for row, verdict in enumerate(verdicts):
        if verdict not in ("right", "wrong"):
            raise table.error(row, f"the verdict '{verdict}' is neither right nor wrong")
    return table, [verdict == "right" for verdict in verdicts]


def _species_in(table: Table) -> list[Species]:
    return list(map(Species, table.filled("species_code"), *map(table.optional, NAMES[2:])))


def _clips(table: Table, collection: Collection, what: str) -> list[tuple[int, Recording]]:
    """Each with its row, in the order of their keys."""
    folder = table.path.parent
    labels = _species_in(table)
    positions = match(labels, collection.species)
    if others := sorted({label.code for label, at in zip(labels, positions, strict=True) if at is None}):
        log.warning(f"{what} clips of species that the data lacks are left out: {some(others)}")
    sources = table.optional("file")
    clips = []
    for row, (clip, at) in enumerate(zip(table.unique("clip"), positions, strict=True)):
        if at is not None:
            path = folder / clip if (folder / clip).is_file() else None
            source = Path(sources[row]) if sources[row] else None
            code = collection.species[at].code
            clips.append((row, Recording(code, stem_of(clip), path, extra=True, cut_from=source)))
    if not clips:
        raise UserError(f"{table.path} has no clip of a species in the training data.")
    return sorted(clips, key=lambda pair: pair[1].key)


# --- A folder of clips for each class, named as for BirdNET-Analyzer

NEGATIVE = "-"
SEPARATOR = ","


@dataclass(frozen=True)
class FolderClasses:
    """What a clip holds and lacks. If it is `complete`, it also lacks every class that is not `present`."""

    present: tuple[Species, ...] = ()
    absent: tuple[Species, ...] = ()
    complete: bool = True


def classes_of_folder(name: str) -> FolderClasses:
    """`x` holds x, `x,y` both, `Noise` and its like no bird. `-x` lacks x, and says nothing of other classes."""
    labels = [label.strip() for label in name.split(SEPARATOR)]
    absent = [label.removeprefix(NEGATIVE).strip() for label in labels if label.startswith(NEGATIVE)]
    named = [label for label in labels if not is_unnamed(label) and not label.startswith(NEGATIVE)]
    return FolderClasses(
        present=tuple(from_label(label) for label in named if folded(label) not in NO_BIRD),
        absent=tuple(from_label(label) for label in absent if label and folded(label) not in NO_BIRD),
        complete=bool(named) and not any(label and is_unnamed(label) for label in labels),
    )


def read_class_folders(folder: Path) -> list[AnnotatedFile]:
    """Read the clips at any depth of each folder in `folder`."""
    inside = [each for each in sorted(folder.iterdir()) if each.is_dir() and not each.name.startswith(HIDDEN_FOLDERS)]
    return [_annotated(path, classes_of_folder(each.name)) for each in inside for path in find_audio(each)]


def is_review(folder: Path) -> bool:
    return (folder / REVIEW_MANIFEST).is_file()


def read_review_clips(folder: Path) -> list[AnnotatedFile]:
    """Read the clips of a review. A verdict on one species says nothing of the others in its clip."""
    table, is_right = _read_review(folder)
    return [
        _annotated(folder / clip, FolderClasses((species,) * right, (species,) * (not right), complete=False), source)
        for clip, species, right, source in zip(
            table.filled("clip"), _species_in(table), is_right, table.optional("file"), strict=True
        )
    ]


def _annotated(clip: Path, classes: FolderClasses, recording: str = "") -> AnnotatedFile:
    seconds = stated_seconds(clip)
    annotations = tuple(
        Annotation(0.0, seconds, species, present=species in classes.present, exact=False)
        for species in (*classes.present, *classes.absent)
    )
    return AnnotatedFile(clip, annotations, ((0.0, seconds),) if classes.complete else (), recording=recording)
