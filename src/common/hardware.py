"""Choose the device to compute on, and the fastest precision that it supports natively."""

import os
import platform
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from ..errors import UserError, first_line
from ..schema import Device, Precision
from .logging import log

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
WAY_OUT = "For the GPU, install a PyTorch that supports it; on Kaggle, choose the T4 and not the P100."
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 256
AUDIO_S_PER_GB = 32  # 100 windows of 5 s on a T4
_GPU_LOCK = threading.RLock()


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, HALF_TYPES.get(self.precision), self.precision in HALF_TYPES)

    def exclusive(self) -> AbstractContextManager[object]:
        """Return a lock that admits one thread at a time to a GPU. More would crash Apple's, and speed up none."""
        return nullcontext() if self.device == "cpu" else _GPU_LOCK

    def batch_size(self, window_s: float) -> int:
        """Return how many windows to score at once: few on a CPU, and on a GPU as many as its memory surely holds."""
        if self.device != "cuda":
            return MIN_BATCH_SIZE
        memory_gb = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / 1e9
        return min(max(int(memory_gb * AUDIO_S_PER_GB / window_s), MIN_BATCH_SIZE), MAX_BATCH_SIZE)

    def __str__(self) -> str:
        detail = torch.cuda.get_device_name() if self.device == "cuda" else platform.machine()
        threads = f", {torch.get_num_threads()} threads" if self.device == "cpu" else ""
        return f"device {self.device} ({detail}{threads}), precision {self.precision}"


def choose_hardware(device: Device = "auto", precision: Precision = "auto") -> Hardware:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    chosen: str = device
    if device == "auto":
        chosen = next(name for name in present if present[name] and _works_or_warns(name))
    elif not present[device]:
        raise UserError(f"PyTorch finds no {device} device here. Set device to cpu or auto.")
    elif failure := _failure_on(device):
        raise UserError(f"PyTorch cannot compute on this {device} device ({failure}). Set device to cpu. {WAY_OUT}")
    if precision == "fp16" and chosen != "cuda":
        raise UserError(f"fp16 needs a CUDA device, and this is {chosen}. Set precision to auto, fp32 or bf16.")
    return Hardware(chosen, _fastest_precision(chosen) if precision == "auto" else precision)


def _works_or_warns(device: str) -> bool:
    if failure := _failure_on(device):
        log.warning(f"PyTorch cannot compute on this {device} device ({failure}), so the CPU is used. {WAY_OUT}")
    return not failure


def _failure_on(device: str) -> str:
    """Try `device`, and return the error or "". A GPU counts as available even if torch has no kernels for it."""
    if device == "cpu":
        return ""
    try:
        if device == "cuda" and "LOCAL_RANK" in os.environ:  # or every process would take memory on GPU 0
            device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        with _GPU_LOCK:
            ones = torch.ones(1, 1, 3, 3, device=device)
            (torch.conv2d(ones, ones, padding=1) @ ones).sum().item()
    except Exception as error:  # the error's type depends on the build and the driver
        return first_line(error)
    return ""


def _fastest_precision(device: str) -> str:
    if device == "cuda":
        generation = torch.cuda.get_device_capability()[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    # Without these instructions bf16 is emulated, at a third of fp32's speed.
    if device == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"
