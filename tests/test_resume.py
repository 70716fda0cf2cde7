"""Training that is killed, shared between processes, or goes wrong."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from generated_media import SMALL_DETECTOR
from helpers import ROOT, rows_of
from safetensors.torch import load_file

from fieldmark.data import Batches, Seed
from fieldmark.models import run_folder, run_writing
from fieldmark.models.run_folder import read_scores
from fieldmark.train import CropLoss

QUICK = ("--config", "demo", "--set", "backbone=test_resnet", "epochs=3")


def from_step(step, monkeypatch, change):
    """Let `change` meddle with the loss from that step on."""
    forward, calls = CropLoss.forward, []

    def meddled(*arguments):
        calls.append(1)
        return change(forward(*arguments)) if len(calls) >= step else forward(*arguments)

    monkeypatch.setattr(CropLoss, "forward", meddled)
    monkeypatch.setattr(run_writing, "TRAIN_TO_SAVE_TIME_RATIO", 0)


def test_a_run_killed_within_an_epoch_ends_like_an_unbroken_one(data, run, refused):
    command = (*QUICK, "--data", data, "--out")
    # It checkpoints after every step, and dawdles once it is one step into the second fold's second epoch.
    script = (
        "import pathlib, time; from fieldmark import cli; from fieldmark.models import run_writing as c\n"
        "c.EVERY_S = c.TRAIN_TO_SAVE_TIME_RATIO = 0; save = c.Checkpoint.save\n"
        "def slow(self, modules, optimizer, at):\n"
        "    save(self, modules, optimizer, at)\n"
        "    if '1' in self.path.stem and at.history and at.step > 4: pathlib.Path('now').touch(); time.sleep(600)\n"
        "c.Checkpoint.save = slow; cli.main()"
    )
    with subprocess.Popen([sys.executable, "-c", script, *command, "killed"]) as process:
        try:
            run(*command, "whole")
            while not Path("now").exists() and process.poll() is None:
                time.sleep(0.1)
            assert "Another command" in refused(*command, "killed")
        finally:
            process.kill()
    assert "epochs was 3 and is now 4" in refused(*QUICK, "epochs=4", "--data", data, "--out", "killed")
    printed = run(*command, "killed")
    assert "not trained again: fold 0" in printed
    assert "Resuming from step 5 of 9" in printed
    assert (read_scores("killed/oof_scores.npz").values == read_scores("whole/oof_scores.npz").values).all()
    assert rows_of("killed/history.csv") == rows_of("whole/history.csv")
    assert not Path("killed", run_folder.CHECKPOINTS).exists()


def test_a_detector_resumes_too(discs, run, monkeypatch):
    command = ("--config", "rtdetr_laptop", *SMALL_DETECTOR, "epochs=2", "per_epoch=16", "--data", discs, "--out")
    save = run_writing.Checkpoint.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_writing.Checkpoint, "save", lambda *arguments: save(*arguments) or 1 / 0)
        run(*command, "broken")
    assert "Resuming from step 2" in run(*command, "broken")
    run(*command, "whole")
    assert Path("broken/weights/model.safetensors").read_bytes() == Path("whole/weights/model.safetensors").read_bytes()


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_good_weights(data, refused, monkeypatch):
    from_step(5, monkeypatch, lambda loss: loss * torch.nan)
    assert "last good weights are in run" in refused(*QUICK, "--data", data, "--out", "run")
    assert all(each.isfinite().all() for each in load_file("run/checkpoints/fold_0.safetensors").values())


def test_running_out_of_memory_names_the_way_out_which_resumes(data, run, refused, monkeypatch):
    with monkeypatch.context() as patch:
        from_step(5, patch, lambda loss: torch.empty(2**60, dtype=torch.uint8))
        assert "accumulate" in refused(*QUICK, "folds=0", "--data", data)
    assert "Resuming from step 3" in run(*QUICK, "folds=0", "accumulate=4", "--data", data)


def test_processes_and_parts_share_out_each_batch(monkeypatch):
    whole = list(Batches(40, 16, 2, Seed(0, None)))
    monkeypatch.setenv("WORLD_SIZE", "2")
    parts = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        parts.append(list(Batches(40, 16, 2, Seed(0, None), accumulate=2, first_step=1)))
    joined = [[key for own in parts for part in own[at : at + 2] for key in part] for at in range(0, 10, 2)]
    assert list(map(sorted, joined)) == list(map(sorted, whole[1:]))


def test_two_processes_train_the_demo_like_one(demo_run, data, run):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    command = ("--config", "demo", "--data", data, "--out", "run", "--set", "folds=0", "device=cpu")
    result = subprocess.run([*torchrun, ROOT / "src/main.py", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch 24/24") == 1
    alone = [row for row in rows_of(demo_run / "history.csv") if row["network"] == "fold 0"][-1]
    assert json.loads(Path("run/run.json").read_text())["metrics"]["top1"] >= float(alone["top1"]) - 0.1
    assert len(set(files := read_scores("run/oof_scores.npz").files)) == len(files) == 30
    run("submit", "--model", "run", "--data", data, "--out", "s.csv")
    assert float(run("score", "s.csv", data / "solution.csv").split()[1]) > 0.7


def test_info_and_runs_describe_every_kind(demo_run, demo_export, fused_run, detector_run, run):
    assert "Rising Demobird" in run("info", demo_run)
    assert "int8" in run("info", demo_export)
    assert "9 training photos" in run("info", fused_run)
    kinds = [line.split()[1] for line in run("runs", demo_run, fused_run, detector_run).splitlines()]
    assert kinds == ["kind", "audio", "audiovisual", "detector"]
