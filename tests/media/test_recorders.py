"""What field recorders do to their files: channels, headers, gaps, dead microphones and failing drives."""

import errno
import io
import os
import struct
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from helpers import prepared, tone, write, write_sound

from fieldmark.media.audio import Decoder, regular_starts, windows
from fieldmark.media.audio_file import (
    ReadFailure,
    UnreadableAudio,
    elapsed_s,
    file_s,
    gaps_from_bytes,
    looks_like_audio,
    open_container,
    open_file,
    read_gaps,
)
from fieldmark.media.dead_microphone import dead_message, dead_windows

RATE_HZ = 32_000
TIMES_S = np.arange(3 * RATE_HZ) / RATE_HZ


def noise(level, samples=3 * RATE_HZ, seed=0):
    return np.random.default_rng(seed).normal(0, level, samples).astype(np.float32)


def call(level):
    return (level * np.sin(2 * np.pi * 3500 * TIMES_S) * (abs(TIMES_S - 1) < 0.15)).astype(np.float32)


def decoded(path, rate_hz=RATE_HZ, **options):
    decoder = Decoder(Path(path), rate_hz, **options)
    return np.concatenate([np.zeros(0), *decoder]), decoder.problem


BIRD = call(0.02) + noise(0.002)
HUM = 0.2 * np.sin(2 * np.pi * 50 * TIMES_S)
WIND = soxr.resample(noise(0.1, 3 * 1600, 1), 1600, RATE_HZ) * (1 + np.sin(4 * TIMES_S) / 2)


@pytest.mark.parametrize(
    "channels",
    [
        (HUM, BIRD),
        (BIRD, WIND),
        (np.sign(HUM) * 0.2, BIRD),
        (noise(0.1, seed=2), BIRD),
        (noise(1e-4, seed=2), BIRD),
        (0 * HUM, HUM, BIRD, WIND),
    ],
    ids=["hum", "wind", "buzz", "loud hiss", "dead", "four"],
)
def test_the_channel_with_the_bird_is_kept_for_scans_and_training(channels, tmp_path):
    path = write_sound(tmp_path / "a.wav", np.column_stack(channels))
    assert np.allclose(decoded(path)[0], BIRD, atol=1e-4)
    sounds, _ = prepared([path], RATE_HZ, tmp_path / "cache")
    assert np.allclose(sounds[path].read(0, len(BIRD)), BIRD, atol=1e-4)


def test_a_shared_hum_does_not_hide_that_the_bird_cancels():
    samples, _ = decoded(write_sound("a.wav", np.column_stack([HUM / 4 + BIRD, HUM / 4 - BIRD])))
    assert np.allclose(abs(samples - HUM / 4), abs(BIRD), atol=1e-4)


def test_ordinary_stereo_is_averaged_unless_a_channel_is_asked_for():
    left = call(0.02) + noise(0.01, seed=3)
    right = call(0.03) + noise(0.01, seed=4)
    path = write_sound("a.wav", np.column_stack([left, right]))
    assert np.allclose(decoded(path)[0], (left + right) / 2, atol=1e-4)
    assert np.allclose(decoded(path, channel=2)[0], right, atol=1e-4)
    with pytest.raises(UnreadableAudio, match="2 channels, so there is no channel 3"):
        decoded(path, channel=3)


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "W64", "AIFF"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
def test_uncompressed_files_give_libsndfiles_samples(kind, subtype):
    path = write_sound(
        "a.wav",
        np.column_stack([BIRD, HUM])[:999],
        format=kind,
        subtype=subtype.replace("U8", "S8") if kind == "AIFF" else subtype,
    )
    samples, problem = decoded(path, channel=2)
    assert (samples.tolist(), problem) == (soundfile.read(path, dtype="float32")[0][:, 1].tolist(), "")


