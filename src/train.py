"""The one training loop, with checkpoints and resuming."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, fields
from math import cos, isfinite, pi
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .common import distributed, plots
from .common.hardware import Hardware
from .common.logging import log, logging_to, progress
from .common.settings import build, changes_between
from .common.storage import Format, clear_drafts, read_json, replacing, write_json
from .data import STEP, Batches, Loader, Seed
from .errors import UserError, first_line, some
from .formats.tables import write_table
from .model_zoo import read_weights, write_weights
from .models import run_folder, run_writing
from .schema import AudioConfig, Config, DetectorConfig

# --- Checkpoints: weights, optimiser and position. Random state follows from the position


EVERY_S = 60.0  # within an epoch
TRAINING_PER_SAVING = 20  # so that large weights or a slow disk cost at most a twentieth of the time
History = list[dict[str, float]]
CHECKPOINT_FORMAT = Format("checkpoint")
PLAN_FORMAT = Format("training plan")
HISTORY_FORMAT = Format("training history")


@dataclass
class Position:
    step: int = 0
    epoch_loss: float = 0.0  # summed over the epoch's steps so far
    history: History = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)  # of fp16 gradients


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved_at = time.monotonic()
        self._took_s = 0.0

    def is_due(self, *, epoch_ended: bool) -> bool:
        return time.monotonic() - self._saved_at >= max(
            TRAINING_PER_SAVING * self._took_s, 0 if epoch_ended else EVERY_S
        )

    def save(self, modules: nn.Module, optimizer: torch.optim.Optimizer, position: Position) -> None:
        """Weights that are no longer finite never replace good ones."""
        began = time.monotonic()
        tensors = dict(modules.state_dict())
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            return
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        # Copies, because networks may share one tensor under two names.
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        with replacing(self.path, durable=True) as draft:
            try:
                save_file(
                    tensors,
                    draft,
                    {"format_version": str(CHECKPOINT_FORMAT.version), "position": json.dumps(asdict(position))},
                )
            except SafetensorError as error:
                raise UserError(f"{self.path} cannot be written ({first_line(error)}). Is the disk full?") from None
        self._saved_at = time.monotonic()
        self._took_s = time.monotonic() - began

    def restore(self, modules: nn.Module, optimizer: torch.optim.Optimizer) -> Position:
        if not self.path.exists():
            return Position()
        try:
            with safe_open(self.path, "pt") as file:
                notes = file.metadata()
            tensors = load_file(self.path)
        except SafetensorError:
            raise UserError(f"{self.path} is damaged. Delete it, and that network starts again.") from None
        tensors, notes = CHECKPOINT_FORMAT.migrated(self.path, int(notes["format_version"]), (tensors, notes))
        modules.load_state_dict({name: tensors[name] for name in modules.state_dict()})
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        states: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if name.startswith("optimizer."):
                _, index, part = name.split(".")
                # The fused optimiser walks raw memory, so moments must be laid out like their parameter.
                like = torch.empty_like(parameters[int(index)] if tensor.ndim else tensor)
                states.setdefault(int(index), {})[part] = like.copy_(tensor)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
        return Position(**json.loads(notes["position"]))


# --- The loop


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
    schedule: str = "linear"
    weight_averaging: float = 0.0

    @classmethod
    def of(cls, config: AudioConfig | DetectorConfig, batches: Batches) -> "Schedule":
        shared = {each.name: getattr(config, each.name) for each in fields(cls) if hasattr(config, each.name)}
        return cls(steps_per_epoch=len(batches.starts), **shared)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def factor(self, step: int) -> float:
        """Of the learning rate: linearly up from 0 over the warm-up, then down to 0 along a line or a cosine."""
        rising = int(self.warmup * self.steps)
        if step < rising:
            return step / rising
        left = (self.steps - step) / (self.steps - rising)
        return left if self.schedule == "linear" else (1 - cos(pi * left)) / 2

    def is_averaged(self, step: int) -> bool:
        """Whether the weights after this step count toward the final ones."""
        return step + 1 > (1 - self.weight_averaging) * self.steps


def fit(
    model: nn.Module,
    criterion: nn.Module,
    loader: Loader,
    schedule: Schedule,
    validate: Callable[[], dict[str, float]],
    *,
    hardware: Hardware,
    seed: Seed,
    checkpoint: Checkpoint | None = None,
) -> History:
    """Train `model` in place, from the `checkpoint` if there is one. Returns each epoch's metrics.

    `criterion(model, batch, rng)` gives the loss. Any parameters of its own are trained too.
    """
    idle_parameters = distributed.world_size() > 1 and getattr(model, "has_idle_parameters", False)
    accelerator = distributed.init_process_group(hardware, idle_parameters=idle_parameters)
    modules = nn.ModuleDict({"model": model, "objective": criterion}).to(accelerator.device)
    averaged = None
    if schedule.weight_averaging:
        averaged = AveragedModel(model, use_buffers=True).requires_grad_(False)
        modules["averaged"] = averaged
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
        log.info(f"Resuming from step {position.step:,} of {schedule.steps:,}")
    if accelerator.scaler and position.scaler:
        accelerator.scaler.load_state_dict(position.scaler)
    parts = loader.batches.accumulate
    batches = iter(loader.from_step(position.step))

    def gradients(step: int) -> float:
        total = torch.zeros((), device=accelerator.device)
        for part in range(parts):
            batch = send_to_device(next(batches), accelerator.device, non_blocking=True)
            rng = seed.rng(STEP, step, distributed.rank() * parts + part)
            torch.manual_seed(rng.integers(2**32))  # for dropout
            with nullcontext() if part == parts - 1 else accelerator.no_sync(prepared):
                loss = criterion(prepared, batch, rng) / parts
                accelerator.backward(loss)
            total += loss.detach()
        for own in criterion.parameters():  # Accelerate averages only the model's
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
            if averaged and schedule.is_averaged(step):
                averaged.update_parameters(model)
                if step + 1 == schedule.steps:
                    model.load_state_dict(averaged.module.state_dict())
            position.step = step + 1
            position.epoch_loss = loss + (position.epoch_loss if within else 0)
            bar.update()
            if not distributed.is_rank_zero():
                continue
            if ended := within + 1 == schedule.steps_per_epoch:
                prepared.eval()
                metrics = {"loss": position.epoch_loss / schedule.steps_per_epoch, **validate()}
                prepared.train()
                line = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
                log.info(f"epoch {epoch + 1:>2}/{schedule.epochs}  {line}  {time.perf_counter() - began:.1f} s")
                position.history.append({"epoch": epoch + 1, **metrics})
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
            "--set accumulate=4 a batch is taken in four parts, and an unfinished run resumes."
        ) from None


# --- A run while it trains: one command at a time, resuming where an earlier one stopped


PLAN = "plan.json"
# They decide where and how fast a run trains, and not what it learns, so they may change when it moves.
FREE_FIELDS = ("device", "precision", "workers", "accumulate")


def check_can_train(out: Path, config: Config, *, overwrite: bool) -> None:
    """The refusals of `training`, for asking before long preparation."""
    distributed.silence_other_ranks()
    if distributed.is_rank_zero():
        run_writing.complete_replacement(out)
        run_writing.check_free(out, overwrite=overwrite)
        if (out / run_folder.STARTED).exists():
            with run_writing.locked(out):
                _resumes(out, config, None, overwrite=overwrite)


@contextmanager
def replacing_run(out: Path, *, overwrite: bool) -> Iterator[Path]:
    """Around `training`, which gets the folder that this yields. A finished run in `out` stays until the end."""
    distributed.barrier()
    if distributed.is_rank_zero():
        with run_writing.replacing(out, overwrite=overwrite) as folder:
            yield folder
    else:
        yield run_writing.place_to_write(out)
    distributed.barrier()


@contextmanager
def training(out: Path, config: Config, data_id: str, *, overwrite: bool) -> Iterator[None]:
    """Hold `out` while the block trains and finishes the run. `data_id` stands for what it trains on."""
    began = time.perf_counter()
    began_cpu = time.process_time()
    with ExitStack() as held:
        if distributed.is_rank_zero():
            held.enter_context(run_writing.locked(out))
            run_writing.check_free(out, overwrite=overwrite)
            if not (resumes := _resumes(out, config, data_id, overwrite=overwrite)):
                run_writing.start(out)
                write_json(
                    out / run_folder.CHECKPOINTS / PLAN, PLAN_FORMAT, {"config": asdict(config), "data": data_id}
                )
            for folder in (out, out / run_folder.CHECKPOINTS, out / run_folder.WEIGHTS):
                clear_drafts(folder)
            held.enter_context(logging_to(out / run_folder.LOG))
            if resumes:
                log.info(f"Resuming the unfinished run in {out}")
        distributed.barrier()
        yield
        distributed.barrier()
        if distributed.is_rank_zero():
            run_writing.remove_checkpoints(out)
            log.info(
                f"Finished in {(time.perf_counter() - began) / 60:.1f} min "
                f"({(time.process_time() - began_cpu) / 60:.1f} CPU min, loader workers apart): "
                f"{out.parent if out.name == run_writing.REPLACEMENT else out}"
            )


def train_once(out: Path, name: str, network: nn.Module, train: Callable[[Checkpoint], History]) -> History:
    """Call `train`, unless an earlier command finished this network. Either way `network` ends up trained."""
    stem = out / run_folder.CHECKPOINTS / name.replace(" ", "_")
    if not re.fullmatch(run_writing.NETWORK_NAMES, stem.name):
        raise ValueError(f"Add {stem.name} to NETWORK_NAMES, or a new start would take over its old checkpoint.")
    done = stem.with_suffix(".json")
    weights = stem.with_suffix(".finished.safetensors")
    if done.exists():
        log.info(f"Finished before, and not trained again: {name}")
        network.load_state_dict(read_weights(weights))
        return read_json(done, HISTORY_FORMAT)["history"]
    checkpoint = Checkpoint(stem.with_suffix(".safetensors"))
    history = train(checkpoint)
    if distributed.is_rank_zero():
        write_weights(weights, network)
        write_json(done, HISTORY_FORMAT, {"history": history})
        checkpoint.path.unlink(missing_ok=True)
    return history


def write_histories(out: Path, histories: dict[str, History]) -> None:
    epochs = [{"network": name, **row} for name, history in histories.items() for row in history]
    columns = list(dict.fromkeys(name for row in epochs for name in row))
    write_table(out / run_folder.HISTORY, columns, [[row.get(name, "") for name in columns] for row in epochs])
    plots.learning_curves(histories).save(out / run_folder.LEARNING_CURVES)


def _resumes(out: Path, config: Config, data_id: str | None, *, overwrite: bool) -> bool:
    """Whether `out` holds unfinished work of this very run. Other unfinished work is given up only when asked."""
    plan_file = out / run_folder.CHECKPOINTS / PLAN
    if (out / run_folder.MANIFEST).exists() or not plan_file.exists() or not any(out.rglob("[!.]*.safetensors")):
        return False
    plan = read_json(plan_file, PLAN_FORMAT)
    changes = changes_between(build(type(config), plan["config"]), config)
    differences = [
        f"{name} was {old} and is now {new}" for name, old, new in changes if name.split(".")[-1] not in FREE_FIELDS
    ]
    if data_id not in (None, plan["data"]):
        differences.append("the training data has changed")
    if differences and not overwrite:
        raise UserError(
            f"{out} holds an unfinished run that differs: {some(differences)}. "
            "Resume it as it was, choose another --out, or add --overwrite to start again."
        )
    return not differences
