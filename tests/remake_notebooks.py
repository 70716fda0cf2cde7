"""Run every notebook on generated data, and store its outputs in it: `make notebooks`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import generated_media as media
import nbformat
from helpers import ROOT, chorus
from nbclient import NotebookClient


def edited(path, own=None, **settings):
    """With `settings` set, and the lines of `own` added to the cells that have those tags."""
    notebook = nbformat.read(path, 4)
    additions = {"settings": "\n".join(f"{name} = {value!r}" for name, value in settings.items()), **(own or {})}
    for tag, lines in additions.items():
        (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))
        cell.source += f"\n{lines}"
    return notebook


def fieldmark(*arguments):
    subprocess.run([sys.executable, ROOT / "src/main.py", *map(str, arguments)], check=True)


def remake(name, own=None, **settings):
    """Run a notebook with these settings, and give its unchanged cells the outputs."""
    path = ROOT / "notebooks" / f"{name}.ipynb"
    executed = NotebookClient(edited(path, own, **settings), record_timing=False, coalesce_streams=True).execute()
    notebook = nbformat.read(path, 4)
    for cell, result in zip(notebook.cells, executed.cells, strict=True):
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = result.outputs, result.execution_count
    nbformat.validate(notebook)
    path.write_text(nbformat.writes(notebook).replace(f"{Path.cwd()}/", "") + "\n", "utf-8")


def main():
    fieldmark("demo")
    remake("confidence", RUN="output/demo")
    fieldmark("--config", "demo", "--out", "output/early", "--set", "epochs=9")
    fieldmark("--config", "demo", "--out", "output/wider", "--set", "epochs=9", "front_end.n_mels=64")
    remake("errors", RUNS=["output/early", "output/wider"])

    shutil.copytree("output/demo_data", "input/birdsong")
    fieldmark("bundle", "--model", "output/demo", "--out", "input/bundle", "--skip-wheels")
    remake("kaggle_kernel", INPUT="input", NEIGHBOUR_SUM=True, TOP_N=2)
    small = {"config": "CONFIG = 'demo'\nCHANGES = {'generated_data': False, 'epochs': 16}"}
    remake("kaggle_training", small, INPUT="input", OUTPUT="working", KEEP_CACHE=True)

    media.write_coco(Path("discs"), "train", 10)
    remake("detector_augmentation", DATA="discs")
    media.write_ssw60(Path("ssw60"))
    fieldmark("--config", "ssw60_laptop", *media.SMALL_SIGHT, *media.SMALL_SOUND, "--data", "ssw60")
    for song in range(3):  # one red bird with each song, of which some must be another's
        media.write_video(
            f"ssw60/video_ml/{9 + song}.mp4", [media.photo(media.COLOURS["booming"])] * 3, chorus((song,))
        )
    remake("sight_and_sound", RUN="output/ssw60_laptop", DATA="ssw60", OUT="output/sight_and_sound", MAX_CARDS=2)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
        os.chdir(ROOT)
