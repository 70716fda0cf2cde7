from types import SimpleNamespace

import numpy as np
import pytest
from helpers import predictor_of, tone, write_sound

from fieldmark.common.recordings import Soundscape
from fieldmark.common.species import Species, match
from fieldmark.common.window_scores import Scores, blend
from fieldmark.infer import Scorer
from fieldmark.models.base import Prediction
from fieldmark.submit import Deadline

A, B, C = map(Species, "abc")


def scores(species, values, window_s=5.0):
    start_s = window_s * np.arange(len(values))
    return Scores(np.full(len(values), "f"), start_s, start_s + window_s, species, np.float32(values))


def test_species_match_by_code_then_scientific_then_common_name():
    known = [Species("x", "Accipiter cooperii", "Cooper's Hawk"), Species("y", "Turdus migratorius", "Robin")]
    wanted = [Species("y", "Accipiter cooperii"), Species("1", "Turdus migratorius", "Cooper's Hawk")]
    wanted += [Species("2", "Astur cooperii", "coopers hawk"), Species("turdus_migratorius"), Species("3")]
    assert match(wanted, known) == [1, 1, 0, 1, None]


def test_a_blend_aligns_on_species_and_a_model_has_no_vote_on_what_it_lacks():
    blended = blend([scores((B, A), [[0.2, 0.4]]), scores((A,), [[0.8]])], (A, B, C), [1, 3])
    assert blended.values[0] == pytest.approx([0.7, 0.2, 0])


def test_other_window_lengths_map_by_the_maximum_over_overlaps():
    blended = blend([scores((A,), [[0], [0]]), scores((B,), [[0.1], [0.5], [0.9], [0.2]], 3.0)], (B,), [1, 1])
    assert blended.values.ravel() == pytest.approx([0.5, 0.9])


def test_short_windows_do_not_leak_into_the_next_row_and_silence_scores_nothing():
    def predict(waveforms):
        return Prediction(0.1 + np.abs(waveforms).max(axis=1, keepdims=True), waveforms[:, :1])

    model = predictor_of(predict, species=(A,), rate_hz=32_000, window_s=3.0)
    sound = write_sound("a.wav", np.concatenate([np.zeros(160_000), tone(0.5), np.zeros(304_000), tone(1)]))
    heard = Scorer([model], (A,), frozenset([A])).predict_file(sound)
    assert heard.scores[0].values.ravel() == pytest.approx([0, 0.6, 0, 0.6], abs=1e-3)


@pytest.mark.parametrize(("limit_s", "left", "in_time"), [(1000, [5, 5], 20), (60, [1, 1], 20), (25, [1, 0], 5)])
def test_a_deadline_drops_folds_then_models_then_files(limit_s, left, in_time):
    files = [Soundscape("a", write_sound("a.wav", tone(1)), ())] * 20
    models, now = [SimpleNamespace(name=name, networks=5) for name in "ab"], [0.0]
    done = []
    for _, has_time in Deadline(limit_s, lambda: now[0]).pace(files, models):
        now[0] += has_time * sum(model.networks for model in models)  # a second per network
        done.append(has_time)
    assert len(done) == 20
    assert now[0] <= limit_s
    assert sum(done) >= in_time
    assert min(model.networks for model in models) == min(left)
