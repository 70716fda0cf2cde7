"""Before a long scan: how long it will take, and which model would be faster."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.machine import usable_cores
from ..media.audio import stated_seconds
from ..models.predictor import Predictor
from ..models.published import BIRDNET_2, BIRDNET_3, PERCH_2, PUBLISHED

MIN_AUDIO_S = 3600  # less is not worth a trial
LONG_SCAN_S = 120
SAMPLED_FILES = 20
TRIAL_WINDOWS = 8
SLOW_MODELS = (PUBLISHED[BIRDNET_3].title, PUBLISHED[PERCH_2].title)
SLOWNESS = 10  # their multiplications for a second of audio, against those of BirdNET v2.4


def say_duration(sizes: Sequence[tuple[Path, int]], predictor: Predictor, step_s: float, threads: int) -> None:
    """`sizes` has each file to scan and its bytes. It says nothing of a short scan."""
    audio_s = _audio_seconds(sizes)
    if audio_s < MIN_AUDIO_S:
        return
    threads = min(threads, usable_cores())
    scan_s = audio_s / step_s * _seconds_per_window(predictor) / threads
    if scan_s < LONG_SCAN_S:
        return
    log.info(
        f"About {_duration(audio_s)} of audio: at this computer's pace the model needs about {_duration(scan_s)}. "
        "The scan can be stopped at any time, and the same command resumes it."
    )
    if predictor.name in SLOW_MODELS:
        log.info(
            f"--model {BIRDNET_2} would need about {_duration(scan_s / SLOWNESS)}, in a new --out. "
            "It is less accurate, and for non-commercial use only."
        )


def _audio_seconds(sizes: Sequence[tuple[Path, int]]) -> float:
    """From the headers of a few files, spread over all."""
    sample = [(stated_seconds(path), size) for path, size in sizes[:: len(sizes) // SAMPLED_FILES + 1]]
    sampled_bytes = sum(size for seconds, size in sample if seconds)
    all_bytes = sum(size for _, size in sizes)
    return sum(seconds for seconds, _ in sample) * all_bytes / sampled_bytes if sampled_bytes else 0.0


def _seconds_per_window(predictor: Predictor) -> float:
    samples = round(predictor.window_s * predictor.rate_hz)
    noise = np.random.default_rng(0).random((TRIAL_WINDOWS, samples), np.float32) - 0.5
    predictor.predict(noise[:1])  # the first call pays for starting
    began = time.perf_counter()
    predictor.predict(noise)
    return (time.perf_counter() - began) / TRIAL_WINDOWS


def _duration(seconds: float) -> str:
    for unit, unit_s, most in (("seconds", 1, 100), ("minutes", 60, 100), ("hours", 3600, 72)):
        if seconds < most * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds / 86_400:,.0f} days"
