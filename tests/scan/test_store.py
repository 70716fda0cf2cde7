"""What a scan remembers, and what it keeps beside its scores: embeddings, verdicts and an adapted model."""

import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import rows_of, write, write_sound
from tiny_scans import BIRDS, RATE_HZ, detected, record, song, stored_embeddings

from fieldmark.common.species import Species
from fieldmark.models.adapted import AdaptedPredictor
from fieldmark.postprocess import smooth
from fieldmark.scan import adaptation, outputs, scan_audio
from fieldmark.scan import store as stores
from fieldmark.scan.options import TableOptions
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere, Verdict
from fieldmark.schema import PostProcess

BLACKBIRD, ROBIN, TIT = BIRDS
OWL = Species("tawowl1", "Strix aluco", "Tawny Owl")


def codes():
    return [code for (code,) in detected("out", "species_code")]


def judge(*claims):
    with open_store(Path("out")) as store:
        store.verdicts.add(Verdict(store.files()[0].content, *claim) for claim in claims)


def test_options_are_remembered_until_they_are_forgotten(scan_tones, run):
    record("drive/x.wav", "BRT")
    never = write("thresholds.csv", "species_code,threshold\nTurdus merula_Eurasian Blackbird,never\n")
    scan_tones("drive", "--thresholds", never, "--species", write("list.txt", "eurbla\neurrob1"), "--overlap", 0.2)
    assert set(codes()) == {"eurrob1"}
    printed = scan_tones("drive")
    assert "Using --overlap 0.2 as before" in printed
    assert "Using --thresholds, --species as before" in printed
    run("tables", "out")
    assert set(codes()) == {"eurrob1"}
    run("tables", "out", "--forget", "species")
    assert set(codes()) == {"eurrob1", "gretit1"}
    run("tables", "out", "--forget", "all")
    assert len(set(codes())) == 3


def test_a_command_that_fails_keeps_none_of_its_options(scan_tones, run, refused, monkeypatch):
    def full_disk(findings, path):
        raise OSError(28, "No space left on device")

    record("drive/x.wav", "bR")
    scan_tones("drive")
    before = rows_of("out/detections.csv")
    options = ("--min-score", 0.7, "--sites", write("sites.csv", "folder,site\n.,Pond\n"), "--format", "occupancy")
    with monkeypatch.context() as patch:
        patch.setitem(outputs.FORMATS, "occupancy", {"occupancy.csv": full_disk})
        assert "No space" in refused("tables", "out", *options)
        assert "No space" in refused("scan", "drive", "--out", "out", *options)
    assert rows_of("out/detections.csv") == before
    run("tables", "out")
    assert rows_of("out/detections.csv") == before


def test_a_channel_is_picked_remembered_and_never_mixed(scan_tones, refused):
    write_sound("drive/x.wav", np.c_[song("B"), song("R")], RATE_HZ)
    scan_tones("drive", "--channel", 2)
    write_sound("drive/y.wav", np.c_[song("B"), song("T")], RATE_HZ)
    assert "--channel 2 as before" in scan_tones("drive")
    assert codes() == ["eurrob1", "gretit1"]
    assert "channel 2" in refused("scan", "drive", "--out", "out", "--channel", 1)


def test_smoothing_is_that_of_evaluate_in_every_cell(scan_tones, model):
    notes = "B-b~~R-R-t"
    model.postprocess = PostProcess(smoothing=0.6)
    record("drive/x.wav", notes)
    scan_tones("drive", "--min-score", 0.001)
    expected = smooth(model.predict(song(notes).reshape(-1, RATE_HZ)).probabilities, model.postprocess)
    table = np.zeros_like(expected)
    for start_s, code, score in detected("out", "start_s", "species_code", "score"):
        table[int(float(start_s)), [bird.code for bird in BIRDS].index(code)] = score
    assert table == pytest.approx(expected, abs=1e-4)


