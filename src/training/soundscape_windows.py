"""Training examples that are windows of real soundscapes, drawn toward rare species and mixed in pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset

from ..augment import band_centres_hz, colour, denoised, levelled, pitched
from ..data import EXAMPLE, Example, Seed
from ..media.audio_cache import Sound
from ..media.spectrogram import without_cliffs
from ..schema import FrontEnd, Soundscapes
from .losses import MIN_PRESENT
from .mel_cache import Mel
from .soundscape_files import SoundscapeFile
from .soundscape_targets import Labels, Taught, blended_target
from .teacher import HOP_S

# Of the draws that go by species. The others take any window, so that bird-free ones are seen too.
MAX_SPECIES_SHARE = 0.7
MAX_OVERSAMPLING = 3  # of the windows with a species, which in a foreign archive are a teacher's few mistakes
MIX_SPREAD_DB = 6


@dataclass(frozen=True)
class Track:
    """A soundscape made ready to train on. Only `teacher` gives embeddings; `earlier` is the last round's network."""

    file: SoundscapeFile
    sound: Sound
    mel: Mel
    labels: Labels
    seconds: float
    teacher: Taught | None = None
    earlier: Taught | None = None

    def target(self, start_s: float, end_s: float, settings: Soundscapes) -> tuple[np.ndarray, np.ndarray | None]:
        """For each species, NaN where nothing is known; and the teacher's embedding."""
        outputs = [each.of_stretch(start_s, end_s) for each in (self.teacher, self.earlier) if each]
        labels = self.labels.of_stretch(start_s, min(end_s, self.seconds))
        target = blended_target(labels, [scores for scores, _ in outputs], settings)
        # A labeller may miss a bird that the teacher finds, but a verdict was given on that very find.
        ruled_out = self.labels.ruled_out(start_s, end_s)
        target[ruled_out] = labels[ruled_out]
        return target, outputs[0][1] if self.teacher else None


def window_odds(present: Sequence[np.ndarray], windows: int, balance: float) -> np.ndarray:
    """`present` has rows of window, species and target. At a `balance` of 1 each species is drawn equally often."""
    window, species, target = np.concatenate(present).T
    totals = np.bincount(species.astype(int), target)
    weights = target * np.maximum(totals[species.astype(int)], 1) ** -balance
    rare = np.bincount(window.astype(int), weights, windows)
    share = min(MAX_OVERSAMPLING * np.count_nonzero(rare) / windows, MAX_SPECIES_SHARE)
    return (1 - share) / windows + share * rare / (rare.sum() or 1)


