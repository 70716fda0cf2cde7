"""`--overwrite` replaces our files, and costs neither the user's files nor a finished run."""

import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from faults import FAULTS, failing_at, visible_files
from helpers import RATE_HZ, chorus, rows_of, write, write_sound

from fieldmark.errors import UserError
from fieldmark.kernel import run_kernel
from fieldmark.media.audio_file import UnreadableAudio
from fieldmark.models import export_folder, run_writing
from fieldmark.training import pseudo_label

MINE = ("notes.txt", "weights/best.safetensors", "checkpoints/best.safetensors", "evaluation/talk/slide.png")


def add_files(folder, names):
    for name in names:
        write(Path(folder, name), "mine")
    return dict.fromkeys(names, b"mine")


def write_run(folder, content, folds):
    run_writing.start(folder)
    names = [*(f"weights/fold{fold}.safetensors" for fold in folds), "sound/run.json", "run.json"]
    for name in names:
        write(folder / name, content)
    return dict.fromkeys(names, content.encode())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_of_replacing_a_run_leaves_the_old_or_the_new(tmp_path, fault):
    new = write_run(tmp_path / "expected", "new", [0])
    for step in count():
        out = tmp_path / str(step)
        old = write_run(out, "old", [0, 1])
        mine = add_files(out, MINE)
        with failing_at(step, fault) as struck, run_writing.replacing_finished_run(out, overwrite=True) as folder:
            write_run(folder, "new", [0])
        found = visible_files(out)
        assert mine.items() <= found.items()
        assert found in (old | mine, new | mine) or (fault == "kill" and "run.json" not in found)
        was_finished = (out / run_writing.REPLACEMENT / "run.json").exists()
        run_writing.complete_replacement(out)
        assert visible_files(out) in ([new | mine] if was_finished else [old | mine, new | mine])
        if not struck:
            break
    assert visible_files(out) == new | mine
    assert not (out / run_writing.REPLACEMENT).exists()


def test_starting_an_unfinished_run_again_keeps_the_users_files():
    write_run(out := Path("run"), "old", [0])
    write(out / "checkpoints/fold_0.finished.safetensors", "old")
    mine = add_files(out, MINE)
    run_writing.start(out)
    assert visible_files(out) == mine


def test_a_bundle_keeps_the_users_files_and_drops_its_old_model(demo_run, demo_export, run):
    run("bundle", "--model", demo_run, "--out", "bundle", "--skip-wheels")
    mine = add_files("bundle", ["dataset-metadata.json", "wheels/own-1.0-py3-none-any.whl", "models/demo/notes.txt"])
    write("bundle/kaggle_kernel.ipynb", "edited")
    run("bundle", "--model", demo_export, "--out", "bundle", "--skip-wheels", "--overwrite")
    found = visible_files("bundle")
    assert mine.items() <= found.items()
    assert found["kaggle_kernel-kept-1.ipynb"] == b"edited"
    assert [name for name in found if name.startswith("models/demo/")] == ["models/demo/notes.txt"]
    assert sum("kept" in name for name in found) == 1


@pytest.mark.parametrize("value", [0.3, None])
def test_the_kernel_names_a_setting_that_it_lacks(value):
    with pytest.raises(UserError, match=r"no setting 'treshold'\. Did you mean 'threshold'"):
        run_kernel("input", "submission.csv", postprocess={"treshold": value})


def test_detect_keeps_the_users_images_and_drops_its_own(detector_run, discs, run):
    command = ("detect", *sorted(discs.rglob("*.png"))[:5], "--model", detector_run, "--out", "found")
    run(*command, "--crops", "--min-score", 0.1)
    assert any(Path("found/crops").iterdir())
    mine = add_files("found", ["crops/best.jpg", "drawn/for the paper/one.jpg"])
    run(*command, "--min-score", 1, "--overwrite")
    assert {name: content for name, content in visible_files("found").items() if "/" in name or "kept" in name} == mine


