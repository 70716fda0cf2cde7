"""`scan` with BirdNET v2.4 beside the same .tflite on LiteRT: speed, memory, and the largest difference in a score.

python benchmarks/birdnet_speed.py --model FILE.tflite --audio DIR --yardstick birdnet_yardstick.py [--minutes 60]

The recordings in DIR are joined into 48 kHz WAV files. The yardstick leaves its start-up out. Our rate is given for
the whole command, and without the start-up, which is a scan of one window. Needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from measure import Cost, fieldmark

from fieldmark.media.audio import Decoder, find_audio, regular_starts, windows
from fieldmark.models.base import sigmoid
from fieldmark.models.birdnet_litert import LiteRtNetwork
from fieldmark.models.registry import open_model

RATE_HZ = 48_000
WINDOW = 3 * RATE_HZ
FILE_S = 300


def write_files(audio: Path, folder: Path, minutes: int) -> list[Path]:
    blocks = chain.from_iterable(Decoder(path, RATE_HZ) for path in cycle(find_audio(audio)))
    parts = windows(blocks, regular_starts(FILE_S, RATE_HZ), FILE_S * RATE_HZ, RATE_HZ)
    folder.mkdir()
    for number, (_, samples) in enumerate(islice(parts, max(minutes * 60 // FILE_S, 1))):
        # Each begins at another sample, as a scan reads copies only once.
        soundfile.write(folder / f"{number}.wav", np.roll(samples, number).clip(-1, 1), RATE_HZ)
    return sorted(folder.iterdir())


def scan(source: Path, model: Path, threads: int) -> Cost:
    with TemporaryDirectory() as out:
        return fieldmark("scan", source, "--model", model, "--out", out, "--threads", threads)


def yardstick_rate(yardstick: Path, files: list[Path]) -> float:
    output = subprocess.run([sys.executable, yardstick, *files], check=True, capture_output=True).stdout
    return json.loads(output)["audio_s_per_cpu_s"]


def largest_difference(model: Path, file: Path) -> float:
    waveforms = soundfile.read(file, dtype="float32")[0].reshape(-1, WINDOW)
    expected = sigmoid(LiteRtNetwork(model)(waveforms)[0])
    return float(np.abs(open_model(model).predict(waveforms).probabilities - expected).max())


def measure(folder: Path, arguments: argparse.Namespace) -> None:
    files = write_files(arguments.audio, folder / "wav", arguments.minutes)
    audio_s = len(files) * FILE_S
    soundfile.write(short := folder / "short.wav", soundfile.read(files[0], WINDOW)[0], RATE_HZ)
    first = scan(short, arguments.model, 1)
    start = scan(short, arguments.model, 1)
    print(f"{audio_s / 60:.0f} min of 48 kHz WAV. Start-up: {start.cpu_s:.1f} CPU s")
    print(f"The first start, which converts: {first.cpu_s:.1f} CPU s, {first.peak_mb:.0f} MB (target: under 400)")
    results = []
    for _ in range(arguments.rounds):
        peer = yardstick_rate(arguments.yardstick, files[:2])
        one = scan(folder / "wav", arguments.model, 1)
        two = scan(folder / "wav", arguments.model, 2)
        rate = audio_s / one.cpu_s
        steady_rate = audio_s / (one.cpu_s - start.cpu_s)
        print(
            f"Seconds of audio per CPU second: LiteRT {peer:.0f}, scan {rate:.0f}, without start-up {steady_rate:.0f}. "
            f"One thread {one.wall_s:.1f} s and {one.peak_mb:.0f} MB, two {two.wall_s:.1f} s and {two.peak_mb:.0f} MB"
        )
        results.append((rate / peer, steady_rate / peer, one.wall_s / two.wall_s, one.peak_mb))
    whole, steady, scaling, peak_mb = map(median, zip(*results, strict=True))
    print(f"Median times LiteRT: {whole:.2f}, without start-up {steady:.2f} (target: 4; goal: 5)")
    print(f"Two threads over one: {scaling:.2f} (target: 1.8)")
    print(f"Peak memory on one thread: {peak_mb:.0f} MB (target: under 400)")
    difference = largest_difference(arguments.model, files[0])
    print(f"Largest difference from LiteRT in a score, over {FILE_S // 3} windows: {difference:.6f} (target: 0.002)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--model", "--audio", "--yardstick"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        os.environ["FIELDMARK_CACHE"] = str(Path(folder, "cache"))
        measure(Path(folder), arguments)


if __name__ == "__main__":
    main()
