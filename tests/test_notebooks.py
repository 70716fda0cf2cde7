import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from generated_media import COLOURS, photo, write_video
from helpers import ROOT, chorus, rows_of
from nbclient import NotebookClient

from fieldmark.errors import UserError
from fieldmark.kernel import run_kernel


def execute(path, **settings):
    """Returns how many pictures the notebook showed."""
    notebook = nbformat.read(path, 4)
    (cell,) = (cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", []))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in settings.items())
    NotebookClient(notebook, timeout=300).execute()
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.fixture
def kaggle(demo_run, data, run):
    shutil.copytree(data, "input/competitions/birdsong")
    run("bundle", "--model", demo_run, "--out", "input/datasets/owner/bundle", "--skip-wheels")
    return Path("input/datasets/owner/bundle").absolute()


def test_the_confidence_notebook_draws_main_and_extra_recordings(demo_run):
    shutil.copytree(demo_run, "run")
    assert execute(ROOT / "notebooks/confidence.ipynb", RUN="run") == 3
    assert Path("run/confidence.npz").is_file()


def test_the_notebooks_for_pictures_draw(fused_run, ssw60, discs):
    assert execute(ROOT / "notebooks/detector_augmentation.ipynb", DATA=str(discs)) == 1
    shutil.copytree(ssw60, "data")
    for song in range(3):  # one red bird with each song, of which some must be another's
        write_video(f"data/video_ml/{9 + song}.mp4", [photo(COLOURS["booming"])] * 3, chorus((song,)))
    settings = {"RUN": str(fused_run), "DATA": "data", "OUT": "out", "MOST": 1}
    assert execute(ROOT / "notebooks/sight_and_sound.ipynb", **settings) == 1


def test_the_kernel_writes_what_submit_writes(kaggle, demo_run, data, run):
    assert execute(kaggle / "kaggle_kernel.ipynb", INPUT="input", THRESHOLD=0.3, NEIGHBOUR_SUM=True, TOP_N=2) == 1
    run(
        "submit",
        "--model",
        demo_run,
        "--data",
        data,
        "--out",
        "s.csv",
        "--threshold=.3",
        "--neighbour-sum",
        "--top-n=2",
    )
    assert rows_of("submission.csv") == rows_of("s.csv") != rows_of(demo_run / "submission.csv")


def test_without_test_audio_the_kernel_submits_and_rehearses(kaggle, capsys):
    shutil.rmtree("input/competitions/birdsong/test_audio")
    run_kernel("input", "submission.csv", deadline_s=600, test_hours=1e5)
    assert [row["birds"] for row in rows_of("submission.csv")] == ["nocall"] * 50
    printed = capsys.readouterr()
    assert "Rehearsed on" in printed.out
    assert "past the deadline" in printed.err
    with pytest.raises(UserError, match="Did you mean 'demo'"):
        run_kernel("input", "submission.csv", models=["dmo"])


def test_the_bundled_package_submits_without_the_training_libraries(kaggle, demo_run):
    install = ["pip", "install", "-q", "--no-index", "--no-deps", "--target", "site", *kaggle.glob("wheels/*")]
    subprocess.run([sys.executable, "-m", *install], check=True)
    script = (
        "import sys, fieldmark.kernel as kernel; kernel.run_kernel('input', 's.csv');"
        "assert kernel.__file__.startswith(sys.argv[1]) and not {'audiomentations', 'accelerate'} & set(sys.modules)"
    )
    site = str(Path("site").absolute())
    subprocess.run([sys.executable, "-c", script, site], check=True, env={**os.environ, "PYTHONPATH": site})
    assert rows_of("s.csv") == rows_of(demo_run / "submission.csv")


def test_a_bundle_replaces_only_a_bundle_and_only_when_asked(kaggle, demo_run, run, refused):
    command = ("bundle", "--model", demo_run, "--skip-wheels", "--out")
    assert "--overwrite" in refused(*command, kaggle)
    assert "other things" in refused(*command, "input", "--overwrite")
    assert "Wrote" in run(*command, kaggle, "--overwrite")
