"""The training cache: recordings made seekable at the model's rate, and float16 tables of their features."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from ..common.logging import log, progress
from ..common.storage import digest, replacing
from ..errors import UserError, plural
from .audio import Decoder, padded, to_mono, zero_invalid_samples
from .audio_file import UnreadableAudio, is_triggered, read_layout, stated_seconds
from .clips import native_name

CACHE_VERSION = 2  # part of every entry's name, so raising it rebuilds the whole cache

BYTES_PER_SAMPLE = 2
BLOCK_SAMPLES = 1 << 20
MAX_RECORDING_HOURS = 6


@dataclass(frozen=True)
class RowFile:
    """A float16 table in a .npy file. It is not kept mapped, as thousands of maps would exhaust the file handles."""

    path: Path
    rows: int
    width: int
    offset: int

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read the rows from `start` up to `stop` as float32."""
        count = (self.rows if stop is None else min(stop, self.rows)) - start
        values = np.fromfile(self.path, np.float16, count * self.width, offset=self.offset + 2 * start * self.width)
        return values.reshape(count, self.width).astype(np.float32)


def open_rows(entry: Path) -> RowFile:
    """Read the header of a cached table, and return a `RowFile` through which to read its rows."""
    mapped = np.lib.format.open_memmap(entry, mode="r")
    return RowFile(entry, len(mapped), mapped.shape[1], mapped.offset)


def write_rows(entry: Path, rows: np.ndarray) -> None:
    """Write a table to the cache as float16, and remove the entry's outdated versions."""
    with replacing(entry) as draft:
        np.save(draft, np.ascontiguousarray(rows, np.float16))
    drop_outdated(entry)


def cache_entry(folder: Path, source: Path, settings: object, suffix: str) -> Path:
    """Return the cache path for data derived from `source` with `settings`. The name changes when the file does."""
    status = source.stat()
    key = digest(str(source.resolve()), settings, CACHE_VERSION)
    return folder / key[:2] / f"{key}-{digest(status.st_size, status.st_mtime_ns)}{suffix}"


def drop_outdated(entry: Path) -> None:
    """Remove the cache entries that were derived from other versions of the same source file as `entry`."""
    for other in entry.parent.glob(f"{entry.name.partition('-')[0]}-*{entry.suffix}"):
        if other != entry:
            other.unlink(missing_ok=True)


def check_space(cache: Path, needed_bytes: float, doing: str) -> None:
    """Log how much disk space a step needs in the cache, and raise an error if there is not enough."""
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    log.info(f"{doing} needs about {needed_bytes / 1e9:.2f} GB in {cache} ({free / 1e9:.0f} GB free)")
    if needed_bytes > free:
        raise UserError(f"There is not enough room in {cache}. Point CACHE_PATH in params.py at a larger disk.")


