"""The training cache: what is kept of each recording once it has been decoded, and how training reads it."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import ceil, inf
from pathlib import Path
from typing import ClassVar

import numpy as np
import soundfile
import soxr

from ..common.logging import log, progress
from ..common.machine import in_order, one_thread_for_each_call, usable_cores
from ..common.storage import digest, replacing, write_text
from ..errors import UserError, plural
from .audio import Decoder, padded, to_mono, windows, zero_invalid_samples
from .audio_file import UnreadableAudio, is_triggered, read_layout, stated_seconds
from .clips import native_name

CACHE_VERSION = 3  # part of every entry's name, so raising it rebuilds the whole cache

IDENTITY_BYTES = 16_384
BLOCK_SAMPLES = 1 << 20
MAX_RECORDING_HOURS = 6
TOO_LONG = f"it is longer than {MAX_RECORDING_HOURS} hours, the limit for training audio; split it"
SEEKABLE_SUFFIXES = (".ogg", ".oga", ".opus", ".flac")  # compressed formats in which libsndfile seeks exactly


def identity(path: Path) -> str:
    """Return a digest of a file's size and middle bytes, which its copies share, or "" if it is unreadable.

    Names and sizes would not do, as recorders on one schedule share both.
    """
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            file.seek(size // 2)
            return digest(size, file.read(IDENTITY_BYTES).hex())
    except OSError:
        return ""


@dataclass(frozen=True)
class Cache:
    """A folder of data derived from users' files. The `attached` caches, from other machines, are only read."""

    folder: Path
    attached: tuple[Path, ...] = ()
    _listings: dict[Path, dict[str, Path]] = field(default_factory=dict, compare=False, repr=False)

    def entry(self, kind: str, source: Path, settings: object, suffix: str) -> Path:
        """Return the path for data derived from `source` with `settings`. The name changes when the file does.

        A name is PLACE-DATE-CONTENT. Only the last part must match in an attached cache, as files move with it.
        """
        status = source.stat()
        place = digest(str(source.resolve()), settings, CACHE_VERSION)
        content = digest(source.name, identity(source), settings, CACHE_VERSION) + suffix
        shelf = Path(kind, digest(source.name)[:2])
        own = self.folder / shelf / f"{place}-{digest(status.st_size, status.st_mtime_ns)[:8]}-{content}"
        if own.is_file():
            return own
        read_only = [self.folder] if self.folder.is_dir() and not os.access(self.folder, os.W_OK) else []
        found = (self._by_content(folder / shelf).get(content) for folder in (*read_only, *self.attached))
        return next(filter(None, found), own)

    def _by_content(self, shelf: Path) -> dict[str, Path]:
        if shelf not in self._listings:
            self._listings[shelf] = {path.name.rpartition("-")[2]: path for path in shelf.glob("[!.]*")}
        return self._listings[shelf]

    def check_space(self, needed_bytes: float, doing: str) -> None:
        """Log how much disk space a step needs in the cache, and raise an error if there is not enough."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK):
            raise UserError(
                f"{doing} needs to write to {self.folder}, which is read-only. In params.py, give that folder as "
                "ATTACHED_CACHE_PATH and another as CACHE_PATH."
            )
        free = shutil.disk_usage(self.folder).free
        log.info(f"{doing} needs about {needed_bytes / 1e9:.2f} GB in {self.folder} ({free / 1e9:.0f} GB free)")
        if needed_bytes > free:
            raise UserError(
                f"There is not enough room in {self.folder}. Point CACHE_PATH in params.py at a larger disk, or "
                "--set max_recording_s=60. A config without scenes can also --set read_in_place=true."
            )


@dataclass(frozen=True)
class RowFile:
    """A table of 16-bit numbers in a .npy file. Thousands of open memory maps would exhaust the file handles."""

    path: Path
    rows: int
    width: int
    offset: int
    dtype: np.dtype

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read the rows from `start` up to `stop`, as they are stored."""
        count = (self.rows if stop is None else min(stop, self.rows)) - start
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + 2 * start * self.width)
            return np.frombuffer(file.read(2 * count * self.width), self.dtype).reshape(count, self.width)

    def read_more(self, count: int) -> list[np.ndarray]:
        """Read the `count` arrays that were written after the table."""
        with self.path.open("rb") as file:
            file.seek(self.offset + 2 * self.rows * self.width)
            return [np.load(file) for _ in range(count)]


def open_rows(entry: Path) -> RowFile:
    """Read the header of a cached table, and return a `RowFile` through which to read its rows."""
    mapped = np.lib.format.open_memmap(entry, mode="r")
    return RowFile(entry, len(mapped), mapped.shape[1], mapped.offset, mapped.dtype)


def write_rows(entry: Path, rows: np.ndarray, *more: np.ndarray) -> None:
    """Write a table of 16-bit numbers to the cache, followed by any `more` arrays, and remove its outdated versions."""
    with replacing(entry) as draft, draft.open("wb") as file:
        for array in (np.ascontiguousarray(rows), *more):
            np.save(file, array)
    drop_outdated(entry)


