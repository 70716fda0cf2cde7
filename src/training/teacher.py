"""What a teacher model makes of each training recording: its scores and embeddings, cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import numpy as np

from ..common.logging import log, progress
from ..common.machine import usable_cores
from ..common.species import Species, lacking, match
from ..common.threads import in_order
from ..common.window_scores import take_columns
from ..errors import UserError, plural, some
from ..infer import batches, predict
from ..media.audio import Decoder, UnreadableAudio
from ..media.audio_cache import Sound
from ..media.cache import RowFile, cache_entry, check_space, open_rows, write_rows
from ..models.predictor import Predictor

HOP_S = 1.5


@dataclass(frozen=True)
class TeacherOutputs:
    """A row for each of the teacher's windows: a probability for each of our species, then its embedding."""

    file: RowFile
    n_species: int
    window_s: float

    def curve(self, column: int, window_s: float, seconds: int) -> np.ndarray:
        """The species' highest probability in our window from each second on. NaN if the teacher lacks it."""
        values = self.file.read()[:, column]
        return np.array([values[slice(*self._within(start, start + window_s))].max() for start in range(seconds)])

    def of_stretch(self, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """The highest probabilities and the mean embedding of a stretch."""
        rows = self.file.read(*self._within(start_s, end_s))
        return rows[:, : self.n_species].max(axis=0), rows[:, self.n_species :].mean(axis=0)

    def _within(self, start_s: float, end_s: float) -> tuple[int, int]:
        """The windows that lie inside a stretch, to the nearest hop; at least one."""
        first = min(max(round(start_s / HOP_S), 0), self.file.rows - 1)
        return first, max(round((end_s - self.window_s) / HOP_S), first) + 1


def check_species(teacher: Predictor, species: Sequence[Species]) -> str:
    """A note on the species that the teacher lacks, empty if there are none."""
    lacks = lacking(species, teacher.species)
    if not lacks:
        return ""
    return (
        f"the teacher lacks {len(lacks):,} of the {len(species):,} species, which learn from their own labels "
        f"and its embeddings: {some(lacks, len(lacks))}"
    )


def prepare(
    teacher: Predictor, sounds: Sequence[Sound], species: Sequence[Species], rate_hz: int, cache: Path
) -> dict[Sound, TeacherOutputs]:
    """`rate_hz` is that of the sounds. The teacher reads the users' files at its own rate."""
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
        check_space(cache, 2 * windows * width, f"Teaching {plural(len(missing), 'recording')}")
    turn = Lock()  # files are decoded on many threads, while the teacher spreads one batch over every core

    def teach(sound: Sound) -> None:
        try:
            _write(entries[sound], teacher, turn, sound.source, sound.samples / rate_hz, columns)
        except UnreadableAudio as error:  # it was read a moment ago, so the drive or the file has changed
            raise UserError(f"{sound.source} can no longer be read: {error}. Run again to resume without it.") from None

    list(progress(in_order(teach, missing, usable_cores()), what="Teacher", unit="recording", total=len(missing)))
    return {sound: TeacherOutputs(open_rows(entry), len(species), teacher.window_s) for sound, entry in entries.items()}


def mean_embedding(outputs: Sequence[TeacherOutputs]) -> np.ndarray:
    """Embeddings share a large common part, which would satisfy a cosine loss without teaching anything."""
    return np.mean([each.of_stretch(0, 1e9)[1] for each in outputs], axis=0)


def _write(
    entry: Path, teacher: Predictor, turn: Lock, source: Path, duration_s: float, columns: Sequence[int | None]
) -> None:
    count = round(max(duration_s - teacher.window_s, 0) / HOP_S) + 1
    starts = [round(window * HOP_S * teacher.rate_hz) for window in range(count)]
    rows = []
    for _, waveforms in batches(Decoder(source, teacher.rate_hz), starts, teacher.rate_hz, teacher.window_s):
        with turn:
            prediction = predict(teacher, waveforms)
        rows.append(
            np.hstack([take_columns(prediction.probabilities, columns), prediction.embeddings]).astype(np.float16)
        )
    write_rows(entry, np.concatenate(rows))
