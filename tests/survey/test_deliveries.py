"""What a survey hands over: the species list, plots, Darwin Core and eBird."""

import csv
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from dwca.darwincore.utils import qualname
from dwca.read import DwCAReader
from helpers import write
from hypothesis import given, strategies
from stand_ins import CLASSES, label_table
from survey_scans import BLACKBIRD, SWALLOW, TOAD, judge, record, table

from fieldmark.common.species import Species
from fieldmark.formats.species_list import read_label_table, species_in
from fieldmark.models import languages
from fieldmark.models.base import Companions
from fieldmark.scan.detections import Findings
from fieldmark.scan.origin import Position
from fieldmark.scan.outputs import databases, plots
from fieldmark.scan.outputs.plots import BEFORE_SUNRISE, Activity, since_sunrise
from fieldmark.scan.store import open_store

IRELAND = ("--lat", 53, "--lon", -7.5)


def occurrences(*terms):
    with DwCAReader("out/darwin_core.zip") as archive:
        assert archive.descriptor.core.type == qualname("Occurrence")
        return [tuple(row.data[f"http://rs.tdwg.org/dwc/terms/{term}"] for term in terms) for row in archive]


def ebird_rows():
    texts = [file.read_text("utf-8") for file in sorted(Path("out/ebird_import").glob("*.csv"))]
    assert not any('"' in text for text in texts)
    return [row for text in texts for row in csv.reader(text.splitlines())]


def activity():
    with open_store(Path("out")) as store:
        activity = Activity()
        for found in Findings(store, store.read_settings()):
            activity.add(found, found.site)
        return activity


def test_the_species_list_sums_each_site(survey, run):
    record("drive/pond/A_20240601_235958.wav", "b-B")
    record("drive/pond/A_20240604_060000.wav", "sb")
    record("drive/wood/undated.wav", "-b")
    survey("drive")
    judge(("pond/A_20240604_060000.wav", 1, BLACKBIRD, "right"))
    run("tables", "out")
    columns = ("site", "species_code", "detections", "days", "first", "last", "best_score", "confirmed", "best_start_s")
    assert table("species", *columns) == [
        ("pond", "eurbla", "3", "3", "2024-06-01T23:59:58", "2024-06-04T06:00:01", "0.8", "1", "2.0"),
        ("pond", "barswa", "1", "1", "2024-06-04T06:00:00", "2024-06-04T06:00:00", "0.5", "0", "0.0"),
        ("wood", "eurbla", "1", "", "", "", "0.5", "0", "1.0"),
    ]


def test_a_reader_accepts_the_occurrences_and_their_ids_last(survey, run):
    record("drive/pond/A_20240601_060000.wav", "bres")
    sites = write("sites.csv", 'folder,site\npond,"Mill ""Pond"", west"\n')
    assert "nobody has checked" in survey("drive", *IRELAND, "--sites", sites, "--format", "darwin-core")
    terms = ("scientificName", "basisOfRecord", "eventDate", "locality", "decimalLongitude")
    assert occurrences(*terms) == [
        ("Turdus merula", "MachineObservation", "2024-06-01T06:00:00+01:00", 'Mill "Pond", west', "-7.5"),
        ("Hirundo rustica", "MachineObservation", "2024-06-01T06:00:03+01:00", 'Mill "Pond", west', "-7.5"),
    ]
    ids = occurrences("occurrenceID")
    assert len(set(ids)) == 2

    shutil.rmtree("out")
    Path("drive/pond").rename("drive/lake")
    survey("drive", *IRELAND, "--language", "de", "--format", "darwin-core")
    assert occurrences("occurrenceID") == ids
    judge(("lake/A_20240601_060000.wav", 3, SWALLOW, "right"))
    run("tables", "out")
    assert occurrences("identificationVerificationStatus") == [("unverified",), ("verified",)]
    run("tables", "out", "--confirmed-only")
    assert occurrences("occurrenceID") == ids[1:]


