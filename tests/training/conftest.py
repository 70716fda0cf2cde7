import pytest
from competition import write_competition, write_configs


@pytest.fixture
def train(data, run):
    """Train a config of the working folder on a small competition, and return what was printed."""
    write_competition(data)
    write_configs()
    return lambda config, *more: run("--config", config, "--data", "clef", *more)
