"""Training examples that are windows of real soundscapes, drawn toward rare species and mixed in pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset

from ..augment import (
    band_centres_hz,
    colour,
    denoised,
    invented_song,
    levelled,
    levelled_waveforms,
    pitched,
    read_at_speed,
    read_decoy,
)
from ..data import EXAMPLE, Example, Seed
from ..media.audio import padded
from ..media.audio_cache import Sound
from ..media.spectrogram import without_cliffs
from ..schema import FrontEnd, Soundscapes
from .losses import MIN_PRESENT
from .mel_cache import Mel
from .scan_targets import ScanTargets
from .soundscape_files import SoundscapeFile
from .soundscape_targets import Labels, Taught, blended_target
from .teacher import HOP_S

# Of the draws that go by species. The others take any window, so that bird-free ones are seen too.
MAX_SPECIES_SHARE = 0.7
MAX_OVERSAMPLING = 3  # of the windows with a species, which in a foreign archive are a teacher's few mistakes
MIX_SPREAD_DB = 6
INVENTED_SNR_DB = (-8, 14)


@dataclass(frozen=True)
class Track:
    """A soundscape made ready to train on. Only `teacher` gives embeddings; `earlier` is the last round's network."""

    file: SoundscapeFile
    sound: Sound
    labels: Labels
    seconds: float
    teacher: Taught | None = None
    earlier: Taught | None = None
    scan: ScanTargets | None = None

    def target(self, start_s: float, end_s: float, settings: Soundscapes) -> tuple[np.ndarray, np.ndarray | None]:
        """For each species, NaN where nothing is known; and the teacher's embedding."""
        outputs = [each.of_stretch(start_s, end_s) for each in (self.teacher, self.earlier) if each]
        votes = [scores for scores, _ in outputs] + ([self.scan.of_stretch(start_s, end_s)] if self.scan else [])
        labels = self.labels.of_stretch(start_s, min(end_s, self.seconds))
        target = blended_target(labels, votes, settings)
        # A labeller may miss a bird that the teacher finds, but a verdict was given on that very find.
        ruled_out = self.labels.ruled_out(start_s, end_s)
        target[ruled_out] = labels[ruled_out]
        return target, outputs[0][1] if self.teacher else None

    @property
    def has_fixed_windows(self) -> bool:
        """Whether its targets hold only for a scan's own windows."""
        return self.scan is not None and not self.file.spans

    def starts_s(self, window_s: float) -> list[float]:
        if self.scan and self.has_fixed_windows:
            # An excerpt's end cuts a window short, and its target may be for the part that is lost.
            latest_s = self.seconds - window_s if self.file.excerpt else self.seconds
            return [start_s for start_s in self.scan.start_s.tolist() if 0 <= start_s <= latest_s]
        return [step * HOP_S for step in range(round(max(self.seconds - window_s, 0) / HOP_S) + 1)]


def window_odds(present: Sequence[np.ndarray], windows: int, balance: float) -> np.ndarray:
    """`present` has rows of window, species and target. At a `balance` of 1 each species is drawn equally often."""
    window, species, target = np.concatenate(present).T
    totals = np.bincount(species.astype(int), target)
    weights = target * np.maximum(totals[species.astype(int)], 1) ** -balance
    rare = np.bincount(window.astype(int), weights, windows)
    share = min(MAX_OVERSAMPLING * np.count_nonzero(rare) / windows, MAX_SPECIES_SHARE)
    return (1 - share) / windows + share * rare / (rare.sum() or 1)


class Windows:
    """The windows of some soundscapes that have a label or a teacher's score, and the odds of drawing each."""

    def __init__(self, tracks: Sequence[Track], window_s: float, settings: Soundscapes) -> None:
        self.window_s = window_s
        self.settings = settings
        self.places: list[tuple[Track, float]] = []
        of_labelled = self._add([track for track in tracks if track.file.is_labelled])
        of_unlabelled = self._add([track for track in tracks if not track.file.is_labelled])
        share = min(len(of_unlabelled) / max(len(self.places), 1), settings.unlabelled_share)
        self.cumulative = np.cumsum(np.concatenate([(1 - share) * of_labelled, share * of_unlabelled]))

    def _add(self, tracks: Sequence[Track]) -> np.ndarray:
        """Add the windows of `tracks`, and return their odds."""
        present: list[np.ndarray] = []
        for track in tracks:
            for start_s in track.starts_s(self.window_s):
                target, _ = track.target(start_s, start_s + self.window_s, self.settings)
                if not np.isnan(target).all():
                    species = np.flatnonzero(target >= MIN_PRESENT)
                    present.append(np.column_stack([np.full(len(species), len(present)), species, target[species]]))
                    self.places.append((track, start_s))
        return window_odds(present, len(present), self.settings.balance) if present else np.zeros(0)

    def draw(self, rng: np.random.Generator) -> tuple[Track, float]:
        """Draw a track and a start in it, which is moved a little unless its windows are fixed."""
        drawn = np.searchsorted(self.cumulative[:-1], rng.random() * self.cumulative[-1], side="right")
        track, start_s = self.places[drawn]
        if track.has_fixed_windows:
            return track, start_s
        return track, np.clip(start_s + rng.uniform(-HOP_S / 2, HOP_S / 2), 0, track.seconds / 2 + start_s / 2)


