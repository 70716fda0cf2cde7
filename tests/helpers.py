import csv
from pathlib import Path

import numpy as np
import soundfile

from fieldmark.formats import synthetic

ROOT = Path(__file__).resolve().parents[1]
RATE_HZ = synthetic.RATE_HZ
# The laptop recipe in miniature.
SMALL_SCENES = [
    "--set", "backbone=resnet10t", "pretrained=false", "epochs=1", "scenes.per_epoch=32", "batch_size=16",
    "front_end.rate_hz=16000", "front_end.fmax_hz=8000", "front_end.n_mels=48", "front_end.hop=1024",
]  # fmt: skip


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write(path, text, encoding="utf-8"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def tone(seconds, hz=1000, rate_hz=32_000):
    return (0.5 * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate_hz)) / rate_hz)).astype(np.float32)


def write_sound(path, samples, rate_hz=32_000, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate_hz, **options)
    return path


def chorus(singers=(0, 1, 2, 3)):
    """A 5 s window for each number, in which that one of the demo's species sings."""
    rng, voices = np.random.default_rng(1), list(synthetic.VOICES.values())
    windows = [synthetic.ambience(5, rng) for _ in singers]
    for window, singer in zip(windows, singers, strict=True):
        synthetic._sing(window, voices[singer % len(voices)], 0.2, 3, rng)
    samples = np.concatenate(windows)
    return (0.5 * samples / np.abs(samples).max()).astype(np.float32)
