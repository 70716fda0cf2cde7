"""The losses, the training loop that every kind of model shares, and the loop over folds."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from math import cos, pi
from typing import Protocol

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, linear, softplus
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import Dataset

from .augment import levelled_waveforms, spec_augment, union_mixup
from .birdnet_network import BirdNetClassifier, Convolution
from .common import distributed
from .common.hardware import Hardware
from .common.logging import log, progress
from .common.storage import fingerprint
from .corpus.features import Teacher
from .corpus.folds import extras_by_held_out_recordists
from .corpus.recordings import Corpus, Labelled
from .corpus.soundscapes import MIN_PRESENT, SoundscapeCorpus, TeacherScores, Track
from .corpus.validation import Validation, score_every_window, score_first_windows
from .data import START, STEP, Batches, Example, Loader, Seed
from .errors import UserError, plural
from .hooks import SpectrogramTransform, UserLoss, WaveformTransform, trying
from .media.cache import Cache
from .media.spectrogram import Spectrogram
from .model_zoo import AudioNetwork, Network, Weights, build_network, read_weights, write_weights
from .models.run_folder import Run
from .models.run_predictor import RunPredictor
from .models.run_writing import Checkpoint, History, OutOfTime, Progress, train_once
from .schema import HEADS, AudioConfig, DetectorConfig

FOCAL_GAMMA = 2
BCE_IN_SOFT_AUC = 0.25
TEMPERATURE = 3
ANCHORED_CLASSES = 10  # a window's top-k classes, which weigh as much as all of BirdNET's classes together
MIN_TEACHER_SCORE = 1e-5  # a teacher's cached scores are float16, which is imprecise below this

# --- Losses. Each takes logits, targets and a mask of known targets, all (clips, species), and sums over species

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def bce_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, target, known, reduction="sum") / len(target)


def focal_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Compute focal loss, weighting by the distance to the target so that it also works for soft targets."""
    errors = binary_cross_entropy_with_logits(logits, target, known, reduction="none")
    return (errors * (logits.sigmoid() - target).abs() ** FOCAL_GAMMA).sum() / len(target)


def soft_auc_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Penalise pairs of clips that rank in the wrong order for a species. Some BCE keeps the scores calibrated."""
    pairs = (target[:, None] - target[None]).relu() * known[:, None] * known[None]
    ranking = (pairs * softplus(logits[None] - logits[:, None])).sum() / pairs.sum().clamp(min=1)
    return ranking + BCE_IN_SOFT_AUC * bce_loss(logits, target, known)


def softened_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Add to BCE a second BCE at a higher temperature, to learn from a teacher's low scores for rare species."""
    softened = (target.logit(MIN_TEACHER_SCORE) / TEMPERATURE).sigmoid()
    return bce_loss(logits, target, known) + TEMPERATURE**2 * bce_loss(logits / TEMPERATURE, softened, known)


def softmax_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Compute each present species' cross-entropy against the absent ones. It learns ranks far faster than BCE."""
    present = target >= MIN_PRESENT
    absent = (known > 0) & ~present
    rivals = logits.masked_fill(~absent, -1e4).logsumexp(dim=1, keepdim=True)
    return (target.where(present, 0) * softplus(rivals - logits)).sum(dim=1).mean()


def softmax_and_bce_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Add cross-entropy, for single-species recordings, to BCE, which keeps each logit's sigmoid a probability."""
    return softmax_loss(logits, target, known) + bce_loss(logits, target, known)


LOSSES: dict[str, Loss] = {
    "bce": bce_loss,
    "focal": focal_loss,
    "soft_auc": soft_auc_loss,
    "softened": softened_loss,
    "softmax": softmax_and_bce_loss,
}


# --- Losses of a whole batch: each module calls the model


