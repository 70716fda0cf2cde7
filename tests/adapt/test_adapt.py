import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from band_model import BLACKBIRD, RATE_HZ, ROBIN, TIT, detected, record, record_marked, song
from helpers import rows_of, write

from fieldmark.adapt.examples import Classes, Examples, window_labels, window_starts
from fieldmark.adapt.fitting import ABSENT_LOGIT, PRESENT_LOGIT, Regression, fit_and_measure
from fieldmark.common.species import Species
from fieldmark.common.window_scores import sparse
from fieldmark.formats.annotations import AnnotatedFile, Annotation
from fieldmark.formats.clip_folders import classes_of_folder
from fieldmark.models.base import Correction, Head, directions, kernel, to_logits
from fieldmark.models.registry import open_model
from fieldmark.models.run_folder import Tuning, find_tuning, store_tuning
from fieldmark.schema import PostProcess

MENDED = {0: {"eurbla"}, 2: {"eurrob1"}, 3: {"eurrob1"}, 4: {"gretit1"}, 5: {"frog"}}


def scores(model, notes="bpratf-"):
    return open_model(model).predict(song(notes, 50).reshape(-1, RATE_HZ).astype(np.float32)).probabilities


def named(model, notes="bpratf-"):
    codes = [each.code for each in open_model(model).species]
    return [{codes[column] for column in np.flatnonzero(row >= 0.3)} for row in scores(model, notes)]


def clips(folders):
    for name, notes in folders.items():
        for number in range(4):
            record(f"clips/{name}/{number}.wav", notes, number)
    return "clips"


def test_it_mends_false_alarms_and_misses_and_learns_a_new_class(run, adapted):
    record("new/x.wav", "bpratf- ", 99)
    run("scan", "new", "--model", adapted, "--out", "scan")
    assert detected() == {"x.wav": MENDED}


def test_a_species_without_labels_keeps_its_very_scores(base, adapted):
    assert np.array_equal(scores(adapted)[:, 2], scores(base)[:, 2])


def test_gains_are_printed_and_stored_and_rare_species_are_named(run, base, marked):
    record_marked("marked/site0/rare.wav", "t-")
    printed = run("adapt", "--model", base, "--data", marked, "--out", "adapted")
    gains = {row["species_code"]: row for row in rows_of("adapted/gains.csv")}
    assert float(gains["eurbla"]["ap_before"]) < 0.8 < 0.95 < float(gains["eurbla"]["ap_after"])
    assert f"+{float(gains['eurbla']['gain']):.3f}" in printed
    assert (gains["frog"]["new"], gains["frog"]["recordings"]) == ("yes", "6")
    assert gains["gretit1"]["note"] == "too few examples"
    assert printed.partition("too few examples")[2].splitlines()[0].endswith(": Great Tit")
    assert "On a site left out" in printed


def test_labels_that_only_one_recording_shares_show_no_gain():
    """Each recording has a sound and a label of its own, which would score 1 if its windows were split."""
    rng = np.random.default_rng(0)
    recordings = np.arange(60).repeat(4)
    examples = Examples(
        embeddings=rng.random((60, 50), np.float32)[recordings],
        probabilities=np.zeros((240, 1), np.float32),
        labels=(rng.random((60, 1)) < 0.3).astype(np.float32)[recordings],
        complete=np.ones(240, bool),
        recordings=recordings.astype(str),
        start_s=np.zeros(240),
        sites=np.full(240, ""),
    )
    _, gains = fit_and_measure(examples, Classes([TIT], [], [TIT]))
    assert gains.after < 0.6
    assert gains.new_site is None


@pytest.mark.parametrize("windows", [12, 40])
def test_the_fit_is_kernel_ridge_on_each_species_own_rows(windows):
    rng = np.random.default_rng(windows)
    complete = np.arange(windows) < 6
    labels = rng.integers(0, 2, (windows, 2)).astype(np.float32)
    labels[6:9, 0] = np.nan
    labels[9:, 1] = np.nan
    text = np.full(windows, "")
    examples = Examples(rng.random((windows, 30)), rng.random((windows, 2)), labels, complete, text, text, text)
    regression = Regression(examples, max_landmarks=12)
    weights = regression.fit(0.7)
    errors = np.where(labels == 1, PRESENT_LOGIT, ABSENT_LOGIT) - to_logits(examples.probabilities)
    for column, rows in enumerate(~np.isnan(labels.T)):
        features = regression.features[rows]
        expected = np.linalg.solve(features.T @ features + 0.7 * np.eye(12), features.T @ errors[rows, column])
        assert weights[:, column] == pytest.approx(expected, abs=1e-3)
    stored = regression.correction(weights, np.arange(2), np.zeros(2))
    added = kernel(directions(examples.embeddings, stored.centre), stored.landmarks) @ stored.weights
    assert added == pytest.approx(regression.features @ weights, abs=1e-3)


