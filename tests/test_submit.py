import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of, write

from fieldmark.formats import cornell
from fieldmark.tune import tune_models


@pytest.fixture
def copy(data):
    return Path(shutil.copytree(data, "data"))


@pytest.fixture
def own_run(demo_run):
    return Path(shutil.copytree(demo_run, "moved"))


def test_a_moved_run_gives_the_same_submission_and_its_scores_explain_it(own_run, data, run):
    run("submit", "--model", own_run, "--data", data, "--out", "s.csv", "--scores", "p.csv")
    assert rows_of("s.csv") == rows_of(own_run / "submission.csv")
    assert [row["row_id"] for row in rows_of("s.csv")] == [row["row_id"] for row in rows_of(data / "test.csv")]
    for row, scores in zip(rows_of("s.csv"), rows_of("p.csv"), strict=True):
        over = [code for code, value in list(scores.items())[1:] if float(value) >= 0.5]
        assert len(over) > 3 or row["birds"] == (" ".join(over) or "nocall")


def test_bad_test_files_give_nocall_rows_and_a_warning(demo_run, copy, run):
    write(copy / "test_audio/soundscape0.flac", "broken")
    (copy / "test_audio/soundscape4.flac").unlink()
    printed = run("submit", "--model", demo_run, "--data", copy, "--out", "s.csv")
    assert printed.count("its rows are nocall") == 2
    for row, clean in zip(rows_of("s.csv"), rows_of(demo_run / "submission.csv"), strict=True):
        bad = "soundscape0" in row["row_id"] or "soundscape4" in row["row_id"]
        assert row["birds"] == ("nocall" if bad else clean["birds"])


def test_a_passed_deadline_still_writes_every_row(demo_run, data, run):
    assert "out of time" in run("submit", "--model", demo_run, "--data", data, "--out", "s.csv", "--deadline-min", 0)
    assert [row["birds"] for row in rows_of("s.csv")] == ["nocall"] * 50


def test_a_species_list_cuts_the_answers_and_names_what_the_model_lacks(demo_run, data, run):
    write("list.txt", "Avis rising_Any name\nFalling Demobird\nRaphus cucullatus_Dodo\n")
    assert "Dodo" in run("submit", "--model", demo_run, "--data", data, "--out", "s.csv", "--species", "list.txt")
    assert set().union(*cornell.read_birds(Path("s.csv")).values()) <= {"rising", "falling"}


def test_mistakes_get_a_message(demo_run, copy, refused):
    command = ("submit", "--model", demo_run, "--data", copy)
    assert "replace" in refused(*command, "--out", copy / "test.csv")
    assert "is a folder" in refused(*command, "--out", copy)
    assert "threshold cannot be 50" in refused(*command, "--threshold", 50)
    assert "same weights" in refused(*command, "--model", demo_run)
    assert "no run in" in refused("submit", "--model", "nowhere", "--data", copy)
    assert "test.csv" in refused("submit", "--model", demo_run, "--data", ".")


def test_evaluate_agrees_with_score(own_run, data, run):
    run("evaluate", "--model", own_run, "--data", data)
    run("submit", "--model", own_run, "--data", data, "--out", "s.csv", "--scores", "p.csv")
    figures = json.loads((own_run / "evaluation/metrics.json").read_text())
    printed = run("score", "s.csv", data / "solution.csv") + run("score", "p.csv", data / "solution.csv")
    assert all(f"{name} {figures[name]:.4f}" in printed for name in ("row_f1", "cmap", "macro_auc"))
    labels = [birds for row_id, birds in cornell.read_birds(data / "solution.csv").items() if "site_3" not in row_id]
    assert sum(int(row["examples"]) for row in rows_of(own_run / "evaluation/per_species.csv")) == sum(map(len, labels))
    assert len(list(own_run.glob("evaluation/*.png"))) == 2


def test_raven_and_audacity_labels_give_the_figures_of_the_solution_table(demo_run, copy, run):
    solution = [row for row in rows_of(copy / "solution.csv") if "site_3" not in row["row_id"]]
    write(copy / "solution.csv", "row_id,birds\n" + "".join(f"{row['row_id']},{row['birds']}\n" for row in solution))
    for number in range(4):
        marks = [
            f"{end_s - 4}\t{end_s - 1}\t{code} demobird\n"
            for row in solution
            for code in row["birds"].split()
            if f"soundscape{number}" in row["row_id"]
            and code != "nocall"
            and (end_s := int(row["row_id"].split("_")[-1]))
        ]
        header, suffix = ("Begin Time (s)\tEnd Time (s)\tSpecies\n", ".Table.1.selections") if number % 2 else ("", "")
        write(f"marks/soundscape{number}{suffix}.txt", header + "".join(marks))
    run("evaluate", "--model", demo_run, "--data", copy, "--out", "table")
    run("evaluate", "--model", demo_run, "--data", copy / "test_audio", "--labels", "marks", "--out", "marked")
    assert Path("table/metrics.json").read_text() == Path("marked/metrics.json").read_text()


def test_tuning_is_stored_used_and_owned_up_to(own_run, data, run):
    manifest = json.loads((own_run / "run.json").read_text())
    manifest["config"]["postprocess"]["threshold"] = 1.0
    write(own_run / "run.json", json.dumps(manifest))
    assert tune_models([own_run], data)["row_f1"] > 0.7
    assert "tuned on these labels" in run("evaluate", "--model", own_run, "--data", data)
    assert json.loads((own_run / "evaluation/metrics.json").read_text())["row_f1"] > 0.7
    run("submit", "--model", own_run, "--data", data, "--out", "s.csv", "--threshold", 0.001)
    assert "nocall" not in Path("s.csv").read_text()


def test_the_tuned_figure_comes_from_files_that_the_fit_did_not_see(own_run, copy, run):
    # One file is labelled as it sounds and the other as empty, so what suits either fails on the other.
    rows = [row for row in rows_of(copy / "solution.csv") if "site_1" in row["row_id"]]
    lines = [f"{row['row_id']},{row['birds'] if 'scape0' in row['row_id'] else 'nocall'}\n" for row in rows]
    write(copy / "solution.csv", "row_id,birds\n" + "".join(lines))
    validated = tune_models([own_run], copy)["row_f1"]
    run("evaluate", "--model", own_run, "--data", copy)
    assert validated < json.loads((own_run / "evaluation/metrics.json").read_text())["row_f1"]


def test_tuning_a_blend_leaves_each_model_alone_as_it_was(own_run, data, run):
    run("--config", "demo", "--set", "epochs=1", "folds=0", "--data", data, "--out", "weak")
    run("tune", "--model", own_run, "--model", "weak", "--data", data)
    (entry,) = json.loads((own_run / "tuned.json").read_text())["entries"]
    assert np.subtract(*entry["weights"].values()) >= 0
    assert "(tuned)" in run("submit", "--model", "weak", "--model", own_run, "--data", data)
    assert "(tuned)" not in run("submit", "--model", own_run, "--data", data)
