"""Post-processing: turn one file's window scores (windows, species) into the species predicted for each row.

The steps are `smooth`, `threshold`, `add_neighbours` and `top_n`. `answer` runs all four, and the Kaggle notebook
calls the same functions through `kernel.Steps`.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .common.recordings import ROW_S, Row
from .common.window_scores import maximum_over_overlaps
from .schema import PostProcess

WHOLE_FILE_LIMITS_S = (7, 15, 30, 60)  # a whole-file row may name 2 species, plus one per length that it exceeds


def smooth(values: np.ndarray, settings: PostProcess) -> np.ndarray:
    """Mix each window's scores with those of its neighbours and its file. The published settings change nothing.

    `smoothing` is the weight of the mean of a window's neighbours. `file_context` is the weight of the species' best
    window in the file. The mix with the best window is geometric, so that it cannot lift a window with nothing in it.
    """
    if settings.smoothing and len(values) > 1:
        neighbours = sum_of_neighbours(values) / sum_of_neighbours(np.ones_like(values[:, :1]))
        values = (1 - settings.smoothing) * values + settings.smoothing * neighbours
    if settings.file_context and len(values):
        values = values ** (1 - settings.file_context) * values.max(axis=0) ** settings.file_context
    return values


def threshold(values: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """Set the scores under the threshold to 0. Whatever is left is a vote for its species."""
    return np.where(values >= np.float32(thresholds), values, 0)


def add_neighbours(votes: np.ndarray, settings: PostProcess) -> np.ndarray:
    """Add the votes of the windows on either side to each window's own."""
    return votes + sum_of_neighbours(votes) if settings.neighbour_sum else votes


def top_n(votes: np.ndarray, rows: Sequence[Row], duration_s: float, settings: PostProcess) -> np.ndarray:
    """Choose the species with the highest votes in each row, and return boolean flags (rows, species)."""
    limits = [whole_file_top_n(duration_s) if row.end_s is None else settings.top_n for row in rows]
    return keep_best(on_rows(rows, votes), np.array(limits, int))


def whole_file_top_n(duration_s: float) -> int:
    """Return how many species may be predicted for a row that covers a whole file of this length."""
    return 2 + bisect_left(WHOLE_FILE_LIMITS_S, duration_s)


def keep_best(votes: np.ndarray, top_n: np.ndarray | int) -> np.ndarray:
    """Flag each row's `top_n` highest votes above 0. In a tie, the earlier species wins."""
    chosen = votes > 0
    limits = np.broadcast_to(top_n, len(votes))
    crowded = np.flatnonzero(chosen.sum(axis=1) > limits)
    ranks = np.argsort(np.argsort(-votes[crowded], axis=1, kind="stable"), axis=1)
    chosen[crowded] = ranks < limits[crowded, None]
    return chosen


def sum_of_neighbours(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((1, 1), (0, 0)))
    return padded[:-2] + padded[2:]


@dataclass(frozen=True)
class Answers:
    """Predictions for rows: the `probabilities` before the threshold and the `chosen` flags, both (rows, species)."""

    row_ids: list[str]
    probabilities: np.ndarray
    chosen: np.ndarray


def answer(
    rows: Sequence[Row], values: np.ndarray, duration_s: float, settings: PostProcess, thresholds: np.ndarray
) -> Answers:
    """Run all post-processing steps on the scores of one file's consecutive 5 s windows."""
    probabilities = smooth(values, settings)
    votes = threshold(probabilities, thresholds)
    chosen = top_n(add_neighbours(votes, settings), rows, duration_s, settings)
    if whole := [index for index, row in enumerate(rows) if row.end_s is None]:  # they have no neighbours
        chosen[whole] = top_n(votes, [rows[index] for index in whole], duration_s, settings)
    return Answers([row.row_id for row in rows], on_rows(rows, probabilities), chosen)


def on_rows(rows: Sequence[Row], values: np.ndarray) -> np.ndarray:
    """Return each row's maximum over the windows that it covers. A row past the file's end gets zeros."""
    start_s = ROW_S * np.arange(len(values))
    row_start_s = np.array([0 if row.end_s is None else row.end_s - ROW_S for row in rows])
    row_end_s = np.array([np.inf if row.end_s is None else row.end_s for row in rows])
    return maximum_over_overlaps(values, start_s, start_s + ROW_S, row_start_s, row_end_s)


def join_answers(parts: Sequence[Answers]) -> Answers:
    return Answers(
        [row_id for part in parts for row_id in part.row_ids],
        np.concatenate([part.probabilities for part in parts]),
        np.concatenate([part.chosen for part in parts]),
    )
