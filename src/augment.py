"""The published augmentation: where to crop, and the noise to add."""

import random
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from audiomentations import AddBackgroundNoise, AddGaussianNoise

from .schema import Augment

WHITE_NOISE_STARTS = 2**22


def draw_crop_start_s(
    rng: np.random.Generator, duration_s: float, window_s: float, curve: np.ndarray | None = None
) -> float:
    """Uniform; or, with a confidence curve, a second drawn in proportion to it plus a uniform fraction."""
    latest_s = max(duration_s - window_s, 0)
    if curve is None or not curve.sum() > 0:
        return rng.uniform(0, latest_s)
    weights = curve.astype(np.float64)
    return min(rng.choice(len(curve), p=weights / weights.sum()) + rng.random(), latest_s)


class RelativeGaussianNoise(AddGaussianNoise):
    """The amplitude is a share of the signal's deviation. AddGaussianSNR draws in decibels, which is far weaker."""

    def apply(self, samples: np.ndarray, sample_rate: int) -> np.ndarray:
        white, start = _white_noise(len(samples)), random.randrange(WHITE_NOISE_STARTS)
        return samples + np.float32(self.parameters["amplitude"] * samples.std()) * white[start : start + len(samples)]


@lru_cache(maxsize=1)
def _white_noise(length: int) -> np.ndarray:
    """Made once and cropped anywhere, since drawing it anew takes longer than all the rest of loading."""
    return np.random.default_rng(0).standard_normal(WHITE_NOISE_STARTS + length, np.float32)


class Noise:
    """Gaussian noise, then background noise, each with its own probability."""

    def __init__(self, settings: Augment, noise_clips: Sequence[Path], rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self.gaussian = RelativeGaussianNoise(*settings.gaussian_ratio, p=settings.gaussian_p)
        self.background = None
        if settings.background_p:
            self.background = AddBackgroundNoise(noise_clips, *settings.background_snr_db, p=settings.background_p)

    def __call__(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # audiomentations draws from the global random states.
        seed = int(rng.integers(2**32))
        random.seed(seed)
        np.random.seed(seed)
        samples = self.gaussian(samples, self.rate_hz)
        if self.background is None:
            return samples
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*too silent")  # a pause in a noise clip is no fault
            return self.background(samples, self.rate_hz)
