import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import stand_ins
from helpers import rows_of, tone, write, write_sound

from fieldmark.common.species import Species
from fieldmark.errors import UserError
from fieldmark.models import download as fetching
from fieldmark.models import pretrained
from fieldmark.models.pretrained import BIRDNET_3_LABELS, BIRDNET_3_NETWORK, GEOMODEL, PUBLISHED
from fieldmark.models.registry import find_model, open_model


@pytest.fixture
def mirror(tmp_path):
    with stand_ins.publisher(tmp_path) as server:
        yield server


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def stored_files():
    return sorted(path.name for path in Path("cache").rglob("*") if path.is_file() and not path.name.startswith("."))


def test_a_name_is_fetched_once_and_scans(mirror, run):
    write_sound("drive/a.wav", np.concatenate([tone(3, 1000), tone(3, 4000)]))
    printed = run("scan", "drive", "--out", "season")
    assert "Fetching BirdNET+ V3.0 (182 MB, Apache-2.0) from 127.0.0.1" in printed
    assert printed.count("not the publisher's") == 1
    found = [(row["species_code"], float(row["score"])) for row in rows_of("season/detections.csv")]
    assert found == [(code, pytest.approx(sigmoid(2), abs=0.002)) for code in ("eurbla", "Bufo bufo")]
    mirror.asked.clear()
    fetching._warned_folders.clear()  # as in a new process
    again = run("scan", "drive", "--model", "BirdNET-3", "--out", "season")
    assert not mirror.asked
    assert "not the publisher's" in again


def test_perch_gets_windows_without_their_mean_at_a_peak_of_a_quarter(mirror):
    model = open_model("perch-2")
    prediction = model.predict(np.array([tone(5, 2000), tone(5, 2000) / 100 + 0.3, tone(5) * 0]))
    assert model.species[1] == Species("Turdus migratorius", "Turdus migratorius")
    assert prediction.probabilities[:2, 1] == pytest.approx(sigmoid(0.97 * 12 - 10), abs=1e-3)
    assert prediction.probabilities[2] == pytest.approx(sigmoid(0.97 * 2 - 10))
    assert prediction.embeddings.shape == (3, 1536)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_bundled_name_is_the_same_model_without_the_cache(name, mirror, run):
    fingerprint = open_model(name).fingerprint
    assert "onnxruntime" in run("bundle", "--model", name, "--out", "bundle", "--skip-wheels")
    shutil.rmtree("cache")
    mirror.asked.clear()
    assert open_model(f"bundle/models/{name}").fingerprint == fingerprint
    assert not mirror.asked
    assert find_model(name).source == name


def test_models_lists_and_fetches_ahead(mirror, run, refused):
    assert [line.split()[0] for line in run("models").splitlines()[1:4]] == list(PUBLISHED)
    assert not mirror.asked
    listed = run("models", "--fetch", "birdnet-3").splitlines()
    assert [" yes " in line for line in listed if line.startswith(tuple(PUBLISHED))] == [True, False, False]
    assert GEOMODEL.name in mirror.asked
    assert "Did you mean 'perch-2'" in refused("models", "--fetch", "perch")


def test_a_path_wins_over_a_name_and_a_near_miss_gets_a_suggestion(mirror, refused):
    assert "Did you mean 'birdnet-2.4'" in refused("info", "birdnet2.4")
    Path("birdnet-3").mkdir()
    assert "a path wins" in refused("info", "birdnet-3")
    stand_ins.write_files("birdnet-3", {"perch_v2.onnx": stand_ins.perch(), "labels.csv": stand_ins.perch_labels()})
    assert open_model("birdnet-3").name == "Perch 2"
    assert find_model("birdnet-3").source == str(Path("birdnet-3/perch_v2.onnx").resolve())
    assert not mirror.asked


@pytest.mark.parametrize("fault", ["cut", "short", "corrupt", "page", "missing", "unvouched"])
def test_a_bad_download_is_never_kept(fault, mirror, refused):
    file = mirror.file(BIRDNET_3_NETWORK)
    whole = file.read_bytes()
    if fault == "cut":
        mirror.cut.add(file.name)
    elif fault == "missing":
        file.unlink()
    elif fault == "unvouched":
        (mirror.folder / "SHA256SUMS").unlink()
    else:
        file.write_bytes({"short": whole[:-1], "corrupt": whole[:999] + b"x" + whole[1000:], "page": b"<html>"}[fault])
    assert "could not be fetched" in refused("info", "birdnet-3")
    assert stored_files() == []


def test_a_file_with_the_published_checksum_needs_no_list_and_gets_no_warning(mirror, capsys):
    (mirror.folder / "SHA256SUMS").unlink()
    content = mirror.file(BIRDNET_3_LABELS).read_bytes()
    download = replace(BIRDNET_3_LABELS, size_bytes=len(content), checksum=f"md5:{hashlib.md5(content).hexdigest()}")
    assert fetching.fetch([download], "labels")[0].read_bytes() == content
    assert "Warning" not in capsys.readouterr().err