def test_marks_become_window_labels():
    marks = (Annotation(2.9, 5.0, TIT), Annotation(4.45, 4.5, ROBIN))
    file = AnnotatedFile(Path(), marks, ((0, 7.0),))
    start_s = window_starts(file, 3.0, 1.5)
    assert start_s.tolist() == [0, 1.5, 3, 4.5, 6]
    labels = window_labels(file, start_s, 3.0, np.zeros((5, 2)), {TIT: 0, ROBIN: 1})
    np.testing.assert_array_equal(labels.T, [[np.nan, 1, 1, 1, 0], [0, 1, 1, 0, 0]])  # the tit grazes the first


def test_a_loose_label_goes_to_its_likeliest_windows():
    file = AnnotatedFile(Path(), (Annotation(10, 16, TIT, exact=False),), ((10, 16.0),))
    start_s = window_starts(file, 3.0, 1.5)
    assert start_s.tolist() == [10, 11.5, 13]
    labels = window_labels(file, start_s, 3.0, np.array([[0.8, 0], [0.5, 0], [0.1, 0]]), {TIT: 0, ROBIN: 1})
    np.testing.assert_array_equal(labels.T, [[1, 1, np.nan], [0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "present", "absent", "complete"),
    [
        ("x", ["x"], [], True),
        ("x, y", ["x", "y"], [], True),
        ("-x", [], ["x"], False),
        ("x,-y", ["x"], ["y"], True),
        ("NOISE", [], [], True),
        ("Parus major_Great Tit", ["Parus major_Great Tit"], [], True),
    ],
)
def test_folder_names(name, present, absent, complete):
    classes = classes_of_folder(name)
    assert [each.code for each in classes.present] == present
    assert [each.code for each in classes.absent] == absent
    assert classes.complete == complete


def test_folders_of_clips(run, base):
    data = clips({"frog": "f", "frog,Great Tit": ["ft"], "Great Tit": "t", "-eurbla": "p", "Other": "-", "-newt": "-"})
    write("clips/frog/broken.wav", "no sound")
    write("clips/frog/notes.txt", "Recorded at the pond.\n")
    printed = run("adapt", "--model", base, "--data", data, "--out", "adapted")
    assert "broken.wav" in printed
    assert "left out: newt" in printed
    assert [each.code for each in open_model("adapted").species] == ["eurbla", "eurrob1", "gretit1", "frog"]
    assert named("adapted", ["b", "p", "f", "ft", "-"]) == [{"eurbla"}, set(), {"frog"}, {"frog", "gretit1"}, set()]


def test_a_misspelt_species_is_pointed_out(run, base):
    printed = run("adapt", "--model", base, "--data", clips({"Europaen Robin": "r", "frog": "f"}), "--out", "adapted")
    assert printed.count("If it means") == printed.count("If it means 'European Robin'") == 1


def test_the_clips_of_a_review_speak_of_their_own_species_alone(run, base):
    lines = ["clip,species_code,verdict,file"]
    for number in range(3):
        record(f"review/wrong/{number}.flac", ["pr"], number)
        record(f"review/right/{number}.flac", "a", number)
        lines += [f"wrong/{number}.flac,eurbla,wrong,{number}.wav", f"right/{number}.flac,eurrob1,right,{number}.wav"]
    write("review/clips.csv", "\n".join(lines))
    write("review/review.json", '{"format_version": 1}')
    run("adapt", "--model", base, "--data", "review", "--out", "adapted")
    assert named("adapted", ["pr", "a"]) == [{"eurrob1"}, {"eurrob1"}]
    assert [row["windows_absent"] for row in rows_of("adapted/gains.csv")] == ["3", "0"]


def test_a_table_of_rows_labels_only_its_rows(run, base):
    for number in range(3):
        record(f"rows/{number}.wav", "fffff-----aaaaa", number)
    write("rows/solution.csv", "row_id,birds\n" + "".join(f"{n}_5,frog\n{n}_10,nocall\n" for n in range(3)))
    run("adapt", "--model", base, "--data", "rows", "--out", "adapted")
    [frog] = rows_of("adapted/gains.csv")
    assert int(frog["windows_present"]) + int(frog["windows_absent"]) <= 3 * 19
    assert named("adapted", "f-") == [{"frog"}, set()]


def test_it_can_be_adapted_again_even_in_place(run, adapted):
    before = scores(adapted)
    run("adapt", "--model", adapted, "--data", clips({"pump": "p", "noise": "-"}), "--out", adapted, "--overwrite")
    assert np.array_equal(scores(adapted)[:, :4], before)
    assert named(adapted, "pf") == [{"pump"}, {"frog"}]
    assert "marked; then clips" in run("info", adapted)


def test_it_works_when_moved_without_its_base_and_in_a_bundle(run, base, adapted):
    before = scores(adapted)
    base.unlink()
    Path(adapted).rename("moved")
    assert np.array_equal(scores("moved"), before)
    assert "for tests only" in run("info", "moved")
    run("bundle", "--model", "moved", "--out", "bundle", "--skip-wheels")
    assert np.array_equal(scores("bundle/models/moved"), before)


def test_evaluate_and_tune_take_it(run, adapted, marked):
    run("evaluate", "--model", adapted, "--data", marked)
    assert "row_f1 1.000" in run("info", adapted)
    assert "Fitted on all files" in run("tune", "--model", adapted, "--data", marked)


def test_a_species_without_labels_keeps_its_tuned_threshold(run, adapted):
    thresholds = {"gretit1": 0.7, "eurbla": 0.9}
    tuning = Tuning(PostProcess(threshold=0.4), {open_model(adapted).fingerprint: 1.0}, thresholds, {"labels": "x"})
    store_tuning(Path(adapted), tuning)
    run("adapt", "--model", adapted, "--data", clips({"-eurbla": "p", "noise": "-"}), "--out", "again")
    kept = find_tuning([Path("again")], [open_model("again").fingerprint])
    assert (kept.postprocess.threshold, kept.thresholds) == (0.4, {"gretit1": 0.7})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: write("adapted/base/model.bands", "other weights"), "was adapted from other weights"),
        (lambda: shutil.rmtree("adapted/base"), "has lost its folder 'base'"),
        (lambda: Path("adapted/correction0.npz").unlink(), "has lost correction0.npz"),
        (lambda: write("adapted/correction0.npz", "cut"), "not those that adapt wrote"),
        (lambda: write("adapted/adapted.json", json.dumps({"format_version": 1})), "is damaged"),
        (lambda: write("adapted/adapted.json", json.dumps({"format_version": 9})), "newer fieldmark"),
    ],
)
def test_a_damaged_model_says_what_is_wrong(refused, adapted, damage, message):
    damage()
    assert message in refused("scan", "marked", "--model", adapted, "--out", "scan")


