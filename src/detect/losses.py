"""What a detector is asked to learn. Each module calls the model and returns the loss."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from .datasets import NO_BOX

MATCHES = 8
SCORE_POWER = 0.5
OVERLAP_POWER = 4.0
L1_WEIGHT = 3.0
GIOU_WEIGHT = 2.0
TINY = 1e-30


class OneToOneLoss(nn.Module):
    """The detector's published loss, which matches one query to each box."""

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        pairs = zip(batch["labels"], batch["boxes"], strict=True)
        targets = [{"class_labels": own[own != NO_BOX], "boxes": boxes[own != NO_BOX]} for own, boxes in pairs]
        return model(batch["image"], targets).loss


class OneToManyLoss(nn.Module):
    """Several queries, and several of the encoder's places, learn from each box.

    That gives far more signal per photo, which a short schedule needs. The price is duplicates to merge.
    """

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        fullest = max(int((batch["labels"] != NO_BOX).sum(dim=1).max()), 1)
        truth = (batch["labels"][:, :fullest], batch["boxes"][:, :fullest])
        output = model(batch["image"])
        layers = zip(output.intermediate_logits.unbind(1), output.intermediate_reference_points.unbind(1), strict=True)
        decoder = torch.stack([aligned_loss(logits, boxes, *truth) for logits, boxes in layers]).mean()
        return decoder + aligned_loss(output.enc_outputs_class, output.enc_outputs_coord_logits.sigmoid(), *truth)


def aligned_loss(logits: Tensor, boxes: Tensor, labels: Tensor, true_boxes: Tensor) -> Tensor:
    """Task-aligned: a box takes the candidates that both score and fit best, and their target score is their fit.

    `logits` and centred `boxes` are (images, candidates, ...). `labels` are (images, boxes), padded with NO_BOX.
    """
    logits = logits.float()
    boxes = boxes.float()
    with torch.no_grad():
        real = (labels != NO_BOX)[..., None]
        labels = labels.clamp(min=0)
        overlaps = _iou_and_giou(true_boxes[:, :, None], boxes[:, None])[0] * real  # (images, boxes, candidates)
        merit = logits.sigmoid().mT.take_along_dim(labels[..., None], dim=1) ** SCORE_POWER * overlaps**OVERLAP_POWER
        chosen = merit >= merit.topk(min(MATCHES, merit.shape[2]), dim=2).values[..., -1:]
        owner = (overlaps * chosen).argmax(dim=1)
        merit = merit * chosen * (owner[:, None] == torch.arange(labels.shape[1], device=owner.device)[:, None])
        best_overlap = (overlaps * (merit > 0)).amax(dim=2, keepdim=True)
        quality = ((merit / merit.amax(dim=2, keepdim=True).clamp(min=TINY)).sqrt() * best_overlap).amax(dim=1)
        wanted = torch.zeros_like(logits).scatter_(2, labels.gather(1, owner)[..., None], quality[..., None])
        aims = true_boxes.take_along_dim(owner[..., None], dim=1)
    naming = binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
    placing = L1_WEIGHT * (boxes - aims).abs().sum(dim=2) + GIOU_WEIGHT * (1 - _iou_and_giou(boxes, aims)[1])
    return (naming + (placing * quality).sum()) / quality.sum().clamp(min=len(labels))


def _iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of centred boxes that broadcast. torchvision's take one image at a time, and make a GPU wait for each."""
    lows = [each[..., :2] - each[..., 2:] / 2 for each in (first, second)]
    highs = [each[..., :2] + each[..., 2:] / 2 for each in (first, second)]
    shared = _area((torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0))
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - shared + 1e-7
    hull = _area(torch.maximum(*highs) - torch.minimum(*lows)) + 1e-7
    return shared / union, shared / union - (hull - union) / hull


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
