"""Read folders of clips: one folder per class, the output of `pseudo-label`, and the output of `review`."""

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
REVIEW_COLUMNS = (*NAMES, "verdict", "file", "start_s", "path")
ALSO_SEPARATOR = "|"
PSEUDO_FORMAT = Format("pseudo-labels")
REVIEW_FORMAT = Format("review")


def with_pseudo_labels(collection: Collection, folder: Path) -> Collection:
    """Add the clips in a pseudo-label folder's table as extra recordings, which are never used for validation."""
    folder = folder.parent if folder.name == PSEUDO_TABLE else folder
    if not (folder / PSEUDO_MANIFEST).is_file():
        raise UserError(
            f"{folder} has no {PSEUDO_MANIFEST}. Set pseudo_labels to a folder that `fieldmark pseudo-label` wrote."
        )
    licences = [
        str(model["terms"]) for model in read_json(folder / PSEUDO_MANIFEST, PSEUDO_FORMAT).get("model_labelled_by", ())
    ]
    table = read_table(folder / PSEUDO_TABLE, *NAMES[:2])
    also = table.optional("also_heard")
    clips = [
        replace(clip, secondary=tuple(filter(None, also[row].split(ALSO_SEPARATOR))), model_labelled=True)
        for row, clip in _clips_in(table, collection, "model-labelled")
    ]
    return replace(collection, recordings=(*collection.recordings, *clips), licences=tuple(licences))


def with_reviewed(collection: Collection, folder: Path) -> Collection:
    """Add a review's clips to a collection: 'right' clips as extra recordings, and 'wrong' ones as negatives."""
    if not is_review(folder):
        raise UserError(f"{folder} has no {REVIEW_MANIFEST}. Set reviewed to a folder that `fieldmark review` wrote.")
    table, is_right = _read_review(folder)
    clips = _clips_in(table, collection, "reviewed")
    recordings = (*collection.recordings, *(clip for row, clip in clips if is_right[row]))
    return replace(collection, recordings=recordings, negatives=tuple(clip for row, clip in clips if not is_right[row]))


def _read_review(folder: Path) -> tuple[Table, list[bool]]:
    """Read a review's table of clips, and return it with a flag for each row whose verdict is 'right'."""
    read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
    table = read_table(folder / REVIEW_TABLE, *NAMES[:2], "verdict")
    verdicts = list(map(folded, table.filled("verdict")))
    for row, verdict in enumerate(verdicts):
        if verdict not in ("right", "wrong"):
            raise table.error(row, f"the verdict '{verdict}' is neither right nor wrong")
    return table, [verdict == "right" for verdict in verdicts]


def _species_in(table: Table) -> list[Species]:
    return list(map(Species, table.filled("species_code"), *map(table.optional, NAMES[2:])))


def _clips_in(table: Table, collection: Collection, kind: str) -> list[tuple[int, Recording]]:
    """Return (table row, recording) for each clip of one of the collection's species, sorted by recording key."""
    folder = table.path.parent
    labels = _species_in(table)
    positions = match(labels, collection.species)
    if others := sorted({label.code for label, index in zip(labels, positions, strict=True) if index is None}):
        log.warning(f"{kind} clips of species that the data lacks are left out: {some(others)}")
    sources = table.optional("path", "file")
    clips = []
    for row, (clip, index) in enumerate(zip(table.unique("clip"), positions, strict=True)):
        if index is not None:
            path = folder / clip if (folder / clip).is_file() else None
            source = Path(sources[row]) if sources[row] else None
            code = collection.species[index].code
            clips.append((row, Recording(code, stem_of(clip), path, extra=True, cut_from=source)))
    if not clips:
        raise UserError(f"{table.path} has no clip of a species in the training data.")
    return sorted(clips, key=lambda pair: pair[1].key)


# --- A folder of clips for each class, with BirdNET-Analyzer's naming convention

NEGATIVE = "-"
SEPARATOR = ","


@dataclass(frozen=True)
class FolderClasses:
    """The classes that are present in or absent from a clip. If `complete`, every class not `present` is absent."""

    present: tuple[Species, ...] = ()
    absent: tuple[Species, ...] = ()
    complete: bool = True


def classes_of_folder(name: str) -> FolderClasses:
    """Parse a folder's name into the classes of its clips.

    `x` holds x, `x,y` holds both, and `Noise` or similar holds no bird. `-x` lacks x; other classes are unknown.
    """
    labels = [label.strip() for label in name.split(SEPARATOR)]
    absent = [label.removeprefix(NEGATIVE).strip() for label in labels if label.startswith(NEGATIVE)]
    named = [label for label in labels if not is_unnamed(label) and not label.startswith(NEGATIVE)]
    return FolderClasses(
        present=tuple(from_label(label) for label in named if folded(label) not in NO_BIRD),
        absent=tuple(from_label(label) for label in absent if label and folded(label) not in NO_BIRD),
        complete=bool(named) and not any(label and is_unnamed(label) for label in labels),
    )


def read_class_folders(folder: Path) -> list[AnnotatedFile]:
    """Read the clips at any depth under each subfolder of `folder`, labelled by the name of that subfolder."""
    subfolders = [sub for sub in sorted(folder.iterdir()) if sub.is_dir() and not sub.name.startswith(HIDDEN_FOLDERS)]
    return [_label_clip(path, classes_of_folder(sub.name)) for sub in subfolders for path in find_audio(sub)]


def is_review(folder: Path) -> bool:
    return (folder / REVIEW_MANIFEST).is_file()


def read_review_clips(folder: Path) -> list[AnnotatedFile]:
    """Read the clips of a review. A verdict labels one species, and leaves the clip's other species unknown."""
    table, is_right = _read_review(folder)
    return [
        _label_clip(folder / clip, FolderClasses((species,) * right, (species,) * (not right), complete=False), source)
        for clip, species, right, source in zip(
            table.filled("clip"), _species_in(table), is_right, table.optional("file"), strict=True
        )
    ]


def _label_clip(clip: Path, classes: FolderClasses, recording: str = "") -> AnnotatedFile:
    seconds = stated_seconds(clip)
    annotations = tuple(
        Annotation(0.0, seconds, species, present=species in classes.present, exact=False)
        for species in (*classes.present, *classes.absent)
    )
    return AnnotatedFile(clip, annotations, ((0.0, seconds),) if classes.complete else (), recording=recording)
