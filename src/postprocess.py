"""Post-processing: from one file's window scores (windows, species) to lists of species. Pure functions."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .common.recordings import ROW_S, Row
from .common.window_scores import Scores, maximum_over_overlaps
from .schema import PostProcess

# --- Smoothing, threshold, neighbour aggregation and top-n


WHOLE_FILE_LIMITS_S = (7, 15, 30, 60)  # a whole file may name 2 species, and one more past each of these


def in_context(values: np.ndarray, settings: PostProcess) -> np.ndarray:
    """The probabilities that the threshold is applied to. The published settings leave them as they are.

    `smoothing` is the weight of the mean of a window's neighbours. `file_context` is that of the
    species' best window in the file, in a geometric mean, so that it cannot lift a window with nothing in it.
    """
    if settings.smoothing and len(values) > 1:
        neighbours = _neighbour_sum(values) / _neighbour_sum(np.ones_like(values[:, :1]))
        values = (1 - settings.smoothing) * values + settings.smoothing * neighbours
    if settings.file_context and len(values):
        values = values ** (1 - settings.file_context) * values.max(axis=0) ** settings.file_context
    return values


def window_votes(values: np.ndarray, thresholds: np.ndarray | float, *, neighbour_sum: bool) -> np.ndarray:
    """Scores under the threshold become 0, then the neighbours' are added. Whatever is above 0 is a candidate."""
    kept = np.where(values >= np.float32(thresholds), values, 0)
    return kept + _neighbour_sum(kept) if neighbour_sum else kept


def whole_file_top_n(duration_s: float) -> int:
    return 2 + bisect_left(WHOLE_FILE_LIMITS_S, duration_s)


def keep_best(votes: np.ndarray, top_n: np.ndarray | int) -> np.ndarray:
    """True for each row's `top_n` highest votes above 0. Of equal votes the earlier species wins."""
    chosen = votes > 0
    limits = np.broadcast_to(top_n, len(votes))
    crowded = np.flatnonzero(chosen.sum(axis=1) > limits)
    ranks = np.argsort(np.argsort(-votes[crowded], axis=1, kind="stable"), axis=1)
    chosen[crowded] = ranks < limits[crowded, None]
    return chosen


def _neighbour_sum(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((1, 1), (0, 0)))
    return padded[:-2] + padded[2:]


# --- A soundscape's rows


@dataclass(frozen=True)
class Answers:
    """(rows, species) each: the probabilities that the threshold is applied to, and the species named."""

    row_ids: list[str]
    probabilities: np.ndarray
    chosen: np.ndarray


def answer(
    rows: Sequence[Row], scores: Scores, duration_s: float, settings: PostProcess, thresholds: np.ndarray
) -> Answers:
    """`scores` holds one file's consecutive 5 s windows. A row past the file's end gets zeros."""
    probabilities = in_context(scores.values, settings)
    votes = window_votes(probabilities, thresholds, neighbour_sum=settings.neighbour_sum)
    whole = np.array([row.end_s is None for row in rows], bool)
    end_s = np.array([np.inf if row.end_s is None else row.end_s for row in rows])
    start_s = np.where(whole, 0, end_s - ROW_S)
    row_probabilities, row_votes = (
        maximum_over_overlaps(values, scores.start_s, scores.end_s, start_s, end_s) for values in (probabilities, votes)
    )
    row_votes[whole] = window_votes(row_probabilities[whole], thresholds, neighbour_sum=False)
    top_n = np.where(whole, whole_file_top_n(duration_s), settings.top_n)
    return Answers([row.row_id for row in rows], row_probabilities, keep_best(row_votes, top_n))


def join_answers(parts: Sequence[Answers]) -> Answers:
    return Answers(
        [row_id for part in parts for row_id in part.row_ids],
        np.concatenate([part.probabilities for part in parts]),
        np.concatenate([part.chosen for part in parts]),
    )
