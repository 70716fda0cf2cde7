"""Store what release 88ccbb6 makes of generated data, and pin its interface. Only that release's code can run this.

    mkdir release path && git archive 88ccbb6 | tar -x -C release && ln -s ../release/src path/fieldmark
    PYTHONPATH=path:release python tests/release/make_fixtures_88ccbb6.py /srv/fieldmark-release

It starts from the first release's recordings and models, which its archive leaves out. It needs Chromium. Never make
the fixtures again to fix a failing test: they stand for files that users hold.
"""

import contextlib
import json
import os
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import fixture_tools as tools
from fixture_tools import HERE, fieldmark
from playwright.sync_api import sync_playwright
from release_inputs import write
from release_interface import plain

from fieldmark import project, schema
from fieldmark.review.filters import Filter
from fieldmark.review.session import Said, Session

BORROWED = ("drive", "audio_export", "audio_run", "birds", "sites.csv")
PUBLIC = {
    "schema": "AudioConfig FrontEnd Augment Scenes Soundscapes PostProcess AudiovisualConfig Sight DetectorConfig",
    "scan": "scan_audio TableOptions",
    "review.best_clips": "write_clips",
    "adapt.job": "adapt_model",
    "adapt.applying": "apply_model",
    "adapt.search": "search_scan",
    "identify": "identify_media",
    "detect": "detect_birds DetectOptions",
    "training.overview": "show_recordings",
    "submit": "write_submission",
    "evaluate": "evaluate_models",
    "tune": "tune_models",
    "export.job": "export_model",
    "bundle": "write_bundle",
    "kernel": "run_kernel score_test_set find_competition check_settings",
}
RESULTS = {
    "fieldmark.scan.scan_audio": "detections species files table",
    "fieldmark.identify.identify_media": "identifications",
    "fieldmark.detect.detect_birds": "boxes files",
    "fieldmark.kernel.score_test_set": "scores smooth threshold add_neighbours top_n write",
}
TINY_RUN = (
    "backbone=test_resnet pretrained=false drop_stages=3 neck=16 epochs=2 batch_size=8 n_folds=2 folds=0 workers=0 "
    "scenes.per_epoch=64 precision=fp32 front_end.rate_hz=8000 front_end.fmax_hz=4000 front_end.n_mels=32"
)
SCAN = "scan drive --model audio_export --sites sites.csv"
OWL = ("Strix varia", "Strix varia", "Barred Owl")


def listen_as_the_owner(scan):
    """Judge in the page of `open`: with a note, a correction, second thoughts within a second, and a rule."""
    session = Session(Path(scan))
    first, second, third, fourth, *_ = session.detections(Filter(species="booming", order="time"), 0)["cards"]
    for card, word, corrected, note in (
        (first, "right", None, "clear, «close»"),
        (second, "right", None, ""),
        (second, "wrong", None, ""),
        (third, "wrong", OWL, ""),
        (fourth, "wrong", None, ""),
        (fourth, "cleared", None, ""),
    ):
        session.judge(Said(card["recording"], card["window"], card["species"], word, corrected, note))
    session.rule(("whistling", "", ""), "Beaver Pond", active=True)
    session.follower.finish()


def listen_to_the_report(scan):
    """Judge in a browser, and keep both the file that it saves and what it remembers."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(Path(scan, "report/index.html").absolute().as_uri())
        page.fill("#listener", "colleague")
        page.locator("#progress").get_by_text("Rising Demobird").click()
        page.wait_for_selector("#cards[aria-busy=false]")
        for key in ("y", "n", "t", *"faint", "Enter"):
            page.keyboard.press(key)
            page.wait_for_function("() => waiting === 0")
        with page.expect_download() as download:
            page.locator("#save").click()
        download.value.save_as("verdicts.csv")
        write("browser.json", page.evaluate("JSON.stringify(localStorage)"))


def make_scans():
    fieldmark(f"{SCAN} --format all --out scan")
    listen_as_the_owner("scan")
    fieldmark("report scan --per-species 3 --keep-speech")
    listen_to_the_report("scan")
    fieldmark("review scan verdicts.csv --keep-speech")
    fieldmark("adapt --model audio_export --scan scan --out adapted")
    shutil.copytree("scan", "applied", ignore=shutil.ignore_patterns("report", "review", "survey_plots"))
    fieldmark("apply applied --model adapted")
    for number in (1, 2):
        fieldmark(f"{SCAN} --shard {number}/2 --out shards/{number}")
    fieldmark("merge shards --out merged")
    shutil.copyfile("merged/detections.csv", "expected/merged.csv")

    # Two listeners differ, where the release let the later file win. And the owner overrules one in the page.
    header = "file,start_s,end_s,species_code,verdict,who,when"
    row = "hill/H_20240501_053000.wav,{},booming,{},{},2024-06-0{}T12:00:00Z".format
    write("first.csv", header, row("0,5", "right", "first", 1), row("5,10", "wrong", "first", 1))
    write("second.csv", header, row("0,5", "wrong", "second", 2))
    shutil.move("merged", "disputed")
    for name in ("first", "second"):
        fieldmark(f"review disputed {name}.csv --out scratch --overwrite")
    session = Session(Path("disputed"))
    (card,) = (each for each in session.detections(Filter(verdict="wrong"), 0)["cards"] if each["start_s"] == 5)
    session.judge(Said(card["recording"], card["window"], card["species"], "right"))
    session.follower.finish()
    shutil.rmtree("scan/survey_plots")


def make_models():
    fieldmark("init")
    fieldmark(f"train --config laptop --data birds --out run --set {TINY_RUN}")
    Path("audio_run/tuned.json").unlink()
    fieldmark("tune --model audio_run --data birds")
    shutil.copyfile("audio_run/tuned.json", "tuned.json")
    for model in ("run", "audio_run", "adapted"):
        fieldmark(f"submit --model {model} --data birds --out scratch.csv --scores expected/{model}_scores.csv")
        Path("scratch.csv").replace(f"expected/{model}_submission.csv")
    configs = {}
    for name, value in runpy.run_path("configs.py").items():
        if isinstance(value, schema.Config):
            changes = ["teacher=run"] if getattr(value, "needs_teacher", False) else []
            config = project.load_config(name, changes)
            configs[name] = {"changes": changes, "kind": config.kind, "fields": plain(config)}
    write("expected/settings.json", json.dumps({"configs": configs, "paths": plain(project.load_paths())}))


def main(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        with tarfile.open(HERE / "stored_25d4980.tar.xz") as archive:
            archive.extractall(members=[each for each in archive if each.name.startswith(BORROWED)], filter="data")
        Path("expected").mkdir()
        make_scans()
        make_models()
        tools.write_archive("88ccbb6", without=(*BORROWED[:4], "scratch", "output"))
    shutil.rmtree(folder)
    tools.pin_interface("88ccbb6", PUBLIC, RESULTS)


if __name__ == "__main__":
    os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "LOGNAME": "owner"}
    main(Path(sys.argv[1]).absolute())
