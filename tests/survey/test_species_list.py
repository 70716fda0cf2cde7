"""The graded list, several seasons, target species, the record of the method, and the client's report."""

import random
import shutil
from datetime import date, timedelta
from math import nan
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from helpers import rows_of, write
from hypothesis import given
from hypothesis import strategies as st
from survey_scans import BLACKBIRD, ROBIN, judge, record, table

from fieldmark.errors import UserError
from fieldmark.review.clip_cutter import ClipCutter
from fieldmark.review.detection_index import DetectionIndex
from fieldmark.review.verification import grid
from fieldmark.scan.grading import grade
from fieldmark.scan.occasions import Occasions
from fieldmark.scan.origin import Position, parse_day
from fieldmark.scan.records import FileEntry, Root, Stamp
from fieldmark.scan.sites import Site, Sites
from fieldmark.scan.store import open_store

MAY_1 = "pond/20240501_050000.wav"
MAY_2 = "pond/20240502_230000.wav"
scores = st.floats(0, 1)


@pytest.fixture
def seasons(survey, monkeypatch):
    monkeypatch.setattr(ClipCutter, "refuses", lambda *_: False)
    names = (MAY_1, MAY_2, "pond/20240503_010000.wav", "pond/20240509_050000.wav", "pond/20250501_050000.wav")
    for seed, (name, notes) in enumerate(zip(names, ("Bbr", "B-", "b-", "--", "R-"), strict=True)):
        record(f"drive/{name}", notes, seed)
    record("drive/ridge/20240501_050000.wav", "r-", 9)
    return survey("drive")


def test_a_usual_species_needs_a_lower_score_than_one_that_is_seldom_there():
    assert grade(0.7, 0.6, 0.9, 0, 0).status == "probable"
    assert grade(0.7, 0.6, 0.2, 0, 0).status == "possible"
    assert grade(0.99, 0.99, 0.05, 0, 0).status == "unexpected"
    assert grade(0.7, 0.6, nan, 0, 0).status == "possible"
    assert grade(0.7, 0.6, 0.9, 0, 1).status == "possible"
    assert grade(0.5, 0.5, 1, 0, 0).evidence == 0


@given(scores, scores, scores, st.integers(0, 99))
def test_a_confirmed_species_has_more_evidence_than_any_other(best, other_day, in_range, wrong):
    assert grade(best, other_day, in_range, 1, wrong).evidence > grade(1, 1, 1, 0, 0).evidence


def test_years_have_their_own_rows_and_plots_and_the_summary_leads_with_the_statuses(seasons, run):
    judge((MAY_1, 2, ROBIN, "right"))
    said = run("tables", "out", "--format", "plots,site-plots")
    assert table("species", "site", "year", "species_code", "detections", "days", "status") == [
        ("pond", "2024", ROBIN.code, "1", "1", "confirmed"),
        ("pond", "2024", BLACKBIRD.code, "4", "3", "possible"),
        ("pond", "2025", ROBIN.code, "1", "1", "possible"),
        ("ridge", "2024", ROBIN.code, "1", "1", "possible"),
    ]
    assert f"1 confirmed   {ROBIN.common_name}\n      1 possible    {BLACKBIRD.common_name}" in said
    assert {"2024_species_by_site.png", "2025_season.png"} <= {file.name for file in Path("out/survey_plots").iterdir()}
    assert Path("out/site_plots/ridge_2024_season.png").is_file()


@pytest.mark.parametrize("seed", range(3))
def test_the_pages_grid_grades_as_the_table_does(survey, run, seed):
    rng = random.Random(seed)
    names = [f"{site}/{name}.wav" for site in "ab" for name in ("20240501_235957", "20240503_050000", "x", "y")]
    for name in names:
        record(f"drive/{name}", "".join(rng.choices("bBrRe-", k=6)), rng.randrange(10**6))
    survey("drive", "--lat", 53, "--lon", -7.5)
    words = ("right", "wrong", "wrong", "wrong", "unsure")
    judge(*((rng.choice(names), rng.randrange(6), rng.choice([BLACKBIRD, ROBIN]), rng.choice(words)) for _ in range(9)))
    run("tables", "out")
    with open_store(Path("out")) as store:
        index = DetectionIndex(store)
        cells = [
            (cell.place.site, cell.place.year or "", index.names(cell.column)[0], cell.detections, *cell.grade)
            for cell in grid(index)
        ]
    listed = table("species", "site", "year", "species_code", "detections", "evidence", "status")
    assert sorted(tuple(map(str, cell)) for cell in cells) == sorted(listed)
    assert len(listed) >= 3


