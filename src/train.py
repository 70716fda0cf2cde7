"""The losses, the training loop that every kind of model shares, and the loop over folds."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from math import cos, isfinite, pi
from pathlib import Path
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
from .corpus.features import prepare_teacher
from .corpus.folds import sitting_out
from .corpus.recordings import Corpus, Labelled
from .corpus.soundscapes import MIN_PRESENT, SoundscapeCorpus, TeacherScores, Track
from .corpus.validation import Validation, every_window, first_windows
from .data import START, STEP, Batches, Example, Loader, Seed
from .errors import UserError
from .media.spectrogram import Spectrogram
from .model_zoo import Network, Weights, build_network, read_weights, write_weights
from .models.run_folder import Run
from .models.run_predictor import RunPredictor
from .models.run_writing import Checkpoint, History, Progress, train_once
from .project import users_own
from .schema import AudioConfig, DetectorConfig

FOCAL_GAMMA = 2
BCE_IN_SOFT_AUC = 0.25
TEMPERATURE = 3
ANCHORED_CLASSES = 10  # the likeliest in a window, which count as much as all of BirdNET's classes together
FAINTEST_SCORE = 1e-5  # a teacher's cached scores are float16, which holds little below this

# --- Losses. Each takes logits, targets and a mask of known targets, all (clips, species), and sums over species

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def bce_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, target, known, reduction="sum") / len(target)


def focal_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Weighted by the distance to the target, the form of focal loss that also holds for soft targets."""
    errors = binary_cross_entropy_with_logits(logits, target, known, reduction="none")
    return (errors * (logits.sigmoid() - target).abs() ** FOCAL_GAMMA).sum() / len(target)


def soft_auc_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """For each species, every pair of clips should rank as their targets do. Some BCE keeps scores calibrated."""
    pairs = (target[:, None] - target[None]).relu() * known[:, None] * known[None]
    ranking = (pairs * softplus(logits[None] - logits[:, None])).sum() / pairs.sum().clamp(min=1)
    return ranking + BCE_IN_SOFT_AUC * bce_loss(logits, target, known)


def softened_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """BCE, and BCE again at a temperature, where a teacher's faint scores for rare species teach something too."""
    softened = (target.logit(FAINTEST_SCORE) / TEMPERATURE).sigmoid()
    return bce_loss(logits, target, known) + TEMPERATURE**2 * bce_loss(logits / TEMPERATURE, softened, known)


