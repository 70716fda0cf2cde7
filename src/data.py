"""The training data: folds, datasets and the loader. Every draw derives from seed, fold, epoch and index."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold
from torch.utils.data import DataLoader, Dataset

from .augment import Noise, draw_crop_start_s
from .common import distributed
from .common.hardware import Hardware
from .common.logging import log
from .common.machine import usable_cores
from .common.recordings import Collection, Recording
from .common.species import Species, folded
from .errors import UserError, some
from .media import audio_cache
from .media.audio_cache import Sound
from .schema import FrontEnd

# --- Datasets, batches and the loader


Example = dict[str, np.ndarray]
ORDER, EXAMPLE, STEP, START = range(4)  # separate streams of random numbers
MAX_WORKERS = 12


@dataclass(frozen=True)
class Seed:
    value: int
    fold: int | None

    def rng(self, stream: int, first: int = 0, second: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.value, 0 if self.fold is None else self.fold + 1, stream, first, second])


@dataclass(frozen=True)
class Labelled:
    """A sound, its species' column, the columns of others in it, and its confidence curve if any."""

    sound: Sound
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    model_labelled: bool = False
    also: tuple[int, ...] = ()


@dataclass(frozen=True)
class Negative:
    """A sound without any of the species: all through, or in the crops from each second at which `curve` is 1."""

    sound: Sound
    curve: np.ndarray | None = None


