"""What release 88ccbb6 stored opens whole, in another folder than it was made in."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from release_interface import cut_to, plain
from release_tables import assert_same_table, read_json, read_rows

from fieldmark.project import load_config, load_paths
from fieldmark.review.report import PAGE_DATA
from fieldmark.scan.store import open_store

FP32, INT8 = 0.002, 0.04
TABLES = ("detections.csv", "files.csv", "species.csv", "occupancy.csv")
SCAN = ("scan", "drive", "--model", "audio_export")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """It was made from the first release's recordings and models."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("stored_25d4980.tar.xz")) as archive:
        borrowed = [each for each in archive if each.name.startswith(("drive", "audio_export", "audio_run", "birds"))]
        archive.extractall(folder, borrowed, filter="data")
    with tarfile.open(Path(__file__).with_name("stored_88ccbb6.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy_as_its_owner(released, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(released, tmp_path / "copy"))
    monkeypatch.setenv("LOGNAME", "owner")


def test_configs_and_params_keep_their_values():
    expected = read_json("expected/settings.json")
    for name, pinned in expected["configs"].items():
        config = load_config(name, pinned["changes"])
        assert (config.kind, cut_to(plain(config), pinned["fields"])) == (pinned["kind"], pinned["fields"]), name
    assert cut_to(plain(load_paths()), expected["paths"]) == expected["paths"]


@pytest.mark.parametrize(("model", "tolerance"), [("run", FP32), ("audio_run", FP32), ("adapted", 2 * INT8)])
def test_a_model_submits_the_same(model, tolerance, run, fp32):
    shutil.copyfile("tuned.json", "audio_run/tuned.json")
    run("submit", "--model", model, "--data", "birds", "--out", "submission.csv", "--scores", "scores.csv")
    assert_same_table("scores.csv", f"expected/{model}_scores.csv", tolerance)
    assert_same_table("submission.csv", f"expected/{model}_submission.csv")


@pytest.mark.parametrize("scan", ["scan", "applied"])
def test_a_scan_gives_the_same_tables_from_its_verdicts_and_rules(released, scan, run):
    for command in (("tables", scan), ("review", scan, "verdicts.csv", "--overwrite", "--keep-speech")):
        printed = run(*command)
        assert "was edited" not in printed
        for table in TABLES:
            assert_same_table(f"{scan}/{table}", released / scan / table)
    assert "Stored 0 new verdicts" in printed
    with open_store(Path(scan)) as store:
        assert {verdict.note for verdict in store.verdicts.history()} == {"", "clear, «close»", "faint"}


def test_a_stored_rule_follows_its_site(run):
    run("tables", "scan", "--forget", "sites")
    assert [row["site"] for row in read_rows("scan/detections.csv") if row["species_code"] == "whistling"] == ["étang"]


def test_an_overridden_verdict_is_a_disagreement_unless_the_owner_overrode_it(run):
    run("tables", "disputed")
    listed = [(row["start_s"], row["who"], row["verdict"]) for row in read_rows("disputed/disagreements.csv")]
    assert listed == [("0.0", "first", "right"), ("0.0", "second", "wrong")]
    assert [row["start_s"] for row in read_rows("disputed/detections.csv") if row["verdict"]] == ["5.0"]


def test_an_old_copy_of_the_detections_adds_no_verdict(run):
    shutil.copyfile("scan/detections.csv", "copy.csv")
    assert "Stored 0 new verdicts" in run("review", "scan", "copy.csv", "--overwrite", "--keep-speech")


def test_shards_resume_and_merge(run):
    Path("drive/hill/broken.wav").unlink()  # a skipped file is tried again each time
    run("merge", "shards", "--out", "whole")
    assert_same_table("whole/detections.csv", "expected/merged.csv")
    assert ", 0 to scan" in run(*SCAN, "--shard", "1/2", "--out", "shards/1")


def test_a_report_keeps_its_clips_and_its_name_in_the_browser(run):
    def page():
        return json.loads(PAGE_DATA.findall(Path("scan/report/index.html").read_text("utf-8"))[0])

    before = page()
    run("report", "scan", "--keep-speech")  # its drive is not where the scan saw it
    assert page()["id"] == before["id"]
    assert {card["clip"] for card in before["cards"]} <= {card["clip"] for card in page()["cards"]}
