"""How well `evidence` and `status` grade each site's species, and how many clips it takes to verify them.

python benchmarks/species_list.py ireland/test --model birdnet-2.4 --lat 53 --lon -7.5

A pair of site and species is right if any of the site's Raven tables has that species. The simulated listener follows
the page's grid, and finds a clip right if a mark of the species overlaps it.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from marked_sets import by_name, quiet
from sklearn.metrics import average_precision_score

import fieldmark
from fieldmark.common.species import Species, match
from fieldmark.formats.annotations import AnnotatedFile
from fieldmark.review.session import CellRequest, Session, VerdictRequest
from fieldmark.scan import ScanResult
from fieldmark.scan.tables import rebuild_tables


def are_right(scan: ScanResult, files: dict[str, AnnotatedFile]) -> list[bool]:
    marked = defaultdict(list)
    for name, file in files.items():
        marked[name.partition("/")[0]] += file.species()
    return [
        match([Species(row.species_code, row.scientific_name, row.common_name)], marked[row.site]) != [None]
        for row in scan.species.itertuples()
    ]


def listen(scan: ScanResult, files: dict[str, AnnotatedFile]) -> int:
    """Walk through the grid until no cell has an unheard clip, and return the number of clips heard."""
    session = Session(scan.folder)
    heard = 0
    while True:
        grid = session.grid()
        cells = [
            CellRequest(row["names"], *grid["places"][place])
            for row in grid["rows"]
            for place, status, _, unheard in row["cells"]
            if status != "confirmed" and unheard
        ]
        if not cells:
            return heard
        for cell in cells:
            for card in session.cell(cell)["cards"]:
                marks = files[card["file"]].annotations
                sounding = [
                    mark.species for mark in marks if mark.start_s < card["end_s"] and card["start_s"] < mark.end_s
                ]
                is_right = match([Species(*cell.species)], sounding) != [None]
                session.judge(
                    VerdictRequest(card["recording"], card["window"], cell.species, "right" if is_right else "wrong")
                )
                heard += 1
                if is_right:
                    break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--lat", type=float, required=True)
    parser.add_argument("--lon", type=float, required=True)
    given = parser.parse_args()
    quiet()
    files = by_name(given.data, ())
    with TemporaryDirectory() as scratch:
        options = fieldmark.TableOptions(latitude=given.lat, longitude=given.lon, min_score=0.01)
        scan = fieldmark.scan_audio([given.data], given.model, Path(scratch, "scan"), options)
        right = are_right(scan, files)
        for column in ("best_score", "evidence"):
            precision = average_precision_score(right, scan.species[column])
            print(f"from 0.01, {len(right)} pairs ranked by {column}: AP {precision:.3f}")
        rebuild_tables(scan.folder, fieldmark.TableOptions(forget=["min-score"]))
        listed = scan.species.assign(right=are_right(scan, files))
        for status, rows in listed.groupby("status"):
            print(f"by default, {status}: {rows.right.sum()} of {len(rows)} are right")
        heard = listen(scan, files)
        rebuild_tables(scan.folder)
        confirmed = (scan.species.status == "confirmed").sum()
        print(
            f"the listener heard {heard} clips for {len(listed)} pairs; confirmed {confirmed} of {listed.right.sum()}"
        )


if __name__ == "__main__":
    main()
