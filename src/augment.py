"""Audio augmentation: the published crops, noise and mixup, effects on mel power for scenes, and synthetic songs."""

import random
import warnings
from collections.abc import Sequence
from functools import lru_cache
from math import log
from pathlib import Path

import librosa
import numpy as np
import soxr
import torch
from audiomentations import AddBackgroundNoise, AddGaussianNoise
from scipy.signal import fftconvolve, lfilter
from torch import Tensor

from .hooks import WaveformTransform, seed_global_generators
from .media.cache import Sound
from .schema import Augment, FrontEnd

# --- The published augmentation: where to crop, and the noise to add


WHITE_NOISE_STARTS = 2**22
DECOY_STRETCH = (0.25, 0.9)  # the change of speed, as a natural logarithm


def draw_crop_start_s(
    rng: np.random.Generator, duration_s: float, window_s: float, curve: np.ndarray | None = None
) -> float:
    """Draw a crop's start time: uniformly, or within a second that is drawn in proportion to a confidence curve."""
    latest_s = max(duration_s - window_s, 0)
    if curve is None or not curve.sum() > 0:
        return rng.uniform(0, latest_s)
    weights = curve.astype(np.float64)
    return min(rng.choice(len(curve), p=weights / weights.sum()) + rng.random(), latest_s)


class RelativeGaussianNoise(AddGaussianNoise):
    """Gaussian noise scaled by the signal's standard deviation. AddGaussianSNR draws in dB, which is far weaker."""

    def apply(self, samples: np.ndarray, sample_rate: int) -> np.ndarray:
        white = _white_noise(len(samples))
        start = random.randrange(WHITE_NOISE_STARTS)
        return samples + np.float32(self.parameters["amplitude"] * samples.std()) * white[start : start + len(samples)]


@lru_cache(maxsize=1)
def _white_noise(length: int) -> np.ndarray:
    """Return cached white noise to crop from, since fresh noise would take longer than the rest of loading."""
    return np.random.default_rng(0).standard_normal(WHITE_NOISE_STARTS + length, np.float32)


