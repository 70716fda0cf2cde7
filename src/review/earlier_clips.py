"""Clips that an earlier report or review holds, which stand in for a recording that is out of reach."""

from pathlib import Path

import numpy as np

from ..media.audio import Decoder, UnreadableAudio
from ..models.speech import holds_speech
from .excerpts import RATE_HZ


def read_earlier_clip(path: Path, *, refuse_speech: bool) -> np.ndarray | None:
    """None if it is gone or damaged. `refuse_speech` is for clips that were not checked when they were cut."""
    if path.is_symlink() or not path.is_file():
        return None
    try:
        blocks = list(Decoder(path, RATE_HZ))
    except UnreadableAudio:
        return None
    if not blocks:
        return None
    samples = np.concatenate(blocks)
    return None if refuse_speech and holds_speech(samples, RATE_HZ) else samples
