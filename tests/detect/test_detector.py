import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from generated_media import COLOURS, SMALL_DETECTOR, photo, save, write_coco, write_detector, write_video
from helpers import rows_of, write
from PIL import Image

from fieldmark.models.registry import open_detector
from fieldmark.models.vision.detector import TorchDetector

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
    write_detector("hub", architecture)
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


@pytest.mark.parametrize("split", ["test", "valid", "Test2017"])
def test_roboflows_held_out_splits_are_known_by_their_folder(split, refused):
    write_coco(Path("data"), "train", 3)
    labels = write_coco(Path("data"), split, 3).rename(f"data/{split}/_annotations.coco.json")
    assert "for measuring" in refused("--config", "rtdetr_laptop", "--data", labels)
    assert "for measuring" in refused("--config", "rtdetr_laptop", "--data", "data", "--set", f"more_data={labels}")


def test_model_labels_of_test_photos_are_not_trained_on(detector_run, run):
    for split in ("train", "val", "test"):
        write_coco(Path("data"), split, 3)
    run("detect", "data", "--model", detector_run, "--out", "found", "--no-draw")
    quick = ("--config", "rtdetr_laptop", *SMALL_DETECTOR, "epochs=1", "per_epoch=8", "more_data=found")
    (warning,) = (line for line in run(*quick, "--data", "data").splitlines() if "not trained on" in line)
    assert "test/" in warning
    assert "train/" not in warning


def test_batches_give_the_boxes_of_single_photos(monkeypatch, run):
    write_detector("hub", "detr")
    for name, size in {"a": (96, 72), "b": (72, 96), "d": (96, 72), "e": (300, 200)}.items():
        save(BIRD.resize(size).rotate(ord(name)), f"in/{name}.png")
    write("in/c.jpg", "x")
    write_video("in/clip.mp4", [BIRD] * 21)
    command = ("detect", "in", "--model", "hub", "--min-score", 0, "--size", 64, "--precision", "fp32", "--no-draw")
    sizes = []
    find_in_batch = TorchDetector.find_in_batch

    def counting(self, images):
        sizes.append(len(images))
        return find_in_batch(self, images)

    monkeypatch.setattr(TorchDetector, "find_in_batch", counting)
    for tiling in ((), ("--tile-px", 128)):
        for batch_size in (1, 4):
            sizes.clear()
            monkeypatch.setattr("fieldmark.models.vision.detector.batch_size_for", lambda *_, size=batch_size: size)
            run(*command, *tiling, "--out", batch_size, "--overwrite")
            assert max(sizes) == batch_size
        assert rows_of("1/files.csv") == rows_of("4/files.csv")
        single, batched = ([(row["file"], float(row["x"])) for row in rows_of(f"{each}/boxes.csv")] for each in "14")
        assert len(single) > 5
        assert [name for name, _ in single] == [name for name, _ in batched]
        assert sorted(x for _, x in single) == pytest.approx(sorted(x for _, x in batched), abs=0.2)


def test_detect_needs_no_model(monkeypatch, fused_run, run):
    write_detector("hub", "detr")
    monkeypatch.setattr("fieldmark.detect.DEFAULT_DETECTOR", "hub")
    command = ("detect", save(BIRD, "bird.png"), "--min-score", 0, "--size", 64, "--out")
    assert "so this uses hub" in run(*command, "plain")
    run(*command, "named", "--model", fused_run)
    assert {row["none_of_these"] for row in rows_of("plain/boxes.csv")} == {""}
    assert {row["none_of_these"] for row in rows_of("named/boxes.csv")} <= {"yes", "no"}


@pytest.mark.parametrize("architecture", ["rt_detr", "detr"])
def test_a_pretrained_detector_exports_for_photos_of_any_shape(architecture, run, refused):
    write_detector("hub", architecture)
    command = ("export", "--model", "hub", "--size", 64)
    assert "Give --data DIR, or add --float" in refused(*command)
    run(*command, "--float")
    original = open_detector("hub", "cpu", 64, "fp32")
    exported = open_detector("hub_export")
    for size in ((96, 72), (60, 96)):
        expected, found = (detector.find(BIRD.resize(size)) for detector in (original, exported))
        assert found.scores == pytest.approx(expected.scores, abs=1e-4)
        assert np.sort(found.corners, axis=0) == pytest.approx(np.sort(expected.corners, axis=0), abs=0.05)
    write("photos/broken.jpg", "x")
    save(BIRD, "photos/bird.png")
    assert "on 1 image" in run(*command, "--data", "photos", "--out", "int8")
