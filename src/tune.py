"""The `tune` job: fit post-processing and blend weights on labelled soundscapes, cross-validated by file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.ndimage import uniform_filter1d

from .common import metrics
from .common.logging import log, progress
from .common.storage import check_writable
from .common.window_scores import Scores
from .corpus.folds import soundscapes_of
from .errors import UserError, plural
from .evaluate import LabelledScores, compute_metrics, predict_labelled
from .formats import birdclef
from .infer import Ensemble
from .media.cache import identity
from .models import run_folder
from .models.out_of_fold import HeldOut, read_soundscapes
from .models.registry import results_folder
from .models.run_folder import Tuning, find_tuning, store_tuning
from .postprocess import Answers, whole_file_top_n
from .schema import Device, PostProcess

# --- Fitting thresholds and top-n to probabilities and truth (rows, species)


THRESHOLDS = np.round([0.005, 0.01, 0.015, 0.02, 0.03, 0.04, *np.arange(0.05, 0.98, 0.025)], 3)
TOP_NS = np.array([3, 2, 4, 1, 6, 10])  # in a tie, the earlier value wins
STEPS_AVERAGED = 5  # a narrow peak among thresholds is luck, and does not carry over to other files
MIN_POSITIVES = 20
MIN_PRECISION = 0.5  # below it, predicting a species spoils more rows than it fixes


def f1_table(probabilities: np.ndarray, truth: np.ndarray, fixed_top_n: np.ndarray) -> np.ndarray:
    """Return each row's F1, as (rows, THRESHOLDS, TOP_NS). A row's `fixed_top_n` overrides TOP_NS unless it is 0."""
    best = np.argsort(-probabilities, axis=1, kind="stable")[:, : TOP_NS.max()]
    values = np.take_along_axis(probabilities, best, 1)
    right = np.take_along_axis(truth, best, 1)
    over = (values[:, None] >= THRESHOLDS.astype(np.float32)[:, None]).sum(axis=2)
    limits = np.where(fixed_top_n[:, None] > 0, fixed_top_n[:, None], TOP_NS)
    named = np.minimum(over[:, :, None], limits[:, None])
    hits = np.pad(right.cumsum(axis=1), ((0, 0), (1, 0)))[np.arange(len(truth))[:, None, None], named]
    sizes = named + truth.sum(axis=1)[:, None, None]
    return np.where(sizes > 0, 2 * hits / np.maximum(sizes, 1), 1.0)


def best_threshold(table: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, int, float]:
    """Return the best threshold and top-n for the rows of an `f1_table`, and the mean F1 around that threshold."""
    means = _smoothed(np.average(table, axis=0, weights=weights))
    column = int(means.max(axis=0).argmax())
    return _middle_of_best(means[:, column]), int(TOP_NS[column]), float(means[:, column].max())


def species_thresholds(
    probabilities: np.ndarray, truth: np.ndarray, common: float, weights: np.ndarray | None = None
) -> dict[int, float]:
    """Return a threshold, by column, for each species with enough positives: halfway from `common` to its F1 peak."""
    thresholds = {}
    weights = np.ones(len(truth)) if weights is None else weights
    for column in np.flatnonzero(truth.sum(axis=0) >= MIN_POSITIVES).tolist():
        chosen = probabilities[:, column, None] >= THRESHOLDS
        positives = weights * truth[:, column]
        hits = positives @ chosen
        named = weights @ chosen
        # A species that the model hardly detects has its best F1 when it is predicted everywhere.
        f1 = 2 * hits / (named + positives.sum()) * (hits >= MIN_PRECISION * named)
        if f1.any():
            best = _middle_of_best(_smoothed(f1))
            thresholds[column] = round((best + common) / 2, 3)
    return thresholds


def _smoothed(f1: np.ndarray) -> np.ndarray:
    """Average over neighbouring thresholds (the first axis), and round so that a plateau stays level."""
    return uniform_filter1d(f1, STEPS_AVERAGED, axis=0, mode="nearest").round(9)


def _middle_of_best(f1: np.ndarray) -> float:
    """Return the middle one of the best-scoring thresholds, which is furthest from both kinds of error."""
    best = np.flatnonzero(f1 == f1.max())
    return float(THRESHOLDS[best[len(best) // 2]])


# --- The search, cross-validated by file


FOLDS = 5
SMOOTHINGS = (0.0, 0.1, 0.2, 0.35, 0.5)
FILE_CONTEXTS = (0.0, 0.15, 0.3, 0.45, 0.6)
WEIGHTS = (1 / 16, 1 / 4, 1 / 2, 1.0, 2.0, 4.0, 16.0)
MIN_GAIN = 0.001  # a setting is changed only for a larger gain
MAX_NOCALL_WEIGHT = 1000
RESAMPLES = 100
MIN_SHARE_GAINING = 0.9
REPORTED = ("row_f1", "cmap", "macro_auc", "false_alarm_share")


@dataclass(frozen=True)
class Mix:
    """The settings that change the probabilities, unlike the threshold and top-n, which only select from them."""

    weights: tuple[float, ...]
    smoothing: float
    file_context: float

    def alternatives(self, *, with_file_context: bool) -> Iterator["Mix"]:
        """Yield the mixes that differ from this one in at most one setting."""
        yield from (replace(self, smoothing=value) for value in SMOOTHINGS)
        yield from (replace(self, file_context=value) for value in FILE_CONTEXTS if with_file_context)
        for model in range(len(self.weights) if len(self.weights) > 1 else 0):
            for weight in WEIGHTS:
                yield replace(self, weights=(*self.weights[:model], weight, *self.weights[model + 1 :]))


class Search:
    """A greedy search for the best settings on any of several row sets. Each mix is evaluated once, on all sets."""

    def __init__(
        self,
        scored: LabelledScores,
        networks: np.ndarray,
        row_sets: Sequence[np.ndarray],
        nocall_weight: float,
        *,
        by_ranking: bool,
    ) -> None:
        self.networks = networks
        self.scored = scored
        self.row_sets = row_sets
        self.by_ranking = by_ranking
        limits = [whole_file_top_n(file_scores.duration_s) for file, file_scores in scored.files for _ in file.rows]
        self.fixed_top_n = np.where(scored.is_window, 0, limits)
        self.row_weights = np.where(scored.truth.any(axis=1), 1, nocall_weight)
        self.results: dict[Mix, list[float]] = {}

    def fit(self, row_set: int, start: Mix) -> Ensemble:
        """Fit the mix, thresholds and top-n on one row set, beginning at `start`, and return the tuned ensemble."""
        mix = start
        rows = self.row_sets[row_set]
        truth = self.scored.truth
        while True:
            # A file's best score grows with its length, so a threshold fitted under it would not suit longer files.
            candidates = mix.alternatives(with_file_context=self.by_ranking)
            best = max(candidates, key=lambda candidate: self._evaluate(candidate)[row_set])
            if not self._evaluate(best)[row_set] > self._evaluate(mix)[row_set] + MIN_GAIN:
                break
            mix = best
        ensemble = self._ensemble_with(mix)
        probabilities = self.scored.answers(ensemble).probabilities
        table = f1_table(probabilities, truth, self.fixed_top_n)
        threshold, top_n, _ = best_threshold(table[rows], self.row_weights[rows])
        windows = rows & self.scored.is_window
        by_column = species_thresholds(probabilities[windows], truth[windows], threshold, self.row_weights[windows])
        return replace(
            ensemble,
            postprocess=replace(ensemble.postprocess, threshold=threshold, top_n=top_n),
            thresholds=np.array([by_column.get(column, threshold) for column in range(truth.shape[1])]),
        )

    def _ensemble_with(self, mix: Mix) -> Ensemble:
        settings = PostProcess(neighbour_sum=False, smoothing=mix.smoothing, file_context=mix.file_context)
        return replace(self.scored.ensemble, weights=mix.weights, postprocess=settings)

    def _evaluate(self, mix: Mix) -> list[float]:
        """Return a mix's metric on each row set: macro AUC if `by_ranking`, or else the best weighted F1."""
        if mix not in self.results:
            probabilities = self.scored.answers(self._ensemble_with(mix)).probabilities
            truth = self.scored.truth
            if self.by_ranking:
                self.results[mix] = [_mean_auc(self.networks, truth, probabilities, rows) for rows in self.row_sets]
            else:
                table = f1_table(probabilities, truth, self.fixed_top_n)
                self.results[mix] = [best_threshold(table[rows], self.row_weights[rows])[2] for rows in self.row_sets]
        return self.results[mix]


