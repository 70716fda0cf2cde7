"""The `evaluate` job: measure models on labelled soundscapes, overall and for each species."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isnan, nan
from pathlib import Path

import numpy as np

from .common import metrics, plots
from .common.logging import log, progress
from .common.machine import in_order, usable_cores
from .common.recordings import NOCALL, ROW_S, Soundscape
from .common.storage import check_writable, digest, write_json
from .corpus.folds import warn_if_trained_on
from .errors import UserError, plural
from .formats.annotations import read_labelled
from .formats.tables import write_table
from .formats.training_data import listed_species
from .infer import PLAIN_MEAN, Blending, Ensemble, FileScores, open_ensemble
from .models.run_folder import BY_SPECIES, CONFUSION, METRICS, METRICS_FORMAT
from .postprocess import Answers
from .schema import Device

# --- Scoring labelled soundscapes once, so that any post-processing can be tried on the scores


@dataclass(frozen=True)
class LabelledScores:
    """The models' scores on labelled soundscapes, with the truth (rows, species).

    `file_of_row` and `is_window` (False for a whole-file row) are (rows,). `labels_id` is a digest of the labels.
    """

    ensemble: Ensemble
    files: list[tuple[Soundscape, FileScores]]
    truth: np.ndarray
    file_of_row: np.ndarray
    is_window: np.ndarray
    labels_id: str

    def warn_of_leaks(self) -> None:
        """Warn of each model that trained on these files."""
        audio = [soundscape.path for soundscape, _ in self.files if soundscape.path]
        warn_if_trained_on([predictor.path for predictor in self.ensemble.scorer.predictors], audio)

    def answers(self, ensemble: Ensemble) -> Answers:
        """Blend and post-process the stored scores with the settings of `ensemble`."""
        return ensemble.answers(ensemble.blended(self.files))


def predict_labelled(
    models: Sequence[Path | str],
    data: Path,
    *,
    labels: Path | None,
    label_column: str | None,
    species_list: Path | None,
    changes: Mapping[str, object] | None,
    device: Device,
    blended: Blending = PLAIN_MEAN,
) -> LabelledScores:
    """Score the labelled soundscapes in `data` with each model, leaving out files that cannot be read."""
    labelled = read_labelled(data, labels, label_column)
    ensemble = open_ensemble(
        models, listed=listed_species(data), species_list=species_list, changes=changes, blended=blended, device=device
    )
    rows = [(index, row) for index, soundscape in enumerate(labelled.soundscapes) for row in soundscape.rows]
    truth = labelled.truth([row.row_id for _, row in rows], ensemble.species)
    scored = in_order(lambda file: ensemble.predict_file(file, "it is left out"), labelled.soundscapes, usable_cores())
    file_scores = list(progress(scored, what="Scoring", unit="file", total=len(labelled.soundscapes)))
    if not any(file_scores):
        raise UserError("None of the labelled soundscapes could be read.")
    kept = np.array([file_scores[index] is not None for index, _ in rows])
    return LabelledScores(
        ensemble,
        [(soundscape, scores) for soundscape, scores in zip(labelled.soundscapes, file_scores, strict=True) if scores],
        truth[kept],
        np.array([index for index, _ in rows])[kept],
        np.array([row.end_s is not None for _, row in rows])[kept],
        digest(sorted((row_id, sorted(names)) for row_id, names in labelled.labels().items())),
    )


# --- Metrics, tables and plots


PRECISION_RECALL = "precision_recall.png"
TITLES = {
    "row_f1": "row F1",
    "nocall_f1": "row F1 of always answering nocall",
    "cmap": "cmAP",
    "macro_auc": "macro AUC",
    "false_alarm_share": "share of bird-free windows with a false alarm",
    "false_alarms_per_hour": "false alarms per bird-free hour",
}


def evaluate_models(
    models: Sequence[Path | str],
    data: Path | str,
    out: Path | str,
    *,
    labels: Path | None = None,
    label_column: str | None = None,
    species_list: Path | None = None,
    postprocess: Mapping[str, object] | None = None,
    weights: Sequence[float] | str | None = None,
    by_rank: bool = False,
    shift_s: float | None = None,
    device: Device = "auto",
) -> dict[str, float]:
    """Measure a blend of `models` on labelled soundscapes.

    Args:
        models: Runs, exports or pretrained models.
        data: A folder of labelled soundscapes, or a competition's.
        out: The folder for the metrics, a table by species and plots.
        labels: The table or folder of labels, if `data` does not hold them.
        label_column: The column of Raven tables that names the species.
        species_list: A file of the species to keep.
        postprocess: Values for `threshold`, `neighbour_sum`, `top_n`, `smoothing` or `file_context`, in place of the
            models' own. None keeps a setting; any other key is refused.
        weights: A number for each model, or "oof" to fit them on the runs' out-of-fold scores. By default they are
            equal, or as `tune` stored them.
        by_rank: Whether to blend each species' ranks among all windows, in place of its probabilities.
        shift_s: Also score a window every so many seconds, such as 2.5, and average those that overlap a row.
        device: Where the models run.

    Returns:
        The metrics by name. NaN marks one that these labels leave undefined.

    Example:
        import fieldmark

        print(fieldmark.evaluate_models(["output/demo"], "output/demo_data", "evaluation")["cmap"])
    """
    out = Path(out)
    check_writable(out / METRICS)
    scored = predict_labelled(
        models,
        Path(data),
        labels=labels,
        label_column=label_column,
        species_list=species_list,
        changes=postprocess,
        blended=Blending(weights=weights, by_rank=by_rank, shift_s=shift_s),
        device=device,
    )
    scored.warn_of_leaks()
    answers = scored.answers(scored.ensemble)
    overall = compute_metrics(scored, answers)
    tuned_here = scored.ensemble.tuned_on == scored.labels_id
    if tuned_here:
        log.warning(
            "the post-processing was tuned on these labels, so these metrics are too high; `tune` cross-validates"
        )
    rows = plural(len(scored.truth), "row")
    log.info(f"{rows} of {plural(len(scored.files), 'file')}, {len(scored.ensemble.species):,} species")
    for name, value in overall.items():
        log.info(f"  {TITLES[name]:<48}{'undefined' if isnan(value) else f'{value:.3f}'}")

    _write_species(scored, answers, out)
    document = {
        **{name: None if isnan(value) else value for name, value in overall.items()},
        "rows": len(scored.truth),
        "models": [predictor.name for predictor in scored.ensemble.scorer.predictors],
        "postprocess": vars(scored.ensemble.postprocess),
        "weights": scored.ensemble.weights,
        "by_rank": by_rank,
        "shift_s": shift_s or 0,
        "tuned_on_these_labels": tuned_here,
    }
    write_json(out / METRICS, METRICS_FORMAT, document)
    log.info(f"Wrote {METRICS}, {BY_SPECIES} and plots to {out}")
    return overall


def compute_metrics(scored: LabelledScores, answers: Answers, folds: np.ndarray | None = None) -> dict[str, float]:
    """Compute the overall metrics. The F1 scores count every row; the others leave out whole-file rows.

    Given each row's fold, cmAP and macro AUC are means over the folds.
    """
    truth = scored.truth
    windows = scored.is_window
    alarms = answers.chosen[windows & ~truth.any(axis=1)]
    ranked = (
        (np.zeros(len(truth)) if folds is None else folds)[windows],
        truth[windows],
        answers.probabilities[windows],
    )
    return {
        "row_f1": metrics.row_f1(truth, answers.chosen),
        "nocall_f1": metrics.row_f1(truth, np.zeros_like(truth)),
        "cmap": float(metrics.mean_over_folds(metrics.cmap, *ranked)),
        "macro_auc": float(metrics.mean_over_folds(metrics.macro_auc, *ranked)),
        "false_alarm_share": float(alarms.any(axis=1).mean()) if len(alarms) else nan,
        "false_alarms_per_hour": float(alarms.sum() / (len(alarms) * ROW_S / 3600)) if len(alarms) else nan,
    }


def _write_species(scored: LabelledScores, answers: Answers, out: Path) -> None:
    """Write the table of metrics per species, and the precision-recall and confusion plots."""
    species = scored.ensemble.species
    windows = scored.is_window
    truth = scored.truth[windows]
    chosen = answers.chosen[windows]
    probabilities = answers.probabilities[windows]
    precision, recall = metrics.precision_recall(truth, chosen)
    columns = {
        "species_code": [bird.code for bird in species],
        "common_name": [bird.common_name for bird in species],
        "examples": truth.sum(axis=0).tolist(),
        "detections": chosen.sum(axis=0).tolist(),
        "precision": precision.tolist(),
        "recall": recall.tolist(),
        "average_precision": metrics.average_precisions(truth, probabilities).tolist(),
        "threshold": scored.ensemble.thresholds.tolist(),
    }
    write_table(out / BY_SPECIES, list(columns), zip(*columns.values(), strict=True))

    involved = (truth | chosen).sum(axis=0)
    most_frequent = np.argsort(-involved, kind="stable")[: plots.MAX_SPECIES_DRAWN]
    drawn = np.sort(most_frequent[involved[most_frequent] > 0])
    names = [str(species[column]) for column in drawn]
    truth = truth[:, drawn]
    chosen = chosen[:, drawn]
    probabilities = probabilities[:, drawn]
    plots.precision_recall(names, truth, probabilities, precision[drawn], recall[drawn]).save(out / PRECISION_RECALL)
    plots.confusion([*names, NOCALL], metrics.confusions(truth, chosen)).save(out / CONFUSION)
