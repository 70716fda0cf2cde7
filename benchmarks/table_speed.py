"""Reading tables: a BirdCLEF-sized probability table against reading it cell by cell, and a huge one in chunks.

    python benchmarks/table_speed.py [ROWS OF DETECTIONS]

The tables are synthetic. Needs Linux or macOS.
"""

import csv
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from fieldmark.formats.birdclef import read_probabilities
from fieldmark.formats.tables import read_chunks, read_table, write_table

ROWS = 8400
CLASSES = 234


def cpu_s(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def cell_by_cell(path: Path) -> np.ndarray:
    table = read_table(path, "row_id")
    return np.array([[table.number(at, cell) for cell in row[1:]] for at, row in enumerate(table.rows)])


def time_chunks(path: Path, rows: int) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "start_s", "end_s", "species_code", "common_name", "score", "time", "verdict"])
        for at in range(rows):
            verdict = "" if at % 1000 else "right"
            name = f"site/{at // 200}.wav"
            writer.writerow([name, at, at + 3, "eurbla", "Eurasian Blackbird", 0.5, "2024-05-01T05:30:00", verdict])
    columns = ("file", "start_s", "end_s", "species_code", "verdict")
    seconds = cpu_s(lambda: list(read_chunks(path, *columns, only_filled="verdict")), repeats=1)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"verdicts among {rows:,} detections: {seconds:.1f} CPU s, {peak_mb:.0f} MB at most")


def time_probabilities(path: Path) -> None:
    values = np.random.default_rng(0).random((ROWS, CLASSES))
    rows = ([f"file_{at}", *(f"{value:.7g}" for value in row)] for at, row in enumerate(values))
    write_table(path, ["row_id", *(f"class{at}" for at in range(CLASSES))], rows)
    ours = cpu_s(lambda: read_probabilities(path))
    print(f"{ROWS:,} rows of {CLASSES} probabilities: {ours:.2f} CPU s")
    print(f"  cell by cell takes {cpu_s(lambda: cell_by_cell(path), repeats=1) / ours:.1f} times as long")
    print(f"  pandas.read_csv with no checks takes {cpu_s(lambda: pd.read_csv(path)) / ours:.2f} times as long")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        time_chunks(Path(folder, "detections.csv"), int(sys.argv[1]) if len(sys.argv) > 1 else 12_000_000)
        time_probabilities(Path(folder, "submission.csv"))
