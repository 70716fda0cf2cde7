import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import numpy as np
import packaging.tags
import pytest
from generated_media import COLOURS, photo, write_video
from helpers import ROOT, chorus, rows_of, write
from IPython.display import Image
from nbclient import NotebookClient
from remake_notebooks import edited

import fieldmark
from fieldmark import bundle
from fieldmark.errors import UserError
from fieldmark.kernel import run_kernel, score_test_set
from fieldmark.models.run_folder import read_scores

KERNEL = ROOT / "notebooks/kaggle_kernel.ipynb"
TRAINING = ROOT / "notebooks/kaggle_training.ipynb"


def execute(path, own=None, *, cells=None, **settings):
    """Run the first code `cells` here, as a kernel takes long to start. Returns how many images they showed."""
    shown = []
    variables = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("IPython.display.display", lambda *things: shown.extend(things))
        for cell in [cell for cell in edited(path, own, **settings).cells if cell.cell_type == "code"][:cells]:
            *statements, last = ast.parse(cell.source).body
            exec(compile(ast.Module(statements, []), path, "exec"), variables)
            if isinstance(last, ast.Expr):
                shown.append(eval(compile(ast.Expression(last.value), path, "eval"), variables))
            else:
                exec(compile(ast.Module([last], []), path, "exec"), variables)
    images = [each.data if isinstance(each, Image) else getattr(each, "_repr_png_", bytes)() for each in shown]
    return sum(image.startswith(b"\x89PNG") for image in images)


@pytest.fixture
def competition(data):
    return Path(shutil.copytree(data, "input/competitions/birdsong"))


@pytest.fixture
def kaggle(competition, demo_run, run):
    run("bundle", "--model", demo_run, "--out", "input/datasets/owner/bundle", "--skip-wheels")
    return Path("input/datasets/owner/bundle").absolute()


@pytest.fixture
def downloads(monkeypatch):
    """In place of pip: a wheel for every Python, and one for each."""

    def download(requirements, folder):
        write(folder / "resnest-0.0.5-py3-none-any.whl", "")
        for python in bundle.KAGGLE_PYTHONS:
            tag = f"cp{python.replace('.', '')}"
            write(folder / f"av-18.0-{tag}-{tag}-manylinux_2_28_x86_64.whl", "")

    monkeypatch.setattr(bundle, "_download", download)


def installed_by(notebook, monkeypatch, lacking=("fieldmark",)):
    """What the notebook asks pip for, on an image that lacks those modules."""
    commands = []
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None if name in lacking else object())
        patch.setattr("subprocess.run", lambda command, check: commands.append(command))
        patch.setattr("tempfile.tempdir", str(Path.cwd()))
        execute(notebook, cells=2, INPUT="input")
    (command,) = commands
    return command[command.index("--no-deps") + 1 :]


def test_the_confidence_notebook_draws_main_and_extra_recordings(demo_run):
    shutil.copytree(demo_run, "run")
    assert execute(ROOT / "notebooks/confidence.ipynb", RUN="run") == 3
    assert Path("run/confidence.npz").is_file()


