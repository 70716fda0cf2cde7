"""The datasets and the loader. Every random draw derives from the seed, the fold, the epoch and the index.

A config's recipe chooses its dataset, and the run's log names it:

- `CropDataset`: noisy crops of recordings, as published. It is used when `scenes` is None.
- `SceneDataset`: scenes composed of several recordings and noise. It is used when `scenes` is set.
- `WindowDataset`: windows of real soundscapes. `MixedDataset` adds them to the scenes.
- `WaveformDataset`: windows of real soundscapes as waveforms, for fine-tuning BirdNET.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .augment import (
    TINY,
    Noise,
    band_centres_hz,
    band_means,
    colour,
    denoised,
    draw_crop_start_s,
    gain_for_snr,
    invented_song,
    levelled,
    levelled_waveforms,
    masked,
    pitch_sources,
    pitched,
    prominence,
    read_at_speed,
    read_decoy,
    reverberant,
)
from .common import distributed
from .common.hardware import Hardware
from .common.machine import usable_cores
from .corpus.features import HOP_S, Mel, TeacherOutputs
from .corpus.recordings import Labelled, Negative
from .corpus.soundscapes import MIN_PRESENT, Track
from .errors import UserError
from .hooks import WaveformTransform
from .media.audio import padded
from .media.cache import Sound
from .media.numpy_spectrogram import without_cliffs
from .media.spectrogram import Spectrogram
from .schema import FrontEnd, Scenes, Soundscapes

Example = dict[str, np.ndarray]
ORDER, EXAMPLE, STEP, START = range(4)  # separate streams of random numbers
MAX_WORKERS = 12

HISS_WINDOWS = 12
LOWEST_CUT_HZ = 7_000
SNR_SPREAD_DB = 4  # between the birds of a scene; with more, a loud bird would mask a labelled quiet one
MIN_DECOY_SHIFT = 0.3  # as the natural logarithm of the pitch ratio: about five semitones
FULL_LABEL_SCORE = 0.3  # a label counts in full if the teacher's score is at least this
MIN_TARGET = 0.3  # a label's target where the teacher finds nothing, since the teacher can be wrong too
MIN_OTHER_SCORE = 0.1

# The largest share of draws that are weighted by species. The rest are uniform, so bird-free windows are seen too.
MAX_SPECIES_SHARE = 0.7
MAX_OVERSAMPLING = 3  # of windows with a species, which in audio from another region may all be teacher errors
MIX_SPREAD_DB = 6
INVENTED_SNR_DB = (-8, 14)


@dataclass(frozen=True)
class Seed:
    """The seed of a run and a fold, from which independent random generators are derived."""

    value: int
    fold: int | None

    def rng(self, stream: int, first: int = 0, second: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.value, 0 if self.fold is None else self.fold + 1, stream, first, second])


class CropDataset(Dataset[Example]):
    """The published recipe's dataset: one noisy crop of each recording per epoch. Indexed by (epoch, index).

    `negative_share` is the fraction of an epoch that is made of random crops of `negatives`. If the recordings have
    different weights, they are drawn by those in place of once each.
    """

    def __init__(
        self,
        items: Sequence[Labelled],
        n_species: int,
        front_end: FrontEnd,
        noise: Noise,
        seed: Seed,
        negatives: Sequence[Negative] = (),
        negative_share: float = 0.0,
    ) -> None:
        self.items = items
        self.n_species = n_species
        self.front_end = front_end
        self.noise = noise
        self.seed = seed
        self.negatives = negatives
        self.negative_share = negative_share if self.negatives else 0.0
        weights = np.array([item.weight for item in items])
        self.cumulative = np.cumsum(weights / weights.sum()) if len(set(weights)) > 1 else None

    def __len__(self) -> int:
        return round(len(self.items) / (1 - self.negative_share))

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        target = np.zeros(self.n_species, np.float32)
        item: Labelled | Negative
        if key[1] < len(self.items):
            item = self.items[key[1] if self.cumulative is None else _draw_cumulative(rng, self.cumulative)]
            target[[item.label, *item.also]] = 1
        else:
            item = self.negatives[int(rng.integers(len(self.negatives)))]
        front_end = self.front_end
        start_s = draw_crop_start_s(rng, item.sound.samples / front_end.rate_hz, front_end.window_s, item.curve)
        crop = item.sound.read(round(start_s * front_end.rate_hz), front_end.window_samples)
        return {"waveform": self.noise(crop, rng), "target": target}


@dataclass(frozen=True)
class Batches:
    """A batch sampler that yields all epochs' keys as one stream, so that workers do not idle between epochs.

    Each batch is split between the processes, and each process takes its share in `accumulate` parts.
    """

    examples: int
    batch_size: int
    epochs: int
    seed: Seed
    accumulate: int = 1
    first_step: int = 0

    def __post_init__(self) -> None:
        if self.batch_size < 2 * self.accumulate * distributed.world_size():
            raise UserError(
                f"batch_size {self.batch_size} does not give two examples to each of {self.accumulate} parts "
                f"(accumulate) in {distributed.world_size()} processes. Raise it, or lower those."
            )

    @property
    def starts(self) -> range:
        # A last batch of one would break batch normalisation, so the epoch skips that example.
        return range(0, self.examples - 1, self.batch_size)

    def __len__(self) -> int:
        return (len(self.starts) * self.epochs - self.first_step) * self.accumulate

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        first_epoch, done = divmod(self.first_step, len(self.starts))
        parts = self.accumulate * distributed.world_size()
        first_part = self.accumulate * distributed.rank()
        for epoch in range(first_epoch, self.epochs):
            order = self.seed.rng(ORDER, epoch).permutation(self.examples)
            for start in self.starts[done if epoch == first_epoch else 0 :]:
                batch = order[start : start + self.batch_size]
                indices = np.resize(batch, max(len(batch), 2 * parts)).tolist()  # pad a short last batch
                for part in range(first_part, first_part + self.accumulate):
                    yield [(epoch, index) for index in indices[part::parts]]


@dataclass(frozen=True)
class Loader:
    """A factory of `DataLoader`s. By default it uses no workers on a CPU, where the network needs every core."""

    examples: Dataset[Example]
    batches: Batches
    hardware: Hardware
    workers: int | None = None

    def from_step(self, step: int) -> DataLoader[Any]:
        """Return a `DataLoader` that starts at training step `step`."""
        device = self.hardware.device
        workers = self.workers
        if workers is None:
            sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = 0 if device == "cpu" else min(usable_cores() // sharing, MAX_WORKERS)
        batches = replace(self.batches, first_step=step)
        return DataLoader(self.examples, batch_sampler=batches, num_workers=workers, pin_memory=device == "cuda")


# --- Scenes composed of recordings and noise. Independent sounds add in power, so mel bands are summed


class MelReader:
    """A reader of mel power: from the cache, or else from the audio if the user has a waveform transform."""

    def __init__(self, front_end: FrontEnd, transform: WaveformTransform | None = None) -> None:
        self.front_end = front_end
        self.transform = transform
        self.spectrogram = Spectrogram(front_end)

    def power(self, mel: Mel, frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return what `mel.power(frames)` does, after any transform."""
        if not self.transform:
            return mel.power(frames)
        rows = frames.clip(0, mel.frames - 1)
        hop = self.front_end.hop
        samples = mel.sound.read(int(rows.min()) * hop, int(np.ptp(rows)) * hop + self.front_end.n_fft)
        power = self.spectrogram.mel_power(torch.from_numpy(self.transform(samples, rng))[None], centred=False)
        return power[0].T.numpy()[rows - rows.min()] * (rows == frames)[:, None]


