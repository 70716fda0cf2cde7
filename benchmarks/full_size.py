"""Training on a set of Cornell's size, beside a tenth of it, and the published recipe's time from that.

python benchmarks/full_size.py

Each species has one generated recording of 10 s, linked under many names, so the disk cache holds all audio.
Growth is measured with a tiny network, which hides nothing else. Needs Linux or macOS.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch

from fieldmark.common.logging import log
from fieldmark.formats.tables import write_table
from fieldmark.project import load_config
from fieldmark.run_audio import train_audio
from fieldmark.schema import Paths
from fieldmark.train import CropLoss

RECORDINGS, SPECIES, RATE_HZ, SECONDS = 40_000, 264, 32_000, 10
PUBLISHED_CLIPS = 5 * 30 * 40_479  # folds, epochs, and the clips of an epoch in the authors' log


class Enough(Exception):
    pass


def write_set(folder: Path, recordings: int) -> None:
    rng, time_s, rows = np.random.default_rng(0), np.arange(SECONDS * RATE_HZ) / RATE_HZ, []
    for number in range(recordings):
        code = f"bird{number % SPECIES}"
        path = folder / "audio" / code / f"{number}.wav"
        if number < SPECIES:
            path.parent.mkdir(parents=True)
            song = np.sin(2 * np.pi * (500 + 30 * number) * time_s) * (np.sin(6 * time_s) > 0)
            soundfile.write(path, 0.3 * song + rng.normal(0, 0.05, len(song)), RATE_HZ)
        else:
            path.hardlink_to(path.with_stem(str(number % SPECIES)))
        rows.append((code, path.name))
    write_table(folder / "train.csv", ("ebird_code", "filename"), rows)
    (folder / "background").mkdir()
    soundfile.write(folder / "background/noise.wav", rng.normal(0, 0.1, len(time_s)), RATE_HZ)


def first_steps(folder: Path, changes: list[str], steps: int) -> tuple[float, float, float]:
    """CPU seconds until the first step and for each later one, and peak MB. Runs in a process of its own."""
    log.disabled, marks, forward = True, [time.process_time()], CropLoss.forward
    torch.set_num_threads(1)

    def marked(*arguments):
        marks.append(time.process_time())
        if len(marks) > steps + 2:
            raise Enough
        return forward(*arguments)

    CropLoss.forward = marked
    config = load_config("resnext50_extra", ["pretrained=false", "extra=false", "device=cpu", *changes])
    with TemporaryDirectory() as out, suppress(Enough):
        train_audio(config, Paths(data=folder, cache=Path(out, "cache")), Path(out, "run"))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return marks[1] - marks[0], float(np.median(np.diff(marks[2:]))), peak_mb


def measured(*arguments) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(first_steps, *arguments).result()


def main() -> None:
    with TemporaryDirectory() as scratch:
        for recordings in (RECORDINGS // 10, RECORDINGS):
            write_set(folder := Path(scratch, str(recordings)), recordings)
            if recordings < RECORDINGS:  # librosa compiles on its first use, which would flatter the larger set
                measured(folder, ["backbone=test_resnet", "batch_size=2"], 1)
            start_s, step_s, peak_mb = measured(folder, ["backbone=test_resnet"], 4)
            print(f"{recordings:,} recordings: start-up {start_s:.1f} CPU s, {step_s:.2f} a step, {peak_mb:.0f} MB")
        clip_s = measured(Path(scratch, str(RECORDINGS // 10)), ["batch_size=8"], 2)[1] / 8
    print(f"ResNeXt-50: {clip_s:.2f} CPU s a clip, so {PUBLISHED_CLIPS * clip_s / 3600:,.0f} CPU hours in all")


if __name__ == "__main__":
    main()