def tune_models(
    models: Sequence[Path | str],
    data: Path | str,
    *,
    labels: Path | None = None,
    label_column: str | None = None,
    species_list: Path | None = None,
    nocall_weight: float = 3.0,
    device: Device = "auto",
) -> dict[str, float]:
    """Fit post-processing and blend weights, and store them in the first run if their gain holds up across files.

    Args:
        models: Runs, exports or pretrained models, which are tuned as one blend.
        data: A folder of labelled soundscapes, or a competition's.
        labels: The table or folder of labels, if `data` does not hold them.
        label_column: The column of Raven tables that names the species.
        species_list: A file of the species to keep.
        nocall_weight: How many times a bird-free row counts. A season has far more of them than labelled files do.
        device: Where the models run.

    Returns:
        The metrics of the fitted settings, cross-validated by file, whether or not those were stored.

    Example:
        import fieldmark

        print(fieldmark.tune_models(["output/demo"], "output/demo_data", nocall_weight=1)["row_f1"])
    """
    if not 0 < nocall_weight <= MAX_NOCALL_WEIGHT:
        raise UserError(f"--nocall-weight must be above 0 and at most {MAX_NOCALL_WEIGHT:,}, not {nocall_weight}.")
    data = Path(data)
    folder = next(filter(None, map(results_folder, models)), None)
    if folder:
        check_writable(folder / run_folder.TUNED)
    scored = predict_labelled(
        models, data, labels=labels, label_column=label_column, species_list=species_list, changes=None, device=device
    )
    by_ranking = birdclef.is_competition(data)
    scored, networks = _out_of_fold(scored)
    # A run's own folds may keep sites apart, so they serve here too.
    folds = networks if networks.any() else np.unique(scored.file_of_row, return_inverse=True)[1] % FOLDS
    fitted, untuned, held_out = cross_validate(scored, networks, folds, nocall_weight, by_ranking=by_ranking)
    before = compute_metrics(scored, untuned, folds)
    validated = compute_metrics(scored, held_out, folds)

    log.info(f"{plural(len(scored.truth), 'row')} of {plural(len(scored.files), 'file')}")
    log.info(f"  {'':<20}{'untuned':>10}{'cross-validated by file':>26}")
    for name in REPORTED:
        log.info(f"  {name:<20}{before[name]:>10.3f}{validated[name]:>26.3f}")
    log.info(f"cmap and macro_auc are means over {plural(len(set(folds.tolist())), 'fold')} of whole files")
    settings = fitted.postprocess
    predictors = fitted.scorer.predictors
    thresholds = zip(fitted.species, fitted.thresholds.tolist(), strict=True)
    by_code = {species.code: threshold for species, threshold in thresholds if threshold != settings.threshold}
    flags = (
        f"--threshold {settings.threshold:g} --top-n {settings.top_n} --smoothing {settings.smoothing:g} "
        f"--file-context {settings.file_context:g} --no-neighbour-sum"
    )
    if len(predictors) > 1:
        flags += " --weights " + ",".join(f"{weight:g}" for weight in fitted.weights)
    log.info(f"Fitted on all files: {flags}")
    if nocall_weight != 1:
        log.info(f"Bird-free rows counted {nocall_weight:g} times. --nocall-weight 1 fits the plain row F1 of Cornell.")
    log.info(f"Species with a threshold of their own, which needs {MIN_POSITIVES} positive rows: {len(by_code):,}")
    if not gain_holds_up(scored, folds, untuned, held_out, nocall_weight, by_ranking=by_ranking):
        earlier = find_tuning([model.path for model in predictors], [model.fingerprint for model in predictors])
        log.warning(
            f"tuning brings no gain that holds up across these files, so nothing is stored and "
            f"{'the earlier tuning stays' if earlier else 'the defaults stay'} in use. "
            "Label more files, or try the flags above."
        )
        return validated
    if folder is None:
        log.warning("nothing is stored, as none of the models is a run. Pass the flags above to other commands.")
        return validated
    weights = {model.fingerprint: weight for model, weight in zip(predictors, fitted.weights, strict=True)}
    report = {name: value for name, value in validated.items() if not np.isnan(value)}
    fitted_on: dict[str, float | str] = {"nocall_weight": nocall_weight, "labels": scored.labels_id}
    with_thresholds = tuple(species for species in fitted.species if species.code in by_code)
    store_tuning(folder, Tuning(settings, weights, by_code, {**report, **fitted_on}, with_thresholds))
    log.info(f"Stored in {folder / run_folder.TUNED}, which applies whenever exactly these models are used")
    if validated["row_f1"] < before["row_f1"]:
        gain = ", for fewer false alarms" if validated["false_alarm_share"] < before["false_alarm_share"] else ""
        log.warning(f"tuning lowered F1 on held-out files{gain}. Delete that file to undo it.")
    return validated


