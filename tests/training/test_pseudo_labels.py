import json
import shutil
from pathlib import Path

from helpers import SMALL_SCENES, rows_of, write

from fieldmark.models.run_folder import open_run


def test_clips_carry_the_models_labels_into_training(demo_run, data, run, refused):
    write(Path(shutil.copytree(data / "extra_audio", "unlabelled"), "broken.wav"), "no")
    command = ("pseudo-label", "unlabelled", "--model", demo_run, "--out", "pseudo", "--per-species", 2)
    assert "broken.wav" in run(*command)
    rows = rows_of("pseudo/model_labels.csv")
    assert 6 <= len(rows) <= 12
    assert all(row["species_code"] == Path(row["file"]).parent.name for row in rows)
    assert "--overwrite" in refused(*command)

    manifest = json.loads(Path("pseudo/pseudo_labels.json").read_text())
    manifest["model_labelled_by"][0]["terms"] = "Not for sale"
    write("pseudo/pseudo_labels.json", json.dumps(manifest))
    training = ("--config", "laptop", "--data", data, "--out", "run", *SMALL_SCENES, "folds=0")
    assert f"{len(rows)} of the extra recordings are model-labelled" in run(*training, "pseudo_labels=pseudo")
    assert [row["fold"] for row in rows_of("run/folds.csv") if "model_" in row["recording"]] == [""] * len(rows)
    assert open_run("run").terms == "Not for sale"


def test_test_soundscapes_are_refused(demo_run, data, refused):
    assert "test soundscape" in refused("pseudo-label", data, "--model", demo_run, "--out", "pseudo")
