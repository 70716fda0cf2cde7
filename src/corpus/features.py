"""Features that are computed once per training recording and cached: its mel spectrogram and a teacher's outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..common.logging import log, progress
from ..common.machine import in_order, usable_cores
from ..common.species import Species, lacking, match
from ..errors import UserError, plural, some
from ..infer import JointModel, predict_windows
from ..media.audio import Decoder
from ..media.audio_file import UnreadableAudio
from ..media.cache import RowFile, Sound, cache_entry, check_space, open_rows, write_rows
from ..media.spectrogram import Spectrogram
from ..models.base import Predictor
from ..schema import FrontEnd

FRAMES_PER_BLOCK = 2048
MIN_LOG_POWER = -30.0
FLOOR_QUANTILE = 0.3
LOUD_ABOVE_FLOOR = 2.0  # in natural logarithms of power: about 9 dB
# A cached spectrogram's rows are each band's noise floor, then the frames. The last column is the frame's loudness.
FLOOR_ROW = 0
FIRST_FRAME = 1

HOP_S = 1.5  # between the teacher's windows


@dataclass(frozen=True)
class Mel:
    """A cached mel spectrogram, each band's noise `floor`, and the loudness `busy[s]` of the window at second s."""

    file: RowFile
    frames: int
    floor: np.ndarray
    busy: np.ndarray

    def power(self, frames: np.ndarray) -> np.ndarray:
        """Return the mel power (frames, mels) at these frame indices, with silence for frames outside the recording."""
        rows = frames.clip(0, self.frames - 1) + FIRST_FRAME
        first = int(rows.min())
        power = np.exp(self.file.read(first, int(rows.max()) + 1)[rows - first, :-1])
        power[(frames < 0) | (frames >= self.frames)] = 0
        return power


