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
        neighbours = sum_of_neighbours(values) / sum_of_neighbours(np.ones_like(values[:, :1]))
        values = (1 - settings.smoothing) * values + settings.smoothing * neighbours
    if settings.file_context and len(values):
        values = values ** (1 - settings.file_context) * values.max(axis=0) ** settings.file_context
    return values


def window_votes(values: np.ndarray, thresholds: np.ndarray | float, *, neighbour_sum: bool) -> np.ndarray:
    """Scores under the threshold become 0, then the neighbours' are added. Whatever is above 0 is a candidate."""
    kept = np.where(values >= np.float32(thresholds), values, 0)
    return kept + sum_of_neighbours(kept) if neighbour_sum else kept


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


def sum_of_neighbours(values: np.ndarray) -> np.ndarray:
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
    row_probabilities = on_rows(rows, probabilities, scores.start_s, scores.end_s)
    row_votes = on_rows(rows, votes, scores.start_s, scores.end_s)
    whole = np.array([row.end_s is None for row in rows], bool)
    row_votes[whole] = window_votes(row_probabilities[whole], thresholds, neighbour_sum=False)
    chosen = keep_best(row_votes, top_n_of_rows(rows, duration_s, settings))
    return Answers([row.row_id for row in rows], row_probabilities, chosen)


def on_rows(rows: Sequence[Row], values: np.ndarray, start_s: np.ndarray, end_s: np.ndarray) -> np.ndarray:
    """For each row, the maximum over the windows that it asks about."""
    row_start_s = np.array([0 if row.end_s is None else row.end_s - ROW_S for row in rows])
    row_end_s = np.array([np.inf if row.end_s is None else row.end_s for row in rows])
    return maximum_over_overlaps(values, start_s, end_s, row_start_s, row_end_s)


def top_n_of_rows(rows: Sequence[Row], duration_s: float, settings: PostProcess) -> np.ndarray:
    return np.array([whole_file_top_n(duration_s) if row.end_s is None else settings.top_n for row in rows], int)


def join_answers(parts: Sequence[Answers]) -> Answers:
    return Answers(
        [row_id for part in parts for row_id in part.row_ids],
        np.concatenate([part.probabilities for part in parts]),
        np.concatenate([part.chosen for part in parts]),
    )
