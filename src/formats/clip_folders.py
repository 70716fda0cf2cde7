"""Folders of clips cut from soundscapes, model-labelled or checked by ear, and how they join a collection."""

from dataclasses import replace
from pathlib import Path

from ..common.logging import log
from ..common.recordings import Collection, Recording
from ..common.species import Species, folded, match
from ..common.storage import Format, read_json
from ..errors import UserError, some
from ..media.audio import stem_of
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
    if not (folder / REVIEW_MANIFEST).is_file():
        raise UserError(f"{folder} has no {REVIEW_MANIFEST}. reviewed names a folder that `fieldmark review` wrote.")
    read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
    table = read_table(folder / REVIEW_TABLE, *NAMES[:2], "verdict")
    verdicts = list(map(folded, table.filled("verdict")))
    sorted_out: dict[str, list[Recording]] = {"right": [], "wrong": []}
    for row, clip in _clips(table, collection, "reviewed"):
        if verdicts[row] not in sorted_out:
            raise table.error(row, f"the verdict '{verdicts[row]}' is neither right nor wrong")
        sorted_out[verdicts[row]].append(clip)
    recordings = (*collection.recordings, *sorted_out["right"])
    return replace(collection, recordings=recordings, negatives=tuple(sorted_out["wrong"]))


def _clips(table: Table, collection: Collection, what: str) -> list[tuple[int, Recording]]:
    """Each with its row, in the order of their keys."""
    folder = table.path.parent
    names = zip(table.filled("species_code"), *map(table.optional, NAMES[2:]), strict=True)
    labels = [Species(*each) for each in names]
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
