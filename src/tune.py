"""The `tune` job: fit post-processing and blend weights on labelled soundscapes, cross-validated by file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from . import birdclef, cuts, metrics, run_folder
from .answers import Answers
from .ensemble import Ensemble
from .errors import UserError
from .evaluate import figures
from .hearing import Hearing, hear_labelled
from .journal import log, progress
from .postprocess import whole_file_top_n
from .schema import Device, PostProcess
from .storage import check_writable
from .tuning import Tuning, store_tuning

FOLDS = 5
SMOOTHINGS = (0.0, 0.1, 0.2, 0.35, 0.5)
FILE_CONTEXTS = (0.0, 0.15, 0.3, 0.45, 0.6)
WEIGHTS = (1 / 16, 1 / 4, 1 / 2, 1.0, 2.0, 4.0, 16.0)
LEAST_GAIN = 0.001  # below this a setting stays where it is
MOST_NOCALL_WEIGHT = 1000
REPORTED = ("row_f1", "cmap", "macro_auc", "false_alarm_share")


@dataclass(frozen=True)
class Mix:
    """The settings that change probabilities. The threshold and top-n only cut them."""

    weights: tuple[float, ...]
    smoothing: float
    file_context: float

    def alternatives(self, *, with_file_context: bool) -> Iterator["Mix"]:
        """Those that differ in one setting."""
        yield from (replace(self, smoothing=value) for value in SMOOTHINGS)
        yield from (replace(self, file_context=value) for value in FILE_CONTEXTS if with_file_context)
        for at in range(len(self.weights) if len(self.weights) > 1 else 0):
            for weight in WEIGHTS:
                yield replace(self, weights=(*self.weights[:at], weight, *self.weights[at + 1 :]))


class Search:
    """Fits on any of several sets of rows. A mix is judged on all of them at once, and only once."""

    def __init__(
        self, hearing: Hearing, row_sets: Sequence[np.ndarray], nocall_weight: float, *, by_ranking: bool
    ) -> None:
        self.hearing, self.row_sets, self.by_ranking = hearing, row_sets, by_ranking
        limits = [whole_file_top_n(heard.duration_s) for each, heard in hearing.files for _ in each.rows]
        self.fixed_top_n = np.where(hearing.is_window, 0, limits)
        self.row_weights = np.where(hearing.truth.any(axis=1), 1, nocall_weight)
        self.merits: dict[Mix, list[float]] = {}

    def fit(self, row_set: int, start: Mix) -> Ensemble:
        mix, rows, truth = start, self.row_sets[row_set], self.hearing.truth
        while True:
            # A file's best score grows with its length, so a threshold fitted under it would not suit longer files.
            others = mix.alternatives(with_file_context=self.by_ranking)
            best = max(others, key=lambda each: self._merits(each)[row_set])
            if not self._merits(best)[row_set] > self._merits(mix)[row_set] + LEAST_GAIN:
                break
            mix = best
        ensemble = self._mixed(mix)
        probabilities = self.hearing.answers(ensemble).probabilities
        table = cuts.f1_table(probabilities, truth, self.fixed_top_n)
        threshold, top_n, _ = cuts.best_cut(table[rows], self.row_weights[rows])
        windows = rows & self.hearing.is_window
        own = cuts.species_thresholds(probabilities[windows], truth[windows], threshold, self.row_weights[windows])
        return replace(
            ensemble,
            postprocess=replace(ensemble.postprocess, threshold=threshold, top_n=top_n),
            thresholds=np.array([own.get(column, threshold) for column in range(truth.shape[1])]),
        )

    def _mixed(self, mix: Mix) -> Ensemble:
        settings = PostProcess(neighbour_sum=False, smoothing=mix.smoothing, file_context=mix.file_context)
        return replace(self.hearing.ensemble, weights=mix.weights, postprocess=settings)

    def _merits(self, mix: Mix) -> list[float]:
        if mix not in self.merits:
            probabilities, truth = self.hearing.answers(self._mixed(mix)).probabilities, self.hearing.truth
            if self.by_ranking:
                self.merits[mix] = [metrics.macro_auc(truth[rows], probabilities[rows]) for rows in self.row_sets]
            else:
                table = cuts.f1_table(probabilities, truth, self.fixed_top_n)
                self.merits[mix] = [cuts.best_cut(table[rows], self.row_weights[rows])[2] for rows in self.row_sets]
        return self.merits[mix]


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
    """Store the fitted settings in the first run among `models`. Returns the cross-validated figures.

    In the fit, a bird-free row counts `nocall_weight` times: a season has far more than the files that get labelled.
    """
    if not 0 < nocall_weight <= MOST_NOCALL_WEIGHT:
        raise UserError(f"--nocall-weight lies above 0 and at most at {MOST_NOCALL_WEIGHT:,}, not at {nocall_weight}.")
    data, folders = Path(data), [Path(model).expanduser() for model in models]
    home = next((folder for folder in folders if run_folder.is_ours(folder)), None)
    if home:
        check_writable(home / run_folder.TUNED)
    hearing = hear_labelled(
        models, data, labels=labels, label_column=label_column, species_list=species_list, changes=None, device=device
    )
    fitted, before, validated = cross_validate(hearing, nocall_weight, by_ranking=birdclef.is_competition(data))

    log.info(f"{len(hearing.truth):,} rows of {len(hearing.files):,} files")
    log.info(f"  {'':<20}{'untuned':>10}{'cross-validated by file':>26}")
    for name in REPORTED:
        log.info(f"  {name:<20}{before[name]:>10.3f}{validated[name]:>26.3f}")
    settings, predictors = fitted.postprocess, fitted.listener.predictors
    thresholds = zip(fitted.species, fitted.thresholds.tolist(), strict=True)
    own = {species.code: threshold for species, threshold in thresholds if threshold != settings.threshold}
    flags = (
        f"--threshold {settings.threshold:g} --top-n {settings.top_n} --smoothing {settings.smoothing:g} "
        f"--file-context {settings.file_context:g} --no-neighbour-sum"
    )
    log.info(f"Fitted on all files: {flags}")
    if nocall_weight != 1:
        log.info(f"Bird-free rows counted {nocall_weight:g} times. --nocall-weight 1 fits the plain row F1 of Cornell.")
    log.info(f"{len(own):,} species have a threshold of their own, which takes {cuts.LEAST_POSITIVES} positive rows")
    if len(predictors) > 1:
        shares = np.array(fitted.weights) / sum(fitted.weights)
        named = (f"{each.name} {share:.2f}" for each, share in zip(predictors, shares, strict=True))
        log.info(f"Blend weights: {', '.join(named)}")
    if home is None:
        log.warning("nothing is stored, as no model is a run. Give the flags above to other commands.")
        return validated
    weights = {each.fingerprint: weight for each, weight in zip(predictors, fitted.weights, strict=True)}
    report = {name: value for name, value in validated.items() if not np.isnan(value)}
    store_tuning(
        home, Tuning(settings, weights, own, {**report, "nocall_weight": nocall_weight, "labels": hearing.labels_id})
    )
    log.info(f"Stored in {home / run_folder.TUNED}, and used whenever just these models are")
    if validated["row_f1"] < before["row_f1"]:
        gain = ", for fewer false alarms" if validated["false_alarm_share"] < before["false_alarm_share"] else ""
        log.warning(f"tuning lowered F1 on held-out files{gain}. Delete that file to undo it.")
    return validated


def cross_validate(
    hearing: Hearing, nocall_weight: float, *, by_ranking: bool
) -> tuple[Ensemble, dict[str, float], dict[str, float]]:
    """The ensemble fitted on every row, the figures without tuning, and those of rows that each fit never saw."""
    if len(hearing.files) < 2:
        raise UserError("Tuning is checked on files that it did not see, so it needs two labelled files or more.")
    if not hearing.truth.any():
        raise UserError("No row is labelled with one of the model's species, so there is nothing to tune on.")
    fold_of_row = np.unique(hearing.file_of_row, return_inverse=True)[1] % FOLDS
    folds = int(fold_of_row.max()) + 1
    # No row is in the last fold, so that fit sees them all.
    search = Search(hearing, [fold_of_row != fold for fold in range(folds + 1)], nocall_weight, by_ranking=by_ranking)
    predictors = hearing.ensemble.listener.predictors
    default, equal = predictors[0].postprocess, (1.0,) * len(predictors)
    start = Mix(equal, default.smoothing, default.file_context)
    *fits, fitted = (search.fit(fold, start) for fold in progress(range(folds + 1), what="Fitting", unit="fold"))

    thresholds = np.full(hearing.truth.shape[1], default.threshold)
    untuned = hearing.answers(replace(hearing.ensemble, weights=equal, postprocess=default, thresholds=thresholds))
    held_out = Answers(untuned.row_ids, untuned.probabilities.copy(), untuned.chosen.copy())
    for fold, ensemble in enumerate(fits):
        answers, rows = hearing.answers(ensemble), fold_of_row == fold
        held_out.probabilities[rows], held_out.chosen[rows] = (answers.probabilities[rows], answers.chosen[rows])
    return fitted, figures(hearing, untuned), figures(hearing, held_out)
