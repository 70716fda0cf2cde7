import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fieldmark import tune
from fieldmark.common import metrics
from fieldmark.common.recordings import Row
from fieldmark.common.species import Species
from fieldmark.postprocess import answer, keep_best, smooth, whole_file_top_n
from fieldmark.schema import PostProcess

probabilities = arrays(np.float32, st.tuples(st.integers(1, 8), st.just(5)), elements=st.floats(0, 1, width=32))


def named(values, rows=None, **settings):
    values, settings = np.float32(values), PostProcess(**settings)
    start_s = 5.0 * np.arange(len(values))
    species = tuple(map(Species, "abcdefgh"[: values.shape[1]]))
    rows = rows or [Row(str(end), end) for end in start_s + 5]
    chosen = answer(rows, values, 5.0 * len(values), settings, np.full(len(species), settings.threshold)).chosen
    return ["".join(species[at].code for at in row.nonzero()[0]) for row in chosen]


def test_a_detection_spreads_to_its_neighbours_and_not_around_the_ends():
    values = [[0.9, 0], [0, 0], [0, 0], [0, 0.4]]
    assert named(values) == ["a", "a", "", ""]
    assert named(values, neighbour_sum=False) == ["a", "", "", ""]


def test_scores_under_the_threshold_do_not_add_up():
    assert named([[0.4], [0.4], [0.4]]) == ["", "", ""]
    assert named([[0.5]]) == ["a"]


def test_top_n_ranks_by_the_neighbour_sum():
    assert named([[0.6, 0], [0.6, 0.9], [0, 0]], top_n=1) == ["a", "a", "b"]


def test_a_whole_file_takes_the_maximum_and_its_own_top_n():
    values = [[0.6, 0.9, 0, 0.55], [0.6, 0, 0.8, 0.55]]
    assert named(values, [Row("file", None)], top_n=1) == ["abc"]


def test_rows_may_come_in_any_order_and_lie_past_the_end():
    rows = [Row("late", 60), Row("second", 10), Row("first", 5)]
    assert named([[0.9, 0], [0, 0.9]], rows, neighbour_sum=False) == ["", "b", "a"]


@pytest.mark.parametrize(("seconds", "top_n"), [(7, 2), (7.1, 3), (15, 3), (30, 4), (60, 5), (61, 6)])
def test_longer_files_may_name_more(seconds, top_n):
    assert whole_file_top_n(seconds) == top_n


def test_context_has_known_values():
    values = np.array([[0.0], [0.25], [1.0]])
    assert smooth(values, PostProcess(smoothing=0.5)).ravel() == pytest.approx([0.125, 0.375, 0.625])
    assert smooth(values, PostProcess(file_context=0.5)).ravel() == pytest.approx([0, 0.5, 1])


@given(probabilities, st.integers(1, 4), st.booleans())
def test_answers_respect_top_n_and_do_not_depend_on_the_direction_of_time(values, top_n, neighbour_sum):
    forward = named(values, top_n=top_n, neighbour_sum=neighbour_sum)
    assert max(map(len, forward)) <= top_n
    assert forward == named(values[::-1], top_n=top_n, neighbour_sum=neighbour_sum)[::-1]


@given(probabilities, st.floats(0.1, 0.5), st.floats(0.5, 0.9))
def test_a_higher_threshold_names_no_more(values, low, high):
    for few, many in zip(named(values, threshold=high, top_n=5), named(values, threshold=low, top_n=5), strict=True):
        assert set(few) <= set(many)


@given(probabilities, st.floats(0, 1), st.floats(0, 1))
def test_context_never_lifts_a_score_over_the_best_in_the_file(values, smoothing, file_context):
    result = smooth(values, PostProcess(smoothing=smoothing, file_context=file_context))
    assert (result >= 0).all()
    assert (result <= values.max(axis=0) + 1e-6).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_table_of_cuts_equals_cutting_one_by_one(seed):
    rng = np.random.default_rng(seed)
    values, truth = rng.random((30, 12), np.float32) ** 3, rng.random((30, 12)) < 0.1
    fixed = rng.choice([0, 0, 5], 30)
    table = tune.f1_table(values, truth, fixed)
    for row, threshold in enumerate(tune.THRESHOLDS):
        for column, top_n in enumerate(tune.TOP_NS):
            chosen = keep_best(values * (values >= np.float32(threshold)), np.where(fixed, fixed, top_n))
            assert table[:, row, column] == pytest.approx(metrics.f1_of_rows(truth, chosen))


def test_the_best_cut_lies_between_the_classes():
    truth = np.arange(40)[:, None] % 2 == 0
    threshold, top_n, f1 = tune.best_threshold(tune.f1_table(np.where(truth, 0.4, 0.1), truth, np.zeros(40, int)))
    assert (0.2 < threshold < 0.3, top_n, f1) == (True, 3, 1)


def test_heavier_bird_free_rows_lift_the_cuts_over_doubtful_scores():
    values = np.repeat([0.9, 0.1, 0.5, 0.5], [50, 50, 20, 16])[:, None]
    truth = np.repeat([True, False, True, False], [50, 50, 20, 16])[:, None]
    table, weights = tune.f1_table(values, truth, np.zeros(len(truth), int)), np.where(truth[:, 0], 1, 3)
    assert 0.1 < tune.best_threshold(table)[0] < 0.5 < tune.best_threshold(table, weights)[0] < 0.9
    assert (
        tune.species_thresholds(values, truth, 0.5)[0] < 0.5 < tune.species_thresholds(values, truth, 0.5, weights)[0]
    )


def test_a_species_that_the_model_cannot_hear_keeps_the_common_threshold():
    truth = np.arange(400)[:, None] % 10 == 0
    assert tune.species_thresholds(np.linspace(0, 0.3, 400)[::-1, None] * ~truth + 0.1 * truth, truth, 0.6) == {}


def test_only_species_with_enough_positives_get_their_own_threshold():
    truth = np.arange(100)[:, None] < [tune.MIN_POSITIVES, tune.MIN_POSITIVES - 1]
    assert tune.species_thresholds(np.where(truth, 0.9, 0.6), truth, 0.25) == {0: pytest.approx(0.5, abs=0.02)}
