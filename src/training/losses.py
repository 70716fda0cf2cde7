"""What a network is asked to learn. Each module calls the model and returns the loss."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, linear, softplus

from ..augment import levelled_waveforms, spec_augment, union_mixup
from ..birdnet_network import BirdNetClassifier, Convolution
from ..media.spectrogram import Spectrogram
from ..project import users_own
from ..schema import AudioConfig

FOCAL_GAMMA = 2
BCE_IN_SOFT_AUC = 0.25
TEMPERATURE = 3
ANCHORED_CLASSES = 10  # the likeliest in a window, which count as much as all of BirdNET's classes together
FAINTEST_SCORE = 1e-5  # a teacher's cached scores are float16, which holds little below this
MIN_PRESENT = 0.1  # a teacher's fainter scores rank nothing

# --- Of logits, targets and which targets are known, all (clips, species): summed over species, averaged over clips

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


# --- Of a batch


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
        if self.config.is_published_recipe:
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
