import io
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import prepared, tone, write, write_sound
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.media.audio import Decoder, find_audio, regular_starts, windows
from fieldmark.media.audio_file import UnreadableAudio


def decoded(path):
    decoder = Decoder(Path(path), 32_000)
    return np.concatenate(list(decoder)), decoder.problem


@pytest.mark.parametrize(
    ("name", "rate_hz", "options"),
    [
        ("a.wav", 8_000, {"subtype": "PCM_U8"}),
        ("a.wav", 384_000, {"subtype": "PCM_24"}),
        ("a.wav", 32_000, {"subtype": "FLOAT"}),
        ("a.flac", 44_100, {}),
        ("a.ogg", 32_000, {}),
        ("a.mp3", 48_000, {}),
        ("really_flac.mp3", 22_050, {"format": "FLAC"}),
    ],
)
def test_formats_and_rates_give_the_same_sound(name, rate_hz, options):
    samples, problem = decoded(write_sound(name, tone(2, 1000, rate_hz), rate_hz, **options))
    assert (len(samples), problem) == (pytest.approx(64_000, abs=200), "")
    assert np.abs(samples[1000:60_000] - tone(2)[1000:60_000]).mean() < 0.02


@pytest.mark.parametrize("other", [1, 0, -1])
def test_a_dead_or_inverted_channel_does_not_weaken_the_sound(other):
    samples, _ = decoded(write_sound("a.wav", np.column_stack([tone(1), other * tone(1)])))
    assert samples.std() == pytest.approx(tone(1).std(), rel=0.01)


def test_a_cut_file_is_read_as_far_as_it_goes():
    path = write_sound("a.wav", tone(4))
    path.write_bytes(path.read_bytes()[: 44 + 64_000])
    samples, problem = decoded(path)
    assert len(samples) == 32_000
    assert "cut short" in problem


@pytest.mark.parametrize(("text", "cause"), [("", "empty"), ("<html>Not found</html>", "not audio")])
def test_what_is_not_audio_says_so(text, cause):
    with pytest.raises(UnreadableAudio, match=cause):
        decoded(write("a.mp3", text))


def test_hidden_files_are_passed_over(tmp_path):
    for name in ("b/A.WAV", "b/._A.WAV", ".trash/c.wav", "notes.txt"):
        write(name, "")
    assert find_audio(tmp_path) == [tmp_path / "b" / "A.WAV"]


@given(st.integers(1, 400), st.integers(1, 90), st.integers(1, 7))
def test_windows_do_not_depend_on_how_the_stream_is_cut(samples, block, period_s):
    stream = np.arange(1, samples + 1, dtype=np.float32)
    blocks = (stream[at : at + block] for at in range(0, samples, block))
    cut = list(windows(blocks, regular_starts(period_s, 10), 50, 10))
    assert [start for start, _ in cut] == list(range(0, max(samples - 4, 1), 10 * period_s))
    for start, window in cut:
        assert window.tolist() == np.pad(stream, (0, 50))[start : start + 50].tolist()


def test_the_cache_reads_fitting_wav_in_place_and_notices_changes(tmp_path):
    fitting, other = write_sound(tmp_path / "a.wav", tone(1)), write_sound(tmp_path / "b.flac", tone(1))
    sources, cache = [fitting, other, write(tmp_path / "c.mp3", "no")], tmp_path / "cache"
    sounds, failures = prepared(sources, 32_000, cache)
    assert (sounds[fitting].wav, list(failures)) == (fitting, sources[2:])
    written = sounds[other].wav.stat().st_mtime_ns
    assert prepared(sources, 32_000, cache)[0][other].wav.stat().st_mtime_ns == written
    write_sound(other, tone(2))
    assert prepared(sources, 32_000, cache)[0][other].samples == 64_000
    assert len(list(cache.rglob("*.wav"))) == 1


def test_mp3_without_a_header_or_joined_keeps_its_timing():
    sound = np.random.default_rng(0).normal(0, 0.1, 64_000).astype(np.float32)

    def mp3(samples, **options):
        with av.open(content := io.BytesIO(), "w", format="mp3", options=options) as file:
            stream = file.add_stream("libmp3lame", 32_000, {"b": "128k"}, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 32_000, 0
            file.mux(stream.encode(frame) + stream.encode(None))
        return content.getvalue()

    def lag(content):
        Path("x.mp3").write_bytes(content)
        decoded = np.concatenate(list(Decoder(Path("x.mp3"), 32_000)))
        return np.correlate(decoded[45_000:50_000], sound[45_000:47_000]).argmax()

    assert lag(mp3(sound)) == lag(mp3(sound, write_xing="0")) == 0
    # What remains is the padding that filled the first file's last frame.
    assert lag(mp3(sound[:32_000]) + mp3(sound[32_000:])) == -(32_000 + 1105) % 1152
