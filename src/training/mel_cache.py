"""Whole recordings as mel spectrograms on disk, so that composing a scene needs no Fourier transform."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..common.logging import progress
from ..media.audio_cache import Sound
from ..media.cache import RowFile, cache_entry, check_space, open_rows, write_rows
from ..media.spectrogram import Spectrogram
from ..schema import FrontEnd

FRAMES_PER_BLOCK = 2048
MIN_LOG_POWER = -30.0
FLOOR_QUANTILE = 0.3
LOUD_ABOVE_FLOOR = 2.0  # in natural logarithms of power: about 9 dB
# An entry's rows: the floor of each band, then the frames. Its last column is each frame's loudness.
FLOOR_ROW = 0
FIRST_FRAME = 1


@dataclass(frozen=True)
class Mel:
    """`floor` is each band's steady power. `busy[s]` is how much stands out in the window from second s."""

    file: RowFile
    frames: int
    floor: np.ndarray
    busy: np.ndarray

    def power(self, frames: np.ndarray) -> np.ndarray:
        """(frames, mels), with silence for frames outside the recording."""
        held = frames.clip(0, self.frames - 1) + FIRST_FRAME
        first = int(held.min())
        power = np.exp(self.file.read(first, int(held.max()) + 1)[held - first, :-1])
        power[(frames < 0) | (frames >= self.frames)] = 0
        return power


def prepare(sounds: Sequence[Sound], front_end: FrontEnd, cache: Path) -> dict[Sound, Mel]:
    entries = {sound: cache_entry(cache / "mel", sound.source, front_end, ".npy") for sound in sounds}
    if missing := [sound for sound, entry in entries.items() if not entry.is_file()]:
        frames = sum(sound.samples // front_end.hop for sound in missing)
        check_space(cache, 2 * frames * front_end.n_mels, f"Making {len(missing):,} spectrograms")
        spectrogram = Spectrogram(front_end)
        for sound in progress(missing, what="Spectrograms", unit="file"):
            _write(entries[sound], np.concatenate(list(_log_power(sound, spectrogram))))
    return {sound: _open(entry, front_end) for sound, entry in entries.items()}


def _log_power(sound: Sound, spectrogram: Spectrogram) -> Iterator[np.ndarray]:
    n_fft = spectrogram.settings.n_fft
    hop = spectrogram.settings.hop
    frames = max(sound.samples - n_fft, 0) // hop + 1
    for first in range(0, frames, FRAMES_PER_BLOCK):
        samples = sound.read(first * hop, (min(FRAMES_PER_BLOCK, frames - first) - 1) * hop + n_fft)
        power = spectrogram.mel_power(torch.from_numpy(samples)[None], centred=False)[0].T
        yield power.log().clamp(min=MIN_LOG_POWER).half().numpy()


def _write(entry: Path, log_power: np.ndarray) -> None:
    exact = log_power.astype(np.float32)
    sounding = exact.max(axis=1) > MIN_LOG_POWER
    floor = np.quantile(exact[sounding] if sounding.any() else exact, FLOOR_QUANTILE, axis=0)
    # A band that a codec left empty has a floor so low that any click in it would look like a bird.
    above = exact - np.maximum(floor, np.median(floor) - LOUD_ABOVE_FLOOR) - LOUD_ABOVE_FLOOR
    loudness = np.square(above.clip(min=0)).mean(axis=1)
    rows = np.vstack([np.append(floor, 0), np.column_stack([log_power, loudness])])
    write_rows(entry, rows)


def _open(entry: Path, front_end: FrontEnd) -> Mel:
    file = open_rows(entry)
    rows = file.read()
    frames = len(rows) - FIRST_FRAME
    total = np.append(0, np.cumsum(rows[FIRST_FRAME:, -1], dtype=np.float64))
    starts = np.arange(0, max(frames - front_end.window_frames, 0) + 1, front_end.frames_per_s).astype(int)
    busy = total[np.minimum(starts + front_end.window_frames, frames)] - total[starts]
    return Mel(file, frames, np.exp(rows[FLOOR_ROW, :-1], dtype=np.float32), busy)
