"""Cut clips out of recordings, and write them."""

import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile

from .audio import Decoder, windows

SEEKABLE = ("wav", "aiff", "flac")
PEAK = 0.9


def cut_clips(
    path: Path, starts_s: Iterable[float], seconds: float, rate_hz: int, channel: int | None = None
) -> dict[float, np.ndarray]:
    """Cut a peak-normalised clip at each start time, skipping starts past the file's end. May raise UnreadableAudio."""
    remaining = {round(start_s * rate_hz): start_s for start_s in sorted(starts_s)}
    clips = {}
    while remaining:
        decoder = Decoder(path, rate_hz, channel=channel, start=min(remaining))
        for start, samples in windows(decoder, list(remaining), round(seconds * rate_hz), rate_hz):
            clips[remaining.pop(start)] = peak_normalise(samples)
            if decoder.format in SEEKABLE:  # seeking is quicker than decoding up to the next clip
                break
        else:
            break
    return clips


def peak_normalise(samples: np.ndarray) -> np.ndarray:
    """Scale the samples so that their peak is `PEAK`."""
    return samples * (PEAK / max(np.abs(samples).max(), 1e-9))


def native_name(path: Path) -> str | bytes:
    """Encode a path for soundfile, which cannot encode every name itself and swallows Ctrl-C if given a file object."""
    return str(path) if sys.platform == "win32" else os.fsencode(path)


def write_clip(path: Path, samples: np.ndarray, rate_hz: int) -> None:
    """Write a clip in the audio format given by the suffix of `path`."""
    try:
        soundfile.write(native_name(path), samples, rate_hz, format=path.suffix[1:])
    except soundfile.LibsndfileError as error:
        reason = f"A clip cannot be written ({error.error_string.rstrip('.')}). Is the disk full?"
        raise OSError(errno.EIO, reason, str(path)) from None