@pytest.mark.parametrize("stated", [0, 8000])
@pytest.mark.parametrize(
    ("kind", "name", "skip", "number", "extra"),
    [
        ("WAV", b"data", 4, "<I", 0),
        ("RF64", b"ds64", 16, "<Q", 0),
        ("W64", b"data", 16, "<Q", 24),
        ("AIFF", b"SSND", 4, ">I", 8),
    ],
)
def test_a_header_that_says_too_little_is_not_believed(kind, name, skip, number, extra, stated, tmp_path):
    path = write_sound(tmp_path / "a.wav", BIRD, format=kind)
    whole, _ = decoded(path)
    content = bytearray(path.read_bytes())
    struct.pack_into(number, content, content.index(name) + skip, stated + extra)
    path.write_bytes(content + (b"guan\4\0\0\0text" if kind == "WAV" else b""))
    samples, problem = decoded(path)
    assert np.array_equal(samples, whole)
    assert "says less" in problem
    assert prepared([path], RATE_HZ, tmp_path / "cache")[0][path].samples == len(BIRD)


@pytest.mark.parametrize("kind", ["RF64", "W64", "AIFF"])
def test_a_little_missing_from_the_end_is_reported(kind):
    path = write_sound("a.wav", BIRD, format=kind)
    path.write_bytes(path.read_bytes()[:-10_000])
    assert "cut short" in decoded(path)[1]


def test_flac_that_holds_more_than_it_says_is_reported():
    path = write_sound("a.flac", BIRD)
    content = path.read_bytes()
    path.write_bytes(content[:22] + struct.pack(">I", 1000) + content[26:])
    samples, problem = decoded(path)
    assert (len(samples), "says less" in problem) == (len(BIRD), True)


@pytest.mark.parametrize("tag", [b"id3 \x20\x4e\0\0", b"ID3\3\0\0\0\0"])
def test_a_large_tag_after_the_samples_is_not_sound(tag):
    path = write_sound("a.wav", BIRD)
    path.write_bytes(path.read_bytes() + tag + b"x" * 20_000)
    samples, problem = decoded(path)
    assert (len(samples), problem) == (len(BIRD), "")


@pytest.mark.parametrize("wild", [1e30, -1e8, np.nan, np.inf])
def test_wild_samples_are_reported_and_their_window_is_kept(wild):
    samples = BIRD.copy()
    samples[[5, 40_000]] = wild
    read, problem = decoded(write_sound("a.wav", samples, subtype="FLOAT"))
    assert np.array_equal(read, np.where(samples == BIRD, BIRD, 0))
    assert "(2) were read as silence" in problem


def test_floats_on_the_scale_of_integers_are_sound():
    assert decoded(write_sound("a.wav", BIRD * 2**31, subtype="FLOAT"))[1] == ""


@pytest.mark.parametrize(
    ("name", "rate_hz", "seeks"),
    [("a.wav", 8_000, True), ("a.wav", 11_025, True), ("a.flac", 11_025, True), ("a.ogg", 8_000, False)],
)
def test_a_late_start_gives_the_windows_of_an_unbroken_pass(name, rate_hz, seeks, monkeypatch):
    sound = np.column_stack([noise(0.05, 60 * rate_hz, seed) for seed in (0, 1)]) + 0.2
    path = write_sound(name, sound, rate_hz)

    def cut(skipped):
        decoder = Decoder(path, 8_000, start=skipped * 24_000)
        return dict(windows(decoder, islice(regular_starts(3, 8_000), skipped, None), 24_000, 8_000)), decoder.seconds

    whole, seconds = cut(0)
    for skipped in (1, 3, 7, 25, 19):
        blocks = []
        monkeypatch.setattr("fieldmark.media.audio.to_mono", lambda x, _, seen=blocks: seen.append(1) or x.mean(axis=0))
        rest, rest_seconds = cut(skipped)
        assert (list(rest), rest_seconds) == (list(whole)[skipped:], seconds)
        assert all(abs(window - whole[start]).max() < 1e-5 for start, window in rest.items())
    assert (len(blocks) <= 3) == seeks


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_read_error_is_not_damage(name, share, monkeypatch):
    content = write_sound(name, noise(0.1, 30 * RATE_HZ)).read_bytes()

    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() <= share * len(content) < self.tell() + size:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    monkeypatch.setattr(Path, "open", lambda *_: Failing(content))
    with pytest.raises(ReadFailure, match="Input/output error"):
        decoded(name)


