"""A folder of model-labelled clips: its table, and how the clips join a collection."""

from dataclasses import replace
from pathlib import Path

from .audio import stem_of
from .errors import UserError, some
from .journal import log
from .recordings import Collection, Recording
from .species import Species, match
from .storage import read_json
from .tables import read_table

TABLE, MANIFEST, CLIPS = "model_labels.csv", "pseudo_labels.json", "clips"
COLUMNS = ("clip", "species_code", "scientific_name", "common_name", "score", "also_heard", "file", "start_s")
ALSO_SEPARATOR = "|"


def with_pseudo_labels(collection: Collection, folder: Path) -> Collection:
    """The clips join as extra recordings, so they are never validated on. Rows that a user deleted stay out."""
    folder = folder.parent if folder.name == TABLE else folder
    if not (folder / MANIFEST).is_file():
        raise UserError(
            f"{folder} has no {MANIFEST}. pseudo_labels names a folder that `fieldmark pseudo-label` wrote."
        )
    terms = [str(each["terms"]) for each in read_json(folder / MANIFEST).get("model_labelled_by", ())]
    table = read_table(folder / TABLE, *COLUMNS[:2])
    names = zip(
        table.filled("species_code"), table.optional("scientific_name"), table.optional("common_name"), strict=True
    )
    labels = [Species(*each) for each in names]
    positions = match(labels, collection.species)
    if others := sorted({label.code for label, at in zip(labels, positions, strict=True) if at is None}):
        log.warning(f"model-labelled clips of species that the data lacks are left out: {some(others)}")
    clips = [
        Recording(
            collection.species[at].code,
            stem_of(clip),
            folder / clip if (folder / clip).is_file() else None,
            extra=True,
            secondary=tuple(filter(None, also.split(ALSO_SEPARATOR))),
            model_labelled=True,
        )
        for clip, at, also in zip(table.unique("clip"), positions, table.optional("also_heard"), strict=True)
        if at is not None
    ]
    if not clips:
        raise UserError(f"{folder / TABLE} has no clip of a species in the training data.")
    recordings = (*collection.recordings, *sorted(clips, key=lambda clip: clip.key))
    return replace(collection, recordings=recordings, terms=tuple(terms))
