"""What is known of a window of a soundscape: people's labels, teachers' scores, and the target that they make."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from ..common.species import Species
from ..common.window_scores import take_columns
from ..formats.soundscape_labels import MIN_OVERLAP_S
from ..schema import Soundscapes
from .soundscape_files import SoundscapeFile
from .teacher import TeacherOutputs

MIN_COVERED = 0.8  # of a window, by the stretches that were labelled
MIN_VAGUE_SHARE = 0.5  # of a table's row or a verdict's window, for its bird to count as inside ours


class Labels:
    """A file's claims as arrays, since training asks about a window of it for every example."""

    def __init__(self, file: SoundscapeFile, columns: Mapping[Species, int], n_species: int) -> None:
        claims = [claim for claim in file.claims if claim.species in columns]
        self.n_species = n_species
        self.start_s = np.array([claim.start_s for claim in claims])
        self.end_s = np.array([claim.end_s for claim in claims])
        self.columns = np.array([columns[claim.species] for claim in claims], int)
        self.present = np.array([claim.present for claim in claims], bool)
        self.exact = np.array([claim.exact for claim in claims], bool)
        self.spans = np.array(file.spans).reshape(-1, 2)
        self.unknown = np.zeros(n_species, bool)

    def silent_on(self, species: np.ndarray) -> "Labels":
        """Return a copy in which the lack of a mark says nothing of the flagged species."""
        labels = copy(self)
        labels.unknown = species
        return labels

    def of_stretch(self, start_s: float, end_s: float) -> np.ndarray:
        """For each species 1, 0, or NaN where nobody has said, or where a mark only grazes the stretch."""
        length_s = end_s - start_s
        covered_s = (np.minimum(self.spans[:, 1], end_s) - np.maximum(self.spans[:, 0], start_s)).clip(min=0).sum()
        labels = np.full(self.n_species, 0 if covered_s >= MIN_COVERED * length_s else np.nan, np.float32)
        overlap_s = np.minimum(self.end_s, end_s) - np.maximum(self.start_s, start_s)
        claimed_s = self.end_s - self.start_s
        enough_s = np.where(self.exact, np.minimum(MIN_OVERLAP_S, claimed_s / 2), MIN_VAGUE_SHARE * claimed_s)
        labels[self.unknown] = np.nan
        labels[self.ruled_out(start_s, end_s)] = 0
        labels[self.columns[self.present & (overlap_s > 0)]] = np.nan
        labels[self.columns[self.present & (overlap_s >= enough_s)]] = 1
        return labels

    def ruled_out(self, start_s: float, end_s: float) -> np.ndarray:
        """The columns of the species that a listener was asked about in this stretch, and did not hear."""
        overlap_s = np.minimum(self.end_s, end_s) - np.maximum(self.start_s, start_s)
        return self.columns[~self.present & (overlap_s >= MIN_VAGUE_SHARE * (end_s - start_s))]


@dataclass(frozen=True)
class Taught:
    """A teacher's outputs for one file. `columns` has the place of each of our species among them."""

    outputs: TeacherOutputs
    columns: Sequence[int | None]

    def of_stretch(self, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """Its scores, NaN for a species that it lacks, and its embedding."""
        scores, embedding = self.outputs.of_stretch(start_s, end_s)
        return take_columns(scores[None], self.columns)[0], embedding


def blended_target(labels: np.ndarray, scores: Sequence[np.ndarray], settings: Soundscapes) -> np.ndarray:
    """Labels and the mean of the teachers' scores, each standing in where the other is NaN. NaN where both are."""
    if not scores:
        return labels
    votes = np.isfinite(scores).sum(axis=0)
    taught = np.where(votes > 0, np.nansum(scores, axis=0) / np.maximum(votes, 1), np.nan).astype(np.float32)
    # Without a cap, rounds of self-training drift toward naming everything.
    taught *= settings.max_label_sum / max(float(np.nansum(taught)), settings.max_label_sum)
    both = labels + settings.teacher_share * (taught - labels)
    return np.where(np.isnan(both), np.fmax(labels, taught), both)
