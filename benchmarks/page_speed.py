"""How soon the page of `open` answers at 5,000 hours in 30,000 files, and what it and `report` cost.

python benchmarks/page_speed.py --model MODEL [--files 30000] [--verdicts 3000]

The scan is synthetic, as in large_scan.py. Times are from request to whole answer, over HTTP, each just after a verdict
has been stored. Needs Linux or macOS.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import requests
import soundfile
from large_scan import FILE_S, RATE_HZ, grow
from measure import fieldmark

from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere, Verdict

ROUNDS = 5


def add_verdicts(scan: Path, count: int) -> None:
    with open_store(scan) as store:
        model = store.read_settings().model
        files = store.files()[1:]
        places = ((files[number % len(files)], number // len(files) * model.step_s) for number in range(count))
        species = model.species[0]
        store.verdicts.add(Verdict(file.content, at, at + model.window_s, species, "right") for file, at in places)
        store.verdicts.add_rule(NeverHere(species, "site01"))


def time_requests(address: str) -> None:
    web = requests.Session()
    web.trust_env = False

    def timed(ask: Callable[[], requests.Response]) -> float:
        began = time.perf_counter()
        ask().raise_for_status()
        return time.perf_counter() - began

    everything = web.post(f"{address}detections", json={"filter": {}}).json()
    card = everything["cards"][0]
    species = card["species"][0]
    filters = {
        "all species": {},
        "all species, a fair sample": {"order": "spread"},
        "all species, not judged, by time": {"verdict": "unheard", "order": "time"},
        "a species": {"species": species},
        "a species at a site and hour": {"species": species, "site": card["site"], "hour": int(card["time"][11:13])},
        "a day and a band of scores": {"day": card["time"][:10], "min_score": 0.6, "max_score": 0.7},
    }
    asks = {name: ("POST", "detections", {"filter": wanted}) for name, wanted in filters.items()}
    asks["the counts of every species"] = ("GET", "tally", None)
    print(f"{everything['total']:,} detections")
    storing = []
    for name, (method, path, body) in asks.items():
        times = []
        for turn in range(ROUNDS):
            said = card | {"verdict": ("right", "wrong")[turn % 2]}
            storing.append(timed(lambda said=said: web.post(f"{address}verdict", json={"said": said})))
            times.append(timed(lambda ask=(method, address + path), body=body: web.request(*ask, json=body)))
        print(f"{name}: median {np.median(times):.2f} s, slowest {max(times):.2f} s")
    print(f"storing a verdict: median {np.median(storing):.2f} s, slowest {max(storing):.2f} s")


def time_page(scan: Path) -> None:
    command = [sys.executable, "-c", "from fieldmark.cli import main; main()", "open", scan, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http\S+", server.stdout.readline())[0]
            process = psutil.Process(server.pid)
            opening_s = sum(process.cpu_times()[:2])
            print(f"opening: {opening_s:.1f} CPU s")
            time_requests(address)
            answering_s = sum(process.cpu_times()[:2]) - opening_s
            print(f"the server: {answering_s:.1f} CPU s for all of these, {process.memory_info().rss / 2**20:.0f} MB")
        finally:
            server.terminate()
            server.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--files", type=int, default=30_000)
    parser.add_argument("--verdicts", type=int, default=3000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        (drive := Path(scratch, "drive")).mkdir()
        scan = Path(scratch, "scan")
        soundfile.write(drive / "first.wav", np.sin(np.arange(5 * RATE_HZ) ** 1.1) / 2, RATE_HZ)
        fieldmark("scan", drive, "--model", options.model, "--out", scan)
        grow(drive, scan, options.files, embeddings=False)
        add_verdicts(scan, options.verdicts)
        print(f"{options.files * FILE_S / 3600:,.0f} hours in {options.files:,} files, {options.verdicts:,} verdicts")
        time_page(scan)
        cost = fieldmark("report", scan, "--per-species", 0)
        print(f"report, without clips: {cost.cpu_s:.1f} CPU s, {cost.peak_mb:.0f} MB")
        print("target at 5,000 hours: a filter within 1 s")


if __name__ == "__main__":
    main()
