"""Whether thresholds that `review` fits on one part of a set reach their precision on the other.

python benchmarks/thresholds.py --model birdnet-2.4 --data DATA/ireland [--precision 0.9 0.8] [--clips 60] [--scans DIR]

The set's labels stand in for a listener, who judges up to so many of each species' windows, spread over the scores.
"""

import argparse
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
from marked_sets import by_name, quiet

from fieldmark.common.species import match
from fieldmark.review.calibration import threshold_rows
from fieldmark.scan import scan_audio
from fieldmark.scan.detections import Findings
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import Verdict

LOWEST_HEARD = 0.1
MIN_SHOWN = 20  # right clips, for a species without a threshold
Window = tuple[int, float, Verdict]  # a species' column, its score, and the verdict that the labels give


def windows_of(findings: Findings, folder: Path) -> list[Window]:
    marked = by_name(folder, findings.species)
    named = list({species for file in marked.values() for species in file.species()})
    columns = dict(zip(named, match(named, findings.species), strict=True))
    windows = []
    for file in findings.files:
        labels = [each for each in marked[file.name].annotations if each.present]
        for start_s, end_s, column, score, _ in findings.windows(file, LOWEST_HEARD).tolist():
            is_right = any(
                columns[each.species] == column and each.start_s < end_s and start_s < each.end_s for each in labels
            )
            word = "right" if is_right else "wrong"
            windows.append((column, score, Verdict(file.content, start_s, end_s, findings.species[column], word)))
    return windows


def heard(windows: list[Window], clips: int, rng: np.random.Generator) -> list[Verdict]:
    """Let the bands of scores take turns, as a report does."""
    turns = Counter()
    ranked = []
    for at in rng.permutation(len(windows)):
        column, score, _ = windows[at]
        turns[column, int(10 * score)] += 1
        ranked.append((turns[column, int(10 * score)], rng.random(), at))
    taken = Counter()
    verdicts = []
    for *_, at in sorted(ranked):
        column, _, verdict = windows[at]
        taken[column] += 1
        verdicts += [verdict] * (taken[column] <= clips)
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--precision", type=float, nargs="+", default=[0.9, 0.8, 0.7])
    parser.add_argument("--clips", type=int, default=60)
    parser.add_argument("--scans", type=Path, default=Path("output/threshold_scans"))
    options = parser.parse_args()
    quiet()
    windows = {}
    for part in ("labelled", "test"):
        scan_audio([options.data / part], options.model, options.scans / part)
        with open_store(options.scans / part) as store:
            windows[part] = windows_of(Findings(store, store.read_settings()), options.data / part)
    for fitted, measured in permutations(windows):
        for wanted in options.precision:
            with open_store(options.scans / fitted) as store:
                verdicts = heard(windows[fitted], options.clips, np.random.default_rng(0))
                findings = Findings(store, store.read_settings(), unstored=verdicts)
                rows = list(threshold_rows(list(findings.judged_windows()), findings, wanted))
            kinds = Counter("threshold" if isinstance(row[1], float) else row[1] or "cannot say yet" for row in rows)
            print(f"For {wanted}, fitted on {fitted}, {len(rows)} species: {dict(kinds)}")
            for code, threshold, _, hits, _, name, note, *_ in rows:
                if isinstance(threshold, float):
                    others = (each for _, score, each in windows[measured] if score >= threshold)
                    right = [each.verdict == "right" for each in others if each.species.code == code]
                    print(f"  {name} from {threshold}: {sum(right)} of {len(right)} are right in {measured}")
                elif hits >= MIN_SHOWN and wanted == options.precision[0]:
                    print(f"  {name}: {note}")


if __name__ == "__main__":
    main()
