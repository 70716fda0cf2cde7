"""Windows that hold only the recorder's own hiss or hum. Models turn up a faint window, and then find birds in it."""

import numpy as np

SILENCE = 1e-7  # under one step of 24 bits
MAX_HISS_RMS = 2e-3  # -54 dB of full scale
FRAME_S = 1 / 100
FLAT_HZ = (300, 3_300)  # what every recorder passes
QUICK_LOOK_STRIDE = 16
CELLS = ((8, 2), (4, 16), (32, 4), (10_000, 1), (10_000, 8))  # frames by bins: from a short note to a faint drone
MAX_DEVIATIONS = 5.5
MAX_UNEVENNESS = 1.05
SLOPE_BAND_BINS = 10
ON_A_SLOPE = (0.1, 0.75)  # of the level
ONE_STEP = 2**-15  # of 16 bits
HUM_HZ = (50, 60, 100, 120, 150, 180)
HUM_PERIOD_S = 0.1  # whole cycles of both 50 and 60 Hz
MAINS_DRIFT = 0.005
MIN_HUM_SHARE = 0.3  # of a window's power
MIN_DEAD_WINDOWS = 20  # worth a message, in a file that is mostly alive


def dead_windows(waveforms: np.ndarray, rate_hz: int) -> np.ndarray:
    """Which of (windows, samples) are digital silence, or nothing but faint white noise and mains hum."""
    ranges = np.ptp(waveforms, axis=1)
    dead = ranges < SILENCE
    for at in np.flatnonzero(~dead & (ranges < 12 * MAX_HISS_RMS)):
        dead[at] = _is_hiss(waveforms[at], rate_hz)
    for at in np.flatnonzero(~dead & _may_hum(waveforms, rate_hz)):
        if (rest := _without_hum(waveforms[at], rate_hz)) is not None:
            dead[at] = rest.std() < min(ONE_STEP, waveforms[at].std() / 100) or _is_hiss(rest, rate_hz)
    return dead


def dead_message(dead: int, windows: int) -> str:
    """Empty where so few windows are dead that they may be a pause."""
    if not dead or (dead < MIN_DEAD_WINDOWS and 2 * dead < windows):
        return ""
    subject = "it holds" if dead == windows else f"{dead / windows:.0%} of it holds"
    return f"{subject} only digital silence or the recorder's own hiss or hum; was the microphone dead?"


def _may_hum(waveforms: np.ndarray, rate_hz: int) -> np.ndarray:
    """Flag the windows that repeat after `HUM_PERIOD_S`, from a few of their samples."""
    lag = round(HUM_PERIOD_S * rate_hz)
    stride = max(waveforms.shape[1] // 500, 1) | 1
    early, late = (
        part - part.mean(axis=1, keepdims=True) for part in (waveforms[:, :-lag:stride], waveforms[:, lag::stride])
    )
    return (early * late).sum(axis=1) > MIN_HUM_SHARE * np.square(early).sum(axis=1)


def _without_hum(samples: np.ndarray, rate_hz: int) -> np.ndarray | None:
    """Cancel mains hum with its own delayed copy. Return None if the strongest tone is no such hum."""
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
    errors = [np.square(samples[: -2 * lag : 3] - samples[each : each - 2 * lag : 3]).sum() for each in lags]
    best = int(np.argmin(errors[1:-1])) + 1
    before, least, after = errors[best - 1 : best + 2]
    delay = lags[best] + (before - after) / (2 * (before - 2 * least + after) + 1e-30)
    delayed = np.fft.irfft(spectrum * np.exp(-2j * np.pi * hz * delay / rate_hz), len(samples))
    return ((samples - samples.mean() - delayed)[2 * lag : -lag] / np.sqrt(2)).astype(np.float32)


def _is_hiss(samples: np.ndarray, rate_hz: int) -> bool:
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
    return not _slopes(powers) and not _stands_out(powers, CELLS)


def _relative_powers(frames: np.ndarray) -> np.ndarray:
    """(frames, bins), in which white noise is 1 on average."""
    tapered = (frames - frames.mean()) * np.hanning(frames.shape[1]).astype(np.float32)
    powers = np.abs(np.fft.rfft(tapered)[:, 1:-1]).astype(np.float64) ** 2
    level = powers[:, round(FLAT_HZ[0] * FRAME_S) : round(FLAT_HZ[1] * FRAME_S)].mean()
    return powers / (level + 1e-30)


def _slopes(powers: np.ndarray) -> bool:
    """Hiss is level up to where the file's rate ends it. Through a live microphone, a still night fades gradually."""
    spectrum = powers.mean(axis=0)
    bands = spectrum[: len(spectrum) // SLOPE_BAND_BINS * SLOPE_BAND_BINS].reshape(-1, SLOPE_BAND_BINS).mean(axis=1)
    heard = bands[bands > ON_A_SLOPE[0]]
    return bool((heard < ON_A_SLOPE[1]).sum() > 1 + len(heard) / 10)


def _stands_out(powers: np.ndarray, cells: tuple[tuple[int, int], ...]) -> bool:
    """Whether a cell of any of these shapes holds more than chance gives to white noise."""
    for cell_frames, bins in cells:
        cell_frames = min(cell_frames, len(powers))
        in_time = np.add.reduceat(powers, np.arange(0, len(powers), cell_frames))
        sums = np.add.reduceat(in_time, np.arange(0, powers.shape[1], bins), axis=1)
        # The taper makes neighbouring bins alike. The cube root of a mean power is nearly normal.
        independent = cell_frames * max(bins / 2, 1)
        limit = MAX_UNEVENNESS * (1 + MAX_DEVIATIONS / (3 * independent**0.5)) ** 3
        if sums.max() > limit * cell_frames * bins:
            return True
    return False