def test_the_errors_notebook_draws_and_blends(demo_run):
    assert execute(ROOT / "notebooks/errors.ipynb", RUNS=[str(demo_run), str(demo_run)]) == 2
    errors = fieldmark.analyse_errors([demo_run])
    worst = errors.worst(1)
    held_out = read_scores(demo_run / "oof_scores.npz")
    is_own = np.array([[name.startswith(bird.code) for bird in held_out.species] for name in held_out.files])
    assert worst["score"].tolist() == [held_out.values[is_own].min(), held_out.values[~is_own].max()]
    assert "<audio" in errors.listen(worst)[0]._repr_html_()


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_committed_with_small_pictures_and_no_path_of_its_maker(path):
    outputs = json.dumps([cell.outputs for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"])
    assert "image/png" in outputs
    assert len(outputs) < 600_000
    assert not re.search(r"""[ "'(]/(home|tmp|root|work|Users|var)/|"error\"[,}]""", outputs)


def test_the_notebooks_for_images_draw(fused_run, ssw60, discs):
    assert execute(ROOT / "notebooks/detector_augmentation.ipynb", DATA=str(discs)) == 1
    shutil.copytree(ssw60, "data")
    for song in range(3):  # one red bird with each song, of which some must be another's
        write_video(f"data/video_ml/{9 + song}.mp4", [photo(COLOURS["booming"])] * 3, chorus((song,)))
    settings = {"RUN": str(fused_run), "DATA": "data", "OUT": "out", "MAX_CARDS": 1}
    assert execute(ROOT / "notebooks/sight_and_sound.ipynb", **settings) == 1


def test_the_kernel_writes_what_submit_writes(kaggle, competition, demo_run, run, capsys):
    with (competition / "test.csv").open("a") as table:  # a file with both kinds of row
        table.write("site_3,site_3_soundscape0,,soundscape0\n")
    settings = {"THRESHOLD": 0.3, "NEIGHBOUR_SUM": True, "TOP_N": 2, "SMOOTHING": 0.1, "SHIFT_S": 2.5}
    assert execute(kaggle / KERNEL.name, INPUT="input", DEADLINE=5, top_n=1, **settings) == 5
    assert [line for line in capsys.readouterr().err.splitlines() if "settings" in line] == [
        "Warning: DEADLINE is not one of this notebook's settings. Did you mean 'DEADLINE_MIN'?",
        "Warning: top_n is not one of this notebook's settings. Did you mean 'TOP_N'?",
    ]
    flags = ("--threshold=.3", "--neighbour-sum", "--top-n=2", "--smoothing=.1", "--shift=2.5")
    run("submit", "--model", demo_run, "--data", competition, "--out", "s.csv", *flags)
    assert rows_of("submission.csv") == rows_of("s.csv")
    assert rows_of("s.csv")[:-1] != rows_of(demo_run / "submission.csv")


def test_a_step_of_ones_own_counts_in_any_order_of_rows_and_its_mistakes_are_named(kaggle, demo_run):
    steps = score_test_set("input")
    votes = steps.threshold(steps.smooth(steps.scores))
    before = votes.copy()
    assert not steps.add_neighbours(votes, True).equals(votes)
    assert votes.equals(before)
    steps.write("s.csv", steps.scores, steps.top_n(votes.assign(rising=0).iloc[::-1, ::-1]))
    usual = rows_of(demo_run / "submission.csv")
    assert any("rising" in row["birds"] for row in usual)
    for row, as_usual in zip(rows_of("s.csv"), usual, strict=True):
        assert row["birds"] == (" ".join(as_usual["birds"].replace("rising", "").split()) or "nocall")
    for table, message in (
        (votes.drop(columns="rising"), "lacks columns: rising"),
        (votes.assign(risin=0), "unknown columns: risin"),
        (votes.iloc[1:], "lacks rows"),
        (votes.assign(rising=float("nan")), "NaN or infinite values for rising"),
        (votes.to_numpy(), "takes a DataFrame"),
    ):
        with pytest.raises(UserError, match=message):
            steps.top_n(table)
    with pytest.raises(UserError, match="threshold cannot be 50"):
        steps.threshold(votes, 50)


def test_without_test_audio_the_kernel_submits_and_rehearses(kaggle, competition, capsys, monkeypatch):
    shutil.rmtree(competition / "test_audio")
    monkeypatch.setattr("fieldmark.kernel.REHEARSAL_AUDIO_S", 10)
    own = {"scores": 'scores = scores + scores.groupby("file").transform("max")\nassert len(scores) == 50'}
    run_kernel("input", "s.csv", deadline_s=600, test_hours=1e5)
    execute(KERNEL, own, INPUT="input", TEST_HOURS=1e5)
    assert [row["birds"] for row in rows_of("s.csv") + rows_of("submission.csv")] == ["nocall"] * 100
    printed = capsys.readouterr()
    assert printed.out.count("Rehearsed on") == 2
    assert printed.err.count("past the deadline") == 2
    with pytest.raises(UserError, match="Did you mean 'demo'"):
        run_kernel("input", "submission.csv", models=["dmo"])


def test_in_a_real_kernel_the_bundled_package_submits_without_the_training_libraries(competition, demo_run, run):
    run("bundle", "--model", demo_run, "--out", "input/bundle", "--skip-wheels")
    install = ["pip", "install", "-q", "--no-index", "--no-deps", "--no-compile", "--target", "site"]
    subprocess.run([sys.executable, "-m", *install, *Path("input/bundle/wheels").iterdir()], check=True)
    sources = {file.relative_to(ROOT / "src") for file in (ROOT / "src").rglob("[!.]*.*") if file.suffix != ".pyc"}
    sources |= {Path("defaults", name) for name in ("configs.py", "params.py", "notebooks/kaggle_kernel.ipynb")}
    assert [name for name in sources if not ("site/fieldmark" / name).is_file()] == []

    site = str(Path("site").absolute())
    notebook = edited(Path("input/bundle", KERNEL.name), INPUT="input")
    check = (
        f"import fieldmark\nassert fieldmark.__file__.startswith({site!r})\n"
        "assert not {'audiomentations', 'accelerate', 'onnxruntime', 'astral', 'tzfpy'} & set(sys.modules)"
    )
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, timeout=300).execute(env={**os.environ, "PYTHONPATH": site})
    assert "image/png" in notebook.cells[-2].outputs[-1].data
    assert rows_of("submission.csv") == rows_of(demo_run / "submission.csv")


def test_the_kernel_installs_the_wheels_that_fit_its_python(demo_run, run, downloads, monkeypatch):
    run("bundle", "--model", demo_run, "--out", "input/bundle")

    def on_python(minor):
        tags = [packaging.tags.Tag("py3", "none", "any")]
        tags += packaging.tags.cpython_tags((3, minor), [f"cp3{minor}"], ["manylinux_2_28_x86_64"])
        monkeypatch.setattr(packaging.tags, "sys_tags", lambda: tags)
        return sorted(installed_by(KERNEL, monkeypatch), key=lambda wheel: wheel.name)

    assert [wheel.name.split("-")[2] for wheel in on_python(12)] == ["cp312", "py3", "py3"]
    assert [wheel.name.split("-")[2] for wheel in on_python(13)] == ["cp313", "py3", "py3"]
    with pytest.raises(AssertionError, match=r"No wheel of \{'av'\} fits"):
        on_python(14)


def test_a_bundle_replaces_only_a_bundle_and_only_when_asked(kaggle, demo_run, run, refused):
    command = ("bundle", "--model", demo_run, "--skip-wheels", "--out")
    assert "--overwrite" in refused(*command, kaggle)
    assert "other things" in refused(*command, "input", "--overwrite")
    assert "Wrote" in run(*command, kaggle, "--overwrite")


def test_the_training_notebook_installs_a_checkout_or_else_a_bundle(kaggle, monkeypatch):
    *lacking, wheel = installed_by(TRAINING, monkeypatch, ("fieldmark", "audiomentations"))
    assert lacking == ["audiomentations>=0.43"]
    assert "fieldmark/train.py" in zipfile.ZipFile(wheel).namelist()
    for name in ("src/kernel.py", "notebooks/a.ipynb", "pyproject.toml", "README.md", "params.py", "configs.py"):
        write(f"input/code/{name}", "")
    (copy,) = installed_by(TRAINING, monkeypatch)
    assert "input" not in copy.parts
    assert (copy / "src/kernel.py").is_file()


def test_the_training_notebook_ends_in_a_bundle_that_submits(competition, downloads, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    small = {"generated_data": False, "backbone": "test_resnet", "epochs": 1, "extra": False}
    own = {"config": f"CONFIG = 'demo'\nCHANGES |= {small}"}
    assert execute(TRAINING, own, INPUT="input", OUTPUT="input/notebooks/owner/training") == 2
    assert Path("input/notebooks/owner/training/bundle/models/demo_export/export.json").is_file()
    assert len(rows_of(run_kernel("input", "submission.csv").path)) == 50
