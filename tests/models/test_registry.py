import json
from pathlib import Path

import numpy as np
import pytest
import soxr
from helpers import RATE_HZ, chorus, rows_of, write, write_sound

from fieldmark.common.hardware import Hardware
from fieldmark.common.species import Species
from fieldmark.models import registry
from fieldmark.models.base import Bundled, Description, Prediction, Predictor, StoredModel
from fieldmark.models.run_folder import open_run
from fieldmark.models.run_predictor import RunPredictor
from fieldmark.schema import PostProcess


class AlwaysRising(Predictor):
    name = fingerprint = "always"
    licence = ""
    species = (Species("rising"),)
    rate_hz = 8000
    window_s = 5.0
    networks = 1
    postprocess = PostProcess()

    def __init__(self, path):
        self.path = path

    def predict(self, waveforms):
        return Prediction(np.full((len(waveforms), 1), 0.75, np.float32), np.zeros((len(waveforms), 2), np.float32))


class NewKind(StoredModel):
    task = "audio"

    @classmethod
    def recognise(cls, path):
        return cls(path) if path.suffix == ".always" else None

    def describe(self):
        return Description(title="always rising", kind="audio", network="none", species=AlwaysRising.species)

    def open_audio_model(self, device, threads):
        return AlwaysRising(self.path)

    def bundled(self):
        return Bundled(name="always", files={Path(self.path.name): self.path})


def test_a_new_kind_needs_only_its_line_in_the_registry(run, data, monkeypatch):
    monkeypatch.setattr(registry, "KINDS", [NewKind, *registry.KINDS])
    model = write("model.always", "")
    assert "always rising" in run("info", model)
    run("evaluate", "--model", model, "--data", data, "--out", "measured")
    assert json.loads(Path("measured/metrics.json").read_text())["macro_auc"] == 0.5
    run("scan", write_sound("x.wav", chorus((0,)), RATE_HZ), "--model", model, "--out", "scan")
    assert [row["score"] for row in rows_of("scan/detections.csv")] == ["0.75"]
    run("bundle", "--model", model, "--out", "bundle", "--skip-wheels")
    assert Path("bundle/models/always/model.always").is_file()


@pytest.mark.parametrize(
    ("config", "is_detector"),
    [
        ('{"architectures": ["DetrForObjectDetection"], "model_type": "detr"}', True),
        ('{"model_type": "rt_detr"}', True),
        ('{"architectures": ["BertModel"], "model_type": "bert"}', False),
        ('{"theme": "dark"}', False),
        ("[1, 2]", False),
    ],
)
def test_a_config_json_makes_a_detector_only_if_it_describes_one(config, is_detector):
    folder = write("some/config.json", config).parent
    assert (registry.recognise(folder) is not None) == is_detector


def test_bf16_scores_are_near_those_of_fp32(demo_run):
    run = open_run(demo_run)
    waveforms = soxr.resample(chorus(), RATE_HZ, run.config.front_end.rate_hz).reshape(4, -1)
    exact, half = (
        RunPredictor.load(run, Hardware("cpu", precision), run.folds).predict(waveforms).probabilities
        for precision in ("fp32", "bf16")
    )
    assert half.dtype == np.float32
    assert 0 < np.abs(exact - half).max() < 0.05
