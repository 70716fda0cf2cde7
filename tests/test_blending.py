from pathlib import Path

import numpy as np
import pytest
from helpers import predictor_of, tone, write_sound
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fieldmark.common.recordings import Soundscape
from fieldmark.common.species import Species
from fieldmark.common.window_scores import Scores
from fieldmark.errors import UserError
from fieldmark.infer import Blending, Ensemble, FileScores, Scorer, checked_weights, out_of_fold_weights, rank_average
from fieldmark.models import run_folder
from fieldmark.models.base import Prediction
from fieldmark.schema import PostProcess
from fieldmark.submit import Deadline

A = Species("a")
B = Species("b")


def scorer_of(window_s, shift_s):
    """Its model's score is the loudest sample."""

    def predict(waveforms):
        return Prediction(waveforms.max(axis=1, keepdims=True), waveforms[:, :1])

    model = predictor_of(predict, name="peak", species=(A,), rate_hz=8000, window_s=window_s)
    return Scorer([model], (A,), frozenset([A]), Blending(shift_s=shift_s).shifts_s())


@pytest.mark.parametrize(
    ("window_s", "shift_s", "expected"),
    [
        (5.0, None, [0, 1, 0, 0]),
        (5.0, 2.5, [0.5 / 1.5, 1.5 / 2, 0, 0]),
        (3.0, 2.5, [0.5 / 1.5, 1.5 / 2, 0, 0]),
        (5.0, 2.0, [0.6 / 1.8 + 0.2 / 1.8, 2.2 / 3, 0, 0]),
        (3.0, 2.0, [0.6 / 1.8 + 0.2 / 1.8, 2.2 / 3, 0, 0]),
    ],
)
def test_shifted_windows_count_by_their_overlap_with_a_row(window_s, shift_s, expected):
    samples = np.zeros(20 * 8000)
    samples[6 * 8000] = 0.5
    scores = scorer_of(window_s, shift_s).predict_file(write_sound("a.wav", samples, 8000)).scores[0]
    assert 2 * scores.values.ravel() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("window_s", [3.0, 5.0, 10.0])
@pytest.mark.parametrize("seconds", [0.3, 5, 5.2, 7.4, 10, 13.1])
def test_shifts_change_neither_the_rows_nor_the_score_of_a_steady_sound(window_s, seconds):
    sound = write_sound("a.wav", tone(seconds, rate_hz=8000), 8000)
    plain = scorer_of(window_s, None).predict_file(sound).scores[0]
    for shift_s in (0.7, 2.5, 4.9):
        shifted = scorer_of(window_s, shift_s).predict_file(sound).scores[0]
        assert shifted.values == pytest.approx(plain.values, abs=1e-3)


@pytest.mark.parametrize("shift_s", [-1, 0.01, 5, float("nan"), "2.5"])
def test_a_shift_lies_within_a_row(shift_s):
    with pytest.raises(UserError, match=r"such as 2\.5"):
        Blending(shift_s=shift_s).shifts_s()


def test_a_deadline_drops_the_shifts_before_any_network():
    files = [Soundscape("a", write_sound("a.wav", tone(1)), ())] * 20
    scorer = scorer_of(5.0, 2.5)
    (model,) = scorer.predictors
    model.networks = 2
    now = [0.0]
    for _, has_time in Deadline(60, lambda: now[0]).pace(files, [model], scorer.drop_shifts):
        assert has_time
        now[0] += model.networks * len(scorer.shifts_s)
    assert now[0] == 2 * 4 + 18 * 2


def test_ranks_give_a_timid_model_its_say_across_files_and_keep_the_scale_of_probabilities():
    def file(name, *values):
        window = (np.array([name]), np.array([0.0]), np.array([5.0]), (A,))
        return Soundscape(name, None, ()), FileScores([Scores(*window, np.float32([[each]])) for each in values])

    files = [file("x", 0.9, 0.001), (Soundscape("lost", None, ()), None), file("y", 0.6, 0.003), file("z", 0.3, 0.002)]

    def blended(by_rank):
        scorer = Scorer([predictor_of(None, species=(A,))] * 2, (A,), frozenset([A]))
        ensemble = Ensemble(scorer, (1.0, 1.0), PostProcess(), np.array([0.5]), by_rank=by_rank)
        return np.concatenate([each.scores.values.ravel() for each in ensemble.blended(files)])

    assert blended(False) == pytest.approx([0.4505, 0.3015, 0.151])
    assert blended(True) == pytest.approx([0.3015, 0.4505, 0.151])


@given(arrays(np.float32, 12, elements=st.floats(0, 1, width=32)))
def test_a_model_alone_or_beside_one_without_a_vote_keeps_its_scores(values):
    assert np.array_equal(rank_average(np.stack([values, np.full(12, np.nan)]), [0.3, 1]), values)
    assert not rank_average(np.full((2, 3), np.nan), [1, 1]).any()


def test_weights_by_hand():
    assert checked_weights("2, 1", 2) == checked_weights([4, 2], 2) == (1, 0.5)
    for weights in ("2;1", "off", [1, 0], [1, -1], [1, float("nan")], [], 3):
        with pytest.raises(UserError, match="numbers above 0"):
            checked_weights(weights, 2)
    with pytest.raises(UserError, match="2 weights, not 1"):
        checked_weights("1", 2)


def held_out(name, noise, recordings=range(400), species=(A, B)):
    """A run's out-of-fold scores of recordings that are of `a` and `b` in turn."""
    codes = np.array(["ab"[at % 2] for at in recordings])
    truth = codes[:, None] == [each.code for each in species]
    values = truth + np.random.default_rng(list(name.encode())).normal(0, noise, truth.shape)
    keys = np.array([f"{code}/{at}" for code, at in zip(codes, recordings, strict=True)])
    scores = Scores(keys, np.zeros(len(keys)), np.full(len(keys), 5.0), species, values.astype(np.float32))
    Path(name).mkdir()
    run_folder.write_scores(Path(name, run_folder.OUT_OF_FOLD), scores)
    return Path(name)


@pytest.mark.parametrize("by_rank", [False, True])
def test_out_of_fold_weights_favour_the_better_run_whatever_the_order_of_its_rows_and_species(by_rank):
    runs = [held_out("weak", 3), held_out("good", 0.7, range(450, 50, -1), (B, A))]
    weak, good = out_of_fold_weights(runs, by_rank=by_rank)
    assert good >= 2 * weak
    assert out_of_fold_weights([held_out("one", 0.01), held_out("other", 0.02)], by_rank=by_rank) == (1, 1)


def test_out_of_fold_weights_need_recordings_that_every_run_held_out():
    first = held_out("first", 1, range(10))
    with pytest.raises(UserError, match="same recordings and folds"):
        out_of_fold_weights([first, held_out("second", 1, range(10, 20))], by_rank=False)
    with pytest.raises(UserError, match="export has no out-of-fold scores"):
        out_of_fold_weights([first, Path("export")], by_rank=False)
