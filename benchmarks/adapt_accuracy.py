"""What adapting to a set's `labelled/` gains on its `test/`: with 5, 15 and all minutes, and on a site left out.

python benchmarks/adapt_accuracy.py --model birdnet-2.4 --data SET [--draws 3]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from marked_sets import TestPart, by_name, quiet

from fieldmark.adapt.examples import Classes, Examples, embed_files, join
from fieldmark.adapt.fitting import fit_and_measure
from fieldmark.models.base import Head
from fieldmark.models.registry import open_model

MINUTES = (5, 15)


def adapted_to(examples: Examples, classes: Classes, test: TestPart) -> np.ndarray:
    """The test files' scores. Species that these examples do not mark stay as they were, as in `adapt`."""
    marked = np.flatnonzero((examples.labels == 1).any(axis=0))
    own = Classes([classes.species[column] for column in marked], [], test.species)
    columns = [classes.species.index(species) for species in own.species]
    narrowed = {"labels": examples.labels[:, columns], "probabilities": examples.probabilities[:, columns]}
    correction, _ = fit_and_measure(Examples(**vars(examples) | narrowed), own)
    return test.file_scores(Head((*test.species, *own.new), (correction,)))


def show(title: str, cmaps: np.ndarray, note: str = "") -> None:
    print(f"{title:<28}{cmaps[0]:>10.3f}{cmaps[1]:>12.3f}  {note}".rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=3, help="random choices of files for each number of minutes")
    arguments = parser.parse_args()
    quiet()
    with TemporaryDirectory() as scratch:
        test = TestPart(arguments.data / "test", arguments.model, Path(scratch, "scan"))
    predictor = open_model(arguments.model, threads=1)
    files = list(by_name(arguments.data / "labelled", predictor.species).values())
    classes = Classes([species for file in files for species in file.species()], [], predictor.species)
    examples = join(embed_files(files, predictor, classes))

    print(f"{arguments.data.name}: cmAP by file over {len(test.columns)} species and {len(test.names)} test files")
    print(f"{'':<28}{'from 0.01':>10}{'from 0.001':>12}")
    show(predictor.name, test.cmaps(test.file_scores()))
    for minutes in MINUTES:
        draws = []
        for seed in range(arguments.draws):
            order = [files[at] for at in np.random.default_rng(seed).permutation(len(files))]
            count = np.searchsorted(np.cumsum([file.spans[0][1] for file in order]), 60 * minutes, side="right")
            rows = np.isin(examples.recordings, [file.recording for file in order[:count]])
            draws.append(test.cmaps(adapted_to(examples.take(rows), classes, test)))
        show(f"{minutes} minutes", np.mean(draws, axis=0), "draws: " + " ".join(f"{each[0]:.3f}" for each in draws))
    show(
        f"all {sum(file.spans[0][1] for file in files) / 60:.0f} minutes",
        test.cmaps(adapted_to(examples, classes, test)),
    )
    if len(sites := set(examples.sites)) > 1:
        scores = test.file_scores()
        for site in sites:
            rows = [test.marked[name].site == site for name in test.names]
            scores[rows] = adapted_to(examples.take(examples.sites != site), classes, test)[rows]
        show("each site from the others", test.cmaps(scores))


if __name__ == "__main__":
    main()
