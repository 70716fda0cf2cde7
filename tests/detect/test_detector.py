import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from generated_media import COLOURS, SMALL_DETECTOR, photo, save, write_coco, write_video
from helpers import rows_of, write
from PIL import Image

BIRD = photo(COLOURS["booming"], (10, 20, 50, 60))


def surest_box(folder, file):
    row = next(row for row in rows_of(f"{folder}/boxes.csv") if row["file"] == file)
    return np.array([row[name] for name in ("x", "y", "width", "height")], float)


def test_a_detector_learns_and_its_export_keeps_that(detector_run, discs, run):
    run("export", "--model", detector_run, "--out", "fast")
    for model in (detector_run, "fast"):
        assert "synthetically covered" in run(
            "evaluate", "--model", model, "--data", discs, "--out", "e", "--synthetic"
        )
        figures = json.loads(Path("e/metrics.json").read_text())
        assert min(figures["ap50"], figures["occluded_ap50"]) > 0.6
        assert figures["ap"] != figures["synthetic_covered_ap"]
        assert figures["false_boxes_per_bird_free_photo"] <= 0.5


def test_detect_gives_upright_boxes_species_pictures_and_data_to_train_on(detector_run, fused_run, discs, run, refused):
    (exif := Image.Exif())[0x0112] = 6
    save(BIRD, "in/upright.png")
    save(BIRD.transpose(Image.Transpose.ROTATE_90), "in/turned.png", exif=exif)
    save(BIRD.resize((3840, 2880)), "in/large.jpg")
    write_video("in/clip.mp4", [BIRD] * 21)
    write("in/broken.jpg", "x")
    command = ("detect", "in", "--model", detector_run, "--min-score", 0.25, "--out")
    run(*command, "out")
    upright = surest_box("out", "upright.png")
    assert upright == pytest.approx([10, 20, 40, 40], abs=14)
    assert (surest_box("out", "turned.png") == upright).all()
    assert surest_box("out", "large.jpg") / 40 == pytest.approx(upright, abs=2)
    assert {row["time_s"] for row in rows_of("out/boxes.csv") if row["file"] == "clip.mp4"} == {"0.5", "1.5"}
    assert rows_of("out/files.csv")[0]["status"] == "skipped"
    assert {each["image_id"] for each in json.loads(Path("out/coco_results.json").read_text())} == {2, 3, 4}
    assert Image.open("out/drawn/large.jpg.jpg").width == 1600
    assert "--overwrite" in refused(*command, "out")

    run(*command, "named", "--model", fused_run, "--crops")
    assert rows_of("named/boxes.csv")[0]["species_code"] == "booming"
    assert len(list(Path("named/crops").iterdir())) == len(rows_of("named/boxes.csv"))
    save(photo(None, None), "empty.png")
    assert "found no bird" in run(
        "identify", "empty.png", "--model", fused_run, "--model", detector_run, "--out", "i.csv"
    )
    quick = ("--config", "rtdetr_laptop", *SMALL_DETECTOR, "epochs=1", "per_epoch=8")
    assert "3 photos, model-labelled" in run(*quick, "more_data=out", "--data", discs)


def test_tiles_find_a_bird_that_the_whole_picture_hides(detector_run, run):
    save(photo(COLOURS["booming"], (100, 300, 160, 360), (768, 512)), "wide.png")
    run("detect", "wide.png", "--model", detector_run, "--out", "out", "--tile-px", 128, "--min-score", 0.25)
    x, y, width, height = surest_box("out", "wide.png")
    assert (x + width / 2, y + height / 2) == pytest.approx((130, 330), abs=30)


@pytest.mark.parametrize("architecture", ["rt_detr", "detr"])
def test_the_published_recipe_starts_from_a_local_folder(architecture, discs, run, refused):
    import transformers

    stages = {"hidden_sizes": [8, 8, 8, 8], "depths": [1] * 4, "embedding_size": 8, "out_indices": [2, 3, 4]}
    sizes = {"d_model": 32, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3, "num_queries": 10}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    backbone = transformers.AutoConfig.for_model("resnet" if architecture == "detr" else "rt_detr_resnet", **stages)
    config = transformers.AutoConfig.for_model(
        architecture, backbone_config=backbone, id2label={0: "cat", 1: "bird"}, **sizes
    )
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained("hub")
    command = ("--config", "rtdetr_r50_field", "--data", discs, "--set", "size_px=64", "epochs=1", "per_epoch=16")
    assert "weights=FOLDER" in refused(*command)
    assert "lacks model.safetensors" in refused(*command, f"weights={write('half/config.json', '{}').parent}")
    assert "unlearn" in run(*command, "weights=hub")
    shutil.move("output/rtdetr_r50_field", "moved")
    for model in ("hub", "moved"):
        run("detect", discs / "val/1.png", "--model", model, "--out", f"{model}_out", "--min-score", 0, "--size", 64)
        assert rows_of(f"{model}_out/files.csv")[0]["status"] == "ok"
    assert "2: cat, bird" in run("info", "moved")


def test_validation_photos_are_never_trained_on(refused):
    validation = write_coco(Path("data"), "val", 5)
    assert "for measuring" in refused("--config", "rtdetr_laptop", "--data", validation)
    assert "no COCO JSON to train on" in refused("--config", "rtdetr_laptop", "--data", "data")
