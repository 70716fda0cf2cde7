"""What a detector is asked to learn."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss

from .detector_data import NO_BOX

MATCHES, SCORE_POWER, OVERLAP_POWER = 8, 0.5, 4.0
L1_WEIGHT, GIOU_WEIGHT = 3.0, 2.0
Targets = list[dict[str, Tensor]]


class OneToOne(nn.Module):
    """The detector's published loss, which matches one query to each box."""

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        return model(batch["picture"], _targets(batch)).loss


class OneToMany(nn.Module):
    """Several queries, and several of the encoder's places, learn from each box.

    That gives far more signal per photo, which a short schedule needs. The price is duplicates to merge.
    """

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        output, targets = model(batch["picture"]), _targets(batch)
        layers = zip(output.intermediate_logits.unbind(1), output.intermediate_reference_points.unbind(1), strict=True)
        decoder = torch.stack([_aligned_loss(logits, boxes, targets) for logits, boxes in layers]).mean()
        return decoder + _aligned_loss(output.enc_outputs_class, output.enc_outputs_coord_logits.sigmoid(), targets)


def _targets(batch: Mapping[str, Tensor]) -> Targets:
    pairs = zip(batch["labels"], batch["boxes"], strict=True)
    return [{"class_labels": labels[labels != NO_BOX], "boxes": boxes[labels != NO_BOX]} for labels, boxes in pairs]


def _aligned_loss(logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
    """Task-aligned: a box takes the candidates that both score and fit best, and their target score is their fit."""
    logits, boxes = logits.float(), boxes.float()
    wanted, aims = torch.zeros_like(logits), torch.zeros_like(boxes)
    with torch.no_grad():
        for at, target in enumerate(targets):
            if not len(labels := target["class_labels"]):
                continue
            overlaps = box_iou(_corners(target["boxes"]), _corners(boxes[at]))
            merit = logits[at].sigmoid().T[labels] ** SCORE_POWER * overlaps**OVERLAP_POWER
            chosen = merit >= merit.topk(min(MATCHES, merit.shape[1]), dim=1).values[:, -1:]
            owner = (overlaps * chosen).argmax(dim=0)
            merit = merit * chosen * (owner == torch.arange(len(labels), device=owner.device)[:, None])
            best_overlap = (overlaps * (merit > 0)).amax(dim=1, keepdim=True)
            quality = (merit / merit.amax(dim=1, keepdim=True).clamp(min=1e-30)).sqrt() * best_overlap
            wanted[at].scatter_(1, labels[owner, None], quality.amax(dim=0)[:, None])
            aims[at] = target["boxes"][owner]
    weights = wanted.sum(dim=2)
    matched = weights > 0
    naming = binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
    placing = L1_WEIGHT * (boxes[matched] - aims[matched]).abs().sum(dim=1)
    placing = placing + GIOU_WEIGHT * generalized_box_iou_loss(_corners(boxes[matched]), _corners(aims[matched]))
    return (naming + (placing * weights[matched]).sum()) / weights.sum().clamp(min=len(targets))


def _corners(centred: Tensor) -> Tensor:
    return box_convert(centred, "cxcywh", "xyxy")
