"""`speech.ogg` is synthetic: espeak-ng -v en-gb "We should change the batteries." """

from pathlib import Path

import numpy as np
import pytest

from fieldmark.media.audio import Decoder
from fieldmark.models.speech import holds_speech, longest_run

SPEECH = Path(__file__).with_name("speech.ogg")


def birds_and_wind(rate_hz, seconds=4):
    time = np.arange(seconds * rate_hz) / rate_hz
    song = np.sin(2 * np.pi * 3000 * time + 60 * np.sin(2 * np.pi * 7 * time)) * (time % 1 < 0.6)
    return (0.05 * song + np.random.default_rng(0).normal(0, 0.02, len(time))).astype(np.float32)


@pytest.mark.parametrize("rate_hz", [16_000, 48_000])
@pytest.mark.parametrize("gain", [1, 1e-3])
def test_speech_is_told_from_birds_at_any_level(rate_hz, gain):
    clean = birds_and_wind(rate_hz)
    voice = np.concatenate(list(Decoder(SPEECH, rate_hz)))
    mixed = clean.copy()
    mixed[rate_hz : rate_hz + len(voice)] += voice * clean.std() / voice.std()
    assert holds_speech(gain * mixed, rate_hz)
    assert not holds_speech(gain * clean, rate_hz)


@pytest.mark.parametrize("samples", [np.zeros(0), np.zeros(32_000), np.ones(1), np.ones(1024)])
def test_silence_and_scraps_hold_no_speech(samples):
    assert not holds_speech(samples, 32_000)


@pytest.mark.parametrize(("flags", "run"), [("", 0), ("000", 0), ("1", 1), ("1101110", 3), ("0101111", 4)])
def test_longest_run(flags, run):
    assert longest_run(np.array([flag == "1" for flag in flags], bool)) == run