@dataclass(frozen=True)
class Source:
    """A recording to mix into scenes. `curve[s]` is the probability of its species in the window from second s."""

    mel: Mel
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    teacher_outputs: TeacherOutputs | None = None
    model_labelled: bool = False
    also: tuple[int, ...] = ()
    weight: float = 1.0


def source_probabilities(sources: Sequence[Source], pseudo_share: float) -> np.ndarray:
    """Return the probability of drawing each source.

    A species' weight is the square root of its recording count. Model-labelled clips get at most `pseudo_share`.
    """
    counts = Counter((source.label, source.model_labelled) for source in sources)
    odds = np.array([counts[source.label, source.model_labelled] ** -0.5 * source.weight for source in sources])
    pseudo = np.array([source.model_labelled for source in sources])
    if odds[pseudo].sum() > pseudo_share * odds.sum():
        odds[pseudo] *= pseudo_share / (1 - pseudo_share) * odds[~pseudo].sum() / odds[pseudo].sum()
    return odds / odds.sum()


@dataclass(frozen=True)
class SceneVoice:
    """One bird in a scene: a segment of a source and its augmentation. A negative `speed` plays it backwards."""

    source: Source
    start_s: float
    speed: float
    pitch: float
    snr_db: float


class Archive(Protocol):
    def ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """Return the mel power of a random soundscape window, and the columns of the species that may be in it."""
        ...


