"""Place, season and names. The stand-in range model has the blackbird in Europe, the robin in America, and the swallow
from May on; it lacks the toad."""

import shutil
from pathlib import Path

import pytest
from helpers import rows_of, write
from survey_scans import BLACKBIRD, ROBIN, judge, record, table

from fieldmark.models import pretrained
from fieldmark.scan import detections, options

IRELAND = ("--lat", 53, "--lon", -7.5)
WITH_GPS = "20240601T053000+0100_REC [53.1234 -7.5678].wav"


def codes(name):
    return [code for (code,) in table(name, "species_code")]


@pytest.fixture
def offline(mirror):
    mirror.file(pretrained.GEOMODEL).unlink()


def test_a_species_out_of_range_or_season_is_set_aside_and_nothing_is_lost(survey, run):
    record("drive/pond/A_20240115_060000.wav", "bs")
    record("drive/pond/A_20240601_060000.wav", "bsRt")
    record("drive/pond/undated.wav", "sr")
    printed = survey("drive")
    assert "No coordinates" in printed
    assert not Path("out/unlikely.csv").exists()
    everything = table("detections", "file", "start_s", "species_code", "score")

    shutil.rmtree("drive")
    printed = run("tables", "out", *IRELAND)
    assert table("unlikely", "file", "species_code") == [
        ("pond/A_20240115_060000.wav", "barswa"),
        ("pond/A_20240601_060000.wav", "amerob"),
        ("pond/undated.wav", "amerob"),
    ]
    parts = [table(name, "file", "start_s", "species_code", "score") for name in ("detections", "unlikely")]
    assert sorted(parts[0] + parts[1]) == sorted(everything)
    assert list(rows_of("out/unlikely.csv")[0]) == list(rows_of("out/detections.csv")[0])
    assert table("detections", "time")[:2] == [("2024-01-15T06:00:00+00:00",), ("2024-06-01T06:00:00+01:00",)]
    rarities = printed.partition("usually a common bird misheard")[2]
    assert rarities.index("American Robin, scoring 0.80 at pond") < rarities.index("Barn Swallow")
    assert "never unlikely: Common Toad" in printed
    assert "amerob" not in codes("species")

    run("tables", "out")
    assert len(codes("unlikely")) == 3
    assert "were 53, -7.5" in run("tables", "out", "--lat", 42, "--lon", -76)
    assert codes("unlikely") == ["eurbla", "barswa", "eurbla"]
    run("tables", "out", "--forget", "lat")
    assert codes("unlikely") == []


def test_the_week_is_that_of_each_detection(survey):
    record("drive/A_20240521_235959.wav", "ss")
    survey("drive", *IRELAND)
    assert table("unlikely", "time") == [("2024-05-21T23:59:59+01:00",)]
    assert table("detections", "time") == [("2024-05-22T00:00:00+01:00",)]


def test_the_sites_table_comes_before_the_file_and_that_before_the_flags(survey):
    record(f"drive/listed/{WITH_GPS}", "br", 1)
    record(f"drive/own/{WITH_GPS}", "br", 2)
    record("drive/plain/x.wav", "br", 3)
    sites = write("sites.csv", "folder,latitude,longitude\nlisted,42,-76\n")
    survey("drive", "--sites", sites, "--lat", "42 N", "--lon", "76 W")
    assert table("detections", "site", "species_code") == [("listed", "amerob"), ("own", "eurbla"), ("plain", "amerob")]


def test_an_allowed_species_and_a_confirmed_detection_are_never_unlikely(survey, run, refused):
    record("drive/A_20240115_060000.wav", "rrs")
    survey("drive", *IRELAND)
    judge(("A_20240115_060000.wav", 1, ROBIN, "right"))
    run("tables", "out")
    assert table("detections", "start_s", "verdict") == [("1.0", "right")]
    run("tables", "out", "--allow", "Hirundo rustica")
    assert codes("unlikely") == ["amerob"]
    run("tables", "out", "--allow", "american robin")
    assert codes("unlikely") == []
    run("tables", "out", "--forget", "allow")
    assert codes("unlikely") == ["amerob", "barswa"]
    assert "Did you mean 'Barn Swallow'?" in refused("tables", "out", "--allow", "Barn Swalow")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--lat", 53), "longitude is missing"), (("--lat", -122, "--lon", 37), "swapped"), (("--lat", "x"), "degrees")],
)
def test_bad_coordinates_are_refused_before_the_scan(singers, refused, flags, message):
    record("drive/x.wav", "b")
    assert message in refused("scan", "drive", "--out", "out", *flags)
    assert not Path("out").exists()


def test_a_lost_minus_is_suspected(survey):
    record("drive/x.wav", "r" * 50)
    assert "need a minus" in survey("drive", "--lat", 42, "--lon", 76)


def test_without_a_range_model_the_flags_stop_a_scan_before_it_starts(survey, singers, offline, refused):
    record("drive/A_20240601_060000.wav", "br")
    assert "--allow all" in refused("scan", "drive", "--out", "out", *IRELAND)
    assert singers.windows == 0
    survey("drive", *IRELAND, "--allow", "all")
    assert table("detections", "time_zone") == [("Europe/Dublin",)] * 2
    assert "stay as they are" in refused("tables", "out", "--forget", "allow")
    assert codes("detections") == ["eurbla", "amerob"]


