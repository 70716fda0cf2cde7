import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import rows_of, tone

from fieldmark.media.numpy_spectrogram import NumpySpectrogram
from fieldmark.media.spectrogram import Spectrogram
from fieldmark.models.registry import find_model
from fieldmark.models.run_folder import Tuning, store_tuning
from fieldmark.project import load_config
from fieldmark.schema import PostProcess


def scores_of(run, model, data):
    run("submit", "--model", model, "--data", data, "--out", "s.csv", "--scores", "p.csv")
    return np.array([list(row.values())[1:] for row in rows_of("p.csv")], float)


@pytest.mark.parametrize("name", ["laptop", "resnext50_extra"])
def test_the_numpy_front_end_is_the_torch_one(name):
    settings = load_config(name).front_end
    waveforms = np.random.default_rng(0).normal(0, 0.01, (3, settings.window_samples)).astype(np.float32)
    waveforms[0, 9000 : 9000 + settings.rate_hz] += tone(1, 3000, settings.rate_hz)
    waveforms[1, 30_000:], waveforms[2] = 0, 0
    spectrogram = Spectrogram(settings)
    pictures = NumpySpectrogram(settings, spectrogram.filters.numpy())(waveforms)
    assert pictures.dtype == np.float32
    assert np.abs(pictures - spectrogram(torch.from_numpy(waveforms)).numpy()).max() < 0.005


def test_an_export_scores_like_its_run_and_says_how_nearly(demo_run, demo_export, data, run, fp32):
    expected = scores_of(run, demo_run, data)
    assert 0 < np.abs(scores_of(run, demo_export, data) - expected).mean() < 0.02
    assert 0 < json.loads((demo_export / "export.json").read_text())["check"]["mean_difference"] < 0.1


def test_weights_leave_room_for_the_sums_of_processors_without_vnni(demo_export):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(demo_export / "network0.onnx").graph.initializer)
    largest = max(np.abs(tensor.astype(int)).max() for tensor in tensors if tensor.dtype == np.int8)
    assert 0 < 2 * 255 * largest <= 32_767


def test_a_float_export_keeps_the_scores_and_the_tuning(demo_run, data, run, fp32):
    shutil.copytree(demo_run, "run")
    weights = {find_model("run").describe().fingerprint: 1.0}
    store_tuning(Path("run"), Tuning(PostProcess(threshold=0.35), weights, report={"labels": ""}))
    assert "Against the run" in run("export", "--model", "run", "--out", "fast", "--float")
    assert scores_of(run, "fast", data) == pytest.approx(scores_of(run, "run", data), abs=0.003)
    assert "(tuned): threshold 0.35" in run("submit", "--model", "fast", "--data", data)


def test_an_export_is_bundled_and_never_replaced_unasked(demo_run, demo_export, data, run, refused):
    run("bundle", "--model", demo_export, "--out", "bundle", "--skip-wheels")
    (copy,) = Path("bundle/models").iterdir()
    assert (scores_of(run, copy, data) == scores_of(run, demo_export, data)).all()
    assert "--overwrite" in refused("export", "--model", demo_run, "--out", copy)
    assert "is an export" in refused("export", "--model", copy, "--out", "again")
    (copy / "network1.onnx").write_bytes(b"cut")
    assert "damaged" in refused("submit", "--model", copy, "--data", data)


def change_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_one_changed_byte_in_an_export_or_a_run_is_noticed(demo_run, demo_export, data, refused):
    change_a_byte(shutil.copytree(demo_export, Path("export")) / "network0.onnx")
    change_a_byte(shutil.copytree(demo_run, Path("run")) / "weights/fold1.safetensors")
    assert "fingerprint" in refused("submit", "--model", "export", "--data", data)
    assert "fingerprint" in refused("bundle", "--model", "export", "--out", "bundle", "--skip-wheels")
    assert "fingerprint" in refused("submit", "--model", "run", "--data", data)
