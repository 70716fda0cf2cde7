"""Where to cut probabilities (rows, species) into answers, given the truth. Pure functions."""

import numpy as np
from scipy.ndimage import uniform_filter1d

THRESHOLDS = np.round([0.005, 0.01, 0.015, 0.02, 0.03, 0.04, *np.arange(0.05, 0.98, 0.025)], 3)
TOP_NS = np.array([3, 2, 4, 1, 6, 10])  # of equally good ones the first wins
STEPS_AVERAGED = 5  # a narrow peak among thresholds is luck, and does not carry over to other files
LEAST_POSITIVES = 20
LEAST_PRECISION = 0.5  # below it, naming a species spoils more rows than it mends


def f1_table(probabilities: np.ndarray, truth: np.ndarray, fixed_top_n: np.ndarray) -> np.ndarray:
    """Each row's F1 under every cut: (rows, THRESHOLDS, TOP_NS). A row's `fixed_top_n` applies unless it is 0."""
    best = np.argsort(-probabilities, axis=1, kind="stable")[:, : TOP_NS.max()]
    values, right = np.take_along_axis(probabilities, best, 1), np.take_along_axis(truth, best, 1)
    over = (values[:, None] >= THRESHOLDS.astype(np.float32)[:, None]).sum(axis=2)
    limits = np.where(fixed_top_n[:, None] > 0, fixed_top_n[:, None], TOP_NS)
    named = np.minimum(over[:, :, None], limits[:, None])
    hits = np.pad(right.cumsum(axis=1), ((0, 0), (1, 0)))[np.arange(len(truth))[:, None, None], named]
    sizes = named + truth.sum(axis=1)[:, None, None]
    return np.where(sizes > 0, 2 * hits / np.maximum(sizes, 1), 1.0)


def best_cut(table: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, int, float]:
    """The threshold and top-n that suit the rows of an `f1_table`, and the mean F1 around that threshold."""
    means = _smoothed(np.average(table, axis=0, weights=weights))
    column = int(means.max(axis=0).argmax())
    return _middle_of_best(means[:, column]), int(TOP_NS[column]), float(means[:, column].max())


def species_thresholds(
    probabilities: np.ndarray, truth: np.ndarray, common: float, weights: np.ndarray | None = None
) -> dict[int, float]:
    """By column, for species with enough positives: halfway from `common` to where their own F1 is highest."""
    own, weights = {}, np.ones(len(truth)) if weights is None else weights
    for column in np.flatnonzero(truth.sum(axis=0) >= LEAST_POSITIVES).tolist():
        chosen = probabilities[:, column, None] >= THRESHOLDS
        positives = weights * truth[:, column]
        hits, named = positives @ chosen, weights @ chosen
        # A species that the model hardly hears has its best F1 where it is named everywhere.
        f1 = 2 * hits / (named + positives.sum()) * (hits >= LEAST_PRECISION * named)
        if f1.any():
            best = _middle_of_best(_smoothed(f1))
            own[column] = round((best + common) / 2, 3)
    return own


def _smoothed(merits: np.ndarray) -> np.ndarray:
    """Over neighbouring thresholds, the first axis. Rounded, so that a plateau stays level."""
    return uniform_filter1d(merits, STEPS_AVERAGED, axis=0, mode="nearest").round(9)


def _middle_of_best(merits: np.ndarray) -> float:
    """The middle of a plateau is the furthest from both kinds of mistake."""
    best = np.flatnonzero(merits == merits.max())
    return float(THRESHOLDS[best[len(best) // 2]])
