"""Windows that hold only the recorder's own hiss. Models turn up a faint window, and then find birds in that."""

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
MIN_DEAD_WINDOWS = 20  # worth a message, in a file that is mostly alive


def dead_windows(waveforms: np.ndarray, rate_hz: int) -> np.ndarray:
    """Which of (windows, samples) are digital silence, or faint white noise in which nothing happens."""
    ranges = np.ptp(waveforms, axis=1)
    dead = ranges < SILENCE
    for at in np.flatnonzero(~dead & (ranges < 12 * MAX_HISS_RMS)):
        dead[at] = _is_hiss(waveforms[at], rate_hz)
    return dead


def dead_message(dead: int, windows: int) -> str:
    """Empty where so few windows are dead that they may be a pause."""
    if not dead or (dead < MIN_DEAD_WINDOWS and 2 * dead < windows):
        return ""
    subject = "it holds" if dead == windows else f"{dead / windows:.0%} of it holds"
    return f"{subject} only digital silence or the recorder's own hiss; was the microphone dead?"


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
