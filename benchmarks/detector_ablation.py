"""Whether blur and branches help: one detector is fine-tuned four ways, on the same photos in the same order.

python benchmarks/detector_ablation.py --data DIR --start RUN --out DIR [--set FIELD=VALUE ...]

Intervals hold 95% of resamplings of the validation photos. Each arm's is of its difference from `neither` on the
same resampling. They leave out the luck of training, as there is one seed.
"""

import argparse
from pathlib import Path

import numpy as np

from fieldmark.detect.evaluation import coco_metrics, detect_all, read_validation
from fieldmark.models.registry import open_detector
from fieldmark.models.run_folder import MANIFEST
from fieldmark.project import load_config, load_paths
from fieldmark.run_detector import train_detector

ARMS = {"neither": (False, False), "blur": (True, False), "branches": (False, True), "both": (True, True)}
COLUMNS = {
    "all birds": (None, None),
    "difficult": (None, "difficult"),
    "covered (synthetic)": ("covered", None),
    "blurred (synthetic)": ("blurred", None),
}
MIN_SCORE = 0.02  # lower boxes hardly move AP, and would make the resampling slow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--start", required=True, help="a run that has seen neither augmentation")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", default="rtdetr_laptop")
    parser.add_argument("--set", nargs="*", default=[])
    parser.add_argument("--resamplings", type=int, default=200)
    options = parser.parse_args()
    labelled, rng = read_validation(options.data), np.random.default_rng(0)
    photos, keys = labelled.photos, list(labelled.categories)
    draws = [np.arange(len(photos)), *rng.integers(len(photos), size=(options.resamplings, len(photos)))]
    values = {}
    for arm, (blur, branches) in ARMS.items():
        changes = [f"weights={options.start}", *options.set, f"augment.blur={blur}", f"augment.branches={branches}"]
        if not (options.out / arm / MANIFEST).is_file():
            train_detector(load_config(options.config, changes), load_paths(options.data), options.out / arm)
        detector = open_detector(options.out / arm)
        found = {
            kind: [each.birds(MIN_SCORE) for each in detect_all(detector, labelled, kind)]
            for kind in (None, "covered", "blurred")
        }
        for column, (kind, flag) in COLUMNS.items():
            figures = (
                coco_metrics([photos[at] for at in draw], [found[kind][at] for at in draw], keys, flag=flag)
                for draw in draws
            )
            values[arm, column] = np.array([(each["ap"], each["ap50"]) for each in figures])
    for at, measure in enumerate(("AP", "AP50")):
        print(f"\n| {measure} | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
        for arm in ARMS:
            cells = []
            for column in COLUMNS:
                own, sign = values[arm, column][:, at], "" if arm == "neither" else "+"
                low, high = np.nanpercentile((own - values["neither", column][:, at] if sign else own)[1:], [2.5, 97.5])
                cells.append(f"{own[0]:.3f} ({low:{sign}.3f} to {high:{sign}.3f})")
            print(f"| {arm} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
