"""What each technique adds to `laptop_field` on real soundscapes, on equal, short schedules.

python benchmarks/field_ablation.py --data DIR --teacher MODEL [--unlabelled DIR] [--clips N] [--only NAME ...]

A third of the labelled files in DIR is held out: another third for each seed. Finished runs in --out are reused.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

from fieldmark.common.logging import log
from fieldmark.models.run_folder import MANIFEST, open_run
from fieldmark.project import load_config, load_paths
from fieldmark.run_audio import train_audio

SEEDS = (1, 2)
METRICS = ("macro_auc", "cmap", "file_cmap")
VARIANTS = {
    "plain": [],
    "attention": ["head=attention"],
    "focal": ["loss=focal"],
    "soft_auc": ["loss=soft_auc"],
    "spec_augment": ["time_mask=0.15", "frequency_mask=0.1"],
    "cosine": ["schedule=cosine"],
    "weight_averaging": ["weight_averaging=0.2"],
    "no_teacher": ["teacher=none", "unlabelled=none"],
    "no_mixing": ["soundscapes.mix_p=0"],
    "two_rounds": ["rounds=2"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--unlabelled", default="none")
    parser.add_argument("--clips", type=int, default=6400, help="how many examples a network trains on")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--out", type=Path, default=Path("output/field_ablation"))
    options = parser.parse_args()
    log.setLevel(logging.ERROR)
    shared = [f"teacher={options.teacher}", f"unlabelled={options.unlabelled}", "n_folds=3", "folds=0", "epochs=1"]
    print(f"{'':<18}" + "".join(f"{f'{metric}: mean (each seed)':<32}" for metric in METRICS))
    for name in options.only:
        results = []
        for seed in SEEDS:
            changes = [*shared, f"soundscapes.per_epoch={options.clips}", f"seed={seed}", *VARIANTS[name]]
            if not ((run := options.out / f"{name}_{seed}") / MANIFEST).is_file():
                train_audio(load_config("laptop_field", changes), load_paths(options.data), run)
            results.append(open_run(run).metrics)
        columns = [[result[metric] for result in results] for metric in METRICS]
        cells = [f"{np.mean(values):.3f} ({', '.join(f'{value:.3f}' for value in values)})" for values in columns]
        print(f"{name:<18}" + "".join(f"{cell:<32}" for cell in cells).rstrip(), flush=True)


if __name__ == "__main__":
    main()