def prepare_mels(sounds: Sequence[Sound], front_end: FrontEnd, cache: Path) -> dict[Sound, Mel]:
    """Return each sound's mel spectrogram, computing and caching the missing ones."""
    entries = {sound: cache_entry(cache / "mel", sound.source, front_end, ".npy") for sound in sounds}
    if missing := [sound for sound, entry in entries.items() if not entry.is_file()]:
        frames = sum(sound.samples // front_end.hop for sound in missing)
        check_space(cache, 2 * frames * front_end.n_mels, f"Making {len(missing):,} spectrograms")
        spectrogram = Spectrogram(front_end)
        for sound in progress(missing, what="Spectrograms", unit="file"):
            _write_mel(entries[sound], np.concatenate(list(_log_power(sound, spectrogram))))
    return {sound: _open_mel(entry, front_end) for sound, entry in entries.items()}


def _log_power(sound: Sound, spectrogram: Spectrogram) -> Iterator[np.ndarray]:
    """Yield a sound's log mel power in float16 blocks (frames, mels)."""
    n_fft = spectrogram.settings.n_fft
    hop = spectrogram.settings.hop
    frames = max(sound.samples - n_fft, 0) // hop + 1
    for first in range(0, frames, FRAMES_PER_BLOCK):
        samples = sound.read(first * hop, (min(FRAMES_PER_BLOCK, frames - first) - 1) * hop + n_fft)
        power = spectrogram.mel_power(torch.from_numpy(samples)[None], centred=False)[0].T
        yield power.log().clamp(min=MIN_LOG_POWER).half().numpy()


def _write_mel(entry: Path, log_power: np.ndarray) -> None:
    """Write a log mel spectrogram to the cache, with each band's noise floor and each frame's loudness."""
    exact = log_power.astype(np.float32)
    sounding = exact.max(axis=1) > MIN_LOG_POWER
    floor = np.quantile(exact[sounding] if sounding.any() else exact, FLOOR_QUANTILE, axis=0)
    # A band that a codec left empty has a floor so low that any click in it would look like a bird.
    above = exact - np.maximum(floor, np.median(floor) - LOUD_ABOVE_FLOOR) - LOUD_ABOVE_FLOOR
    loudness = np.square(above.clip(min=0)).mean(axis=1)
    rows = np.vstack([np.append(floor, 0), np.column_stack([log_power, loudness])])
    write_rows(entry, rows)


def _open_mel(entry: Path, front_end: FrontEnd) -> Mel:
    file = open_rows(entry)
    rows = file.read()
    frames = len(rows) - FIRST_FRAME
    total = np.append(0, np.cumsum(rows[FIRST_FRAME:, -1], dtype=np.float64))
    starts = np.arange(0, max(frames - front_end.window_frames, 0) + 1, front_end.frames_per_s).astype(int)
    busy = total[np.minimum(starts + front_end.window_frames, frames)] - total[starts]
    return Mel(file, frames, np.exp(rows[FLOOR_ROW, :-1], dtype=np.float32), busy)


@dataclass(frozen=True)
class TeacherOutputs:
    """A teacher's cached outputs for a recording. Each window's row has our species' scores, then the embedding."""

    file: RowFile
    n_species: int
    window_s: float

    def curve(self, column: int, window_s: float, seconds: int) -> np.ndarray:
        """Return a species' highest score in the `window_s` that start at each second; NaN if the teacher lacks it."""
        values = self.file.read()[:, column]
        return np.array([values[slice(*self._within(start, start + window_s))].max() for start in range(seconds)])

    def in_span(self, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each species' highest probability, and the mean embedding, between `start_s` and `end_s`."""
        rows = self.file.read(*self._within(start_s, end_s))
        return rows[:, : self.n_species].max(axis=0), rows[:, self.n_species :].mean(axis=0)

    def _within(self, start_s: float, end_s: float) -> tuple[int, int]:
        """Return the first and stop index of the windows inside a time span, to the nearest hop, and at least one."""
        first = min(max(round(start_s / HOP_S), 0), self.file.rows - 1)
        return first, max(round((end_s - self.window_s) / HOP_S), first) + 1


def missing_species_note(teacher: Predictor, species: Sequence[Species]) -> str:
    """Return a note that lists the species that the teacher lacks, or an empty string if there are none."""
    missing = lacking(species, teacher.species)
    if not missing:
        return ""
    return (
        f"the teacher lacks {len(missing):,} of the {len(species):,} species, which learn from their own labels "
        f"and its embeddings: {some(missing, len(missing))}"
    )


def prepare_teacher(
    teacher: Predictor, sounds: Sequence[Sound], species: Sequence[Species], rate_hz: int, cache: Path
) -> dict[Sound, TeacherOutputs]:
    """Return the teacher's cached or new outputs. `rate_hz` is the sounds' rate; the teacher decodes at its own."""
    columns = match(species, teacher.species)
    settings = (teacher.fingerprint, columns, HOP_S)
    entries = {sound: cache_entry(cache / "teacher", sound.source, settings, ".npy") for sound in sounds}
    missing = [sound for sound, entry in entries.items() if not entry.is_file()]
    log.info(
        f"Teacher {teacher.name}: {len(entries) - len(missing):,} of {plural(len(entries), 'recording')} are cached"
    )
    if missing:
        silence = np.zeros((1, round(teacher.window_s * teacher.rate_hz)), np.float32)
        width = len(species) + teacher.predict(silence).embeddings.shape[1]
        windows = sum(sound.samples for sound in missing) / rate_hz / HOP_S
        check_space(cache, 2 * windows * width, f"Running the teacher on {plural(len(missing), 'recording')}")
    model = JointModel([teacher], [columns])

    def run_teacher(sound: Sound) -> None:
        count = round(max(sound.samples / rate_hz - teacher.window_s, 0) / HOP_S) + 1
        starts = [round(window * HOP_S * teacher.rate_hz) for window in range(count)]
        try:
            scored = predict_windows(model, Decoder(sound.source, teacher.rate_hz), starts)
            rows = [np.hstack([batch.probabilities, batch.embeddings]).astype(np.float16) for batch in scored]
            write_rows(entries[sound], np.concatenate(rows))
        except UnreadableAudio as error:  # it was read a moment ago, so the drive or the file has changed
            raise UserError(f"{sound.source} can no longer be read: {error}. Run again to resume without it.") from None

    list(progress(in_order(run_teacher, missing, usable_cores()), what="Teacher", unit="recording", total=len(missing)))
    return {sound: TeacherOutputs(open_rows(entry), len(species), teacher.window_s) for sound, entry in entries.items()}


def mean_embedding(outputs: Sequence[TeacherOutputs]) -> np.ndarray:
    """Return the teacher's mean embedding over all recordings, for centring the embeddings.

    Embeddings share a large common part, which would satisfy a cosine loss without teaching anything.
    """
    return np.mean([output.in_span(0, 1e9)[1] for output in outputs], axis=0)
