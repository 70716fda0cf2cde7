import io
import struct
from datetime import datetime
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import tone, write, write_sound
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from fieldmark.errors import UserError
from fieldmark.scan.origin import Position, clock_in_name, corrected_clock, position_in_name, read_origin
from fieldmark.scan.records import FileEntry, Root, Stamp
from fieldmark.scan.sites import Site, Sites, read_sites

DAWN = "2024-05-01T05:30:00"


def chunk(name, body):
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def comment(text):
    return chunk(b"LIST", b"INFO" + chunk(b"ICMT", text.encode() + b"\0"))


def guano(*lines):
    return chunk(b"guan", "\n".join(["GUANO|Version: 1.0", *lines]).encode())


def wamd(time, place=""):
    fields = {0: b"\1\0", 1: b"SM4", 5: time.encode(), 6: place.encode()}
    return chunk(b"wamd", b"".join(struct.pack("<HI", key, len(value)) + value for key, value in fields.items()))


def bext(time):
    return chunk(b"bext", (bytes(320) + time.encode()).ljust(602, b"\0"))


def origin(name, before=b"", after=b""):
    wav = write_sound(f"{name}.wav", tone(0.1)).read_bytes()
    Path(f"{name}.wav").write_bytes(chunk(b"RIFF", wav[8:36] + before + wav[36:] + after))
    return read_origin(Path(f"{name}.wav"))


@pytest.mark.parametrize(
    ("stem", "after_dawn"),
    [
        ("20240501_053000", ""),
        ("20240501_053000T", ""),
        ("S4A01234_0+1_20240501$053000", ""),
        ("SWIFT_20240501_053000Z", "+00:00"),
        ("Swift_20240501_053000(-0600)", "-06:00"),
        ("20240501T053000+1000_REC", "+10:00"),
        ("12_20240501T053000-0300_dawn", "-03:00"),
        ("20240501_053000-0300_dawn", "-03:00"),
        ("2024-05-01T05:30:00+05:45", "+05:45"),
        ("20240501_053000_UTC-5", "-05:00"),
        ("S20240501T053000.123456+1000_E20240501T063000.654321+1000", ".123456+10:00"),
        ("202405 1T053000+1000_REC", "+10:00"),
        ("20240501_053000-0600", ""),
        ("20240501_053000-063000", ""),
        ("20240501_053000-02", ""),
        ("20240501_053000.5AFCD4F4", ""),
        ("20240501_053000+40.1213-075.0015", ""),
        ("20240501_053000_250", ".250000"),
        ("5678.240501053000", ""),
        ("240501_053000", ""),
        ("123456_240501-053000", ""),
        ("240501_0530", ""),
        ("site_20240501_0530", ""),
        ("2024-05-01-birdnet-05:30:00", ""),
        ("2024-05-01-birdnet-RTSP_1-05:30:00", ""),
        ("turdus_merula_85p_20240501T053000Z", ""),
    ],
)
def test_times_in_names(stem, after_dawn):
    assert clock_in_name(f"2020-01-01 10.00.00/{stem}.wav").isoformat() == DAWN + after_dawn


@pytest.mark.parametrize(
    "stem", ["20241301_053000", "XC123456", "240501_0007", "20240501_0001", "19700101_000000", "a_2359-01052024"]
)
def test_counters_and_unset_clocks_are_no_times(stem):
    assert clock_in_name(f"{stem}.wav") is None


@given(st.text("0123456789_-+:. TZ", max_size=40))
def test_no_name_is_an_error(tail):
    time = clock_in_name(f"20240501_053000_{tail}")
    assert time.replace(tzinfo=None, microsecond=0).isoformat() == DAWN
    assert (clock_in_name(tail) or time).year > 1980


@pytest.mark.parametrize(
    ("name", "before", "after", "expected"),
    [
        ("5E90A4D4", b"", b"", "2020-04-10T16:54:44+00:00"),
        ("20240501_053000", comment("Recorded at 05:30:00 01/05/2024 (UTC-5) by AudioMoth"), b"", f"{DAWN}-05:00"),
        ("x", comment("Recorded at 05:30:00.250 01/05/2024 (UTC-0:30) by"), b"", f"{DAWN}.250000-00:30"),
        ("x", comment("Recorded at 05:30:00 01/05/2024 by AudioMoth"), b"", DAWN),
        ("x", comment("Recorded at 05:30:00 01/05/2024 (UTC)"), guano(f"Timestamp: {DAWN}"), f"{DAWN}+00:00"),
        ("x", b"", guano("Timestamp: 2024-05-01 05:30:00-4:00"), f"{DAWN}-04:00"),
        ("20240501_053000", b"", guano("Timestamp: yesterday"), DAWN),
        ("x", b"", wamd("2024-05-01 05:30:00-05:00"), f"{DAWN}-05:00"),
        ("x", wamd("2024-05-01 05:30:00.000"), b"", DAWN),
        ("TAKE0001", bext("2024-05-0105:30:00"), b"", DAWN),
        ("240501_0107", bext("2024:05:0105-30-00"), b"", DAWN),
        ("20240501_053000", bext("2025-01-0112:00:00"), b"", DAWN),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_times_in_headers(name, before, after, expected):
    assert origin(name, before, after).clock.isoformat() == expected


def test_frontier_labs_tags():
    with av.open(content := io.BytesIO(), "w", format="flac") as file:
        file.metadata.update(RecordingStart=f"{DAWN}+1000", SensorLocation="[-27.4819+153.0225]")
        stream = file.add_stream("flac", 32_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 9000), np.int16), "s16", "mono")
        frame.sample_rate = 32_000
        file.mux(stream.encode(frame) + stream.encode(None))
    Path("data").write_bytes(content.getvalue())
    found = read_origin(Path("data"))
    assert (found.clock.isoformat(), found.position) == (f"{DAWN}+10:00", (-27.4819, 153.0225))