def drop_outdated(entry: Path) -> None:
    """Remove the cache entries that were derived from other versions of the same source file as `entry`."""
    for other in entry.parent.glob(f"{entry.name.partition('-')[0]}-*{entry.suffix}"):
        if other != entry:
            other.unlink(missing_ok=True)


@dataclass(frozen=True)
class Sound:
    """A recording that was decoded once, to be read at `rate_hz`. `samples` stops at any cap on its length.

    `source` is the user's file, and `entry` what the cache keeps of it. `wav` is a WAV at that rate, if there is one.
    """

    source: Path
    rate_hz: int
    samples: int
    problem: str = ""
    entry: Path | None = None
    wav: Path | None = None

    def read(self, start: int, length: int) -> np.ndarray:
        """Read `length` mono samples from `start`, padded with zeros past the end."""
        if (available := min(length, self.samples - start)) <= 0:
            return np.zeros(length, np.float32)
        if self.wav or (self.source.suffix.lower() in SEEKABLE_SUFFIXES and not self.problem):
            with suppress(soundfile.SoundFileError):  # the decoder reads more kinds, or says why it cannot
                return padded(self._seek_and_read(start, available), length)
        decoder = Decoder(self.source, self.rate_hz, start=start)
        try:
            crops = [crop for _, crop in windows(decoder, [start], available, self.rate_hz)]
        except UnreadableAudio as error:
            raise UserError(f"{self.source} can no longer be read: {error}.") from None
        return padded(crops[0] if crops else np.zeros(0, np.float32), length)

    def _seek_and_read(self, start: int, length: int) -> np.ndarray:
        with soundfile.SoundFile(native_name(self.wav or self.source)) as file:
            ratio = file.samplerate / self.rate_hz
            file.seek(round(start * ratio))
            if file.subtype == "PCM_16":  # twice as fast as letting libsndfile convert
                crop = file.read(ceil(length * ratio), dtype="int16", always_2d=True) * np.float32(1 / 32768)
            else:
                crop = file.read(ceil(length * ratio), dtype="float32", always_2d=True)
                zero_invalid_samples(crop)
            mono = to_mono(crop.T, file.samplerate)
        return mono if ratio == 1 else soxr.resample(mono, ratio, 1)[:length]

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the whole recording as consecutive blocks of mono samples."""
        if self.wav is None:
            return first_samples(Decoder(self.source, self.rate_hz), self.samples)
        return (self.read(at, min(BLOCK_SAMPLES, self.samples - at)) for at in range(0, self.samples, BLOCK_SAMPLES))


def first_samples(blocks: Iterable[np.ndarray], count: float) -> Iterator[np.ndarray]:
    """Yield the blocks of a stream up to `count` samples, and read no further."""
    for block in blocks:
        if len(block) > count:
            yield block[: int(count)]
            return
        count -= len(block)
        yield block


@dataclass(frozen=True)
class AudioStore:
    """A way to prepare recordings for training. This one notes only their lengths, and reads them in place.

    Subclasses keep more. `max_s` caps how much of each recording is used.
    """

    cache: Cache
    rate_hz: int
    max_s: float = inf
    kind: ClassVar[str] = "lengths"
    suffix: ClassVar[str] = ".json"

    @property
    def bytes_per_s(self) -> float:
        return 0

    @property
    def settings(self) -> object:
        return self.rate_hz, self.max_s

    def survey(self, sources: Iterable[Path]) -> "Survey":
        """Find out which of `sources` are ready, and how much room the others need."""

        def look(source: Path) -> Sound | tuple[Path, float] | OSError:
            try:
                entry = self.cache.entry(self.kind, source, self.settings, self.suffix)
                return self._open(source, entry) or (entry, min(stated_seconds(source), self.max_s))
            except OSError as error:
                return error

        survey = Survey(self)
        unique = list(dict.fromkeys(sources))
        results = progress(
            in_order(look, unique, usable_cores()), what="Checking audio", unit="file", total=len(unique)
        )
        for source, result in zip(unique, results, strict=True):
            if isinstance(result, Sound):
                survey.sounds[source] = result
            elif isinstance(result, OSError):
                survey.failures[source] = f"it cannot be opened ({result.strerror})"
            elif result[1] > MAX_RECORDING_HOURS * 3600:
                survey.failures[source] = TOO_LONG
            else:
                survey.missing[source] = result[0]
                survey.missing_s += result[1]
        return survey

    def decode(self, source: Path, entry: Path) -> Sound:
        """Decode `source`, and write what this store keeps of it to `entry`. Raises UnreadableAudio."""
        decoder = Decoder(source, self.rate_hz)

        def blocks() -> Iterator[np.ndarray]:
            for block in first_samples(decoder, self.max_s * self.rate_hz):
                if decoder.seconds > MAX_RECORDING_HOURS * 3600:
                    raise UnreadableAudio(TOO_LONG)
                yield block

        self._write(entry, blocks(), decoder)
        drop_outdated(entry)
        sound = self._open(source, entry)
        assert sound
        return sound

    def _length(self, samples: int) -> int:
        return int(min(samples, self.max_s * self.rate_hz))

    def _open(self, source: Path, entry: Path) -> Sound | None:
        """Return the recording as a `Sound`, or None if it must be decoded first."""
        if entry.is_file():
            samples, problem = json.loads(entry.read_bytes())
            return Sound(source, self.rate_hz, samples, problem, entry)
        return self._open_wav(source, source)

    def _write(self, entry: Path, blocks: Iterator[np.ndarray], decoder: Decoder) -> None:
        write_text(entry, json.dumps([sum(map(len, blocks)), decoder.problem]))

    def _open_wav(self, source: Path, wav: Path) -> Sound | None:
        """Return `wav` as a `Sound` if it is an intact, uncompressed WAV at the store's rate, and otherwise None."""
        if not wav.is_file():
            return None
        with wav.open("rb") as file:
            layout = read_layout(file) if file.read(4) == b"RIFF" else None
            if layout is None or layout.uncounted or (wav == source and is_triggered(wav, layout)):
                return None
            if layout.pcm and layout.pcm.rate_hz != self.rate_hz:  # a time-expanded file's header states another
                return None
        try:
            with soundfile.SoundFile(wav) as sound:
                if sound.samplerate == self.rate_hz and sound.frames and sound.subtype.startswith(("PCM", "FLOAT")):
                    problem = sound.comment if wav != source else ""
                    return Sound(source, self.rate_hz, self._length(sound.frames), problem, wav=wav)
        except (soundfile.SoundFileError, UnicodeError):
            pass  # the decoder will read it, or say why not
        return None


