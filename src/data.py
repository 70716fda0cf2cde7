"""Training examples and the order that they come in. Every draw derives from seed, fold, epoch and index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from .audio_cache import Sound
from .augment import Noise, draw_crop_start_s
from .hardware import Hardware
from .machine import usable_cores
from .schema import FrontEnd

Example = dict[str, np.ndarray]
ORDER, EXAMPLE, STEP, START = range(4)  # separate streams of random numbers
MOST_WORKERS = 12


@dataclass(frozen=True)
class Seed:
    value: int
    fold: int | None

    def rng(self, stream: int, first: int = 0, second: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.value, 0 if self.fold is None else self.fold + 1, stream, first, second])


@dataclass(frozen=True)
class Labelled:
    """A sound, its species' column, the columns of others heard in it, and its confidence curve if any."""

    sound: Sound
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    model_labelled: bool = False


class Crops(Dataset[Example]):
    """The published examples: one noisy crop of each recording per epoch. Indexed by (epoch, index)."""

    def __init__(
        self, items: Sequence[Labelled], n_species: int, front_end: FrontEnd, noise: Noise, seed: Seed
    ) -> None:
        self.items, self.n_species, self.front_end, self.noise, self.seed = (items, n_species, front_end, noise, seed)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, key: tuple[int, int]) -> Example:
        item, rng, front_end = self.items[key[1]], self.seed.rng(EXAMPLE, *key), self.front_end
        start_s = draw_crop_start_s(rng, item.sound.samples / front_end.rate_hz, front_end.window_s, item.curve)
        crop = item.sound.read(round(start_s * front_end.rate_hz), front_end.window_samples)
        target = np.zeros(self.n_species, np.float32)
        target[item.label] = 1
        return {"waveform": self.noise(crop, rng), "target": target}


@dataclass(frozen=True)
class Batches:
    """The keys of every batch of every epoch, as one stream, so that workers do not idle between epochs."""

    examples: int
    batch_size: int
    epochs: int
    seed: Seed

    @property
    def starts(self) -> range:
        # A last batch of one would break batch normalisation, so that example sits the epoch out.
        return range(0, self.examples - 1, self.batch_size)

    def __len__(self) -> int:
        return len(self.starts) * self.epochs

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        for epoch in range(self.epochs):
            order = self.seed.rng(ORDER, epoch).permutation(self.examples).tolist()
            for start in self.starts:
                yield [(epoch, index) for index in order[start : start + self.batch_size]]


def make_loader(
    examples: Dataset[Example], batches: Batches, hardware: Hardware, workers: int | None
) -> DataLoader[Any]:
    """Without a stated number of workers: none on a CPU, where the network wants every core."""
    if workers is None:
        workers = 0 if hardware.device == "cpu" else min(usable_cores(), MOST_WORKERS)
    return DataLoader(examples, batch_sampler=batches, num_workers=workers, pin_memory=hardware.device == "cuda")