def test_coordinates_leave_the_scan_coarse_and_species_can_be_withheld(survey, run):
    name = "20240601_060000_Dawn [53.2749 -7.5312].wav"
    record(f"drive/{name}", "bs")
    survey("drive")
    judge((name, 0, BLACKBIRD, "right"), (name, 1, SWALLOW, "right"))
    run("tables", "out", "--format", "darwin-core,ebird")
    terms = (
        "decimalLatitude",
        "decimalLongitude",
        "coordinateUncertaintyInMeters",
        "countryCode",
        "kingdom",
        "taxonRank",
    )
    assert occurrences(*terms) == [("53.3", "-7.5", "7900", "IE", "Animalia", "species")] * 2
    assert all("rounded" in cell for (cell,) in occurrences("dataGeneralizations"))
    assert ["rounded" in row[18] for row in ebird_rows()] == [True, True]
    with ZipFile("out/darwin_core.zip") as archive:
        assert "53.27" not in str([*map(archive.read, archive.namelist()), ebird_rows()])
    with DwCAReader("out/darwin_core.zip") as archive:
        assert archive.metadata.find("dataset/title").text == "Acoustic survey: drive"

    own = write("out/eml.xml", "<eml><dataset><title>Mine</title></dataset></eml>").read_bytes()
    run("tables", "out", "--exact-coordinates", "--withhold", "Barn Swallow")
    run("tables", "out")
    assert occurrences("scientificName", "decimalLatitude", "dataGeneralizations") == [("Turdus merula", "53.2749", "")]
    assert [(row[0], row[6]) for row in ebird_rows()] == [("Eurasian Blackbird", "53.274900")]
    assert ZipFile("out/darwin_core.zip").read("eml.xml") == own


def test_copies_of_a_recording_get_ids_of_their_own_and_gaps_are_named(survey):
    record("drive/pond/x.wav", "b")
    record("drive/wood/x.wav", "b")
    survey("drive")
    judge(("pond/x.wav", 0, BLACKBIRD, "right"))
    printed = survey("drive", "--format", "darwin-core,ebird")
    assert len(set(occurrences("occurrenceID"))) == 2
    assert "2 Darwin Core occurrences lack coordinates" in printed
    assert "leaves out 2 detections without one" in printed
    assert ebird_rows() == []


def test_ebird_gets_a_checklist_of_birds_for_each_site_and_day(survey, run, monkeypatch):
    record("drive/pond/A_20240601_061500.wav", "bBte")
    record("drive/pond/A_20240602_070000.wav", "sb")
    sites = write("sites.csv", 'folder,site\npond,"=Mill ""Pond"", west"\n')
    printed = survey("drive", *IRELAND, "--sites", sites, "--language", "de", "--format", "ebird")
    assert "only confirmed detections, and is empty" in printed
    assert ebird_rows() == []
    judge(*(("pond/A_20240601_061500.wav", at, each, "right") for at, each in enumerate((BLACKBIRD, BLACKBIRD, TOAD))))
    judge(*(("pond/A_20240602_070000.wav", at, each, "right") for at, each in enumerate((SWALLOW, BLACKBIRD))))
    assert "left out of its export: Common Toad" in run("tables", "out")
    first, *others = ebird_rows()
    assert first[:18] == [
        "Eurasian Blackbird", "Turdus", "merula", "X", "2 detections confirmed by ear; best score 0.80",
        "'=Mill Pond west", "53.0", "-7.5", "06/01/2024", "06:15", "", "IE", "Incidental", "1", "", "N", "", "",
    ]  # fmt: skip
    assert [(len(row), row[0], row[8]) for row in others] == [
        (19, "Eurasian Blackbird", "06/02/2024"),
        (19, "Barn Swallow", "06/02/2024"),
    ]

    monkeypatch.setattr(databases, "MAX_BYTES", 600)
    run("tables", "out")
    assert len(Path("out/ebird_import/ebird-2.csv").read_bytes().splitlines()) == 2
    assert ebird_rows() == [first, *others]


def test_ebird_takes_birdnet_3_s_own_names(survey, singers, mirror, run):
    newer = [
        ("BN1", "Turdus novus", "Newly Split Blackbird", "newbla1", ""),
        ("BN2", "Turdus migratorius", "Renamed Robin", "amerob", ""),
    ]
    write("v3/labels.csv", label_table([*newer, *CLASSES[2:]]).decode())
    singers.species = species_in(read_label_table(Path("v3/labels.csv")))
    record("drive/A_20240601_060000.wav", "br")
    survey("drive")
    judge(*(("A_20240601_060000.wav", at, singers.species[at], "right") for at in range(2)))
    with patch.object(languages, "companions_of", lambda _: Companions(labels=Path("v3/labels.csv"))):
        run("tables", "out", "--format", "ebird")
    assert [row[0] for row in ebird_rows()] == ["Newly Split Blackbird", "Renamed Robin"]


