"""Clips that an earlier report or review holds, which stand in for a recording that is out of reach."""

from pathlib import Path

import numpy as np

from ..media.audio import Decoder, UnreadableAudio
from .excerpts import RATE_HZ
from .speech_guard import SpeechGuard


def read_earlier_clip(path: Path, guard: SpeechGuard, *, was_guarded: bool) -> np.ndarray | None:
    """Return None if the clip is gone or damaged, or was cut without a guard and holds speech."""
    if path.is_symlink() or not path.is_file():
        return None
    try:
        blocks = list(Decoder(path, RATE_HZ))
    except UnreadableAudio:
        return None
    if not blocks:
        return None
    samples = np.concatenate(blocks)
    return None if not was_guarded and guard.refuses(samples) else samples
