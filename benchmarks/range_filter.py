"""What the range filter does to a species list, on soundscapes that people have labelled.

python benchmarks/range_filter.py DATA/ireland/test --model birdnet-2.4 --lat 53 --lon -7.5

A pair is a file and a species reported in it, and is right if the file's Raven table has that species. Every setting
is the default. Labellers miss birds, so the share of right pairs is a lower bound.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import fieldmark

from fieldmark.common.species import Species, from_label, match
from fieldmark.formats.annotations import read_labelled
from fieldmark.media.audio import stem_of
from fieldmark.scan import ScanResult


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for flag in ("--model", "--lat", "--lon"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--out", type=Path, help="keep the scan here")
    options = parser.parse_args()
    marks = read_labelled(options.data).selections
    truth = {stem_of(name): [from_label(mark.label) for mark in of_file] for name, of_file in marks.items()}
    with TemporaryDirectory() as scratch:
        scan = ScanResult(options.out or Path(scratch, "season"))
        fieldmark("scan", options.data, "--model", options.model, "--out", scan.folder, "--forget", "all")
        before = report("without coordinates", scan, truth)
        fieldmark("tables", scan.folder, "--lat", options.lat, "--lon", options.lon)
        after = report(f"at {options.lat}, {options.lon}", scan, truth)
    lost = sorted(f"{species.common_name} in {file}" for file, species in before - after)
    print(f"right pairs lost to the filter: {len(lost)}", *lost, sep="\n  ")


def report(title: str, scan: ScanResult, truth: dict[str, list[Species]]) -> set[tuple[str, Species]]:
    """Returns the right pairs."""
    rows = list(scan.detections.itertuples())
    pairs = {
        (row.file, Species(row.species_code, row.scientific_name, row.common_name)): row.sound_type for row in rows
    }
    of_species = [pair for pair, sound_type in pairs.items() if sound_type == "species"]
    right = {(file, species) for file, species in of_species if match([species], truth[stem_of(file)]) != [None]}
    print(
        f"{title}: {len(right)} of {len(of_species)} pairs are right, {len(right) / len(of_species):.1%}; "
        f"{len(right) / len(pairs):.1%} if the {len(pairs) - len(of_species)} of engines and the like count as wrong"
    )
    return right


if __name__ == "__main__":
    main()
