"""Training examples composed like soundscapes. Independent sounds add in power, so mel bands are summed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch.utils.data import Dataset

from ..augment import (
    TINY,
    band_centres_hz,
    colour,
    denoised,
    gain_for_snr,
    levelled,
    masked,
    pitched,
    prominence,
    reverberant,
)
from ..data import EXAMPLE, Example, Seed
from ..media.spectrogram import Spectrogram
from ..schema import FrontEnd, Scenes
from .mel_cache import Mel
from .teacher import TeacherOutputs

HISS_WINDOWS = 12
LOWEST_CUT_HZ = 7_000
SNR_SPREAD_DB = 4  # of the birds in one scene; further apart, the louder would hide a bird that is labelled
MIN_DECOY_SHIFT = 0.3  # in natural logarithms of pitch: about five semitones
SURE_SCORE = 0.3  # from this teacher's score up a label counts in full
MIN_TARGET = 0.3  # what is left of a label where the teacher finds nothing, as it can be wrong too
MIN_OTHER_SCORE = 0.1


@dataclass(frozen=True)
class Source:
    """A recording that birds are taken from. `curve[s]` is how likely its bird is in the window from second s."""

    mel: Mel
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    teacher_outputs: TeacherOutputs | None = None
    model_labelled: bool = False
    also: tuple[int, ...] = ()


def source_odds(sources: Sequence[Source], pseudo_share: float) -> np.ndarray:
    """Species weigh as the square root of their recordings. Model-labelled clips get at most `pseudo_share`."""
    counts = Counter((source.label, source.model_labelled) for source in sources)
    odds = np.array([counts[source.label, source.model_labelled] ** -0.5 for source in sources])
    pseudo = np.array([source.model_labelled for source in sources])
    if odds[pseudo].sum() > pseudo_share * odds.sum():
        odds[pseudo] *= pseudo_share / (1 - pseudo_share) * odds[~pseudo].sum() / odds[pseudo].sum()
    return odds / odds.sum()


@dataclass(frozen=True)
class Voice:
    """A stretch of a source and how it is changed. A negative `speed` plays it backwards."""

    source: Source
    start_s: float
    speed: float
    pitch: float
    snr_db: float


class Archive(Protocol):
    def ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """The mel power of a window of the user's soundscapes, and the listed species that may be in it."""
        ...