class Noise:
    """A transform that adds Gaussian and background noise, each with its own probability, and then any `extra`."""

    def __init__(
        self, settings: Augment, noise_clips: Sequence[Path], rate_hz: int, extra: WaveformTransform | None = None
    ) -> None:
        self.extra = extra
        self.rate_hz = rate_hz
        self.gaussian = RelativeGaussianNoise(*settings.gaussian_ratio, p=settings.gaussian_p)
        self.background = None
        if settings.background_p and noise_clips:
            self.background = AddBackgroundNoise(noise_clips, *settings.background_snr_db, p=settings.background_p)

    def __call__(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        seed_global_generators(rng)
        samples = self.gaussian(samples, self.rate_hz)
        if self.background:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*too silent")  # a pause in a noise clip is harmless
                samples = self.background(samples, self.rate_hz)
        return self.extra(samples, rng) if self.extra else samples


def union_mixup(spectrograms: Tensor, targets: Tensor, partners: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Mix each clip with its partner. Both birds are audible, so the target is the labels' union, not their mean."""
    return torch.lerp(spectrograms[partners], spectrograms, weight), torch.maximum(targets, targets[partners])


def levelled_waveforms(waveforms: Tensor) -> Tensor:
    """Normalise each waveform's level for mixing, by the RMS of its first difference, which ignores rumble."""
    differences = torch.diff(waveforms, prepend=waveforms[..., :1])
    return waveforms / (differences.square().mean(dim=-1, keepdim=True).sqrt() + 1e-9)


def read_at_speed(sound: Sound, start: int, length: int, speed: float) -> np.ndarray:
    """Read up to `length` samples as if played faster or slower, which also changes the pitch. It does not pad."""
    start = min(start, sound.samples - 1)
    samples = sound.read(start, min(round(speed * length), sound.samples - start))
    return samples if speed == 1 or len(samples) < 8 else soxr.resample(samples, speed, 1, "LQ")[:length]


def read_decoy(sound: Sound, start: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Read samples at a very different speed and pitch, reversed half the time, to imitate an unknown bird."""
    speed = np.exp(rng.choice([-1, 1]) * rng.uniform(*DECOY_STRETCH))
    return read_at_speed(sound, start, length, speed)[:: rng.choice([-1, 1])].copy()


def spec_augment(spectrograms: Tensor, rng: np.random.Generator, time_share: float, frequency_share: float) -> Tensor:
    """Apply SpecAugment: set a time span and a band range of each clip, each up to its share, to the clip's mean."""
    means = spectrograms.mean(dim=(2, 3), keepdim=True)
    for axis, share in ((3, time_share), (2, frequency_share)):
        size = spectrograms.shape[axis]
        widths = rng.integers(int(share * size) + 1, size=(len(spectrograms), 1))
        offsets = np.arange(size) - rng.integers(size - widths + 1)
        hidden = torch.from_numpy((offsets >= 0) & (offsets < widths)).to(spectrograms.device, non_blocking=True)
        spectrograms = torch.where(hidden[:, None].unsqueeze(5 - axis), means, spectrograms)
    return spectrograms


# --- Effects on mel power (frames, mels) that imitate distance, terrain and recorders, for composed scenes


TINY = 1e-20
MIN_GAIN = 0.05
KNOTS = 5


def band_centres_hz(front_end: FrontEnd) -> np.ndarray:
    return librosa.mel_frequencies(front_end.n_mels + 2, fmin=front_end.fmin_hz, fmax=front_end.fmax_hz)[1:-1]


def pitch_sources(centres_hz: np.ndarray, ratio: float) -> np.ndarray:
    """Return the band that each band comes from when frequencies are multiplied by `ratio`, or -1 if none."""
    places = np.interp(centres_hz / ratio, centres_hz, np.arange(len(centres_hz), dtype=float), left=-1, right=-1)
    return np.rint(places).astype(int)


def pitched(power: np.ndarray, sources: np.ndarray, gains: np.ndarray | float = 1.0) -> np.ndarray:
    """Move each band in from its place in `pitch_sources`, and multiply it by its gain."""
    shifted = power.take(sources, axis=1, mode="clip")
    shifted *= np.float32(gains) * (sources >= 0)
    return shifted


def denoised(power: np.ndarray, floor: np.ndarray, times: float) -> np.ndarray:
    """Subtract `times` the recording's noise floor, by which a network could otherwise recognise the recording."""
    # The gain comes from a blurred copy, since a gain per cell would leave speckle that no real scene has.
    padded = np.concatenate([power[:1], power, power[-1:]])
    in_time = padded[:-2] + padded[2:]
    in_time += power
    # Summing along the flat array is several times faster. It wraps at the outer bands, which are then set apart.
    flat = in_time.ravel()
    gain = np.empty_like(in_time)
    inner = np.add(flat[:-2], flat[2:], out=gain.ravel()[1:-1])
    inner += flat[1:-1]
    gain[:, [0, -1]] = 3 * in_time[:, [0, -1]]
    gain += TINY
    np.divide(np.float32(-9 * times) * floor, gain, out=gain)
    gain += 1
    np.maximum(gain, MIN_GAIN, out=gain)
    gain *= power
    return gain


def colour(rng: np.random.Generator, bands: int, spread_db: float) -> np.ndarray:
    """Draw a random gain for each band that varies smoothly with frequency, like an equaliser."""
    return np.exp(_between_knots(bands) @ rng.normal(0, spread_db * log(10) / 10, KNOTS)).astype(np.float32)


@lru_cache
def _between_knots(bands: int) -> np.ndarray:
    """Return the matrix (bands, knots) that interpolates linearly between evenly spaced knots."""
    return np.maximum(1 - np.abs(np.linspace(0, KNOTS - 1, bands)[:, None] - np.arange(KNOTS)), 0)


def reverberant(power: np.ndarray, decay_frames: float, wet: float) -> np.ndarray:
    """Add reverberation: an exponentially decaying tail with `wet` times the sound's energy."""
    decay = np.exp(-1 / decay_frames)
    return power + lfilter(*np.array([[0, wet * (1 - decay)], [1, -decay]], np.float32), power, axis=0)


def masked(rng: np.random.Generator, power: np.ndarray) -> np.ndarray:
    """Silence a random time span and attenuate a few bands, so that no single phrase or overtone is decisive."""
    kept = power.copy()
    frames, bands = power.shape
    length = rng.integers(frames * 2 // 5 + 1)
    width = rng.integers(bands // 8)
    kept[rng.integers(frames - length) :][:length] = 0
    kept[:, rng.integers(bands - width) :][:, :width] *= 0.01
    return kept


def levelled(power: np.ndarray, gains: np.ndarray | float = 1.0) -> np.ndarray:
    """Normalise mel power to a level of 1 in the bands where birds sing, above the rumble. Then apply `gains`."""
    means = band_means(power)
    level = _median(means[len(means) // 5 :]) + 1e-3 * float(means.sum()) / len(means) + TINY
    return power * np.float32(gains / level)


def band_means(power: np.ndarray) -> np.ndarray:
    """Return each band's mean power. A matrix product is several times faster than `mean` along this axis."""
    return _equal_shares(len(power)) @ power


@lru_cache
def _equal_shares(count: int) -> np.ndarray:
    return np.full(count, 1 / count, np.float32)


def _median(values: np.ndarray) -> float:
    ordered = np.sort(values)  # np.median spends far longer on its checks
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def prominence(power: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Return a weight for each band. Nearly all the weight goes to the bands highest above their noise floor."""
    # A band that a codec left empty has a floor so low that anything would stand out from it.
    return np.log1p(band_means(power) / np.maximum(floor, _median(floor) / 7)) ** 6


def gain_for_snr(bird: np.ndarray, weights: np.ndarray, noise: np.ndarray, snr_db: float) -> float:
    """Return the gain that puts a bird `snr_db` above the noise in its prominent bands, so that rumble is ignored.

    All arrays have shape (mels,): the bird's mean power, its `prominence`, and the noise's mean power.
    """
    if not weights.any() or not bird.any():
        return 0.0
    log_snr = weights @ (np.log(bird + 1e-6 * bird.max() + TINY) - np.log(noise + TINY)) / weights.sum()
    return float(10 ** (snr_db / 10) * np.exp(-log_snr))


# --- Synthetic songs, which teach a network how BirdNET scores birds that the training audio lacks


def invented_song(length: int, rate_hz: int, rng: np.random.Generator) -> np.ndarray:
    """Synthesise a phrase of random syllables around one pitch, each perhaps repeated, and often with an echo."""
    song = np.zeros(length, np.float32)
    pitch_hz = np.exp(rng.normal(np.log(3800), 0.55))
    position = round(rng.uniform(0, 0.4) * length)
    end = min(position + round(rng.uniform(0.4, 3) * rate_hz), length)
    while position < end:
        syllable = _syllable(pitch_hz, rate_hz, rng)
        period = len(syllable) + round(_log_uniform(rng, 0.01, 0.25) * rate_hz)
        for start in range(position, end, period)[: rng.choice([1, 1, 2, 3, 5, 10])]:
            song[start : start + len(syllable)] += syllable[: length - start]
            position = start + period
    if rng.random() < 0.4:
        return song
    time_s = np.arange(rate_hz // 4) / rate_hz
    echo = rng.normal(0, 1, len(time_s)) * np.exp(-time_s / rng.uniform(0.015, 0.085))
    return song + fftconvolve(song, echo * rng.uniform(0.2, 1) / np.linalg.norm(echo))[:length].astype(np.float32)


def _syllable(pitch_hz: float, rate_hz: int, rng: np.random.Generator) -> np.ndarray:
    """Synthesise a gliding tone, which may be buzzy, hoarse or rich in overtones."""
    time_s = np.arange(round(_log_uniform(rng, 0.015, 0.45) * rate_hz)) / rate_hz
    knots = rng.normal(rng.normal(0, 0.2), rng.uniform(0.02, 0.3), rng.integers(2, 7))
    hz = pitch_hz * np.exp(np.interp(time_s, np.linspace(0, time_s[-1], len(knots)), knots))
    if rng.random() < 0.4:
        hz *= 1 + rng.uniform(0.02, 0.25) * np.sin(2 * np.pi * _log_uniform(rng, 20, 400) * time_s)
    if rng.random() < 0.25:
        hz *= 1 + rng.uniform(0.05, 0.5) * rng.normal(0, 1, len(hz))[(2000 * time_s).astype(int)]
    phase = 2 * np.pi * np.cumsum(hz) / rate_hz
    tone = np.sin(phase)
    if pitch_hz < 2500 or rng.random() < 0.25:
        for overtone in range(2, int(min(11_000 / hz.mean(), 8)) + 1):
            tone += rng.random() ** 2 * np.sin(overtone * phase)
    envelope = np.sin(np.pi * time_s / time_s[-1]).clip(min=0) ** rng.uniform(0.3, 2)
    return rng.uniform(0.3, 1) * envelope * tone


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
