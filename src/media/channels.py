"""From a recorder's raw samples to one channel of usable floats."""

import numpy as np

from .audio_file import UnreadableAudio

USUAL_PEAK = 100  # float recorders pass full scale, but not by 40 dB
MAX_SAMPLE = 1e10  # some programs write floats on the scale of 32-bit integers
MAX_PEAK_OVER_MEDIAN = 1e5
MIN_POWER_OF_MEAN = 0.3  # of the loudest channel's. Unrelated channels of one level give 0.5, a dead one 0.25
FRAME_S = 1 / 64
FRAMES_PER_CELL = 4
BAND_HZ = 320  # the first band holds hum and most of the wind
FIRST_SONG_BAND = 3
TOP_HZ = 12_000


def as_floats(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            return samples.astype(np.float32, order="C")
    floats = samples.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats - 1 if samples.dtype.kind == "u" else floats


def silence_wild_samples(floats: np.ndarray) -> int:
    """Set to 0 what is no sound: NaN, infinity, and numbers that would drown their window. Returns how many."""
    if floats.min(initial=0) >= -USUAL_PEAK and floats.max(initial=0) <= USUAL_PEAK:
        return 0
    sizes = np.abs(floats)
    possible = sizes[(sizes > 0) & (sizes <= MAX_SAMPLE)]
    typical = float(np.median(possible)) if len(possible) else 0.0
    wild = ~(sizes <= np.clip(MAX_PEAK_OVER_MEDIAN * typical, USUAL_PEAK, MAX_SAMPLE))
    floats[wild] = 0
    return int(wild.sum())


def one_channel(channels: np.ndarray, channel: int) -> np.ndarray:
    """(channels, samples) to (1, samples). `channel` counts from 1."""
    if not 1 <= channel <= len(channels):
        has = "1 channel" if len(channels) == 1 else f"{len(channels)} channels"
        raise UnreadableAudio(f"it has {has}, so there is no channel {channel}")
    return channels[channel - 1 : channel]


def to_mono(channels: np.ndarray, rate_hz: int = 32_000) -> np.ndarray:
    """(channels, samples) to (samples,): the mean or, where the channels are unlike, the one with the birds."""
    if len(channels) == 1 or channels.shape[1] < 2:
        return channels[0]
    mean = channels.mean(axis=0)
    powers = np.array([_power(channel) for channel in channels])
    if _power(mean) >= MIN_POWER_OF_MEAN * powers.max() and not _treble_cancels(channels):
        return mean
    return channels[_with_the_birds(channels, int(powers.argmax()), rate_hz)]


def _power(samples: np.ndarray) -> float:
    """The variance, without a copy of the samples unless an offset would swallow its digits."""
    square = float(np.einsum("i,i", samples, samples)) / len(samples)
    offset = float(np.einsum("i->", samples)) / len(samples)
    return square - offset**2 if offset**2 < square / 2 else float(samples.var())


def _treble_cancels(channels: np.ndarray) -> bool:
    """One microphone is wired the other way round, and a hum that both share hides that."""
    steps = channels[:, 1::31] - channels[:, :-1:31]
    return bool(steps.mean(axis=0).var() < 0.05 * steps.var(axis=1).min())


def _with_the_birds(channels: np.ndarray, loudest: int, rate_hz: int) -> int:
    """The loudest, unless another has clearly more calls, or more sound above the rumble and no fewer calls."""
    frame = round(FRAME_S * rate_hz)
    if channels.shape[1] < 4 * FRAMES_PER_CELL * frame or rate_hz < 8_000:
        return loudest
    powers = np.stack([_band_powers(channel, frame, rate_hz) for channel in channels])
    calls = np.array([_call_contrast(each[:, FIRST_SONG_BAND:]) for each in powers])
    above_rumble = powers[:, :, 1:].sum(axis=(1, 2))
    clearer = (calls > 4 * calls[loudest]) & (calls > 10)
    fuller = (above_rumble > 2 * above_rumble[loudest]) & (2 * calls > calls[loudest])
    if clearer.any():
        return int(calls.argmax())
    return int((above_rumble * fuller).argmax()) if fuller.any() else loudest


def _band_powers(samples: np.ndarray, frame: int, rate_hz: int) -> np.ndarray:
    """(cells of time, bands)."""
    cells = len(samples) // (frame * FRAMES_PER_CELL)
    frames = samples[: cells * FRAMES_PER_CELL * frame].reshape(cells, FRAMES_PER_CELL, frame)
    spectra = np.fft.rfft(frames * np.hanning(frame).astype(np.float32))
    bins = round(BAND_HZ * FRAME_S)
    bands = min(TOP_HZ, rate_hz // 2) // BAND_HZ
    powers = np.abs(spectra[:, :, : bands * bins]).astype(np.float64) ** 2
    return powers.reshape(cells, FRAMES_PER_CELL, bands, bins).sum(axis=(1, 3))


def _call_contrast(powers: np.ndarray) -> float:
    """How far the strongest brief and narrow sound stands out. Hum is not brief; gusts and crackle are not narrow."""
    powers = powers + 1e-7 * powers.max() + 1e-30
    over_usual = powers / np.median(powers, axis=0)
    return float((over_usual / np.maximum(np.median(over_usual, axis=1, keepdims=True), 1)).max())
