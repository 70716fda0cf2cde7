"""The commands in the guides' `sh` blocks run in order, with small models and stand-ins for what they download."""

import re
import shlex
import shutil
from pathlib import Path

import generated_media as media
import pytest
from download.test_download import server  # noqa: F401
from helpers import ROOT, rows_of, tone, write, write_small_configs, write_sound
from stand_ins import publisher


@pytest.fixture
def follow(run):
    def following(guide, steps=slice(None)):
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/guide-{guide}.md").read_text("utf-8"), re.DOTALL)
        commands = [shlex.split(line) for block in blocks[steps] for line in block.splitlines()]
        assert {command[0] for command in commands} == {"fieldmark"}
        return "".join(run(*command[1:]) for command in commands)

    return following


def test_the_kaggle_guide(follow, demo_run, data, monkeypatch):
    shutil.copytree(demo_run, "output/demo")
    shutil.copytree(data, "output/demo_data")
    write_small_configs(demo=["epochs=1"])
    monkeypatch.setattr("fieldmark.bundle._download", lambda *_: None)
    printed = follow("kaggle")
    for line in ("seed=1", "Wrote curves for 78 of 78", "50 Cornell Birdcall rows", "with 1 model: demo_export"):
        assert line in printed


def test_the_survey_guide(follow, server, tmp_path, monkeypatch):  # noqa: F811
    def press_ctrl_c(session):
        raise KeyboardInterrupt

    monkeypatch.setattr("webbrowser.open", (opened := []).append)
    monkeypatch.setattr("fieldmark.review.session.Session.keep_up", press_ctrl_c)
    write("species.txt", "Turdus merula\nParus major\n")
    follow("survey", slice(1))
    write_sound("recorders/pond/20240501_053000.wav", tone(6, 1000))
    with publisher(tmp_path / "publisher"):
        printed = follow("survey", slice(1, None))
    assert len(rows_of("season/files.csv")) > 3
    assert opened[0].startswith("http://127.0.0.1:")
    assert "Wrote season/client_report.html" in printed
    assert Path("season/survey_plots/species_by_site.png").is_file()
    assert "Eurasian Blackbird" in Path("season/client_report.html").read_text("utf-8")


def test_the_feeder_guide(follow):
    for name, colour in media.COLOURS.items():
        for number in range(8):
            photo = media.photo(colour, (10 + number, 10, 60 + number, 60))
            media.save(photo, f"my_photos/{'train' if number else 'test'}/{name}/{number}.jpg")
    media.save(media.photo(media.COLOURS["falling"]), "feeder/20260514_073200.jpg")
    media.write_detector("facebook/detr-resnet-50", "detr")
    write_small_configs(photos_laptop=media.SMALL_SIGHT[1:])
    follow("feeder")
    assert Path("visits/visits.html").is_file()
    assert [rows_of("birds.csv")[0][name] for name in ("species_code", "time")] == ["falling", "2026-05-14T07:32:00"]
    assert Path("cards/20260514_073200.jpg.png").is_file()
