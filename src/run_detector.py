"""Train a bird detector: its losses, and the `train` command for detector configs."""

from collections.abc import Mapping
from dataclasses import replace
from math import isnan
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from .common import distributed
from .common.boxes import category_key
from .common.hardware import Hardware, choose_hardware
from .common.logging import log
from .common.settings import differences, override
from .common.species import Species
from .common.storage import digest
from .data import START, Batches, Loader, Seed
from .detect.datasets import NO_BOX, BoxDataset
from .detect.evaluation import coco_metrics, detect_all
from .detect.starting_network import match_backbone_to_weights, starting_network
from .errors import UserError, some
from .formats import coco
from .formats.coco import PhotoSet, training_sets
from .formats.tables import write_table
from .models import run_folder
from .models.run_folder import Run
from .models.run_writing import (
    Checkpoint,
    History,
    check_can_train,
    replacing_run,
    train_once,
    training,
    write_histories,
)
from .models.vision.detector import DetectorNetwork, TorchDetector, decoding_of
from .project import absolute
from .schema import DetectorConfig, Paths
from .train import Schedule, fit

TOP_K = 8  # candidates matched to each box
SCORE_POWER = 0.5
OVERLAP_POWER = 4.0
L1_WEIGHT = 3.0
GIOU_WEIGHT = 2.0
TINY = 1e-30

MAX_VALIDATED = 500  # photos scored after each epoch; `evaluate` uses all of them


class OneToOneLoss(nn.Module):
    """The detector's published loss, which matches one query to each box."""

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        pairs = zip(batch["labels"], batch["boxes"], strict=True)
        targets = [{"class_labels": ids[ids != NO_BOX], "boxes": boxes[ids != NO_BOX]} for ids, boxes in pairs]
        return model(batch["image"], targets).loss


class OneToManyLoss(nn.Module):
    """A loss that matches several decoder queries and several encoder positions to each box.

    That gives far more signal per photo, which a short schedule needs. The price is duplicate boxes to merge.
    """

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        max_boxes = max(int((batch["labels"] != NO_BOX).sum(dim=1).max()), 1)
        truth = (batch["labels"][:, :max_boxes], batch["boxes"][:, :max_boxes])
        output = model(batch["image"])
        layers = zip(output.intermediate_logits.unbind(1), output.intermediate_reference_points.unbind(1), strict=True)
        decoder = torch.stack([aligned_loss(logits, boxes, *truth) for logits, boxes in layers]).mean()
        return decoder + aligned_loss(output.enc_outputs_class, output.enc_outputs_coord_logits.sigmoid(), *truth)


def aligned_loss(logits: Tensor, boxes: Tensor, labels: Tensor, true_boxes: Tensor) -> Tensor:
    """Compute a task-aligned loss: match each box to the best candidates by score and IoU, with IoU-based targets.

    `logits` and cxcywh `boxes` are (images, candidates, ...). `labels` are (images, boxes), padded with NO_BOX.
    """
    logits = logits.float()
    boxes = boxes.float()
    with torch.no_grad():
        real = (labels != NO_BOX)[..., None]
        labels = labels.clamp(min=0)
        overlaps = _iou_and_giou(true_boxes[:, :, None], boxes[:, None])[0] * real  # (images, boxes, candidates)
        metric = logits.sigmoid().mT.take_along_dim(labels[..., None], dim=1) ** SCORE_POWER * overlaps**OVERLAP_POWER
        chosen = metric >= metric.topk(min(TOP_K, metric.shape[2]), dim=2).values[..., -1:]
        owner = (overlaps * chosen).argmax(dim=1)
        metric = metric * chosen * (owner[:, None] == torch.arange(labels.shape[1], device=owner.device)[:, None])
        best_overlap = (overlaps * (metric > 0)).amax(dim=2, keepdim=True)
        quality = ((metric / metric.amax(dim=2, keepdim=True).clamp(min=TINY)).sqrt() * best_overlap).amax(dim=1)
        targets = torch.zeros_like(logits).scatter_(2, labels.gather(1, owner)[..., None], quality[..., None])
        matched = true_boxes.take_along_dim(owner[..., None], dim=1)
    class_loss = binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    box_loss = L1_WEIGHT * (boxes - matched).abs().sum(dim=2) + GIOU_WEIGHT * (1 - _iou_and_giou(boxes, matched)[1])
    return (class_loss + (box_loss * quality).sum()) / quality.sum().clamp(min=len(labels))


