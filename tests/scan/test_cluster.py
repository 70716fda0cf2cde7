"""Scans on a Dask cluster of separate processes."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import stand_ins
from distributed import Client
from helpers import ROOT, tone, write, write_sound

from fieldmark.scan.store import open_store

MODEL = "model/BirdNET+_V3.0_Global_12K_FP16.onnx"
SCAN = ("scan", "drive", "--model", MODEL, "--overlap", 2.9)


@pytest.fixture
def start(tmp_path):
    """Start Python with some arguments, and kill it when the test ends."""
    started = []

    def starting(*arguments):
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)]))
        return started[-1]

    yield starting
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def cluster(start):
    stand_ins.write_files(".", {MODEL: stand_ins.birdnet_3(), "model/labels.csv": stand_ins.label_table()})
    rng = np.random.default_rng(0)
    for number in range(12):
        samples = np.concatenate([tone(2, hz) / 2 for hz in rng.choice(stand_ins.TONES_HZ, 4 if number else 55)])
        write_sound(f"drive/site{number % 2}/{number}.flac", samples + rng.normal(0, 0.01, len(samples)))
    write("drive/broken.wav", "no sound")
    start(
        "-m",
        "distributed.cli.dask_scheduler",
        "--host=127.0.0.1",
        "--port=0",
        "--no-dashboard",
        "--scheduler-file=s.json",
    )
    with Client(scheduler_file="s.json", timeout=120) as client:
        yield client


def worker(start, *flags):
    options = ("--scheduler-file=s.json", "--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--no-dashboard")
    return start("-m", "distributed.cli.dask_worker", *options, *flags)


def tables(folder):
    return [Path(folder, f"{name}.csv").read_text() for name in ("files", "detections", "species")]


def wait_until(holds):
    deadline = time.monotonic() + 240
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_scores():
    if not Path("out/scan.sqlite").exists():
        return False
    with open_store(Path("out")) as store:
        return store.has_scores


def test_the_tables_are_a_plain_scans_after_a_worker_and_the_command_are_killed(cluster, start, run):
    run(*SCAN, "--out", "plain")
    doomed = worker(start)
    command = start(ROOT / "src/main.py", *SCAN, "--out", "out", "--cluster", "s.json")
    wait_until(lambda: sum(map(len, cluster.processing().values())) and cluster.nthreads())
    doomed.send_signal(signal.SIGSTOP)
    worker(start)
    wait_until(lambda: len(cluster.nthreads()) == 2)
    doomed.kill()
    wait_until(has_scores)
    command.kill()
    command.wait()
    run(*SCAN, "--out", "out", "--cluster", cluster.scheduler.address)
    assert tables("out") == tables("plain")


def test_a_worker_with_another_release_or_without_the_files_is_named(cluster, start, run, refused):
    write("other.py", "from fieldmark.scan import cluster\ncluster._release = lambda: '0.0.1'")
    write(
        "blind.py",
        "import os, pathlib\n"
        "pathlib.Path.stat = lambda path, **more: os.stat('x' if 'drive' in path.parts else path, **more)",
    )
    worker(start, "--preload", "other.py")
    cluster.wait_for_workers(1)
    (other,) = cluster.nthreads()
    assert f"{other} has fieldmark 0.0.1" in refused(*SCAN, "--out", "out", "--cluster", "s.json")
    worker(start, "--preload", "blind.py")
    cluster.wait_for_workers(2)
    assert "cannot see" in refused(*SCAN, "--out", "out", "--cluster", "s.json")
    worker(start)
    cluster.wait_for_workers(3)
    assert "12 ok" in run(*SCAN, "--out", "out", "--cluster", "s.json")
