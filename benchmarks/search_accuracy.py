"""How well `search` ranks the files of a set's `test/`, from three clips of each species.

python benchmarks/search_accuracy.py --model birdnet-2.4 --data SET

The clips are the first windows of the three files of `labelled/` in which the species is marked longest.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from marked_sets import MIN_FILES, TestPart, by_name, quiet
from sklearn.metrics import average_precision_score

from fieldmark.adapt.search import MAX_TOP, search_scan
from fieldmark.common.species import Species, lacking

N_CLIPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    quiet()
    precisions = {}
    with TemporaryDirectory() as name:
        scan = Path(name, "scan")
        test = TestPart(arguments.data / "test", arguments.model, scan)
        seconds = defaultdict[Species, Counter](Counter)
        for file in by_name(arguments.data / "labelled", test.species).values():
            for label in (each for each in file.annotations if each.present):
                seconds[label.species][file.path] += label.end_s - label.start_s
        for species, of_file in seconds.items():
            truth = [species in test.marked[name].species() for name in test.names]
            if len(of_file) < N_CLIPS or sum(truth) < MIN_FILES:
                continue
            clips = [f"{path}@0" for path, _ in of_file.most_common(N_CLIPS)]
            matches = search_scan(scan, clips, scan / "found.csv", top=MAX_TOP)
            best = {match.file.name: match.similarity for match in reversed(matches)}
            precisions[species] = average_precision_score(truth, [best[name] for name in test.names])
    new = lacking(list(precisions), test.species)
    known = [precision for species, precision in precisions.items() if species not in new]
    print(f"{arguments.data.name}: mean AP {np.mean([*precisions.values()]):.3f} over {len(precisions)} species")
    print(f"{arguments.data.name}: mean AP {np.mean(known):.3f} over the {len(known)} that the model knows")


if __name__ == "__main__":
    main()