def softmax_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Each bird of a scene against all absent species, which ranks species far sooner than binary terms do."""
    present = target >= MIN_PRESENT
    absent = (known > 0) & ~present
    rivals = logits.masked_fill(~absent, -1e4).logsumexp(dim=1, keepdim=True)
    return (target.where(present, 0) * softplus(rivals - logits)).sum(dim=1).mean()


def softmax_and_bce_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Cross-entropy for recordings of one species. BCE beside it keeps the sigmoid of a logit a probability."""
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
    """What every recipe shares: the front end, the changes to its spectrograms, and the config's loss."""

    def __init__(self, config: AudioConfig) -> None:
        super().__init__()
        self.config = config
        self.spectrogram = Spectrogram(config.front_end)
        self.loss = LOSSES.get(config.loss) or users_own("loss", config.loss, list(LOSSES))
        self.transform = users_own("transform", config.transform) if config.transform else None

    def augmented(self, spectrograms: Tensor, rng: np.random.Generator) -> Tensor:
        if self.config.time_mask or self.config.frequency_mask:
            spectrograms = spec_augment(spectrograms, rng, self.config.time_mask, self.config.frequency_mask)
        return self.transform(spectrograms, rng) if self.transform else spectrograms

    def mixed_up(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Apply the published mixup, to a share of the batches."""
        settings = self.config.augment
        if rng.random() >= settings.mixup_p:
            return inputs, targets
        partners = torch.from_numpy(rng.permutation(len(targets))).to(targets.device, non_blocking=True)
        return union_mixup(inputs, targets, partners, rng.beta(settings.mixup_alpha, settings.mixup_alpha))


class CropLoss(BatchLoss):
    """The published loss: spectrograms are made on the device, and some batches are mixed up."""

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        spectrograms, targets = self.mixed_up(self.spectrogram(batch["waveform"]), batch["target"], rng)
        logits, _ = model(self.augmented(spectrograms, rng))
        if self.loss is bce_loss:
            return binary_cross_entropy_with_logits(logits, targets)
        return self.loss(logits, targets, torch.ones_like(targets)) / targets.shape[1]


class SceneLoss(BatchLoss):
    """On scenes or soundscapes: the config's loss, a softmax term, and a pull toward a teacher's embeddings."""

    def __init__(self, config: AudioConfig, features: int, teacher_features: int) -> None:
        super().__init__(config)
        self.settings = config.scenes or config.soundscapes
        self.to_teacher = nn.Linear(features, teacher_features) if teacher_features else None

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        logits, embeddings = model(self.augmented(self.spectrogram.scaled(batch["power"]), rng))
        target = batch["target"]
        known = batch["known"]
        loss = self.loss(logits, target, known) + self.settings.softmax_weight * softmax_loss(logits, target, known)
        if self.to_teacher:
            taught = batch["embedding"].any(dim=1)
            distance = 1 - cosine_similarity(self.to_teacher(embeddings), batch["embedding"])
            loss = loss + self.settings.embedding_weight * (distance * taught).mean()
        return loss


class Anchor(nn.Module):
    """How far embeddings have moved the logits of BirdNET's own last layer, `head`.

    It is the mean squared change over all classes, plus that over the likeliest classes that are not `taught`.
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
    """On waveforms: the config's loss, with the network held near BirdNET wherever nothing else is known.

    `original` is BirdNET with the run's outputs. With an `anchor_weight` it hears the same audio, and its score
    stands in for an unknown target. Each species' target is learnt by the sigmoid of `slope` * (logit + `shift`),
    so that the logit itself stays on BirdNET's scale.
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
        maps = None if self.config.slim else original.frozen_maps(waveforms)  # the two share those layers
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


# --- The training loop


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
    position = checkpoint.restore(modules, optimizer) if checkpoint else Progress()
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


# --- Training one network for each fold


DatasetAndLoss = tuple[Dataset[Example], int, nn.Module]  # the examples, how many an epoch has, and the loss


class TrainingRecipe(Protocol):
    def dataset_and_loss(
        self, items: Sequence[Labelled], seed: Seed, features: int, tracks: Sequence[Track] = ()
    ) -> DatasetAndLoss: ...


@dataclass
class FoldTrainer:
    """`folds` lines up with the corpus's recordings. `histories` gains an entry for each network."""

    run: Run[AudioConfig]
    corpus: Corpus
    folds: np.ndarray
    soundscapes: SoundscapeCorpus
    recipe: TrainingRecipe
    hardware: Hardware
    start: Weights | None
    cache: Path
    histories: dict[str, History] = field(default_factory=dict)

    def train(self, fold: int | None) -> Validation:
        """Train the network that holds `fold` out, and write its weights. Returns its scores on that fold."""
        config = self.run.config
        items = self._training_items(fold)
        tracks = self.soundscapes.training(fold)
        epochs = config.epochs
        if fold is None and config.refit_epochs is not None:  # it stands in for the folds' networks and their refit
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
        """Replace the folds' networks with one: the mean of their weights, trained on everything for `epochs` more.

        Networks that were fine-tuned from one start stay so close that their mean does about as well as their blend.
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
        trains = self.folds != fold
        if config.group_by_recordist and (out := sitting_out(self.corpus.recordings, self.folds, fold)).any():
            log.info(f"Fold {fold} leaves out {out.sum():,} extra recordings by the recordists that it validates on")
            trains &= ~out
        items = [item for item, kept in zip(self.corpus.items, trains, strict=True) if kept]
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
        held_out = np.count_nonzero(self.folds == fold) + len(self.soundscapes.held_out(fold))
        log.info(
            f"{'All recordings' if fold is None else f'Fold {fold}'}: {len(items) + len(tracks):,} to train on, "
            f"{held_out:,} to validate on, {sum(each.numel() for each in network.parameters()):,} parameters"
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
            )

        self.histories[title] = train_once(self.run.folder, title, network, train)
        return network

    def validate(self, network: Network, fold: int | None) -> Validation:
        predictor = RunPredictor(self.run, self.hardware, [network])
        held_out = np.flatnonzero(self.folds == fold)
        recordings = [self.corpus.recordings[at] for at in held_out]
        tracks = self.soundscapes.held_out(fold)
        return Validation(
            first_windows(predictor, recordings, [self.corpus.items[at] for at in held_out]) if recordings else None,
            every_window(predictor, tracks) if tracks else None,
        )

    def _labelled_by_last_round(self, tracks: Sequence[Track], fold: int | None) -> list[Track]:
        """Noisy student. A fold is taught by its own network alone, which has never seen what it validates on."""
        distributed.barrier()
        run = replace(self.run, fingerprint=fingerprint([self.run.weights(fold)]))
        with distributed.rank_zero_first():
            last = RunPredictor.load(run, self.hardware, [fold])
            outputs = prepare_teacher(last, [track.sound for track in tracks], run.species, last.rate_hz, self.cache)
        return [
            replace(track, earlier=TeacherScores(outputs[track.sound], range(len(run.species)))) for track in tracks
        ]


def _log_curves(items: Sequence[Labelled], source: str) -> None:
    curved = sum(item.curve is not None for item in items)
    log.info(f"Confidence cropping for {curved:,} of the {len(items):,} recordings to train on")
    if curved < len(items):
        log.warning(
            f"{len(items) - curved:,} have no curve, and are cropped without one. A run has curves only for the folds "
            f"that it held out, so train every fold of {source} on this data and run `fieldmark confidence` again."
        )