class CropDataset(Dataset[Example]):
    """The published examples: one noisy crop of each recording per epoch. Indexed by (epoch, index).

    With a `negative_share`, that share of an epoch is crops of `negatives`, drawn at random.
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

    def __len__(self) -> int:
        return round(len(self.items) / (1 - self.negative_share))

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        target = np.zeros(self.n_species, np.float32)
        item: Labelled | Negative
        if key[1] < len(self.items):
            item = self.items[key[1]]
            target[[item.label, *item.also]] = 1
        else:
            item = self.negatives[int(rng.integers(len(self.negatives)))]
        front_end = self.front_end
        start_s = draw_crop_start_s(rng, item.sound.samples / front_end.rate_hz, front_end.window_s, item.curve)
        crop = item.sound.read(round(start_s * front_end.rate_hz), front_end.window_samples)
        return {"waveform": self.noise(crop, rng), "target": target}


@dataclass(frozen=True)
class Batches:
    """The keys of every batch of every epoch, as one stream, so that workers do not idle between epochs.

    A batch is shared out between the processes, and a process takes its share in `accumulate` parts.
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
        # A last batch of one would break batch normalisation, so that example sits the epoch out.
        return range(0, self.examples - 1, self.batch_size)

    def __len__(self) -> int:
        return (len(self.starts) * self.epochs - self.first_step) * self.accumulate

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        first_epoch, done = divmod(self.first_step, len(self.starts))
        parts = self.accumulate * distributed.world_size()
        own = self.accumulate * distributed.rank()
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
        device = self.hardware.device
        workers = self.workers
        if workers is None:
            sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = 0 if device == "cpu" else min(usable_cores() // sharing, MAX_WORKERS)
        batches = replace(self.batches, first_step=step)
        return DataLoader(self.examples, batch_sampler=batches, num_workers=workers, pin_memory=device == "cuda")


# --- A collection made ready to train on: decoded, with what could not be read set aside


MAX_PROBLEMS_SHOWN = 10
NO_FILE = "it is listed, but there is no such file"


@dataclass(frozen=True)
class Corpus:
    """`items` lines up with `recordings`. `problems` are rows of file, `skipped` or `partial`, and cause."""

    species: tuple[Species, ...]
    recordings: list[Recording]
    items: list[Labelled]
    noise: list[Sound]
    problems: list[tuple[str, str, str]]
    negatives: list[Labelled]


def decode(
    files: Sequence[Path], rate_hz: int, cache: Path, missing: Sequence[str] = ()
) -> tuple[dict[Path, Sound], list[tuple[str, str, str]]]:
    """The files that can be read, and the problems, which are warned of. `missing` are listed without a file."""
    sounds, failures = audio_cache.prepare(files, rate_hz, cache)
    problems = [(name, "skipped", NO_FILE) for name in missing]
    problems += [(str(path), "skipped", cause) for path, cause in failures.items()]
    problems += [(str(path), "partial", sound.problem) for path, sound in sounds.items() if sound.problem]
    for file, status, cause in problems[:MAX_PROBLEMS_SHOWN]:
        log.warning(f"{'left out' if status == 'skipped' else 'used with care:'} {file}: {cause}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        log.warning(f"{len(problems):,} files in all had problems; a run lists them in skipped.csv")
    return sounds, problems


def prepare_corpus(
    collection: Collection, rate_hz: int, cache: Path, curves: Mapping[str, np.ndarray], *, warn_of_absent: bool = True
) -> Corpus:
    listed = (*collection.recordings, *collection.negatives)
    files = [recording.path for recording in listed if recording.path]
    missing = [recording.key for recording in listed if recording.path is None]
    sounds, problems = decode([*files, *collection.noise], rate_hz, cache, missing)
    columns = {species.code: column for column, species in enumerate(collection.species)}
    recordings = []
    items = []
    for each in collection.recordings:
        if each.path and each.path in sounds:
            secondary = tuple(columns[code] for code in each.secondary if code in columns)
            recordings.append(each)
            also = tuple(columns[code] for code in each.also)
            curve = curves.get(each.key)
            items.append(Labelled(sounds[each.path], columns[each.code], secondary, curve, each.model_labelled, also))
    if sum(not recording.extra for recording in recordings) < 2:
        raise UserError(
            "Fewer than two recordings could be read. Each belongs at <audio folder>/<species code>/<file name>, "
            f"such as {collection.recordings[0].key}.wav."
        )
    if warn_of_absent and (
        silent := columns.keys() - {code for each in recordings for code in (each.code, *each.also)}
    ):
        log.warning(f"no recordings, so the model will not learn: {some(sorted(silent))}")
    noise = [sounds[path] for path in collection.noise if path in sounds]
    negatives = [
        Labelled(sounds[each.path], columns[each.code]) for each in collection.negatives if each.path in sounds
    ]
    return Corpus(collection.species, recordings, items, noise, problems, negatives)


# --- Cross-validation folds


NEVER_VALIDATED = -1


def assign_folds(recordings: Sequence[Recording], n_folds: int, seed: int, *, by_recordist: bool) -> np.ndarray:
    """Each recording's fold, stratified by species.

    Extra recordings are never validated on. Nor is a species' only recording, or only recordist, so that
    every network has trained on every species.
    """
    codes = np.array([recording.code for recording in recordings])
    groups = np.array([(by_recordist and folded(each.recordist)) or each.key for each in recordings])
    main = np.flatnonzero([not recording.extra for recording in recordings])
    folds = np.full(len(recordings), NEVER_VALIDATED)
    if len(set(groups[main])) >= n_folds:
        if by_recordist and len(set(groups[main])) < len(main):
            folds[main] = _by_group(codes[main], groups[main], n_folds, seed)
        else:
            folds[main] = dealt_folds(codes[main], n_folds, seed)
    for code in np.unique(codes):
        if len(set(folds[codes == code])) == 1:
            folds[codes == code] = NEVER_VALIDATED
    if not set(range(n_folds)) <= set(folds):
        what = "recordists" if by_recordist else "recordings"
        raise UserError(f"There are too few {what} for {n_folds} folds. Lower n_folds, or --set folds=none.")
    return folds


def dealt_folds(codes: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Dealt like cards. scikit-learn's splitter refuses a collection in which every species is small."""
    order = np.lexsort((np.random.default_rng(seed).random(len(codes)), codes))
    return np.argsort(order) % n_folds


def _by_group(codes: np.ndarray, groups: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    if np.unique(codes, return_counts=True)[1].max() < n_folds:
        return np.unique(groups, return_inverse=True)[1] % n_folds
    folds = np.empty(len(codes), int)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = StratifiedGroupKFold(n_folds, shuffle=True, random_state=seed).split(codes, codes, groups)
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return folds
