"""Detect windows that hold only the recorder's own hiss or hum. Models amplify such windows and find birds in them."""

import numpy as np

SILENCE = 1e-7  # under one step of 24 bits
MAX_HISS_RMS = 2e-3  # -54 dB of full scale
FRAME_S = 1 / 100
FLAT_HZ = (300, 3_300)  # the band in which every recorder's response is flat
QUICK_LOOK_STRIDE = 16
CELLS = ((8, 2), (4, 16), (32, 4), (10_000, 1), (10_000, 8))  # (frames, bins): from a short note to a faint drone
MAX_DEVIATIONS = 5.5
MAX_UNEVENNESS = 1.05
SLOPE_BAND_BINS = 10
SLOPE_LEVELS = (0.1, 0.75)  # a band between these shares of the power in FLAT_HZ lies on a slope
ONE_STEP = 2**-15  # of 16 bits
HUM_HZ = (50, 60, 100, 120, 150, 180)
HUM_PERIOD_S = 0.1  # whole cycles of both 50 and 60 Hz
MAINS_DRIFT = 0.005
MIN_HUM_SHARE = 0.3  # of a window's power
MIN_DEAD_WINDOWS = 20  # fewer are not worth a message, unless they are at least half of the file


def dead_windows(waveforms: np.ndarray, rate_hz: int) -> np.ndarray:
    """Flag the windows (windows, samples) that are digital silence, or only faint white noise and mains hum."""
    ranges = np.ptp(waveforms, axis=1)
    dead = ranges < SILENCE
    for index in np.flatnonzero(~dead & (ranges < 12 * MAX_HISS_RMS)):
        dead[index] = _is_hiss(waveforms[index], rate_hz)
    for index in np.flatnonzero(~dead & _may_hum(waveforms, rate_hz)):
        if (residual := _without_hum(waveforms[index], rate_hz)) is not None:
            dead[index] = residual.std() < min(ONE_STEP, waveforms[index].std() / 100) or _is_hiss(residual, rate_hz)
    return dead


def dead_message(dead: int, windows: int) -> str:
    """Return a warning about a file's dead windows, or "" if they are so few that they may be a pause."""
    if not dead or (dead < MIN_DEAD_WINDOWS and 2 * dead < windows):
        return ""
    subject = "it holds" if dead == windows else f"{dead / windows:.0%} of it holds"
    return f"{subject} only digital silence or the recorder's own hiss or hum; was the microphone dead?"


def _may_hum(waveforms: np.ndarray, rate_hz: int) -> np.ndarray:
    """Flag the windows that may hold mains hum, because a subset of their samples repeats after `HUM_PERIOD_S`."""
    lag = round(HUM_PERIOD_S * rate_hz)
    stride = max(waveforms.shape[1] // 500, 1) | 1
    early, late = (
        part - part.mean(axis=1, keepdims=True) for part in (waveforms[:, :-lag:stride], waveforms[:, lag::stride])
    )
    return (early * late).sum(axis=1) > MIN_HUM_SHARE * np.square(early).sum(axis=1)


def _without_hum(samples: np.ndarray, rate_hz: int) -> np.ndarray | None:
    """Cancel mains hum by subtracting a delayed copy. Return None if the window is short or its main tone is no hum."""
    samples = np.trim_zeros(samples, "b").astype(np.float64)
    lag = round(HUM_PERIOD_S * rate_hz)
    if len(samples) < 6 * lag:
        return None
    spectrum = np.fft.rfft(samples - samples.mean())
    hz = np.fft.rfftfreq(len(samples), 1 / rate_hz)
    if np.abs(hz[np.abs(spectrum).argmax()] / np.array(HUM_HZ) - 1).min() > MAINS_DRIFT + hz[1] / 100:
        return None
    reach = round(MAINS_DRIFT * lag) + 1
    lags = np.arange(lag - reach, lag + reach + 1)
    errors = [np.square(samples[: -2 * lag : 3] - samples[shift : shift - 2 * lag : 3]).sum() for shift in lags]
    best = int(np.argmin(errors[1:-1])) + 1
    before, least, after = errors[best - 1 : best + 2]
    delay = lags[best] + (before - after) / (2 * (before - 2 * least + after) + 1e-30)
    delayed = np.fft.irfft(spectrum * np.exp(-2j * np.pi * hz * delay / rate_hz), len(samples))
    return ((samples - samples.mean() - delayed)[2 * lag : -lag] / np.sqrt(2)).astype(np.float32)


def _is_hiss(samples: np.ndarray, rate_hz: int) -> bool:
    """Return whether the samples are only faint white noise, with a flat spectrum in which nothing stands out."""
    frame = round(FRAME_S * rate_hz)
    frames = samples[: len(samples) // frame * frame].reshape(-1, frame)
    if len(frames) and not frames[-1].any():  # padding after the file's end
        frames = frames[: np.flatnonzero(frames.any(axis=1)).max(initial=0)]
    if len(frames) < 2 * QUICK_LOOK_STRIDE or rate_hz < 2 * FLAT_HZ[1]:
        return False
    quick_look = frames[::QUICK_LOOK_STRIDE]
    if quick_look.std() > MAX_HISS_RMS or _stands_out(_relative_powers(quick_look), CELLS[-1:]):
        return False
    powers = _relative_powers(frames)
    return not _has_spectral_slope(powers) and not _stands_out(powers, CELLS)


def _relative_powers(frames: np.ndarray) -> np.ndarray:
    """Return the power spectrogram (frames, bins), scaled so that white noise averages 1."""
    tapered = (frames - frames.mean()) * np.hanning(frames.shape[1]).astype(np.float32)
    powers = np.abs(np.fft.rfft(tapered)[:, 1:-1]).astype(np.float64) ** 2
    level = powers[:, round(FLAT_HZ[0] * FRAME_S) : round(FLAT_HZ[1] * FRAME_S)].mean()
    return powers / (level + 1e-30)


def _has_spectral_slope(powers: np.ndarray) -> bool:
    """Return whether the spectrum falls gradually, as a still night's does. Hiss is flat up to the file's cut-off."""
    spectrum = powers.mean(axis=0)
    bands = spectrum[: len(spectrum) // SLOPE_BAND_BINS * SLOPE_BAND_BINS].reshape(-1, SLOPE_BAND_BINS).mean(axis=1)
    audible = bands[bands > SLOPE_LEVELS[0]]
    return bool((audible < SLOPE_LEVELS[1]).sum() > 1 + len(audible) / 10)


def _stands_out(powers: np.ndarray, cells: tuple[tuple[int, int], ...]) -> bool:
    """Return whether a time-frequency cell of any of these shapes holds more power than white noise would by chance."""
    for cell_frames, bins in cells:
        cell_frames = min(cell_frames, len(powers))
        in_time = np.add.reduceat(powers, np.arange(0, len(powers), cell_frames))
        sums = np.add.reduceat(in_time, np.arange(0, powers.shape[1], bins), axis=1)
        # The taper correlates neighbouring bins. The cube root of a mean power is nearly normal.
        independent = cell_frames * max(bins / 2, 1)
        limit = MAX_UNEVENNESS * (1 + MAX_DEVIATIONS / (3 * independent**0.5)) ** 3
        if sums.max() > limit * cell_frames * bins:
            return True
    return False
