"""From a recorder's raw samples to one channel of usable floats."""

import numpy as np

from ..errors import plural
from .audio_file import UnreadableAudio

USUAL_PEAK = 100  # float recorders pass full scale, but not by 40 dB
MAX_SAMPLE = 1e10  # some programs write floats on the scale of 32-bit integers
MAX_PEAK_OVER_MEDIAN = 1e5
MIN_POWER_OF_MEAN = 0.3  # of the loudest channel's. Unrelated channels of one level give 0.5, a dead one 0.25
MIN_TREBLE_OF_MEAN = 0.05  # of the dullest channel's
DEAD_TREBLE = 1e-3  # of the loudest channel's
TREBLE_STRIDE = 31
MIN_CALL_CONTRAST = 7  # noise reaches about 4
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
        has = plural(len(channels), "channel")
        raise UnreadableAudio(f"it has {has}, so there is no channel {channel}")
    return channels[channel - 1 : channel]


def to_mono(channels: np.ndarray, rate_hz: int = 32_000) -> np.ndarray:
    """(channels, samples) to (samples,): the mean or, where the channels are unlike, the one with the birds."""
    if len(channels) == 1 or channels.shape[1] < 2:
        return channels[0]
    mean = channels.sum(axis=0)
    mean /= len(channels)
    powers = np.array([_power(channel) for channel in channels])
    steps = channels[:, 1::TREBLE_STRIDE] - channels[:, :-1:TREBLE_STRIDE]  # hum and wind hardly show in these
    trebles = steps.var(axis=1)
    # One microphone may be wired the other way round, under a hum that both share.
    cancels = steps.mean(axis=0).var() < MIN_TREBLE_OF_MEAN * trebles.min()
    if _power(mean) >= MIN_POWER_OF_MEAN * powers.max() and not cancels:
        return mean
    loudest = int(channels.var(axis=1).argmax())  # to the last digit, as an inverted pair is nearly a tie
    hisses = trebles[loudest] > powers[loudest]
    if not hisses and np.delete(trebles, loudest).max() <= DEAD_TREBLE * trebles[loudest]:
        return channels[loudest]
    return channels[_with_the_birds(channels, loudest, rate_hz)]


def _power(samples: np.ndarray) -> float:
    """The variance, without a copy of the samples unless an offset would swallow its digits."""
    square = float(np.einsum("i,i", samples, samples)) / len(samples)
    offset = float(np.einsum("i->", samples)) / len(samples)
    return square - offset**2 if offset**2 < square / 2 else float(samples.var())


def _with_the_birds(channels: np.ndarray, loudest: int, rate_hz: int) -> int:
    """The loudest, unless another has clearly more calls, or more sound above the rumble and no fewer calls."""
    frame = round(FRAME_S * rate_hz)
    if channels.shape[1] < 4 * FRAMES_PER_CELL * frame or rate_hz < 8_000:
        return loudest
    powers = np.stack([_band_powers(channel, frame, rate_hz) for channel in channels])
    calls = np.array([_call_contrast(each[:, FIRST_SONG_BAND:]) for each in powers])
    has_calls = calls[loudest] > MIN_CALL_CONTRAST
    if calls.max() > max(MIN_CALL_CONTRAST, (4 if has_calls else 1.5) * calls[loudest]):
        return int(calls.argmax())
    above_rumble = powers[:, :, 1 if has_calls else FIRST_SONG_BAND :].sum(axis=(1, 2))
    fuller = (above_rumble > 2 * above_rumble[loudest]) & (2 * calls > calls[loudest])
    return int(np.where(fuller, above_rumble, 0).argmax()) if fuller.any() else loudest


def _band_powers(samples: np.ndarray, frame: int, rate_hz: int) -> np.ndarray:
    """(cells of time, bands). From every other frame and, at high rates, every other sample: it runs on each block."""
    cells = len(samples) // (frame * FRAMES_PER_CELL)
    step = 2 if rate_hz >= 44_100 else 1
    frames = samples[: cells * FRAMES_PER_CELL * frame].reshape(cells, FRAMES_PER_CELL, frame)[:, ::2, ::step]
    spectra = np.fft.rfft(frames * np.hanning(frames.shape[2]))
    bins = round(BAND_HZ * FRAME_S)
    bands = min(TOP_HZ, rate_hz // step // 2) // BAND_HZ
    parts = spectra.view(np.float64)[:, :, : 2 * bands * bins].reshape(cells, -1, bands, 2 * bins)
    return np.einsum("cfbp,cfbp->cb", parts, parts)


def _call_contrast(powers: np.ndarray) -> float:
    """How far the strongest brief and narrow sound stands out. Hum is not brief; gusts and crackle are not narrow."""
    powers = powers + 1e-7 * powers.max() + 1e-30
    over_usual = powers / np.median(powers, axis=0)
    return float((over_usual / np.maximum(np.median(over_usual, axis=1, keepdims=True), 1)).max())
