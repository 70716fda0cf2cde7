import pytest
from band_model import BandFile, record, record_marked, shuffled
from helpers import write

from fieldmark.models import registry


@pytest.fixture
def base(monkeypatch):
    monkeypatch.setattr(registry, "KINDS", [*registry.KINDS, BandFile])
    return write("model.bands", "first weights")


@pytest.fixture
def marked():
    """Six labelled recordings at two sites, with no tit."""
    for number in range(6):
        record_marked(f"marked/site{number % 2}/{number}.wav", shuffled("bpraf---", number), number)
    return "marked"


@pytest.fixture
def adapted(run, base, marked):
    run("adapt", "--model", base, "--data", marked, "--out", "adapted")
    return "adapted"


@pytest.fixture
def scan(run, base):
    """Six files of the same notes: blackbird, pump, robin, alarm call, tit, frog, noise and silence."""
    for number in range(6):
        record(f"audio/site{number % 2}/{number}.wav", "bpratf- ", 100 + number)
    run("scan", "audio", "--model", base, "--out", "scan")
    return "scan"
