"""None of these, batches, published audio models and coordinates."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from generated_media import COLOURS, photo, save, write_video
from helpers import RATE_HZ, rows_of, tone, write, write_sound
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from stand_ins import publisher

from fieldmark.common.boxes import Boxes
from fieldmark.common.species import Species
from fieldmark.identify.fusion import Fusion
from fieldmark.identify.identifier import open_identifier
from fieldmark.identify.places import ExpectedSpecies, Places
from fieldmark.media.images import UnreadableImage
from fieldmark.models.vision.image_model import fit_known_photos

RED = photo(COLOURS["booming"], (18, 10, 68, 60))
STRANGER = Image.new("RGB", RED.size, (240, 240, 255))
IRELAND = ("--lat", 53, "--lon", "7.5 W")


def best_rows(table="birds.csv"):
    return {row["file"]: row for row in rows_of(table) if row["rank"] == "1"}


def cells(rows, *columns):
    return {name: tuple(row[column] for column in columns) for name, row in rows.items()}


@pytest.mark.parametrize("burst", [1, 10])
def test_the_threshold_keeps_new_photos_of_a_species_and_refuses_others_also_after_bursts(burst):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(8, 64))

    def photos_of(labels):
        return centres[labels] + rng.normal(0, 0.5, (len(labels), 64))

    labels = np.repeat(range(5), 50)
    features = np.repeat(photos_of(labels[::burst]), burst, axis=0) + rng.normal(0, 0.01, (250, 64))
    known = fit_known_photos(features, labels, 0.02)
    assert known.unknown(photos_of(labels)).mean() < 0.05
    assert known.unknown(photos_of(np.repeat([5, 6, 7], 50))).mean() > 0.95
    assert known.threshold < 0.8  # two photos of a species have that cosine on average
    videos = [photos_of(labels[[at, at]]) + rng.normal(0, 2, (2, 64)) for at in range(0, 250, 5)]
    lenient = fit_known_photos(features, labels, 0.02, videos)
    assert sum(known.unknown(frames).all() for frames in videos) > 10
    assert sum(lenient.unknown(frames).all() for frames in videos) == 1


def test_a_relative_of_a_known_species_is_a_near_miss_though_it_is_not_unknown():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(8, 64))
    centres[[1, 7]] = centres[[0, 2]] + rng.normal(0, [[0.3], [0.55]], (2, 64))  # of these, only 7 is unknown
    spread = np.array([0.5, 0.5, 0.3, 0.5, 0.8, 0.5, 0.5, 0.3])

    def photos_of(labels):
        return centres[labels] + rng.normal(size=(len(labels), 64)) * spread[labels, None]

    labels = np.repeat(range(7), 50)
    known = fit_known_photos(photos_of(labels), labels, 0.02)
    relatives = photos_of(np.full(100, 7))
    assert known.unknown(relatives).mean() < 0.1
    assert known.near_miss(relatives).mean() > 0.8
    assert known.near_miss(photos_of(labels)).mean() < 0.15


def test_a_model_without_two_relatives_doubts_a_relative_too():
    rng = np.random.default_rng(0)
    looks = rng.normal(size=(6, 200))
    labels = np.repeat(np.arange(6), 30)

    def photos_of(birds):
        return birds[labels] + rng.normal(0, 0.5, (len(labels), 200))

    known = fit_known_photos(photos_of(looks), labels, 0.02)
    assert known.near_miss(photos_of(looks + rng.normal(0, 1.4, looks.shape))).mean() > 0.8
    assert known.near_miss(photos_of(looks)).mean() < 0.05


def test_a_stranger_is_none_of_these_and_does_not_hide_a_brief_visit(fused_run, run, refused):
    save(RED, "feeder/known.jpg")
    save(STRANGER, "feeder/stranger.jpg")
    write_video("feeder/visit.mp4", [STRANGER] * 10 + [RED] * 10)
    write_video("feeder/nothing.mp4", [STRANGER] * 5)
    for name in ("a.CR2", "b.cr2", "notes"):
        write(f"feeder/{name}", "x")
    printed = run("identify", "feeder", "--model", fused_run, "--sure", 0, "--out", "birds.csv")
    assert cells(best_rows(), "none_of_these", "unsure") == {
        "known.jpg": ("no", "no"),
        "stranger.jpg": ("yes", "yes"),
        "visit.mp4": ("no", "no"),
        "nothing.mp4": ("yes", "yes"),
    }
    assert best_rows()["visit.mp4"]["species_code"] == "booming"
    assert "stranger.jpg: none of these" in printed
    assert "3 files are passed over for their extension: .cr2 (2), none (1)" in printed
    (shutil.copytree(fused_run, Path("copy")) / "known_photos.npz").unlink()
    assert "has lost its known_photos.npz" in refused("identify", "feeder", "--model", "copy", "--out", "birds.csv")


def test_detect_names_no_species_for_a_stranger(fused_run, run, monkeypatch):
    class OneBox:
        name = "one box"
        size_px = 64
        batch_size = 2

        def find_in_batch(self, images):
            return [Boxes(np.array([[18.0, 10, 68, 60]]), np.array([0.9]), np.array([0]), ("bird",))] * len(images)

    monkeypatch.setattr("fieldmark.detect.open_detector", lambda *arguments, **options: OneBox())
    save(RED, "feeder/known.jpg")
    save(STRANGER, "feeder/stranger.jpg")
    run("detect", "feeder", "--model", "some/detector", "--model", fused_run, "--out", "found")
    boxes = {row["file"]: row for row in rows_of("found/boxes.csv")}
    assert cells(boxes, "species_code", "none_of_these") == {
        "known.jpg": ("booming", "no"),
        "stranger.jpg": ("", "yes"),
    }


def test_batches_span_files_and_change_no_answer(fused_run, ssw60, fp32):
    paths = [
        ssw60 / "images_inat/9.jpg",
        write("broken.jpg", "x"),
        write_video("blue.mp4", [photo(COLOURS["falling"])] * 20),
        ssw60 / "audio_ml/9.wav",
        write_video("red.mp4", [RED] * 20),  # its two frames fall in different batches
        ssw60 / "images_inat/10.jpg",
        ssw60 / "images_inat/11.jpg",
    ]
    identifier = open_identifier([fused_run])
    singly = list(identifier.identify_all(paths))
    sizes = []
    model = identifier.image_model
    model.batch_size = 4
    model.network.backbone.patch_embed.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    together = list(identifier.identify_all(paths))
    assert sizes == [4, 4, 3, 3]  # each batch is searched for the bird, then classified
    assert isinstance(together.pop(1), UnreadableImage)
    del singly[1]
    for found, expected in zip(together, singly, strict=True):
        assert found.fused == pytest.approx(expected.fused, abs=1e-4)
        assert (found.notes, len(found.frame_scores)) == (expected.notes, len(expected.frame_scores))


def test_thousands_of_unheard_species_do_not_dilute_an_agreement():
    image = np.r_[0.7, np.full(19, 0.3 / 19), np.full(6500, np.nan)]
    audio = np.r_[0.8, np.full(6519, 1e-4)]
    assert Fusion().fuse(image, audio)[0] > 0.9


@pytest.mark.parametrize("name", ["birdnet-3", "perch-2"])
def test_a_named_model_names_the_bird_that_the_image_model_lacks(name, fused_export, run, tmp_path):
    write_video("clips/stranger.mp4", [STRANGER] * 5, tone(5, 1000, RATE_HZ))
    write_video("clips/engine.mp4", [RED] * 5, tone(5, 5000, RATE_HZ))
    with publisher(tmp_path / "publisher"):
        run("identify", "clips", "--model", fused_export, "--model", name, "--out", "birds.csv")
    best = best_rows()
    assert cells(best, "scientific_name", "decided_by", "unsure")["stranger.mp4"] == ("Turdus merula", "sound", "no")
    assert cells(best, "species_code", "decided_by")["engine.mp4"] == ("booming", "sight")
    assert "other sounds: Engine" in best["engine.mp4"]["note"]


def test_coordinates_set_species_aside_by_place_and_week(run, refused, tmp_path):
    write_sound("clips/robin.wav", tone(3, 2000))
    write_sound("clips/robin [42.4 -76.5].wav", tone(3, 2000))
    write_sound("clips/20240115_080000.wav", tone(3, 3000))
    write_sound("clips/20240715_080000.wav", tone(3, 3000))
    command = ("identify", "clips", "--model", "birdnet-3", "--out", "birds.csv")
    with publisher(tmp_path / "publisher"):
        run(*command, *IRELAND)
        best = best_rows()
        assert {name: row["common_name"] for name, row in best.items() if row["unsure"] == "no"} == {
            "robin [42.4 -76.5].wav": "American Robin",
            "20240715_080000.wav": "Barn Swallow",
        }
        assert "American Robin scores 0.88, but is unlikely here" in best["robin.wav"]["note"]
        assert "amerob" not in [row["species_code"] for row in rows_of("birds.csv") if row["file"] == "robin.wav"]
        run(*command, *IRELAND, "--allow", "American Robin")
        assert cells(best_rows(), "common_name", "unsure")["robin.wav"] == ("American Robin", "no")
        assert "longitude is missing" in refused(*command, "--lat", 53)
        assert "--lat and --lon" in refused(*command, "--allow", "all")


def test_a_photo_is_judged_by_its_own_date_and_position(tmp_path):
    exif = Image.Exif()
    exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = "2024:01:15 08:00:00"
    winter = save(RED, "winter.jpg", exif=exif)
    exif.get_ifd(IFD.GPSInfo).update(
        {GPS.GPSLatitude: (42, 24, 0), GPS.GPSLatitudeRef: "N", GPS.GPSLongitude: (76, 30, 0), GPS.GPSLongitudeRef: "W"}
    )
    abroad = save(RED, "abroad.jpg", exif=exif)
    species = [Species(name) for name in ("Eurasian_Blackbird", "American_Robin", "Barn_Swallow", "my_own_bird")]
    with publisher(tmp_path / "publisher"):
        expected = Places(53, -7.5).expected(species, "")
    assert expected(save(RED, "plain.png")).tolist() == [True, False, True, True]
    assert expected(winter).tolist() == [True, False, False, True]
    assert expected(abroad).tolist() == [False, True, False, True]


def test_a_file_keeps_its_row_and_card_where_no_species_is_likely(fused_export, run, monkeypatch):
    monkeypatch.setattr(ExpectedSpecies, "__call__", lambda self, path: np.zeros(3, bool))
    options = ("--species", write("list.txt", "booming\n"), "--cards", "cards", "--out", "birds.csv")
    printed = run("identify", write_video("x.mp4", [RED] * 5), "--model", fused_export, *options)
    (row,) = rows_of("birds.csv")
    assert (row["species_code"], row["unsure"]) == ("", "yes")
    assert "booming scores" in row["note"]
    assert "no species of the model is likely here" in printed
    assert Path("cards/x.mp4.png").is_file()