class WindowDataset(Dataset[Example]):
    """Indexed by (epoch, index), with examples like `SceneDataset`'s. `centre` is the teacher's mean embedding."""

    def __init__(
        self, tracks: Sequence[Track], front_end: FrontEnd, settings: Soundscapes, seed: Seed, centre: np.ndarray | None
    ) -> None:
        self.front_end = front_end
        self.settings = settings
        self.seed = seed
        self.centre = centre
        self.centres_hz = band_centres_hz(front_end)
        self.windows: list[tuple[Track, float]] = []
        of_labelled = self._add_windows([track for track in tracks if track.file.is_labelled])
        of_unlabelled = self._add_windows([track for track in tracks if not track.file.is_labelled])
        share = min(len(of_unlabelled) / max(len(self.windows), 1), settings.unlabelled_share)
        self.cumulative = np.cumsum(np.concatenate([(1 - share) * of_labelled, share * of_unlabelled]))

    def _add_windows(self, tracks: Sequence[Track]) -> np.ndarray:
        """Those of which anything is known. Returns their odds."""
        window_s = self.front_end.window_s
        present: list[np.ndarray] = []
        for track in tracks:
            for step in range(round(max(track.seconds - window_s, 0) / HOP_S) + 1):
                target, _ = track.target(step * HOP_S, step * HOP_S + window_s, self.settings)
                if not np.isnan(target).all():
                    species = np.flatnonzero(target >= MIN_PRESENT)
                    present.append(np.column_stack([np.full(len(species), len(present)), species, target[species]]))
                    self.windows.append((track, step * HOP_S))
        return window_odds(present, len(present), self.settings.balance) if present else np.zeros(0)

    def __len__(self) -> int:
        return self.settings.per_epoch

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        power, target, embedding = self._window(rng)
        if rng.random() < self.settings.mix_p:
            other_power, other_target, other_embedding = self._window(rng, looped=True)
            gain = np.float32(10 ** (rng.uniform(-MIX_SPREAD_DB, MIX_SPREAD_DB) / 10))
            power = _looped(power) + gain * np.roll(other_power, rng.integers(len(power)), axis=0)
            # A bird in either is in the mix, but absence must be known of both.
            highest = np.fmax(target, other_target)
            target = np.where(highest >= MIN_PRESENT, highest, np.maximum(target, other_target))
            embedding = embedding + other_embedding
        example = {
            "power": self._as_at_inference(power.T),
            "target": np.nan_to_num(target),
            "known": np.isfinite(target).astype(np.float32),
        }
        return example if self.centre is None else {**example, "embedding": embedding}

    def ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """The mel power of any window, to lie under a scene, and the listed species that may be in it."""
        track, start_s = self.windows[rng.integers(len(self.windows))]
        target, _ = track.target(start_s, start_s + self.front_end.window_s, self.settings)
        # A species that the teacher lacks counts as absent, as it does in a noise clip.
        return _looped(self._power(track, start_s, 1)), np.flatnonzero(target >= MIN_PRESENT).tolist()

    def _window(self, rng: np.random.Generator, *, looped: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its mel power (frames, mels), target and the direction of its embedding."""
        settings = self.settings
        drawn = np.searchsorted(self.cumulative[:-1], rng.random() * self.cumulative[-1], side="right")
        track, start_s = self.windows[drawn]
        start_s = np.clip(start_s + rng.uniform(-HOP_S / 2, HOP_S / 2), 0, track.seconds / 2 + start_s / 2)
        speed = np.exp(rng.uniform(-settings.stretch, settings.stretch))
        power = self._power(track, start_s, speed)
        if rng.random() < settings.denoise_p:
            power = denoised(power, track.mel.floor, rng.uniform(1, 4))
        power = pitched(power, self.centres_hz, np.exp(rng.uniform(-settings.pitch, settings.pitch)))
        power = levelled(_looped(power) if looped else power) * colour(rng, len(self.centres_hz), settings.colour_db)
        target, embedding = track.target(start_s, start_s + speed * self.front_end.window_s, settings)
        if embedding is None or self.centre is None:
            return power, target, np.zeros(0, np.float32)
        embedding = embedding - self.centre
        return power, target, embedding / (np.linalg.norm(embedding) + 1e-9)

    def _power(self, track: Track, start_s: float, speed: float) -> np.ndarray:
        first = min(start_s * self.front_end.frames_per_s, track.mel.frames - 1)
        return track.mel.power((first + speed * np.arange(self.front_end.window_frames)).astype(int))

    def _as_at_inference(self, power: np.ndarray) -> np.ndarray:
        power = np.ascontiguousarray(power, np.float32)
        return without_cliffs(torch.from_numpy(power)[None])[0].numpy() if self.front_end.scaling == "median" else power


def _looped(power: np.ndarray) -> np.ndarray:
    """With the silence past a file's end filled by repeating the rest, which would be a step in a mix."""
    sounding = len(power) - int(power[::-1].any(axis=1).argmax())
    return power[np.arange(len(power)) % sounding]


class MixedDataset(Dataset[Example]):
    """All of an epoch's scenes, and as many windows as make up `share` of the whole."""

    def __init__(self, scenes: Dataset[Example], per_epoch: int, windows: WindowDataset, share: float) -> None:
        self.scenes = scenes
        self.per_epoch = per_epoch
        self.windows = windows
        self.share = share

    def __len__(self) -> int:
        return round(self.per_epoch / (1 - self.share))

    def __getitem__(self, key: tuple[int, int]) -> Example:
        return (self.scenes if key[1] < self.per_epoch else self.windows)[key]
