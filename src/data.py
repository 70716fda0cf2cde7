"""Training examples and the order that they come in. Every draw derives from seed, fold, epoch and index."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from . import team
from .audio_cache import Sound
from .augment import Noise, draw_crop_start_s
from .errors import UserError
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
    """The keys of every batch of every epoch, as one stream, so that workers do not idle between epochs.

    A batch is shared out between the team, and a process takes its share in `accumulate` parts.
    """

    examples: int
    batch_size: int
    epochs: int
    seed: Seed
    accumulate: int = 1
    first_step: int = 0

    def __post_init__(self) -> None:
        if self.batch_size < 2 * self.accumulate * team.size():
            raise UserError(
                f"batch_size {self.batch_size} does not give two examples to each of {self.accumulate} parts "
                f"(accumulate) in {team.size()} processes. Raise it, or lower those."
            )

    @property
    def starts(self) -> range:
        # A last batch of one would break batch normalisation, so that example sits the epoch out.
        return range(0, self.examples - 1, self.batch_size)

    def __len__(self) -> int:
        return (len(self.starts) * self.epochs - self.first_step) * self.accumulate

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        first_epoch, done = divmod(self.first_step, len(self.starts))
        parts, own = self.accumulate * team.size(), self.accumulate * team.rank()
        for epoch in range(first_epoch, self.epochs):
            order = self.seed.rng(ORDER, epoch).permutation(self.examples)
            for start in self.starts[done if epoch == first_epoch else 0 :]:
                batch = order[start : start + self.batch_size]
                indices = np.resize(batch, max(len(batch), 2 * parts)).tolist()  # a short last one repeats some
                for part in range(own, own + self.accumulate):
                    yield [(epoch, index) for index in indices[part::parts]]


@dataclass(frozen=True)
class Loader:
    """Without a stated number of workers: none on a CPU, where the network wants every core."""

    examples: Dataset[Example]
    batches: Batches
    hardware: Hardware
    workers: int | None = None

    def from_step(self, step: int) -> DataLoader[Any]:
        device, workers = self.hardware.device, self.workers
        if workers is None:
            sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = 0 if device == "cpu" else min(usable_cores() // sharing, MOST_WORKERS)
        batches = replace(self.batches, first_step=step)
        return DataLoader(self.examples, batch_sampler=batches, num_workers=workers, pin_memory=device == "cuda")
