"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from math import isfinite

import torch
from accelerate.utils import send_to_device
from torch import nn

from . import team
from .checkpoint import Checkpoint, History, Position
from .data import STEP, Batches, Loader, Seed
from .errors import UserError
from .hardware import Hardware
from .journal import log, progress
from .schema import AudioConfig, DetectorConfig

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    epochs: int
    steps_per_epoch: int
    learning_rate: float
    warmup: float
    weight_decay: float = 0.0
    backbone_rate_share: float = 1.0
    max_gradient_norm: float | None = None

    @classmethod
    def of(cls, config: AudioConfig | DetectorConfig, batches: Batches) -> "Schedule":
        shared = {each.name: getattr(config, each.name) for each in fields(cls) if each.name != "steps_per_epoch"}
        return cls(steps_per_epoch=len(batches.starts), **shared)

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
    loader: Loader,
    schedule: Schedule,
    validate: Callable[[], dict[str, float]],
    *,
    hardware: Hardware,
    seed: Seed,
    checkpoint: Checkpoint | None = None,
) -> History:
    """Train `model` in place, from the `checkpoint` if there is one. Returns each epoch's figures.

    `objective(model, batch, rng)` gives the loss. Any parameters of its own are trained too.
    """
    accelerator = team.join(hardware, idle_parameters=getattr(model, "has_idle_parameters", False))
    modules = nn.ModuleDict({"model": model, "objective": objective}).to(accelerator.device)
    named = [(name, each) for name, each in modules.named_parameters() if each.requires_grad]
    groups = [
        {"params": [each for name, each in named if (".backbone." in name) == pretrained], "share": share}
        for pretrained, share in ((True, schedule.backbone_rate_share), (False, 1.0))
    ]
    # With no weight decay, AdamW is Adam.
    optimizer = torch.optim.AdamW(groups, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True)
    position = checkpoint.restore(modules, optimizer) if checkpoint else Position()
    prepared, stepper = accelerator.prepare(model, optimizer)
    if position.step:
        log.info(f"Going on from step {position.step:,} of {schedule.steps:,}")
    if accelerator.scaler and position.scaler:
        accelerator.scaler.load_state_dict(position.scaler)
    parts, batches = loader.batches.accumulate, iter(loader.from_step(position.step))

    def gradients(step: int) -> float:
        total = torch.zeros((), device=accelerator.device)
        for part in range(parts):
            batch = send_to_device(next(batches), accelerator.device, non_blocking=True)
            rng = seed.rng(STEP, step, team.rank() * parts + part)
            torch.manual_seed(rng.integers(2**32))  # for dropout
            with nullcontext() if part == parts - 1 else accelerator.no_sync(prepared):
                loss = objective(prepared, batch, rng) / parts
                accelerator.backward(loss)
            total += loss.detach()
        for own in objective.parameters():  # Accelerate averages only the model's
            own.grad = accelerator.reduce(own.grad, "mean")
        return accelerator.reduce(total, "mean").item()

    began = time.perf_counter()
    prepared.train()
    with progress(what="Training", unit="step", total=schedule.steps, initial=position.step) as bar, _naming_memory():
        for step in range(position.step, schedule.steps):
            epoch, within = divmod(step, schedule.steps_per_epoch)
            if not isfinite(loss := gradients(step)):
                raise _diverged(epoch + 1, step, checkpoint)
            for group in optimizer.param_groups:
                group["lr"] = schedule.learning_rate * group["share"] * schedule.factor(step)
            if schedule.max_gradient_norm:
                accelerator.clip_grad_norm_([each for _, each in named], schedule.max_gradient_norm)
            stepper.step()
            stepper.zero_grad()
            position.step, position.epoch_loss = step + 1, loss + (position.epoch_loss if within else 0)
            bar.update()
            if not team.leads():
                continue
            if ended := within + 1 == schedule.steps_per_epoch:
                prepared.eval()
                figures = {"loss": position.epoch_loss / schedule.steps_per_epoch, **validate()}
                prepared.train()
                line = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
                log.info(f"epoch {epoch + 1:>2}/{schedule.epochs}  {line}  {time.perf_counter() - began:.1f} s")
                position.history.append({"epoch": epoch + 1, **figures})
                began = time.perf_counter()
            if checkpoint and position.step < schedule.steps and checkpoint.is_due(epoch_ended=ended):
                position.scaler = accelerator.scaler.state_dict() if accelerator.scaler else {}
                checkpoint.save(modules, optimizer, position)
    if not all(each.isfinite().all() for each in model.state_dict().values()):
        raise _diverged(schedule.epochs, schedule.steps, checkpoint)
    accelerator.unwrap_model(prepared, keep_fp32_wrapper=False).eval()
    return position.history


def _diverged(epoch: int, step: int, checkpoint: Checkpoint | None) -> UserError:
    kept = f"The last good weights are in {checkpoint.path}. " if checkpoint and checkpoint.path.exists() else ""
    return UserError(
        f"The loss is no longer finite at step {step + 1:,}, in epoch {epoch}. {kept}"
        "Lower learning_rate, or in 16 bits --set precision=fp32."
    )


@contextmanager
def _naming_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error).lower() for words in OUT_OF_MEMORY):
            raise
        raise UserError(
            "Training ran out of memory. Lower batch_size, or keep it and raise accumulate: with "
            "--set accumulate=4 a batch is taken in four parts, and an unfinished run goes on."
        ) from None
