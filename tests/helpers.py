import csv
from pathlib import Path

import numpy as np
import soundfile

from fieldmark.formats import synthetic
from fieldmark.media.cache import Cache, WavStore, complete
from fieldmark.models.base import Predictor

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


def write_small_configs(**changes):
    """Write a configs.py that has shipped configs under their own names, each with a list of changes."""
    lines = [
        "import runpy",
        "from fieldmark.common.settings import override",
        "from fieldmark.project import shipped",
        "full = runpy.run_path(str(shipped('configs.py')))",
        *(f"{name} = override(full['{name}'], {fields})" for name, fields in changes.items()),
    ]
    write("configs.py", "\n".join(lines))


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
        synthetic.add_song(window, voices[singer % len(voices)], 0.2, 3, rng)
    samples = np.concatenate(windows)
    return (0.5 * samples / np.abs(samples).max()).astype(np.float32)


def write_two_calls():
    """Write two labelled files into `data`: a long one with a low call, and a short one with a high call."""
    rng = np.random.default_rng(0)
    for name, hz, seconds, start_s in (("low", 1000, 20, 11), ("high", 5000, 2.5, 1)):
        time = np.arange(round(seconds * 24_000)) / 24_000
        call = np.sin(2 * np.pi * hz * time) * (np.abs(time - start_s - 0.3) < 0.3)
        write_sound(f"data/{name}.wav", 0.5 * call + rng.normal(0, 0.003, len(time)), 24_000)
        write(f"data/{name}.txt", f"{start_s}\t{start_s + 0.6}\t{name}\n")


def predictor_of(predict, **attributes):
    """Make a model that scores waveforms with the function `predict`."""
    return type("Model", (Predictor,), {"predict": staticmethod(predict), "networks": 1, **attributes})()


def prepared(sources, rate_hz, folder, store=WavStore, **settings):
    """Return the sounds and the failures of `sources` in a training cache."""
    survey = store(Cache(Path(folder)), rate_hz, **settings).survey(sources)
    complete([survey])
    return survey.sounds, survey.failures
