"""What a network is asked to learn. An objective calls the model and returns the loss."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from .schema import Augment
from .spectrogram import Spectrogram


def union_mixup(pictures: Tensor, targets: Tensor, partners: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Both birds can be heard in a mix, so the target is the union of the labels, not their weighted mean."""
    return torch.lerp(pictures[partners], pictures, weight), torch.maximum(targets, targets[partners])


class PublishedObjective(nn.Module):
    """Binary cross-entropy on spectrograms that are made on the device, some batches mixed up."""

    def __init__(self, spectrogram: Spectrogram, settings: Augment) -> None:
        super().__init__()
        self.spectrogram, self.settings = spectrogram, settings

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        pictures, targets = self.spectrogram(batch["waveform"]), batch["target"]
        if rng.random() < self.settings.mixup_p:
            partners = torch.from_numpy(rng.permutation(len(targets))).to(targets.device, non_blocking=True)
            weight = rng.beta(self.settings.mixup_alpha, self.settings.mixup_alpha)
            pictures, targets = union_mixup(pictures, targets, partners, weight)
        logits, _ = model(pictures)
        return binary_cross_entropy_with_logits(logits, targets)
