import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import soxr
from tflite_models import (
    TINY_CLASSES,
    Editor,
    append_head,
    hidden_layer,
    litert_results,
    replace_head,
    tiny_birdnet,
    to_fp16,
)

from fieldmark.models import fast_birdnet
from fieldmark.models.fast_birdnet import BirdNetNetwork
from fieldmark.models.fast_birdnet.convert import check, check_audio, convert
from fieldmark.models.fast_birdnet.tflite_graph import UnrecognisedGraph

FIELD_RECORDING = Path(__file__).resolve().parents[3] / "shared/data/birds34/field/SSW52.mp3"
VARIANTS = [replace_head, hidden_layer, append_head, to_fp16]


def scores(logits):
    return 1 / (1 + np.exp(-logits.astype(float)))


def assert_same_as_litert(model, folder, windows, logit_error=0.02):
    logits, embeddings = BirdNetNetwork(folder)(windows)
    expected_logits, expected_embeddings = litert_results(model, windows)
    assert np.ptp(expected_logits, axis=0).max() > 10 * logit_error, "the audio must matter"
    np.testing.assert_allclose(scores(logits), scores(expected_logits), atol=0.002, rtol=0)
    np.testing.assert_allclose(logits, expected_logits, atol=logit_error, rtol=0)
    np.testing.assert_allclose(embeddings, expected_embeddings, atol=logit_error, rtol=0)
    return scores(logits)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with the model and its converted files."""
    folder = tmp_path_factory.mktemp("tiny")
    convert(tiny_birdnet().save(folder / "model.tflite"), folder)
    return folder


@pytest.fixture(scope="module")
def noise():
    return np.random.default_rng(1).normal(0, 0.1, (19, 6000)).astype(np.float32)


def test_converted_model_gives_the_logits_and_embeddings_of_litert(tiny, noise):
    windows = np.concatenate([check_audio(6000), noise])
    for found, expected in zip(
        BirdNetNetwork(tiny)(windows), litert_results(tiny / "model.tflite", windows), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    assert check(tiny / "model.tflite", tiny) < 1e-4


@pytest.mark.parametrize("change", VARIANTS)
def test_trained_classifiers_and_fp16(change, tmp_path):
    change(edit := tiny_birdnet())
    convert(model := edit.save(tmp_path / "model.tflite"), tmp_path)
    assert_same_as_litert(model, tmp_path, check_audio(6000), logit_error=1e-4)


def test_a_window_does_not_depend_on_its_batch_or_on_other_threads(tiny, noise):
    network = BirdNetNetwork(tiny)
    with ThreadPoolExecutor(4) as pool:
        alone = [logits[0] for logits, _ in pool.map(network, noise[:, None])]
    np.testing.assert_allclose(alone, network(noise)[0], atol=1e-5)


def test_a_window_that_is_not_finite_spoils_no_other(tiny, noise):
    network = BirdNetNetwork(tiny)
    spoilt = noise.copy()
    spoilt[0, 5] = np.nan
    np.testing.assert_array_equal(network(spoilt)[0][1:], network(noise)[0][1:])


def test_whole_batches_as_a_gpu_gets_them(tiny, noise, monkeypatch):
    expected, _ = BirdNetNetwork(tiny)(noise)
    monkeypatch.setattr(fast_birdnet, "CPU", "another")
    np.testing.assert_allclose(BirdNetNetwork(tiny, ["CPUExecutionProvider"])(noise)[0], expected, atol=1e-5)


def test_shapes_and_types_of_input(tiny, noise):
    network = BirdNetNetwork(tiny)
    assert [result.shape for result in network(noise[:0])] == [(0, TINY_CLASSES), (0, 10)]
    np.testing.assert_array_equal(network(np.asfortranarray(noise, float))[0], network(noise)[0])
    with pytest.raises(ValueError, match="6000"):
        network(noise[:, 1:])


def test_running_imports_neither_litert_nor_onnx(tiny):
    code = (
        "import sys, pathlib; from fieldmark.models.fast_birdnet import BirdNetNetwork;"
        "BirdNetNetwork(pathlib.Path(sys.argv[1]));"
        "print({'onnx', 'ai_edge_litert', 'torch', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny], text=True).strip() == "set()"


def test_an_unknown_layer_is_not_recognised(tmp_path):
    edit = tiny_birdnet()
    edit.graph.outputs = [edit.add("TANH", [edit.graph.outputs[0]])]
    with pytest.raises(UnrecognisedGraph, match="TANH"):
        convert(edit.save(tmp_path / "model.tflite"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_spectrogram_is_not_recognised(tmp_path):
    edit = tiny_birdnet()
    edit.operations("CAST")[0].opcodeIndex = edit.operations("LOGISTIC")[0].opcodeIndex
    with pytest.raises(UnrecognisedGraph, match="LOGISTIC where CAST"):
        convert(edit.save(tmp_path / "model.tflite"), tmp_path)


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.9])
def test_a_cut_file_is_not_recognised(share, tiny, tmp_path):
    content = (tiny / "model.tflite").read_bytes()
    (tmp_path / "cut.tflite").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UnrecognisedGraph):
        convert(tmp_path / "cut.tflite", tmp_path)


def test_the_check_catches_a_difference_that_the_conversion_overlooks(tmp_path):
    edit = tiny_birdnet()
    edit.operations("FULLY_CONNECTED")[0].inputs[2] = edit.constant(np.full(12, 3.0))
    convert(model := edit.save(tmp_path / "model.tflite"), tmp_path)
    with pytest.raises(UnrecognisedGraph, match="differ from LiteRT"):
        check(model, tmp_path)


@pytest.fixture(scope="module")
def converted(birdnet_file, tmp_path_factory):
    convert(birdnet_file, folder := tmp_path_factory.mktemp("birdnet"))
    return folder


def test_real_weights_pass_the_check(birdnet_file, converted):
    assert check(birdnet_file, converted) < 1e-4
    network = BirdNetNetwork(converted)
    assert (network.window_samples, network.classes, network.embedding_size) == (144_000, 6522, 1024)


def test_real_weights_on_a_field_recording(birdnet_file, converted):
    if not FIELD_RECORDING.is_file():
        pytest.skip("the field recordings are not in ../shared/data/birds34")
    samples, rate = sf.read(FIELD_RECORDING, dtype="float32", always_2d=True)
    windows = soxr.resample(samples.mean(axis=1), rate, 48_000)[: 60 * 144_000].reshape(60, -1)
    best = windows[np.argsort(BirdNetNetwork(converted)(windows)[0].max(axis=1))[-3:]]
    clipped = np.clip(5 * best / np.abs(best).max(), -1, 1)
    padded = np.where(np.arange(144_000) < [[500], [50_000], [120_000]], best, 0)
    found = assert_same_as_litert(
        birdnet_file, converted, np.concatenate([best, best / 1e4, clipped, padded, 0 * best[:1]])
    )
    assert found.max() > 0.25


def test_real_weights_with_a_trained_classifier_in_fp16(birdnet_file, tmp_path):
    append_head(edit := Editor(birdnet_file))
    to_fp16(edit)
    convert(model := edit.save(tmp_path / "model.tflite"), tmp_path)
    assert_same_as_litert(model, tmp_path, check_audio(144_000))
