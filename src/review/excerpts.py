"""Cut short stretches out of scanned recordings."""

from collections.abc import Iterable

import numpy as np

from ..media.audio import Decoder, UnreadableAudio, windows
from ..scan.identity import is_at
from ..scan.records import ScannedFile

RATE_HZ = 32_000
SEEKABLE = ("wav", "aiff", "flac")


def excerpts(
    file: ScannedFile, starts_s: Iterable[float], seconds: float, channel: int | None
) -> dict[float, np.ndarray]:
    """By their start, each at full volume. Raises UnreadableAudio if the file is no longer the one scanned."""
    if not is_at(file, file.path):
        raise UnreadableAudio("it has changed or moved since the scan")
    left = {round(start_s * RATE_HZ): start_s for start_s in sorted(starts_s)}
    cut = {}
    while left:
        decoder = Decoder(file.path, RATE_HZ, channel=channel, start=min(left))
        for start, samples in windows(decoder, list(left), round(seconds * RATE_HZ), RATE_HZ):
            cut[left.pop(start)] = _loud(samples)
            if decoder.format in SEEKABLE:  # quicker than decoding up to the next
                break
        else:
            break
    return cut


def _loud(samples: np.ndarray) -> np.ndarray:
    return samples * (0.9 / max(np.abs(samples).max(), 1e-9))
