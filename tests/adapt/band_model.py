"""A model without torch whose embedding is a spectrum, and whose scores have faults that adapting can mend.

It takes a pump for a blackbird, misses the robin's alarm call, knows no frog, and is right about the tit.
"""

from pathlib import Path

import numpy as np
from helpers import rows_of, write, write_sound

from fieldmark.common.species import Species
from fieldmark.models.base import Bundled, Description, Prediction, Predictor, StoredModel
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import Verdict
from fieldmark.schema import PostProcess

RATE_HZ = 8000
BAND_HZ = 100
BLACKBIRD = Species("eurbla", "Turdus merula", "Eurasian Blackbird")
ROBIN = Species("eurrob1", "Erithacus rubecula", "European Robin")
TIT = Species("gretit1", "Parus major", "Great Tit")
# blackbird, pump, robin, its alarm call, tit, frog
PITCHES_HZ = {"b": 1050, "p": 1350, "r": 2050, "a": 2450, "t": 3050, "f": 3650}
TRUTH = {"b": "Turdus merula", "r": "European Robin", "a": "European Robin", "t": "gretit1", "f": "frog"}


class BandModel(Predictor):
    name = "bands"
    licence = "for tests only"
    species = (BLACKBIRD, ROBIN, TIT)
    rate_hz = RATE_HZ
    window_s = 1.0
    networks = 1
    postprocess = PostProcess(threshold=0.3, neighbour_sum=False)

    def __init__(self, path):
        self.path = path
        self.fingerprint = path.read_text()

    def predict(self, waveforms):
        amplitudes = abs(np.fft.rfft(waveforms))[:, :-1] * 2 / RATE_HZ
        bands = np.linalg.norm(amplitudes.reshape(len(waveforms), -1, BAND_HZ), axis=2).astype(np.float32)
        of = {note: bands[:, hz // BAND_HZ] for note, hz in PITCHES_HZ.items()}
        evidence = np.column_stack([np.maximum(of["b"], of["p"]), of["r"], of["t"]])
        return Prediction(1 / (1 + np.exp(7 - 40 * np.minimum(evidence, 0.25))), bands)


class BandFile(StoredModel):
    """The file's text stands for its weights."""

    task = "audio"

    @classmethod
    def recognise(cls, path):
        file = path / "model.bands" if path.is_dir() else path
        return cls(file) if file.suffix == ".bands" and file.is_file() else None

    def describe(self):
        return Description(title="bands", kind="audio", network="none", species=BandModel.species)

    def open_audio_model(self, device, threads):
        return BandModel(self.path)

    def bundled(self):
        return Bundled(name="bands", files={Path("model.bands"): self.path})


def song(notes, seed=0):
    """A second for each note, over noise. `-` is noise alone, a space is silence, and `bt` in a list is both."""
    rng = np.random.default_rng(seed)
    times_s = np.arange(RATE_HZ) / RATE_HZ
    seconds = []
    for chord in notes:
        sound = rng.normal(0, 0.02, RATE_HZ) + 0.05 * np.sin(2 * np.pi * 450 * times_s)
        for pitch_hz in filter(None, map(PITCHES_HZ.get, chord)):
            sound += rng.uniform(0.2, 0.3) * np.sin(2 * np.pi * pitch_hz * times_s)
        seconds.append(0 * sound if chord == " " else sound)
    return np.concatenate(seconds)


def record(path, notes, seed=0):
    return write_sound(path, song(notes, seed), RATE_HZ)


def record_marked(path, notes, seed=0):
    """With Audacity's labels beside it."""
    marks = [f"{at}\t{at + 1}\t{TRUTH[note]}\n" for at, note in enumerate(notes) if note in TRUTH]
    write(Path(path).with_suffix(".txt"), "".join(marks))
    return record(path, notes, seed)


def shuffled(notes, seed):
    return "".join(np.random.default_rng(seed).permutation(list(notes)))


def detected(scan="scan"):
    """Each file's detections, as {second: codes}."""
    found = {}
    for row in rows_of(Path(scan, "detections.csv")):
        found.setdefault(row["file"], {}).setdefault(round(float(row["start_s"])), set()).add(row["species_code"])
    return found


def judge(name, second, species, word, corrected=None, scan="scan"):
    with open_store(Path(scan)) as store:
        store.verdicts.add([Verdict(store.find(name).content, second, second + 1, species, word, corrected)])
