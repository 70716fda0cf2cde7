"""What a scan costs around a network of BirdNET+ V3.0's size, and how many workers one command can feed.

python benchmarks/v3_speed.py --audio DIR [--minutes 5]

The network is a stand-in with random weights: a spectrogram, EfficientNetV2-S and three heads of 11,725 classes. The
spectrogram's size is inferred from the published 1.38 GMAC for each second of audio. The peer decodes whole files and
calls ONNX Runtime on batches of 16, as the makers' script does, and writes nothing. Needs the extra `cluster`.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import timm
import torch
from distributed import Client
from marked_sets import quiet
from measure import Cost, fieldmark

from fieldmark.formats.tables import write_table
from fieldmark.media.audio import Decoder, find_audio
from fieldmark.models.onnx_session import start_session

RATE_HZ = 32_000
WINDOW = 3 * RATE_HZ
CLASSES = 11_725
FILE_S = 30


class StandIn(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bands = torch.nn.Conv1d(1, 128, 1024, stride=170)
        self.backbone = timm.create_model("tf_efficientnetv2_s", in_chans=1, num_classes=0)
        self.heads = torch.nn.Linear(1280, 3 * CLASSES)
        self.register_buffer("offsets", torch.linspace(-11, -6.8, CLASSES))  # so that a window stores its full share

    def forward(self, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = self.backbone(self.bands(audio[:, None]).abs()[:, None])
        return torch.sigmoid(self.heads(embeddings).reshape(-1, 3, CLASSES).mean(1) + self.offsets), embeddings


class Instant(StandIn):
    """The same outputs at almost no cost, so that the command is what limits a cluster."""

    def forward(self, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.sigmoid(audio[:, :CLASSES] + self.offsets), audio[:, :1280] * 2


def write_model(network: torch.nn.Module, folder: Path) -> Path:
    folder.mkdir()
    axes = {name: {0: "batch"} for name in ("input", "predictions", "embeddings")}
    names = {"input_names": ["input"], "output_names": ["predictions", "embeddings"], "dynamic_axes": axes}
    torch.onnx.export(network.eval(), (torch.zeros(1, WINDOW),), folder / "model.onnx", dynamo=False, **names)
    rows = ((number, f"Avis number{number}", f"Bird {number}") for number in range(CLASSES))
    write_table(folder / "labels.csv", ("birdnet_id", "scientific_name", "common_name"), rows)
    return folder / "model.onnx"


def write_files(samples: np.ndarray, folder: Path, files: int, seconds: int) -> Path:
    folder.mkdir()
    for number in range(files):
        soundfile.write(
            folder / f"{number}.wav", np.resize(np.roll(samples, number * 9999), seconds * RATE_HZ), RATE_HZ
        )
    return folder


def peer_ms(model: Path, files: list[Path], batch_size: int) -> float:
    """Return the CPU milliseconds for a window, without start-up."""
    session = start_session(model, 1)
    began = time.process_time()
    audio = np.concatenate([soundfile.read(file, dtype="float32")[0] for file in files]).reshape(-1, WINDOW)
    for first in range(0, len(audio), batch_size):
        session.run(None, {"input": audio[first : first + batch_size]})
    return 1000 * (time.process_time() - began) / len(audio)


@contextmanager
def cluster(folder: Path, workers: int) -> Iterator[Path]:
    file = folder / f"scheduler{time.monotonic_ns()}.json"
    flags = (f"--scheduler-file={file}", "--host=127.0.0.1", "--no-dashboard")
    commands = [("dask_scheduler", "--port=0"), *[("dask_worker", "--nthreads=1", "--no-nanny")] * workers]
    with ExitStack() as stack:
        for name, *own in commands:
            command = [sys.executable, "-m", f"distributed.cli.{name}", *flags, *own]
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)
        with Client(scheduler_file=file) as client:
            client.wait_for_workers(workers)
        yield file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audio", type=Path, required=True)
    parser.add_argument("--minutes", type=int, default=5)
    given = parser.parse_args()
    quiet()
    samples = np.concatenate(list(Decoder(find_audio(given.audio)[0], RATE_HZ)))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_model(StandIn(), folder / "model")
        drive = write_files(samples, folder / "drive", given.minutes * 60 // FILE_S, FILE_S)
        short = write_files(samples, folder / "short", 4, 3)

        def scan(source: Path, network: Path, *flags: object) -> Cost:
            return fieldmark("scan", source, "--model", network, "--out", folder / str(time.monotonic_ns()), *flags)

        for batch_size in (1, 2, 4, 16):
            milliseconds = peer_ms(model, sorted(drive.iterdir())[:3], batch_size)
            print(f"ONNX Runtime alone, batches of {batch_size}: {milliseconds:.0f} CPU ms a window")
        start = scan(short, model, "--threads", 1)
        one = scan(drive, model, "--threads", 1)
        windows = given.minutes * 20
        window_s = (one.cpu_s - start.cpu_s) / (windows - 4)
        print(f"scan: {1000 * window_s:.0f} CPU ms a window, {start.cpu_s:.1f} s to start, {one.peak_mb:.0f} MB")

        seconds = []
        for workers in (1, 2):
            with cluster(folder, workers) as file:
                scan(short, model, "--cluster", file)  # the workers load the model
                start = scan(short, model, "--cluster", file)
                seconds.append((scan(drive, model, "--cluster", file).wall_s, start.wall_s))
        (one_s, one_start_s), (two_s, two_start_s) = seconds
        steady = (one_s - one_start_s) / (two_s - two_start_s)
        print(
            f"one worker {one_s:.1f} s, two {two_s:.1f} s: {one_s / two_s:.2f} times, and {steady:.2f} without start-up"
        )

        instant = write_model(Instant(), folder / "instant")
        many = write_files(samples, folder / "many", 60, 600)
        with cluster(folder, 1) as file:
            start = scan(short, instant, "--cluster", file)
            rate = 60 * 200 / (scan(many, instant, "--cluster", file).cpu_s - start.cpu_s)
        print(
            f"the command takes {rate:,.0f} windows a CPU second from 10-minute files: {rate * window_s:,.0f} workers"
        )


if __name__ == "__main__":
    main()