def union_target(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the target of a mix. A bird in either is in it, but absence must be known of both."""
    highest = np.fmax(first, second)
    return np.where(highest >= MIN_PRESENT, highest, np.maximum(first, second))


def _with_known(target: np.ndarray) -> Example:
    return {"target": np.nan_to_num(target), "known": np.isfinite(target).astype(np.float32)}


class WaveformDataset(Dataset[Example]):
    """Windows as waveforms, for BirdNET. Indexed by (epoch, index)."""

    def __init__(self, windows: Windows, front_end: FrontEnd, seed: Seed) -> None:
        self.windows = windows
        self.front_end = front_end
        self.seed = seed

    def __len__(self) -> int:
        return self.windows.settings.per_epoch

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        length = self.front_end.window_samples
        samples, target = self._window(rng)
        if rng.random() < self.windows.settings.mix_p:
            other, other_target = self._window(rng)
            gain = np.float32(10 ** (rng.uniform(-MIX_SPREAD_DB, MIX_SPREAD_DB) / 20))
            # A short window repeats, as its end would be a step in the mix.
            other = np.roll(np.resize(other, length), rng.integers(length))
            samples = np.resize(samples, length) + gain * other
            target = union_target(target, other_target)
        return {"waveform": padded(samples, length), **_with_known(target)}

    def _window(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw a window's levelled samples, which are fewer at the end of a file, and its target."""
        settings = self.windows.settings
        track, start_s = self.windows.draw(rng)
        start = round(start_s * self.front_end.rate_hz)
        speed = np.exp(rng.uniform(-settings.stretch, settings.stretch))
        target, _ = track.target(start_s, start_s + speed * self.front_end.window_s, settings)
        if rng.random() < settings.decoy_p:
            samples = self._decoy(track.sound, start, rng)
            target = np.full_like(target, np.nan)
        else:
            samples = read_at_speed(track.sound, start, self.front_end.window_samples, speed)
        if track.has_fixed_windows:
            samples = np.roll(samples, rng.integers(len(samples)))
        return _levelled(samples), target

    def _decoy(self, sound: Sound, start: int, rng: np.random.Generator) -> np.ndarray:
        """Make a stand-in for another bird: the window far off pitch, or an invented song over it."""
        length = self.front_end.window_samples
        if not (share := self.windows.settings.invented_share) or rng.random() >= share:
            return read_decoy(sound, start, length, rng)
        gain = np.float32(10 ** (rng.uniform(*INVENTED_SNR_DB) / 20))
        ambience = np.resize(read_at_speed(sound, start, length, 1), length)
        return _levelled(ambience) + gain * _levelled(invented_song(length, self.front_end.rate_hz, rng))


def _levelled(samples: np.ndarray) -> np.ndarray:
    return levelled_waveforms(torch.from_numpy(samples)).numpy()


class WindowDataset(Dataset[Example]):
    """Windows as mel power, like `SceneDataset`'s examples. `centre` is the teacher's mean embedding."""

    def __init__(
        self, windows: Windows, mels: Mapping[Sound, Mel], front_end: FrontEnd, seed: Seed, centre: np.ndarray | None
    ) -> None:
        self.windows = windows
        self.mels = mels
        self.front_end = front_end
        self.settings = windows.settings
        self.seed = seed
        self.centre = centre
        self.centres_hz = band_centres_hz(front_end)

    def __len__(self) -> int:
        return self.settings.per_epoch

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        power, target, embedding = self._window(rng)
        if rng.random() < self.settings.mix_p:
            other_power, other_target, other_embedding = self._window(rng, looped=True)
            gain = np.float32(10 ** (rng.uniform(-MIX_SPREAD_DB, MIX_SPREAD_DB) / 10))
            power = _looped(power) + gain * np.roll(other_power, rng.integers(len(power)), axis=0)
            target = union_target(target, other_target)
            embedding = embedding + other_embedding
        example = {"power": self._as_at_inference(power.T), **_with_known(target)}
        return example if self.centre is None else {**example, "embedding": embedding}

    def ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """The mel power of any window, to lie under a scene, and the listed species that may be in it."""
        track, start_s = self.windows.places[rng.integers(len(self.windows.places))]
        target, _ = track.target(start_s, start_s + self.front_end.window_s, self.settings)
        # A species that the teacher lacks counts as absent, as it does in a noise clip.
        return _looped(self._power(track, start_s, 1)), np.flatnonzero(target >= MIN_PRESENT).tolist()

    def _window(self, rng: np.random.Generator, *, looped: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its mel power (frames, mels), target and the direction of its embedding."""
        settings = self.settings
        track, start_s = self.windows.draw(rng)
        speed = np.exp(rng.uniform(-settings.stretch, settings.stretch))
        power = self._power(track, start_s, speed)
        if rng.random() < settings.denoise_p:
            power = denoised(power, self.mels[track.sound].floor, rng.uniform(1, 4))
        power = pitched(power, self.centres_hz, np.exp(rng.uniform(-settings.pitch, settings.pitch)))
        power = levelled(_looped(power) if looped else power) * colour(rng, len(self.centres_hz), settings.colour_db)
        target, embedding = track.target(start_s, start_s + speed * self.front_end.window_s, settings)
        if embedding is None or self.centre is None:
            return power, target, np.zeros(0, np.float32)
        embedding = embedding - self.centre
        return power, target, embedding / (np.linalg.norm(embedding) + 1e-9)

    def _power(self, track: Track, start_s: float, speed: float) -> np.ndarray:
        mel = self.mels[track.sound]
        first = min(start_s * self.front_end.frames_per_s, mel.frames - 1)
        return mel.power((first + speed * np.arange(self.front_end.window_frames)).astype(int))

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
