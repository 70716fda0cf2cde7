"""The share of windows in which a model names a species, in audio where its species do not live.

python benchmarks/false_alarms.py --model MODEL --audio DIR [--present CODE ...]

It scans with every default. A window counts if a detection of any species but those `--present` overlaps it.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from marked_sets import quiet

from fieldmark.models.registry import open_model
from fieldmark.scan import scan_audio
from fieldmark.scan.store import open_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--audio", type=Path, required=True)
    parser.add_argument("--present", nargs="*", default=[], help="the codes of species that do live there")
    options = parser.parse_args()
    quiet()
    window_s = open_model(options.model).window_s
    with TemporaryDirectory() as scratch:
        detections = scan_audio([options.audio], options.model, scan := Path(scratch, "scan")).detections
        with open_store(scan) as store:
            windows = sum(file.windows for file in store.files())
    false = detections[~detections["species_code"].isin(options.present)]
    named = {
        (row.file, window)
        for row in false.itertuples()
        for window in range(round(row.start_s / window_s), round(row.end_s / window_s))
    }
    print(f"a species is named in {len(named)} of {windows} windows: {len(named) / windows:.1%}")


if __name__ == "__main__":
    main()
