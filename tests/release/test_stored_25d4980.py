"""What release 25d4980 stored opens with the same results, in another folder than it was made in.

These tests use only commands and public names, and compare only released columns.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from release_interface import cut_to, plain
from release_stand_in import inaturalist
from release_tables import assert_same_rows, assert_same_table, read_json, read_rows
from safetensors.numpy import load_file

from fieldmark.common.boxes import Boxes
from fieldmark.confidence import compute_confidence
from fieldmark.evaluate_media import evaluate_media
from fieldmark.kernel import run_kernel
from fieldmark.project import load_config, load_paths
from fieldmark.run_audio import train_audio
from fieldmark.run_detector import train_detector

# How far another processor may move a score. In int8, a last bit of the input can move an activation by a whole step.
FP32, INT8 = 0.002, 0.04
SELECTION = ("--species", "species.txt", "--thresholds", "thresholds.csv", "--min-score", 0.3)
EVERY_SCORE = ("--species", "every_species.txt", "--thresholds", "lowest_thresholds.csv")
SCAN = ("scan", "drive", "--model", "audio_export", "--overlap", 1)
TABLES = ("detections.csv", "files.csv", "occupancy.csv", "birdnet.csv", "kaleidoscope.csv")
BRIEFLY = ("epochs=1", "scenes.per_epoch=16", "folds=0")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The archive's contents, never changed."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("stored_25d4980.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy_on_a_plain_cpu(released, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(released, tmp_path / "copy"))  # with the modification times, which a scan knows
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def scores_of(rows):
    return {(row["file"], float(row["start_s"]), row["species_code"]): float(row["score"]) for row in rows}


def test_configs_and_params_keep_their_values():
    expected = read_json("expected/settings.json")
    for name, pinned in expected["configs"].items():
        config = load_config(name, pinned["changes"])
        assert (config.kind, cut_to(plain(config), pinned["fields"])) == (pinned["kind"], pinned["fields"]), name
    assert cut_to(plain(load_paths()), expected["paths"]) == expected["paths"]


@pytest.mark.parametrize(("model", "tolerance"), [("audio_run", FP32), ("audio_export", INT8)])
def test_an_audio_model_submits_the_same_with_its_tuned_threshold(model, tolerance, run):
    """With the threshold of its config, 0.999, every row would be nocall."""
    run("submit", "--model", model, "--out", "submission.csv", "--scores", "scores.csv")
    assert_same_table("scores.csv", f"expected/{model}_scores.csv", tolerance)
    assert_same_table("submission.csv", f"expected/{model}_submission.csv")


def test_a_run_whose_data_has_moved_exports_with_its_tuning(run):
    run("export", "--model", "audio_run", "--out", "again", "--float")
    run("submit", "--model", "again", "--out", "submission.csv", "--scores", "scores.csv")
    assert_same_table("scores.csv", "expected/audio_run_scores.csv", 2 * FP32)
    assert_same_table("submission.csv", "expected/audio_run_submission.csv")


def test_a_bundle_submits_the_same():
    assert_same_table(run_kernel(".", "submission.csv").path, "expected/audio_run_submission.csv")


def test_every_model_is_described(run):
    for model in ("audio_run", "audio_export", "audiovisual_run"):
        assert "whistling" in run("info", model).lower()
    for model in ("detector_run", "detector_export"):
        assert "tiny_detector" in run("info", model)
    listed = run("runs", "audio_run", "audiovisual_run", "detector_run")
    assert all(name in listed for name in ("audio_run", "audiovisual_run", "detector_run"))


def test_the_stored_folds_give_the_stored_confidence_curves():
    with np.load("audio_run/confidence.npz") as stored:
        curves = np.split(stored["probabilities"], np.cumsum(stored["lengths"])[:-1])
        expected = dict(zip(stored["recordings"].tolist(), curves, strict=True))
    found = compute_confidence("audio_run", "birds").curves
    assert found.keys() == expected.keys()
    for recording, curve in expected.items():
        assert found[recording] == pytest.approx(curve, abs=FP32)


def test_stored_confidence_curves_steer_training():
    losses = []
    for out, changes in (("plain", []), ("steered", ["confidence_from=audio_run"])):
        trained = train_audio(load_config("tiny_crops", ["epochs=2", "folds=none", *changes]), load_paths(), out)
        losses.append([row["loss"] for row in read_rows(trained.folder / "history.csv")])
    assert losses[0] != losses[1]


def test_an_unfinished_run_resumes(released, run):
    run("--config", "tiny_crops", "--out", "unfinished_run")
    finished = load_file(released / "unfinished_run/weights/fold0.safetensors")
    np.testing.assert_equal(load_file("unfinished_run/weights/fold0.safetensors"), finished)
    # The checkpoint's weights were rounded, so a fold that starts again ends with other losses.
    losses = [{name: row[name] for name in ("epoch", "val_loss")} for row in read_rows("expected/resumed_history.csv")]
    assert_same_rows(read_rows("unfinished_run/history.csv"), losses, FP32)
    run("submit", "--model", "unfinished_run", "--out", "submission.csv", "--scores", "scores.csv")
    assert_same_table("scores.csv", "expected/resumed_run_scores.csv", FP32)


def test_an_audiovisual_run_identifies_and_evaluates_the_same(run):
    run("identify", "media", "--model", "audiovisual_run", "--out", "identified.csv")
    # Decoders of video differ in their last bits between processors.
    assert_same_table("identified.csv", "expected/identified.csv", 5 * FP32)
    assert {row["none_of_these"] for row in read_rows("identified.csv")} == {""}
    evaluation = evaluate_media(["audiovisual_run"], "media", "evaluation")
    metrics = {name: value for name, value in read_json("expected/audiovisual_metrics.json").items() if "_top" in name}
    assert cut_to(evaluation.figures, metrics) == metrics
    assert len(evaluation.disagreements(2)) == 1


def test_the_export_of_an_audiovisual_run_identifies_the_same(run):
    run("export", "--model", "audiovisual_run", "--out", "exported")
    run("identify", "media", "--model", "exported", "--out", "identified.csv")
    assert_same_table("identified.csv", "expected/identified.csv", 5 * FP32)


@pytest.mark.parametrize(("model", "tolerance", "pixels"), [("detector_run", FP32, 0.3), ("detector_export", INT8, 2)])
def test_a_detector_finds_the_same_boxes(model, tolerance, pixels, monkeypatch, run):
    monkeypatch.setattr(Boxes, "distinct", lambda boxes: boxes)  # that release listed every box of a bird
    run("detect", "photos", "--model", model, "--min-score", 0.25, "--out", "boxes")
    found, expected = (
        sorted(read_rows(table), key=lambda row: (row["file"], float(row["x"]) + float(row["y"])))
        for table in ("boxes/boxes.csv", f"expected/{model}_boxes.csv")
    )
    assert_same_rows(found, expected, pixels)
    assert_same_rows(found, [{"score": row["score"]} for row in expected], tolerance)


def test_a_detect_folder_is_replaced_only_when_asked(run, refused):
    command = ("detect", "photos/1.png", "--model", "detector_export", "--min-score", 0.25, "--out", "detected")
    assert "--overwrite" in refused(*command)
    run(*command, "--overwrite")
    assert [row["file"] for row in read_rows("detected/files.csv")] == ["1.png"]


def test_a_detect_folder_is_data_to_train_on():
    shutil.move("photos", "detected/images")  # the folder that it names is gone
    config = load_config("tiny_detector", ["epochs=1", "per_epoch=8"])
    trained = train_detector(config, load_paths("detected"), "round2")
    assert [species.code for species in trained.species] == ["bird"]
    assert read_rows(trained.folder / "skipped.csv") == []


def test_a_scan_gives_its_tables_again_without_its_audio(released, run):
    shutil.rmtree("drive")
    for folder in ("raven", "audacity"):
        shutil.rmtree(Path("scan", folder))
    for table in TABLES:
        Path("scan", table).unlink()
    run("tables", "scan", *SELECTION, "--format", "all")
    for table in (*(released / "scan" / name for name in TABLES), *released.glob("scan/raven/**/*.txt")):
        assert_same_table(table.relative_to(released), table)
    for labels in released.glob("scan/audacity/**/*.txt"):
        assert labels.relative_to(released).read_text("utf-8") == labels.read_text("utf-8")
    run("tables", "scan", *EVERY_SCORE)
    assert_same_table("scan/detections.csv", "expected/every_score.csv")


def test_a_scan_still_tells_edited_tables_from_its_own(run):
    Path("scan/files.csv").write_text("my notes")
    run("tables", "scan", *SELECTION)
    assert [path.read_text() for path in Path("scan").glob("*-edited-*")] == ["my notes"]


def test_a_moved_drive_is_not_read_again(released, run):
    Path("drive/hill/broken.wav").unlink()  # a skipped file is tried again each time
    assert "5 scanned before, 0 to scan" in run(*SCAN, *SELECTION, "--out", "scan")
    assert_same_table("scan/detections.csv", released / "scan/detections.csv")


def test_a_scan_grows_by_a_new_file_with_scores_like_its_stored_ones(run):
    Path("drive/hill/broken.wav").unlink()
    samples, rate_hz = soundfile.read("drive/étang/no clock.wav", dtype="int16")
    samples[-1] += 1  # other audio, to a scan that looks at contents
    soundfile.write("drive/new.wav", samples, rate_hz)
    assert "5 scanned before, 1 to scan" in run(*SCAN, *EVERY_SCORE, "--out", "scan")
    stored = read_rows("expected/every_score.csv")
    alike = [row | {"file": "new.wav"} for row in stored if row["file"] == "étang/no clock.wav"]
    found = read_rows("scan/detections.csv")
    # The new file's last window ends with the file, where the stored one was padded.
    found, expected = (
        [row for row in rows if row["file"] != "new.wav" or float(row["end_s"]) < len(samples) / rate_hz - 0.01]
        for rows in (found, stored + alike)
    )
    assert any(row["file"] == "new.wav" for row in found)
    assert scores_of(found) == pytest.approx(scores_of(expected), abs=INT8)


def test_shards_merge_into_the_whole_scan(released, run):
    run("merge", "shards", "--out", "whole", *SELECTION)
    assert_same_table("whole/files.csv", released / "scan/files.csv")
    assert_same_table("whole/detections.csv", released / "scan/detections.csv", 0.001)


def test_a_scan_is_reported_with_its_stored_species(run):
    run("report", "scan")
    page = Path("scan/report/index.html").read_text("utf-8")
    assert [name in page for name in ("Booming Demobird", "Rising Demobird", "Beaver Pond")] == [True] * 3
    assert "Whistling Demobird" not in page


def test_verdicts_give_the_same_counts_and_clips(run):
    run(*SCAN, "--out", "scan")  # tells the scan where its audio is now
    run("review", "scan", "verdicts.csv", "--out", "again", "--keep-speech")  # a demobird booms like a voice
    counts = [
        {name: row[name] for name in ("species_code", "right", "wrong")} for row in read_rows("review/thresholds.csv")
    ]
    assert_same_rows(read_rows("again/thresholds.csv"), counts)
    # Clips are numbered by time, and the release numbered them in the order of the verdicts.
    now, then = (
        sorted(read_rows(f"{folder}/clips.csv"), key=lambda row: (row["file"], float(row["start_s"])))
        for folder in ("again", "review")
    )
    paths = [
        (Path("again", new.pop("clip")), Path("review", old.pop("clip"))) for new, old in zip(now, then, strict=True)
    ]
    assert_same_rows(now, then)
    for pair in paths:
        found, expected = (soundfile.read(path)[0] for path in pair)
        # The release resampled each clip by itself, which bent its first and last milliseconds.
        np.testing.assert_allclose(found[200:-200], expected[200:-200], atol=0.001)


def test_a_reviews_thresholds_apply_to_the_scan(run):
    run("tables", "scan", "--species", "species.txt", "--thresholds", "review/thresholds.csv")
    (threshold,) = (float(row["threshold"]) for row in read_rows("review/thresholds.csv"))
    stored = [row for row in read_rows("expected/every_score.csv") if row["species_code"] == "booming"]
    kept = [row for row in read_rows("scan/detections.csv") if row["species_code"] == "booming"]
    assert_same_rows(kept, [row for row in stored if float(row["score"]) >= threshold])


def test_reviewed_and_model_labelled_clips_train():
    config = load_config("tiny_scenes", [*BRIEFLY, "reviewed=review", "pseudo_labels=pseudo_labels"])
    trained = train_audio(config, load_paths(), "round2")
    clips = [row for row in read_rows("review/clips.csv") if row["verdict"] == "right"]
    clips += read_rows("pseudo_labels/model_labels.csv")
    extra = [row["recording"] for row in read_rows(trained.folder / "folds.csv") if row["extra"] == "1"]
    assert sorted(extra) == sorted(f"{row['species_code']}/{Path(row['clip']).stem}" for row in clips)


def test_a_download_keeps_what_it_has_and_fetches_only_the_rest(released, run):
    with inaturalist() as fetched:
        run("download", "wanted.txt", "--source", "inaturalist", "--per-species", 3, "--out", "download")
    assert fetched == [4]  # it holds 1 and 3, and remembers that 2 is too short
    *kept, added = read_rows("download/train.csv")
    assert_same_rows(kept, read_rows(released / "download/train.csv"))
    assert added["filename"] == "Parus_major/iNat4.wav"
