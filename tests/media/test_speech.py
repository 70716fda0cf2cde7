"""`speech.ogg` is synthetic: espeak-ng -v en-gb "We should change the batteries." """

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import soxr

from fieldmark.errors import UserError, first_line
from fieldmark.media.audio import Decoder
from fieldmark.models.speech import Pyannote, Silero, open_detector

SPEECH = Path(__file__).with_name("speech.ogg")


def birds_and_wind(rate_hz, seconds=4):
    time = np.arange(seconds * rate_hz) / rate_hz
    song = np.sin(2 * np.pi * 3000 * time + 60 * np.sin(2 * np.pi * 7 * time)) * (time % 1 < 0.6)
    return (0.05 * song + np.random.default_rng(0).normal(0, 0.02, len(time))).astype(np.float32)


@pytest.fixture(scope="module", params=[Silero, Pyannote])
def detector(request):
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as cache:
        patch.delenv("HF_HUB_OFFLINE")
        patch.setenv("FIELDMARK_CACHE", cache)
        try:
            return request.param()
        except UserError as error:
            pytest.skip(first_line(error))


def with_voice(clean, rate_hz, snr_db):
    voice = np.concatenate(list(Decoder(SPEECH, rate_hz)))
    mixed = clean.copy()
    mixed[rate_hz : rate_hz + len(voice)] += voice * clean.std() / voice.std() * 10 ** (snr_db / 20)
    return mixed


@pytest.mark.parametrize("rate_hz", [16_000, 48_000])
@pytest.mark.parametrize("gain", [1, 1e-3])
def test_speech_is_told_from_birds_at_any_level(detector, rate_hz, gain):
    clean = birds_and_wind(rate_hz)
    assert detector.holds_speech(gain * with_voice(clean, rate_hz, 0), rate_hz)
    assert not detector.holds_speech(gain * clean, rate_hz)


def test_a_faint_voice_is_heard_under_rumble_and_loud_song(detector):
    rumble = soxr.resample(np.random.default_rng(1).normal(0, 0.3, 4 * 200), 200, 16_000)
    clean = (birds_and_wind(16_000) * 0.3 + rumble).astype(np.float32)
    assert detector.holds_speech(with_voice(clean, 16_000, -28), 16_000)
    assert not detector.holds_speech(clean, 16_000)


@pytest.mark.parametrize("samples", [np.zeros(0), np.zeros(32_000), np.ones(1), np.ones(1024), np.ones(32_000)])
def test_silence_and_scraps_hold_no_speech(detector, samples):
    assert not detector.holds_speech(samples, 32_000)


def test_without_a_connection_the_weaker_detector_is_used_with_a_warning(caplog):
    assert isinstance(open_detector(), Silero)
    assert "misses more faint speech" in caplog.text
