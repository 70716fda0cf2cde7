from pathlib import Path

import numpy as np
import pytest
import stand_ins
from helpers import write
from tflite_models import Editor, append_head, litert_results, tiny_birdnet

from fieldmark.common.storage import fingerprint
from fieldmark.models.base import sigmoid
from fieldmark.models.registry import open_model

NOISE = np.random.default_rng(0).normal(0, 0.1, (3, 144_000)).astype(np.float32)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder():
    return stand_ins.write_files("zenodo", stand_ins.birdnet_2_files())


def assert_scores_of_litert(model, file):
    logits, embeddings = litert_results(file, NOISE)
    prediction = model.predict(NOISE)
    np.testing.assert_allclose(prediction.probabilities, sigmoid(logits), atol=1e-4)
    np.testing.assert_allclose(prediction.embeddings, embeddings, atol=1e-3)


def test_a_folder_its_file_and_its_zip_are_one_model_converted_once(folder, capsys):
    inside = {f"BirdNET_v2.4_tflite/{name}": content for name, content in stand_ins.birdnet_2_files().items()}
    Path("model.zip").write_bytes(stand_ins.zipped(inside | {"__MACOSX/._audio-model.tflite": b"", "../x.txt": b""}))
    for threads, source in enumerate((folder, folder / "audio-model.tflite", "model.zip"), 1):
        model = open_model(source, threads=threads)
        assert model.fingerprint == fingerprint([folder / "audio-model.tflite", folder / "labels/en_us.txt"])
        assert_scores_of_litert(model, folder / "audio-model.tflite")
    assert capsys.readouterr().out.count("Converted") == 1


def test_a_cut_zip_gets_a_message(refused):
    Path("model.zip").write_bytes(stand_ins.zipped(stand_ins.birdnet_2_files())[:5000])
    assert "cut short" in refused("info", "model.zip")


@pytest.mark.parametrize("name", ["late_layers.onnx", ".fieldmark-files.json"])
def test_a_damaged_conversion_is_made_again(name, folder, capsys):
    open_model(folder)
    (file,) = Path("cache").rglob(name)
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2] + b"XXXX" + content[len(content) // 2 + 4 :])
    assert_scores_of_litert(open_model(folder), folder / "audio-model.tflite")
    assert capsys.readouterr().out.count("Converted") == 2


def test_a_cache_that_cannot_be_written_only_costs_time(folder, monkeypatch, capsys):
    monkeypatch.setenv("FIELDMARK_CACHE", str(write("a_file", "") / "cache"))
    assert_scores_of_litert(open_model(folder), folder / "audio-model.tflite")
    printed = capsys.readouterr()
    assert "ONNX Runtime" in printed.out
    assert "FIELDMARK_CACHE" in printed.err


def test_a_graph_that_is_not_recognised_runs_on_litert_with_a_note(folder, capsys):
    edit = Editor(folder / "audio-model.tflite")
    edit.graph.outputs = [edit.add("TANH", [edit.graph.outputs[0]])]
    file = edit.save(folder / "audio-model.tflite")
    assert_scores_of_litert(open_model(folder, threads=2), file)
    assert "TANH. LiteRT runs it" in capsys.readouterr().err
    assert not list(Path("cache").rglob("*.onnx"))


def test_a_classifier_that_ends_in_a_sigmoid_does_not_get_a_second(folder):
    edit = Editor(file := folder / "audio-model.tflite")
    edit.graph.outputs = [edit.add("LOGISTIC", [edit.graph.outputs[0]])]
    expected = litert_results(edit.save(file), NOISE)[0]
    np.testing.assert_allclose(open_model(folder).predict(NOISE).probabilities, expected, atol=1e-4)


def test_a_retrained_species_is_scored_once_by_its_better_output(folder):
    append_head(edit := tiny_birdnet(144_000))
    labels = (folder / "labels/en_us.txt").read_text().splitlines()
    write("trained/My_Model_2_Labels.txt", "\n".join([*labels, labels[0], "Pica pica_Common Magpie", labels[2]]))
    expected = sigmoid(litert_results(edit.save(Path("trained/My_Model_2.tflite")), NOISE)[0])
    found = open_model("trained").predict(NOISE).probabilities
    np.testing.assert_allclose(found[:, :3], np.maximum(expected[:, :3], expected[:, 7:]), atol=1e-4)
    assert not found[:, 7:].any()


def test_low_scores_keep_their_logit():
    logits = np.array([-80, -40, -5, 5], np.float32)
    found = sigmoid(logits)
    assert found.dtype == np.float32
    assert np.log(found / (1 - found.astype(float))) == pytest.approx(logits, abs=1e-4)
    assert sigmoid(np.array([np.nan, -np.inf, np.inf], np.float32)) == pytest.approx([0, 0, 1])


def test_a_classifier_on_version_3_takes_32_khz_and_its_own_sigmoid_is_not_repeated(run):
    edit = Editor()
    audio = edit.tensor([1, 96_000])
    logits = edit.dense(edit.mean(edit.reshape(audio, [1, 120, 100, 8])), 2)
    edit.graph.inputs, edit.graph.outputs = [audio], [edit.add("LOGISTIC", [logits])]
    path = edit.save(Path("Owls.tflite"))
    write("Owls_Labels.txt", "Tyto alba_Barn Owl\nAsio otus_Long-eared Owl")
    model = open_model(path, "cpu")
    waveforms = np.random.default_rng(0).random((2, 96_000), np.float32)
    prediction = model.predict(waveforms)
    assert (model.rate_hz, model.licence, prediction.embeddings.shape) == (32_000, "", (2, 8))
    assert prediction.probabilities == pytest.approx(litert_results(path, waveforms)[0], abs=1e-5)
    assert "Apache" in run("info", path)
