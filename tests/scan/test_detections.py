"""Clock times, and the arithmetic between scores and detections."""

from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from helpers import tone, write, write_sound
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.common.window_scores import sparse
from fieldmark.errors import UserError
from fieldmark.media.audio import Decoder
from fieldmark.postprocess import in_context
from fieldmark.review import calibration
from fieldmark.scan import detections
from fieldmark.scan.clock import later, parse_zone, read_clock
from fieldmark.scan.sites import SiteFinder, read_sites
from fieldmark.schema import PostProcess


def chunk(name, body):
    return name + len(body).to_bytes(4, "little") + body + bytes(len(body) % 2)


@pytest.mark.parametrize(
    ("name", "comment", "guano", "expected"),
    [
        ("20240501_053000", "", "", "2024-05-01T05:30:00"),
        ("S4A01234_0+1_20240501$053000", "", "", "2024-05-01T05:30:00"),
        ("SWIFT_20240501_053000Z", "", "", "2024-05-01T05:30:00+00:00"),
        ("5E90A4D4", "", "", "2020-04-10T16:54:44+00:00"),
        ("20241301_053000", "", "", None),
        ("XC123456", "", "", None),
        ("20240501_053000", "Recorded at 05:30:00 01/05/2024 (UTC-5) by AudioMoth", "", "2024-05-01T05:30:00-05:00"),
        ("x", "Recorded at 05:30:00 01/05/2024 (UTC+5:30) during deployment", "", "2024-05-01T05:30:00+05:30"),
        ("x", "Recorded at 05:30:00.250 01/05/2024 (UTC-0:30) by", "", "2024-05-01T05:30:00.250000-00:30"),
        ("x", "Recorded at 05:30:00 01/05/2024 by AudioMoth", "", "2024-05-01T05:30:00"),
        ("x", "", "2024-05-01 05:30:00-4:00", "2024-05-01T05:30:00-04:00"),
        ("x", "Recorded at 05:30:00 01/05/2024 (UTC)", "2024-05-01T05:30:00", "2024-05-01T05:30:00+00:00"),
        ("20240501_053000", "", "yesterday", "2024-05-01T05:30:00"),
    ],
)
def test_clock_times(name, comment, guano, expected):
    wav = write_sound(f"{name}.wav", tone(0.1)).read_bytes()
    before = chunk(b"LIST", b"INFO" + chunk(b"ICMT", comment.encode() + b"\0"))
    after = chunk(b"guan", f"GUANO|Version: 1.0\nTimestamp: {guano}\n".encode())
    (path := Path(f"{name}.wav")).write_bytes(chunk(b"RIFF", wav[8:36] + before + wav[36:] + after))
    list(decoder := Decoder(path, 32_000))
    clock = read_clock(path, decoder.comment)
    assert (clock and clock.isoformat()) == expected


def test_time_runs_through_a_change_of_the_clocks():
    start = datetime(2024, 3, 31, 1, 30, tzinfo=ZoneInfo("Europe/Paris"))
    assert later(start, 3600).isoformat() == "2024-03-31T03:30:00+02:00"
    assert [str(parse_zone(text)) for text in ("utc", "2", "GMT-03:30", "europe/paris")] == [
        "UTC", "UTC+02:00", "UTC-03:30", "Europe/Paris",
    ]  # fmt: skip


def test_the_deepest_folder_gives_the_site():
    sites = read_sites(write("s.csv", "folder,site\na,A\na\\b\\,B\n/data/c,C\nunused,U\n"))
    find = SiteFinder(sites, "/data")
    assert [find(name).name for name in ("a/x", "a/b/c/x", "c/x", "ab/d/x", "x")] == ["A", "B", "C", "ab/d", "data"]
    assert find.unused == {"unused"}
    with pytest.raises(UserError, match=r"line 2.*Did you mean 'Europe/Paris'"):
        read_sites(write("s.csv", "folder,time_zone\na,Europe/Pariss\n"))


@given(st.integers(0, 999), st.integers(1, 9), st.floats(0, 1))
def test_sparse_smoothing_is_the_dense_one(seed, windows, weight):
    rng = np.random.default_rng(seed)
    values = (rng.uniform(0.02, 1, (windows, 4)) * (rng.random((windows, 4)) < 0.5)).astype(np.float32)
    expected = in_context(values, PostProcess(smoothing=weight))[values > 0]
    assert detections.smoothed(sparse(values, 0), windows, weight, 1) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 999), st.sampled_from([1, 2, 5]))
def test_merging_covers_the_same_seconds_with_runs_that_do_not_touch(seed, step_s):
    scores = sparse(np.random.default_rng(seed).uniform(-2, 1, (20, 3)), 0)
    rows = detections.in_seconds(scores, scores["score"], step_s, 5, 200)
    runs = detections.merged(rows)

    def seconds(found):
        return {(species, at) for start, end, species, _ in found.tolist() for at in range(int(start), int(end))}

    assert seconds(runs) == seconds(rows)
    assert len(runs) == sum((species, at - 1) not in seconds(rows) for species, at in seconds(rows))
    assert runs["score"].max(initial=0) == rows["score"].max(initial=0)


def test_a_threshold_follows_the_scans_scores_and_not_the_samples():
    scores, right = np.array([0.5, 0.5, 0.7, 0.7, 0.9, 0.9]), np.array([0, 0, 1, 0, 1, 1], bool)
    counts = np.zeros(calibration.STEPS)
    counts[[500, 700, 900]] = 100
    assert calibration.threshold_for(0.9, scores, right, counts) == (0.9, 1)
    assert calibration.threshold_for(0.7, scores, right, counts) == (0.7, 0.75)
    counts[900] = 900
    assert calibration.threshold_for(0.9, scores, right, counts) == (0.7, 0.95)
    assert calibration.threshold_for(0.5, scores, right & False, counts) is None