def _iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return IoU and GIoU of cxcywh boxes, with broadcasting. torchvision's versions stall a GPU on each image."""
    lows = [boxes[..., :2] - boxes[..., 2:] / 2 for boxes in (first, second)]
    highs = [boxes[..., :2] + boxes[..., 2:] / 2 for boxes in (first, second)]
    shared = _area((torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0))
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - shared + 1e-7
    hull = _area(torch.maximum(*highs) - torch.minimum(*lows)) + 1e-7
    return shared / union, shared / union - (hull - union) / hull


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def train_detector(
    config: DetectorConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[DetectorConfig]:
    """Train a detector on COCO JSON.

    Args:
        config: what to train, as `load_config` returns it.
        paths: where the data, the output and the cache are, as `load_paths` returns them.
        out: the run's folder. An unfinished run of the same config there is resumed.
        name: the run's name; by default the folder's.
        overwrite: whether a finished run in `out` may be replaced.

    Returns:
        The run, with its `folder`, `config` and `species`.

    Example:
        import fieldmark

        if __name__ == "__main__":  # the loader's workers import this script
            config = fieldmark.load_config("rtdetr_laptop")
            run = fieldmark.train_detector(config, fieldmark.load_paths("my_boxes"), "output/detector")
    """
    config = match_backbone_to_weights(override(config))
    out = Path(out)
    check_can_train(out, config, overwrite=overwrite)
    if config.weights and Path(config.weights).expanduser().resolve().is_relative_to(out.resolve()):
        raise UserError(f"Training into {out} would replace the weights that it starts from. Choose another --out.")
    hardware = choose_hardware(config.device, config.precision)
    distributed.init_process_group(hardware)
    sources = [paths.data, *(Path(extra).expanduser() for extra in config.more_data)]
    photos = coco.read_sets([file for source in sources for file in training_sets(source)])
    held_out = coco.read_sets([file for source in sources for file in coco.find_sets(source, "validation")])
    _drop_leaked_photos(photos, held_out, [file for source in sources for file in coco.find_sets(source, "final")])
    torch.manual_seed(Seed(config.seed, None).rng(START).integers(2**32))
    with distributed.rank_zero_first():
        network = starting_network(config, list(photos.categories.values()))
    start = config.weights or (config.backbone if config.pretrained else "")
    run = Run(
        out, name or out.absolute().name, config, tuple(map(Species, network.categories)), (None,), absolute(paths)
    )
    run = replace(run, trained_on=tuple(photos.sources), pretrained_weights=(start,) if start else ())
    data_id = digest([(photo.name, photo.corners.tolist(), photo.categories) for photo in photos.photos])
    with (
        replacing_run(out, overwrite=overwrite) as folder,
        training(folder, config, data_id, overwrite=overwrite),
    ):
        run = replace(run, folder=folder)
        _log_summary(run, network, photos, held_out, hardware)
        history = train_once(
            folder, "detector", network, lambda checkpoint: _fit(run, network, photos, held_out, hardware, checkpoint)
        )
        if distributed.is_rank_zero():
            network.save(folder / run_folder.WEIGHTS, config.size_px)
            write_histories(folder, {"detector": history})
            write_table(folder / run_folder.SKIPPED, ("file", "status", "message"), photos.problems + held_out.problems)
            results = {key: value for key, value in history[-1].items() if key.startswith("ap")}
            run = run_folder.finish(replace(run, metrics=results or None))
    return replace(run, folder=out)


def _drop_leaked_photos(photos: PhotoSet, held_out: PhotoSet, test_sets: list[Path]) -> None:
    """Remove validation and test photos from the training set, and check that enough is left to train on."""
    measured = {photo.path.resolve() for photo in held_out.photos}.union(*map(coco.listed_photos, test_sets))
    if shared := [photo for photo in photos.photos if photo.path.resolve() in measured]:
        log.warning(f"not trained on, as they are validation or test photos: {some(photo.name for photo in shared)}")
        photos.photos = [photo for photo in photos.photos if photo.path.resolve() not in measured]
    if len(photos.photos) < 2 or all(photo.crowd.all() for photo in photos.photos):
        raise UserError("Training needs at least two photos, and at least one box that is not marked iscrowd.")


def _log_summary(run: Run, network: DetectorNetwork, photos: PhotoSet, held_out: PhotoSet, hardware: Hardware) -> None:
    boxes = sum(len(photo.corners) for photo in photos.photos)
    empty = sum(not len(photo.corners) for photo in photos.photos)
    log.info(f"Run {run.name}, changed from the defaults: {differences(run.config)}")
    log.info(f"Using {hardware}, torch {torch.__version__}")
    log.info(f"Training on {'; '.join(photos.sources)}")
    log.info(
        f"{boxes:,} boxes of {len(photos.categories)} categories, {empty:,} photos without any, "
        f"{len(held_out.photos):,} to validate on, {sum(part.numel() for part in network.parameters()):,} parameters"
    )
    if forgotten := [name for name in network.categories if category_key(name) not in {*photos.categories, "na"}]:
        log.warning(
            f"the data has no {some(forgotten, 3)}, so the detector will unlearn them. "
            "To keep them, add COCO with --set more_data=DIR."
        )


def _fit(
    run: Run[DetectorConfig],
    network: DetectorNetwork,
    photos: PhotoSet,
    held_out: PhotoSet,
    hardware: Hardware,
    checkpoint: Checkpoint,
) -> History:
    """Train the detector, validating after each epoch, and return the history."""
    config = run.config
    seed = Seed(run.config.seed, None)
    positions = {category_key(name): label for label, name in enumerate(network.categories)}
    labels = {key: positions[key] for key in photos.categories}
    count = config.per_epoch or len(photos.photos)
    # Shuffled once, so that an epoch shorter than the data still draws on every set.
    mixed = [photos.photos[index] for index in seed.rng(START, 1).permutation(len(photos.photos))]
    examples = BoxDataset(mixed, labels, config.size_px, config.augment, seed, count)
    batches = Batches(count, config.batch_size, config.epochs, seed, config.accumulate)
    network.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.preparation |= {"size": {"height": config.size_px, "width": config.size_px}}
    detector = TorchDetector(run.name, network, hardware, config.size_px, decoding_of(config))
    measured = held_out.photos[:: 1 + len(held_out.photos) // (MAX_VALIDATED + 1)]

    def validate() -> dict[str, float]:
        detections = detect_all(detector, replace(held_out, photos=measured), quietly=True)
        results = coco_metrics(measured, detections, list(held_out.categories)) if measured else {}
        return {name: results[name] for name in ("ap", "ap50") if results and not isnan(results[name])}

    criterion = OneToManyLoss() if config.matching == "many" else OneToOneLoss()
    loader = Loader(examples, batches, hardware, config.workers)
    schedule = Schedule.of(config, batches)
    return fit(network, criterion, loader, schedule, validate, hardware=hardware, seed=seed, checkpoint=checkpoint)
