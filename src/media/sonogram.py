"""A spectrogram for people to look at."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

N_FFT = 512
HOP = 384
TOP_HZ = 12_000
RANGE_DB = 45


def sonogram(samples: np.ndarray, rate_hz: int, *, hop: int = HOP) -> tuple[np.ndarray, float]:
    """Decibels (bins, frames) above the noise, and the top frequency. Loud steady bands are damped, to show song."""
    top_hz = min(TOP_HZ, rate_hz / 2)
    samples = samples / max(np.abs(samples).max(), 1e-9)
    spectra = np.fft.rfft(sliding_window_view(samples, N_FFT)[::hop] * np.hanning(N_FFT))
    decibels = 20 * np.log10(np.abs(spectra.T[: round(N_FFT * top_hz / rate_hz)]) + 1e-3)
    noise = np.median(decibels, axis=1, keepdims=True)
    return decibels - np.maximum((noise + np.median(noise)) / 2, noise - 6), top_hz
