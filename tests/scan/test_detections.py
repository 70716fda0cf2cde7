"""The arithmetic between scores and detections."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.common.window_scores import sparse
from fieldmark.postprocess import smooth
from fieldmark.scan import detections
from fieldmark.scan.records import QuantisedEmbeddings
from fieldmark.schema import PostProcess


@given(st.integers(0, 999), st.integers(1, 9), st.floats(0, 1))
def test_sparse_smoothing_is_the_dense_one(seed, windows, weight):
    rng = np.random.default_rng(seed)
    values = (rng.uniform(0.02, 1, (windows, 4)) * (rng.random((windows, 4)) < 0.5)).astype(np.float32)
    scores = detections.smooth_scores(sparse(values, 0), windows, weight, 1)
    dense = np.zeros_like(values)
    dense[scores["window"], scores["species"]] = scores["score"]
    assert dense == pytest.approx(smooth(values, PostProcess(smoothing=weight)), abs=1e-6)


@given(st.integers(0, 999), st.sampled_from([1, 2, 5]))
def test_merging_covers_the_same_seconds_with_runs_that_do_not_touch(seed, step_s):
    scores = sparse(np.random.default_rng(seed).uniform(-2, 1, (20, 3)), 0)
    rows = detections.as_detections(
        scores, SimpleNamespace(seconds=200, spans=b""), SimpleNamespace(step_s=step_s, window_s=5)
    )
    runs = detections.merge_adjacent(rows)

    def seconds(found):
        return {(species, at) for start, end, species, *_ in found.tolist() for at in range(int(start), int(end))}

    assert seconds(runs) == seconds(rows)
    assert len(runs) == sum((species, at - 1) not in seconds(rows) for species, at in seconds(rows))
    assert runs["score"].max(initial=0) == rows["score"].max(initial=0)


def test_a_window_keeps_its_best_scores_however_many_classes_there_are():
    values = np.random.default_rng(0).uniform(0.002, 1, (2, 14_795)).astype(np.float32)
    scores = sparse(values, 7, 0.001)
    assert scores["window"].tolist() == [7] * 256 + [8] * 256
    assert sorted(scores["score"][:256]) == sorted(values[0])[-256:]


@given(st.integers(0, 999))
def test_embeddings_come_back_within_half_a_step_of_a_byte(seed):
    values = np.random.default_rng(seed).normal(0, [[1], [100], [0]], (3, 1024))
    data = QuantisedEmbeddings.of(values).to_bytes()
    assert len(data) / 3 * 1200 < 1.5e6  # an hour of BirdNET v2.4
    error = abs(QuantisedEmbeddings.from_bytes(data, 3).values() - values).max(axis=1)
    assert (error <= np.ptp(values, axis=1) / 509).all()
