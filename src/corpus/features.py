"""Features that are computed once per training recording and cached: its mel spectrogram and a teacher's outputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from pathlib import Path

import numpy as np
import torch

from ..common.logging import log, progress
from ..common.machine import in_order, usable_cores
from ..common.species import Species, lacking, match, union
from ..errors import UserError, plural, some
from ..infer import JointModel, predict_windows
from ..media.audio import Decoder, padded
from ..media.audio_file import UnreadableAudio
from ..media.cache import AudioStore, Cache, RowFile, Sound, WavStore, open_rows, write_rows
from ..media.spectrogram import Spectrogram
from ..models.base import Predictor
from ..schema import AudioConfig, FrontEnd

MIN_POWER = 1e-13
FLOOR_QUANTILE = 0.3
LOUD_ABOVE_FLOOR = 2.0  # in natural logarithms of power: about 9 dB

HOP_S = 1.5  # between the teacher's windows


@dataclass(frozen=True)
class Mel:
    """A sound's cached mel power, each band's noise `floor`, and the `loudness` of the window at each second.

    The power is stored as bfloat16, the upper half of a float32, which is exact to 0.4% and the quickest to read.
    """

    sound: Sound
    file: RowFile
    floor: np.ndarray
    loudness: np.ndarray

    @classmethod
    def of(cls, sound: Sound) -> "Mel":
        """Open the spectrogram of a sound that a `MelStore` has prepared."""
        assert sound.entry
        file = open_rows(sound.entry)
        *_, floor, loudness = file.read_more(4)
        return cls(sound, file, floor, loudness)

    @property
    def frames(self) -> int:
        return self.file.rows

    def power(self, frames: np.ndarray) -> np.ndarray:
        """Return the mel power (frames, mels) at these frame indices, with silence for frames outside the recording."""
        first, last = int(frames.min()), int(frames.max())
        start = min(max(first, 0), self.frames - 1)
        halves = self.file.read(start, max(last, start) + 1).take(frames - start, axis=0, mode="clip")
        power = np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)
        if first < 0 or last >= self.frames:
            power[(frames < 0) | (frames >= self.frames)] = 0
        return power


@dataclass(frozen=True)
class MelStore(AudioStore):
    """A store of mel spectrograms, from which scenes are mixed. They take a fifth of the room of WAV copies."""

    front_end: FrontEnd = field(default_factory=FrontEnd)
    kind = "mel"
    suffix = ".npy"

    @property
    def bytes_per_s(self) -> float:
        return 2 * self.front_end.n_mels * self.front_end.frames_per_s

    @property
    def settings(self) -> object:
        return self.front_end, self.max_s

    def _open(self, source: Path, entry: Path) -> Sound | None:
        if not entry.is_file():
            return None
        samples, problem = open_rows(entry).read_more(2)
        return Sound(source, self.rate_hz, int(samples), str(problem), entry)

    def _write(self, entry: Path, blocks: Iterator[np.ndarray], decoder: Decoder) -> None:
        power = np.concatenate(list(self._power(blocks)))
        log_power = np.log(power)
        sounding = log_power.max(axis=1) > np.log(2 * MIN_POWER)
        floor = np.quantile(log_power[sounding] if sounding.any() else log_power, FLOOR_QUANTILE, axis=0)
        # A band that a codec left empty has a floor so low that any click in it would look like a bird.
        above = log_power - np.maximum(floor, np.median(floor) - LOUD_ABOVE_FLOOR) - LOUD_ABOVE_FLOOR
        total = np.append(0, np.cumsum(np.square(above.clip(min=0)).mean(axis=1), dtype=np.float64))
        window = self.front_end.window_frames
        starts = np.arange(0, max(len(log_power) - window, 0) + 1, self.front_end.frames_per_s).astype(int)
        loudness = total[np.minimum(starts + window, len(log_power))] - total[starts]
        facts = (np.array(self._length(decoder.samples)), np.array(decoder.problem))
        halves = ((power.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        write_rows(entry, halves, *facts, np.exp(floor, dtype=np.float32), loudness)

    @cached_property
    def _spectrogram(self) -> Spectrogram:
        return Spectrogram(self.front_end)

    def _power(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a stream's mel power in blocks (frames, mels). A sound shorter than a frame gets one."""

        def transformed(samples: np.ndarray) -> np.ndarray:
            power = self._spectrogram.mel_power(torch.from_numpy(samples)[None], centred=False)[0].T
            return power.clamp(min=MIN_POWER).numpy()

        n_fft, hop = self.front_end.n_fft, self.front_end.hop
        rest = np.zeros(0, np.float32)
        is_empty = True
        for block in blocks:
            rest = np.concatenate([rest, block])
            if (frames := (len(rest) - max(n_fft, hop)) // hop + 1) > 0:
                yield transformed(rest[: (frames - 1) * hop + n_fft])
                rest = rest[frames * hop :]
                is_empty = False
        if is_empty:
            yield transformed(padded(rest, max(n_fft, hop)))


def audio_store(config: AudioConfig, cache: Cache, *, is_noise: bool = False, max_s: float | None = None) -> AudioStore:
    """Choose the store that keeps only what the config's recipe reads."""
    arguments = (cache, config.front_end.rate_hz, max_s or inf)
    if config.recipe != "crops" and not config.is_birdnet:
        return MelStore(*arguments, config.front_end)
    # audiomentations opens noise clips itself, and is slow with any but a WAV at the right rate.
    return AudioStore(*arguments) if config.read_in_place and not is_noise else WavStore(*arguments)


@dataclass(frozen=True)
class TeacherOutputs:
    """A teacher's cached outputs for a recording. Each window's row has our species' scores, then the embedding.

    Its scores are averaged with those of any `others`, and then raised to `power`.
    """

    file: RowFile
    n_species: int
    window_s: float
    others: tuple["TeacherOutputs", ...] = ()
    power: float = 1.0

    def curve(self, column: int, window_s: float, seconds: int) -> np.ndarray:
        """Return a species' highest score in the `window_s` that start at each second; NaN if no teacher has it."""
        values = self.file.read()[:, column].astype(np.float32)
        own = np.array([values[slice(*self._within(start, start + window_s))].max() for start in range(seconds)])
        return self._combined(own, [other.curve(column, window_s, seconds) for other in self.others])

    def in_span(self, start_s: float, end_s: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each species' highest probability, and the mean embedding, between `start_s` and `end_s`."""
        rows = self.file.read(*self._within(start_s, end_s)).astype(np.float32)
        others = [other.in_span(start_s, end_s)[0] for other in self.others]
        return self._combined(rows[:, : self.n_species].max(axis=0), others), rows[:, self.n_species :].mean(axis=0)

    def count_windows(self, min_score: float) -> np.ndarray:
        """Count the windows in which each species reaches `min_score`, by the teacher that finds the most."""
        counts = [
            (outputs.file.read()[:, : self.n_species] >= min_score).sum(axis=0) for outputs in (self, *self.others)
        ]
        return np.max(counts, axis=0)

    def _combined(self, own: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
        return (mean_of_votes([own, *others]) if others else own) ** np.float32(self.power)

    def _within(self, start_s: float, end_s: float) -> tuple[int, int]:
        """Return the first and stop index of the windows inside a time span, to the nearest hop, and at least one."""
        first = min(max(round(start_s / HOP_S), 0), self.file.rows - 1)
        return first, max(round((end_s - self.window_s) / HOP_S), first) + 1


def mean_of_votes(scores: Sequence[np.ndarray]) -> np.ndarray:
    """Average arrays of scores, leaving out NaN. The mean is NaN where all of them are."""
    votes = np.isfinite(scores).sum(axis=0)
    return np.where(votes > 0, np.nansum(scores, axis=0) / np.maximum(votes, 1), np.nan).astype(np.float32)


@dataclass(frozen=True)
class Teacher:
    """One or more models to learn from. Their mean score is raised to `power`, and the first gives the embeddings."""

    models: Sequence[Predictor]
    power: float = 1.0

    @cached_property
    def species(self) -> tuple[Species, ...]:
        return self.models[0].species if len(self.models) == 1 else union(model.species for model in self.models)

    def bytes_per_s(self, n_species: int) -> float:
        """Return the room that the cached outputs take for each second of audio."""
        return sum(_bytes_per_s(model, n_species) for model in self.models)

    def outputs(self, sounds: Sequence[Sound], species: Sequence[Species], cache: Cache) -> dict[Sound, TeacherOutputs]:
        """Return the outputs for each sound, running each model on those that are not cached."""
        first, *others = (_outputs_of(model, sounds, species, cache) for model in self.models)
        return {
            sound: replace(outputs, others=tuple(other[sound] for other in others), power=self.power)
            for sound, outputs in first.items()
        }


def _bytes_per_s(model: Predictor, n_species: int) -> float:
    silence = np.zeros((1, round(model.window_s * model.rate_hz)), np.float32)
    return 2 * (n_species + model.predict(silence).embeddings.shape[1]) / HOP_S


def missing_species_note(teacher: Teacher, species: Sequence[Species]) -> str:
    """Return a note that lists the species that the teacher lacks, or an empty string if there are none."""
    missing = lacking(species, teacher.species)
    if not missing:
        return ""
    return (
        f"the teacher lacks {len(missing):,} of the {len(species):,} species, which learn from their own labels "
        f"and its embeddings: {some(missing, len(missing))}"
    )


def _outputs_of(
    teacher: Predictor, sounds: Sequence[Sound], species: Sequence[Species], cache: Cache
) -> dict[Sound, TeacherOutputs]:
    """Return one model's cached or new outputs. It decodes each recording again, at its own rate."""
    columns = match(species, teacher.species)

    def count_windows(sound: Sound) -> int:
        return round(max(sound.samples / sound.rate_hz - teacher.window_s, 0) / HOP_S) + 1

    settings = (teacher.fingerprint, columns, HOP_S)
    entries = {
        sound: cache.entry("teacher", sound.source, (settings, count_windows(sound)), ".npy") for sound in sounds
    }
    missing = [sound for sound, entry in entries.items() if not entry.is_file()]
    log.info(
        f"Teacher {teacher.name}: {len(entries) - len(missing):,} of {plural(len(entries), 'recording')} are cached"
    )
    if missing:
        needed = sum(map(count_windows, missing)) * HOP_S * _bytes_per_s(teacher, len(species))
        cache.check_space(needed, f"Running the teacher on {plural(len(missing), 'recording')}")
    model = JointModel([teacher], [columns])

    def run_teacher(sound: Sound) -> None:
        starts = [round(window * HOP_S * teacher.rate_hz) for window in range(count_windows(sound))]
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
