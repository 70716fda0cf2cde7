"""Scores for time windows, the common output of all audio models, and how to align, blend and sparsify them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .species import Species, match

TOUCHING_S = 1e-3  # windows that overlap by less than this count as adjacent
FLOOR = 0.01  # lower scores are seldom of use as detections
FAINT_FLOOR = 0.001  # a scan keeps scores down to this, because an adapted model builds on them
MAX_SPARSE_SPECIES = 256  # per window, so that the size of a scan does not grow with the model's classes
SPARSE = np.dtype([("window", "<u4"), ("species", "<u2"), ("score", "<f4")])


@dataclass(frozen=True, eq=False)
class Scores:
    """Species probabilities for time windows of audio.

    `files`, `start_s` and `end_s` have shape (rows,), and `values` (rows, species).
    NaN means that the model does not know the species.
    """

    files: np.ndarray
    start_s: np.ndarray
    end_s: np.ndarray
    species: tuple[Species, ...]
    values: np.ndarray

    def for_species(self, species: Sequence[Species]) -> "Scores":
        """Return the scores with one column for each of `species`, and NaN for those that the model lacks."""
        if tuple(species) == self.species:
            return self
        values = take_columns(self.values, match(species, self.species))
        return replace(self, species=tuple(species), values=values)

    def on_windows(self, start_s: np.ndarray, end_s: np.ndarray) -> "Scores":
        """Map one file's scores onto other windows, taking the maximum over the windows that overlap each."""
        values = maximum_over_overlaps(self.values, self.start_s, self.end_s, start_s, end_s)
        return Scores(np.resize(self.files, len(start_s)), start_s, end_s, self.species, values)


def maximum_over_overlaps(
    values: np.ndarray, from_start_s: np.ndarray, from_end_s: np.ndarray, start_s: np.ndarray, end_s: np.ndarray
) -> np.ndarray:
    """Return each new window's maximum over the rows of `values` (in time order) that overlap it, or 0 if none does."""
    firsts = np.searchsorted(from_end_s, start_s + TOUCHING_S)
    stops = np.searchsorted(from_start_s, end_s - TOUCHING_S)
    result = np.zeros((len(start_s), values.shape[1]), np.float32)
    single = stops == firsts + 1
    result[single] = values[firsts[single]]
    for row in np.flatnonzero(stops > firsts + 1):
        result[row] = values[firsts[row] : stops[row]].max(axis=0)
    return result


def no_scores(species: Sequence[Species]) -> Scores:
    return Scores(np.zeros(0, str), np.zeros(0), np.zeros(0), tuple(species), np.zeros((0, len(species)), np.float32))


def take_columns(values: np.ndarray, columns: Sequence[int | None]) -> np.ndarray:
    """Return the given columns of `values`, with a column of NaN for each None."""
    taken = values[:, [column or 0 for column in columns]].astype(np.float32)
    taken[:, [column is None for column in columns]] = np.nan
    return taken


def concatenate(parts: Sequence[Scores]) -> Scores:
    species = parts[0].species
    return Scores(
        np.concatenate([part.files for part in parts]),
        np.concatenate([part.start_s for part in parts]),
        np.concatenate([part.end_s for part in parts]),
        species,
        np.concatenate([part.for_species(species).values for part in parts]),
    )


def blend(parts: Sequence[Scores], species: Sequence[Species], weights: Sequence[float]) -> Scores:
    """Return the weighted mean of several models' scores for one file, on the first model's windows.

    A model has no vote on a species that it lacks, and a species that all models lack scores 0.
    """
    first = parts[0]
    total = np.zeros((len(first.start_s), len(species)), np.float32)
    votes = np.zeros_like(total)
    for part, weight in zip(parts, weights, strict=True):
        if not (np.array_equal(part.start_s, first.start_s) and np.array_equal(part.end_s, first.end_s)):
            part = part.on_windows(first.start_s, first.end_s)
        values = part.for_species(species).values
        total += weight * np.nan_to_num(values)
        votes += weight * ~np.isnan(values)
    return replace(first, species=tuple(species), values=total / np.where(votes > 0, votes, 1))


def top_scores(probabilities: np.ndarray, floor: float) -> np.ndarray:
    """Mark the scores (windows, species) that a scan stores: each window's MAX_SPARSE_SPECIES best from `floor` up."""
    kept = probabilities >= floor
    for window in np.flatnonzero(np.count_nonzero(kept, axis=1) > MAX_SPARSE_SPECIES):
        best_first = np.argpartition(-probabilities[window], MAX_SPARSE_SPECIES)
        kept[window, best_first[MAX_SPARSE_SPECIES:]] = False
    return kept


def sparse(probabilities: np.ndarray, first_window: int, floor: float = FLOOR) -> np.ndarray:
    """Return each window's top scores (windows, species) from `floor` up as records, sorted by window, then species."""
    kept = top_scores(probabilities, floor)
    windows, species = np.divmod(np.flatnonzero(kept), kept.shape[1])
    scores = np.zeros(len(windows), SPARSE)
    scores["window"] = windows + first_window
    scores["species"] = species
    scores["score"] = probabilities[windows, species]
    return scores
