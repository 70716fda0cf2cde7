"""Keep people's speech out of the clips that leave a scan."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..common.logging import log
from ..errors import plural
from ..scan.records import ScannedFile
from .excerpts import RATE_HZ, excerpts

if TYPE_CHECKING:
    from ..models.speech import SpeechDetector

MARGIN_S = 0.5  # heard beyond each edge, where the rest of a word may lie
PEAK = 0.9


class SpeechGuard:
    """Cuts clips, and remembers in `withheld` the file and start of each that it held back."""

    def __init__(self, *, keep_speech: bool = False, channel: int | None = None) -> None:
        self.keep_speech = keep_speech
        self.channel = channel
        self.withheld: set[tuple[str, float]] = set()

    def excerpts(self, file: ScannedFile, starts_s: Iterable[float], seconds: float) -> dict[float, np.ndarray]:
        """What `excerpts.excerpts` gives, without the clips that hold speech."""
        early = {start_s: max(start_s - MARGIN_S, 0) for start_s in sorted(starts_s)}
        wide = excerpts(file, early.values(), seconds + 2 * MARGIN_S, self.channel)
        clips = {}
        for start_s, early_s in early.items():
            if early_s not in wide:
                continue
            first = round((start_s - early_s) * RATE_HZ)
            stop = first + round(seconds * RATE_HZ)
            if self.refuses(wide[early_s][: stop + round(MARGIN_S * RATE_HZ)]):
                self.withheld.add((file.name, start_s))
            else:
                clip = wide[early_s][first:stop]
                clips[start_s] = clip * (PEAK / max(np.abs(clip).max(), 1e-9))
        return clips

    def refuses(self, samples: np.ndarray) -> bool:
        return not self.keep_speech and self._detector.holds_speech(samples, RATE_HZ)

    @cached_property
    def _detector(self) -> "SpeechDetector":
        from ..models.speech import open_detector  # scipy.signal is slow to import

        return open_detector()

    def report(self) -> None:
        if self.withheld:
            log.info(
                f"Withheld {plural(len(self.withheld), 'clip')} with speech. To have those too, add --keep-speech."
            )
