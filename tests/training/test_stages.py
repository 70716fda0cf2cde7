"""Runs that build on others: stages, more folds, more years and several teachers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from competition import CODES, example_in, write_competition, write_configs
from helpers import predictor_of, prepared, rows_of, tone, write_sound
from safetensors.torch import load_file

from fieldmark.common.species import Species
from fieldmark.corpus.features import Teacher
from fieldmark.media.cache import Cache
from fieldmark.models.base import Prediction

FROZEN = ("--set", "learning_rate=1e-12", "weight_averaging=0")


def test_the_stages_of_the_docs_start_fold_by_fold_with_each_species_own_row(train, data):
    write_competition(data, "input/birdclef-2024", CODES[1:], each=3, first=2)
    write_competition(data, "input/birdclef-2025", CODES[:1], each=2, first=8)
    Path("clef/train.csv").write_text(
        "".join(line for line in Path("clef/train.csv").read_text().splitlines(True) if not line.startswith("falling"))
    )
    write_configs(example_in("kaggle.md", "init_from"))
    assert "adds 11 recordings and 3 species; 4 were there already" in train("pretraining")
    printed = train("second_stage", *FROZEN, "epochs=1", "labelled=none", "unlabelled=none")
    assert "leak" not in printed
    for fold in (0, 1):
        first, second = (
            load_file(f"output/{run}/weights/fold{fold}.safetensors") for run in ("pretraining", "second_stage")
        )
        torch.testing.assert_close(second["neck.0.weight"], first["neck.0.weight"])
        torch.testing.assert_close(second["head.classifier.weight"], first["head.classifier.weight"][[0, 2, 3]])


def test_a_stage_warns_of_a_leak_and_of_a_new_head_and_refuses_another_backbone(train, refused):
    train("birdclef", "--set", "folds=0")
    printed = train("birdclef", "--out", "next", "--set", "init_from=birdclef", "head=linear")
    assert "trained on 10 of the 20 files" in printed
    assert "another head" in printed
    assert "too high" in json.loads(Path("next/run.json").read_text())["notes"][1]
    command = ("--config", "birdclef", "--data", "clef", "--out", "other", "--set")
    assert "another backbone" in refused(*command, "init_from=birdclef", "backbone=resnet10t")
    from_file = ("--set", "pretrained=true", "weights=output/birdclef/weights/fold0.safetensors", "folds=0")
    assert "head starts anew" in train("birdclef", "--out", "third", *from_file)


def test_folds_are_added_to_a_finished_run_as_if_trained_at_once(train, refused):
    train("birdclef", "--out", "whole")
    train("birdclef", "--out", "parts", "--set", "folds=1")
    command = ("--config", "birdclef", "--data", "clef", "--out", "parts", "--set")
    assert "finished run" in refused(*command, "folds=1")
    assert "finished run" in refused(*command, "folds=0", "epochs=2")
    clip = Path("clef/train_audio/rising/XC30.flac").rename("away.flac")
    assert "data has changed" in refused(*command, "folds=0")
    clip.rename("clef/train_audio/rising/XC30.flac")
    assert "Fold 1:" not in train("birdclef", "--out", "parts", "--set", "folds=0")
    whole, parts = (json.loads(Path(run, "run.json").read_text()) for run in ("whole", "parts"))
    assert [parts[key] for key in ("fingerprint", "metrics", "config")] == [
        whole[key] for key in ("fingerprint", "metrics", "config")
    ]
    assert {row["network"] for row in rows_of("parts/history.csv")} == {"fold 0", "fold 1"}


def test_teachers_vote_on_the_species_that_they_know_and_the_mean_is_raised_to_a_power():
    def teacher(name, window_s, **scores):
        def predict(waveforms):
            return Prediction(
                np.tile(np.float32([*scores.values()]), (len(waveforms), 1)), np.ones((len(waveforms), 2))
            )

        species = tuple(map(Species, scores))
        return predictor_of(predict, name=name, fingerprint=name, rate_hz=32_000, window_s=window_s, species=species)

    (sound,) = prepared([write_sound("a.wav", tone(9))], 32_000, "cache")[0].values()
    both = Teacher([teacher("one", 3, a=0.25, b=0.5), teacher("two", 5, a=0.75)], power=2)
    outputs = both.outputs([sound], [Species("a"), Species("b"), Species("c")], Cache(Path("cache")))[sound]
    assert outputs.in_span(0, 5)[0].tolist() == pytest.approx([0.25, 0.25, np.nan], nan_ok=True)
    assert outputs.curve(0, 5, 2).tolist() == [0.25, 0.25]


def test_several_runs_teach(train):
    train("birdclef", "--out", "a", "--set", "folds=0")
    train("birdclef", "--out", "b", "--set", "folds=1", "neck=8")
    train("birdclef", "--set", "teacher=a,b", "teacher_power=1.5", "folds=0")
    assert sum("Taught by" in note for note in json.loads(Path("output/birdclef/run.json").read_text())["notes"]) == 2