class SceneDataset(Dataset[Example]):
    """Indexed by (epoch, index). An example has mel `power`, a `target`, and which of the target is `known`.

    With `centre`, the teacher's mean embedding, it also has the `embedding` to aim at: zero without a bird.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        noise: Sequence[Mel],
        n_species: int,
        front_end: FrontEnd,
        settings: Scenes,
        seed: Seed,
        centre: np.ndarray | None = None,
        negatives: Sequence[Source] = (),
        archive: Archive | None = None,
    ) -> None:
        self.archive = archive
        self.negatives = negatives
        self.sources = sources
        self.noise = noise
        self.n_species = n_species
        self.centre = centre
        self.front_end = front_end
        self.settings = settings
        self.seed = seed
        self.frames = front_end.window_frames
        self.centres_hz = band_centres_hz(front_end)
        self.cumulative = np.cumsum(source_odds(sources, settings.pseudo_share))
        white = np.random.default_rng(0).standard_normal((1, HISS_WINDOWS * front_end.window_samples), np.float32)
        hiss = Spectrogram(front_end).mel_power(torch.from_numpy(white))[0].T.numpy()
        self.hiss = np.ascontiguousarray(hiss / hiss.mean())

    def __len__(self) -> int:
        return self.settings.per_epoch

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        settings = self.settings
        power, unsure = self._ambience(rng)
        noise = power.mean(axis=0)
        snr_db = rng.uniform(*settings.snr_db)
        birds = [self._bird(rng, snr_db) for _ in range(_draw(rng, np.array(settings.birds)))]
        decoys = [self._decoy(rng, snr_db)] if rng.random() < settings.decoy_p else []
        for voice in birds + decoys:
            power += self._render(rng, voice, noise)
        if rng.random() < settings.bandwidth_p:
            power[:, self.centres_hz > rng.uniform(LOWEST_CUT_HZ, max(self.front_end.fmax_hz, LOWEST_CUT_HZ))] = 0

        unsure += [label for bird in birds for label in bird.source.secondary]
        # A plain whistle at its own pitch sounds the same backwards.
        alike = [decoy.source for decoy in decoys if abs(np.log(decoy.pitch)) < MIN_DECOY_SHIFT]
        unsure += [label for source in alike for label in (source.label, *source.also)]
        labels = self._labels(birds)
        known = np.ones(self.n_species, np.float32)
        known[unsure] = 0
        return {"power": power.T, "known": np.maximum(known, labels["target"] > 0), **labels}

    def _labels(self, birds: Sequence[Voice]) -> Example:
        labels = {"target": (target := np.zeros(self.n_species, np.float32))}
        if self.centre is not None:
            labels["embedding"] = np.zeros_like(self.centre)
        for bird in birds:
            label = bird.source.label
            teacher_outputs = bird.source.teacher_outputs
            weight = 1.0
            if teacher_outputs and self.centre is not None:
                teacher_scores, embedding = teacher_outputs.of_stretch(
                    bird.start_s, bird.start_s + bird.speed * self.front_end.window_s
                )
                if not np.isnan(teacher_scores[label]):
                    weight = MIN_TARGET + (1 - MIN_TARGET) * min(teacher_scores[label] / SURE_SCORE, 1)
                np.fmax(target, teacher_scores * (teacher_scores > MIN_OTHER_SCORE), out=target)
                embedding -= self.centre
                labels["embedding"] += embedding / (np.linalg.norm(embedding) + 1e-9)
            target[label] = max(weight, target[label])
            target[list(bird.source.also)] = 1
        return labels

    def _bird(self, rng: np.random.Generator, snr_db: float) -> Voice:
        source = self._source(rng)
        settings = self.settings
        odds = (source.mel.busy / (source.mel.busy.max() + TINY)) ** settings.focus + 1e-6
        if source.curve is not None:
            odds = odds * (source.curve + 0.02)
        return Voice(
            source,
            start_s=_draw(rng, odds) + rng.uniform(-1, 1),
            speed=np.exp(rng.uniform(-settings.stretch, settings.stretch)),
            pitch=np.exp(rng.uniform(-settings.pitch, settings.pitch)),
            snr_db=snr_db + rng.uniform(-SNR_SPREAD_DB, SNR_SPREAD_DB),
        )

    def _decoy(self, rng: np.random.Generator, snr_db: float) -> Voice:
        """A bird changed past recognition, which stands in for the species that are not on the list."""
        shift = rng.choice([0, 1, -1]) * rng.uniform(MIN_DECOY_SHIFT, 2 * MIN_DECOY_SHIFT)
        direction = rng.choice([1, -1]) if shift else -1
        speed = direction * np.exp(rng.uniform(-0.4, 0.4))
        pitch = np.exp(shift or rng.uniform(-0.2, 0.2))
        return replace(self._bird(rng, snr_db), speed=speed, pitch=pitch)

    def _source(self, rng: np.random.Generator) -> Source:
        return self.sources[int(np.searchsorted(self.cumulative[:-1], rng.random(), side="right"))]

    def _frames(self, rng: np.random.Generator, voice: Voice) -> np.ndarray:
        """A recording that is shorter than the window lands anywhere in it."""
        spare = voice.source.mel.frames - self.frames * abs(voice.speed)
        first = np.clip(voice.start_s * self.front_end.frames_per_s, 0, spare) if spare > 0 else rng.uniform(spare, 0)
        frames = (first + np.arange(self.frames) * abs(voice.speed)).astype(int)
        return frames if voice.speed > 0 else frames[::-1]

    def _render(self, rng: np.random.Generator, voice: Voice, noise: np.ndarray) -> np.ndarray:
        settings = self.settings
        mel = voice.source.mel
        power = mel.power(self._frames(rng, voice))
        weights = pitched(prominence(power, mel.floor)[None], self.centres_hz, voice.pitch)[0]
        if rng.random() < settings.denoise_p:
            power = denoised(power, mel.floor, rng.uniform(1, 4))
        if rng.random() < settings.mask_p:
            power = masked(rng, power)
        power = pitched(power, self.centres_hz, voice.pitch) * self._colour(rng)
        if rng.random() < settings.reverb_p:
            decay_frames = rng.uniform(0.03, 0.2) * self.front_end.frames_per_s
            power = reverberant(power, decay_frames, rng.uniform(0.1, 1))
        return power * gain_for_snr(power.mean(axis=0), weights, noise, voice.snr_db)

    def _ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """One or two layers of noise over hiss, and the species that may be faintly in them."""
        first = int(rng.integers(len(self.hiss) - self.frames))
        power = self.hiss[first : first + self.frames] * self._colour(rng) * np.float32(10 ** rng.uniform(-2, 0.5))
        if self.negatives and rng.random() < self.settings.negative_p:
            # The listener ruled out one species, and the sound may well be another on the list.
            negative = self.negatives[int(rng.integers(len(self.negatives)))]
            frames = (int(rng.integers(negative.mel.frames)) + np.arange(self.frames)) % negative.mel.frames
            clip = levelled(negative.mel.power(frames)) * self._colour(rng)
            return clip + power * np.float32(0.1), [at for at in range(self.n_species) if at != negative.label]
        unsure: list[int] = []
        for _ in range(rng.integers(1, 3)):
            if self.archive and rng.random() < self.settings.archive_p:
                layer, listed = self.archive.ambience(rng)
                power += levelled(layer) * self._colour(rng)
                unsure = [*unsure, *listed]
                continue
            if not self.noise or rng.random() < self.settings.quiet_p:
                source = self._source(rng)
                mel = source.mel
                unsure = [*unsure, source.label, *source.also, *source.secondary]
                quietness = 1 / (mel.busy + 0.01 * mel.busy.max() + TINY) ** 2
                first = round(_draw(rng, quietness) * self.front_end.frames_per_s)
            else:
                mel = self.noise[int(rng.integers(len(self.noise)))]
                first = int(rng.integers(mel.frames))
            power += levelled(mel.power((first + np.arange(self.frames)) % mel.frames)) * self._colour(rng)
        return power, unsure

    def _colour(self, rng: np.random.Generator) -> np.ndarray:
        return colour(rng, len(self.centres_hz), self.settings.colour_db)


def _draw(rng: np.random.Generator, odds: np.ndarray) -> int:
    return int(rng.choice(len(odds), p=odds / odds.sum()))