class BatchLoss(nn.Module):
    """The base of every recipe's loss. It holds the front end, spectrogram augmentation and the config's loss."""

    def __init__(self, config: AudioConfig) -> None:
        super().__init__()
        self.config = config
        self.spectrogram = Spectrogram(config.front_end)
        self.is_own_loss = config.loss not in LOSSES
        self.loss: Callable[..., Tensor] = UserLoss(config.loss) if self.is_own_loss else LOSSES[config.loss]
        self.transform = SpectrogramTransform(config.transform) if config.transform else None

    def augmented_loss(
        self, model: nn.Module, spectrograms: Tensor, target: Tensor, known: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Apply SpecAugment and the user's transform, run the model, and return the loss and the embeddings."""
        if self.config.time_mask or self.config.frequency_mask:
            spectrograms = spec_augment(spectrograms, rng, self.config.time_mask, self.config.frequency_mask)
        if self.transform:
            spectrograms, target, known = self.transform(spectrograms, target, known, rng)
        logits, embeddings, frame_logits = model(spectrograms, with_frames=True)
        if self.is_own_loss:
            return self.loss(logits, target, known, frame_logits), embeddings
        loss = self.built_in_loss(logits, target, known)
        if frame_logits is not None and self.config.head not in HEADS:  # or nothing might train those logits
            loss = (loss + self.built_in_loss(frame_logits.amax(dim=2), target, known)) / 2
        return loss, embeddings

    def built_in_loss(self, logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
        """Return the recipe's loss, for a config that names one of `LOSSES`."""
        return self.loss(logits, target, known)

    def mixed_up(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Apply the published mixup to a batch, with probability `mixup_p`."""
        settings = self.config.augment
        if rng.random() >= settings.mixup_p:
            return inputs, targets
        partners = torch.from_numpy(rng.permutation(len(targets))).to(targets.device, non_blocking=True)
        return union_mixup(inputs, targets, partners, rng.beta(settings.mixup_alpha, settings.mixup_alpha))


class CropLoss(BatchLoss):
    """The published recipe's loss. It computes spectrograms on the device and applies mixup to some batches."""

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        spectrograms, targets = self.mixed_up(self.spectrogram(batch["waveform"]), batch["target"], rng)
        return self.augmented_loss(model, spectrograms, targets, torch.ones_like(targets), rng)[0]

    def built_in_loss(self, logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
        if self.loss is bce_loss:  # as published, to the last bit
            return binary_cross_entropy_with_logits(logits, target)
        return self.loss(logits, target, known) / target.shape[1]


class SceneLoss(BatchLoss):
    """The loss for scenes and soundscapes: the config's loss, a softmax term, and embedding distillation."""

    def __init__(self, config: AudioConfig, features: int, teacher_features: int) -> None:
        super().__init__(config)
        self.settings = config.scenes or config.soundscapes
        self.to_teacher = nn.Linear(features, teacher_features) if teacher_features else None

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        spectrograms = self.spectrogram.scaled(batch["power"])
        loss, embeddings = self.augmented_loss(model, spectrograms, batch["target"], batch["known"], rng)
        if self.to_teacher:
            has_embedding = batch["embedding"].any(dim=1)
            distance = 1 - cosine_similarity(self.to_teacher(embeddings), batch["embedding"])
            loss = loss + self.settings.embedding_weight * (distance * has_embedding).mean()
        return loss

    def built_in_loss(self, logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
        return self.loss(logits, target, known) + self.settings.softmax_weight * softmax_loss(logits, target, known)


class Anchor(nn.Module):
    """A penalty on how far fine-tuned embeddings have moved the logits of BirdNET's original last layer, `head`.

    It is the mean squared change over all classes, plus that over each window's top-k classes outside `taught`.
    """

    weight: Tensor
    bias: Tensor
    taught: Tensor

    def __init__(self, head: Convolution, taught: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("weight", head.weight.detach().flatten(1), persistent=False)
        self.register_buffer("bias", head.bias.detach(), persistent=False)
        self.register_buffer("taught", torch.tensor(taught, dtype=torch.long), persistent=False)

    def forward(self, embeddings: Tensor, original_embeddings: Tensor) -> Tensor:
        change = linear(embeddings - original_embeddings, self.weight).square()
        original = linear(original_embeddings, self.weight, self.bias).index_fill(1, self.taught, -torch.inf)
        return change.mean() + change.gather(1, original.topk(ANCHORED_CLASSES).indices).mean()


class BirdNetLoss(BatchLoss):
    """The loss for fine-tuning BirdNET: the config's loss, and terms that keep the network close to the original.

    `original` is BirdNET with the run's outputs. If `anchor_weight` is set, it scores the same audio, and its scores
    replace the unknown targets. Each target is fitted by sigmoid(`slope` * (logit + `shift`)), so that the logit
    itself stays on BirdNET's scale.
    """

    slope: Tensor
    shift: Tensor

    def __init__(
        self, config: AudioConfig, original: BirdNetClassifier, anchor: Anchor, slope: Tensor, shift: Tensor
    ) -> None:
        super().__init__(config)
        self._original = [original]  # in a list, so that it is neither trained nor saved with this module
        self.anchor = anchor
        self.register_buffer("slope", slope, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        waveforms = batch["waveform"]
        target = batch["target"]
        if self.config.recipe == "crops":
            waveforms, target = self.mixed_up(levelled_waveforms(waveforms), target, rng)
        original = self._original[0].to(waveforms.device)
        maps = None if self.config.slim else original.frozen_maps(waveforms)  # both networks share the frozen layers
        logits, embeddings = model(waveforms, maps)
        logits = self._on_target_scale(logits)
        known = batch.get("known", torch.ones_like(target))
        if not self.config.anchor_weight:
            return self.loss(logits, target, known)
        with torch.no_grad():
            original_logits, original_embeddings = original(waveforms, maps)
        target = target.where(known > 0, self._on_target_scale(original_logits).sigmoid())
        drift = self.anchor(embeddings, original_embeddings)
        return self.loss(logits, target, torch.ones_like(known)) + self.config.anchor_weight * drift

    def _on_target_scale(self, logits: Tensor) -> Tensor:
        return self.slope * (logits + self.shift)


def try_hooks(config: AudioConfig, n_species: int) -> None:
    """Build the network, and run the user's own head, loss and transforms on one batch of noise."""
    network = build_network(config, n_species)
    rng = np.random.default_rng(0)
    size = max(config.batch_size // config.accumulate // distributed.world_size(), 2)
    samples = rng.normal(0, 0.1, config.front_end.window_samples).astype(np.float32)
    if transform := WaveformTransform(config):
        with trying(f"waveform_transform {transform.name}"):
            for _ in range(size):  # a step that applies only now and then must get its turn
                transform(samples, rng)
    criterion = BatchLoss(config)
    if not (criterion.is_own_loss or criterion.transform):
        return
    target = torch.eye(n_species)[torch.arange(size) % n_species]
    known = torch.ones_like(target)
    frame_logits = None
    if isinstance(network, AudioNetwork):
        spectrograms = criterion.spectrogram(torch.from_numpy(samples)[None])
        with torch.no_grad():
            frame_logits = network.eval()(spectrograms, with_frames=True)[2]
        if criterion.transform:
            with trying(f"transform {config.transform}"):
                criterion.transform(spectrograms.repeat(size, 1, 1, 1), target, known, rng)
    if criterion.is_own_loss:
        frames = None if frame_logits is None else frame_logits.repeat(size, 1, 1).requires_grad_()
        with trying(f"loss {config.loss}"):
            criterion.loss(torch.zeros_like(target, requires_grad=True), target, known, frames).backward()


# --- The training loop


STEPS_PER_CHECK = 50
MAX_SKIPPED_IN_A_ROW = 50
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length of training, and the settings of the optimiser, the learning rate and weight averaging."""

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
        """Build a schedule from the config's fields of the same names and the number of batches in an epoch."""
        shared = {option.name: getattr(config, option.name) for option in fields(cls) if hasattr(config, option.name)}
        return cls(steps_per_epoch=len(batches.starts), **shared)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def factor(self, step: int) -> float:
        """Return the learning rate's multiplier at `step`: a linear warm-up, then linear or cosine decay to 0."""
        warmup_steps = int(self.warmup * self.steps)
        if step < warmup_steps:
            return step / warmup_steps
        remaining = (self.steps - step) / (self.steps - warmup_steps)
        return remaining if self.schedule == "linear" else (1 - cos(pi * remaining)) / 2

    def is_averaged(self, step: int) -> bool:
        """Return whether the weights after this step are part of the final weight average."""
        return step + 1 > (1 - self.weight_averaging) * self.steps


class LossMeter:
    """A sum of the steps' losses, which stays on the device until it is collected.

    In fp16 the gradient scaler `skips` a batch that overflows. That batch must then leave no trace in the sum, or in
    the model's batch normalisation statistics.
    """

    def __init__(self, model: nn.Module, *, skips: bool, device: torch.device) -> None:
        self.skips = skips
        self.skipped = 0
        self._buffers = [buffer for buffer in model.buffers() if skips and buffer.is_floating_point()]
        self._last_good = [buffer.clone() for buffer in self._buffers]
        self._sum, self._failed, self._failed_in_a_row = torch.zeros(3, device=device)

    def add(self, loss: Tensor) -> None:
        is_finite = loss.isfinite()
        self._sum = self._sum + loss.where(is_finite, 0)
        self._failed = self._failed + ~is_finite
        self._failed_in_a_row = (self._failed_in_a_row + 1) * ~is_finite
        for buffer, good in zip(self._buffers, self._last_good, strict=True):
            buffer.copy_(torch.where(is_finite, buffer, good, out=good))

    def collect(self) -> float | None:
        """Return the sum since the last call, or None if training has diverged."""
        total, failed, in_a_row = torch.stack([self._sum, self._failed, self._failed_in_a_row]).tolist()
        self._sum, self._failed = torch.zeros(2, device=self._sum.device)
        self.skipped += int(failed)
        return None if (in_a_row >= MAX_SKIPPED_IN_A_ROW if self.skips else failed) else total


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
    logged: Sequence[str] | None = None,
) -> History:
    """Train `model` in place, resuming from `checkpoint` if there is one, and return each epoch's metrics.

    `criterion(model, batch, rng)` returns the loss. If the criterion has parameters, they are trained too.
    The log shows the loss and the `logged` metrics, or all of them.
    """
    idle_parameters = distributed.world_size() > 1 and getattr(model, "has_idle_parameters", False)
    accelerator = distributed.init_process_group(hardware, idle_parameters=idle_parameters)
    modules = nn.ModuleDict({"model": model, "objective": criterion}).to(accelerator.device)
    averaged = None
    if schedule.weight_averaging:
        averaged = AveragedModel(model, use_buffers=True).requires_grad_(False)
        modules["averaged"] = averaged
    named = [(name, param) for name, param in modules.named_parameters() if param.requires_grad]
    groups = [
        {"params": [param for name, param in named if (".backbone." in name) == pretrained], "share": share}
        for pretrained, share in ((True, schedule.backbone_rate_share), (False, 1.0))
    ]
    # With no weight decay, AdamW is Adam.
    optimizer = torch.optim.AdamW(groups, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True)
    position = checkpoint.restore(modules, optimizer) if checkpoint else Progress()
    prepared, stepper = accelerator.prepare(model, optimizer)
    if position.step:
        log.info(f"Resuming from step {position.step:,} of {schedule.steps:,}")
    if accelerator.scaler and position.scaler:
        accelerator.scaler.load_state_dict(position.scaler)
    if position.step % schedule.steps_per_epoch == 0:
        position.epoch_loss = 0.0
    parts = loader.batches.accumulate
    batches = iter(loader.from_step(position.step))

    losses = LossMeter(model, skips=accelerator.scaler is not None, device=accelerator.device)
    torch.backends.cudnn.benchmark = True  # every batch has the same shape

    def accumulate_gradients(step: int) -> Tensor:
        total = torch.zeros((), device=accelerator.device)
        for part in range(parts):
            batch = send_to_device(next(batches), accelerator.device, non_blocking=True)
            rng = seed.rng(STEP, step, distributed.rank() * parts + part)
            torch.manual_seed(rng.integers(2**32))  # for dropout
            with nullcontext() if part == parts - 1 else accelerator.no_sync(prepared):
                loss = criterion(prepared, batch, rng) / parts
                accelerator.backward(loss)
            total += loss.detach()
        for param in criterion.parameters():  # Accelerate averages only the model's gradients
            if param.grad is not None:
                param.grad = accelerator.reduce(param.grad, "mean")
        return accelerator.reduce(total, "mean")

    began = time.perf_counter()
    prepared.train()
    with progress(what="Training", unit="step", total=schedule.steps, initial=position.step) as bar, _explain_oom():
        for step in range(position.step, schedule.steps):
            epoch, step_in_epoch = divmod(step, schedule.steps_per_epoch)
            losses.add(accumulate_gradients(step))
            for group in optimizer.param_groups:
                group["lr"] = schedule.learning_rate * group["share"] * schedule.factor(step)
            if schedule.max_gradient_norm:
                accelerator.clip_grad_norm_([param for _, param in named], schedule.max_gradient_norm)
            stepper.step()
            stepper.zero_grad()
            if averaged and schedule.is_averaged(step):
                averaged.update_parameters(model)
                if step + 1 == schedule.steps:
                    model.load_state_dict(averaged.module.state_dict())
            position.step = step + 1
            bar.update()
            ended = step_in_epoch + 1 == schedule.steps_per_epoch
            # Reading a value makes the CPU wait for the GPU, so it is done seldom.
            if not (ended or hardware.device == "cpu" or position.step % STEPS_PER_CHECK == 0):
                continue
            if (loss_sum := losses.collect()) is None:
                raise _divergence_error(epoch + 1, step, checkpoint)
            position.epoch_loss += loss_sum
            stops = checkpoint is not None and distributed.any_rank(checkpoint.is_out_of_time, accelerator.device)
            if ended and distributed.is_rank_zero():
                prepared.eval()
                metrics = {"loss": position.epoch_loss / schedule.steps_per_epoch, **validate()}
                prepared.train()
                shown = ["loss", *(name for name in logged if name in metrics)] if logged else metrics
                line = "  ".join(f"{name} {metrics[name]:.4f}" for name in shown)
                log.info(f"epoch {epoch + 1:>2}/{schedule.epochs}  {line}  {time.perf_counter() - began:.1f} s")
                position.history.append({"epoch": epoch + 1, **metrics})
                if checkpoint:
                    checkpoint.record(position.history)
                began = time.perf_counter()
            if ended:
                position.epoch_loss = 0.0
            if checkpoint and position.step < schedule.steps:
                if distributed.is_rank_zero() and (stops or checkpoint.is_due(epoch_ended=ended)):
                    position.scaler = accelerator.scaler.state_dict() if accelerator.scaler else {}
                    checkpoint.save(modules, optimizer, position)
                if stops:
                    distributed.barrier()
                    raise OutOfTime(
                        f"Training stopped at its time limit, at step {position.step:,} of {schedule.steps:,}. "
                        "Repeat the command to resume."
                    )
    if losses.skipped:
        log.warning(f"skipped {plural(losses.skipped, 'batch', 'batches')} whose loss was not finite in fp16")
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise _divergence_error(schedule.epochs, schedule.steps, checkpoint)
    accelerator.unwrap_model(prepared, keep_fp32_wrapper=False).eval()
    return position.history


def _divergence_error(epoch: int, step: int, checkpoint: Checkpoint | None) -> UserError:
    kept = f"The last good weights are in {checkpoint.path}. " if checkpoint and checkpoint.path.exists() else ""
    return UserError(
        f"The loss is no longer finite at step {step + 1:,}, in epoch {epoch}. {kept}"
        "Lower learning_rate. If you train in 16 bits, try --set precision=fp32."
    )


@contextmanager
def _explain_oom() -> Iterator[None]:
    """Turn an out-of-memory error into a `UserError` that says how to use less memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error).lower() for words in OUT_OF_MEMORY):
            raise
        raise UserError(
            "Training ran out of memory. Lower batch_size, or keep it and raise accumulate: with "
            "--set accumulate=4 a batch is taken in four parts, and an unfinished run resumes."
        ) from None


# --- Training one network for each fold


DatasetAndLoss = tuple[Dataset[Example], int, nn.Module]  # the dataset, examples per epoch, and the loss


class TrainingRecipe(Protocol):
    def dataset_and_loss(
        self, items: Sequence[Labelled], seed: Seed, features: int, tracks: Sequence[Track] = ()
    ) -> DatasetAndLoss: ...


@dataclass
class FoldTrainer:
    """The trainer of a run's networks. `folds` has each recording's fold; `histories` gets an entry per network."""

    run: Run[AudioConfig]
    corpus: Corpus
    folds: np.ndarray
    soundscapes: SoundscapeCorpus
    recipe: TrainingRecipe
    hardware: Hardware
    start: Weights | None
    cache: Cache
    logged: Sequence[str] = ()
    inherit: Callable[[Network, int | None], None] | None = None  # gives a fold the weights of an earlier stage
    finished: Sequence[int | None] = ()  # the folds whose weights are in the run already
    histories: dict[str, History] = field(default_factory=dict)

    def train(self, fold: int | None) -> Validation:
        """Train the network that holds out `fold`, write its weights, and return its scores on that fold."""
        config = self.run.config
        if fold in self.finished:
            network = self._new_network(read_weights(self.run.weights(fold))).eval()
            return self.validate(network, fold) if distributed.is_rank_zero() else Validation(None, None)
        items = self._training_items(fold)
        tracks = self.soundscapes.training(fold)
        epochs = config.epochs
        if fold is None and config.refit_epochs is not None:  # train as long as all folds and the refit together
            epochs = config.epochs * len(config.trained_folds) + config.refit_epochs
        for number in range(1, (config.rounds if tracks else 1) + 1):
            title = "all" if fold is None else f"fold {fold}"
            if number > 1:
                log.info(f"Round {number} of {config.rounds}: the last round's network labels the soundscapes")
                tracks = self._labelled_by_last_round(tracks, fold)
                title += f" round {number}"
            network = self._train_network(title, fold, items, tracks, self.start, epochs)
            if distributed.is_rank_zero():
                write_weights(self.run.weights(fold), network.eval())
        return self.validate(network, fold) if distributed.is_rank_zero() else Validation(None, None)

    def refit(self, epochs: int) -> None:
        """Replace the folds' networks with the mean of their weights, trained on all data for `epochs` more epochs.

        Networks fine-tuned from the same weights stay so close that their mean does about as well as their ensemble.
        """
        distributed.barrier()
        parts = [read_weights(file) for file in self.run.weight_files]
        mean = {name: torch.stack([part[name] for part in parts]).double().mean(dim=0).float() for name in parts[0]}
        if epochs:
            network = self._train_network("all", None, self.corpus.items, self.soundscapes.tracks, mean, epochs)
        else:
            network = self._new_network(mean)
        distributed.barrier()
        if distributed.is_rank_zero():
            write_weights(self.run.weights(None), network)
            for file in self.run.weight_files:
                file.unlink()

    def _training_items(self, fold: int | None) -> list[Labelled]:
        config = self.run.config
        is_training = self.folds != fold
        if (
            config.group_by_recordist
            and (leaky := extras_by_held_out_recordists(self.corpus.recordings, self.folds, fold)).any()
        ):
            log.info(f"Fold {fold} leaves out {leaky.sum():,} extra recordings by the recordists that it validates on")
            is_training &= ~leaky
        items = [item for item, kept in zip(self.corpus.items, is_training, strict=True) if kept]
        if len(items) < 2 and config.recipe != "soundscapes":
            raise UserError(f"Fold {fold} leaves one recording to train on. Add recordings, or --set folds=none.")
        return items

    def _new_network(self, start: Weights | None) -> Network:
        network = build_network(self.run.config, len(self.run.species))
        if start is not None:
            network.start_from(start)
        return network.on(self.hardware.device)

    def _train_network(
        self,
        title: str,
        fold: int | None,
        items: Sequence[Labelled],
        tracks: Sequence[Track],
        start: Weights | None,
        epochs: int,
    ) -> Network:
        config = replace(self.run.config, epochs=epochs)
        seed = Seed(config.seed, fold)
        torch.manual_seed(seed.rng(START).integers(2**32))
        network = self._new_network(start)
        if self.inherit and start is self.start:  # a refit starts from this run's own folds
            self.inherit(network, fold)
        held_out = np.count_nonzero(self.folds == fold) + len(self.soundscapes.held_out(fold))
        log.info(
            f"{'All recordings' if fold is None else f'Fold {fold}'}: {len(items) + len(tracks):,} to train on, "
            f"{held_out:,} to validate on, {sum(param.numel() for param in network.parameters()):,} parameters"
        )
        if config.confidence_from and not config.crops_by_backbone:
            _log_curves(items, config.confidence_from)

        examples, per_epoch, criterion = self.recipe.dataset_and_loss(items, seed, network.features, tracks)
        log.info(f"Examples from data.{type(examples).__name__}, loss from train.{type(criterion).__name__}")
        batches = Batches(per_epoch, config.batch_size, config.epochs, seed, config.accumulate)

        def train(checkpoint: Checkpoint) -> History:
            return fit(
                network,
                criterion,
                Loader(examples, batches, self.hardware, config.workers),
                Schedule.of(config, batches),
                lambda: self.validate(network, fold).metrics(),
                hardware=self.hardware,
                seed=seed,
                checkpoint=checkpoint,
                logged=self.logged,
            )

        self.histories[title] = train_once(self.run.folder, title, network, train)
        return network

    def validate(self, network: Network, fold: int | None) -> Validation:
        """Score the recordings and soundscapes that `fold` holds out with `network`."""
        predictor = RunPredictor(self.run, self.hardware, [network])
        held_out = np.flatnonzero(self.folds == fold)
        recordings = [self.corpus.recordings[row] for row in held_out]
        tracks = self.soundscapes.held_out(fold)
        items = [self.corpus.items[row] for row in held_out]
        return Validation(
            score_first_windows(predictor, recordings, items, fold or 0) if recordings else None,
            score_every_window(predictor, tracks, fold or 0) if tracks else None,
        )

    def _labelled_by_last_round(self, tracks: Sequence[Track], fold: int | None) -> list[Track]:
        """Add the last round's scores to `tracks` (noisy student), from this fold's network only to avoid leakage."""
        distributed.barrier()
        run = replace(self.run, fingerprint=fingerprint([self.run.weights(fold)]))
        with distributed.rank_zero_first():
            last = Teacher([RunPredictor.load(run, self.hardware, [fold])], run.config.teacher_power)
            outputs = last.outputs([track.sound for track in tracks], run.species, self.cache)
        return [
            replace(track, earlier=TeacherScores(outputs[track.sound], range(len(run.species)))) for track in tracks
        ]


def _log_curves(items: Sequence[Labelled], source: str) -> None:
    """Log how many recordings have a confidence curve, and warn if some have none."""
    with_curve = sum(item.curve is not None for item in items)
    log.info(f"Confidence cropping for {with_curve:,} of the {len(items):,} recordings to train on")
    if with_curve < len(items):
        log.warning(
            f"{len(items) - with_curve:,} have no curve, and are cropped without one. A run has curves only for the "
            f"folds it held out, so train every fold of {source} on this data and run `fieldmark confidence` again."
        )
