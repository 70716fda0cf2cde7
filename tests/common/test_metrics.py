import numpy as np
import pytest
from helpers import write
from sklearn import metrics as reference

from fieldmark.common import metrics
from fieldmark.errors import UserError
from fieldmark.score import score_submission

SOLUTION = "row_id,birds\nr1,a b\nr2,nocall\nr3,a\nr4,nocall\n"


def test_row_f1_has_a_known_value():
    submission = write("s.csv", "row_id,birds\nr4,c\nr3,a nocall\nr2,nocall\nr1,a c d\n")
    expected = (2 / 5 + 1 + 2 / 3 + 0) / 4
    assert score_submission(submission, write("t.csv", SOLUTION)) == {"row_f1": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("rows", "cause"), [("r1,a\n", "lacks 3"), ("r1,a\nr1,b\n", "twice"), ("r1,\n", "says nocall"), ("", "no rows")]
)
def test_a_bad_submission_is_named_as_such(rows, cause):
    with pytest.raises(UserError, match=cause):
        score_submission(write("s.csv", f"row_id,birds\n{rows}"), write("t.csv", SOLUTION))


@pytest.mark.parametrize(("first", "metric"), [("abethr1", "padded_cmap"), ("22961", "macro_auc")])
def test_each_birdclef_year_leads_with_its_metric(first, metric):
    submission = write("s.csv", f"row_id,{first},b\nf_5,0.9,0\nf_10,0.8,0\nf_15,0.7,0\n")
    figures = score_submission(submission, write("t.csv", f"row_id,{first},b\nf_5,1,0\nf_10,0,0\nf_15,1,0\n"))
    assert next(iter(figures)) == metric
    assert figures == pytest.approx({"macro_auc": 0.5, "cmap": 5 / 6, "padded_cmap": ((6 + 7 / 8) / 7 + 1) / 2})


@pytest.mark.parametrize("seed", range(10))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, scores = rng.random((60, 6)) < [0.2, 0.2, 0.3, 0.4, 0.2, 0], rng.random((60, 6)).round(1)
    chosen = scores > 0.8
    with_nocall = [np.column_stack([side, ~side.any(axis=1)]) for side in (truth, chosen)]
    assert metrics.row_f1(truth, chosen) == pytest.approx(reference.f1_score(*with_nocall, average="samples"))
    assert metrics.micro_f1(truth, chosen) == pytest.approx(reference.f1_score(truth, chosen, average="micro"))
    assert metrics.cmap(truth, scores) == pytest.approx(reference.average_precision_score(truth[:, :5], scores[:, :5]))
    assert metrics.macro_auc(truth, scores) == pytest.approx(reference.roc_auc_score(truth[:, :5], scores[:, :5]))
    assert metrics.row_f1(truth, truth) == 1
    assert metrics.row_f1(truth, chosen) == metrics.row_f1(chosen, truth)


def test_confusions_pair_misses_with_wrong_answers():
    truth, chosen = (
        np.array([[1, 0], [1, 0], [0, 0], [0, 0], [0, 1]]),
        np.array([[1, 0], [0, 1], [1, 0], [0, 0], [0, 0]]),
    )
    assert metrics.confusions(truth > 0, chosen > 0).tolist() == [[1, 1, 0], [0, 0, 1], [1, 0, 1]]
