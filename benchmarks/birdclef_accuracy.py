"""Train `birdclef` on one region's recordings and another's labelled soundscapes, and measure it on both test sets.

python benchmarks/birdclef_accuracy.py RECORDINGS SOUNDSCAPES OUT [FIELD=VALUE...]

RECORDINGS has Cornell's layout, and SOUNDSCAPES the folders `labelled` and `test`. As in BirdCLEF, the soundscapes'
species are classes too, although they have no recordings.
"""

import sys
from pathlib import Path

import fieldmark
from fieldmark.common.species import union
from fieldmark.formats.annotations import read_labelled
from fieldmark.formats.tables import write_table
from fieldmark.formats.training_data import listed_species

PARTS = ("audio", "extra_audio", "background", "train.csv", "train_extended.csv")


def main(recordings: Path, soundscapes: Path, out: Path, changes: list[str]) -> None:
    data = out / "data"
    labelled = [[bird] for file in read_labelled(soundscapes / "labelled").files() for bird in file.species()]
    classes = [bird.code for bird in union([listed_species(recordings), *labelled])]
    write_table(data / "sample_submission.csv", ["row_id", *classes], [["test_5", *[0] * len(classes)]])
    for part in PARTS:
        if not (data / part).exists():
            (data / part).symlink_to((recordings / part).absolute())
    config = fieldmark.load_config("birdclef", [f"labelled={soundscapes / 'labelled'}", *changes])
    run = fieldmark.train_audio(config, fieldmark.load_paths(data), out / "run")
    for test in (recordings, soundscapes / "test"):
        print(test)
        fieldmark.evaluate_models([run.folder], test, out / "evaluation")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), sys.argv[4:])
