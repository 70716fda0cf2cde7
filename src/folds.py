"""Split recordings into folds."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from .errors import UserError
from .recordings import Recording
from .species import folded

NEVER_VALIDATED = -1


def assign_folds(recordings: Sequence[Recording], n_folds: int, seed: int, *, by_recordist: bool) -> np.ndarray:
    """Each recording's fold, stratified by species.

    Extra recordings are never validated on. Nor is a species' only recording, or only recordist, so that
    every network has trained on every species.
    """
    codes = np.array([recording.code for recording in recordings])
    groups = np.array([(by_recordist and folded(each.recordist)) or each.key for each in recordings])
    main = np.flatnonzero([not recording.extra for recording in recordings])
    folds = np.full(len(recordings), NEVER_VALIDATED)
    if len(set(groups[main])) >= n_folds:
        split = _by_group if by_recordist and len(set(groups[main])) < len(main) else _dealt
        folds[main] = split(codes[main], groups[main], n_folds, seed)
    for code in np.unique(codes):
        if len(set(folds[codes == code])) == 1:
            folds[codes == code] = NEVER_VALIDATED
    if not set(range(n_folds)) <= set(folds):
        what = "recordists" if by_recordist else "recordings"
        raise UserError(f"There are too few {what} for {n_folds} folds. Lower n_folds, or --set folds=none.")
    return folds


def _dealt(codes: np.ndarray, _groups: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Dealt like cards. scikit-learn's splitter refuses a collection in which every species is small."""
    order = np.lexsort((np.random.default_rng(seed).random(len(codes)), codes))
    return np.argsort(order) % n_folds


def _by_group(codes: np.ndarray, groups: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    if np.unique(codes, return_counts=True)[1].max() < n_folds:
        return np.unique(groups, return_inverse=True)[1] % n_folds
    folds = np.empty(len(codes), int)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = StratifiedGroupKFold(n_folds, shuffle=True, random_state=seed).split(codes, codes, groups)
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return folds