def test_no_python_code_runs_inside_ffmpeg_where_it_would_swallow_ctrl_c():
    called = []
    with open_file(write_sound("a.flac", noise(0.1, 10 * RATE_HZ))) as file, open_container(file) as container:
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
        try:
            packets = list(container.demux())
        finally:
            sys.setprofile(None)
    assert len(packets) > 10
    assert "read" not in called


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_refused_without_waiting():
    os.mkfifo("a.wav")
    assert not looks_like_audio(Path("a.wav"))
    with pytest.raises(UnreadableAudio, match="pipe"):
        decoded("a.wav")


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "W64"])
def test_audio_is_known_without_its_extension(kind):
    assert looks_like_audio(write_sound("data", tone(1), format=kind))
    assert len(decoded("data")[0]) == pytest.approx(RATE_HZ, abs=200)
    assert not looks_like_audio(write("CONFIG", "ID3 of the recorder"))


def test_a_triggered_files_gaps_count_as_time_and_do_not_click():
    def gap(seconds):
        bits = seconds * RATE_HZ // 256 >> np.arange(32, dtype=np.int64) & 1
        return np.concatenate([2 * bits - 1, np.zeros(224)])

    def sound(samples):
        return noise(30, samples) + 25

    # The second gap straddles two of the decoder's blocks.
    parts = [sound(RATE_HZ), gap(60), sound(163_700 - RATE_HZ - 256), gap(600), sound(RATE_HZ)]
    samples = np.concatenate(parts).astype(np.int16)
    path = write_sound("20240501_053000T.WAV", samples)
    gaps = gaps_from_bytes(read_gaps(path).tobytes())
    seconds = np.array([0.5, 1.008, 6])
    assert elapsed_s(gaps, seconds) == pytest.approx([0.5, 61, 665.984])
    assert file_s(gaps, np.array([0.5, 30, 665.984])) == pytest.approx([0.5, 1, 6])
    read = decoded(path)[0] * 32768
    changed = np.flatnonzero(read != samples)
    assert set(changed) <= {*range(RATE_HZ, RATE_HZ + 256), *range(163_700, 163_956)}
    for first in (RATE_HZ, 163_700):
        assert (read[first : first + 256].mean(), read[first : first + 256].std()) == pytest.approx((25, 25), abs=7)
    assert not len(read_gaps(write_sound("20240501_053000.WAV", samples)))


@pytest.mark.parametrize("level", [2e-5, 1e-3])
@pytest.mark.parametrize("rate_hz", [8_000, 32_000])
def test_hiss_is_dead_and_a_faint_call_in_it_is_not(level, rate_hz):
    hiss = np.rint(noise(level, 30 * rate_hz) * 32768) / 32768 + 0.01
    waveforms = soxr.resample(np.pad(hiss, rate_hz, "edge"), rate_hz, RATE_HZ)[RATE_HZ:-RATE_HZ]
    waveforms = waveforms.astype(np.float32).reshape(10, -1) - 0.01
    waveforms[1] += call(level / 2 * (RATE_HZ / rate_hz) ** 0.5)
    waveforms[2] += call(level * 4) + HUM * level * 10
    waveforms[3] = 0.3
    waveforms[9, RATE_HZ:] = 0
    assert np.flatnonzero(~dead_windows(waveforms, RATE_HZ)).tolist() == [1, 2]


@pytest.mark.parametrize("mains_hz", [50, 49.93, 60.04])
@pytest.mark.parametrize("level", [0.003, 0.1])
def test_hum_alone_is_dead_and_a_bird_or_wind_under_it_is_not(mains_hz, level):
    hum = sum(level / k**2 * np.sin(2 * np.pi * k * mains_hz * TIMES_S + k) for k in (1, 2, 3, 5, 7)) + noise(2e-4)
    drone = level * np.sin(2 * np.pi * 440 * TIMES_S) + noise(2e-4)
    waveforms = np.stack([hum, hum * (TIMES_S < 2), hum + call(5e-4), hum + WIND / 100, drone]).astype(np.float32)
    assert dead_windows(waveforms, RATE_HZ).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("ambience", [WIND / 10 + noise(0.001), np.convolve(noise(0.001), [0.7, 0.3], "same")])
def test_faint_wind_and_a_still_night_are_alive(ambience):
    ambience = ambience.astype(np.float32)
    assert not dead_windows(np.stack([ambience * gain for gain in (1, 1e-2, 1e-4)]), RATE_HZ).any()


def test_a_pause_is_not_called_a_dead_microphone():
    assert [bool(dead_message(dead, 100)) for dead in (0, 3, 25, 100)] == [False, False, True, True]
