"""`search`, `apply` and the queue on a scan that is grown synthetically from a small real one.

python benchmarks/search_speed.py --model ADAPTED --audio DIR [--hours 5000] [--file-minutes 60] [--scratch DIR]

The windows of DIR are drawn at random until there are enough; 5,000 hours of BirdNET v2.4 take about 9 GB of disk.
The time of so long a scan is projected from DIR's, less its start-up. Needs Linux or macOS.
"""

import argparse
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from marked_sets import quiet
from measure import Cost, fieldmark

from fieldmark.adapt.archive import embedded_files, read_windows
from fieldmark.adapt.queue import listening_queue
from fieldmark.adapt.search import similar_windows
from fieldmark.media.audio import find_audio
from fieldmark.models.registry import AdaptedModel
from fieldmark.scan.records import BLOCK_WINDOWS, Block, FileEntry, QuantisedEmbeddings, Root, Stamp, StoredRecording
from fieldmark.scan.settings import BASE
from fieldmark.scan.store import open_store

N_BLOCKS = 50
PAGE_HOURS = 300


def grow(small: Path, large: Path, hours: float, file_minutes: float) -> int:
    """Returns the number of windows in the small scan."""
    with open_store(small) as store:
        settings = store.read_settings()
        real = read_windows(store, {file: set(range(file.windows)) for file in embedded_files(store)}, BASE)
    scores_of = np.split(real.scores, np.searchsorted(real.scores["window"], np.arange(1, len(real))))
    drawn = []
    for rows in np.random.default_rng(0).integers(len(real), size=(N_BLOCKS, BLOCK_WINDOWS)):
        scores = np.concatenate([scores_of[row] for row in rows])
        scores["window"] = np.repeat(np.arange(BLOCK_WINDOWS), [len(scores_of[row]) for row in rows])
        drawn.append((scores, QuantisedEmbeddings.of(real.embeddings[rows])))
    blocks = cycle(drawn)
    seconds = 60 * file_minutes
    windows = round(seconds / settings.model.step_s)
    with open_store(large, create=True) as store:
        store.write_settings(settings)
        for number in range(1, round(hours * 3600 / seconds) + 1):
            name = f"site{number % 20:02d}/{number:06d}.wav"
            store.put_recording(
                StoredRecording(number, name, 0, "", "ok", "", seconds, windows, embedded=True, retry=False)
            )
            store.put_file_entry(FileEntry(name, Path(name), Root(Path()), Stamp(), number))
            for first in range(0, windows, BLOCK_WINDOWS):
                scores, embedded = next(blocks)
                length = min(BLOCK_WINDOWS, windows - first)
                scores = scores[scores["window"] < length]
                scores["window"] += first
                store.put_block(number, Block(first, length, scores, embedded=embedded[:length]))
            store.save_if_due()
    return len(real)


def show(title: str, cost: Cost, note: str = "") -> None:
    print(
        f"{title:<8}{cost.wall_s:>8.1f} s{cost.cpu_s:>8.1f} CPU s{cost.peak_mb:>6.0f} MB  {note}".rstrip(), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="an adapted model")
    parser.add_argument("--audio", type=Path, required=True)
    parser.add_argument("--hours", type=float, default=5000)
    parser.add_argument("--file-minutes", type=float, default=60)
    parser.add_argument("--scratch", type=Path)
    arguments = parser.parse_args()
    quiet()
    base = AdaptedModel(arguments.model).base.source
    clip = find_audio(arguments.audio)[0]
    with TemporaryDirectory(dir=arguments.scratch) as name:
        scratch = Path(name)
        large = scratch / "large"
        fieldmark("scan", clip, "--model", base, "--out", scratch / "warm")
        start_up = fieldmark("scan", clip, "--model", base, "--out", scratch / "one", "--threads", 1)
        scanning = fieldmark("scan", arguments.audio, "--model", base, "--out", scratch / "small", "--threads", 1)
        windows = grow(scratch / "small", large, arguments.hours, arguments.file_minutes)
        size_gb = sum(file.stat().st_size for file in large.iterdir()) / 1e9
        print(f"{arguments.hours:,.0f} synthetic hours in files of {arguments.file_minutes:g} min: {size_gb:.1f} GB")
        show("search", fieldmark("search", large, "--like", f"{clip}@0", "--out", scratch / "found.csv"))
        with open_store(large) as store:
            files = store.files()
            for title, ask in (
                ("the queue", lambda: listening_queue(store)),
                ("more like this", lambda: similar_windows(store, [(files[0].name, 0)], max_hours=PAGE_HOURS)),
            ):
                began = time.process_time()
                ask()
                print(f"{title}: {time.process_time() - began:.1f} CPU s", flush=True)
        scan_cpu_s = (scanning.cpu_s - start_up.cpu_s) / windows * sum(file.windows for file in files)
        applying = fieldmark("apply", large, "--model", arguments.model)
        show("apply", applying, f"1/{scan_cpu_s / applying.cpu_s:.0f} of the scan's {scan_cpu_s:,.0f} CPU s")


if __name__ == "__main__":
    main()
