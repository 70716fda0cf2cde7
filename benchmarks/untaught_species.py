"""Whether a fine-tuned model still finds the species that it was not taught, at BirdNET's scores.

python benchmarks/untaught_species.py --birdnet birdnet-2.4 --model EXPORT --birds birds34/audio --ambience ireland/test

--birds has a folder of recordings for each species, from another region than the model's. The second window of a few
recordings of each is laid over a window of the model's own sites, at the same level. Those scenes are composed.
"""

import argparse
from itertools import cycle
from pathlib import Path

import numpy as np
from marked_sets import quiet

from fieldmark.common.species import Species, match
from fieldmark.media.audio import Decoder, find_audio, windows
from fieldmark.models.registry import open_model

RATE_HZ = 48_000
WINDOW = 3 * RATE_HZ
PER_SPECIES = 8
THRESHOLD = 0.25


def second_window(path: Path) -> np.ndarray | None:
    """Return it levelled as training levels it, or None if the file is shorter."""
    samples = next((each for _, each in windows(Decoder(path, RATE_HZ), [WINDOW], WINDOW, RATE_HZ)), None)
    return None if samples is None else samples / (np.diff(samples).std() + 1e-9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--birdnet", required=True)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--birds", type=Path, required=True)
    parser.add_argument("--ambience", type=Path, required=True)
    parser.add_argument("--taught", nargs="*", default=[], help="the folders of species that the models were taught")
    options = parser.parse_args()
    quiet()
    ambience = cycle(each for each in map(second_window, find_audio(options.ambience)) if each is not None)
    scenes = []
    species = []
    for folder in sorted(options.birds.iterdir()):
        for path in find_audio(folder)[:PER_SPECIES] if folder.name not in options.taught else ():
            if (bird := second_window(path)) is not None:
                scenes.append(bird + next(ambience))
                species.append(Species(folder.name))
    for name in (options.birdnet, *options.model):
        model = open_model(name)
        scores = model.predict(np.stack(scenes)).probabilities[np.arange(len(scenes)), match(species, model.species)]
        found = (scores >= THRESHOLD).sum()
        print(f"{name}: finds the bird in {found} of {len(scenes)} scenes, with a mean score of {scores.mean():.3f}")


if __name__ == "__main__":
    main()
