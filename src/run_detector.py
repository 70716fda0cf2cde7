"""The `train` job for a detector."""

from dataclasses import replace
from math import isnan
from pathlib import Path

import torch

from . import coco, run_folder, team
from . import hardware as hardwares
from .box_metrics import coco_figures
from .boxes import category_key
from .checkpoint import Checkpoint, History
from .coco import PhotoSet
from .data import START, Batches, Loader, Seed
from .detector_data import BoxExamples
from .detector_network import DetectorNetwork, starting_network
from .detector_objectives import OneToMany, OneToOne
from .errors import UserError, some
from .hardware import Hardware
from .images import read_photo
from .journal import log
from .project import absolute
from .run_folder import Run
from .schema import DetectorConfig, Paths
from .settings import differences, override
from .species import Species
from .storage import digest
from .tables import write_table
from .torch_detector import TorchDetector, duplicate_iou
from .train import Schedule, fit
from .training_run import check_can_train, train_once, training, write_histories

MOST_VALIDATED = 500  # after each epoch; `evaluate` takes all


def train_detector(
    config: DetectorConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[DetectorConfig]:
    """Train `config` on the COCO sets at `paths` into the folder `out`, or go on with its unfinished run there."""
    config, out = override(config), Path(out)
    check_can_train(out, config, overwrite=overwrite)
    if config.weights and Path(config.weights).expanduser().resolve().is_relative_to(out.resolve()):
        raise UserError(f"Training into {out} would replace the weights that it starts from. Choose another --out.")
    hardware = hardwares.choose(config.device, config.precision)
    team.join(hardware)
    sources = [paths.data, *(Path(each).expanduser() for each in config.more_data)]
    photos = coco.read_sets([file for source in sources for file in training_sets(source)])
    held_out = coco.read_sets([file for source in sources for file in coco.find_sets(source, "validation")])
    _keep_apart(photos, held_out)
    torch.manual_seed(Seed(config.seed, None).rng(START).integers(2**32))
    with team.leader_first():
        network = starting_network(config, list(photos.categories.values()))
    start = config.weights or config.backbone * config.pretrained
    run = Run(
        out, name or out.absolute().name, config, tuple(map(Species, network.categories)), (None,), absolute(paths)
    )
    run = replace(run, trained_on=tuple(photos.sources), pretrained_weights=(start,) if start else ())
    data_id = digest([(photo.name, photo.corners.tolist(), photo.categories) for photo in photos.photos])
    with training(out, config, data_id, overwrite=overwrite):
        _describe(run, network, photos, held_out, hardware)
        history = train_once(
            out, "detector", network, lambda checkpoint: _fit(run, network, photos, held_out, hardware, checkpoint)
        )
        if team.leads():
            network.save(out / run_folder.WEIGHTS, config.size_px)
            write_histories(out, {"detector": history})
            write_table(out / run_folder.SKIPPED, ("file", "status", "message"), photos.problems + held_out.problems)
            figures = {key: value for key, value in history[-1].items() if key.startswith("ap")}
            run = run_folder.finish(replace(run, metrics=figures or None))
    return run


def training_sets(source: Path) -> list[Path]:
    if not (files := coco.find_sets(source, "train")):
        raise UserError(
            f"There is no COCO JSON to train on in {source.absolute()}, such as train.json or "
            "annotations/instances_train2017.json. Give --data DIR; input/README.md shows the layouts."
        )
    if held_out := [file for file in files if coco.is_held_out(file)]:
        raise UserError(f"By its name {held_out[0]} is for measuring, and training on it would spoil every figure.")
    return files


def _keep_apart(photos: PhotoSet, held_out: PhotoSet) -> None:
    measured = {photo.path.resolve() for photo in held_out.photos}
    if shared := [photo for photo in photos.photos if photo.path.resolve() in measured]:
        log.warning(f"also among the validation photos, and not trained on: {some(photo.name for photo in shared)}")
        photos.photos = [photo for photo in photos.photos if photo.path.resolve() not in measured]
    if len(photos.photos) < 2 or all(photo.crowd.all() for photo in photos.photos):
        raise UserError("Training needs two photos or more, and a box that is no crowd.")


def _describe(run: Run, network: DetectorNetwork, photos: PhotoSet, held_out: PhotoSet, hardware: Hardware) -> None:
    boxes, empty = (
        sum(len(each.corners) for each in photos.photos),
        sum(not len(each.corners) for each in photos.photos),
    )
    log.info(f"Run {run.name}, changed from the defaults: {differences(run.config)}")
    log.info(f"Using {hardware}, torch {torch.__version__}")
    log.info(f"Training on {'; '.join(photos.sources)}")
    log.info(
        f"{boxes:,} boxes of {len(photos.categories)} categories, {empty:,} photos without any, "
        f"{len(held_out.photos):,} to validate on, {sum(each.numel() for each in network.parameters()):,} parameters"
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
    config, seed = run.config, Seed(run.config.seed, None)
    positions = {category_key(name): at for at, name in enumerate(network.categories)}
    labels, count = {key: positions[key] for key in photos.categories}, config.per_epoch or len(photos.photos)
    # Shuffled once, so that an epoch shorter than the data still draws on every set.
    mixed = [photos.photos[at] for at in seed.rng(START, 1).permutation(len(photos.photos))]
    examples = BoxExamples(mixed, labels, config.size_px, config.augment, seed, count)
    batches = Batches(count, config.batch_size, config.epochs, seed, config.accumulate)
    network.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.preparation |= {"size": {"height": config.size_px, "width": config.size_px}}
    detector = TorchDetector(run.name, network, hardware, config.size_px, duplicate_iou(config))
    measured = held_out.photos[:: 1 + len(held_out.photos) // (MOST_VALIDATED + 1)]

    def validate() -> dict[str, float]:
        found = []
        for photo in measured:
            picture = read_photo(photo.path, config.size_px)
            found.append(
                detector.find(picture).moved(scale=(photo.size[0] / picture.width, photo.size[1] / picture.height))
            )
        figures = coco_figures(measured, found, list(held_out.categories)) if measured else {}
        return {name: figures[name] for name in ("ap", "ap50") if figures and not isnan(figures[name])}

    objective = OneToMany() if config.matching == "many" else OneToOne()
    loader, schedule = Loader(examples, batches, hardware, config.workers), Schedule.of(config, batches)
    return fit(network, objective, loader, schedule, validate, hardware=hardware, seed=seed, checkpoint=checkpoint)
