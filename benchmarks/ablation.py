"""What each technique of the `laptop` recipe adds, on equal, short schedules.

python benchmarks/ablation.py --data DIR --teacher FILE [--epochs N] [--out DIR]

DIR is laid out like Cornell's data, with extra recordings and a solution. Finished runs in --out are reused.
"""

import argparse
from pathlib import Path

from fieldmark.common.storage import read_json
from fieldmark.evaluate import METRICS, evaluate_models
from fieldmark.project import load_config, load_paths
from fieldmark.run_audio import train_audio
from fieldmark.training.pseudo_label import write_pseudo_labels

VOICE_CHANGES = ("denoise_p", "mask_p", "pitch", "stretch", "colour_db", "reverb_p", "bandwidth_p")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("output/ablation"))
    options = parser.parse_args()
    clips = options.out / "clips"
    variants = {
        "laptop": [],
        "no_focus": ["scenes.focus=0"],
        "no_voice_changes": [f"scenes.{field}=0" for field in VOICE_CHANGES],
        "no_decoys": ["scenes.decoy_p=0"],
        "no_softmax": ["scenes.softmax_weight=0"],
        "mean_pooling": ["pooling=mean"],
        "teacher": [f"teacher={options.teacher}"],
        "no_extra": ["extra=false"],
        "extra_as_pseudo_labels": ["extra=false", f"pseudo_labels={clips}"],
    }
    lines = [f"{'':<24}{'cmAP':>7}{'AUC':>7}"]
    for name, changes in variants.items():
        run = options.out / name
        if name == "extra_as_pseudo_labels" and not clips.exists():
            # The labeller is the one run that has never seen these recordings' labels.
            write_pseudo_labels([options.data / "extra_audio"], [options.out / "no_extra"], clips, min_score=0.4)
        if not (run / "run.json").is_file():
            train_audio(load_config("laptop", [f"epochs={options.epochs}", *changes]), load_paths(options.data), run)
        if not (result := run / "evaluation" / METRICS).is_file():
            evaluate_models([run], options.data, result.parent)
        figures = read_json(result)
        lines.append(f"{name:<24}{figures['cmap']:>7.3f}{figures['macro_auc']:>7.3f}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
