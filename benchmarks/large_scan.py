"""What `tables`, `report --client`, `review` and a rescan cost at 5,000 hours in 30,000 files.

python benchmarks/large_scan.py --model MODEL [--files 30000] [--embeddings]

The scan is synthetic: each file on the disk is a short stand-in, and its stored scores are drawn at random, as for
ten minutes of audio. `--embeddings` adds those too, about 6 GB for BirdNET v2.4, and times one pass over them.
Needs Linux or macOS.
"""

import argparse
import csv
import time
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from measure import fieldmark

from fieldmark.common.window_scores import FAINT_FLOOR, SPARSE
from fieldmark.scan.file_identity import hash_file, read_probe, read_stamp
from fieldmark.scan.records import Block, FileEntry, QuantisedEmbeddings, Root, StoredRecording
from fieldmark.scan.store import open_store

FILE_S = 600
SITES = 50
LOCAL_SPECIES = 120
SCORES_PER_WINDOW = 30
DETECTIONS_PER_WINDOW = 0.25
VERDICTS = 300
RATE_HZ = 8000


def drawn_scores(windows: int, species: int, rng: np.random.Generator) -> np.ndarray:
    """Most are faint, about one in six reaches 0.01, and a few are detections."""
    local = min(species, LOCAL_SPECIES)
    window, column = np.nonzero(rng.random((windows, local)) < SCORES_PER_WINDOW / local)
    scores = np.zeros(len(window), SPARSE)
    scores["window"] = window
    scores["species"] = column * (species // local)
    scores["score"] = (FAINT_FLOOR / rng.random(len(window)) ** 1.3).clip(max=0.2)
    detected = rng.random(len(window)) < DETECTIONS_PER_WINDOW * windows / len(window)
    scores["score"][detected] = rng.uniform(0.5, 1, detected.sum())
    return scores


def grow(drive: Path, scan: Path, files: int, *, embeddings: bool) -> None:
    rng = np.random.default_rng(0)
    with open_store(scan, exclusive=True) as store:
        model = store.read_settings().model
        windows = round(FILE_S / model.step_s)
        features = next(store.embedded_blocks(store.files()[0]))[1].codes.shape[1]
        embedded = QuantisedEmbeddings.of(rng.random((windows, features))) if embeddings else None
        variants = [drawn_scores(windows, len(model.species), rng) for _ in range(100)]
        for number in range(2, files + 1):
            began = datetime(2024, 4, 1) + timedelta(hours=2 * (number // SITES))
            name = f"site{number % SITES:02}/{began:%Y%m%d_%H%M%S}.wav"
            (path := drive / name).parent.mkdir(exist_ok=True)
            soundfile.write(path, rng.uniform(-0.1, 0.1, RATE_HZ // 4), RATE_HZ)
            stamp = read_stamp(path)
            identity = (number, hash_file(path), stamp.size, read_probe(path).digest)
            outcome = ("ok", "", FILE_S, windows, 0, model.floor)
            store.put_recording(StoredRecording(*identity, *outcome, embedded=embeddings, retry=False))
            store.put_file_entry(FileEntry(name, path, Root(drive), stamp, number, clock=began.isoformat()))
            store.put_block(number, Block(0, windows, variants[number % len(variants)], embedded=embedded))
            store.save_if_due()


def add_verdicts(detections: Path, judged: Path) -> int:
    """A copy of the whole table with a verdict here and there, as a spreadsheet saves it. Returns its rows."""
    with detections.open(newline="") as source, judged.open("w", newline="") as target:
        writer = csv.writer(target)
        for number, row in enumerate(csv.reader(source)):
            is_judged = number and number % 100 == 0 and number <= 100 * VERDICTS
            writer.writerow([*row[:11], "right" if float(row[4]) > 0.6 else "wrong", *row[12:]] if is_judged else row)
    return number


def stream_embeddings(scan: Path) -> None:
    began = time.process_time()
    with open_store(scan) as store:
        size = sum(block.codes.nbytes for file in store.files() for _, block in store.embedded_blocks(file))
    print(f"reading {size / 1e9:.2f} GB of embeddings: {time.process_time() - began:.1f} CPU s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--files", type=int, default=30_000)
    parser.add_argument("--embeddings", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        (drive := Path(scratch, "drive")).mkdir()
        scan = Path(scratch, "scan")
        soundfile.write(drive / "first.wav", np.sin(np.arange(5 * RATE_HZ) ** 1.1) / 2, RATE_HZ)
        command = ("scan", drive, "--model", options.model, "--out", scan)
        fieldmark(*command)
        grow(drive, scan, options.files, embeddings=options.embeddings)
        costs = {"tables": fieldmark("tables", scan), "rescan with nothing new": fieldmark(*command)}
        assert " 0 to scan" in costs["rescan with nothing new"].output
        costs["report --client"] = fieldmark("report", scan, "--client")
        rows = add_verdicts(scan / "detections.csv", judged := Path(scratch, "judged.csv"))
        costs["review"] = fieldmark("review", scan, judged)
        hours = options.files * FILE_S / 3600
        size_mb = (scan / "scan.sqlite").stat().st_size / 1e6
        print(f"{hours:,.0f} hours in {options.files:,} files, {rows:,} detections, {size_mb / hours:.2f} MB an hour")
        for name, cost in costs.items():
            print(f"{name}: {cost.cpu_s:.1f} CPU s, {cost.peak_mb:.0f} MB")
        print("targets at 5,000 hours: 350 MB each, and 20 CPU s for the rescan")
        if options.embeddings:
            stream_embeddings(scan)


if __name__ == "__main__":
    main()