@pytest.mark.parametrize(
    ("folders", "message"),
    [({}, "There is no folder"), ({"frog": "f"}, "Add a folder called Noise"), ({"Noise": "-"}, "No label names")],
)
def test_labels_that_teach_nothing_are_refused(refused, base, folders, message):
    assert message in refused("adapt", "--model", base, "--data", clips(folders), "--out", "adapted")
    assert not Path("adapted").exists()


def test_other_refusals(refused, base, adapted, monkeypatch):
    assert "--overwrite" in refused("adapt", "--model", base, "--data", "marked", "--out", adapted)
    assert "Give labels" in refused("adapt", "--model", base, "--out", "new")
    record("loose/x.wav", "b")
    assert "no labels" in refused("adapt", "--model", base, "--data", "loose", "--out", "new")
    monkeypatch.setattr("fieldmark.adapt.examples.MAX_WINDOWS", 20)
    assert "at most" in refused("adapt", "--model", base, "--data", "marked", "--out", "new")


def test_spellings_of_one_species_share_a_column():
    frogs = [Species("Frog"), Species("frog")]
    classes = Classes([Species("Turdus merula"), Species("eurasian blackbird"), *frogs], [], [ROBIN, BLACKBIRD])
    assert classes.species == (BLACKBIRD, frogs[0])
    assert classes.in_adapted.tolist() == [1, 2]
    assert sorted(classes.column_of.values()) == [0, 0, 1, 1]


def test_none_of_it_imports_torch():
    modules = ", ".join(f"fieldmark.adapt.{name}" for name in ("job", "applying", "search", "queue"))
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("column", "no", "yes"), [("Valid", "0", "1"), ("correct", "FALSE", "TRUE"), ("Verdict", "n", "y")]
)
def test_rejected_detections_are_learnt_as_absent(run, base, column, no, yes):
    for number in range(6):
        record(f"checked/{number}.wav", "bp-b", number)
        rows = [f"{at}\t{at + 1}\tEurasian Blackbird\t0.9\t{cell}" for at, cell in ((0, yes), (1, no), (3, ""))]
        header = f"Begin Time (s)\tEnd Time (s)\tCommon Name\tConfidence\t{column}"
        write(f"checked/{number}.selections.txt", "\n".join([header, *rows]))
    run("adapt", "--model", base, "--data", "checked", "--out", "adapted")
    record("audio/x.wav", "bp", 99)
    run("scan", "audio", "--model", "adapted", "--out", "scan")
    assert detected() == {"x.wav": {0: {"eurbla"}}}


def test_a_head_corrects_stored_and_fresh_scores_alike_when_a_scan_cannot_store_them_all():
    rng = np.random.default_rng(0)
    fresh = rng.uniform(0.002, 0.1, (4, 400)).astype(np.float32)
    embeddings = rng.random((4, 8), np.float32)
    correction = Correction(np.arange(400), np.zeros(8), embeddings, np.zeros((4, 400)), np.full(400, 4.0))
    head = Head(tuple(Species(str(number)) for number in range(400)), (correction,))
    stored = np.zeros_like(fresh)
    scores = sparse(fresh, 0, 0.001)
    stored[scores["window"], scores["species"]] = scores["score"]
    assert (stored == 0).any()
    assert head.apply(fresh, embeddings) == pytest.approx(head.apply(stored, embeddings))
