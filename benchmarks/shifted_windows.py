"""What shifted windows add on labelled soundscapes, and what they cost.

python benchmarks/shifted_windows.py --model MODEL --data DIR [--shift 2.5]

Use a model that did not train on them. The ranges are the middle 90% of bootstrap samples of the files.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from fieldmark.common import metrics
from fieldmark.evaluate import predict_labelled
from fieldmark.infer import Blending

RESAMPLES = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--shift", type=float, default=2.5)
    arguments = parser.parse_args()

    variants = {}
    for name, shift_s in (("plain", None), ("shifted", arguments.shift)):
        began = time.process_time()
        scored = predict_labelled(
            [arguments.model],
            arguments.data,
            labels=None,
            label_column=None,
            species_list=None,
            changes={"smoothing": 0, "file_context": 0},
            device="cpu",
            blended=Blending(shift_s=shift_s),
        )
        print(f"{name}: {time.process_time() - began:.0f} CPU s")
        present = scored.truth.any(axis=0)
        variants[name] = scored.answers(scored.ensemble).probabilities[:, present]
        if shift_s is None:  # shifts also mix in a row's neighbours, which smoothing does for nothing
            smoothing = replace(scored.ensemble, postprocess=replace(scored.ensemble.postprocess, smoothing=0.2))
            variants["smoothing 0.2"] = scored.answers(smoothing).probabilities[:, present]

    truth = scored.truth[:, present]
    files = [np.flatnonzero(scored.file_of_row == file) for file in np.unique(scored.file_of_row)]
    draws = np.random.default_rng(0).integers(len(files), size=(RESAMPLES, len(files)))
    samples = [np.concatenate([files[at] for at in draw]) for draw in draws]
    print(f"{len(truth)} rows of {len(files)} files, {present.sum()} species")
    for metric in (metrics.macro_auc, metrics.cmap):
        resampled = {name: [metric(truth[at], values[at]) for at in samples] for name, values in variants.items()}
        for name, values in variants.items():
            low, high = np.percentile(np.subtract(resampled[name], resampled["plain"]), [5, 95])
            print(f"{metric.__name__:<10}{name:<15}{metric(truth, values):.4f}  gain {low:+.4f} to {high:+.4f}")


if __name__ == "__main__":
    main()
