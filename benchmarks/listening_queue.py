"""A simulated listener hears windows of a set's `labelled/`, from the queue or at random. What does `test/` gain?

python benchmarks/listening_queue.py --model birdnet-2.4 --data SET [--windows 300] [--draws 3] [--one-species]

The listener answers from the Raven tables: right or wrong on the species asked, and which others are in the window.
With --one-species, no more than one correction. A random window is asked about its best-scoring species.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from marked_sets import TestPart, by_name, quiet

from fieldmark.adapt.examples import Classes, window_labels
from fieldmark.adapt.job import adapt_model
from fieldmark.adapt.queue import Suggestion, listening_queue
from fieldmark.formats.annotations import AnnotatedFile
from fieldmark.models.registry import AdaptedModel
from fieldmark.scan import scan_audio
from fieldmark.scan.settings import ScanModel
from fieldmark.scan.store import ScanStore, open_store
from fieldmark.scan.verdicts import Verdict
from fieldmark.scan.windows import span_of

BATCH_SIZE = 20


def from_queue(store: ScanStore, windows: int) -> Iterator[Suggestion]:
    for done in range(0, windows, BATCH_SIZE):
        yield from listening_queue(store, min(BATCH_SIZE, windows - done))


def at_random(store: ScanStore, windows: int, seed: int) -> Iterator[Suggestion]:
    model = store.read_settings().model
    places = [(file, number) for file in store.files() for number in range(file.windows)]
    for at in np.random.default_rng(seed).permutation(len(places))[:windows]:
        file, number = places[at]
        scores = store.scores(file)
        score, column = max(scores[scores["window"] == number][["score", "species"]].tolist(), default=(0, 0))
        yield Suggestion(file, number, model.species[column], score, "")


def answer(
    asked: Suggestion, model: ScanModel, marked: AnnotatedFile, classes: Classes, one_species: bool
) -> list[Verdict]:
    start_s, end_s = span_of(asked.file, model, asked.window)
    nothing = np.zeros((1, len(classes.species)))
    labels = window_labels(marked, np.array([start_s]), end_s - start_s, nothing, classes.column_of)
    heard = [classes.species[column] for column in np.flatnonzero(labels[0])]
    others = [species for species in heard if species != asked.species]
    on = partial(Verdict, asked.file.content, start_s, end_s)
    if asked.species in heard:
        first = on(asked.species, "right")
    else:
        first = on(asked.species, "wrong", others.pop(0) if others else None)
    return [first] if one_species else [first, *(on(species, "right") for species in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=300)
    parser.add_argument("--draws", type=int, default=3, help="of random windows")
    parser.add_argument("--one-species", action="store_true")
    arguments = parser.parse_args()
    quiet()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        test = TestPart(arguments.data / "test", arguments.model, scratch / "test")
        scan_audio([arguments.data / "labelled"], arguments.model, scratch / "unheard")
        marked = by_name(arguments.data / "labelled", test.species)
        classes = Classes([species for file in marked.values() for species in file.species()], [], test.species)
        before = test.cmaps(test.file_scores())
        print(f"{arguments.data.name}: cmAP by file on test/, and its gain, after {arguments.windows} windows")
        print(f"{'':<12}{'from 0.01':>16}{'from 0.001':>18}\n{'none':<12}{before[0]:>7.3f}{before[1]:>18.3f}")

        def listen(title: str, choose: Callable[[ScanStore, int], Iterator[Suggestion]]) -> None:
            scan = shutil.copytree(scratch / "unheard", scratch / title)
            with open_store(scan) as store:
                for asked in choose(store, arguments.windows):
                    store.verdicts.add(
                        answer(
                            asked, store.read_settings().model, marked[asked.file.name], classes, arguments.one_species
                        )
                    )
            adapt_model(arguments.model, scan / "adapted", scans=[scan])
            after = test.cmaps(test.file_scores(AdaptedModel(scan / "adapted").head))
            cells = (f"{cmap:>7.3f} ({gain:+.3f})" for cmap, gain in zip(after, after - before, strict=True))
            print(f"{title:<12}{'  '.join(cells)}", flush=True)

        listen("queue", from_queue)
        for seed in range(arguments.draws):
            listen(f"random {seed + 1}", partial(at_random, seed=seed))


if __name__ == "__main__":
    main()
