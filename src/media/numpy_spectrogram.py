"""Spectrograms in numpy: the front ends for exports, which have no torch, and the sonogram that people look at."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..schema import FrontEnd

FLOOR_DB = 80
MIN_POWER = 1e-10
STEEPEST_FALL = 1.386  # from one band to the next, in natural logarithms of power: 6 dB

N_FFT = 512
HOP = 384
TOP_HZ = 12_000
RANGE_DB = 45


class NumpySpectrogram:
    """A front end from waveforms (clips, samples) to spectrograms (clips, 1, mels, frames)."""

    def __init__(self, settings: FrontEnd, filters: np.ndarray) -> None:
        self.settings = settings
        used = np.flatnonzero(filters.any(axis=1))  # `filters` is (bins, mels)
        self._bins = slice(used[0], used[-1] + 1)
        # numpy's transform stays in float32 only when it is asked to normalise, which this undoes.
        self._filters = np.ascontiguousarray(filters[self._bins].T * settings.n_fft, np.float32)
        self._window = np.hanning(settings.n_fft + 1)[:-1].astype(np.float32)

    def __call__(self, waveforms: np.ndarray) -> np.ndarray:
        scaled = _grey_levels if self.settings.scaling == "grey" else _above_median
        # One clip at a time stays in the processor's cache.
        return np.stack([scaled(self._mel_power(waveform)) for waveform in waveforms])[:, None]

    def _mel_power(self, waveform: np.ndarray) -> np.ndarray:
        n_fft = self.settings.n_fft
        frames = sliding_window_view(np.pad(waveform, n_fft // 2, "reflect"), n_fft)[:: self.settings.hop]
        spectra = np.fft.rfft(frames * self._window, norm="ortho")[:, self._bins]
        return self._filters @ (np.square(spectra.real) + np.square(spectra.imag)).T


def _grey_levels(power: np.ndarray) -> np.ndarray:
    """Scale one clip's mel power as `spectrogram.grey_levels` does."""
    decibels = 10 * np.log10(np.maximum(power, MIN_POWER))
    decibels = np.maximum(decibels, decibels.max() - FLOOR_DB)
    return np.floor(255 * ((decibels - decibels.min()) / max(np.ptp(decibels), 1e-6))) / 255


def without_cliffs(power: np.ndarray) -> np.ndarray:
    """Even out a codec's cut-off in one clip's mel power (mels, frames), as `spectrogram.without_cliffs` does."""
    medians = _lower_median(power)
    fall = STEEPEST_FALL * np.arange(len(power), dtype=np.float32)[:, None]
    sloped = np.exp(np.maximum.accumulate(np.log(medians + 1e-30) + fall) - fall)
    return power + np.maximum(sloped - medians, 0)


def _above_median(power: np.ndarray) -> np.ndarray:
    """Scale one clip's mel power as `spectrogram.without_cliffs` and then `spectrogram.above_median` do."""
    power = without_cliffs(power)
    level = power.mean()
    log_power = np.log(power + level * 1e-6 + 1e-30)
    sounding = power.mean(axis=0) > level * 1e-8
    if not sounding.any():
        return np.zeros_like(power)
    return np.maximum((log_power - _lower_median(log_power[:, sounding])) * sounding, -2) / 2


def _lower_median(values: np.ndarray) -> np.ndarray:
    """Return each row's median, taking the lower of two middle values as torch does."""
    middle = (values.shape[1] - 1) // 2
    return np.partition(values, middle, axis=1)[:, middle, None]


def sonogram(samples: np.ndarray, rate_hz: int, *, hop: int = HOP) -> tuple[np.ndarray, float]:
    """Return dB above the noise (bins, frames) and the top frequency. Loud steady bands are damped to show song."""
    top_hz = min(TOP_HZ, rate_hz / 2)
    samples = samples / max(np.abs(samples).max(), 1e-9)
    spectra = np.fft.rfft(sliding_window_view(samples, N_FFT)[::hop] * np.hanning(N_FFT))
    decibels = 20 * np.log10(np.abs(spectra.T[: round(N_FFT * top_hz / rate_hz)]) + 1e-3)
    noise = np.median(decibels, axis=1, keepdims=True)
    return decibels - np.maximum((noise + np.median(noise)) / 2, noise - 6), top_hz