def _out_of_fold(scored: LabelledScores) -> tuple[LabelledScores, np.ndarray]:
    """Replace a run's scores on files that it trained on with its out-of-fold ones, and leave out files without any.

    Also return a number for each row, which is the same where the same networks scored it.
    """
    paths = [predictor.path for predictor in scored.ensemble.scorer.predictors]
    runs = (read_soundscapes(path) for path in paths)
    held_out = [{file.identities[0]: file for file in run.on_rows().files()} if run else {} for run in runs]
    leaked = {name for path, own in zip(paths, held_out, strict=True) for name in soundscapes_of(path) - own.keys()}
    names = [identity(soundscape.path) if soundscape.path else "" for soundscape, _ in scored.files]
    kept = [index for index, name in enumerate(names) if name not in leaked]
    if len(kept) < 2 or not any(names[index] in own for index in kept for own in held_out):
        scored.warn_of_leaks()
        return scored, np.zeros(len(scored.truth), int)
    files = []
    folds = []
    for index in kept:
        soundscape, file_scores = scored.files[index]
        stored = [own.get(names[index]) for own in held_out]
        scores = list(map(_with_stored_scores, file_scores.scores, stored))
        files.append((soundscape, replace(file_scores, scores=scores)))
        folds += [[file.folds[0] if file else -1 for file in stored]] * len(soundscape.rows)
    left_out = f", and leaving out {len(names) - len(kept):,} that no fold held out" if len(kept) < len(names) else ""
    log.info(f"Using out-of-fold scores for the files that were trained on{left_out}")
    rows = np.isin(np.unique(scored.file_of_row, return_inverse=True)[1], kept)
    arrays = {name: getattr(scored, name)[rows] for name in ("truth", "file_of_row", "is_window")}
    return replace(scored, files=files, **arrays), np.unique(folds, axis=0, return_inverse=True)[1].ravel()


