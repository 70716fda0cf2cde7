import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import RATE_HZ, SMALL_SCENES, chorus, rows_of, write, write_sound
from playwright.sync_api import sync_playwright
from tiny_scans import add_file

from fieldmark.common.window_scores import sparse
from fieldmark.scan.store import open_store
from fieldmark.training import scenes

NAME = "=<img src=x onerror=alert(1)>\"&'.wav" if os.name != "nt" else "=&lt;b&gt;'.wav"
QUIET = (
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync",
    "--disable-component-update", "--mute-audio",
)  # fmt: skip


@pytest.fixture
def scanned(run, demo_export):
    write_sound(f"drive/{NAME}", chorus([0] * 8), RATE_HZ)
    write_sound("drive/pond/20240501_053000.ogg", chorus((1, 2)), RATE_HZ)
    write(f"drive/broken/{NAME}", "")
    run("scan", "drive", "--model", demo_export, "--out", "out")
    return rows_of("out/detections.csv")


@pytest.fixture
def page():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", "msedge"))), None)
    if program is None:
        pytest.skip("the report's test needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET).new_page(offline=True)


def test_a_listener_judges_by_keyboard_and_the_verdicts_reach_review(scanned, page, run):
    run("report", "out")
    troubles = []
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.goto(Path("out/report/index.html").absolute().as_uri())
    assert page.locator(".card").count() == 8
    assert page.locator(".where").first.text_content().startswith(NAME)
    assert f"broken/{NAME}" in page.locator("#problems").text_content()
    page.wait_for_function("document.querySelector('.card img').naturalWidth > 100")
    page.keyboard.press("Space")
    page.wait_for_function("player.duration > 4.9")
    assert troubles == []
    for key in ("y", "y", "y", "y", "y", "ArrowLeft", "u", "ArrowRight", "n", "ArrowDown", "y"):
        page.keyboard.press(key)
    assert page.locator("#hour .bars div:not(.unrecorded)").get_attribute("title").startswith("05: 1 in")
    page.reload()
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as("verdicts.csv")
    verdicts = rows_of("verdicts.csv")
    assert [row["verdict"] for row in verdicts] == ["right"] * 4 + ["wrong", "right"]
    assert verdicts[0]["file"] == f"'{NAME}"
    run("review", "out", "verdicts.csv")
    assert sorted(row["verdict"] for row in rows_of("out/review/clips.csv")) == ["right"] * 5 + ["wrong"]


def test_verdicts_become_thresholds_and_training_clips(scanned, data, run, refused, monkeypatch):
    own = sorted((row for row in scanned if row["file"] == f"'{NAME}"), key=lambda row: float(row["score"]))
    wrong = 1 + int(np.diff([float(row["score"]) for row in own]).argmax())
    lines = [
        f"{NAME};{row['start_s']};{row['end_s']};{row['species_code']};{'No' if at < wrong else 'YES'}"
        for at, row in enumerate(own)
    ]
    write("v.csv", "\n".join(["file;start_s;end_s;species_code;verdict", *lines]))
    run("review", "out", "v.csv", "--precision", 0.99, "--out", "review")
    assert "--overwrite" in refused("review", "out", "v.csv", "--out", "review")
    run("tables", "out", "--thresholds", "review/thresholds.csv")
    kept = [row for row in rows_of("out/detections.csv") if row["file"] == f"'{NAME}"]
    assert sorted(row["start_s"] for row in kept) == sorted(row["start_s"] for row in own[wrong:])

    clip = rows_of("review/clips.csv")[0]
    samples, rate_hz = soundfile.read(Path("review", clip["clip"]))
    source = chorus([0] * 8)[round(float(clip["start_s"]) * RATE_HZ) :][: 5 * RATE_HZ]
    resampled = np.interp(np.arange(len(source)) / RATE_HZ, np.arange(len(samples)) / rate_hz, samples)
    assert np.corrcoef(resampled, source)[0, 1] > 0.9

    examples, compose = [], scenes.SceneDataset.__getitem__
    monkeypatch.setattr(scenes.SceneDataset, "__getitem__", lambda *key: examples.append(compose(*key)) or examples[-1])
    changes = ("reviewed=review", "scenes.negative_p=1", "scenes.decoy_p=0")
    assert f"{wrong} are negatives" in run("--config", "laptop", "--data", data, *SMALL_SCENES, *changes)
    column = [row["species_code"] for row in rows_of("output/laptop/species.csv")].index(clip["species_code"])
    absent = np.array([(example["known"] > 0) & (example["target"] == 0) for example in examples])
    assert absent.any(axis=0).nonzero()[0].tolist() == [column]


def test_a_report_without_the_audio_or_without_detections_still_opens(scanned, run):
    shutil.rmtree("drive")
    assert "moved or changed" in run("report", "out")
    write("out/report/verdicts.csv", "mine")
    run("report", "out", "--min-score", 1)
    assert "Nothing reached" in Path("out/report/index.html").read_text("utf-8")
    assert Path("out/report/verdicts.csv").read_text() == "mine"


def test_the_page_stays_small_with_a_million_detections(scanned, page, run):
    rng = np.random.default_rng(0)
    with open_store(Path("out")) as store:
        for number in range(200):
            scores = sparse(rng.uniform(0.6, 1, (834, 6)), 0)
            clock = f"2024-05-{number % 28 + 1:02}T{number % 24:02}:00:00"
            add_file(store, f"site{number % 9}/{number}.wav", scores, 834, clock)
    run("report", "out")
    assert Path("out/report/index.html").stat().st_size < 100_000
    page.goto(Path("out/report/index.html").absolute().as_uri())
    assert "1,000,8" in page.locator("header").text_content()
    scores = [float(text) for text in page.locator(".card strong").all_text_contents()]
    assert (len(scores), min(scores) < 0.66, max(scores) > 0.95) == (20, True, True)
