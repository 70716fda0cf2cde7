"""Several listeners, their files and their spreadsheets. Only commands and tables are used."""

import csv
import os
import shutil
import time
import unicodedata
from itertools import permutations
from pathlib import Path

import pytest
from helpers import rows_of, write
from tiny_scans import detected, record

from fieldmark.review import best_clips

NAME = "20240501_053000.wav"
POND = f"pond/{NAME}"
HEADER = "file,start_s,end_s,species_code,verdict,corrected_code,note,who,when"


@pytest.fixture
def review(run):
    return lambda *files, scan="out": run("review", scan, *files, "--overwrite", "--keep-speech")


@pytest.fixture
def scan(run, model):
    return lambda *arguments, out="out": run("scan", *arguments, "--out", out, "--threads", 1)


def said(name, *verdicts, who="", when="", file=POND):
    """Write a table. Each verdict is a second, a word, and perhaps the true species and a note."""
    rows = [",".join(map(str, (file, at, at + 1, "eurbla", *[*rest, "", ""][:3], who, when))) for at, *rest in verdicts]
    return write(name, "\n".join([HEADER, *rows, ""]))


def birds(site="pond", out="out"):
    rows = detected(out, "site", "start_s", "species_code", "verdict")
    return [(float(at), code, word) for name, at, code, word in rows if name == site]


def copy_with(name, verdicts=(), *, scan="out", without=()):
    """Copy detections.csv, and type `verdicts` into it by the row's number."""
    rows = rows_of(f"{scan}/detections.csv")
    for number, word in dict(verdicts).items():
        rows[number]["verdict"] = word
    time.sleep(0.02)  # a file's time is coarser than the clock
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [column for column in rows[0] if column not in without], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return name


@pytest.mark.parametrize("word", ["cleared", "unsure"])
def test_a_listener_withdraws_only_their_own_verdict(scanned, review, word):
    review(said("owner.csv", (0, "wrong"), who="Owner", when="2024-06-01T00:00Z"))
    review(said("ann.csv", (0, "right"), (1, "wrong"), who="Ann", when="2024-06-02T00:00Z"))
    review(said("ann.csv", (0, word), (1, word), who=" ann", when="2024-06-03T00:00Z"))
    assert birds()[:2] == [(1, "eurbla", ""), (2, "eurbla", "")]


@pytest.mark.parametrize("names", [("Ann", "Bo"), ("", "")])
def test_listeners_who_differ_cancel_in_any_order(scanned, review, names):
    first = said("a/verdicts.csv", (0, "right"), (1, "wrong", "gretit1"), (2, "wrong", "gretit1"), who=names[0])
    second = said("b/verdicts.csv", (0, "wrong", "", "wind"), (1, "wrong", "eurrob1"), (2, "wrong"), who=names[1])
    results = []
    for number, steps in enumerate(
        [[[first, second]], *([[one], [other]] for one, other in permutations([first, second]))]
    ):
        scan = shutil.copytree("out", f"out{number}")
        for files in steps:
            review(*files, scan=scan)
        results.append([rows_of(f"{scan}/{name}.csv") for name in ("detections", "review/thresholds")])
        assert birds(out=scan)[:3] == [(0, "eurbla", ""), (1, "eurbla", ""), (2, "gretit1", "right")]
        listed = [
            (row["start_s"], row["verdict"], row["corrected_code"], row["note"])
            for row in rows_of(f"{scan}/disagreements.csv")
        ]
        assert sorted(listed) == [
            ("0.0", "right", "", ""),
            ("0.0", "wrong", "", "wind"),
            ("1.0", "wrong", "eurrob1", ""),
            ("1.0", "wrong", "gretit1", ""),
        ]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("when", ["", "2024-06-01T00:00Z"])
def test_a_table_that_is_edited_and_given_again_has_the_last_word(scanned, review, when):
    for word, first_s in (("right", 0), ("wrong", 1), ("right", 0)):
        time.sleep(0.02)
        review(said("mine.csv", (0, word), when=when))
        assert birds()[0][0] == first_s


def test_rows_of_another_site_s_file_confirm_nothing(scan, review, refused):
    record(f"drive/{POND}", "bb", seed=1)
    record(f"drive/ridge/{NAME}", "Bt", seed=2)
    scan("drive/ridge")
    assert "holds no verdict" in refused("review", "out", said("v.csv", (0, "right")))
    scan("drive/pond", out="pond")
    for without in ((), ["recording"]):
        assert "holds no verdict" in refused(
            "review", "out", copy_with("v.csv", {0: "right"}, scan="pond", without=without)
        )