def test_tables_can_be_limited_to_dates_and_sites_until_that_is_forgotten(seasons, run, refused):
    run("tables", "out", "--from", "2024-05-02", "--to", "31/5/2024", "--site", "POND")
    run("tables", "out")
    assert table("species", "site", "detections") == [("pond", "2")]
    assert len(table("files", "file")) == 3
    assert "2024-05-02 to 2024-05-31" in run("info", "out")
    assert "Did you mean" in refused("tables", "out", "--site", "rigde")
    assert "No file" in refused("tables", "out", "--from", "2030-01-01")
    run("tables", "out", "--forget", "all")
    assert len(table("files", "file")) == 6


@pytest.mark.parametrize(
    ("occasion", "expected"),
    [
        ("day", {"2024-05-01": "2", "2024-05-02": "1", "2024-05-03": "1", "2024-05-09": "0", "2025-05-01": "0"}),
        ("night", {"2024-04-30": "2", "2024-05-02": "2", "2024-05-08": "0", "2025-04-30": "0"}),
        ("week", {"2024-04-29": "4", "2024-05-06": "0", "2025-04-28": "0"}),
        ("2", {"2024-05-01": "3", "2024-05-03": "1", "2024-05-09": "0", "2025-05-01": "0"}),
    ],
)
def test_occasions_are_days_nights_weeks_or_runs_of_days(seasons, run, occasion, expected):
    run("tables", "out", "--format", "occupancy,effort", "--occasion", occasion)
    rows = table("occupancy", "site", "species_code", "date", "detections")
    assert {day: n for *key, day, n in rows if key == ["pond", BLACKBIRD.code] and n != "NA"} == expected
    assert table("effort", "site", "date", "hour", "hours_recorded")[:2] == [
        ("pond", "2024-05-01", "5", "0.00083"),
        ("pond", "2024-05-02", "23", "0.00056"),
    ]


@given(st.sets(st.integers(0, 400), min_size=1), st.sampled_from(["3", "10 nights", "week", "2-weeks"]))
def test_every_recorded_day_lies_in_its_occasion(numbers, text):
    occasions = Occasions.parse(text)
    days = [date(2024, 1, 1) + timedelta(number) for number in numbers]
    starts = occasions.starts(days)
    assert all(0 <= (day - starts[day]).days < occasions.length for day in days)


def test_a_date_is_read_only_if_it_is_clear():
    assert {parse_day(text) for text in ("2024-05-31", "31/05/2024", "5/31/2024", "31 May 2024")} == {"2024-05-31"}
    assert (parse_day("2024/5/6"), parse_day("2024-05-06 14:30")) == ("2024-05-06", "2024-05-06T14:30")
    for text in ("6/5/2024", "May", "2024-05", "soon", "2024-02-30"):
        with pytest.raises(UserError, match="not clearly one date"):
            parse_day(text)


def test_a_recorder_that_is_moved_has_a_row_for_each_place(seasons, run, refused):
    header = "folder,site,from,to\n"
    write("sites.csv", f"{header}pond,Marsh,,2024-05-03 00:30\npond,Wood,2024-05-03 00:30,2024-12-31\npond,Shed,,")
    run("tables", "out", "--sites", "sites.csv")
    assert [site for (site,) in table("files", "site")] == ["Marsh", "Marsh", "Wood", "Wood", "Shed", "ridge"]
    write("sites.csv", f"{header}pond,Marsh,,2024-05-03\npond,Wood,2024-05-03,")
    assert "line 3: the folder 'pond' is listed twice for the same days" in refused(
        "tables", "out", "--sites", "sites.csv"
    )


