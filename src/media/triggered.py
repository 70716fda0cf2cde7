"""AudioMoth's triggered files, in which one block of samples stands for each stretch that was too quiet to keep.

The block's first 32 samples are 1 or -1: the bits, lowest first, of how many blocks it stands for. The rest are 0.
Gaps are an array (gaps, 2): the second of the file at which each lies, and the seconds left out up to its end.
"""

import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .audio_file import ReadFailure, UnreadableAudio, open_file
from .chunks import Layout, read_layout

GAP_SAMPLES = 256
GAP_BITS = 32
READ_SAMPLES = 1 << 20
TRIGGERED_NAME = re.compile(r"[0-9A-F]{6}T(?![0-9A-Z])", re.IGNORECASE)
TRIGGERED_COMMENT = re.compile(rb"threshold was|trigger", re.IGNORECASE)


def is_triggered(path: Path, layout: Layout) -> bool:
    """By the name or, as files get renamed, by the recorder's comment."""
    if not layout.pcm or (layout.pcm.channels, layout.pcm.sample_bytes, layout.pcm.encoding) != (1, 2, "<i"):
        return False
    named = path.stem.endswith("T") or TRIGGERED_NAME.search(path.stem)
    return bool(named or TRIGGERED_COMMENT.search(layout.metadata.get(b"LIST", b"")))


def read_gaps(path: Path) -> np.ndarray:
    """No gaps for any other file. Raises ReadFailure."""
    try:
        with open_file(path) as file:
            layout = read_layout(file)
            if layout and layout.pcm and is_triggered(path, layout):
                return _gaps_in_samples(file, layout) / layout.pcm.rate_hz
    except ReadFailure:
        raise
    except UnreadableAudio:
        pass  # the decoder says why
    return gaps_from_bytes(b"")


def gaps_from_bytes(stored: bytes | None) -> np.ndarray:
    return np.frombuffer(stored or b"", np.float64).reshape(-1, 2)


def elapsed_s(gaps: np.ndarray, file_s: Any) -> Any:
    """The seconds since the recording began, at one second of the file or an array of them."""
    if not len(gaps):
        return file_s
    return file_s + np.append(0, gaps[:, 1])[np.searchsorted(gaps[:, 0], file_s, side="right")]


def file_s(gaps: np.ndarray, since_start_s: Any) -> Any:
    """The inverse of `elapsed_s`. A time that was left out gives the place of its gap."""
    if not len(gaps):
        return since_start_s
    passed = np.searchsorted(gaps.sum(axis=1), since_start_s, side="right")
    return np.minimum(since_start_s - np.append(0, gaps[:, 1])[passed], np.append(gaps[:, 0], np.inf)[passed])


def bridged(samples: np.ndarray) -> np.ndarray:
    """16-bit samples whose gap blocks fade from the sound before into the sound after, so that they do not click."""
    result = samples.copy()
    fade = np.linspace(0, 1, GAP_SAMPLES)
    for at in _gap_blocks(samples):
        sides = [samples[max(at - GAP_SAMPLES, 0) : at], samples[at + GAP_SAMPLES : at + 2 * GAP_SAMPLES]]
        if mirrored := [np.resize(side[::-1], GAP_SAMPLES) for side in sides if len(side)]:
            result[at : at + GAP_SAMPLES] = np.rint((1 - fade) * mirrored[0] + fade * mirrored[-1])
    return result


def _gaps_in_samples(file: BinaryIO, layout: Layout) -> np.ndarray:
    places = []
    left_out = []
    total = layout.size // 2
    for first in range(0, total, READ_SAMPLES):
        file.seek(layout.start + 2 * first)
        raw = file.read(2 * min(READ_SAMPLES + GAP_SAMPLES - 1, total - first))
        samples = np.frombuffer(raw, "<i2", len(raw) // 2)
        for at in _gap_blocks(samples):
            blocks = int((samples[at : at + GAP_BITS] > 0) @ 2 ** np.arange(GAP_BITS, dtype=np.int64))
            places.append(first + at)
            left_out.append((blocks - 1) * GAP_SAMPLES)
    return np.column_stack([places, np.cumsum(left_out)]).astype(np.float64)


def _gap_blocks(samples: np.ndarray) -> np.ndarray:
    if len(samples) < GAP_SAMPLES:
        return np.zeros(0, int)
    blocks = np.lib.stride_tricks.sliding_window_view(samples, GAP_SAMPLES)
    starts = np.flatnonzero((np.abs(blocks[:, GAP_BITS - 1]) == 1) & (blocks[:, GAP_BITS] == 0))
    starts = starts[(np.abs(blocks[starts, :GAP_BITS]) == 1).all(axis=1)]
    return starts[~blocks[starts, GAP_BITS:].any(axis=1) & (blocks[starts, :GAP_BITS] > 0).any(axis=1)]
