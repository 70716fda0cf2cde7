import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from generated_media import COLOURS, SMALL_SIGHT, SMALL_SOUND, photo, save, write_video
from helpers import RATE_HZ, chorus, rows_of, write, write_sound
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fieldmark import run_audiovisual
from fieldmark.formats.media_sets import Ssw60
from fieldmark.identify.fusion import Fusion, fit_fusion
from fieldmark.media.images import bird_box, squared
from fieldmark.model_zoo import Backbone
from fieldmark.models.run_folder import kind_of

TRAIN = ("--config", "ssw60_laptop", *SMALL_SIGHT, *SMALL_SOUND)


def fingerprints(run):
    return [
        json.loads(Path(run, name).read_text())[key]
        for name, key in (("run.json", "fingerprint"), ("sound/run.json", "fingerprint"), ("fusion.json", "fusions"))
    ]


def test_nothing_of_the_test_split_reaches_training_or_the_fusion_fit(ssw60, fused_run, run):
    """Without its files and with other labels, the run is the same to the last bit."""
    copy = Path(shutil.copytree(ssw60, "data"))
    for part in ("images_inat", "audio_ml", "video_ml"):
        for number in (9, 10, 11):
            next(copy.glob(f"{part}/{number}.*")).write_text("not media")
        write(copy / f"{part}.csv", (copy / f"{part}.csv").read_text().replace("1,test", "2,test"))
    assert "left out" not in run(*TRAIN, "--data", copy, "--out", "run")
    assert fingerprints("run") == fingerprints(fused_run)


def test_the_published_stages_run_and_finished_ones_are_not_trained_again(ssw60, run, monkeypatch):
    small = ("sound.backbone=test_vit", "sound.pretrained=false", "sound.epochs=1", "finetune_epochs=1")
    command = ("--config", "ssw60_vit_b", *SMALL_SIGHT, *small, "train_on_frames=true", "--data", ssw60, "--out", "run")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_audiovisual, "_has_sound", lambda video: 1 / 0)
        run(*command)
    printed = run(*command)
    assert printed.count("Finished before") == 3
    assert printed.count("epoch  1/1") == 1
    assert "fused" in run("evaluate", "--model", "run", "--data", ssw60)


def test_the_fusion_is_fitted_before_any_network_trains_on_its_videos(fused_run):
    log = (fused_run / "train.log").read_text()
    assert log.index("Stage: fusion, fitted on 9 training videos") < log.index(
        "Stage: audio model, on the training videos"
    )
    assert not any("video" in row["recording"] for row in rows_of(fused_run / "sound_before_videos/folds.csv"))


def test_evaluate_reports_each_side_and_what_was_trained_on(ssw60, fused_run, run, refused):
    run("evaluate", "--model", fused_run, "--data", ssw60, "--out", "e")
    figures = json.loads(Path("e/metrics.json").read_text())
    assert (figures["sight_top1"], figures["fused_top1"], figures["files"]) == (1, 1, 3)
    assert figures["sound_top5"] == pytest.approx(2 / 3)  # one video has no sound track
    assert "9 training photos" in figures["training_data"][0]
    assert [row["sight_top1"] for row in rows_of("e/per_species.csv")] == ["1.0"] * 3
    assert "--threshold applies" in refused("evaluate", "--model", fused_run, "--data", ssw60, "--threshold", 0.5)


def test_identify_joins_runs_that_were_trained_apart(demo_export, run, refused):
    for name, colour in zip(("Booming_Demobird", "falling", "unheard"), COLOURS.values(), strict=True):
        for number in range(5):
            save(photo(colour, (10 + number, 10, 60 + number, 60)), f"photos/train/{name}/{number}.jpg")
    write("photos/train/falling/broken.jpg", "")
    assert "broken.jpg" in run("--config", "photos_laptop", *SMALL_SIGHT, "--data", "photos", "--out", "sight")
    red = photo(COLOURS["booming"], (12, 10, 62, 60))
    save(red, "mix/=photo.PNG")
    write_video("mix/sings.mp4", [red] * 5, chorus((0,)))
    write_video("mix/mute.mp4", [red] * 5)
    write_video("mix/hush.mp4", [red] * 5, np.zeros(5 * RATE_HZ))
    write_sound("mix/song.wav", chorus((3,)), RATE_HZ)
    write_sound("mix/silence.wav", np.zeros(RATE_HZ), RATE_HZ)
    write("mix/broken.mp4", "no video")
    run("identify", "mix", "--model", "sight", "--model", demo_export, "--out", "i.csv", "--cards", "cards")
    best = {row["file"]: row for row in rows_of("i.csv") if row["rank"] == "1"}
    assert best.pop("silence.wav")["unsure"] == "yes"
    assert {name: (row["common_name"].split()[0], row["decided_by"], row["note"]) for name, row in best.items()} == {
        "'=photo.PNG": ("Booming", "sight", ""),
        "sings.mp4": ("Booming", "sight and sound", ""),
        "mute.mp4": ("Booming", "sight", "no sound track"),
        "hush.mp4": ("Booming", "sight", "no known bird is heard"),
        "song.wav": ("Rising", "sound", ""),
    }
    assert best["mute.mp4"]["score"] == best["mute.mp4"]["sight_score"]
    assert [row["file"] for row in rows_of("i.skipped.csv")] == ["broken.mp4"]
    assert Image.open("cards/sings.mp4.png").width > 500
    Path("i.skipped.csv").write_text("my own notes")
    run("identify", "cards", "--model", "sight", "--out", "i.csv")
    assert Path("i.skipped-kept-1.csv").read_text() == "my own notes"
    assert "would be lost" in refused("identify", "mix", "--model", "sight", "--out", write("mine.csv", "a,b\n"))
    assert "for photos and videos" in refused("scan", "mix", "--model", "sight", "--out", "scan")
    assert kind_of(Path("sight")) == "audiovisual"


