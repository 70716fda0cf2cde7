import os

import pytest
from helpers import write
from tiny_scans import ToneModel, record, use_model

from fieldmark.review.clip_cutter import ClipCutter

HOSTILE = "=<img src=x onerror=alert(1)>\"&'.wav" if os.name != "nt" else "=&lt;b&gt;'.wav"


@pytest.fixture
def model(monkeypatch):
    return use_model(monkeypatch, ToneModel())


@pytest.fixture
def scanned(run, model, monkeypatch):
    """Six blackbirds, three of them loud, two robins and a tit. One file is empty, and one has markup as its name."""
    monkeypatch.setattr(ClipCutter, "refuses", lambda *_: False)  # it takes some tones for a voice
    record("drive/pond/20240501_053000.wav", "BbBb-r", seed=1)
    record("drive/ridge/20240503_215959.wav", "BbR~", seed=2)
    record(f"drive/{HOSTILE}", "t-", seed=3)
    write(f"drive/broken/{HOSTILE}", "")
    run("scan", "drive", "--out", "out", "--threads", 1)
    return HOSTILE
