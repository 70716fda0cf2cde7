"""Kernel ridge regression on what the base's logits get wrong. Far from every example it adds nothing.

Squared error did as well as a logistic loss in cross-validation, and has a closed form, so folds are cheap.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular

from ..models.adapted import MIN_PROBABILITY, Correction, compressed, directions, kernel, logits_of
from .examples import Examples

MAX_LANDMARKS = 2048  # what applying a model costs grows with this
ABSENT_LOGIT = float(logits_of(np.array(MIN_PROBABILITY)))
PRESENT_LOGIT = ABSENT_LOGIT + 14
USUAL_PENALTY = 1.0
ANCHOR_WEIGHT = 0.5  # of all the anchors that sound alike together, against one labelled window
JITTER = 1e-3  # keeps equal landmarks from making their kernel singular
CENTRING = 0.8  # of the mean; with all of it gone, a sound that fills the archive would not even be like itself
BLOCK_ROWS = 4096


def centre_of(embeddings: np.ndarray) -> np.ndarray:
    return CENTRING * compressed(embeddings).mean(axis=0)


class Regression:
    """The examples as Nystroem features, ready to be fitted on any subset of their rows."""

    def __init__(self, examples: Examples, max_landmarks: int = MAX_LANDMARKS) -> None:
        self.logits = logits_of(examples.probabilities)
        self.centre = centre_of(examples.embeddings)
        self.landmarks = directions(examples.embeddings[_landmark_rows(examples, max_landmarks)], self.centre)
        among = kernel(self.landmarks, self.landmarks) + JITTER * np.eye(len(self.landmarks))
        self._root = cholesky(among, lower=True).astype(np.float32)
        self.features = np.empty((len(examples), len(self.landmarks)), np.float32)
        for at in range(0, len(examples), BLOCK_ROWS):
            self.features[at : at + BLOCK_ROWS] = self._features_of(examples.embeddings[at : at + BLOCK_ROWS])
        # Where nothing is known, the base is taken to be right.
        wanted = np.where(examples.labels == 1, PRESENT_LOGIT, ABSENT_LOGIT)
        self._errors = np.where(np.isnan(examples.labels), 0, wanted - self.logits).astype(np.float32)
        # Complete rows and anchors count for every species. A verdict counts for its own species alone.
        self._shared_weights = examples.complete.astype(np.float32)
        anchors = ~examples.labelled
        self._shared_weights[anchors] = _anchor_weights(directions(examples.embeddings[anchors], self.centre))
        self._verdicts = ~np.isnan(examples.labels) & ~examples.complete[:, None]
        self._all_sums = self._sums(np.ones(len(examples), bool))

    def _features_of(self, embeddings: np.ndarray) -> np.ndarray:
        likeness = kernel(directions(embeddings, self.centre), self.landmarks)
        return solve_triangular(self._root, likeness.T, lower=True, check_finite=False).T

    def fit(self, penalty: float, held_out: np.ndarray | None = None) -> np.ndarray:
        """Weights (landmarks, species) for `features`."""
        return self.fit_each([penalty], held_out)[0]

    def fit_each(self, penalties: Sequence[float], held_out: np.ndarray | None = None) -> list[np.ndarray]:
        gram, moments = self._all_sums
        verdicts = self._verdicts
        if held_out is not None:
            held_gram, held_moments = self._sums(held_out)
            gram = gram - held_gram
            moments = moments - held_moments
            verdicts = verdicts & ~held_out[:, None]
        return [self._solve(gram, moments, verdicts, penalty) for penalty in penalties]

    def correction(self, weights: np.ndarray, columns: np.ndarray, bias: np.ndarray) -> Correction:
        on_kernel = solve_triangular(self._root, weights, lower=True, trans="T")
        return Correction(columns, self.centre, self.landmarks, on_kernel.astype(np.float32), bias.astype(np.float32))

    def _sums(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gram = np.zeros((len(self.landmarks),) * 2)
        moments = np.zeros((len(self.landmarks), self._errors.shape[1]))
        chosen = np.flatnonzero(rows & (self._shared_weights > 0))
        for at in range(0, len(chosen), BLOCK_ROWS):
            block = chosen[at : at + BLOCK_ROWS]
            roots = np.sqrt(self._shared_weights[block, None], dtype=np.float32)
            weighted = roots * self.features[block]
            gram += weighted.T @ weighted
            moments += weighted.T @ (roots * self._errors[block])
        return gram, moments

    def _solve(self, gram: np.ndarray, moments: np.ndarray, verdicts: np.ndarray, penalty: float) -> np.ndarray:
        """One solution for the shared rows, then a low-rank update of it for each species' verdicts."""
        factor = cho_factor(gram + penalty * np.eye(len(gram)), overwrite_a=True, check_finite=False)
        weights = cho_solve(factor, moments, check_finite=False)
        judged = np.flatnonzero(verdicts.any(axis=1))
        reach = cho_solve(factor, self.features[judged].T, check_finite=False)
        for column in np.flatnonzero(verdicts.any(axis=0)):
            own = verdicts[judged, column]
            features = self.features[judged[own]]
            errors = self._errors[judged[own], column] - features @ weights[:, column]
            if len(features) <= len(gram):
                update = reach[:, own] @ np.linalg.solve(features @ reach[:, own] + np.eye(len(features)), errors)
            else:  # the same, with the smaller matrix
                update = np.linalg.solve(reach[:, own] @ features + np.eye(len(gram)), reach[:, own] @ errors)
            weights[:, column] += update
        return weights.astype(np.float32)


def _anchor_weights(anchors: np.ndarray) -> np.ndarray:
    """However common a sound is in the archive, a few verdicts on it must outweigh its anchors."""
    n_alike = [(kernel(part, anchors) ** 2).sum(axis=1) for part in np.array_split(anchors, 1 + len(anchors) // 1024)]
    return ANCHOR_WEIGHT / np.maximum(np.concatenate(n_alike), 1)


def _landmark_rows(examples: Examples, count: int) -> np.ndarray:
    """A random sample that favours rare species, then other labelled windows, then anchors."""
    present = examples.labels == 1
    rarity = (present / np.maximum(present.sum(axis=0), 1)).max(axis=1)
    odds = rarity + np.where(examples.labelled, 1, 0.01) / len(examples)
    keys = np.random.default_rng(0).exponential(size=len(examples)) / odds
    return np.sort(np.argsort(keys)[:count])