def test_the_real_headers_are_read_and_a_part_is_needed_only_where_it_is_used(tables, refused):
    for table in (tables / "ssw60").iterdir():
        write(f"data/{table.name.replace('.example', '')}", table.read_text("utf-8"))
    for part in ("images_nabirds", "video_ml"):
        Path("data", part).mkdir()
    ssw60 = Ssw60(Path("data"))
    assert (len(ssw60.species), ssw60.species[1].common_name) == (60, "Wood Duck")
    assert ssw60.assets("images_nabirds", "train")[0].path.name == "0233251e10054daa99e6b68369e143fb.jpg"
    assert "needs audio_ml, which" in refused(*TRAIN, "photos=nabirds", "--data", "data")


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_hub_weights_give_the_same_features_in_timm(name, monkeypatch):
    import timm
    import transformers

    kind, patch_px = (transformers.ViTModel, 16) if "vit" in name else (transformers.Dinov2Model, 14)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    theirs = kind(
        kind.config_class(**sizes, image_size=112, patch_size=patch_px, layer_norm_eps=1e-6, initializer_range=0.3)
    )
    theirs.eval().save_pretrained("hub")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k, embed_dim=24, depth=2, num_heads=2))
    backbone, pictures = Backbone(name, 3, (112, 112)), torch.randn(2, 3, 112, 112)
    (ours := backbone.build().eval()).load_state_dict(backbone.starting_weights(True, "hub"))
    assert torch.allclose(ours(pictures), theirs(pictures).last_hidden_state[:, 0], atol=1e-4)


def test_sound_breaks_a_tie_but_neither_noise_nor_a_stranger_overrules_sight():
    fusion, torn, sure = Fusion(), np.array([0.5, 0.45, 0.05]), np.array([0.98, 0.01, 0.01])
    assert fusion.fuse(torn, np.array([0.01, 0.9, 0.01])).argmax() == 1
    assert fusion.fuse(sure, np.array([0.01, 0.99, 0.01])).argmax() == 0
    assert fusion.fuse(torn, np.array([0.001, 0.1, 0.001])).tolist() == torn.tolist()
    assert fusion.fuse(np.array([0.9, 0.1, np.nan]), np.array([np.nan, 0.5, 0.5])).sum() == pytest.approx(1)
    published = Fusion(method="score", sound_weight=0.25)
    assert published.fuse(torn, np.array([0.1, 0.1, 0.2])) == pytest.approx([0.4375, 0.4, 0.1625])
    assert fusion.image_scores(np.array([[0, 0.1], [5, 0]])) == pytest.approx(fusion.image_scores(np.array([[5, 0]])))


def test_the_fit_finds_a_temperature_and_distrusts_a_useless_side():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (300, 1, 5))
    labels = (logits[:, 0] + rng.gumbel(size=(300, 5))).argmax(axis=1)
    fusion = fit_fusion(Fusion(), list(3 * logits), list(rng.uniform(0, 1, (300, 5))), labels)
    assert fusion.sight_temperature == pytest.approx(3, rel=0.2)
    assert fusion.sound_temperature > 3


@given(st.integers(0, 999), st.integers(1, 4000), st.integers(1, 4000))
def test_the_zoom_stays_inside_the_picture_and_holds_the_bird(seed, width, height):
    rng, size = np.random.default_rng(seed), np.array([width, height])
    row, column = rng.integers(0, 14, 2)
    attention, patches = np.full((16, 16), 1e-4), rng.normal(0, 0.05, (16, 16, 8))
    attention[row, column] = 1
    patches[row : row + 3, column : column + 3] += 1
    bird = np.array([column, row, column + 3, row + 3]) / 16 * np.tile(size, 2)
    for box in (bird_box(attention, patches, (width, height)), squared(bird, (width, height))):
        assert (np.diff([(0, 0), box[:2], bird[:2], bird[2:], box[2:], size], axis=0) >= -1e-6).all()
