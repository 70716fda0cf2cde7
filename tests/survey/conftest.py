import pytest
from stand_ins import publisher
from survey_scans import Singers
from tiny_scans import use_model


@pytest.fixture
def mirror(tmp_path):
    with publisher(tmp_path) as served:
        yield served


@pytest.fixture
def singers(monkeypatch):
    return use_model(monkeypatch, Singers())


@pytest.fixture
def survey(run, singers, mirror):
    return lambda *arguments, out="out": run("scan", *arguments, "--out", out, "--threads", 1)
