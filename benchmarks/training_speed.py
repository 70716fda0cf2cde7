"""Training speed beside the original solution's way of working, on the same network and recordings.

python benchmarks/training_speed.py --data DIR [--config NAME] [--set FIELD=VALUE]

Both sides use one thread and load in the training process, so CPU time holds all of their work. They
take turns, so that a busy machine slows both. On a GPU they get equal workers and are timed by the clock.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_all_start_methods, get_context, set_start_method

import librosa
import numpy as np
import soundfile
import torch
from threadpoolctl import threadpool_limits
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, Dataset

from fieldmark.augment import Noise, union_mixup
from fieldmark.common.hardware import Hardware, choose_hardware
from fieldmark.common.logging import log
from fieldmark.corpus.recordings import Corpus, prepare_corpus, survey_collection
from fieldmark.data import Batches, Loader, Seed
from fieldmark.formats.training_data import read_collection
from fieldmark.media.cache import Cache
from fieldmark.model_zoo import AudioNetwork
from fieldmark.project import load_config, load_paths
from fieldmark.schema import AudioConfig
from fieldmark.train import Schedule, fit
from fieldmark.training.recipes import CropRecipe

MIN_RATIO, MIN_LOADER_CLIPS_PER_S = 2.0, 300
SEED = Seed(0, None)


class WholeFiles(Dataset):
    """The original's loader: read the whole WAV, crop it, add noise, and make the picture with librosa."""

    def __init__(self, config: AudioConfig, corpus: Corpus) -> None:
        self.front_end, self.corpus = config.front_end, corpus
        self.noise = Noise(config.augment, [sound.wav for sound in corpus.noise], config.front_end.rate_hz)

    def __getitem__(self, key: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        item, rng, front_end = self.corpus.items[key[1]], np.random.default_rng(key), self.front_end
        samples, rate_hz = soundfile.read(item.sound.wav)
        start = rng.integers(max(len(samples) - front_end.window_samples, 0) + 1)
        crop = librosa.util.fix_length(samples[start:], size=front_end.window_samples).astype(np.float32)
        power = librosa.feature.melspectrogram(
            y=self.noise(crop, rng),
            sr=rate_hz,
            n_mels=front_end.n_mels,
            fmin=front_end.fmin_hz,
            fmax=front_end.fmax_hz,
            pad_mode="reflect",
        )
        decibels = librosa.power_to_db(power)
        grey = (255 * (decibels - decibels.min()) / max(np.ptp(decibels), 1e-6)).astype(np.uint8)
        target = np.eye(len(self.corpus.species), dtype=np.float32)[item.label]
        return np.stack([grey] * 3).astype(np.float32) / 255, target


def train_original(
    config: AudioConfig, corpus: Corpus, hardware: Hardware, batches: Batches, mark: Callable[[], dict]
) -> None:
    network = AudioNetwork(config, len(corpus.species)).to(hardware.device)
    optimizer, rng = torch.optim.Adam(network.parameters()), np.random.default_rng(0)
    stream = iter(Loader(WholeFiles(config, corpus), batches, hardware).from_step(0))
    for _ in range(batches.epochs):
        for batch in islice(stream, len(batches.starts)):
            pictures, targets = (part.to(hardware.device) for part in batch)
            if rng.random() < config.augment.mixup_p:
                pictures, targets = union_mixup(pictures, targets, torch.randperm(len(targets)), rng.beta(5, 5))
            loss = binary_cross_entropy_with_logits(network.head(network.backbone(pictures)), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        mark()


def train_ours(
    config: AudioConfig, corpus: Corpus, hardware: Hardware, batches: Batches, mark: Callable[[], dict]
) -> None:
    network = AudioNetwork(config, len(corpus.species)).on(hardware.device)
    examples, _, objective = CropRecipe(config, corpus).dataset_and_loss(corpus.items, SEED, network.features)
    schedule = Schedule(epochs=batches.epochs, steps_per_epoch=len(batches.starts), learning_rate=1e-3, warmup=0)
    loader = Loader(examples, batches, hardware)
    fit(network, objective, loader, schedule, mark, hardware=hardware, seed=SEED)


def clips_per_s(trainer: Callable, config: AudioConfig, corpus: Corpus) -> float:
    """Runs in a process of its own, so that neither side inherits the other's memory settings."""
    log.disabled, hardware, marks = True, choose_hardware(config.device, config.precision), []
    torch.set_num_threads(1)
    on_cpu = hardware.device == "cpu"
    clock = time.process_time if on_cpu else time.perf_counter
    steps = 1 if on_cpu else len(corpus.items) // config.batch_size
    batches = Batches(steps * config.batch_size, config.batch_size, 4 if on_cpu else 60, SEED)
    with threadpool_limits(1):
        trainer(config, corpus, hardware, batches, lambda: marks.append(clock()) or {})
    warm = len(marks) // 4 - 1  # the first quarter pays for compiling, and lives on prefetched batches
    return batches.examples * (len(marks) - 1 - warm) / (marks[-1] - marks[warm])


def loader_clips_per_s(config: AudioConfig, corpus: Corpus) -> float:
    examples, count, _ = CropRecipe(config, corpus).dataset_and_loss(corpus.items, SEED, 0)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for _ in range(2):  # the first pass warms the disk cache
            began = time.process_time()
            loader = DataLoader(examples, batch_sampler=Batches(count, config.batch_size, 3, SEED))
            clips = sum(len(batch["target"]) for batch in loader)
    return clips / (time.process_time() - began)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--config", default="resnet18_cornell")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args(arguments)
    config, paths = (replace(load_config(options.config, options.set), pretrained=False), load_paths(options.data))
    collection = read_collection(paths, extra=config.extra, needs_noise=True)
    corpus = prepare_corpus(collection, survey_collection(collection, config, Cache(paths.cache)))
    hardware = choose_hardware(config.device, config.precision)

    speeds: dict[Callable, list[float]] = {train_original: [], train_ours: []}
    for trainer in [*speeds] * options.turns:
        with ProcessPoolExecutor(1, get_context("spawn"), initializer=use_default_workers) as pool:
            speeds[trainer].append(pool.submit(clips_per_s, trainer, config, corpus).result())
    original, ours = (float(np.median(each)) for each in speeds.values())
    loader = loader_clips_per_s(config, corpus)
    unit = "CPU second" if hardware.device == "cpu" else "second"
    print(f"{config.backbone}, batches of {config.batch_size}, {hardware}, torch {torch.__version__}")
    print(f"the original's way  {original:8.1f} clips per {unit}")
    print(f"fieldmark           {ours:8.1f} clips per {unit}: {ours / original:.2f} times (target {MIN_RATIO:g})")
    print(f"one loader worker   {loader:8.1f} clips per CPU second (target {MIN_LOADER_CLIPS_PER_S})")
    if ours / original < MIN_RATIO or loader < MIN_LOADER_CLIPS_PER_S:
        sys.exit("A target was missed.")


def use_default_workers() -> None:
    """A spawned process would spawn its loader workers too, which training on this system does not."""
    set_start_method(get_all_start_methods()[0], force=True)


if __name__ == "__main__":
    main(sys.argv[1:])
