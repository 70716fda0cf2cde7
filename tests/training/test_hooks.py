"""Users' own losses, heads, augmentations and filters, and windows longer than a row."""

from pathlib import Path

import numpy as np
import pytest
import torch
from competition import example_in, write_configs
from helpers import predictor_of, rows_of

from fieldmark import load_config
from fieldmark.formats.tables import read_table
from fieldmark.hooks import RowWeights, UserLoss
from fieldmark.infer import predict_rows
from fieldmark.model_zoo import AudioNetwork
from fieldmark.models.base import Prediction


def submitted(run, model):
    run("submit", "--model", model, "--data", "clef", "--smoothing", 0)
    return np.array([list(row.values())[1:] for row in rows_of("output/submission.csv")], float)


def test_the_hooks_of_the_docs_train_and_export(train, run):
    write_configs(example_in("configs.md", "cutmix"))
    assert "keeps 12 of the 16 recordings" in train("mine", "--set", "front_end.window_s=10", "workers=1")
    assert "loss=mine.loss" in run("info", "output/mine")
    scores = submitted(run, "output/mine")
    run("export", "--model", "output/mine", "--float")
    Path("configs.py").unlink()
    assert submitted(run, "output/mine_export") == pytest.approx(scores, abs=1e-3)


def test_a_window_of_20_s_gives_distinct_rows(train, run):
    write_configs(example_in("kaggle.md", "window_s=20"))
    train("long_windows", "--set", "folds=0", "batch_size=8")
    scores = submitted(run, "output/long_windows")
    assert len(np.unique(scores[:, 0])) == len(scores) == 6
    run("export", "--model", "output/long_windows", "--float")
    assert submitted(run, "output/long_windows_export") == pytest.approx(scores, abs=1e-4)
    assert "6 BirdCLEF rows" in run("submit", "--model", "output/long_windows", "--data", "clef", "--shift", 2.5)


def test_a_row_is_the_mean_of_the_windows_that_hold_it():
    def predict(waveforms):  # a row's own level, plus a hundredth of its place in the window
        rows = waveforms.reshape(len(waveforms), 4, -1).max(axis=2, keepdims=True) + np.arange(4)[:, None] / 100
        return Prediction(rows.max(axis=1), rows[:, 0], rows=rows)

    model = predictor_of(predict, rate_hz=10, window_s=20, rows=4)
    samples = np.repeat([0.1, 0.2, 0.3, 0.0, 0.5, 0.6], 50) * np.tile([1, 0], 150)
    start_s, scores = predict_rows(model, [samples])
    assert start_s[:6].tolist() == [0, 5, 10, 15, 20, 25]
    assert scores[:6, 0] == pytest.approx([0.1, 0.21, 0.31, 0, 0.51, 0.62])


@pytest.mark.parametrize(
    ("code", "field", "message"),
    [
        ("def mine(logits, target): return logits[0, 0, 0]", "loss", r"line 14: IndexError"),
        ("import torch; mine = torch.nn.BCEWithLogitsLoss(reduction='none')", "loss", "one number"),
        ("def mine(spectrograms, targets, rng): return spectrograms", "transform", "spectrograms and targets"),
        ("from audiomentations import Gain; mine = Gain()", "transform", "as waveform_transform"),
        ("def mine(samples): return samples", "waveform_transform", "TypeError"),
        ("import torch; mine = lambda features, species: torch.nn.Flatten()", "head", "must return logits"),
        ("def mine(rows): return rows['quality'] > 1", "select_rows", "KeyError: 'quality'"),
        ("def mine(rows): return rows[:0]", "select_rows", "keeps no recording"),
        ("", "backbone_options.dropp", "unexpected keyword argument 'dropp'"),
        ("", "backbone_options.checkpoint_path", "cannot set checkpoint_path"),
    ],
)
def test_a_mistake_is_named_before_any_audio_is_decoded(train, refused, code, field, message):
    write_configs(code)
    lines = len(Path("configs.py").read_text().splitlines())
    printed = refused("--config", "birdclef", "--data", "clef", "--set", f"{field}=mine")
    assert message.replace("14", str(lines)) in printed
    assert not Path("output/cache").exists()


def test_an_unknown_target_teaches_nothing_through_a_loss_without_a_mask():
    write_configs("import torch; mine = torch.nn.BCEWithLogitsLoss")
    logits = torch.zeros(1, 2, requires_grad=True)
    UserLoss("mine")(logits, torch.zeros(1, 2), torch.tensor([[1.0, 0]])).backward()
    assert logits.grad.tolist() == [[0.25, 0]]


@pytest.mark.parametrize(
    ("result", "weights"),
    [
        ("rows.rating > 2", [0, 1, 1]),
        ("rows.rating[::-1]", [1.5, 3, 4]),
        ("rows[rows.primary_label == '0123'].reset_index(drop=True)", [0, 1, 1]),
        ("rows[1:][::-1].assign(weight=[5, 2])", [0, 2, 5]),
    ],
)
def test_rows_are_filtered_or_weighed(result, weights):
    write_configs(f"def mine(rows): return {result}")
    Path("t.csv").write_text("primary_label;filename;rating\n123;a.ogg;1,5\n0123;a.ogg;3\n0123;b.ogg;4\n")
    assert RowWeights("mine")(read_table(Path("t.csv"), "filename"), ("primary_label", "filename")) == weights


def test_filtering_rows_leaves_the_others_in_their_folds(train):
    write_configs("def mine(rows): return rows.filename != 'booming/XC00.flac'")
    unsplit = ("--set", "group_by_recordist=false", "folds=0")
    train("birdclef", "--out", "all", *unsplit)
    train("birdclef", "--out", "some", *unsplit, "select_rows=mine")
    assert rows_of("some/folds.csv") == rows_of("all/folds.csv")[1:]


def test_timms_arguments_pass_through():
    network = AudioNetwork(load_config("demo", ["backbone_options.drop_path_rate=0.3"]), 2)
    assert network.backbone.layer4[-1].drop_path.drop_prob == pytest.approx(0.3)
