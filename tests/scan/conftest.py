import pytest
from tiny_scans import ToneModel, use_model


@pytest.fixture
def model(monkeypatch):
    return use_model(monkeypatch, ToneModel())


@pytest.fixture
def scan_tones(run, model):
    return lambda *arguments, out="out": run("scan", *arguments, "--model", model.name, "--out", out, "--threads", 1)
