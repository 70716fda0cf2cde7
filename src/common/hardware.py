"""Choose the device and the fastest precision that it really has."""

import platform
from dataclasses import dataclass

import torch

from ..errors import UserError
from ..schema import Device, Precision

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, HALF_TYPES.get(self.precision), self.precision in HALF_TYPES)

    def __str__(self) -> str:
        detail = torch.cuda.get_device_name() if self.device == "cuda" else platform.machine()
        threads = f", {torch.get_num_threads()} threads" if self.device == "cpu" else ""
        return f"device {self.device} ({detail}{threads}), precision {self.precision}"


def choose_hardware(device: Device = "auto", precision: Precision = "auto") -> Hardware:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    chosen = next(name for name in present if present[name]) if device == "auto" else device
    if not present[chosen]:
        raise UserError(f"PyTorch finds no {chosen} device here. Set device to cpu or auto.")
    if precision == "fp16" and chosen != "cuda":
        raise UserError(f"fp16 needs a CUDA device, and this is {chosen}. Set precision to auto, fp32 or bf16.")
    return Hardware(chosen, _fastest_precision(chosen) if precision == "auto" else precision)


def _fastest_precision(device: str) -> str:
    if device == "cuda":
        generation = torch.cuda.get_device_capability()[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    # Without these instructions bf16 is emulated, at a third of fp32's speed.
    if device == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"