class WavStore(AudioStore):
    """A store of peak-normalised 16-bit mono WAV copies, which are the quickest to crop. A WAV may need none."""

    kind = "audio"
    suffix = ".wav"

    @property
    def bytes_per_s(self) -> float:
        return 2 * self.rate_hz

    def _open(self, source: Path, entry: Path) -> Sound | None:
        return self._open_wav(source, source) or self._open_wav(source, entry)

    def _write(self, entry: Path, blocks: Iterator[np.ndarray], decoder: Decoder) -> None:
        peak = 1e-9
        with replacing(entry) as draft, tempfile.TemporaryFile(dir=entry.parent) as floats:
            for block in blocks:
                peak = max(peak, float(np.abs(block).max(initial=0)))
                floats.write(block.tobytes())
            floats.seek(0)
            # The front ends ignore gain, so we may normalise, and 16 bits then neither clip nor lose faint sound.
            try:
                with soundfile.SoundFile(native_name(draft), "w", self.rate_hz, 1, "PCM_16", format="WAV") as wav:
                    if decoder.problem:
                        wav.comment = decoder.problem
                    for raw in iter(partial(floats.read, 4 * BLOCK_SAMPLES), b""):
                        wav.write(np.rint(np.frombuffer(raw, np.float32) * (32767 / peak)).astype(np.int16))
            except soundfile.LibsndfileError:
                raise OSError(errno.EIO, "The audio cache cannot be written. Is the disk full?", str(entry)) from None


@dataclass
class Survey:
    """Some recordings in a store: the `sounds` that are ready, the entries still `missing`, and why others failed."""

    store: AudioStore
    sounds: dict[Path, Sound] = field(default_factory=dict)
    missing: dict[Path, Path] = field(default_factory=dict)
    missing_s: float = 0.0
    failures: dict[Path, str] = field(default_factory=dict)

    def complete(self) -> None:
        """Decode the missing recordings on every core, and move each to `sounds` or `failures`."""

        def decode(source: Path) -> Sound | str:
            try:
                return self.store.decode(source, self.missing[source])
            except UnreadableAudio as error:
                return str(error)

        with one_thread_for_each_call():
            results = in_order(decode, self.missing, usable_cores())
            shown = progress(results, what="Decoding", unit="file", total=len(self.missing))
            for source, result in zip(self.missing, shown, strict=True):
                if isinstance(result, Sound):
                    self.sounds[source] = result
                else:
                    self.failures[source] = result
        self.missing = {}
        self.missing_s = 0.0


def complete(surveys: Sequence[Survey], more_bytes_per_s: float = 0.0) -> None:
    """Say how much room all the missing recordings need, with `more_bytes_per_s` for later steps, and decode them."""
    if files := sum(len(survey.missing) for survey in surveys):
        needed = sum(survey.missing_s * (survey.store.bytes_per_s + more_bytes_per_s) for survey in surveys)
        hours = sum(survey.missing_s for survey in surveys) / 3600
        surveys[0].store.cache.check_space(needed, f"Decoding {plural(files, 'file')} ({hours:,.1f} hours)")
    for survey in surveys:
        survey.complete()