def _with_stored_scores(scores: Scores, stored: HeldOut | None) -> Scores:
    """Replace a file's scores with the `stored` ones, for the species that both have."""
    if stored is None:
        return scores
    values = stored.scores.for_species(scores.species).on_windows(scores.start_s, scores.end_s).values
    return replace(scores, values=np.where(np.isnan(values + scores.values), scores.values, values))


def _mean_auc(folds: np.ndarray, truth: np.ndarray, probabilities: np.ndarray, rows: np.ndarray) -> float:
    return float(metrics.mean_over_folds(metrics.macro_auc, folds[rows], truth[rows], probabilities[rows]))


def cross_validate(
    scored: LabelledScores, networks: np.ndarray, fold_of_row: np.ndarray, nocall_weight: float, *, by_ranking: bool
) -> tuple[Ensemble, Answers, Answers]:
    """Tune with cross-validation. Return the ensemble fitted on all rows, and untuned and held-out answers.

    `networks` numbers the groups of rows that the same networks scored.
    """
    if len(scored.files) < 2:
        raise UserError("Tuning is cross-validated by file, so it needs at least two labelled files.")
    if not scored.truth.any():
        raise UserError("No row is labelled with one of the model's species, so there is nothing to tune on.")
    folds = int(fold_of_row.max()) + 1
    # No row is in the last fold, so that fit sees them all.
    search = Search(
        scored, networks, [fold_of_row != fold for fold in range(folds + 1)], nocall_weight, by_ranking=by_ranking
    )
    predictors = scored.ensemble.scorer.predictors
    default = predictors[0].postprocess
    equal = (1.0,) * len(predictors)
    start = Mix(equal, default.smoothing, default.file_context)
    *fits, fitted = (search.fit(fold, start) for fold in progress(range(folds + 1), what="Fitting", unit="fold"))

    thresholds = np.full(scored.truth.shape[1], default.threshold)
    untuned = scored.answers(replace(scored.ensemble, weights=equal, postprocess=default, thresholds=thresholds))
    held_out = Answers(untuned.row_ids, untuned.probabilities.copy(), untuned.chosen.copy())
    for fold, ensemble in enumerate(fits):
        answers = scored.answers(ensemble)
        rows = fold_of_row == fold
        held_out.probabilities[rows] = answers.probabilities[rows]
        held_out.chosen[rows] = answers.chosen[rows]
    return fitted, untuned, held_out


