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
from ..models.base import MIN_SCORE, Correction, compressed, directions, kernel, to_logits
from .examples import Classes, Examples

MAX_LANDMARKS = 2048  # the cost of applying a model grows with this
ABSENT_LOGIT = float(to_logits(np.array(MIN_SCORE)))
PRESENT_LOGIT = ABSENT_LOGIT + 14
USUAL_PENALTY = 1.0
ANCHOR_WEIGHT = 0.5  # the total weight of a group of similar anchors; a labelled window has weight 1
JITTER = 1e-3  # keeps duplicate landmarks from making the kernel matrix singular
CENTRING = 0.8  # share of the mean to subtract; at 1, windows of a dominant sound would not resemble each other
BLOCK_ROWS = 4096

PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
N_FOLDS = 5
MIN_RECORDINGS = 3  # a species must be in this many recordings for its gain to be measured
PART_S = 60  # if there are fewer recordings than folds, they are split into parts this long
MAX_BIAS = 2.0
COLUMNS = (
    "species_code", "scientific_name", "common_name", "new", "windows_present", "windows_absent", "recordings",
    "ap_before", "ap_after", "gain", "note",
)  # fmt: skip
TOO_FEW = "too few examples"


def centre_of(embeddings: np.ndarray) -> np.ndarray:
    """Return the vector to subtract from compressed embeddings before comparing them: most of their mean."""
    return CENTRING * compressed(embeddings).mean(axis=0)


