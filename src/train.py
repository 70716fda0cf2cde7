"""The one training loop."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from math import isfinite

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from torch import Tensor, nn

from .data import STEP, Seed
from .errors import UserError
from .hardware import Hardware, keep_freed_memory
from .journal import log, progress


@dataclass(frozen=True, kw_only=True)
class Schedule:
    epochs: int
    steps_per_epoch: int
    learning_rate: float
    warmup: float
    weight_decay: float = 0.0
    backbone_rate_share: float = 1.0
    max_gradient_norm: float | None = None

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def factor(self, step: int) -> float:
        """Of the learning rate: linearly up from 0 over the warm-up, then linearly down to 0."""
        rising = int(self.warmup * self.steps)
        return step / rising if step < rising else (self.steps - step) / (self.steps - rising)


def fit(
    model: nn.Module,
    objective: nn.Module,
    loader: Iterable[Mapping[str, Tensor]],
    schedule: Schedule,
    validate: Callable[[], dict[str, float]],
    *,
    hardware: Hardware,
    seed: Seed,
) -> list[dict[str, float]]:
    """Train `model` in place on the loader's batches, which span all epochs. Returns each epoch's figures.

    `objective(model, batch, rng)` gives the loss. Any parameters of its own are trained too.
    """
    accelerator = _accelerator(hardware)
    objective.to(accelerator.device)
    named = [*model.to(accelerator.device).named_parameters(), *objective.named_parameters()]
    groups = [
        {"params": [each for name, each in named if name.startswith("backbone.") == pretrained], "share": share}
        for pretrained, share in ((True, schedule.backbone_rate_share), (False, 1.0))
    ]
    # With no weight decay, AdamW is Adam.
    optimizer = torch.optim.AdamW(groups, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True)
    prepared, optimizer = accelerator.prepare(model, optimizer)

    history, batches = [], enumerate(loader)
    with progress(what="Training", unit="step", total=schedule.steps) as bar:
        for epoch in range(1, schedule.epochs + 1):
            began, total = time.perf_counter(), torch.zeros((), device=accelerator.device)
            prepared.train()
            for step, batch in islice(batches, schedule.steps_per_epoch):
                rng = seed.rng(STEP, step)
                torch.manual_seed(rng.integers(2**32))  # for dropout
                for group in optimizer.param_groups:
                    group["lr"] = schedule.learning_rate * group["share"] * schedule.factor(step)
                loss = objective(prepared, send_to_device(batch, accelerator.device, non_blocking=True), rng)
                accelerator.backward(loss)
                if schedule.max_gradient_norm:
                    accelerator.clip_grad_norm_([each for _, each in named], schedule.max_gradient_norm)
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach()
                bar.update()
            mean_loss = total.item() / schedule.steps_per_epoch
            if not isfinite(mean_loss):
                raise UserError(f"The loss is no longer finite in epoch {epoch}. Lower learning_rate.")
            prepared.eval()
            figures = {"loss": mean_loss, **validate()}
            line = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            log.info(f"epoch {epoch:>2}/{schedule.epochs}  {line}  {time.perf_counter() - began:.1f} s")
            history.append({"epoch": epoch, **figures})
    accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    return history


def _accelerator(hardware: Hardware) -> Accelerator:
    # Accelerate keeps its first device and precision for the process, and a notebook may train with another.
    AcceleratorState._reset_state(reset_partial_state=True)
    if hardware.device == "cpu":
        keep_freed_memory()
    precision = "no" if hardware.precision == "fp32" else hardware.precision
    return Accelerator(cpu=hardware.device == "cpu", mixed_precision=precision)
