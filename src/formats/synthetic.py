"""Generate bird-like audio in the Cornell layout, for the demo and the tests. It resembles no real bird."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from ..common.logging import log
from ..common.recordings import NOCALL, ROW_S
from ..common.storage import replacing_folder
from .tables import write_table

FOLDER = "demo_data"
RATE_HZ = 22_050
RECORDINGS = 10
EXTRA_RECORDINGS = 3
NOISE_CLIPS = 6
WINDOWS_PER_SOUNDSCAPE = 12
SITES = ("site_1", "site_1", "site_2", "site_2", "site_3", "site_3")


@dataclass(frozen=True)
class Voice:
    name: str
    from_hz: float
    to_hz: float
    note_s: float
    notes: int
    overtone: float = 0.0


VOICES = {
    "booming": Voice("Booming Demobird", 450, 380, 0.5, 2, overtone=0.3),
    "falling": Voice("Falling Demobird", 6500, 3200, 0.4, 3),
    "honking": Voice("Honking Demobird", 900, 1000, 0.25, 3, overtone=0.9),
    "rising": Voice("Rising Demobird", 1400, 2800, 0.45, 3),
    "trilling": Voice("Trilling Demobird", 5200, 5900, 0.06, 14),
    "whistling": Voice("Whistling Demobird", 3400, 3400, 1.0, 1),
}


def ensure_data(folder: Path) -> Path:
    """Generate the demo dataset in `folder` unless that exists, and return the folder."""
    if not folder.exists():
        with replacing_folder(folder) as draft:
            _write_dataset(draft, np.random.default_rng(0))
    log.info(f"Using generated audio in {folder}")
    return folder


def song(voice: Voice, rng: np.random.Generator) -> np.ndarray:
    """Synthesise one song of a voice: a repeated frequency sweep, with slightly random pitch and note length."""
    pitch = rng.uniform(0.95, 1.05)
    length = round(voice.note_s * rng.uniform(0.85, 1.15) * RATE_HZ)
    phase = 2 * np.pi * np.cumsum(np.linspace(voice.from_hz, voice.to_hz, length) * pitch) / RATE_HZ
    note = (np.sin(phase) + voice.overtone * np.sin(2 * phase)) * np.hanning(length) ** 0.5
    return np.tile(np.pad(note, (0, length // 3)), voice.notes)


def ambience(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Generate background noise that is louder at low frequencies, with a standard deviation of 1."""
    length = round(seconds * RATE_HZ)
    spectrum = np.fft.rfft(rng.standard_normal(length))
    noise = np.fft.irfft(spectrum / (np.fft.rfftfreq(length, 1 / RATE_HZ) + 100) ** rng.uniform(0.2, 0.8), length)
    return noise / noise.std()


def add_song(into: np.ndarray, voice: Voice, from_s: float, within_s: float, rng: np.random.Generator) -> None:
    """Add one song to the waveform `into`, at a random gain and position in the `within_s` seconds after `from_s`."""
    sound = song(voice, rng) * rng.uniform(2, 8)
    start = round(from_s * RATE_HZ + rng.uniform(0, within_s * RATE_HZ - len(sound) - 1))
    into[start : start + len(sound)] += sound


def _write_sound(path: Path, samples: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.8 * samples / np.abs(samples).max(), RATE_HZ)


def _write_dataset(folder: Path, rng: np.random.Generator) -> None:
    _write_recordings(folder / "audio", folder / "train.csv", range(RECORDINGS), rng)
    extra = range(RECORDINGS, RECORDINGS + EXTRA_RECORDINGS)
    _write_recordings(folder / "extra_audio", folder / "train_extended.csv", extra, rng)
    for number in range(NOISE_CLIPS):
        _write_sound(folder / "background" / f"noise{number}.flac", ambience(8, rng))
    _write_soundscapes(folder, rng)


def _write_recordings(audio: Path, table: Path, numbers: range, rng: np.random.Generator) -> None:
    rows = []
    for code, voice in VOICES.items():
        for number in numbers:
            songs = int(rng.integers(2, 6))
            samples = ambience(2.5 * songs + 1, rng)
            for index in range(songs):
                add_song(samples, voice, 2.5 * index, 2.5, rng)
            _write_sound(audio / code / f"{code}{number}.flac", samples)
            rows.append((code, f"{code}{number}.mp3", voice.name, f"Avis {code}", f"recorder {number // 2}"))
    write_table(table, ["ebird_code", "filename", "species", "sci_name", "author"], rows)


def _write_soundscapes(folder: Path, rng: np.random.Generator) -> None:
    test: list[tuple[object, ...]] = []
    solution = []
    for number, site in enumerate(SITES):
        audio_id = f"soundscape{number}"
        whole_file = site == "site_3"
        samples = ambience(ROW_S * WINDOWS_PER_SOUNDSCAPE, rng)
        present = rng.choice(list(VOICES), 3, replace=False)
        all_codes = set()
        for window in range(WINDOWS_PER_SOUNDSCAPE):
            codes = sorted(rng.choice(present, rng.choice(3, p=[0.4, 0.5, 0.1]), replace=False))
            for code in codes:
                for half in (0, 0.5):
                    add_song(samples, VOICES[code], (window + half) * ROW_S, ROW_S / 2, rng)
            all_codes.update(codes)
            if not whole_file:
                end_s = round((window + 1) * ROW_S)
                test.append((site, f"{site}_{audio_id}_{end_s}", end_s, audio_id))
                solution.append((test[-1][1], " ".join(codes) or NOCALL))
        if whole_file:
            test.append((site, f"{site}_{audio_id}", "", audio_id))
            solution.append((test[-1][1], " ".join(sorted(all_codes)) or NOCALL))
        _write_sound(folder / "test_audio" / f"{audio_id}.flac", samples)
    write_table(folder / "test.csv", ["site", "row_id", "seconds", "audio_id"], test)
    write_table(folder / "solution.csv", ["row_id", "birds"], solution)
