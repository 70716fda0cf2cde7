import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of, write
from safetensors.numpy import load_file, save_file

from fieldmark.formats import cornell
from fieldmark.kernel import run_kernel
from fieldmark.models import run_folder
from fieldmark.tune import tune_models


@pytest.fixture
def copy(data):
    return Path(shutil.copytree(data, "data"))


@pytest.fixture
def own_run(demo_run):
    return Path(shutil.copytree(demo_run, "moved"))


@pytest.fixture
def weak_run(demo_run):
    """One fold of the demo with noise for its last layer, and out-of-fold scores to match."""
    run = replace(run_folder.open_run(shutil.copytree(demo_run, "weak")), name="weak", folds=(0,))
    rng = np.random.default_rng(0)
    weights = load_file(run.weights(0))
    for name in [name for name, values in weights.items() if values.shape[:1] == (len(run.species),)]:
        weights[name] = rng.normal(0, 0.1, weights[name].shape).astype(np.float32)
    save_file(weights, run.weights(0))
    scores = run_folder.read_scores(run.folder / run_folder.OUT_OF_FOLD)
    noise = rng.integers(2, size=scores.values.shape).astype(np.float32)
    run_folder.write_scores(run.folder / run_folder.OUT_OF_FOLD, replace(scores, values=noise))
    return run_folder.finish(run).folder


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing them takes longer than all the rest of `evaluate`."""
    monkeypatch.setattr("fieldmark.evaluate._write_species", lambda *_: None)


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
    assert "replace" in refused(*command, "--out", copy / "train_soundscapes_labels.csv")
    assert "is a folder" in refused(*command, "--out", copy)
    assert "threshold cannot be 50" in refused(*command, "--threshold", 50)
    assert "same weights" in refused(*command, "--model", demo_run)
    assert "1 weight, not 2" in refused(*command, "--weights", "2,1")
    assert "such as 2.5" in refused(*command, "--shift", 2500)
    assert "no run in" in refused("submit", "--model", "nowhere", "--data", copy)
    assert "test.csv" in refused("submit", "--model", demo_run, "--data", ".")


def test_evaluate_agrees_with_score(own_run, data, run):
    run("evaluate", "--model", own_run, "--data", data)
    run("submit", "--model", own_run, "--data", data, "--out", "s.csv", "--scores", "p.csv")
    metrics = json.loads((own_run / "evaluation/metrics.json").read_text())
    printed = run("score", "s.csv", data / "solution.csv") + run("score", "p.csv", data / "solution.csv")
    assert all(f"{name} {metrics[name]:.4f}" in printed for name in ("row_f1", "cmap", "macro_auc"))
    labels = [birds for row_id, birds in cornell.read_birds(data / "solution.csv").items() if "site_3" not in row_id]
    assert sum(int(row["examples"]) for row in rows_of(own_run / "evaluation/per_species.csv")) == sum(map(len, labels))
    assert len(list(own_run.glob("evaluation/*.png"))) == 2


def test_raven_and_audacity_labels_give_the_metrics_of_the_solution_table(demo_run, copy, run, no_plots):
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


def test_tuning_is_stored_used_and_owned_up_to(own_run, data, run, no_plots):
    manifest = json.loads((own_run / "run.json").read_text())
    manifest["config"]["postprocess"]["threshold"] = 1.0
    write(own_run / "run.json", json.dumps(manifest))
    assert tune_models([own_run], data)["row_f1"] > 0.7
    assert "tuned on these labels" in run("evaluate", "--model", own_run, "--data", data)
    assert json.loads((own_run / "evaluation/metrics.json").read_text())["row_f1"] > 0.7
    run("submit", "--model", own_run, "--data", data, "--out", "s.csv", "--threshold", 0.001)
    assert "nocall" not in Path("s.csv").read_text()


def test_the_tuned_metric_comes_from_files_that_the_fit_did_not_see(own_run, copy, run, no_plots):
    # One file is labelled as it sounds and the other as empty, so what suits either fails on the other.
    rows = [row for row in rows_of(copy / "solution.csv") if "site_1" in row["row_id"]]
    lines = [f"{row['row_id']},{row['birds'] if 'scape0' in row['row_id'] else 'nocall'}\n" for row in rows]
    write(copy / "solution.csv", "row_id,birds\n" + "".join(lines))
    validated = tune_models([own_run], copy)["row_f1"]
    run("evaluate", "--model", own_run, "--data", copy)
    assert validated < json.loads((own_run / "evaluation/metrics.json").read_text())["row_f1"]


def test_tuning_a_blend_leaves_each_model_alone_as_it_was(own_run, weak_run, data, run):
    run("tune", "--model", own_run, "--model", "weak", "--data", data)
    (entry,) = json.loads((own_run / "tuned.json").read_text())["entries"]
    assert np.subtract(*entry["weights"].values()) >= 0
    assert "(tuned)" in run("submit", "--model", "weak", "--model", own_run, "--data", data)
    assert "(tuned)" not in run("submit", "--model", own_run, "--data", data)


def test_blend_settings_reach_submit_evaluate_and_the_kernel(demo_run, weak_run, copy, run, no_plots):
    write(copy / "test.csv", "".join((copy / "test.csv").read_text().splitlines(keepends=True)[:13]))
    write(copy / "solution.csv", "".join((copy / "solution.csv").read_text().splitlines(keepends=True)[:13]))
    models = ("--model", weak_run, "--model", demo_run)
    run("submit", *models, "--data", copy, "--out", "s.csv", "--weights", "1,1e6")
    assert rows_of("s.csv") == rows_of(demo_run / "submission.csv")[:12]

    flags = ("--data", copy, "--weights", "oof", "--by-rank", "--shift", 2.5)
    run("submit", *models, *flags, "--out", "s.csv", "--scores", "p.csv")
    run("evaluate", *models, *flags, "--out", "evaluation")
    metrics = json.loads(Path("evaluation/metrics.json").read_text())
    assert metrics["weights"][0] < metrics["weights"][1]
    assert f"macro_auc {metrics['macro_auc']:.4f}" in run("score", "p.csv", copy / "solution.csv")
    run("bundle", *models, "--out", "bundle", "--skip-wheels")
    assert rows_of(run_kernel(".", "k.csv", weights="oof", by_rank=True, shift_s=2.5).path) == rows_of("s.csv")