@dataclass(frozen=True)
class Sound:
    """A WAV at the model's rate: the user's own file, or its decoded copy. `source` is always the user's file."""

    source: Path
    wav: Path
    samples: int
    problem: str = ""

    def read(self, start: int, length: int) -> np.ndarray:
        """Read `length` mono samples from `start`, padded with zeros past the end of the file."""
        with soundfile.SoundFile(self.wav) as file:
            file.seek(min(start, self.samples))
            if file.subtype == "PCM_16":  # twice as fast as letting libsndfile convert
                crop = file.read(length, dtype="int16", always_2d=True) * np.float32(1 / 32768)
            else:
                crop = file.read(length, dtype="float32", always_2d=True)
                zero_invalid_samples(crop)
            return padded(to_mono(crop.T, file.samplerate), length)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the whole recording as consecutive blocks of mono samples."""
        for start in range(0, self.samples, BLOCK_SAMPLES):
            yield self.read(start, min(BLOCK_SAMPLES, self.samples - start))


def prepare_sounds(sources: Sequence[Path], rate_hz: int, cache: Path) -> tuple[dict[Path, Sound], dict[Path, str]]:
    """Return each source as a `Sound` at `rate_hz`, decoding it into the cache if needed, and why any others failed."""
    sounds: dict[Path, Sound] = {}
    failures: dict[Path, str] = {}
    entries: dict[Path, Path] = {}
    for source in progress(dict.fromkeys(sources), what="Checking audio", unit="file"):
        try:
            entry = cache_entry(cache / "audio", source, rate_hz, ".wav")
            if sound := _open_wav(source, source, rate_hz) or _open_wav(source, entry, rate_hz):
                sounds[source] = sound
            else:
                entries[source] = entry
        except OSError as error:
            failures[source] = f"it cannot be opened ({error.strerror})"
    if not entries:
        return sounds, failures

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        lengths_s = progress(pool.map(stated_seconds, entries), what="Reading lengths", unit="file", total=len(entries))
        total_s = sum(length_s for length_s in lengths_s if length_s <= MAX_RECORDING_HOURS * 3600)
        check_space(cache, total_s * rate_hz * BYTES_PER_SAMPLE, f"Decoding {plural(len(entries), 'file')}")
        jobs = {source: pool.submit(_decode, source, entry, rate_hz) for source, entry in entries.items()}
        for source, job in progress(jobs.items(), what="Decoding", unit="file"):
            try:
                sounds[source] = job.result()
            except UnreadableAudio as error:
                failures[source] = str(error)
    finally:
        pool.shutdown(cancel_futures=True)
    return sounds, failures


def _open_wav(source: Path, wav: Path, rate_hz: int) -> Sound | None:
    """Return `wav` as a `Sound` if it is an intact, uncompressed WAV at `rate_hz`, and otherwise None."""
    if not wav.is_file():
        return None
    with wav.open("rb") as file:
        layout = read_layout(file) if file.read(4) == b"RIFF" else None
        if layout is None or layout.uncounted or (wav == source and is_triggered(wav, layout)):
            return None
    try:
        with soundfile.SoundFile(wav) as sound:
            if sound.samplerate == rate_hz and sound.frames and sound.subtype.startswith(("PCM", "FLOAT")):
                return Sound(source, wav, sound.frames, sound.comment if wav != source else "")
    except (soundfile.SoundFileError, UnicodeError):
        pass  # the decoder will read it, or say why not
    return None


def _decode(source: Path, entry: Path, rate_hz: int) -> Sound:
    """Decode `source` into the cache file `entry`, as a peak-normalised 16-bit mono WAV at `rate_hz`."""
    too_long = f"it is longer than {MAX_RECORDING_HOURS} hours, the limit for training audio; split it"
    if stated_seconds(source) > MAX_RECORDING_HOURS * 3600:
        raise UnreadableAudio(too_long)
    decoder = Decoder(source, rate_hz)
    peak = 1e-9
    with replacing(entry) as draft, tempfile.TemporaryFile(dir=entry.parent) as floats:
        for block in decoder:
            peak = max(peak, float(np.abs(block).max(initial=0)))
            floats.write(block.tobytes())
            if decoder.seconds > MAX_RECORDING_HOURS * 3600:
                raise UnreadableAudio(too_long)
        floats.seek(0)
        # The front ends ignore gain, so normalising is harmless, and 16 bits then neither clip nor lose faint sound.
        try:
            with soundfile.SoundFile(native_name(draft), "w", rate_hz, 1, "PCM_16", format="WAV") as wav:
                if decoder.problem:
                    wav.comment = decoder.problem
                for raw in iter(partial(floats.read, 4 * BLOCK_SAMPLES), b""):
                    wav.write(np.rint(np.frombuffer(raw, np.float32) * (32767 / peak)).astype(np.int16))
        except soundfile.LibsndfileError:
            raise OSError(errno.EIO, "The audio cache cannot be written. Is the disk full?", str(entry)) from None
    drop_outdated(entry)
    return Sound(source, entry, decoder.samples, decoder.problem)
