"""From one file's window scores (windows, species) to lists of species. Pure functions."""

from bisect import bisect_left

import numpy as np

from .schema import PostProcess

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
    chosen, limits = votes > 0, np.broadcast_to(top_n, len(votes))
    crowded = np.flatnonzero(chosen.sum(axis=1) > limits)
    ranks = np.argsort(np.argsort(-votes[crowded], axis=1, kind="stable"), axis=1)
    chosen[crowded] = ranks < limits[crowded, None]
    return chosen


def _neighbour_sum(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((1, 1), (0, 0)))
    return padded[:-2] + padded[2:]
