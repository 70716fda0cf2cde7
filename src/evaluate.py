"""The `evaluate` job: how well models do on labelled soundscapes, overall and for each species."""

from collections.abc import Mapping, Sequence
from math import isnan, nan
from pathlib import Path

import numpy as np

from . import metrics, plots
from .answers import Answers
from .hearing import Hearing, hear_labelled
from .journal import log
from .recordings import NOCALL, ROW_S
from .run_folder import BY_SPECIES, CONFUSION, FIGURES
from .schema import Device
from .storage import check_writable, write_json
from .tables import write_table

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
    device: Device = "auto",
) -> dict[str, float]:
    """Write figures, a per-species table and plots into the folder `out`. NaN marks an undefined figure."""
    out = Path(out)
    check_writable(out / FIGURES)
    hearing = hear_labelled(
        models,
        Path(data),
        labels=labels,
        label_column=label_column,
        species_list=species_list,
        changes=postprocess,
        device=device,
    )
    answers = hearing.answers(hearing.ensemble)
    overall = figures(hearing, answers)
    tuned_here = hearing.ensemble.tuned_on == hearing.labels_id
    if tuned_here:
        log.warning(
            "the post-processing was tuned on these labels, so these figures flatter it; `tune` cross-validates"
        )
    log.info(f"{len(hearing.truth):,} rows of {len(hearing.files):,} files, {len(hearing.ensemble.species):,} species")
    for name, value in overall.items():
        log.info(f"  {TITLES[name]:<48}{'undefined' if isnan(value) else f'{value:.3f}'}")

    _write_species(hearing, answers, out)
    document = {
        **{name: None if isnan(value) else value for name, value in overall.items()},
        "rows": len(hearing.truth),
        "models": [predictor.name for predictor in hearing.ensemble.listener.predictors],
        "postprocess": vars(hearing.ensemble.postprocess),
        "tuned_on_these_labels": tuned_here,
    }
    write_json(out / FIGURES, document)
    log.info(f"Wrote {FIGURES}, {BY_SPECIES} and plots to {out}")
    return overall


def figures(hearing: Hearing, answers: Answers) -> dict[str, float]:
    """F1 counts every row. The others count 5 s rows, not those about a whole file."""
    truth, windows = hearing.truth, hearing.is_window
    alarms = answers.chosen[windows & ~truth.any(axis=1)]
    return {
        "row_f1": metrics.row_f1(truth, answers.chosen),
        "nocall_f1": metrics.row_f1(truth, np.zeros_like(truth)),
        "cmap": metrics.cmap(truth[windows], answers.probabilities[windows]),
        "macro_auc": metrics.macro_auc(truth[windows], answers.probabilities[windows]),
        "false_alarm_share": float(alarms.any(axis=1).mean()) if len(alarms) else nan,
        "false_alarms_per_hour": float(alarms.sum() / (len(alarms) * ROW_S / 3600)) if len(alarms) else nan,
    }


def _write_species(hearing: Hearing, answers: Answers, out: Path) -> None:
    species, windows = hearing.ensemble.species, hearing.is_window
    truth, chosen, probabilities = (hearing.truth[windows], answers.chosen[windows], answers.probabilities[windows])
    precision, recall = metrics.precision_recall(truth, chosen)
    columns = {
        "species_code": [each.code for each in species],
        "common_name": [each.common_name for each in species],
        "examples": truth.sum(axis=0).tolist(),
        "detections": chosen.sum(axis=0).tolist(),
        "precision": precision.tolist(),
        "recall": recall.tolist(),
        "average_precision": metrics.average_precisions(truth, probabilities).tolist(),
        "threshold": hearing.ensemble.thresholds.tolist(),
    }
    write_table(out / BY_SPECIES, list(columns), zip(*columns.values(), strict=True))

    involved = (truth | chosen).sum(axis=0)
    busiest = np.argsort(-involved, kind="stable")[: plots.MOST_SPECIES_DRAWN]
    drawn = np.sort(busiest[involved[busiest] > 0])
    names = [str(species[at]) for at in drawn]
    truth, chosen, probabilities = truth[:, drawn], chosen[:, drawn], probabilities[:, drawn]
    plots.precision_recall(names, truth, probabilities, precision[drawn], recall[drawn]).save(out / PRECISION_RECALL)
    plots.confusion([*names, NOCALL], metrics.confusions(truth, chosen)).save(out / CONFUSION)
