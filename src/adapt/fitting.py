"""Fit the head of an adapted model, and cross-validate it to choose its penalty and measure its gain.

The head is a kernel ridge regression on the errors in the base model's logits, so it changes nothing far from every
example. Squared error did as well as a logistic loss in cross-validation, and its closed form makes folds cheap.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize_scalar
from sklearn.metrics import average_precision_score

from ..common.logging import progress
from ..common.species import Species
from ..errors import some
from ..formats.tables import write_table
from ..models.base import MIN_SCORE, Correction, compressed, directions, kernel, logits_of
from .examples import Classes, Examples

MAX_LANDMARKS = 2048  # what applying a model costs grows with this
ABSENT_LOGIT = float(logits_of(np.array(MIN_SCORE)))
PRESENT_LOGIT = ABSENT_LOGIT + 14
USUAL_PENALTY = 1.0
ANCHOR_WEIGHT = 0.5  # of all the anchors that sound alike together, against one labelled window
JITTER = 1e-3  # keeps equal landmarks from making their kernel singular
CENTRING = 0.8  # of the mean; with all of it gone, a sound that fills the archive would not even be like itself
BLOCK_ROWS = 4096

PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
N_FOLDS = 5
MIN_RECORDINGS = 3  # with a species, for its gain to be measured
PART_S = 60  # fewer recordings than folds are split into parts this long
MAX_BIAS = 2.0
COLUMNS = (
    "species_code", "scientific_name", "common_name", "new", "windows_present", "windows_absent", "recordings",
    "ap_before", "ap_after", "gain", "note",
)  # fmt: skip
TOO_FEW = "too few examples"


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


@dataclass(frozen=True)
class SpeciesGain:
    """`before` and `after` are the average precision of held-out windows, or None with too few examples."""

    species: Species
    new: bool
    present: int
    absent: int
    recordings: int
    before: float | None
    after: float | None

    @property
    def name(self) -> str:
        return self.species.common_name or self.species.code


@dataclass(frozen=True)
class Gains:
    """`new_site` is the mean AP before and after on each site when it is left out, if there are several."""

    species: list[SpeciesGain]
    penalty: float
    held_out: str  # what the folds were made of
    new_site: tuple[float, float] | None

    @property
    def before(self) -> float | None:
        """The mean over the measured species that the base knows, as a new class would flatter the gain."""
        return _mean([each.before for each in self.species if not each.new])

    @property
    def after(self) -> float | None:
        return _mean([each.after for each in self.species if not each.new])

    def metrics(self) -> dict[str, float]:
        site_before, site_after = self.new_site or (None, None)
        values = {
            "cmap": self.after,
            "cmap_before": self.before,
            "new_classes": _mean([each.after for each in self.species if each.new]),
            "new_site": site_after,
            "new_site_before": site_before,
        }
        return {name: round(value, 4) for name, value in values.items() if value is not None}

    def lines(self) -> Iterator[str]:
        measured = [each for each in self.species if each.after is not None]
        if measured:
            width = max(len(each.name) for each in measured)
            yield f"Average precision on held-out {self.held_out} (penalty {self.penalty:g}):"
            yield f"  {'':<{width}}  recordings  before   after    gain"
        for each in sorted(measured, key=lambda each: each.name):
            assert each.before is not None and each.after is not None
            before = "new" if each.new else f"{each.before:.3f}"
            gain = "" if each.new else f"{each.after - each.before:+.3f}"
            yield f"  {each.name:<{width}}  {each.recordings:>10,}  {before:>6}  {each.after:>6.3f}  {gain:>6}".rstrip()
        if self.before is not None and self.after is not None:
            yield f"Mean of the species that the model knew: {_change(self.before, self.after)}"
        if self.new_site:
            yield f"On a site left out: {_change(*self.new_site)}"
        if few := [each.name for each in self.species if each.after is None]:
            yield (
                f"Adapted, but with {TOO_FEW} to measure the gain (it takes {MIN_RECORDINGS} recordings with the "
                f"species, and a window without it): {some(few, 40)}"
            )

    def write(self, path: Path) -> None:
        write_table(path, COLUMNS, map(_row, self.species))


def fit_and_measure(examples: Examples, classes: Classes) -> tuple[Correction, Gains]:
    """The correction from all examples, with the penalty that does best on held-out recordings."""
    regression = Regression(examples)
    groups, held_out = _groups(examples)
    trials = _held_out_logits(regression, _folds(groups, examples), PENALTIES)
    recordings = np.array([len(set(groups[labels == 1])) for labels in examples.labels.T])
    measured = np.flatnonzero((recordings >= MIN_RECORDINGS) & (examples.labels == 0).any(axis=0))
    precisions = {penalty: _precisions(examples.labels, logits, measured) for penalty, logits in trials.items()}
    nearest_usual_first = sorted(PENALTIES, key=lambda penalty: abs(np.log(penalty / USUAL_PENALTY)))
    penalty = max(nearest_usual_first, key=lambda penalty: sum(precisions[penalty].values()))
    before = _precisions(examples.labels, examples.probabilities, measured)
    species = [
        SpeciesGain(
            species=each,
            new=classes.in_model[column] is None,
            present=int((examples.labels[:, column] == 1).sum()),
            absent=int((examples.labels[:, column] == 0).sum()),
            recordings=int(recordings[column]),
            before=before.get(column),
            after=precisions[penalty].get(column),
        )
        for column, each in enumerate(classes.species)
    ]
    known = [int(column) for column in measured if classes.in_model[column] is not None]
    gains = Gains(species, penalty, held_out, _on_new_sites(examples, regression, penalty, known))
    bias = np.where(recordings > 0, _bias(trials[penalty][examples.complete], examples.labels[examples.complete]), 0)
    return regression.correction(regression.fit(penalty), classes.in_adapted, bias), gains


def _groups(examples: Examples) -> tuple[np.ndarray, str]:
    """A number for each row; rows with one number are held out together."""
    _, groups = np.unique(examples.recordings, return_inverse=True)
    if len(set(groups[examples.labelled])) >= N_FOLDS:
        return groups, "recordings"
    _, parts = np.unique(np.column_stack([groups, examples.start_s // PART_S]), axis=0, return_inverse=True)
    return parts.ravel(), "minutes of the same few recordings, which flatters"


def _folds(groups: np.ndarray, examples: Examples) -> np.ndarray:
    """Groups are dealt out in the order of their rarest species, so that each species is spread over the folds."""
    present = np.zeros((groups.max() + 1, examples.labels.shape[1]), bool)
    np.logical_or.at(present, groups, examples.labels == 1)
    by_rarity = present[:, np.argsort(present.sum(axis=0), kind="stable")]
    rarest = np.where(present.any(axis=1), by_rarity.argmax(axis=1), present.shape[1])
    unlabelled = ~np.isin(np.arange(len(present)), groups[examples.labelled])
    order = np.lexsort([np.random.default_rng(0).random(len(present)), rarest, unlabelled])
    return (np.argsort(order) % N_FOLDS)[groups]


def _held_out_logits(regression: Regression, folds: np.ndarray, penalties: Sequence[float]) -> dict[float, np.ndarray]:
    logits = {penalty: regression.logits.copy() for penalty in penalties}
    for fold in progress(np.unique(folds), what="Cross-validating", unit="fold"):
        rows = folds == fold
        for penalty, weights in zip(penalties, regression.fit_each(penalties, rows), strict=True):
            logits[penalty][rows] += regression.features[rows] @ weights
    return logits


def _precisions(labels: np.ndarray, scores: np.ndarray, columns: Sequence[int] | np.ndarray) -> dict[int, float]:
    """By column, for those with both kinds of label."""
    precisions = {}
    for column in map(int, columns):
        known = ~np.isnan(labels[:, column])
        if len(np.unique(labels[known, column])) == 2:
            precisions[column] = float(average_precision_score(labels[known, column], scores[known, column]))
    return precisions


def _on_new_sites(
    examples: Examples, regression: Regression, penalty: float, columns: Sequence[int]
) -> tuple[float, float] | None:
    """With many sites, several are left out at a time. The mean is over each site's species, then over the sites."""
    sites = sorted(set(examples.sites[examples.labelled]) - {""})
    if len(sites) < 2:
        return None
    fold_of = {site: at % (2 * N_FOLDS) for at, site in enumerate(sites)}
    folds = np.array([fold_of.get(site, -1) for site in examples.sites])
    logits = _held_out_logits(regression, folds, [penalty])[penalty]
    pairs = []
    for site in sites:
        rows = examples.sites == site
        if before := _precisions(examples.labels[rows], examples.probabilities[rows], columns):
            after = _precisions(examples.labels[rows], logits[rows], columns)
            pairs.append((np.mean([*before.values()]), np.mean([*after.values()])))
    if not pairs:
        return None
    mean_before, mean_after = np.mean(pairs, axis=0)
    return float(mean_before), float(mean_after)


def _bias(logits: np.ndarray, labels: np.ndarray) -> float:
    """The one shift that makes held-out scores best as probabilities. Verdicts are no fair sample, and give none."""
    known = ~np.isnan(labels)
    if not known.any():
        return 0.0
    signs = np.where(labels[known] == 1, 1, -1)
    known_logits = logits[known]

    def log_loss(bias: float) -> float:
        return float(np.logaddexp(0, -signs * (known_logits + bias)).mean())

    return float(minimize_scalar(log_loss, bounds=(-MAX_BIAS, MAX_BIAS), method="bounded").x)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _change(before: float, after: float) -> str:
    return f"{before:.3f} to {after:.3f} ({after - before:+.3f})"


def _row(gain: SpeciesGain) -> tuple[object, ...]:
    species = gain.species
    names = (species.code, species.scientific_name, species.common_name, "yes" if gain.new else "")
    counts = (gain.present, gain.absent, gain.recordings)
    if gain.before is None or gain.after is None:
        return *names, *counts, "", "", "", TOO_FEW
    if gain.new:
        return *names, *counts, "", round(gain.after, 3), "", ""
    return *names, *counts, round(gain.before, 3), round(gain.after, 3), round(gain.after - gain.before, 3), ""