def test_coordinates_in_the_files_never_cost_the_tables_and_the_next_scan_tries_again(survey, mirror):
    record(f"drive/{WITH_GPS}", "br")
    archive = mirror.file(pretrained.GEOMODEL).rename("away")
    printed = survey("drive")
    assert "no species will be set aside" in printed
    assert codes("detections") == ["eurbla", "amerob"]
    assert not Path("out/unlikely.csv").exists()
    archive.rename(mirror.file(pretrained.GEOMODEL))
    survey("drive")
    assert codes("unlikely") == ["amerob"]


def test_a_rescan_with_nothing_new_opens_no_range_model(survey, monkeypatch):
    record("drive/x.wav", "br")
    survey("drive", *IRELAND, "--language", "de", "--format", "darwin-core")
    monkeypatch.setattr(detections, "open_ranges", None)
    monkeypatch.setattr(options, "common_names", None)
    printed = survey("drive", *IRELAND, "--language", "de")
    assert "up to date" in printed
    assert "seldom a rarity" in printed


def test_merge_takes_coordinates(survey, run):
    record("drive/x.wav", "br")
    for shard in (1, 2):
        survey("drive", "--shard", f"{shard}/2", out=f"shards/{shard}")
    run("merge", "shards", "--out", "out", *IRELAND)
    assert codes("unlikely") == ["amerob"]


def test_a_language_needs_no_rescan_and_is_kept_with_the_scan(survey, singers, run, refused, monkeypatch):
    record("drive/x.wav", "brt")
    survey("drive", *IRELAND)
    assert "Amsel" in run("tables", "out", "--language", "German")
    assert table("detections", "species_code", "common_name") == [("eurbla", "Amsel"), ("Bufo bufo", "Common Toad")]
    run("tables", "out", "--allow", "Wanderdrossel")
    assert "Wanderdrossel" in [name for (name,) in table("species", "common_name")]
    run("tables", "out", "--species", write("list.txt", "amsel\nCommon Toad"))
    assert codes("detections") == ["eurbla", "Bufo bufo"]
    assert "no common names in the language 'Klingon'" in refused("tables", "out", "--language", "Klingon")
    monkeypatch.setenv("FIELDMARK_CACHE", "empty")
    assert "Amsel" in run("tables", "out", "--allow", "all")
    assert not Path("empty").exists()
    run("tables", "out", "--forget", "language")
    assert table("detections", "common_name")[0] == (BLACKBIRD.common_name,)
    assert singers.windows == 3


def test_an_engine_is_marked_and_is_no_species(survey):
    record("drive/A_20240601_060000.wav", "eeb")
    printed = survey("drive", *IRELAND, "--language", "de", "--format", "occupancy")
    assert table("detections", "common_name", "sound_type") == [*[("Motor", "engine")] * 2, ("Amsel", "species")]
    assert "1 detection of 1 species" in printed
    assert "not counted as species: Motor (2)" in printed
    assert codes("species") == ["eurbla"]
    assert codes("occupancy") == ["eurbla", "amerob", "barswa", "Bufo bufo"]


def test_a_species_on_the_list_is_never_set_aside(survey, run):
    record("drive/A_20240601_060000.wav", "br")
    survey(
        "drive",
        "--lat",
        53,
        "--lon",
        -7.5,
        "--species",
        write("targets.txt", "American Robin"),
        "--format",
        "occupancy",
    )
    assert table("occupancy", "species_code", "detected") == [("amerob", "1")]
    assert table("unlikely", "species_code") == []


def test_times_that_state_no_zone_or_fall_into_a_change_of_the_clocks_are_named(survey):
    for seed, time in enumerate(("0310_023000", "0310_033000", "1103_003000", "1103_013000")):
        record(f"drive/2024{time}.wav", "r", seed)
    printed = survey("drive", "--lat", 42.48, "--lon", -76.45)
    assert (
        "4 files state no time zone, so the recorder's clock is taken to show local time (America/New_York)" in printed
    )
    assert "times: 2024-03-10 02:30 (20240310_023000.wav), 2024-11-03 01:30 (20241103_013000.wav)." in printed
    printed = survey("drive", "--sites", write("sites.csv", "folder,clock_zone\n.,UTC-5\n"))
    assert "local time" not in printed


@pytest.mark.parametrize(
    "text",
    [
        "species_code,threshold\neurbla,0.6\n",
        "Species;Min Confidence\nAmsel;0,6\n",
        "label,cutoff\nTurdus merula_Eurasian Blackbird,60%\n",
        "Scientific name\tCommon name\tThreshold\nTurdus merula merula\t\t0.6\n",
    ],
)
def test_thresholds_as_others_write_them(survey, text):
    record("drive/x.wav", "bBr")
    survey("drive", "--language", "de", "--thresholds", write("thresholds.csv", text))
    assert table("detections", "start_s") == [("1.0",), ("2.0",)]
