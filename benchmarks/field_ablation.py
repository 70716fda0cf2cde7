"""What each technique adds to `laptop_field` on real soundscapes, on equal schedules.

python benchmarks/field_ablation.py --model birdnet-2.4 --data SET... [--clips N] [--only NAME ...] [--jobs N]

A SET has `labelled/`, and perhaps `unlabelled/`. Each seed holds out another third of the labelled files, which neither
the network nor its teacher sees: that is --model, adapted to the rest. Finished runs in --out are reused.
"""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from fieldmark.adapt.job import adapt_model
from fieldmark.common.logging import log
from fieldmark.corpus.folds import soundscape_folds
from fieldmark.corpus.soundscape_files import find_soundscapes
from fieldmark.models.registry import recognise
from fieldmark.models.run_folder import MANIFEST, open_run
from fieldmark.project import load_config, load_paths
from fieldmark.run_audio import train_audio

SEEDS = (1, 2)
METRICS = ("macro_auc", "cmap", "file_cmap")
PLAIN = ["loss=bce", "schedule=linear", "weight_averaging=0"]
VARIANTS = {
    "plain": [],
    "attention": ["head=attention"],
    "focal": ["loss=focal"],
    "soft_auc": ["loss=soft_auc"],
    "softened": ["loss=softened"],
    "spec_augment": ["time_mask=0.15", "frequency_mask=0.1"],
    "cosine": ["schedule=cosine"],
    "weight_averaging": ["weight_averaging=0.2"],
    "two_rounds": ["rounds=2"],
}


@dataclass(frozen=True)
class Split:
    data: Path
    seed: int
    out: Path

    @property
    def changes(self) -> list[str]:
        return ["n_folds=3", "folds=0", f"seed={self.seed}"]

    @property
    def folder(self) -> Path:
        return self.out / f"{self.data.name}_{self.seed}"

    def prepare(self, model: str) -> None:
        """The teacher, and its scores in the cache, so that the runs do not each make them."""
        log.setLevel(logging.ERROR)
        if not recognise(teacher := self.folder / "teacher"):
            config = load_config("laptop_field", self.changes)
            files = find_soundscapes(config, labelled := self.data / "labelled")
            for file, fold in zip(files, soundscape_folds(files, config), strict=True):
                for part in file.path.parent.glob(f"{file.path.stem}.*") if fold else ():
                    (link := self.folder / "rest" / part.relative_to(labelled)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    link.unlink(missing_ok=True)
                    link.symlink_to(part.resolve())
            adapt_model(model, teacher, data=[self.folder / "rest"], device="cpu")
        self.train("cached", [], clips=64)

    def train(self, name: str, changes: list[str], clips: int) -> list[float]:
        log.setLevel(logging.ERROR)
        archive = self.data / "unlabelled"
        shared = [f"teacher={self.folder / 'teacher'}", f"unlabelled={archive if archive.is_dir() else 'none'}"]
        shared += [*self.changes, *PLAIN, "workers=0", "epochs=1", f"soundscapes.per_epoch={clips}"]
        if not ((run := self.folder / name) / MANIFEST).is_file():
            train_audio(load_config("laptop_field", shared + changes), load_paths(self.data / "labelled"), run)
        return [open_run(run).metrics[metric] for metric in METRICS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--clips", type=int, default=19_200, help="how many examples a network trains on")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--jobs", type=int, default=1, help="how many networks train at once")
    parser.add_argument("--out", type=Path, default=Path("output/field_ablation"))
    options = parser.parse_args()
    splits = [Split(data, seed, options.out) for data in options.data for seed in SEEDS]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        list(pool.map(Split.prepare, splits, [options.model] * len(splits)))
        runs = {
            (name, split): pool.submit(split.train, name, VARIANTS[name], options.clips)
            for name in options.only
            for split in splits
        }
        print(f"{'':<28}" + "".join(f"{f'{metric}: mean (each seed)':<30}" for metric in METRICS).rstrip())
        for name in options.only:
            for data in options.data:
                columns = np.transpose([runs[name, split].result() for split in splits if split.data == data])
                cells = [f"{seeds.mean():.3f} ({', '.join(f'{each:.3f}' for each in seeds)})" for seeds in columns]
                print(f"{name:<18}{data.name:<10}" + "".join(f"{cell:<30}" for cell in cells).rstrip(), flush=True)


if __name__ == "__main__":
    main()