def test_an_export_keeps_the_users_files_and_tuning(demo_run, demo_export, run, monkeypatch):
    networks = [2]

    def export_quickly(run, folder, data, *, int8):
        export = replace(export_folder.open_export(demo_export), folder=folder, networks=networks[0])
        for file in export.files:
            shutil.copyfile(demo_export / file.name, file)
        return export_folder.finish(export)

    monkeypatch.setattr("fieldmark.export.audio.export_audio", export_quickly)
    command = ("export", "--model", demo_run, "--out", "fast", "--overwrite")
    run(*command)
    mine = add_files("fast", ["README.md", "evaluation/metrics.json", "network0 copy.onnx"])
    fingerprint = export_folder.open_export(Path("fast")).fingerprint
    tuned = write("fast/tuned.json", f'{{"entries": [{{"weights": {{"{fingerprint}": 1}}}}]}}').read_bytes()
    run(*command)
    assert (mine | {"tuned.json": tuned}).items() <= visible_files("fast").items()
    networks[0] = 1
    assert "no longer applies" in run(*command)
    found = visible_files("fast")
    assert found.keys() == {*mine, "tuned-kept-1.json", "export.json", "network0.onnx", "mel_filters.npz"}
    assert found["tuned-kept-1.json"] == tuned


def test_pseudo_labels_keep_the_users_clips(demo_export, run, refused, monkeypatch):
    audio = write_sound("dawn.wav", chorus())
    command = ("pseudo-label", audio, "--model", demo_export, "--out", "labels", "--min-score", 0.2, "--overwrite")
    run(*command)
    assert len(list(Path("labels/clips").iterdir())) > 1
    mine = add_files("labels", ["notes.txt", "clips/model_000001 good.flac", "clips/checked/model_000001.flac"])
    write_sound(audio, chorus((1,)))
    run(*command)
    found = visible_files("labels")
    assert found.keys() == {*mine, "model_labels.csv", "pseudo_labels.json", "clips/model_000000.flac"}

    def unplugged(*arguments):
        raise UnreadableAudio("it is gone")

    monkeypatch.setattr(pseudo_label, "cut_clips", unplugged)
    assert "left as it was" in refused(*command)
    assert visible_files("labels") == found


def test_an_import_that_fails_leaves_the_old_run(demo_run, data, run, refused, monkeypatch):
    from safetensors.torch import load_file, save_file

    weights = load_file(demo_run / "weights/fold0.safetensors")
    published = {name.removeprefix("backbone.").replace("head.", "fc."): each for name, each in weights.items()}
    save_file(published, "net_3.safetensors")
    shutil.copytree(demo_run, "run")
    mine = add_files("run", MINE)
    old = visible_files("run")
    command = ("import", "net_3.safetensors", "--config", "demo", "--data", data, "--out", "run", "--overwrite")

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("fieldmark.training.import_weights.write_weights", full_disk)
        assert "No space" in refused(*command)
    assert visible_files("run") == old
    run(*command)
    assert visible_files("run").keys() == {*mine, "run.json", "train.log", "weights/fold3.safetensors"} | {
        name for name in old if name.startswith("submission")
    }


def test_a_report_and_a_review_keep_the_users_files_among_their_clips(demo_export, run):
    def judge(verdict):
        write("v.csv", f"{header}\n1,dawn.wav,{row['start_s']},{row['end_s']},{row['species_code']},1,{verdict}\n")
        run("report", "scan")
        run("review", "scan", "v.csv", "--out", "review", "--overwrite", "--keep-speech")

    header = "format_version,file,start_s,end_s,species_code,score,verdict"
    write_sound("drive/dawn.wav", chorus(), RATE_HZ)
    run("scan", "drive", "--model", demo_export, "--out", "scan")
    row = rows_of("scan/detections.csv")[0]
    judge("right")
    in_report = add_files("scan/report", ["verdicts.csv", "clips/owl.mp3", "clips/best/0.mp3"])
    in_review = add_files("review", ["right/reviewed_000001 copy.flac", "wrong/odd/frog.flac"])
    judge("wrong")
    assert in_report.items() <= visible_files("scan/report").items()
    assert not any("kept" in name for name in visible_files("scan/report"))
    ours = {"review.json", "thresholds.csv", "clips.csv", "wrong/reviewed_000001.flac"}
    assert visible_files("review").keys() == {*in_review, *ours}
