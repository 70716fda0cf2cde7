"""What each idea of the published Cornell solution adds to `finetune`, with two seeds.

python benchmarks/finetune_ablation.py --data birds34 [--backbone FILE] [--seeds 1 2] [--only NAME ...] [--out DIR]

Each variant is one fold's network, trained without one idea. The post-processing rows use the complete recipe's scores.
The data is laid out like Cornell's, with a solution, and with real soundscapes in field_solution.csv for false alarms.
Finished variants in --out are reused.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from marked_sets import quiet

from fieldmark.evaluate import LabelledScores, compute_metrics, predict_labelled
from fieldmark.export.job import export_model
from fieldmark.project import load_config, load_paths
from fieldmark.run_audio import train_audio

COMPLETE = "complete"
VARIANTS = {
    COMPLETE: [],
    "no_gaussian_noise": ["augment.gaussian_p=0"],
    "no_background_noise": ["augment.background_p=0"],
    "no_mixup": ["augment.mixup_p=0"],
    "no_confidence_crops": ["confidence_from=none"],
    "no_negatives": ["negative_share=0"],
}
NO_LIMIT = 10_000
POSTPROCESSING = {
    "threshold_alone": {"neighbour_sum": False, "top_n": NO_LIMIT},
    "threshold_and_top_n": {"neighbour_sum": False},
    "threshold_and_neighbours": {"neighbour_sum": True, "top_n": NO_LIMIT},
    "all_three_steps": {"neighbour_sum": True},
    "all_three_at_0.5": {"neighbour_sum": True, "threshold": 0.5},
}


def figures(test: LabelledScores, field: LabelledScores, changes: dict[str, object]) -> list[float]:
    """Return F1 and cmAP on the test soundscapes, and the share of false alarms in the real ones."""
    results = []
    for scored in (test, field):
        settings = replace(scored.ensemble.postprocess, **changes)
        thresholds = np.full(len(scored.ensemble.species), settings.threshold)
        ensemble = replace(scored.ensemble, postprocess=settings, thresholds=thresholds)
        results.append(compute_metrics(scored, scored.answers(ensemble)))
    return [results[0]["row_f1"], results[0]["cmap"], results[1]["false_alarm_share"]]


def measure(name: str, seed: int, options: argparse.Namespace) -> dict[str, list[float]]:
    folder = options.out / f"{name}_{seed}"
    if not (result := folder / "figures.json").is_file():
        changes = [f"backbone={options.backbone}", "folds=0", f"seed={seed}", *VARIANTS[name]]
        train_audio(load_config("finetune", changes), load_paths(options.data), folder / "run", overwrite=True)
        export_model(folder / "run", export := folder / "export", overwrite=True)
        test, field = (
            predict_labelled(
                [export], options.data, labels=labels, label_column=None, species_list=None, changes=None, device="cpu"
            )
            for labels in (None, options.data / "field_solution.csv")
        )
        rows = {name: {}, **(POSTPROCESSING if name == COMPLETE else {})}
        result.write_text(json.dumps({row: figures(test, field, changes) for row, changes in rows.items()}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--backbone", default="birdnet-2.4")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--out", type=Path, default=Path("output/finetune_ablation"))
    options = parser.parse_args()
    quiet()
    print(f"{'each seed':<28}{'F1':<16}{'cmAP':<16}false alarms")
    for name in options.only:
        results = [measure(name, seed, options) for seed in options.seeds]
        for row in results[0]:
            columns = np.transpose([each[row] for each in results])
            cells = [" ".join(f"{value:.3f}" for value in seeds) for seeds in columns]
            print(f"{row:<28}" + "".join(f"{cell:<16}" for cell in cells).rstrip(), flush=True)


if __name__ == "__main__":
    main()