def test_a_row_s_dates_are_local_where_only_the_coordinates_give_the_zone():
    rows = [Site("pond", "Marsh", last="2024-05-02"), Site("pond", "Wood", first="2024-05-03")]
    file = FileEntry("pond/a.wav", Path("pond/a.wav"), Root(Path()), Stamp(), clock="2024-05-02T18:00:00+00:00")
    assert Sites(rows, Position(-41.3, 174.8))(file).name == "Wood"  # it is the 3rd in New Zealand


def test_a_warning_is_given_once_and_info_keeps_it_with_the_method(seasons, run):
    assert "time zone of 6 files is unknown" in seasons
    again = run("tables", "out", "--min-score", 0.6)
    assert "time zone of" not in again
    assert "1 earlier warning holds" in again
    info = run("info", "out")
    assert "time zone of 6 files is unknown" in info
    assert "threshold:      0.6" in info
    assert Path("out/methods.txt").read_text().strip() in info


def test_target_clips_are_the_best_of_each_night_whatever_their_score(seasons, run, refused):
    assert "target species" in refused("clips", "out", "--each", "night")
    run("tables", "out", "--species", write("targets.txt", BLACKBIRD.common_name), "--min-score", 0.9)
    run("clips", "out", "--each", "night", "--per-species", 1)
    clips = rows_of(Path("out/target_clips/clips.csv"))
    assert [(row["file"], row["score"]) for row in clips] == [(MAY_1, "0.8"), (MAY_2, "0.8")]


def test_verdicts_under_the_threshold_say_what_share_of_the_calls_it_misses(seasons, run):
    run("tables", "out", "--min-score", 0.6)
    judge(
        (MAY_1, 0, BLACKBIRD, "right"),
        (MAY_1, 1, BLACKBIRD, "right"),
        ("pond/20240503_010000.wav", 0, BLACKBIRD, "wrong"),
    )
    run("review", "out")
    (row,) = rows_of(Path("out/review/missed.csv"))
    assert (row["share_missed"], row["right_under"], row["judged_under"]) == ("0.333", "1", "2")


def report_rows(selector):
    page = BeautifulSoup(Path("out/client_report.html").read_text(), "html.parser")
    return [[" ".join(cell.text.split()) for cell in row("td")] for row in page.select(f"{selector} > tr")]


def test_the_clients_report_has_the_tables_numbers_and_a_clip_for_each_record(seasons, run):
    judge((MAY_1, 2, ROBIN, "right"))
    run("tables", "out")
    run("report", "out", "--client")
    listed = table("species", "status", "detections", "confirmed", "days")
    assert [tuple(row[1:5]) for row in report_rows(".list")] == listed
    assert report_rows("#effort")[0] == [
        "pond, 2024", "", "2024-05-01", "2024-05-09", "4", "0.00", "4", "0", "2024-05-04 to 2024-05-08",
    ]  # fmt: skip
    assert Path("out/client_report.html").read_text().count("<audio") == len(listed)


def test_the_clients_report_leaves_out_withheld_species_speech_and_exact_places(seasons, run, survey, monkeypatch):
    shutil.move("drive/ridge", "drive/<b>ridge [53.12345 -7.54321]")
    write("thresholds.csv", f"species_code,threshold\n{ROBIN.code},0.4")
    hidden = ("--withhold", ROBIN.code, "--allow", ROBIN.code, "--thresholds", "thresholds.csv")
    survey("drive", "--lat", 53.12345, "--lon", -7.54321, *hidden)
    monkeypatch.setattr(ClipCutter, "refuses", lambda *_: True)
    run("report", "out", "--client")
    text = Path("out/client_report.html").read_text()
    assert BLACKBIRD.common_name in text
    assert [
        part for part in (ROBIN.common_name, ROBIN.scientific_name, "53.12", "<audio", "<b>ridge") if part in text
    ] == []


def test_a_table_that_is_open_in_excel_leaves_every_table_as_it_was(seasons, refused, monkeypatch):
    def locked(path, target):
        if Path(target).name == "files.csv":
            raise PermissionError(13, "Permission denied")
        return replace(path, target)

    before = table("species", "detections")
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", locked)
    assert "files.csv cannot be replaced, so no table was. If it is open in Excel" in refused(
        "tables", "out", "--min-score", 0.7
    )
    assert table("species", "detections") == before
