"""Run every notebook on generated data, and store its outputs in it: `make notebooks`."""

import os
import shutil
import subprocess
import sys
from base64 import b64decode, b64encode
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import generated_media as media
import nbformat
import numpy as np
import soundfile
from helpers import ROOT, chorus
from nbclient import NotebookClient
from PIL import Image

from fieldmark.formats.synthetic import ambience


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


def with_few_colours(png):
    picture = Image.open(BytesIO(b64decode(png))).convert("RGB")
    picture.quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(
        small := BytesIO(), "png", optimize=True
    )
    return b64encode(small.getvalue()).decode()


def remake(name, own=None, **settings):
    """Run a notebook with these settings, and give its unchanged cells the outputs."""
    path = ROOT / "notebooks" / f"{name}.ipynb"
    executed = NotebookClient(edited(path, own, **settings), record_timing=False, coalesce_streams=True).execute()
    notebook = nbformat.read(path, 4)
    for cell, result in zip(notebook.cells, executed.cells, strict=True):
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = result.outputs, result.execution_count
            for data in (output.data for output in cell.outputs if "image/png" in output.get("data", ())):
                data["image/png"] = with_few_colours(data["image/png"])
    nbformat.validate(notebook)
    path.write_text(nbformat.writes(notebook).replace(f"{Path.cwd()}/", "") + "\n", "utf-8")


def write_weakly_labelled(folder):
    """Copy the demo's data, with a long pause in some recordings and another species in two."""
    shutil.copytree("output/demo_data", folder)
    rng = np.random.default_rng(0)
    for path in sorted(folder.glob("*audio/*/*[15].flac")):
        samples, rate_hz = soundfile.read(path)
        pause = ambience(14, rng) * 1.4 * np.median(np.abs(samples))
        soundfile.write(path, np.concatenate([samples[: 4 * rate_hz], pause, samples[4 * rate_hz :]]), rate_hz)
    for code, other in (("rising", "honking"), ("trilling", "falling")):
        shutil.copyfile(folder / f"extra_audio/{other}/{other}12.flac", folder / f"audio/{code}/{code}3.flac")


def main():
    fieldmark("demo")
    write_weakly_labelled(Path("weak"))
    fieldmark("--config", "demo", "--data", "weak", "--out", "output/first")
    remake("confidence", RUN="output/first")
    fieldmark("--config", "demo", "--data", "weak", "--out", "output/cropped", "--set", "confidence_from=first")
    remake("errors", RUNS=["output/first", "output/cropped"])

    shutil.copytree("output/demo_data", "input/birdsong")
    fieldmark("bundle", "--model", "output/demo", "--out", "input/bundle", "--skip-wheels")
    remake("kaggle_kernel", INPUT="input", NEIGHBOUR_SUM=True, TOP_N=2)
    small = {"config": "CONFIG = 'demo'\nCHANGES = {'generated_data': False, 'epochs': 16}"}
    remake("kaggle_training", small, INPUT="input", OUTPUT="working", KEEP_CACHE=True)

    media.write_coco(Path("discs"), "train", 10)
    remake("detector_augmentation", DATA="discs")
    media.write_ssw60(Path("ssw60"))
    fieldmark("--config", "ssw60_laptop", *media.SMALL_SIGHT, *media.SMALL_SOUND, "--data", "ssw60")
    # One video shows a bird while another sings, so that the notebook has a disagreement to draw.
    media.write_video("ssw60/video_ml/9.mp4", [media.photo(media.COLOURS["booming"])] * 5, chorus((1,)))
    remake("sight_and_sound", RUN="output/ssw60_laptop", DATA="ssw60", OUT="output/sight_and_sound", MAX_CARDS=2)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
        os.chdir(ROOT)
