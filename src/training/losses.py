"""What a network is asked to learn. Each module calls the model and returns the loss."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, softplus

from ..augment import union_mixup
from ..media.spectrogram import Spectrogram
from ..schema import Augment, Scenes


class MixupBceLoss(nn.Module):
    """Binary cross-entropy on spectrograms that are made on the device, some batches mixed up."""

    def __init__(self, spectrogram: Spectrogram, settings: Augment) -> None:
        super().__init__()
        self.spectrogram = spectrogram
        self.settings = settings

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        spectrograms = self.spectrogram(batch["waveform"])
        targets = batch["target"]
        if rng.random() < self.settings.mixup_p:
            partners = torch.from_numpy(rng.permutation(len(targets))).to(targets.device, non_blocking=True)
            weight = rng.beta(self.settings.mixup_alpha, self.settings.mixup_alpha)
            spectrograms, targets = union_mixup(spectrograms, targets, partners, weight)
        logits, _ = model(spectrograms)
        return binary_cross_entropy_with_logits(logits, targets)


class SceneLoss(nn.Module):
    """Binary cross-entropy on composed scenes, a softmax term, and a pull toward a teacher's embeddings."""

    def __init__(self, spectrogram: Spectrogram, settings: Scenes, features: int, teacher_features: int) -> None:
        super().__init__()
        self.spectrogram = spectrogram
        self.settings = settings
        self.to_teacher = nn.Linear(features, teacher_features) if teacher_features else None

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        logits, embeddings = model(self.spectrogram.scaled(batch["power"]))
        target = batch["target"]
        known = batch["known"]
        loss = binary_cross_entropy_with_logits(logits, target, known, reduction="sum") / len(target)
        loss = loss + self.settings.softmax_weight * softmax_loss(logits, target, known)
        if self.to_teacher:
            taught = batch["embedding"].any(dim=1)
            distance = 1 - cosine_similarity(self.to_teacher(embeddings), batch["embedding"])
            loss = loss + self.settings.embedding_weight * (distance * taught).mean()
        return loss


def softmax_loss(logits: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Each bird of a scene against all absent species, which ranks species far sooner than binary terms do."""
    absent = (known > 0) & (target == 0)
    rivals = logits.masked_fill(~absent, -1e4).logsumexp(dim=1, keepdim=True)
    return (target * softplus(rivals - logits)).sum(dim=1).mean()
