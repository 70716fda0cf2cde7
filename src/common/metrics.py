"""The competitions' metrics. `truth`, `chosen`, `scores` and `known` have shape (rows, species).

`chosen` holds the binary predictions. If `known` is given, each species is measured only on the rows where it is true.
"""

from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np


def row_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    """Return Cornell's metric: the mean of the rows' F1 scores, where an empty label set counts as `nocall`."""
    return float(f1_of_rows(truth, chosen).mean())


def f1_of_rows(truth: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    sizes = truth.sum(axis=1) + chosen.sum(axis=1)
    return np.where(sizes > 0, 2 * (truth & chosen).sum(axis=1) / np.maximum(sizes, 1), 1.0)


def micro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return float(2 * (truth & chosen).sum() / max(truth.sum() + chosen.sum(), 1))


def precision_recall(truth: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each species' precision (NaN if it was never predicted) and recall (NaN if it has no positive row)."""
    hits = (truth & chosen).sum(axis=0)
    with np.errstate(invalid="ignore"):
        return hits / chosen.sum(axis=0), hits / truth.sum(axis=0)


def average_precisions(truth: np.ndarray, scores: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """Return each species' average precision, or NaN for a species without a positive row."""
    from sklearn.metrics import average_precision_score  # slow to import, and `score` rarely needs it

    values = np.full(truth.shape[1], np.nan)
    for column in range(len(values)):
        rows = slice(None) if known is None else known[:, column]
        if truth[rows, column].any():
            values[column] = average_precision_score(truth[rows, column], scores[rows, column])
    return values


def cmap(truth: np.ndarray, scores: np.ndarray, known: np.ndarray | None = None) -> float:
    """Return the mean average precision over the species that have a positive row."""
    return _nanmean(average_precisions(truth, scores, known))


def padded_cmap(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return BirdCLEF 2023's metric: cmAP after five rows of ones are added to both the truth and the scores."""
    ones = np.ones((5, truth.shape[1]), bool)
    return cmap(np.vstack([truth, ones]), np.vstack([scores, ones]))


def aucs(truth: np.ndarray, scores: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """Return each species' ROC-AUC, or NaN for a species without both a positive and a negative row."""
    from scipy.stats import rankdata  # scikit-learn's takes a millisecond a species, and blending needs thousands

    known = np.ones(truth.shape, bool) if known is None else known
    positives, negatives = (truth & known).sum(axis=0), (~truth & known).sum(axis=0)
    defined = np.flatnonzero(positives * negatives)
    ranks = rankdata(np.where(known, scores, np.inf)[:, defined], axis=0).astype(np.float64)
    wins = (ranks * (truth & known)[:, defined]).sum(axis=0) - (positives * (positives + 1) / 2)[defined]
    values = np.full(truth.shape[1], np.nan)
    values[defined] = wins / (positives * negatives)[defined]
    return values


def macro_auc(truth: np.ndarray, scores: np.ndarray, known: np.ndarray | None = None) -> float:
    """Return BirdCLEF's metric since 2024: the mean ROC-AUC of species that have a positive and a negative row."""
    return _nanmean(aucs(truth, scores, known))


def mean_over_folds(metric: Callable[..., Any], folds: np.ndarray, *arrays: np.ndarray) -> Any:
    """Compute `metric` on each fold's rows of `arrays`, and return the mean of the folds where it is defined.

    Pooling the rows would rank the scores of different networks against each other, and favour a fold's offset.
    """
    values = np.array([metric(*(array[folds == fold] for array in arrays)) for fold in np.unique(folds)] or [np.nan])
    counts = np.isfinite(values).sum(axis=0)
    return np.where(counts > 0, np.nansum(values, axis=0) / np.maximum(counts, 1), np.nan)[()]


def rank_correlation(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the mean Spearman correlation of two models' scores, over the species whose `expected` scores vary."""
    from scipy.stats import rankdata

    varying = np.ptp(expected, axis=0) > 0
    first, second = (rankdata(scores[:, varying], axis=0) - (len(scores) + 1) / 2 for scores in (expected, actual))
    lengths = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    return float(np.mean((first * second).sum(axis=0) / np.maximum(lengths, 1e-9))) if varying.any() else 1.0


def confusions(truth: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the confusion matrix (true, predicted), `nocall` last. Misses pair with wrong answers, else `nocall`."""
    missed = truth & ~chosen
    wrong = chosen & ~truth
    sides = [np.column_stack([side, ~side.any(axis=1)]).astype(int) for side in (missed, wrong)]
    counts = sides[0].T @ sides[1]
    np.fill_diagonal(counts, [*(truth & chosen).sum(axis=0), (~(truth | chosen).any(axis=1)).sum()])
    return counts


def as_matrix(label_sets: Sequence[Set[str]], labels: Sequence[str]) -> np.ndarray:
    """Convert label sets to a multi-hot matrix (rows, labels). Labels that are not in `labels` are ignored."""
    columns = {label: column for column, label in enumerate(labels)}
    matrix = np.zeros((len(label_sets), len(labels)), bool)
    for row, present in enumerate(label_sets):
        matrix[row, [columns[label] for label in present if label in columns]] = True
    return matrix


def _nanmean(values: np.ndarray) -> float:
    return float("nan") if np.isnan(values).all() else float(np.nanmean(values))