@pytest.mark.parametrize("without", [(), ["recording"]])
def test_a_copy_of_the_detections_follows_its_audio_when_folders_are_swapped(scan, review, without):
    record(f"drive/{POND}", "b", seed=1)
    record(f"drive/ridge/{NAME}", "B", seed=2)
    scan("drive")
    copy_with("v.csv", {0: "right"}, without=without)
    for source, target in (("pond", "aside"), ("ridge", "pond"), ("aside", "ridge")):
        Path("drive", source).rename(Path("drive", target))
    scan("drive")
    review("v.csv")
    assert detected("out", "site", "score", "verdict") == [("pond", "0.8", ""), ("ridge", "0.5", "right")]


@pytest.mark.parametrize("name", [unicodedata.normalize("NFD", "étang/x.wav"), " old\N{NO-BREAK SPACE}pond /x .wav"])
def test_names_survive_other_systems_and_spreadsheets(scan, review, name):
    record(f"drive/{name}", "bb")
    scan("drive")
    review(said("v.csv", (0, "wrong"), file=unicodedata.normalize("NFC", name).replace("/", "\\")))
    assert detected("out", "start_s") == [("1.0",)]


def test_a_right_that_is_typed_counts_whatever_was_confirmed_before(scanned, review):
    for day, word in enumerate(("right", "cleared"), 1):
        review(said("ann.csv", (0, word), who="Ann", when=f"2024-06-0{day}T00:00Z"))
    review(copy_with("typed.csv", {1: "right"}))
    assert birds()[0] == (0, "eurbla", "right")


def test_a_nameless_table_that_was_moved_is_the_same_listener(scanned, review):
    review(said("v.csv", (0, "wrong")))
    Path("done").mkdir()
    assert "Stored 0 new verdicts" in review(Path("v.csv").rename("done/v.csv"))
    time.sleep(0.02)
    assert "replaces 1 verdict from an earlier file" in review(said("v.csv", (0, "right")))


def test_an_unknown_bird_is_no_correction_and_a_new_name_is_pointed_out(scanned, review):
    header = "file,start_s,end_s,species_code,verdict,corrected_common_name"
    rows = [f"{POND},{at},{at + 1},eurbla,wrong,{name}" for at, name in enumerate(("unknown", "?", "Great Titt"))]
    assert "Great Titt (Did you mean 'Great Tit'?)" in review(write("v.csv", "\n".join([header, *rows])))
    assert birds()[0] == (2, "Great Titt", "right")


def test_never_here_does_not_travel_with_a_misfiled_day_or_with_silence(scan, review):
    for seed, folder in enumerate(("pond/20240501", "pond/20240502", "ridge/20240503", "ridge/20240504")):
        record(f"drive/{folder}/a.wav", "b", seed)
        for number in range(2 if "pond" in folder else 5):
            record(f"drive/{folder}/silent{number}.wav", " ")
    scan("drive")
    review(write("v.csv", "file,start_s,end_s,species_code,verdict,site\n,,,eurbla,never here,pond\n"))
    Path("drive/pond/20240502").rename("drive/ridge/20240502")
    scan("drive")
    assert detected("out", "site") == [("ridge",)] * 3


@pytest.mark.parametrize("without", [(), ["sound_type"], ["recording", "confirmed"]])
def test_our_own_right_cells_are_no_new_verdicts(scanned, review, without):
    review(said("ann.csv", (0, "right"), (1, "wrong", "gretit1"), who="Ann", when="2024-06-01T00:00Z"))
    thresholds = rows_of("out/review/thresholds.csv")
    assert "Stored 0 new verdicts" in review(copy_with("untouched.csv", without=without))
    assert rows_of("out/review/thresholds.csv") == thresholds
    review(said("ann.csv", (0, "wrong"), who="Ann", when="2024-06-02T00:00Z"))
    os.utime("untouched.csv")
    review("untouched.csv")
    assert birds()[0] == (1, "gretit1", "right")


@pytest.mark.parametrize(
    "rewritten", ["01/06/2024 12:00", "6/1/24 12:00 PM", "1.6.2024 12:00", "2024-06-01 12:00:00", "45444.5", "00:00.0"]
)
def test_a_time_that_a_spreadsheet_has_rewritten_beats_no_later_verdict(scanned, review, rewritten):
    review(said("new.csv", (0, "wrong"), who="Ann", when="2024-06-01T12:05:00Z"))
    review(said("old.csv", (0, "right"), (1, "right"), who="Ann", when=rewritten))
    assert birds()[0] == (1, "eurbla", "right")


