"""`--overwrite` replaces our files, and costs neither the user's files nor a finished run."""

from itertools import count
from pathlib import Path

import pytest
from faults import FAULTS, failing_at, visible_files
from helpers import write

from fieldmark.errors import UserError
from fieldmark.kernel import run_kernel
from fieldmark.models import run_writing

MINE = ("notes.txt", "weights/best.safetensors", "checkpoints/best.safetensors", "evaluation/talk/slide.png")


def add_files(folder, names):
    for name in names:
        write(Path(folder, name), "mine")
    return dict.fromkeys(names, b"mine")


def as_the_first_release_wrote(folder):
    Path(folder, ".fieldmark-files.json").unlink(missing_ok=True)


def write_run(folder, content, folds):
    run_writing.start(folder)
    names = [*(f"weights/fold{fold}.safetensors" for fold in folds), "sound/run.json", "run.json"]
    for name in names:
        write(folder / name, content)
    return dict.fromkeys(names, content.encode())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_of_replacing_a_run_leaves_the_old_or_the_new(tmp_path, fault):
    new = write_run(tmp_path / "expected", "new", [0])
    for step in count():
        out = tmp_path / str(step)
        old = write_run(out, "old", [0, 1])
        mine = add_files(out, MINE)
        with failing_at(step, fault) as struck, run_writing.replacing(out, overwrite=True) as folder:
            write_run(folder, "new", [0])
        found = visible_files(out)
        assert mine.items() <= found.items()
        assert found in (old | mine, new | mine) or (fault == "kill" and "run.json" not in found)
        was_finished = (out / run_writing.REPLACEMENT / "run.json").exists()
        run_writing.complete_replacement(out)
        assert visible_files(out) in ([new | mine] if was_finished else [old | mine, new | mine])
        if not struck:
            break
    assert visible_files(out) == new | mine
    assert not (out / run_writing.REPLACEMENT).exists()


def test_starting_an_unfinished_run_again_keeps_the_users_files():
    write_run(out := Path("run"), "old", [0])
    write(out / "checkpoints/fold_0.finished.safetensors", "old")
    mine = add_files(out, MINE)
    run_writing.start(out)
    assert visible_files(out) == mine


@pytest.mark.parametrize("listed", [True, False])
def test_a_bundle_keeps_the_users_files_and_drops_its_old_model(demo_run, demo_export, run, listed):
    run("bundle", "--model", demo_run, "--out", "bundle", "--skip-wheels")
    if not listed:
        as_the_first_release_wrote("bundle")
    mine = add_files("bundle", ["dataset-metadata.json", "wheels/own-1.0-py3-none-any.whl", "models/demo/notes.txt"])
    write("bundle/kaggle_kernel.ipynb", "edited")
    run("bundle", "--model", demo_export, "--out", "bundle", "--skip-wheels", "--overwrite")
    found = visible_files("bundle")
    assert mine.items() <= found.items()
    assert found["kaggle_kernel-kept-1.ipynb"] == b"edited"
    assert [name for name in found if name.startswith("models/demo/")] == ["models/demo/notes.txt"]
    assert sum("kept" in name for name in found) == 1


@pytest.mark.parametrize("value", [0.3, None])
def test_the_kernel_names_a_setting_that_it_lacks(value):
    with pytest.raises(UserError, match=r"no setting 'treshold'\. Did you mean 'threshold'"):
        run_kernel("input", "submission.csv", postprocess={"treshold": value})