def test_the_publisher_cannot_state_another_checksum(mirror, monkeypatch):
    itself = pretrained.Publisher(os.environ[pretrained.ZENODO.variable], pretrained.ZENODO.variable)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    with pytest.raises(UserError, match="corrupt"):
        fetching.fetch([replace(BIRDNET_3_LABELS, publisher=itself)], "labels")
    assert mirror.asked == [BIRDNET_3_LABELS.name]


def test_a_busy_server_is_waited_for_and_a_broken_download_goes_on_where_it_stopped(mirror, capsys):
    mirror.busy = 1
    mirror.cut.add(BIRDNET_3_NETWORK.name)
    with pytest.raises(UserError, match="cut short"):
        fetching.fetch([BIRDNET_3_NETWORK], "network")
    assert "goes on in 1 s" in capsys.readouterr().out
    mirror.ranges = True
    (path,) = fetching.fetch([BIRDNET_3_NETWORK], "network")
    assert path.read_bytes() == mirror.file(BIRDNET_3_NETWORK).read_bytes()
    assert {agent.partition("/")[0] for agent in mirror.agents} == {"fieldmark"}


def test_a_download_far_past_the_published_size_is_stopped(mirror, monkeypatch):
    monkeypatch.setattr(fetching, "MIN_SIZE_LIMIT_BYTES", 0)
    with pytest.raises(UserError, match="far larger"):
        fetching.fetch([replace(BIRDNET_3_NETWORK, size_bytes=1000)], "network")


def test_a_cached_file_that_was_damaged_is_fetched_again(mirror, run):
    fingerprint = open_model("birdnet-3").fingerprint
    write(fetching.cache_path(BIRDNET_3_LABELS), "ix,scientific_name\n")
    mirror.asked.clear()
    assert fingerprint in run("info", "birdnet-3")
    assert mirror.asked == ["SHA256SUMS", BIRDNET_3_LABELS.name]


def test_commands_that_fetch_at_once_download_once(mirror):
    with ThreadPoolExecutor(3) as pool:
        assert len({model.fingerprint for model in pool.map(open_model, ["birdnet-3"] * 3)}) == 1
    assert mirror.asked.count(BIRDNET_3_NETWORK.name) == 1


def test_with_no_network_the_message_says_which_files_go_where(mirror, refused, monkeypatch):
    monkeypatch.delenv(pretrained.ZENODO.variable)
    message = refused("info", "birdnet-3")
    assert str(Path("cache/birdnet-3").absolute()) in message
    for download in (*PUBLISHED["birdnet-3"].files, GEOMODEL):
        assert f"https://zenodo.org/records/24362980/files/{download.name}" in message


def test_a_server_that_is_gone_gets_the_same_advice(mirror, refused):
    mirror.shutdown()
    mirror.server_close()
    assert "there is no connection. Try again, or put these files" in refused("info", "perch-2")


def test_a_cache_that_cannot_be_written_gets_a_message(mirror, refused, monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE", str(write("a_file", "") / "cache"))
    assert "Set FIELDMARK_CACHE" in refused("info", "perch-2")


def test_local_birdnet_3_with_its_outputs_in_either_order():
    for folder, names in {"a": ("predictions", "embeddings"), "b": ("embeddings", "predictions")}.items():
        files = {BIRDNET_3_NETWORK.name: stand_ins.birdnet_3(names), BIRDNET_3_LABELS.name: stand_ins.label_table()}
        prediction = open_model(stand_ins.write_files(folder, files)).predict(np.array([tone(3, 3000)] * 3))
        assert prediction.probabilities[2] == pytest.approx(sigmoid(np.array([-6, -6, 2, -6, -6])), abs=1e-4)
        assert prediction.embeddings.shape == (3, 1280)


def test_wrong_onnx_files_get_a_message(refused):
    folder = stand_ins.write_files("mine", {"model.onnx": stand_ins.birdnet_3()})
    assert "needs its labels" in refused("info", folder / "model.onnx")
    (folder / "labels.csv").write_bytes(stand_ins.label_table(stand_ins.CLASSES[:3]))
    assert "has 5 outputs" in refused("info", folder)
    (folder / "model.onnx").write_bytes(stand_ins.birdnet_3(["predictions"]))
    assert "is neither" in refused("info", folder)
    (folder / "model.onnx").write_bytes(stand_ins.birdnet_3()[:500])
    assert "not a model" in refused("info", folder)


def test_cuda_without_the_gpu_build_says_so(mirror, capsys, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    open_model("perch-2", "cuda")
    assert "onnxruntime-gpu" in capsys.readouterr().err
