"""`scan` beside BirdNET on the same files, and how its memory and time grow.

python benchmarks/scan_speed.py --model EXPORT --audio DIR --yardstick birdnet_yardstick.py [--parts speed,growth]

The recordings in DIR are joined into an hour at 48 kHz. Our CPU time is the whole command's, start-up and tables
included; the yardstick leaves its own start-up out. On WAV, the targets are 3 times the yardstick for `finetune_field`,
6 for `finetune_slim` and 10 for `laptop_field`, whose target on mp3 is 5. Needs Linux or macOS.
"""

import argparse
import json
import subprocess
import sys
from itertools import chain, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import soundfile
from measure import Cost, fieldmark

from fieldmark.media.audio import Decoder, find_audio, regular_starts, windows
from fieldmark.models.export_folder import open_export

RATE_HZ, FILE_S, FILES = 48_000, 600, 6
FORMATS = ("wav", "flac", "mp3")
BIRDNET_SPECIES = 6522


def write_hour(audio: Path, folder: Path, kinds: list[str]) -> None:
    blocks = chain.from_iterable(Decoder(path, RATE_HZ) for path in cycle(find_audio(audio)))
    parts = windows(blocks, regular_starts(FILE_S, RATE_HZ), FILE_S * RATE_HZ, RATE_HZ)
    for number, (_, samples) in enumerate(islice(parts, FILES)):
        for kind in kinds:
            (path := folder / kind / f"{number}.{kind}").parent.mkdir(exist_ok=True)
            (write_mp3 if kind == "mp3" else soundfile.write)(path, samples.clip(-1, 1), RATE_HZ)


def write_mp3(path: Path, samples: np.ndarray, rate_hz: int) -> None:
    with av.open(path, "w") as file:
        stream = file.add_stream("libmp3lame", rate_hz, {"b": "128k", "compression_level": "9"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate_hz, 0
        file.mux(stream.encode(frame) + stream.encode(None))


def scan(source: Path, model: Path, threads: int = 1) -> Cost:
    with TemporaryDirectory() as out:
        return fieldmark("scan", source, "--model", model, "--out", out, "--threads", threads)


def speed(folder: Path, models: list[Path], yardstick: Path, birdnet_files: int, kinds: list[str]) -> None:
    for kind in kinds:
        files = sorted((folder / kind).iterdir())[:birdnet_files]
        output = subprocess.run([sys.executable, yardstick, *files], check=True, stdout=subprocess.PIPE).stdout
        birdnet = json.loads(output)
        print(f"{kind}: BirdNET, {BIRDNET_SPECIES:,} species: {birdnet['audio_s_per_cpu_s']} s per CPU second")
        for model in models:
            cost = scan(folder / kind, model)
            rate = FILES * FILE_S / cost.cpu_s
            print(
                f"{kind}: {model.name}, {len(open_export(model).species)} species: {rate:.0f} s per CPU second, "
                f"{rate / birdnet['audio_s_per_cpu_s']:.1f} times BirdNET, {cost.peak_mb:.0f} MB"
            )


def growth(folder: Path, model: Path) -> None:
    one, two = np.min([[scan(folder / "wav", model, threads).wall_s for threads in (1, 2)] for _ in range(3)], axis=0)
    print(f"two threads: {one / two:.2f} times one, by the clock, each at its best of three (target 1.7)")
    samples, _ = soundfile.read(folder / "wav/0.wav", dtype="int16")
    with soundfile.SoundFile(long := folder / "long.wav", "w", RATE_HZ, 1) as file:
        for _ in range(10 * 3600 // FILE_S):
            file.write(samples)
    short_mb, long_mb = (scan(path, model).peak_mb for path in (folder / "wav/0.wav", long))
    print(f"peak memory: {short_mb:.0f} MB for 10 minutes, {long_mb:.0f} MB for 10 hours (target: 350, within 20%)")
    long.unlink()
    soundfile.write(clip := folder / "clip.wav", samples[: 5 * RATE_HZ], RATE_HZ)
    print(f"one file of 5 s: {scan(clip, model).wall_s:.2f} s by the clock (target 1)")
    for files in (1_000, 10_000):
        for number in range(files):
            (path := folder / str(files) / str(number // 100) / f"{number}.wav").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.hardlink_to(clip)
        print(f"{files:,} files of 5 s: {1000 * scan(folder / str(files), model).cpu_s / files:.1f} CPU ms each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("--audio", type=Path, required=True)
    parser.add_argument("--yardstick", type=Path, required=True)
    parser.add_argument("--birdnet-files", type=int, default=FILES, help="time BirdNET on fewer of the six files")
    parser.add_argument("--parts", default="speed,growth")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="repeat one to rerun")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        write_hour(
            options.audio, Path(scratch), list({"wav", *options.formats}) if "speed" in options.parts else ["wav"]
        )
        if "speed" in options.parts:
            speed(Path(scratch), options.model, options.yardstick, options.birdnet_files, options.formats)
        if "growth" in options.parts:
            growth(Path(scratch), options.model[0])


if __name__ == "__main__":
    main()
