"""`train --overwrite` keeps the finished run usable until the new one is finished."""

import json
import shutil
from pathlib import Path

import pytest
from faults import visible_files
from generated_media import SMALL_DETECTOR, SMALL_SIGHT, SMALL_SOUND
from helpers import write

from fieldmark.models import run_writing

KINDS = {
    "demo_run": ("data", "--config", "demo", "--set", "backbone=test_resnet", "epochs=2", "folds=0"),
    "detector_run": ("discs", "--config", "rtdetr_laptop", *SMALL_DETECTOR, "epochs=2", "per_epoch=16"),
    "fused_run": ("ssw60", "--config", "ssw60_laptop", *SMALL_SIGHT, *SMALL_SOUND),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_old_run_outlasts_an_interrupted_replacement_which_resumes(kind, request, run, refused, monkeypatch):
    data, *settings = KINDS[kind]
    command = (*settings, "seed=5", "--data", request.getfixturevalue(data), "--out", "run")
    shutil.copytree(request.getfixturevalue(kind), "run")
    mine = [write(f"run/{name}", "mine") for name in ("weights/notes.txt", "evaluation/notes.txt")]
    write("run/evaluation/metrics.json", "{}")
    write("run/tuned.json", '{"format_version": 1, "entries": []}')
    old = visible_files("run")
    save = run_writing.Checkpoint.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_writing, "TRAIN_TO_SAVE_TIME_RATIO", 0)
        patch.setattr(run_writing.Checkpoint, "save", lambda *arguments: save(*arguments) or 1 / 0)
        run(*command, "--overwrite")
    assert visible_files("run") == old
    assert "resumes its unfinished replacement" in refused(*command)

    assert "Resuming from step" in run(*command, "--overwrite")
    assert json.loads(Path("run/run.json").read_text())["config"]["seed"] == 5
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    found = visible_files("run")
    assert [name for name in found if "kept" in name] == ["tuned-kept-1.json"]
    assert not {"evaluation/metrics.json", "weights/fold1.safetensors"} & found.keys()
    assert not any(Path("run").glob(".fieldmark-re*")) and not any(Path("run").rglob("checkpoints"))
    run("info", "run")