@pytest.mark.parametrize("who", ["Ann", "Bo"])
def test_confirming_a_corrected_clip_is_no_fair_sample(scanned, review, who):
    review(said("ann.csv", (0, "wrong", "gretit1"), who="Ann", when="2024-06-01T00:00Z"))
    review(write("v.csv", f"{HEADER}\n{POND},0,1,gretit1,right,,,{who},2024-06-02T00:00Z\n"))
    assert [row["species_code"] for row in rows_of("out/review/thresholds.csv")] == ["eurbla"]


def test_never_here_follows_the_site_when_it_is_named_renamed_or_swapped(scanned, scan, review, run):
    review(write("v.csv", "file,start_s,end_s,species_code,verdict,site\n,,,eurbla,never here,pond\n"))

    def sites():
        return {site for site, code in detected("out", "site", "species_code") if code == "eurbla"}

    run("tables", "out", "--sites", write("sites.csv", "folder,site\npond,Mill Pond\n"))
    assert sites() == {"ridge"}
    Path("drive/pond").rename("drive/lake")
    Path("drive/ridge").rename("drive/pond")
    record("drive/lake/later.wav", "b", seed=9)
    scan("drive", "--forget", "sites")
    assert sites() == {"pond"}


def test_a_wrong_clip_removes_the_overlapping_windows_inside_it_unless_it_was_one_of_them(scan, review):
    record(f"drive/{POND}", "bbb")
    scan("drive")
    review(said("v.csv", (1, "wrong")))
    for name, source in (("carried", "out"), ("typed", "v.csv"), ("own", said("own.csv", (1.25, "wrong")))):
        scan("drive", "--overlap", 0.75, out=name)
        review(source, scan=name)
        removed = {at / 4 for at in range(8)} - {at for at, _, _ in birds(out=name)}
        assert removed == ({1.25} if name == "own" else {0.75, 1, 1.25})


def test_verdicts_are_carried_from_audio_that_the_old_scan_no_longer_lists(scanned, scan, review):
    review(said("v.csv", (0, "wrong")))
    scan("drive/ridge", "--only-these")
    scan("drive", out="new")
    review("out", scan="new")
    assert birds(out="new")[0][0] == 1


def test_merging_puts_no_older_verdict_on_top(scan, review, run):
    record(f"drive/{POND}", "bb")
    scan("drive", "--shard", "1/1", out="part")
    run("merge", "part", "--out", "out")
    review(said("new.csv", (0, "wrong"), who="Ann", when="2024-06-02T00:00Z"))
    review(said("old.csv", (0, "right"), who="Ann", when="2024-06-01T00:00Z"), scan="part")
    run("merge", "part", "--out", "out")
    assert birds() == [(1, "eurbla", "")]


def test_tables_leaves_the_draft_of_a_running_command(scanned, run, monkeypatch):
    def write_while_tables_runs(*arguments, write=best_clips.write_clip):
        run("tables", "out")
        write(*arguments)

    monkeypatch.setattr(best_clips, "write_clip", write_while_tables_runs)
    run("clips", "out", "--per-species", 1, "--keep-speech")
    assert len(list(Path("out/clips").rglob("*.wav"))) == 5


def thresholds_from(scan, review, recordings):
    """Scan and review recordings, which are each a name, its notes, and a y or n for each of the first seconds."""
    rows = []
    for seed, (name, notes, words) in enumerate(recordings):
        record(f"drive/{name}", notes, seed)
        rows += [f"{name},{at},{at + 1},eurbla,{word}" for at, word in enumerate(words)]
    scan("drive")
    review(write("v.csv", "\n".join(["file,start_s,end_s,species_code,verdict", *rows])))
    return rows_of("out/review/thresholds.csv")[0]


def test_five_right_clips_prove_no_precision(scan, review):
    row = thresholds_from(scan, review, [(POND, "B" * 40, "y" * 5)])
    assert (row["threshold"], row["estimated_precision"]) == ("", "")
    assert (row["precision_low"], row["precision_high"], row["clips_needed"]) == ("0.549", "1.0", "24")


def test_enough_clips_give_a_threshold_and_its_cost(scan, review):
    row = thresholds_from(scan, review, [(POND, "B" * 30 + "b" * 20, "y" * 30 + "yn" * 10)])
    assert (row["threshold"], row["precision_low"], row["share_lost"]) == ("0.8", "0.905", "0.25")


@pytest.mark.parametrize(("at_the_ridge", "threshold"), [("", ""), ("yy", ""), ("nn", "never")])
def test_wrong_clips_from_one_site_do_not_switch_a_species_off_at_all(scan, review, at_the_ridge, threshold):
    row = thresholds_from(scan, review, [(POND, "B" * 30, "n" * 30), (f"ridge/{NAME}", "BB", at_the_ridge)])
    assert row["threshold"] == threshold
