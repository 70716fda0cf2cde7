"""Cut short stretches out of scanned recordings."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import soundfile
import soxr

from ..media.audio import Decoder, UnreadableAudio, padded, to_mono, windows
from ..media.clips import native_name
from ..scan.identity import is_at
from ..scan.records import ScannedFile

RATE_HZ = 32_000
EXACT_SEEKS = ("WAV", "WAVEX", "RF64", "W64", "AIFF", "FLAC")


def excerpts(
    file: ScannedFile, starts_s: Iterable[float], seconds: float, channel: int | None
) -> dict[float, np.ndarray]:
    """By their start, each at full volume. Raises UnreadableAudio if the file is no longer the one scanned."""
    if not is_at(file, file.path):
        raise UnreadableAudio("it has changed or moved since the scan")
    starts_s = sorted(set(starts_s))
    length = round(seconds * RATE_HZ)
    cut = []
    if file.status == "ok" and not channel:  # only a whole file's header can be trusted for seeking
        with suppress(soundfile.SoundFileError):
            cut = list(_by_seeking(file, starts_s, seconds))
    if not cut:
        starts = [round(start_s * RATE_HZ) for start_s in starts_s]
        cut = [samples for _, samples in windows(Decoder(file.path, RATE_HZ, channel=channel), starts, length, RATE_HZ)]
    return {start_s: _loud(padded(samples[:length], length)) for start_s, samples in zip(starts_s, cut, strict=False)}


def _by_seeking(file: ScannedFile, starts_s: Iterable[float], seconds: float) -> Iterator[np.ndarray]:
    with soundfile.SoundFile(native_name(file.path)) as sound:
        for start_s in (
            starts_s if sound.format in EXACT_SEEKS and abs(len(sound) / sound.samplerate - file.seconds) < 1 else ()
        ):
            sound.seek(round(start_s * sound.samplerate))
            channels = sound.read(round(seconds * sound.samplerate), "float32", always_2d=True).T
            samples = to_mono(np.nan_to_num(channels, posinf=0, neginf=0))
            yield soxr.resample(samples - samples.mean(), sound.samplerate, RATE_HZ)


def _loud(samples: np.ndarray) -> np.ndarray:
    return samples * (0.9 / max(np.abs(samples).max(), 1e-9))
