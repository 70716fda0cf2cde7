import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from generated_media import COLOURS, SMALL_SIGHT, photo, save
from helpers import rows_of

SCORES = ("score", "sight_score", "sound_score")


def assert_same_answers(run, sources, original, export):
    tables = []
    for model in (original, export):
        run("identify", *sources, "--model", model, "--out", "birds.csv")
        tables.append(sorted(rows_of("birds.csv"), key=lambda row: (row["file"], row["species_code"])))
    expected, found = ([[float(row.pop(name) or "nan") for name in SCORES] for row in rows] for rows in tables)
    assert np.array(found) == pytest.approx(np.array(expected), abs=0.005, nan_ok=True)
    expected, found = ([row for row in rows if row["rank"] == "1"] for rows in tables)
    assert found == expected != []


def test_an_export_answers_like_its_run(fused_run, fused_export, ssw60, run, fp32):
    stranger = save(photo(None), "empty.png")
    sources = [stranger, ssw60 / "images_inat/9.jpg", ssw60 / "video_ml/10.mp4", ssw60 / "audio_ml/11.wav"]
    assert_same_answers(run, sources, fused_run, fused_export)
    run("evaluate", "--model", fused_export, "--data", ssw60, "--out", "measured")
    metrics = json.loads(Path("measured/metrics.json").read_text())
    assert (metrics["sight_top1"], metrics["fused_top1"]) == (1, 1)
    assert "9 training photos" in metrics["training_data"][0]
    assert "other_models" not in metrics
    assert "audiovisual export" in run("runs", fused_export)
    run("scan", ssw60 / "audio_ml/11.wav", "--model", fused_export, "--out", "scan")
    assert rows_of("scan/files.csv")[0]["status"] == "ok"


def test_a_fine_tuned_convolutional_run_is_exported_after_its_photos_have_gone(run, fp32):
    for name, colour in COLOURS.items():
        for number in range(3):
            save(photo(colour, (10 + number, 10, 60, 60)), f"photos/{name}/{number}.png")
    changes = ("sight.backbone=test_resnet", "sight.frozen=false", "sight.zoom=false", "workers=0")
    run("--config", "photos_laptop", *SMALL_SIGHT, *changes, "--data", "photos", "--out", "tuned")
    Path("photos").rename("moved")
    assert "generated noise" in run("export", "--model", "tuned")
    assert_same_answers(run, ["moved/booming"], "tuned", "tuned_export")


@pytest.mark.parametrize("name", ["network0.onnx", "fusion.json", "known_photos.npz", "sound/network0.onnx"])
def test_a_changed_or_lost_file_is_noticed(name, fused_export, refused):
    file = shutil.copytree(fused_export, Path("export")) / name
    command = ("identify", save(photo(None), "x.png"), "--model", "export", "--out", "birds.csv")
    file.write_bytes(file.read_bytes() + b" ")
    assert "fingerprint" in refused(*command)
    file.unlink()
    assert f"has lost {file.name}" in refused(*command)