def test_a_model_that_knows_only_codes_is_exported_under_names(survey, singers):
    singers.species = tuple(map(Species, ("eurbla", "amerob", "barswa", "mystery", "engine")))
    record("drive/A_20240601_060000.wav", "bte")
    survey("drive")
    judge(*(("A_20240601_060000.wav", at, Species(code), "right") for at, code in enumerate(("eurbla", "mystery"))))
    assert "gives the code of: mystery" in survey("drive", "--format", "darwin-core,ebird")
    assert occurrences("scientificName") == [("Turdus merula",), ("mystery",)]
    assert [row[:3] for row in ebird_rows()] == [["Eurasian Blackbird", "Turdus", "merula"], ["mystery", "", ""]]


@pytest.mark.parametrize(
    ("position", "zone", "sunrise"),
    [
        ((53.35, -6.26), "Europe/Dublin", "2024-06-21T04:57"),
        ((-36.85, 174.76), "Pacific/Auckland", "2024-06-21T07:34"),
        ((21.31, -157.86), "Pacific/Honolulu", "2024-12-21T07:05"),
    ],
)
@pytest.mark.parametrize("hours", [-3.5, 0, 19.5])
def test_time_since_a_known_sunrise(position, zone, sunrise, hours):
    time = datetime.fromisoformat(sunrise).replace(tzinfo=ZoneInfo(zone)) + timedelta(hours=hours)
    assert abs(since_sunrise(time, Position(*position)) - timedelta(hours=hours)) < timedelta(minutes=3)


@given(strategies.floats(-90, 90), strategies.floats(-180, 180), strategies.integers(0, 366 * 24))
def test_only_high_latitudes_go_without_a_sunrise(latitude, longitude, hour):
    since = since_sunrise(datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=hour), Position(latitude, longitude))
    assert abs(latitude) > 65 if since is None else -BEFORE_SUNRISE <= since < timedelta(days=1)


def test_rates_allow_for_the_time_recorded(survey):
    record("drive/short/A_20240601_053000.wav", "bb")
    record("drive/long/A_20240603_053000.wav", "bb------")
    survey("drive", *IRELAND)
    by_site, season, sunrise = plots.charts(activity())
    assert plots.rates(by_site, [0])[2].tolist() == [pytest.approx([900, 3600])]
    np.testing.assert_allclose(plots.rates(season, [0])[2], [[3600, np.nan, 900]])
    hours, detections, _ = plots.rates(sunrise, [0])
    assert np.flatnonzero(hours).tolist() == np.flatnonzero(detections).tolist() == [sunrise.line_at]  # it rose at 5:10


def test_a_sliver_of_recording_does_not_set_the_peak():
    shares = plots.share_of_peak(np.array([2, 2, 0.001, 0]), np.array([[5, 10, 1000, np.nan], [0, 0, 1000, np.nan]]))
    np.testing.assert_allclose(shares, [[0.5, 1, 1, np.nan], [0, 0, 1, np.nan]])


def test_the_midnight_sun_and_files_without_a_place_are_plotted_by_the_clock(survey):
    record("drive/svalbard/A_20240621_055959.wav", "bb")
    record("drive/nowhere/A_20240621_060000.wav", "b", 1)
    survey("drive", "--sites", write("sites.csv", "folder,latitude,longitude\nsvalbard,78.2,15.6\n"))
    *_, last = drawn = list(plots.charts(activity()))
    assert [chart.name for chart in drawn] == ["species_by_site", "season", "time_of_day"]
    assert plots.rates(last, [0])[1][0, 4:8].tolist() == [0, 1, 2, 0]


def test_plots_are_drawn_whatever_the_names(survey):
    record("drive/$\\frac$/A_20240601_053000.wav", "bse")
    survey("drive", *IRELAND, "--language", "zh", "--format", "plots")
    names = sorted(file.name for file in Path("out/survey_plots").glob("[!.]*"))
    assert names == ["plots.pdf", "season.png", "species_by_site.png", "sunrise.png"]


def test_a_plain_scan_does_not_import_what_only_plots_and_places_need():
    code = "import sys, fieldmark.scan; print({'matplotlib', 'astral', 'tzfpy', 'pandas'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
