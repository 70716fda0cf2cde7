"""Training examples composed like soundscapes. Independent sounds add in power, so mel bands are summed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset

from . import mel_effects as effects
from .data import EXAMPLE, Example, Seed
from .mel_cache import Mel
from .schema import FrontEnd, Scenes
from .spectrogram import Spectrogram
from .teacher import Lesson

HISS_WINDOWS = 12
LOWEST_CUT_HZ = 7_000


@dataclass(frozen=True)
class Source:
    """A recording that birds are taken from. `curve[s]` is how likely its bird is in the window from second s."""

    mel: Mel
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    lesson: Lesson | None = None
    model_labelled: bool = False


def source_odds(sources: Sequence[Source], pseudo_share: float) -> np.ndarray:
    """Species weigh as the square root of their recordings. Model-labelled clips get at most `pseudo_share`."""
    counts = Counter((source.label, source.model_labelled) for source in sources)
    odds = np.array([counts[source.label, source.model_labelled] ** -0.5 for source in sources])
    pseudo = np.array([source.model_labelled for source in sources])
    if odds[pseudo].sum() > pseudo_share * odds.sum():
        odds[pseudo] *= pseudo_share / (1 - pseudo_share) * odds[~pseudo].sum() / odds[pseudo].sum()
    return odds / odds.sum()


class Composer(Dataset[Example]):
    """Indexed by (epoch, index). An example has mel `power`, a `target`, and which of the target is `known`."""

    def __init__(
        self, sources, noise, n_species, front_end: FrontEnd, settings: Scenes, seed: Seed, centre=None
    ) -> None:
        self.sources, self.noise, self.n_species, self.centre = sources, noise, n_species, centre
        self.front_end, self.settings, self.seed = front_end, settings, seed
        self.frames, self.centres_hz = front_end.window_frames, effects.band_centres_hz(front_end)
        self.cumulative = np.cumsum(source_odds(sources, settings.pseudo_share))
        white = np.random.default_rng(0).standard_normal(
            (1, HISS_WINDOWS * front_end.window_samples), np.float32
        )
        hiss = Spectrogram(front_end).mel_power(torch.from_numpy(white))[0].T.numpy()
        self.hiss = np.ascontiguousarray(hiss / hiss.mean())
        self.x = dict((s.split(":")[0], float(s.split(":")[1])) for s in settings.x)

    def __len__(self) -> int:
        return self.settings.per_epoch

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng, settings, x = self.seed.rng(EXAMPLE, *key), self.settings, self.x
        extra = 3 if x.get("dclass") else 0
        target, known = (
            np.zeros(self.n_species * (1 + extra), np.float32),
            np.ones(self.n_species * (1 + extra), np.float32),
        )
        power = self._ambience(rng, known)
        noise = power.mean(axis=0)
        embedding = np.zeros_like(self.centre) if self.centre is not None else None
        odds = np.array(settings.birds)
        base = rng.uniform(*settings.snr_db)

        def snr():
            return base + rng.uniform(-x["near"], x["near"]) if "near" in x else rng.uniform(*settings.snr_db)

        for _ in range(rng.choice(len(odds), p=odds / odds.sum())):
            source = self._source(rng)
            start_s = self._start_s(rng, source)
            speed = np.exp(rng.uniform(-settings.stretch, settings.stretch))
            pitch = np.exp(rng.uniform(-settings.pitch, settings.pitch))
            level = snr()
            power += self._voice(rng, source, start_s, speed, pitch, noise, level)
            sure = 1.0
            known[list(source.secondary)] = 0
            if source.lesson:
                heard, said = source.lesson.heard(start_s, start_s + speed * self.front_end.window_s)
                if not np.isnan(heard[source.label]):
                    lo = x.get("lo", 0.3)
                    sure = lo + (1 - lo) * min(heard[source.label] / x.get("sure", 0.3), 1)
                np.fmax(
                    target[: self.n_species],
                    heard * x.get("others", 1.0) * (heard > 0.1),
                    out=target[: self.n_species],
                )
                said -= self.centre
                embedding += said / (np.linalg.norm(said) + 1e-9) * 10 ** (level / x.get("edb", 60))
            target[source.label] = max(sure, target[source.label])
        if rng.random() < settings.decoy_p:
            source, kind = self._source(rng), rng.integers(3)
            pitch = np.exp((0, 1, -1)[kind] * rng.uniform(0.3, 0.6))
            speed = np.exp(rng.uniform(-0.4, 0.4)) * (
                -1 if kind == 0 or (not extra and rng.random() < 0.5) else 1
            )
            if kind == 0:
                pitch = np.exp(rng.uniform(-0.2, 0.2))
                known[source.label] = 0
            power += self._voice(rng, source, self._start_s(rng, source), speed, pitch, noise, snr())
            if extra:
                target[(kind + 1) * self.n_species + source.label] = 1
        if rng.random() < settings.bandwidth_p:
            power[
                :, self.centres_hz > rng.uniform(LOWEST_CUT_HZ, max(self.front_end.fmax_hz, LOWEST_CUT_HZ))
            ] = 0
        if "gamma" in x:
            power = (power / power.mean()) ** np.float32(np.exp(rng.uniform(-x["gamma"], x["gamma"])))
        example = {"power": power.T, "target": target, "known": np.maximum(known, target > 0)}
        return example if embedding is None else {**example, "embedding": embedding}

    def _source(self, rng: np.random.Generator) -> Source:
        return self.sources[np.searchsorted(self.cumulative[:-1], rng.random(), side="right")]

    def _start_s(self, rng: np.random.Generator, source: Source) -> float:
        busy = source.mel.busy
        odds = (busy / (busy.max() + effects.TINY)) ** self.settings.focus + 1e-6
        if source.curve is not None:
            odds = odds * (source.curve + 0.02)
        return rng.choice(len(odds), p=odds / odds.sum()) + rng.uniform(-1, 1)

    def _frames(self, rng, mel, start_s, speed):
        span = self.frames * abs(speed)
        spare = mel.frames - span
        first = (
            np.clip(start_s * self.front_end.frames_per_s, 0, spare) if spare > 0 else rng.uniform(spare, 0)
        )
        frames = (first + np.arange(self.frames) * abs(speed)).astype(int)
        return frames if speed > 0 else frames[::-1]

    def _voice(self, rng, source, start_s, speed, pitch, noise, snr_db) -> np.ndarray:
        settings, mel = self.settings, source.mel
        frames = self._frames(rng, mel, start_s, speed)
        if rng.random() < settings.splice_p:
            cut = rng.integers(self.frames)
            frames = np.concatenate([frames[cut:], frames[:cut]])
        power = mel.power(frames)
        floor = np.maximum(mel.floor, mel.floor.mean() * 0 + np.sort(mel.floor)[len(mel.floor) // 2] / 7)
        prominence = np.log1p(power.mean(axis=0) / floor) ** 6
        if rng.random() < settings.denoise_p:
            power = effects.denoised(power, mel.floor, rng.uniform(1, 4))
        if rng.random() < settings.mask_p:
            width = rng.integers(self.frames * 2 // 5)
            first = rng.integers(self.frames - width)
            power[first : first + width] = 0
            width = rng.integers(len(noise) // 8)
            first = rng.integers(len(noise) - width)
            power[:, first : first + width] *= 0.01
        if "wobble" in self.x:
            power *= effects.colour(rng, self.frames, self.x["wobble"])[:, None]
        gains = effects.colour(rng, len(noise), settings.colour_db)
        power = effects.pitched(power, self.centres_hz, pitch) * gains
        prominence = effects.pitched(prominence[None], self.centres_hz, pitch)[0]
        if rng.random() < settings.reverb_p:
            power = effects.reverberant(
                power, rng.uniform(0.03, 0.2) * self.front_end.frames_per_s, rng.uniform(0.1, 1)
            )
        return power * effects.gain_for_snr(power.mean(axis=0), prominence, noise, snr_db)

    def _ambience(self, rng: np.random.Generator, known: np.ndarray) -> np.ndarray:
        layers = []
        for _ in range(rng.integers(1, 3)):
            if not self.noise or rng.random() < self.settings.quiet_p:
                source = self._source(rng)
                mel, known[[source.label, *source.secondary]] = source.mel, 0
                odds = 1 / (mel.busy + 0.01 * mel.busy.max() + effects.TINY) ** 2
                first = round(rng.choice(len(odds), p=odds / odds.sum()) * self.front_end.frames_per_s)
            else:
                mel = self.noise[rng.integers(len(self.noise))]
                first = rng.integers(mel.frames)
            layer = mel.power((first + np.arange(self.frames)) % mel.frames)
            middle = layer.mean(axis=0)[len(self.centres_hz) // 5 :]
            layers.append(
                layer
                * (
                    effects.colour(rng, len(mel.floor), self.settings.colour_db)
                    / (np.median(middle) + 1e-3 * middle.mean() + effects.TINY)
                )
            )
        first = rng.integers(len(self.hiss) - self.frames)
        hiss = self.hiss[first : first + self.frames] * effects.colour(
            rng, len(self.centres_hz), self.settings.colour_db
        )
        return sum(layers) + hiss * np.float32(10 ** rng.uniform(-2, 0.5))
