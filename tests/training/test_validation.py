import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import rows_of
from hypothesis import given, strategies
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_scans import RATE_HZ, ToneModel, song

from fieldmark import load_config
from fieldmark.common import metrics
from fieldmark.common.species import Species
from fieldmark.corpus.folds import soundscape_folds
from fieldmark.corpus.validation import score_first_windows
from fieldmark.formats import birdclef
from fieldmark.formats.annotations import AnnotatedFile, Annotation
from fieldmark.media.audio import padded
from fieldmark.models.base import Prediction
from fieldmark.models.out_of_fold import read_soundscapes


class AlwaysSure(ToneModel):
    def predict(self, waveforms):
        return Prediction(np.ones((len(waveforms), 3), np.float32), np.ones((len(waveforms), 4), np.float32))


def test_validation_scores_digital_silence_as_inference_does():
    def item(samples):
        sound = SimpleNamespace(
            source=Path("a.wav"), read=lambda start, length: padded(samples.astype(np.float32), length)
        )
        return SimpleNamespace(sound=sound, label=0, also=())

    recordings = [SimpleNamespace(key="loud"), SimpleNamespace(key="silent")]
    held_out = score_first_windows(AlwaysSure(), recordings, [item(song("b")), item(np.zeros(RATE_HZ))], 0)
    assert held_out.scores.values.tolist() == [[1, 1, 1], [0, 0, 0]]


def test_on_the_real_labels_of_2026_knowing_nothing_or_only_the_site_scores_a_half(tables):
    labels = birdclef.read_labels(tables / "birdclef/2026_train_soundscapes_labels.csv")
    codes = sorted(frozenset().union(*labels.values()))
    truth = metrics.as_matrix(list(labels.values()), codes)
    names = np.array([row_id.rpartition("_")[0] for row_id in labels])
    files = [
        AnnotatedFile(
            Path(f"{name}.ogg"),
            tuple(Annotation(0, 5, Species(code)) for code in np.array(codes)[truth[names == name].any(axis=0)]),
            ((0, 60),),
        )
        for name in np.unique(names)
    ]
    sites = np.array([birdclef.site_in(name) for name in names])

    def aucs(*changes):
        folds = soundscape_folds(files, load_config("birdclef", changes))[np.unique(names, return_inverse=True)[1]]
        constant, by_site = np.zeros((2, *truth.shape))
        for row, (fold, site) in enumerate(zip(folds, sites, strict=True)):
            constant[row] = truth[folds != fold].mean(axis=0)
            seen = truth[(folds != fold) & (sites == site)]
            by_site[row] = seen.mean(axis=0) if len(seen) else constant[row]
        return [metrics.mean_over_folds(metrics.macro_auc, folds, truth, scores) for scores in (constant, by_site)]

    assert aucs() == [0.5, 0.5]
    assert aucs("soundscapes.group_by=recording")[1] > 0.65


def test_a_run_reports_the_mean_and_spread_of_its_folds_and_keeps_their_soundscapes(train, run):
    printed = train("birdclef")
    assert "holds out whole sites" in printed
    assert "top1" not in printed
    last = [float(row["soundscape_macro_auc"]) for row in rows_of("output/birdclef/history.csv")]
    figure = f"soundscape_macro_auc {np.mean(last):.3f} +/- {np.std(last, ddof=1):.3f}"
    assert figure in printed
    held_out = read_soundscapes(Path("output/birdclef"))
    assert {
        (birdclef.site_in(name), fold) for name, fold in zip(held_out.scores.files, held_out.folds, strict=True)
    } in (
        {("S00", 0), ("S01", 1)},
        {("S00", 1), ("S01", 0)},
    )
    assert held_out.truth.sum() == len(held_out.truth) == 24
    assert sum(int(row["soundscape_validated"]) for row in rows_of("output/birdclef/species.csv")) == 24
    events = EventAccumulator("output/birdclef/tensorboard/fold_1").Reload()
    assert events.Scalars("soundscape_macro_auc")[0].value == pytest.approx(last[1], abs=1e-4)

    train("birdclef", "--out", "output/other", "--set", "learning_rate=0.01")
    first, second = run("runs").splitlines()[1:]
    assert figure in first
    assert (first.split()[-1], second.split()[-1]) == ("learning_rate=0.003", "learning_rate=0.01")
    both = ("--model", "output/birdclef", "--model", "output/other", "--data", "clef")
    assert "24 out-of-fold soundscape rows" in run("submit", *both, "--weights", "oof")
    tuned = run("tune", *both[2:])
    assert "too high" not in tuned
    untuned = next(line.split()[1] for line in tuned.splitlines() if line.split()[:1] == ["macro_auc"])
    unsmoothed = json.loads(Path("output/other/run.json").read_text())["metrics"]["soundscape_macro_auc"]
    assert float(untuned) == pytest.approx(unsmoothed, abs=0.15)
    assert "Using out-of-fold scores" in tuned


@given(strategies.integers(0, 2**16))
def test_aucs_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth, known, scores = rng.random((20, 3)) < 0.3, rng.random((20, 3)) < 0.8, rng.integers(5, size=(20, 3))
    for column, auc in enumerate(metrics.aucs(truth, scores, known)):
        own = truth[known[:, column], column]
        expected = roc_auc_score(own, scores[known[:, column], column]) if 0 < own.sum() < len(own) else np.nan
        assert auc == pytest.approx(expected, nan_ok=True)


def test_an_export_whose_ranks_would_change_keeps_float32(train, run, monkeypatch):
    scores = np.random.default_rng(0).random((50, 3)) / 1000
    assert metrics.rank_correlation(scores, scores**2) == pytest.approx(1)
    assert metrics.rank_correlation(scores, 0 * scores) == 0
    train("birdclef", "--set", "folds=0")
    monkeypatch.setattr("fieldmark.export.audio.rank_correlation", lambda *scores: 0.2)
    assert "keeps float32" in run("export", "--model", "output/birdclef")
    assert not json.loads(Path("output/birdclef_export/export.json").read_text())["int8"]
