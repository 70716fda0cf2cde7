"""Scans in the first format. tests/release opens one that the release itself wrote."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of
from tiny_scans import BIRDS, detected, record, stored_embeddings

from fieldmark.common.window_scores import sparse
from fieldmark.scan import database, file_identity
from fieldmark.scan.file_identity import read_probe
from fieldmark.scan.settings import describe
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import Verdict

FIRST_SCHEMA = """
CREATE TABLE scan (settings TEXT);
CREATE TABLE files (
    listed INT, name TEXT, path BLOB PRIMARY KEY, size INT, modified_ns INT, probe TEXT, status TEXT, seconds REAL,
    message TEXT, clock TEXT, windows INT, scores BLOB
);
PRAGMA user_version = 1;
"""
STORED = [("hill/x.wav", "299.0", "0.9"), ("pond/x.wav", "299.0", "0.7")]


@pytest.fixture
def first_format(model):
    """Its scores are not the audio's, so a table shows whether that was read again."""
    described = asdict(describe(model, "", 1.0))
    del described["source"]
    Path("out").mkdir()
    with closing(sqlite3.connect("out/scan.sqlite", isolation_level=None)) as old:
        old.executescript(FIRST_SCHEMA)
        settings = {"model": described, "root": Path("drive").absolute().as_posix(), "finished": True}
        old.execute("INSERT INTO scan VALUES (?)", [json.dumps(settings)])
        for seed, (name, _, score) in enumerate(STORED):
            path = record(f"drive/{name}", "b~", seed).absolute()
            scores = sparse(np.array([[0, float(score), 0]]), 299).tobytes()
            file = (name, os.fsencode(path), path.stat().st_size, path.stat().st_mtime_ns, read_probe(path).digest)
            old.execute("INSERT INTO files VALUES (1, ?, ?, ?, ?, ?, 'ok', 300, '', '', 300, ?)", (*file, scores))
        yield old


def scores():
    return detected("out", "file", "start_s", "score")


def test_it_follows_swapped_folders_with_no_audio_read(first_format, scan_tones, model, monkeypatch):
    monkeypatch.delattr(file_identity, "hash_file")
    scan_tones("drive")
    assert scores() == STORED
    shutil.move("drive/hill", "aside")
    shutil.move("drive/pond", "drive/hill")
    shutil.move("aside", "drive/pond")
    scan_tones("drive")
    assert [score for *_, score in scores()] == ["0.7", "0.9"]
    assert model.windows == 0


def test_it_gains_embeddings_and_faint_scores_on_request(first_format, scan_tones, run):
    assert "2 files have no scores under 0.01" in run("tables", "out", "--min-score", 0.002)
    assert "2 to scan" in scan_tones("drive", "--embeddings")
    assert [row[1:] for row in scores()] == [("0.0", "0.5"), ("1.0", "0.004")] * 2
    with open_store(Path("out")) as store:
        assert [stored_embeddings(store, file).shape for file in store.files()] == [(2, 4)] * 2


def test_a_copy_that_lost_the_dates_takes_the_drives_place(first_format, scan_tones):
    shutil.copytree("drive", "copy", copy_function=shutil.copyfile)
    scan_tones("copy")
    assert scores() == STORED


def test_its_verdicts_outlive_a_new_date(first_format, scan_tones):
    with open_store(Path("out")) as store:
        store.verdicts.add([Verdict(store.files()[0].content, 0, 1, BIRDS[0], "wrong")])
    os.utime("drive/hill/x.wav")
    assert "1 to scan" in scan_tones("drive")
    assert scores() == STORED[1:]


def test_a_damaged_row_and_a_read_error_are_scanned_again(first_format, scan_tones, run):
    first_format.execute("UPDATE files SET scores = x'00' WHERE name = 'hill/x.wav'")
    first_format.execute("UPDATE files SET status = 'partial', message = 'it could not be read (EIO)' WHERE rowid = 2")
    run("tables", "out")
    assert [row["status"] for row in rows_of("out/files.csv")] == ["skipped", "partial"]
    assert "2 to scan" in scan_tones("drive")


def test_it_opens_unchanged_in_a_folder_that_cannot_be_written(first_format, monkeypatch):
    monkeypatch.setattr(database.os, "access", lambda *_: False)
    before = Path("out/scan.sqlite").read_bytes()
    with open_store(Path("out")) as store:
        assert [len(store.scores(file)) for file in store.files()] == [1, 1]
    assert Path("out/scan.sqlite").read_bytes() == before