class Regression:
    """A kernel ridge regression on Nystroem features of the examples, which can be fitted on any subset of rows."""

    def __init__(self, examples: Examples, max_landmarks: int = MAX_LANDMARKS) -> None:
        self.logits = to_logits(examples.probabilities)
        self.centre = centre_of(examples.embeddings)
        self.landmarks = directions(examples.embeddings[_landmark_rows(examples, max_landmarks)], self.centre)
        landmark_kernel = kernel(self.landmarks, self.landmarks) + JITTER * np.eye(len(self.landmarks))
        self._root = cholesky(landmark_kernel, lower=True).astype(np.float32)
        self.features = np.empty((len(examples), len(self.landmarks)), np.float32)
        for row in range(0, len(examples), BLOCK_ROWS):
            self.features[row : row + BLOCK_ROWS] = self._features_of(examples.embeddings[row : row + BLOCK_ROWS])
        # Where there is no label, the base model is assumed to be right.
        targets = np.where(examples.labels == 1, PRESENT_LOGIT, ABSENT_LOGIT)
        self._errors = np.where(np.isnan(examples.labels), 0, targets - self.logits).astype(np.float32)
        # Complete rows and anchors count for every species. A verdict counts for its own species alone.
        self._shared_weights = examples.complete.astype(np.float32)
        anchors = ~examples.labelled
        self._shared_weights[anchors] = _anchor_weights(directions(examples.embeddings[anchors], self.centre))
        self._verdicts = ~np.isnan(examples.labels) & ~examples.complete[:, None]
        self._all_equations = self._normal_equations(np.ones(len(examples), bool))

    def _features_of(self, embeddings: np.ndarray) -> np.ndarray:
        similarity = kernel(directions(embeddings, self.centre), self.landmarks)
        return solve_triangular(self._root, similarity.T, lower=True, check_finite=False).T

    def fit(self, penalty: float, held_out: np.ndarray | None = None) -> np.ndarray:
        """Fit on all rows except the mask `held_out`, and return the weights (landmarks, species) for `features`."""
        return self.fit_each([penalty], held_out)[0]

    def fit_each(self, penalties: Sequence[float], held_out: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the weights that `fit` would give for each penalty."""
        gram, moments = self._all_equations
        verdicts = self._verdicts
        if held_out is not None:
            held_gram, held_moments = self._normal_equations(held_out)
            gram = gram - held_gram
            moments = moments - held_moments
            verdicts = verdicts & ~held_out[:, None]
        return [self._solve(gram, moments, verdicts, penalty) for penalty in penalties]

    def correction(self, weights: np.ndarray, columns: np.ndarray, bias: np.ndarray) -> Correction:
        """Convert weights on the features into a Correction, whose weights apply to the kernel itself."""
        on_kernel = solve_triangular(self._root, weights, lower=True, trans="T")
        return Correction(columns, self.centre, self.landmarks, on_kernel.astype(np.float32), bias.astype(np.float32))

    def _normal_equations(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted X'X and X'y of the complete rows and anchors in the mask `rows`."""
        gram = np.zeros((len(self.landmarks),) * 2)
        moments = np.zeros((len(self.landmarks), self._errors.shape[1]))
        chosen = np.flatnonzero(rows & (self._shared_weights > 0))
        for start in range(0, len(chosen), BLOCK_ROWS):
            block = chosen[start : start + BLOCK_ROWS]
            roots = np.sqrt(self._shared_weights[block, None], dtype=np.float32)
            weighted = roots * self.features[block]
            gram += weighted.T @ weighted
            moments += weighted.T @ (roots * self._errors[block])
        return gram, moments

    def _solve(self, gram: np.ndarray, moments: np.ndarray, verdicts: np.ndarray, penalty: float) -> np.ndarray:
        """Solve for the rows that all species share, then apply a low-rank update for each species' verdicts."""
        factor = cho_factor(gram + penalty * np.eye(len(gram)), overwrite_a=True, check_finite=False)
        weights = cho_solve(factor, moments, check_finite=False)
        judged = np.flatnonzero(verdicts.any(axis=1))
        solved = cho_solve(factor, self.features[judged].T, check_finite=False)
        for column in np.flatnonzero(verdicts.any(axis=0)):
            rows = verdicts[judged, column]
            features = self.features[judged[rows]]
            errors = self._errors[judged[rows], column] - features @ weights[:, column]
            if len(features) <= len(gram):
                update = solved[:, rows] @ np.linalg.solve(features @ solved[:, rows] + np.eye(len(features)), errors)
            else:  # the same update, solved with the smaller matrix
                update = np.linalg.solve(solved[:, rows] @ features + np.eye(len(gram)), solved[:, rows] @ errors)
            weights[:, column] += update
        return weights.astype(np.float32)


def _anchor_weights(anchors: np.ndarray) -> np.ndarray:
    """Weight each anchor inversely to the number of similar ones, so a few verdicts outweigh even a common sound."""
    n_alike = [(kernel(part, anchors) ** 2).sum(axis=1) for part in np.array_split(anchors, 1 + len(anchors) // 1024)]
    return ANCHOR_WEIGHT / np.maximum(np.concatenate(n_alike), 1)


def _landmark_rows(examples: Examples, count: int) -> np.ndarray:
    """Sample the rows to use as landmarks, favouring rare species, then other labelled windows, then anchors."""
    present = examples.labels == 1
    rarity = (present / np.maximum(present.sum(axis=0), 1)).max(axis=1)
    odds = rarity + np.where(examples.labelled, 1, 0.01) / len(examples)
    keys = np.random.default_rng(0).exponential(size=len(examples)) / odds
    return np.sort(np.argsort(keys)[:count])


@dataclass(frozen=True)
class SpeciesGain:
    """One species' held-out average precision `before` and `after` adapting. Both are None with too few examples."""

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
    """The cross-validation results. With several sites, `new_site` is the mean AP (before, after) on held-out sites."""

    species: list[SpeciesGain]
    penalty: float
    held_out: str  # the unit that was held out, as text for the report
    new_site: tuple[float, float] | None

    @property
    def before(self) -> float | None:
        """The mean AP before adapting, over measured species. New classes are excluded, as they inflate the gain."""
        return _mean_of_known([gain.before for gain in self.species if not gain.new])

    @property
    def after(self) -> float | None:
        return _mean_of_known([gain.after for gain in self.species if not gain.new])

    def metrics(self) -> dict[str, float]:
        """Return the mean average precisions by name, without those that could not be measured."""
        site_before, site_after = self.new_site or (None, None)
        values = {
            "cmap": self.after,
            "cmap_before": self.before,
            "new_classes": _mean_of_known([gain.after for gain in self.species if gain.new]),
            "new_site": site_after,
            "new_site_before": site_before,
        }
        return {name: round(value, 4) for name, value in values.items() if value is not None}

    def lines(self) -> Iterator[str]:
        """Yield the lines of the report: a table of each species' gain, and the means."""
        measured = [row for row in self.species if row.after is not None]
        if measured:
            width = max(len(row.name) for row in measured)
            yield f"Average precision on held-out {self.held_out} (penalty {self.penalty:g}):"
            yield f"  {'':<{width}}  recordings  before   after    gain"
        for row in sorted(measured, key=lambda row: row.name):
            assert row.before is not None and row.after is not None
            before = "new" if row.new else f"{row.before:.3f}"
            gain = "" if row.new else f"{row.after - row.before:+.3f}"
            yield f"  {row.name:<{width}}  {row.recordings:>10,}  {before:>6}  {row.after:>6.3f}  {gain:>6}".rstrip()
        if self.before is not None and self.after is not None:
            yield f"Mean of the species that the model knew: {_format_change(self.before, self.after)}"
        if self.new_site:
            yield f"On a site left out: {_format_change(*self.new_site)}"
        if few := [row.name for row in self.species if row.after is None]:
            yield (
                f"Adapted, but with {TOO_FEW} to measure the gain (it needs {MIN_RECORDINGS} recordings with the "
                f"species, and a window without it): {some(few, 40)}"
            )

    def write(self, path: Path) -> None:
        write_table(path, COLUMNS, map(_table_row, self.species))


def fit_and_measure(examples: Examples, classes: Classes) -> tuple[Correction, Gains]:
    """Choose the penalty by cross-validation, fit on all examples, and return the correction with its gains."""
    regression = Regression(examples)
    groups, held_out = _validation_groups(examples)
    trials = _held_out_logits(regression, _assign_folds(groups, examples), PENALTIES)
    recordings = np.array([len(set(groups[labels == 1])) for labels in examples.labels.T])
    measured = np.flatnonzero((recordings >= MIN_RECORDINGS) & (examples.labels == 0).any(axis=0))
    precisions = {penalty: _ap_scores(examples.labels, logits, measured) for penalty, logits in trials.items()}
    nearest_usual_first = sorted(PENALTIES, key=lambda penalty: abs(np.log(penalty / USUAL_PENALTY)))
    penalty = max(nearest_usual_first, key=lambda penalty: sum(precisions[penalty].values()))
    before = _ap_scores(examples.labels, examples.probabilities, measured)
    species = [
        SpeciesGain(
            species=bird,
            new=classes.in_model[column] is None,
            present=int((examples.labels[:, column] == 1).sum()),
            absent=int((examples.labels[:, column] == 0).sum()),
            recordings=int(recordings[column]),
            before=before.get(column),
            after=precisions[penalty].get(column),
        )
        for column, bird in enumerate(classes.species)
    ]
    known = [int(column) for column in measured if classes.in_model[column] is not None]
    gains = Gains(species, penalty, held_out, _validate_by_site(examples, regression, penalty, known))
    bias = np.where(recordings > 0, _bias(trials[penalty][examples.complete], examples.labels[examples.complete]), 0)
    return regression.correction(regression.fit(penalty), classes.in_adapted, bias), gains


def _validation_groups(examples: Examples) -> tuple[np.ndarray, str]:
    """Return a group number for each row, and a description of the groups. A group's rows are held out together."""
    _, groups = np.unique(examples.recordings, return_inverse=True)
    if len(set(groups[examples.labelled])) >= N_FOLDS:
        return groups, "recordings"
    _, parts = np.unique(np.column_stack([groups, examples.start_s // PART_S]), axis=0, return_inverse=True)
    return parts.ravel(), "minutes of the same few recordings, which overestimates it"


def _assign_folds(groups: np.ndarray, examples: Examples) -> np.ndarray:
    """Return each row's fold. Groups are dealt out in order of their rarest species, to spread each over the folds."""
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


def _ap_scores(labels: np.ndarray, scores: np.ndarray, columns: Sequence[int] | np.ndarray) -> dict[int, float]:
    """Return the average precision of each of `columns` that has both positive and negative labels."""
    precisions = {}
    for column in map(int, columns):
        known = ~np.isnan(labels[:, column])
        if len(np.unique(labels[known, column])) == 2:
            precisions[column] = float(average_precision_score(labels[known, column], scores[known, column]))
    return precisions


def _validate_by_site(
    examples: Examples, regression: Regression, penalty: float, columns: Sequence[int]
) -> tuple[float, float] | None:
    """Return the mean AP (before, after) on held-out sites, or None if it cannot be measured.

    With many sites, several are held out at a time. The mean is over each site's species, then over the sites.
    """
    sites = sorted(set(examples.sites[examples.labelled]) - {""})
    if len(sites) < 2:
        return None
    fold_of = {site: index % (2 * N_FOLDS) for index, site in enumerate(sites)}
    folds = np.array([fold_of.get(site, -1) for site in examples.sites])
    logits = _held_out_logits(regression, folds, [penalty])[penalty]
    pairs = []
    for site in sites:
        rows = examples.sites == site
        if before := _ap_scores(examples.labels[rows], examples.probabilities[rows], columns):
            after = _ap_scores(examples.labels[rows], logits[rows], columns)
            pairs.append((np.mean([*before.values()]), np.mean([*after.values()])))
    if not pairs:
        return None
    mean_before, mean_after = np.mean(pairs, axis=0)
    return float(mean_before), float(mean_after)


def _bias(logits: np.ndarray, labels: np.ndarray) -> float:
    """Find the one logit shift that minimises the log loss. Pass only complete rows: verdicts are a biased sample."""
    known = ~np.isnan(labels)
    if not known.any():
        return 0.0
    signs = np.where(labels[known] == 1, 1, -1)
    known_logits = logits[known]

    def log_loss(bias: float) -> float:
        return float(np.logaddexp(0, -signs * (known_logits + bias)).mean())

    return float(minimize_scalar(log_loss, bounds=(-MAX_BIAS, MAX_BIAS), method="bounded").x)


def _mean_of_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _format_change(before: float, after: float) -> str:
    return f"{before:.3f} to {after:.3f} ({after - before:+.3f})"


def _table_row(gain: SpeciesGain) -> tuple[object, ...]:
    species = gain.species
    names = (species.code, species.scientific_name, species.common_name, "yes" if gain.new else "")
    counts = (gain.present, gain.absent, gain.recordings)
    if gain.before is None or gain.after is None:
        return *names, *counts, "", "", "", TOO_FEW
    if gain.new:
        return *names, *counts, "", round(gain.after, 3), "", ""
    return *names, *counts, round(gain.before, 3), round(gain.after, 3), round(gain.after - gain.before, 3), ""
