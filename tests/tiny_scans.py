"""Scans with a model that names the pitch of a tone, so that every right answer is known and costs nothing."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from helpers import rows_of, write_sound

from fieldmark import scan
from fieldmark.common.species import Species
from fieldmark.models.base import Prediction, Predictor
from fieldmark.scan.records import FileEntry, Root, Stamp, StoredRecording, in_blocks
from fieldmark.schema import PostProcess

RATE_HZ = 8000
BIRDS = (
    Species("eurbla", "Turdus merula", "Eurasian Blackbird"),
    Species("eurrob1", "Erithacus rubecula", "European Robin"),
    Species("gretit1", "Parus major", "Great Tit"),
)
PITCHES_HZ = {"b": 1000, "r": 2000, "t": 3000}
CODES = dict(zip(PITCHES_HZ, (bird.code for bird in BIRDS), strict=True))


class ToneModel(Predictor):
    """A species' score is the amplitude of its pitch in a window of one second."""

    name = "tones"
    fingerprint = "tones"
    licence = ""
    path = Path("tones")
    species = BIRDS
    rate_hz = RATE_HZ
    window_s = 1.0
    networks = 1
    postprocess = PostProcess(threshold=0.3)

    def __init__(self):
        self.windows = 0
        self.before_batch = lambda: None

    def predict(self, waveforms):
        self.before_batch()
        self.windows += len(waveforms)
        amplitudes = (abs(np.fft.rfft(waveforms)) * 2 / RATE_HZ)[:, list(PITCHES_HZ.values())].astype(np.float32)
        return Prediction(amplitudes.round(3), np.c_[amplitudes, amplitudes.sum(axis=1)])


def use_model(monkeypatch, model):
    stored = SimpleNamespace(source=model.name, open_audio_model=lambda *_: model)
    stored.base = stored
    monkeypatch.setattr(scan, "find_model", lambda _: stored)
    return model


def song(notes, seed=0):
    """A second for each note: a species' letter is 0.5, a capital 0.8, `~` faint, `-` a hum, and a space silence."""
    times_s = np.arange(RATE_HZ) / RATE_HZ
    rng = np.random.default_rng(seed)
    seconds = []
    for note in notes:
        amplitude = 0.004 if note == "~" else 0.8 if note.isupper() else 0.5
        pitch_hz = 1000 if note == "~" else PITCHES_HZ.get(note.lower(), 440)
        sound = amplitude * np.sin(2 * np.pi * pitch_hz * times_s) + 0.1 * np.sin(2 * np.pi * 700 * times_s)
        seconds.append(0 * sound if note == " " else sound + rng.normal(0, 1e-3, RATE_HZ))
    return np.concatenate(seconds)


def record(path, notes, seed=0):
    """As recorders on one schedule do, it gives every file the same date."""
    path = write_sound(path, song(notes, seed), RATE_HZ)
    os.utime(path, (1714541400, 1714541400))
    return path


def detected(out="out", *columns):
    columns = columns or ("file", "start_s", "species_code")
    return [tuple(row[column] for column in columns) for row in rows_of(Path(out, "detections.csv"))]


def add_file(store, name, scores, windows, clock=""):
    """A file that is in the scan alone."""
    number = len(store.recordings()) + 1
    seconds = windows * store.read_settings().model.step_s
    store.put_recording(StoredRecording(number, name, 0, "", "ok", "", seconds, windows, retry=False))
    store.put_file_entry(FileEntry(name, Path(name), Root(Path()), Stamp(), number, clock=clock))
    for block in in_blocks(scores, windows):
        store.put_block(number, block)
    store.save()


def stored_embeddings(store, file):
    return np.concatenate([block.values() for _, block in store.embedded_blocks(file)])
