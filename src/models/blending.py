"""Beyond the plain mean of several models: rank averaging, and weights by hand or from out-of-fold scores."""

from collections.abc import Sequence
from functools import cache, reduce
from math import inf
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.species import lacking
from ..common.window_scores import Scores
from ..errors import UserError, plural
from . import run_folder

OUT_OF_FOLD = "oof"
Weights = Sequence[float] | str | None
CANDIDATE_WEIGHTS = (1.0, 1 / 2, 2.0, 1 / 4, 4.0, 1 / 16, 16.0)  # of equally good ones the first wins
MIN_AUC_GAIN = 1e-4

# --- Rank averaging


def percentiles(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The share of `among` that lies under each value, with ties counting half."""
    ordered = np.sort(among)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(ordered))


def rank_average(scores: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """One species' scores (models, windows), in which NaN is no vote, as one score for each window.

    Windows come in the order of their weighted mean rank. Their values are those of the weighted mean of the scores,
    dealt out in that order, since a threshold on plain ranks would name every species equally often.
    """
    voted = ~np.isnan(scores)
    shares = voted * np.array(weights, float)[:, None]
    shares /= np.where(voted.any(axis=0), shares.sum(axis=0), 1)
    ranks = np.zeros(scores.shape)
    for model in np.flatnonzero(voted.any(axis=1)):
        own = scores[model, voted[model]]
        ranks[model, voted[model]] = percentiles(own, own)
    mean_ranks = (shares * ranks).sum(axis=0).round(12)  # so that equal sums tie
    means = np.sort((shares * np.nan_to_num(scores)).sum(axis=0))
    return means[np.searchsorted(np.sort(mean_ranks), mean_ranks)].astype(np.float32)


# --- Weights


def checked_weights(weights: Sequence[float] | str, models: int) -> tuple[float, ...]:
    """Numbers, or text such as `2,1`."""
    try:
        numbers = tuple(map(float, weights.strip("[]()").split(",") if isinstance(weights, str) else weights))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(0 < number < inf for number in numbers):
        raise UserError(f"weights takes '{OUT_OF_FOLD}', or numbers above 0 such as 2,1, not {weights!r}.")
    if len(numbers) != models:
        raise UserError(f"There is one weight for each model: {plural(models, 'weight')}, not {len(numbers)}.")
    return tuple(number / max(numbers) for number in numbers)


def out_of_fold_weights(runs: Sequence[Path], *, by_rank: bool) -> tuple[float, ...]:
    """Those with the best macro AUC on the recordings that every run held out. They are equal unless others gain."""
    scores, truth = _shared_recordings([_read_out_of_fold(run) for run in runs])
    if by_rank:
        scores = np.apply_along_axis(lambda values: percentiles(values, values).astype(np.float32), 2, scores)

    @cache
    def auc(weights: tuple[float, ...]) -> float:
        blended = np.tensordot(np.array(weights, np.float32), scores, 1)
        pairs = zip(blended, truth, strict=True)
        return float(np.mean([percentiles(values[present], values[~present]).mean() for values, present in pairs]))

    equal = (1.0,) * len(runs)
    best = equal
    while True:
        others = [(*best[:at], weight, *best[at + 1 :]) for weight in CANDIDATE_WEIGHTS for at in range(len(runs))]
        if auc(better := max(others, key=auc)) < auc(best) + MIN_AUC_GAIN:
            break
        best = better
    log.info(
        f"Macro AUC on {plural(truth.shape[1], 'out-of-fold recording')}: {auc(equal):.4f} with equal weights, "
        f"{auc(best):.4f} with those fitted on them"
    )
    return best


def _read_out_of_fold(run: Path) -> Scores:
    if not (run / run_folder.OUT_OF_FOLD).is_file():
        raise UserError(
            f"{run} has no out-of-fold scores: only a run that was trained with folds has. "
            "Give the weights as numbers, or let `fieldmark tune` fit them on labelled soundscapes."
        )
    return run_folder.read_scores(run / run_folder.OUT_OF_FOLD)


def _shared_recordings(runs: Sequence[Scores]) -> tuple[np.ndarray, np.ndarray]:
    """Scores (runs, species, recordings) and truth (species, recordings), for the species with an AUC in every run."""
    keys = reduce(np.intersect1d, [run.files for run in runs])
    codes = np.array([key.partition("/")[0] for key in keys.tolist()], str)  # as `Recording.key` writes it
    unknown = {each for run in runs for each in lacking(runs[0].species, run.species)}
    species = [each for each in runs[0].species if each not in unknown and 0 < (codes == each.code).sum() < len(keys)]
    if not species:
        raise UserError(
            "These runs held out no recordings of two species in common, so their out-of-fold scores cannot be "
            "compared. Train them on the same recordings and folds, or use `fieldmark tune` on labelled soundscapes."
        )
    rows = [np.intersect1d(keys, run.files, return_indices=True)[2] for run in runs]
    scores = np.stack([run.for_species(species).values[at].T for run, at in zip(runs, rows, strict=True)])
    return scores, codes == np.array([[each.code] for each in species])
