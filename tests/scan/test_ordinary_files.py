"""Files from phones, bat detectors and other programs, which a scan once misread or passed over."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import prepared, rows_of, write, write_sound
from tiny_scans import RATE_HZ, detected, record, song

from fieldmark.common.species import Species


def with_chunk(path, name, content):
    content += b"\0" * (len(content) % 2)
    body = path.read_bytes()[8:] + name + struct.pack("<I", len(content)) + content
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)


def encode(path, codec, metadata=(), **options):
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(path, "w", options=options) as file:
        file.metadata.update(metadata)
        track = file.add_stream(codec, 32_000, layout="mono")
        samples = np.interp(np.arange(64_000) / 4, np.arange(2 * RATE_HZ), song("BB")).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 32_000, 0, Fraction(1, 32_000)
        file.mux(track.encode(frame) + track.encode(None))


def test_a_time_expanded_file_is_trained_on_at_its_true_speed():
    path = write_sound("x.wav", np.full(64_000, 0.1), 32_000)
    with_chunk(path, b"guan", b"GUANO|Version: 1.0\nTE: 4\nSamplerate: 128000")
    assert prepared([path], 32_000, "cache")[0][path].samples == 16_000


@pytest.mark.parametrize(
    ("name", "content", "header_hz"),
    [
        (b"guan", b"GUANO|Version: 1.0\nTE: 4\nSamplerate: 8000", 2000),
        (b"guan", b"GUANO|Version: 1.0\nTE: 4\nSamplerate: 8000", 8000),  # already played back at its true speed
        (b"wamd", struct.pack("<HIH", 15, 2, 4), 2000),
    ],
)
def test_a_time_expanded_file_is_heard_at_its_true_speed(scan_tones, name, content, header_hz):
    with_chunk(write_sound("drive/x.wav", song("b-r"), header_hz), name, content)
    scan_tones("drive")
    assert detected() == [("x.wav", "0.0", "eurbla"), ("x.wav", "2.0", "eurrob1")]


@pytest.mark.parametrize(
    ("name", "time"),
    [
        ("Marsh_20240501_093000_Z.wav", "2024-05-01T05:30:00-04:00"),
        ("Marsh_20240501_053000_Zone2.wav", "2024-05-01T05:30:00-04:00"),
        ("S20240501T193000250+1000_E20240501T193001250+1000.wav", "2024-05-01T05:30:00.250-04:00"),
    ],
)
def test_a_zone_or_a_fraction_in_the_name(scan_tones, name, time):
    record(f"drive/{name}", "b")
    scan_tones("drive", "--sites", write("sites.csv", "folder,time_zone\n.,America/New_York\n"))
    assert rows_of("out/files.csv")[0]["time"] == time


def test_a_phone_s_own_place_and_date_are_used(scan_tones):
    place = "+42.4800-076.4500+300.000/"
    apple = {
        "com.apple.quicktime.creationdate": "2024-05-01T06:10:00-0400",
        "com.apple.quicktime.location.ISO6709": place,
    }
    encode("drive/IMG_0001.mov", "aac", apple, movflags="use_metadata_tags")
    encode("drive/memo.m4a", "aac", {"creation_time": "2024-05-01T10:10:00Z", "location": place})
    encode("drive/20240501_061000.m4a", "aac", {"creation_time": "2025-01-01T00:00:00Z", "location": place})
    scan_tones("drive", "--allow", "all")
    files = [(row["time"], row["time_zone"]) for row in rows_of("out/files.csv")]
    assert files == [("2024-05-01T06:10:00-04:00", "America/New_York")] * 3


def test_every_format_that_the_decoder_reads_is_scanned(scan_tones):
    codecs = {
        "mka": "flac",
        "wv": "wavpack",
        "au": "pcm_s16be",
        "mp2": "mp2",
        "ac3": "ac3",
        "tta": "tta",
        "avi": "pcm_s16le",
    }
    for suffix, codec in codecs.items():
        encode(f"drive/x.{suffix}", codec)
    scan_tones("drive")
    assert {name for (name,) in detected("out", "file")} == {f"x.{suffix}" for suffix in codecs}


def test_a_recording_that_is_passed_over_is_named(scan_tones):
    packed = record("drive/a.wav", "b").read_bytes()
    Path("drive/b.w4v").write_bytes(packed[:20] + b"AW" + packed[22:])
    Path("drive/c.wac").write_bytes(b"WAac\4\1" + packed)
    Path("drive/.d.wav").write_bytes(packed)
    write("drive/e.sud", "a SoundTrap's")
    encode("drive/f.mka", "flac")
    Path("drive/f.mka").rename("drive/f.dat")
    assert "left out: .d.wav, e.sud, f.dat." in scan_tones("drive")
    assert ["convert it to WAV" in row["message"] for row in rows_of("out/files.csv")] == [False, True, True]


@pytest.mark.parametrize(
    "text",
    [
        "Turdus merula merula",
        "Turdus merula Linnaeus, 1758",
        "Eurasian Blackbird (Western)",
        "Blackbird (Turdus merula)",
        "Blackbird, Eurasian",
        "Turdus merula,Amsel,0.93",
        "1. Eurasian Blackbird",
        '"","x"\n"1","Turdus merula"',
        '["Turdus merula"]',
        "Sci_Name;Com_Name\nTurdus merula;Amsel",
        "Row #,Common Name,Scientific Name\n1,Common Blackbird,Turdus merula\n2,,",
    ],
)
def test_species_lists_as_others_write_them(scan_tones, text):
    record("drive/x.wav", "brt")
    scan_tones("drive", "--species", write("list.txt", text))
    assert detected("out", "species_code") == [("eurbla",)]


@pytest.mark.parametrize("text", ["Turdus merula x pilaris", "Turdus merula/torquatus", "Turdus sp."])
def test_a_hybrid_or_a_group_stands_for_no_species(scan_tones, refused, text):
    record("drive/x.wav", "b")
    scan_tones("drive")
    assert "knows no species" in refused("tables", "out", "--species", write("list.txt", text))


def test_a_species_that_was_split_off_suggests_the_old_one(scan_tones, model):
    model.species = (*model.species[:2], Species("Larus argentatus_Herring Gull", "Larus argentatus", "Herring Gull"))
    record("drive/x.wav", "b")
    assert "Did you mean 'Herring Gull'?" in scan_tones(
        "drive", "--species", write("list.txt", "American Herring Gull\neurbla")
    )