def gain_holds_up(
    scored: LabelledScores,
    folds: np.ndarray,
    untuned: Answers,
    tuned: Answers,
    nocall_weight: float,
    *,
    by_ranking: bool,
) -> bool:
    """Check whether `tuned` is better in 90% of bootstrap samples of the files, so that no single file decides.

    Better means a higher F1, weighted as in the fit. With `by_ranking`, it means a higher macro AUC, or a higher F1
    with no loss of AUC.
    """
    truth = scored.truth
    files = [np.flatnonzero(scored.file_of_row == file) for file in np.unique(scored.file_of_row)]
    draws = np.random.default_rng(0).integers(len(files), size=(RESAMPLES, len(files)))
    samples = [np.concatenate([files[index] for index in draw]) for draw in draws]
    weights = np.where(truth.any(axis=1), 1, nocall_weight)
    gains = weights * (metrics.f1_of_rows(truth, tuned.chosen) - metrics.f1_of_rows(truth, untuned.chosen))
    f1_holds = _mostly_gains([gains[rows].sum() for rows in samples])
    if not by_ranking:
        return f1_holds

    def auc_gain(rows: np.ndarray) -> float:
        return _mean_auc(folds, truth, tuned.probabilities, rows) - _mean_auc(folds, truth, untuned.probabilities, rows)

    if auc_gain(np.arange(len(truth))) < 0:
        return False
    return f1_holds or _mostly_gains([auc_gain(rows) for rows in progress(samples, what="Checking", unit="sample")])


def _mostly_gains(gains: Sequence[float]) -> bool:
    """Check whether at least `MIN_SHARE_GAINING` of the gains are positive."""
    return bool(np.mean(np.greater(gains, 1e-9)) >= MIN_SHARE_GAINING)
