"""The size of `birdclef`'s cache, and the speed of its loader on one core.

python benchmarks/birdclef_speed.py RECORDINGS SOUNDSCAPES

RECORDINGS is a data folder, and SOUNDSCAPES a folder of labelled ones. The cache is scaled to BirdCLEF 2026.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader

from fieldmark import load_config, load_paths
from fieldmark.common.machine import keep_freed_memory
from fieldmark.corpus.recordings import prepare_corpus, survey_collection
from fieldmark.corpus.soundscape_files import find_soundscapes
from fieldmark.corpus.soundscapes import prepare_soundscapes
from fieldmark.data import Batches, Seed
from fieldmark.formats.training_data import read_collection
from fieldmark.media.cache import Cache
from fieldmark.training.recipes import recipe_of

HOURS, MAX_GB, MIN_EXAMPLES_PER_S = 344, 25, 600


def main(recordings: str, soundscapes: str, cache: Cache) -> None:
    config = load_config("birdclef", [f"labelled={soundscapes}", "scenes.per_epoch=1920"])
    collection = read_collection(load_paths(recordings), extra="auto", needs_noise=False)
    corpus = prepare_corpus(collection, survey_collection(collection, config, cache))
    hours = (
        sum(sound.samples / sound.rate_hz for sound in (*corpus.noise, *(item.sound for item in corpus.items))) / 3600
    )
    size_gb = sum(file.stat().st_size for file in cache.folder.rglob("*.*")) / 1e9 * HOURS / hours
    files = find_soundscapes(config, Path(recordings), corpus.species)
    tracks = prepare_soundscapes(config, files, corpus.species, None, cache).tracks
    seed = Seed(0, None)
    examples, count, _ = recipe_of(config, corpus, None, cache).dataset_and_loss(corpus.items, seed, 1, tracks)
    torch.set_num_threads(1)
    keep_freed_memory()
    speeds = []
    with threadpool_limits(1):
        for _ in range(3):
            began = time.process_time()
            made = sum(
                len(batch["target"]) for batch in DataLoader(examples, batch_sampler=Batches(count, 64, 1, seed))
            )
            speeds.append(made / (time.process_time() - began))
    print(f"cache for {HOURS} hours  {size_gb:.1f} GB (target under {MAX_GB})")
    print(f"one loader worker    {sorted(speeds)[1]:.0f} examples per CPU second (target {MIN_EXAMPLES_PER_S})")
    if size_gb > MAX_GB or sorted(speeds)[1] < MIN_EXAMPLES_PER_S:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(*sys.argv[1:], Cache(Path(folder)))
