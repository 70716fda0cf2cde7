import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import crowsetta
import numpy as np
import pytest
from helpers import RATE_HZ, chorus, rows_of, write, write_sound
from tiny_scans import stored_embeddings

from fieldmark.scan import store


@pytest.fixture
def scan(run, demo_export):
    def scanning(*options, source="drive", out="out"):
        printed = run("scan", source, "--model", demo_export, "--out", out, *options)
        return rows_of(f"{out}/detections.csv"), {row["file"]: row for row in rows_of(f"{out}/files.csv")}, printed

    return scanning


def heard(rows, file):
    return {(row["start_s"], row["species_code"]): float(row["score"]) for row in rows if row["file"] == file}


def test_everyday_variants_give_the_clean_result_or_a_message(scan):
    x = chorus()
    wav = write_sound("drive/clean.wav", x, RATE_HZ).read_bytes()
    same = {
        "a/rec.flac": x, "b/Mésange #1 [50%].WAV": np.c_[x, -x], "dead_left.aiff": np.c_[0 * x, x],
        "offset.wav": x + 0.2,
        "lossy.ogg": x,
        "tail.wav": np.r_[x, np.zeros(50)],
    }  # fmt: skip
    for name, samples in same.items():
        write_sound(f"drive/{name}", samples, RATE_HZ)
    write_sound("drive/b/rec.flac", 0 * x, RATE_HZ)
    write_sound("drive/short.wav", x[:RATE_HZ], RATE_HZ)
    write_sound("drive/narrow.wav", x, 8000)
    for name, content in {
        "cut.wav": wav[: len(wav) // 2], "unfinished.wav": wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:],
        "empty.wav": b"", "page.mp3": b"<html>503</html>", "header.wav": wav[:44],
        "._clean.wav": bytes(99), "CONFIG.TXT": b"x",
    }.items():  # fmt: skip
        Path("drive", name).write_bytes(content)
    rows, files, _ = scan()
    clean = heard(rows, "clean.wav")
    assert len(clean) >= 3
    for name in (*same, "unfinished.wav"):
        assert heard(rows, name) == pytest.approx(clean, abs=0.15), name
    assert not heard(rows, "b/rec.flac")
    assert {name: row["status"] for name, row in files.items()} == {
        **dict.fromkeys([*same, "clean.wav", "b/rec.flac", "narrow.wav"], "ok"),
        **dict.fromkeys(["short.wav", "cut.wav", "unfinished.wav"], "partial"),
        **dict.fromkeys(["empty.wav", "page.mp3", "header.wav"], "skipped"),
    }
    assert "digital silence" in files.pop("b/rec.flac")["message"]
    assert "nothing above 4,000 Hz" in files.pop("narrow.wav")["message"]
    assert all(bool(row["message"]) == (row["status"] != "ok") for row in files.values())


def test_the_last_short_window_counts_and_overlap_and_merging_work(scan):
    write_sound("drive/x.wav", chorus((0, 0, 0))[: round(13.5 * RATE_HZ)], RATE_HZ)
    spans = [(float(row["start_s"]), float(row["end_s"])) for row in scan()[0]]
    assert spans == [(0, 5), (5, 10), (8.5, 13.5)]
    assert [(row["start_s"], row["end_s"]) for row in scan("--merge")[0]] == [("0.0", "13.5")]
    assert {float(row["start_s"]) for row in scan("--overlap", 2, "--min-score", 0.05, out="lap")[0]} == {0, 3, 6, 8.5}


def test_only_new_and_changed_files_are_read_again(scan, run, monkeypatch):
    for name in "abc":
        write_sound(f"drive/{name}.wav", chorus(), RATE_HZ)
    first = scan()[0]
    write_sound("drive/b.wav", chorus((3, 3)), RATE_HZ)
    write_sound("drive/d.wav", chorus((2,)), RATE_HZ)
    rows, _, printed = scan()
    assert "2 scanned before, 2 to scan" in printed
    assert first != rows == scan(out="fresh")[0]

    monkeypatch.delattr("fieldmark.scan.workers.Decoder")
    Path("drive").rename("elsewhere")
    assert heard(scan(source="elsewhere")[0], "b.wav") == heard(rows, "b.wav")
    shutil.rmtree("elsewhere")
    run("tables", "out", "--species", write("list.txt", rows[0]["common_name"]), "--min-score", 0.02)
    assert {row["species_code"] for row in rows_of("out/detections.csv")} == {rows[0]["species_code"]}
    printed = run("tables", "out", "--min-score", 1)
    assert "The highest score was 0." in printed
    assert "Using --species as before" in printed


def test_a_folder_takes_one_model_one_window_and_one_command(scan, demo_run, demo_export, refused):
    write_sound("drive/x.wav", chorus(), RATE_HZ)
    before = scan()[0]
    command = ("scan", "drive", "--model", demo_export, "--out")
    assert "another model" in refused("scan", "drive", "--model", demo_run, "--out", "out")
    assert "other windows" in refused(*command, "out", "--overlap", 1)
    assert "Did you mean 'raven'" in refused(*command, "out", "--format", "ravn")
    with store.open_store(Path("out"), exclusive=True):
        assert "Another command" in refused(*command, "out")
    assert "is no scan" in refused(*command, write("mine/files.csv", "mine").parent)
    assert rows_of("out/detections.csv") == before
    with sqlite3.connect("out/scan.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer fieldmark" in refused("tables", "out")


def test_a_scan_killed_at_random_moments_ends_like_an_unbroken_one(scan, demo_export):
    for number in range(40):
        write_sound(f"drive/{number}.flac", chorus(range(number, number + 4)) * (1 - number / 200), RATE_HZ)
    script = (
        "import sys; from fieldmark import cli; from fieldmark.scan import store; store.COMMIT_EVERY_S = 0.02\n"
        "try: cli.main()\nfinally: assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "scan", "drive", "--model", demo_export, "--out", "killed"]
    rng, done_before = random.Random(0), set()
    for attempt in range(40):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            done_before.add(int(next(line for line in process.stdout if "scanned before" in line).split()[2]))
            time.sleep(rng.uniform(0.5, 1) * 0.05 * 1.6**attempt)  # soon long enough on a busy machine too
            process.kill()
        if len(done_before) >= 4 or 40 in done_before:
            break
    subprocess.run(command, check=True, capture_output=True)
    scan()
    assert done_before - {0, 40}
    assert Path("killed/detections.csv").read_bytes() == Path("out/detections.csv").read_bytes()
    assert sorted(os.listdir("killed")) == sorted(os.listdir("out"))  # noqa: PTH208


def test_a_full_disk_is_named_and_loses_nothing(scan, demo_export, refused, monkeypatch):
    for number in range(60):
        write_sound(f"drive/{number:0>100}.wav", chorus() * (1 - number / 200), RATE_HZ)
    connect = sqlite3.connect

    def on_a_small_disk(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 21")
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", on_a_small_disk)
        patch.setattr(store, "COMMIT_EVERY_S", 0)
        assert "disk is full" in refused("scan", "drive", "--model", demo_export, "--out", "out")
    rows, _, printed = scan()
    assert " 0 scanned before" not in printed
    assert rows == scan(out="fresh")[0]


def test_three_shards_merged_equal_one_scan(scan, run, refused):
    for number in range(9):
        write_sound(f"drive/{number % 2}/{number}.wav", chorus((number, 1)), RATE_HZ)
    for number in (1, 3):
        scan("--shard", f"{number}/3", out=f"parts/{number}")
    assert "shard 2/3" in refused("merge", "parts", "--out", "whole")
    assert 0 < len(scan("--shard", "2/3", out="parts/2")[1]) < 9
    run("merge", "parts", "--out", "whole")
    scan("--threads", 3)
    for table in ("detections.csv", "files.csv"):
        assert Path("whole", table).read_bytes() == Path("out", table).read_bytes()
    assert "0 to scan" in scan(out="whole")[2]
    with store.open_store(Path("whole")) as whole, store.open_store(Path("out")) as one:
        for merged, file in zip(whole.files(), one.files(), strict=True):
            assert stored_embeddings(whole, merged).tolist() == stored_embeddings(one, file).tolist() != [[], []]


def test_other_programs_read_the_formats_and_edits_are_kept(scan, run):
    write_sound("drive/=cmd.wav", chorus(), RATE_HZ)
    write_sound("drive/=cmd.flac", chorus((1,)), RATE_HZ)
    rows = [row for row in scan("--format", "all")[0] if row["file"] == "'=cmd.wav"]
    expected = [(float(row["start_s"]), float(row["end_s"]), row["common_name"]) for row in rows]
    table = Path("out/raven/=cmd.wav.2.selections.txt")
    boxes = crowsetta.formats.bbox.Raven.from_file(table, annot_col="Common Name").to_bbox()
    assert [(box.onset, box.offset, box.label) for box in boxes] == expected != []
    labels = crowsetta.formats.seq.AudSeq.from_file("out/audacity/=cmd.wav.2.txt")
    assert list(zip(labels.start_times, labels.end_times, labels.labels, strict=True)) == expected
    last = rows_of("out/birdnet.csv")[-1]
    assert (last["Confidence"], last["File"]) == (rows[-1]["score"], str(Path("drive/=cmd.wav").absolute()))
    assert rows_of("out/birdnet/=cmd.wav.2.BirdNET.results.csv")[-1] == last
    assert Path("out/birdnet/=cmd.BirdNET.results.csv").is_file()
    last = rows_of("out/kaleidoscope.csv")[-1]
    assert (last["IN FILE"], last["OFFSET"], last["DURATION"]) == ("'=cmd.wav", rows[-1]["start_s"], "5.0")

    table.write_text("my corrections")
    Path("out/detections.csv").write_text("my verdicts")
    assert "was edited" in run("tables", "out")
    assert Path("out/detections-edited-1.csv").read_text() == "my verdicts"
    assert Path("out/raven-edited-1", table.name).read_text() == "my corrections"
    assert not Path("out/audacity-edited-1").exists()


def test_sites_give_local_times_and_occupancy_tells_silence_from_absence(scan):
    write_sound("drive/pond/card1/20240502_035955.WAV", chorus((0, 0)), RATE_HZ)
    write_sound("drive/pond/20240504_120000.WAV", np.zeros(5 * RATE_HZ), RATE_HZ)
    write_sound("drive/hill/H_20240501_053000.wav", chorus((0,)), RATE_HZ)
    sites = write("sites.csv", "Folder;Site;Time zone;Clock zone\npond;Pond;America/New_York;UTC\n")
    rows, _, printed = scan("--sites", sites, "--format", "occupancy")
    assert [(row["site"], row["time"], row["time_zone"]) for row in rows] == [
        ("hill", "2024-05-01T05:30:00", "unknown"),
        ("Pond", "2024-05-01T23:59:55-04:00", "America/New_York"),
        ("Pond", "2024-05-02T00:00:00-04:00", "America/New_York"),
    ]
    assert "time zone of 1 file is unknown" in printed
    days = [row for row in rows_of("out/occupancy.csv") if row["species_code"] == rows[0]["species_code"]]
    assert [row["detected"] for row in days] == ["1", "1", "NA", "NA", "1", "NA", "NA", "NA"]
