"""Labelled soundscapes, scored once, so that any post-processing can be judged on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .answers import Answers, join
from .ensemble import Ensemble, open_ensemble
from .errors import UserError
from .infer import Heard
from .journal import progress
from .labelled import read_labelled
from .recordings import Soundscape
from .schema import Device
from .storage import digest
from .training_data import listed_species


@dataclass(frozen=True)
class Hearing:
    """`truth` is (rows, species). `file_of_row` and `is_window` are (rows,). `labels_id` tells label sets apart."""

    ensemble: Ensemble
    files: list[tuple[Soundscape, Heard]]
    truth: np.ndarray
    file_of_row: np.ndarray
    is_window: np.ndarray
    labels_id: str

    def answers(self, ensemble: Ensemble) -> Answers:
        return join([ensemble.answer(soundscape, heard) for soundscape, heard in self.files])


def hear_labelled(
    models: Sequence[Path | str],
    data: Path,
    *,
    labels: Path | None,
    label_column: str | None,
    species_list: Path | None,
    changes: Mapping[str, object] | None,
    device: Device,
) -> Hearing:
    labelled = read_labelled(data, labels, label_column)
    ensemble = open_ensemble(
        models, listed=listed_species(data), species_list=species_list, changes=changes, device=device
    )
    asked = [(at, row) for at, soundscape in enumerate(labelled.soundscapes) for row in soundscape.rows]
    truth = labelled.truth([row.row_id for _, row in asked], ensemble.species)
    heard = [
        ensemble.hear(each, "it is left out") for each in progress(labelled.soundscapes, what="Scoring", unit="file")
    ]
    if not any(heard):
        raise UserError("None of the labelled soundscapes could be read.")
    kept = np.array([heard[at] is not None for at, _ in asked])
    return Hearing(
        ensemble,
        [(soundscape, scores) for soundscape, scores in zip(labelled.soundscapes, heard, strict=True) if scores],
        truth[kept],
        np.array([at for at, _ in asked])[kept],
        np.array([row.end_s is not None for _, row in asked])[kept],
        digest(sorted((row_id, sorted(names)) for row_id, names in labelled.labels.items())),
    )