def test_occupancy_is_na_for_a_dead_microphone_and_a_species_switched_off(scan_tones):
    record("drive/20240501_053000.wav", "b")
    record("drive/20240502_053000.wav", "  ")
    record("drive/20240503_053000.wav", "-")
    never = write("thresholds.csv", "species_code,threshold\ngretit1,never\n")
    scan_tones("drive", "--format", "occupancy", "--thresholds", never)
    assert [row["detected"] for row in rows_of("out/occupancy.csv")] == ["1", "0", "NA", *["NA"] * 3, "0", "0", "NA"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names or pipes")
def test_odd_files_are_scanned_or_named(scan_tones):
    record("drive/two\rlines.wav", "b")
    record("drive/x.flac", "r").rename("drive/data")
    os.mkfifo("drive/pipe.wav")
    printed = scan_tones("drive")
    assert detected() == [("two\rlines.wav", "0.0", "eurbla")]
    assert "pipe.wav is a pipe" in printed
    assert "an unknown extension, and will be left out: data" in printed
    scan_tones("drive", "drive/data", "drive/pipe.wav")
    assert [row["status"] for row in rows_of("out/files.csv")] == ["ok", "skipped", "ok"]


def test_damage_has_a_way_out(scan_tones, run, refused):
    record("drive/x.wav", "b")
    record("drive/y.wav", "r")
    scan_tones("drive")
    write("out/.fieldmark-files.json", "{")
    run("tables", "out")
    assert not list(Path("out").glob("*edited*"))
    with closing(sqlite3.connect("out/scan.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE scores SET data = x'0102030405060708090a0b' WHERE recording = 1")
        Path("drive").rename("unplugged")
        assert "scores are damaged" in run("tables", "out")
        assert database.execute("SELECT count(*) FROM scores WHERE recording = 1").fetchone()[0]
        Path("unplugged").rename("drive")
        assert "scores were damaged" in run("tables", "out")
        assert len(codes()) == 1
        assert "1 to scan" in scan_tones("drive")
        assert codes() == ["eurbla", "eurrob1"]
        database.execute("UPDATE documents SET json = '[1' WHERE name = 'settings'")
    assert "scan into a new folder" in refused("tables", "out")


@pytest.mark.parametrize(
    "change",
    [
        "recordings SET windows = 'x'",
        "recordings SET content = NULL",
        "recordings SET status = NULL",
        "placements SET gaps = x'01'",
        "placements SET recording = 77",
    ],
)
def test_a_damaged_row_is_named_and_the_tables_stay(scan_tones, refused, change):
    record("drive/x.wav", "b")
    scan_tones("drive")
    with closing(sqlite3.connect("out/scan.sqlite", isolation_level=None)) as database:
        database.execute(f"UPDATE {change}")
    assert f"row 1 of its {change.split()[0]}" in refused("tables", "out")
    assert "scan into a new folder" in refused("scan", "drive", "--out", "out")
    assert codes() == ["eurbla"]


def test_an_interrupted_first_scan_remembers_to_leave_embeddings_out(scan_tones, model, refused, monkeypatch):
    def unplug(*_, **__):
        raise OSError("unplugged")

    record("drive/x.wav", "b")
    with monkeypatch.context() as patch:
        patch.setattr("fieldmark.scan.write_tables", unplug)
        refused("scan", "drive", "--no-embeddings", "--model", model.name, "--out", "out")
    record("drive/y.wav", "r")
    scan_tones("drive")
    with open_store(Path("out")) as store:
        assert [file.embedded for file in store.files()] == [False, False]


def test_embeddings_are_kept_left_out_or_added_later(scan_tones):
    record("drive/x.wav", "b R")
    scan_tones("drive", "--no-embeddings")
    assert "0 to scan" in scan_tones("drive")
    with open_store(Path("out")) as store:
        assert not list(store.embedded_blocks(store.files()[0]))
    assert "1 to scan" in scan_tones("drive", "--embeddings")
    with open_store(Path("out")) as store:
        expected = np.array([[0.5, 0, 0, 0.5], [0, 0, 0, 0], [0, 0.8, 0, 0.8]])
        assert stored_embeddings(store, store.files()[0]) == pytest.approx(expected, abs=0.003)


def test_verdicts_reach_every_table_and_outlive_a_renamed_folder(scan_tones, run):
    record("drive/20240501_053000.wav", "BBB~R")
    scan_tones("drive", "--format", "all")
    by_birdnet = Species("Turdus merula_Eurasian Blackbird", "Turdus merula", "Eurasian Blackbird")
    judge((0, 1, by_birdnet, "wrong"), (1, 2, BLACKBIRD, "wrong", OWL), (2, 3, BLACKBIRD, "unsure"))
    judge((3, 4, BLACKBIRD, "right"), (4, 5, ROBIN, "wrong"), (4, 5, ROBIN, "cleared"))
    Path("drive").rename("renamed")
    scan_tones("renamed")
    assert detected("out", "start_s", "species_code", "score", "verdict") == [
        ("1.0", "tawowl1", "0.0", "right"),
        ("2.0", "eurbla", "0.8", ""),
        ("3.0", "eurbla", "0.004", "right"),
        ("4.0", "eurrob1", "0.8", ""),
    ]
    assert [row["Start (s)"] for row in rows_of("out/birdnet.csv")] == ["1.0", "2.0", "3.0", "4.0"]
    assert [row["detections"] for row in rows_of("out/occupancy.csv")] == ["2", "1", "0", "1"]
    with open_store(Path("out")) as store:
        store.verdicts.add_rule(NeverHere(BLACKBIRD, "renamed"))
        store.verdicts.add_rule(NeverHere(ROBIN, "elsewhere"))
        assert len(store.verdicts.history()) == 6
    run("tables", "out")
    assert codes() == ["tawowl1", "eurbla", "eurrob1"]
    judge((0, 1, BLACKBIRD, "right"))
    run("tables", "out", "--min-score", 1)
    assert detected("out", "start_s") == [("0.0",), ("1.0",), ("3.0",)]


def test_a_verdict_on_other_seconds_reaches_the_windows_within(scan_tones, run):
    record("drive/x.wav", "bBbrrr")
    scan_tones("drive")
    judge((0, 3, BLACKBIRD, "right"), (2.8, 5.2, ROBIN, "wrong"))
    run("tables", "out")
    assert detected("out", "start_s", "verdict") == [("0.0", ""), ("1.0", "right"), ("2.0", ""), ("5.0", "")]


def test_a_page_reads_and_judges_while_a_scan_writes(scan_tones, model, monkeypatch):
    def listen():
        with open_store(Path("out")) as store:
            seen.append(len(store.files()))
            store.verdicts.add(Verdict(file.content, 0, 1, BLACKBIRD, "right") for file in store.files()[:1])

    seen = []
    for number in range(8):
        record(f"drive/{number}.wav", "b", number)
    monkeypatch.setattr(stores, "COMMIT_EVERY_S", 0)
    model.before_batch = listen
    scan_tones("drive")
    assert 0 < max(seen) < 8
    assert ("right",) in detected("out", "verdict")


def test_an_adapted_model_needs_no_audio_follows_new_files_and_can_be_undone(scan_tones, model, monkeypatch):
    def robins_are_owls(probabilities, embeddings):
        return np.c_[probabilities * [1, 0, 1], embeddings[:, 1]]

    record("drive/x.wav", "b R")
    scan_tones("drive")
    Path("drive").rename("pocket")
    manifest = SimpleNamespace(
        name="owls", fingerprint="owls", licence="", species=(*BIRDS, OWL), postprocess=model.postprocess
    )
    Path("owls").mkdir()
    head = SimpleNamespace(apply=robins_are_owls, columns=[1, 3])
    owls = AdaptedPredictor(Path("owls"), manifest, head, model)
    adaptation.adapt_scan("out", owls)
    assert codes() == ["eurbla", "tawowl1"]
    shutil.move("pocket", "drive")
    record("drive/y.wav", "r")
    stored = SimpleNamespace(learnt_from=["owls"], describe=lambda: manifest, open_audio_model=lambda *_: owls)
    monkeypatch.setattr(adaptation, "recognise", lambda _: stored)
    scan_tones("drive")
    assert codes() == ["eurbla", "tawowl1", "tawowl1"]
    adaptation.undo_adaptation("out")
    assert codes() == ["eurbla", "eurrob1", "eurrob1"]
    with open_store(Path("out")) as store:
        assert not store.recordings_in(1)


def test_scan_audio_returns_its_tables(model):
    record("drive/20240501_053000.wav", "bR")
    options = TableOptions(min_score=0.6, formats=["occupancy"])
    result = scan_audio(["drive"], "tones", "out", options)
    assert result.detections[["species_code", "score"]].to_numpy().tolist() == [["eurrob1", 0.8]]
    assert result.files["seconds"].tolist() == [2]
    assert result.table("occupancy")["detected"].tolist() == [0, 1, 0]
    assert len(scan_audio(["drive"], "tones", "out", replace(options, min_score=0.4)).detections) == 2
