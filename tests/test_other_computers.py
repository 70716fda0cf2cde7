"""Narrow encodings, and GPUs as far as they can be imitated without one."""

import io
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import tone

from fieldmark.common.hardware import Hardware, choose_hardware
from fieldmark.common.logging import log, progress
from fieldmark.errors import UserError
from fieldmark.media.clips import native_name, write_clip
from fieldmark.models.run_folder import open_run
from fieldmark.models.run_predictor import RunPredictor

IIWI = "\u02bbI\u02bbiwi"
ESCAPED = rb"\u02bbI\u02bbiwi"


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "cp932"])
def test_logs_and_progress_escape_what_the_stream_cannot_hold(encoding, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    # Without pytest's own handlers, whose copy of such a name cannot be sent from a worker.
    monkeypatch.setattr(log, "handlers", log.handlers[:1])
    log.info(IIWI)
    log.warning(f"{IIWI} \udcff")
    assert stream.buffer.getvalue().count(ESCAPED) == 2
    list(progress([1], what=IIWI, unit="file", delay=0))
    assert stream.buffer.getvalue().count(ESCAPED) > 2


def test_a_command_prints_and_refuses_under_cp1252(demo_export):
    manifest = shutil.copytree(demo_export, Path("export")) / "export.json"
    manifest.write_text(manifest.read_text("utf-8").replace("Rising Demobird", IIWI), "utf-8")
    command = [sys.executable, "-c", "from fieldmark.cli import main; main()"]
    options = {"capture_output": True, "env": {**os.environ, "PYTHONIOENCODING": "cp1252"}}
    assert ESCAPED in subprocess.run([*command, "info", "export"], check=True, **options).stdout
    message = subprocess.run([*command, "--config", IIWI], **options).stderr
    assert message.startswith(b"Error: There is no config '" + ESCAPED)


@pytest.fixture
def p100(fp32, monkeypatch):
    def no_kernel(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with...")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (6, 0))
    monkeypatch.setattr("torch.ones", no_kernel)


def test_auto_passes_over_a_card_without_kernels(p100, capsys):
    assert choose_hardware() == Hardware("cpu", "fp32")
    assert "no kernel image" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no kernel image.*Set device to cpu"):
        choose_hardware("cuda")


def test_auto_takes_a_card_that_computes(p100, monkeypatch, capsys):
    monkeypatch.setattr("torch.ones", lambda *shape, device: torch.full(shape, 1.0))
    assert choose_hardware() == Hardware("cuda", "fp32")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("device", "together"), [("mps", False), ("cpu", True)])
def test_threads_take_turns_on_a_gpu_and_not_on_the_cpu(demo_run, device, together):
    meeting = threading.Barrier(2)
    met = []

    def network(spectrograms):
        try:
            meeting.wait(timeout=60 if together else 0.5)
            met.append(True)
        except threading.BrokenBarrierError:
            met.append(False)
        return torch.zeros(1, 4), torch.zeros(1, 8)

    class Imitated(Hardware):
        def exclusive(self):
            return Hardware(device, "fp32").exclusive()

    network.rows = 0
    run = open_run(demo_run)
    waveforms = np.zeros((1, run.config.front_end.window_samples), np.float32)
    predictors = [RunPredictor(run, Imitated("cpu", "fp32"), [network]) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda predictor: predictor.predict(waveforms), predictors))
    assert met == [together, together]


@pytest.mark.parametrize("name", [f"{IIWI}.flac", "clip.mp3", *(["\udcff.wav"] if sys.platform == "linux" else [])])
def test_a_clip_is_written_under_any_name_without_callbacks_that_swallow_ctrl_c(name, monkeypatch):
    monkeypatch.delattr(soundfile.SoundFile, "_init_virtual_io")
    write_clip(Path(name), tone(1), 32_000)
    assert soundfile.info(native_name(Path(name))).duration == pytest.approx(1, abs=0.1)
    with pytest.raises(OSError, match="cannot be written"):
        write_clip(Path("missing", name), tone(1), 32_000)
