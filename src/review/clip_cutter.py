"""Clips and spectrograms from a scan's recordings. Clips that contain human speech are withheld from exports."""

from collections.abc import Iterable
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..common.logging import log
from ..errors import plural, some
from ..media.audio import Decoder
from ..media.audio_file import UnreadableAudio
from ..media.clips import cut_clips, peak_normalise
from ..media.numpy_spectrogram import sonogram
from ..scan.file_identity import holds_recording
from ..scan.records import ScannedFile
from ..scan.settings import ScanSettings

if TYPE_CHECKING:
    from ..models.speech import SpeechDetector

RATE_HZ = 32_000
MARGIN_S = 0.5  # checked for speech beyond each edge, where the rest of a word may lie

WIDTH = 640
DECIBELS = (0, 9, 18, 28, 42)  # above the noise
COLOURS = np.array([(250, 249, 244), (214, 224, 216), (104, 156, 150), (28, 82, 104), (10, 20, 40)])


def cut_scanned(
    file: ScannedFile, starts_s: Iterable[float], seconds: float, channel: int | None
) -> dict[float, np.ndarray]:
    """Cut clips from a scanned file with `cut_clips`. Raise UnreadableAudio if the file has moved or changed."""
    if not holds_recording(file, file.path):
        raise UnreadableAudio("it has changed or moved since the scan")
    return cut_clips(file.path, starts_s, seconds, RATE_HZ, channel)


class ClipCutter:
    """A cutter of window-length clips for the `clips`, `report` and `review` commands.

    Attributes:
        withheld: The file name and start of each clip that was held back for speech.
        lost: The names of the files that could not be read.
    """

    def __init__(self, settings: ScanSettings, *, keep_speech: bool) -> None:
        self.seconds = settings.model.window_s
        self.channel = settings.channel
        self.withheld: set[tuple[str, float]] = set()
        self.lost: set[str] = set()
        self._keep_speech = keep_speech
        self._reused = 0

    def cut(self, file: ScannedFile, starts_s: Iterable[float]) -> dict[float, np.ndarray]:
        """Return a file's clips by start time, omitting those with speech. An unreadable file is added to `lost`."""
        padded_starts = {start_s: max(start_s - MARGIN_S, 0) for start_s in sorted(starts_s)}
        try:
            padded = cut_scanned(file, padded_starts.values(), self.seconds + 2 * MARGIN_S, self.channel)
        except UnreadableAudio:
            self.lost.add(file.name)
            return {}
        clips = {}
        for start_s, padded_s in padded_starts.items():
            if padded_s not in padded:
                continue
            first = round((start_s - padded_s) * RATE_HZ)
            stop = first + round(self.seconds * RATE_HZ)
            if self.refuses(padded[padded_s][: stop + round(MARGIN_S * RATE_HZ)]):
                self.withheld.add((file.name, start_s))
            else:
                clips[start_s] = peak_normalise(padded[padded_s][first:stop])
        return clips

    def reuse(self, path: Path, *, speech_checked: bool) -> np.ndarray | None:
        """Load an earlier clip of a file that is now unreadable. Return None if the clip is unusable or has speech."""
        try:
            blocks = list(Decoder(path, RATE_HZ)) if path.is_file() and not path.is_symlink() else []
        except UnreadableAudio:
            return None
        if not blocks or (not speech_checked and self.refuses(np.concatenate(blocks))):
            return None
        self._reused += 1
        return np.concatenate(blocks)

    def refuses(self, samples: np.ndarray) -> bool:
        """Return whether a clip must be withheld because it contains speech."""
        return not self._keep_speech and self._detector.holds_speech(samples, RATE_HZ)

    def warn_of_lost(self) -> None:
        if self.lost:
            log.warning(
                f"no clips are cut from files moved or changed since the scan: {some(sorted(self.lost), 4)}. "
                f"Kept {plural(self._reused, 'earlier clip')}. Plug the drive in, or scan the files where they are now."
            )

    def log_withheld(self) -> None:
        if self.withheld:
            log.info(f"Withheld {plural(len(self.withheld), 'clip')} with speech. To include them, add --keep-speech.")

    @cached_property
    def _detector(self) -> "SpeechDetector":
        from ..models.speech import open_detector  # scipy.signal is slow to import

        return open_detector()


def spectrogram_jpeg(samples: np.ndarray) -> bytes:
    decibels, _ = sonogram(samples, RATE_HZ, hop=max(len(samples) // WIDTH, 1))
    pixels = np.stack([np.interp(decibels[::-1], DECIBELS, channel) for channel in COLOURS.T], axis=-1)
    buffer = BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
