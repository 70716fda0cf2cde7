from types import SimpleNamespace

import pytest
from helpers import tone, write, write_sound

from fieldmark.scan import scoring


def said(name, files, capsys, monkeypatch):
    """For a model that takes a tenth of a second for a window, on two cores."""
    clock = SimpleNamespace(now=0.0)

    def predict(waveforms):
        clock.now += len(waveforms) / 10

    monkeypatch.setattr(scoring, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(scoring, "usable_cores", lambda: 2)
    model = SimpleNamespace(name=name, window_s=3.0, rate_hz=8000, predict=predict)
    scoring.log_time_estimate([(file, file.stat().st_size) for file in files], model, 3.0, 16)
    return capsys.readouterr().out


@pytest.mark.parametrize(("name", "has_faster"), [("BirdNET+ V3.0", True), ("Perch 2", True), ("BirdNET", False)])
def test_a_long_scan_says_its_time_and_the_faster_model(name, has_faster, capsys, monkeypatch):
    files = [write("broken.wav", "x"), *[write_sound("minute.wav", tone(60, 500, 8000), 8000)] * 3600]
    printed = said(name, files, capsys, monkeypatch)
    assert "About 60 hours of audio" in printed
    assert "needs about 60 minutes" in printed
    assert ("birdnet-2.4 would need about 6 minutes" in printed) == has_faster


def test_a_short_scan_says_nothing(capsys, monkeypatch):
    for minutes in (0, 10, 100):
        assert not said(
            "Perch 2", [write_sound("minute.wav", tone(60, 500, 8000), 8000)] * minutes, capsys, monkeypatch
        )