@pytest.mark.parametrize(
    ("name", "after", "expected"),
    [
        ("x", guano("Loc Position: 53.25 -7.5"), (53.25, -7.5)),
        ("x", guano("Loc Position: 0.0 0.0"), None),
        ("x", wamd("", "WGS84,53.25,S,7.5,W,12"), (-53.25, -7.5)),
        ("x", wamd("", "WGS84,53.25,-7.5"), (53.25, -7.5)),
        ("x", wamd("", "WGS84,,,,"), None),
        ("20240501_053000_Dawn [-1.25 178.5]", b"", (-1.25, 178.5)),
        ("20240501_053000_Dawn _53.2500 -7.5000_", b"", (53.25, -7.5)),
        ("20240501T053000Z_+53.2500-007.5000+2.79CRSWGS_84", b"", (53.25, -7.5)),
        ("20240501_053000_+53-007", b"", (53, -7)),
        ("robin_12.0000-15.0000", b"", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_positions(name, after, expected):
    assert origin(name, after=after).position == expected
    assert after or position_in_name(name) == expected


def test_a_stored_clock_gains_what_its_name_says_and_keeps_what_its_header_said():
    assert corrected_clock(DAWN, "20240501T053000+1000_REC.wav") == f"{DAWN}+10:00"
    assert corrected_clock("", "a/240501_053000.wav") == DAWN
    assert corrected_clock(f"{DAWN}-05:00", "20240501_053000.wav") == f"{DAWN}-05:00"


@pytest.mark.parametrize(
    ("clock", "name", "overruled"),
    [
        (f"{DAWN}+00:00", "20240501_053000.wav", True),
        (f"{DAWN}+10:00", "x.wav", False),
        (DAWN, "x.wav", False),
        ("2024-04-30T19:30:00+00:00", "20240501_053000.wav", False),
    ],
)
def test_clock_zone_overrules_a_file(clock, name, overruled):
    site = Site(".", "Creek", "Australia/Brisbane", "UTC+10")
    assert site.local(datetime.fromisoformat(clock), name).isoformat() == f"{DAWN}+10:00"
    assert site.overrules(datetime.fromisoformat(clock), name) == overruled


@pytest.mark.parametrize(
    "cells", ["53,5;-7,5", "5.35E+01;-7.5", "53.5 N;7.5W", "53°30'N;7° 30' 0\" W", "53.5°;\N{MINUS SIGN}7.5"]
)
def test_coordinates_as_people_write_them(cells):
    sites = read_sites(write("s.csv", f"Folder;Lat;Long\na;{cells}\nb;NA;NA\n"))
    assert [site.position for site in sites] == [(53.5, -7.5), None]


def test_zones_that_r_left_empty_are_none():
    (site,) = read_sites(write("s.csv", "folder,site,time_zone,clock_zone\na,Pond,NA,NA\n"))
    assert (site.time_zone, site.clock_zone) == ("", "")


def test_a_zone_in_decimal_hours_is_told_the_form():
    with pytest.raises(UserError, match=r"UTC\+5:30"):
        read_sites(write("s.csv", "folder,time_zone\na,GMT+5.5\n"))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("153;-27", "swapped"),
        ("7.5W;53N", "swapped"),
        ("53;", "longitude is missing"),
        ("5930000;600000", "Give degrees"),
        ("53°75';7", "not in degrees"),
        ("nan;7", "not in degrees"),
    ],
)
def test_impossible_coordinates_are_refused(cells, cause):
    with pytest.raises(UserError, match=f"line 2.*{cause}"):
        read_sites(write("s.csv", f"folder;latitude;longitude\na;{cells}\n"))


def test_unknown_columns_and_doubtful_coordinates_are_named(caplog):
    read_sites(write("s.csv", "folder,time_zone,recorder_zone,lat,lon\na,America/New_York,UTC,42,76\n"))
    assert "recorder_zone" in caplog.text
    assert "far from America/New_York" in caplog.text


def test_coordinates_give_the_zone_where_none_is_stated():
    sites = [Site("row", latitude=-27.5, longitude=153), Site("stated", time_zone="UTC")]

    def find(name, position=None):
        return Sites(sites, (53, -7.5))(FileEntry(name, Path(), Root(Path("/data")), Stamp(), position=position))

    paris = Position(48.85, 2.35)
    zones = [find("row/x", paris), find("other/x", paris), find("other/x"), find("stated/x")]
    assert [site.time_zone for site in zones] == ["Australia/Brisbane", "Europe/Paris", "Europe/Dublin", "UTC"]
    assert find("stated/x").position == (53, -7.5)


def test_a_site_stored_without_coordinates_loads():
    stored = '{"folder": "a", "name": "A", "time_zone": "UTC", "clock_zone": ""}'
    assert TypeAdapter(Site).validate_json(stored) == Site("a", "A", "UTC")
