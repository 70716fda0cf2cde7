import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of, write

from fieldmark.models.run_folder import open_run, read_curves, read_scores
from fieldmark.project import load_config

QUICK = ("--config", "demo", "--set", "epochs=1", "folds=0")


def test_the_demo_learns_and_its_run_describes_itself(demo_run, data, run):
    for name in ("train.log", "folds.csv", "history.csv", "species.csv", "learning_curves.png", "submission.png"):
        assert (demo_run / name).stat().st_size
    assert "precision" in (demo_run / "train.log").read_text()
    assert len(read_scores(demo_run / "oof_scores.npz").files) == 60
    assert float(run("score", demo_run / "submission.csv", data / "solution.csv").split()[1]) > 0.7


def test_the_same_command_gives_the_same_weights_with_spawned_workers_too(data, run):
    run(*QUICK, "--data", data, "--out", "a")
    run(*QUICK, "seed=1", "--data", data, "--out", "other")
    script = "import multiprocessing, fieldmark.cli; multiprocessing.set_start_method('spawn'); fieldmark.cli.main()"
    subprocess.run([sys.executable, "-c", script, *QUICK, "workers=1", "--data", data, "--out", "b"], check=True)
    assert open_run("a").fingerprint == open_run("b").fingerprint != open_run("other").fingerprint
    assert rows_of("a/folds.csv") == rows_of("b/folds.csv") != rows_of("other/folds.csv")


def test_bad_recordings_are_listed_and_a_rare_species_still_trains(data, run):
    copy = Path(shutil.copytree(data, "data"))
    (copy / "audio").rename(copy / "train_audio")
    write(copy / "train_audio/rising/rising0.flac", "not audio")
    for number in range(1, 10):
        (copy / f"train_audio/booming/booming{number}.flac").unlink()
    assert "rising0.flac" in run(*QUICK, "extra=false", "--data", copy, "--out", "run")
    assert len(rows_of("run/skipped.csv")) == 10
    assert [row["fold"] for row in rows_of("run/folds.csv") if row["species_code"] == "booming"] == [""]


def test_a_finished_run_is_kept_unless_asked_and_other_files_always_are(data, run, refused):
    command = (*QUICK, "folds=none", "--data", data, "--out", "run")
    run(*command)
    notes = write("run/notes.txt", "mine")
    assert "--overwrite" in refused(*command)
    assert "nothing is out of fold" in refused("confidence", "--model", "run")
    run(*command, "--overwrite")
    assert notes.read_text() == "mine"


def test_confidence_curves_change_the_crops(demo_run, data, run, refused):
    shutil.copytree(demo_run, "first", ignore=shutil.ignore_patterns("confidence.npz"))
    command = (*QUICK, "confidence_from=first", "--data", data, "--out", "second")
    assert "fieldmark confidence" in refused(*command)
    run("confidence", "--model", "first")
    curves, out_of_fold = read_curves(Path("first")), read_scores("first/oof_scores.npz")
    codes = [species.code for species in out_of_fold.species]
    for key, values in zip(out_of_fold.files, out_of_fold.values, strict=True):
        assert curves[key][0] == pytest.approx(values[codes.index(key.split("/")[0])], abs=0.03)
    assert np.mean([curve.max() for curve in curves.values()]) > 0.5
    printed = run(*command)
    assert "Confidence cropping for 48 of the 48" in printed and "have no curve" not in printed
    run(*QUICK, "--data", data, "--out", "uniform")
    assert open_run("second").fingerprint != open_run("uniform").fingerprint


def test_curves_of_the_held_out_fold_alone_are_warned_of(data, run):
    run(*QUICK, "extra=false", "--data", data, "--out", "first")
    run("confidence", "--model", "first")
    printed = run(*QUICK, "extra=false", "confidence_from=first", "--data", data, "--out", "second")
    assert "Confidence cropping for 0 of the 30" in printed and "30 have no curve" in printed


def test_missing_data_is_described_in_a_few_lines(refused):
    message = refused("--config", "resnext50_extra")
    assert all(word in message for word in ("train.csv", "birdsong-recognition", "bird-backgrounds", "params.py"))
    assert len(message.splitlines()) <= 8


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("resnext50_extr", "'resnext50_extra'"),
        ("demo --set epoch=1", "'epochs'"),
        ("demo --set n_mels=64", "'front_end.n_mels'"),
        ("demo --set epochs=many", "epochs cannot be 'many'"),
        ("demo --set epochs", "FIELD=VALUE"),
        ("demo --set folds=7", "0 to 1"),
        ("demo --set learning_rate=inf", "finite"),
        ("demo --set front_end.fmax_hz=9000", "half of rate_hz"),
        ("demo --set backbone=resnet1o", "Did you mean"),
        ("laptop_distilled", "--set teacher=MODEL"),
    ],
)
def test_mistakes_in_a_config_get_a_hint(arguments, hint, data, refused):
    assert hint in refused("--config", *arguments.split(), "--data", data)
    assert not Path("output").exists()


@pytest.mark.parametrize(("text", "folds"), [("0", (0,)), ("3,0", (0, 3)), ("none", (None,)), ("all", (0, 1, 2, 3, 4))])
def test_folds_can_be_set(text, folds):
    assert load_config("resnext50_extra", [f"folds={text}"]).trained_folds == folds


def test_init_writes_files_that_are_then_used_and_kept(run, refused):
    run("init")
    write("configs.py", Path("configs.py").read_text(encoding="utf-8") + "mine = replace(demo, epochs=7)\n")
    assert "Kept" in run("init")
    assert load_config("mine").epochs == 7
    write("params.py", "\nDATA_PATH = input_folder\n")
    assert "params.py, line 2" in refused("--config", "mine")


def test_a_run_from_a_newer_release_is_refused(demo_run, data, refused):
    manifest = Path(shutil.copytree(demo_run, "run"), "run.json")
    write(manifest, json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    assert "newer fieldmark" in refused("submit", "--model", "run", "--data", data)
