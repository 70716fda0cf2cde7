"""`import-results`, and validated Raven tables in `review`."""

import shutil
from pathlib import Path

import pytest
from helpers import rows_of, write, write_sound
from survey_scans import BLACKBIRD, RATE_HZ, ROBIN, record, song, table

from fieldmark.review.clip_cutter import ClipCutter

POND = "pond/20240501_050000.wav"
SAME = ("file", "start_s", "end_s", "species_code", "score", "scientific_name", "site", "time")
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tCommon Name\tSpecies Code\tConfidence"
# One Blackbird in the layouts of several releases of BirdNET-Analyzer and its relatives, by the name of the table.
LAYOUTS = {
    "all.csv": "Start (s),End (s),Scientific name,Common name,Confidence,File\n"
    "3.0,6.0,Turdus merula,Amsel,0.8123,D:\\survey\\pond\\20240501_050000.wav",
    "pond/20240501_050000.BirdNET.results.csv": "Start (s);End (s);Scientific name;Common name;Confidence\n"
    "3,0;6,0;Turdus merula;Eurasian Blackbird;0,8123",
    "pond/20240501_050000.BirdNET.selection.table.txt": f"{RAVEN}\n"
    "1\tSpectrogram 1\t1\t3.0\t6.0\tAmsel\teurbla\t0.8123",
    "BirdNET_SelectionTable.txt": f"{RAVEN}\tBegin Path\tFile Offset (s)\n"
    "1\tSpectrogram 1\t1\t603\t606\tEurasian Blackbird\teurbla\t0.8123\t/a/pond/20240501_050000.wav\t3\n"
    "2\tSpectrogram 1\t1\t0\t3\tnocall\tnocall\t1.0\t/a/pond/20240501_060000.wav\t0",
    "r.csv": "filepath,start,end,scientific_name,common_name,confidence,lat,lon,week\n"
    "/a/pond/20240501_050000.wav,3,6,Turdus merula,Eurasian Blackbird,0.8123,-1,-1,-1",
    "BirdNET_Kaleidoscope.csv": "INDIR,FOLDER,IN FILE,OFFSET,DURATION,scientific_name,common_name,confidence\n"
    "/a,pond,20240501_050000.wav,3.0,3.0,Turdus merula,Eurasian Blackbird,0.8123",
    "cluster.csv": "INDIR,FOLDER,IN FILE,CHANNEL,OFFSET,DURATION,Fmin,TOP1MATCH*,TOP1DIST,MANUAL ID\n"
    "C:\\a,pond,20240501_050000.wav,0,3.0,3.0,1500,Eurasian Blackbird,0.3754,",
    "package.csv": "input,start_time,end_time,species_name,confidence\n"
    "/a/pond/20240501_050000.wav,00:00:03.00,00:00:06.00,Turdus merula_Eurasian Blackbird,0.8123",
}


@pytest.fixture
def scanned(survey, monkeypatch):
    monkeypatch.setattr(ClipCutter, "refuses", lambda *_: False)
    record(f"drive/{POND}", "Bbr-B", 1)
    write_sound("drive/ridge/20240501_050000.wav", song("-RRR", 2)[: int(3.6 * RATE_HZ)], RATE_HZ)
    return lambda *flags: survey("drive", *flags, out="first")


def detections(folder):
    return [[row[name] for name in SAME] for row in rows_of(Path(folder, "detections.csv"))]


@pytest.mark.parametrize("source", ["birdnet.csv", "birdnet", "raven", "kaleidoscope.csv", "."])
@pytest.mark.parametrize("flags", [(), ("--merge",), ("--overlap", 0.5)])
def test_our_own_results_come_back_with_the_same_detections_and_times(scanned, run, source, flags):
    scanned("--format", "birdnet,raven,kaleidoscope", *flags)
    run("import-results", Path("first", source), "--out", "out")
    assert detections("out") == detections("first")
    assert len(detections("out")) >= 4


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_detection_without_the_audio(run, name):
    write(f"results/{name}", LAYOUTS[name])
    write("results/notes.txt", "not a table")
    assert "its length is estimated" in run("import-results", "results", "--out", "out")
    assert table("detections", *SAME[1:3], *SAME[4:]) == [
        ("3.0", "6.0", "0.8123", "Turdus merula", "pond", "2024-05-01T05:00:03")
    ]


def test_audio_that_comes_later_is_found_and_the_verdicts_stay(scanned, run, refused):
    scanned("--format", "birdnet")
    header, first, second, *rest = Path("first/birdnet.csv").read_text().splitlines()
    write("checked.csv", "\n".join([f"{header},Validation", f"{first},1", f"{second},0", *rest]))
    shutil.move("drive", "elsewhere")
    run("import-results", "checked.csv", "--out", "out", "--format", "all", "--allow", "all")
    assert table("detections", "start_s", "verdict")[:2] == [("0.0", "right"), ("2.0", "")]
    assert "Imported results have none" in refused("search", "out", "--like", f"{POND}@0", "--out", "x.csv")
    assert "holds imported results" in refused("scan", "elsewhere", "--out", "out")
    assert "No clip was cut" in refused("clips", "out")
    run("report", "out", "--client")

    run("import-results", "first/birdnet.csv", "elsewhere", "--out", "out")
    assert table("files", "file", "seconds", "message") == [(POND, "5.0", ""), ("ridge/20240501_050000.wav", "3.6", "")]
    assert table("detections", "start_s", "verdict")[:2] == [("0.0", "right"), ("2.0", "")]
    run("clips", "out")
    run("review", "first", "out")
    assert [row["verdict"] for row in rows_of(Path("first/detections.csv"))[:2]] == ["right", ""]


def test_another_sites_file_of_the_same_name_is_not_taken_for_the_audio(scanned, run):
    scanned("--format", "birdnet")
    shutil.move("drive/pond", "pond")
    shutil.rmtree("drive")
    run("import-results", "first/birdnet.csv", "pond", "--out", "out")
    assert sorted("estimated" in message for (message,) in table("files", "message")) == [False, True]


def test_a_manual_id_confirms_or_corrects_and_a_bad_table_stops_no_other(run):
    rows = [
        f"/a,pond,x.wav,{second},1.5,900,Blackbird,0.5,{name}"
        for second, name in enumerate(("blackbird", "Wren", "noise"))
    ]
    write(
        "results/cluster.csv",
        "\n".join(["INDIR,FOLDER,IN FILE,OFFSET,DURATION,Fmin,TOP1MATCH,TOP1DIST,MANUAL ID", *rows]),
    )
    write("results/bad.csv", "Start (s),End (s),Common name,Confidence\n0,3,Dunnock,0.5\n3,6,Dunnock,high")
    assert "bad.csv, line 3: 'high' is not a number" in run("import-results", "results", "--out", "out")
    assert table("detections", "start_s", "end_s", "verdict") == [("0.0", "1.5", "right"), ("1.0", "2.5", "right")]


def test_review_takes_our_raven_tables_once_they_are_validated(scanned, run):
    scanned("--format", "raven")
    shutil.copytree("first/raven", "checked")
    path = Path("checked/pond/20240501_050000.selections.txt")
    lines = path.read_text().splitlines()
    write(path, "\n".join(map("\t".join, zip(lines, ("Valid", "1", "0", "", "?"), strict=True))))
    run("review", "first", "checked")
    rows = [
        (row["species_code"], row["verdict"]) for row in rows_of(Path("first/detections.csv")) if row["file"] == POND
    ]
    assert rows == [(BLACKBIRD.code, "right"), (ROBIN.code, ""), (BLACKBIRD.code, "")]
