import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import rows_of, write

from fieldmark import tune
from fieldmark.common.species import Species, from_label
from fieldmark.models.registry import find_model
from fieldmark.models.run_folder import Tuning, find_tuning, store_tuning
from fieldmark.postprocess import Answers
from fieldmark.schema import PostProcess

TRUTH = (np.arange(100) % 2 == 0)[:, None]
SCORED = SimpleNamespace(truth=TRUTH, file_of_row=np.arange(100) // 10)


def answers(wrong_rows):
    chosen = TRUTH.copy()
    chosen[wrong_rows] ^= True
    return Answers([], chosen.astype(float), chosen)


@pytest.mark.parametrize("by_ranking", [False, True])
@pytest.mark.parametrize(
    ("wrong_before", "wrong_after", "holds"),
    [
        (range(0, 100, 10), [], True),
        (range(10), [], False),
        (range(0, 50, 10), range(50, 90, 10), False),
        ([], [], False),
        ([], range(0, 100, 10), False),
    ],
    ids=["every file gains", "one file gains much", "half gain and half lose", "no change", "every file loses"],
)
def test_a_gain_has_to_hold_up_across_files(wrong_before, wrong_after, holds, by_ranking):
    assert (
        tune.gain_holds_up(SCORED, np.zeros(100), answers(wrong_before), answers(wrong_after), 3, by_ranking=by_ranking)
        is holds
    )


def test_thresholds_follow_a_species_into_another_list():
    own = Species("my_code", "Turdus merula", "Amsel")
    store_tuning(Path("run"), Tuning(PostProcess(), {"f": 1.0}, {"my_code": 0.3}, species=(own,)))
    other = [Species("Turdus pilaris"), from_label("Turdus merula_Eurasian Blackbird")]
    assert find_tuning([Path("run")], ["f"]).thresholds_for(other) == {other[1].code: 0.3}


def test_version_1_opens_and_keeps_its_entries_beside_a_new_one():
    entry = {"postprocess": {"threshold": 0.4}, "weights": {"f": 1}, "thresholds": {"bkcchi": 0.2, "0123": 0.6}}
    write("run/tuned.json", json.dumps({"format_version": 1, "entries": [entry]}))
    chickadee = from_label("Poecile atricapillus_Black-capped Chickadee")
    opened = find_tuning([Path("run")], ["f"])
    assert opened.thresholds_for([Species("0123"), chickadee]) == {"0123": 0.6, chickadee.code: 0.2}
    store_tuning(Path("run"), Tuning(PostProcess(), {"g": 1.0}))
    assert find_tuning([Path("run")], ["f"]) == opened


def test_without_a_gain_the_defaults_or_the_earlier_tuning_stay(demo_run, data, run):
    own_run = Path(shutil.copytree(demo_run, "own"))
    copy = Path(shutil.copytree(data, "data"))
    # One file is labelled as it sounds and the other as empty, so what suits either fails on the other.
    rows = [row for row in rows_of(copy / "solution.csv") if "site_1" in row["row_id"]]
    lines = [f"{row['row_id']},{row['birds'] if 'scape0' in row['row_id'] else 'nocall'}\n" for row in rows]
    write(copy / "solution.csv", "row_id,birds\n" + "".join(lines))
    assert "the defaults stay" in run("tune", "--model", own_run, "--data", copy)
    assert not (own_run / "tuned.json").exists()

    fingerprint = find_model(own_run).describe().fingerprint
    store_tuning(own_run, earlier := Tuning(PostProcess(threshold=0.3), {fingerprint: 1.0}, report={"labels": ""}))
    assert "the earlier tuning stays" in run("tune", "--model", own_run, "--data", copy)
    assert find_tuning([own_run], [fingerprint]) == earlier