class SceneDataset(Dataset[Example]):
    """A dataset of synthetic scenes: a few birds mixed over noise. Indexed by (epoch, index).

    An example has mel `power`, a `target`, and a mask of the `known` targets. If `centre` (the teacher's mean
    embedding) is given, it also has a target `embedding`, which is zero for a scene without birds.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        noise: Sequence[Mel],
        n_species: int,
        reader: MelReader,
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
        self.reader = reader
        self.front_end = front_end = reader.front_end
        self.settings = settings
        self.seed = seed
        self.frames = front_end.window_frames
        self.centres_hz = band_centres_hz(front_end)
        self.cumulative = np.cumsum(source_probabilities(sources, settings.pseudo_share))
        white = np.random.default_rng(0).standard_normal((1, HISS_WINDOWS * front_end.window_samples), np.float32)
        hiss = reader.spectrogram.mel_power(torch.from_numpy(white))[0].T.numpy()
        self.hiss = np.ascontiguousarray(hiss / hiss.mean())

    def __len__(self) -> int:
        return self.settings.per_epoch

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        settings = self.settings
        power, unsure = self._ambience(rng)
        noise = band_means(power)
        snr_db = rng.uniform(*settings.snr_db)
        birds = [self._draw_bird(rng, snr_db) for _ in range(_draw_index(rng, np.array(settings.birds)))]
        decoys = [self._decoy(rng, snr_db)] if rng.random() < settings.decoy_p else []
        for voice in birds + decoys:
            power += self._render(rng, voice, noise)
        if rng.random() < settings.bandwidth_p:
            cut_hz = rng.uniform(LOWEST_CUT_HZ, max(self.front_end.fmax_hz, LOWEST_CUT_HZ))
            power[:, self.centres_hz.searchsorted(cut_hz, side="right") :] = 0

        unsure += [label for bird in birds for label in bird.source.secondary]
        # A plain whistle at its own pitch sounds the same backwards.
        recognisable = [decoy.source for decoy in decoys if abs(np.log(decoy.pitch)) < MIN_DECOY_SHIFT]
        unsure += [label for source in recognisable for label in (source.label, *source.also)]
        labels = self._labels(birds)
        known = np.ones(self.n_species, np.float32)
        known[unsure] = 0
        return {"power": power.T, "known": np.maximum(known, labels["target"] > 0), **labels}

    def _labels(self, birds: Sequence[SceneVoice]) -> Example:
        """Return a scene's `target`. With a teacher, soften it by the teacher's scores and add the `embedding`."""
        labels = {"target": (target := np.zeros(self.n_species, np.float32))}
        if self.centre is not None:
            labels["embedding"] = np.zeros_like(self.centre)
        for bird in birds:
            label = bird.source.label
            teacher_outputs = bird.source.teacher_outputs
            weight = 1.0
            if teacher_outputs and self.centre is not None:
                teacher_scores, embedding = teacher_outputs.in_span(
                    bird.start_s, bird.start_s + bird.speed * self.front_end.window_s
                )
                if not np.isnan(teacher_scores[label]):
                    weight = MIN_TARGET + (1 - MIN_TARGET) * min(teacher_scores[label] / FULL_LABEL_SCORE, 1)
                np.fmax(target, teacher_scores * (teacher_scores > MIN_OTHER_SCORE), out=target)
                embedding -= self.centre
                labels["embedding"] += embedding / (np.linalg.norm(embedding) + 1e-9)
            target[label] = max(weight, target[label])
            target[list(bird.source.also)] = 1
        return labels

    def _draw_bird(self, rng: np.random.Generator, snr_db: float) -> SceneVoice:
        """Draw a segment of a source, favouring its active parts, with a random speed, pitch and SNR."""
        source = self._draw_source(rng)
        settings = self.settings
        odds = (source.mel.loudness / (source.mel.loudness.max() + TINY)) ** settings.focus + 1e-6
        if source.curve is not None:
            odds = odds * (source.curve + 0.02)
        return SceneVoice(
            source,
            start_s=_draw_index(rng, odds) + rng.uniform(-1, 1),
            speed=np.exp(rng.uniform(-settings.stretch, settings.stretch)),
            pitch=np.exp(rng.uniform(-settings.pitch, settings.pitch)),
            snr_db=snr_db + rng.uniform(-SNR_SPREAD_DB, SNR_SPREAD_DB),
        )

    def _decoy(self, rng: np.random.Generator, snr_db: float) -> SceneVoice:
        """Draw a bird that is distorted beyond recognition, to stand in for species that are not on the list."""
        shift = rng.choice([0, 1, -1]) * rng.uniform(MIN_DECOY_SHIFT, 2 * MIN_DECOY_SHIFT)
        direction = rng.choice([1, -1]) if shift else -1
        speed = direction * np.exp(rng.uniform(-0.4, 0.4))
        pitch = np.exp(shift or rng.uniform(-0.2, 0.2))
        return replace(self._draw_bird(rng, snr_db), speed=speed, pitch=pitch)

    def _draw_source(self, rng: np.random.Generator) -> Source:
        return self.sources[_draw_cumulative(rng, self.cumulative)]

    def _frames(self, rng: np.random.Generator, voice: SceneVoice) -> np.ndarray:
        """Return the indices of the source's frames to read. A short recording lands anywhere in the window."""
        spare = voice.source.mel.frames - self.frames * abs(voice.speed)
        first = np.clip(voice.start_s * self.front_end.frames_per_s, 0, spare) if spare > 0 else rng.uniform(spare, 0)
        frames = (first + np.arange(self.frames) * abs(voice.speed)).astype(int)
        return frames if voice.speed > 0 else frames[::-1]

    def _render(self, rng: np.random.Generator, voice: SceneVoice, noise: np.ndarray) -> np.ndarray:
        """Return a voice's augmented mel power (frames, mels), scaled to its SNR over `noise`."""
        settings = self.settings
        mel = voice.source.mel
        power = self.reader.power(mel, self._frames(rng, voice), rng)
        sources = pitch_sources(self.centres_hz, voice.pitch)
        weights = prominence(power, mel.floor)[sources] * (sources >= 0)
        if rng.random() < settings.denoise_p:
            power = denoised(power, mel.floor, rng.uniform(1, 4))
        if rng.random() < settings.mask_p:
            power = masked(rng, power)
        power = pitched(power, sources, self._colour(rng))
        if rng.random() < settings.reverb_p:
            decay_frames = rng.uniform(0.03, 0.2) * self.front_end.frames_per_s
            power = reverberant(power, decay_frames, rng.uniform(0.1, 1))
        power *= gain_for_snr(band_means(power), weights, noise, voice.snr_db)
        return power

    def _ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """Draw a background (one or two noise layers over hiss), and list the species that may be faintly in it."""
        first = int(rng.integers(len(self.hiss) - self.frames))
        power = self.hiss[first : first + self.frames] * (self._colour(rng) * np.float32(10 ** rng.uniform(-2, 0.5)))
        if self.negatives and rng.random() < self.settings.negative_p:
            # The listener ruled out only one species, so the sound may be any other species on the list.
            negative = self.negatives[int(rng.integers(len(self.negatives)))]
            frames = (int(rng.integers(negative.mel.frames)) + np.arange(self.frames)) % negative.mel.frames
            clip = levelled(negative.mel.power(frames), self._colour(rng))
            return clip + power * np.float32(0.1), [other for other in range(self.n_species) if other != negative.label]
        unsure: list[int] = []
        for _ in range(rng.integers(1, 3)):
            if self.archive and rng.random() < self.settings.archive_p:
                layer, listed = self.archive.ambience(rng)
                power += levelled(layer, self._colour(rng))
                unsure = [*unsure, *listed]
                continue
            if not self.noise or rng.random() < self.settings.quiet_p:
                source = self._draw_source(rng)
                mel = source.mel
                unsure = [*unsure, source.label, *source.also, *source.secondary]
                quietness = 1 / (mel.loudness + 0.01 * mel.loudness.max() + TINY) ** 2
                first = round(_draw_index(rng, quietness) * self.front_end.frames_per_s)
            else:
                mel = self.noise[int(rng.integers(len(self.noise)))]
                first = int(rng.integers(mel.frames))
            power += levelled(mel.power((first + np.arange(self.frames)) % mel.frames), self._colour(rng))
        return power, unsure

    def _colour(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a smooth random gain for each mel band."""
        return colour(rng, len(self.centres_hz), self.settings.colour_db)


def _draw_index(rng: np.random.Generator, odds: np.ndarray) -> int:
    return _draw_cumulative(rng, np.cumsum(odds))


def _draw_cumulative(rng: np.random.Generator, cumulative: np.ndarray) -> int:
    """Draw an index, given the running sum of the indices' odds."""
    return int(cumulative[:-1].searchsorted(rng.random() * cumulative[-1], side="right"))


# --- Windows of real soundscapes, with rare species drawn more often


def window_probabilities(present: Sequence[np.ndarray], windows: int, balance: float) -> np.ndarray:
    """Return the probability of drawing each window, with rare species oversampled.

    `present` has rows of (window, species, target). With a `balance` of 1, every species is drawn equally often.
    """
    window, species, target = np.concatenate(present).T
    totals = np.bincount(species.astype(int), target)
    weights = target * np.maximum(totals[species.astype(int)], 1) ** -balance
    rare = np.bincount(window.astype(int), weights, windows)
    share = min(MAX_OVERSAMPLING * np.count_nonzero(rare) / windows, MAX_SPECIES_SHARE)
    return (1 - share) / windows + share * rare / (rare.sum() or 1)


class WindowSampler:
    """A weighted sampler of the soundscape windows that have a label or a teacher's score."""

    def __init__(self, tracks: Sequence[Track], window_s: float, settings: Soundscapes) -> None:
        self.window_s = window_s
        self.settings = settings
        self.places: list[tuple[Track, float]] = []
        labelled_odds = self._add([track for track in tracks if track.file.is_labelled])
        unlabelled_odds = self._add([track for track in tracks if not track.file.is_labelled])
        share = min(len(unlabelled_odds) / max(len(self.places), 1), settings.unlabelled_share)
        self.cumulative = np.cumsum(np.concatenate([(1 - share) * labelled_odds, share * unlabelled_odds]))

    def _add(self, tracks: Sequence[Track]) -> np.ndarray:
        """Append the usable windows of `tracks` to `places`, and return their sampling probabilities."""
        present: list[np.ndarray] = []
        for track in tracks:
            for start_s in track.starts_s(self.window_s):
                target, _ = track.target(start_s, start_s + self.window_s, self.settings)
                if not np.isnan(target).all():
                    species = np.flatnonzero(target >= MIN_PRESENT)
                    present.append(np.column_stack([np.full(len(species), len(present)), species, target[species]]))
                    self.places.append((track, start_s))
        return window_probabilities(present, len(present), self.settings.balance) if present else np.zeros(0)

    def draw(self, rng: np.random.Generator) -> tuple[Track, float]:
        """Draw a track and a start time in it. The start is jittered unless the track has fixed windows."""
        track, start_s = self.places[_draw_cumulative(rng, self.cumulative)]
        if track.has_fixed_windows:
            return track, start_s
        return track, np.clip(start_s + rng.uniform(-HOP_S / 2, HOP_S / 2), 0, track.seconds / 2 + start_s / 2)


def union_target(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the target of a mix of two clips. A species is present if in either, and absent if absent in both."""
    highest = np.fmax(first, second)
    return np.where(highest >= MIN_PRESENT, highest, np.maximum(first, second))


def _target_and_mask(target: np.ndarray) -> Example:
    """Split a target in which NaN means unknown into a `target` without NaN and a `known` mask."""
    return {"target": np.nan_to_num(target), "known": np.isfinite(target).astype(np.float32)}


class WaveformDataset(Dataset[Example]):
    """A dataset of soundscape windows as waveforms, for fine-tuning BirdNET. Indexed by (epoch, index)."""

    def __init__(
        self, windows: WindowSampler, front_end: FrontEnd, seed: Seed, transform: WaveformTransform | None = None
    ) -> None:
        self.windows = windows
        self.transform = transform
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
            # Loop a short window, or the level of the mix would drop suddenly at its end.
            other = np.roll(np.resize(other, length), rng.integers(length))
            samples = np.resize(samples, length) + gain * other
            target = union_target(target, other_target)
        samples = padded(samples, length)
        return {"waveform": self.transform(samples, rng) if self.transform else samples, **_target_and_mask(target)}

    def _window(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw a window, and return its normalised samples (fewer at the end of a file) and its target."""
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
        return _normalise_level(samples), target

    def _decoy(self, sound: Sound, start: int, rng: np.random.Generator) -> np.ndarray:
        """Imitate an unknown bird, by shifting the window's pitch far or by adding a synthetic song to it."""
        length = self.front_end.window_samples
        if not (share := self.windows.settings.invented_share) or rng.random() >= share:
            return read_decoy(sound, start, length, rng)
        gain = np.float32(10 ** (rng.uniform(*INVENTED_SNR_DB) / 20))
        ambience = np.resize(read_at_speed(sound, start, length, 1), length)
        return _normalise_level(ambience) + gain * _normalise_level(invented_song(length, self.front_end.rate_hz, rng))


def _normalise_level(samples: np.ndarray) -> np.ndarray:
    return levelled_waveforms(torch.from_numpy(samples)).numpy()


class WindowDataset(Dataset[Example]):
    """A dataset of soundscape windows in `SceneDataset`'s format. `centre` is the teacher's mean embedding."""

    def __init__(
        self,
        windows: WindowSampler,
        reader: MelReader,
        seed: Seed,
        centre: np.ndarray | None,
    ) -> None:
        self.windows = windows
        self.mels = {sound: Mel.of(sound) for sound in dict.fromkeys(track.sound for track, _ in windows.places)}
        self.reader = reader
        self.front_end = front_end = reader.front_end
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
        example = {"power": self._as_at_inference(power.T), **_target_and_mask(target)}
        return example if self.centre is None else {**example, "embedding": embedding}

    def ambience(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """Return the mel power of a random window, as a scene's background, and the species that may be in it."""
        track, start_s = self.windows.places[rng.integers(len(self.windows.places))]
        target, _ = track.target(start_s, start_s + self.front_end.window_s, self.settings)
        # A species that the teacher lacks counts as absent, as it does in a noise clip.
        return _looped(self._read_power(track, start_s, 1, rng)), np.flatnonzero(target >= MIN_PRESENT).tolist()

    def _window(self, rng: np.random.Generator, *, looped: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw a window, and return its augmented mel power (frames, mels), its target and its unit embedding."""
        settings = self.settings
        track, start_s = self.windows.draw(rng)
        speed = np.exp(rng.uniform(-settings.stretch, settings.stretch))
        power = self._read_power(track, start_s, speed, rng)
        if rng.random() < settings.denoise_p:
            power = denoised(power, self.mels[track.sound].floor, rng.uniform(1, 4))
        power = pitched(power, pitch_sources(self.centres_hz, np.exp(rng.uniform(-settings.pitch, settings.pitch))))
        power = levelled(_looped(power) if looped else power, colour(rng, len(self.centres_hz), settings.colour_db))
        target, embedding = track.target(start_s, start_s + speed * self.front_end.window_s, settings)
        if embedding is None or self.centre is None:
            return power, target, np.zeros(0, np.float32)
        embedding = embedding - self.centre
        return power, target, embedding / (np.linalg.norm(embedding) + 1e-9)

    def _read_power(self, track: Track, start_s: float, speed: float, rng: np.random.Generator) -> np.ndarray:
        mel = self.mels[track.sound]
        first = min(start_s * self.front_end.frames_per_s, mel.frames - 1)
        return self.reader.power(mel, (first + speed * np.arange(self.front_end.window_frames)).astype(int), rng)

    def _as_at_inference(self, power: np.ndarray) -> np.ndarray:
        """Fill in the bands above a codec's cut-off if the scaling is `median`, as inference does."""
        power = np.ascontiguousarray(power, np.float32)
        return without_cliffs(power) if self.front_end.scaling == "median" else power


def _looped(power: np.ndarray) -> np.ndarray:
    """Fill the silence past a file's end by repeating the audio, to avoid a sudden drop in level in a mix."""
    if power[-1].any():
        return power
    sounding = len(power) - int(power[::-1].any(axis=1).argmax())
    return power[np.arange(len(power)) % sounding]


class MixedDataset(Dataset[Example]):
    """A dataset of all of an epoch's scenes, plus enough soundscape windows to make up `share` of the total."""

    def __init__(self, scenes: Dataset[Example], per_epoch: int, windows: WindowDataset, share: float) -> None:
        self.scenes = scenes
        self.per_epoch = per_epoch
        self.windows = windows
        self.share = share

    def __len__(self) -> int:
        return round(self.per_epoch / (1 - self.share))

    def __getitem__(self, key: tuple[int, int]) -> Example:
        return (self.scenes if key[1] < self.per_epoch else self.windows)[key]
