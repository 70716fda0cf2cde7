"""Scans of tones that stand for the stand-ins' classes, so that their range model and languages apply."""

from pathlib import Path

import numpy as np
from helpers import rows_of, write_sound
from stand_ins import CLASSES
from tiny_scans import RATE_HZ, ToneModel

from fieldmark.common.species import Species
from fieldmark.models.base import Prediction
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import Verdict

SPECIES = tuple(Species(code or scientific, scientific, common) for _, scientific, common, code, _ in CLASSES)
BLACKBIRD, ROBIN, SWALLOW, TOAD, ENGINE = SPECIES
PITCHES_HZ = {"b": 2000, "r": 2400, "s": 2800, "t": 3200, "e": 3600}


class Singers(ToneModel):
    species = SPECIES

    def predict(self, waveforms):
        self.windows += len(waveforms)
        amplitudes = (abs(np.fft.rfft(waveforms)) * 2 / RATE_HZ)[:, list(PITCHES_HZ.values())].astype(np.float32)
        return Prediction(amplitudes.round(2), amplitudes)


def song(notes, seed=0):
    """A second for each note: a class's letter scores 0.5, its capital 0.8, and any other sign is a hum."""
    times_s = np.arange(RATE_HZ) / RATE_HZ
    seconds = [
        (0.8 if note.isupper() else 0.5) * np.sin(2 * np.pi * PITCHES_HZ.get(note.lower(), 1500) * times_s)
        for note in notes
    ]
    return np.concatenate(seconds) + np.random.default_rng(seed).normal(0, 1e-3, len(notes) * RATE_HZ)


def record(path, notes, seed=0):
    return write_sound(path, song(notes, seed), RATE_HZ)


def table(name, *columns):
    return [tuple(row[column] for column in columns) for row in rows_of(Path("out", f"{name}.csv"))]


def judge(*claims):
    """Each is a file's name, a second, a species and a verdict."""
    with open_store(Path("out")) as store:
        store.verdicts.add(Verdict(store.find(name).content, at, at + 1, *rest) for name, at, *rest in claims)
